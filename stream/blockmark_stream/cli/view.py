"""Shows updates to a person."""

import math
from collections import Counter

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from blockmark import Detector, Result
from blockmark_stream.cli.output import printable
from blockmark_stream.records.events import Batch, Event
from blockmark_stream.records.updates import Update

_STYLES = {"watermarked": "bold red", "not_detected": "green", "too_short": "yellow", "pending": "cyan"}
_RECEIPTS = {
    "confirmed": "Confirmed: the marked passage is part of one recorded generation.",
    "altered": "Altered: most of the marked passage is part of one recorded generation.",
    "unconfirmed": "Unconfirmed: no generation matches. It may be a forgery or a rewrite, or its receipt has expired.",
    "pending": "The ledger did not answer, so the receipt is pending.",
}
_BAR = 20
_EXCERPT = 240


def _name_of(update: Update) -> str:
    name = update.subject.name
    return printable(f"author {name} ({update.posts} posts)" if update.subject.kind == "author" else name)


def verdict_of(result: Result) -> Text:
    return Text(f"{result.verdict.replace('_', ' '):<12}", _STYLES[result.verdict])


def blocks_of(result: Result) -> Text:
    blocks = Text("…" if result.blocks > len(result.block_map) else "")
    for matched in result.block_map:
        blocks.append(*(("■", "red") if matched == "1" else ("□", "dim")))
    return blocks.append(f" {result.blocks_matched}/{result.blocks}")


def confidence_of(result: Result, alpha: float) -> Text:
    """A bar that is half full at the threshold."""
    filled = min(round(math.log(result.p_value) / math.log(alpha) * _BAR / 2), _BAR)
    bar = Text("█" * filled, _STYLES[result.verdict]).append("·" * (_BAR - filled), "dim")
    return Text.assemble(bar[: _BAR // 2], "|", bar[_BAR // 2 :], f" p={result.p_value:<8.2g}")


def progress_line(update: Update, alpha: float) -> Text:
    name, result = Text(f"{_name_of(update):<12}"), update.result
    parts = (name, verdict_of(result), confidence_of(result, alpha), blocks_of(result))
    return Text(" ").join(parts)


class ResultView:
    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        self._console = Console(highlight=False)
        self._verdicts: Counter[str] = Counter()

    def show_all(self, updates: list[Update], batch: Batch) -> None:
        """Shows a batch's updates, with excerpts from its whole posts. A stream's text is not kept."""
        texts: dict[str, str | None] = {}
        for event in batch:
            if isinstance(event, Event):
                whole = event.content if isinstance(event.content, str) and event.seq is None else None
                texts[event.name] = None if event.name in texts else whole  # a reused name is ambiguous
        for update in updates:
            self._show(update, texts.get(update.subject.name))

    def _show(self, update: Update, text: str | None) -> None:
        result = update.result
        if not result.final:
            self._console.print(progress_line(update, self._detector.alpha))
            return
        if update.subject.kind == "post":
            self._verdicts[result.verdict] += 1
        lines = [Text(self._reason(result))]
        if said := _source_of(result):
            lines.append(Text(said))
        if update.missing_pieces:
            lines.append(Text(f"Incomplete: {update.missing_pieces} of its pieces never arrived.", "yellow"))
        elif update.incomplete:
            lines.append(Text("Incomplete: the stream was never finished.", "yellow"))
        if result.blocks:
            lines.append(Text.assemble("Blocks matched: ", blocks_of(result)))
        if result.spans:
            lines.append(Text("Marked spans: " + ", ".join(f"{start}-{end}" for start, end in result.spans)))
            if text:
                lines.append(_excerpt(text, result.spans))
        heading = Text.assemble((_name_of(update), "bold"), "  ", verdict_of(result))
        self._console.print(heading, Padding(Text("\n").join(lines), (0, 0, 1, 2), expand=False))

    def finish(self) -> None:
        counts = ", ".join(f"{count} {verdict.replace('_', ' ')}" for verdict, count in self._verdicts.items())
        self._console.print(f"Total: {counts or 'no texts'}.", markup=False)

    def _reason(self, result: Result) -> str:
        detector = self._detector
        if result.verdict == "too_short":
            return f"{result.tokens} tokens are too few to judge: a mark needs at least {detector.shortest}."
        if detector.paper:
            found = "enough blocks match" if result.verdict == "watermarked" else "too few blocks match"
            return f"By the paper's rule, {found}. By default it also flags a tenth of unmarked 200-token texts."
        if result.verdict == "not_detected":
            return (
                f"No mark under these keys in {result.tokens} tokens: p = {result.p_value:.2g}, above alpha "
                f"{detector.alpha:g}. That does not show that a person wrote it."
            )
        payload = "The id is not certain" if result.payload is None else f"The id is {result.payload}"
        payload += f" ({printable(result.label)})" if result.label else ""
        return (
            f"Marked under key {result.key_id} of issuer {printable(result.issuer or '')}: "
            f"p = {result.p_value:.2g} in {result.tokens} tokens, "
            f"within alpha {detector.alpha:g}. {payload}."
        )


def _source_of(result: Result) -> str:
    """Says what the ledger knows of a text."""
    sentences = [f"The account is {printable(result.account)}."] if result.account else []
    sentences += [_RECEIPTS[result.receipt]] if result.receipt else []
    if result.changes:
        sentences.append("Changed: " + ", ".join(f"{start}-{end}" for start, end in result.changes) + ".")
    if made := result.generation:
        sentences.append(f"It was generated by {printable(made.model)} at {made.time}.")
        if result.payload not in (None, made.payload):
            sentences.append(f"That generation has id {made.payload}, and the text's mark has {result.payload}.")
        if made.other_accounts:
            sentences.append(f"{made.other_accounts} other accounts were given the same words later.")
    return " ".join(sentences)


def _excerpt(text: str, spans: tuple[tuple[int, int], ...]) -> Text:
    def shortened(part: str, limit: int) -> str:
        part = part if len(part) <= limit else f"{part[: limit // 2]} … {part[-limit // 2 :]}"
        return printable(" ".join(part.splitlines()))

    excerpt, at = Text(), 0
    for start, end in spans:
        excerpt.append(shortened(text[at:start], _EXCERPT // 3), "dim")
        excerpt.append(f"«{shortened(text[start:end], _EXCERPT)}»", "black on yellow")
        at = end
    return excerpt.append(shortened(text[at:], _EXCERPT // 3), "dim")
