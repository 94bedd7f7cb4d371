"""Which symbol each token carries, and its keyed number for each value. This is the format of marked text."""

import abc
import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockmark.compiled import kernel
from blockmark.prf import BlockCipher, keyed_bytes
from blockmark.schemes.base import NO_TOKEN, Advice
from blockmark.schemes.weave import bets_1, lexicons
from blockmark.schemes.weave.advice import LEAST_RIVAL, own_bets, own_features, rival_bets, rival_features
from blockmark.schemes.weave.bets import Bets, fitted_bets
from blockmark.schemes.weave.code import MAX_SYMBOL_BITS, Code
from blockmark.schemes.weave.contexts import Lexicon, scored_tokens
from blockmark.schemes.weave.terms import LEAD_SHARE, OPENING_SHARE, RUN_SHARE, Keyed, Terms
from blockmark.text.tokenizer import Tokenizer, Tokens

# Format 1 has one AES block for every 16 of a symbol's 64 values, and one more that picks the symbol.
_PARTS = 5
# Format 2 takes a token's numbers from a row of one keyed table, which has every byte equally often.
_TABLE_LENGTH = 1 << 14
# The densities of that whole table are worked out once, for one in this many of a run's bets.
_LEVELS_A_TABLE = 8


class Numbers(NamedTuple):
    """The keyed numbers of some tokens, each a uniform byte."""

    symbols: NDArray[np.uint8]
    """The symbol that each token carries."""
    rows: NDArray[np.int64]
    table: NDArray[np.uint8]
    """A token's number for value x is `table[row + x]`."""
    opening: NDArray[np.uint8]
    """Its number for the opening, which is the same under every id."""


Scored = tuple[NDArray[np.uint64], NDArray[np.int64], NDArray[np.uint16], NDArray[np.int64]]


class Pattern(abc.ABC):
    code: Code
    lexicon: Lexicon
    bets: Bets
    opening_bets: Bets
    """The same levels with higher stakes. Short texts need them, and seldom have edits."""
    has_opening: bool
    reads_pieces: bool
    """Whether its tokens are those of the plain reading."""
    cautious_spans: bool
    """Whether a span's start needs more support than being the likeliest one."""
    table: NDArray[np.uint8]
    """The one that all tokens take their numbers from. It is empty if each has its own."""

    def __init__(self, secret: bytes) -> None:
        self._hasher = BlockCipher(secret, "weave/pool")

    def hashes(self, inputs: NDArray[np.uint64]) -> NDArray[np.uint16]:
        """Tokens with the same numbers have the same hash, which says nothing of those numbers."""
        return np.frombuffer(self._hasher.encrypt(inputs), np.uint16)[::8].copy()

    @abc.abstractmethod
    def numbers(self, inputs: NDArray[np.uint64]) -> Numbers:
        """Takes the `inputs` of some scored tokens."""

    def scored(self, tokens: Tokens, bounds: NDArray[np.int64], first: int, start: int) -> Scored:
        """See `scored_tokens`."""
        scored: Scored = scored_tokens(tokens, bounds, self.lexicon, first, start)
        return scored

    def keyed(
        self, tokens: Tokens, bounds: NDArray[np.int64], first: int = 0, start: int = 0
    ) -> tuple[Keyed, NDArray[np.int64]]:
        """Returns the scored tokens of some texts, and each text's bounds among them. See `scored_tokens`."""
        # Numba would compile its kernels again for an array that cannot be written to.
        writable = tokens if tokens.flags.writeable else tokens.copy()
        inputs, places, bets, own_bounds = self.scored(writable, bounds, first, start)
        return self.keyed_by(self.numbers(inputs), places, bets), own_bounds

    def keyed_by(self, numbers: Numbers, places: NDArray[np.int64], bets: NDArray[np.uint16]) -> Keyed:
        return Keyed(places, bets, numbers.symbols, *self._ratios(numbers, bets), numbers.opening)

    def advised(self, tokens: Tokens, advice: Advice) -> tuple[Keyed, NDArray[np.float32]]:
        """Returns the scored tokens of one text, each followed by its rivals, and the densities of their bets."""
        inputs, places, usual, _ = self.scored(tokens.copy(), np.array([0, len(tokens)]), 0, 0)
        features = own_features(advice.forecast[places], self.opening_bets.shares[usual])
        chances = advice.rival_chances[places]
        winners, ranks = np.nonzero((chances >= LEAST_RIVAL) & self.reads_pieces)
        # A scored token has its context to itself, so another piece in that context has numbers of its own.
        rival_inputs = inputs[winners]
        rival_inputs.view(np.uint32)[:, 2] = advice.rivals[places[winners], ranks]
        against = rival_bets(rival_features(features[winners], chances[winners, ranks]))
        tokens_of = np.append(np.arange(len(places)), winners)
        order = np.argsort(tokens_of, kind="stable")
        densities = np.vstack([own_bets(features).densities, against.densities])[order]
        numbers, bets = self.numbers(np.vstack([inputs, rival_inputs])[order]), np.arange(len(order), dtype=np.uint16)
        rows, ratios = _ratios_of(numbers.table, numbers.rows, bets, densities, self.code.sizes[-1])
        return Keyed(places[tokens_of[order]], bets, numbers.symbols, rows, ratios, numbers.opening), densities

    def _ratios(self, numbers: Numbers, bets: NDArray[np.uint16]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Returns the `rows` and `ratios` of a Keyed."""
        rows, ratios = _ratios_of(numbers.table, numbers.rows, bets, self.bets.densities, self.code.sizes[-1])
        return rows, ratios

    def terms(self, enough: float = math.inf) -> Terms:
        """Returns those of a blind check."""
        return Terms(
            densities=self.bets.densities,
            opening_densities=self.opening_bets.densities,
            sizes=self.code.sizes,
            checks=self.code.checks,
            syndromes=self.code.syndromes,
            solutions=self.code.solutions,
            masks=self.code.masks,
            listed=np.empty(0, np.int64),
            blind_share=1.0,
            list_share=0.0,
            opening_share=OPENING_SHARE if self.has_opening else 0.0,
            lead_share=LEAD_SHARE if self.has_opening else 0.0,
            run_share=RUN_SHARE if self.has_opening else 1.0,
            cautious_spans=self.cautious_spans,
            enough=enough,
        )


class Pattern1(Pattern):
    """A context is the two tokens before. The context alone picks the symbol."""

    has_opening, reads_pieces, cautious_spans = False, False, False

    def __init__(self, secret: bytes, tokenizer: Tokenizer, payload_bits: int) -> None:
        super().__init__(secret)
        self.table = np.empty(0, np.uint8)
        self.code = Code(secret, payload_bits, symbol_bits=6, checks=1)
        self.lexicon, self.bets, self.opening_bets = lexicons.of_tokens(tokenizer), bets_1.BETS, bets_1.BETS
        self.cipher = BlockCipher(secret, "weave/pattern")

    def numbers(self, inputs: NDArray[np.uint64]) -> Numbers:
        table = np.frombuffer(self.cipher.encrypt(_in_parts(inputs)), np.uint8)
        symbols, rows = _unpack_1(table, len(self.code.sizes))
        return Numbers(symbols, rows, table, np.empty(0, np.uint8))


class Pattern2(Pattern):
    """A context is the last bytes of the plain reading. One AES block picks a token's row, symbol and opening."""

    reads_pieces, cautious_spans = True, True

    def __init__(
        self, secret: bytes, tokenizer: Tokenizer, payload_bits: int, salt_bits: int, *, opening: bool
    ) -> None:
        super().__init__(secret)
        self.code = Code(secret, payload_bits, symbol_bits=MAX_SYMBOL_BITS, checks=2, salt_bits=salt_bits)
        self.lexicon, (self.opening_bets, self.bets) = lexicons.of_pieces(tokenizer), fitted_bets()
        self.has_opening = opening
        self.cipher = BlockCipher(secret, "weave/2/pattern")
        # Each place's own number fills the low bits, so that there are no ties and any sort will do.
        ranks = keyed_bytes(secret, "weave/2/table", 8 * _TABLE_LENGTH).view("<u8") & ~np.uint64(_TABLE_LENGTH - 1)
        shuffled = np.sort(ranks | np.arange(_TABLE_LENGTH, dtype=np.uint64)).astype(np.uint8)
        self.table = np.append(shuffled, shuffled[: 1 << MAX_SYMBOL_BITS])
        self.table.flags.writeable = False

    def numbers(self, inputs: NDArray[np.uint64]) -> Numbers:
        outputs = np.frombuffer(self.cipher.encrypt(inputs), np.uint8)
        symbols, rows, opening = _unpack_2(outputs, len(self.code.sizes))
        return Numbers(symbols, rows, self.table, opening)

    @functools.cached_property
    def _table_ratios(self) -> NDArray[np.float32]:
        return self.bets.densities[_LEVELS_A_TABLE // 2 :: _LEVELS_A_TABLE].take(self.table, axis=1).ravel()

    def _ratios(self, numbers: Numbers, bets: NDArray[np.uint16]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        return numbers.rows + (bets // _LEVELS_A_TABLE) * np.int64(len(self.table)), self._table_ratios


@kernel
def _ratios_of(table: Any, rows: Any, bets: Any, densities: Any, values: int) -> Any:
    ratios = np.empty((len(rows), values), np.float32)
    for index in range(np.uint64(len(rows))):
        bet, row = bets[index], np.uint64(rows[index])
        for value in range(np.uint64(values)):
            ratios[index, value] = densities[bet, table[row + value]]
    return np.arange(len(rows)) * values, ratios.ravel()


@kernel
def _in_parts(inputs: Any) -> Any:
    """Adds each part's number to the count. The part that picks the symbol has NO_TOKEN in place of the token."""
    parts = np.empty((len(inputs), _PARTS, 2), np.uint64)
    for index in range(len(inputs)):
        for part in range(_PARTS):
            no_token = np.uint64(NO_TOKEN if part == _PARTS - 1 else 0)
            parts[index, part, 0] = inputs[index, 0]
            parts[index, part, 1] = (inputs[index, 1] | no_token) + np.uint64(part << 32)
    return parts


@kernel
def _unpack_1(outputs: Any, symbol_count: int) -> Any:
    rows = np.arange(0, len(outputs), 16 * _PARTS)
    symbols = np.empty(len(rows), np.uint8)
    for index, row in enumerate(rows):
        word = np.uint32(0)
        for byte in range(4):
            word |= np.uint32(outputs[row + 16 * (_PARTS - 1) + byte]) << np.uint32(8 * byte)
        symbols[index] = np.uint32(word) % np.uint32(symbol_count)
    return symbols, rows


@kernel
def _unpack_2(outputs: Any, symbol_count: int) -> Any:
    count = len(outputs) // 16
    symbols, rows = np.empty(count, np.uint8), np.empty(count, np.int64)
    opening, blocks = np.empty(count, np.uint8), outputs.reshape(count, 16)
    for index in range(count):
        rows[index] = (blocks[index, 0] + 256 * blocks[index, 1]) & (_TABLE_LENGTH - 1)
        symbols[index] = ((blocks[index, 2] + 256 * blocks[index, 3]) * symbol_count) >> 16
        opening[index] = blocks[index, 4]
    return symbols, rows, opening
