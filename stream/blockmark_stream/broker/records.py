"""Turns Kafka records into events, and events into records."""

import codecs
import contextlib
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec

from blockmark import InputError
from blockmark_stream.records.events import AuthorPost, Content, Deletion, Event, Rejection
from blockmark_stream.records.fields import Fields
from blockmark_stream.records.json_values import decode_record, lookup, read_name
from blockmark_stream.records.subjects import Subject
from blockmark_stream.records.updates import Alert, Erasure, Published, Update, encode, from_json

# An event's place in the log is its record's offset, then its own place in the record.
INDEX_BITS = 23
# On a watermarked update: [topic, partition, first place, last place] of the events that it came from.
_SOURCE_HEADER = "blockmark-source"
_AUTHOR_HEADER, _STAMP_HEADER, _STAMP = "blockmark-author", "blockmark-stamp", struct.Struct(">d")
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


def origin_of(record: Any) -> str:
    return f"{record.topic}:{record.partition}:{record.offset}"


def json_of(value: bytes) -> bytes:
    """Returns a record's JSON. Raises InputError, with the format's name, if it is something else."""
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


def read_events(record: Any, fields: Fields, now: float) -> list[Event | Rejection]:
    """Returns the events of one record of a source topic, each with its time and its place in the log."""
    origin = origin_of(record)
    try:
        if record.value is None:  # Kafka's own way to delete
            items: list[Event | Rejection] = [Event(name_in_key(record.key, fields), "", origin, deleted=True)]
        else:
            items = fields.parse(json_of(record.value), origin)
    except InputError as error:
        return [Rejection.of(error, origin)]
    # A timestamp far in the future would stop the partition's clock until then.
    stamp = min(record.timestamp / 1000, now)
    for index, item in enumerate(items):
        if type(item) is Event:
            item.time, item.offset = stamp, (record.offset << INDEX_BITS) + index
            if (item.seq is not None or item.deleted) and item.name and not _is_keyed_by(record.key, item.name, fields):
                message = "a record with pieces or a deletion must have their stream's id as its key"
                items[index] = Rejection("wrong_key", message, item.origin, item.name)
    return items


class PoolRecord(msgspec.Struct, array_like=True):
    """A record of the authors topic. Each group has pools of its own."""

    group: str
    source: str
    """The partition that its posts' events came from."""
    posts: Sequence[AuthorPost | Deletion]


class Moved(msgspec.Struct, array_like=True):
    """A record of pieces that are passed on to another partition."""

    pieces: Sequence[Event]
    deletions: Sequence[Deletion]

    @classmethod
    def of(cls, records: Sequence[Event | Deletion]) -> Moved:
        pieces = [record for record in records if isinstance(record, Event)]
        return cls(pieces, [record for record in records if isinstance(record, Deletion)])


class _Format1Post(msgspec.Struct):
    author: str
    content: Content | None


_decode_pool_record = msgspec.msgpack.Decoder(PoolRecord).decode
_encode_internal = msgspec.msgpack.Encoder().encode


def pack_internal[T](items: Sequence[T], wrap: Callable[[Sequence[T]], PoolRecord | Moved]) -> Iterator[bytes]:
    """Yields the values of as few records as keep each one small."""
    value = _encode_internal(wrap(items)) if items else b""
    if len(value) > PACKED_BYTES and len(items) > 1:
        for part in itertools.batched(items, max(len(items) * PACKED_BYTES // len(value) * 3 // 4, 1), strict=False):
            yield from pack_internal(part, wrap)
    elif value:
        yield value


def read_posts(record: Any, group: str) -> PoolRecord:
    """Only processors write the authors topic. Anything else on it is passed over, as are other groups' records."""
    own, stamp = PoolRecord(group, "", []), record.timestamp / 1000
    with contextlib.suppress(ValueError, TypeError):
        if record.value[:1] == b"{":
            old = msgspec.json.decode(record.value, type=_Format1Post)
            erasure = Deletion(Subject("author", old.author), stamp, is_notice=True)
            own.posts = [erasure if old.content is None else AuthorPost(old.author, old.content, stamp=stamp)]
        elif (found := _decode_pool_record(record.value)).group == group:
            own = found
    for offset, post in enumerate(own.posts, record.offset << INDEX_BITS):
        post.time, post.offset = stamp, offset
    return own


def read_moved(record: Any) -> list[Event | Deletion]:
    with contextlib.suppress(ValueError, TypeError):
        moved = msgspec.msgpack.decode(record.value, type=Moved)
        return [*moved.pieces, *moved.deletions]
    return []


def headers_of(record: Update | Erasure, topic: str, partition: int) -> list[tuple[str, bytes]]:
    """Returns what a follower needs beside the JSON. It was made from events of this source partition."""
    headers = [(_STAMP_HEADER, _STAMP.pack(record.stamp))]
    if isinstance(record, Update):
        if record.author:
            headers.append((_AUTHOR_HEADER, record.author.encode()))
        if source := record.source:
            headers.append((_SOURCE_HEADER, encode((topic, partition, source.first_offset, source.last_offset))))
    return headers


def read_published(record: Any) -> tuple[Published, str | None]:
    """Returns a record of the updates or alerts, and where its text is. Raises ValueError if it is not ours."""
    published, headers = from_json(record.value), dict(record.headers)
    own = published.update if isinstance(published, Alert) else published
    stamp = headers.get(_STAMP_HEADER, b"")
    own.stamp = _STAMP.unpack(stamp)[0] if len(stamp) == _STAMP.size else record.timestamp / 1000
    if isinstance(own, Update) and _AUTHOR_HEADER in headers:
        own.author = headers[_AUTHOR_HEADER].decode()
    return published, headers[_SOURCE_HEADER].decode() if _SOURCE_HEADER in headers else None


def name_in_key(key: bytes | None, fields: Fields) -> str:
    """Returns the post that a record's key names: as plain text, or as JSON, bare or in Schema Registry's framing.

    Raises InputError if that is not certain, since a guess could erase the wrong post.
    """
    key = key or b""
    value: Any = None
    with contextlib.suppress(InputError, UnicodeDecodeError):
        if key.startswith(b"\0"):
            value = decode_record(key[_SCHEMA_HEADER:])
        elif key[:1] >= b" ":  # binary formats begin with a length
            value = key.decode()
            if key.startswith((b'"', b"{", b"[")):
                value = decode_record(key)
    if type(value) is dict:
        # Kafka Connect wraps a key with its schema. A key's fields are seldom nested as the value's are.
        value = value["payload"] if value.keys() == {"schema", "payload"} else value
    if type(value) is dict:
        nested = lookup(value, fields.id)
        value = value.get(fields.id.rpartition(".")[2]) if nested is None else nested
    if name := read_name(value, "key"):
        return name
    message = f"a record with no value deletes the id in its key, which must be text, or JSON with {fields.id!r}"
    raise InputError("wrong_key", message)


def _is_keyed_by(key: bytes | None, name: str, fields: Fields) -> bool:
    """Any partitioner sends equal keys to one partition, in whichever way they spell the name."""
    try:
        return key == name.encode() or name_in_key(key, fields) == name
    except InputError:
        return False


def pack(events: Iterable[tuple[Event, bytes]]) -> Iterator[tuple[bytes | None, bytes]]:
    """Yields keys and values for events with their JSON. Whole posts share records, as do one stream's pieces."""
    by_key: dict[bytes | None, list[bytes]] = {}
    for event, encoded in events:
        # All that touches a stream's state must reach its partition.
        keyed = event.concerns_a_stream and event.name
        by_key.setdefault(event.name.encode() if keyed else None, []).append(encoded)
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
