"""Weighs the case that a run of blocks carries an id. docs/statistics.md has the argument.

A token multiplies each value of its symbol by the density of its keyed byte, which has mean 1 on unmarked text.
A row of symbols has the product over its symbols, and a run's evidence is the mean over the payloads' rows.
"""

from typing import Any

import numpy as np

from blockmark.compiled import inline, kernel, tight_loop
from blockmark.schemes.weave.contexts import BLOCK, REACH
from blockmark.schemes.weave.decoding import over_all
from blockmark.schemes.weave.listed import over_listed, strongest_row
from blockmark.schemes.weave.terms import CAP, HOPELESS, OWN_EVIDENCE, rows_of

FIRST_BLOCK_PRIOR = 0.7
# Leaving out payloads, or runs, can only lower the evidence.
# A list is summed over a run only if one payload alone has this share of what the run must reach.
_LEADING = 0.1
# A list's half that has less than this share of the blind half's evidence is left out.
_BESIDE_BLIND = 0.01
# The sum leaves out payloads with less than this share of the leader's evidence.
PRECISION = 1e-2


@inline
def start_prior(block: int) -> float:
    """Returns the prior of the run that starts with this block. Over all blocks, they sum to 1."""
    if block == 0:
        return FIRST_BLOCK_PRIOR
    return float((1 - FIRST_BLOCK_PRIOR) * (np.sqrt(4 / (block + 3)) - np.sqrt(4 / (block + 4))))


@tight_loop
def _multiply(factors: Any, keyed: Any, first: int, end: int) -> int:
    """Multiplies each symbol's values by the tokens from index `first` up to place `end`. Returns the next index."""
    places, _, symbols, rows, ratios, _ = keyed
    index = np.uint64(first)
    while index < len(places) and places[index] < end:
        symbol, row = symbols[index], np.uint64(rows[index])
        for value in range(np.uint64(factors.shape[1])):
            factors[symbol, value] *= ratios[row + value]
        index += np.uint64(1)
    return int(index)


@inline
def block_factors(keyed: Any, terms: Any, opening: Any, base: int) -> Any:
    """Returns the factors of each block from `base` on, and the prior of the run that starts with each.

    Where an opening has ended in a block and gives a higher prior, that run has only the block's later tokens.
    `factors[block, 1]` is then for those, and `follows[block]` is set.
    """
    factors = np.empty((len(opening), 2, len(terms.sizes), terms.sizes[-1]), np.float32)
    priors, follows = np.empty(len(opening)), np.empty(len(opening), np.bool_)
    index = np.searchsorted(keyed.places, base * BLOCK)
    for block in range(len(opening)):
        end = (base + block + 1) * BLOCK
        alone, led = terms.run_share * start_prior(base + block), terms.lead_share * opening[block].lead
        priors[block], follows[block] = max(alone, led), led > alone
        factors[block, 0] = 1
        index = np.int64(_multiply(factors[block, 0], keyed, index, end))
        if follows[block]:
            factors[block, 1] = 1
            _multiply(factors[block, 1], keyed, np.searchsorted(keyed.places, opening[block].change), end)
    return factors, priors, follows


@inline
def room_for_runs(terms: Any) -> Any:
    """Run k of `runs[0]` has the last k blocks. That of `runs[1]` has only the later tokens of its first."""
    runs = np.empty((2, REACH + 1, len(terms.sizes), terms.sizes[-1]))
    runs[0, 0] = 1
    return runs


@tight_loop(fastmath={"reassoc", "contract", "nnan", "nsz"})
def _grow(runs: Any, length: int, factors: Any, block: int, part: int, sizes: Any) -> float:
    """Makes a run from the one that is a block shorter. Returns its mean over all rows of symbols, payloads or not."""
    evidence, shorter, longer = 1.0, np.uint64(length - 1), np.uint64(length)
    own_block, own_part = np.uint64(block), np.uint64(part)
    for symbol in range(np.uint64(len(sizes))):
        total = 0.0
        for value in range(np.uint64(sizes[symbol])):
            weight = min(runs[0, shorter, symbol, value] * factors[own_block, own_part, symbol, value], CAP)
            runs[own_part, longer, symbol, value] = weight
            total += weight
        evidence = min(evidence * (total / sizes[symbol]), CAP)
    return evidence


@kernel
def best_run(blocks: Any, last: int, terms: Any, runs: Any, leader: Any) -> Any:
    """Returns the evidence of the best run that ends with block `last` of `blocks`, and that run's length.

    Also returns what `over_all` says of it. `blocks` is from `block_factors`, and `runs` from `room_for_runs`.
    """
    (factors, priors, follows), sizes = blocks, terms.sizes
    best, best_length, blind, share, highest = 0.0, 1, 0.0, 0.0, 0.0
    bounds = np.empty(min(last + 1, REACH))
    for length in range(1, len(bounds) + 1):
        first = last + 1 - length
        mean = _grow(runs, length, factors, first, 0, sizes)
        if follows[first]:
            mean = _grow(runs, length, factors, first, 1, sizes)
        # With one check, this bounds the mean over payloads. With two, it does for all but the weakest.
        bounds[length - 1] = mean * sizes[-1] * priors[first]
        highest = max(highest, bounds[length - 1])
        if bounds[length - 1] > max(best, HOPELESS):
            best, best_length = bounds[length - 1], length
    if best:
        blind, share = over_all(run_of(runs, follows, last, best_length), terms, leader)
        best = terms.blind_share * blind * priors[last + 1 - best_length]
    # The blind check's own run has been weighed, so the list's can only add to the evidence.
    # A faint mark shows in its opening, if texts have one, so a list is then not worth searching for that.
    least = max(terms.enough, HOPELESS) if terms.opening_share else HOPELESS
    if len(terms.listed) and highest * _gain_of_list(terms) > least:
        its_leader, to_beat = leader.copy(), max(_BESIDE_BLIND * best, least)
        on_list, length = _best_listed(blocks, last, terms, runs, bounds, to_beat, its_leader)
        if on_list:
            its_blind, its_share = over_all(run_of(runs, follows, last, length), terms, its_leader)
            both = terms.blind_share * its_blind * priors[last + 1 - length] + terms.list_share * on_list
            if both > best:
                best, best_length, blind, share = both, length, its_blind, its_share
                leader[:] = its_leader
    return min(best, CAP), best_length, blind, share


@inline
def _gain_of_list(terms: Any) -> float:
    """Returns the most by which a run's mean over the list can exceed its mean over all payloads."""
    return float(rows_of(terms) / (len(terms.listed) * len(terms.masks)))


@inline
def run_of(runs: Any, follows: Any, last: int, length: int) -> Any:
    return runs[int(follows[last + 1 - length]), length]


@kernel
def _best_listed(blocks: Any, last: int, terms: Any, runs: Any, bounds: Any, to_beat: float, leader: Any) -> Any:
    """Returns the highest evidence over the list of a run, or 0 if none exceeds `to_beat`, and that run's length."""
    (_, priors, follows), sizes, rows = blocks, terms.sizes, len(terms.listed) * len(terms.masks)
    # The most that one listed row can give each run.
    ceilings, tops = np.zeros(len(bounds)), np.empty(len(sizes))
    for length in range(1, len(bounds) + 1):
        if bounds[length - 1] * _gain_of_list(terms) > HOPELESS:
            strongest = strongest_row(run_of(runs, follows, last, length), sizes, tops)
            ceilings[length - 1] = min(strongest * priors[last + 1 - length] / rows, CAP)
    best, best_length = 0.0, 0
    while ceilings.max() > _LEADING * to_beat:
        length = int(ceilings.argmax()) + 1
        ceilings[length - 1], prior = 0, priors[last + 1 - length]
        # An opening's prior would make any run worth a search, and the weakest take the longest.
        own = OWN_EVIDENCE / terms.list_share if follows[last + 1 - length] else 0.0
        floor = max(_LEADING * to_beat / prior, own) * rows
        here = over_listed(run_of(runs, follows, last, length), terms, floor, PRECISION, leader)[0] * prior
        if here > to_beat:
            best, best_length, to_beat = here, length, here
    return best, best_length
