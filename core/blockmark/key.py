"""One key: a secret, the scheme that uses it, and whose ids it carries."""

import hashlib
import secrets
from datetime import UTC, datetime
from numbers import Integral
from typing import Annotated, Literal, Self

import msgspec

from blockmark.errors import ConfigError, InputError
from blockmark.prf import subkey
from blockmark.schemes import Scheme, Weave, format_of, has_marker
from blockmark.text.reader import reader_for
from blockmark.text.tokenizer import TokenizerRef, load_tokenizer

# Public, so anyone can forge their marks. No keyring file may hold one.
DEMO_SECRETS = (
    hashlib.sha256(b"blockmark demo key: public, never for real use").digest(),
    hashlib.sha256(b"blockmark second demo key: public, never for real use").digest(),
)
MAX_ISSUER_LENGTH = 64
MAX_ACCOUNT_LENGTH = 512

Status = Literal["staged", "active", "retired", "revoked"]


class Key(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    id: str
    format: int
    """The version of its scheme."""
    status: Status
    created: datetime
    scheme: Scheme
    tokenizer: TokenizerRef
    secret: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
    issuer: str = ""
    """Who hands out its payloads. Keys of one issuer mean the same by a payload. A keyring fills in an empty one."""

    @classmethod
    def generate(cls, tokenizer: str, scheme: Scheme | None = None, *, staged: bool = False, issuer: str = "") -> Self:
        """Makes a new key for a tokenizer's hub name or folder. The scheme is weave, unless another is given."""
        ref = reader_for(load_tokenizer(tokenizer)).tokenizer.ref
        key = cls.from_secret(secrets.token_bytes(32), ref, scheme or Weave.create(), issuer=issuer)
        return msgspec.structs.replace(key, status="staged") if staged else key

    @classmethod
    def from_secret(cls, secret: bytes, tokenizer: TokenizerRef, scheme: Scheme, *, issuer: str = "") -> Self:
        """Makes the key of a given secret, for test vectors and benchmarks. Real keys come from `generate`."""
        return cls(
            id=key_id_of(secret),
            format=format_of(scheme),
            status="active",
            created=datetime.now(UTC).replace(microsecond=0),
            scheme=scheme,
            tokenizer=tokenizer,
            secret=secret,
            issuer=issuer,
        )

    @property
    def can_mark(self) -> bool:
        """Whether the key is active, and its scheme writes marks as well as reading them."""
        return self.status == "active" and has_marker(self.scheme)

    def check_payload(self, payload: object) -> int:
        """Returns the payload as an int, or raises InputError if this key cannot carry it."""
        return check_payload(payload, self.scheme.payload_count)

    def __repr__(self) -> str:
        return f"Key(id={self.id!r}, status={self.status!r}, scheme={self.scheme.name!r})"

    def __rich_repr__(self) -> list[tuple[str, str]]:
        # msgspec's own version would show the secret to rich's printer and tracebacks.
        return [("id", self.id), ("status", self.status)]


def key_id_of(secret: bytes) -> str:
    return subkey(secret, "id")[:6].hex()


def check_payload(payload: object, count: int) -> int:
    """Returns the payload as an int, or raises InputError unless it is a whole number below `count`."""
    if isinstance(payload, bool) or not isinstance(payload, Integral) or not 0 <= int(payload) < count:
        raise InputError("bad_payload", f"payload must be a whole number from 0 to {count - 1}, not {payload!r}")
    return int(payload)


def check_account(account: object) -> str:
    """Returns the account, or raises InputError. It is not quoted, since it may be a person's name."""
    if not isinstance(account, str) or not 0 < len(account) <= MAX_ACCOUNT_LENGTH:
        raise InputError("bad_account", f"an account must be a string of 1 to {MAX_ACCOUNT_LENGTH} characters")
    if account.encode(errors="ignore").decode() != account:
        raise InputError("bad_account", "an account must be valid Unicode, and this one has a lone surrogate")
    return account


def check_issuer(name: str) -> str:
    """Returns the name, or raises ConfigError. It has no "=", which parts it from the file in `--payloads`."""
    if not (0 < len(name) <= MAX_ISSUER_LENGTH and name.isprintable() and name == name.strip() and "=" not in name):
        # The name is not quoted, since a damaged file could have a secret in its place.
        raise ConfigError(
            f'an issuer\'s name has 1 to {MAX_ISSUER_LENGTH} printable characters, with no "=" and no space at its ends'
        )
    return name
