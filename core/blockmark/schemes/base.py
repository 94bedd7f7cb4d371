"""What a scheme provides: a way to mark the next token, and a way to add tokens to evidence."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self, runtime_checkable

import msgspec
import numpy as np
from numpy.typing import NDArray

from blockmark.id_list import IdList
from blockmark.schemes.paper_rule import PaperRule
from blockmark.text.tokenizer import Tokens

Span = tuple[int, int]
Counts = NDArray[np.int64]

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


class Texts(NamedTuple):
    """Whole texts, with their tokens in one row. Most hold no evidence, and never need a window."""

    tokens: Tokens
    bounds: NDArray[np.int64]
    """Text i has `tokens[bounds[i]:bounds[i + 1]]`."""
    window: Callable[[int], Window]


class Reading(msgspec.Struct, frozen=True, array_like=True):
    """What one key's scorer says of a text so far."""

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

    def followed_by_nothing(self, tokens: int, blocks: int) -> Self:
        """Returns the reading of a longer text, whose later blocks add no evidence."""
        block_map = (self.block_map + "0" * (blocks - self.blocks))[-BLOCK_MAP_LENGTH:] if self.block_map else ""
        return msgspec.structs.replace(self, tokens=tokens, blocks=blocks, block_map=block_map)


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

    def read_whole(self, texts: Texts) -> dict[int, Reading]:
        """Returns, by each text's index, what the last reading of `read` would be.

        It may leave out a text whose reading is `blank`.
        """

    def read(self, state: bytes, window: Window, *, final: bool) -> tuple[list[Reading], bytes, int]:
        """Returns one reading for each newly completed block, and a last one if `final`.

        Also returns the new state, which starts empty, and the first token that the next window must hold.
        """


def blank(scorer: Scorer, tokens: int) -> Reading:
    """Returns the reading of a whole text that holds no evidence."""
    return Reading(tokens, 0.0, tokens // scorer.block_length)


class WindowScorer(abc.ABC):
    """A scorer that needs a window for each whole text, unless that is too short to hold any evidence."""

    block_length: int
    shortest: int

    @abc.abstractmethod
    def read_windows(self, windows: Sequence[Window]) -> list[Reading]: ...

    def read_whole(self, texts: Texts) -> dict[int, Reading]:
        chosen = np.flatnonzero(np.diff(texts.bounds) >= min(self.shortest, self.block_length)).tolist()
        return dict(zip(chosen, self.read_windows([texts.window(index) for index in chosen]), strict=True))


class Advice(NamedTuple):
    """What a language model expected at each token of a text."""

    forecast: NDArray[np.float32]
    """(tokens, 3): the token's log-probability, its distribution's entropy and the highest probability, or NaN."""
    rivals: Tokens
    """(tokens, n): likely pieces of the plain reading, all different from each other and from the token's own."""
    rival_chances: NDArray[np.float32]
    """(tokens, n): their probabilities. Where one is 0, there is no such rival."""


@runtime_checkable
class AdvisedScorer(Protocol):
    """A scorer that can stake more on the tokens that a language model takes for free choices."""

    def read_advised(self, window: Window, advice: Advice) -> Reading:
        """Returns the reading of a whole text."""


@runtime_checkable
class PoolingScorer(Protocol):
    """A scorer whose evidence adds up over separate posts."""

    def read_id(self, keyed: Any, list_share: float) -> Reading: ...


@runtime_checkable
class BiasMarker(Protocol):
    """Marks by adding to the logits, before they are truncated."""

    delta: float
    """Infinity forbids all other tokens."""

    def favoured(self, payload: int, place: int, before: int) -> NDArray[np.uint8]:
        """Returns a bit for each token, lowest first. It is set if the token would carry the mark at this place."""


Turn = bytes
"""All that the choice of a text's next token depends on, in its marker's own layout."""
# A turn starts with this many bytes of context, which is what its keyed numbers depend on.
CONTEXT_LENGTH = 16
DRAW_BITS = 31


class SamplingMarker(Protocol):
    """Marks by choosing among some draws from the final distribution. It serves many texts in one call."""

    def first_turn(self, payload: int, randomness: bytes) -> Turn: ...

    def next_turns(self, turns: Sequence[Turn], recent: Tokens, kept: Counts, lengths: Counts) -> list[Turn]:
        """Returns the turn after each, for texts in which a detector will read `lengths` tokens.

        Each row of `recent` starts with the last `kept` of those.
        """

    def carries(self, token: int) -> bool:
        """Tells whether picking this token uses the keyed numbers of its turn's context."""

    def random_numbers(self, turns: Sequence[Turn]) -> NDArray[np.int32]:
        """Returns (turns, draws, 2) numbers of DRAW_BITS, with which the caller draws tokens."""

    def pick(self, turns: Sequence[Turn], unused: Sequence[bool], draws: NDArray[np.int32]) -> NDArray[np.int32]:
        """Returns one of each row's draws. Over keys, each token keeps its chance.

        A context that is not `unused` gets a plain draw. Marking it again would repeat the choice, and loop.
        """


Marker = BiasMarker | SamplingMarker


def add_span(spans: tuple[Span, ...], start: int, end: int) -> tuple[Span, ...]:
    """Appends a span, joined with the last ones that it touches."""
    while spans and start <= spans[-1][1]:
        start, end, spans = min(start, spans[-1][0]), max(end, spans[-1][1]), spans[:-1]
    return (*spans, (start, end)) if len(spans) < MAX_SPANS else spans
