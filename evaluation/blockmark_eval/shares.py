"""Measured values with their 95% confidence intervals."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

_Z = 1.96


class Share(NamedTuple):
    hits: int
    trials: int

    @classmethod
    def of(cls, flags: Iterable[object]) -> Self:
        truths = list(map(bool, flags))
        return cls(sum(truths), len(truths))

    @property
    def value(self) -> float:
        return self.hits / self.trials

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, which stays honest at 0 and 1."""
        centre = (self.hits + _Z**2 / 2) / (self.trials + _Z**2)
        half = _Z * math.sqrt(self.hits * (1 - self.value) + _Z**2 / 4) / (self.trials + _Z**2)
        return max(min(centre - half, self.value), 0.0), min(max(centre + half, self.value), 1.0)

    def __str__(self) -> str:
        digits = max(2, len(str(self.trials)) - 1)
        return "{:.{n}f} ({:.{n}f} to {:.{n}f})".format(self.value, *self.interval, n=digits)


class Mean(NamedTuple):
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        mean = statistics.fmean(values) if values else 0.0
        half = _Z * statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0
        return cls(mean, mean - half, mean + half)

    def __str__(self) -> str:
        return "{:.3g} ({:.3g} to {:.3g})".format(*self)


def table(header: Sequence[object], body: Iterable[Sequence[object]]) -> str:
    """In Markdown."""
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, ["---"] * len(header), *body))
