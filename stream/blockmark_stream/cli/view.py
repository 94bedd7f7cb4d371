"""Shows updates to a person."""

import math
from collections import Counter

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from blockmark import Detector
from blockmark_stream.cli.output import printable
from blockmark_stream.updates import Pooled, Update

_STYLES = {"watermarked": "bold red", "not_detected": "green", "too_short": "yellow", "pending": "cyan"}
_BAR = 20
_EXCERPT = 240


def _name_of(update: Update) -> str:
    return printable(f"author {update.id} ({update.posts} posts)" if isinstance(update, Pooled) else update.id)


def verdict_of(update: Update) -> Text:
    return Text(f"{update.verdict.replace('_', ' '):<12}", _STYLES[update.verdict])


def blocks_of(update: Update) -> Text:
    blocks = Text("…" if update.blocks > len(update.block_map) else "")
    for matched in update.block_map:
        blocks.append(*(("■", "red") if matched == "1" else ("□", "dim")))
    return blocks.append(f" {update.blocks_matched}/{update.blocks}")


def confidence_of(update: Update, alpha: float) -> Text:
    """A bar that is half full at the threshold."""
    filled = min(round(math.log(update.p_value) / math.log(alpha) * _BAR / 2), _BAR)
    bar = Text("█" * filled, _STYLES[update.verdict]).append("·" * (_BAR - filled), "dim")
    return Text.assemble(bar[: _BAR // 2], "|", bar[_BAR // 2 :], f" p={update.p_value:<8.2g}")


def progress_line(update: Update, alpha: float) -> Text:
    name = Text(f"{_name_of(update):<12}")
    parts = (name, verdict_of(update), confidence_of(update, alpha), blocks_of(update))
    return Text(" ").join(parts)


class ResultView:
    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        self._console = Console(highlight=False)
        self._verdicts: Counter[str] = Counter()

    def show(self, update: Update, text: str | None) -> None:
        """`text` is that of a whole post. A stream's text is not kept."""
        if not update.final:
            self._console.print(progress_line(update, self._detector.alpha))
            return
        if not isinstance(update, Pooled):
            self._verdicts[update.verdict] += 1
        lines = [Text(self._reason(update))]
        if update.missing_pieces:
            lines.append(Text(f"Incomplete: {update.missing_pieces} of its pieces never arrived.", "yellow"))
        elif update.incomplete:
            lines.append(Text("Incomplete: the stream was never finished.", "yellow"))
        if update.blocks:
            lines.append(Text.assemble("Blocks matched: ", blocks_of(update)))
        if update.spans:
            lines.append(Text("Marked spans: " + ", ".join(f"{start}-{end}" for start, end in update.spans)))
            if text:
                lines.append(_excerpt(text, update.spans))
        heading = Text.assemble((_name_of(update), "bold"), "  ", verdict_of(update))
        self._console.print(heading, Padding(Text("\n").join(lines), (0, 0, 1, 2), expand=False))

    def finish(self) -> None:
        counts = ", ".join(f"{count} {verdict.replace('_', ' ')}" for verdict, count in self._verdicts.items())
        self._console.print(f"Total: {counts or 'no texts'}.", markup=False)

    def _reason(self, update: Update) -> str:
        detector = self._detector
        if update.verdict == "too_short":
            return f"{update.tokens} tokens are too few to judge: a mark needs at least {detector.shortest}."
        if detector.paper:
            found = "enough blocks match" if update.verdict == "watermarked" else "too few blocks match"
            return f"By the paper's rule, {found}. By default it also flags a tenth of unmarked 200-token texts."
        if update.verdict == "not_detected":
            return (
                f"No mark under these keys in {update.tokens} tokens: p = {update.p_value:.2g}, above alpha "
                f"{detector.alpha:g}. That does not show that a person wrote it."
            )
        payload = "The id is not certain" if update.payload is None else f"The id is {update.payload}"
        payload += f" ({printable(update.label)})" if update.label else ""
        return (
            f"Marked under key {update.key_id}: p = {update.p_value:.2g} in {update.tokens} tokens, "
            f"within alpha {detector.alpha:g}. {payload}."
        )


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
