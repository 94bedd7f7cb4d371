"""The weave scheme: distortion-free, and keyed by the text just before each token instead of its position."""

import abc
from typing import TYPE_CHECKING, Annotated, Self

import msgspec

from blockmark.errors import ConfigError
from blockmark.schemes.base import Marker, Question, Scorer
from blockmark.schemes.weave.code import MAX_PAYLOAD_BITS, MAX_SALT_BITS
from blockmark.text.reader import Form
from blockmark.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from blockmark.schemes.weave.pattern import Pattern

DEFAULT_PAYLOAD_BITS = 24
# A tenth of the default alpha, which leaves room for several keys and a second look.
DEFAULT_OPENING = 1e-7
NO_OPENING = 1.0
_LEAST_OPENING = 1e-30


class _AnyFormat(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag="weave", tag_field="name"):
    payload_bits: Annotated[int, msgspec.Meta(ge=0, le=MAX_PAYLOAD_BITS)]

    @property
    def name(self) -> str:
        return "weave"

    @property
    def payload_count(self) -> int:
        return 1 << self.payload_bits

    @property
    def warning(self) -> str | None:
        return None

    @abc.abstractmethod
    def pattern(self, secret: bytes, tokenizer: Tokenizer) -> Pattern: ...

    def scorer(self, secret: bytes, tokenizer: Tokenizer, question: Question) -> Scorer:
        if question.paper:
            raise ConfigError("the paper's rule is for block keys, and this keyring has a weave key")
        # Importing Numba takes half a second, which key management need not pay.
        from blockmark.schemes.weave.scorer import WeaveScorer

        return WeaveScorer(self.pattern(secret, tokenizer), question)


class Weave(_AnyFormat, frozen=True):
    """Format 2. A text shows that it is marked before it shows its id, and is read without case or layout."""

    salt_bits: Annotated[int, msgspec.Meta(ge=0, le=MAX_SALT_BITS)] = MAX_SALT_BITS
    opening: Annotated[float, msgspec.Meta(ge=_LEAST_OPENING, le=NO_OPENING)] = DEFAULT_OPENING
    """The p-value at which a text's opening ends and its id begins."""

    @classmethod
    def create(
        cls,
        *,
        payload_bits: int = DEFAULT_PAYLOAD_BITS,
        salt_bits: int = MAX_SALT_BITS,
        opening: float = DEFAULT_OPENING,
    ) -> Self:
        if not 0 <= salt_bits <= MAX_SALT_BITS:
            raise ConfigError(f"a salt has 0 to {MAX_SALT_BITS} bits, not {salt_bits}")
        if not _LEAST_OPENING <= opening <= NO_OPENING:
            raise ConfigError(f"an opening ends at a p-value from {_LEAST_OPENING:g} to 1, not {opening}")
        return cls(_checked(payload_bits), salt_bits, float(opening))

    @property
    def form(self) -> Form:
        return "plain"

    @property
    def has_opening(self) -> bool:
        return self.opening < NO_OPENING

    @property
    def advice(self) -> str:
        if not self.has_opening:
            return "With no opening it misses most of a chat model's posts, and needs about 200 tokens for an id."
        # From docs/figures.md.
        return (
            "Real texts need more. A small chat model at temperature 0.7 is found in about half of its posts at 32 "
            "tokens and in over 80% at 56, and half of its answers name their id by 270. Edits and pasted words cost "
            "more: `blockmark plan` estimates your case. Greedy decoding needs --scheme block."
        )

    def describe(self) -> str:
        opening = f"opening until p = {self.opening:g}" if self.has_opening else "no opening"
        return f"format 2, {self.payload_bits} bits, {self.salt_bits} of salt, {opening}"

    def pattern(self, secret: bytes, tokenizer: Tokenizer) -> Pattern:
        from blockmark.schemes.weave.pattern import Pattern2

        return Pattern2(secret, tokenizer, self.payload_bits, self.salt_bits, opening=self.has_opening)

    def marker(self, secret: bytes, tokenizer: Tokenizer) -> Marker:
        from blockmark.schemes.weave.marker import WeaveMarker

        return WeaveMarker(self.pattern(secret, tokenizer), opening=self.opening)


class Weave1(_AnyFormat, frozen=True):
    """Format 1. Every token carries the id, and a text is read by the model's own tokenizer."""

    @classmethod
    def create(cls, *, payload_bits: int = DEFAULT_PAYLOAD_BITS) -> Self:
        return cls(_checked(payload_bits))

    @property
    def form(self) -> Form:
        return "sent"

    @property
    def advice(self) -> str:
        return (
            "It is of format 1, which misses most of a chat model's short posts. --scheme weave makes one of format 2."
        )

    def describe(self) -> str:
        return f"format 1, {self.payload_bits} bits"

    def pattern(self, secret: bytes, tokenizer: Tokenizer) -> Pattern:
        from blockmark.schemes.weave.pattern import Pattern1

        return Pattern1(secret, tokenizer, self.payload_bits)

    def marker(self, secret: bytes, tokenizer: Tokenizer) -> Marker:
        from blockmark.schemes.weave.marker import WeaveMarker

        return WeaveMarker(self.pattern(secret, tokenizer), opening=NO_OPENING)


def _checked(payload_bits: int) -> int:
    if not 0 <= payload_bits <= MAX_PAYLOAD_BITS:
        raise ConfigError(f"weave carries 0 to {MAX_PAYLOAD_BITS} payload bits, not {payload_bits}")
    return payload_bits
