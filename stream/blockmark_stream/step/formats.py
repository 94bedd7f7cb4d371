"""The stored form of each kind of state. A later version may append fields that have defaults."""

import hashlib
from typing import Literal

import msgspec

from blockmark import ConfigError, Result
from blockmark.excerpt import Excerpt
from blockmark.progress import Progress
from blockmark.result import UNREAD
from blockmark.schemes.pooling.records import Pool
from blockmark_stream.records.events import Content, Passed
from blockmark_stream.step import format_1
from blockmark_stream.step.ordering import Order

FORMAT = 2
RECENT_POSTS = 64
_HASH_BYTES, _DIGEST_BYTES, _SIZE_BYTES = 8, 4, 2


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
    stamp: float = 0.0
    """The timestamp of its first event."""
    moved_to: int | None = None
    """The partition that its pieces are passed on to, since it began there."""


class AuthorState(State, array_like=True, gc=False):
    """It holds no text. Its digests are of sketches, and so are keyed."""

    pool: Pool = msgspec.field(default_factory=Pool)
    posts: int = 0
    updates: int = 0
    stamp: float = 0.0
    """The timestamp of its first post's event."""
    logged: float = 0.0
    """That of the record at `offset`. A later one at a lower offset is from a log that has been made anew."""
    recent_hashes: bytes = b""
    recent_digests: bytes = b""
    recent_sizes: bytes = b""
    """Of its latest posts: to find one that is deleted, to pass over a repeat, and to take back its tokens."""
    in_runs: dict[int, tuple[str, int]] = {}
    """By number, the name and the tokens of each post that the pool's runs hold."""
    format_1_pool: bytes = b""

    def replays(self, offset: int, time: float) -> bool:
        return 0 <= offset <= self.offset and time <= self.logged

    def repeats(self, digest: int) -> bool:
        return digest.to_bytes(_DIGEST_BYTES) in self.recent_digests

    def remember(self, post: bytes, digest: int, tokens: int) -> bytes:
        """Adds a recent post. Returns the hash of the one that makes room for it, if any."""
        self.recent_hashes += post
        self.recent_digests += digest.to_bytes(_DIGEST_BYTES)
        self.recent_sizes += tokens.to_bytes(_SIZE_BYTES)
        if len(self.recent_hashes) <= RECENT_POSTS * _HASH_BYTES:
            return b""
        dropped, self.recent_hashes = self.recent_hashes[:_HASH_BYTES], self.recent_hashes[_HASH_BYTES:]
        self.recent_digests, self.recent_sizes = self.recent_digests[_DIGEST_BYTES:], self.recent_sizes[_SIZE_BYTES:]
        return dropped

    def forget(self, post: bytes) -> list[int]:
        """Removes the recent posts that have this hash, and returns their tokens."""
        hashes, digests = _split(self.recent_hashes, _HASH_BYTES), _split(self.recent_digests, _DIGEST_BYTES)
        rows = list(zip(hashes, digests, _split(self.recent_sizes, _SIZE_BYTES), strict=True))
        self.recent_hashes, self.recent_digests, self.recent_sizes = (
            b"".join(row[column] for row in rows if row[0] != post) for column in range(3)
        )
        return [int.from_bytes(size) for own, _, size in rows if own == post]

    def knows(self, post: bytes) -> bool:
        return post in self.recent_hashes or any(hash_of(name) == post for name, _ in self.in_runs.values())

    def known_posts(self) -> set[bytes]:
        return {*_split(self.recent_hashes, _HASH_BYTES), *(hash_of(name) for name, _ in self.in_runs.values())}


def hash_of(name: str) -> bytes:
    return hashlib.blake2s(name.encode(), digest_size=_HASH_BYTES).digest()


def _split(data: bytes, size: int) -> list[bytes]:
    return [data[at : at + size] for at in range(0, len(data), size)]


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
    author: str | None = None
    stamp: float = 0.0


class Heading(msgspec.Struct, array_like=True, gc=False):
    """What a state of any format begins with."""

    format: int
    time: float = 0.0


encode_state = msgspec.msgpack.Encoder().encode
heading_of = msgspec.msgpack.Decoder(Heading).decode
_decode_author = msgspec.msgpack.Decoder(AuthorState).decode
_FROM_FORMAT_1 = {StreamState: format_1.stream_fields, AuthorState: format_1.author_fields}


def decode_author(data: bytes) -> AuthorState:
    """Does what `decode_state` does, in half the time if the format is today's."""
    try:
        return _decode_author(data)
    except msgspec.DecodeError:
        return decode_state(data, AuthorState)


def decode_state[S: State](data: bytes, kind: type[S]) -> S:
    """Reads a state that this or any earlier version stored."""
    try:
        version = heading_of(data).format
        if version > FORMAT:
            raise ConfigError(f"a stored state has format {version} and this version reads {FORMAT}; upgrade Blockmark")
        if version == 1:
            return kind(**_FROM_FORMAT_1[kind](data))
        return msgspec.msgpack.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise ConfigError(f"a stored state is damaged, or is not Blockmark's: {error}") from None
