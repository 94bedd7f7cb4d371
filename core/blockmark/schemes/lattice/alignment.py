"""Finds which tokens carry a known payload's mark: the single best path, by Viterbi's algorithm.

This places spans and compares blocks with their codewords. It has no part in the p-value.
"""

import math
from typing import Any

import numpy as np

from blockmark.compiled import inline, kernel
from blockmark.schemes.lattice import Schedule
from blockmark.schemes.lattice.paths import GENERAL

UNMARKED, OFF_TARGET, ON_TARGET = 0, 1, 3

# Scores are sixteenths of a nat, so that they fit 16 bits.
# The best path is one of many near it, so alone it understates an edited mark. This makes up for them.
_NEIGHBOURS = 2.2
_INSERT, _DELETE = (round(16 * math.log(rate * _NEIGHBOURS)) for rate in (GENERAL.insertion, GENERAL.deletion))
# A span must be this much likelier than chance: about the log of the number of places it could start in.
_ENTER = -16 * 13
# Marks usually begin and end with the text.
_AT_EDGE = 16 * 4
_NEVER = -30000
# Columns before position 0 repeat the schedule's end, because here a path may wrap around.
_WRAP = 3


def scores_for(schedule: Schedule) -> tuple[int, ...]:
    """Returns the scores of a token that gives the wanted symbol, and of one that does not."""
    return tuple(round(16 * math.log(factor)) for factor in GENERAL.hit_and_miss(schedule))


@kernel
def align(sides: Any, wanted: Any, hit: int, miss: int, opens: bool, closes: bool, resumes: bool, certain: bool) -> Any:
    """Labels each token UNMARKED, OFF_TARGET or ON_TARGET, and gives the position that it spent, or -1.

    `opens` and `closes`: the tokens begin or end the text. `resumes`: a span was open just before them.
    `certain`: they are known to hold a mark, so one span is found however weak it is.
    """
    length, count = len(wanted), len(sides)
    gains = np.full((max(wanted.max(), sides.max()) + 1, length), miss, np.int16)
    for position in range(length):
        gains[wanted[position], position] = hit
    size = length // sides.shape[1]
    # score[t, _WRAP + s]: the best path through t tokens that last spent position s.
    score = np.empty((count + 1, _WRAP + length), np.int16)
    score[0] = _NEVER
    outside = np.full(count + 1, _NEVER, np.int16)
    entry = np.empty(count, np.int16)
    gain = np.empty((count, length), np.int16)
    for t in range(count):
        for block in range(sides.shape[1]):
            source, target = gains[sides[t, block], block * size :], gain[t, block * size :]
            for position in range(size):
                target[position] = source[position]
        first_entry = 0 if certain or (resumes and t == 0) else _ENTER
        entry[t] = max(outside[t] + _ENTER, first_entry) + (_AT_EDGE if opens and t == 0 else 0)
        best = _fill_row(score[t], score[t + 1], gain[t], entry[t])
        outside[t + 1] = max(outside[t], best)
    return _trace(score, outside, entry, gain, hit, _AT_EDGE if closes else 0, certain)


@inline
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


@inline
def _trace(score: Any, outside: Any, entry: Any, gain: Any, hit: int, end_bonus: int, certain: bool) -> Any:
    t, length = gain.shape
    labels, positions = np.zeros(t, np.uint8), np.full(t, -1, np.int16)
    goal = max(outside[t], score[t].max() + end_bonus) if t else _NEVER
    if goal <= 0 and not certain:
        return labels, positions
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
        labels[t], positions[t] = ON_TARGET if gain[t, s] == hit else OFF_TARGET, s
        for skipped in range(_WRAP):
            if before == old[_WRAP + s - 1 - skipped] + skipped * _DELETE:
                s = (s - 1 - skipped) % length
                break
        else:
            if before != entry[t]:
                labels[t], positions[t] = OFF_TARGET, -1  # an inserted token
            elif entry[t] == outside[t] + _ENTER:
                s = -1
            else:
                break
    return labels, positions


@kernel
def odds_of_any_word(sides: Any, wanted: Any, positions: Any, word_length: int, alphabet: int, radius: int) -> float:
    """Returns, in nats, how much better another payload's word explains the aligned tokens than this payload's does.

    A wrong payload whose word is near the true one is off target at the same places in every block.
    This is the mean over all words that are far enough from this one to be codewords.
    """
    votes, size = np.zeros((word_length, alphabet)), len(wanted) // sides.shape[1]
    for token, position in enumerate(positions):
        if position >= 0:
            votes[position % word_length, sides[token, position // size] ^ wanted[position]] += 1
    agreement = min(max(votes[:, 0].sum() / max(votes.sum(), 1), 1.1 / alphabet), 0.98)
    weight = np.log(agreement * (alphabet - 1) / (1 - agreement))
    # By the number of places that differ so far, of which the last stands for all that are enough.
    odds = np.zeros(2 * radius + 2)
    odds[0] = 1
    for place in range(word_length):
        other = np.exp(np.minimum(weight * (votes[place, 1:] - votes[place, 0]), 50)).sum()
        enough = odds[-1] * other
        odds[1:] += odds[:-1] * other
        odds[-1] += enough
        odds[:] = np.minimum(odds / alphabet, 1e200)
    return float(np.log(max(odds[-1], 1e-200)))
