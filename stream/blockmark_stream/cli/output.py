"""Writes records for programs, and keeps users' text from acting on a person's terminal."""

import re
import sys
from collections.abc import Sequence

import msgspec

from blockmark_stream.records.events import Rejection

_encode_lines = msgspec.json.Encoder().encode_lines
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """Spells out escape sequences and direction overrides, but for the characters in `keep`."""
    return _CONTROLS.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def write_lines(records: Sequence[object]) -> None:
    write_bytes(_encode_lines(records))


def write_bytes(data: bytes) -> None:
    if data:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def write_rejections(rejections: Sequence[Rejection]) -> None:
    if sys.stderr.isatty():
        for rejection in rejections:
            print(printable(f"{rejection.origin}: {rejection.message} ({rejection.code})"), file=sys.stderr)
    elif rejections:
        sys.stderr.buffer.write(_encode_lines(rejections))
        sys.stderr.buffer.flush()
