"""The one way in which results are stored, looked up and erased, with or without a broker."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec

from blockmark_stream.alerts.database import Database
from blockmark_stream.records.subjects import Subject
from blockmark_stream.records.updates import Alert, Erasure, Published, Update
from blockmark_stream.step.output import TextChange

# A flagged text is kept and shown up to this many characters.
MAX_SHOWN_TEXT = 200_000
_HISTORY_ROWS = 2000
_ROWS_PER_INSERT = 200


class Entry(msgspec.Struct, gc=False):
    """A result on its way into the store."""

    record: Published
    body: bytes
    """Its JSON, as it was published."""
    time: float
    source: str | None = None
    """For a flagged update: a whole post's text, or where its events are in Kafka."""


class Row(NamedTuple):
    subject: Subject
    time: float
    body: bytes
    source: str | None = None


class Store:
    """Its writes belong in a transaction of the database."""

    def __init__(self, database: Database) -> None:
        self._database, self._execute = database, database.execute
        self._latest_erasure = 0.0

    def add(self, entries: Iterable[Entry]) -> bool:
        """Stores results in order. An erasure takes the place of all that its subject had. Returns whether one did."""
        updates: list[Entry] = []
        erased = False
        for entry in entries:
            record = entry.record
            if isinstance(record, Erasure):
                self._add_updates(updates)
                updates, erased = [], True
                if not self._erase(record, entry.time):
                    continue
            elif self._latest_erasure and self._is_erased(record if isinstance(record, Update) else record.update):
                continue
            elif isinstance(record, Alert):
                self._add_updates(updates)
                updates = []
                self._add_alert(entry, record)
                continue
            updates.append(entry)
        self._add_updates(updates)
        return erased

    def _is_erased(self, update: Update) -> bool:
        """Tells whether it comes late, or again, from an event that is older than a deletion."""
        query = "SELECT 1 FROM erased WHERE kind = ? AND name = ? AND stamp > ?"
        subjects = (update.subject.kind, update.subject.name), ("author", update.author)
        return 0 < update.stamp < self._latest_erasure and any(
            self._database.number(query, *subject, update.stamp) for subject in subjects
        )

    def _add_updates(self, entries: Sequence[Entry]) -> None:
        # Many rows a statement, because each statement also updates the counter behind AUTOINCREMENT.
        for first in range(0, len(entries), _ROWS_PER_INSERT):
            values: list[object] = []
            for entry in (some := entries[first : first + _ROWS_PER_INSERT]):
                record = entry.record
                values += record.subject.kind, record.subject.name, entry.time, entry.body, entry.source
                values += (record.author, record.stamp) if type(record) is Update else (None, 0)
            rows = ",".join(["(?,?,?,?,?,?,?)"] * len(some))
            self._execute(f"INSERT INTO updates (kind, name, time, body, source, author, stamp) VALUES {rows}", values)

    def _add_alert(self, entry: Entry, alert: Alert) -> None:
        """Alerts travel apart from updates, so one may come after the erasure that has removed its update."""
        subject = alert.subject
        since = "SELECT 1 FROM updates WHERE kind = ? AND name = ? AND time >= ? AND instr(body, ?) LIMIT 1"
        place = (subject.kind, subject.name, entry.time)
        if self._database.number(since, *place, Erasure(subject).to_json()) and not self._database.number(
            since, *place, alert.update.update_id.encode()
        ):
            return
        # It comes again once its receipt is settled, and a replay must not undo that.
        repeat = "NOTHING" if alert.update.result.receipt == "pending" else "UPDATE SET body = excluded.body"
        columns = "kind, name, time, body, alert_id, author, stamp"
        query = f"INSERT INTO alerts ({columns}) VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO {repeat}"
        self._execute(query, (*place, entry.body, alert.alert_id, alert.update.author, alert.update.stamp))

    def _erase(self, erasure: Erasure, time: float) -> bool:
        """Returns whether that is news. An author's erasure is sent by each processor that has heard of it."""
        kind, name, stamp = erasure.subject.kind, erasure.subject.name, erasure.stamp
        known = self._database.number(
            "SELECT 1 FROM erased WHERE kind = ? AND name = ? AND stamp >= ?", kind, name, stamp
        )
        if stamp and not known:
            self._execute("INSERT OR REPLACE INTO erased VALUES (?, ?, ?, ?)", (kind, name, stamp, time))
            self._latest_erasure = max(self._latest_erasure, stamp)
        if kind == "post":
            self._erase_post(name, stamp, time)
            return True
        posts = set[tuple[str]]()
        for table in ("updates", "alerts"):
            posts.update(self._execute(f"SELECT name FROM {table} WHERE author = ? AND stamp <= ?", (name, stamp)))
            self._execute(f"DELETE FROM {table} WHERE kind = ? AND name = ? AND stamp <= ?", (kind, name, stamp))
        for (post,) in posts:
            self._erase_post(post, stamp, time)
        return not known

    def _erase_post(self, name: str, stamp: float, time: float) -> None:
        self._execute("DELETE FROM updates WHERE kind = 'post' AND name = ?", (name,))
        self._execute("DELETE FROM pieces WHERE name = ?", (name,))
        # Alerts travel apart from erasures, so that of a later post under this name may be here already.
        query = "DELETE FROM alerts WHERE kind = 'post' AND name = ? AND (stamp <= ? OR time <= ?)"
        self._execute(query, (name, stamp, time))

    def change_texts(self, changes: Mapping[str, TextChange], now: float) -> None:
        for name, change in changes.items():
            if change.replaces:
                self._execute("DELETE FROM pieces WHERE name = ?", (name,))
            for piece in change.pieces:
                query = "INSERT OR IGNORE INTO pieces (name, time, revision, seq, text) VALUES (?, ?, ?, ?, ?)"
                self._execute(query, (name, now, piece.revision, piece.seq, piece.text[:MAX_SHOWN_TEXT]))
            if change.ended:
                self._execute("UPDATE pieces SET ended = ? WHERE name = ?", (now, name))

    def end_texts_except(self, open_streams: Iterable[str]) -> None:
        """Lets the text of every other stream expire. An upgraded file does not say which streams had ended."""
        unended = {name for (name,) in self._execute("SELECT DISTINCT name FROM pieces WHERE ended IS NULL")}
        for name in unended.difference(open_streams):
            self._execute("UPDATE pieces SET ended = time WHERE name = ?", (name,))

    def put_states(self, changes: Mapping[Subject, bytes | None]) -> None:
        for subject, state in changes.items():
            if state is None:
                self._execute("DELETE FROM states WHERE kind = ? AND name = ?", (subject.kind, subject.name))
            else:
                self._execute("INSERT OR REPLACE INTO states VALUES (?, ?, ?)", (subject.kind, subject.name, state))

    def put_clock(self, now: float) -> None:
        self._execute("INSERT OR REPLACE INTO clock (rowid, now) VALUES (1, ?)", (now,))

    def states(self) -> Iterator[tuple[Subject, bytes]]:
        return ((Subject(kind, name), state) for kind, name, state in self._execute("SELECT * FROM states"))

    def clock(self) -> float | None:
        row = self._execute("SELECT now FROM clock").fetchone()
        return float(row[0]) if row else None

    def updates_of(self, subject: Subject) -> list[Row]:
        """Returns a subject's latest updates, oldest first."""
        query = "SELECT time, body, source FROM updates WHERE kind = ? AND name = ? ORDER BY n DESC LIMIT ?"
        return [Row(subject, *row) for row in self._execute(query, (subject.kind, subject.name, _HISTORY_ROWS))][::-1]

    def pieces_of(self, name: str, revision: int) -> Iterator[str]:
        query = "SELECT text FROM pieces WHERE name = ? AND revision = ? ORDER BY seq"
        return (text for (text,) in self._execute(query, (name, revision)))

    def updates_after(self, number: int, limit: int) -> list[tuple[int, bytes]]:
        return self._execute("SELECT n, body FROM updates WHERE n > ? ORDER BY n LIMIT ?", (number, limit)).fetchall()

    def last_number(self) -> int:
        return self._database.number("SELECT seq FROM sqlite_sequence WHERE name = 'updates'")

    def newest(self, table: Literal["updates", "alerts"], limit: int) -> list[Row]:
        rows = self._execute(f"SELECT kind, name, time, body FROM {table} ORDER BY n DESC LIMIT ?", (limit,))
        return [Row(Subject(kind, name), time, body) for kind, name, time, body in rows]
