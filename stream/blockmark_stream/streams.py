"""The states of the streams of one source, such as a file or a Kafka partition."""

import hashlib
from collections import OrderedDict
from typing import Literal

import msgspec

from blockmark import ConfigError
from blockmark.progress import Progress
from blockmark_stream.events import MAX_ID_LENGTH
from blockmark_stream.ordering import Order

STATE_FORMAT = 1
# Issued lists are stored beside the streams, under names that are too long for an id, and that sort first.
_LIST_PREFIX = "\x01" * MAX_ID_LENGTH


class StreamState(msgspec.Struct, array_like=True):
    format: Literal[1] = 1
    time: float = 0.0
    """When it last got a piece, or was closed."""
    offset: int = -1
    """The last event of a replayable log that this state accounts for."""
    revision: int = 0
    progress: Progress | None = None
    """None once the stream is closed."""
    order: Order = msgspec.field(default_factory=Order)
    checksum: int = 0
    opening: int | None = None
    """The checksum of the first piece, which tells apart streams that reuse an id."""
    alerted: bool = False
    erased: bool = False
    passed: tuple[bytes | None, ...] = ()
    first_offset: int = -1
    author: str | None = None
    head: str | list[int] = ""
    """Its start, kept for its author's pool until it ends."""
    updates: int = 0


class _Head(msgspec.Struct, array_like=True):
    format: int
    time: float
    offset: int


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(StreamState).decode
_decode_head = msgspec.msgpack.Decoder(_Head).decode


class Streams:
    """Open and closed streams, each from the longest idle to the most recent.

    Closed ones far outnumber the open, and are seldom touched, so they stay in their stored form.
    """

    def __init__(self) -> None:
        self.open: OrderedDict[str, StreamState] = OrderedDict()
        self.closed: OrderedDict[str, bytes] = OrderedDict()
        self._digests: dict[bytes, bytes] = {}
        """Of the issued lists that streams opened with. A stored stream holds only the digest."""
        self._lists: dict[bytes, bytes] = {}
        self._held: dict[str, int] = {}
        self.held_bytes = 0
        """What senders have made the open streams hold: waiting pieces and passed fields."""
        self.clock = 0.0
        """The source's own time, so that working through a backlog closes no live stream."""

    def __len__(self) -> int:
        return len(self.open) + len(self.closed)

    def __contains__(self, stream_id: str) -> bool:
        return stream_id in self.open or stream_id in self.closed

    def get(self, stream_id: str) -> StreamState | None:
        return _decode(self.closed[stream_id]) if stream_id in self.closed else self.open.get(stream_id)

    def put(self, stream_id: str, state: StreamState) -> None:
        self.remove(stream_id)
        if state.progress:
            self.open[stream_id] = state
            if state.order.early or state.passed:
                self._held[stream_id] = state.order.waiting_bytes + sum(len(value or b"") for value in state.passed)
                self.held_bytes += self._held[stream_id]
        else:
            self.closed[stream_id] = _encode(state)

    def remove(self, stream_id: str) -> None:
        self.open.pop(stream_id, None)
        self.closed.pop(stream_id, None)
        self.held_bytes -= self._held.pop(stream_id, 0)

    def closed_at(self, stream_id: str) -> float:
        return _decode_head(self.closed[stream_id]).time

    def share_list(self, progress: Progress) -> list[str]:
        """Takes note of a stream's issued list. Returns the names under which lists are to be stored or removed."""
        if not progress.searched or progress.searched in self._digests:
            return []
        used = {state.progress.searched for state in self.open.values() if state.progress} | {progress.searched}
        old = self._lists.keys()
        self._digests = {ids: self._digests.get(ids) or _digest(ids) for ids in used if ids}
        self._lists = {digest: ids for ids, digest in self._digests.items()}
        return [_LIST_PREFIX + digest.decode() for digest in old ^ self._lists.keys()]

    def stored(self, stream_id: str) -> bytes | None:
        """What to store for a stream or a list, or None to remove it. Store them in the order of their names."""
        if digest := _list_named(stream_id):
            return self._lists.get(digest)
        state = self.open.get(stream_id)
        if state and state.progress and state.progress.searched:
            replace = msgspec.structs.replace
            state = replace(state, progress=replace(state.progress, searched=self._digests[state.progress.searched]))
        return _encode(state) if state else self.closed.get(stream_id)

    def restore(self, stream_id: str, stored: bytes | None) -> None:
        """Takes back what `stored` gave. Call `resume` after the last one."""
        if digest := _list_named(stream_id):
            self._digests.pop(self._lists.pop(digest, b""), None)
            if stored:
                self._lists[digest], self._digests[stored] = stored, digest
            return
        if stored is None:
            self.remove(stream_id)
            return
        try:
            self.put(stream_id, _decode(stored))
        except msgspec.DecodeError as error:
            raise ConfigError(f"stored stream state is not in format {STATE_FORMAT}: {error}") from None

    def resume(self, clock: float, log_end: int | None = None) -> None:
        """A state beyond `log_end` was made from a log that has since been replaced, and forgets its place."""
        self.clock = clock
        for opened in self.open.values():
            if opened.progress:
                opened.progress.searched = self._lists.get(opened.progress.searched, opened.progress.searched)
        heads = {name: _decode_head(stored) for name, stored in self.closed.items()} | dict(self.open)
        for name, head in sorted(heads.items(), key=lambda item: (item[1].time, item[1].offset)):
            if log_end is not None and head.offset >= log_end and (state := self.get(name)):
                state.offset = -1
                self.put(name, state)
            (self.open if name in self.open else self.closed).move_to_end(name)


def _digest(ids: bytes) -> bytes:
    return hashlib.sha256(ids).hexdigest()[:32].encode()


def _list_named(name: str) -> bytes:
    return name[MAX_ID_LENGTH:].encode() if name.startswith(_LIST_PREFIX) else b""
