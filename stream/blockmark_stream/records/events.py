"""The records that the step takes, and their limits."""

from collections.abc import Sequence

import msgspec

from blockmark import InputError
from blockmark.errors import ErrorCode
from blockmark.schemes.pooling.records import Post
from blockmark_stream.records.subjects import Subject

MAX_RECORD_BYTES = 1 << 24
MAX_EVENTS = 200_000
# In characters or tokens. Each block of a piece gets an update.
MAX_PIECE = 1 << 20
MAX_NAME_LENGTH = 1024
MAX_PASSED_BYTES = 1 << 16
MAX_SEQ = 1 << 31
# JavaScript, and so the readers of updates, cannot tell larger whole numbers apart.
MAX_REVISION = 1 << 53

Content = str | list[int]
# The JSON of each field that is copied from an event into its updates, or None where the event lacks it.
Passed = tuple[bytes | None, ...]


class Event(msgspec.Struct, gc=False):
    """A whole post if `seq` is None, or else one piece of a stream."""

    name: str
    """The post's name, which users call its `id`. It is empty if the event deletes an author."""
    content: Content
    origin: str
    passed: Passed = ()
    seq: int | None = None
    final: bool = False
    revision: int = 0
    deleted: bool = False
    time: float = 0.0
    """The timestamp of its record in a log, in seconds."""
    offset: int = -1
    """Its place in a log that may be replayed."""
    author: str | None = None

    @property
    def deletes_author(self) -> bool:
        return self.deleted and not self.name

    @property
    def concerns_a_stream(self) -> bool:
        """Whether it needs the state that is kept under its name. Most whole posts can be scored anywhere."""
        return self.seq is not None or self.deleted or self.revision > 0


class AuthorPost(msgspec.Struct, array_like=True, tag=0, gc=False):
    """A finished post on its way to its author's pool. It is sketched before it leaves the step, and loses its text."""

    author: str
    content: Content
    name: str = ""
    revision: int = 0
    stamp: float = 0.0
    """The `time` of its event,"""
    place: int = -1
    """and that event's `offset`, unless the post has ended by falling silent."""
    sketched: Post | None = None
    time: float = 0.0
    offset: int = -1
    """As an event's, in the log that brings it to the pool."""


class Deletion(msgspec.Struct, array_like=True, tag=1, gc=False):
    """The deletion of a post or an author, on its way to states that its event did not reach. See AuthorPost."""

    subject: Subject
    stamp: float = 0.0
    place: int = -1
    is_notice: bool = False
    """Whether every partition is given it. It has then been announced already, and goes no further."""
    time: float = 0.0
    offset: int = -1


class Rejection(msgspec.Struct, gc=False):
    """Why a record was not used. It never holds the record's text."""

    code: ErrorCode
    message: str
    origin: str
    name: str | None = msgspec.field(default=None, name="id")

    @classmethod
    def of(cls, error: InputError, origin: str, name: str | None = None) -> Rejection:
        return cls(error.code, error.message, origin, name)


Record = Event | AuthorPost | Deletion | Rejection
Batch = Sequence[Record]


def check_piece(content: Content) -> None:
    if len(content) > MAX_PIECE:
        raise InputError("too_large", f"it exceeds the limit of {MAX_PIECE} characters or tokens in a piece")


def streams_in(batch: Batch) -> set[str]:
    """Returns the names of the streams whose state a batch needs."""
    return {record.name for record in batch if type(record) is Event and record.concerns_a_stream}


def lengths_in(batch: Batch) -> list[int]:
    """Returns the characters or tokens that each record brings to be scored."""
    return [len(record.content) if isinstance(record, Event) else 0 for record in batch]
