"""`blockmark generate`."""

import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from blockmark import Detector, Key, Keyring
from blockmark_stream.cli import options
from blockmark_stream.cli.output import printable, write_lines, write_rejections
from blockmark_stream.inputs import files
from blockmark_stream.records.events import Rejection
from blockmark_stream.records.prompts import Prompt, read_prompt

if TYPE_CHECKING:
    from blockmark import Ledger
    from blockmark.generation import Generator


@click.command()
@options.keys
@options.generation
@options.recording
@options.default_payload
@options.batch_size
@options.input_format
@click.argument("prompts")
def generate(
    keys_path: Path,
    load_generator: Callable[[], Generator],
    ledger: Ledger | None,
    payload: int,
    batch_size: int,
    form: files.Format,
    prompts: str,
) -> None:
    """Generate marked text for prompts in JSON Lines, CSV or plain text (one a line), or in a pipe (-)."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    files.check_readable([prompts])
    keyring = Keyring.load(keys_path)
    keyring.marking_key()
    generator = load_generator()
    key = generator.key_in(keyring)
    key.check_payload(payload)
    detector = Detector(Keyring([key]), tokenizers=[generator.name])
    rejections: list[Rejection] = []
    made = weak = unnamed = 0
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn())
    read = functools.partial(read_prompt, generator=generator, key=key, payload=payload, ledger=ledger)
    for batch, total in _batches(prompts, form, batch_size, read, rejections):
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            steps = generator.sampling.max_tokens
            task = progress.add_task(f"{made} of {total} texts", total=total * steps, completed=made * steps)
            texts = generator.generate(
                [prompt.tokens for prompt in batch],
                keyring,
                [prompt.payload for prompt in batch],
                lambda *_, task=task: progress.advance(task),
                ledger,
            )
        if ledger:
            ledger.flush()  # no text leaves before its receipt is stored
        made += len(texts)
        results = detector.detect_batch(texts)
        weak += sum(result.verdict != "watermarked" for result in results)
        unnamed += sum(result.verdict == "watermarked" and result.payload is None for result in results)
        _write(batch, texts, key)
    if weak:
        click.echo(
            f"blockmark: {weak} of {made} texts are too short or too predictable for their mark to be found alone. "
            "Longer texts or a higher temperature carry more, and `detect --second-look` finds more",
            err=True,
        )
    if unnamed and not ledger:
        click.echo(
            f"blockmark: {unnamed} of {made} texts show their mark, but are too short to name their id",
            err=True,
        )
    sys.exit(int(bool(rejections)))


def _batches(
    name: str,
    form: files.Format,
    size: int,
    check: Callable[[Any, str], Prompt | Rejection],
    rejections: list[Rejection],
) -> Iterator[tuple[list[Prompt], int]]:
    """Batches of good prompts, each with the number read so far. Bad ones go to `rejections`."""
    chunks = files.read(name, form, files.PROMPT_LAYOUT)
    total = 0
    # A file is read whole, so that the progress bar knows the total and batches do not depend on reads.
    for items in chunks if files.is_live(name) else [[item for chunk in chunks for item in chunk]]:
        read = [check(record, origin) for record, origin in items]
        bad = [item for item in read if isinstance(item, Rejection)]
        write_rejections(bad)
        rejections += bad
        good = [item for item in read if isinstance(item, Prompt)]
        total += len(good)
        for first in range(0, len(good), size):
            yield good[first : first + size], total


def _write(batch: list[Prompt], texts: list[str], key: Key) -> None:
    if not sys.stdout.isatty():
        write_lines(
            [
                {"id": prompt.name, "text": text, "payload": prompt.payload, "key_id": key.id}
                | ({"account": prompt.account} if prompt.account else {})
                for prompt, text in zip(batch, texts, strict=True)
            ]
        )
        return
    for prompt, text in zip(batch, texts, strict=True):
        account = f"account {printable(prompt.account)}, " if prompt.account else ""
        click.secho(f"{printable(prompt.name)}  ({account}id {prompt.payload}, key {key.id})", bold=True)
        click.echo(printable(text, keep="\n\t") + "\n")


COMMANDS = [generate]
