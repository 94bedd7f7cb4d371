"""Keeps the states of a processor's partitions up with their changelogs, as partitions come and go.

Faust's tables would do that at 350 microseconds a record, and would wait for a last one that compaction has removed.
"""

from collections.abc import AsyncGenerator, Set
from typing import Any

from aiokafka import TopicPartition

from blockmark_stream.broker.connection import Broker
from blockmark_stream.records.updates import stable_id
from blockmark_stream.runners.kafka.changelog import Changelog, PoolChangelog
from blockmark_stream.runners.kafka.disk import Disk
from blockmark_stream.runners.kafka.notices import Layout
from blockmark_stream.runners.kafka.side_reader import new_consumer, read_between
from blockmark_stream.step import States


class Changelogs:
    def __init__(self, broker: Broker, layout: Layout, disk: Disk) -> None:
        self._broker, self._layout, self._disk = broker, layout, disk
        self._held: dict[TopicPartition, Changelog] = {}
        """By the source's partition."""
        self._consumer: Any = None

    def __getitem__(self, source: TopicPartition) -> Changelog:
        return self._held[source]

    async def restore(self, sources: Set[TopicPartition]) -> AsyncGenerator[None]:
        """Lets go of all but these partitions, and reads what is new in theirs. It yields after each part."""
        for source in self._held.keys() - sources:
            if isinstance(gone := self._held.pop(source), PoolChangelog):
                gone.shelf.close()
        logs = {TopicPartition(self._layout.sources[tp.topic].changelog.name, tp.partition): tp for tp in sources}
        if self._consumer is None:  # it is kept, since aiokafka can hang if it is stopped just after an assignment
            self._consumer = new_consumer(self._broker)
            await self._consumer.start()
        consumer = self._consumer
        consumer.assign(list(logs))
        try:
            firsts, ends = await consumer.beginning_offsets(list(logs)), await consumer.end_offsets(list(logs))
            for log, source in logs.items():
                if source not in self._held:
                    self._held[source] = self._open(source, ends[log])
                    yield
            starts = {log: max(self._held[source].next_offset, firsts[log]) for log, source in logs.items()}
            async for log, records, next_offset in read_between(consumer, starts, ends):
                self._held[logs[log]].restore(records, next_offset)
                yield
        finally:
            consumer.unsubscribe()

    def _open(self, source: TopicPartition, log_end: int) -> Changelog:
        erasures = self._layout.notices.erasures
        if source.topic != self._broker.topic("authors"):
            return Changelog(States(pools_here=False, erasures=erasures))
        return PoolChangelog(self._disk.shelf(self._shelf_name(source), log_end), erasures)

    def _shelf_name(self, source: TopicPartition) -> str:
        changelog = self._layout.sources[source.topic].changelog
        return f"{stable_id(changelog.name, changelog.id)}-{source.partition}"

    def tidy(self) -> None:
        self._disk.remove_shelves(but=set(map(self._shelf_name, self._held)))
