"""vLLM's built-in watermark, which is read and never written. It carries no id."""

import hashlib
from typing import Annotated, Self

import msgspec

from blockmark.errors import ConfigError
from blockmark.schemes.base import Question, Scorer
from blockmark.text.reader import Form
from blockmark.text.tokenizer import Tokenizer, TokenizerRef

KEY_BYTES = 8
MAX_CONTEXT_WIDTH = 32
DEFAULT_CONTEXT_WIDTH, DEFAULT_DUAL_ALPHA = 4, 0.1


class Vllm(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag="vllm", tag_field="name"):
    context_width: Annotated[int, msgspec.Meta(ge=1, le=MAX_CONTEXT_WIDTH)]
    dual_alpha: Annotated[float, msgspec.Meta(ge=0, le=1)] | None
    """Under dual_key_gumbel, the share of tokens that its second key marks."""

    @classmethod
    def create(cls, *, context_width: int = DEFAULT_CONTEXT_WIDTH, dual_alpha: float | None = None) -> Self:
        if not 1 <= context_width <= MAX_CONTEXT_WIDTH:
            raise ConfigError(f"context_width must be from 1 to {MAX_CONTEXT_WIDTH}, not {context_width}")
        if dual_alpha is not None and not 0 <= dual_alpha <= 1:
            raise ConfigError(f"a dual key's alpha must be from 0 to 1, not {dual_alpha}")
        return cls(context_width, dual_alpha)

    def secret_of(self, key: int, tokenizer: TokenizerRef) -> bytes:
        """Returns vLLM's key, and then what gives it another key id under other settings or another tokenizer."""
        if not 0 <= key < 1 << (8 * KEY_BYTES):
            raise ConfigError("a vLLM key is a whole number below 2 ** 64")
        rest = hashlib.sha256(msgspec.json.encode([self, tokenizer.fingerprint])).digest()
        return key.to_bytes(KEY_BYTES) + rest[KEY_BYTES:]

    @property
    def name(self) -> str:
        return "vllm"

    @property
    def form(self) -> Form:
        return "sent"

    @property
    def payload_count(self) -> int:
        return 1

    def describe(self) -> str:
        kind = "single key" if self.dual_alpha is None else f"dual key with alpha {self.dual_alpha:g}"
        return f"{kind}, context of {self.context_width}"

    def scorer(self, secret: bytes, tokenizer: Tokenizer, question: Question) -> Scorer:
        if question.paper:
            raise ConfigError("the paper's rule is for block keys, and this keyring has a vLLM key")
        from blockmark.schemes.vllm.pattern import VllmPattern
        from blockmark.schemes.weave.scorer import WeaveScorer

        pattern = VllmPattern(secret[:KEY_BYTES], tokenizer, self.context_width, self.dual_alpha)
        return WeaveScorer(pattern, question._replace(issued=None, list_lost=False))
