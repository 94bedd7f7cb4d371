"""Puts what the step makes on the topics where it belongs."""

import asyncio
from collections.abc import Sequence

from blockmark_stream.broker.connection import Broker
from blockmark_stream.broker.records import Moved, PoolRecord, headers_of, pack_internal
from blockmark_stream.broker.topics import moved_of
from blockmark_stream.records.events import AuthorPost, Deletion, Event
from blockmark_stream.records.updates import encode
from blockmark_stream.runners.kafka.notices import Layout, erasure_record
from blockmark_stream.runners.kafka.partitioning import murmur2
from blockmark_stream.runners.kafka.publisher import Headers, Publisher
from blockmark_stream.runners.kafka.watchdog import Watchdog
from blockmark_stream.step import Output

# Other tasks get a turn after this many updates. A turn after fewer would cut one request to the broker into several.
_UPDATES_AT_ONCE = 200


class Outbox:
    def __init__(self, publisher: Publisher, broker: Broker, group: str, layout: Layout, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._publisher, self._broker, self._group, self._layout = publisher, broker, group, layout

    async def send(self, origin: tuple[str, int], output: Output) -> None:
        """Takes the output of this source partition."""
        topic, partition = origin
        lanes_of, name = self._publisher.lanes, self._broker.topic
        for first in range(0, len(output.updates), _UPDATES_AT_ONCE):
            if first:
                self._watchdog.note_progress()
                await asyncio.sleep(0)
            lanes = await lanes_of(name("updates"))
            for update in output.updates[first : first + _UPDATES_AT_ONCE]:
                key = update.subject.name.encode()
                lanes[murmur2(key) % len(lanes)].add(key, update.to_json(), headers_of(update, topic, partition))
        for alert in output.alerts:
            await self._add(
                name("alerts"), alert.subject.name, alert.to_json(), headers_of(alert.update, topic, partition)
            )
        for rejection in output.rejections:
            await self._add(name("rejected"), rejection.origin, encode(rejection))
        if output.posts:
            source = self._layout.sources[topic].topic
            await self._send_to_pools(f"{source.name}/{source.id}/{partition}", output.posts)

    async def _add(self, topic: str, name: str, value: bytes, headers: Headers = None) -> None:
        lanes, key = await self._publisher.lanes(topic), name.encode()
        lanes[murmur2(key) % len(lanes)].add(key, value, headers)

    async def _send_to_pools(self, source: str, posts: Sequence[AuthorPost | Deletion]) -> None:
        """Pools keep to the partitions that they began with. A deleted post may be in any."""
        topic = self._broker.topic("authors")
        by_partition: list[list[AuthorPost | Deletion]] = [[] for _ in range(self._layout.sources[topic].counts[0])]
        for post in posts:
            if isinstance(post, AuthorPost):
                by_partition[murmur2(post.author.encode()) % len(by_partition)].append(post)
            elif post.subject.kind == "post":
                for own in by_partition:
                    own.append(post)
            elif post.stamp > self._layout.notices.erasures.stamp_of(post.subject):
                self._layout.notices.erasures.add(post.subject, post.stamp)
                (await self._publisher.lanes(self._broker.topic("notices")))[0].add(
                    *erasure_record(post.subject, post.stamp)
                )
        for lane, own in zip(await self._publisher.lanes(topic), by_partition, strict=False):
            for value in pack_internal(own, lambda some: PoolRecord(self._group, source, some)):
                lane.add(None, value)

    async def move(self, topic: str, events: Sequence[tuple[int, Event | Deletion]]) -> None:
        """Sends each event on to that partition of its source."""
        lanes = await self._publisher.lanes(moved_of(self._broker, self._group, topic))
        for partition in {partition for partition, _ in events}:
            for value in pack_internal([event for own, event in events if own == partition], Moved.of):
                lanes[partition].add(None, value)
