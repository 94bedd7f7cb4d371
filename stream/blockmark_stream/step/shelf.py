"""Where authors' states lie while they are not in use, since there may be too many for memory."""

import sqlite3
from collections.abc import Mapping, Sequence
from typing import Protocol, Self

Row = tuple[bytes, bytes]

TABLE = "CREATE TABLE shelf (key BLOB PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;"
_KEYS_PER_QUERY = 500


class Shelf(Protocol):
    def get(self, keys: Sequence[bytes]) -> Sequence[bytes | None]: ...

    def write(self, changes: Mapping[bytes, bytes | None]) -> None:
        """None removes a key."""

    def between(self, after: bytes, before: bytes, limit: int) -> list[Row]:
        """Returns the first rows in that range. They may be older than what `get` gives."""


class SqliteShelf:
    """Its writes are part of whatever transaction the connection has open."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    @classmethod
    def temporary(cls) -> Self:
        """Returns one that spills to a file which vanishes with the process."""
        connection = sqlite3.connect("", check_same_thread=False)
        connection.executescript(f"PRAGMA journal_mode=OFF; PRAGMA cache_size=-131072; {TABLE}")
        return cls(connection)

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        found: dict[bytes, bytes] = {}
        for first in range(0, len(keys), _KEYS_PER_QUERY):
            some = keys[first : first + _KEYS_PER_QUERY]
            found.update(
                self._connection.execute(f"SELECT * FROM shelf WHERE key IN ({','.join('?' * len(some))})", some)
            )
        return list(map(found.get, keys))

    def write(self, changes: Mapping[bytes, bytes | None]) -> None:
        rows = sorted(row for row in changes.items() if row[1] is not None)
        gone = [(key,) for key, value in changes.items() if value is None]
        self._connection.executemany("DELETE FROM shelf WHERE key = ?", gone)
        self._connection.executemany(
            "INSERT INTO shelf VALUES (?, ?) ON CONFLICT DO UPDATE SET value = excluded.value", rows
        )

    def between(self, after: bytes, before: bytes, limit: int) -> list[Row]:
        query = "SELECT * FROM shelf WHERE key > ? AND key < ? ORDER BY key LIMIT ?"
        return self._connection.execute(query, (after, before, limit)).fetchall()
