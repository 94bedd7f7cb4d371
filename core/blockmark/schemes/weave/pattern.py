"""Which symbol each token carries, and which tokens each value prefers. This is the format of marked text."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockmark.prf import BlockCipher, Permutation
from blockmark.schemes.base import NO_TOKEN, Context

MAX_PAYLOAD_BITS = 48
SYMBOL_BITS = 6
VALUES = 1 << SYMBOL_BITS
# A token's context is the two tokens before it, and how many of this many earlier tokens had the same two.
MEMORY = 248
# An AES input is four little-endian words: those two tokens, the token, and 256 times that count plus a part.
# Parts 0 to 3 give one byte for each of a symbol's values. This part, with NO_TOKEN, picks the symbol.
SYMBOL_PART = 4
# The mark chooses among this many fresh draws from the model, so that one prompt does not give one text.
DRAWS = 512
# This many payloads stay in the processor's cache through all rounds of the shuffle.
_SHUFFLED_AT_ONCE = 1 << 12


class Pattern:
    """A payload is shuffled and split evenly into symbols. One more symbol is the XOR of the others.

    So two ids differ in at least two symbols, and one symbol with few or weak tokens does not lose the id.
    """

    def __init__(self, secret: bytes, payload_bits: int) -> None:
        count = max(-(-payload_bits // SYMBOL_BITS), 1)
        self._widths = np.array([(payload_bits + symbol) // count for symbol in range(count)])
        self.sizes = 1 << np.append(self._widths, self._widths.max())
        self.cipher = BlockCipher(secret, "weave/pattern")
        self._shifts = np.cumsum(self._widths) - self._widths
        self._permutation = Permutation(secret, "weave/payload", payload_bits)

    def symbols_of(self, payloads: Sequence[int]) -> NDArray[np.uint8]:
        """Returns the symbols of each payload, with shape (payloads, symbols)."""
        shuffled = np.array(self._permutation.forward(payloads), np.int64)
        symbols = (shuffled[:, None] >> self._shifts) & (self.sizes[:-1] - 1)
        return np.column_stack([symbols, np.bitwise_xor.reduce(symbols, axis=1)]).astype(np.uint8)

    def packed_symbols(self, payloads: NDArray[Any]) -> NDArray[np.int64]:
        """Returns, in order, each payload's symbols but the last, at SYMBOL_BITS each with the first one highest."""
        packed = np.zeros(len(payloads), np.int64)
        for at in range(0, len(payloads), _SHUFFLED_AT_ONCE):
            some = slice(at, at + _SHUFFLED_AT_ONCE)
            shuffled = self._permutation.forward_array(payloads[some].astype(np.uint64)).view(np.int64)
            for shift, size in zip(self._shifts, self.sizes[:-1], strict=True):
                packed[some] = (packed[some] << SYMBOL_BITS) | ((shuffled >> shift) & (size - 1))
        packed.sort()
        return packed

    def payload_of(self, symbols: bytes) -> int:
        """Returns the payload that has these symbols, which leave out the last."""
        shuffled = (np.frombuffer(symbols, np.uint8).astype(np.int64) << self._shifts).sum()
        return self._permutation.backward([int(shuffled)])[0]


class WeaveMarker:
    """The Gumbel-max rule: of tokens with weights w and uniform numbers u, take the largest log(u) / w."""

    def __init__(self, pattern: Pattern) -> None:
        self._pattern = pattern
        self._symbols = functools.lru_cache(4096)(lambda payload: pattern.symbols_of([payload])[0].tolist())

    def context(self, text: Sequence[int]) -> Context:
        recent = [NO_TOKEN, NO_TOKEN, *text[-MEMORY - 2 :]][-MEMORY - 2 :]
        before, last = recent[-2:]
        repeats, at = 0, 0
        for _ in range(recent.count(last) - 1):
            at = recent.index(last, at) + 1
            repeats += at > 1 and recent[at - 2] == before
        return before, last, repeats

    def pick(
        self,
        payload: int,
        context: Context,
        tokens: NDArray[np.intp],
        chances: NDArray[np.float64],
        rng: np.random.Generator,
    ) -> int:
        symbols, cipher = self._symbols(payload), self._pattern.cipher
        before, last, repeats = context
        selector = cipher.encrypt(np.array([before, last, NO_TOKEN, 256 * repeats + SYMBOL_PART], "<u4"))
        part, place = divmod(symbols[int.from_bytes(selector[:4], "little") % len(symbols)], 16)
        counts = rng.multinomial(DRAWS, chances)
        drawn = np.flatnonzero(counts)
        inputs = np.empty((len(drawn), 4), "<u4")
        inputs[:] = (before, last, 0, 256 * repeats + part)
        inputs[:, 2] = tokens[drawn]
        # The key gives a number's first byte. Fresh randomness below it makes it exactly uniform.
        uniform = (np.frombuffer(cipher.encrypt(inputs), np.uint8)[place::16] + (1 - rng.random(len(drawn)))) / 256
        return int(tokens[drawn[np.argmax(np.log(uniform) / counts[drawn])]])
