"""Sends a processor's records in batches. aiokafka's `send` takes five times as long for each."""

import asyncio
from collections import deque
from typing import Any, NamedTuple

from aiokafka import AIOKafkaProducer

from blockmark_stream.broker.connection import Broker
from blockmark_stream.broker.topics import MAX_MESSAGE_BYTES

Headers = list[tuple[str, bytes]] | None

# A partition's records wait in up to this many batches, and then the processor waits too.
_MOST_BATCHES = 16


def producer_settings(broker: Broker) -> dict[str, Any]:
    """Idempotence keeps a stream's updates in order through retries."""
    ours = {"max_request_size": MAX_MESSAGE_BYTES, "max_batch_size": 1 << 18, "request_timeout_ms": 30_000}
    return dict(broker.settings(AIOKafkaProducer, **ours, enable_idempotence=True))


class _Batch(NamedTuple):
    builder: Any
    stored: asyncio.Future[int]
    """It gives the offset that follows the batch."""


class Lane:
    """One partition's records. A batch leaves once the broker has the last, so a failure leaves no gap."""

    def __init__(self, producer: Any, topic: str, partition: int) -> None:
        self._producer, self._topic, self._partition = producer, topic, partition
        self._waiting: deque[_Batch] = deque()
        self._sending: asyncio.Task[None] | None = None
        self._failure: Exception | None = None
        self.last: asyncio.Future[int] | None = None
        """It is done once the broker has every record so far, and gives the offset that follows them."""

    def add(self, key: bytes | None, value: bytes | None, headers: Headers = None) -> None:
        waiting = self._waiting
        if waiting and waiting[-1].builder.append(timestamp=None, key=key, value=value, headers=headers):
            return
        if self._failure:
            raise self._failure
        waiting.append(batch := _Batch(self._producer.create_batch(), asyncio.get_running_loop().create_future()))
        batch.builder.append(timestamp=None, key=key, value=value, headers=headers)
        self.last = batch.stored
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send())

    async def room(self) -> None:
        if len(self._waiting) > _MOST_BATCHES:
            await asyncio.shield(self._waiting[-_MOST_BATCHES].stored)

    async def _send(self) -> None:
        while self._waiting:
            builder, stored = self._waiting.popleft()
            try:
                if self._failure:
                    raise self._failure
                first = await (await self._producer.send_batch(builder, self._topic, partition=self._partition))
                stored.set_result(first.offset + builder.record_count())
            except Exception as error:
                self._failure = error
                stored.set_exception(error)


class Publisher:
    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self._lanes: dict[str, list[Lane]] = {}

    async def lanes(self, topic: str, at_least: int = 0) -> list[Lane]:
        """Returns one for each partition, once all have room."""
        lanes = self._lanes.setdefault(topic, [])
        count = max(len(await self._producer.partitions_for(topic)), at_least)
        lanes += [Lane(self._producer, topic, number) for number in range(len(lanes), count)]
        for lane in lanes:
            await lane.room()
        return lanes

    def unconfirmed(self) -> list[asyncio.Future[int]]:
        """Returns what to wait for, to know that the broker has every record so far."""
        return [lane.last for lanes in self._lanes.values() for lane in lanes if lane.last]
