"""Authors' states, which lie on a shelf, and an index from their posts to them. Only those in use are in memory."""

import math
from collections.abc import Iterable, Iterator, Mapping

from blockmark_stream.step.formats import AuthorState, decode_author, encode_state, heading_of
from blockmark_stream.step.shelf import Row, Shelf

# The shelf's keys are one of these, and then an author's name or the hash of a post's.
# The index sorts first. If a write is cut short, it is then never behind the states, from which a restore makes it.
_POST, _AUTHOR, _AFTER_AUTHORS = b"P", b"a", b"b"
_ROWS_AT_ONCE = 500
# The shelf has no order by time. It is searched for silent authors this often within the time that they may be so.
_SWEEPS = 20


class Authors:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._in_use: dict[str, AuthorState | None] = {}
        self._changed: set[str] = set()
        self._index_changes: dict[bytes, bytes | None] = {}
        self._sweep_began, self._swept_to = -math.inf, _AFTER_AUTHORS
        self._is_bare = not shelf.between(_AUTHOR, _AFTER_AUTHORS, 1)

    def __bool__(self) -> bool:
        """It may stay true after the last author has gone."""
        return not self._is_bare or any(self._in_use.values())

    @property
    def unsaved(self) -> int:
        return max(len(self._in_use), len(self._index_changes))

    def fetch(self, names: Iterable[str]) -> None:
        """Makes `get` quick for these."""
        if not self._is_bare and (wanted := list(set(names).difference(self._in_use))):
            stored = self._shelf.get([_AUTHOR + name.encode() for name in wanted])
            self._in_use.update(zip(wanted, [decode_author(data) if data else None for data in stored], strict=True))

    def get(self, name: str) -> AuthorState | None:
        if not self._is_bare and name not in self._in_use:
            self.fetch([name])
        return self._in_use.get(name)

    def put(self, name: str, state: AuthorState) -> None:
        self._in_use[name] = state
        self._changed.add(name)

    def remove(self, name: str) -> None:
        if state := self.get(name):
            self._index_changes.update((_POST + post, None) for post in state.known_posts())
            self._in_use[name] = None
            self._changed.add(name)

    def index(self, post: bytes, author: str | None) -> None:
        """Notes whose state knows the post with this hash, or that none does."""
        self._index_changes[_POST + post] = None if author is None else author.encode()

    def author_of(self, post: bytes) -> str | None:
        key = _POST + post
        name = self._index_changes[key] if key in self._index_changes else self._shelf.get([key])[0]
        return None if name is None else name.decode()

    def save(self) -> dict[bytes, bytes | None]:
        """Writes what has changed to the shelf. Returns the changed states by their authors' names."""
        in_use, states = self._in_use, dict[bytes, bytes | None]()
        for name in self._changed:
            state = in_use[name]
            states[name.encode()] = encode_state(state) if state else None
        if states:
            self._write(states)
        self._in_use, self._changed = {}, set()
        return states

    def restore(self, states: Mapping[bytes, bytes | None]) -> None:
        """Takes back what `save` returned. The index follows from that."""
        before = self._shelf.get([_AUTHOR + name for name in states])
        for (name, data), old_data in zip(states.items(), before, strict=True):
            new = decode_author(data).known_posts() if data else set()
            if old_data:
                old = decode_author(old_data).known_posts()
                self._index_changes.update((_POST + post, None) for post in old - new)
                new -= old
            for post in new:
                self._index_changes[_POST + post] = name
        self._write(states)

    def _write(self, states: Mapping[bytes, bytes | None]) -> None:
        changes, self._index_changes, self._is_bare = self._index_changes, {}, False
        changes.update(zip([_AUTHOR + name for name in states], states.values(), strict=True))
        self._shelf.write(changes)

    def sweep(self, now: float, seconds: float) -> list[str]:
        """Returns some authors who may have been silent for that long, or whose state has an earlier format."""
        names = []
        if self._swept_to == _AFTER_AUTHORS:
            if now < self._sweep_began + seconds / _SWEEPS:
                return []
            self._sweep_began, self._swept_to = now, _AUTHOR
            names = [name for name, state in self._in_use.items() if state and state.time + seconds <= now]
        for key, data in self._next_rows():
            heading = heading_of(data)
            if heading.time + seconds <= now or heading.format == 1:
                names.append(key.removeprefix(_AUTHOR).decode())
        return names

    def long_silent(self, count: int) -> list[str]:
        """Returns the longest silent of the next few hundred on the shelf."""
        rows: list[Row] = []
        for _ in range(2):  # the first rows follow the last
            self._swept_to = _AUTHOR if self._swept_to == _AFTER_AUTHORS else self._swept_to
            rows = rows or self._next_rows()
        rows.sort(key=lambda row: heading_of(row[1]).time)
        return [key.removeprefix(_AUTHOR).decode() for key, _ in rows[:count]]

    def _next_rows(self) -> list[Row]:
        rows = self._shelf.between(self._swept_to, _AFTER_AUTHORS, _ROWS_AT_ONCE)
        self._swept_to = rows[-1][0] if len(rows) == _ROWS_AT_ONCE else _AFTER_AUTHORS
        return rows

    def everyone(self) -> Iterator[tuple[str, AuthorState]]:
        if not self._is_bare:
            self.save()
        yield from ((name, state) for name, state in self._in_use.items() if state)
        after = _AUTHOR
        while rows := self._shelf.between(after, _AFTER_AUTHORS, _ROWS_AT_ONCE):
            yield from ((key.removeprefix(_AUTHOR).decode(), decode_author(data)) for key, data in rows)
            after = rows[-1][0]
