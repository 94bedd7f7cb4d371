"""A processor's local copy of its pools. The changelog has the truth, and this spares memory and restores."""

import itertools
import math
import shutil
import threading
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
import rocksdict
from filelock import FileLock, Timeout

from blockmark import ConfigError
from blockmark_stream.step.shelf import Row

# The position sorts last.
_ERASED, _POSITION = b"\xfferased", b"\xff\xff"
# A broker forgets removals after a day, so an older copy could keep an author who has been erased.
_TRUSTED_SECONDS = 12 * 3600
# A partition often comes back, as when the processors are restarted one by one.
_UNUSED_SECONDS = 600
_SCRUB_SECONDS = 3600
# A write holds the interpreter's lock.
_ROWS_PER_WRITE = 500
# For all of a processor's partitions together.
_CACHE_BYTES, _UNFLUSHED_BYTES = 1 << 27, 1 << 28


class Disk:
    """One processor's folder. Those that share a `--state` each take the first that is free."""

    def __init__(self, state: Path) -> None:
        try:
            state.mkdir(mode=0o700, parents=True, exist_ok=True)
            for number in itertools.count():
                self.folder = state / f"processor-{number}"
                self.folder.mkdir(mode=0o700, exist_ok=True)
                self._lock = FileLock(self.folder / "lock")
                try:
                    self._lock.acquire(blocking=False)
                    break
                except Timeout:
                    continue
        except OSError as error:
            raise ConfigError(f"cannot keep state in {state}: {error}; name another folder with --state") from None
        self._options = _options()

    def new_file(self, name: str) -> Path:
        """Returns a place for a file that does not outlast the process."""
        for old in self.folder.glob(f"{name}*"):
            old.unlink()
        return self.folder / name

    def shelf(self, name: str, log_end: int) -> RocksShelf:
        """Opens the copy of a changelog's partition that ends at this offset, or else an empty one."""
        path = self.folder / "pools" / name
        try:
            shelf = RocksShelf(path, self._options)
            if shelf.next_offset <= log_end and time.time() - shelf.written_at < _TRUSTED_SECONDS:
                return shelf
            shelf.close()
        except Exception:  # rocksdict has no type of its own for a damaged folder
            pass
        shutil.rmtree(path, ignore_errors=True)
        return RocksShelf(path, self._options)

    def remove_shelves(self, *, but: Container[str]) -> None:
        """A copy that nobody keeps up would never hear of an erasure."""
        for path in self.folder.glob("pools/*"):
            if path.name not in but and time.time() - path.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(path)


def _options() -> rocksdict.Options:
    table = rocksdict.BlockBasedOptions()
    table.set_block_cache(rocksdict.Cache(_CACHE_BYTES))
    table.set_bloom_filter(10, False)
    options = rocksdict.Options(raw_mode=True)
    options.set_block_based_table_factory(table)
    options.set_write_buffer_manager(rocksdict.WriteBufferManager(_UNFLUSHED_BYTES, False))
    options.set_write_buffer_size(1 << 24)
    options.set_memtable_prefix_bloom_ratio(0.02)
    options.set_memtable_whole_key_filtering(True)
    options.set_compression_type(rocksdict.DBCompressionType.none())  # most of a state is hashes
    options.set_keep_log_file_num(1)
    return options


class RocksShelf:
    """Writes stay in memory until the changelog has them too, so the disk is never ahead of that."""

    def __init__(self, path: Path, options: rocksdict.Options) -> None:
        self._path, self._rows = path, rocksdict.Rdict(str(path), options)
        position = self._rows.get(_POSITION)
        known = msgspec.msgpack.decode(position, type=tuple[int, float]) if position else (0, time.time())
        self.next_offset, self.written_at = known
        """The changelog's first record that it lacks, and when that was so."""
        self._waiting: dict[bytes, bytes | None] = {}
        self._scrubber: threading.Thread | None = None
        self._scrubbed = -math.inf
        self._erased = bool(self._rows.get(_ERASED))
        """Whether its files may have old copies of what has been erased."""

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        waiting = self._waiting  # first, since another thread may be storing them
        stored = self._rows.get(list(keys)) or []
        return list(map(waiting.get, keys, stored, strict=True)) if waiting else stored

    def write(self, changes: Mapping[bytes, bytes | None]) -> None:
        self._waiting.update(changes)

    def between(self, after: bytes, before: bytes, limit: int) -> list[Row]:
        rows = itertools.islice(self._rows.items(from_key=after + b"\0"), limit)
        return [(key, value) for key, value in rows if isinstance(key, bytes) and key < before]

    def store(self, next_offset: int) -> Iterator[None]:
        """Stores the waiting writes, which the changelog has up to this offset. It yields between short parts.

        They go in the order of their keys, which is quickest. If it is cut short, the changelog gives the rest again.
        """
        self.next_offset = next_offset
        self._waiting[_POSITION] = msgspec.msgpack.encode((next_offset, time.time()))
        waiting = self._waiting
        for keys in itertools.batched(sorted(waiting), _ROWS_PER_WRITE, strict=False):
            batch = rocksdict.WriteBatch(raw_mode=True)
            for key in keys:
                if (value := waiting[key]) is None:
                    batch.delete(key)
                else:
                    batch.put(key, value)
            self._rows.write(batch)
            yield
        self._waiting = {}

    def note_erasure(self) -> None:
        """Call it before storing what has been erased."""
        self._rows.put(_ERASED, b"1")
        self._erased = True

    def scrub(self) -> None:
        """Rewrites its files in the background, if they hold erased states and it has not done so within the hour."""
        if self._erased and time.monotonic() - self._scrubbed > _SCRUB_SECONDS:
            self._erased, self._scrubbed = False, time.monotonic()
            self._scrubber = threading.Thread(target=self._rewrite, daemon=True)
            self._scrubber.start()

    def _rewrite(self) -> None:
        options = rocksdict.CompactOptions()
        options.set_bottommost_level_compaction(rocksdict.BottommostLevelCompaction.force())
        self._rows.compact_range(None, None, options)
        if not self._erased:
            self._rows.delete(_ERASED)

    def close(self) -> None:
        if self._scrubber:
            self._scrubber.join()
        self._rows.close()
        self._path.touch()
