"""How one partition's states, and its clock, are kept in Kafka."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from blockmark_stream.records.events import AuthorPost, Deletion
from blockmark_stream.records.subjects import Kind, Subject
from blockmark_stream.runners.kafka.disk import RocksShelf
from blockmark_stream.step import States, format_1
from blockmark_stream.step.clock import Clock
from blockmark_stream.step.erasures import Erasures

# A key is a post's or an author's name. UTF-8 never has this byte, so no name can pass for another kind.
_PREFIXES: dict[Kind, bytes] = {"list": b"\xfflist/", "doubt": b"\xffdoubt/", "claim": b"\xffclaim/"}
_BEAT, _PLACES = b"\xffbeat", b"\xffplaces"
_FIRST_BEAT_SECONDS, _LONGEST_BEAT_SECONDS = 2.0, 300.0

Changes = dict[bytes, bytes | None]


class Changelog:
    """The states that a changelog's partition holds, with all that has happened to them since. These are streams'."""

    def __init__(self, states: States) -> None:
        self.states = states
        self.next_offset = 0
        """That of the first record that has been neither restored nor written."""
        self._to_move: Changes = {}
        """Writes that move lists from their keys of format 1."""
        self._changed = self._written = time.monotonic()

    def restore(self, records: Sequence[Any], next_offset: int) -> None:
        for key, value in ((record.key, record.value) for record in records if record.key != _BEAT):
            if kind := next((kind for kind, prefix in _PREFIXES.items() if key.startswith(prefix)), None):
                self.states.restore(Subject(kind, key.removeprefix(_PREFIXES[kind]).decode()), value)
            elif digest := format_1.list_digest_in(key.decode()):
                self._restore_old_list(key, digest, value)
            else:
                self.states.restore(Subject("post", key.decode()), value)
        self.next_offset = next_offset

    def _restore_old_list(self, old_key: bytes, digest: str, value: bytes | None) -> None:
        subject = Subject("list", digest)
        if value is None:  # it has been moved, or was dropped and goes with the next change of lists
            self._to_move.pop(old_key, None)
            self._to_move.pop(_key_of(subject), None)
        else:
            self.states.restore(subject, value)
            self._to_move |= {_key_of(subject): value, old_key: None}

    def take_changes(self) -> Changes:
        """Returns the records to write, by key and in order.

        A broker compacts a segment only once a later write has closed it, so a quiet partition gets empty ones.
        """
        changes, now = self._changes(), time.monotonic()
        if changes:
            self._changed = self._written = now
        elif now - self._written > min(max(self._written - self._changed, _FIRST_BEAT_SECONDS), _LONGEST_BEAT_SECONDS):
            changes, self._written = {_BEAT: b""} if self.next_offset else {}, now
        return changes

    def _changes(self) -> Changes:
        moves, self._to_move = self._to_move, {}
        return moves | {_key_of(subject): state for subject, state in self.states.take_changes().items()}

    def follows_commit(self, key: bytes, state: bytes | None) -> bool:
        """Tells whether a write must wait until the offsets are committed, since a replay needs what it removes.

        A doubt or a claim must go before that, or a crash could bring back one whose post has been erased.
        """
        return state is None and not key.startswith((_PREFIXES["doubt"], _PREFIXES["claim"]))

    def stored(self, next_offset: int) -> Iterator[None]:
        """Is told that the broker has the last changes. It yields wherever other work may have a turn."""
        self.next_offset = next_offset
        yield from ()


class PoolChangelog(Changelog):
    """One of authors' states, which lie on the disk."""

    def __init__(self, shelf: RocksShelf, erasures: Erasures) -> None:
        super().__init__(States(shelf, erasures=erasures))
        self.shelf, self.next_offset = shelf, shelf.next_offset
        self.has_erased = False
        self._places: dict[str, int] = {}
        """By source partition: the place of its last event that has reached these pools."""
        self._places_changed = False
        self._restore_places(*shelf.get([_PLACES]))

    def is_new(self, source: str, post: AuthorPost | Deletion) -> bool:
        """Notes that it has come. A source that replays sends the same posts again, in the same order."""
        if post.place < 0:
            return True
        if post.place <= self._places.get(source, -1):
            return False
        self._places[source], self._places_changed = post.place, True
        return True

    def restore(self, records: Sequence[Any], next_offset: int) -> None:
        latest = {record.key: record.value for record in records if record.key != _BEAT}
        self._restore_places(latest.pop(_PLACES, None))
        if self.next_offset:  # what the disk had may have been erased meanwhile
            self.has_erased |= None in latest.values()
        self.states.authors.restore(latest)
        for _ in self.stored(next_offset):
            pass

    def _restore_places(self, value: bytes | None) -> None:
        if value:
            self._places = msgspec.msgpack.decode(value, type=dict[str, int])
            self.shelf.write({_PLACES: value})

    def _changes(self) -> Changes:
        changes = self.states.authors.save()
        if self.has_erased:
            self.has_erased = False
            self.shelf.note_erasure()
        if self._places_changed:  # last, since a replay passes over the posts that it covers
            changes[_PLACES], self._places_changed = msgspec.msgpack.encode(self._places), False
            self.shelf.write({_PLACES: changes[_PLACES]})
        return changes

    def follows_commit(self, key: bytes, state: bytes | None) -> bool:
        """An erased author must go before the notice counts as heeded."""
        return False

    def stored(self, next_offset: int) -> Iterator[None]:
        self.next_offset = next_offset
        yield from self.shelf.store(next_offset)
        self.shelf.scrub()


def _key_of(subject: Subject) -> bytes:
    return _PREFIXES.get(subject.kind, b"") + subject.name.encode()


class Progress(NamedTuple):
    """What is stored as the metadata of a partition's committed offset."""

    clock: Clock | None = None
    """None for a new group, or for offsets that an operator has reset."""
    notices: int = 0
    """The offset of the first notice that it has not heeded."""

    def to_text(self) -> str:
        return f"{self.clock.now!r} {self.clock.latest_stamp!r} {self.notices}" if self.clock else ""

    @classmethod
    def from_text(cls, text: str) -> Progress:
        try:
            now, *more = map(float, text.split(" "))
        except ValueError:
            return cls()
        latest_stamp, notices = more if len(more) == 2 else (now, 0)  # format 1 had one number
        return cls(Clock(now, latest_stamp), int(notices))
