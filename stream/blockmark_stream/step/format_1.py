"""Reads the states that were stored in format 1, as the fields of today's."""

import math
from typing import Any

import msgspec

from blockmark import Result
from blockmark.progress import Progress, Tape, Track
from blockmark.schemes.pooling.records import Pool
from blockmark_stream.step.ordering import Order

_LIST_PREFIX = "\x01" * 1024


class _Progress(msgspec.Struct, array_like=True):
    tracks: dict[str, Track | None]
    tapes: dict[str, Tape]
    list_digest: bytes
    is_text: bool | None


class _Stream(msgspec.Struct, array_like=True):
    format: int
    time: float
    offset: int
    revision: int
    progress: _Progress | None
    order: Order
    checksum: int
    opening: int | None
    alerted: bool
    erased: bool
    passed: tuple[bytes | None, ...]
    first_offset: int
    author: str | None
    head: str | list[int]
    updates: int


class _Author(msgspec.Struct, array_like=True):
    format: int
    time: float
    offset: int
    evidence: bytes
    posts: int
    latest: Result | None
    recent: list[int]
    opening: int | None
    alerted: bool


def list_digest_in(name: str) -> str:
    """Issued lists were stored among the streams, under names too long for a post. Returns "" for any other name."""
    return name.removeprefix(_LIST_PREFIX) if name.startswith(_LIST_PREFIX) else ""


def stream_fields(data: bytes) -> dict[str, Any]:
    old = msgspec.msgpack.decode(data, type=_Stream)
    fields = _fields_of(old, without=("format", "alerted"))
    if old.progress:
        tracks = {key_id: track for key_id, track in old.progress.tracks.items() if track}
        for track in tracks.values():
            track.list_digest = old.progress.list_digest.decode()
        fields["progress"] = Progress(old.progress.tracks, old.progress.tapes, old.progress.is_text)
        if old.alerted and tracks:
            fields["alerted_keys"] = (max(tracks, key=lambda key_id: tracks[key_id].reading.evidence),)
    return fields


def author_fields(data: bytes) -> dict[str, Any]:
    old = msgspec.msgpack.decode(data, type=_Author)
    fields = _fields_of(old, without=("format", "alerted", "latest", "evidence", "recent"))
    fields |= {"format_1_pool": old.evidence, "updates": old.posts, "logged": math.inf}
    if old.latest:
        fields["pool"] = Pool(old.posts, old.latest.tokens)
        fields["alerted_keys"] = (old.latest.key_id,) if old.latest.key_id else ()
    return fields


def _fields_of(old: msgspec.Struct, without: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in msgspec.structs.asdict(old).items() if name not in without}
