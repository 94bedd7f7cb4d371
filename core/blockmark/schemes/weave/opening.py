"""Weighs the case that a text has an opening: a stretch whose tokens say only that it is marked.

A *path* may start at any token. Its weight is its prior, times the density of each of its tokens' numbers. The paths
that start within one epoch end with the next, so none meets a keyed number twice, and their summed weight is a
supermartingale.
"""

from typing import Any

import numpy as np

from blockmark.compiled import inline, kernel
from blockmark.schemes.weave.contexts import BLOCK, REACH

EPOCH = REACH // 2
"""In blocks."""
FIRST_TOKEN_PRIOR = 0.6
# The id may begin where the paths' weight first reaches this, or e times more, and so on.
_FIRST_LEVEL = 20.0
_CAP = 1e100

BLOCK_OF_OPENING = np.dtype([("weight", "f8"), ("lead", "f8"), ("change", "i8")])
"""The paths' highest weight within a block. If they reached a new level there under a run's warier bets,
`lead` is their weight then times that level's prior, and `change` is the place after that token."""


@inline
def start_prior(block: int) -> float:
    """Returns the prior of each token of a block. With FIRST_TOKEN_PRIOR, they sum to 1."""
    return float((1 - FIRST_TOKEN_PRIOR) * (1 / np.sqrt(block + 1) - 1 / np.sqrt(block + 2)) / BLOCK)


@inline
def level_prior(level: int) -> float:
    """Over all levels from 0, these sum to 1."""
    return 12 / ((level + 12) * (level + 13))


@inline
def first_epoch(block: int) -> int:
    """Returns the earliest epoch whose paths reach this block."""
    return max(block // EPOCH - 1, 0)


@kernel
def follow_opening(keyed: Any, terms: Any, base: int, blocks: int) -> Any:
    """Returns a BLOCK_OF_OPENING for each block from `base` up to `blocks`. `keyed` starts with `first_epoch(base)`."""
    found = np.zeros(blocks - base, BLOCK_OF_OPENING)
    places, bets, _, _, _, numbers = keyed
    densities, run_densities = terms.opening_densities, terms.densities
    for epoch in range(first_epoch(base), -(-blocks // EPOCH) if terms.opening_share else 0):
        index, weight = np.searchsorted(places, epoch * EPOCH * BLOCK), 0.0
        leading, level, next_level = 0.0, 0, _FIRST_LEVEL
        for block in range(epoch * EPOCH, min((epoch + 2) * EPOCH, blocks)):
            prior = start_prior(block) if block < (epoch + 1) * EPOCH else 0.0
            highest, lead, change = 0.0, 0.0, 0
            while index < len(places) and places[np.uint64(index)] < (block + 1) * BLOCK:
                at = np.uint64(index)
                starting = FIRST_TOKEN_PRIOR if epoch == index == 0 else prior
                if index and places[at] == places[at - np.uint64(1)]:  # a second look's rival is no place to start
                    starting = 0.0
                weight = min((weight + starting) * densities[bets[at], numbers[at]], _CAP)
                leading = min((leading + starting) * run_densities[bets[at], numbers[at]], _CAP)
                highest, index = max(highest, weight), index + 1
                if leading >= next_level:
                    lead, change = 0.0, places[at] + 1
                while leading >= next_level:
                    lead, level, next_level = lead + leading * level_prior(level), level + 1, next_level * np.e
            if block >= base:
                own = found[block - base]
                own.weight = max(own.weight, highest)
                if lead > own.lead:
                    own.lead, own.change = lead, change
    return found
