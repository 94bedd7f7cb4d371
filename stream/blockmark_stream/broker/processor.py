"""Runs the pipeline step on Kafka partitions, at least once.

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
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError
from aiokafka.structs import OffsetAndMetadata

from blockmark_stream.authors import Authors
from blockmark_stream.broker.app import App, Records
from blockmark_stream.broker.connection import Broker
from blockmark_stream.broker.records import INDEX_BITS, SOURCE_HEADER, read_posts, read_records
from blockmark_stream.broker.topics import changelog_of
from blockmark_stream.engine import Engine
from blockmark_stream.events import Fields
from blockmark_stream.pipeline import Output
from blockmark_stream.streams import Streams
from blockmark_stream.updates import Update, encode

CHECKPOINT_SECONDS = 1.0
_SURVEY_SECONDS = 5
# How long the processor may hear nothing from the broker, and wait for a rebalance, before it restarts.
_PATIENCE_SECONDS = 30
_GROUP_PATIENCE_SECONDS = 70

_log = logging.getLogger(__name__)


@dataclass
class Partition:
    streams: Streams | Authors
    changelog: TopicPartition
    next_offset: int
    committed: OffsetAndMetadata
    unsaved: set[str] = field(default_factory=set)
    heard: float = field(default_factory=time.monotonic)
    """When its clock last moved."""

    caught_up: float = 0.0
    """When the broker last said that it has nothing unread."""
    lag: int = 0


class _Snapshot(NamedTuple):
    partition: Partition
    progress: OffsetAndMetadata
    states: dict[str, bytes | None]


class Processor:
    def __init__(
        self, broker: Broker, group: str, sources: list[str], engine: Engine, fields: Fields, *, from_latest: bool
    ) -> None:
        self.app = App(broker, group, sources, self)
        self.failure: BaseException | None = None
        """Once set, memory may be ahead of the broker, and only a restart can go on safely."""
        self.partitions: dict[TopicPartition, Partition] | None = None
        """None until the assigned partitions are restored and positioned."""
        self._broker, self._group, self._engine, self._fields = broker, group, engine, fields
        self._from_latest = from_latest
        self._assigned: set[TopicPartition] | None = None
        self._last_progress = time.monotonic()
        self._lock = asyncio.Lock()
        self._unconfirmed: list[asyncio.Future[Any]] = []
        self._last_checkpoint = self._surveyed = 0.0
        self._housekeeping: asyncio.Future[None] = asyncio.ensure_future(asyncio.sleep(0))

    @property
    def ready(self) -> bool:
        """Whether it has its partitions, if any, and has heard from the broker lately."""
        return self.partitions == {} or (
            bool(self.partitions) and time.monotonic() - self._surveyed < 3 * _SURVEY_SECONDS
        )

    def on_assigned(self, partitions: Iterable[Any]) -> None:
        self._assigned = {TopicPartition(*partition) for partition in partitions}
        self._last_progress = time.monotonic()
        if not self._assigned:
            self.partitions = {}  # more processors than partitions

    def check_progress(self) -> None:
        """Faust's rebalancing has races that would otherwise leave partitions unread, with no error."""
        now = time.monotonic()
        if self.partitions == {} or not self._engine.ready:
            self._last_progress = now
        # Only while other members rejoin is there nothing that we could be doing.
        waits_for_group = self._assigned is None and not self._lock.locked()
        patience = _GROUP_PATIENCE_SECONDS if waits_for_group else _PATIENCE_SECONDS
        if now - max(self._last_progress, self._surveyed) > patience:
            raise TimeoutError(f"the partitions have made no progress for {patience} s")

    async def on_revoked(self) -> None:
        self._assigned = None
        await self._guarded(self._let_go)

    async def poll(self, fetch: Callable[[], Awaitable[Records]]) -> Records:
        if self.partitions is None and not self.app.rebalancing:
            await self._guarded(self._take_over)
        partitions = self.partitions
        records = await fetch()
        own = {tp: records.pop(tp) for tp in list(records) if tp.topic in self.app.stores}

        async def process() -> None:
            # Records fetched across a rebalance are dropped: taking over seeks back to them.
            if partitions is not None and partitions is self.partitions:
                await self._process(partitions, own)

        await self._guarded(process)
        if records:
            self._last_progress = time.monotonic()
        return records

    async def _guarded(self, work: Callable[[], Awaitable[None]]) -> None:
        async with self._lock:
            try:
                if self.failure is None:
                    await work()
            except Exception as error:
                self.failure = error

    async def _process(self, partitions: dict[TopicPartition, Partition], fetched: Records) -> None:
        if not self._engine.ready:
            await self._let_go()
            return
        for tp, records in fetched.items():
            partition = partitions[tp]
            # Faust seeks back to the committed offsets when it sees fit.
            if fresh := [record for record in records if record.offset >= partition.next_offset]:
                await self._step(tp, partition, fresh)
                partition.next_offset = fresh[-1].offset + 1
        if time.monotonic() - self._last_checkpoint > CHECKPOINT_SECONDS and self._housekeeping.done():
            self._housekeeping.result()
            await self._let_time_pass(partitions)
            # In the background, so that updates do not wait for it.
            self._housekeeping = asyncio.ensure_future(self._keep_house(partitions, self._checkpoint(partitions)))

    async def _step(self, tp: TopicPartition, partition: Partition, records: list[Any], now: float = 0.0) -> None:
        if isinstance(partition.streams, Authors):
            output = self._engine.pool(partition.streams, read_posts(records), now)
        else:
            output = self._engine.step(partition.streams, read_records(records, self._fields), now)
        partition.unsaved |= output.changed
        # Scoring is progress however long it took, or a large record would restart us at every replay.
        partition.heard = self._last_progress = time.monotonic()
        await self._publish(tp, output)

    async def _publish(self, tp: TopicPartition, output: Output) -> None:
        send, topic, sent = self.app.sender.send, self._broker.topic, self._unconfirmed
        updates = topic("updates")
        for update in output.updates:
            source = output.sources.get(update.update_id) if output.sources and isinstance(update, Update) else None
            headers = [(SOURCE_HEADER, encode((*tp, source.first_offset, source.last_offset)))] if source else None
            sent.append(await send(updates, encode(update), update.id.encode(), headers=headers))
        for post in output.posts:
            sent.append(await send(topic("authors"), encode(post), post.author.encode()))
        for alert in output.alerts:
            sent.append(await send(topic("alerts"), alert.to_json(), alert.update.id.encode()))
        for rejection in output.rejections:
            sent.append(await send(topic("rejected"), encode(rejection), rejection.origin.encode()))

    async def _let_time_pass(self, partitions: dict[TopicPartition, Partition]) -> None:
        """A partition's clock follows the wall clock only while the broker says that it has nothing unread."""
        for tp, partition in partitions.items():
            if (silence := partition.caught_up - partition.heard) > 0 and partition.streams:
                await self._step(tp, partition, [], partition.streams.clock + silence)
                partition.heard = partition.caught_up

    async def _keep_house(self, partitions: dict[TopicPartition, Partition], checkpoint: Awaitable[None]) -> None:
        async def survey(consumer: Any) -> None:
            asked = time.monotonic()
            for tp, end in (await consumer.end_offsets(list(partitions))).items():
                partition = partitions[tp]
                partition.lag = max(end - await consumer.position(tp), 0)
                partition.caught_up = partition.caught_up if partition.lag else asked
            self._surveyed = asked

        await checkpoint
        with contextlib.suppress(KafkaError, TimeoutError):
            await self.app.ask(lambda consumer: asyncio.wait_for(survey(consumer), _SURVEY_SECONDS))
        self._engine.metrics.set_partitions(
            {
                tp: (part.lag, len(part.streams.open) if isinstance(part.streams, Streams) else 0)
                for tp, part in partitions.items()
            }
        )

    def _checkpoint(self, partitions: dict[TopicPartition, Partition]) -> Awaitable[None]:
        """Fixes the moment now. The result stores it."""
        self._last_checkpoint = time.monotonic()
        moved = {}
        for tp, partition in partitions.items():
            if partition.unsaved or partition.next_offset > partition.committed.offset:
                progress = OffsetAndMetadata(partition.next_offset, repr(partition.streams.clock))
                states = {name: partition.streams.stored(name) for name in sorted(partition.unsaved)}
                moved[tp] = _Snapshot(partition, progress, states)
                partition.unsaved.clear()
        outputs, self._unconfirmed = self._unconfirmed, []
        return self._store(outputs, moved)

    async def _store(self, outputs: list[asyncio.Future[Any]], moved: dict[TopicPartition, _Snapshot]) -> None:
        for sent in outputs:
            await sent
        if any(snapshot.states for snapshot in moved.values()):
            # This fails if we were evicted, so that we cannot overwrite our successor's states.
            await self._commit({tp: snapshot.partition.committed for tp, snapshot in moved.items()})
        await self._write_states(moved, removed=False)
        if moved:
            await self._commit({tp: snapshot.progress for tp, snapshot in moved.items()})
        for snapshot in moved.values():
            snapshot.partition.committed = snapshot.progress
        await self._write_states(moved, removed=True)

    async def _write_states(self, moved: dict[TopicPartition, _Snapshot], *, removed: bool) -> None:
        sent = []
        for tp, snapshot in moved.items():
            topic, number = snapshot.partition.changelog
            for stream_id, state in snapshot.states.items():
                if (state is None) == removed:
                    sent.append((tp, await self.app.sender.send(topic, state, stream_id.encode(), number)))
        for tp, written in sent:
            self.app.stores[tp.topic].set_persisted_offset(tp, (await written).offset)

    async def _commit(self, offsets: dict[TopicPartition, OffsetAndMetadata]) -> None:
        await self.app.ask(lambda consumer: consumer.commit(offsets))

    async def _let_go(self) -> None:
        partitions, self.partitions = self.partitions, None
        await self._housekeeping
        await self._checkpoint(partitions or {})
        self._engine.metrics.set_partitions({})

    async def _take_over(self) -> None:
        if not self._assigned or not self._engine.ready:
            return
        stores = self.app.stores
        changelogs = {
            tp: TopicPartition(changelog_of(self._broker, self._group, tp.topic), tp.partition)
            for tp in self._assigned
            if tp.topic in stores
        }
        if not self._assigned.issuperset(changelogs.values()):
            raise RuntimeError("a source topic has gained partitions, and its changelog must follow")
        everything = list(self._assigned)
        starts = await self.app.ask(lambda consumer: consumer.beginning_offsets(everything))
        ends = await self.app.ask(lambda consumer: consumer.end_offsets(everything))
        # Faust may call a restore complete that belonged to the rebalance before this one.
        restored = (stores[tp.topic].persisted_offset(tp) for tp in changelogs)
        if any(
            starts[log] < ends[log] and at != ends[log] - 1
            for log, at in zip(changelogs.values(), restored, strict=True)
        ):
            return
        partitions = {}
        for tp, progress in (await self._position(list(changelogs), starts, ends)).items():
            streams = stores[tp.topic].data[tp.partition]
            streams.resume(_clock_of(progress), ends[tp] << INDEX_BITS)
            partitions[tp] = Partition(streams, changelogs[tp], progress.offset, progress)
        self.partitions = partitions
        _log.info("processing %d partitions", sum(isinstance(part.streams, Streams) for part in partitions.values()))

    async def _position(
        self, sources: list[TopicPartition], starts: dict[Any, int], ends: dict[Any, int]
    ) -> dict[TopicPartition, OffsetAndMetadata]:
        async def seek(consumer: Any) -> dict[TopicPartition, OffsetAndMetadata]:
            # The public `committed` leaves out the metadata, where the clock is.
            known = await consumer._coordinator.fetch_committed_offsets(sources)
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


def _clock_of(progress: OffsetAndMetadata) -> float:
    try:
        return float(progress.metadata)
    except ValueError:  # a new group, or offsets that an operator has reset
        return 0.0
