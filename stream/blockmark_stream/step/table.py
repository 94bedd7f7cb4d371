"""The one kind of keyed state: states by name, from the longest silent to the most recent."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from blockmark_stream.step.formats import State, encode_state
from blockmark_stream.step.limits import Allowance


class Due(NamedTuple):
    """A state that is to be ended now."""

    name: str
    early: bool
    """Whether that is for lack of room, and not for silence."""


class _Row[S: State](msgspec.Struct, gc=False):
    time: float
    offset: int
    size: int
    state: S | bytes


class Table[S: State]:
    def __init__(self, kind: type[S], weigh: Callable[[S], int] | None = None) -> None:
        """States are held encoded, which is compact, unless there is a way to `weigh` them as they are."""
        self._decode = msgspec.msgpack.Decoder(kind).decode
        self._weigh = weigh
        self._rows: OrderedDict[str, _Row[S]] = OrderedDict()
        self.size = 0
        """The sum of the states' sizes, in bytes."""
        self.changed: set[str] = set()
        """The names that were put or removed since a runner last stored them."""

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def items(self) -> Iterator[tuple[str, S]]:
        return ((name, self._state_in(row)) for name, row in self._rows.items())

    def get(self, name: str) -> S | None:
        row = self._rows.get(name)
        return None if row is None else self._state_in(row)

    def encoded(self, name: str) -> bytes | None:
        row = self._rows.get(name)
        if row is None:
            return None
        return row.state if isinstance(row.state, bytes) else encode_state(row.state)

    def put(self, name: str, state: S) -> None:
        """Holds a state as the most recent."""
        if self._weigh:
            row = _Row(state.time, state.offset, self._weigh(state), state)
        else:
            data = encode_state(state)
            row = _Row(state.time, state.offset, len(data), data)
        self.remove(name)
        self._rows[name] = row
        self.size += row.size
        self.changed.add(name)

    def remove(self, name: str) -> None:
        if row := self._rows.pop(name, None):
            self.size -= row.size
            self.changed.add(name)

    def pop(self, name: str) -> S:
        row = self._rows[name]
        self.remove(name)
        return self._state_in(row)

    def _state_in(self, row: _Row[S]) -> S:
        return self._decode(row.state) if isinstance(row.state, bytes) else row.state

    def exceeds(self, allowance: Allowance) -> bool:
        return len(self._rows) > allowance.states or self.size > allowance.size

    def due(self, now: float, allowance: Allowance) -> Iterator[Due]:
        """Yields the states that are beyond the allowance. The caller removes each before it asks for the next."""
        while self._rows:
            name, row = next(iter(self._rows.items()))
            silent = row.time + allowance.seconds <= now
            if not (silent or self.exceeds(allowance)):
                return
            yield Due(name, early=not silent)

    def resume(self, log_end: int | None) -> float:
        """Puts restored states in order, and returns the time of the most recent.

        A state beyond `log_end` was made from a log that has since been replaced, so it forgets its place.
        """
        for name, row in list(self._rows.items()):
            if log_end is not None and row.offset >= log_end and (state := self.get(name)):
                state.offset = -1
                self.put(name, state)
        self._rows = OrderedDict(sorted(self._rows.items(), key=lambda item: (item[1].time, item[1].offset, item[0])))
        return max((row.time for row in self._rows.values()), default=0.0)
