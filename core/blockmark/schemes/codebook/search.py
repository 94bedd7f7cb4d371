"""The exact search for the nearest word, for many texts in one pass over the codebook."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blockmark.compiled import kernel
from blockmark.compiled.internals import popcount
from blockmark.schemes.codebook.words import WORD_BITS, Words
from blockmark.schemes.lattice import Symbols

# Words in a tile, which every text passes over while it is in the L1 cache.
_TILE = 1024


def nearest(words: Words, texts: Sequence[Symbols]) -> list[tuple[int, int]]:
    """Returns the payload whose word is nearest to each text's bits, at most WORD_BITS of them, and the distance."""
    if not texts:
        return []
    bits = np.zeros((len(texts), 2, WORD_BITS), np.uint8)
    for row, text in zip(bits, texts, strict=True):
        row[0, : len(text)], row[1, : len(text)] = text, 1
    queries = np.packbits(bits, axis=2, bitorder="little").view("<u8").reshape(-1, 4)
    best = np.full((len(texts), 2), WORD_BITS + 1)
    for number, chunk in enumerate(words.table()):
        _scan(chunk, number * len(chunk), queries, best)
    return list(map(tuple, best.tolist()))


@kernel
def _scan(chunk: Any, first: int, queries: Any, best: Any) -> None:
    """A query is a text's two halves, then the masks of the bits that it has."""
    size = min(_TILE, len(chunk))
    lows, highs, flat = np.empty(size, np.uint64), np.empty(size, np.uint64), chunk.ravel()
    for start in range(0, len(chunk), size):
        tile = flat[2 * start :]
        for index in range(size):
            lows[index], highs[index] = tile[2 * index], tile[2 * index + 1]
        for text in range(len(queries)):
            low, high, low_mask, high_mask = queries[text, 0], queries[text, 1], queries[text, 2], queries[text, 3]
            least = WORD_BITS
            for index in range(size):
                least = min(
                    least, popcount((lows[index] ^ low) & low_mask) + popcount((highs[index] ^ high) & high_mask)
                )
            # Finding its place only now keeps the loop above free of branches.
            for index in range(size if least < best[text, 1] else 0):
                if popcount((lows[index] ^ low) & low_mask) + popcount((highs[index] ^ high) & high_mask) == least:
                    best[text, 0], best[text, 1] = first + start + index, least
                    break
