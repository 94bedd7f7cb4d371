"""Keys, and the keyring file that generators and detectors share."""

import contextlib
import hashlib
import logging
import os
import re
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from numbers import Integral
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec

from blockmark.errors import ConfigError, InputError
from blockmark.prf import subkey
from blockmark.schemes import Block, Scheme
from blockmark.text.reader import reader_for
from blockmark.text.tokenizer import TokenizerRef, load_tokenizer

FORMAT = 1
MAX_KEYRING_BYTES = 1 << 20
# Public, so anyone can forge its mark. No keyring file may hold it.
DEMO_SECRET = hashlib.sha256(b"blockmark demo key: public, never for real use").digest()

Status = Literal["staged", "active", "retired", "revoked"]
PathLike = str | os.PathLike[str]

_log = logging.getLogger(__name__)


class Key(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    id: str
    format: Literal[1]
    status: Status
    created: datetime
    scheme: Scheme
    tokenizer: TokenizerRef
    secret: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]

    @classmethod
    def generate(cls, tokenizer: str, scheme: Scheme | None = None, *, staged: bool = False) -> Self:
        """A new key for a tokenizer's hub name or folder."""
        ref = reader_for(load_tokenizer(tokenizer)).tokenizer.ref
        key = cls.from_secret(secrets.token_bytes(32), ref, scheme or Block.create())
        return msgspec.structs.replace(key, status="staged") if staged else key

    @classmethod
    def from_secret(cls, secret: bytes, tokenizer: TokenizerRef, scheme: Scheme) -> Self:
        """For test vectors and benchmarks, which must be repeatable. Real keys come from `generate`."""
        now = datetime.now(UTC).replace(microsecond=0)
        return cls(_id_of(secret), 1, "active", now, scheme, tokenizer, secret)

    def check_payload(self, payload: object) -> int:
        count = self.scheme.payload_count
        if isinstance(payload, bool) or not isinstance(payload, Integral) or not 0 <= int(payload) < count:
            raise InputError("bad_payload", f"payload must be a whole number from 0 to {count - 1}, not {payload!r}")
        return int(payload)

    def __repr__(self) -> str:
        return f"Key(id={self.id!r}, status={self.status!r}, scheme={self.scheme.name!r})"

    def __rich_repr__(self) -> list[tuple[str, str]]:
        # msgspec's own version would show the secret to rich's printer and tracebacks.
        return [("id", self.id), ("status", self.status)]


def _id_of(secret: bytes) -> str:
    return subkey(secret, "id")[:6].hex()


class _Header(msgspec.Struct):
    format: int


class _File(_Header, forbid_unknown_fields=True):
    keys: list[Key]


class Keyring:
    """Keys from oldest to newest."""

    def __init__(self, keys: Iterable[Key] = ()) -> None:
        self.keys: list[Key] = []
        for key in keys:
            self.add(key)

    def __repr__(self) -> str:
        return f"Keyring({self.keys})"

    @classmethod
    def load(cls, path: PathLike) -> Self:
        try:
            with Path(path).open("rb") as file:
                data = file.read(MAX_KEYRING_BYTES + 1)
                mode = os.fstat(file.fileno()).st_mode
        except FileNotFoundError:
            raise ConfigError(f"keyring {path} does not exist; create it with `blockmark keygen`") from None
        except OSError as error:
            raise ConfigError(f"cannot read keyring {path}: {error.strerror}") from None
        try:
            keyring = cls(_decode(data))
        except ValueError as error:
            raise ConfigError(f"cannot use keyring {path}: {error}") from None
        if os.name == "posix" and mode & 0o004:
            _log.warning("keyring %s is readable by every user; run chmod 600 on it", path)
        return keyring

    def save(self, path: PathLike) -> None:
        """Replaces the file in one step, readable by its owner alone."""
        target = Path(path).resolve()
        data = msgspec.json.format(msgspec.json.encode(_File(FORMAT, self.keys))) + b"\n"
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

    @classmethod
    @contextlib.contextmanager
    def edit(cls, path: PathLike, *, create: bool = False) -> Iterator[Self]:
        """Loads, yields and saves under a lock, so that two editors cannot lose each other's keys."""
        from filelock import FileLock

        with _write_errors(path), FileLock(f"{Path(path).resolve()}.lock"):
            keyring = cls() if create and not Path(path).exists() else cls.load(path)
            yield keyring
            keyring.save(path)

    def add(self, key: Key) -> None:
        if any(key.id == other.id for other in self.keys):
            raise ConfigError(f"key {key.id} appears twice")
        self.keys.append(key)

    def set_status(self, key_id: str, status: Status) -> None:
        for index, key in enumerate(self.keys):
            if key.id == key_id:
                if key.status == "revoked" and status != "revoked":
                    raise ConfigError(f"key {key_id} is revoked, which is final; generate a new key")
                self.keys[index] = msgspec.structs.replace(key, status=status)
                return
        raise ConfigError(f"no key has the id {key_id!r}; `blockmark keys list` shows the ids")

    def marking_key(self, fingerprint: str | None = None) -> Key:
        """The newest active key, among those for one tokenizer if its fingerprint is given."""
        active = [key for key in self.keys if key.status == "active"]
        if not active:
            raise ConfigError("the keyring has no active key; run `blockmark keygen` or `keys activate`")
        for key in reversed(active):
            if fingerprint in (None, key.tokenizer.fingerprint):
                return key
        names = ", ".join(sorted({key.tokenizer.name for key in active}))
        raise ConfigError(
            f"the model's tokenizer has another fingerprint than those of the active keys ({names}); "
            "run `blockmark keygen --tokenizer` for this model"
        )

    def detecting_keys(self) -> list[Key]:
        return [key for key in self.keys if key.status != "revoked"]


def _decode(data: bytes) -> list[Key]:
    if len(data) > MAX_KEYRING_BYTES:
        raise ConfigError(f"it is larger than {MAX_KEYRING_BYTES} bytes")
    try:
        text = data.decode("utf-8-sig")
        version = msgspec.json.decode(text, type=_Header).format
        if version != FORMAT:
            raise ConfigError(f"it has format {version} and this version reads {FORMAT}; upgrade Blockmark")
        keys = msgspec.json.decode(text, type=_File).keys
    except UnicodeDecodeError:
        raise ConfigError("it is not UTF-8 text") from None
    except RecursionError:
        raise ConfigError("it is nested too deeply") from None
    except msgspec.DecodeError as error:
        # msgspec quotes unknown names and values, and a damaged file could have a secret there.
        raise ConfigError(re.sub(r"[\w+/=]{24,}", "...", str(error))) from None
    for number, key in enumerate(keys, 1):
        if key.secret == DEMO_SECRET:
            raise ConfigError("it holds the public demo key, which only `blockmark demo` accepts")
        if key.id != _id_of(key.secret):
            raise ConfigError(f"key number {number} is damaged: its id does not belong to its secret")
    return keys


@contextlib.contextmanager
def _write_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot write keyring {path}: {error.strerror}") from None
