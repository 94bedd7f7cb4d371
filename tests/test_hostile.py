"""Input that is meant to do harm costs only itself, under a cap on memory."""

import json
import subprocess
from pathlib import Path

import pytest

from blockmark_stream.records.events import MAX_EVENTS, MAX_PIECE, MAX_RECORD_BYTES
from dev.deployment import BLOCKMARK
from tests.conftest import json_lines, marked_text

MEGABYTE = 1 << 20
# Each with the code that it is refused by, or None if it is scored.
RECORDS = [
    (b'{"text": "caf\xe9"}', "bad_encoding"),
    (rb'{"text": "\ud800"}', "bad_json"),
    (rb'{"id": "\u0000", "text": "a\u0000b"}', None),
    (b'{"text": "a\0b"}', "bad_json"),
    (b'{"tokens": [50257]}', "bad_tokens"),
    (b'{"tokens": [-1]}', "bad_tokens"),
    (b'{"tokens": [1%b]}' % (b"0" * 30), "bad_tokens"),
    (b'{"id": "s", "seq": -1, "text": "a"}', "bad_field"),
    (b'{"id": "s", "seq": 1e300, "text": "a"}', "bad_field"),
    (b'{"id": "far", "seq": 2147483647, "final": true, "text": "a"}', None),
    (b'{"text": "a", "x": %b%b}' % (b"[" * 100_000, b"]" * 100_000), "bad_json"),
    (b'{"text": "a", "x": [%b{}]}' % (b"{}," * 2 * MEGABYTE), "too_large"),
    (b'{"text": "%b"}' % (b"a" * MEGABYTE), None),
    (b'{"text": "a%b"}' % ("\u0301\u0323".encode() * 100_000), None),
    (b'{"id": "s", "seq": 0, "text": "%b"}' % (b"a" * (MAX_PIECE + 1)), "too_large"),
    (b'{"id": "%b", "text": "a"}' % (b"a" * 2000), "too_large"),
]
CODES = [code for _, code in RECORDS if code]
TOO_MANY = b"[%b0]" % (b"0," * MAX_EVENTS)


@pytest.fixture(scope="module")
def good(key):
    return {"id": "good", "text": marked_text(key, 7)}


def test_in_a_file(keys_file, key, good, tmp_path):
    buried = {"id": "buried", "text": "a b " * 500_000 + good["text"] + " a b" * 10_000}
    lines = [b'{"text": "first"}', *(record for record, _ in RECORDS), b"x" * 3 * MAX_RECORD_BYTES]
    (tmp_path / "in.jsonl").write_bytes(b"\n".join([*lines, json_lines([good, buried])]))
    capped = ["prlimit", f"--data={1200 * MEGABYTE}", "env", "OPENBLAS_NUM_THREADS=1", "RAYON_NUM_THREADS=2", BLOCKMARK]
    done = subprocess.run(
        [*capped, "detect", "--jobs", "1", "--keys", keys_file, tmp_path / "in.jsonl"], capture_output=True
    )
    assert [json.loads(line)["code"] for line in done.stderr.splitlines()] == [*CODES, "too_large"]
    results = {result["id"]: result for result in map(json.loads, done.stdout.splitlines())}
    assert (len(results), results["good"]["payload"], done.returncode) == (len(RECORDS) - len(CODES) + 3, 7, 1)
    assert results["buried"]["spans"] == [pytest.approx([2_000_000, 2_000_000 + len(good["text"])], abs=200)]


def test_over_http(serve, good):
    api = serve()
    answers = [api.post(body) for body in [*(record for record, _ in RECORDS), TOO_MANY]]
    assert [rejection["code"] for answer in answers for rejection in answer["rejections"]] == [*CODES, "too_large"]
    assert api.post(good)["updates"][0]["payload"] == 7


def test_on_one_kafka_partition(deployment, good):
    deployment.partitions = 1
    deployment.create_topics().processor()
    records = [("far" if b"far" in record else "s", record) for record, _ in RECORDS]
    deployment.produce([*records, (None, TOO_MANY), (None, good)], **{"message.max.bytes": MAX_RECORD_BYTES})
    assert deployment.finals(4)["good"]["payload"] == 7
    assert [rejection["code"] for rejection in deployment.read("rejected")] == [*CODES, "too_large"]


def test_a_full_disk_is_named(keys_file, good):
    with Path("/dev/full").open("wb") as full:
        command = [BLOCKMARK, "detect", "--keys", keys_file, "-"]
        done = subprocess.run(command, input=json_lines([good]), stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, b"No space left" in done.stderr, b"Traceback" in done.stderr) == (2, True, False)
