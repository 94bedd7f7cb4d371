"""Input records: what an event is, and how one is read from a user's own field names."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from blockmark import ConfigError, InputError
from blockmark.errors import ErrorCode

MAX_RECORD_BYTES = 1 << 24
MAX_EVENTS = 200_000
# In characters or tokens. Each block of a piece gets an update.
MAX_PIECE = 1 << 20
MAX_ID_LENGTH = 1024
MAX_PASSED_BYTES = 1 << 16
MAX_SEQ = 1 << 31
# JavaScript, and so the readers of updates, cannot tell larger whole numbers apart.
MAX_REVISION = 1 << 53

_CONTROLS = frozenset({"seq", "final", "revision", "deleted", "tokens"})
_decode_json = msgspec.json.Decoder().decode


class Event(msgspec.Struct, gc=False):
    """A whole post if `seq` is None, or else one piece of a stream."""

    id: str
    content: str | list[int]
    origin: str
    passed: tuple[Any, ...] = ()
    """The values of the fields that are copied into updates."""
    seq: int | None = None
    final: bool = False
    revision: int = 0
    deleted: bool = False
    time: float = 0.0
    """When its source received it, in seconds."""
    offset: int = -1
    """Its place in a log that may be replayed."""
    author: str | None = None


class Rejection(msgspec.Struct, gc=False):
    """Why a record was not used. It never holds the record's text."""

    code: ErrorCode
    message: str
    origin: str
    id: str | None = None


Batch = list[Event | Rejection]


@dataclass(frozen=True)
class Fields:
    """Where a user's records keep things, as dotted paths."""

    id: str = "id"
    text: str = "text"
    author: str = "author"
    passed: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not all((self.id, self.text, self.author, *self.passed)):
            raise ConfigError("a field name is empty")

    def parse(self, data: bytes, origin: str) -> Batch:
        """The events of one JSON record: an object, or an array of them."""
        try:
            value = decode_record(data)
            if type(value) is list and len(value) > MAX_EVENTS:
                raise InputError("too_large", f"{len(value)} events exceed the limit of {MAX_EVENTS} in one record")
        except InputError as error:
            return [Rejection(error.code, error.message, origin)]
        return [self.event(*element) for element in elements(value, origin)]

    def event(self, record: Any, origin: str) -> Event | Rejection:
        stream_id = None
        try:
            if type(record) is not dict:
                raise InputError("bad_record", f"a record must be a JSON object, not {kind_of(record)}")
            stream_id = record.get(self.id)
            if type(stream_id) is not str or not 0 < len(stream_id) <= MAX_ID_LENGTH:
                stream_id = None
                stream_id = read_id(lookup(record, self.id), self.id)
            passed = self._passed(record) if self.passed else ()
            text = record.get(self.text)
            if type(text) is str and _CONTROLS.isdisjoint(record):  # nearly every post
                event = Event(stream_id or origin, text, origin, passed)
            else:
                event = self._full_event(record, stream_id, origin, passed)
            if self.author in record or "." in self.author:
                # Many platforms have an object under this name. Their posts are scored, and not pooled.
                with contextlib.suppress(InputError):
                    event.author = read_id(lookup(record, self.author), self.author)
            return event
        except InputError as error:
            return Rejection(error.code, error.message, origin, stream_id)

    def _passed(self, record: dict[str, Any]) -> tuple[Any, ...]:
        values = tuple(lookup(record, path) for path in self.passed)
        # As JSON text, so that stream state can hold any value, such as a number too long for 64 bits.
        encoded = tuple(None if value is None else msgspec.json.encode(value) for value in values)
        if sum(len(value) for value in encoded if value) > MAX_PASSED_BYTES:
            raise InputError("too_large", f"the passed fields exceed the limit of {MAX_PASSED_BYTES} bytes")
        return encoded

    def _full_event(self, record: dict[str, Any], stream_id: str | None, origin: str, passed: Any) -> Event:
        seq = _whole_number(record, "seq", MAX_SEQ)
        revision = _whole_number(record, "revision", MAX_REVISION) or 0
        final, deleted = _flag(record, "final"), _flag(record, "deleted")
        if stream_id is None and (seq is not None or deleted):
            raise InputError("missing_id", f"a piece or a deletion needs its stream's id in {self.id!r}")
        content = "" if deleted else self._content(record, may_be_empty=final and seq is not None)
        if seq is not None:
            check_piece(content)
        return Event(stream_id or origin, content, origin, passed, seq, final, revision, deleted)

    def _content(self, record: dict[str, Any], *, may_be_empty: bool) -> str | list[int]:
        text, tokens = lookup(record, self.text), record.get("tokens")
        if text is not None:
            if type(text) is not str:
                raise InputError("bad_field", f"{self.text!r} must be a string, not {kind_of(text)}")
            # Logs often carry a count named "tokens" beside the text.
            if type(tokens) is list and self.text == "text":
                raise InputError("bad_field", "a record has 'text' or 'tokens', never both")
            return text
        if type(tokens) is list and set(map(type, tokens)) <= {int}:
            return tokens
        if tokens is not None:
            raise InputError("bad_tokens", "'tokens' must be a list of whole numbers")
        if may_be_empty:
            return ""
        if self.text in record:
            raise InputError("missing_text", f"{self.text!r} is null")
        names = ", ".join(repr(name[:40]) for name in list(record)[:12]) or "none"
        raise InputError(
            "missing_text",
            f"no {self.text!r} or 'tokens' (its fields: {names}); name another with --text-field",
        )


def check_piece(content: str | list[int]) -> None:
    if len(content) > MAX_PIECE:
        raise InputError("too_large", f"it exceeds the limit of {MAX_PIECE} characters or tokens in a piece")


def decode_record(data: bytes, limit: int = MAX_RECORD_BYTES) -> Any:
    if len(data) > limit:
        raise InputError("too_large", f"the record exceeds the limit of {limit} bytes")
    # Two bytes of JSON can become 70 in memory.
    if len(data) > limit // 16 and data.count(b"{") + data.count(b"[") > limit // 16:
        raise InputError("too_large", f"the record exceeds the limit of {limit // 16} opening brackets")
    try:
        return _decode_json(data)
    except RecursionError:
        raise InputError("bad_json", "the record is nested too deeply") from None
    except ValueError as error:
        if data.decode(errors="ignore").encode() != data:
            raise InputError("bad_encoding", "the record is not UTF-8; save or send it as UTF-8") from None
        raise InputError("bad_json", str(error)) from None


def elements(value: Any, origin: str) -> Iterator[tuple[Any, str]]:
    """A record, or each of an array of them, with its place."""
    if type(value) is not list:
        return iter([(value, origin)])
    return ((element, f"{origin}[{index}]") for index, element in enumerate(value))


def lookup(record: Mapping[str, Any], path: str) -> Any:
    """A field by its whole name, as in a CSV header, or else by following its dots."""
    if path in record:
        return record[path]
    value: Any = record
    for name in path.split("."):
        if type(value) is list and name.isdecimal():
            value = value[int(name)] if int(name) < len(value) else None
        else:
            value = value.get(name) if type(value) is dict else None
    return value


def read_id(value: Any, name: str) -> str | None:
    if type(value) is float and value.is_integer() and abs(value) < MAX_REVISION:
        value = int(value)  # pandas writes 7.0 once a column has a gap
    if value is None or value == "":
        return None
    if type(value) not in (str, int):
        raise InputError("bad_field", f"{name!r} must be a string or a whole number, not {kind_of(value)}")
    if len(str(value)) > MAX_ID_LENGTH:
        raise InputError("too_large", f"{name!r} exceeds the limit of {MAX_ID_LENGTH} characters")
    return str(value)


def kind_of(value: Any) -> str:
    names = {dict: "an object", list: "an array", str: "a string", bool: "true or false", type(None): "null"}
    return names.get(type(value), "a number" if type(value) is int else "a fraction")


def _whole_number(record: dict[str, Any], name: str, limit: int) -> int | None:
    value = record.get(name)
    if type(value) is float and value.is_integer():
        value = int(value)
    if value is not None and (type(value) is not int or not 0 <= value < limit):
        raise InputError("bad_field", f"{name!r} must be a whole number from 0 to {limit - 1}")
    return value


def _flag(record: dict[str, Any], name: str) -> bool:
    value = record.get(name)
    if value is not None and type(value) is not bool:
        raise InputError("bad_field", f"{name!r} must be true or false, not {kind_of(value)}")
    return bool(value)
