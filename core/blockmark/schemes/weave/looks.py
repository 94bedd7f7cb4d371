"""Looks at a text after each block, and keeps a tally of what the looks have shown."""

from typing import Any, NamedTuple

import numpy as np

from blockmark.compiled import inline, kernel
from blockmark.schemes.base import PAYLOAD_CERTAINTY
from blockmark.schemes.weave.contexts import BLOCK, REACH
from blockmark.schemes.weave.findings import MIXED, confidence_in, locate, salt_of
from blockmark.schemes.weave.opening import EPOCH, first_epoch, follow_opening
from blockmark.schemes.weave.runs import best_run, block_factors, room_for_runs, run_of, start_prior
from blockmark.schemes.weave.terms import HOPELESS, OWN_EVIDENCE, part_of

NO_SYMBOLS = -1


class Tally(NamedTuple):
    blocks: int = 0
    previous: float = 0.0
    """The runs' evidence at the last look."""
    evidence: float = 0.0
    """Their highest so far."""
    symbols: int = NO_SYMBOLS
    """Those of the payload that was named last, as `Code.payloads_of` takes them."""
    confidence: float = 0.0
    """The probability of that payload at the highest evidence, or 0 if it was in doubt."""
    two_payloads: bool = False
    matched: int = 0
    recent: int = 0
    """Bit k is set if the k-th block from the last matches."""
    opening: float = 0.0
    """The highest evidence of an opening."""


TALLY = np.dtype(
    list(zip(Tally._fields, ["i8", "f8", "f8", "i8", "f8", "?", "i8", "u8", "f8"], strict=True)), align=True
)


@kernel
def look_at(known: Any, keyed: Any, terms: Any, first_look: int, end: int, closes: bool) -> Any:
    """Looks after block `first_look` and each later one, up to token `end`, with which the text `closes` or not.

    `known` holds the tally so far. Returns the tally after each look, and the span that each found or else (0, 0).
    """
    looks = -(-end // BLOCK) - first_look
    tallies, spans = np.empty(looks + 1, TALLY), np.zeros((looks, 2), np.int64)
    tallies[0] = known[0]
    _look(tallies, spans, keyed, terms, first_look, end, closes, room_for_runs(terms))
    return tallies[1:], spans


@kernel
def _look(tallies: Any, spans: Any, keyed: Any, terms: Any, first_look: int, end: int, closes: bool, runs: Any) -> None:
    """Does what `look_at` does, from tallies[0] on, in the room that it is given."""
    base, count = max(first_look - REACH + 1, 0), -(-end // BLOCK)
    opening = follow_opening(keyed, terms, base, count)
    blocks = block_factors(keyed, terms, opening, base)
    (_, priors, follows), leader = blocks, np.zeros(len(terms.sizes), np.uint8)
    for look in range(first_look, count):
        tallies[look - first_look + 1] = tallies[look - first_look]
        tally, own, last = tallies[look - first_look + 1], opening[look - base], closes and look == count - 1
        if tally.blocks <= look < end // BLOCK:
            tally.blocks, tally.recent = look + 1, tally.recent << np.uint64(1)
        high = min((look + 1) * BLOCK, end)
        evidence, length, blind, share = best_run(blocks, look - base, terms, runs, leader)
        first = look + 1 - length
        led = follows[first - base]
        if led and evidence < OWN_EVIDENCE * priors[first - base]:
            evidence = 0.0
        rises, opens = evidence > tally.previous, terms.opening_share * own.weight
        if evidence >= terms.enough and (rises or last):
            run = run_of(runs, follows, look - base, length)
            confidence = confidence_in(run, terms, leader, blind, share, 1 / start_prior(first))
            # A run that has begun to fall has unmarked text in it, which can favour a wrong id.
            _note_payload(tally, terms, leader, confidence if rises else min(confidence, 0.0), evidence)
            low = first_epoch(first) * EPOCH if led else max(first - 1, look - REACH + 1, 0)
            change = opening[first - base].change if led else 0
            spans[look - first_look] = _credit(
                tally, look, locate(keyed, terms, change, leader, (low * BLOCK, high), last)
            )
        elif opens >= max(terms.enough, HOPELESS) and (
            last or not look or own.weight > opening[look - base - 1].weight
        ):
            limits = (first_epoch(look) * EPOCH * BLOCK, high)
            spans[look - first_look] = _credit(tally, look, locate(keyed, terms, high, leader, limits, last))
        tally.previous, tally.evidence = evidence, max(tally.evidence, evidence)
        tally.opening = max(tally.opening, opens if opens >= HOPELESS else 0.0)


@kernel
def look_at_texts(keyed: Any, bounds: Any, lengths: Any, chosen: Any, terms: Any) -> Any:
    """Returns the last tally of each of some whole texts, their spans, and the bounds of each one's spans.

    Those that are not chosen are passed over. Spans that touch are joined.
    """
    results, runs = np.zeros(len(lengths), TALLY), room_for_runs(terms)
    most = lengths.max() // BLOCK + 1
    tallies, own_spans = np.zeros(most + 1, TALLY), np.empty((most, 2), np.int64)
    tallies[0].symbols = NO_SYMBOLS
    spans, span_bounds = np.empty((lengths.sum() // BLOCK + len(lengths), 2), np.int64), np.zeros_like(bounds)
    for text, length in enumerate(lengths):
        looks, count = -(-length // BLOCK) if chosen[text] else 0, span_bounds[text]
        own_spans[:looks] = 0
        if looks:
            _look(tallies, own_spans, part_of(keyed, bounds[text], bounds[text + 1]), terms, 0, length, True, runs)
        results[text] = tallies[looks]
        for look in range(looks):
            start, end = own_spans[look, 0], own_spans[look, 1]
            while end and count > span_bounds[text] and start <= spans[count - 1, 1]:
                count -= 1
                start, end = min(start, spans[count, 0]), max(end, spans[count, 1])
            if end:
                spans[count], count = (start, end), count + 1
        span_bounds[text + 1] = count
    return results, spans[: span_bounds[-1]], span_bounds


@kernel
def credit_opening(tallies: Any, text: int, keyed: Any, bounds: Any, terms: Any, end: int) -> Any:
    """Returns the span of the opening that a last look has found in a text, and credits its blocks."""
    own, no_leader = part_of(keyed, bounds[text], bounds[text + 1]), np.zeros(0, np.uint8)
    return _credit(tallies[text], (end - 1) // BLOCK, locate(own, terms, end, no_leader, (0, end), True))


@inline
def _credit(tally: Any, look: int, found: Any) -> Any:
    """Counts the blocks that `locate` has found to match, and returns its span."""
    span, matched = found
    # A look at an unfinished block has a bit for it, which `recent` has not.
    new = np.uint64(matched >> (look + 1 - tally.blocks)) & ~tally.recent
    tally.recent |= new
    while new:
        tally.matched, new = tally.matched + 1, new & (new - np.uint64(1))
    return span


@inline
def _note_payload(tally: Any, terms: Any, leader: Any, confidence: float, evidence: float) -> None:
    """The payload is that of the strongest run, unless a later run mixes it with another, or any names another."""
    masks, symbols, certain = terms.masks, 0, confidence >= PAYLOAD_CERTAINTY
    for place in range(len(leader) - terms.checks):
        symbols |= int(leader[place] ^ masks[salt_of(leader, masks), place]) << (8 * place)
    if tally.symbols != NO_SYMBOLS and (confidence == MIXED or (certain and tally.symbols != symbols)):
        tally.two_payloads = True
    if certain:
        tally.symbols = symbols
    if evidence > tally.evidence:
        tally.confidence = confidence if certain else 0.0
