"""What a scheme provides: a way to mark the next token, and a way to add tokens to evidence."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import msgspec
import numpy as np
from numpy.typing import NDArray

from blockmark.schemes.paper_rule import PaperRule
from blockmark.text.tokenizer import Tokens

Span = tuple[int, int]
Context = tuple[int, ...]

# Results list this many of the latest blocks and of the first spans, which bounds a stream's state.
BLOCK_MAP_LENGTH = 64
MAX_SPANS = 100
# Stands for the tokens before a text's first.
NO_TOKEN = 0xFFFFFFFF
PAYLOAD_CERTAINTY = 0.999


class Window(NamedTuple):
    """The tokens of a text from number `first` on."""

    tokens: Tokens
    first: int
    locate: Callable[[int], int]
    """The character at which a token of the window starts, or at which the last one ends.

    It is `int` for a text that was sent as token ids.
    """


class Reading(msgspec.Struct, frozen=True, array_like=True):
    """What one key says of a text so far."""

    tokens: int = 0
    evidence: float = 0.0
    """It only grows, and on unmarked text ever reaches x with probability at most 1 / x."""
    blocks: int = 0
    blocks_matched: int = 0
    block_map: str = ""
    spans: tuple[Span, ...] = ()
    payload: str | None = None
    """In decimal, since msgpack has no whole numbers beyond 64 bits."""
    payload_confidence: float | None = None


class Question(NamedTuple):
    """What a detector asks of one key."""

    threshold: float
    """The evidence at which this key alone flags a text."""
    issued: tuple[int, ...] | None = None
    """In order. Some may be beyond this key's range."""
    paper: PaperRule | None = None


class Scorer(Protocol):
    block_length: int
    shortest: int
    """The fewest tokens that can reach the threshold."""

    def read_whole(self, windows: Sequence[Window]) -> list[Reading]:
        """For each text, what the last reading of `read` would be."""

    def read(self, state: bytes, window: Window, *, final: bool) -> tuple[list[Reading], bytes, int]:
        """One reading for each newly completed block, and a last one if `final`.

        Also returns the new state, which starts empty, and the first token that the next window must hold.
        """


@runtime_checkable
class PoolingScorer(Protocol):
    """A scorer whose evidence adds up over separate posts."""

    def pool(self, state: bytes, post: Tokens) -> tuple[Reading, bytes]:
        """The reading over this post and the earlier ones, and the new state, which starts empty."""


@runtime_checkable
class BiasMarker(Protocol):
    """Marks by adding to the logits, before they are truncated."""

    delta: float
    """Infinity forbids all other tokens."""

    def favoured(self, payload: int, text: Sequence[int]) -> NDArray[np.bool_]:
        """(vocabulary,): the tokens that would carry the mark after the tokens of `text`."""


class SamplingMarker(Protocol):
    """Marks by drawing the token itself, from the final distribution."""

    def context(self, text: Sequence[int]) -> Context:
        """All that the choice of the next token depends on, of the tokens so far."""

    def pick(
        self,
        payload: int,
        context: Context,
        tokens: NDArray[np.intp],
        chances: NDArray[np.float64],
        rng: np.random.Generator,
    ) -> int:
        """One of `tokens`. Over keys each has its chance, provided that a text never offers one `context` twice."""


Marker = BiasMarker | SamplingMarker


def add_span(spans: tuple[Span, ...], start: int, end: int) -> tuple[Span, ...]:
    """Appends a span, joined with the last ones that it touches."""
    while spans and start <= spans[-1][1]:
        start, end, spans = min(start, spans[-1][0]), max(end, spans[-1][1]), spans[:-1]
    return (*spans, (start, end)) if len(spans) < MAX_SPANS else spans
