"""The paths that the detector weighs, and their prior. docs/statistics.md has the argument.

Paths only move forward and end with the schedule, so none meets a position twice. On unmarked text each
therefore has its prior as its mean weight, and each payload's total has mean at most 1.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockmark.compiled import kernel
from blockmark.compiled.internals import WIDEST, WIDTH
from blockmark.schemes.lattice import Schedule, Symbols
from blockmark.schemes.lattice.forward import NO_CELLS, STRIDE, UNIT, Cells, forward, lane_factors
from blockmark.schemes.lattice.screen import Screen


class Channel(NamedTuple):
    """A guess at what happened to a marked text: a share `strength` of its symbols is right, the rest random."""

    strength: float
    insertion: float
    deletion: float

    def hit_and_miss(self, schedule: Schedule) -> tuple[float, float]:
        moves, strength = (1 - self.insertion) * (1 - self.deletion), self.strength * schedule.strength
        return moves * (1 + strength * (schedule.alphabet - 1)), moves * (1 - strength)


# Every payload is followed under this channel,
GENERAL = Channel(0.75, 0.06, 0.06)
GENERAL_SHARE = 0.6
# and one that looks promising under these as well. Leaving the others out can only lower their totals.
SPECIAL = (
    *(Channel(strength, 0.01, 0.002) for strength in (0.5, 0.62, 0.74, 0.82, 0.88, 0.97)),
    *(Channel(strength, 0.025, 0.025) for strength in (0.62, 0.8)),
    *(Channel(strength, 0.1, 0.01) for strength in (0.72, 0.84)),
    *(Channel(strength, 0.01, 0.1) for strength in (0.72, 0.84)),
    Channel(0.66, 0.065, 0.065),
    Channel(0.82, 0.07, 0.07),
    Channel(0.78, 0.045, 0.08),
    Channel(0.78, 0.08, 0.045),
)
PROMISING = 3e3
# Above this a total settles the verdict by itself, at any usual alpha. Both are for 64 payloads, and grow with more.
DECISIVE = 1e16

# The prior on where in the text a path starts, and where in the schedule. It sums to 1.
FIRST_TOKEN_AT_START = 0.75
FIRST_TOKEN_ANYWHERE = 0.11
LATER_AT_START = 0.1
LATER_ANYWHERE = 0.04

_DROPPED = -1


def _factors(channels: tuple[Channel, ...], schedule: Schedule) -> NDArray[np.float32]:
    """Returns the `factors` of `forward` for each WIDTH channels."""
    rates = np.array([(*c.hit_and_miss(schedule), c.insertion, c.deletion) for c in channels])
    return np.array([lane_factors(*some.T) for some in rates.reshape(-1, WIDTH, 4)], order="C")


def lane_masks(wanted: Symbols, alphabet: int) -> NDArray[np.uint16]:
    """Turns (payloads, positions) into the `wanted` of `forward`. Lanes that are left over never hit."""
    padded = np.full((max(-(-len(wanted) // WIDEST), 1) * WIDEST, wanted.shape[1]), alphabet, np.uint8)
    padded[: len(wanted)] = wanted
    lanes = padded.reshape(-1, WIDTH, wanted.shape[1]).transpose(0, 2, 1)
    hits = lanes[:, :, None] == np.arange(alphabet, dtype=np.uint8)[:, None]
    return np.ascontiguousarray(hits @ (1 << np.arange(WIDTH, dtype=np.uint16)))


class Lattice:
    def __init__(self, schedule: Schedule, sharing: tuple[int, int]) -> None:
        """`sharing` is the fewest and the most payloads that a total may be divided among."""
        length, self._block = schedule.length, schedule.block_length
        self._general, self._special = _factors((GENERAL,) * WIDTH, schedule)[0], _factors(SPECIAL, schedule)
        fewest, most = sharing
        self._bounds = (PROMISING * max(fewest / 64, 1) ** 0.5, DECISIVE * max(most / 64, 1))
        first = np.full(length, FIRST_TOKEN_ANYWHERE / length)
        first[0] += FIRST_TOKEN_AT_START
        # Later paths start after each pass. Each is charged for the mean number of passes that it is
        # counted in: it waits 1 / (1 - insertion) tokens at a position, and is counted until a block ends.
        slowest = 1 - max(channel.insertion for channel in (GENERAL, *SPECIAL))
        passes = ((length - np.arange(length)) / slowest / self._block + 2) * -(-self._block // STRIDE)
        later = np.full(length, LATER_ANYWHERE / passes.sum())
        later[:STRIDE] += LATER_AT_START / STRIDE / passes[0]
        self._first, self._later = (first * UNIT).astype(np.float32), (later * UNIT).astype(np.float32)

    def run(
        self, sides: Symbols, masks: NDArray[np.uint16], carried: Cells | None, *, carry: bool
    ) -> tuple[NDArray[np.float64], Cells]:
        """Follows one segment: at most a schedule's length of tokens. `carried` is None for a text's first.

        Returns each lane's total after each block (the last may be partial), and if `carry` the cells
        to go on from. A block's totals do not depend on the tokens after it.
        """
        return self._run(sides, masks, carried, carrying=len(masks) * WIDTH if carry else 0)

    def run_screened(
        self, sides: Symbols, masks: NDArray[np.uint16], screen: Screen, carried: Cells | None, *, carry: bool
    ) -> tuple[NDArray[np.float64], Cells]:
        """Does what `run` does for the lanes that the screen chooses. The others have totals of 0, and no cells."""
        lanes, first_looks, carrying = screen.choose(sides, carried, carry=carry)
        totals, length = np.zeros((-(-len(sides) // self._block), len(masks) * WIDTH)), len(self._first)
        if not len(lanes):
            return totals, NO_CELLS
        if carried is not None:
            packed_lanes = np.full(totals.shape[1], _DROPPED)
            packed_lanes[lanes] = np.arange(len(lanes))
            carried = _renumbered(carried, packed_lanes, length)
        found, cells = self._run(sides, _masks_of(masks, lanes), carried, carrying=carrying)
        for packed, (lane, first) in enumerate(zip(lanes.tolist(), first_looks.tolist(), strict=True)):
            totals[first:, lane] = found[first:, packed]
        return totals, _renumbered(cells, lanes, length)

    def _run(
        self, sides: Symbols, masks: NDArray[np.uint16], carried: Cells | None, *, carrying: int
    ) -> tuple[NDArray[np.float64], Cells]:
        start, cells = (self._first, NO_CELLS) if carried is None else (self._later, carried)
        channels = (self._general, self._special, *self._bounds)
        result: tuple[NDArray[np.float64], Cells] = _mix(sides, masks, *channels, start, self._later, cells, carrying)
        return result


@kernel
def _masks_of(masks: Any, lanes: Any) -> Any:
    """Returns the masks of these lanes alone, side by side."""
    own = np.zeros((-(-len(lanes) // WIDTH), *masks.shape[1:]), np.uint16)
    for index, lane in enumerate(lanes):
        source, target = masks[lane // WIDTH].ravel(), own[index // WIDTH].ravel()
        for place in range(len(source)):
            target[place] |= ((source[place] >> (lane % WIDTH)) & 1) << (index % WIDTH)
    return own


@kernel
def _renumbered(cells: Any, new_lanes: Any, length: int) -> Any:
    """Moves the cells of each lane to `new_lanes[lane]`, unless that is _DROPPED."""
    moved, count = np.empty_like(cells), 0
    for index in range(cells.shape[1]):
        lane, position = divmod(int(cells[0, index]), length)
        if new_lanes[lane] != _DROPPED:
            moved[0, count], moved[1, count] = new_lanes[lane] * length + position, cells[1, index]
            count += 1
    return moved[:, :count].copy()


@kernel
def _mix(
    sides: Any,
    masks: Any,
    general: Any,
    special: Any,
    promising: float,
    decisive: float,
    start: Any,
    later: Any,
    carried: Any,
    carrying: int,
) -> Any:
    totals, cells = forward(sides, masks, general, start, later, carried, carrying)
    mixed = totals * GENERAL_SHARE
    size = len(start) // sides.shape[1]
    for lane in range(totals.shape[1]):
        needed = 0
        for look in range(len(totals)):
            needed = look + 1 if promising < totals[look, lane] < decisive else needed
        if needed:
            own = ((masks[lane // WIDTH : lane // WIDTH + 1] >> lane % WIDTH & 1) * 0xFFFF).astype(np.uint16)
            fresh = np.empty((2, 0), np.float32)
            for factors in special:
                channels, _ = forward(sides[: needed * size], own, factors, start, later, fresh, np.int64(0))
                for look in range(needed):
                    for total in channels[look, : WIDTH * (promising < totals[look, lane] < decisive)]:
                        mixed[look, lane] += total * (1 - GENERAL_SHARE) / (len(special) * WIDTH)
    return mixed, cells
