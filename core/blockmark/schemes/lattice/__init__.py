"""The shift-aware check, for schemes whose mark asks for one symbol at each position of a repeating schedule."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from blockmark.text.tokenizer import Tokens

Symbols = NDArray[np.uint8]
# Names the payloads that a segment's sides could be spelling.
Finder = Callable[[Symbols], list[int]]


class Schedule(Protocol):
    """Over keys, the symbols that one payload asks for must be uniform and independent, of the sides too."""

    length: int
    block_length: int
    word_length: int
    """Two payloads' symbols differ in a pattern that repeats after this many positions."""
    alphabet: int
    radius: int
    """The errors that a matching block may have."""
    payload_count: int
    strength: float
    """That of a typical mark, as a share of the default key's. At most 1."""

    def sides(self, tokens: Tokens, before: int) -> Symbols:
        """(tokens, blocks): the symbol that each token gives in each block. `before` precedes the first."""

    def wanted(self, payloads: Sequence[int]) -> Symbols:
        """(payloads, length)."""
