"""Follows a keyring file as it changes."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from blockmark import BlockmarkError, Keyring

T = TypeVar("T")
CHECK_SECONDS = 1.0

_log = logging.getLogger(__name__)


@dataclass
class Following(Generic[T]):
    current: T | None
    broken: bool = False
    """Whether the file has changed into something that cannot be used."""


class Reloading(Following[T]):
    """`current` is what `build` made of the latest keyring that could be used.

    It is None while a sound keyring has no key for the job, since going on with revoked keys would be wrong.
    """

    def __init__(self, path: Path, build: Callable[[Keyring], T], has_key: Callable[[Keyring], bool]) -> None:
        self._path, self._build, self._has_key = path, build, has_key
        self._seen = self._signature()
        super().__init__(build(Keyring.load(path)))
        threading.Thread(target=self._follow, daemon=True, name="keyring").start()

    def _signature(self) -> object:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _follow(self) -> None:
        while True:
            time.sleep(CHECK_SECONDS)
            self.refresh()

    def refresh(self) -> None:
        signature = self._signature()
        if signature == self._seen:
            return
        self._seen = signature
        try:
            keyring = Keyring.load(self._path)
            self.current = self._build(keyring) if self._has_key(keyring) else None
        except BlockmarkError as error:
            self.broken = True
            _log.error("keeping the old keyring: %s", error)
            return
        self.broken = False
        if self.current is None:
            _log.error("the new keyring has no usable key; pausing until it has one")
        else:
            _log.info("reloaded the keyring: %s", ", ".join(f"{key.id} {key.status}" for key in keyring.keys))
