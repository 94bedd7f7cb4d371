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
# It also covers rounding, so no tail is reported as less than this.
_ERROR = 1e-13
# A sum within this many standard deviations of its mean is not worth the transform.
_ORDINARY = 2.3


class LastLook:
    def __init__(self, densities: NDArray[np.float32]) -> None:
        self._scores = np.rint(np.log(densities) * _UNITS_A_NAT).astype(np.int16)
        self._moments = np.column_stack([self._scores.mean(axis=1), self._scores.var(axis=1)])

    @functools.cached_property
    def _transforms(self) -> NDArray[np.complex128]:
        """Those of each bet's score, as logarithms."""
        chances = np.zeros((len(self._scores), _SUMS))
        np.add.at(chances, (np.arange(len(chances))[:, None], self._scores % _SUMS), 1 / 256)
        return np.log(np.fft.rfft(chances) + 1e-300)

    @functools.cached_property
    def _ceilings(self) -> NDArray[np.float64]:
        """For each bet and band of frequencies: the highest real part in that band or any later one."""
        highest = np.maximum.accumulate(self._transforms.real[:, ::-1], axis=1)[:, ::-1]
        return np.ascontiguousarray(highest[:, ::_BAND])

    def tail(self, bets: NDArray[np.uint16], total: int) -> float:
        """Returns the chance that unmarked tokens with these bets have a score of at least `total`."""
        counts = np.bincount(bets, minlength=len(self._scores)).astype(np.float64)
        # All but the lowest frequencies of a long sum are as good as 0.
        bands = np.count_nonzero(counts @ self._ceilings > -50)
        logs = (counts @ self._transforms[:, : bands * _BAND].view(np.float64)).view(np.complex128)
        lowest = round(float(counts @ self._moments[:, 0])) - _BELOW_MEAN
        chances = np.roll(np.fft.irfft(np.exp(logs), _SUMS), -lowest)
        return max(float(chances[max(total - lowest, 0) :].sum()), 0.0) + _ERROR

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
