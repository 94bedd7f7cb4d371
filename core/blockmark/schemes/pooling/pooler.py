"""Chooses which posts a run takes under one key, and weighs it. Any choice keeps alpha, since each has its prior."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from blockmark.schemes.base import BLIND_SHARE, Reading
from blockmark.schemes.pooling import priors, weights
from blockmark.schemes.pooling.records import Entry, Run, Sketch, Test
from blockmark.schemes.weave.contexts import BLOCK, REACH
from blockmark.schemes.weave.pattern import Numbers
from blockmark.schemes.weave.terms import HOPELESS
from blockmark.text.tokenizer import Tokens

if TYPE_CHECKING:
    from blockmark.schemes.weave.scorer import WeaveScorer

MOST_POSTS = 32
# In levels. The authors who are missed are those whose posts had few free choices.
_LOWER_STAKES = 8
_MOST_ID_TOKENS = REACH * BLOCK
# A run is kept while it has this many nats more than one that is yet to start. Few unmarked authors then have any.
# A few tokens say little about an id, so a key that has nothing else must keep weaker runs.
_WORTH_KEEPING: dict[Test, float] = {"opening": 0.3, "id": 0.75}
_WORTH_KEEPING_ID_ALONE = -2.0
# One that is not flagged is given up after this many posts that it has passed over.
_LONGEST_GAP = 32
_WEAK_NATS = -1.5
# A post that is flagged alone may be a quotation. It flags its author for good only with this much further evidence.
_FURTHER_NATS = math.log(1e3)
# It keeps a flagged run ahead of having none, also where a list or the checks gave it most of its evidence.
_FLAGGED_PROMISE = 2.0
_PROMISE = operator.attrgetter("promise")


class KeyPooler:
    """`threshold` is the evidence that flags an author. `list_digest` is empty unless the scorer has a list."""

    def __init__(self, key_id: str, scorer: WeaveScorer, *, keys: int, threshold: float, list_digest: str) -> None:
        self._key_id, self._scorer, self._keys, self._list = key_id, scorer, keys, list_digest
        self._threshold, self._threshold_nats = threshold, math.log(threshold)
        pattern = self._pattern = scorer.pattern
        self._sizes = pattern.code.sizes
        self._table = pattern.table.copy()  # Numba needs one type for this and for a token's own numbers
        self._width = weights.WORDS + (0 if len(self._table) else int(self._sizes[-1]) // 2)
        densities = pattern.opening_bets.densities
        self._opening_densities = densities[np.maximum(np.arange(len(densities)) - _LOWER_STAKES, 0)]
        id_share = pattern.terms().run_share
        shares: dict[Test, float] = {"opening": 1 - id_share, "id": id_share}
        self._share_nats = {test: math.log(share) for test, share in shares.items() if share}
        self._worth_keeping = {test: _WORTH_KEEPING[test] if test in self._share_nats else math.inf for test in shares}
        if not pattern.has_opening:
            self._worth_keeping["id"] = _WORTH_KEEPING_ID_ALONE

    def sketches(self, tokens: Tokens, bounds: Sequence[int]) -> list[Sketch]:
        """Takes some posts' tokens in a row."""
        pattern = self._pattern
        inputs, places, bets, own_bounds = pattern.scored(tokens.copy(), np.array(bounds), 0, 0)
        numbers = pattern.numbers(inputs)
        keyed = pattern.keyed_by(numbers, places, bets)
        rows, own_numbers = numbers.rows, np.empty((len(bets), 0), np.uint16)
        if not len(self._table):
            rows, own_numbers = 0 * rows, numbers.table[rows[:, None] + np.arange(self._sizes[-1])].view(np.uint16)
        words, nats = weights.sketch_all(
            keyed,
            own_bounds,
            pattern.hashes(inputs),
            rows,
            own_numbers,
            self._opening_densities,
            self._sizes,
        )
        data, row_bytes = words.tobytes(), 2 * self._width
        starts = own_bounds[:-1]
        ends = np.minimum(own_bounds[1:], starts + weights.MOST_TOKENS)
        parts = map(
            data.__getitem__, map(slice, (starts * row_bytes).tolist(), (ends * row_bytes).tolist(), strict=True)
        )
        return list(map(Sketch, itertools.repeat(self._key_id), parts, *nats.T.tolist()))

    def payload_of(self, symbols: int) -> int:
        return self._pattern.code.payloads_of([symbols])[0]

    def may_start_run(self, sketch: Sketch) -> bool:
        worth = self._worth_keeping
        return sketch.id_nats > worth["id"] or self._own_opening(sketch) > worth["opening"]

    def _own_opening(self, sketch: Sketch) -> float:
        return sketch.peak_nats if sketch.peak_nats > self._threshold_nats else sketch.opening_nats

    def add(self, runs: Iterable[Run], sketch: Sketch, number: int) -> list[Run]:
        """Returns this key's runs after the author's post of that number."""
        old, new = {run.test: run for run in runs}, list[Run]()
        for test in self._share_nats:
            # Once an opening shows, any later post may help to name its id.
            worth = _WORTH_KEEPING_ID_ALONE if new and new[0].evidence >= HOPELESS else self._worth_keeping[test]
            if run := self._after(old.get(test), test, sketch, number, worth):
                new.append(run)
        return new

    def without(self, run: Run, number: int) -> Run | None:
        entries = tuple(entry for entry in run.entries if entry.number != number)
        if len(entries) == len(run.entries):
            return run
        return self._weighed(self._changed(run, entries)) if entries else None

    def _after(self, run: Run | None, test: Test, sketch: Sketch, number: int, worth: float) -> Run | None:
        """Returns the most promising of the run with this post, the run without it, this post alone, and nothing."""
        nats = self._own_opening(sketch) if test == "opening" else sketch.id_nats
        if run is None and nats <= worth:
            return None
        start_nats = priors.start_nats(number)
        best, to_beat = None, start_nats + worth
        if run is not None and (passing := self._promise_of_passing(run, number)) > to_beat:
            best, to_beat = run, passing
        # How well a post fits an id's run cannot be told from the post alone.
        may_extend = run is not None and (test == "id" or run.promise + nats - _WEAK_NATS > to_beat)
        if nats <= worth and not may_extend:
            return best
        entry = Entry(number, self._kept_of(sketch, test), nats, self._excess_of(sketch, test, nats))
        rivals = [self._extended(run, entry, sketch)] if run else []
        if nats > worth:
            promise = start_nats + nats - entry.excess
            rivals.append(
                Run(self._key_id, test, self._keys, (entry,), promise, first_list=self._list, latest_list=self._list)
            )
        rival = max(rivals, key=_PROMISE)
        if rival.promise <= to_beat and not (entry.excess and best is None):
            return best
        rival = self._weighed(rival)
        # A case that has been made is not given up for a weaker one.
        return run if run and lasting_evidence(run) >= max(self._threshold, lasting_evidence(rival)) else rival

    def _promise_of_passing(self, run: Run, number: int) -> float:
        if run.evidence >= self._threshold and lasting_evidence(run) >= self._threshold:
            return max(run.promise, _FLAGGED_PROMISE)
        numbers = [entry.number for entry in run.entries]
        if number - numbers[-1] >= _LONGEST_GAP:
            return -math.inf
        return run.promise + priors.run_nats([*numbers, number + 1]) - priors.run_nats(numbers)

    def _kept_of(self, sketch: Sketch, test: Test) -> bytes:
        kept: bytes = weights.in_order_of_hash(sketch.numbers, self._width, test == "opening").tobytes()
        return kept

    def _excess_of(self, sketch: Sketch, test: Test, nats: float) -> float:
        if test == "id" and nats + self._scorer.gain_nats + math.log(self._sizes[-1]) > self._threshold_nats:
            reading = self._read(self._kept_of(sketch, test), list_share=float(bool(self._list)))
            nats = math.log(max(reading.evidence, 1))
        return nats - self._threshold_nats + _FURTHER_NATS if nats > self._threshold_nats else 0.0

    def _extended(self, run: Run, entry: Entry, sketch: Sketch) -> Run:
        entries = run.entries[1 - MOST_POSTS :]
        if run.test == "opening":
            seen = b"".join([earlier.kept for earlier in entries])
            nats, peak = weights.opening_nats(sketch.numbers, self._width, seen, self._opening_densities)
            excess = entry.excess and self._excess_of(sketch, "opening", peak)
            # A run may stop its bets where it is flagged, as Ville's inequality allows.
            stopped = self._changed(run, (*entries, Entry(entry.number, entry.kept, peak, excess)))
            if excess or stopped.promise + self._share_nats["opening"] - math.log(run.keys) > self._threshold_nats:
                return stopped
            entry = Entry(entry.number, entry.kept, nats)
        else:
            while sum(len(one.kept) for one in (*entries, entry)) > 2 * self._width * _MOST_ID_TOKENS:
                entries = entries[1:]
        extended = self._changed(run, (*entries, entry))
        # Passing over one weak post seldom pays, but passing over several may, since the first gap costs the most.
        strong = tuple(earlier for earlier in entries if earlier.nats > _WEAK_NATS)
        if run.test == "opening" and len(strong) < len(entries):
            return max(extended, self._changed(run, (*strong, entry)), key=_PROMISE)
        return extended

    def _changed(self, run: Run, entries: tuple[Entry, ...]) -> Run:
        if run.test == "opening":
            nats = sum(entry.nats for entry in entries)
        else:
            kept = b"".join([entry.kept for entry in entries])
            nats = weights.id_nats(kept, self._width, self._table, self._pattern.bets.densities, self._sizes)
        promise = nats + priors.run_nats([entry.number for entry in entries]) - _doubted_nats(entries)
        return msgspec.structs.replace(run, entries=entries, promise=promise)

    def _weighed(self, run: Run) -> Run:
        """Gives a run whose entries are new its evidence, and what it says of the id."""
        share_nats = self._share_nats[run.test] - math.log(run.keys)
        nats = run.promise + _doubted_nats(run.entries) + share_nats
        if run.test == "opening":
            run.evidence = math.exp(min(nats, 500))
            return run
        run.evidence, run.payload, run.confidence = 0.0, None, None
        run.list_changes += run.latest_list != self._list
        run.latest_list = self._list
        # An id has at most about this much more evidence than the mean over all rows of symbols.
        nats += math.log(self._sizes[-1])
        if nats > math.log(HOPELESS) or nats + self._scorer.gain_nats > self._threshold_nats:
            list_share = priors.list_share(run.list_changes) if run.first_list else 0.0
            reading = self._read(b"".join([entry.kept for entry in run.entries]), list_share)
            prior = math.exp(share_nats + priors.run_nats([entry.number for entry in run.entries]))
            # The half of the prior that a run has given to a list stays given when that list goes.
            run.evidence = reading.evidence * prior * (BLIND_SHARE if run.first_list and not self._list else 1.0)
            run.payload, run.confidence = reading.payload, reading.payload_confidence
        return run

    def _read(self, kept: bytes, list_share: float) -> Reading:
        words = weights.without_repeats(kept, self._width)
        symbols, rows = words[:, weights.SYMBOL].astype(np.uint8), words[:, weights.ROW].astype(np.int64)
        table = self._pattern.table
        if not len(table):
            table, rows = words.reshape(-1).view(np.uint8), 2 * (np.arange(len(words)) * self._width + weights.WORDS)
            table.flags.writeable = False
        numbers = Numbers(symbols, rows, table, np.empty(0, np.uint8))
        keyed = self._pattern.keyed_by(numbers, np.arange(len(words)), words[:, weights.BET].copy())
        return self._scorer.read_id(keyed, list_share)


def lasting_evidence(run: Run) -> float:
    """Returns a run's evidence after the update of its last post."""
    return run.evidence * math.exp(-_doubted_nats(run.entries))


def _doubted_nats(entries: Iterable[Entry]) -> float:
    excesses = [entry.excess for entry in entries if entry.excess]
    return excesses[0] if len(excesses) == 1 else 0.0
