"""Reads records from files and pipes, in batches that are handed on as soon as they arrive."""

import codecs
import contextlib
import csv
import functools
import gzip
import io
import itertools
import os
import re
import stat
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast, get_args

from blockmark import ConfigError, InputError
from blockmark_stream.records.events import MAX_PIECE, MAX_RECORD_BYTES, Batch
from blockmark_stream.records.fields import CONTROL_FIELDS, Fields
from blockmark_stream.records.json_values import decode_record, elements

Format = Literal["auto", "jsonl", "json", "csv", "text", "lines"]
FORMATS = get_args(Format)
MAX_DOCUMENT_BYTES = 1 << 28

_CHUNK = 1 << 18
_ROWS_PER_BATCH = 1000
_TITLE_ROWS = 30
_SUFFIXES: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "csv"}
_NOT_UTF8 = InputError("bad_encoding", "it is not UTF-8 text; save it as UTF-8")
_UNDECODED = re.compile("[\udc80-\udcff]")

# A record, or the reason why there is none, with its place.
Item = tuple[Any, str]
# Gives a batch of them. It can be sent to another process, which then does the decoding.
Chunk = Callable[[], list[Item]]


class Layout(NamedTuple):
    """What the caller needs from a table or a plain text."""

    text: str
    """The field that holds the text."""
    id: str
    typed: Sequence[str] = ()
    """Columns that hold numbers, lists or true and false."""
    others: Sequence[str] = ()
    in_pieces: bool = False
    """Whether plain text from a pipe may be handed on as the pieces of a stream."""
    one_a_line: bool = False
    """Whether plain text holds a record on each line, unless the format is given."""


PROMPT_LAYOUT = Layout("prompt", "id", typed=("payload",), others=("account",), one_a_line=True)


def event_layout(fields: Fields) -> Layout:
    return Layout(fields.text, fields.id, tuple(CONTROL_FIELDS), (fields.author, *fields.passed), in_pieces=True)


def event_chunks(names: Sequence[str], form: Format, fields: Fields) -> Iterator[Chunk]:
    for name in names:
        yield from read_chunks(name, form, event_layout(fields))


def events_of(chunk: Chunk, fields: Fields) -> Batch:
    return [fields.event(record, origin) for record, origin in chunk()]


def check_readable(names: Sequence[str]) -> None:
    for name in names:
        if name != "-" and not Path(name).exists():
            raise ConfigError(f"input {name} does not exist")
        if Path(name).is_dir():
            raise ConfigError(f"input {name} is a folder; name the files in it")


def is_live(name: str) -> bool:
    """Whether this is a pipe or a terminal, which can keep us waiting."""
    return not stat.S_ISREG((os.fstat(sys.stdin.fileno()) if name == "-" else Path(name).stat()).st_mode)


def read(name: str, form: Format, layout: Layout) -> Iterator[list[Item]]:
    """Batches of the records in one input. Trouble with it comes as an InputError in place of a record."""
    return (chunk() for chunk in read_chunks(name, form, layout))


def read_chunks(name: str, form: Format, layout: Layout) -> Iterator[Chunk]:
    label = "stdin" if name == "-" else name.encode(errors="replace").decode()
    suffixes = [suffix.lower() for suffix in Path(name).suffixes]
    try:
        with contextlib.ExitStack() as stack:
            # Unbuffered, because a thread that blocks in a buffered read aborts the interpreter's exit.
            file: Any = stack.enter_context(io.FileIO(sys.stdin.fileno() if name == "-" else name, closefd=name != "-"))
            if suffixes[-1:] == [".gz"]:
                file = gzip.GzipFile(fileobj=file)
                suffixes.pop()
            chunks = iter(lambda: cast(bytes, file.read(_CHUNK)), b"")
            head = _head(chunks)
            if b"\0" in head[:4] or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise _NOT_UTF8
            if form == "auto":
                form = _guess(head, "".join(suffixes[-1:]), layout)
            yield from _read_as(form, itertools.chain([head], chunks), label, layout, is_live(name))
    except InputError as error:
        yield _ready([(error, label)])
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        yield _ready([(InputError("unreadable", f"cannot read it: {cause}"), label)])


def _ready(items: list[Item]) -> Chunk:
    return functools.partial(list, items)


def _head(chunks: Iterator[bytes]) -> bytes:
    """Enough to tell the format by: a pipe may deliver its first line a few bytes at a time."""
    head = b""
    for chunk in chunks:
        head += chunk
        if b"\n" in head.lstrip() or len(head) >= 256:
            break
    return head.removeprefix(codecs.BOM_UTF8)


def _guess(head: bytes, suffix: str, layout: Layout) -> Format:
    if _SUFFIXES.get(suffix) == "csv":
        return "csv"
    if re.match(rb"\s*(\{\s*\n\s*\"|\[\s*\n\s*[{\]]|\[\s*\{[^\n]*(?<![\]\r])\r?(\n|\Z))", head):
        return "json"
    if suffix in _SUFFIXES or suffix == ".json" or re.match(rb"\s*(\[\s*)?\{\s*\"", head):
        return "jsonl"
    plain: Format = "lines" if layout.one_a_line else "text"
    if suffix in (".txt", ".md"):
        return plain
    if re.search(rb"(?m)^\{\s*\"[^\n]*\}\r?$", head[:4096]):  # JSON Lines with a damaged first line
        return "jsonl"
    header = _header(head.partition(b"\n")[0].decode(errors="replace"), layout)
    named = header and sum(name in (layout.id, layout.text, *layout.typed, *layout.others) for name in header[0])
    return "csv" if named and named > 1 else plain


def _read_as(form: Format, chunks: Iterator[bytes], label: str, layout: Layout, live: bool) -> Iterator[Chunk]:
    if form == "csv":
        yield from _batched(_table(chunks, label, layout), 1 if live else _ROWS_PER_BATCH)
    elif form == "json":
        document = decode_record(_gather(chunks, MAX_DOCUMENT_BYTES), MAX_DOCUMENT_BYTES)
        yield from _batched(elements(document, label), _ROWS_PER_BATCH)
    elif form == "text":
        records = _plain_text(chunks, label, layout, live and layout.in_pieces)
        yield from (_ready([(record, label)]) for record in records)
    else:
        first, decode = 1, _json_lines if form == "jsonl" else functools.partial(_text_lines, layout=layout)
        for lines in _lines(chunks):
            yield functools.partial(decode, lines, label, first)
            first += len(lines)


def _batched(items: Iterator[Item], size: int) -> Iterator[Chunk]:
    batch = []
    try:
        for item in items:
            batch.append(item)
            if len(batch) == size:
                yield _ready(batch)
                batch = []
    finally:
        if batch and not isinstance(sys.exception(), GeneratorExit):
            yield _ready(batch)  # also before a read error, so that the records ahead of it are kept


def _gather(chunks: Iterator[bytes], limit: int) -> bytes:
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > limit:
            raise InputError("too_large", f"it exceeds the limit of {limit} bytes; split it, or use JSON Lines")
    return bytes(data)


def _lines(chunks: Iterator[bytes]) -> Iterator[list[bytes]]:
    """Whole lines with their ends. One that is too long is cut short, just past the limit."""
    partial = bytearray()
    for chunk in chunks:
        if partial.endswith(b"\r") and not chunk.startswith(b"\n"):
            yield [bytes(partial)]
            partial.clear()
        lines = chunk.splitlines(keepends=True)
        rest = b"" if chunk.endswith(b"\n") or not lines else lines.pop()
        if lines:
            lines[0] = bytes(partial) + lines[0]
            partial.clear()
            yield lines
        if len(partial) <= MAX_RECORD_BYTES:
            partial += rest
    if partial:
        yield [bytes(partial)]


def _json_lines(lines: list[bytes], label: str, first: int) -> list[Item]:
    items: list[Item] = []
    for number, line in enumerate(lines, first):
        try:
            # Files that were joined with cat keep their byte order marks.
            value = decode_record(line.removeprefix(codecs.BOM_UTF8))
        except InputError as error:
            if not line.strip():
                continue
            value = error
        if type(value) is list:
            items += elements(value, f"{label}:{number}")
        else:
            items.append((value, f"{label}:{number}"))
    return items


def _text_lines(lines: list[bytes], label: str, first: int, layout: Layout) -> list[Item]:
    texts = (line.rstrip(b"\r\n").decode(errors="surrogateescape") for line in lines)
    return [
        (_problem_in([text]) or {layout.text: text}, f"{label}:{number}")
        for number, text in enumerate(texts, first)
        if text.strip()
    ]


def _problem_in(cells: Sequence[str]) -> InputError | None:
    text = "".join(cells)
    if len(text) > MAX_RECORD_BYTES:
        return InputError("too_large", f"the record exceeds the limit of {MAX_RECORD_BYTES} bytes")
    return _NOT_UTF8 if _UNDECODED.search(text) else None


def _plain_text(chunks: Iterator[bytes], label: str, layout: Layout, in_pieces: bool) -> Iterator[dict[str, Any]]:
    """Editors differ on how a file ends, so white space at its end is left out."""
    try:
        if not in_pieces:
            yield {layout.id: label, layout.text: _gather(chunks, MAX_RECORD_BYTES).decode().rstrip()}
            return
        seq, blank = -1, ""
        for seq, piece in enumerate(codecs.iterdecode(chunks, "utf-8")):
            text = blank + piece
            kept = text.rstrip() if len(text) < MAX_PIECE // 2 else text
            blank = text[len(kept) :]
            yield {layout.id: label, layout.text: kept, "seq": seq}
        yield {layout.id: label, "seq": seq + 1, "final": True}
    except UnicodeDecodeError:
        raise _NOT_UTF8 from None


def _header(line: str, layout: Layout) -> tuple[list[str], str] | None:
    """The column names and the separator, if this line names the text's column."""
    known = {name.casefold(): name for name in (layout.text, layout.id, *layout.typed, *layout.others)}
    found = []
    for separator in ",;\t|":
        cells = next(csv.reader([line.strip("\r\n")[:65536]], delimiter=separator, skipinitialspace=True), [])
        names = [known.get(cell.strip().casefold(), cell.strip()) for cell in cells]
        if layout.text in names or ("tokens" in names and "tokens" in layout.typed):
            found.append((names, separator))
    return max(found, key=lambda header: len(header[0]), default=None)


def _table(chunks: Iterator[bytes], label: str, layout: Layout) -> Iterator[Item]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    lines = (line.decode(errors="surrogateescape") for batch in _lines(chunks) for line in batch)
    above = []
    for line in itertools.islice(lines, _TITLE_ROWS):
        above.append(line)
        if header := _header(line, layout):
            break
    else:
        if not "".join(above).strip():
            return
        raise InputError("missing_text", f"no column is named {layout.text!r}; name another with --text-field")
    names, separator = header
    for name in (layout.id, layout.text):
        if names.count(name) > 1:
            raise InputError("bad_csv", f"two columns are named {name!r}; rename one")
    # Spaces after a separator are padding only if the header has them too: a piece may begin with one.
    padded = f"{separator} " in above[-1]
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=True)
    while True:
        origin = f"{label}:{len(above) + rows.line_num + 1}"
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            last = len(above) + rows.line_num
            yield InputError("bad_csv", f"{error}: check the quotes from here to line {last}"), origin
            continue
        if "".join(cells).strip() and [cell.strip() for cell in cells] != names:
            yield _problem_in(cells) or _row(names, cells, layout), origin


def _row(names: list[str], cells: list[str], layout: Layout) -> dict[str, Any] | InputError:
    if "".join(cells[len(names) :]).strip():
        return InputError("bad_csv", f"{len(cells)} cells under {len(names)} columns; quote a text that has separators")
    record: dict[str, Any] = {name: cell for name, cell in zip(names, cells, strict=False) if cell}
    if layout.id in record:
        record[layout.id] = record[layout.id].strip()
    for name in layout.typed:
        if name in record:
            cell = record[name].strip().lower() or "null"
            if name in ("final", "deleted"):
                cell = {"1": "true", "yes": "true", "0": "false", "no": "false"}.get(cell, cell)
            with contextlib.suppress(InputError):  # what stays a string is refused later, by its name
                record[name] = decode_record(cell.encode())
    if layout.text in names[: len(cells)] and record.get("tokens") is None:
        record.setdefault(layout.text, "")
    return record
