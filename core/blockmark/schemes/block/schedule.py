"""Which bit each position asks for and which bit each token gives. This is the format of marked text."""

from collections.abc import Sequence

import numpy as np

from blockmark.codes import Code
from blockmark.prf import keyed_bytes, keyed_permutation

# The schedule repeats after this many blocks, so one byte holds a token's bit for each of them.
BLOCKS = 8


class Schedule:
    """Block j asks for encode(permute(payload) XOR mask j) XOR pad j.

    `splits` has shape (vocabulary,): bit j of a token's byte is its side of block j's split.
    `bits` has shape (payloads, length).
    """

    def __init__(self, secret: bytes, code: Code, vocabulary: int) -> None:
        self.code = code
        self.length = BLOCKS * code.length
        self.splits = keyed_bytes(secret, "block/split", vocabulary)
        payloads = 1 << code.message_bits
        masks = keyed_bytes(secret, "block/mask", 8 * BLOCKS).view(">u8") % payloads
        messages = keyed_permutation(secret, "block/payload", payloads)[:, None] ^ masks.astype(np.intp)
        # Without the pad, a rotated codeword of a cyclic code would be another payload's codeword.
        pad = keyed_bytes(secret, "block/pad", self.length) & 1
        self.bits = code.encode(messages).reshape(payloads, self.length) ^ pad


class BlockMarker:
    """The paper's Algorithm 1."""

    def __init__(self, schedule: Schedule, delta: float, *, hard: bool) -> None:
        self._schedule = schedule
        sides = schedule.splits >> np.arange(BLOCKS, dtype=np.uint8)[:, None] & 1
        on_target = (sides[:, None] == np.arange(2)[:, None]).reshape(2 * BLOCKS, -1)
        self.boosts = np.where(on_target, *((0.0, -np.inf) if hard else (delta, 0.0))).astype(np.float32)

    def choose(self, payloads: Sequence[int], positions: Sequence[int]) -> list[int]:
        schedule = self._schedule
        places = (position % schedule.length for position in positions)
        return [
            2 * (place // schedule.code.length) + int(schedule.bits[payload, place])
            for payload, place in zip(payloads, places, strict=True)
        ]
