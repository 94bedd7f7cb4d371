"""Reads a whole topic, outside any group."""

import contextlib
from collections.abc import Iterator
from typing import Any

from kafka import KafkaConsumer, TopicPartition

from blockmark_stream.broker.connection import Broker
from blockmark_stream.broker.topics import ensure_topics


def follow(broker: Broker, topic: str, *, latest: bool = False, to_end: bool = False) -> Iterator[list[Any]]:
    """Batches of records, some of them empty. With `to_end`, only those that are there now."""
    partitions = [TopicPartition(topic, number) for number in range(ensure_topics(broker, [], sources=[topic])[topic])]
    consumer = broker.connect(
        KafkaConsumer,
        enable_auto_commit=False,
        auto_offset_reset="latest" if latest else "earliest",
        isolation_level="read_committed",
        allow_auto_create_topics=False,
        max_poll_records=5000,
    )
    with contextlib.closing(consumer), broker.explaining("read from"):
        consumer.assign(partitions)
        ends = consumer.end_offsets(partitions)
        while not to_end or any(consumer.position(partition) < end for partition, end in ends.items()):
            yield [record for records in consumer.poll(200).values() for record in records]
