"""How one partition's states, and its clock, are kept in Kafka."""

from typing import Any

from blockmark_stream.records.subjects import Kind, Subject
from blockmark_stream.step import States, format_1
from blockmark_stream.step.clock import Clock

# A key is a post's or an author's name. UTF-8 never has this byte, so no name can pass for another kind.
_PREFIXES: dict[Kind, bytes] = {"list": b"\xfflist/", "doubt": b"\xffdoubt/", "claim": b"\xffclaim/"}


class Changelog:
    """The states that a changelog's partition holds, with all that has happened to them since."""

    def __init__(self, kind: Kind) -> None:
        """`kind` is that of the subjects in its source topic."""
        self._kind = kind
        self.states = States(pools_here=kind == "author")
        self.last_offset: int | None = None
        """That of the last record that was restored or written."""
        self._to_move: dict[bytes, bytes | None] = {}
        """Writes that move lists from their keys of format 1."""

    def restore(self, message: Any) -> None:
        key, value = message.key, message.value
        if kind := next((kind for kind, prefix in _PREFIXES.items() if key.startswith(prefix)), None):
            self.states.restore(Subject(kind, key.removeprefix(_PREFIXES[kind]).decode()), value)
        elif digest := format_1.list_digest_in(key.decode()):
            self._restore_old_list(key, digest, value)
        else:
            self.states.restore(Subject(self._kind, key.decode()), value)
        self.last_offset = message.offset

    def _restore_old_list(self, old_key: bytes, digest: str, value: bytes | None) -> None:
        subject = Subject("list", digest)
        if value is None:  # it has been moved, or was dropped and goes with the next change of lists
            self._to_move.pop(old_key, None)
            self._to_move.pop(_key_of(subject), None)
        else:
            self.states.restore(subject, value)
            self._to_move |= {_key_of(subject): value, old_key: None}

    def take_changes(self) -> dict[bytes, bytes | None]:
        """Returns the records to write, by key and in order."""
        moves, self._to_move = self._to_move, {}
        return moves | {_key_of(subject): state for subject, state in self.states.take_changes().items()}


def _key_of(subject: Subject) -> bytes:
    return _PREFIXES.get(subject.kind, b"") + subject.name.encode()


def follows_commit(key: bytes, state: bytes | None) -> bool:
    """Tells whether a write must wait until the offsets are committed, since a replay needs what it removes.

    A doubt or a claim must go before that, or a crash could bring back one whose post has been erased.
    """
    return state is None and not key.startswith((_PREFIXES["doubt"], _PREFIXES["claim"]))


def clock_to_text(clock: Clock) -> str:
    """A partition's clock is stored as the metadata of its committed offset."""
    return f"{clock.now!r} {clock.latest_stamp!r}"


def clock_from_text(text: str) -> Clock | None:
    """Returns None for a new group, or for offsets that an operator has reset."""
    try:
        numbers = [float(word) for word in text.split(" ")]
    except ValueError:
        return None
    return Clock(now=numbers[0], latest_stamp=numbers[-1])  # format 1 had one number for both
