"""What users have stored must keep working. Never edit the vectors: add a folder for a new format."""

import base64
import json
from pathlib import Path

import numpy as np

from blockmark import Detector, Keyring
from blockmark.schemes.block.schedule import Schedule
from blockmark.schemes.weave.pattern import Pattern
from blockmark_stream.events import Event
from blockmark_stream.pipeline import Pipeline
from blockmark_stream.streams import Streams

VECTORS = Path(__file__).parent / "vectors" / "format-1"


def load(name):
    return json.loads((VECTORS / f"{name}.json").read_text())


def test_a_format_1_keyring_gives_the_pinned_schedule_and_finds_its_text(tmp_path):
    keyring, vector = Keyring.load(VECTORS / "keyring.json"), load("block")
    key = keyring.keys[0]
    schedule = Schedule(key.secret, key.scheme.code, 32)
    assert schedule.splits.tobytes().hex() == vector["splits_of_tokens_0_to_31"]
    assert "".join(map(str, schedule.bits[vector["payload"]])) == vector["schedule_bits"]
    assert Detector(keyring).detect(vector["text"]).payload == vector["payload"]
    keyring.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == (VECTORS / "keyring.json").read_bytes()


def test_a_format_1_weave_key_gives_the_pinned_pattern_and_finds_its_text():
    keyring, vector = Keyring.load(VECTORS / "keyring.json"), load("weave")
    pattern = Pattern(keyring.keys[1].secret, 24)
    assert pattern.symbols_of(np.array([vector["payload"]]))[0].tolist() == vector["symbols"]
    assert pattern.cipher.encrypt(np.array([1, 2, 3, 0], "<u4")).hex() == vector["output_for_1_2_3_0"]
    assert Detector(keyring).detect(vector["text"]).payload == vector["payload"]


def test_format_1_stream_states_go_on_where_they_stopped():
    detector, streams, text = Detector(Keyring.load(VECTORS / "keyring.json")), Streams(), load("block")["text"]
    for name, state in load("streams")["states"].items():
        streams.restore(name, base64.b64decode(state))
    streams.resume(0)
    events = [
        Event("open", text[400:500], "", seq=1),
        Event("open", "", "", seq=3, final=True),
        Event("closed", "x", "", seq=1),
    ]
    output, whole = Pipeline(detector).step(streams, events), detector.detect(load("weave")["text"] + text)
    final = output.updates[-1]
    assert (final.final, final.tokens, final.payload, final.spans) == (True, whole.tokens, whole.payload, whole.spans)
    assert (final.verdict, output.alerts, output.rejections[0].code) == ("watermarked", [], "stream_closed")
