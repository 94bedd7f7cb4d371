"""What users have stored must keep working. Never edit the vectors: add a folder for a new format."""

import base64
import contextlib
import json
import sqlite3
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from blockmark import ConfigError, Detector, Keyring
from blockmark.issued import IdList
from blockmark.text.tokenizer import load_tokenizer
from blockmark_stream.broker.topics import changelog_of, ensure_topics
from blockmark_stream.records.events import AuthorPost, Event
from blockmark_stream.records.subjects import Subject
from blockmark_stream.runners.kafka.changelog import Changelog
from blockmark_stream.step import States, Step
from blockmark_stream.step.clock import Clock
from blockmark_stream.step.formats import heading_of
from dev.local_kafka import wait_until

VECTORS = Path(__file__).parent / "vectors" / "format-1"
MARKS, STORED = (json.loads((VECTORS / f"{name}.json").read_text()) for name in ("marks", "streams"))
BLOCK_TEXT, WEAVE_TEXT = (mark["text"] for mark in MARKS["marks"][:2])


@pytest.fixture(scope="module")
def keyring():
    return Keyring.load(VECTORS / "keyring.json")


def test_a_format_1_keyring_is_saved_unchanged(keyring, tmp_path):
    keyring.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == (VECTORS / "keyring.json").read_bytes()


@pytest.mark.parametrize("number", range(len(MARKS["marks"])))
def test_each_format_1_key_gives_the_pinned_values_and_finds_its_text(keyring, number):
    key, mark = keyring.keys[number], MARKS["marks"][number]
    if key.scheme.name == "weave":
        pattern = key.scheme.pattern(key.secret, load_tokenizer(key.tokenizer.name))
        assert pattern.code.symbols_of([mark["payload"]]).tobytes().hex() == mark["symbols"]
        assert pattern.cipher.encrypt(np.array([1, 2, 3, 0], "<u4")).hex() == mark["output_for_1_2_3_0"]
    else:
        schedule = key.scheme.schedule(key.secret, load_tokenizer(key.tokenizer.name))
        assert (
            schedule.sides(np.arange(8, dtype="u4"), 9).tobytes().hex()[1::2] == mark["sides_of_tokens_0_to_7_after_9"]
        )
        assert schedule.wanted([mark["payload"]]).tobytes().hex()[1::2] == mark["wanted"]
    result = Detector(keyring).detect(mark["text"])
    assert (result.key_id, result.payload) == (key.id, mark["payload"])


@pytest.mark.parametrize(("name", "issued"), [("blind", None), ("listed", [7, 8])])
def test_format_1_stream_states_go_on_where_they_stopped(keyring, name, issued):
    changelog = Changelog(States())
    states = STORED["states"].items()
    changelog.restore([SimpleNamespace(key=own.encode(), value=base64.b64decode(state)) for own, state in states], 9)
    changelog.states.resume(None)
    events = [
        Event(name, BLOCK_TEXT[400:500], "", seq=1),
        Event(name, "", "", seq=3, final=True),
        Event("closed", "x", "", seq=1),
    ]
    output = Step(Detector(keyring, payloads=issued and [9])).apply(changelog.states, events)  # the list has changed
    final, whole = output.updates[-1].result, Detector(keyring, payloads=issued).detect(WEAVE_TEXT + BLOCK_TEXT)
    assert (final.final, final.tokens, final.payload, final.spans) == (True, whole.tokens, whole.payload, whole.spans)
    assert (final.verdict, output.rejections[0].code) == ("watermarked", "stream_closed")


def test_a_format_1_author_state_goes_on_where_it_stopped(keyring):
    states = States()
    states.authors.restore({b"ann": base64.b64decode(STORED["author"])})
    states.resume(Clock(heading_of(base64.b64decode(STORED["author"])).time))
    (update,) = Step(Detector(keyring)).apply(states, [AuthorPost("ann", WEAVE_TEXT[100:])]).updates
    assert (update.posts, update.result.payload) == (2, MARKS["marks"][1]["payload"])


def test_a_format_1_database_opens_whole(serve, keyring, tmp_path):
    Keyring(keyring.keys[:2]).save(tmp_path / "keys.json")
    (tmp_path / "state").mkdir()
    with contextlib.closing(sqlite3.connect(tmp_path / "state" / "state.sqlite")) as database:
        database.executescript((VECTORS / "state.sql").read_text())
    for _ in range(2):  # to migrate it, and to open the result
        api = serve("--retention-hours", 1e6)
        alerts = [alert["update"] for alert in api.call("GET", "/v1/summary")[1]["alerts"]]
        assert {alert.get("id") or f"author {alert['author']}" for alert in alerts} == {
            *("whole", "ended", "open", "p0", "p2", "author ann")
        }
        assert [api.stream(name)["text"] for name in ("whole", "ended", "ann")] == [BLOCK_TEXT, BLOCK_TEXT, None]
        assert (api.stream("gone"), api.call("GET", "/v1/authors/ann")[1]["posts"]) == (None, 4)
        api.service.kill()

    api = serve("--retention-hours", 1e6)
    api.post([{"id": "open", "seq": 1, "text": BLOCK_TEXT[550:], "final": True}, {"author": "ann", "text": "More"}])
    listed = Detector(Keyring(keyring.keys[:2]), payloads=[7, 7571959]).detect(BLOCK_TEXT)
    assert api.stream("open").items() >= {"text": BLOCK_TEXT, "p_value": listed.p_value, "payload": 7}.items()
    assert api.call("GET", "/v1/authors/ann")[1].items() >= {"posts": 5, "verdict": "watermarked"}.items()
    assert len(api.call("GET", "/v1/summary")[1]["alerts"]) == len(alerts)
    assert api.post({"id": "ended", "seq": 2, "text": "x"})["rejections"][0]["code"] == "stream_closed"


def test_a_format_1_changelog_opens_whole_and_its_list_moves(deployment, keyring):
    keyring.save(deployment.keys)
    deployment.partitions, group = 1, f"{deployment.prefix}-serve"
    events = deployment.create_topics().broker.topic("events")
    ensure_topics(deployment.broker, [], sources=[events], group=group)
    changelog = changelog_of(deployment.broker, group, events)
    deployment.produce([(name, base64.b64decode(state)) for name, state in STORED["states"].items()], changelog)
    first = deployment.processor().wait_for("processing")
    wait_until(lambda: any(record.value is None for record in deployment.raw(changelog)), "the old list's key to go")
    assert first.stop() == 0

    deployment.processor()
    rest = [{"seq": 1, "text": BLOCK_TEXT[400:500]}, {"seq": 3, "final": True}]
    deployment.produce((name, {"id": name, **piece}) for name in ("blind", "listed") for piece in rest)
    finals = deployment.finals(2)
    assert finals["blind"]["p_value"] == Detector(keyring).detect(WEAVE_TEXT + BLOCK_TEXT).p_value
    assert (finals["listed"]["verdict"], finals["listed"]["incomplete"]) == ("watermarked", False)
    assert [key for key, state in {r.key: r.value for r in deployment.raw(changelog)}.items() if state == b"[7,8]"] == [
        b"\xfflist/" + IdList([7, 8]).digest.encode()
    ]


def test_a_state_of_a_later_format_is_refused_by_name():
    with pytest.raises(ConfigError, match=r"format 99.*upgrade"):
        States().restore(Subject("post", "a"), msgspec.msgpack.encode([99]))
