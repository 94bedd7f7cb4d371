"""One text that arrives in pieces, for a caller that keeps it in memory."""

from typing import TYPE_CHECKING

from blockmark.content import Content, head_of, longer_head
from blockmark.errors import InputError
from blockmark.excerpt import Excerpt
from blockmark.result import UNREAD, Result

if TYPE_CHECKING:
    from blockmark.detector import Detector


class Stream:
    """One text that arrives in pieces, in order. The final result does not depend on how it was cut."""

    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        self._progress = detector.open()
        self._head: str | list[int] = ""
        """As much of the text as a second look would read."""
        self._excerpt = Excerpt()
        self.result = UNREAD
        """The result as of the last completed block."""

    def feed(self, piece: Content) -> Result:
        """Adds the next characters or token ids, and returns `result`."""
        if self.result.final:
            raise InputError("stream_closed", "the stream is closed")
        checked = self._detector.check(piece)
        results = self._detector.advance(self._progress, checked)
        if self._detector.ledger:
            self._excerpt.add(checked, flagged=self.result.key_id is not None)
        if results:
            self.result = self._traced(results[-1], None)
        if self._detector.looks > 1 and len(checked):
            self._head = longer_head(self._head, checked if isinstance(checked, str) else head_of(checked).tolist())
        return self.result

    def close(self) -> Result:
        if not self.result.final:
            result = self._detector.advance(self._progress, "", final=True)[-1]
            if self._detector.in_doubt(result):
                result = self._detector.look_again(self._head, result)
            self.result = self._traced(result, self._excerpt.around(result))
        return self.result

    def _traced(self, result: Result, excerpt: Excerpt | None) -> Result:
        return self._detector.trace(result, excerpt) if self._detector.traces(result) else result
