"""The stored form of each kind of state. A later version may append fields that have defaults."""

from typing import Literal, TypeVar

import msgspec

from blockmark import ConfigError, Result
from blockmark.progress import Progress
from blockmark.result import UNREAD
from blockmark_stream.records.events import Content, Passed
from blockmark_stream.step import format_1
from blockmark_stream.step.ordering import Order

FORMAT = 2


class State(msgspec.Struct, array_like=True):
    """What every subject's state begins with."""

    format: Literal[2] = 2
    time: float = 0.0
    """When it last changed, by its source's clock."""
    offset: int = -1
    """The last record of a replayable log that it accounts for."""
    opening: int | None = None
    """The checksum of the first piece or post. It tells apart subjects that reuse a name."""
    alerted_keys: tuple[str, ...] = ()
    """The key ids under which it has raised an alert."""

    def accounts_for(self, offset: int) -> bool:
        """Whether the record at this offset is being replayed."""
        return 0 <= offset <= self.offset


class StreamState(State, array_like=True):
    revision: int = 0
    progress: Progress | None = None
    """None once the stream is closed."""
    order: Order = msgspec.field(default_factory=Order)
    checksum: int = 0
    erased: bool = False
    passed: Passed = ()
    first_offset: int = -1
    author: str | None = None
    head: Content = ""
    """Its start, kept for its author's pool or a second look until it ends."""
    updates: int = 0


class AuthorState(State, array_like=True):
    evidence: bytes = b""
    posts: int = 0
    tokens: int = 0
    recent: list[int] = []
    """The checksums of the latest posts, to pass over repeats."""


class Doubt(State, array_like=True):
    """A finished post that waits for a second look. Most fields are those of its final update."""

    head: Content = ""
    """As much of its start as the second look reads."""
    result: Result = UNREAD
    update_id: str = ""
    update_seq: int = 0
    revision: int = 0
    missing_pieces: int = 0
    incomplete: bool = False
    passed: dict[str, bytes | None] = {}
    first_offset: int = -1
    alert_id: str = ""
    """That which the first look would have given its alert."""


class _Version(msgspec.Struct, array_like=True):
    format: int


S = TypeVar("S", bound=State)
encode_state = msgspec.msgpack.Encoder().encode
_FROM_FORMAT_1 = {StreamState: format_1.stream_fields, AuthorState: format_1.author_fields}


def decode_state(data: bytes, kind: type[S]) -> S:
    """Reads a state that this or any earlier version stored."""
    try:
        version = msgspec.msgpack.decode(data, type=_Version).format
        if version > FORMAT:
            raise ConfigError(f"a stored state has format {version} and this version reads {FORMAT}; upgrade Blockmark")
        if version == 1:
            return kind(**_FROM_FORMAT_1[kind](data))
        return msgspec.msgpack.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise ConfigError(f"a stored state is damaged, or is not Blockmark's: {error}") from None
