"""The compiled part of weave's detector. docs/statistics.md has the argument.

A token multiplies each value of its symbol by `density` of its keyed byte, which has mean 1 on unmarked text.
A payload's evidence in a run of blocks is the product over its symbols, and the run's is the mean under the prior.
The prior is given as `listed`, from `Pattern.packed_symbols`, and `shares`: the part of it that is spread over all
payloads, and the part that is spread over the listed ones. A blind check has no list, and shares of 1 and 0.
"""

from typing import Any

import numpy as np

from blockmark.compiled import inline, kernel
from blockmark.schemes.base import PAYLOAD_CERTAINTY
from blockmark.schemes.weave.bets import WEIGHTS
from blockmark.schemes.weave.contexts import BLOCK, REACH
from blockmark.schemes.weave.listed import CAP, over_listed, strongest_row
from blockmark.schemes.weave.pattern import SYMBOL_PART, VALUES

FIRST_BLOCK_PRIOR = 0.7
# Two ids are mixed if the symbols' second values, beyond what luck gives, have this much support together.
# Symbols of two ids seldom satisfy the XOR, so less is put down to luck when the XOR has overruled one.
LUCK, LUCK_IF_OUTVOTED, RIVALS = 100.0, 3.0, 1e4
# In place of a confidence, for such a run.
MIXED = -1.0
# In nats. Marks usually begin and end with the text.
_AT_EDGE = 4.0
# Leaving out payloads, or runs, can only lower the evidence. These are the values and runs that are not worth a sum.
_NEGLIGIBLE = 1e-7
_HOPELESS = 100.0
# A list is summed over a run only if one payload alone has this share of what the run must reach.
_LEADING = 0.1
# A list's half that has less than this share of the blind half's evidence is left out.
_BESIDE_BLIND = 0.01
# The sum leaves out payloads with less than this share of the leader's evidence. Naming one takes more care.
_PRECISION, _NAMING_PRECISION = 1e-2, 1e-6
# Places in the room for runs. From the last on, it holds those that a list may favour, from the shortest up.
_GROWING, _BEST, _SPARE, _LISTED = range(4)


@inline
def _fourth_power(x: Any) -> Any:
    return (x * x) * (x * x)


@inline
def _density(byte: int, weights: Any) -> Any:
    u4 = _fourth_power((np.float32(byte) + np.float32(0.5)) * np.float32(1 / 256))
    # The floor keeps the higher power from turning subnormal, which is slow.
    return weights[0] + weights[1] * u4 + weights[2] * _fourth_power(_fourth_power(max(u4, np.float32(0.01))))


@inline
def _weights(bet: int) -> Any:
    return WEIGHTS[bet, 0], WEIGHTS[bet, 1], WEIGHTS[bet, 2]


@kernel
def density(byte: int, bet: int) -> Any:
    return _density(byte, _weights(bet))


@inline
def _start_prior(block: int) -> float:
    """Returns the prior of the run that starts with this block. Over all blocks, they sum to 1."""
    if block == 0:
        return FIRST_BLOCK_PRIOR
    return float((1 - FIRST_BLOCK_PRIOR) * (np.sqrt(4 / (block + 3)) - np.sqrt(4 / (block + 4))))


@kernel(fastmath={"reassoc", "contract", "nnan"})
def _grow(run: Any, block: Any, sizes: Any) -> float:
    """Adds a block to a run, and returns its mean evidence over all rows of symbols, payloads or not."""
    evidence = 1.0
    for symbol in range(len(sizes)):
        total = 0.0
        for value in range(np.uint64(sizes[symbol])):
            run[symbol, value] = min(run[symbol, value] * block[symbol, value], CAP)
            total += run[symbol, value]
        evidence = min(evidence * (total / sizes[symbol]), CAP)
    return evidence


@kernel
def _over_all(run: Any, sizes: Any, leader: Any) -> Any:
    """Returns a run's mean evidence over every payload, and the leader's share of it. Writes that one to `leader`.

    The payloads are the rows of symbols whose XOR is 0, so this sums over the XOR of the symbols so far.
    """
    totals, bests = np.zeros((len(sizes) + 1, VALUES)), np.zeros((len(sizes) + 1, VALUES))
    choices = np.zeros((len(sizes), VALUES), np.uint8)
    totals[0, 0] = bests[0, 0] = 1
    scale = 1 / sizes[:-1].prod()
    for symbol in range(len(sizes)):
        top = run[symbol, : sizes[symbol]].max()
        scale = min(scale * top, CAP)
        for value in range(sizes[symbol]):
            weight = run[symbol, value] / top
            if weight < _NEGLIGIBLE:
                continue
            # The first symbol starts from 0, and the last must return to it.
            low = value if symbol == len(sizes) - 1 else 0
            for before in range(low, VALUES if 0 < symbol < len(sizes) - 1 else low + 1):
                if not totals[symbol, before]:
                    continue
                totals[symbol + 1, before ^ value] += totals[symbol, before] * weight
                if bests[symbol, before] * weight > bests[symbol + 1, before ^ value]:
                    bests[symbol + 1, before ^ value] = bests[symbol, before] * weight
                    choices[symbol, before ^ value] = value
    rest = 0
    for symbol in range(len(sizes) - 1, -1, -1):
        leader[symbol] = choices[symbol, rest]
        rest ^= leader[symbol]
    return totals[-1, 0] * scale, bests[-1, 0] / totals[-1, 0] if totals[-1, 0] else 0.0


@inline
def _block_factors(keyed: Any, places: Any, bets: Any, count: int, base: int, blocks: int) -> Any:
    """Returns what each block from `base` on multiplies each value of `count` symbols by, and each token's symbol."""
    symbols = np.empty(len(places), np.uint8)
    factors = np.ones((blocks - base, count, VALUES), np.float32)
    for index in range(len(places)):
        word = np.uint32(0)
        for byte in range(4):
            word |= np.uint32(keyed[index, 16 * SYMBOL_PART + byte]) << np.uint32(8 * byte)
        symbol = symbols[index] = np.uint32(word) % np.uint32(count)
        block = np.uint64(places[index]) // np.uint64(BLOCK) - np.uint64(base)
        weights = _weights(bets[index])
        for value in range(VALUES):
            factors[block, symbol, value] *= _density(keyed[index, value], weights)
    return factors, symbols


@inline
def _look(factors: Any, base: int, look: int, sizes: Any, listed: Any, shares: Any, runs: Any, leader: Any) -> Any:
    """Returns the evidence of the best run that ends with block `look`, its start, and what `_over_all` says of it.

    `runs` is room to work in, and the best is left in runs[_BEST].
    """
    run, best_run, (blind_share, list_share) = runs[_GROWING], runs[_BEST], shares
    run[:] = 1
    best, best_start, blind, share = 0.0, look, 0.0, 0.0
    ceilings, tops = runs[_SPARE, 0, :REACH], runs[_SPARE, 1]
    ceilings[:] = 0
    for start in range(look, max(look - REACH, -1), -1):
        # A bound on the mean over payloads, which are one in `sizes[-1]` of the rows of symbols.
        bound = _grow(run, factors[start - base], sizes) * sizes[-1] * _start_prior(start)
        if bound > max(best, _HOPELESS):
            best, best_start = bound, start
            best_run[:] = run
        if len(listed) and bound * sizes[:-1].prod() > _HOPELESS * len(listed):
            ceilings[look - start] = strongest_row(run, sizes, tops) * _start_prior(start) / len(listed)
            if ceilings[look - start] > _LEADING * _HOPELESS:
                runs[_LISTED + look - start] = run
    if best:
        blind, share = _over_all(best_run, sizes, leader)
        best = blind_share * blind * _start_prior(best_start)
    # The blind check's own run has been weighed, so the list's can only add to the evidence.
    if len(listed) and ceilings.max() > _LEADING * _HOPELESS:
        its_leader, to_beat = leader.copy(), max(_BESIDE_BLIND * best, _HOPELESS)
        on_list, back = _best_listed(runs[_LISTED:], ceilings, look, sizes, listed, to_beat, its_leader)
        if on_list:
            its_blind, its_share = _over_all(runs[_LISTED + back], sizes, its_leader)
            both = blind_share * its_blind * _start_prior(look - back) + list_share * on_list
            if both > best:
                best, best_start, blind, share = both, look - back, its_blind, its_share
                best_run[:], leader[:] = runs[_LISTED + back], its_leader
    return best, best_start, blind, share


@kernel
def _best_listed(runs: Any, ceilings: Any, look: int, sizes: Any, listed: Any, to_beat: float, leader: Any) -> Any:
    """Returns the highest evidence over the list of a run, or 0 if none exceeds `to_beat`, and that run's index.

    runs[k] starts k blocks before `look`, and ceilings[k] is the most that one listed payload can give it.
    """
    best, best_index = 0.0, 0
    while ceilings.max() > _LEADING * to_beat:
        index = int(ceilings.argmax())
        ceilings[index], prior = 0, _start_prior(look - index)
        floor = _LEADING * to_beat * len(listed) / prior
        here = over_listed(runs[index], sizes, listed, floor, _PRECISION, leader)[0] * prior
        if here > to_beat:
            best, best_index, to_beat = here, index, here
    return best, best_index


@kernel
def weigh(
    keyed: Any,
    places: Any,
    bets: Any,
    sizes: Any,
    listed: Any,
    shares: Any,
    first_look: int,
    end: int,
    closes: bool,
    previous: float,
    enough: float,
) -> Any:
    """Looks after block `first_look` and each later one, up to token `end`.

    keyed: (n, 80), the AES outputs. sizes: each symbol's number of values.
    previous: the evidence at the look before. Returns each look's evidence and, for the looks with `enough`
    at which it rose or the text `closes`, a finding and the confidence in its payload. A finding is the look,
    the span's start and end, the bits of `_matched`, and the payload's symbols but the last, one a byte.
    """
    base, blocks = max(first_look - REACH + 1, 0), -(-end // BLOCK)
    factors, symbols = _block_factors(keyed, places, bets, len(sizes), base, blocks)
    evidence = np.zeros(blocks - first_look)
    findings, confidences, found = np.empty((len(evidence), 5), np.int64), np.zeros(len(evidence)), 0
    runs = np.empty((_LISTED + REACH, len(sizes), VALUES))
    leader = np.empty(len(sizes), np.uint8)
    for look in range(first_look, blocks):
        best, best_start, blind, share = _look(factors, base, look, sizes, listed, shares, runs, leader)
        evidence[look - first_look] = best
        last = closes and look == blocks - 1
        if best >= enough and (best > previous or last):
            no_mark = 1 / _start_prior(best_start)
            confidence = _confidence(runs[_BEST], sizes, listed, shares, leader, blind, share, no_mark)
            limits = (max(best_start - 1, look - REACH + 1, 0) * BLOCK, min(look * BLOCK + BLOCK, end))
            span = _span(keyed, places, bets, symbols, leader, limits, last)
            matched = _matched(factors[: look + 1 - base], leader, span, look)
            packed = 0
            for place in range(len(leader) - 1):
                packed |= int(leader[place]) << (8 * place)
            findings[found] = (look, span[0], span[1], matched, packed)
            # A run that has begun to fall has unmarked text in it, which can favour a wrong id.
            confidences[found] = confidence if best > previous else min(confidence, 0.0)
            found += 1
        previous = best
    return evidence, findings[:found], confidences[:found]


@kernel
def screen(
    keyed: Any, places: Any, bets: Any, counts: Any, lengths: Any, sizes: Any, listed: Any, shares: Any, enough: float
) -> Any:
    """Returns the highest evidence of each of some whole texts, or the first that is `enough`."""
    highest, leader = np.zeros(len(lengths)), np.empty(len(sizes), np.uint8)
    runs = np.empty((_LISTED + REACH, len(sizes), VALUES))
    for text, length in enumerate(lengths):
        own = slice(counts[text], counts[text + 1])
        factors, _ = _block_factors(keyed[own], places[own], bets[own], len(sizes), 0, -(-length // BLOCK))
        for look in range(len(factors)):
            highest[text] = max(highest[text], _look(factors, 0, look, sizes, listed, shares, runs, leader)[0])
            if highest[text] >= enough:
                break
    return highest


@inline
def _confidence(
    run: Any, sizes: Any, listed: Any, shares: Any, leader: Any, blind: float, share: float, no_mark: float
) -> float:
    """Returns the leader's probability against all other payloads and "no mark", or MIXED.

    A listed payload takes the place of the blind leader if its prior makes it the likelier.
    """
    blind_share, list_share = shares
    confidence = blind_share * share * blind / (blind_share * blind + no_mark)
    if len(listed):
        listed_leader, floor = leader.copy(), _NAMING_PRECISION * (blind_share * blind + no_mark) * len(listed)
        listed_prior = blind_share / sizes[:-1].prod() + list_share / len(listed)
        # A fuller sum can only lower the confidence, and is slow just where that is low already.
        for precision in (_PRECISION, _NAMING_PRECISION):
            mean, largest = over_listed(run, sizes, listed, floor, precision, listed_leader)
            leading = max(blind_share * share * blind, listed_prior * largest)
            confidence = leading / (blind_share * blind + list_share * mean + no_mark)
            if confidence < PAYLOAD_CERTAINTY:
                break
        if listed_prior * largest > blind_share * share * blind:
            leader[:] = listed_leader
    rivals, outvoted = np.zeros(len(sizes)), False
    for symbol in range(len(sizes)):
        for value in range(sizes[symbol]):
            rivals[symbol] = max(rivals[symbol], run[symbol, value] if value != leader[symbol] else 0.0)
        outvoted |= rivals[symbol] > run[symbol, leader[symbol]]
    luck, doubt = LUCK_IF_OUTVOTED if outvoted else LUCK, 1.0
    for rival in rivals:
        doubt *= min(max(rival / luck, 1.0), 2 * RIVALS)
    return confidence if doubt < RIVALS else MIXED


@inline
def _span(keyed: Any, places: Any, bets: Any, symbols: Any, leader: Any, limits: Any, closes: bool) -> Any:
    """Returns the stretch within `limits` that favours the leader most, by Kadane's algorithm."""
    low, high = limits
    start, ratio = low, np.exp(_AT_EDGE) if low == 0 else 1.0
    best, span = 0.0, (low, high)
    for index in range(np.searchsorted(places, low), np.searchsorted(places, high)):
        if ratio < 1:
            start, ratio = places[index], 1.0
        ratio = min(ratio * _density(keyed[index, leader[symbols[index]]], _weights(bets[index])), CAP)
        if ratio >= best:
            best, span = ratio, (start, places[index] + 1)
    return (start, high) if closes and ratio * np.exp(_AT_EDGE) > best else span


@inline
def _matched(factors: Any, leader: Any, span: Any, look: int) -> int:
    """Returns a number in which bit k is set if block `look` - k touches the span and supports the leader."""
    bits = 0
    for block in range(span[0] // BLOCK, (span[1] - 1) // BLOCK + 1):
        support = 1.0
        for symbol in range(len(leader)):
            support *= factors[block - look - 1, symbol, leader[symbol]]
        bits |= (support > 1) << (look - block)
    return bits
