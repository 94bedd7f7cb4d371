"""`blockmark detect`."""

import functools
import gc
import sys
from collections.abc import Iterator, Sequence

import click

from blockmark import ConfigError, Keyring, PaperRule
from blockmark.detector import Rule
from blockmark.schemes.paper_rule import DEFAULT_SHIFTS
from blockmark_stream.cli import options
from blockmark_stream.cli.options import bundle, option
from blockmark_stream.cli.output import write_bytes, write_rejections
from blockmark_stream.inputs import files
from blockmark_stream.inputs.detectors import DetectorSource
from blockmark_stream.records.events import Batch, Rejection
from blockmark_stream.records.fields import Fields
from blockmark_stream.runners import parallel
from blockmark_stream.runners.files import FileRunner, with_silences
from blockmark_stream.step import Limits, Output, Step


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
    form: files.Format,
    fields: Fields,
    limits: Limits,
    jobs: int | None,
    inputs: tuple[str, ...],
) -> None:
    """Look for marks in JSON Lines, JSON, CSV or plain text files, or in a pipe (-)."""
    gc.disable()  # starting up makes many objects and no garbage
    files.check_readable(inputs)
    keyring = Keyring.merged(map(Keyring.load, source.keys_paths))
    source.read_lists(keyring)
    build_step = functools.partial(_step, source, keyring, rule, limits, fields.passed, every_update)
    job = parallel.Job(build_step, fields, every_update)
    runner = FileRunner(job.build_step())
    chunks, live = files.event_chunks(inputs, form, fields), any(map(files.is_live, inputs))
    gc.freeze()  # or each collection walks through Numba's objects again
    gc.enable()
    if sys.stdout.isatty():
        rejections = _show(_outputs(runner, chunks, fields, live=live), job, runner.step)
    elif live:
        rejections = _print(job.printout(output) for _, output in _outputs(runner, chunks, fields, live=True))
    else:
        rejections = _print(parallel.print_chunks(chunks, job, runner, helpers=(jobs or parallel.default_jobs()) - 1))
    rejected = False
    for some in rejections:
        write_rejections(some)
        rejected |= bool(some)
    sys.exit(int(rejected))


def _step(
    source: DetectorSource, keyring: Keyring, rule: Rule, limits: Limits, passed: Sequence[str], every_update: bool
) -> Step:
    return Step(source.build(keyring, rule), limits, passed, every_update=every_update)


def _outputs(
    runner: FileRunner, chunks: Iterator[files.Chunk], fields: Fields, *, live: bool
) -> Iterator[tuple[Batch, Output]]:
    batches = (files.events_of(chunk, fields) for chunk in chunks)
    for batch, silence in with_silences(batches) if live else ((batch, 0.0) for batch in batches):
        yield batch, runner.apply(batch, silence)
    yield from (([], output) for output in runner.finish())


def _print(printouts: Iterator[parallel.Printout]) -> Iterator[list[Rejection]]:
    """Writes updates for a program, and yields the rejections between them."""
    for lines, rejections in printouts:
        write_bytes(lines)
        yield rejections


def _show(outputs: Iterator[tuple[Batch, Output]], job: parallel.Job, step: Step) -> Iterator[list[Rejection]]:
    """Shows updates to a person, and yields the rejections between them."""
    from blockmark_stream.cli.view import ResultView

    view = ResultView(step.detector)
    for batch, output in outputs:
        view.show_all(job.updates_to_print(output), batch)
        yield output.rejections
    view.finish()


COMMANDS = [detect]
