"""The block scheme: every block of tokens spells a designated codeword, one symbol a token."""

import math
from typing import Annotated, Self

import msgspec

from blockmark import bounds
from blockmark.codes import DEFAULT_CODE, Code, build_code
from blockmark.errors import ConfigError
from blockmark.schemes.base import Marker, Question, Scorer
from blockmark.schemes.bias import MAX_DELTA, check_delta, describe_bias, typical_error
from blockmark.schemes.block.schedule import MAX_POSITIONS, BlockMarker, BlockSchedule
from blockmark.text.reader import Form
from blockmark.text.tokenizer import Tokenizer

DEFAULT_DELTA = 3.0
# Up to this size, a blind detector tries every payload. Beyond it, it decodes.
ENUMERATED_BITS = 12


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
        code: str | Code = DEFAULT_CODE,
        payload_bits: int | None = None,
    ) -> Self:
        check_delta(delta)
        built = build_code(code) if isinstance(code, str) else code
        if payload_bits not in (None, built.message_bits):
            raise ConfigError(f"code {built.name} carries {built.message_bits} payload bits, not {payload_bits}")
        return cls(float(delta), hard, built)

    @property
    def name(self) -> str:
        return "block"

    @property
    def form(self) -> Form:
        return "sent"

    @property
    def payload_count(self) -> int:
        return 1 << self.code.message_bits

    @property
    def bias(self) -> float:
        return math.inf if self.hard else self.delta

    @property
    def advice(self) -> str:
        return (
            "Real texts need 64 to 100 tokens or more. It changes the text's quality, and lets one user forge "
            "another's id. Unless you decode greedily, use --scheme weave."
        )

    @property
    def warning(self) -> str | None:
        if _works(self.code, self.bias):
            return None
        enough = next((delta for delta in range(1, 11) if _works(self.code, delta)), None)
        return (
            f"{self.code.name} cannot work at {describe_bias(self.bias)}: about "
            f"{typical_error(self.bias, self.code.alphabet):.0%} of tokens would be off target, and most ids "
            f"would not be found blind. Use {f'--delta {enough} or more' if enough else '--hard'}, or a smaller K."
        )

    def describe(self) -> str:
        return f"{self.code.name}, {describe_bias(self.bias)}"

    def schedule(self, secret: bytes, tokenizer: Tokenizer) -> BlockSchedule:
        return BlockSchedule(secret, self.code, tokenizer.size, self.bias)

    def marker(self, secret: bytes, tokenizer: Tokenizer) -> Marker:
        return BlockMarker(self.schedule(secret, tokenizer), self.bias)

    def scorer(self, secret: bytes, tokenizer: Tokenizer, question: Question) -> Scorer:
        # Importing Numba takes half a second, which key management and generation need not pay.
        from blockmark.schemes.block.finder import CodewordFinder
        from blockmark.schemes.block.paper import PaperScorer
        from blockmark.schemes.lattice.halves import HalvesScorer
        from blockmark.schemes.lattice.scorer import LatticeScorer
        from blockmark.schemes.lattice.search import every_payload, found_payloads

        schedule = self.schedule(secret, tokenizer)
        if question.paper:
            return PaperScorer(schedule, question.paper, question.issued)
        if self.code.message_bits <= ENUMERATED_BITS:
            return LatticeScorer(schedule, question.threshold, every_payload(self.payload_count, question))
        finder = CodewordFinder(schedule)
        if question.issued is None and not question.list_lost:
            return LatticeScorer(schedule, question.threshold, found_payloads(self.payload_count, finder))
        return HalvesScorer(schedule, question, finder)


def _works(code: Code, delta: float) -> bool:
    """Tells whether a typical unedited text of one schedule's length gives up its id blind, at alpha 1e-6."""
    error, blocks = typical_error(delta, code.alphabet), MAX_POSITIONS // code.length
    evidence = blocks * code.length * bounds.divergence(1 - error, 1 / code.alphabet)
    if evidence < 1.2 * math.log(1e6 * 2**code.message_bits):
        return False
    # The decoder sees each symbol's vote over the blocks, which the right side must win against each wrong one.
    rival = error / (code.alphabet - 1)
    voters = round(blocks * (1 - error + rival))
    voters += voters % 2 - 1  # a tie is as good as one vote less
    outvoted = min((code.alphabet - 1) * bounds.at_least(voters // 2 + 1, voters, rival / (1 - error + rival)), 1)
    # A soft decoder reaches well beyond the radius.
    reach = max(code.radius, len(code.checks) // 5)
    return code.message_bits <= ENUMERATED_BITS or bounds.block_success(code.length, reach, outvoted) > 0.5
