"""Runs work on the ledger's SQLite file or PostgreSQL database. No error or name that leaves here has its password."""

import contextlib
import os
import re
import sqlite3
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import filelock
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from blockmark.errors import ConfigError, LedgerError

LATEST_REVISION = "1"
VERSION_TABLE = "blockmark_version"
_MIGRATION_LOCK = 0xB10C
# Calls that have been given up may still be waiting. No further one starts while there are this many.
_MOST_CALLS = 64
_LOCK_SECONDS = 60
# Whatever looks like a URL or a libpq connection string is no file's name, since it might hold a password.
_CONNECTION_STRING = re.compile(r"[A-Za-z][\w+]+:|.*(://|password\s*=)", re.DOTALL)
_SQLITE_SETTINGS = (
    # An id that was given out must outlast a power failure, or another account would get it.
    "synchronous = FULL",
    "secure_delete = ON",
    "cache_size = -65536",
    f"journal_size_limit = {1 << 26}",
)
_POSTGRESQL_SETTINGS = {"connect_timeout": "5", "tcp_user_timeout": "30000", "keepalives_idle": "10"}


class Database:
    def __init__(self, location: str, *, create: bool) -> None:
        """A file is opened, or made, at once. A server is first asked for when there is work."""
        url = _url_of(location)
        self._file = Path(url.database or "") if url.get_backend_name() == "sqlite" else None
        self.name = str(self._file or f"{url.host or 'localhost'}/{url.database or ''}")
        self._passwords = [word for word in (url.password, *url.normalized_query.get("password", ())) if word]
        if self._file and not (create or self._file.exists()):
            raise ConfigError(f"there is no ledger at {self._file}")
        self._engine = _open_file(self._file) if self._file else _open_server(url)
        self._calls = threading.BoundedSemaphore(_MOST_CALLS)
        self._is_migrated = False
        if self._file:
            with contextlib.suppress(LedgerError):
                self.read(lambda _: None)

    def read[T](self, work: Callable[[sa.Connection], T], seconds: float | None = None) -> T:
        """Runs some queries. Raises LedgerError if they fail, or take longer than `seconds`."""
        return self._within(seconds, lambda: self._run(work))

    def write[T](self, work: Callable[[sa.Connection], T], seconds: float | None = None) -> T:
        """Runs one transaction. One that takes longer than `seconds` may still be committed afterwards."""

        def in_transaction(connection: sa.Connection) -> T:
            with self._transaction(connection):
                return work(connection)

        return self.read(in_transaction, seconds)

    def scrub(self) -> None:
        """Removes the old copies of deleted rows from SQLite's log. PostgreSQL leaves that to its vacuum."""
        if self._file:
            self.read(lambda connection: connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all())

    def close(self) -> None:
        self._engine.dispose()

    def _within[T](self, seconds: float | None, call: Callable[[], T]) -> T:
        """A frozen server times out nothing, and an executor's threads would keep the process from ending."""
        if seconds is None:
            return call()
        if not self._calls.acquire(timeout=seconds):
            raise LedgerError(f"the ledger {self.name} has not answered earlier calls")
        answer: Future[T] = Future()

        def answer_call() -> None:
            try:
                answer.set_result(call())
            except Exception as error:
                answer.set_exception(error)
            finally:
                self._calls.release()

        threading.Thread(target=answer_call, daemon=True, name="ledger").start()
        try:
            return answer.result(seconds)
        except TimeoutError:
            raise LedgerError(f"the ledger {self.name} did not answer within {seconds:.2g} s") from None

    def _run[T](self, work: Callable[[sa.Connection], T]) -> T:
        try:
            with self._engine.connect() as connection:
                if not self._is_migrated:
                    self._migrate(connection)
                return work(connection)
        except (sa.exc.DBAPIError, sa.exc.TimeoutError, filelock.Timeout) as error:
            cause = getattr(error, "orig", error)
        # Raised out here, so that it has no context whose message could hold more.
        if getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
            raise ConfigError(f"{self.name} is not a SQLite file; give a ledger's file, or a new name")
        reason = next(iter(str(cause).splitlines()), type(cause).__name__)
        for password in self._passwords:
            reason = reason.replace(password, "***")
        raise LedgerError(f"cannot use the ledger {self.name}: {reason}")

    @contextlib.contextmanager
    def _transaction(self, connection: sa.Connection) -> Iterator[None]:
        """SQLite must take its lock at once, or two writers that have both read would fail each other."""
        connection.exec_driver_sql("BEGIN IMMEDIATE" if self._file else "BEGIN")
        yield  # after an error, the pool rolls the connection back
        connection.exec_driver_sql("COMMIT")

    def _migrate(self, connection: sa.Connection) -> None:
        if _revision_of(connection) != LATEST_REVISION:
            with contextlib.ExitStack() as locks:
                if self._file:
                    # SQLite does not wait for its own lock while it changes the journal's mode.
                    locks.enter_context(filelock.FileLock(f"{self._file}.lock", _LOCK_SECONDS, mode=0o600))
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL").all()
                locks.enter_context(self._transaction(connection))
                if not self._file:
                    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
                self._upgrade(connection)
        self._is_migrated = True

    def _upgrade(self, connection: sa.Connection) -> None:
        # Importing Alembic takes longer than most commands' whole work on the ledger.
        from alembic import command, config, util

        settings = config.Config(attributes={"connection": connection, "version_table": VERSION_TABLE})
        settings.set_main_option("script_location", "blockmark.ledger:migrations")
        try:
            with _alembic_is_free:
                command.upgrade(settings, "head")
        except util.CommandError:
            raise ConfigError(f"the ledger {self.name} was made by a later version; upgrade Blockmark") from None


# Alembic keeps a migration's context in a global.
_alembic_is_free = threading.Lock()


def insert_new(connection: sa.Connection, table: sa.Table) -> Any:
    """Returns an INSERT that passes over a row whose primary key is taken."""
    dialect = sqlite if connection.dialect.name == "sqlite" else postgresql
    return dialect.insert(table).on_conflict_do_nothing()


def _revision_of(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()


def _url_of(location: str) -> sa.URL:
    if not _CONNECTION_STRING.match(location):
        return sa.URL.create("sqlite", database=location)
    with contextlib.suppress(sa.exc.ArgumentError, ValueError):
        url = sa.make_url(location)
        if url.drivername == "sqlite":
            return url
        # After a bare @ in a password, the rest of it would be taken for the host or the database.
        if url.get_backend_name() in ("postgresql", "postgres") and location.count("@") <= (url.username is not None):
            return url.set(drivername="postgresql+psycopg")
    raise ConfigError(
        "a ledger is a SQLite file or postgresql://USER:PASSWORD@HOST:PORT/DATABASE; write any other @ as %40"
    )


def _open_file(path: Path) -> sa.Engine:
    if not path.is_file():
        try:
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        except OSError as error:
            raise ConfigError(f"cannot make the ledger {path}: {error.strerror}") from None
    engine = _engine_for(sa.URL.create("sqlite", database=str(path.resolve())), connect_args={"timeout": _LOCK_SECONDS})

    @sa.event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        for setting in _SQLITE_SETTINGS:
            connection.execute(f"PRAGMA {setting}")

    return engine


def _open_server(url: sa.URL) -> sa.Engine:
    try:
        return _engine_for(url.set(query=_POSTGRESQL_SETTINGS | dict(url.query)), pool_pre_ping=True)
    except ModuleNotFoundError:
        raise ConfigError("a PostgreSQL ledger needs psycopg: install blockmark[postgresql]") from None


def _engine_for(url: sa.URL, **options: Any) -> sa.Engine:
    return sa.create_engine(url, isolation_level="AUTOCOMMIT", hide_parameters=True, **options)
