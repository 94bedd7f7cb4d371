"""Keeps a stream whole when its topic gains partitions, and its later pieces arrive at another than its first.

A partition that meets a stream in its middle passes all of that stream's pieces on to the key's former partition.
"""

from collections.abc import Iterator, Sequence

import msgspec

from blockmark_stream.records.events import Batch, Deletion, Event, Record
from blockmark_stream.records.subjects import Subject
from blockmark_stream.runners.kafka.partitioning import former_partition
from blockmark_stream.step import States
from blockmark_stream.step.formats import StreamState

Moves = list[tuple[int, Event | Deletion]]


class Mover:
    """`counts` are the numbers of partitions that the topic has had."""

    def __init__(self, states: States, partition: int, counts: Sequence[int]) -> None:
        self._states, self._partition, self._counts = states, partition, counts

    def sort_out(self, batch: Batch, keys: Sequence[bytes | None]) -> tuple[list[Record], Moves]:
        """Returns the records that stay, and the events that go. `keys` are those of their Kafka records."""
        staying, moves, begun = list[Record](), Moves(), set[str]()
        for record, key in zip(batch, keys, strict=True):
            if type(record) is Event and key and record.name and record.deleted:
                # Its stream may be open at the former partition, with no sign of that here.
                if (home := former_partition(key, self._partition, self._counts)) != self._partition:
                    moves.append((home, Deletion(Subject("post", record.name), record.time, is_notice=True)))
            elif type(record) is Event and key and record.seq is not None:
                home = self._home_of(record, key, begun)
                if home != self._partition:
                    moves.append((home, msgspec.structs.replace(record, offset=-1)))
                    continue
            staying.append(record)
        return staying, moves

    def _home_of(self, event: Event, key: bytes, begun: set[str]) -> int:
        state = self._states.stream(event.name)
        if state and state.moved_to is not None and event.revision <= state.revision:
            home = state.moved_to
        elif state or event.seq == 0 or event.name in begun:
            begun.add(event.name)
            return self._partition
        else:
            home = former_partition(key, self._partition, self._counts)
        if home != self._partition:
            self._point(event.name, event.revision, home)
        return home

    def strays(self) -> Iterator[tuple[int, Event]]:
        """Gives up the pieces that came here before anyone knew of the new partitions, and wait for their start."""
        for name, state in list(self._states.open.items()):
            home = former_partition(name.encode(), self._partition, self._counts)
            if state.order.next_seq == 0 and home != self._partition:
                for seq, piece in state.order.early.items():
                    event = Event(name, piece.content, "a moved piece", state.passed, seq, piece.final, state.revision)
                    yield home, msgspec.structs.replace(event, time=state.stamp, author=state.author)
                self._point(name, state.revision, home)

    def _point(self, name: str, revision: int, home: int) -> None:
        self._states.put_stream(name, StreamState(time=self._states.clock.now, revision=revision, moved_to=home))
