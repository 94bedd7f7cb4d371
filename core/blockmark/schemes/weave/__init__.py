"""The weave scheme: distortion-free, and keyed by the two tokens before each one instead of its position."""

from typing import Annotated, Self

import msgspec

from blockmark.errors import ConfigError
from blockmark.schemes.base import Marker, Question, Scorer
from blockmark.schemes.weave.pattern import MAX_PAYLOAD_BITS, Pattern, WeaveMarker
from blockmark.text.tokenizer import Tokenizer

DEFAULT_PAYLOAD_BITS = 24


class Weave(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag="weave", tag_field="name"):
    payload_bits: Annotated[int, msgspec.Meta(ge=0, le=MAX_PAYLOAD_BITS)]

    @classmethod
    def create(cls, *, payload_bits: int = DEFAULT_PAYLOAD_BITS) -> Self:
        if not 0 <= payload_bits <= MAX_PAYLOAD_BITS:
            raise ConfigError(f"weave carries 0 to {MAX_PAYLOAD_BITS} payload bits, not {payload_bits}")
        return cls(payload_bits)

    @property
    def name(self) -> str:
        return "weave"

    @property
    def payload_count(self) -> int:
        return 1 << self.payload_bits

    @property
    def advice(self) -> str:
        return "Real texts need about 64 tokens, and fewer with fewer --payload-bits or a list of issued --payloads."

    @property
    def warning(self) -> str | None:
        return None

    def describe(self) -> str:
        return f"{self.payload_bits} bits"

    def marker(self, secret: bytes, tokenizer: Tokenizer) -> Marker:
        return WeaveMarker(Pattern(secret, self.payload_bits))

    def scorer(self, secret: bytes, tokenizer: Tokenizer, question: Question) -> Scorer:
        if question.paper:
            raise ConfigError("the paper's rule is for block keys, and this keyring has a weave key")
        from blockmark.schemes.weave.scorer import WeaveScorer

        return WeaveScorer(Pattern(secret, self.payload_bits), tokenizer, question)
