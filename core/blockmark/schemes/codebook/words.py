"""Each payload's word and each token's bit. This is the format of marked text."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from blockmark.prf import BlockCipher, keystream
from blockmark.schemes.base import NO_TOKEN
from blockmark.schemes.bias import relative_strength
from blockmark.schemes.lattice import Symbols
from blockmark.text.tokenizer import Tokens

WORD_BITS = 128
# 256 KB of words, which stay in the processor's cache while they are searched.
_WORDS_AT_ONCE = 1 << 14


class Words:
    """A payload's word is that block of a keystream. A text longer than a word repeats it."""

    length = word_length = WORD_BITS
    block_length, alphabet, radius = 32, 2, 7

    def __init__(self, secret: bytes, payload_count: int, delta: float) -> None:
        self.payload_count, self.strength = payload_count, relative_strength(delta)
        self._keystream = functools.partial(keystream, secret, "codebook/word")
        self._words, self._splits = BlockCipher(secret, "codebook/word"), BlockCipher(secret, "codebook/split")

    def wanted(self, payloads: Sequence[int]) -> Symbols:
        counters = np.zeros((len(payloads), 2), ">u8")
        counters[:, 1] = payloads
        return _bits_of(self._words.encrypt(counters.view(np.uint8)) if payloads else b"").reshape(-1, WORD_BITS)

    def table(self) -> Iterator[NDArray[np.uint64]]:
        """Every word in order, as chunks of shape (n, 2) that share one buffer.

        AES makes them as fast as memory could supply them, so the 256 MB are never stored.
        """
        count, stream = min(_WORDS_AT_ONCE, self.payload_count), self._keystream()
        zeros, buffer = bytes(16 * count), bytearray(16 * count + 16)
        chunk = np.frombuffer(buffer, "<u8", 2 * count).reshape(count, 2)
        for _ in range(self.payload_count // count):
            stream.update_into(zeros, buffer)
            yield chunk

    def split(self, before: int, vocabulary: int) -> NDArray[np.uint8]:
        """Every token's bit after this one, packed with the lowest first. One AES block gives 128 of them."""
        inputs = np.empty((-(-vocabulary // 128), 2), "<u8")
        inputs[:, 0], inputs[:, 1] = before, np.arange(len(inputs))
        return np.frombuffer(self._splits.encrypt(inputs), np.uint8)

    def bits(self, tokens: Tokens, before: int = NO_TOKEN) -> Symbols:
        if not len(tokens):
            return np.empty(0, np.uint8)
        inputs = np.empty((len(tokens), 2), "<u8")
        inputs[0, 0], inputs[1:, 0], inputs[:, 1] = before, tokens[:-1], tokens >> 7
        return _bits_of(self._splits.encrypt(inputs))[128 * np.arange(len(tokens)) + (tokens & 127)]

    def sides(self, tokens: Tokens, before: int) -> Symbols:
        return self.bits(tokens, before)[:, None].repeat(self.length // self.block_length, axis=1)


def _bits_of(data: bytes) -> Symbols:
    return np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")


class CodebookMarker:
    def __init__(self, words: Words, vocabulary: int, delta: float) -> None:
        self.delta = delta
        self._words, self._vocabulary = words, vocabulary
        self._wanted = functools.lru_cache(4096)(lambda payload: words.wanted([payload])[0].tolist())

    def favoured(self, payload: int, place: int, before: int) -> NDArray[np.uint8]:
        split = self._words.split(before, self._vocabulary)
        return split if self._wanted(payload)[place % WORD_BITS] else ~split


@functools.cache
def chances_within(bits: int) -> list[float]:
    """For each distance, the chance that one random word of this many bits is that near."""
    return [count / 2**bits for count in itertools.accumulate(math.comb(bits, d) for d in range(bits + 1))]


def threshold_distance(alpha: float, payload_count: int, bits: int = WORD_BITS) -> int:
    """The most wrong bits at which a text is flagged, or -1. The binomial tail is charged for every payload."""
    return sum(chance * payload_count <= alpha for chance in chances_within(bits)) - 1
