"""Follows keyrings and issued lists as their files change. Nothing that is wrong in them may hold up a revocation."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from blockmark import BlockmarkError, Key, Keyring

CHECK_SECONDS = 1.0
# A cause may lie outside the files, such as a tokenizer's folder. So a failure is retried, ever less often.
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 2.0, 60.0

_log = logging.getLogger(__name__)


@dataclass
class Following[T]:
    current: T | None
    broken: bool = False
    """Whether a file has changed into something that cannot be used, as a whole or in part."""


class Lists(NamedTuple):
    """The files of issued lists, and a way to read them again. While that fails, `build` uses what it last read."""

    paths: Sequence[Path]
    read: Callable[[Keyring], None]
    version: Callable[[], object] = lambda: None
    """Changes with the lists that are in no file."""


_NO_LISTS = Lists((), lambda _: None)


class Reloading[T](Following[T]):
    """`current` is what `build` made of the keys that can be used.

    It is None while none of them does the job, since going on with revoked keys would be wrong.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        build: Callable[[Keyring], T],
        has_key: Callable[[Keyring], bool],
        lists: Lists = _NO_LISTS,
    ) -> None:
        self._build, self._has_key = build, has_key
        self._building = threading.Lock()
        # Each has its own thread, because a long list takes a while to read.
        self._key_watch = _Watch(paths, self._reload_keyrings, self._note_problems)
        self._list_watch = _Watch(lists.paths, lambda: self._reload_lists(lists), self._note_problems, lists.version)
        self._files = {path: Keyring.load(path) for path in paths}
        self._in_use = self._latest = Keyring.merged(self._files.values())
        lists.read(self._latest)
        self._key_watch.problems = list(self._latest.problems)
        super().__init__(build(self._latest), broken=bool(self._latest.problems))
        for watch in (self._key_watch, self._list_watch):
            threading.Thread(target=watch.run, daemon=True, name="reloading").start()

    def _note_problems(self) -> None:
        self.broken = bool(self._key_watch.problems or self._list_watch.problems)

    def _reload_keyrings(self) -> list[str]:
        problems = []
        for path in self._files:
            try:
                self._files[path] = Keyring.load(path)
            except Exception as error:
                problems.append(f"keeping the old keyring: {_cause(error)}")
        before, self._latest = self._latest, Keyring.merged(self._files.values())
        problems += self._latest.problems
        issuers = {key.id: key.issuer for key in self._latest.keys}
        if any(issuers.get(key.id, key.issuer) != key.issuer for key in before.keys):
            self._list_watch.reload_soon()  # lists are bound to the names of issuers
        with self._building:
            if self._latest.keys != self._in_use.keys:
                problems += self._use_all_that_work(self._latest)
        if self.current is None:
            _log.error("the keyring has no usable key; pausing until it has one")
        elif not problems:
            _log.info("reloaded the keyring: %s", ", ".join(f"{key.id} {key.status}" for key in self._latest.keys))
        return problems

    def _use_all_that_work(self, keyring: Keyring) -> list[str]:
        if self._try_to_use(keyring) is None:
            return []
        causes = {key.id: cause for key in keyring.keys if (cause := self._why_unusable(key))}
        working = Keyring(key for key in keyring.keys if key.id not in causes)
        # A key that works from memory, though its tokenizer has gone, is given up only for a change of status.
        unchanged = all(key in keyring.keys for key in self._in_use.keys)
        if unchanged and any(key.id in causes for key in self._in_use.keys):
            return [f"keeping the old keyring: {cause}" for cause in causes.values()]
        problems = [f"going on without key {key_id}: {cause}" for key_id, cause in causes.items()]
        if cause := self._try_to_use(working):
            self.current, self._in_use = None, Keyring()
            problems.append(f"cannot use the keyring: {cause}")
        return problems

    def _why_unusable(self, key: Key) -> str | None:
        try:
            self._make(Keyring([key]))
        except Exception as error:
            return _cause(error)
        return None

    def _try_to_use(self, keyring: Keyring) -> str | None:
        """Returns why it could not."""
        try:
            self.current, self._in_use = self._make(keyring), keyring
        except Exception as error:
            return _cause(error)
        return None

    def _make(self, keyring: Keyring) -> T | None:
        return self._build(keyring) if self._has_key(keyring) else None

    def _reload_lists(self, lists: Lists) -> list[str]:
        try:
            lists.read(self._latest)
        except Exception as error:
            return [f"keeping the old list of issued ids: {_cause(error)}"]
        with self._building:
            if cause := self._try_to_use(self._in_use):
                return [f"keeping the old list of issued ids: {cause}"]
        _log.info("reloaded the list of issued ids")
        return []


class _Watch:
    """Calls `reload` whenever some files or a `version` change. That returns what is wrong with them."""

    def __init__(
        self,
        paths: Sequence[Path],
        reload: Callable[[], list[str]],
        on_reload: Callable[[], None],
        version: Callable[[], object] = lambda: None,
    ) -> None:
        self._paths, self._reload, self._on_reload, self._version = paths, reload, on_reload, version
        self._seen: list[object] | None = self._signatures()
        self.problems: list[str] = []

    def reload_soon(self) -> None:
        self._seen = None

    def run(self) -> None:
        tried, retry_after = time.monotonic(), _FIRST_RETRY_SECONDS
        while True:
            time.sleep(CHECK_SECONDS)
            signatures = self._signatures()
            if signatures != self._seen:
                self._seen, retry_after, logged = signatures, _FIRST_RETRY_SECONDS, []
            elif self.problems and time.monotonic() - tried > retry_after:
                retry_after, logged = min(2 * retry_after, _LAST_RETRY_SECONDS), self.problems
            else:
                continue
            try:
                self.problems = self._reload()
            except Exception as error:  # this thread must outlive any bug, or revocations would go unnoticed
                self.problems = [f"cannot reload: {_cause(error)}"]
            self._on_reload()
            tried = time.monotonic()
            for problem in self.problems:
                if problem not in logged:
                    _log.error("%s", problem)

    def _signatures(self) -> list[object]:
        return [*map(_signature_of, self._paths), self._version()]


def _signature_of(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _cause(error: Exception) -> str:
    """An unforeseen error's message might quote a secret, so only its type is shown."""
    return str(error) if isinstance(error, BlockmarkError | OSError) else type(error).__name__
