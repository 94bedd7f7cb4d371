"""Reads events from a user's own records, under that user's field names."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from blockmark import ConfigError, InputError
from blockmark_stream.records.events import (
    MAX_EVENTS,
    MAX_NAME_LENGTH,
    MAX_PASSED_BYTES,
    MAX_REVISION,
    MAX_SEQ,
    Content,
    Event,
    Passed,
    Rejection,
    check_piece,
)
from blockmark_stream.records.json_values import decode_record, elements, kind_of, lookup, read_name
from blockmark_stream.records.updates import RESERVED_FIELDS

CONTROL_FIELDS = frozenset({"seq", "final", "revision", "deleted", "tokens"})
# What platforms and exports put in place of an author. Such posts are by many people, and are not pooled.
_NOBODY = frozenset(
    form.format(word)
    for word in [
        "deleted",
        "removed",
        "redacted",
        "unknown",
        "anonymous",
        "deleted user",
        "deleted account",
        "null",
        "none",
        "nan",
        "na",
        "n/a",
    ]
    for form in ("{}", "[{}]", "<{}>", "({})")
) | {"", "-", "\\n", "undefined", "ghost"}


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
        for path in self.passed:
            if path in RESERVED_FIELDS or self.passed.count(path) > 1:
                raise ConfigError(f"cannot pass the field {path!r}: updates already have one of that name")

    def parse(self, data: bytes, origin: str) -> list[Event | Rejection]:
        """Returns the events of one JSON record: an object, or an array of them."""
        try:
            value = decode_record(data)
            if type(value) is list and len(value) > MAX_EVENTS:
                raise InputError("too_large", f"{len(value)} events exceed the limit of {MAX_EVENTS} in one record")
        except InputError as error:
            return [Rejection.of(error, origin)]
        return [self.event(*element) for element in elements(value, origin)]

    def event(self, record: Any, origin: str) -> Event | Rejection:
        """Reads one decoded record. An InputError in its place, from a reader of files, becomes a rejection."""
        name = None
        try:
            if type(record) is not dict:
                if isinstance(record, InputError):
                    raise record
                raise InputError("bad_record", f"a record must be a JSON object, not {kind_of(record)}")
            name = record.get(self.id)
            if type(name) is not str or not 0 < len(name) <= MAX_NAME_LENGTH:
                name = None
                name = read_name(lookup(record, self.id), self.id)
            passed = self._passed(record) if self.passed else ()
            text = record.get(self.text)
            if type(text) is str and CONTROL_FIELDS.isdisjoint(record):  # nearly every post
                event = Event(name or origin, text, origin, passed)
            else:
                event = self._full_event(record, name, origin, passed)
            if self.author in record or "." in self.author:
                # Many platforms have an object under this name. Their posts are scored, and not pooled.
                with contextlib.suppress(InputError):
                    author = read_name(lookup(record, self.author), self.author)
                    event.author = None if author is None or author.strip().lower() in _NOBODY else author
            if event.deleted and not (event.name or event.author):
                raise InputError("missing_id", f"a deletion needs an id in {self.id!r}, or an author and no text")
            return event
        except InputError as error:
            return Rejection.of(error, origin, name)

    def _passed(self, record: dict[str, Any]) -> Passed:
        values = tuple(lookup(record, path) for path in self.passed)
        # As JSON text, so that stream state can hold any value, such as a number too long for 64 bits.
        encoded = tuple(None if value is None else msgspec.json.encode(value) for value in values)
        if sum(len(value) for value in encoded if value) > MAX_PASSED_BYTES:
            raise InputError("too_large", f"the passed fields exceed the limit of {MAX_PASSED_BYTES} bytes")
        return encoded

    def _full_event(self, record: dict[str, Any], name: str | None, origin: str, passed: Passed) -> Event:
        seq = _whole_number(record, "seq", MAX_SEQ)
        revision = _whole_number(record, "revision", MAX_REVISION) or 0
        final, deleted = _flag(record, "final"), _flag(record, "deleted")
        if name is None and deleted and lookup(record, self.text) is None and seq is None and "tokens" not in record:
            return Event("", "", origin, deleted=True)
        if name is None and (seq is not None or deleted):
            raise InputError("missing_id", f"a piece or a deletion needs its stream's id in {self.id!r}")
        content = "" if deleted else self._content(record, may_be_empty=final and seq is not None)
        if seq is not None:
            check_piece(content)
        return Event(name or origin, content, origin, passed, seq=seq, final=final, revision=revision, deleted=deleted)

    def _content(self, record: dict[str, Any], *, may_be_empty: bool) -> Content:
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
        names = ", ".join(repr(field[:40]) for field in list(record)[:12]) or "none"
        raise InputError(
            "missing_text",
            f"no {self.text!r} or 'tokens' (its fields: {names}); name another with --text-field",
        )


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
