"""`blockmark worker`, `send` and `tail`."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from blockmark import InputError, Keyring
from blockmark_stream.broker.connection import Broker
from blockmark_stream.cli import options
from blockmark_stream.cli.options import option
from blockmark_stream.cli.output import printable, write_rejections
from blockmark_stream.inputs import files
from blockmark_stream.records.events import MAX_RECORD_BYTES, Rejection
from blockmark_stream.records.fields import Fields
from blockmark_stream.records.json_values import lookup
from blockmark_stream.records.prompts import check_prompt
from blockmark_stream.web.access import Access

if TYPE_CHECKING:
    from blockmark import Ledger
    from blockmark.generation import Generator
    from blockmark_stream.broker.producer import Producer

_NO_ACTIVE_KEY = "no active key can mark this model's output"
# A record, and where in the input it was.
_Placed = tuple[dict[str, Any], str]


@click.command()
@options.keys
@options.generation
@options.recording
@options.default_payload
@options.batch_size
@options.broker(required=True)
@option("--group", default="blockmark-worker", help="Workers in one group share the prompts.")
@option("--events", type=click.Choice(["text", "tokens"]), default="text", help="What the pieces hold.")
@options.partitions
@options.metrics_port
@options.access
def worker(
    keys_path: Path,
    load_generator: Callable[[], Generator],
    ledger: Ledger | None,
    payload: int,
    batch_size: int,
    broker: Broker,
    group: str,
    events: str,
    partitions: int,
    metrics_port: int | None,
    access: Access,
) -> None:
    """Generate marked text for the prompts in PREFIX.prompts, and stream it to PREFIX.events."""
    from blockmark_stream.broker.topics import check_group, ensure_topics
    from blockmark_stream.inputs.reloading import Reloading
    from blockmark_stream.monitoring.metrics import WorkerMetrics
    from blockmark_stream.web.server import serve_metrics_in_background

    options.log_progress()
    Keyring.load(keys_path).marking_key()
    ensure_topics(broker, ["prompts", "events", "rejected"], partitions=partitions)
    check_group(broker, group)
    # Spinning model threads would starve the Kafka client's, and any processor on the same machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    generator = load_generator()
    from blockmark_stream.broker.worker import Worker, WorkerOptions

    def checked(keyring: Keyring) -> Keyring:
        generator.key_in(keyring).check_payload(payload)
        return keyring

    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    keyrings = Reloading([keys_path], checked, generator.has_key_in)
    metrics = WorkerMetrics()
    metrics.watch_keyring(keyrings, lambda keyring: [generator.key_in(keyring)])
    metrics.ready.set_function(lambda: keyrings.current is not None)
    if ledger:
        metrics.watch_ledger(lambda: ledger.problem is None)
        metrics.waiting_receipts.set_function(lambda: ledger.waiting)
    if metrics_port is not None:
        serve_metrics_in_background(
            access, metrics_port, metrics.registry, lambda: None if keyrings.current else _NO_ACTIVE_KEY
        )
    settings = WorkerOptions(group, batch_size, payload, send_tokens=events == "tokens", ledger=ledger)
    Worker(broker, generator, keyrings, settings, metrics).run(stop)


@click.command()
@options.broker(required=True)
@option("--topic", help="An existing topic to write instead of PREFIX.events.")
@click.option("--prompts", is_flag=True, help="The input holds prompts, for PREFIX.prompts.")
@options.partitions
@options.input_format
@options.fields
@click.argument("inputs", nargs=-1, required=True)
def send(
    broker: Broker,
    topic: str | None,
    prompts: bool,
    partitions: int,
    form: files.Format,
    fields: Fields,
    inputs: tuple[str, ...],
) -> None:
    """Send events from files or a pipe (-) to Kafka. Records with a prompt and no text go to the worker."""
    from blockmark_stream.broker.producer import Producer
    from blockmark_stream.broker.topics import ensure_topics

    files.check_readable(inputs)
    destinations = {"events": topic or broker.topic("events"), "prompts": topic or broker.topic("prompts")}
    prepared: set[str] = set()
    sent = rejected = 0
    with Producer(broker, destinations["events"]) as producer:
        for name in inputs:
            for items in files.read(name, form, files.PROMPT_LAYOUT if prompts else files.event_layout(fields)):
                kinds: dict[str, list[_Placed]] = {"events": [], "prompts": []}
                rejections = []
                for record, origin in items:
                    try:
                        kind = "prompts" if prompts or _is_prompt(record, fields) else "events"
                        kinds[kind].append((_standard(record, origin, fields, kind), origin))
                    except InputError as error:
                        rejections.append(Rejection.of(error, origin))
                for wanted in {destinations[kind] for kind, records in kinds.items() if records} - prepared:
                    ensure_topics(broker, [], partitions=partitions, sources=[wanted])
                    prepared.add(wanted)
                rejections += _send_events(producer, kinds["events"])
                rejections += _send_prompts(producer, kinds["prompts"], destinations["prompts"])
                producer.flush()
                write_rejections(rejections)
                sent, rejected = sent + len(items) - len(rejections), rejected + len(rejections)
    if sys.stderr.isatty():
        click.echo(f"Sent {sent} records, and rejected {rejected}.", err=True)
    sys.exit(int(bool(rejected)))


def _send_events(producer: Producer, events: list[_Placed]) -> list[Rejection]:
    """Returns a rejection for each that the broker finds too large."""
    from blockmark_stream.broker.producer import TooLargeError

    try:
        producer.send(event for event, _ in events)
    except TooLargeError as error:
        refused = ((*events[index], reason) for index, reason in error.reasons.items())
        return [Rejection(error.code, reason, origin, event["id"]) for event, origin, reason in refused]
    return []


def _send_prompts(producer: Producer, prompts: list[_Placed], topic: str) -> list[Rejection]:
    rejections = []
    for prompt, origin in prompts:
        try:
            producer.send_record(msgspec.json.encode(prompt), prompt["id"].encode(), topic)
        except InputError as error:
            rejections.append(Rejection.of(error, origin, prompt["id"]))
    return rejections


def _is_prompt(record: Any, fields: Fields) -> bool:
    return (
        type(record) is dict and "prompt" in record and lookup(record, fields.text) is None and "tokens" not in record
    )


def _standard(record: Any, origin: str, fields: Fields, kind: str) -> dict[str, Any]:
    """A checked record under the standard field names. Its other fields travel with it."""
    if isinstance(record, InputError):
        raise record
    if kind == "prompts":
        prompt_id = check_prompt(record)[0] or origin
        standard = {**record, "id": prompt_id}
    else:
        event = fields.event(record, origin)
        if isinstance(event, Rejection):
            raise InputError(event.code, event.message)
        standard = {name: value for name, value in record.items() if name not in ("text", "tokens", fields.text)}
        standard |= {"id": event.name, "text" if isinstance(event.content, str) else "tokens": event.content}
        if (author := lookup(record, fields.author)) is not None:
            standard["author"] = author
    if len(msgspec.json.encode(standard)) > MAX_RECORD_BYTES - 2:
        raise InputError("too_large", f"the record exceeds the limit of {MAX_RECORD_BYTES} bytes")
    return standard


@click.command()
@options.broker(required=True)
@option("--topic", help="A topic to read instead of PREFIX.updates, such as blockmark.alerts.")
@options.start_from
@click.option("--exit-at-end", is_flag=True, help="Stop after the records that are there now.")
def tail(broker: Broker, topic: str | None, start: str, exit_at_end: bool) -> None:
    """Print a topic's records as they arrive."""
    from blockmark_stream.broker.reading import follow

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    show = _on_terminal() if sys.stdout.isatty() else _as_json_lines
    with contextlib.suppress(KeyboardInterrupt):
        for records in follow(broker, topic or broker.topic("updates"), latest=start == "latest", to_end=exit_at_end):
            show([record.value for record in records if record.value is not None])


def _one_line(value: bytes) -> bytes:
    try:
        return msgspec.json.format(value, indent=-1)
    except ValueError, RecursionError:
        return msgspec.json.encode({"not_json": value.decode(errors="replace")})


def _as_json_lines(values: list[bytes]) -> None:
    sys.stdout.buffer.write(b"".join(_one_line(value) + b"\n" for value in values))
    sys.stdout.buffer.flush()


def _on_terminal() -> Callable[[list[bytes]], None]:
    from rich.console import Console

    from blockmark.detector import DEFAULT_ALPHA
    from blockmark_stream.cli.view import progress_line
    from blockmark_stream.records.updates import Alert, Update, from_json

    console = Console(highlight=False, markup=False, emoji=False)

    def show(values: list[bytes]) -> None:
        for value in values:
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(record := from_json(value), Update | Alert):
                    console.print(progress_line(record.update if isinstance(record, Alert) else record, DEFAULT_ALPHA))
                    continue
            console.print(printable(_one_line(value).decode(errors="replace")))

    return show


COMMANDS = [worker, send, tail]
