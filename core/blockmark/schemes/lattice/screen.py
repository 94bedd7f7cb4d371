"""A quick first pass, which names the few payloads that are worth the forward algorithm.

It is that algorithm with the best path in place of the sum, in 8-bit scores. For each token,

    reach[s] = max(cell[s], reach[s - 1] + DELETE)
    cell'[s] = max(cell[s] + INSERT, reach[s - 1] + (HIT or MISS))

A payload's totals count from the block in which one of its cells reaches the bar, and are 0 before it. That only drops
paths, so the scores need to be no probabilities. They were chosen to part human texts from barely detectable marks.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockmark.compiled import inline, kernel
from blockmark.compiled.internals import BYTE_WIDTH, load, maximum, saturating_add, splat, store
from blockmark.schemes.lattice import Schedule, Symbols
from blockmark.schemes.lattice.forward import NO_CELLS, STRIDE, UNIT, Cells

PER_NAT = 6
HIT, MISS, INSERT, DELETE = 3, -8, -12, -12
# No score falls below this, which lets a path start anywhere at any time. It stands for that start's weight.
FLOOR, FLOOR_WEIGHT = -128, 3e-6
# Paths that start with the text or with the schedule have a lead, as they do in the prior.
FIRST_TOKEN_AT_START, FIRST_TOKEN_ANYWHERE, LATER_AT_START = FLOOR + 60, FLOOR + 20, FLOOR + 20
# For a payload with at most 1/64 of the prior. On 200 unmarked tokens, about one payload in 70 reaches it.
BAR = FLOOR + 90
# A mark may begin just before a segment ends. The payloads that end with this score carry their cells on.
BAR_TO_CARRY = FLOOR + 40
# So few payloads can have this much of the prior that screening them would save nothing.
_ALWAYS_FOLLOWED = 1 / 4


def can_screen(schedule: Schedule) -> bool:
    """Tells whether the scores suit this schedule's marks. The best path says too little of a weaker one."""
    return schedule.alphabet == 2 and schedule.strength == 1


class Choice(NamedTuple):
    lanes: NDArray[np.int64]
    """Those to follow."""
    first_looks: NDArray[np.int64]
    """For each, the number of blocks whose totals do not count."""
    carrying: int
    """This many first lanes carry cells on. Priors have no say in it, so a list cannot cost a payload its cells."""


class Screen:
    def __init__(self, wanted: Symbols, priors: NDArray[np.float64]) -> None:
        """`wanted` is (payloads, positions), and `priors` has one for each payload."""
        self._gains = _gains_of(wanted)
        # With more of the prior, a lower total is enough for a verdict.
        bars = BAR - PER_NAT * np.log(np.maximum(64 * priors, 1))
        self._bars = np.where(priors < _ALWAYS_FOLLOWED, bars, FLOOR).astype(np.int8)
        self._first, self._later = np.full((2, wanted.shape[1]), [[FIRST_TOKEN_ANYWHERE], [FLOOR]], np.int8)
        self._first[0], self._later[:STRIDE] = FIRST_TOKEN_AT_START, LATER_AT_START

    def choose(self, sides: Symbols, carried: Cells | None, *, carry: bool) -> Choice:
        """Takes a segment as `Lattice.run` does."""
        start, cells = (self._first, NO_CELLS) if carried is None else (self._later, carried)
        return Choice(*_choose(sides, self._gains, start, cells, self._bars, carry))


def _gains_of(wanted: Symbols) -> NDArray[np.int8]:
    """Returns (groups, 2 * positions, BYTE_WIDTH). Row `symbol * positions + s` has each lane's HIT or MISS.

    A pass works on cells with INSERT taken off once per token, which saves an addition. So it is taken off here too.
    """
    payloads, length = wanted.shape
    lanes = np.pad(wanted, ((0, -payloads % BYTE_WIDTH), (0, 0))).reshape(-1, BYTE_WIDTH, length).transpose(0, 2, 1)
    hits = np.concatenate([lanes == 0, lanes == 1], axis=1)
    # Vectors that straddle cache lines are slow.
    spare = np.empty(hits.size + BYTE_WIDTH, np.int8)
    gains = spare[-spare.ctypes.data % BYTE_WIDTH :][: hits.size].reshape(hits.shape)
    gains[:] = np.where(hits, np.int8(HIT - INSERT), np.int8(MISS - INSERT))
    return gains


@inline
def _step(cell: Any, gain: Any, reach: Any) -> Any:
    """The formula above, for one token and one position."""
    return maximum(cell, saturating_add(reach, gain)), maximum(cell, saturating_add(reach, splat(np.int8(DELETE))))


@inline
def _pass(cells: Any, gains: Any, given: Any, at: int) -> Any:
    """Advances every position by the STRIDE tokens from `at` on. Returns each lane's best score."""
    length, blocks = len(cells), given.shape[1]
    size, inserted, best = length // blocks, splat(np.int8(STRIDE * INSERT)), splat(np.int8(FLOOR))
    a = b = c = d = load(cells, 0)
    store(cells, 0, saturating_add(a, inserted))
    for block in range(blocks):
        of_a, of_b = length * given[at, block], length * given[at + 1, block]
        of_c, of_d = length * given[at + 2, block], length * given[at + 3, block]
        for spent in range(block * size, min(block * size + size, length - 1)):
            cell, a = _step(load(cells, spent + 1), load(gains, of_a + spent), a)
            cell, b = _step(cell, load(gains, of_b + spent), b)
            cell, c = _step(cell, load(gains, of_c + spent), c)
            cell, d = _step(cell, load(gains, of_d + spent), d)
            cell = saturating_add(cell, inserted)
            store(cells, spent + 1, cell)
            best = maximum(best, cell)
    for position in range(STRIDE):
        store(cells, position, maximum(load(cells, position), splat(np.int8(LATER_AT_START))))
    return best


@kernel
def best_scores(given: Any, gains: Any, start: Any, carried: Any) -> Any:
    """Returns (blocks + 1, lanes): each lane's best score up to the end of each block, and then its latest.

    The arguments are like those of `forward`. Tokens are taken STRIDE at a time, so a block's last few may be late.
    """
    (tokens, blocks), groups, length = given.shape, len(gains), len(start)
    size, cells = length // blocks, np.empty((groups, length, BYTE_WIDTH), np.int8)
    for row in range(groups * length):
        store(cells, row, splat(start[row % length]))
    for index in range(carried.shape[1]):
        lane, position = divmod(int(carried[0, index]), length)
        score = FLOOR + PER_NAT * np.log(carried[1, index] / (UNIT * FLOOR_WEIGHT))
        cells[lane // BYTE_WIDTH, position, lane % BYTE_WIDTH] = min(max(score, FLOOR), 127)
    looks = -(-tokens // size)
    scores = np.empty((looks + 1, groups * BYTE_WIDTH), np.int8)
    for group in range(groups):
        own_cells, own_gains = cells[group], gains[group]
        best = splat(np.int8(FLOOR))
        # A carried cell passes by itself, even in a segment that is too short for one pass.
        for position in range(length):
            best = maximum(best, load(own_cells, position))
        latest = best
        for look in range(looks):
            for stride in range(look * size // STRIDE, min(look * size + size, tokens) // STRIDE):
                latest = _pass(own_cells, own_gains, given, stride * STRIDE)
                best = maximum(best, latest)
            store(scores, look * groups + group, best)
        store(scores, looks * groups + group, latest)
    return scores


@kernel
def _choose(given: Any, gains: Any, start: Any, carried: Any, bars: Any, carry: bool) -> Any:
    scores = best_scores(given, gains, start, carried)[:, : len(bars)]
    carries, passes = (scores[-1] >= BAR_TO_CARRY) & carry, scores[-2] >= bars
    lanes = np.concatenate((np.flatnonzero(carries), np.flatnonzero(passes & ~carries)))
    first_looks = np.zeros_like(lanes)
    for index, lane in enumerate(lanes):
        for look in range(len(scores) - 1):
            first_looks[index] += scores[look, lane] < bars[lane]
    return lanes, first_looks, carries.sum()
