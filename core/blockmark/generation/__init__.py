"""Marking during generation. This is the only part of Blockmark that imports torch."""

from blockmark.errors import ConfigError

try:
    from blockmark.generation.generator import Generator, Sampling
    from blockmark.generation.hook import marking
except ModuleNotFoundError as error:
    if error.name not in ("torch", "transformers"):
        raise
    raise ConfigError("generating text needs torch and transformers: install blockmark[generate]") from None

__all__ = ["Generator", "Sampling", "marking"]
