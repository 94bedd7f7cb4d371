"""Runs the step on Kafka partitions, at least once.

Updates leave as soon as they are made. Every second, and before a partition moves, a checkpoint of that
moment
  1. waits until the broker has every update, alert and rejection made so far,
  2. checks that the group still counts on us,
  3. writes the changed states, each with the offset that it accounts for,
  4. commits the offsets, with each partition's clock, and
  5. removes forgotten states.
So stored state is never ahead of the outputs nor behind the offsets. A crash anywhere leads to a replay,
which skips the pieces that a state already accounts for, and repeats the other updates under the same ids.
"""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiokafka import TopicPartition, errors
from aiokafka.structs import OffsetAndMetadata

from blockmark import ConfigError
from blockmark_stream.broker.connection import Broker
from blockmark_stream.broker.records import INDEX_BITS, SOURCE_HEADER, read_events, read_posts
from blockmark_stream.broker.topics import changelog_of
from blockmark_stream.records.events import Batch, Event, Record
from blockmark_stream.records.fields import Fields
from blockmark_stream.records.updates import Update, encode
from blockmark_stream.runners.follow_ups import Choose, Queue, Settle
from blockmark_stream.runners.kafka.changelog import Changelog, clock_from_text, clock_to_text, follows_commit
from blockmark_stream.runners.kafka.faust_adapter import App, Records, committed_offsets
from blockmark_stream.runners.kafka.watchdog import Watchdog
from blockmark_stream.runners.live import NO_KEY, QUICK_BYTES, LiveStep, aside_unless, is_quick
from blockmark_stream.step import Output, States

CHECKPOINT_SECONDS = 1.0
_SURVEY_SECONDS = 5
_DRAIN_SECONDS = 25
# A fetch, or one large record, is stepped this many events at a time.
_STEP_EVENTS = 5000
_REFUSALS = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
)

_log = logging.getLogger(__name__)


@dataclass
class Partition:
    changelog: Changelog
    changelog_partition: TopicPartition
    next_offset: int
    committed: OffsetAndMetadata
    heard: float = field(default_factory=time.monotonic)
    """When its clock last moved."""
    caught_up: float = 0.0
    """When the broker last said that it has nothing unread."""
    lag: int = 0


class _Snapshot(NamedTuple):
    partition: Partition
    progress: OffsetAndMetadata
    states: dict[bytes, bytes | None]


class _Message(NamedTuple):
    topic: str
    value: bytes | None
    key: bytes
    partition: int | None = None
    headers: list[tuple[str, bytes]] | None = None


class Processor:
    def __init__(
        self, broker: Broker, group: str, sources: list[str], step: LiveStep, fields: Fields, *, from_latest: bool
    ) -> None:
        self.app = App(broker, group, sources, self)
        self.watchdog = Watchdog()
        self.failure: BaseException | None = None
        """Once set, memory may be ahead of the broker, and only a restart can go on safely."""
        self.partitions: dict[TopicPartition, Partition] | None = None
        """None until the assigned partitions are restored and positioned."""
        self.sends_at_once = 2000
        """Other tasks get a turn after this many records have been sent. Fewer make smaller, dearer batches."""
        self._broker, self._group, self._step, self._fields = broker, group, step, fields
        self._from_latest = from_latest
        self._assigned: set[TopicPartition] | None = None
        self._lock = asyncio.Lock()
        self._unconfirmed: list[asyncio.Future[Any]] = []
        self._last_checkpoint = 0.0
        self._housekeeping: asyncio.Future[None] = asyncio.ensure_future(asyncio.sleep(0))

    def problem(self) -> str | None:
        """Returns why it cannot do its work now."""
        if not self._step.ready:
            return NO_KEY
        if self.partitions is None:
            return "it is joining its group or restoring its state"
        return "the broker does not answer" if self.watchdog.stalled_for() > 3 * _SURVEY_SECONDS else None

    async def run(self, stop: asyncio.Event) -> None:
        """Starts it, raises its first failure, and drains it once `stop` is set."""
        starting = asyncio.create_task(self.app.start())
        while not stop.is_set():
            failure = self.failure or self.app.failure or (starting.exception() if starting.done() else None)
            if isinstance(failure, _REFUSALS):
                raise ConfigError(f"the broker refuses this user: {failure}. docs/kafka.md lists the rights it needs")
            if failure:
                raise failure
            if self.partitions == {} or not self._step.ready:
                self.watchdog.note_progress()
            # Only while other members rejoin is there nothing that we could be doing.
            self.watchdog.check(waits_for_group=self._assigned is None and not self._lock.locked())
            await asyncio.sleep(0.1)
        try:
            async with asyncio.timeout(_DRAIN_SECONDS):
                await self.on_revoked()
                await self.app.leave_group()
        except Exception as error:
            self.failure = error
        if self.failure:
            _log.warning("stopped without a checkpoint, so the last records will be replayed: %r", self.failure)

    async def queues(self, choose: Choose) -> list[tuple[Queue, Settle]]:
        async def settle(tp: TopicPartition, work: Callable[[States], Output]) -> None:
            async def publish() -> None:
                # After a rebalance, the partition's owner finds the posts in the changelog.
                if partitions is self.partitions:
                    self._unconfirmed += await self._send(self._messages(tp, work(partitions[tp].changelog.states)))

            await self._guarded(publish)

        async with self._lock:
            partitions = self.partitions or {}
            return [(choose(own.changelog.states), functools.partial(settle, tp)) for tp, own in partitions.items()]

    def on_assigned(self, partitions: Iterable[Any]) -> None:
        self._assigned = {TopicPartition(*partition) for partition in partitions}
        self.watchdog.note_progress()
        if not self._assigned:
            self.partitions = {}  # more processors than partitions

    def on_restored(self, changelog: Changelog, message: Any) -> None:
        self.watchdog.note_progress()
        try:
            changelog.restore(message)
        except Exception as error:  # Faust would only log it, and wait for ever
            self.failure = error

    async def on_revoked(self) -> None:
        self._assigned = None
        await self._guarded(self._let_go)

    async def poll(self, fetch: Callable[[], Awaitable[Records]]) -> Records:
        if self.partitions is None and not self.app.rebalancing:
            await self._guarded(self._take_over)
        partitions = self.partitions
        records = await fetch()
        own = {tp: records.pop(tp) for tp in list(records) if tp.topic in self.app.changelogs}

        async def process() -> None:
            # Records fetched across a rebalance are dropped: taking over seeks back to them.
            if partitions is not None and partitions is self.partitions:
                await self._process(partitions, own)

        await self._guarded(process)
        if records:
            self.watchdog.note_progress()
        return records

    async def _guarded(self, work: Callable[[], Awaitable[None]]) -> None:
        async with self._lock:
            try:
                if self.failure is None:
                    await work()
            except Exception as error:
                self.failure = error

    async def _process(self, partitions: dict[TopicPartition, Partition], fetched: Records) -> None:
        if not self._step.ready:
            await self._let_go()
            return
        for tp, records in fetched.items():
            # Faust seeks back to the committed offsets when it sees fit.
            if fresh := [record for record in records if record.offset >= partitions[tp].next_offset]:
                await self._work_off(tp, partitions[tp], fresh)
        if time.monotonic() - self._last_checkpoint > CHECKPOINT_SECONDS and self._housekeeping.done():
            self._housekeeping.result()
            await self._let_time_pass(partitions)
            # In the background, so that updates do not wait for it.
            self._housekeeping = asyncio.ensure_future(self._keep_house(partitions, self._checkpoint(partitions)))

    async def _work_off(self, tp: TopicPartition, partition: Partition, records: list[Any]) -> None:
        size = sum(len(record.value or b"") for record in records)
        with self.watchdog.working():
            items, offsets = await aside_unless(size <= QUICK_BYTES, self._read, records)
        for first in range(0, len(items), _STEP_EVENTS):
            partition.next_offset = offsets[first]
            if self._assigned is None:
                return  # a rebalance must not wait for a large record; the next owner reads that again
            await self._step_and_publish(tp, partition, items[first : first + _STEP_EVENTS])
        partition.next_offset = records[-1].offset + 1
        if items and isinstance(items[0], Event):
            self._step.metrics.latency.observe(max(time.time() - items[0].time, 0))

    def _read(self, records: list[Any]) -> tuple[list[Record], list[int]]:
        """Returns what some Kafka records hold, and for each item the offset of its record."""
        now, of_authors = time.time(), records[0].topic == self._broker.topic("authors")
        items: list[Record] = []
        offsets: list[int] = []
        for record in records:
            own = read_posts(record, now) if of_authors else read_events(record, self._fields, now)
            items += own
            offsets += [record.offset] * len(own)
        return items, offsets

    async def _step_and_publish(
        self, tp: TopicPartition, partition: Partition, batch: Batch, silence: float = 0.0
    ) -> None:
        with self.watchdog.working():
            output = await aside_unless(is_quick(batch), self._step.apply, partition.changelog.states, batch, silence)
        partition.heard = time.monotonic()
        self._unconfirmed += await self._send(self._messages(tp, output))

    def _messages(self, tp: TopicPartition, output: Output) -> Iterator[_Message]:
        topic = self._broker.topic
        updates = topic("updates")
        for update in output.updates:
            source = update.source if isinstance(update, Update) else None
            headers = [(SOURCE_HEADER, encode((*tp, source.first_offset, source.last_offset)))] if source else None
            yield _Message(updates, update.to_json(), update.subject.name.encode(), headers=headers)
        for post in output.posts:
            yield _Message(topic("authors"), encode(post), post.author.encode())
        for alert in output.alerts:
            yield _Message(topic("alerts"), alert.to_json(), alert.subject.name.encode())
        for rejection in output.rejections:
            yield _Message(topic("rejected"), encode(rejection), rejection.origin.encode())

    async def _send(self, messages: Iterable[_Message]) -> list[asyncio.Future[Any]]:
        """Returns a future for each, which is done once the broker has it."""
        send, sent = self.app.sender.send, []
        for topic, value, key, partition, headers in messages:
            sent.append(await send(topic, value, key, partition, headers=headers))
            if len(sent) % self.sends_at_once == 0:
                self.watchdog.note_progress()
                await asyncio.sleep(0)
        return sent

    async def _confirm(self, sent: Iterable[asyncio.Future[Any]]) -> None:
        for future in sent:
            waits = not future.done()
            await future
            if waits:
                self.watchdog.note_progress()

    async def _let_time_pass(self, partitions: dict[TopicPartition, Partition]) -> None:
        """A partition's clock follows the wall clock only while the broker keeps saying that it has nothing unread."""
        for tp, partition in partitions.items():
            if (silence := partition.caught_up - partition.heard) > 0 and partition.changelog.states:
                await self._step_and_publish(tp, partition, [], min(silence, 2 * CHECKPOINT_SECONDS))
                partition.heard = partition.caught_up

    async def _keep_house(self, partitions: dict[TopicPartition, Partition], checkpoint: Awaitable[None]) -> None:
        async def survey(consumer: Any) -> None:
            asked = time.monotonic()
            for tp, end in (await consumer.end_offsets(list(partitions))).items():
                partition = partitions[tp]
                partition.lag = max(end - await consumer.position(tp), 0)
                partition.caught_up = partition.caught_up if partition.lag else asked
            self.watchdog.note_progress()

        await checkpoint
        with contextlib.suppress(errors.KafkaError, TimeoutError):
            await self.app.ask(lambda consumer: asyncio.wait_for(survey(consumer), _SURVEY_SECONDS))
        self._step.metrics.set_partitions(
            {tp: (partition.lag, len(partition.changelog.states.open)) for tp, partition in partitions.items()}
        )

    def _checkpoint(self, partitions: dict[TopicPartition, Partition]) -> Awaitable[None]:
        """Fixes the moment now. The result stores it."""
        self._last_checkpoint = time.monotonic()
        moved = {}
        for tp, partition in partitions.items():
            states = partition.changelog.take_changes()
            progress = OffsetAndMetadata(partition.next_offset, clock_to_text(partition.changelog.states.clock))
            if states or partition.next_offset > partition.committed.offset:
                moved[tp] = _Snapshot(partition, progress, states)
        outputs, self._unconfirmed = self._unconfirmed, []
        return self._store(outputs, moved)

    async def _store(self, outputs: list[asyncio.Future[Any]], moved: dict[TopicPartition, _Snapshot]) -> None:
        await self._confirm(outputs)
        if any(snapshot.states for snapshot in moved.values()):
            # This fails if we were evicted, so that we cannot overwrite our successor's states.
            await self._commit({tp: snapshot.partition.committed for tp, snapshot in moved.items()})
        await self._write_states(moved, committed=False)
        if moved:
            await self._commit({tp: snapshot.progress for tp, snapshot in moved.items()})
        for snapshot in moved.values():
            snapshot.partition.committed = snapshot.progress
        await self._write_states(moved, committed=True)

    async def _write_states(self, moved: dict[TopicPartition, _Snapshot], *, committed: bool) -> None:
        sent = []
        for partition, _, states in moved.values():
            topic, number = partition.changelog_partition
            messages = (
                _Message(topic, state, key, number)
                for key, state in states.items()
                if follows_commit(key, state) == committed
            )
            sent.append((partition.changelog, await self._send(messages)))
        for changelog, futures in sent:
            await self._confirm(futures)
            if futures:
                changelog.last_offset = futures[-1].result().offset

    async def _commit(self, offsets: dict[TopicPartition, OffsetAndMetadata]) -> None:
        await self.app.ask(lambda consumer: consumer.commit(offsets))

    async def _let_go(self) -> None:
        partitions, self.partitions = self.partitions, None
        await self._housekeeping
        await self._checkpoint(partitions or {})
        self._step.metrics.set_partitions({})

    async def _take_over(self) -> None:
        if not self._assigned or not self._step.ready:
            return
        sources = [tp for tp in self._assigned if tp.topic in self.app.changelogs]
        changelogs = {tp: self.app.changelogs[tp.topic][tp.partition] for tp in sources}
        places = {tp: TopicPartition(changelog_of(self._broker, self._group, tp.topic), tp.partition) for tp in sources}
        if not self._assigned.issuperset(places.values()):
            raise RuntimeError("a source topic has gained partitions, and its changelog must follow")
        everything = list(self._assigned)
        starts = await self.app.ask(lambda consumer: consumer.beginning_offsets(everything))
        ends = await self.app.ask(lambda consumer: consumer.end_offsets(everything))
        # Faust may call a restore complete that belonged to the rebalance before this one.
        for tp, place in places.items():
            if starts[place] < ends[place] and changelogs[tp].last_offset != ends[place] - 1:
                return
        partitions = {}
        for tp, progress in (await self._position(sources, starts, ends)).items():
            changelogs[tp].states.resume(clock_from_text(progress.metadata), ends[tp] << INDEX_BITS)
            partitions[tp] = Partition(changelogs[tp], places[tp], progress.offset, progress)
        self.partitions = partitions
        self.watchdog.note_progress()
        _log.info("processing %d partitions", sum(tp.topic != self._broker.topic("authors") for tp in partitions))

    async def _position(
        self, sources: list[TopicPartition], starts: dict[Any, int], ends: dict[Any, int]
    ) -> dict[TopicPartition, OffsetAndMetadata]:
        async def seek(consumer: Any) -> dict[TopicPartition, OffsetAndMetadata]:
            known = await committed_offsets(consumer, sources)
            found = {}
            for tp in sources:
                offset, clock = known.get(tp, (-1, ""))
                if offset < 0:
                    offset = (ends if self._from_latest else starts)[tp]
                elif not starts[tp] <= offset <= ends[tp]:
                    _log.error("offset %d of %s:%d is gone from the broker; going on from its start", offset, *tp)
                    offset = starts[tp]
                found[tp] = OffsetAndMetadata(offset, clock)
                consumer.seek(tp, offset)
            # Committing at once pins "latest", so that a crash cannot skip what arrives meanwhile.
            await consumer.commit(found)
            return found

        positions: dict[TopicPartition, OffsetAndMetadata] = await self.app.ask(seek)
        return positions
