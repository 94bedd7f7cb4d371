"""`blockmark serve`."""

import functools
from pathlib import Path

import click

from blockmark import ConfigError
from blockmark_stream.alerts.retention import Retention
from blockmark_stream.broker.connection import Broker
from blockmark_stream.cli import options
from blockmark_stream.cli.options import bundle, option
from blockmark_stream.inputs.detectors import DetectorSource
from blockmark_stream.inputs.ledgers import LedgerLists
from blockmark_stream.records.fields import Fields
from blockmark_stream.step import Limits
from blockmark_stream.web.access import Access

DEFAULT_PORT = 8470


@click.command()
@options.detection
@option("--port", type=options.PORT, help=f"For the routes and the page. {DEFAULT_PORT} with no broker; with one, off.")
@options.metrics_port
@options.access
@option(
    "--state",
    type=click.Path(file_okay=False, path_type=Path),
    default="blockmark-state",
    help="The folder for states and results, and with no broker for the default ledger.",
)
@bundle(
    "retention",
    lambda retention_hours, retention_mb: Retention(retention_hours, retention_mb),
    option("--retention-hours", default=Retention.hours, help="How long results and flagged text are kept."),
    option(
        "--retention-mb", default=Retention.megabytes, help="Above this size, the oldest unflagged results go first."
    ),
)
@option("--decoy-share", type=click.FloatRange(0, 1), default=0.01, help="The traffic that checks calibration.")
@options.broker(required=False)
@option("--topic", "sources", multiple=True, help="A topic to read instead of PREFIX.events.")
@option("--group", default="blockmark", help="Processors in one group share the partitions.")
@options.start_from
@options.partitions
@options.fields
@options.limits
def serve(
    source: DetectorSource,
    port: int | None,
    metrics_port: int | None,
    access: Access,
    state: Path,
    retention: Retention,
    decoy_share: float,
    broker: Broker | None,
    sources: tuple[str, ...],
    group: str,
    start: str,
    partitions: int,
    fields: Fields,
    limits: Limits,
) -> None:
    """Detect marks in events that arrive over HTTP, or in Kafka topics."""
    from blockmark_stream.runners.live import LiveStep
    from blockmark_stream.runners.supervisor import supervise
    from blockmark_stream.web.service import Service

    if sources and not broker:
        raise ConfigError("--topic needs --broker")
    if broker:
        with options.needing("kafka"):
            from blockmark_stream.runners.kafka.faust_adapter import check_private_names
        check_private_names()
    options.log_progress()
    if not (broker or source.ledger):
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        source.ledger = LedgerLists(str(state.resolve() / "ledger.sqlite"))
    step = LiveStep(source.follow(), decoy_share, limits, fields.passed)
    if ledger := source.ledger:
        step.metrics.watch_ledger(lambda: ledger.is_up)
    service = Service(
        step, fields, access, retention, DEFAULT_PORT if port is None and not broker else port, metrics_port
    )
    if broker is None:
        supervise(functools.partial(service.run_alone, state), lambda: None)
    from blockmark_stream.runners.kafka.notices import prepare

    topics = list(dict.fromkeys([*(sources or [broker.topic("events")]), broker.topic("authors")]))
    prepare_topics = functools.partial(prepare, broker, group, topics, partitions)
    run = functools.partial(service.run_on_kafka, broker, group, prepare_topics(), state, from_latest=start == "latest")
    supervise(run, prepare_topics)


COMMANDS = [serve]
