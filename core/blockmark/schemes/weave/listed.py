"""Sums a run's evidence over an issued list of any length, without visiting the payloads that cannot matter.

The list is a sorted array of the payloads' symbols, packed with the first symbol highest. Payloads that start with the
same symbols then lie side by side, so the array is a trie, and a binary search finds each branch. The trie is walked
once for each salt, with that salt's mask on every value.
"""

from typing import Any

import numpy as np

from blockmark.compiled import inline, kernel
from blockmark.schemes.weave.code import MAX_SYMBOL_BITS, VALUE
from blockmark.schemes.weave.terms import CAP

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
def over_listed(run: Any, terms: Any, floor: float, precision: float, leader: Any) -> Any:
    """Returns a run's mean evidence over the list, and the largest of one payload, whose symbols go to `leader`.

    The mean leaves out payloads with less than `precision` times the largest. If none reaches `floor`, which must be
    above 0, both may be 0. Leaving payloads out can only lower the evidence.
    """
    sizes, masks, listed = terms.sizes, terms.masks, terms.listed
    tops = np.empty(len(sizes))
    scale = strongest_row(run, sizes, tops)
    if scale < floor:
        return 0.0, 0.0
    # A walk is quick only if it drops most branches, so the strongest payload is found first.
    least, total, largest = 1.0, 0.0, 0.0
    while not largest and least > floor / scale / 2:
        least = max(least * _STEP, floor / scale / 2)
        total, largest = _walk(run, terms, tops, least, leader)
    if 0 < largest * precision < least:
        total, largest = _walk(run, terms, tops, largest * precision, leader)
    return total * scale / (len(listed) * len(masks)), largest * scale


@kernel
def _walk(run: Any, terms: Any, tops: Any, least: float, leader: Any) -> Any:
    """Returns the sum and the largest of the weights that reach `least`, and writes the largest's symbols to `leader`.

    A weight is a payload's evidence over that of the strongest row, so a branch's weight bounds all of its payloads'.
    """
    sizes, masks, listed, syndromes = terms.sizes, terms.masks, terms.listed, terms.syndromes
    last = len(sizes) - terms.checks  # the list does not hold the checks
    row = np.empty_like(leader)
    total, largest = 0.0, 0.0
    # For each depth of the walk: the part of the list that is still to visit, and the weight of the symbols above.
    starts, ends, weights = np.zeros(last, np.int64), np.zeros(last, np.int64), np.ones(last)
    ends[0], depth, salt = len(listed), 0, 0
    while salt < len(masks):
        if starts[depth] == ends[depth]:
            if depth:
                depth -= 1
            else:
                salt, starts[0] = salt + 1, 0
            continue
        start, shift = starts[depth], MAX_SYMBOL_BITS * (last - 1 - depth)
        branch = listed[start] >> shift
        value = branch & VALUE
        # The first symbol's lowest bits are the salt's, and are 0 in the list.
        wanted, stride, mask = value, 1 if depth else len(masks), masks[salt, depth]
        while wanted < sizes[depth] and run[depth, wanted ^ mask] * weights[depth] < tops[depth] * least:
            wanted += stride
        # Steps over this branch, or over all those before the next value that is strong enough.
        following = branch + max(wanted - value, 1)
        starts[depth] += np.searchsorted(listed[start : ends[depth]], following << shift)
        if wanted != value:
            continue
        weight = weights[depth] * (run[depth, value ^ mask] / tops[depth])
        if depth < last - 1:
            starts[depth + 1], ends[depth + 1], weights[depth + 1] = start, starts[depth], weight
            depth += 1
            continue
        _unpack(branch, syndromes, last, row)
        for check in range(last, len(sizes)):
            weight *= run[check, row[check] ^ masks[salt, check]] / tops[check]
        if weight < least:
            continue
        total += weight
        if weight > largest:
            largest = weight
            leader[:] = row ^ masks[salt]
    return total, largest


@inline
def _unpack(packed: int, syndromes: Any, count: int, row: Any) -> None:
    """Writes a listed payload's `count` symbols to `row`, and its checks after them."""
    syndrome = 0
    for symbol in range(count - 1, -1, -1):
        row[symbol], packed = packed & VALUE, packed >> MAX_SYMBOL_BITS
        syndrome ^= syndromes[symbol, row[symbol]]
    for check in range(count, len(row)):
        row[check], syndrome = syndrome & VALUE, syndrome >> MAX_SYMBOL_BITS
