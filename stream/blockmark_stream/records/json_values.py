"""Decodes users' JSON within limits, and finds values in it."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from blockmark import InputError
from blockmark_stream.records.events import MAX_NAME_LENGTH, MAX_RECORD_BYTES, MAX_REVISION

_decode_json = msgspec.json.Decoder().decode
_split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode
# One call of the decoder keeps other threads waiting, so an array beyond this many bytes is decoded item by item.
_LONGEST_CALL = 1 << 20


def decode_record(data: bytes, limit: int = MAX_RECORD_BYTES) -> Any:
    if len(data) > limit:
        raise InputError("too_large", f"the record exceeds the limit of {limit} bytes")
    # Two bytes of JSON can become 70 in memory.
    if len(data) > limit // 16 and data.count(b"{") + data.count(b"[") > limit // 16:
        raise InputError("too_large", f"the record exceeds the limit of {limit // 16} opening brackets")
    try:
        if len(data) > _LONGEST_CALL and data[:64].lstrip().startswith(b"["):
            return [_decode_json(item) for item in _split_array(data)]
        return _decode_json(data)
    except RecursionError:
        raise InputError("bad_json", "the record is nested too deeply") from None
    except ValueError as error:
        if data.decode(errors="ignore").encode() != data:
            raise InputError("bad_encoding", "the record is not UTF-8; save or send it as UTF-8") from None
        raise InputError("bad_json", str(error)) from None


def elements(value: Any, origin: str) -> Iterator[tuple[Any, str]]:
    """Returns a record, or each of an array of them, with its place."""
    if type(value) is not list:
        return iter([(value, origin)])
    return ((element, f"{origin}[{index}]") for index, element in enumerate(value))


def lookup(record: Mapping[str, Any], path: str) -> Any:
    """Finds a field by its whole name, as in a CSV header, or else by following its dots."""
    if path in record:
        return record[path]
    value: Any = record
    for name in path.split("."):
        if type(value) is list and name.isdecimal():
            value = value[int(name)] if int(name) < len(value) else None
        else:
            value = value.get(name) if type(value) is dict else None
    return value


def read_name(value: Any, field: str) -> str | None:
    """Returns the name of a post, prompt or author. `7` and `"7"` are the same name, and an empty one is None."""
    if type(value) is float and value.is_integer() and abs(value) < MAX_REVISION:
        value = int(value)  # pandas writes 7.0 once a column has a gap
    if value is None or value == "":
        return None
    if type(value) not in (str, int):
        raise InputError("bad_field", f"{field!r} must be a string or a whole number, not {kind_of(value)}")
    if len(str(value)) > MAX_NAME_LENGTH:
        raise InputError("too_large", f"{field!r} exceeds the limit of {MAX_NAME_LENGTH} characters")
    return str(value)


def kind_of(value: Any) -> str:
    names = {dict: "an object", list: "an array", str: "a string", bool: "true or false", type(None): "null"}
    return names.get(type(value), "a number" if type(value) is int else "a fraction")
