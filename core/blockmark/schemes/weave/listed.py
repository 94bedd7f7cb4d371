"""Sums a run's evidence over an issued list of any length, without visiting the payloads that cannot matter.

The list is a sorted array of the payloads' symbols, packed with the first symbol highest. Payloads that start with the
same symbols then lie side by side, so the array is a trie, and a binary search finds each branch.
"""

from typing import Any

import numpy as np

from blockmark.compiled import kernel
from blockmark.schemes.weave.pattern import SYMBOL_BITS, VALUES

CAP = 1e250
# A value with less than this share of its symbol's strongest is not worth a sum.
NEGLIGIBLE = 1e-7


@kernel
def over_listed(run: Any, sizes: Any, listed: Any, floor: float, leader: Any) -> Any:
    """Returns a run's mean evidence over the list, and the largest of one payload, whose symbols go to `leader`.

    A branch is dropped if no payload in it can have an evidence of `floor`. That can only lower the mean.
    """
    last = len(sizes) - 1  # the XOR of the others, which the list does not hold
    tops, scale = np.empty(len(sizes)), 1.0
    for symbol in range(len(sizes)):
        tops[symbol] = run[symbol, : sizes[symbol]].max()
        scale = min(scale * tops[symbol], CAP)
    if scale <= floor:
        return 0.0, 0.0
    # Weights are shares of each symbol's strongest value, so a branch's weight bounds that of all its payloads.
    least, total, largest = floor / scale, 0.0, 0.0
    # For each depth of the walk: the part of the list that is still to visit, and the weight of the symbols above.
    starts, ends, weights = np.zeros(last, np.int64), np.zeros(last, np.int64), np.ones(last)
    ends[0], depth = len(listed), 0
    while depth >= 0:
        if starts[depth] == ends[depth]:
            depth -= 1
            continue
        start, shift = starts[depth], SYMBOL_BITS * (last - 1 - depth)
        branch = listed[start] >> shift
        value = branch & (VALUES - 1)
        wanted = _next_value(run[depth], value, sizes[depth], tops[depth] * max(least / weights[depth], NEGLIGIBLE))
        # Steps over this branch, or over all those before the next value that is strong enough.
        following = branch + max(wanted - value, 1)
        starts[depth] += np.searchsorted(listed[start : ends[depth]], following << shift)
        if wanted != value:
            continue
        weight = weights[depth] * (run[depth, value] / tops[depth])
        if depth < last - 1:
            starts[depth + 1], ends[depth + 1], weights[depth + 1] = start, starts[depth], weight
            depth += 1
            continue
        weight *= run[last, _xor_of(branch)] / tops[last]
        total += weight
        if weight > largest:
            largest, least = weight, max(least, weight * NEGLIGIBLE)
            _unpack(branch, leader)
    return total * scale / len(listed), largest * scale


@kernel
def _next_value(evidence: Any, value: int, size: int, least: float) -> int:
    """Returns the first value from this one on that has at least `least` evidence, or `size`."""
    while value < size and evidence[value] < least:
        value += 1
    return value


@kernel
def _xor_of(packed: int) -> int:
    result = 0
    while packed:
        result, packed = result ^ (packed & (VALUES - 1)), packed >> SYMBOL_BITS
    return result


@kernel
def _unpack(packed: int, symbols: Any) -> None:
    symbols[-1] = _xor_of(packed)
    for symbol in range(len(symbols) - 2, -1, -1):
        symbols[symbol], packed = packed & (VALUES - 1), packed >> SYMBOL_BITS
