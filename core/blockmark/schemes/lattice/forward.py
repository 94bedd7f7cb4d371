"""The compiled forward algorithm over (lane, position in the schedule). A lane is a payload and a channel.

A cell holds the summed weight of the paths that wait at its position. For each token,

    reach[s] = cell[s] + deletion * reach[s - 1]
    cell'[s] = insertion * cell[s] + (hit or miss) * reach[s - 1]

with `hit` if the token gives the symbol that position s - 1 asks for.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockmark.compiled import inline, kernel
from blockmark.compiled.internals import WIDTH, choose, load, minimum, multiply_add, splat, store

# Tokens per pass over the cells. Their four recurrences run side by side in registers.
STRIDE = 4
# Cells are stored in this unit and capped, which can only lower them. So they stay within float32's
# normal range without rescaling, for any insertion rate of at least 0.01 and up to 16 symbols.
UNIT = 1e-28
_CAP = 1e24
# Between segments, a cell survives if it holds this share of the total. At most 1,024 can.
SURVIVING_SHARE = 1 / 1024

Cells = NDArray[np.float32]
"""(2, n): the places (lane * positions + position) and weights of the cells that a segment passes to the next."""
NO_CELLS: Cells = np.empty((2, 0), np.float32)

# Rows of `factors`. A pass works on cells divided by `insertion` once per token, which saves a
# multiplication, so the first two are divided by it too, and row _POWERS + n is its n-th power.
_HIT, _MISS, _DELETION, _POWERS = range(4)


def lane_factors(hit: Any, miss: Any, insertion: Any, deletion: Any) -> Any:
    """From four arrays of shape (WIDTH,), the `factors` of `forward`."""
    powers = [insertion**count for count in range(STRIDE + 1)]
    return np.array([hit / insertion, miss / insertion, deletion, *powers], np.float32)


@inline
def _aligned(rows: int) -> Any:
    """Room for this many vectors. Those that straddle cache lines are slow."""
    spare = np.empty((rows + 1) * WIDTH, np.float32)
    skip = -np.int64(spare.ctypes.data) % 64 // 4
    return spare[skip : skip + rows * WIDTH].reshape(rows, WIDTH)


@inline
def _tabulate(table: Any, wanted: Any, factors: Any) -> None:
    """Row `symbol * positions + s` gets each lane's hit or miss. Choosing in the inner loop is slow without AVX-512."""
    hit, miss, (length, alphabet) = load(factors, _HIT), load(factors, _MISS), wanted.shape
    for symbol in range(alphabet):
        for position in range(length):
            store(table, symbol * length + position, choose(wanted[position, symbol], hit, miss))


@inline
def _step(cell: Any, factor: Any, deletion: Any, reach: Any) -> Any:
    """The formula above, for one token and one position."""
    return multiply_add(factor, reach, cell), multiply_add(deletion, reach, cell)


@inline
def _leave(ended: Any, factor: Any, reach: Any, scale: Any) -> Any:
    """Adds the paths that a token took off the schedule's end."""
    return multiply_add(multiply_add(reach, factor, splat(np.float32(0))), scale, ended)


@inline
def _pass(cells: Any, table: Any, factors: Any, later: Any, rows: Any, count: int, ended: Any) -> Any:
    """Advances every position by up to STRIDE tokens. rows: (STRIDE, blocks), where each starts in `table`."""
    cap, deletion, scale = splat(np.float32(_CAP)), load(factors, _DELETION), load(factors, _POWERS + count)
    a = b = c = d = load(cells, 0)
    store(cells, 0, minimum(multiply_add(a, scale, splat(later[0])), cap))
    size, last = len(later) // rows.shape[1], len(later) - 1
    for block in range(rows.shape[1]):
        of_a, of_b, of_c, of_d = rows[0, block], rows[1, block], rows[2, block], rows[3, block]
        for spent in range(block * size, min(block * size + size, last)):
            cell, a = _step(load(cells, spent + 1), load(table, of_a + spent), deletion, a)
            cell, b = _step(cell, load(table, of_b + spent), deletion, b)
            cell, c = _step(cell, load(table, of_c + spent), deletion, c)
            cell, d = _step(cell, load(table, of_d + spent), deletion, d)
            store(cells, spent + 1, minimum(multiply_add(cell, scale, splat(later[np.uint64(spent + 1)])), cap))
    ended = _leave(ended, load(table, of_a + last), a, load(factors, _POWERS + 1))
    ended = _leave(ended, load(table, of_b + last), b, load(factors, _POWERS + 2))
    ended = _leave(ended, load(table, of_c + last), c, load(factors, _POWERS + 3))
    return _leave(ended, load(table, of_d + last), d, load(factors, _POWERS + 4))


@kernel
def forward(given: Any, wanted: Any, factors: Any, start: Any, later: Any, carried: Any, carrying: int) -> Any:
    """Follows one segment of tokens.

    given: (tokens, blocks), their sides. wanted: (groups, positions, alphabet), with a bit for each lane that asks
    for that symbol. start, later: (positions,), the weight of paths that begin at once and after each pass.
    carried: (2, n), places and weights that override `start`.
    Returns each lane's total after each block, (blocks, groups * WIDTH), and the next `carried` of the first
    `carrying` lanes.
    """
    groups, length, alphabet = wanted.shape
    (tokens, blocks), size = given.shape, length // given.shape[1]
    cells, table = _aligned(groups * length), _aligned((alphabet + 1) * length)
    rows, one = np.empty((STRIDE, blocks), np.int64), splat(np.float32(1))
    for position in range(length):
        # One more symbol pads a block's last pass. Its factor is 0, which changes nothing.
        store(table, alphabet * length + position, splat(np.float32(0)))
        for group in range(groups):
            store(cells, group * length + position, splat(start[position]))
    for index in range(carried.shape[1]):
        lane, position = divmod(int(carried[0, index]), length)
        cells[lane // WIDTH * length + position, lane % WIDTH] = carried[1, index]
    totals = np.empty((-(-tokens // size), groups, WIDTH), np.float32)
    # One group at a time, so that its cells and its table stay in the cache.
    for group in range(groups):
        own = cells[group * length : group * length + length]
        _tabulate(table, wanted[group], factors)
        for look in range(len(totals)):
            total, end = splat(np.float32(0)), min(look * size + size, tokens)
            for at in range(look * size, end, STRIDE):
                for token in range(STRIDE):
                    for block in range(blocks):
                        rows[token, block] = length * (given[at + token, block] if at + token < end else alphabet)
                total = _pass(own, table, factors, later, rows, min(STRIDE, end - at), total)
            for position in range(length):
                total = multiply_add(load(own, position), one, total)
            store(totals[look], group, total)
    survivors = _prune(cells, carrying, length, totals[-1].ravel()[:carrying].sum() * SURVIVING_SHARE)
    return totals.reshape(len(totals), -1) * np.float64(1 / UNIT), survivors


@kernel
def _prune(cells: Any, lanes: int, length: int, floor: float) -> Any:
    limit = np.float32(floor)
    kept, count = np.empty((2, np.count_nonzero(cells > limit) if lanes else 0), np.float32), 0
    for lane in range(lanes):
        for position in range(length):
            cell = cells[lane // WIDTH * length + position, lane % WIDTH]
            if cell > limit:
                kept[0, count], kept[1, count] = lane * length + position, cell
                count += 1
    return kept[:, :count].copy()
