"""Updates, alerts, stream states and flagged text, in SQLite. One thread uses it."""

import contextlib
import itertools
import sqlite3
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from blockmark import ConfigError
from blockmark_stream.updates import AuthorErasure, Erasure, Subject, encode

STORE_FORMAT = 1
# An `id` is a Subject: SQLite keeps bytes in a TEXT column as bytes.
_SCHEMA = f"""
CREATE TABLE updates (n INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL, time REAL, body BLOB, source TEXT);
CREATE INDEX updates_by_id ON updates (id);
CREATE TABLE alerts (n INTEGER PRIMARY KEY, id TEXT NOT NULL, time REAL, body BLOB, alert_id TEXT UNIQUE);
CREATE INDEX alerts_by_id ON alerts (id);
CREATE TABLE pieces (
    n INTEGER PRIMARY KEY, id TEXT NOT NULL, time REAL, revision INTEGER, seq INTEGER, text TEXT,
    UNIQUE (id, revision, seq)
);
CREATE TABLE states (id TEXT PRIMARY KEY, state BLOB);
PRAGMA user_version = {STORE_FORMAT};
"""
_EXPIRING = ("updates", "alerts", "pieces")
_HISTORY_ROWS = 2000
_ROWS_PER_INSERT = 200

# An update's id, time, JSON and source: a whole post's text, or where its events are in Kafka.
UpdateRow = tuple[Subject, float, bytes, str | None]


@dataclass(frozen=True)
class Retention:
    hours: float = 24.0
    megabytes: int = 1024

    def __post_init__(self) -> None:
        if not (self.hours > 0 and self.megabytes > 0):
            raise ConfigError("retention-hours and retention-mb must be above 0")


class Store:
    def __init__(self, path: Path | None, retention: Retention) -> None:
        """With no path, it is a temporary file that vanishes with the process."""
        self.retention = retention
        try:
            if path:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                path.touch(mode=0o600)
            self._db = sqlite3.connect(path or "", timeout=1, isolation_level=None, check_same_thread=False)
            # One process owns the states. Deleted text is overwritten, not just unlinked.
            for setting in (
                "page_size=16384",
                "locking_mode=EXCLUSIVE",
                "journal_mode=WAL",
                "synchronous=NORMAL",
                "secure_delete=ON",
            ):
                self._db.execute(f"PRAGMA {setting}")
            self._db.execute("PRAGMA cache_size=-65536")
            version = self._number("PRAGMA user_version")
            if version == 0:
                self._db.executescript(f"BEGIN; {_SCHEMA} COMMIT;")
        except (OSError, sqlite3.Error) as error:
            cause = "another `blockmark serve` is using it" if "locked" in str(error) else error
            raise ConfigError(f"cannot use the state in {path}: {cause}; name another folder with --state") from None
        if version > STORE_FORMAT:
            raise ConfigError(f"{path} has format {version} and this version reads {STORE_FORMAT}; upgrade Blockmark")

    def close(self) -> None:
        self._db.close()

    def _number(self, query: str, *values: object) -> int:
        row = self._db.execute(query, values).fetchone()
        return int(row[0] or 0) if row else 0

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN")
        with self._db:
            yield

    def add_updates(self, rows: Iterable[UpdateRow]) -> None:
        # Many rows a statement, because each statement also updates the counter behind AUTOINCREMENT.
        remaining = iter(rows)
        while some := list(itertools.islice(remaining, _ROWS_PER_INSERT)):
            query = "INSERT INTO updates (id, time, body, source) VALUES " + ",".join(["(?,?,?,?)"] * len(some))
            self._db.execute(query, list(itertools.chain.from_iterable(some)))

    def add_alert(self, subject: Subject, when: float, body: bytes, alert_id: str) -> None:
        self._db.execute("INSERT OR IGNORE INTO alerts VALUES (NULL, ?, ?, ?, ?)", (subject, when, body, alert_id))

    def add_piece(self, stream_id: str, when: float, revision: int, seq: int, text: str) -> None:
        self._db.execute(
            "INSERT OR IGNORE INTO pieces VALUES (NULL, ?, ?, ?, ?, ?)", (stream_id, when, revision, seq, text)
        )

    def drop_pieces(self, stream_id: str, *, below_revision: int) -> None:
        self._db.execute("DELETE FROM pieces WHERE id = ? AND revision < ?", (stream_id, below_revision))

    def put_state(self, subject: Subject, state: bytes | None) -> None:
        if state is None:
            self._db.execute("DELETE FROM states WHERE id = ?", (subject,))
        else:
            self._db.execute("INSERT OR REPLACE INTO states VALUES (?, ?)", (subject, state))

    def erase(self, subject: Subject) -> None:
        for table in _EXPIRING:
            self._db.execute(f"DELETE FROM {table} WHERE id = ?", (subject,))

    def erased_since(self, subject: Subject, when: float) -> bool:
        query = "SELECT 1 FROM updates WHERE id = ? AND time >= ? AND body = ? LIMIT 1"
        erasure = Erasure(subject) if isinstance(subject, str) else AuthorErasure(subject.decode())
        return bool(self._number(query, subject, when, encode(erasure)))

    def scrub(self) -> None:
        """Empties the write-ahead log, which still holds what was just deleted."""
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def expire(self) -> None:
        """Drops what is older than the retention time, and then the oldest until the size fits."""
        with self.transaction():
            for table in _EXPIRING:
                first_kept = f"SELECT n FROM {table} WHERE time >= ? ORDER BY n LIMIT 1"
                cutoff = time.time() - self.retention.hours * 3600
                self._db.execute(f"DELETE FROM {table} WHERE n < coalesce(({first_kept}), 1 << 62)", (cutoff,))
            changes = -1
            while self._size() > self.retention.megabytes << 20 and changes != self._db.total_changes:
                changes = self._db.total_changes
                for table in _EXPIRING:
                    oldest, newest = f"(SELECT min(n) FROM {table})", f"(SELECT max(n) FROM {table})"
                    self._db.execute(f"DELETE FROM {table} WHERE n <= {oldest} + ({newest} - {oldest}) / 100")

    def _size(self) -> int:
        pages = self._number("PRAGMA page_count") - self._number("PRAGMA freelist_count")
        return pages * self._number("PRAGMA page_size")

    def states(self) -> list[tuple[Subject, bytes]]:
        return self._db.execute("SELECT id, state FROM states").fetchall()

    def updates_of(self, subject: Subject) -> list[tuple[bytes, str | None]]:
        query = "SELECT body, source FROM updates WHERE id = ? ORDER BY n DESC LIMIT ?"
        return self._db.execute(query, (subject, _HISTORY_ROWS)).fetchall()[::-1]

    def pieces_of(self, stream_id: str, revision: int) -> Iterator[str]:
        query = "SELECT text FROM pieces WHERE id = ? AND revision = ? ORDER BY seq"
        return (text for (text,) in self._db.execute(query, (stream_id, revision)))

    def updates_after(self, number: int, limit: int) -> list[tuple[int, bytes]]:
        return self._db.execute(
            "SELECT n, body FROM updates WHERE n > ? ORDER BY n LIMIT ?", (number, limit)
        ).fetchall()

    def last_number(self) -> int:
        return self._number("SELECT seq FROM sqlite_sequence WHERE name = 'updates'")

    def newest(self, table: str, limit: int) -> list[tuple[Subject, float, bytes]]:
        assert table in _EXPIRING
        return self._db.execute(f"SELECT id, time, body FROM {table} ORDER BY n DESC LIMIT ?", (limit,)).fetchall()
