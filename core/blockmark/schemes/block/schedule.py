"""Which symbol each position asks for and which each token gives. This is the format of marked text."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from blockmark.codes import Code
from blockmark.prf import Permutation, keyed_bytes
from blockmark.schemes.bias import relative_strength
from blockmark.schemes.lattice import Symbols
from blockmark.text.tokenizer import Tokens

# The schedule repeats after as many whole blocks as fit, so that a detector can search all of it.
MAX_POSITIONS = 256
# Up to this size, each block has a shuffle of its own.
_RESHUFFLED_BITS = 8


class BlockSchedule:
    """Block j asks for encode(shuffle j of the payload XOR mask j) XOR pad j.

    With one shuffle for all blocks, whoever has learned one id's pattern could add a codeword to it and get another
    id's. Larger codes have only one all the same: a detector cannot follow each of their ids, so blocks must vote.
    """

    def __init__(self, secret: bytes, code: Code, vocabulary: int, delta: float) -> None:
        self.code = code
        self.blocks = MAX_POSITIONS // code.length
        self._shuffles = self.blocks if code.message_bits <= _RESHUFFLED_BITS else 1
        self.block_length, self.word_length = code.length, code.length * self._shuffles
        self.length = self.blocks * code.length
        self.alphabet, self.radius, self.payload_count = code.alphabet, code.radius, 1 << code.message_bits
        self.strength = relative_strength(delta, code.alphabet)
        self.permutation = Permutation(secret, "block/payload", code.message_bits)
        low_bits = np.uint8(code.alphabet - 1)
        self.splits = keyed_bytes(secret, "block/split", vocabulary * self.blocks).reshape(vocabulary, -1) & low_bits
        masks = keyed_bytes(secret, "block/mask", 16 * self.blocks).reshape(-1, 16)
        # Without the pad, a rotated codeword of a cyclic code would be another payload's codeword.
        pad = keyed_bytes(secret, "block/pad", self.length) & low_bits
        self.offsets = code.encode([int.from_bytes(mask) % self.payload_count for mask in masks]).ravel() ^ pad
        """What message 0 asks for. The code is linear, so any other adds its codeword."""

    def sides(self, tokens: Tokens, before: int) -> Symbols:
        # An id beyond this key's vocabulary belongs to another tokenizer. Any fixed side is fair.
        return self.splits.take(tokens, axis=0, mode="clip")

    def wanted(self, payloads: Sequence[int]) -> Symbols:
        words = [self.code.encode(self.permutation.forward(payloads, block)) for block in range(self._shuffles)]
        return np.tile(np.hstack(words), self.blocks // self._shuffles) ^ self.offsets


class BlockMarker:
    """The paper's Algorithm 1."""

    def __init__(self, schedule: BlockSchedule, delta: float) -> None:
        self.delta = delta
        self._schedule = schedule
        self._wanted = functools.lru_cache(4096)(lambda payload: schedule.wanted([payload])[0].tolist())
        self._side = functools.cache(
            lambda block, symbol: np.packbits(schedule.splits[:, block] == symbol, bitorder="little")
        )

    def favoured(self, payload: int, place: int, before: int) -> NDArray[np.uint8]:
        place %= self._schedule.length
        return self._side(place // self._schedule.block_length, self._wanted(payload)[place])
