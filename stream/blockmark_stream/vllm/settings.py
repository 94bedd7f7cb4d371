"""The plugin's settings. They pass through the environment, because vLLM logs its command line."""

import os
from typing import Annotated, Any, Self

import msgspec

from blockmark import ConfigError
from blockmark.marking.recording import RECEIPT_DAYS
from blockmark.text.tokenizer import Tokenizer, load_tokenizer

# Other methods accept a draft that the mark did not pick.
_EXACT_REJECTION = ("standard", "block")


class Settings(msgspec.Struct, frozen=True, rename=lambda name: f"BLOCKMARK_{name.upper()}"):
    keys: str
    ledger: str | None = None
    receipt_days: float = RECEIPT_DAYS
    payload: Annotated[int, msgspec.Meta(ge=0)] | None = None
    """The id of requests that name nobody. With None, they are refused."""
    allow_unmarked: bool = False

    @classmethod
    def from_environment(cls) -> Self:
        try:
            return msgspec.convert({name: value for name, value in os.environ.items() if value}, cls, strict=False)
        except msgspec.ValidationError as error:
            raise ConfigError(f"Blockmark's variables are wrong: {error}") from None

    def __repr__(self) -> str:
        return f"Settings(keys={self.keys!r})"  # a ledger's URL may hold a password


def tokenizer_of(config: Any) -> Tokenizer:
    return load_tokenizer(config.model_config.tokenizer)


def check_engine(config: Any) -> None:
    """Raises ConfigError if a vLLM configuration would lose the mark, or give wrong answers under it."""
    model, drafts = config.model_config, config.speculative_config
    conflicts = {
        "--watermark-config": config.watermark_config is not None,
        f"--logprobs-mode {model.logprobs_mode}": model.logprobs_mode.startswith("processed"),
        "--return-sampling-mask": model.return_sampling_mask,
        "--enable-trace-replay": model.enable_trace_replay,
        "a diffusion model": model.is_diffusion,
        "VLLM_USE_RUST_FRONTEND": os.environ.get("VLLM_USE_RUST_FRONTEND", "0") != "0",
    }
    if drafts:
        method = drafts.rejection_sample_method
        conflicts[f"rejection_sample_method {method}"] = method not in _EXACT_REJECTION
        conflicts["drafts with --enable-batch-sharded-sampling"] = config.parallel_config.enable_batch_sharded_sampling
    if found := [name for name, holds in conflicts.items() if holds]:
        raise ConfigError(f"Blockmark cannot mark with {' or '.join(found)}; start vLLM without it")
