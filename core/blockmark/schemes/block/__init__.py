"""The block scheme: every block of tokens spells a designated codeword, one bit a token."""

from typing import Annotated, Self

import msgspec

from blockmark.codes import DEFAULT_CODE, Code
from blockmark.errors import ConfigError
from blockmark.schemes.base import Marker, Question, Scorer
from blockmark.schemes.block.schedule import BlockMarker, Schedule
from blockmark.text.tokenizer import Tokenizer

DEFAULT_DELTA = 3.0
MAX_DELTA = 30.0


class Block(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag="block", tag_field="name"):
    delta: Annotated[float, msgspec.Meta(gt=0, le=MAX_DELTA)]
    hard: bool
    code: Code

    @classmethod
    def create(
        cls,
        *,
        delta: float = DEFAULT_DELTA,
        hard: bool = False,
        code: str = DEFAULT_CODE,
        payload_bits: int | None = None,
    ) -> Self:
        if not 0 < delta <= MAX_DELTA:
            raise ConfigError(f"delta must be above 0 and at most {MAX_DELTA:g}, not {delta}")
        built = Code.build(code)
        if payload_bits not in (None, built.message_bits):
            raise ConfigError(f"code {code} carries {built.message_bits} payload bits, not {payload_bits}")
        return cls(delta, hard, built)

    @property
    def name(self) -> str:
        return "block"

    @property
    def payload_count(self) -> int:
        return 1 << self.code.message_bits

    @property
    def advice(self) -> str:
        return "Real texts need about 100 tokens. To watch short or edited posts, use --scheme weave."

    def describe(self) -> str:
        return f"{self.code.name}, {'hard' if self.hard else f'delta {self.delta:g}'}"

    def marker(self, secret: bytes, tokenizer: Tokenizer) -> Marker:
        return BlockMarker(Schedule(secret, self.code, tokenizer.size), self.delta, hard=self.hard)

    def scorer(self, secret: bytes, tokenizer: Tokenizer, question: Question) -> Scorer:
        # Importing Numba takes half a second, which key management and generation need not pay.
        from blockmark.schemes.block.calibrated import CalibratedScorer
        from blockmark.schemes.block.paper import PaperScorer

        schedule = Schedule(secret, self.code, tokenizer.size)
        if question.rule == "paper":
            return PaperScorer(schedule, question)
        return CalibratedScorer(schedule, question)
