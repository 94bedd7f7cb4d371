"""The stored form of each kind of state. A later version may append fields that have defaults."""

from typing import Literal

import msgspec

from blockmark import ConfigError, Result
from blockmark.excerpt import Excerpt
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
    excerpt: Excerpt | None = None
    """Its latest text, kept for the ledger until it ends."""


class AuthorState(State, array_like=True):
    evidence: bytes = b""
    posts: int = 0
    tokens: int = 0
    recent: list[int] = []
    """The checksums of the latest posts, to pass over repeats."""


class FollowUp(State, array_like=True):
    """A finished post that waits for a second look or its receipt. Most fields are those of its last update."""

    excerpt: Excerpt = msgspec.field(default_factory=Excerpt)
    """What the second look reads, or what is compared with a receipt."""
    result: Result = UNREAD
    update_id: str = ""
    """Both are without what the ledger adds."""
    update_seq: int = 0
    revision: int = 0
    missing_pieces: int = 0
    incomplete: bool = False
    passed: dict[str, bytes | None] = {}
    first_offset: int = -1
    alert_id: str = ""
    """That of its alert, raised or not."""
    answers: int = 0
    """How often the ledger has been asked about it, and has answered."""
    due: float = 0.0
    """When to ask again, by the wall clock."""
    published: str | None = None
    """The id of its last update, unless that one's receipt was pending."""


class _Version(msgspec.Struct, array_like=True):
    format: int


encode_state = msgspec.msgpack.Encoder().encode
_FROM_FORMAT_1 = {StreamState: format_1.stream_fields, AuthorState: format_1.author_fields}


def decode_state[S: State](data: bytes, kind: type[S]) -> S:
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
