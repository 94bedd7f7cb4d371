"""Finds which tokens carry a known payload's mark: the single best path, by Viterbi's algorithm.

This places spans and compares blocks with their codewords. It has no part in the p-value.
"""

import math
from typing import Any

import numpy as np
from numba import njit

from blockmark.schemes.block.lattice import GENERAL
from blockmark.schemes.block.schedule import BLOCKS

UNMARKED, OFF_TARGET, ON_TARGET = 0, 1, 3

# Scores are sixteenths of a nat, so that they fit 16 bits.
# The best path is one of many near it, so alone it understates an edited mark. This makes up for them.
_NEIGHBOURS = 2.2
_HIT, _MISS = (round(16 * math.log(factor)) for factor in (GENERAL.hit, GENERAL.miss))
_INSERT, _DELETE = (round(16 * math.log(rate * _NEIGHBOURS)) for rate in (GENERAL.insertion, GENERAL.deletion))
# A span must be this much likelier than chance: about the log of the number of places it could start in.
_ENTER = -16 * 13
# Marks usually begin and end with the text.
_AT_EDGE = 16 * 4
_NEVER = -30000
# Columns before position 0 repeat the schedule's end, because here a path may wrap around.
_WRAP = 3


@njit(cache=True, nogil=True, error_model="numpy")
def align(tokens: Any, splits: Any, bits: Any, opens: bool, closes: bool, resumes: bool, certain: bool) -> Any:
    """Labels each token UNMARKED, OFF_TARGET or ON_TARGET.

    `opens` and `closes`: the tokens begin or end the text. `resumes`: a span was open just before them.
    `certain`: they are known to hold a mark, so one span is found however weak it is.
    """
    length, count = len(bits), len(tokens)
    gains = np.empty((2, length), np.int16)
    for position in range(length):
        gains[bits[position], position], gains[1 - bits[position], position] = _HIT, _MISS
    size = length // BLOCKS
    # score[t, _WRAP + s]: the best path through t tokens that last spent position s.
    score = np.empty((count + 1, _WRAP + length), np.int16)
    score[0] = _NEVER
    outside = np.full(count + 1, _NEVER, np.int16)
    entry = np.empty(count, np.int16)
    gain = np.empty((count, length), np.int16)
    for t in range(count):
        side = splits[tokens[t]] if tokens[t] < len(splits) else 0
        for block in range(BLOCKS):
            source, target = gains[side >> block & 1, block * size :], gain[t, block * size :]
            for position in range(size):
                target[position] = source[position]
        first_entry = 0 if certain or (resumes and t == 0) else _ENTER
        entry[t] = max(outside[t] + _ENTER, first_entry) + (_AT_EDGE if opens and t == 0 else 0)
        best = _fill_row(score[t], score[t + 1], gain[t], entry[t])
        outside[t + 1] = max(outside[t], best)
    return _trace(score, outside, entry, gain, _AT_EDGE if closes else 0, certain)


@njit(inline="always")
def _fill_row(old: Any, new: Any, gain: Any, entry: int) -> Any:
    best = np.int16(_NEVER)
    skip_two, skip_one, straight, stay, row = old, old[1:], old[2:], old[_WRAP:], new[_WRAP:]
    for s in range(len(gain)):
        skipped = max(np.int16(skip_one[s] + _DELETE), np.int16(skip_two[s] + 2 * _DELETE))
        before = max(max(straight[s], np.int16(entry)), skipped)
        row[s] = max(np.int16(before + gain[s]), np.int16(stay[s] + _INSERT))
        best = max(best, row[s])
    for s in range(_WRAP):
        new[s] = new[len(gain) + s]
    return best


@njit(inline="always")
def _trace(score: Any, outside: Any, entry: Any, gain: Any, end_bonus: int, certain: bool) -> Any:
    t, length = gain.shape
    labels = np.zeros(t, np.uint8)
    goal = max(outside[t], score[t].max() + end_bonus) if t else _NEVER
    if goal <= 0 and not certain:
        return labels
    s = np.argmax(score[t, _WRAP:]) if goal > outside[t] else -1
    while t > 0:
        if s < 0:
            if outside[t] == outside[t - 1]:
                t -= 1
                continue
            s = np.argmax(score[t, _WRAP:])
        t -= 1
        reached, old = score[t + 1, _WRAP + s], score[t]
        before = reached - gain[t, s]
        labels[t] = ON_TARGET if gain[t, s] == _HIT else OFF_TARGET
        for skipped in range(_WRAP):
            if before == old[_WRAP + s - 1 - skipped] + skipped * _DELETE:
                s = (s - 1 - skipped) % length
                break
        else:
            if before != entry[t]:
                labels[t] = OFF_TARGET  # an inserted token
            elif entry[t] == outside[t] + _ENTER:
                s = -1
            else:
                break
    return labels
