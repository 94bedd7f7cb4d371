"""How much the detector stakes on each token.

A marked token's keyed number u has the density (1 / p) u ** (1 / p - 1), where p was its chance. The detector has
no model, and guesses at p from the text. Any guess keeps alpha. These were fitted for the weakest texts.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from blockmark.text.tokenizer import Tokenizer

# Whether the text has had this token after the same one before, or after the same two.
NEW, PAIR_SEEN, TRIPLE_SEEN = range(3)
_NOVELTY = (0.0, -1.17, -2.43)
# For each kind of token: the log-odds of u ** 4 and u ** 64 against 1, and what it adds to those of the next token.
_KINDS = np.array(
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
_COMMONEST = (24, 200, 2500)
# How byte-level and SentencePiece vocabularies spell a space, and a line end.
_SPACES, _LINE_END = ["\u0120", "\u2581"], "\u010a"


def _weights() -> NDArray[np.float32]:
    odds = np.exp(_KINDS[:, None, None, :2] + _KINDS[:, None, None, 2] + np.array(_NOVELTY)[:, None])
    shares = np.concatenate([np.ones_like(odds[..., :1]), odds], axis=3) / (1 + odds.sum(axis=3, keepdims=True))
    means = (((np.arange(256) + 0.5) / 256)[:, None] ** (0, 4, 64)).mean(axis=0)
    # Scaled so that the mean over the 256 bytes stays below 1 despite rounding.
    return np.asarray(0.99999 * shares / means, np.float32).reshape(-1, 3)


KINDS = len(_KINDS)
WEIGHTS = _weights()
"""Of 1, u ** 4 and u ** 64. A token's *bet* is its row: (kind * KINDS + the previous token's kind) * 3 + novelty."""


@functools.lru_cache(maxsize=16)
def token_kinds(tokenizer: Tokenizer) -> NDArray[np.uint8]:
    """A vocabulary lists its pieces from common to rare."""
    starts = np.array(tokenizer.pieces, "<U2").view("<U1").reshape(-1, 2)
    spaced = np.isin(starts[:, 0], _SPACES)
    lead = starts[np.arange(len(starts)), spaced.astype(np.intp)]
    blank, letter = np.isin(lead, [*_SPACES, _LINE_END, ""]), np.char.isalnum(lead)
    word = spaced & letter & ~blank
    cases = [word, blank, np.isin(lead, [".", ","]), ~letter, np.char.isupper(lead)]
    kinds = np.select(cases, [5 + np.searchsorted(_COMMONEST, word.cumsum()), 0, 1, 2, 3], 4)
    # The last entry stands for added tokens, and for the start of a text.
    return np.append(kinds, 0).astype(np.uint8)
