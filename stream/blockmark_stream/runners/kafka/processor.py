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
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from aiokafka import AIOKafkaProducer, TopicPartition, errors
from aiokafka.structs import OffsetAndMetadata

from blockmark import ConfigError
from blockmark_stream.broker.connection import Broker
from blockmark_stream.broker.records import INDEX_BITS, read_events, read_moved, read_posts
from blockmark_stream.broker.topics import Topic, moved_of
from blockmark_stream.records.events import Batch, Event, Record
from blockmark_stream.records.fields import Fields
from blockmark_stream.runners.follow_ups import Choose, Queue, Settle
from blockmark_stream.runners.kafka.changelog import Changelog, Changes, PoolChangelog, Progress
from blockmark_stream.runners.kafka.disk import Disk
from blockmark_stream.runners.kafka.faust_adapter import App, Records, committed_offsets
from blockmark_stream.runners.kafka.moving import Mover
from blockmark_stream.runners.kafka.notices import Layout
from blockmark_stream.runners.kafka.outbox import Outbox
from blockmark_stream.runners.kafka.publisher import Publisher, producer_settings
from blockmark_stream.runners.kafka.restoring import Changelogs
from blockmark_stream.runners.kafka.side_reader import follow_notices
from blockmark_stream.runners.kafka.watchdog import Watchdog
from blockmark_stream.runners.live import NO_KEY, QUICK_BYTES, LiveStep, aside_unless, is_quick
from blockmark_stream.runners.supervisor import ChangedError
from blockmark_stream.step import Output, States

CHECKPOINT_SECONDS = 1.0
_SURVEY_SECONDS = 5
_DRAIN_SECONDS = 25
# A fetch, or one large record, is stepped this many events at a time.
_STEP_EVENTS = 5000
_STATES_AT_ONCE = 500
_REFUSALS = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
)

_log = logging.getLogger(__name__)


@dataclass
class Partition:
    source: TopicPartition
    """Itself, unless it is one of moved pieces. That shares the states of its source's partition."""
    changelog: Changelog
    next_offset: int
    committed: OffsetAndMetadata
    next_notice: int = 0
    mover: Mover | None = None
    heard: float = field(default_factory=time.monotonic)
    """When its clock last moved."""
    caught_up: float = 0.0
    """When the broker last said that it has nothing unread."""
    lag: int = 0


class _Snapshot(NamedTuple):
    partition: Partition
    progress: OffsetAndMetadata
    states: Changes


class _Items(NamedTuple):
    """What some Kafka records hold."""

    records: list[Record]
    offsets: list[int]
    labels: list[Any]
    """Of each one's Kafka record: the key, or on the authors topic the partition that it came from."""


class Processor:
    def __init__(
        self,
        broker: Broker,
        group: str,
        layout: Layout,
        disk: Disk,
        step: LiveStep,
        fields: Fields,
        *,
        from_latest: bool,
    ) -> None:
        self.layout, self._pools_topic = layout, broker.topic("authors")
        self._moved = {moved_of(broker, group, name): name for name in layout.widened}
        self.app = App(broker, group, [*layout.sources, *self._moved], self)
        self.watchdog = Watchdog()
        self.failure: BaseException | None = None
        """Once set, memory may be ahead of the broker, and only a restart can go on safely."""
        self.partitions: dict[TopicPartition, Partition] | None = None
        """None until the assigned partitions are restored and positioned."""
        self._broker, self._group, self._step, self._fields = broker, group, step, fields
        self._changelogs = Changelogs(broker, layout, disk)
        # A producer has one request at a time on its way to a broker, so updates would wait behind states.
        self._state_producer = AIOKafkaProducer(**producer_settings(broker))
        self._state_publisher = Publisher(self._state_producer)
        self._from_latest = from_latest
        self._assigned: set[TopicPartition] | None = None
        self._lock, self._knows_notices = asyncio.Lock(), asyncio.Event()
        self._last_checkpoint = 0.0
        self._housekeeping: asyncio.Future[None] = asyncio.ensure_future(asyncio.sleep(0))

    @functools.cached_property
    def _publisher(self) -> Publisher:
        return Publisher(self.app.sender)

    @functools.cached_property
    def _outbox(self) -> Outbox:
        return Outbox(self._publisher, self._broker, self._group, self.layout, self.watchdog)

    def problem(self) -> str | None:
        """Returns why it cannot do its work now."""
        if not self._step.ready:
            return NO_KEY
        if self.partitions is None:
            return "it is joining its group or restoring its state"
        return "the broker does not answer" if self.watchdog.stalled_for() > 3 * _SURVEY_SECONDS else None

    async def run(self, stop: asyncio.Event) -> None:
        """Starts it, raises its first failure, and drains it once `stop` is set."""
        await self._state_producer.start()
        following = follow_notices(self._broker, self.layout.notices, self._knows_notices)
        tasks = [asyncio.create_task(self.app.start()), asyncio.create_task(following)]
        while not stop.is_set():
            raised = (task.exception() for task in tasks if task.done())
            failure = self.failure or self.app.failure or next(filter(None, raised), None)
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
                    await self._outbox.send(tp, work(partitions[tp].changelog.states))

            await self._guarded(publish)

        async with self._lock:
            partitions = self.partitions or {}
            sources = {tp: own.changelog.states for tp, own in partitions.items() if tp == own.source}
            return [(choose(states), functools.partial(settle, tp)) for tp, states in sources.items()]

    def on_assigned(self, partitions: Iterable[Any]) -> None:
        self._assigned = {TopicPartition(*partition) for partition in partitions}
        self.watchdog.note_progress()
        if not self._assigned:
            self.partitions = {}  # more processors than partitions

    async def on_revoked(self) -> None:
        self._assigned = None
        await self._guarded(self._let_go)

    async def poll(self, fetch: Callable[[], Awaitable[Records]]) -> None:
        if self.partitions is None and not self.app.rebalancing:
            await self._guarded(self._take_over)
        partitions = self.partitions
        records = await fetch()

        async def process() -> None:
            # Records fetched across a rebalance are dropped: taking over seeks back to them.
            if partitions is not None and partitions is self.partitions:
                await self._process(partitions, records)

        await self._guarded(process)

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
        await self._heed_notices(partitions)
        for tp, records in fetched.items():
            # Faust seeks back to the committed offsets when it sees fit.
            partition = partitions.get(tp)
            if partition and (fresh := [record for record in records if record.offset >= partition.next_offset]):
                await self._work_off(tp, partition, fresh)
        if time.monotonic() - self._last_checkpoint > CHECKPOINT_SECONDS and self._housekeeping.done():
            self._housekeeping.result()
            await self._let_time_pass(partitions)
            # In the background, so that updates do not wait for it.
            self._housekeeping = asyncio.ensure_future(self._keep_house(partitions, self._checkpoint(partitions)))

    async def _heed_notices(self, partitions: dict[TopicPartition, Partition]) -> None:
        notices = self.layout.notices
        for tp, partition in partitions.items():
            if partition.next_notice < (end := notices.next_offset) and tp == partition.source:
                await self._step_and_publish(partition, notices.deletions_from(partition.next_notice))
                partition.next_notice = end

    async def _work_off(self, tp: TopicPartition, partition: Partition, records: list[Any]) -> None:
        size = sum(len(record.value or b"") for record in records)
        with self.watchdog.working():
            items = await aside_unless(size <= QUICK_BYTES, self._read, tp.topic, records)
        for first in range(0, len(items.records), _STEP_EVENTS):
            partition.next_offset, part = items.offsets[first], slice(first, first + _STEP_EVENTS)
            if self._assigned is None:
                return  # a rebalance must not wait for a large record; the next owner reads that again
            await self._step_and_publish(partition, await self._own(partition, items.records[part], items.labels[part]))
        partition.next_offset = records[-1].offset + 1
        if items.records and isinstance(items.records[0], Event):
            self._step.metrics.latency.observe(max(time.time() - items.records[0].time, 0))

    def _read(self, topic: str, records: list[Any]) -> _Items:
        now, items = time.time(), _Items([], [], [])
        for record in records:
            own: Sequence[Record]
            if topic == self._pools_topic:
                _, label, own = msgspec.structs.astuple(read_posts(record, self._group))
            else:
                own = read_moved(record) if topic in self._moved else read_events(record, self._fields, now)
                label = record.key
            items.records.extend(own)
            items.offsets.extend([record.offset] * len(own))
            items.labels.extend([label] * len(own))
        return items

    async def _own(self, partition: Partition, batch: list[Any], labels: list[Any]) -> Batch:
        """Leaves out the posts that have reached their pools before, and passes on pieces that belong elsewhere."""
        if isinstance(changelog := partition.changelog, PoolChangelog):
            return [post for post, source in zip(batch, labels, strict=True) if changelog.is_new(source, post)]
        if partition.mover:
            batch, moves = partition.mover.sort_out(batch, labels)
            await self._outbox.move(partition.source.topic, moves)
        return batch

    async def _step_and_publish(self, partition: Partition, batch: Batch, silence: float = 0.0) -> None:
        changelog = partition.changelog
        with self.watchdog.working():
            output = await aside_unless(is_quick(batch), self._step.apply, changelog.states, batch, silence)
        partition.heard = time.monotonic()
        if isinstance(changelog, PoolChangelog):
            changelog.has_erased |= output.erased_pool
        await self._outbox.send(partition.source, output)

    async def _let_time_pass(self, partitions: dict[TopicPartition, Partition]) -> None:
        """A partition's clock follows the wall clock only while the broker keeps saying that it has nothing unread."""
        for tp, partition in partitions.items():
            silence = partition.caught_up - partition.heard
            if silence > 0 and tp == partition.source and partition.changelog.states:
                await self._step_and_publish(partition, [], min(silence, 2 * CHECKPOINT_SECONDS))
                partition.heard = partition.caught_up

    async def _keep_house(self, partitions: dict[TopicPartition, Partition], checkpoint: Awaitable[None]) -> None:
        async def survey(consumer: Any) -> None:
            asked = time.monotonic()
            for tp, end in (await consumer.end_offsets(list(partitions))).items():
                partition = partitions[tp]
                partition.lag = max(end - await consumer.position(tp), 0)
                partition.caught_up = partition.caught_up if partition.lag else asked
            self._check_partitions(consumer)
            self.watchdog.note_progress()

        await checkpoint
        self._changelogs.tidy()
        with contextlib.suppress(errors.KafkaError, TimeoutError):
            await self.app.ask(lambda consumer: asyncio.wait_for(survey(consumer), _SURVEY_SECONDS))
        self._step.metrics.set_partitions(
            {tp: (own.lag, len(own.changelog.states.open) * (tp == own.source)) for tp, own in partitions.items()}
        )

    def _check_partitions(self, consumer: Any) -> None:
        for name, source in self.layout.sources.items():
            assigned = (tp.partition + 1 for tp in self._assigned or () if tp.topic == name)
            if max(len(consumer.partitions_for_topic(name) or ()), *assigned, 0) > source.counts[-1]:
                raise ChangedError(f"{name} has gained partitions")

    def _checkpoint(self, partitions: dict[TopicPartition, Partition]) -> Awaitable[None]:
        """Fixes the moment now. The result stores it."""
        self._last_checkpoint = time.monotonic()
        changed = {}
        for tp, partition in partitions.items():
            states = partition.changelog.take_changes() if tp == partition.source else {}
            metadata = Progress(partition.changelog.states.clock, partition.next_notice).to_text()
            if states or partition.next_offset > partition.committed.offset:
                changed[tp] = _Snapshot(partition, OffsetAndMetadata(partition.next_offset, metadata), states)
        return self._store(self._publisher.unconfirmed() if changed else [], changed)

    async def _store(self, outputs: list[asyncio.Future[int]], changed: dict[TopicPartition, _Snapshot]) -> None:
        for output in outputs:
            await self._confirmed(output)
        if any(snapshot.states for snapshot in changed.values()):
            # This fails if we were evicted, so that we cannot overwrite our successor's states.
            await self._commit({tp: snapshot.partition.committed for tp, snapshot in changed.items()})
        await self._write_states(changed.values(), committed=False)
        if changed:
            await self._commit({tp: snapshot.progress for tp, snapshot in changed.items()})
        for snapshot in changed.values():
            snapshot.partition.committed = snapshot.progress
        await self._write_states(changed.values(), committed=True)

    async def _write_states(self, snapshots: Iterable[_Snapshot], *, committed: bool) -> None:
        sent = []
        for partition, _, states in snapshots:
            changelog, (source, number) = partition.changelog, partition.source
            topic = self.layout.sources[source].changelog
            rows = [row for row in states.items() if changelog.follows_commit(*row) == committed]
            for some in itertools.batched(rows, _STATES_AT_ONCE, strict=False):
                lane = (await self._state_publisher.lanes(topic.name, number + 1))[number]
                for key, state in some:
                    lane.add(key, state if self._fits(state, topic) else None)
                await asyncio.sleep(0)
            if rows and lane.last:
                sent.append((changelog, lane.last))
        for changelog, last in sent:
            for _ in changelog.stored(await self._confirmed(last)):
                await asyncio.sleep(0)

    def _fits(self, state: bytes | None, topic: Topic) -> bool:
        """The broker would refuse a larger state at every replay. So that goes on in memory alone."""
        if state is None or len(state) <= topic.largest_record:
            return True
        self._step.metrics.evictions["stream"].inc()
        _log.warning("a state exceeds the max.message.bytes of %s, and would not outlast a restart", topic.name)
        return False

    async def _confirmed(self, sent: asyncio.Future[int]) -> int:
        waits = not sent.done()
        next_offset = await asyncio.shield(sent)
        if waits:
            self.watchdog.note_progress()
        return next_offset

    async def _commit(self, offsets: dict[TopicPartition, OffsetAndMetadata]) -> None:
        await self.app.ask(lambda consumer: consumer.commit(offsets))

    async def _let_go(self) -> None:
        partitions, self.partitions = self.partitions, None
        await self._housekeeping
        await self._checkpoint(partitions or {})
        self._step.metrics.set_partitions({})

    async def _take_over(self) -> None:
        assigned = self._assigned
        if not assigned or not self._step.ready or not self._knows_notices.is_set():
            return

        async def bounds(consumer: Any) -> tuple[Any, Any]:
            self._check_partitions(consumer)
            return await consumer.beginning_offsets(list(assigned)), await consumer.end_offsets(list(assigned))

        starts, ends = await self.app.ask(bounds)
        sources = {tp: TopicPartition(self._moved.get(tp.topic, tp.topic), tp.partition) for tp in assigned}
        # Until every member has heard of new partitions, moved pieces may be assigned apart from their source.
        sources = {tp: source for tp, source in sources.items() if source in assigned}
        async with contextlib.aclosing(self._changelogs.restore(set(sources.values()))) as steps:
            async for _ in steps:
                self.watchdog.note_progress()
                if assigned is not self._assigned:
                    return
        partitions = {}
        for tp, committed in (await self._position(list(sources), starts, ends)).items():
            partitions[tp] = partition = Partition(
                sources[tp], self._changelogs[sources[tp]], committed.offset, committed
            )
            if tp == partition.source:
                clock, notice = Progress.from_text(committed.metadata)
                partition.next_notice = notice if notice <= self.layout.notices.next_offset else 0
                partition.changelog.states.resume(clock, ends[tp] << INDEX_BITS)
            if tp.topic in self._moved.values():
                partition.mover = Mover(partition.changelog.states, tp.partition, self.layout.sources[tp.topic].counts)
                await self._outbox.move(tp.topic, list(partition.mover.strays()))
        self.partitions = partitions
        self.watchdog.note_progress()
        _log.info(
            "processing %d partitions", sum(tp.topic not in (self._pools_topic, *self._moved) for tp in partitions)
        )

    async def _position(
        self, sources: list[TopicPartition], starts: dict[Any, int], ends: dict[Any, int]
    ) -> dict[TopicPartition, OffsetAndMetadata]:
        async def seek(consumer: Any) -> dict[TopicPartition, OffsetAndMetadata]:
            known = await committed_offsets(consumer, sources)
            found = {}
            for tp in sources:
                offset, clock = known.get(tp, (-1, ""))
                if offset < 0:
                    offset = (ends if self._from_latest and tp.topic not in self._moved else starts)[tp]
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
