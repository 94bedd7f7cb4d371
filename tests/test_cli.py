"""The installed command, as users call it."""

import json
import os
import pty
import re
import subprocess
import sys

import pytest

from blockmark import Keyring
from tests.conftest import BLOCKMARK, GPT2, human_text, json_lines, marked_text, pieces, run


def on_terminal(*arguments):
    leader, follower = pty.openpty()
    env = os.environ | {"COLUMNS": "200", "TERM": "xterm"}
    with subprocess.Popen([BLOCKMARK, *map(str, arguments)], stdout=follower, stderr=follower, env=env):
        os.close(follower)
        output = b""
        try:
            while chunk := os.read(leader, 65536):
                output += chunk
        except OSError:  # how Linux ends a terminal's output
            pass
    os.close(leader)
    return output.decode()


def test_keygen_generate_detect(tmp_path):
    keys = tmp_path / "keys.json"
    made = run("keygen", "--keys", keys, "--tokenizer", GPT2)
    assert re.search(r"(?s)16777216 ids.*shortest text.* \d+ tokens", made.out)
    prompts = [{"id": "a", "prompt": "The news", "payload": 7}, {"prompt": "x", "payload": 2**24}, {"prompt": "A dog"}]
    prompts += [{"id": "b", "prompt": "The town council met to", "payload": 7}, {"prompt": "My brother said"}]
    prompts += [{"id": "c", "prompt": "Divers have found", "payload": 7}, {"prompt": "The recipe calls for"}]
    arguments = ["--model", GPT2, "--min-tokens", 160, "--max-tokens", 160, "--payload", 9]
    generated = run("generate", "--keys", keys, *arguments, "--seed", 1, "-", stdin=json_lines(prompts))
    assert generated.returncode == 1
    assert [(error["code"], error["origin"]) for error in generated.errors] == [("bad_payload", "stdin:2")]
    assert [list(record) for record in generated.records] == [["id", "text", "payload", "key_id"]] * 6
    found = run("detect", "-", stdin=generated.stdout, env=os.environ | {"BLOCKMARK_KEYS": str(keys)})
    given = {"a": 7, "stdin:3": 9, "b": 7, "stdin:5": 9, "c": 7, "stdin:7": 9}
    assert [record["id"] for record in found.records] == list(given)
    # The key is random, and 1 text in 72 named no id. Not distilgpt2: a third of its texts end in empty lines.
    named = {record["id"]: record["payload"] for record in found.records if record["payload"] is not None}
    assert named.items() <= given.items() and len(named) >= 4
    assert found.returncode == 0


def test_key_commands(tmp_path, keyring, key):
    keys = tmp_path / "keys.json"
    keyring.save(keys)
    run("keygen", "--keys", keys, "--tokenizer", GPT2, "--staged", "--hard")
    staged = Keyring.load(keys).keys[1].id

    def listed():
        return [(row["status"], row["marks"]) for row in run("keys", "list", "--keys", keys).records]

    assert listed() == [("active", True), ("staged", False)]
    run("keys", "activate", "--keys", keys, staged)
    run("keys", "retire", "--keys", keys, key.id)
    assert listed() == [("retired", False), ("active", True)]
    run("keys", "revoke", "--keys", keys, key.id)
    assert listed() == [("revoked", False), ("active", True)]
    assert key.id in on_terminal("keys", "list", "--keys", keys)


def test_updates_are_printed_while_the_pipe_is_open_and_an_idle_stream_is_closed(keys_file, key):
    command = [BLOCKMARK, "detect", "--keys", keys_file, "--updates", "--idle-timeout", "1", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(json_lines(pieces("a", marked_text(key, 7), 40)[:-1]))
        process.stdin.flush()
        updates = [json.loads(process.stdout.readline()) for _ in range(7)]
        process.stdin.close()
    assert [update["blocks"] for update in updates] == [1, 2, 3, 4, 5, 6, 6]
    assert (updates[-1]["final"], updates[-1]["incomplete"], updates[-1]["payload"]) == (True, True, 7)


def test_several_inputs_with_issued_ids_and_a_bad_record(tmp_path, keys_file, key):
    (tmp_path / "essay.txt").write_text(marked_text(key, 7))
    (tmp_path / "posts.csv").write_text(f"key;body;lang\n1;{marked_text(key, 8)};en\n2;a;b;c\n")
    (tmp_path / "issued.csv").write_text("id,label\n7,first\n\n8;second\n9\n")
    options = [
        "--payloads",
        tmp_path / "issued.csv",
        "--id-field",
        "key",
        "--text-field",
        "body",
        "--pass-fields",
        "lang",
    ]
    inputs = [tmp_path / "essay.txt", tmp_path / "posts.csv", "-"]
    done = run("detect", "--keys", keys_file, *options, *inputs, stdin=marked_text(key, 9).encode())
    assert [(r["payload"], r["label"], r["lang"]) for r in done.records] == [
        (7, "first", None),
        (8, "second", "en"),
        (9, None, None),
    ]
    assert (done.returncode, done.errors[0]["origin"]) == (1, f"{tmp_path}/posts.csv:3")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.jsonl"], "does not exist"),
        (["--alpha", "2", "-"], "alpha"),
        (["--payload", "64", "-"], "0 to 63"),
        (["--rule", "paper", "-"], "--payload"),
        (["--shifts", "3", "-"], "--rule paper"),
        (["--rule", "paper", "--payload", "1", "--threshold", "most", "-"], "a ratio"),
        (["--keys", "missing.json", "-"], "keygen"),
    ],
)
def test_a_wrong_call_exits_2_with_its_cause(keys_file, arguments, cause):
    done = run("detect", "--keys", keys_file, *arguments, stdin=b"")
    assert (done.returncode, done.out) == (2, "")
    assert cause in done.err


def test_a_terminal_gets_reasons_and_no_escape_sequence_from_a_post(tmp_path, keys_file, key):
    records = [
        {"id": "\x1b]0;owned\x07[bold]", "text": "\x1b[2J" + marked_text(key, 7)},
        {"id": "human", "text": human_text(1)},
        {"id": "tiny", "text": "hello"},
    ]
    (tmp_path / "posts.jsonl").write_bytes(json_lines(records))
    shown = on_terminal("detect", "--keys", keys_file, tmp_path / "posts.jsonl")
    for expected in ("[bold]", "The id is 7", "6/6", "Marked spans", "«", "No mark under these keys", "too few"):
        assert expected in shown
    assert "\x1b]" not in shown
    assert "\x1b[2J" not in shown


def test_the_demo_replays_labelled_generations_without_torch():
    script = (
        "import sys; sys.modules['torch'] = sys.modules['galois'] = None; from blockmark_stream.cli import main; main()"
    )
    shown = subprocess.run([sys.executable, "-c", script, "demo"], capture_output=True, text=True, check=True).stdout
    assert "Replaying bundled generations" in shown
    assert re.findall(r"(?m)^(\w+)-\d: watermarked, id (\d+)", shown) == [
        ("weave", "7"),
        ("weave", "5000021"),
        ("block", "42"),
    ]
    assert len(re.findall(r"(?m)^unmarked-\d: not detected", shown)) == 2
