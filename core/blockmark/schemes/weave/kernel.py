"""The compiled part of weave's detector. docs/statistics.md has the argument.

A token multiplies each value of its symbol by `density` of its keyed byte, which has mean 1 on unmarked text.
An id's evidence in a run of blocks is the product over its symbols, and the run's is the mean over ids.
"""

from typing import Any

import numpy as np
from numba import njit

from blockmark.schemes.base import NO_TOKEN
from blockmark.schemes.weave.pattern import SYMBOL_PART, VALUES

BLOCK = 31
# A run has at most this many blocks, and no context is scored twice within that distance.
REACH = 16
FIRST_BLOCK_PRIOR = 0.7
# Two ids are mixed if the symbols' second values, beyond what luck gives, have this much support together.
# Symbols of two ids seldom satisfy the XOR, so less is put down to luck when the XOR has overruled one.
LUCK, LUCK_IF_OUTVOTED, RIVALS = 100.0, 3.0, 1e4
# In nats. Marks usually begin and end with the text.
_AT_EDGE = 4.0
_CAP = 1e250
# Leaving out ids, or runs, can only lower the evidence. These are the values and runs that are not worth a sum.
_NEGLIGIBLE = 1e-7
_HOPELESS = 100.0

# The density of a marked token's number u is a mixture of these powers of u.
_POWERS = (0, 2, 8, 32, 128)
_SHARES = (0.58, 0.11, 0.125, 0.09, 0.095)
_NUMBERS = (np.arange(256) + 0.5) / 256
# Scaled so that the mean over the 256 bytes stays below 1 despite rounding.
_W0, _W2, _W8, _W32, _W128 = (
    np.float32(0.99999 * share / np.mean(_NUMBERS**power)) for share, power in zip(_SHARES, _POWERS, strict=True)
)


@njit(inline="always")
def _fourth_power(x: Any) -> Any:
    return (x * x) * (x * x)


@njit(inline="always")
def _density(byte: int) -> Any:
    u = (np.float32(byte) + np.float32(0.5)) * np.float32(1 / 256)
    u2 = u * u
    # The floors keep the higher powers from turning subnormal, which is slow.
    u8 = max(_fourth_power(u2), np.float32(1e-9))
    u32 = max(_fourth_power(u8), np.float32(1e-9))
    return _W0 + _W2 * u2 + _W8 * u8 + _W32 * u32 + _W128 * _fourth_power(u32)


@njit(cache=True)
def density(byte: int) -> Any:
    return _density(byte)


@njit(cache=True, nogil=True)
def cipher_inputs(tokens: Any, first: int, start: int) -> Any:
    """The AES inputs (n, 5, 4) and places (n,) of the tokens from place `start` on that have a new context.

    `tokens` begins at place `first`, which is 0 or at least REACH blocks and two tokens before `start`.
    NO_TOKEN parts two pooled posts.
    """
    size = 64
    while size < 2 * len(tokens):
        size *= 2
    contexts, last_seen = np.empty(size, np.uint64), np.full(size, -1, np.int32)
    inputs = np.empty((len(tokens), SYMBOL_PART + 1, 4), np.uint32)
    places = np.empty(len(tokens), np.int64)
    count, before, last = 0, np.uint32(NO_TOKEN), np.uint32(NO_TOKEN)
    for index in range(len(tokens)):
        if tokens[index] == NO_TOKEN:
            before = last = np.uint32(NO_TOKEN)
            continue
        context = np.uint64(before) << np.uint64(32) | np.uint64(last)
        slot = np.int64(context * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)) & size - 1
        while last_seen[slot] >= 0 and contexts[slot] != context:
            slot = slot + 1 & size - 1
        if first + index >= start and (last_seen[slot] < 0 or index - last_seen[slot] > REACH * BLOCK):
            for part in range(SYMBOL_PART + 1):
                inputs[count, part, 0], inputs[count, part, 1] = before, last
                inputs[count, part, 2], inputs[count, part, 3] = tokens[index], part
            inputs[count, SYMBOL_PART, 2] = NO_TOKEN
            places[count] = first + index
            count += 1
        contexts[slot], last_seen[slot] = context, index
        before, last = last, tokens[index]
    return inputs[:count], places[:count]


@njit(inline="always")
def _start_prior(block: int) -> float:
    """Sums to 1 over all blocks."""
    if block == 0:
        return FIRST_BLOCK_PRIOR
    return float((1 - FIRST_BLOCK_PRIOR) * (np.sqrt(4 / (block + 3)) - np.sqrt(4 / (block + 4))))


@njit(cache=True, nogil=True, fastmath={"reassoc", "contract", "nnan"}, error_model="numpy")
def _grow(run: Any, block: Any, sizes: Any) -> float:
    """Adds a block to a run, and returns its mean evidence over all rows of symbols, whether or not they are ids."""
    evidence = 1.0
    for symbol in range(len(sizes)):
        total = 0.0
        for value in range(np.uint64(sizes[symbol])):
            run[symbol, value] = min(run[symbol, value] * block[symbol, value], _CAP)
            total += run[symbol, value]
        evidence = min(evidence * (total / sizes[symbol]), _CAP)
    return evidence


@njit(cache=True, nogil=True, error_model="numpy")
def _over_ids(run: Any, sizes: Any, leader: Any) -> Any:
    """A run's mean evidence over every id, and the leading id's share of it. Writes that id to `leader`.

    The ids are the rows of symbols whose XOR is 0, so this sums over the XOR of the symbols so far.
    """
    totals, bests = np.zeros((len(sizes) + 1, VALUES)), np.zeros((len(sizes) + 1, VALUES))
    choices = np.zeros((len(sizes), VALUES), np.uint8)
    totals[0, 0] = bests[0, 0] = 1
    scale = 1 / sizes[:-1].prod()
    for symbol in range(len(sizes)):
        top = run[symbol, : sizes[symbol]].max()
        scale = min(scale * top, _CAP)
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


@njit(inline="always")
def _over_issued(run: Any, issued: Any) -> Any:
    """A run's mean evidence over the issued ids, the largest, and whose that is."""
    total, best, leader = 0.0, -1.0, 0
    for number in range(len(issued)):
        evidence = 1.0
        for symbol in range(issued.shape[1]):
            evidence = min(evidence * run[symbol, issued[number, symbol]], _CAP)
        total += evidence
        if evidence > best:
            best, leader = evidence, number
    return total / len(issued), best, leader


@njit(cache=True, nogil=True, error_model="numpy")
def weigh(
    outputs: Any,
    places: Any,
    sizes: Any,
    issued: Any,
    first_look: int,
    end: int,
    closes: bool,
    previous: float,
    enough: float,
) -> Any:
    """Looks after block `first_look` and each later one, up to token `end`.

    outputs: the AES outputs as bytes. sizes: each symbol's number of values. issued: (n, symbols), or empty.
    previous: the evidence at the look before. Returns each look's evidence and, for the looks with `enough`
    at which it rose or the text `closes`, a finding and the confidence in its id. A finding is the look, the span's
    start and end, the bits of `_matched`, and the id's symbols but the last, one a byte.
    """
    base, blocks = max(first_look - REACH + 1, 0), -(-end // BLOCK)
    keyed = np.frombuffer(outputs, np.uint8).reshape(len(places), 16 * (SYMBOL_PART + 1))
    symbols = np.empty(len(places), np.uint8)
    factors = np.ones((blocks - base, len(sizes), VALUES), np.float32)
    for index in range(len(places)):
        word = np.uint32(0)
        for byte in range(4):
            word |= np.uint32(keyed[index, 16 * SYMBOL_PART + byte]) << np.uint32(8 * byte)
        symbol = symbols[index] = np.uint32(word) % np.uint32(len(sizes))
        block = np.uint64(places[index]) // np.uint64(BLOCK) - np.uint64(base)
        for value in range(VALUES):
            factors[block, symbol, value] *= _density(keyed[index, value])
    evidence = np.zeros(blocks - first_look)
    findings, confidences, found = np.empty((len(evidence), 5), np.int64), np.zeros(len(evidence)), 0
    run, best_run = np.empty((len(sizes), VALUES)), np.empty((len(sizes), VALUES))
    leader = np.empty(len(sizes), np.uint8)
    for look in range(first_look, blocks):
        run[:] = 1
        best, best_start = 0.0, look
        for start in range(look, max(look - REACH, -1), -1):
            # A bound on the mean over ids, which are one in `sizes[-1]` of the rows of symbols.
            here = _grow(run, factors[start - base], sizes) * sizes[-1] * _start_prior(start)
            if len(issued):
                hopeful = here * sizes[:-1].prod() > _HOPELESS * len(issued)
                here = _over_issued(run, issued)[0] * _start_prior(start) if hopeful else 0.0
            if here > max(best, _HOPELESS):
                best, best_start = here, start
                best_run[:] = run
        if best:
            blind, share = _over_ids(best_run, sizes, leader)
            best = best if len(issued) else blind * _start_prior(best_start)
        evidence[look - first_look] = best
        last = closes and look == blocks - 1
        if best >= enough and (best > previous or last):
            confidence = _confidence(best_run, sizes, issued, leader, blind, share, _start_prior(best_start))
            limits = (max(best_start - 1, look - REACH + 1, 0) * BLOCK, min(look * BLOCK + BLOCK, end))
            span = _span(keyed, places, symbols, leader, limits, last)
            matched = _matched(factors[: look + 1 - base], leader, span, look)
            packed = 0
            for place in range(len(leader) - 1):
                packed |= int(leader[place]) << 8 * place
            findings[found] = (look, span[0], span[1], matched, packed)
            # A run that has begun to fall has unmarked text in it, which can favour a wrong id.
            confidences[found] = confidence if best > previous else 0.0
            found += 1
        previous = best
    return evidence, findings[:found], confidences[:found]


@njit(inline="always")
def _confidence(run: Any, sizes: Any, issued: Any, leader: Any, blind: float, share: float, prior: float) -> float:
    """The leader's probability against all other ids and "no mark". With a list, the leader becomes the list's."""
    confidence = share * blind / (blind + 1 / prior)
    if len(issued):
        # Every id keeps its part of half of the prior, since the list may be out of date.
        mean, largest, number = _over_issued(run, issued)
        leader[:] = issued[number]
        confidence = largest * (1 / len(issued) + 1 / sizes[:-1].prod()) / (mean + blind + 2 / prior)
    rivals, outvoted = np.zeros(len(sizes)), False
    for symbol in range(len(sizes)):
        for value in range(sizes[symbol]):
            rivals[symbol] = max(rivals[symbol], run[symbol, value] if value != leader[symbol] else 0.0)
        outvoted |= rivals[symbol] > run[symbol, leader[symbol]]
    luck, doubt = LUCK_IF_OUTVOTED if outvoted else LUCK, 1.0
    for rival in rivals:
        doubt *= min(max(rival / luck, 1.0), 2 * RIVALS)
    return confidence if doubt < RIVALS else 0.0


@njit(inline="always")
def _span(keyed: Any, places: Any, symbols: Any, leader: Any, limits: Any, closes: bool) -> Any:
    """The stretch within `limits` that favours the leader most, by Kadane's algorithm on likelihood ratios."""
    low, high = limits
    start, ratio = low, np.exp(_AT_EDGE) if low == 0 else 1.0
    best, span = 0.0, (low, high)
    for index in range(np.searchsorted(places, low), np.searchsorted(places, high)):
        if ratio < 1:
            start, ratio = places[index], 1.0
        ratio = min(ratio * _density(keyed[index, leader[symbols[index]]]), _CAP)
        if ratio >= best:
            best, span = ratio, (start, places[index] + 1)
    return (start, high) if closes and ratio * np.exp(_AT_EDGE) > best else span


@njit(inline="always")
def _matched(factors: Any, leader: Any, span: Any, look: int) -> int:
    """Bit k is set if block `look` - k touches the span and supports the leader."""
    bits = 0
    for block in range(span[0] // BLOCK, (span[1] - 1) // BLOCK + 1):
        support = 1.0
        for symbol in range(len(leader)):
            support *= factors[block - look - 1, symbol, leader[symbol]]
        bits |= (support > 1) << look - block
    return bits
