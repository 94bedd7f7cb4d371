"""Sends events to Kafka, keyed and batched as the processors need them."""

import contextlib
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import msgspec
from kafka import KafkaProducer
from kafka.errors import KafkaError, MessageSizeTooLargeError, RecordListTooLargeError

from blockmark import InputError
from blockmark_stream.broker.connection import Broker, BrokerError
from blockmark_stream.broker.records import PACKED_BYTES, pack
from blockmark_stream.broker.topics import MAX_MESSAGE_BYTES
from blockmark_stream.records.events import MAX_RECORD_BYTES, Event
from blockmark_stream.records.fields import Fields

_BATCH_BYTES = 2 * PACKED_BYTES
# Event Hubs hangs up on a request of a mebibyte.
_REQUEST_BYTES = 1_000_000
_TOO_LARGE = (MessageSizeTooLargeError, RecordListTooLargeError)


class TooLargeError(InputError):
    """The broker refused some events for their size. The others were sent."""

    def __init__(self, reasons: Mapping[int, str]) -> None:
        super().__init__("too_large", "; ".join(f"event {index}: {reason}" for index, reason in reasons.items()))
        self.reasons = reasons
        """By each refused event's place among those given to `send`."""


class Producer:
    """`send` returns at once, unless an event is larger than 128 KiB.

    `flush`, or leaving the `with` block, waits for the broker and raises if it failed.
    """

    def __init__(self, broker: Broker | str, topic: str | None = None) -> None:
        self._broker = Broker(broker) if isinstance(broker, str) else broker
        self._topic = topic or self._broker.topic("events")
        self._fields = Fields()
        self._failure: Exception | None = None
        self._client = self._connect(_REQUEST_BYTES)
        self._large_client: Any = None
        self._large_lock = threading.Lock()

    def _connect(self, request_bytes: int) -> Any:
        return self._broker.connect(
            KafkaProducer, max_request_size=request_bytes, batch_size=_BATCH_BYTES, allow_auto_create_topics=False
        )

    def send(self, events: Iterable[Mapping[str, Any]]) -> None:
        """Whole posts share records, as do one stream's pieces. If one is bad, raises InputError and sends none.

        If the broker finds some too large, sends the others and raises TooLargeError.
        """
        checked = []
        for index, record in enumerate(events):
            event = self._fields.event(dict(record), "")
            if not isinstance(event, Event):
                raise InputError(event.code, f"event {index}: {event.message}")
            checked.append((event, _encode(record, index)))
        reasons: dict[int, str] = {}
        for key, value in pack(checked):
            try:
                self.send_record(value, key)
            except InputError as error:
                # An event of that size has a record to itself.
                reasons |= {index: error.message for index, (_, encoded) in enumerate(checked) if encoded is value}
        if reasons:
            raise TooLargeError(reasons)

    def stream(self, stream_id: str, **fields: Any) -> StreamWriter:
        """`fields`, such as `revision` and `author`, go into every piece."""
        return StreamWriter(self, {"id": stream_id, **fields})

    def send_record(self, value: bytes, key: bytes | None, topic: str | None = None) -> None:
        """Raises InputError if the broker finds the record too large."""
        topic = topic or self._topic
        with self._broker.explaining("send to"):
            if len(value) <= _BATCH_BYTES:
                self._client.send(topic, value, key).add_errback(self._fail)
            else:
                with self._large_lock:
                    self._send_large(value, key, topic)

    def _send_large(self, value: bytes, key: bytes | None, topic: str) -> None:
        """Uses a client of its own, because after one refusal kafka-python fails every record that it is given."""
        self._client.flush()  # keeps a stream's pieces in order
        self._large_client = self._large_client or self._connect(MAX_MESSAGE_BYTES)
        size = f"its {len(value)} bytes"
        try:
            sent = self._large_client.send(topic, value, key)
        except MessageSizeTooLargeError:
            raise InputError("too_large", f"{size} exceed the client setting max.request.size") from None
        try:
            sent.get()
        except KafkaError as error:
            self._large_client.close()
            self._large_client = None
            if not isinstance(error, _TOO_LARGE):
                raise
            remedy = "raise the topic's max.message.bytes, or send the text in pieces"
            raise InputError("too_large", f"{size} exceed the broker's limit for {topic}; {remedy}") from None

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error

    def flush(self) -> None:
        with self._broker.explaining("send to"):
            self._client.flush()
            failure, self._failure = self._failure, None
            if isinstance(failure, _TOO_LARGE):
                raise BrokerError(
                    f"the broker refused a record of at most {_BATCH_BYTES} bytes as too large, and later records "
                    "were not sent; raise the topic's max.message.bytes to 1000000 or more"
                )
            if failure:
                raise failure

    def close(self) -> None:
        if self._large_client:
            self._large_client.close()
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
