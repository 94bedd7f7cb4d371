"""Turns a payload into the symbols that a text carries, and back. This is part of the format of marked text."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockmark.prf import Permutation, keyed_bytes

MAX_PAYLOAD_BITS = 48
MAX_SALT_BITS = 4
# No format has wider symbols.
MAX_SYMBOL_BITS = 7
VALUE = (1 << MAX_SYMBOL_BITS) - 1
UNSOLVED = 0xFFFF
# By width, the polynomial that defines the field. Narrower symbols come only one to a payload, and need none.
_POLYNOMIALS = {4: 0b10011, 5: 0b100101, 6: 0b1000011, 7: 0b10000011}
# This many payloads stay in the processor's cache through all rounds of the shuffle.
_SHUFFLED_AT_ONCE = 1 << 12


class Code:
    """A payload is shuffled and split evenly into symbols, which one or two check symbols follow.

    The first check is their XOR. The second is their sum as a polynomial in GF(2 ** width), as in a Reed-Solomon code.
    So two rows differ in at least two or three symbols, and one or two with few or weak tokens do not lose the id.
    A salt takes the lowest bits, and XORs a keyed mask onto the rest. That gives each id many unrelated rows.
    """

    def __init__(self, secret: bytes, payload_bits: int, *, symbol_bits: int, checks: int, salt_bits: int = 0) -> None:
        bits = payload_bits + salt_bits
        count = max(-(-bits // symbol_bits), 1)
        widths = np.array([(bits + symbol) // count for symbol in range(count)])
        self.sizes = 1 << np.append(widths, [widths.max()] * checks)
        self.checks, self.payload_count = checks, 1 << payload_bits
        self.syndromes, self.solutions = _tables(tuple(self.sizes.tolist()), checks)
        self._shifts, self._salt_bits = np.cumsum(widths) - widths, salt_bits
        self._permutation = Permutation(secret, "weave/payload", payload_bits)
        salts = np.arange(1 << salt_bits)
        masks = keyed_bytes(secret, "weave/salt", 8 * len(salts)).view("<i8") & (self.payload_count - 1)
        masks[0] = 0
        self.masks = self._split((masks << salt_bits) | salts)
        """(salts, symbols): what each salt XORs onto a payload's symbols."""

    def _split(self, words: NDArray[np.int64]) -> NDArray[np.uint8]:
        symbols = (words[:, None] >> self._shifts) & (self.sizes[: -self.checks] - 1)
        syndromes = np.bitwise_xor.reduce(self.syndromes[np.arange(len(self._shifts)), symbols], axis=1)
        checks = [(syndromes >> (MAX_SYMBOL_BITS * check)) & VALUE for check in range(self.checks)]
        return np.column_stack([symbols, *checks]).astype(np.uint8)

    def symbols_of(self, payloads: Sequence[int]) -> NDArray[np.uint8]:
        """Returns the symbols of each payload under salt 0, with shape (payloads, symbols)."""
        return self._split(np.array(self._permutation.forward(payloads), np.int64) << self._salt_bits)

    def packed_symbols(self, payloads: NDArray[Any]) -> NDArray[np.int64]:
        """Returns, in order, each payload's symbols but the checks, at MAX_SYMBOL_BITS each, the first highest."""
        packed = np.zeros(len(payloads), np.int64)
        for at in range(0, len(payloads), _SHUFFLED_AT_ONCE):
            some = slice(at, at + _SHUFFLED_AT_ONCE)
            words = self._permutation.forward_array(payloads[some].astype(np.uint64)).view(np.int64) << self._salt_bits
            for shift, size in zip(self._shifts, self.sizes[: -self.checks], strict=True):
                packed[some] = (packed[some] << MAX_SYMBOL_BITS) | ((words >> shift) & (size - 1))
        packed.sort()
        return packed

    def payloads_of(self, rows: Sequence[int]) -> list[int]:
        """Returns the payloads that have these symbols under salt 0. A row has them one a byte, without the checks."""
        symbols = np.array(rows, "<i8").view(np.uint8).reshape(-1, 8)[:, : len(self._shifts)]
        words = (symbols.astype(np.int64) << self._shifts).sum(axis=1)
        return self._permutation.backward((words >> self._salt_bits).tolist())


@functools.cache
def _tables(sizes: tuple[int, ...], checks: int) -> tuple[NDArray[np.uint16], NDArray[np.uint16]]:
    """Returns what each value of each symbol adds to a row's *syndrome*, which is 0 for a payload's row.

    Also returns, for any `checks` symbols, their values that have each syndrome. With one check, the two symbols that
    index that table are the same. Both tables pack two numbers at MAX_SYMBOL_BITS each, with the first one lowest.
    """
    values, count = np.arange(sizes[-1]), len(sizes) - checks
    syndromes, product = np.zeros((len(sizes), len(values)), np.uint16), values
    for symbol in range(count):
        syndromes[symbol] = values | (product << MAX_SYMBOL_BITS if checks > 1 else 0)
        product = (product << 1) ^ (2 * product >= len(values)) * _POLYNOMIALS.get(len(values).bit_length() - 1, 0)
    for check in range(checks):
        syndromes[count + check] = values << (MAX_SYMBOL_BITS * check)
    solutions = np.full((len(sizes), len(sizes), 1 << (MAX_SYMBOL_BITS * checks)), UNSOLVED, np.uint16)
    for symbols in itertools.combinations(range(len(sizes)), checks):
        grids = np.meshgrid(*(np.arange(sizes[symbol]) for symbol in symbols))
        reached = np.bitwise_xor.reduce([syndromes[symbol, grid] for symbol, grid in zip(symbols, grids, strict=True)])
        solutions[symbols[0], symbols[-1], reached] = grids[0] | (grids[-1] << MAX_SYMBOL_BITS)
    return syndromes, solutions
