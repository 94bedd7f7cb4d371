"""The step that every runner calls: records and states in, updates and changed states out. It stores nothing.

A batch goes through the streams, and then its finished posts go through their authors' pools. Each subject's updates
depend on the order of the records, and not on how they were batched.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from blockmark import ConfigError, Detector, Result
from blockmark.content import check_content
from blockmark.schemes.base import NO_TOKEN
from blockmark_stream.records.events import AuthorPost, Batch, Deletion, Event
from blockmark_stream.records.subjects import Subject
from blockmark_stream.step.limits import Allowance, Limits
from blockmark_stream.step.output import Output
from blockmark_stream.step.patience import Patience
from blockmark_stream.step.pools import Pools
from blockmark_stream.step.states import States
from blockmark_stream.step.streams import Streams

__all__ = ["Limits", "Output", "Patience", "States", "Step"]

_NOTHING_STAYS = Allowance(seconds=-math.inf, states=0)
_FINALS_AT_ONCE = 5000


@dataclass(frozen=True)
class Step:
    detector: Detector
    limits: Limits = field(default_factory=Limits)
    passed: Sequence[str] = ()
    """The names of the user's fields that are copied into updates."""
    patience: Patience | None = None
    """A service's. With it, a post waits in the states for a second look or a slow ledger. Without, the step waits."""
    every_update: bool = True
    """Without it, an author's pool has only its final update."""

    def apply(self, states: States, batch: Batch, silence: float = 0.0) -> Output:
        """Lets `silence` seconds pass, and then applies a batch."""
        turn = _Turn(self, states)
        states.clock.wait(silence)
        turn.feed_streams(batch)
        turn.feed_pools()
        turn.sweep_pools()
        turn.drop_excess_follow_ups()
        return turn.output

    def finish(self, states: States) -> Iterator[Output]:
        """Ends every stream and pool, because the input has ended."""
        turn = _Turn(self, states)
        turn.end_streams(_NOTHING_STAYS)
        turn.feed_pools()
        yield turn.output
        for authors in itertools.batched(states.authors.everyone(), _FINALS_AT_ONCE, strict=False):
            turn = _Turn(self, states)
            for author, state in authors:
                turn.pools.report_end(author, state)
            yield turn.output


class _Turn:
    """One call of the step."""

    def __init__(self, step: Step, states: States) -> None:
        self.output = Output()
        self._detector, self._limits, self._states = step.detector, step.limits, states
        self._streams = Streams(step.detector, states, self.output, step.passed, step.patience)
        self._step = step

    @functools.cached_property
    def pools(self) -> Pools:
        step, seconds = self._step, self._limits.remember_authors
        return Pools(
            step.detector, self._states, self.output, step.patience, seconds=seconds, every_update=step.every_update
        )

    def feed_streams(self, batch: Batch) -> None:
        states, limits = self._states, self._limits
        scored, open_allowance = iter(self._score_whole_texts(batch)), limits.open
        erasures, notices = states.erasures, []
        self._expire_streams()
        for record in batch:
            if isinstance(record, Event):
                if record.time > states.clock.latest_stamp:
                    states.clock.observe(record.time, limits.longest_gap)
                    self._expire_streams()
                result = next(scored, None) if record.seq is None and type(record.content) is str else None
                may_be_erased = record.time <= erasures.latest and not record.deleted
                if may_be_erased and erasures.covers(record.time, Subject("post", record.name), record.author):
                    if record.seq is not None and not states.stream(record.name):
                        self._streams.erase(record.name, record.offset, record.revision)
                    continue
                try:
                    self._streams.apply(record, result)
                except Exception as error:
                    self.output.reject(error, record.origin, record.name)
                if record.seq is not None and states.open.exceeds(open_allowance):
                    self._expire_streams()
            elif isinstance(record, AuthorPost):
                self.output.posts.append(record)
            elif isinstance(record, Deletion):
                notices += [record] if record.is_notice else []
                self.output.posts += [record] if states.pools_here else []
            else:
                self.output.rejections.append(record)
        if notices:
            self._streams.heed(notices)
        self._expire_streams()

    def _score_whole_texts(self, batch: Batch) -> list[Result]:
        """Tokenising them all at once is what makes short posts cheap. If that fails, each is tried alone."""
        texts = [e.content for e in batch if type(e) is Event and e.seq is None and type(e.content) is str]
        try:
            return self._detector.first_looks(texts) if texts else []
        except Exception:
            return []

    def feed_pools(self) -> None:
        states, posts = self._states, self.output.posts
        self._sketch([post for post in posts if type(post) is AuthorPost and post.sketched is None])
        if not states.pools_here or not posts:
            return
        self.output.posts, pools, clock = [], self.pools, states.clock
        states.authors.fetch(post.author for post in posts if type(post) is AuthorPost)
        for post in posts:
            if post.time > clock.latest_stamp:
                clock.observe(post.time, self._limits.longest_gap)
            try:
                if isinstance(post, AuthorPost):
                    pools.add(post)
                else:
                    pools.delete(post)
            except ConfigError:  # a state that cannot be read is no fault of the post's
                raise
            except Exception as error:
                self.output.reject(error, "an author's pool", None)

    def _sketch(self, posts: list[AuthorPost]) -> None:
        """Their tokens were checked when they were scored, under keys that may have gone since."""
        if posts and self._detector.pools:
            contents = [p.content if type(p.content) is str else check_content(p.content, NO_TOKEN) for p in posts]
            for post, sketched in zip(posts, self._detector.pooler.posts(contents), strict=True):
                post.sketched = sketched
        for post in posts:
            post.content = ""

    def sweep_pools(self) -> None:
        """Ends some that have fallen silent, and any that the runner has no room for."""
        states, limits = self._states, self._limits
        if not (states.pools_here and states.authors):
            return
        for author in states.authors.sweep(states.clock.now, limits.remember_authors):
            self.pools.current(author)
        for author in states.authors.long_silent(limits.authors_to_end) if limits.authors_to_end else ():
            if state := self.pools.current(author):
                self.pools.end(author, state)
                self.output.evicted["author"] += 1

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
        """Gives each stream that is beyond the allowance its final update. One that fails is gone all the same."""
        table = self._states.open
        for name, early in table.due(self._states.clock.now, allowance):
            if early:
                self.output.evicted["stream"] += 1
            try:
                self._streams.close(name, table.pop(name))
            except Exception as error:
                self.output.reject(error, "the end of an idle stream", name)
