"""Marking and detection split text alike, whichever copies of a tokenizer they are given."""

import json
import shutil

import msgspec
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from blockmark import ConfigError, Detector, Keyring, Session
from blockmark.text.tokenizer import TokenizerRef, load_tokenizer
from tests.conftest import GPT2, SMOL, make_key, marked_text

# SmolLM2 keeps the white space before a digit in one token, and its copy does not.
TEXT = "Steps:" + "\n\n1. Mix  2 eggs" * 20


@pytest.fixture(scope="module")
def saved_again(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    copy, original = load_tokenizer(str(folder)), load_tokenizer(SMOL)
    assert copy.ref.fingerprint == original.ref.fingerprint
    assert len(copy.encode([TEXT])[0]) != len(original.encode([TEXT])[0])
    return str(folder)


def stored(key, *, old, name=None):
    """The key as this version or as version 0.1 stores it, perhaps made on a machine with another folder."""
    ref = TokenizerRef(name or key.tokenizer.name, key.tokenizer.fingerprint) if old else key.tokenizer
    return Keyring([msgspec.structs.replace(key, tokenizer=msgspec.structs.replace(ref, name=name or ref.name))])


@pytest.mark.parametrize("old", [False, True])
def test_a_copy_that_splits_differently_changes_neither_mark_nor_result(saved_again, old):
    keyring, tokens = stored(make_key("copy", SMOL), old=old), load_tokenizer(SMOL).encode([TEXT])[0]
    assert Detector(keyring, tokenizers=[saved_again]).detect(TEXT).tokens == len(tokens)
    sessions = [Session.create(keyring, tokenizer=name) for name in (SMOL, saved_again)]
    for count in range(len(tokens)):
        assert np.array_equal(*(session.bias(tokens[:count], np.zeros(99)) for session in sessions))


def test_such_a_copy_cannot_stand_in_for_a_missing_original(saved_again, tmp_path, caplog):
    key, gone = make_key("copy", SMOL), str(tmp_path / "gone")
    with pytest.raises(ConfigError, match="does not exist"):
        Detector(stored(key, old=False, name=gone), tokenizers=[saved_again])
    with pytest.raises(ConfigError, match="does not exist"):
        Session.create(stored(key, old=False, name=gone), tokenizer=saved_again)
    Detector(stored(key, old=False, name=gone), tokenizers=[saved_again, SMOL])
    assert not caplog.text
    Detector(stored(key, old=True, name=gone), tokenizers=[saved_again])
    assert "cannot check" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        lambda file: file.update(pre_tokenizer=file["pre_tokenizer"]["pretokenizers"][1]),
        lambda file: file.update(normalizer={"type": "NFC"}),
        lambda file: file["added_tokens"].append(file["added_tokens"][0] | {"content": "<think>", "special": False}),
    ],
    ids=["digits", "normaliser", "added word"],
)
def test_a_keys_own_folder_may_not_change_how_it_splits(tmp_path, change):
    path = tmp_path / "tokenizer.json"
    shutil.copyfile(hf_hub_download(SMOL, "tokenizer.json"), path)
    keyring, file = Keyring([make_key("folder", str(tmp_path))]), json.loads(path.read_bytes())
    change(file)
    path.write_text(json.dumps(file))
    with pytest.raises(ConfigError, match="splits text differently"):
        Detector(keyring)


def test_a_faithful_copy_with_a_padding_token_stands_in(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(tmp_path)
    keyring = stored(make_key("copy"), old=False, name=str(tmp_path / "gone"))
    assert Detector(keyring, tokenizers=[str(tmp_path)]).detect("one two").tokens == 2


def test_what_keys_store_of_a_splitting_never_changes():
    assert load_tokenizer(GPT2).ref.splitting == "a9115c221dcc55afc5ad9a46197615089f5c1ff7127c885611ea9d41c009a547"


@pytest.mark.parametrize("order", [1, -1])
def test_keys_for_an_original_and_for_its_copy_each_read_in_their_own_way(saved_again, order):
    keys = [make_key("original", SMOL), make_key("copy", saved_again)][::order]
    detector = Detector(Keyring(keys))
    for key in keys:
        text = TEXT + marked_text(key, 3)
        stream = detector.stream()
        stream.feed(text)
        assert stream.close().tokens == detector.detect(text).tokens == Detector(Keyring([key])).detect(text).tokens
