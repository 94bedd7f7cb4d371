"""Follows a keyring file, and any file that goes with it, as they change."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from blockmark import BlockmarkError, Keyring

T = TypeVar("T")
CHECK_SECONDS = 1.0

_log = logging.getLogger(__name__)


@dataclass
class Following(Generic[T]):
    current: T | None
    broken: bool = False
    """Whether a file has changed into something that cannot be used."""


class Companion(NamedTuple, Generic[T]):
    """A second file, and a way to build from it afresh. While that fails, `build` uses its last good version."""

    path: Path
    rebuild: Callable[[Keyring], T]


class Reloading(Following[T]):
    """`current` is what `build` made of the latest keyring that could be used.

    It is None while a sound keyring has no key for the job, since going on with revoked keys would be wrong.
    """

    def __init__(
        self,
        path: Path,
        build: Callable[[Keyring], T],
        has_key: Callable[[Keyring], bool],
        companion: Companion[T] | None = None,
    ) -> None:
        self._path, self._build, self._has_key, self._companion = path, build, has_key, companion
        self._seen = self._signature()
        self._keyring = Keyring.load(path)
        super().__init__((companion.rebuild if companion else build)(self._keyring))
        threading.Thread(target=self._follow, daemon=True, name="keyring").start()

    def _signature(self) -> object:
        return _signature_of(self._path), self._companion and _signature_of(self._companion.path)

    def _follow(self) -> None:
        while True:
            time.sleep(CHECK_SECONDS)
            self.refresh()

    def refresh(self) -> None:
        signature = self._signature()
        if signature == self._seen:
            return
        self._seen = signature
        # Each by itself, so that a broken list cannot hold up a revocation.
        sound = [self._try("keyring", lambda: self._use(Keyring.load(self._path), self._build))]
        if companion := self._companion:
            sound.append(self._try(str(companion.path), lambda: self._use(self._keyring, companion.rebuild)))
        self.broken = not all(sound)
        if self.current is None:
            _log.error("the new keyring has no usable key; pausing until it has one")
        elif not self.broken:
            _log.info("reloaded the keyring: %s", ", ".join(f"{key.id} {key.status}" for key in self._keyring.keys))

    def _use(self, keyring: Keyring, build: Callable[[Keyring], T]) -> None:
        self.current, self._keyring = build(keyring) if self._has_key(keyring) else None, keyring

    @staticmethod
    def _try(name: str, reload: Callable[[], None]) -> bool:
        try:
            reload()
        except BlockmarkError as error:
            _log.error("keeping the old %s: %s", name, error)
            return False
        return True


def _signature_of(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
