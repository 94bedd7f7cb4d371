"""The calibrated, blind, shift-aware check: turns the lattice's totals into evidence, an id and spans.

A text is read in segments of one schedule's length. Only the current segment is ever run again, from the
few cells that were carried into it, so a stream needs no working array between pieces.
"""

import bisect
import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from blockmark.compiled import kernel
from blockmark.compiled.internals import WIDTH
from blockmark.schemes.base import (
    BLIND_SHARE,
    BLOCK_MAP_LENGTH,
    NO_TOKEN,
    PAYLOAD_CERTAINTY,
    Reading,
    Span,
    Window,
    WindowScorer,
    add_span,
)
from blockmark.schemes.lattice import Schedule, Symbols
from blockmark.schemes.lattice.alignment import ON_TARGET, align, odds_of_any_word, scores_for
from blockmark.schemes.lattice.forward import Cells
from blockmark.schemes.lattice.paths import Lattice, lane_masks
from blockmark.schemes.lattice.screen import Screen, can_screen
from blockmark.schemes.lattice.search import Search

Vector = NDArray[np.float64]

LAST_TOKEN_WEIGHT = 0.7
# Blocks are credited only above this evidence, since the best of many payloads matches by luck.
SUPPORTED = 100.0
# A mark is often recognised a few blocks after it starts, so this many stay open to revision.
OPEN_BLOCKS = 3
# In format 1, a list had the whole prior and the first lanes.
STATE_FORMAT = 2
# The payloads whose evidence is kept apart from one segment to the next.
_REMEMBERED = 8
# Two words are alike if they agree at this share of their places beyond chance.
_ALIKE = 0.1

_MARKED_RUN = re.compile(rb"[^\0]+")


def look_weights(first: int, count: int) -> Vector:
    """Returns the weights of the looks after `count` blocks from `first` on. All looks' sum to 1."""
    remaining = (1 - LAST_TOKEN_WEIGHT) * np.sqrt(4 / np.arange(first + 4, first + count + 5))
    return remaining[:-1] - remaining[1:]


@kernel
def _add_up(before: Any, totals: Any, weights: Any, blocks: int) -> Any:
    support = np.empty((blocks + 2, len(before)))
    for payload in range(len(before)):
        support[0, payload] = before[payload]
        for look in range(blocks):
            support[look + 1, payload] = support[look, payload] + weights[look] * totals[look, payload]
        support[-1, payload] = support[-2, payload] + LAST_TOKEN_WEIGHT * totals[-1, payload]
    return support


@kernel
def _candidates(support: Any, totals: Any, prior: Any) -> Any:
    """Returns the leading payload, then any other that this segment's totals support."""
    leader = int(np.argmax(support * prior))
    found = [leader]
    for payload in range(len(prior)):
        if payload != leader and totals[:, payload].max() * prior[payload] > SUPPORTED**2:
            found.append(payload)
    return found


class State(msgspec.Struct, array_like=True):
    """What is known at the start of a segment."""

    start: int = 0
    support: dict[str, float] = {}
    """The evidence for the strongest payloads, which are in decimal."""
    other_evidence: float = 0.0
    doubt: float = 0.0
    """The sum of `odds_of_any_word`."""
    cells: bytes = b""
    reported: int = 0
    # Of the blocks that are no longer open:
    matched: int = 0
    block_map: str = ""
    spans: tuple[Span, ...] = ()
    span_open: bool = False
    format: int = 1
    listed: State | None = None
    """The state of the list's half of the prior, where that has lanes of its own."""

    def carried(self) -> Cells | None:
        return np.frombuffer(self.cells, "<f4").reshape(2, -1).copy() if self.start else None


class _Followed:
    """Payloads, one in each lane."""

    def __init__(
        self, schedule: Schedule, payloads: Sequence[int], priors: Sequence[float] | Vector, *, screened: bool
    ) -> None:
        self.payloads = payloads
        self.lanes = {payload: lane for lane, payload in enumerate(payloads)}
        self.wanted = schedule.wanted(payloads)
        self.masks = lane_masks(self.wanted, schedule.alphabet)
        self.prior = np.zeros(len(self.masks) * WIDTH)
        self.prior[: len(priors)] = priors
        self.no_support = np.zeros_like(self.prior)
        self.screen = Screen(self.wanted, self.prior[: len(payloads)]) if screened else None


class _Look(NamedTuple):
    end: int
    followed: _Followed
    support: Vector
    totals: Vector


class LatticeScorer(WindowScorer):
    def __init__(self, schedule: Schedule, threshold: float, search: Search) -> None:
        self.block_length = schedule.block_length
        self._schedule, self._search, self._finder = schedule, search, search.finder
        self._hit, self._miss = scores_for(schedule)
        self._blocks = schedule.length // schedule.block_length
        self._threshold = threshold
        self._supported = min(SUPPORTED, threshold / 2)
        self._first_weights = look_weights(0, self._blocks)
        # A finder names so few payloads that a screen would save nothing.
        self._screened = can_screen(schedule) and not self._finder
        self._followed = _Followed(schedule, search.payloads, search.priors, screened=self._screened)
        self._lattice = Lattice(schedule, search.sharing)
        self.shortest = self._shortest_detectable()

    def _shortest_detectable(self) -> int:
        schedule = self._schedule
        followed = _Followed(schedule, self._search.payloads[:1], [self._followed.prior.max()], screened=self._screened)
        # Outside its own block a token's sides are arbitrary, as those of real tokens are.
        flawless = np.random.default_rng(0).integers(
            schedule.alphabet, size=(schedule.length, self._blocks), dtype="u1"
        )
        places = np.arange(schedule.length)
        flawless[places, places // self.block_length] = followed.wanted[0]

        def evidence(count: int) -> float:
            return float(self._run(State(), flawless[:count], followed, carry=False)[0][-1] @ followed.prior)

        # Loads every kernel now, and not in the middle of the first marked text.
        _, positions = align(
            flawless, followed.wanted[0], self._hit, self._miss, opens=True, closes=True, resumes=False, certain=True
        )
        _candidates(followed.prior, followed.prior[None], followed.prior)
        if self._search.unfollowed_odds:
            odds_of_any_word(
                flawless, followed.wanted[0], positions, schedule.word_length, schedule.alphabet, schedule.radius
            )
        return bisect.bisect_left(range(schedule.length + 1), self._threshold, lo=1, key=evidence)

    def read_windows(self, windows: Sequence[Window]) -> list[Reading]:
        return [self.advance(State(), window, final=True, each_block=False)[0] for window in windows]

    def read(self, state: bytes, window: Window, *, final: bool) -> tuple[list[Reading], bytes, int]:
        known = msgspec.msgpack.decode(state, type=State) if state else State()
        if known.format < STATE_FORMAT:
            self._upgrade(known)
        readings = self.advance(known, window, final=final, each_block=True)
        return readings, msgspec.msgpack.encode(known), self.first_needed(known)

    def _upgrade(self, state: State) -> None:
        """Moves a format 1 state's cells to their payloads' present lanes, and halves what its list had."""
        former_lanes, cells, state.format = self._search.former_lanes, state.carried(), STATE_FORMAT
        if former_lanes is None or cells is None:
            return
        lanes, positions = np.divmod(cells[0].astype(np.int64), self._schedule.length)
        known = lanes < len(former_lanes)
        places = np.array(former_lanes, np.int64)[lanes[known]] * self._schedule.length + positions[known]
        state.cells = np.array([places, cells[1, known]], "<f4").tobytes()
        state.other_evidence *= 1 - BLIND_SHARE

    def first_needed(self, state: State) -> int:
        """Returns the first token that the next window must hold."""
        return max(self._first_open(state.start) - 1, 0)

    def _first_open(self, segment_start: int) -> int:
        return max(segment_start - OPEN_BLOCKS * self.block_length, 0)

    def _sides(self, window: Window, start: int, end: int) -> Symbols:
        before = window.tokens[start - 1 - window.first] if start else NO_TOKEN
        return self._schedule.sides(window.tokens[start - window.first : end - window.first], before)

    def advance(self, state: State, window: Window, *, final: bool, each_block: bool) -> list[Reading]:
        """Moves `state` to the window's last segment. Returns the readings that are asked for."""
        size, total = self.block_length, window.first + len(window.tokens)
        if not total:
            return [Reading()]
        readings = []
        while True:
            end = min(state.start + self._schedule.length, total)
            sides = self._sides(window, state.start, end)
            followed = self._follow(state, sides)
            # A finder's lanes change, so its cells cannot be carried.
            support, totals, cells = self._run(state, sides, followed, carry=end < total and not self._finder)
            if each_block:
                for looks in range(state.reported + 1 - state.start // size, (end - state.start) // size + 1):
                    look = _Look(state.start + looks * size, followed, support[looks], totals[:looks])
                    readings.append(self._reading(state, window, self._known_by_then(state, sides, look)))
                state.reported = end // size
            if end == total:
                if final:
                    readings.append(
                        self._reading(state, window, _Look(end, followed, support[-1], totals), closes=True)
                    )
                return readings
            self._settle(state, window, _Look(end, followed, support[-2], totals))
            state.cells = cells.astype("<f4").tobytes()

    def _follow(self, state: State, sides: Symbols) -> _Followed:
        if not self._finder:
            return self._followed
        payloads = list(dict.fromkeys([*map(int, state.support), *self._finder(sides)]))
        return _Followed(self._schedule, payloads, [self._search.priors[0]] * len(payloads), screened=False)

    def _known_by_then(self, state: State, sides: Symbols, look: _Look) -> _Look:
        """Drops the payloads that only later tokens gave away, so that a reading does not depend on the cutting."""
        if not self._finder:
            return look
        known = np.arange(len(look.support)) < len(self._follow(state, sides[: look.end - state.start]).payloads)
        return look._replace(support=look.support * known, totals=look.totals * known)

    def _run(self, state: State, sides: Symbols, followed: _Followed, *, carry: bool) -> tuple[Vector, Vector, Cells]:
        """Follows a segment. Returns each lane's evidence, the lattice's totals, and the cells to carry.

        The evidence has a row for the segment's start, one after each whole block, and one for a text that ends here.
        """
        if followed.screen:
            totals, cells = self._lattice.run_screened(
                sides, followed.masks, followed.screen, state.carried(), carry=carry
            )
        else:
            totals, cells = self._lattice.run(sides, followed.masks, state.carried(), carry=carry)
        before, weights = followed.no_support, self._first_weights
        if state.start:
            before, weights = before.copy(), look_weights(state.start // self.block_length, self._blocks)
            for payload, support in state.support.items():
                before[followed.lanes[int(payload)]] = support
        return _add_up(before, totals, weights, len(sides) // self.block_length), totals, cells

    def _settle(self, state: State, window: Window, look: _Look) -> None:
        labels, doubt = self._label(state, window, look, closes=False)
        settled = self._first_open(look.end) - self._first_open(state.start)
        state.matched, state.block_map, state.spans = self._tally(state, window, labels, settled)
        state.span_open = labels is not None and settled > 0 and bool(labels[settled - 1])
        support, payloads = look.support[: len(look.followed.payloads)], look.followed.payloads
        order = np.argsort(-support, kind="stable")
        state.support = {str(payloads[lane]): float(support[lane]) for lane in order[:_REMEMBERED].tolist()}
        state.other_evidence += float(support[order[_REMEMBERED:]] @ look.followed.prior[order[_REMEMBERED:]])
        state.start, state.doubt = look.end, doubt

    def _reading(self, state: State, window: Window, look: _Look, *, closes: bool = False) -> Reading:
        evidence, end = float(look.support @ look.followed.prior) + state.other_evidence, look.end
        if end < self.shortest:
            # A freak text can beat a flawless mark by a token or two. `too_short` promises that none does.
            evidence = min(evidence, self._threshold / 2)
        if evidence < self._supported:
            return Reading(end, evidence, end // self.block_length)
        labels, doubt = self._label(state, window, look, closes=closes)
        matched, block_map, spans = self._tally(state, window, labels, end - self._first_open(state.start))
        return Reading(end, evidence, end // self.block_length, matched, block_map, spans, *self._name(look, doubt))

    def _label(self, state: State, window: Window, look: _Look, *, closes: bool) -> tuple[Symbols | None, float]:
        """Aligns the open tokens with the leading payload, and any other that this segment supports.

        Also returns the doubt so far.
        """
        followed, schedule, first = look.followed, self._schedule, self._first_open(state.start)
        if look.support @ followed.prior + state.other_evidence < self._supported or not followed.payloads:
            return None, state.doubt
        sides, doubt = self._sides(window, first, look.end), state.doubt
        leader, *others = _candidates(look.support, look.totals, followed.prior)
        align_with = functools.partial(
            align, sides, hit=self._hit, miss=self._miss, opens=first == 0, closes=closes, resumes=state.span_open
        )
        labels, positions = align_with(followed.wanted[leader], certain=not state.spans)
        if self._search.unfollowed_odds:
            new = (sides[state.start - first :], followed.wanted[leader], positions[state.start - first :])
            doubt += odds_of_any_word(*new, schedule.word_length, schedule.alphabet, schedule.radius)
        for lane in others:
            labels |= align_with(followed.wanted[lane], certain=False)[0]
        return labels, doubt

    def _tally(
        self, state: State, window: Window, labels: Symbols | None, count: int
    ) -> tuple[int, str, tuple[Span, ...]]:
        """Returns the settled matches and spans, with those of the first `count` open tokens added."""
        size, blocks = self.block_length, count // self.block_length
        added, spans = "0" * blocks, state.spans
        if labels is not None:
            raw, first = labels[:count].tobytes(), self._first_open(state.start)
            needed = size - self._schedule.radius
            added = "".join(
                ["01"[raw.count(ON_TARGET, at, at + size) >= needed] for at in range(0, blocks * size, size)]
            )
            for run in _MARKED_RUN.finditer(raw):
                spans = add_span(spans, window.locate(first + run.start()), window.locate(first + run.end()))
        return state.matched + added.count("1"), (state.block_map + added)[-BLOCK_MAP_LENGTH:], spans

    def _name(self, look: _Look, doubt: float) -> tuple[str, float] | tuple[None, None]:
        """Returns the payload and its probability, if it is nearly certain and not one of two in the text."""
        search, prior = self._search, look.followed.prior
        odds = look.support * np.where(prior, prior * search.naming_share, search.spare_odds)
        best = int(odds.argmax())
        leading, odds[best] = float(odds[best]), 0
        others = float(odds.sum())
        unfollowed = float(look.support[best]) * self._search.unfollowed_odds * math.exp(min(doubt, 200))
        confidence = leading / (1 + leading + others + unfollowed)  # the 1 is the weight of "no mark"
        if confidence < PAYLOAD_CERTAINTY or not prior[best]:
            return None, None
        # A word that is much like the leader's is well supported without being in the text.
        wanted, unlike = look.followed.wanted, 1 / self._schedule.alphabet + _ALIKE
        rival_odds = odds if search.rival_odds is None else look.support * search.rival_odds
        rivals = (rival_odds > SUPPORTED**2).nonzero()[0]
        if any(lane != best and np.mean(wanted[lane] == wanted[best]) < unlike for lane in rivals):
            return None, None
        return str(look.followed.payloads[best]), math.floor(confidence * 1e6) / 1e6
