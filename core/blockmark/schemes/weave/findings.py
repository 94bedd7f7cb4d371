"""Says more of a look with enough evidence: how sure its payload is, where the mark lies, and which blocks match."""

from typing import Any

import numpy as np

from blockmark.compiled import inline, kernel
from blockmark.schemes.weave.contexts import BLOCK
from blockmark.schemes.weave.listed import over_listed
from blockmark.schemes.weave.runs import PRECISION
from blockmark.schemes.weave.terms import CAP, rows_of

# Two ids are mixed if the symbols' second values, beyond what luck gives, have this much support together.
# Symbols of two ids seldom satisfy a lone check, so less is put down to luck when that has overruled one.
LUCK, LUCK_IF_OUTVOTED, RIVALS = 100.0, 3.0, 1e4
# In place of a confidence, for such a run.
MIXED = -1.0
# Naming needs odds of 2,000. This allows for a leader that the blind search has missed.
_WORTH_SEARCHING = 200.0
# Marks usually begin and end with the text. These are the odds of that against any one other place.
_AT_EDGE = np.exp(4.0)
# A cautious span starts with the text only at these odds. Otherwise the mark has begun by its start with this chance.
_CAUTIOUS_EDGE, _BEGUN = 20.0, 0.8
# It starts within this many tokens of the likeliest place.
_NEAR = 64


@kernel(fastmath={"nnan", "nsz"})
def confidence_in(run: Any, terms: Any, leader: Any, blind: float, share: float, no_mark: float) -> float:
    """Returns the probability of the leader's payload against all others and "no mark", or MIXED. It spoils `run`.

    A listed payload takes the place of the blind leader if its prior makes it the likelier.
    """
    sizes, rows, blind_share, list_share = (
        terms.sizes,
        len(terms.listed) * len(terms.masks),
        terms.blind_share,
        terms.list_share,
    )
    confidence = blind_share * share * blind / (blind_share * blind + no_mark)
    # The weakest runs take the longest to search, and even a listed leader would leave them in doubt.
    if rows and (not blind or share * rows_of(terms) / rows >= _WORTH_SEARCHING * (1 - share)):
        listed_leader, floor = leader.copy(), PRECISION * (blind_share * blind + no_mark) * rows
        listed_prior = blind_share / rows_of(terms) + list_share / rows
        mean, largest = over_listed(run, terms, floor, PRECISION, listed_leader)
        # That sum leaves out the weak payloads. The shuffle lists them by chance, so they weigh as all rivals do.
        left_out = blind * (1 - share)
        leading = max(blind_share * share * blind, listed_prior * largest)
        confidence = leading / (blind_share * blind + list_share * (mean + left_out) + no_mark)
        if listed_prior * largest > blind_share * share * blind:
            leader[:] = listed_leader
    supports = np.empty(len(sizes))
    for symbol in range(len(sizes)):
        supports[symbol] = run[symbol, leader[symbol]]
    confidence *= _take_out_payload(run, terms.masks, leader, supports)
    rivals, outvoted = np.zeros(len(sizes)), False
    for symbol in range(len(sizes)):
        rivals[symbol] = run[symbol, : sizes[symbol]].max()
        outvoted |= rivals[symbol] > supports[symbol]
    luck, doubt = LUCK_IF_OUTVOTED if outvoted and terms.checks == 1 else LUCK, 1.0
    for rival in rivals:
        doubt *= min(max(rival / luck, 1.0), 2 * RIVALS)
    return confidence if doubt < RIVALS else MIXED


@inline
def _take_out_payload(run: Any, masks: Any, leader: Any, supports: Any) -> float:
    """Returns the evidence of the leader's payload under all salts, over the leader's. Sets its values in `run` to 0.

    Two texts of one id have two salts, and are no rivals.
    """
    own_salt, total, is_supported = salt_of(leader, masks), 0.0, np.empty(len(masks), np.bool_)
    for salt in range(len(masks)):
        evidence, relative = 1.0, 1.0
        for symbol in range(len(leader)):
            support = run[symbol, leader[symbol] ^ masks[own_salt, symbol] ^ masks[salt, symbol]]
            evidence, relative = min(evidence * support, CAP), min(relative * (support / supports[symbol]), CAP)
        total, is_supported[salt] = total + min(relative, 1.0), salt == own_salt or evidence > RIVALS
    for salt in range(len(masks)):
        for symbol in range(len(leader) if is_supported[salt] else 0):
            run[symbol, leader[symbol] ^ masks[own_salt, symbol] ^ masks[salt, symbol]] = 0
    return total


@inline
def salt_of(leader: Any, masks: Any) -> int:
    return int(leader[0] & (len(masks) - 1))


@kernel
def locate(keyed: Any, terms: Any, change: int, leader: Any, limits: Any, closes: bool) -> Any:
    """Returns the span within `limits` that most favours an opening up to place `change` and the leader after it.

    In the second result, bit k is set if the k-th block from the last touches the span and supports that.
    """
    low, high = limits
    all_places, bets, symbols, rows, run_ratios, opening = keyed
    first, opening_densities = np.searchsorted(all_places, low), terms.opening_densities
    places = all_places[first : np.searchsorted(all_places, high)]
    ratios = np.empty(len(places), np.float32)
    for index in range(np.uint64(len(places))):
        at = np.uint64(first) + index
        if places[index] < change:
            ratios[index] = opening_densities[bets[at], opening[at]]
        else:
            ratios[index] = run_ratios[np.uint64(rows[at] + leader[symbols[at]])]
    start, end, to_the_end = _best_stretch(ratios, at_start=low == 0, closes=closes)
    if terms.cautious_spans and start < end:
        start = _cautious_start(ratios, start, end, at_start=low == 0)
    span = (
        places[start] if start > 0 or (low and start < end) else low,
        high if to_the_end or not end else places[end - 1] + 1,
    )
    return span, _matched(places, ratios, span, (high - 1) // BLOCK)


@inline
def _best_stretch(ratios: Any, at_start: bool, closes: bool) -> Any:
    """Returns the tokens with the largest product, by Kadane's algorithm, and whether they reach the text's end."""
    start, product, best, stretch = 0, _AT_EDGE if at_start else 1.0, 0.0, (0, 0)
    for index in range(len(ratios)):
        if product < 1:
            start, product = index, 1.0
        product = min(product * ratios[np.uint64(index)], CAP)
        if product >= best:
            best, stretch = product, (start, index + 1)
    if closes and product * _AT_EDGE > best:
        return start, stretch[1] if start == stretch[0] else len(ratios), True
    return stretch[0], stretch[1], False


@inline
def _cautious_start(ratios: Any, likeliest: int, end: int, at_start: bool) -> int:
    """A few unmarked tokens cost a weak mark little, so its likeliest start is often within a person's words."""
    low = max(likeliest - _NEAR, 0)
    odds = np.ones(min(likeliest + _NEAR, end) - low)
    for index in range(1, len(odds)):
        odds[index] = odds[index - 1] / ratios[low + index - 1]
    total = odds.sum()
    if at_start and low == 0 and total < _CAUTIOUS_EDGE:
        return 0
    return low + int(np.searchsorted(odds.cumsum(), _BEGUN * total))


@inline
def _matched(places: Any, ratios: Any, span: Any, last_block: int) -> int:
    bits, index = 0, np.searchsorted(places, span[0] // BLOCK * BLOCK)
    for block in range(span[0] // BLOCK, (span[1] - 1) // BLOCK + 1):
        support = 1.0
        while index < len(places) and places[np.uint64(index)] < (block + 1) * BLOCK:
            support, index = support * ratios[np.uint64(index)], index + 1
        bits |= (support > 1) << (last_block - block)
    return bits
