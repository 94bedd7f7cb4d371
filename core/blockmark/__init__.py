"""Marks LLM output with an id and finds that mark in text."""

from typing import TYPE_CHECKING, Any

from blockmark.detector import Detector, Stream
from blockmark.errors import BlockmarkError, ConfigError, InputError
from blockmark.keys import Key, Keyring
from blockmark.result import Result
from blockmark.schemes import Block, Codebook, Weave
from blockmark.schemes.paper_rule import PaperRule

if TYPE_CHECKING:
    from blockmark.generation import marking as marking

__all__ = [
    "Block",
    "BlockmarkError",
    "Codebook",
    "ConfigError",
    "Detector",
    "InputError",
    "Key",
    "Keyring",
    "PaperRule",
    "Result",
    "Stream",
    "Weave",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, because it needs torch.
    if name == "marking":
        from blockmark.generation import marking

        return marking
    raise AttributeError(f"module 'blockmark' has no attribute {name!r}")
