"""The codebook scheme: 128 tokens spell a payload's secret pseudorandom word, one bit a token."""

import math
from typing import Annotated, Self

import msgspec

from blockmark import bounds
from blockmark.errors import ConfigError
from blockmark.schemes.base import Marker, Question, Scorer
from blockmark.schemes.bias import MAX_DELTA, check_delta, describe_bias, typical_error
from blockmark.schemes.codebook.words import WORD_BITS, CodebookMarker, Words, threshold_distance
from blockmark.text.reader import Form
from blockmark.text.tokenizer import Tokenizer

DEFAULT_DELTA = 6.0
MAX_PAYLOAD_BITS = 24


class Codebook(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag="codebook", tag_field="name"):
    delta: Annotated[float, msgspec.Meta(gt=0, le=MAX_DELTA)]
    hard: bool
    payload_bits: Annotated[int, msgspec.Meta(ge=0, le=MAX_PAYLOAD_BITS)]

    @classmethod
    def create(cls, *, delta: float = DEFAULT_DELTA, hard: bool = False, payload_bits: int = MAX_PAYLOAD_BITS) -> Self:
        check_delta(delta)
        if not 0 <= payload_bits <= MAX_PAYLOAD_BITS:
            raise ConfigError(f"codebook carries 0 to {MAX_PAYLOAD_BITS} payload bits, not {payload_bits}")
        return cls(float(delta), hard, payload_bits)

    @property
    def name(self) -> str:
        return "codebook"

    @property
    def form(self) -> Form:
        return "sent"

    @property
    def payload_count(self) -> int:
        return 1 << self.payload_bits

    @property
    def bias(self) -> float:
        return math.inf if self.hard else self.delta

    @property
    def advice(self) -> str:
        return (
            f"Blind, it needs a text's start and allows {threshold_distance(1e-6, self.payload_count)} wrong bits in "
            f"{WORD_BITS}. Detect with --payloads to follow edits, or use --scheme weave for short or edited posts."
        )

    @property
    def warning(self) -> str | None:
        error = typical_error(self.bias)
        if bounds.block_success(WORD_BITS, threshold_distance(1e-6, self.payload_count), error) > 0.5:
            return None
        return (
            f"codebook cannot work at {describe_bias(self.bias)}: about {error:.0%} of tokens would be off target, "
            "and most ids would not be found blind. Raise --delta."
        )

    def describe(self) -> str:
        return f"{self.payload_bits} bits, {describe_bias(self.bias)}"

    def schedule(self, secret: bytes, tokenizer: Tokenizer) -> Words:
        return Words(secret, self.payload_count, self.bias)

    def marker(self, secret: bytes, tokenizer: Tokenizer) -> Marker:
        return CodebookMarker(self.schedule(secret, tokenizer), tokenizer.size, self.bias)

    def scorer(self, secret: bytes, tokenizer: Tokenizer, question: Question) -> Scorer:
        from blockmark.schemes.codebook.nearest import NearestScorer
        from blockmark.schemes.lattice.scorer import LatticeScorer
        from blockmark.schemes.lattice.search import listed_payloads

        if question.paper:
            raise ConfigError("the paper's rule is for block keys, and this keyring has a codebook key")
        words = self.schedule(secret, tokenizer)
        if question.issued is not None and question.issued.is_short:
            return LatticeScorer(words, question.threshold, listed_payloads(self.payload_count, question.issued))
        return NearestScorer(words, tokenizer, question)
