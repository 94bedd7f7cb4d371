"""The part of a text that is compared with its receipt."""

from typing import Self

import msgspec

from blockmark.content import Content
from blockmark.result import Result

# In characters or tokens.
_LONGEST = 1 << 16
# A weak mark's span can be far shorter than the copy that holds it. A mark is also flagged within this of its start.
_MARGIN_CHARACTERS, _MARGIN_TOKENS = 4000, 1000


class Excerpt(msgspec.Struct, array_like=True):
    content: str | list[int] = ""
    start: int = 0
    """Its place in the whole."""

    @classmethod
    def of(cls, content: Content, result: Result) -> Self:
        return cls(content if isinstance(content, str) else list(map(int, content))).around(result)

    @property
    def end(self) -> int:
        return self.start + len(self.content)

    @property
    def _margin(self) -> int:
        return _MARGIN_CHARACTERS if isinstance(self.content, str) else _MARGIN_TOKENS

    def around(self, result: Result) -> Self:
        """Returns the part that holds a flagged result's spans."""
        first, last = (result.spans[0][0], result.spans[-1][1]) if result.spans else (self.start, self.end)
        start = max(first - self._margin, self.start)
        end = max(min(last + self._margin, start + _LONGEST), start)
        return type(self)(self.content[start - self.start : end - self.start], start)

    def add(self, piece: Content, *, flagged: bool) -> None:
        """Follows a stream, given whether it was flagged before this piece. Until then, it drops the oldest text."""
        kept = self._margin
        if not flagged and len(self.content) > 1.5 * kept:
            self.content, self.start = self.content[-kept:], self.end - kept
        if not len(piece) or len(self.content) >= _LONGEST + 2 * kept:
            return
        if isinstance(piece, str):
            self.content = self.content + piece if isinstance(self.content, str) else piece
        elif isinstance(self.content, list):
            self.content += map(int, piece)
        else:
            self.content = list(map(int, piece))
