"""The prior of a run: of which posts it takes, and which it passes over. Over all runs, it sums to at most 1."""

import functools
import itertools
import math
from collections.abc import Sequence

_FIRST_POST = 0.65
# That a run has a gap, and that it then has one more. After its last, it takes every post, which Ville's inequality
# allows at no cost.
_GAP, _FURTHER_GAP = 0.2, 0.7
# Of the lists' half of the prior over ids: the share of the list that a run started with.
_FIRST_LIST = 0.8


@functools.lru_cache(1024)
def start_nats(number: int) -> float:
    """Returns the logarithm of the prior that a run starts with this post."""
    start = (1 - _FIRST_POST) * (number**-0.5 - (number + 1) ** -0.5) if number else _FIRST_POST
    return math.log(start * (1 - _GAP))


def run_nats(numbers: Sequence[int]) -> float:
    """Returns that of the run that takes these posts."""
    nats, taken, gap = start_nats(numbers[0]), 1, _GAP * (1 - _FURTHER_GAP) / (1 - _GAP)
    for before, number in itertools.pairwise(numbers):
        if passed := number - before - 1:
            nats += math.log(gap / (taken * (taken + 1) * passed * (passed + 1)))
            taken, gap = 0, _FURTHER_GAP
        taken += 1
    return nats


def list_share(changes: int) -> float:
    """Returns the share of the list that follows this many changes. Over all numbers of changes, they sum to 1."""
    return (1 - _FIRST_LIST) * float(changes**-0.5 - (changes + 1) ** -0.5) if changes else _FIRST_LIST
