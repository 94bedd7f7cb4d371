"""Tests a finished text's opening by the exact distribution of its score, which is far tighter than Ville's bound.

A token's *score* is the logarithm of its density, in whole units. On unmarked text the scores are
independent, so the distribution of their sum is the convolution of theirs: a product of Fourier transforms.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockmark.compiled import kernel
from blockmark.schemes.weave.bets import Bets
from blockmark.schemes.weave.contexts import BLOCK, REACH
from blockmark.schemes.weave.terms import Keyed

# No keyed number is used twice in a text of up to this many tokens.
LONGEST = REACH * BLOCK
_UNITS_A_NAT = 8
# The transform covers this many sums, of which these are below the mean. Fewer than _ERROR of all sums lie above them.
_SUMS, _BELOW_MEAN = 4096, 1536
_BAND = 32
# A frequency whose size has a lower logarithm is left out. All such add up to far less than _ERROR.
_DEAD = -45.0
# It also covers rounding, so no tail is reported as less than this.
_ERROR = 1e-13
# A sum within this many standard deviations of its mean is not worth the transform.
_ORDINARY = 2.3


class LastLook:
    def __init__(self, densities: NDArray[np.float32]) -> None:
        self._scores = np.rint(np.log(densities) * _UNITS_A_NAT).astype(np.int16)
        self._moments = np.column_stack([self._scores.mean(axis=1), self._scores.var(axis=1)])

    @functools.cached_property
    def _transforms(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Those of each bet's score: the logarithms of their sizes, and their angles."""
        chances = np.zeros((len(self._scores), _SUMS))
        np.add.at(chances, (np.arange(len(chances))[:, None], self._scores % _SUMS), 1 / 256)
        logs = np.log(np.fft.rfft(chances) + 1e-300)
        return logs.real.copy(), logs.imag.copy()

    @functools.cached_property
    def _ceilings(self) -> NDArray[np.float64]:
        """For each bet and band of frequencies: the highest real part in that band or any later one."""
        highest = np.maximum.accumulate(self._transforms[0][:, ::-1], axis=1)[:, ::-1]
        return np.ascontiguousarray(highest[:, ::_BAND])

    def tail(self, bets: NDArray[np.uint16], total: int) -> float:
        """Returns the chance that unmarked tokens with these bets have a score of at least `total`."""
        counts = np.bincount(bets, minlength=len(self._scores)).astype(np.float64)
        # All but the lowest frequencies of a long sum are as good as 0.
        frequencies = min(np.count_nonzero(counts @ self._ceilings > _DEAD) * _BAND, _SUMS // 2 + 1)
        lowest = round(float(counts @ self._moments[:, 0])) - _BELOW_MEAN
        low, end = min(max(total, lowest), lowest + _SUMS), lowest + _SUMS
        return max(float(_chance_between(low, end, counts, *self._transforms, frequencies)), 0.0) + _ERROR

    def notable(
        self, keyed: Keyed, bounds: NDArray[np.int64], chosen: NDArray[np.bool_]
    ) -> Iterator[tuple[int, float]]:
        """Yields the index and the p-value of each chosen text whose score is not ordinary."""
        for text, total in _high_scores(
            keyed.bets, keyed.opening, bounds, chosen, self._scores, self._moments
        ).tolist():
            yield text, self.tail(keyed.bets[bounds[text] : bounds[text + 1]], total)


@functools.lru_cache(maxsize=2)
def last_look_for(bets: Bets) -> LastLook:
    return LastLook(bets.densities)


@kernel
def _chance_between(low: int, end: int, counts: Any, log_sizes: Any, angles: Any, frequencies: int) -> float:
    """Returns the chance of a sum from `low` up to `end`: the inverse transform, summed over those in closed form."""
    logs, used = np.zeros(frequencies), np.flatnonzero(counts)
    for bet in used:
        for frequency in range(np.uint64(frequencies)):
            logs[frequency] += counts[bet] * log_sizes[bet, frequency]
    chance, step = float(end - low), np.pi / _SUMS
    for frequency in range(1, frequencies):
        if logs[frequency] > _DEAD:
            angle = 0.0
            for bet in used:
                angle += counts[bet] * angles[bet, frequency]
            upper = np.sin(angle + step * (frequency * (2 * end - 1) % (2 * _SUMS)))
            lower = np.sin(angle + step * (frequency * (2 * low - 1) % (2 * _SUMS)))
            # Each frequency but the last also stands for its mirror image.
            weight = np.exp(logs[frequency]) * (0.5 if 2 * frequency == _SUMS else 1.0)
            chance += weight * (upper - lower) / np.sin(step * frequency)
    return chance / _SUMS


@kernel
def _high_scores(bets: Any, numbers: Any, bounds: Any, chosen: Any, scores: Any, moments: Any) -> Any:
    found, count = np.empty((len(chosen), 2), np.int64), 0
    for text in range(len(chosen)):
        total, mean, variance = 0, 0.0, 0.0
        for index in range(np.uint64(bounds[text]), np.uint64(bounds[text + 1] if chosen[text] else 0)):
            total += scores[bets[index], numbers[index]]
            mean, variance = mean + moments[bets[index], 0], variance + moments[bets[index], 1]
        if total > mean + _ORDINARY * np.sqrt(variance):
            found[count, 0], found[count, 1] = text, total
            count += 1
    return found[:count]
