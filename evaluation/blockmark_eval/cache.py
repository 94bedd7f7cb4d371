"""Keeps slow results between runs, each under a digest of all that it depends on."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import msgspec

from blockmark import ConfigError


class Cache:
    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot create {folder}: {error.strerror}") from None
        self._folder = folder

    def get[T](self, kind: type[T], inputs: object, compute: Callable[[], T]) -> T:
        path = self._folder / f"{hashlib.sha256(msgspec.json.encode(inputs)).hexdigest()[:32]}.json"
        if not path.exists():
            partial = path.with_suffix(".partial")
            partial.write_bytes(msgspec.json.encode(compute()))
            partial.replace(path)
        return msgspec.json.decode(path.read_bytes(), type=kind)
