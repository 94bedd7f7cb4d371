"""Sums a run's evidence over all payloads, and finds the likeliest, without visiting those that cannot matter.

The checks make the weakest symbols follow from the others. So a search need only try the others' strong values.
"""

from typing import Any

import numpy as np

from blockmark.compiled import inline, kernel, tight_loop
from blockmark.schemes.weave.code import MAX_SYMBOL_BITS, UNSOLVED, VALUE
from blockmark.schemes.weave.terms import CAP, rows_of

# A search passes over rows with less than this share of the leader's weight, and values with less than this weight.
_PRECISION, _LEAST = 1e-5, 1e-9
# It tries this many of a symbol's strongest values, in the rows in which their ranks multiply to at most this.
_MOST_VALUES, _MOST_RANKS = 12, 32
# A run is not searched if even its strongest row would give it less evidence than this.
_HOPELESS_ROW = 1e-2


@kernel(fastmath={"reassoc", "nnan", "nsz"})
def over_all(run: Any, terms: Any, leader: Any) -> Any:
    """Returns a run's mean evidence over the payloads, and the leader's share of it. Writes that one to `leader`.

    Payloads may be left out of the evidence, which only lowers it. The share allows for them.
    """
    sizes = terms.sizes
    # Each value's weight is its evidence over that of its symbol's strongest.
    weights, spreads, scale = np.zeros((len(sizes), sizes[-1])), np.zeros(len(sizes)), 1 / rows_of(terms)
    for symbol in range(np.uint64(len(sizes))):
        top, spread = 0.0, 0.0
        for value in range(np.uint64(sizes[symbol])):
            top = max(top, run[symbol, value])
        for value in range(np.uint64(sizes[symbol])):
            weights[symbol, value] = run[symbol, value] * (1 / top)
            spread += weights[symbol, value]
        spreads[symbol], scale = spread, min(scale * top, CAP)
    if scale < _HOPELESS_ROW and terms.checks > 1:
        return 0.0, 0.0
    solved = _weakest(spreads, terms.checks)
    total, largest, covered = _search(weights, terms, solved, leader)
    # The rows that were not tried, each taken to meet the checks by chance.
    of_solved = spreads[solved[0]] * (spreads[solved[1]] if terms.checks > 1 else 1.0)
    left_out = max(spreads.prod() - covered * of_solved, 0.0) / sizes[-1] ** terms.checks
    if terms.checks == 1 and left_out > _PRECISION * total:
        total, left_out = max(total, _sum_by_transform(weights)), 0.0
    return total * scale, largest / (total + left_out) if total else 0.0


@inline
def _weakest(spreads: Any, checks: int) -> Any:
    """Returns, in order, the two symbols whose weight is spread the widest. With one check, it gives one twice."""
    widest = second = spreads.argmax()
    for symbol in range(len(spreads) if checks > 1 else 0):
        if symbol != widest and (second == widest or spreads[symbol] > spreads[second]):
            second = symbol
    return min(widest, second), max(widest, second)


@tight_loop
def _strongest(weights: Any, symbol: int, values: Any, strengths: Any, depth: int) -> None:
    """Writes a symbol's strongest values and their weights to one row of each table, in order. Zeros follow them."""
    floor = _LEAST
    for value in range(np.uint64(weights.shape[1])):
        weight = weights[symbol, value]
        if weight > floor:
            rank = _MOST_VALUES - 1
            while rank and strengths[depth, rank - 1] < weight:
                values[depth, rank], strengths[depth, rank] = values[depth, rank - 1], strengths[depth, rank - 1]
                rank -= 1
            values[depth, rank], strengths[depth, rank] = value, weight
            floor = max(floor, strengths[depth, _MOST_VALUES - 1])


@kernel(fastmath={"nnan", "nsz"})
def _search(weights: Any, terms: Any, solved: Any, leader: Any) -> Any:
    """Visits the strong rows of all but the `solved` symbols, and completes each to a payload's.

    Returns the sum and the largest of those rows' weights, and their sum without the solved symbols.
    """
    syndromes, solutions, count = terms.syndromes, terms.solutions[solved[0], solved[1]], len(weights) - terms.checks
    values, strengths = np.empty((count, _MOST_VALUES), np.uint8), np.zeros((count, _MOST_VALUES + 1))
    # For each depth: its symbol, the values that it has tried, and the ranks, syndrome and weight of those above it.
    (tried, taken, ranks, syndrome), above = np.zeros((4, count), np.int64), np.ones(count)
    depth = 0
    for symbol in range(len(weights)):
        if symbol not in solved:
            _strongest(weights, symbol, values, strengths, depth)
            tried[depth], depth = symbol, depth + 1
    total, largest, covered, depth, ranks[0] = 0.0, 0.0, 0.0, 0, 1
    while depth >= 0:
        rank = taken[depth]
        weight, taken[depth] = above[depth] * strengths[depth, rank], rank + 1
        if weight <= _PRECISION * largest or ranks[depth] * (rank + 1) > _MOST_RANKS:
            depth -= 1
            continue
        reached = syndrome[depth] ^ syndromes[tried[depth], values[depth, rank]]
        if depth + 1 < count:
            depth += 1
            taken[depth], above[depth], syndrome[depth], ranks[depth] = (
                0,
                weight,
                reached,
                ranks[depth - 1] * (rank + 1),
            )
            continue
        covered, solution = covered + weight, solutions[reached]
        if solution == UNSOLVED:
            continue
        first, second = solution & VALUE, solution >> MAX_SYMBOL_BITS
        weight *= weights[solved[0], first] * (weights[solved[1], second] if solved[0] != solved[1] else 1.0)
        total += weight
        if weight > largest:
            largest, leader[solved[0]], leader[solved[1]] = weight, first, second
            for level in range(count):
                leader[tried[level]] = values[level, taken[level] - 1]
    return total, largest, covered


@kernel(fastmath={"reassoc", "contract", "nnan", "nsz"})
def _sum_by_transform(weights: Any) -> float:
    """Returns the exact sum over the rows whose XOR is 0, by the Walsh-Hadamard transform. It overwrites `weights`."""
    count, values = weights.shape
    spare, half = np.empty(values), np.uint64(values // 2)
    for symbol in range(np.uint64(count)):
        # Every stage has the same shape, which lets the compiler use vectors in all of them.
        for _ in range(int(np.log2(values))):
            for low in range(half):
                first, second = weights[symbol, low], weights[symbol, low + half]
                spare[np.uint64(2) * low], spare[np.uint64(2) * low + np.uint64(1)] = first + second, first - second
            for value in range(np.uint64(values)):
                weights[symbol, value] = spare[value]
        for value in range(np.uint64(values if symbol else 0)):
            weights[0, value] *= weights[symbol, value]
    return float(weights[0].mean())
