"""What users have stored must keep working. Never edit the vectors: add a folder for a new format."""

import json
from pathlib import Path

from blockmark import Detector, Keyring
from blockmark.schemes.block.schedule import Schedule

VECTORS = Path(__file__).parent / "vectors" / "format-1"


def test_a_format_1_keyring_gives_the_pinned_schedule_and_finds_its_text(tmp_path):
    keyring, vector = Keyring.load(VECTORS / "keyring.json"), json.loads((VECTORS / "block.json").read_text())
    (key,) = keyring.keys
    schedule = Schedule(key.secret, key.scheme.code, 32)
    assert schedule.splits.tobytes().hex() == vector["splits_of_tokens_0_to_31"]
    assert "".join(map(str, schedule.bits[vector["payload"]])) == vector["schedule_bits"]
    assert Detector(keyring).detect(vector["text"]).payload == vector["payload"]
    keyring.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == (VECTORS / "keyring.json").read_bytes()
