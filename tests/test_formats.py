"""What users have stored must keep working. Never edit the vectors: add a folder for a new format."""

import base64
import json
from pathlib import Path

import numpy as np
import pytest

from blockmark import Detector, Keyring
from blockmark.schemes.weave.pattern import Pattern
from blockmark.text.tokenizer import load_tokenizer
from blockmark_stream.authors import AuthorPost, Authors
from blockmark_stream.events import Event
from blockmark_stream.pipeline import Pipeline
from blockmark_stream.pooling import pool
from blockmark_stream.streams import Streams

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
        pattern = Pattern(key.secret, 24)
        assert pattern.symbols_of([mark["payload"]]).tobytes().hex() == mark["symbols"]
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
    streams = Streams()
    for stored_name, state in STORED["states"].items():
        streams.restore(stored_name, base64.b64decode(state))
    streams.resume(0)
    events = [
        Event(name, BLOCK_TEXT[400:500], "", seq=1),
        Event(name, "", "", seq=3, final=True),
        Event("closed", "x", "", seq=1),
    ]
    output = Pipeline(Detector(keyring)).step(streams, events)
    final, whole = output.updates[-1], Detector(keyring, payloads=issued).detect(WEAVE_TEXT + BLOCK_TEXT)
    assert (final.final, final.tokens, final.payload, final.spans) == (True, whole.tokens, whole.payload, whole.spans)
    assert (final.verdict, output.rejections[0].code) == ("watermarked", "stream_closed")


def test_a_format_1_author_state_goes_on_where_it_stopped(keyring):
    authors = Authors()
    authors.restore("ann", base64.b64decode(STORED["author"]))
    (update,) = pool(Pipeline(Detector(keyring)), authors, [AuthorPost("ann", WEAVE_TEXT[100:])]).updates
    assert (update.posts, update.payload) == (2, MARKS["marks"][1]["payload"])
