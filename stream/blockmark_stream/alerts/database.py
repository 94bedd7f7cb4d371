"""The SQLite file under the store: opening it, its size, and living through a full disk. One thread uses it."""

import contextlib
import logging
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from blockmark import BlockmarkError, ConfigError
from blockmark_stream.alerts import schema
from blockmark_stream.step.shelf import SqliteShelf

_PAGE_BYTES = 1 << 14
_SETTINGS = (
    f"page_size={_PAGE_BYTES}",
    "locking_mode=EXCLUSIVE",  # one process owns the states
    "journal_mode=WAL",
    "synchronous=NORMAL",
    "secure_delete=ON",  # deleted text is overwritten, not just unlinked
    "cache_size=-65536",
)
_RESERVE_BYTES = 1 << 25
_ANY_PAGE_COUNT = (1 << 32) - 2

_log = logging.getLogger(__name__)


class StorageError(BlockmarkError):
    """The state cannot be written."""


class _Reserve:
    """Disk space that is held back, because SQLite needs some even to delete. It vanishes with the process."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self.size = min(_RESERVE_BYTES, shutil.disk_usage(folder).total // 4)

    def fits(self) -> bool:
        return self._most() >= self.size

    def _most(self) -> int:
        return shutil.disk_usage(self._folder).free * 2 // 3

    def claim(self) -> bool:
        """Holds back as much of it as leaves the disk some room. Returns whether it could be written."""
        self.release()
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            size = min(self.size, self._most())
            file = cleanup.enter_context(tempfile.TemporaryFile(dir=self._folder))
            file.write(bytes(size))
            file.flush()
            self._file = file
            cleanup.pop_all()
            return True
        return False

    def release(self) -> None:
        if self._file:
            self._file.close()
            self._file = None


class Database:
    def __init__(self, path: Path | None) -> None:
        """With no path, it is a temporary file that vanishes with the process."""
        self.failure: str | None = None
        """Why new results cannot be stored now."""
        self.full_since: float | None = None
        """Set while the disk is too full for the file to grow. It may still have room within."""
        try:
            if path:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                path.touch(mode=0o600)
            self._reserve = _Reserve(path.parent if path else Path(tempfile.gettempdir()))
            self._connection = sqlite3.connect(path or "", timeout=1, isolation_level=None, check_same_thread=False)
            self.execute, self.shelf = self._connection.execute, SqliteShelf(self._connection)
            # The reserve must be enough to copy the whole log into the file, and a short log is copied without a stall.
            for setting in (*_SETTINGS, f"wal_autocheckpoint={self._reserve.size // 3 // _PAGE_BYTES}"):
                self.execute(f"PRAGMA {setting}")
            version = self.number("PRAGMA user_version")
            if version < schema.FORMAT:
                self._connection.executescript(schema.script_from(version))
                self.scrub()
        except (OSError, sqlite3.Error) as error:
            cause = "another `blockmark serve` is using it" if "locked" in str(error) else error
            raise ConfigError(f"cannot use the state in {path}: {cause}; name another folder with --state") from None
        if version > schema.FORMAT:
            raise ConfigError(f"{path} has format {version} and this version reads {schema.FORMAT}; upgrade Blockmark")
        self._reserve.claim()

    def close(self) -> None:
        self._connection.close()
        self._reserve.release()

    def number(self, query: str, *values: Any) -> int:
        row = self.execute(query, values).fetchone()
        return int(row[0] or 0) if row else 0

    @property
    def used_bytes(self) -> int:
        return (self.number("PRAGMA page_count") - self.number("PRAGMA freelist_count")) * _PAGE_BYTES

    @property
    def has_room_within(self) -> bool:
        """Whether enough of the file is free to go on without growing: a twentieth, and at least 512 KB."""
        return self.number("PRAGMA freelist_count") >= max(self.number("PRAGMA page_count") // 20, 32)

    @contextlib.contextmanager
    def transaction(self, *, adds: bool = False) -> Iterator[None]:
        """Raises StorageError if nothing was written. On a full disk, one that `adds` may not use the reserve."""
        try:
            if self.full_since is not None:
                self._limit_pages(self.number("PRAGMA page_count") if adds else _ANY_PAGE_COUNT)
            self.execute("BEGIN")
            with self._connection:
                yield
        except sqlite3.OperationalError as error:
            if self.failure is None:
                _log.error("cannot write the state (%s), so events are refused until there is room", error)
            self.failure, self.full_since = str(error), self.full_since or time.monotonic()
            self._reserve.release()
            self.scrub()
            raise StorageError(f"the state cannot be written: {error}") from None

    def _limit_pages(self, count: int) -> None:
        self.execute(f"PRAGMA max_page_count={count}")

    def recover(self) -> None:
        """Takes up writing again if the disk has room, or the file has room within."""
        if self.full_since is None or not self.scrub():
            return
        if self._reserve.fits() and self._reserve.claim():
            self._limit_pages(_ANY_PAGE_COUNT)
            self.full_since = None
        if self.failure and (self.full_since is None or self.has_room_within):
            with contextlib.suppress(StorageError):
                with self.transaction():
                    self.execute(f"PRAGMA user_version={schema.FORMAT}")  # any write, to see that one works
                self.failure = None
                _log.warning("the state can be written again")

    def scrub(self) -> bool:
        """Empties the write-ahead log, which still holds what was deleted. Returns whether it could."""
        try:
            self.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except sqlite3.OperationalError:
            return False
        return True
