"""Reads outside the group: changelogs, to restore them, and the notices."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition

from blockmark_stream.broker.connection import Broker
from blockmark_stream.runners.kafka.notices import Notices

_RECORDS_AT_ONCE = 10_000


def new_consumer(broker: Broker) -> Any:
    ours = {"isolation_level": "read_committed", "auto_offset_reset": "earliest", "enable_auto_commit": False}
    return AIOKafkaConsumer(**broker.settings(AIOKafkaConsumer, **ours, fetch_max_wait_ms=200))


async def read_between(
    consumer: Any, starts: Mapping[TopicPartition, int], ends: Mapping[TopicPartition, int]
) -> AsyncIterator[tuple[TopicPartition, list[Any], int]]:
    """Yields some records of an assigned partition, and the offset that follows them.

    It goes by the consumer's position, since compaction may have removed the last record.
    """
    positions = {tp: start for tp, start in starts.items() if start < ends[tp]}
    consumer.pause(*(starts.keys() - positions.keys()))
    for tp, start in positions.items():
        consumer.seek(tp, start)
    while positions:
        fetched = await consumer.getmany(*positions, timeout_ms=200, max_records=_RECORDS_AT_ONCE)
        for tp, before in list(positions.items()):
            positions[tp] = await consumer.position(tp)
            if positions[tp] > before:
                yield tp, fetched.get(tp, []), positions[tp]
            if positions[tp] >= ends[tp]:
                consumer.pause(tp)
                del positions[tp]


async def follow_notices(broker: Broker, notices: Notices, caught_up: asyncio.Event) -> None:
    tp = TopicPartition(broker.topic("notices"), 0)
    async with new_consumer(broker) as consumer:
        consumer.assign([tp])
        end = (await consumer.end_offsets([tp]))[tp]
        consumer.seek(tp, notices.next_offset)
        while True:
            if await consumer.position(tp) >= end:
                caught_up.set()
            for record in (await consumer.getmany(timeout_ms=200)).get(tp, ()):
                notices.read(record)
