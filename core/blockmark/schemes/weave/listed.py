"""Sums a run's evidence over an issued list of any length, without visiting the payloads that cannot matter.

The list is a sorted array of the payloads' symbols, packed with the first symbol highest. Payloads that start with the
same symbols then lie side by side, so the array is a trie, and a binary search finds each branch.
"""

from typing import Any

import numpy as np

from blockmark.compiled import kernel
from blockmark.schemes.weave.pattern import SYMBOL_BITS, VALUES

CAP = 1e250
# Each walk looks this much further below the strongest row of symbols than the last.
_STEP = 1e-2


@kernel(fastmath={"nnan", "nsz"})
def strongest_row(run: Any, sizes: Any, tops: Any) -> float:
    """Returns the product of each symbol's strongest value, which no payload can exceed. Writes those to `tops`."""
    product = 1.0
    for symbol in range(len(sizes)):
        top = 0.0
        for value in range(np.uint64(sizes[symbol])):
            top = max(top, run[symbol, value])
        tops[symbol], product = top, min(product * top, CAP)
    return product


@kernel
def over_listed(run: Any, sizes: Any, listed: Any, floor: float, precision: float, leader: Any) -> Any:
    """Returns a run's mean evidence over the list, and the largest of one payload, whose symbols go to `leader`.

    The mean leaves out payloads with less than `precision` times the largest. If none reaches `floor`, which must be
    above 0, both may be 0. Leaving payloads out can only lower the evidence.
    """
    tops = np.empty(len(sizes))
    scale = strongest_row(run, sizes, tops)
    if scale < floor:
        return 0.0, 0.0
    # A walk is quick only if it drops most branches, so the strongest payload is found first.
    least, total, largest = 1.0, 0.0, 0.0
    while not largest and least > floor / scale / 2:
        least = max(least * _STEP, floor / scale / 2)
        total, largest = _walk(run, sizes, tops, listed, least, leader)
    if 0 < largest * precision < least:
        total, largest = _walk(run, sizes, tops, listed, largest * precision, leader)
    return total * scale / len(listed), largest * scale


@kernel
def _walk(run: Any, sizes: Any, tops: Any, listed: Any, least: float, leader: Any) -> Any:
    """Returns the sum and the largest of the weights that reach `least`, and writes the largest's symbols to `leader`.

    A weight is a payload's evidence over that of the strongest row, so a branch's weight bounds all of its payloads'.
    """
    last = len(sizes) - 1  # the XOR of the others, which the list does not hold
    total, largest = 0.0, 0.0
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
        wanted = _next_value(run[depth], value, sizes[depth], tops[depth] * least / weights[depth])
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
        if weight < least:
            continue
        total += weight
        if weight > largest:
            largest = weight
            _unpack(branch, leader)
    return total, largest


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
