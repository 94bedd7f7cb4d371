"""Turns weave's looks into readings. A stream's state is only what has been concluded so far."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from blockmark.schemes.base import (
    BLIND_SHARE,
    BLOCK_MAP_LENGTH,
    Advice,
    Question,
    Reading,
    Span,
    Texts,
    Window,
    add_span,
)
from blockmark.schemes.weave import last_look
from blockmark.schemes.weave.contexts import BLOCK, REACH, history_of
from blockmark.schemes.weave.last_look import LastLook, last_look_for
from blockmark.schemes.weave.looks import NO_SYMBOLS, TALLY, Tally, credit_opening, look_at, look_at_texts
from blockmark.schemes.weave.opening import EPOCH, first_epoch
from blockmark.schemes.weave.pattern import Pattern
from blockmark.schemes.weave.runs import FIRST_BLOCK_PRIOR
from blockmark.schemes.weave.terms import HOPELESS, LAST_LOOK_SHARE, Keyed, Terms

# Spans and blocks are credited only above this evidence.
SUPPORTED = 1e4
# Looks per call of a kernel, which bounds its memory and keeps its numbers in the processor's cache.
_LOOKS_AT_ONCE = 512
_TOKENS_AT_ONCE = _LOOKS_AT_ONCE * BLOCK
# A last look cannot add to this much evidence.
_BEYOND_LAST_LOOK = 1e13


class _State(msgspec.Struct, array_like=True):
    """The stored form of a Tally, and of what goes with it."""

    blocks: int = 0
    previous: float = 0.0
    evidence: float = 0.0
    symbols: int | None = None
    confidence: float = 0.0
    two_payloads: bool = False
    matched: int = 0
    recent: int = 0
    spans: tuple[Span, ...] = ()
    blind: _State | None = None
    """Beside a list: what the blind check makes of the payload, which it names first."""
    opening: float = 0.0

    @classmethod
    def of(cls, tally: Tally, spans: tuple[Span, ...] = (), blind: Tally | None = None) -> Self:
        state = cls(*tally[:-1], spans=spans, blind=blind and cls.of(blind), opening=tally.opening)
        state.symbols = None if tally.symbols == NO_SYMBOLS else tally.symbols
        return state

    @property
    def tally(self) -> Tally:
        symbols = NO_SYMBOLS if self.symbols is None else self.symbols
        before, after = (self.blocks, self.previous, self.evidence), (self.two_payloads, self.matched, self.recent)
        return Tally(*before, symbols, self.confidence, *after, self.opening)


class WeaveScorer:
    block_length = BLOCK

    def __init__(self, pattern: Pattern, question: Question) -> None:
        self.pattern, self._threshold, code = pattern, question.threshold, pattern.code
        self._blind = self._terms = pattern.terms(enough=min(SUPPORTED, question.threshold / 2))
        if question.issued is not None:
            self._terms = self._terms._replace(listed=code.packed_symbols(question.issued.below(code.payload_count)))
        self._has_halves = len(self._terms.listed) > 0 or question.list_lost
        if self._has_halves:
            self._terms = self._terms._replace(blind_share=BLIND_SHARE, list_share=1 - BLIND_SHARE)
        self.gain_nats = math.log(code.payload_count / (len(self._terms.listed) or code.payload_count))
        """The most that the list can add to a text's evidence."""
        self._last_look = last_look_for(pattern.opening_bets) if pattern.has_opening else None
        # It must not refer to `self`: that cycle would keep a replaced list in memory.
        self._payload_of = functools.lru_cache(1 << 16)(lambda symbols: code.payloads_of([symbols])[0])
        self.shortest = self._shortest()
        self.read_whole(_alone(Window.of_tokens(np.zeros(1, np.uint32))))  # loads the kernels
        self.read(b"", Window.of_tokens(np.zeros(1, np.uint32)), final=True)

    def _shortest(self) -> int:
        """Returns the tokens that a flawless mark needs, with the highest stakes on all of them."""
        terms, count = self._terms, self.pattern.code.payload_count
        payload_prior = BLIND_SHARE / count + (1 - BLIND_SHARE) / (len(terms.listed) or count)
        prior = terms.opening_share or payload_prior / len(terms.masks)
        return math.ceil(math.log(self._threshold / prior / FIRST_BLOCK_PRIOR, terms.opening_densities.max()))

    def read_whole(self, texts: Texts) -> dict[int, Reading]:
        readings: dict[int, Reading] = {}
        first, bounds = 0, texts.bounds
        while first < len(bounds) - 1:
            last = int(bounds.searchsorted(bounds[first] + _TOKENS_AT_ONCE, side="right")) - 1
            if last == first:
                (readings[first],), _ = self._read(_State(), texts.window(first), self._terms, final=True)
                last += 1
            else:
                own = bounds[first : last + 1] - bounds[first]
                keyed, scored = self.pattern.keyed(texts.tokens[bounds[first] : bounds[last]], own)
                readings |= self._read_texts(texts, first, np.diff(own), keyed, scored, self._terms, self._last_look)
            first = last
        return readings

    def read_advised(self, window: Window, advice: Advice) -> Reading:
        texts = _alone(window)
        keyed, densities = self.pattern.advised(window.tokens, advice)
        scored = np.array([0, len(keyed.places)])
        terms = self._terms._replace(densities=densities, opening_densities=densities)
        found = dict(
            self._read_texts(texts, 0, texts.bounds[1:], keyed, scored, terms, self._last_look and LastLook(densities))
        )
        return found.get(0) or Reading(len(window.tokens), 0.0, len(window.tokens) // BLOCK)

    def read_id(self, keyed: Keyed, list_share: float) -> Reading:
        """Weighs only whether some tokens carry an id, with all of alpha and this share of the lists' half of it."""
        count = len(keyed.places)
        terms = self._terms._replace(
            list_share=self._terms.list_share * list_share, opening_share=0.0, lead_share=0.0, run_share=1.0
        )
        texts = _alone(Window.of_tokens(np.zeros(count, np.uint32)))
        return dict(self._read_texts(texts, 0, texts.bounds[1:], keyed, texts.bounds, terms, None)).get(0) or Reading()

    def _read_texts(
        self,
        texts: Texts,
        first: int,
        lengths: NDArray[np.int64],
        keyed: Keyed,
        bounds: NDArray[np.int64],
        terms: Terms,
        last: LastLook | None,
    ) -> Iterator[tuple[int, Reading]]:
        """Yields the readings that are not blank, for as many texts from `first` on as there are `lengths`."""
        tallies, spans, span_bounds = look_at_texts(keyed, bounds, lengths, lengths > 0, terms)
        last_spans = _look_last(last, tallies, keyed, bounds, lengths, terms) if last else {}
        notable = np.flatnonzero(tallies["evidence"] + tallies["opening"])
        if not len(notable):
            return
        own = list(map(Tally._make, tallies[notable].tolist()))
        blind: list[Tally | None] = [None] * len(own)
        if self._has_halves:
            chosen = tallies["evidence"] >= BLIND_SHARE * terms.enough
            blind_tallies = look_at_texts(keyed, bounds, lengths, chosen, self._blind_like(terms))[0]
            blind = list(map(Tally._make, blind_tallies[notable].tolist()))
        named = [tally.symbols for tally in (*own, *blind) if tally and tally.confidence]
        payloads = dict(zip(named, self.pattern.code.payloads_of(named), strict=True)) if len(named) > 2 else None
        payload_of = payloads.__getitem__ if payloads else self._payload_of
        spans, span_bounds, counts = spans.tolist(), span_bounds.tolist(), lengths.tolist()
        for text, tally, its_blind in zip(notable.tolist(), own, blind, strict=True):
            found = spans[span_bounds[text] : span_bounds[text + 1]] + last_spans.get(text, [])
            located = _located((), found, texts.window(first + text).locate) if found else ()
            yield first + text, self._reading(tally, its_blind, counts[text], located, payload_of)

    def _blind_like(self, terms: Terms) -> Terms:
        return terms._replace(listed=self._blind.listed, blind_share=1.0, list_share=0.0)

    def read(self, state: bytes, window: Window, *, final: bool) -> tuple[list[Reading], bytes, int]:
        known = msgspec.msgpack.decode(state, type=_State) if state else _State()
        readings, known = self._read(known, window, self._terms, final=final, each_block=True, last=self._last_look)
        # The last block is looked at again if the text ends with it.
        return readings, msgspec.msgpack.encode(known), self._first_needed(known.blocks - 1)

    def _first_scored(self, look: int) -> int:
        """Returns the first token that a look weighs: that of its longest run, or of the opening before that."""
        block = max(look + 1 - REACH, 0)
        return BLOCK * (first_epoch(block) * EPOCH if self.pattern.has_opening else block)

    def _first_needed(self, look: int) -> int:
        return max(self._first_scored(look) - history_of(self.pattern.lexicon), 0)

    def _read(
        self,
        state: _State,
        window: Window,
        terms: Terms,
        *,
        final: bool,
        each_block: bool = False,
        last: LastLook | None = None,
    ) -> tuple[list[Reading], _State]:
        """Returns a reading for each new block if `each_block`, a last one if `final`, and the new state."""
        tally, spans = state.tally, state.spans
        blind = (state.blind or state).tally if self._has_halves else None
        total = window.first + len(window.tokens)
        goal, end, readings = total if final else total // BLOCK * BLOCK, 0, []
        unplaced: list[list[int]] = []  # in tokens, since finding their characters is slow
        while end < goal:
            first_look = min(tally.blocks, (goal - 1) // BLOCK)
            first, end = self._first_needed(first_look), min((first_look + _LOOKS_AT_ONCE) * BLOCK, goal)
            tokens = window.tokens[first - window.first : end - window.first]
            keyed, bounds = self.pattern.keyed(
                tokens, np.array([0, len(tokens)]), first, self._first_scored(first_look)
            )
            closes = final and end == total
            tallies, found = look_at(_record_of(tally), keyed, terms, first_look, end, closes)
            blind_tallies = None
            # Only then can the blind check have a finding. Until it does, its evidence plays no part.
            if blind and tallies["previous"].max() >= BLIND_SHARE * terms.enough:
                known = _record_of(blind._replace(blocks=tally.blocks))
                blind_tallies = look_at(known, keyed, self._blind_like(terms), first_look, end, closes)[0].tolist()
            for index, (row, span) in enumerate(zip(tallies.tolist(), found.tolist(), strict=True)):
                blocks_before, tally = tally.blocks, Tally._make(row)
                blind = blind and (Tally._make(blind_tallies[index]) if blind_tallies else blind._replace(previous=0.0))
                unplaced += [span] if span[1] else []
                if each_block and tally.blocks > blocks_before:
                    spans, unplaced = _located(spans, unplaced, window.locate), []
                    readings.append(self._reading(tally, blind, tally.blocks * BLOCK, spans, self._payload_of))
            if closes and last and total <= last_look.LONGEST:
                unplaced += _look_last(last, tallies[-1:], keyed, bounds, np.array([total]), terms).get(0, [])
                tally = Tally._make(tallies[-1].tolist())
        spans = _located(spans, unplaced, window.locate)
        if final:
            readings.append(self._reading(tally, blind, total, spans, self._payload_of))
        return readings, _State.of(tally, spans, blind)

    def _reading(
        self, tally: Tally, blind: Tally | None, tokens: int, spans: tuple[Span, ...], payload_of: Callable[[int], int]
    ) -> Reading:
        evidence = max(tally.evidence, tally.opening)
        if tokens < self.shortest:
            # A freak text can beat a flawless mark by a few tokens. `too_short` promises that none does.
            evidence = min(evidence, self._threshold / 2)
        if not spans:
            return Reading(tokens, evidence, tally.blocks)
        shown = min(tally.blocks, BLOCK_MAP_LENGTH)
        block_map = f"{tally.recent:0{shown}b}" if shown else ""
        for naming in (blind, tally):
            if naming and naming.confidence and not naming.two_payloads:
                payload, confidence = str(payload_of(naming.symbols)), math.floor(min(naming.confidence, 1) * 1e6) / 1e6
                return Reading(tokens, evidence, tally.blocks, tally.matched, block_map, spans, payload, confidence)
        return Reading(tokens, evidence, tally.blocks, tally.matched, block_map, spans)


def _look_last(
    last: LastLook, tallies: Any, keyed: Keyed, bounds: NDArray[np.int64], lengths: NDArray[np.int64], terms: Terms
) -> dict[int, list[list[int]]]:
    """Adds the last look at some finished texts to their tallies. Returns the spans that it finds, by text."""
    chosen = (lengths <= last_look.LONGEST) & (tallies["opening"] + tallies["evidence"] < _BEYOND_LAST_LOOK)
    spans = {}
    for text, p_value in last.notable(keyed, bounds, chosen):
        evidence = LAST_LOOK_SHARE / p_value
        if evidence > max(tallies["opening"][text], HOPELESS):
            tallies["opening"][text] = evidence
            if evidence >= terms.enough:
                spans[text] = [credit_opening(tallies, text, keyed, bounds, terms, lengths[text])]
    return spans


def _located(known: tuple[Span, ...], new: Iterable[list[int]], locate: Callable[[int], int]) -> tuple[Span, ...]:
    """Adds some spans that count tokens to those that count places."""
    joined: tuple[Span, ...] = ()
    for start, end in new:
        joined = add_span(joined, start, end)
    for start, end in joined:
        known = add_span(known, locate(start), locate(end))
    return known


def _record_of(tally: Tally) -> Any:
    return np.array([tally], TALLY)


def _alone(window: Window) -> Texts:
    return Texts(window.tokens, np.array([0, len(window.tokens)]), lambda _: window)
