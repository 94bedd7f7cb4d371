"""`blockmark demo`."""

import asyncio
import contextlib
import secrets

import click

from blockmark_stream.cli import options
from blockmark_stream.cli.output import printable


@click.command()
@click.option("--model", help="Generate the texts now with this model, under throwaway keys.")
@click.option("--port", type=options.PORT, default=0, help="For the live page. 0 takes a free one.")
@click.option(
    "--stay",
    type=float,
    help="Seconds to keep the page running afterwards. By default: on a terminal until Ctrl-C, and otherwise 0.",
)
def demo(model: str | None, port: int, stay: float | None) -> None:
    """Watch confidence rise as marked and unmarked streams arrive, here and on a live page."""
    from rich.console import Console
    from rich.progress import Progress

    from blockmark_stream.demo import recordings
    from blockmark_stream.demo.show import show

    console = Console(highlight=False, markup=False, emoji=False)
    if model:
        throwaway = secrets.token_bytes(32), secrets.token_bytes(32)
        console.print(f"Generating marked and unmarked text with {printable(model)}, under throwaway keys.")
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("Generating", total=1)
            recording, keyring = recordings.record(model, throwaway, lambda done: progress.update(task, completed=done))
    else:
        recording, keyring = recordings.bundled()
        console.print(f"Replaying bundled generations of {recording.model}, marked under the public demo keys.")
    if stay is None:
        stay = float("inf") if console.is_terminal else 0
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(show(console, recording, keyring, port, stay))


COMMANDS = [demo]
