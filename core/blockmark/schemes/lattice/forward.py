"""The compiled forward algorithm over (lane, position in the schedule). A lane is a payload and a channel.

A cell holds the summed weight of the paths that wait at its position. For each token,

    reach[s] = cell[s] + deletion * reach[s - 1]
    cell'[s] = insertion * cell[s] + (hit or miss) * reach[s - 1]

with `hit` if the token gives the symbol that position s - 1 asks for.
"""

from typing import Any

import numpy as np
from numba import njit

from blockmark.schemes.lattice.lanes import WIDTH, choose, load, minimum, multiply_add, splat, store

# Tokens per pass over the cells. Their four recurrences run side by side in registers.
STRIDE = 4
# Cells are stored in this unit and capped, which can only lower them. So they stay within float32's
# normal range without rescaling, for any insertion rate of at least 0.01 and up to 16 symbols.
UNIT = 1e-28
_CAP = 1e24
# Between segments, a cell survives if it holds this share of the total. At most 1,024 can.
SURVIVING_SHARE = 1 / 1024

# Rows of `factors`. A pass works on cells divided by `insertion` once per token, which saves a
# multiplication, so the first two are divided by it too, and row _POWERS + n is its n-th power.
_HIT, _MISS, _DELETION, _POWERS = range(4)


def lane_factors(hit: Any, miss: Any, insertion: Any, deletion: Any) -> Any:
    """From four arrays of shape (WIDTH,), the `factors` of `forward`."""
    powers = [insertion**count for count in range(STRIDE + 1)]
    return np.array([hit / insertion, miss / insertion, deletion, *powers], np.float32)


@njit(inline="always")
def _stage(factors: Any, live: bool) -> Any:
    """A token's reach, last factor, hit and miss. Padding gets 0, and changes nothing."""
    zero = splat(np.float32(0))
    return zero, zero, load(factors, _HIT) if live else zero, load(factors, _MISS) if live else zero


@njit(inline="always")
def _step(cell: Any, hits: int, deletion: Any, stage: Any) -> Any:
    """The formula above, for one token and one position."""
    reach, factor, hit, miss = stage
    return multiply_add(factor, reach, cell), (multiply_add(deletion, reach, cell), choose(hits, hit, miss), hit, miss)


@njit(inline="always")
def _leave(ended: Any, stage: Any, scale: Any) -> Any:
    """Adds the paths that a token took off the schedule's end."""
    return multiply_add(multiply_add(stage[0], stage[1], splat(np.float32(0))), scale, ended)


@njit(inline="always")
def _pass(cells: Any, wanted: Any, factors: Any, later: Any, sides: Any, at: int, count: int, ended: Any) -> Any:
    """Advances every position by up to STRIDE tokens. Returns the weight alive and the weight ended."""
    zero, one, cap = splat(np.float32(0)), splat(np.float32(1)), splat(np.float32(_CAP))
    deletion, scale = load(factors, _DELETION), load(factors, _POWERS + count)
    a, b, c, d = (
        _stage(factors, True),
        _stage(factors, count > 1),
        _stage(factors, count > 2),
        _stage(factors, count > 3),
    )
    alive = zero
    size = len(later) // sides.shape[1]
    for block in range(sides.shape[1]):
        of_a, of_b, of_c, of_d = sides[at, block], sides[at + 1, block], sides[at + 2, block], sides[at + 3, block]
        for position in range(np.uint64(block * size), np.uint64(block * size + size)):
            cell, a = _step(load(cells, position), wanted[position, of_a], deletion, a)
            cell, b = _step(cell, wanted[position, of_b], deletion, b)
            cell, c = _step(cell, wanted[position, of_c], deletion, c)
            cell, d = _step(cell, wanted[position, of_d], deletion, d)
            cell = minimum(multiply_add(cell, scale, splat(later[position])), cap)
            store(cells, position, cell)
            alive = multiply_add(cell, one, alive)
    ended = _leave(_leave(ended, a, load(factors, _POWERS + 1)), b, load(factors, _POWERS + 2))
    return alive, _leave(_leave(ended, c, load(factors, _POWERS + 3)), d, load(factors, _POWERS + 4))


@njit(cache=True, nogil=True, error_model="numpy")
def forward(given: Any, wanted: Any, factors: Any, start: Any, later: Any, carried: Any, carry: bool) -> Any:
    """Follows one segment of tokens.

    given: (tokens, blocks), their sides. wanted: (groups, positions, alphabet), with a bit for each lane that asks
    for that symbol. start, later: (positions,), the weight of paths that begin at once and after each pass.
    carried: (2, n), places and weights that override `start`.
    Returns each lane's total after each block, (blocks, groups * WIDTH), and if `carry` the next `carried`.
    """
    groups, length, _ = wanted.shape
    tokens, size = len(given), length // given.shape[1]
    sides = np.zeros((tokens + STRIDE, given.shape[1]), np.uint8)
    source, target = given.ravel(), sides.ravel()
    for index in range(len(source)):
        target[index] = source[index]
    spare = np.empty((groups * length + 1) * WIDTH, np.float32)
    skip = -np.int64(spare.ctypes.data) % 64 // 4  # vectors that straddle cache lines are slow
    flat = spare[skip : skip + groups * length * WIDTH]
    cells = flat.reshape(groups, length, WIDTH)
    for group in range(groups):
        for position in range(length):
            store(cells[group], position, splat(start[position]))
    for index in range(carried.shape[1]):
        flat[int(carried[0, index])] = carried[1, index]
    totals = np.empty((-(-tokens // size), groups, WIDTH), np.float32)
    # One group at a time, so that its cells stay in the L1 cache.
    for group in range(groups):
        own_cells, own_wanted = cells[group], wanted[group]
        for look in range(len(totals)):
            alive = ended = splat(np.float32(0))
            end = min(look * size + size, tokens)
            for at in range(look * size, end, STRIDE):
                count = min(STRIDE, end - at)
                alive, ended = _pass(own_cells, own_wanted, factors, later, sides, at, count, ended)
            store(totals[look], group, multiply_add(alive, splat(np.float32(1)), ended))
    survivors = _prune(flat if carry else flat[:0], totals[-1].sum() * SURVIVING_SHARE)
    return totals.reshape(len(totals), -1) * np.float64(1 / UNIT), survivors


@njit(inline="always")
def _prune(cells: Any, floor: float) -> Any:
    count, limit = 0, np.float32(floor)
    for place in range(len(cells)):
        count += cells[place] > limit
    kept = np.empty((2, count), np.float32)
    for place in range(len(cells)):
        if cells[place] > limit:
            count -= 1
            kept[0, count], kept[1, count] = place, cells[place]
    return kept
