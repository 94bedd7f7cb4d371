"""The tables of the SQLite file, and the steps that bring an older file up to them."""

from blockmark_stream.step import shelf

FORMAT = 2

# What format 1 lacks. `author` is a post's, and `stamp` is the timestamp of a subject's first event in Kafka, or 0.
_ADDED = f"""
ALTER TABLE updates ADD COLUMN author TEXT;
ALTER TABLE updates ADD COLUMN stamp REAL NOT NULL DEFAULT 0;
ALTER TABLE alerts ADD COLUMN author TEXT;
ALTER TABLE alerts ADD COLUMN stamp REAL NOT NULL DEFAULT 0;
CREATE INDEX updates_by_author ON updates (author) WHERE author IS NOT NULL;
CREATE INDEX alerts_by_author ON alerts (author) WHERE author IS NOT NULL;
CREATE TABLE erased (kind TEXT NOT NULL, name TEXT NOT NULL, stamp REAL, time REAL, PRIMARY KEY (kind, name));
CREATE INDEX erased_by_time ON erased (time);
{shelf.TABLE}
CREATE TABLE shelf_size (bytes INTEGER NOT NULL);
INSERT INTO shelf_size VALUES (0);
CREATE TRIGGER shelf_grows AFTER INSERT ON shelf
BEGIN UPDATE shelf_size SET bytes = bytes + length(new.key) + length(new.value); END;
CREATE TRIGGER shelf_changes AFTER UPDATE ON shelf
BEGIN UPDATE shelf_size SET bytes = bytes + length(new.value) - length(old.value); END;
CREATE TRIGGER shelf_shrinks AFTER DELETE ON shelf
BEGIN UPDATE shelf_size SET bytes = bytes - length(old.key) - length(old.value); END;
CREATE TABLE states (kind TEXT NOT NULL, name TEXT NOT NULL, state BLOB, PRIMARY KEY (kind, name));
CREATE TABLE clock (now REAL NOT NULL);
CREATE INDEX pieces_by_end ON pieces (ended);
"""

# `kind` and `name` are a Subject. `source` is a flagged whole post's text, or where a flagged text is in Kafka.
# `ended` is null while a piece's stream is open.
_NEW = f"""
CREATE TABLE updates (
    n INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL, time REAL, body BLOB, source TEXT, kind TEXT NOT NULL
);
CREATE INDEX updates_by_id ON updates (name);
CREATE TABLE alerts (
    n INTEGER PRIMARY KEY, name TEXT NOT NULL, time REAL, body BLOB, alert_id TEXT UNIQUE, kind TEXT NOT NULL
);
CREATE INDEX alerts_by_id ON alerts (name);
CREATE TABLE pieces (
    n INTEGER PRIMARY KEY, name TEXT NOT NULL, time REAL, revision INTEGER, seq INTEGER, text TEXT, ended REAL,
    UNIQUE (name, revision, seq)
);
{_ADDED}
"""

# Format 1 told an author by a name in bytes, and an issued list by a name too long for a post.
# Bytes sort after all text, so `>= x''` finds them by the index.
_FROM_1 = f"""
ALTER TABLE updates RENAME COLUMN id TO name;
ALTER TABLE updates ADD COLUMN kind TEXT NOT NULL DEFAULT 'post';
UPDATE updates SET kind = 'author', name = CAST(name AS TEXT) WHERE name >= x'';
ALTER TABLE alerts RENAME COLUMN id TO name;
ALTER TABLE alerts ADD COLUMN kind TEXT NOT NULL DEFAULT 'post';
UPDATE alerts SET kind = 'author', name = CAST(name AS TEXT) WHERE name >= x'';
ALTER TABLE pieces RENAME COLUMN id TO name;
ALTER TABLE pieces ADD COLUMN ended REAL;
ALTER TABLE states RENAME TO old_states;
{_ADDED}
INSERT INTO shelf SELECT CAST('a' || CAST(id AS TEXT) AS BLOB), state FROM old_states WHERE id >= x'';
INSERT INTO states SELECT 'list', substr(id, 1025), state FROM old_states WHERE id < x'' AND length(id) > 1024;
INSERT INTO states SELECT 'post', id, state FROM old_states WHERE id < x'' AND length(id) <= 1024;
DROP TABLE old_states;
"""


def script_from(version: int) -> str:
    """Returns the one transaction that takes a file of an earlier format, or an empty one (0), to FORMAT."""
    changes = {0: _NEW, 1: _FROM_1}[version]
    return f"BEGIN; {changes} PRAGMA user_version = {FORMAT}; COMMIT;"
