import codecs
import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockmark_stream.inputs import files
from blockmark_stream.inputs.files import event_chunks, events_of
from blockmark_stream.records.events import MAX_RECORD_BYTES, Event
from blockmark_stream.records.fields import Fields
from tests.conftest import json_lines

POSTS = [("1", 'She said "no",\nthen left; café'), ("2", " second post"), ("3", "third")]
RECORDS = [{"id": int(name), "text": text} for name, text in POSTS]
LINES = json_lines(RECORDS)


def table(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue().encode()


def read(tmp_path, name, data, form="auto"):
    (tmp_path / name).write_bytes(data)
    items = [
        item for chunk in event_chunks([str(tmp_path / name)], form, Fields()) for item in events_of(chunk, Fields())
    ]
    events = [item for item in items if isinstance(item, Event)]
    return events, [(item.code, item.origin.partition(name)[2]) for item in items if not isinstance(item, Event)]


FILES = {
    "clean.jsonl": LINES,
    "no-suffix": LINES,
    "windows.jsonl": codecs.BOM_UTF8 + LINES.replace(b"\n", b"\r\n\r\n"),
    "mac.jsonl": LINES.replace(b"\n", b"\r"),
    "unended.jsonl": LINES.strip(),
    "lines.json": LINES,
    "arrays.jsonl": json_lines([RECORDS[:2], RECORDS[2:]]),
    "array.json": json.dumps(RECORDS).encode(),
    "pretty.json": json.dumps(RECORDS, indent=2).encode(),
    "rows.json": ("[" + ",\n".join(map(json.dumps, RECORDS)) + "]\n").encode(),
    "packed.jsonl.gz": gzip.compress(LINES),
    "clean.csv": table([("id", "text"), *POSTS]),
    "table": table([("id", "text"), *POSTS]),
    "excel.CSV": codecs.BOM_UTF8 + b"sep=;\r\n" + table([("ID", "Text "), *POSTS, ("", "")], delimiter=";"),
    "titled.tsv": table([("Export of posts",), (), ("id", "text"), *POSTS], delimiter="\t"),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_read_alike(tmp_path, name):
    events, rejected = read(tmp_path, name, FILES[name])
    assert ([(event.name, event.content) for event in events], rejected) == (POSTS, [])


def test_a_table_holds_pieces_and_tokens(tmp_path):
    rows = [("id", "text", "tokens", "seq", "final"), ("a", " x", "", "0", "FALSE"), ("b", "", "[1, 2]", "3", "1")]
    events, _ = read(tmp_path, "pieces.csv", table(rows))
    assert [(event.content, event.seq, event.final) for event in events] == [(" x", 0, False), ([1, 2], 3, True)]


def test_plain_text_is_one_post_or_one_a_line(tmp_path):
    data = b"[1] text, id\n\nsecond\n"
    assert [event.content for event in read(tmp_path, "a.txt", data)[0]] == [data.decode().rstrip()]
    assert [event.content for event in read(tmp_path, "a.txt", data, "lines")[0]] == ["[1] text, id", "second"]


@pytest.mark.parametrize(
    ("name", "data", "rejected", "kept"),
    [
        ("a.jsonl", b'{"text": "a"}\n{oops\n5\n{"text": "b"}\n', [("bad_json", ":2"), ("bad_record", ":3")], 2),
        ("a.jsonl", b'{"text": "caf\xe9"}\n{"text": "b"}\n', [("bad_encoding", ":1")], 1),
        ("damaged-start", b'oops\n{"text": "b"}\n', [("bad_json", ":1")], 1),
        ("a.jsonl", b'{"text": "' + b"x" * 2 * MAX_RECORD_BYTES + b'"}\n{"text": "b"}', [("too_large", ":1")], 1),
        ("a.jsonl", LINES.decode().encode("utf-16"), [("bad_encoding", "")], 0),
        ("a.txt", b"caf\xe9", [("bad_encoding", "")], 0),
        ("a.csv", b"id,text\n1,caf\xe9\n2,a, b\n3,fine\n", [("bad_encoding", ":2"), ("bad_csv", ":3")], 1),
        ("a.csv", b'id,text\n1,fine\n2,"open\n3,lost\n', [("bad_csv", ":3")], 1),
        ("a.csv", b"id,body\n1,x\n", [("missing_text", "")], 0),
        ("a.csv.gz", gzip.compress(b"id,text\n1,x\n")[:-9], [("unreadable", "")], 0),
    ],
    ids=range(10),
)
def test_a_bad_record_has_a_place_and_a_cause(tmp_path, name, data, rejected, kept):
    events, found = read(tmp_path, name, data)
    assert (found, len(events)) == (rejected, kept)


@given(st.lists(st.sampled_from([b"a", b"\n", b"\r", b"\r\n"]), max_size=30).map(b"".join), st.integers(1, 7))
def test_lines_do_not_depend_on_reads(data, size):
    chunks = (data[at : at + size] for at in range(0, len(data), size))
    assert [line for lines in files._lines(chunks) for line in lines] == data.splitlines(keepends=True)
