"""Turns a keyring file's bytes into keys and back. Keys from a later version pass through untouched."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from blockmark.errors import ConfigError
from blockmark.key import DEMO_SECRETS, Key, key_id_of
from blockmark.schemes import FORMATS, Scheme

FILE_FORMAT = 1
MAX_KEYRING_BYTES = 1 << 20


class UnknownKey(msgspec.Struct, frozen=True):
    """A key with a format, scheme or field that this version does not know. It neither marks nor detects."""

    id: str
    status: str
    issuer: str
    reason: str
    fields: dict[str, Any]
    """All that the file holds of it, including its secret."""

    @property
    def problem(self) -> str:
        return f"key {redact(self.id)} is left out, so its marks are not found: {self.reason}; upgrade Blockmark"

    def revoked(self) -> UnknownKey:
        return msgspec.structs.replace(self, status="revoked", fields=self.fields | {"status": "revoked"})

    def __repr__(self) -> str:
        return f"UnknownKey(id={redact(self.id)!r})"

    def __rich_repr__(self) -> list[tuple[str, str]]:
        return [("id", redact(self.id))]


Entry = Key | UnknownKey


class _Header(msgspec.Struct):
    format: int


class _File(_Header, forbid_unknown_fields=True):
    keys: list[Any]


class _KeyHeader(msgspec.Struct):
    """The fields that keys of every format have."""

    id: str
    format: int
    status: str
    issuer: str = ""


def encode(entries: Sequence[Entry]) -> bytes:
    keys = [entry if isinstance(entry, Key) else entry.fields for entry in entries]
    return msgspec.json.format(msgspec.json.encode(_File(FILE_FORMAT, keys))) + b"\n"


def decode(data: bytes) -> list[Entry]:
    """Returns the file's keys in order, or raises ConfigError if it is damaged."""
    if len(data) > MAX_KEYRING_BYTES:
        raise ConfigError(f"it is larger than {MAX_KEYRING_BYTES} bytes")
    try:
        text = data.decode("utf-8-sig")
        version = msgspec.json.decode(text, type=_Header).format
        if version != FILE_FORMAT:
            raise ConfigError(f"it has format {version} and this version reads {FILE_FORMAT}; upgrade Blockmark")
        stored = msgspec.json.decode(text, type=_File).keys
        return [_decode_key(number, fields) for number, fields in enumerate(stored, 1)]
    except UnicodeDecodeError:
        raise ConfigError("it is not UTF-8 text") from None
    except RecursionError:
        raise ConfigError("it is nested too deeply") from None
    except msgspec.DecodeError as error:
        raise ConfigError(redact(str(error))) from None


def redact(text: str) -> str:
    """Makes a file's words safe to show. A damaged file could have a secret or a terminal's escape codes anywhere."""
    return re.sub(r"[\w+/=]{24,}", "...", "".join(letter if letter.isprintable() else "?" for letter in text))


def _decode_key(number: int, fields: Any) -> Entry:
    try:
        header = msgspec.convert(fields, _KeyHeader)
        key = _known_key(header.format, fields)
    except msgspec.ValidationError as error:
        raise ConfigError(f"key number {number} is damaged: {redact(str(error))}") from None
    if isinstance(key, str):
        return UnknownKey(header.id, header.status, header.issuer, reason=redact(key), fields=fields)
    return key


def _known_key(key_format: int, fields: dict[str, Any]) -> Key | str:
    """Returns the key, or the reason why this version must leave it out. Raises ValidationError for a damaged one."""
    if all(key_format != known for _, known in FORMATS):
        return f"it has the unknown format {key_format}"
    scheme = fields.get("scheme")
    name = scheme.get("name") if isinstance(scheme, dict) else None
    if not isinstance(name, str):
        raise msgspec.ValidationError("its scheme has no name")
    if (name, key_format) not in FORMATS:
        return f"it has the unknown scheme {name} of format {key_format}"
    layout = _layout_with(FORMATS[name, key_format])
    known_fields, unknown_names = _split_fields(fields, layout)
    key = Key(**msgspec.structs.asdict(msgspec.convert(known_fields, layout)))
    if key.secret in DEMO_SECRETS:
        raise ConfigError("it holds the public demo key, which only `blockmark demo` accepts")
    if key.id != key_id_of(key.secret):
        raise msgspec.ValidationError("its id does not belong to its secret")
    # An unknown field may change what the key means, so the key cannot be used without it.
    return f"it has the unknown field {unknown_names[0]}" if unknown_names else key


@functools.cache
def _layout_with(scheme: type[Scheme]) -> type[msgspec.Struct]:
    """Returns Key's fields for one class of scheme. Two formats may share a name, so the name alone cannot choose."""
    return msgspec.defstruct("Key", [("scheme", scheme)], bases=(Key,))


def _split_fields(value: Any, layout: Any) -> tuple[Any, list[str]]:
    """Returns `value` without the fields that `layout` lacks, at any depth, and the names of those fields."""
    if not (isinstance(value, dict) and isinstance(layout, type) and issubclass(layout, msgspec.Struct)):
        return value, []
    types = {field.name: field.type for field in msgspec.structs.fields(layout)}
    known, unknown_names = {}, []
    for name, inner in value.items():
        if name in types or name == layout.__struct_config__.tag_field:
            known[name], deeper = _split_fields(inner, types.get(name))
            unknown_names += [f"{name}.{path}" for path in deeper]
        else:
            unknown_names.append(name)
    return known, unknown_names
