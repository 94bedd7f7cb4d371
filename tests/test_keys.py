import base64
import concurrent.futures
import contextlib
import hashlib
import hmac
import json
import shutil

import msgspec
import pytest
import rich.pretty
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st

from blockmark import Block, ConfigError, Detector, Key, Keyring
from blockmark.text.tokenizer import load_tokenizer
from blockmark_stream.demo import recordings
from tests.conftest import GPT2, SMOL, make_key, marked_text


def test_the_schedule_follows_the_documented_format(key):
    def stream(purpose, count):
        subkey = hmac.digest(key.secret, b"blockmark/1/block/" + purpose, hashlib.sha256)
        counters = b"".join(number.to_bytes(16, "big") for number in range(count // 16 + 1))
        return Cipher(algorithms.AES(subkey), modes.ECB()).encryptor().update(counters)[:count]

    def shuffled(payload, block):
        subkey, halves = (
            hmac.digest(key.secret, b"blockmark/1/block/payload", hashlib.sha256),
            [payload & 7, payload >> 3],
        )
        for turn in range(10 * block, 10 * block + 10):
            data = halves[turn % 2].to_bytes(8, "little") + turn.to_bytes(8, "little")
            halves[1 - turn % 2] ^= Cipher(algorithms.AES(subkey), modes.ECB()).encryptor().update(data)[0] & 7
        return halves[1] << 3 | halves[0]

    schedule = key.scheme.schedule(key.secret, load_tokenizer(GPT2))
    assert list(schedule.splits[:1000].flat) == [byte & 1 for byte in stream(b"split", 8000)]
    masks = stream(b"mask", 16 * 8)[15::16]
    words = key.scheme.code.encode([shuffled(9, block) ^ mask % 64 for block, mask in enumerate(masks)])
    padded = [bit ^ pad & 1 for bit, pad in zip(words.flat, stream(b"pad", 248), strict=True)]
    assert schedule.wanted([9])[0].tolist() == padded


def test_a_saved_keyring_is_private_and_loads_unchanged(tmp_path, keyring):
    path = tmp_path / "keys.json"
    path.write_text("old")
    path.chmod(0o666)
    keyring.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    assert Keyring.load(path).keys == keyring.keys
    assert [file.name for file in tmp_path.iterdir()] == ["keys.json"]


def test_a_failed_write_leaves_the_old_keyring(tmp_path, keyring, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "keys.json"
    keyring.save(path)
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(ConfigError, match="No space left"):
        Keyring([make_key("other")]).save(path)
    assert Keyring.load(path).keys == keyring.keys
    assert len(list(tmp_path.iterdir())) == 1


def test_concurrent_editors_lose_no_key(tmp_path):
    def add(key):
        with Keyring.edit(tmp_path / "keys.json", create=True) as keyring:
            keyring.add(key)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(add, [make_key(str(number)) for number in range(16)]))
    assert len(Keyring.load(tmp_path / "keys.json").keys) == 16


def test_rotation_and_revocation():
    old, new = make_key("old"), msgspec.structs.replace(make_key("new"), status="staged")
    keyring = Keyring([old, new])
    texts = [marked_text(old, 1), marked_text(new, 2)]
    assert keyring.marking_key().id == old.id
    keyring.set_status(new.id, "active")
    keyring.set_status(old.id, "retired")
    assert keyring.marking_key().id == new.id
    assert [result.key_id for result in Detector(keyring).detect_batch(texts)] == [old.id, new.id]
    keyring.set_status(old.id, "revoked")
    assert [result.key_id for result in Detector(keyring).detect_batch(texts)] == [None, new.id]
    with pytest.raises(ConfigError, match="final"):
        keyring.set_status(old.id, "active")
    keyring.set_status(new.id, "revoked")
    with pytest.raises(ConfigError, match="no active key"):
        keyring.marking_key()
    with pytest.raises(ConfigError, match="no key that detects"):
        Detector(keyring)


def test_generated_keys_differ_and_never_show_their_secret():
    first, second = Key.generate(GPT2), Key.generate(GPT2)
    assert first.secret != second.secret
    shown = repr(Keyring([first])) + str(first) + rich.pretty.pretty_repr(first)
    assert first.id in shown
    assert all(form not in shown for form in (repr(first.secret), base64.b64encode(first.secret).decode()))


def test_no_keyring_file_may_hold_the_demo_key(tmp_path):
    recordings.bundled()[1].save(tmp_path / "keys.json")
    with pytest.raises(ConfigError, match="demo key"):
        Keyring.load(tmp_path / "keys.json")


def test_a_changed_tokenizer_is_refused_and_a_moved_one_can_be_named(tmp_path):
    shutil.copy(hf_hub_download(GPT2, "tokenizer.json"), tmp_path)
    key = make_key("local", str(tmp_path))
    text = marked_text(key, 3)
    shutil.copy(hf_hub_download(SMOL, "tokenizer.json"), tmp_path)
    with pytest.raises(ConfigError, match="fingerprint"):
        Detector(Keyring([key]))
    assert Detector(Keyring([key]), tokenizers=[GPT2]).detect(text).payload == 3


def test_saving_a_tokenizer_with_a_padding_token_keeps_its_fingerprint(tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(tmp_path)
    assert load_tokenizer(str(tmp_path)).ref.fingerprint == load_tokenizer(GPT2).ref.fingerprint


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda file: file.update(format=2), "upgrade"),
        (lambda file: file["keys"][0].update(secret=base64.b64encode(bytes(32)).decode()), "damaged"),
        (lambda file: file["keys"][0].update(status=file["keys"][0]["secret"]), "status"),
        (lambda file: file["keys"][0]["scheme"]["code"]["generator"].pop(), "stored matrices"),
        (lambda file: file["keys"][0].update(issuer=file["keys"][0]["secret"]), "issuer's name"),
        (lambda file: file["keys"][0].update(sekret=file["keys"][0].pop("secret")), "damaged"),
        (lambda file: file["keys"][0].pop("format"), "damaged"),
        (lambda file: file["keys"].append(file["keys"][0]), "twice"),
    ],
)
def test_a_bad_keyring_names_the_cause_and_not_the_secret(tmp_path, keys_file, change, cause):
    file = json.loads(keys_file.read_text())
    secret = file["keys"][0]["secret"]
    change(file)
    (tmp_path / "keys.json").write_text(json.dumps(file))
    with pytest.raises(ConfigError, match=cause) as error:
        Keyring.load(tmp_path / "keys.json")
    assert secret[:12] not in str(error.value)


@given(at=st.integers(0, 900), length=st.integers(0, 30), junk=st.binary(max_size=8))
def test_any_damage_is_reported_or_leaves_the_same_secret(tmp_path_factory, keys_file, key, at, length, junk):
    data, path = keys_file.read_bytes(), tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_bytes(data[:at] + junk + data[at + length :])
    with contextlib.suppress(ConfigError):
        loaded = Keyring.load(path)
        # Damage to a name can look like a key from a later version, which is left out and reported.
        assert [known.secret for known in loaded.keys] == ([] if loaded.problems else [key.secret])
        assert len(loaded.entries) == 1


@pytest.mark.parametrize("parameters", [{"delta": 0}, {"delta": float("nan")}, {"code": "x"}, {"payload_bits": 24}])
def test_impossible_parameters_are_refused(parameters):
    with pytest.raises(ConfigError):
        Block.create(**parameters)
