"""Reads the JSON that vLLM takes as --watermark-config. No error quotes it, since it may hold the key."""

import re
from pathlib import Path
from typing import Literal

import msgspec

from blockmark import ConfigError
from blockmark.key_file import redact
from blockmark.schemes.vllm import DEFAULT_CONTEXT_WIDTH, DEFAULT_DUAL_ALPHA, Vllm

_MOST_CHARACTERS = 1 << 16


class _Config(msgspec.Struct, forbid_unknown_fields=True):
    key: int | str | None = None
    key_file: str | None = None
    algorithm: Literal["gumbel", "dual_key_gumbel"] = "gumbel"
    alpha: float = DEFAULT_DUAL_ALPHA
    context_width: int = DEFAULT_CONTEXT_WIDTH
    prf: Literal["philox"] = "philox"
    # These say only which tokens go unmarked.
    deduplicate_contexts: object = None
    deduplicate_contexts_max_history: object = None
    allow_target_only_watermarking: object = None
    enforce: object = None


def read_watermark_config(path: Path) -> tuple[int, Vllm]:
    """Returns the key and its scheme. A file that holds only the key stands for vLLM's default settings."""
    text = _text_of(path)
    try:
        config = _Config(key=text) if text.isdecimal() else msgspec.json.decode(text, type=_Config)
    except (msgspec.DecodeError, RecursionError) as error:
        cause = re.sub(r"\d{6,}", "...", redact(str(error)))
        raise ConfigError(f"{path} is neither the JSON of a --watermark-config nor a key: {cause}") from None
    if (config.key is None) == (config.key_file is None):
        raise ConfigError(f"{path} must have either key or key_file")
    key = str(config.key) if config.key_file is None else _text_of(path.parent / config.key_file)
    if not re.fullmatch("[0-9]{1,20}", key):
        raise ConfigError("a vLLM key is a whole number below 2 ** 64, in decimal")
    dual_alpha = config.alpha if config.algorithm == "dual_key_gumbel" else None
    return int(key), Vllm.create(context_width=config.context_width, dual_alpha=dual_alpha)


def _text_of(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(_MOST_CHARACTERS).strip()
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8 text')}") from None
