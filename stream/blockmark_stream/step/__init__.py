"""The step that every runner calls: records and states in, updates and changed states out. It stores nothing.

A batch goes through the streams, and then its finished posts go through their authors' pools. Each subject's updates
depend on the order of the records, and not on how they were batched.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from blockmark import Detector, Result
from blockmark_stream.records.events import AuthorPost, Batch, Event
from blockmark_stream.step.formats import State
from blockmark_stream.step.limits import Allowance, Limits
from blockmark_stream.step.output import Evictable, Output
from blockmark_stream.step.patience import Patience
from blockmark_stream.step.pools import Pools
from blockmark_stream.step.states import States
from blockmark_stream.step.streams import Streams
from blockmark_stream.step.table import Table

__all__ = ["Limits", "Output", "Patience", "States", "Step"]

_NOTHING_STAYS = Allowance(seconds=-math.inf, states=0)


@dataclass(frozen=True)
class Step:
    detector: Detector
    limits: Limits = field(default_factory=Limits)
    passed: Sequence[str] = ()
    """The names of the user's fields that are copied into updates."""
    patience: Patience | None = None
    """A service's. With it, a post waits in the states for a second look or a slow ledger. Without, the step waits."""

    def apply(self, states: States, batch: Batch, silence: float = 0.0) -> Output:
        """Lets `silence` seconds pass, and then applies a batch."""
        turn = _Turn(self, states)
        states.clock.wait(silence)
        turn.feed_streams(batch)
        turn.feed_pools()
        turn.end_pools(self.limits.authors)
        turn.drop_excess_follow_ups()
        return turn.output

    def finish(self, states: States) -> Output:
        """Ends every stream and pool, because the input has ended."""
        turn = _Turn(self, states)
        turn.end_streams(_NOTHING_STAYS)
        turn.feed_pools()
        turn.end_pools(_NOTHING_STAYS)
        return turn.output


class _Turn:
    """One call of the step."""

    def __init__(self, step: Step, states: States) -> None:
        self.output = Output()
        self._detector, self._limits, self._states = step.detector, step.limits, states
        self._streams = Streams(step.detector, states, self.output, step.passed, step.patience)
        self._pools = Pools(step.detector, states, self.output, step.patience)

    def feed_streams(self, batch: Batch) -> None:
        states, limits = self._states, self._limits
        scored, open_allowance = iter(self._score_whole_texts(batch)), limits.open
        self._expire_streams()
        for record in batch:
            if isinstance(record, Event):
                if record.time > states.clock.latest_stamp:
                    states.clock.observe(record.time, limits.longest_gap)
                    self._expire_streams()
                result = next(scored, None) if record.seq is None and type(record.content) is str else None
                try:
                    self._streams.apply(record, result)
                except Exception as error:
                    self.output.reject(error, record.origin, record.name)
                if record.seq is not None and states.open.exceeds(open_allowance):
                    self._expire_streams()
            elif isinstance(record, AuthorPost):
                self.output.posts.append(record)
            else:
                self.output.rejections.append(record)
        self._expire_streams()

    def _score_whole_texts(self, batch: Batch) -> list[Result]:
        """Tokenising them all at once is what makes short posts cheap. If that fails, each is tried alone."""
        texts = [e.content for e in batch if type(e) is Event and e.seq is None and type(e.content) is str]
        try:
            return self._detector.first_looks(texts) if texts else []
        except Exception:
            return []

    def feed_pools(self) -> None:
        states, allowance = self._states, self._limits.authors
        if not states.pools_here:
            return
        posts, self.output.posts = self.output.posts, []
        for post in posts:
            states.clock.observe(post.time, self._limits.longest_gap)
            self.end_pools(allowance)
            try:
                self._pools.apply(post)
            except Exception as error:
                self.output.reject(error, "an author's pool", None)

    def _expire_streams(self) -> None:
        states = self._states
        if states.open:
            self.end_streams(self._limits.open)
        if states.closed:
            for name, _ in states.closed.due(states.clock.now, self._limits.closed):
                states.closed.remove(name)

    def drop_excess_follow_ups(self) -> None:
        states = self._states
        for name, _ in states.doubts.due(states.clock.now, self._limits.doubts):
            states.doubts.remove(name)
            self.output.evicted["doubt"] += 1
        for name, _ in states.claims.due(states.clock.now, self._limits.claims):
            # One that has had its finding was only being checked again.
            if states.claims.pop(name).published is None:
                self.output.evicted["claim"] += 1

    def end_streams(self, allowance: Allowance) -> None:
        self._end(self._states.open, allowance, self._streams.close, "stream")

    def end_pools(self, allowance: Allowance) -> None:
        self._end(self._states.authors, allowance, self._pools.close, "author")

    def _end[S: State](
        self, table: Table[S], allowance: Allowance, close: Callable[[str, S], None], kind: Evictable
    ) -> None:
        """Gives each state that is beyond the allowance its final update. One that fails is gone all the same."""
        for name, early in table.due(self._states.clock.now, allowance):
            if early:
                self.output.evicted[kind] += 1
            try:
                close(name, table.pop(name))
            except Exception as error:
                self.output.reject(error, f"the end of an idle {kind}", name if kind == "stream" else None)
