"""All that the step remembers of one source, such as a file or a Kafka partition."""

import copy
import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

from blockmark.issued import IdList
from blockmark_stream.records.events import Batch, Event, streams_in
from blockmark_stream.records.subjects import Kind, Subject
from blockmark_stream.step.authors import Authors
from blockmark_stream.step.clock import Clock
from blockmark_stream.step.erasures import Erasures
from blockmark_stream.step.formats import FollowUp, StreamState, decode_state
from blockmark_stream.step.shelf import Shelf, SqliteShelf
from blockmark_stream.step.table import Table

_REMEMBERED_DELETIONS = 100_000


class States:
    def __init__(
        self, shelf: Shelf | None = None, *, pools_here: bool = True, erasures: Erasures | None = None
    ) -> None:
        """Unless it `pools_here`, the step hands finished posts back, to be taken to wherever their authors are."""
        self.pools_here = pools_here
        self.open = Table(StreamState, weigh=_held_bytes)
        self.closed = Table(StreamState)
        self._shelf = shelf
        self.erasures = erasures or Erasures()
        """Those that all partitions are told of."""
        self.deleted_posts = Erasures(_REMEMBERED_DELETIONS)
        """Those that have reached the pools lately. They are not stored."""
        self.doubts = Table(FollowUp)
        self.claims = Table(FollowUp, weigh=lambda claim: len(claim.excerpt.content))
        self.follow_ups: dict[Kind, Table[FollowUp]] = {"doubt": self.doubts, "claim": self.claims}
        self.lists: dict[str, IdList] = {}
        """By digest, the short issued lists that open streams may have opened with."""
        self.clock = Clock()
        self._changed_lists: set[str] = set()
        self._tables: tuple[Table[Any], ...] = (self.open, self.closed, self.doubts, self.claims)

    @functools.cached_property
    def authors(self) -> Authors:
        """They are saved apart from the other states."""
        return Authors(self._shelf or SqliteShelf.temporary())

    def __bool__(self) -> bool:
        return any(self._tables) or (self.pools_here and bool(self.authors))

    def stream(self, name: str) -> StreamState | None:
        return self.open.get(name) or self.closed.get(name)

    def put_stream(self, name: str, state: StreamState) -> None:
        own, other = (self.open, self.closed) if state.progress else (self.closed, self.open)
        other.remove(name)
        own.put(name, state)

    def keep_lists(self, lists: Mapping[str, IdList]) -> None:
        """Adds the lists that a stream is about to use, and then drops those that no open stream uses."""
        short = {digest: ids for digest, ids in lists.items() if ids.is_short}
        if short.keys() <= self.lists.keys():
            return
        progresses = (state.progress for state in map(self.open.get, self.open) if state and state.progress)
        used = {track.list_digest for progress in progresses for track in progress.tracks.values() if track}
        kept = {digest: ids for digest, ids in self.lists.items() if digest in used} | short
        self._changed_lists |= kept.keys() ^ self.lists.keys()
        self.lists = kept

    def take_changes(self) -> dict[Subject, bytes | None]:
        """Returns what to store for each subject that has changed, or None to remove it. Store them in this order."""
        changes: dict[Subject, bytes | None] = {}
        for digest in self._changed_lists:
            changes[Subject("list", digest)] = self.lists[digest].to_bytes() if digest in self.lists else None
        for name in self.open.changed | self.closed.changed:
            changes[Subject("post", name)] = self.open.encoded(name) or self.closed.encoded(name)
        for kind, table in self.follow_ups.items():
            changes |= {Subject(kind, name): table.encoded(name) for name in table.changed}
        self.forget_changes()
        return changes

    def forget_changes(self) -> None:
        self._changed_lists.clear()
        for table in self._tables:
            table.changed.clear()

    def restore(self, subject: Subject, stored: bytes | None) -> None:
        """Takes back one entry of `take_changes`. Call `resume` after the last one."""
        name = subject.name
        match subject.kind, stored:
            case "post", bytes(data):
                self.put_stream(name, decode_state(data, StreamState))
            case "doubt" | "claim", bytes(data):
                self.follow_ups[subject.kind].put(name, decode_state(data, FollowUp))
            case "list", bytes(data):
                self.lists[name] = IdList.from_bytes(data)
            case "post", None:
                self.open.remove(name)
                self.closed.remove(name)
            case "doubt" | "claim", None:
                self.follow_ups[subject.kind].remove(name)
            case "list", None:
                self.lists.pop(name, None)

    def resume(self, clock: Clock | None, log_end: int | None = None) -> None:
        """Goes on from restored states. With no stored clock, no time has passed since the most recent of them."""
        self.forget_changes()
        latest = max(table.resume(log_end) for table in self._tables)
        self.clock = clock or Clock(latest)

    def keep_awake(self, names: Iterable[str], longest_silence: float) -> None:
        """Starts afresh the silence of these open streams, where it is longer than that."""
        for name in names:
            if (state := self.open.get(name)) and self.clock.now - state.time > longest_silence:
                state.time = self.clock.now
                self.open.put(name, state)

    def lend(self, batch: Batch) -> Self:
        """Moves a batch's streams into states of their own, so that another thread can work on them."""
        lent = type(self)(pools_here=False)
        lent.clock, lent.lists = copy.copy(self.clock), dict(self.lists)
        for name in streams_in(batch):
            if state := self.stream(name):
                lent.put_stream(name, state)
                self.restore(Subject("post", name), None)
                # What is stored for it stays true until it is taken back.
                self.open.changed.discard(name)
                self.closed.changed.discard(name)
        # These stay here too, since they are being worked off meanwhile.
        for kind, table in self.follow_ups.items():
            for event in batch if table else ():
                if type(event) is Event and (waiting := table.get(event.name)):
                    lent.follow_ups[kind].put(event.name, waiting)
            lent.follow_ups[kind].changed.clear()
        return lent

    def take_back(self, lent: Self) -> None:
        self._changed_lists |= lent.lists.keys() - self.lists.keys()
        self.lists |= lent.lists
        for name in lent.open.changed | lent.closed.changed:
            if state := lent.stream(name):
                state.time = self.clock.now
                self.put_stream(name, state)
            else:
                self.closed.changed.add(name)
        for kind, table in lent.follow_ups.items():
            for name in sorted(table.changed):
                self.restore(Subject(kind, name), table.encoded(name))


def _held_bytes(state: StreamState) -> int:
    """Returns what a sender has made an open stream hold: its waiting pieces and its passed fields."""
    if not (state.order.early or state.passed):
        return 0
    return state.order.waiting_bytes + sum(len(value or b"") for value in state.passed)
