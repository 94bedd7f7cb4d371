"""The keyring that generators and detectors share."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import msgspec

from blockmark import key_file
from blockmark.errors import ConfigError
from blockmark.key import DEMO_SECRETS, Key, Status, check_issuer
from blockmark.key_file import Entry, UnknownKey

__all__ = ["DEMO_SECRETS", "Key", "Keyring", "Status"]

PathLike = str | os.PathLike[str]

_log = logging.getLogger(__name__)


class Keyring:
    """Keys from oldest to newest, each with its issuer."""

    def __init__(self, keys: Iterable[Key] = ()) -> None:
        self._entries: list[Entry] = []
        self._unnamed: set[str] = set()
        """The key ids whose file names no issuer. They belong to the one that is named after the file's first key."""
        for key in keys:
            self.add(key)

    def __repr__(self) -> str:
        return f"Keyring({self.keys})"

    @property
    def entries(self) -> list[Entry]:
        """Every key in the file's order, including those that this version does not know."""
        return list(self._entries)

    @property
    def keys(self) -> list[Key]:
        """The keys that this version knows, whatever their status."""
        return [entry for entry in self._entries if isinstance(entry, Key)]

    @property
    def problems(self) -> list[str]:
        """One sentence for each key that is left out although it is not revoked."""
        return [entry.problem for entry in self._entries if isinstance(entry, UnknownKey) and entry.status != "revoked"]

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Reads a keyring file. A key that this version does not know is left out, and named in `problems`."""
        try:
            with Path(path).open("rb") as file:
                data = file.read(key_file.MAX_KEYRING_BYTES + 1)
                mode = os.fstat(file.fileno()).st_mode
        except FileNotFoundError:
            raise ConfigError(f"keyring {path} does not exist; create it with `blockmark keygen`") from None
        except OSError as error:
            raise ConfigError(f"cannot read keyring {path}: {error.strerror}") from None
        try:
            keyring = cls._from_file(key_file.decode(data))
        except ValueError as error:
            raise ConfigError(f"cannot use keyring {path}: {error}") from None
        if os.name == "posix" and mode & 0o004:
            _log.warning("keyring %s is readable by every user; run chmod 600 on it", path)
        for problem in keyring.problems:
            _log.warning("keyring %s: %s", path, problem)
        return keyring

    @classmethod
    def _from_file(cls, entries: list[Entry]) -> Self:
        keyring = cls()
        keyring._unnamed = {entry.id for entry in entries if not entry.issuer}
        for entry in entries:
            keyring._append(msgspec.structs.replace(entry, issuer=entry.issuer or entries[0].id))
        return keyring

    @classmethod
    def merged(cls, keyrings: Iterable[Keyring]) -> Self:
        """Joins keyrings. A key that several hold counts once, and is revoked if any of them revokes it."""
        copies: dict[str, list[tuple[Entry, Keyring]]] = {}
        for keyring in keyrings:
            for entry in keyring._entries:
                copies.setdefault(entry.id, []).append((entry, keyring))
        merged = cls()
        for key_id, found in copies.items():
            # The first copy counts, unless a later one can be used where it cannot, or names its issuer.
            best, _ = min(found, key=lambda copy: (isinstance(copy[0], UnknownKey), key_id in copy[1]._unnamed))
            merged._append(best)
            if any(entry.status == "revoked" for entry, _ in found):
                merged.set_status(key_id, "revoked")
        return merged

    def save(self, path: PathLike) -> None:
        """Replaces the file in one step, readable by its owner alone."""
        target = Path(path).resolve()
        data = key_file.encode([self._as_stored(entry) for entry in self._entries])
        with _write_errors(path), contextlib.ExitStack() as cleanup:
            descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
            cleanup.callback(Path(name).unlink, missing_ok=True)
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(descriptor)
                if os.name == "posix" and os.geteuid() == 0 and target.exists():
                    # Rotating under sudo must not lock the service's own user out.
                    os.fchown(descriptor, target.stat().st_uid, target.stat().st_gid)
            Path(name).replace(target)

    def _as_stored(self, entry: Entry) -> Entry:
        """A key that came without an issuer is saved without one, since the first release refuses that field."""
        return msgspec.structs.replace(entry, issuer="") if entry.id in self._unnamed else entry

    @classmethod
    @contextlib.contextmanager
    def edit(cls, path: PathLike, *, create: bool = False) -> Iterator[Self]:
        """Loads, yields and saves under a lock, so that two editors cannot lose each other's keys."""
        from filelock import FileLock

        with _write_errors(path), FileLock(f"{Path(path).resolve()}.lock"):
            keyring = cls() if create and not Path(path).exists() else cls.load(path)
            yield keyring
            keyring.save(path)

    def add(self, key: Key) -> Key:
        """Appends a key, and returns it with its issuer.

        A key that names none takes that of the newest key for its tokenizer, or else of the newest key.
        The first key's issuer is named after that key's id.
        """
        if not key.issuer:
            same_tokenizer = [old for old in self.keys if old.tokenizer.fingerprint == key.tokenizer.fingerprint]
            earlier = same_tokenizer or self._entries
            key = msgspec.structs.replace(key, issuer=earlier[-1].issuer if earlier else key.id)
        self._append(key)
        return key

    def _append(self, entry: Entry) -> None:
        if any(entry.id == other.id for other in self._entries):
            raise ConfigError(f"key {key_file.redact(entry.id)} appears twice")
        if isinstance(entry, Key):
            check_issuer(entry.issuer)
        self._entries.append(entry)

    def set_status(self, key_id: str, status: Status) -> None:
        """Changes a key's status. A key that this version does not know can only be revoked."""
        index = self._index_of(key_id)
        entry = self._entries[index]
        if entry.status == "revoked" and status != "revoked":
            raise ConfigError(f"key {key_id} is revoked, which is final; generate a new key")
        if isinstance(entry, UnknownKey) and status == "revoked":
            self._entries[index] = entry.revoked()
        else:
            self._entries[index] = msgspec.structs.replace(_known(entry), status=status)

    def set_issuer(self, key_id: str, issuer: str) -> None:
        index = self._index_of(key_id)
        self._entries[index] = msgspec.structs.replace(_known(self._entries[index]), issuer=check_issuer(issuer))
        self._unnamed.discard(key_id)

    def _index_of(self, key_id: str) -> int:
        for index, entry in enumerate(self._entries):
            if entry.id == key_id:
                return index
        raise ConfigError(f"no key has the id {key_id!r}; `blockmark keys list` shows the ids")

    def marking_keys(self, fingerprint: str | None = None) -> list[Key]:
        """Returns the keys that can mark, newest first: those for one tokenizer, if its fingerprint is given."""
        return [key for key in reversed(self.keys) if key.can_mark and fingerprint in (None, key.tokenizer.fingerprint)]

    def marking_key(self, fingerprint: str | None = None) -> Key:
        """Returns the first of `marking_keys`, or raises ConfigError."""
        if own := self.marking_keys(fingerprint):
            return own[0]
        active = self.marking_keys()
        if not active:
            raise ConfigError("the keyring has no active key that marks; run `blockmark keygen` or `keys activate`")
        names = ", ".join(sorted({key.tokenizer.name for key in active}))
        raise ConfigError(
            f"the model's tokenizer has another fingerprint than those of the active keys ({names}); "
            "run `blockmark keygen --tokenizer` for this model"
        )

    def detecting_keys(self) -> list[Key]:
        return [key for key in self.keys if key.status != "revoked"]


def _known(entry: Entry) -> Key:
    if isinstance(entry, UnknownKey):
        raise ConfigError(f"this version can only revoke key {entry.id}: {entry.reason}; upgrade Blockmark")
    return entry


@contextlib.contextmanager
def _write_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot write keyring {path}: {error.strerror}") from None
