"""Makes sketches, and weighs them.

A sketch has a row of 16-bit words for each scored token. Where a key has no table of numbers, the token's own follow.
"""

from typing import Any

import numpy as np

from blockmark.compiled import inline, kernel, tight_loop

# A keyed hash that tells a repeated token; its bet; its row in the table; its symbol, with its opening's number above.
HASH, BET, ROW, SYMBOL, WORDS = range(5)
# A run can always hold two posts.
MOST_TOKENS = 248
# The prior that a post's mark starts with its first token, and that it ends with its last.
_AT_EDGE = 0.95
_CAP = 1e150
# Float32 holds the product of this many densities.
_SAFE_TOKENS = 16


@kernel
def sketch_all(keyed: Any, bounds: Any, hashes: Any, rows: Any, own_numbers: Any, densities: Any, sizes: Any) -> Any:
    """Returns the rows of some posts' tokens, and the three nats of each one's Sketch. `densities` are an opening's."""
    words = np.zeros((len(rows), WORDS + own_numbers.shape[1]), np.uint16)
    for at in range(np.uint64(len(rows))):
        words[at, HASH], words[at, BET], words[at, ROW] = hashes[at], keyed.bets[at], rows[at]
        words[at, SYMBOL] = keyed.symbols[at] + (256 * keyed.opening[at] if len(keyed.opening) else 0)
        for word in range(own_numbers.shape[1]):
            words[at, WORDS + word] = own_numbers[at, word]
    nats, factors = np.empty((len(bounds) - 1, 3)), np.empty((len(sizes), sizes[-1]), np.float32)
    nothing_seen = np.zeros(0, np.bool_)
    for post in range(len(nats)):
        first, end = bounds[post], min(bounds[post + 1], bounds[post] + MOST_TOKENS)
        nats[post, 0], nats[post, 1] = _opening_nats(words[first:end], nothing_seen, densities)
        nats[post, 2] = _own_id_nats(keyed, first, end, sizes, factors)
    return words, nats


@tight_loop
def _opening_nats(words: Any, seen: Any, densities: Any) -> Any:
    """Mixes over the stretch of the post that is an opening. Returns the nats at its end, and at their peak.

    Tokens whose hash has been `seen` count as 1.
    """
    count = len(words)
    elsewhere = (1 - _AT_EDGE) / max(count - 1, 1)
    weight, ended, yet_to_end, peak = 0.0, 0.0, 1.0, 0.0
    for at in range(count):
        weight += elsewhere if at else _AT_EDGE
        if not (len(seen) and seen[words[at, HASH]]):
            weight = min(weight * densities[words[at, BET], words[at, SYMBOL] >> 8], _CAP)
        peak = max(peak, ended + weight * yet_to_end)
        ending = elsewhere if at < count - 1 else _AT_EDGE
        ended, yet_to_end = ended + weight * ending, yet_to_end - ending
    return (np.log(ended), np.log(peak)) if count else (0.0, 0.0)


@kernel
def opening_nats(sketch: bytes, width: int, earlier_hashes: bytes, densities: Any) -> Any:
    """Returns what a post adds to an opening run: by its end, and at its peak."""
    seen = np.zeros(1 << 16, np.bool_)
    for known in np.frombuffer(earlier_hashes, np.uint16):
        seen[known] = True
    return _opening_nats(_rows_of(sketch, width).copy(), seen, densities)


@inline
def _rows_of(data: Any, width: int) -> Any:
    words = np.frombuffer(data, np.uint16)
    return words.reshape(len(words) // width, width)


@tight_loop(fastmath={"reassoc", "contract", "nnan", "nsz"})
def _own_id_nats(keyed: Any, first: int, end: int, sizes: Any, factors: Any) -> float:
    """Does what `id_nats` does for one post, from the ratios that its tokens have at hand."""
    nats, values, ratios = 0.0, np.uint64(factors.shape[1]), keyed.ratios
    for symbol in range(np.uint64(len(sizes))):
        for value in range(values):
            factors[symbol, value] = 1
    for at in range(np.uint64(first), np.uint64(end)):
        own, row = np.uint64(keyed.symbols[at]), np.uint64(keyed.rows[at])
        for value in range(values):
            factors[own, value] *= ratios[row + value]
        if (at - first) % _SAFE_TOKENS == _SAFE_TOKENS - 1 and at + 1 < end:
            nats += _take_out_means(factors, sizes, True)
    return float(nats + _take_out_means(factors, sizes, False))


@tight_loop(fastmath={"reassoc", "contract", "nnan", "nsz"})
def _take_out_means(factors: Any, sizes: Any, rescale: bool) -> float:
    """Returns the logarithm of the mean over all rows of symbols. With `rescale`, it leaves that mean at 1."""
    product = 1.0
    for symbol in range(np.uint64(len(sizes))):
        total = np.float32(0)
        for value in range(np.uint64(sizes[symbol])):
            total += factors[symbol, value]
        product *= total / sizes[symbol]
        scale = np.float32(sizes[symbol] / total)
        for value in range(np.uint64(factors.shape[1] if rescale else 0)):
            factors[symbol, value] *= scale
    return float(np.log(product))


@kernel
def in_order_of_hash(sketch: bytes, width: int, only_hashes: bool) -> Any:
    """Returns what a run keeps of a post: its tokens' hashes, or their rows without the opening's numbers."""
    words = _rows_of(sketch, width)
    kept = np.empty((len(words), 1 if only_hashes else width), np.uint16)
    for at in range(len(words)):
        rank = 0
        for other in range(len(words)):
            rank += (words[other, HASH], other) < (words[at, HASH], at)
        for word in range(kept.shape[1]):
            kept[rank, word] = words[at, word] & 255 if word == SYMBOL else words[at, word]
    return kept


@kernel
def without_repeats(kept: bytes, width: int) -> Any:
    """Returns the rows of some posts' tokens, each only where it comes first."""
    words, seen = _rows_of(kept, width), np.zeros(1 << 13, np.uint8)
    first, count = np.empty(words.shape, np.uint16), 0
    for at in range(len(words)):
        byte, bit = words[at, HASH] >> 3, 1 << (words[at, HASH] & 7)
        if not seen[byte] & bit:
            seen[byte] |= bit
            for word in range(width):
                first[count, word] = words[at, word]
            count += 1
    return first[:count]


@kernel
def id_nats(kept: bytes, width: int, table: Any, densities: Any, sizes: Any) -> float:
    """Returns the logarithm of some posts' mean evidence over all rows of symbols, whether or not those are ids."""
    words, nats = without_repeats(kept, width), 0.0
    factors, own_numbers = np.ones((len(sizes), sizes[-1]), np.float32), words.reshape(-1).view(np.uint8)
    for at in range(len(words)):
        numbers = table[words[at, ROW] :] if len(table) else own_numbers[2 * (at * width + WORDS) :]
        symbol, bet = np.uint64(words[at, SYMBOL] & 255), np.uint64(words[at, BET])
        for value in range(np.uint64(factors.shape[1])):
            factors[symbol, value] *= densities[bet, numbers[value]]
        if at % _SAFE_TOKENS == _SAFE_TOKENS - 1:
            nats += _take_out_means(factors, sizes, True)
    return float(nats + _take_out_means(factors, sizes, False))
