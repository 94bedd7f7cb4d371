"""`blockmark demo`."""

import time
from collections.abc import Iterator

import click

from blockmark import Detector, Key, Keyring
from blockmark_stream import demo as traffic
from blockmark_stream import embedded
from blockmark_stream.cli.output import printable
from blockmark_stream.events import Batch
from blockmark_stream.pipeline import Pipeline
from blockmark_stream.updates import Update

_SECONDS_PER_ROUND = 0.15


@click.command()
@click.option("--model", help="Generate the texts now with this model, under a throwaway key.")
def demo(model: str | None) -> None:
    """Watch confidence rise as marked and unmarked streams arrive."""
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress import Progress

    from blockmark_stream.cli.view import progress_line

    console = Console(highlight=False, markup=False)
    if model:
        key = Key.generate(model)
        console.print(f"Generating marked and unmarked text with {printable(model)}, under a throwaway key.")
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("Generating", total=1)
            recording = traffic.record(model, key, lambda done: progress.update(task, completed=done))
        keyring = Keyring([key])
    else:
        recording, keyring = traffic.bundled()
        console.print(f"Replaying bundled generations of {recording.model}, marked under the public demo key.")
    detector = Detector(keyring)
    console.print(f"The bar crosses | at the false-alarm rate {detector.alpha:g}. ■ is a matched block.\n")

    def paced() -> Iterator[Batch]:
        for events in traffic.rounds(recording):
            time.sleep(_SECONDS_PER_ROUND * console.is_terminal)
            yield list(events)

    latest: dict[str, Update] = {}
    with Live(console=console) as live:
        for _, output in embedded.run(Pipeline(detector), paced(), live=True):
            for update in output.updates:
                if isinstance(update, Update):
                    latest[update.id] = update
                    if not console.is_terminal:
                        console.print(progress_line(update, detector.alpha))
            if console.is_terminal:
                live.update(Group(*(progress_line(latest[name], detector.alpha) for name in sorted(latest))))
    console.print()
    for number, sample in enumerate(recording.samples):
        update = latest[traffic.name_of(number, sample)]
        found = "" if sample.payload is None else f", id {update.payload} (marked with {sample.payload})"
        console.print(f"{update.id}: {update.verdict.replace('_', ' ')}{found}")
        console.print(
            f"  {sample.prompt}{printable(sample.text[:100])}", style="dim", no_wrap=True, overflow="ellipsis"
        )


COMMANDS = [demo]
