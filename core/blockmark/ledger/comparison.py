"""Compares a text's words with a receipt's, and says which stretches differ."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockmark.compiled import kernel
from blockmark.ledger.hashes import OPTIONAL, TAG_BITS, Tags

# An alignment's score. A match at either end of the text has a bonus, since most posts are copies from end to end.
_MATCH, _MISS, _AT_END = 2, 2, 3
_START, _BOTH, _TEXT, _RECEIPT = range(4)
# Fewer words in common may be a stock phrase.
_FEWEST_WORDS = 8
# A further part of a generation, after a long cut or out of order, needs this many.
_SHORTEST_PART, _MOST_PARTS = 5, 16
# So many are a match, however much else is marked.
AMPLE_WORDS = 100
_MOST_CELLS = 1 << 24

Pairs = NDArray[np.int64]
"""(n, 2): a word of the text, and the same word in the receipt."""


class Comparison(NamedTuple):
    """Its ranges count the text's words. An empty one is a place at which words are missing."""

    matched: int
    """The words that the receipt has, marked or not."""
    passage: tuple[int, int]
    changes: list[tuple[int, int]]


def compare(text: Tags, marked: NDArray[np.bool_], receipt: Tags) -> Comparison | None:
    """Returns None unless the receipt has most of the text's marked words."""
    pairs, total = _aligned(text, marked, receipt), int(marked.sum())
    matched = int(marked[pairs[:, 0]].sum())
    if len(pairs) < min(_FEWEST_WORDS, len(text) - 1) or (2 * matched <= total and matched < AMPLE_WORDS):
        return None
    changes = []
    for gap in np.flatnonzero((np.diff(pairs, axis=0) != 1).any(axis=1)).tolist():
        (word, its), (next_word, its_next) = pairs[gap : gap + 2].tolist()
        if next_word > word + 1 or its_next <= its or (receipt[its + 1 : its_next] < OPTIONAL).any():
            changes.append((word + 1, next_word))
    first, end, words = int(pairs[0, 0]), int(pairs[-1, 0]) + 1, np.flatnonzero(marked).tolist()
    # A span's edges are a few words off. Any more than that is marked text from elsewhere.
    if marked[:first].sum() + marked[end:].sum() <= 2 + matched / 3:
        return Comparison(len(pairs), (first, end), changes)
    before = [(words[0], first)] if words[0] < first else []
    after = [(end, words[-1] + 1)] if words[-1] >= end else []
    return Comparison(len(pairs), (min(first, words[0]), max(end, words[-1] + 1)), before + changes + after)


def _aligned(text: Tags, marked: NDArray[np.bool_], receipt: Tags) -> Pairs:
    """Returns, in the text's order, the best local alignment and then those of the marked words on either side."""
    chunks = -(-len(text) * len(receipt) // _MOST_CELLS)
    edges = np.linspace(0, len(text), chunks + 1).astype(int).tolist()
    waiting, parts = list(itertools.pairwise(edges)), [np.empty((0, 2), np.int64)]
    while waiting and len(parts) <= chunks + _MOST_PARTS:
        start, end = waiting.pop(0)
        if not marked[start:end].any():
            continue
        pairs = _align(text, start, end, receipt)
        if len(pairs) >= (_SHORTEST_PART if end - start < len(text) else 1):
            parts += [pairs] if marked[pairs[:, 0]].any() else []
            waiting += [(start, int(pairs[0, 0])), (int(pairs[-1, 0]) + 1, end)]
    joined = np.concatenate(parts)
    return joined[joined[:, 0].argsort()]


@kernel
def _align(text: Any, start: int, end: int, receipt: Any) -> Any:
    """Smith and Waterman's local alignment of the text's words from `start` to `end`. Returns its Pairs."""
    moves, scores = np.zeros((end - start + 1, len(receipt) + 1), np.uint8), np.zeros(len(receipt) + 1, np.int32)
    best, row, column = 0, 0, 0
    for word in range(start, end):
        match, diagonal = _MATCH + _AT_END * (word == 0 or word == len(text) - 1), 0
        for its in range(len(receipt)):
            score, move = diagonal + (match if text[word] == receipt[its] & TAG_BITS else -_MISS), _BOTH
            if scores[its + 1] - _MISS > score:
                score, move = scores[its + 1] - _MISS, _TEXT
            skipped = scores[its] - _MISS * (receipt[its] < OPTIONAL)
            if skipped > score:
                score, move = skipped, _RECEIPT
            diagonal, scores[its + 1] = scores[its + 1], max(score, 0)
            moves[word - start + 1, its + 1] = move if score > 0 else _START
            if score > best:
                best, row, column = score, word - start + 1, its + 1
    pairs, at = np.empty((end - start, 2), np.int64), end - start
    while moves[row, column] != _START:
        taken = moves[row, column]
        row, column = row - (taken != _RECEIPT), column - (taken != _TEXT)
        if taken == _BOTH and text[start + row] == receipt[column] & TAG_BITS:
            at -= 1
            pairs[at, 0], pairs[at, 1] = start + row, column
    return pairs[at:]
