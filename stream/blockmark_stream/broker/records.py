"""Turns Kafka records into events, and events into records."""

import codecs
import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from blockmark import InputError
from blockmark_stream.authors import AuthorPost
from blockmark_stream.events import MAX_ID_LENGTH, Batch, Event, Fields, Rejection

# An event's place in the log is its record's offset, then its own place in the record.
INDEX_BITS = 23
# On a watermarked update: [topic, partition, first place, last place] of the events that it came from.
SOURCE_HEADER = "blockmark-source"
# A processor's cost is mostly per record, and a record of this size still takes it only milliseconds.
PACKED_BYTES = 1 << 16

_FORMATS = {
    b"\0": "Schema Registry Avro or Protobuf",
    b"Obj\x01": "Avro",
    b"\xc3\x01": "Avro",
    b"\x1f\x8b": "gzip (let the producer compress instead)",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    b"<": "XML",
}
_SCHEMA_HEADER = 5
_decode_post = msgspec.json.Decoder(AuthorPost).decode


def origin_of(record: Any) -> str:
    return f"{record.topic}:{record.partition}:{record.offset}"


def json_of(value: bytes) -> bytes:
    """A record's JSON. Raises InputError, with the format's name, if it is something else."""
    if value[:1] in (b"{", b"["):
        return value
    if value[:1] == b"\0" and value[_SCHEMA_HEADER : _SCHEMA_HEADER + 2] in (b'{"', b"[{"):
        return value[_SCHEMA_HEADER:]  # Schema Registry's framing of JSON
    stripped = value.removeprefix(codecs.BOM_UTF8).lstrip()
    if stripped[:1] in (b"{", b"["):
        return stripped
    name = next((name for start, name in _FORMATS.items() if value.startswith(start)), None)
    if name is None:
        readable = value[:200].decode(errors="ignore").replace("\n", "").isprintable() and value[:1] < b"\x80"
        name = "plain text" if readable else "a binary format, such as Protobuf, Avro or MessagePack"
    raise InputError("unsupported_format", f"the record looks like {name}; only JSON can be read")


def read_records(records: Iterable[Any], fields: Fields) -> Batch:
    batch: Batch = []
    now = time.time()
    for record in records:
        # A producer's clock that runs ahead must not close every other stream.
        when = min(record.timestamp / 1000, now)
        for index, item in enumerate(_items(record, fields), record.offset << INDEX_BITS):
            if type(item) is Event:
                item.time, item.offset = when, index
                if (item.seq is not None or item.deleted) and not _is_keyed_by(record.key, item.id):
                    message = "a record with pieces or a deletion must have their stream's id as its key"
                    item = Rejection("wrong_key", message, item.origin, item.id)
            batch.append(item)
    return batch


def read_posts(records: Iterable[Any]) -> list[AuthorPost]:
    """Only processors write the authors topic. Anything else on it is passed over."""
    posts = []
    for record in records:
        with contextlib.suppress(ValueError, TypeError):
            post = _decode_post(record.value)
            post.time, post.offset = record.timestamp / 1000, record.offset << INDEX_BITS
            posts.append(post)
    return posts


def _items(record: Any, fields: Fields) -> Batch:
    origin = origin_of(record)
    if record.value is None and record.key and len(record.key) <= MAX_ID_LENGTH:  # Kafka's own way to delete
        return [Event(record.key.decode(errors="replace"), "", origin, deleted=True)]
    try:
        return fields.parse(json_of(record.value or b""), origin)
    except InputError as error:
        return [Rejection(error.code, error.message, origin)]


def _is_keyed_by(key: bytes | None, stream_id: str) -> bool:
    """Any partitioner sends equal keys to one partition. A producer may write its keys as JSON."""
    return key == stream_id.encode() or key == msgspec.json.encode(stream_id)


def pack(events: Iterable[tuple[Event, bytes]]) -> Iterator[tuple[bytes | None, bytes]]:
    """Keys and values for events with their JSON. Whole posts share records, as do one stream's pieces."""
    by_key: dict[bytes | None, list[bytes]] = {}
    for event, encoded in events:
        # All that touches a stream's state must reach its partition.
        keyed = event.seq is not None or event.deleted or (event.revision and event.id)
        by_key.setdefault(event.id.encode() if keyed else None, []).append(encoded)
    for key, items in by_key.items():
        groups: list[list[bytes]] = [[]]
        size = 0
        for item in items:
            if size and size + len(item) > PACKED_BYTES:
                groups.append([])
                size = 0
            groups[-1].append(item)
            size += len(item)
        for group in groups:
            yield key, group[0] if len(group) == 1 else b"[%b]" % b",".join(group)
