"""Sends events to Kafka, keyed and batched as the processors need them."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import msgspec
from kafka import KafkaProducer

from blockmark import InputError
from blockmark_stream.broker.connection import Broker
from blockmark_stream.broker.records import PACKED_BYTES, pack
from blockmark_stream.broker.topics import MAX_MESSAGE_BYTES
from blockmark_stream.records.events import MAX_RECORD_BYTES, Event
from blockmark_stream.records.fields import Fields


class Producer:
    """`send` returns at once. `flush`, or leaving the `with` block, waits for the broker and raises if it failed."""

    def __init__(self, broker: Broker | str, topic: str | None = None) -> None:
        self._broker = Broker(broker) if isinstance(broker, str) else broker
        self._topic = topic or self._broker.topic("events")
        self._fields = Fields()
        self._failure: Exception | None = None
        self._client = self._broker.connect(
            KafkaProducer,
            max_request_size=MAX_MESSAGE_BYTES,
            batch_size=2 * PACKED_BYTES,
            compression_type="lz4",
            allow_auto_create_topics=False,
        )

    def send(self, events: Iterable[Mapping[str, Any]]) -> None:
        """Whole posts share records, as do one stream's pieces. If one is bad, raises InputError and sends none."""
        checked = []
        for index, record in enumerate(events):
            event = self._fields.event(dict(record), "")
            if not isinstance(event, Event):
                raise InputError(event.code, f"event {index}: {event.message}")
            checked.append((event, _encode(record, index)))
        for key, value in pack(checked):
            self.send_record(value, key)

    def stream(self, stream_id: str, **fields: Any) -> StreamWriter:
        """`fields`, such as `revision` and `author`, go into every piece."""
        return StreamWriter(self, {"id": stream_id, **fields})

    def send_record(self, value: bytes, key: bytes | None, topic: str | None = None) -> None:
        with self._broker.explaining("send to"):
            self._client.send(topic or self._topic, value, key).add_errback(self._fail)

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error

    def flush(self) -> None:
        with self._broker.explaining("send to"):
            self._client.flush()
            failure, self._failure = self._failure, None
            if failure:
                raise failure

    def close(self) -> None:
        with contextlib.closing(self._client):
            self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _encode(record: Mapping[str, Any], index: int) -> bytes:
    try:
        encoded = msgspec.json.encode(record)
    except (TypeError, ValueError) as error:
        raise InputError("bad_record", f"event {index} cannot be written as JSON: {type(error).__name__}") from None
    if len(encoded) > MAX_RECORD_BYTES - 2:
        raise InputError("too_large", f"event {index} exceeds the limit of {MAX_RECORD_BYTES} bytes")
    return encoded


class StreamWriter:
    """Numbers the pieces of one stream."""

    def __init__(self, producer: Producer, fields: Mapping[str, Any]) -> None:
        self._producer, self._fields = producer, fields
        self._seq = 0

    def write(self, piece: str | Sequence[int], *, final: bool = False) -> None:
        content = {"text": piece} if isinstance(piece, str) else {"tokens": list(piece)}
        self._producer.send([{**self._fields, **content, "seq": self._seq, "final": final}])
        self._seq += 1

    def close(self) -> None:
        self.write("", final=True)
