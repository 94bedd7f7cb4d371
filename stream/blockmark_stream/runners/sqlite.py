"""Runs the step on events that arrive over HTTP, and keeps its states and results in SQLite.

Requests take turns on the store's thread, where a turn is one step and one transaction. A large request is cut into
many turns, and is scored on another thread between them, so that it holds up no other.
"""

import asyncio
import bisect
import contextlib
import dataclasses
import itertools
import time
from collections.abc import AsyncIterator, Callable, Sequence, Sized
from typing import NamedTuple

from blockmark_stream.alerts.database import Database, StorageError
from blockmark_stream.alerts.retention import Retention
from blockmark_stream.alerts.store import MAX_SHOWN_TEXT, Entry
from blockmark_stream.records.events import Batch, Event, Record, lengths_in, streams_in
from blockmark_stream.records.fields import Fields
from blockmark_stream.records.subjects import Subject
from blockmark_stream.records.updates import Erasure, Update
from blockmark_stream.runners.follow_ups import Choose, Queue, Settle
from blockmark_stream.runners.live import QUICK_BYTES, LiveStep, aside_unless, is_quick
from blockmark_stream.step import Output, States
from blockmark_stream.step.clock import Clock
from blockmark_stream.web.backend import Acknowledgement, Backend, joined
from blockmark_stream.web.guard import RefusalError

# A turn has at most this many events, and this many characters unless one event is longer.
_TURN_EVENTS = 2048
_TURN_LENGTH = 1 << 18
# Posts are pooled on the store's thread, so a turn has at most this many of those, shared between the keys.
_TURN_POOLED_POSTS = 200
_AUTHORS_A_ROUND = 50


class Applied(NamedTuple):
    output: Output
    bodies: list[bytes]
    """The JSON of its updates."""


class SqliteRunner(Backend):
    def __init__(self, step: LiveStep, fields: Fields, database: Database, retention: Retention) -> None:
        super().__init__(step, fields, database, retention)
        self._states: States | None = self._restore()
        """None after a turn that was not stored, since memory was then ahead of the file."""
        with contextlib.suppress(StorageError), database.transaction():
            self.store.end_texts_except(self._states.open)
        self._tick_seconds = min(step.limits.longest_gap / 2, 1.0)
        self._last_turn = time.monotonic()
        self._evicted = False
        """Whether there may be updates that no request has announced."""
        self._unfinished: list[set[str]] = []
        """The streams in each request that is under way. Waiting for its turn does not make one silent."""
        self._held: dict[str, asyncio.Event] = {}
        """The streams that a request is working on, and when it lets go of them."""

    async def submit(self, body: bytes, origin: str) -> Acknowledgement:
        arrived, answer = time.monotonic(), Acknowledgement()
        records = await aside_unless(len(body) <= QUICK_BYTES, self.fields.parse, body, origin)
        names = streams_in(records)
        self._unfinished.append(names)
        try:
            await self._apply_in_turns(records, answer)
        finally:
            self._unfinished.remove(names)
        answer.accepted = max(len(records) - len(answer.rejections), 0)
        self.step.metrics.latency.observe(time.monotonic() - arrived)
        return answer

    async def _apply_in_turns(self, records: Batch, answer: Acknowledgement) -> None:
        first = 0
        while first < len(records):
            await self._require_no_problem()
            batch = self._next_turn(records[first : first + _TURN_EVENTS])
            output, bodies = await self.apply(batch)
            answer.updates += [b",".join(bodies)] if bodies else []
            answer.rejections += output.rejections
            first += len(batch)

    async def _require_no_problem(self) -> None:
        if self._database.failure:
            await self.call(self._database.recover)
        if problem := self.problem():
            raise RefusalError(503, "unavailable", problem)

    def _next_turn(self, records: Batch) -> Batch:
        """Returns as many of the first records as fit in one turn, and at least one."""
        if (at := next((at for at, record in enumerate(records) if _deletes_author(record)), None)) is not None:
            records = records[: max(at, 1)]
        if (detector := self.step.detector).pools:
            pooled = (at for at, record in enumerate(records) if type(record) is Event and record.author)
            most = max(_TURN_POOLED_POSTS // len(detector.keys), 1)
            records = records[: next(itertools.islice(pooled, most, None), len(records))]
        count = bisect.bisect(list(itertools.accumulate(lengths_in(records))), _TURN_LENGTH)
        return records[: max(count, 1)]

    async def erase(self, subject: Subject) -> None:
        name, author = ("", subject.name) if subject.kind == "author" else (subject.name, None)
        await self.apply([Event(name, "", "http", deleted=True, author=author)], adds=False)

    async def apply(self, batch: Batch, *, adds: bool = True) -> Applied:
        # Any stream that another request is working on may be that author's.
        names = {*self._held} if any(map(_deletes_author, batch[:1])) else streams_in(batch)
        async with self._holding(names):
            if is_quick(batch):
                applied = await self.call(self._turn, lambda states: self._step(states, batch), adds=adds)
            else:
                applied = await self._apply_aside(batch)
        if applied.bodies:
            self._announce()
        return applied

    async def queues(self, choose: Choose) -> list[tuple[Queue, Settle]]:
        try:
            queue = await self.call(lambda: choose(self._sound_states()))
        except StorageError:
            return []

        async def settle(work: Callable[[States], Output]) -> None:
            # If that cannot be stored, the posts are restored from the file and wait again.
            with contextlib.suppress(StorageError):
                async with self._holding({name for name, _ in queue.posts}):
                    await self.call(self._turn, work)
                self._announce()

        return [(queue._replace(posts=[]) if self.problem() else queue, settle)]

    @contextlib.asynccontextmanager
    async def _holding(self, names: set[str]) -> AsyncIterator[None]:
        while busy := next((self._held[name] for name in names if name in self._held), None):
            await busy.wait()
        done = asyncio.Event()
        self._held |= dict.fromkeys(names, done)
        try:
            yield
        finally:
            for name in names:
                del self._held[name]
            done.set()

    async def _apply_aside(self, batch: Batch) -> Applied:
        lent = await self.call(lambda: self._sound_states().lend(batch))
        try:
            scored, bodies = await asyncio.to_thread(self._score, lent, batch)
        except BaseException:
            await self.call(self._forget_states)
            raise

        def take_back_and_pool(states: States) -> Output:
            states.take_back(lent)
            return scored.followed_by(self._step(states, scored.posts))

        return await self.call(self._turn, take_back_and_pool, first_bodies=bodies)

    def _score(self, lent: States, batch: Batch) -> Applied:
        output = self.step.apply(lent, batch)
        return Applied(output, [update.to_json() for update in output.updates])

    def _step(self, states: States, batch: Batch) -> Output:
        """Only the time in which events could be taken counts as silence."""
        before, self._last_turn = self._last_turn, time.monotonic()
        silence = 0.0 if self.problem() else min(self._last_turn - before, 2 * self._tick_seconds)
        return self.step.apply(states, batch, silence)

    def _turn(
        self, work: Callable[[States], Output], *, adds: bool = True, first_bodies: Sequence[bytes] = ()
    ) -> Applied:
        """`first_bodies` is the JSON of the first updates, where that has been made already."""
        applied = self._do_and_store(work, adds=adds, first_bodies=first_bodies)
        if applied.bodies or applied.output.texts:
            self._make_room()
        return applied

    def _do_and_store(
        self, work: Callable[[States], Output], *, adds: bool, first_bodies: Sequence[bytes] = ()
    ) -> Applied:
        states, now = self._sound_states(), time.time()
        self._forget_states()
        output = work(states)
        bodies = [*first_bodies, *(update.to_json() for update in output.updates[len(first_bodies) :])]
        updates = [Entry(u, body, now, _text_in(u)) for u, body in zip(output.updates, bodies, strict=True)]
        alerts = [Entry(alert, alert.to_json(), now) for alert in output.alerts]
        changes = states.take_changes()

        def store_states() -> None:
            self.store.change_texts(output.texts, now)
            self.store.put_states(changes)
            if states.authors.save() or changes or (states and not updates):
                self.store.put_clock(states.clock.now)

        self._keep(updates + alerts, store_states, adds=adds)
        if output.erased_pool:
            self._database.scrub()
        self._states = states
        self.step.metrics.open_streams.set(len(states.open))
        return Applied(output, bodies)

    def _sound_states(self) -> States:
        if self._states is None:
            self._states = self._restore()
        return self._states

    def _forget_states(self) -> None:
        self._states = None

    def _restore(self) -> States:
        states, now = States(self._database.shelf), self.store.clock()
        for subject, stored in self.store.states():
            states.restore(subject, stored)
        states.resume(None if now is None else Clock(now))
        return states

    async def _work(self) -> None:
        await asyncio.sleep(self._tick_seconds)
        if not self.problem():
            waiting = itertools.chain(*self._unfinished)
            await self.call(lambda: self._sound_states().keep_awake(waiting, self.step.limits.idle_timeout / 4))
            await self.apply([], adds=False)
        if self._evicted:
            self._evicted = False
            self._announce()

    def _give_up_least_valuable(self) -> bool:
        """Unflagged updates go first, then closed names and pools, and last the alerts and the open streams.

        Pools, and then open streams, go ahead of their turn while they take over half of the room.
        """
        if self.problem():  # an ended stream would be judged under revoked keys, or its result would be lost
            return self._sweeper.drop_unflagged()
        states, half = self._sound_states(), self._retention.max_bytes // 2
        pool_bytes = self._sweeper.pool_bytes()
        if pool_bytes <= half and self._sweeper.drop_unflagged():
            return True
        if states.closed and pool_bytes <= half:
            return self._tighten("closed ids are being forgotten early", max_closed=_fewer(states.closed))
        if states.authors.long_silent(1):
            return self._tighten("long silent authors' pools are being ended", authors_to_end=_AUTHORS_A_ROUND)
        if states.open and (not self._sweeper.has_alerts() or self._sweeper.stream_bytes() > half):
            return self._tighten("the longest idle streams are being ended", max_open=_fewer(states.open))
        return self._give_up_alert()

    def _tighten(self, loss: str, **tighter: int) -> bool:
        limits = dataclasses.replace(self.step.limits, **tighter)
        self._do_and_store(lambda states: self.step.apply(states, [], limits=limits), adds=False)
        self._warn_of_size(loss)
        self._evicted = True
        return True

    async def _text_of(self, update: Update, source: str | None) -> str | None:
        if source is not None:
            return source or None
        return await self.call(lambda: joined(self.store.pieces_of(update.subject.name, update.revision)))


def _deletes_author(record: Record) -> bool:
    return type(record) is Event and record.deletes_author


def _fewer(table: Sized) -> int:
    """Returns how many of a table's states stay in one round of making room."""
    return len(table) - min(len(table) // 100 + 1, 100)


def _text_in(update: Update | Erasure) -> str | None:
    """Returns the text of a flagged whole post. A stream's is kept piece by piece."""
    if isinstance(update, Update) and update.source and update.source.text is not None:
        return update.source.text[:MAX_SHOWN_TEXT]
    return None
