"""Drops stored results: by age, and for room. Each call is one short transaction, so that requests can come between."""

import time
from dataclasses import dataclass

from blockmark import ConfigError
from blockmark_stream.alerts.database import Database

_ROWS_AT_ONCE = 500
# On a full disk, a transaction has only the reserve for its log, and a row may hold a long text.
_ROWS_AT_ONCE_IF_FULL = 16
# The bytes that a piece's row and its indexes take beside its text.
_PIECE_OVERHEAD = 80
# The shelf's rows are small and come in no order, which leaves its pages a third empty.
_SHELF_OVERHEAD = 1.7

# What an alert shows: a post's updates, and an author's up to the alert and the latest.
_IS_EVIDENCE = """
source IS NOT NULL OR EXISTS (
    SELECT 1 FROM alerts WHERE alerts.name = updates.name AND alerts.kind = updates.kind AND (
        updates.kind = 'post' OR updates.time <= alerts.time OR NOT EXISTS (
            SELECT 1 FROM updates AS later
            WHERE later.name = updates.name AND later.kind = updates.kind AND later.n > updates.n
        )
    )
)
"""


@dataclass(frozen=True)
class Retention:
    hours: float = 24.0
    megabytes: int = 1024

    def __post_init__(self) -> None:
        if not (self.hours > 0 and self.megabytes > 0):
            raise ConfigError("retention-hours and retention-mb must be above 0")

    @property
    def max_bytes(self) -> int:
        return self.megabytes << 20


class Sweeper:
    def __init__(self, database: Database, retention: Retention) -> None:
        self._database, self._execute, self._retention = database, database.execute, retention
        self._swept = 0
        """Up to this number, the updates that are left are evidence."""

    @property
    def _rows(self) -> int:
        return _ROWS_AT_ONCE if self._database.full_since is None else _ROWS_AT_ONCE_IF_FULL

    def drop_expired(self) -> bool:
        """Drops some of what is older than the retention time. Returns whether there was any."""
        cutoff, dropped = time.time() - self._retention.hours * 3600, 0
        with self._database.transaction():
            for table in ("updates", "alerts"):
                oldest = f"SELECT n FROM {table} ORDER BY n LIMIT ?"
                query = f"DELETE FROM {table} WHERE n IN ({oldest}) AND time < ?"
                dropped += self._execute(query, (self._rows, cutoff)).rowcount
            query = "DELETE FROM erased WHERE rowid IN (SELECT rowid FROM erased WHERE time < ? LIMIT ?)"
            dropped += self._execute(query, (cutoff, self._rows)).rowcount
            query = "DELETE FROM pieces WHERE n IN (SELECT n FROM pieces WHERE ended < ? LIMIT ?)"
            dropped += self._execute(query, (cutoff, self._rows)).rowcount
        return dropped > 0

    def drop_unflagged(self) -> bool:
        """Drops some of the oldest updates that are no alert's evidence. Returns False once all have been seen."""
        unswept = "SELECT n FROM updates WHERE n > ? ORDER BY n LIMIT ?"
        last = self._database.number(f"SELECT max(n) FROM ({unswept})", self._swept, self._rows // 4)
        if not last:
            return False
        with self._database.transaction():
            self._execute(f"DELETE FROM updates WHERE n > ? AND n <= ? AND NOT ({_IS_EVIDENCE})", (self._swept, last))
        self._swept = last
        return True

    def drop_oldest_alert(self) -> bool:
        """Drops one alert with its evidence. Returns whether there was one."""
        oldest = self._execute("SELECT n, kind, name FROM alerts ORDER BY n LIMIT 1").fetchone()
        if not oldest:
            return False
        number, kind, name = oldest
        with self._database.transaction():
            self._execute("DELETE FROM alerts WHERE n = ?", (number,))
            if not self._database.number("SELECT 1 FROM alerts WHERE kind = ? AND name = ?", kind, name):
                self._execute("DELETE FROM updates WHERE kind = ? AND name = ?", (kind, name))
                if kind == "post":
                    self._execute("DELETE FROM pieces WHERE name = ? AND ended IS NOT NULL", (name,))
        return True

    def drop_leftovers(self) -> bool:
        """Drops some of the evidence that has outlived its alerts. Returns whether there was any."""
        with self._database.transaction():
            updates = "DELETE FROM updates WHERE n IN (SELECT n FROM updates ORDER BY n LIMIT ?)"
            pieces = "DELETE FROM pieces WHERE n IN (SELECT n FROM pieces WHERE ended IS NOT NULL LIMIT ?)"
            return sum(self._execute(query, (self._rows,)).rowcount for query in (updates, pieces)) > 0

    def stream_bytes(self) -> int:
        """Returns what the states of streams take, with the text of those that are open."""
        texts = self._database.number(
            "SELECT sum(length(CAST(text AS BLOB)) + ?) FROM pieces WHERE ended IS NULL", _PIECE_OVERHEAD
        )
        return texts + self._database.number("SELECT sum(length(state)) FROM states WHERE kind = 'post'")

    def pool_bytes(self) -> int:
        return int(self._database.number("SELECT bytes FROM shelf_size") * _SHELF_OVERHEAD)

    def has_alerts(self) -> bool:
        return bool(self._database.number("SELECT 1 FROM alerts LIMIT 1"))
