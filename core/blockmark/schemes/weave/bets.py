"""How much the detector stakes on each token.

A marked token's keyed number u has the density (1 / p) u ** (1 / p - 1), where p was its chance. The detector does
not know p, so it bets on a mixture of powers of u, whose weights it guesses from the text. Any guess keeps alpha.
So bets are no part of the format, and `benchmarks.fitting` may write fit.json anew.
"""

import functools
from importlib import resources
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from blockmark.text.plain import BLANK, PlainVocabulary

POWERS = (0, 1, 4, 16, 64)
# Format 2 has this many bets, from the most predictable token to the freest.
LEVELS = 96
NUMBERS = (np.arange(256) + 0.5) / 256
_RAISED = NUMBERS[:, None] ** POWERS


class Bets:
    """Some bets, each a density of a token's keyed byte with a mean of at most 1."""

    def __init__(self, shares: NDArray[Any], shapes: NDArray[Any] = _RAISED) -> None:
        """`shares` has, for each bet, the probability of each of the `shapes`, which are by default the POWERS."""
        self.shares = shares
        # Scaled so that the mean over the 256 bytes stays below 1 despite rounding.
        self.densities = np.asarray((0.99999 * shares / shapes.mean(axis=0)) @ shapes.T, np.float32)
        """(bets, 256)"""


class Fit(msgspec.Struct, frozen=True):
    """A token's bet is the sum of its own stake, what the token before adds, and those of `Lexicon`."""

    kinds: list[tuple[int, int]]
    """For each of `kinds_of`: the token's own stake, and what it adds to the next one's."""
    words: dict[str, tuple[int, int]]
    """What the commonest English pieces add to those two."""
    novelty: tuple[int, int, int]
    known: int
    early: int
    opening_odds: tuple[list[float], list[float]]
    """The log-odds of the POWERS at bet 0, and what each further level adds."""
    run_odds: tuple[list[float], list[float]]
    adviser: list[list[list[float]]]
    """A small network from `advice.own_features` to those log-odds. A layer's last row is its bias."""
    rival_adviser: list[list[list[float]]]
    """Another, from `advice.rival_features` to the log-odds of the `advice.RIVAL_SHAPES`."""


@functools.cache
def fit() -> Fit:
    return msgspec.json.decode(resources.files(__package__).joinpath("fit.json").read_bytes(), type=Fit)


@functools.cache
def fitted_bets() -> tuple[Bets, Bets]:
    """Returns those for an opening, and those for a run."""
    levels = np.column_stack([np.ones(LEVELS), np.arange(LEVELS)])
    return Bets(softmax(levels @ fit().opening_odds)), Bets(softmax(levels @ fit().run_odds))


def softmax(odds: NDArray[Any]) -> NDArray[np.float64]:
    powers = np.exp(odds - odds.max(axis=1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=1, keepdims=True), np.float64)


# A vocabulary lists its tokens from common to rare. These are ranks among its pieces.
_RANKS = (300, 700, 1500, 3500, 8000, 16_000)
# The start of a text, punctuation, a digit, another script, a short and a long rest of a word, and a short word.
START, _MARK, _DIGIT, _OTHER_SCRIPT, _SHORT_REST, _LONG_REST, _SHORT_WORD, _WORD = range(8)
KINDS = _WORD + len(_RANKS) + 1


def kinds_of(vocabulary: PlainVocabulary) -> NDArray[np.intp]:
    """Returns each token's kind. A longer word's depends on how common it is."""
    first = np.array([form.lstrip() for form in vocabulary.forms], "S1")
    is_piece = vocabulary.pieces == np.arange(len(first))
    rank = is_piece.cumsum().take(vocabulary.pieces, mode="clip")
    rest, lengths = ~vocabulary.starts_word, vocabulary.lengths
    cases = {
        START: vocabulary.pieces == BLANK,
        _OTHER_SCRIPT: first >= b"\x80",
        _DIGIT: np.char.isdigit(first),
        _MARK: ~np.char.isalpha(first),
        _SHORT_REST: rest & (lengths <= 3),
        _LONG_REST: rest,
        _SHORT_WORD: lengths <= 2,
    }
    return np.select(list(cases.values()), list(cases), _WORD + np.searchsorted(_RANKS, rank))


def word_numbers(vocabulary: PlainVocabulary, words: list[str]) -> NDArray[np.intp]:
    """Returns each token's place among the words, or -1. The rest of a word is none of them."""
    places = {word.encode(): place for place, word in enumerate(words)}
    numbers = np.array([places.get(form.strip(), -1) for form in vocabulary.forms])
    return np.where(np.isin(kinds_of(vocabulary), (_SHORT_REST, _LONG_REST)), -1, numbers)


def stakes_of(vocabulary: PlainVocabulary, fitted: Fit) -> NDArray[np.int64]:
    """Returns each token's two stakes, and then those of the start of a text."""
    by_kind, by_word = np.array(fitted.kinds), np.array([*fitted.words.values(), (0, 0)])
    stakes = by_kind[kinds_of(vocabulary)] + by_word[word_numbers(vocabulary, list(fitted.words))]
    return np.vstack([stakes, by_kind[START]])
