"""What one call of the step gives its runner."""

import logging
import traceback
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from blockmark import InputError
from blockmark_stream.records.events import AuthorPost, Deletion, Rejection
from blockmark_stream.records.updates import Alert, Erasure, Update, finals_among

# What can be ended before its time, for lack of room.
Evictable = Literal["stream", "author", "alert", "doubt", "claim"]

_log = logging.getLogger(__name__)


class TextPiece(NamedTuple):
    revision: int
    seq: int
    text: str


@dataclass
class TextChange:
    """What has become of a stream's text. It is worth keeping while the stream is open, and later if it is flagged."""

    replaces: bool = False
    """Whether the pieces that were kept under this name until now are no longer wanted."""
    pieces: list[TextPiece] = field(default_factory=list)
    ended: bool = False


@dataclass
class Output:
    updates: list[Update | Erasure] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)
    posts: list[AuthorPost | Deletion] = field(default_factory=list)
    """What is still to reach the pools, because authors' states are elsewhere."""
    pooled: int = 0
    erased_pool: bool = False
    """Whether the shelf has lost something of which no old copy should stay."""
    texts: dict[str, TextChange] = field(default_factory=dict)
    """By the stream's name."""
    evicted: Counter[Evictable] = field(default_factory=Counter)

    def followed_by(self, later: Output) -> Output:
        """Returns both as one. `later` is from pooling this one's posts."""
        return Output(
            updates=self.updates + later.updates,
            alerts=self.alerts + later.alerts,
            rejections=self.rejections + later.rejections,
            texts=self.texts | {name: self._text_after(name, change) for name, change in later.texts.items()},
            evicted=self.evicted + later.evicted,
            erased_pool=later.erased_pool,
        )

    def _text_after(self, name: str, later: TextChange) -> TextChange:
        earlier = self.texts.get(name)
        if earlier is None or later.replaces:
            return later
        return TextChange(earlier.replaces, earlier.pieces + later.pieces, later.ended)

    def finals(self) -> list[Update]:
        return finals_among(self.updates)

    def reject(self, error: Exception, origin: str, name: str | None) -> None:
        """Confines an error to one subject. A bug would otherwise stop a partition again at every replay."""
        if not isinstance(error, InputError):
            _log.error("cannot score %s:\n%s", origin, "".join(traceback.format_tb(error.__traceback__)))
            error = InputError(
                "internal_error", f"scoring it raised {type(error).__name__}; this is a bug in Blockmark"
            )
        self.rejections.append(Rejection.of(error, origin, name))
