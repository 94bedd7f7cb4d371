"""The calibrated, blind, shift-aware check: turns the lattice's totals into evidence, an id and spans.

A text is read in segments of one schedule's length. Only the current segment is ever run again, from the
few cells that were carried into it, so a stream needs no working array between pieces.
"""

import bisect
import math
import re
from typing import Any

import msgspec
import numpy as np
from numba import njit
from numpy.typing import NDArray

from blockmark.schemes.base import BLOCK_MAP_LENGTH, PAYLOAD_CERTAINTY, Question, Reading, Span, Window, add_span
from blockmark.schemes.block.alignment import ON_TARGET, align
from blockmark.schemes.block.lattice import Cells, Lattice
from blockmark.schemes.block.schedule import BLOCKS, Schedule
from blockmark.text.tokenizer import Tokens

Vector = NDArray[np.float64]

LAST_TOKEN_WEIGHT = 0.7
# Blocks are credited only above this evidence, since the best of many payloads matches by luck.
SUPPORTED = 100.0
# A mark is often recognised a few blocks after it starts, so this many stay open to revision.
OPEN_BLOCKS = 3

_MARKED_RUN = re.compile(rb"[^\0]+")


def look_weights(first: int, count: int) -> Vector:
    """Weights of the looks after blocks `first`, `first` + 1, ... With the last token's they sum to 1."""
    remaining = (1 - LAST_TOKEN_WEIGHT) * np.sqrt(4 / np.arange(first + 4, first + count + 5))
    return remaining[:-1] - remaining[1:]


@njit(cache=True)
def _add_up(before: Any, totals: Any, weights: Any, blocks: int) -> Any:
    support = np.empty((blocks + 2, len(before)))
    for payload in range(len(before)):
        support[0, payload] = before[payload]
        for look in range(blocks):
            support[look + 1, payload] = support[look, payload] + weights[look] * totals[look, payload]
        support[-1, payload] = support[-2, payload] + LAST_TOKEN_WEIGHT * totals[-1, payload]
    return support


@njit(cache=True)
def _candidates(support: Any, totals: Any, prior: Any) -> Any:
    """The leading payload, then any other that this segment's totals support."""
    leader = int(np.argmax(support * prior))
    found = [leader]
    for payload in range(len(prior)):
        if payload != leader and totals[:, payload].max() * prior[payload] > SUPPORTED**2:
            found.append(payload)
    return found


class _State(msgspec.Struct, array_like=True):
    """What is known at the start of a segment."""

    start: int = 0
    support: bytes = b""
    """The evidence for each payload."""
    cells: bytes = b""
    reported: int = 0
    # Of the blocks that are no longer open:
    matched: int = 0
    block_map: str = ""
    spans: tuple[Span, ...] = ()
    span_open: bool = False

    def carried(self) -> Cells | None:
        return np.frombuffer(self.cells, "<f4").reshape(2, -1).copy() if self.start else None


class CalibratedScorer:
    def __init__(self, schedule: Schedule, question: Question) -> None:
        self.block_length = schedule.code.length
        self._schedule = schedule
        self._lattice = Lattice(schedule)
        self._threshold = question.threshold
        self._supported = min(SUPPORTED, question.threshold / 2)
        self._first_weights = look_weights(0, BLOCKS)
        payloads = len(schedule.bits)
        self._no_support = np.frombuffer(bytes(8 * payloads), np.float64)
        issued = [payload for payload in question.issued or range(payloads) if payload < payloads]
        self._prior = np.bincount(issued, minlength=payloads) / max(len(issued), 1)
        # When naming the id, unlisted ones keep half of the prior: the list may be out of date.
        unlisted = self._prior == 0
        self._naming_prior = self._prior / 2 + unlisted / 2 / unlisted.sum() if unlisted.any() else self._prior
        flawless = self._flawless_mark(min(issued, default=0))
        self.shortest = self._shortest_detectable(flawless) if issued else 1 << 62
        # Loads every kernel now, and not in the middle of the first marked text.
        self.read_whole(Window(flawless, 0, int))

    def _flawless_mark(self, payload: int) -> Tokens:
        schedule, length = self._schedule, self._schedule.length
        tokens_by_side = np.argmax(schedule.splits == np.arange(256)[:, None], axis=1)
        # Outside its own block a token's sides are arbitrary, as those of real tokens are.
        sides = np.arange(length) * 0x9E3779B1 >> 16 & 0xFF
        own = 1 << np.arange(length) // self.block_length
        flawless: Tokens = tokens_by_side[sides & ~own | own * schedule.bits[payload]].astype(np.uint32)
        flawless.flags.writeable = False
        return flawless

    def _shortest_detectable(self, flawless: Tokens) -> int:
        def evidence(count: int) -> float:
            totals = self._lattice.run(flawless[:count], None, carry=False)[0]
            return float(self._accumulate(_State(), totals, count)[-1] @ self._prior)

        return bisect.bisect_left(range(len(flawless) + 1), self._threshold, lo=1, key=evidence)

    def read_whole(self, window: Window) -> Reading:
        return self._read(_State(), window, final=True, each_block=False)[0]

    def read(self, state: bytes, window: Window, *, final: bool) -> tuple[list[Reading], bytes, int]:
        known = msgspec.msgpack.decode(state, type=_State) if state else _State()
        readings = self._read(known, window, final=final, each_block=True)
        return readings, msgspec.msgpack.encode(known), self._first_open(known.start)

    def _first_open(self, segment_start: int) -> int:
        return max(segment_start - OPEN_BLOCKS * self.block_length, 0)

    def _read(self, state: _State, window: Window, *, final: bool, each_block: bool) -> list[Reading]:
        size, total = self.block_length, window.first + len(window.tokens)
        if not total:
            return [Reading()]
        readings = []
        while True:
            end = min(state.start + self._schedule.length, total)
            tokens = window.tokens[state.start - window.first : end - window.first]
            totals, cells = self._lattice.run(tokens, state.carried(), carry=end < total)
            support = self._accumulate(state, totals, len(tokens))
            if each_block:
                for block in range(state.reported, end // size):
                    looks = block + 1 - state.start // size
                    readings.append(self._reading(state, window, block * size + size, support[looks], totals[:looks]))
                state.reported = end // size
            if end == total:
                if final:
                    readings.append(self._reading(state, window, total, support[-1], totals, closes=True))
                return readings
            labels = self._label(state, window, end, support[BLOCKS], totals, closes=False)
            settled = self._first_open(end) - self._first_open(state.start)
            state.matched, state.block_map, state.spans = self._tally(state, window, labels, settled)
            state.span_open = labels is not None and bool(labels[settled - 1])
            state.start, state.support = end, support[BLOCKS].astype("<f8").tobytes()
            state.cells = cells.astype("<f4").tobytes()

    def _accumulate(self, state: _State, totals: Vector, count: int) -> Vector:
        """Each payload's evidence: before the segment, after each whole block, and if the text ends here."""
        before, weights = self._no_support, self._first_weights
        if state.start:
            before, weights = (
                np.frombuffer(state.support, "<f8"),
                look_weights(state.start // self.block_length, BLOCKS),
            )
        support: Vector = _add_up(before, totals, weights, count // self.block_length)
        return support

    def _reading(
        self,
        state: _State,
        window: Window,
        end: int,
        support: Vector,
        totals: Vector,
        *,
        closes: bool = False,
    ) -> Reading:
        evidence = float(support @ self._prior)
        if end < self.shortest:
            # A freak text can beat a flawless mark by a token or two. `too_short` promises that none does.
            evidence = min(evidence, self._threshold / 2)
        if evidence < self._supported:
            return Reading(end, evidence, end // self.block_length)
        labels = self._label(state, window, end, support, totals, closes=closes)
        matched, block_map, spans = self._tally(state, window, labels, end - self._first_open(state.start))
        return Reading(end, evidence, end // self.block_length, matched, block_map, spans, *self._name(support))

    def _label(
        self, state: _State, window: Window, end: int, support: Vector, totals: Vector, *, closes: bool
    ) -> NDArray[np.uint8] | None:
        """Aligns the open tokens with the leading payload, and any other that this segment supports."""
        if support @ self._prior < self._supported:
            return None
        first, splits = self._first_open(state.start), self._schedule.splits
        tokens = window.tokens[first - window.first : end - window.first]
        leader, *others = _candidates(support, totals, self._prior)
        edges = (first == 0, closes, state.span_open)
        labels: NDArray[np.uint8] = align(tokens, splits, self._schedule.bits[leader], *edges, not state.spans)
        for payload in others:
            labels |= align(tokens, splits, self._schedule.bits[payload], *edges, False)
        return labels

    def _tally(
        self, state: _State, window: Window, labels: NDArray[np.uint8] | None, count: int
    ) -> tuple[int, str, tuple[Span, ...]]:
        """The settled matches and spans, with those of the first `count` open tokens added."""
        size, blocks = self.block_length, count // self.block_length
        added, spans = "0" * blocks, state.spans
        if labels is not None:
            raw, first = labels[:count].tobytes(), self._first_open(state.start)
            needed = size - self._schedule.code.radius
            added = "".join(
                ["01"[raw.count(ON_TARGET, at, at + size) >= needed] for at in range(0, blocks * size, size)]
            )
            for run in _MARKED_RUN.finditer(raw):
                spans = add_span(spans, window.locate(first + run.start()), window.locate(first + run.end()))
        return state.matched + added.count("1"), (state.block_map + added)[-BLOCK_MAP_LENGTH:], spans

    def _name(self, support: Vector) -> tuple[int, float] | tuple[None, None]:
        """The id, if it is issued, nearly certain, and not one of two that are both in the text."""
        odds = support * self._naming_prior
        best = int(odds.argmax())
        leading, odds[best] = float(odds[best]), 0
        others = float(odds.sum())
        confidence = leading / (1 + leading + others)  # the 1 is the weight of "no mark"
        if confidence < PAYLOAD_CERTAINTY or not self._prior[best] or others > SUPPORTED**2:
            return None, None
        return best, math.floor(confidence * 1e6) / 1e6
