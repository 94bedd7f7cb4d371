"""`blockmark detect`."""

import functools
import gc
import sys
from collections.abc import Iterable

import click

from blockmark import ConfigError, Keyring, PaperRule
from blockmark.detector import Rule
from blockmark.schemes.paper_rule import DEFAULT_SHIFTS
from blockmark_stream import embedded, parallel, sources
from blockmark_stream.cli import options
from blockmark_stream.cli.options import DetectorSource, bundle, option
from blockmark_stream.cli.output import write_lines, write_rejections
from blockmark_stream.events import Batch, Event, Fields
from blockmark_stream.pipeline import Limits, Output, Pipeline
from blockmark_stream.updates import Update


def _rule(rule: str, shifts: int | None, edit_rate: float | None, threshold: str | None) -> Rule:
    if rule == "calibrated":
        if (shifts, edit_rate, threshold) != (None, None, None):
            raise ConfigError("--shifts, --edit-rate and --threshold belong to --rule paper; set --alpha instead")
        return "calibrated"
    try:
        needed = 1 if threshold is None else int(threshold) if threshold.isdecimal() else float(threshold)
    except ValueError:
        raise ConfigError(f"--threshold is a count such as 2 or a ratio such as 0.5, not {threshold!r}") from None
    return PaperRule(shifts=shifts, edit_rate=edit_rate, threshold=needed)


@click.command()
@options.detection
@option("--updates", "every_update", is_flag=True, help="Print every update as it happens, not only results.")
@bundle(
    "rule",
    _rule,
    option(
        "--rule",
        type=click.Choice(["calibrated", "paper"]),
        default="calibrated",
        help="'paper' is for reproduction: it needs --payload and flags a tenth of unmarked texts.",
    ),
    option("--shifts", type=int, help=f"paper: the rotations to try either way, {DEFAULT_SHIFTS} by default."),
    option("--edit-rate", type=float, help="paper: take --shifts from this rate of insertions and deletions."),
    option("--threshold", help="paper: the matching blocks that flag a text, as a count (1) or a ratio (0.5)."),
)
@options.input_format
@options.fields
@options.limits
@option("--jobs", type=click.IntRange(1, 64), help="Processes for large files. By default one a core, up to 8.")
@click.argument("inputs", nargs=-1, required=True)
def detect(
    source: DetectorSource,
    every_update: bool,
    rule: Rule,
    form: sources.Format,
    fields: Fields,
    limits: Limits,
    jobs: int | None,
    inputs: tuple[str, ...],
) -> None:
    """Look for marks in JSON Lines, JSON, CSV or plain text files, or in a pipe (-)."""
    sources.check_readable(inputs)
    build = functools.partial(source.build, Keyring.load(source.keys_path), rule)
    detector = build()
    pipeline = Pipeline(detector, limits, fields.passed)
    view = None
    if sys.stdout.isatty():
        from blockmark_stream.cli.view import ResultView

        view = ResultView(detector)
    gc.freeze()  # or each collection walks through Numba's objects again
    rejected = False
    chunks = embedded.read_chunks(inputs, form, fields)
    work: Iterable[tuple[Batch | Output, float]]
    if any(map(sources.is_live, inputs)):
        work = embedded.with_waits(embedded.events_of(chunk, fields) for chunk in chunks)
    else:
        helpers = 0 if view else (jobs or parallel.default_jobs()) - 1
        work = ((item, 0) for item in parallel.share_out(chunks, pipeline, fields, build, helpers))
    for batch, output in embedded.run(pipeline, work):
        updates = [u for u in output.updates if isinstance(u, Update) and (every_update or u.final)]
        if view is None:
            write_lines(updates, output.lines)
        else:
            texts: dict[str, str | None] = {}
            for event in batch:
                if isinstance(event, Event):
                    whole = event.content if isinstance(event.content, str) and event.seq is None else None
                    texts[event.id] = None if event.id in texts else whole  # a reused id is ambiguous
            for update in updates:
                view.show(update, texts.get(update.id))
        write_rejections(output.rejections)
        rejected |= bool(output.rejections)
    if view:
        view.finish()
    sys.exit(int(rejected))


COMMANDS = [detect]
