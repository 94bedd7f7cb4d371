"""The watermark schemes. Code outside this package never branches on a scheme's name."""

from blockmark.schemes.block import Block

Scheme = Block

__all__ = ["Block", "Scheme"]
