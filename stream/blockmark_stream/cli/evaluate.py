"""`blockmark evaluate` and `blockmark plan`."""

import functools
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from blockmark import ConfigError, InputError
from blockmark.detector import DEFAULT_ALPHA
from blockmark.text.tokenizer import load_tokenizer
from blockmark_eval.attacks import DEFAULT_AMOUNTS, DEFAULT_PARAPHRASER, Attacker
from blockmark_eval.cache import Cache
from blockmark_eval.methods import parse_method
from blockmark_eval.shares import table
from blockmark_eval.synonyms import DEFAULT_WORDNET
from blockmark_stream.cli import options
from blockmark_stream.cli.options import option
from blockmark_stream.cli.output import printable, write_rejections
from blockmark_stream.inputs import files
from blockmark_stream.records.events import Event, Rejection
from blockmark_stream.records.fields import Fields

if TYPE_CHECKING:
    from rich.progress import Progress

FOLDER = click.Path(file_okay=False, path_type=Path)
METHODS = ("block", "codebook", "weave")
ATTACKS = ("clean", "first:64", "substitute", "insert", "delete", "mixed:0.2", "crop", "dilute")


def _progress() -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console, columns = (
        Console(stderr=True),
        (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()),
    )
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def _events(
    name: str, field: str, limit: int, rejections: list[Rejection], passed: tuple[str, ...] = ()
) -> list[Event]:
    """The first records that have this text field. A plain file has one a line."""
    files.check_readable([name])
    fields, events = Fields(text=field, passed=passed), list[Event]()
    for chunk in files.read(name, "auto", files.Layout(field, "id", others=passed, one_a_line=True)):
        for record, origin in chunk:
            item = fields.event(record, origin)
            if isinstance(item, Rejection):
                rejections.append(item)
            elif isinstance(item.content, str) and item.content.strip():
                events.append(item)
            if len(events) == limit:
                return events
    if not events:
        write_rejections(rejections)
        raise ConfigError(f"{name} has no record with a {field!r}")
    return events


def _fitting(events: list[Event], check: Callable[[str], object], rejections: list[Rejection]) -> list[Event]:
    fitting = []
    for event in events:
        try:
            check(str(event.content))
            fitting.append(event)
        except InputError as error:
            rejections.append(Rejection.of(error, event.origin, event.name))
    write_rejections(rejections)
    if not fitting:
        raise ConfigError("no prompt can be used")
    return fitting


@click.command()
@options.writing
@option("--human", required=True, help="Texts by people: for false alarms, dilution and the words that edits bring in.")
@option("--out", type=FOLDER, default="blockmark-evaluation", help="For the report, and the cache of generations.")
@option("--method", "methods", multiple=True, default=METHODS, help='As in "block delta=2", "kgw" or "synthid".')
@option("--attack", "attacks", multiple=True, default=ATTACKS, help=f"NAME[:AMOUNT], of {', '.join(DEFAULT_AMOUNTS)}.")
@option("--alpha", type=click.FloatRange(1e-30, 1, max_open=True), default=DEFAULT_ALPHA)
@option("--ids", type=click.IntRange(1, 10_000), help="Detect among this many issued ids instead of blind.")
@option("--texts", type=click.IntRange(1), default=128, help="The prompts to use.")
@option("--null-keys", type=click.IntRange(1), default=10, help="The keys under which each human text is tried.")
@option("--encoder", default="FacebookAI/roberta-base", help="The model for BERTScore. Empty leaves that out.")
@option("--paraphraser", default=DEFAULT_PARAPHRASER, help="An instruction-tuned encoder-decoder model.")
@option("--wordnet", type=FOLDER, default=DEFAULT_WORDNET, help="WordNet's database folder.")
@options.batch_size
@click.argument("prompts")
def evaluate(
    writing: dict[str, Any],
    human: str,
    out: Path,
    methods: tuple[str, ...],
    attacks: tuple[str, ...],
    alpha: float,
    ids: int | None,
    texts: int,
    null_keys: int,
    encoder: str,
    paraphraser: str,
    wordnet: Path,
    batch_size: int,
    prompts: str,
) -> None:
    """Measure detection, false alarms and text quality on your own model, prompts and texts."""
    rejections: list[Rejection] = []
    events = _events(prompts, "prompt", texts, rejections, ("text",))
    human_texts = [str(event.content) for event in _events(human, "text", 1000, rejections)]
    tokenizer, cache = load_tokenizer(writing["model"]), Cache(out / "cache")
    attacker = Attacker(tokenizer, human_texts, cache, wordnet=wordnet, paraphraser=paraphraser)
    for attack in attacks:
        attacker.check(attack)
    with options.needing("evaluate"):
        chosen = {" ".join(name.split()): parse_method(name, tokenizer) for name in methods}
        from blockmark_eval import report
        from blockmark_eval.bench import Bench, Writer
    writer = Writer.create(**writing)
    events = _fitting(events, writer.generator.encode_prompt, rejections)
    with _progress() as progress:
        task = progress.add_task("", total=len(events) * (len(chosen) + 1))
        advance = functools.partial(progress.advance, task)
        bench = Bench(
            writer, [str(e.content) for e in events], cache, batch_size=batch_size, ids=ids, on_progress=advance
        )
        evaluation = report.Evaluation(bench, attacker, human_texts, _references(events), alpha, null_keys, encoder)
        evaluation.on_stage = lambda stage: progress.update(task, description=printable(stage))
        results = evaluation.run(chosen, attacks)
    report.write(results, out)
    click.echo(report.markdown(results))
    click.echo(f"The report and its plots are in {printable(str(out))}.", err=True)
    sys.exit(int(bool(rejections)))


def _references(events: list[Event]) -> list[str] | None:
    """What people wrote after the prompts, if every record has that as its `text`."""
    texts = [msgspec.json.decode(event.passed[0] or b"null") for event in events]
    return texts if all(isinstance(text, str) and text.strip() for text in texts) else None


@click.command()
@option("--tokens", default=100, help="A typical post's length. A word is about 1.3 tokens.")
@option("--daily-posts", default=1e6, help="Unmarked posts checked in a day.")
@option("--false-alarms", default=1.0, help="Those that may be flagged in a day.")
@option("--ids", default=64, help="The ids that will be issued.")
@option("--edits", default=0.05, help="The share of tokens that will be substituted, inserted or deleted.")
@option("--pasted", default=0.5, help="The share of posts that will follow a sentence of the poster's own.")
@option("--posts-per-author", default=1, help="Marked posts that can be pooled.")
@option("--target", default=0.9, help="The share of marked posts to detect.")
@option("--chat", is_flag=True, help="The model is instruction-tuned, and so more predictable.")
@option("--temperature", type=click.FloatRange(0, 5), help="1 by default, or 0.7 with --chat. 0 is greedy.")
@option("--model", help="Measure on this model instead of assuming. It needs --prompts.")
@option("--prompts", help="A file of typical prompts.")
@option("--texts", type=click.IntRange(1), default=64, help="The prompts to measure on.")
@option("--cache", "cache_folder", type=FOLDER, default="blockmark-evaluation/cache", help="For generations.")
def plan(
    chat: bool,
    temperature: float | None,
    model: str | None,
    prompts: str | None,
    texts: int,
    cache_folder: Path,
    **given: Any,
) -> None:
    """Recommend a scheme and its parameters, and print the `keygen` line."""
    from blockmark_eval import planner

    if (model is None) != (prompts is None):
        raise ConfigError("give both --model and --prompts, or neither")
    needs = planner.Needs(**given, temperature=(0.7 if chat else 1.0) if temperature is None else temperature)
    candidates, rejections, assessed = planner.candidates(needs), list[Rejection](), []
    with _progress() as progress:
        task, source = progress.add_task("Planning", total=len(candidates)), planner.simulated(needs, chat=chat)
        if model and prompts:
            events = _events(prompts, "prompt", texts, rejections)
            writer = planner.writer_for(needs, model, chat=chat)
            usable = [str(event.content) for event in _fitting(events, writer.generator.encode_prompt, rejections)]
            source = planner.measured(needs, writer, usable, Cache(cache_folder))
        for keygen, scheme in candidates.items():
            assessed.append(planner.assess(needs, keygen, scheme, source))
            progress.advance(task)
    best = planner.recommend(assessed, needs.target)
    stand_in = "a small chat model" if chat else "GPT-2"
    click.echo(f"Measured on {printable(model)}." if model else f"Simulated for text as predictable as {stand_in}'s.")
    click.echo(f"Alpha is {needs.alpha:g}. Rows go from the least harm to the text to the most.")
    click.echo(
        f"{needs.edits:.0%} of tokens are edited (--edits), and {needs.pasted:.0%} of posts follow "
        f"{planner.PASTED_WORDS} unmarked words (--pasted).\n"
    )
    rows = ([f"`{one.keygen}`", one.detected, one.named] for one in assessed)
    click.echo(table(["Key", "Detected", "Id reported"], rows))
    if best.detected.value < needs.target:
        click.echo(f"None reaches {needs.target:g}. Longer posts, pooling by author or more false alarms would help.")
    click.echo(f"The paper's own rule would raise {planner.paper_false_alarms(needs):,.0f} false alarms a day.\n")
    click.echo(
        f"blockmark keygen --keys keys.json --tokenizer {printable(shlex.quote(model or 'MODEL'))} {best.keygen}"
    )
    click.echo(
        f"blockmark serve --keys keys.json --alpha {needs.alpha:g}{' --payloads ids.csv' if needs.issued else ''}"
    )
    sys.exit(int(bool(rejections)))


COMMANDS = [plan, evaluate]
