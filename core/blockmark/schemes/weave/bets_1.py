"""The bets that format 1 was released with. It keeps them, so that its results stay as they were."""

import numpy as np
from numpy.typing import NDArray

from blockmark.schemes.weave.bets import POWERS, Bets, softmax
from blockmark.text.tokenizer import Tokenizer

# For each kind of token: the log-odds of u ** 4 and u ** 64 against 1, and what it adds to those of the next token.
_ODDS = np.array(
    [
        (-1.51, -3.59, 0.06),  # white space
        (-0.85, -3.09, 0.42),  # a full stop or comma
        (-1.02, -2.10, 0.21),  # other punctuation
        (-0.58, -1.08, -0.05),  # a capital that follows no space
        (-1.29, -1.67, -0.20),  # the rest of a word
        (-0.66, -2.46, 0.40),  # one of the 24 commonest starts of a word,
        (-0.51, -1.53, 0.21),  # of the 200 commonest,
        (-0.80, -1.38, -0.41),  # of the 2,500 commonest,
        (-1.00, -1.32, -0.51),  # or a rarer one
    ]
)
_NOVELTY = (0.0, -1.17, -2.43)
_COMMONEST = (24, 200, 2500)
# How byte-level and SentencePiece vocabularies spell a space, and a line end.
_SPACES, _LINE_END = ["\u0120", "\u2581"], "\u010a"


def _bets() -> Bets:
    fitted = _ODDS[:, None, None, :2] + _ODDS[:, None, None, 2] + np.array(_NOVELTY)[:, None]
    odds = np.tile([0, -np.inf, 0, -np.inf, 0], (fitted.size // 2, 1))
    odds[:, [POWERS.index(4), POWERS.index(64)]] = fitted.reshape(-1, 2)
    return Bets(softmax(odds))


KINDS = len(_ODDS)
BETS = _bets()
"""A token's bet is number (kind * KINDS + the previous token's kind) * 3 + novelty."""


def kinds_of(tokenizer: Tokenizer) -> NDArray[np.intp]:
    starts = np.array(tokenizer.pieces, "<U2").view("<U1").reshape(-1, 2)
    spaced = np.isin(starts[:, 0], _SPACES)
    lead = starts[np.arange(len(starts)), spaced.astype(np.intp)]
    blank, letter = np.isin(lead, [*_SPACES, _LINE_END, ""]), np.char.isalnum(lead)
    word = spaced & letter & ~blank
    cases = [word, blank, np.isin(lead, [".", ","]), ~letter, np.char.isupper(lead)]
    return np.select(cases, [5 + np.searchsorted(_COMMONEST, word.cumsum()), 0, 1, 2, 3], 4)
