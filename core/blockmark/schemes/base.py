"""What a scheme provides: a way to mark the next token, and a way to add tokens to evidence."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol, Self, runtime_checkable

import msgspec
import numpy as np
from numpy.typing import NDArray

from blockmark.id_list import IdList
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
# Beside an issued list, this much of the prior is spread over all payloads, and the rest over the listed ones.
BLIND_SHARE = 0.5


class Window(NamedTuple):
    """The tokens of a text from number `first` on."""

    tokens: Tokens
    first: int
    locate: Callable[[int], int]
    """Gives the place at which a token of the window starts, or at which the last one ends."""
    sent_as: Literal["text", "tokens"]
    """Places count characters in a text, and tokens otherwise. Only a text's tokens are sure to be spelled as usual."""

    @classmethod
    def of_tokens(cls, tokens: Tokens, first: int = 0) -> Self:
        return cls(tokens, first, int, "tokens")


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
    """The payload, whether or not it was issued. It is in decimal, since msgpack's numbers end at 64 bits."""
    payload_confidence: float | None = None


class Question(NamedTuple):
    """What a detector asks of one key."""

    threshold: float
    """The evidence at which this key alone flags a text."""
    issued: IdList | None = None
    """The payloads that were issued, of which at least one is within this key's range. None asks blind."""
    paper: PaperRule | None = None
    list_lost: bool = False
    """Whether the text began under a list that is no longer known, and so has only the blind half of the prior."""


class Scorer(Protocol):
    block_length: int
    shortest: int
    """The fewest tokens that can reach the threshold."""

    def read_whole(self, windows: Sequence[Window]) -> list[Reading]:
        """Returns, for each text, what the last reading of `read` would be."""

    def read(self, state: bytes, window: Window, *, final: bool) -> tuple[list[Reading], bytes, int]:
        """Returns one reading for each newly completed block, and a last one if `final`.

        Also returns the new state, which starts empty, and the first token that the next window must hold.
        """


@runtime_checkable
class PoolingScorer(Protocol):
    """A scorer whose evidence adds up over separate posts."""

    def pool(self, state: bytes, post: Tokens, list_share: float) -> tuple[Reading, bytes]:
        """Returns the reading over this post and the earlier ones, and the new state, which starts empty.

        A pool may meet many issued lists, so the present one gets only `list_share` of the lists' half of the prior.
        """

    def pooled(self, state: bytes) -> Reading:
        """Returns the reading that `pool` returned with this state."""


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
