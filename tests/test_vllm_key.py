"""Keys that read vLLM's built-in watermark. tests/engines compares the keyed numbers with vLLM's own."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockmark import ConfigError, Detector, Key, Keyring, Session
from blockmark.schemes import Vllm
from blockmark.schemes.vllm.pattern import VllmPattern
from blockmark.schemes.weave.contexts import BLOCK, REACH
from blockmark.text.tokenizer import load_tokenizer
from blockmark_stream.inputs.vllm_config import read_watermark_config
from tests.conftest import GPT2, SMOL, human_text, json_lines, pieces, plain_words, run
from tests.test_weave import as_text

NUMBER = 0xFEDCBA9876543210


def vllm_key(number=NUMBER, **settings):
    scheme, ref = Vllm.create(**settings), load_tokenizer(GPT2).ref
    return Key.from_secret(scheme.secret_of(number, ref), ref, scheme)


def pattern_of(width=4, dual_alpha=None):
    return VllmPattern(NUMBER.to_bytes(8), load_tokenizer(GPT2), width, dual_alpha)


def marked(count, seed=0, second_share=None):
    """Of six equally likely words, each token is the one with the highest number."""
    rng = np.random.default_rng(seed)
    first, second = (pattern_of(), None) if second_share is None else (pattern_of(4, 0), pattern_of(4, 1))
    tokens = rng.choice(plain_words(GPT2), 4).tolist()
    while len(tokens) < count:
        offered, pattern = rng.choice(plain_words(GPT2), 6), second if rng.random() < (second_share or 0) else first
        rows = np.array([[*tokens[-4:], word] for word in offered], np.uint32)
        tokens.append(int(offered[pattern.keyed(rows.ravel(), np.arange(7) * 5)[0].opening.argmax()]))
    return as_text(tokens)


@pytest.mark.parametrize("share", [None, 0.1, 0.5])
def test_a_stream_is_flagged_before_its_end_and_ends_as_the_whole_text(share):
    detector, text = Detector(Keyring([vllm_key(dual_alpha=share)])), human_text(0, 300) + marked(700, 0, share)
    stream = detector.stream()
    updates = [stream.feed(text[at : at + 41]) for at in range(0, len(text), 41)]
    result = detector.detect(text)
    assert stream.close() == result
    assert (updates[len(updates) // 3].verdict, result.scheme, result.payload) == ("watermarked", "vllm", None)
    assert 200 < result.spans[0][0] < 500 and result.spans[-1][1] > len(text) - 100
    assert Detector(Keyring([vllm_key(1, dual_alpha=share)])).detect(text).verdict == "not_detected"


@given(seed=st.integers(0, 1000), words=st.integers(1, 12), width=st.sampled_from([1, 4, 5]))
def test_no_keyed_number_is_used_twice_within_reach(seed, words, width):
    rng = np.random.default_rng(seed)
    tokens = rng.choice(rng.choice(60_000, words), 1500).astype("u4")
    last_used = {}
    for place in pattern_of(width).keyed(tokens, np.array([0, 1500]))[0].places.tolist():
        step = tuple(tokens[place - width : place + 1].tolist())
        assert len(step) == width + 1
        assert place - last_used.get(step, -1000) > REACH * BLOCK
        last_used[step] = place


@pytest.mark.parametrize("share", [None, 0.1, 0.5, 1])
def test_the_numbers_of_unmarked_text_are_uniform(share):
    tokens = np.random.default_rng(0).integers(50_000, size=256_004).astype("u4")
    counts = np.bincount(pattern_of(4, share).keyed(tokens, np.array([0, len(tokens)]))[0].opening)
    assert len(counts) == 256 and ((counts - 1000) ** 2 / 1000).sum() < 331  # p = 0.001


def test_an_imported_key_pools_and_marks_nothing(tmp_path):
    keys, config = ["--keys", tmp_path / "keys.json"], tmp_path / "watermark.json"
    config.write_text(json.dumps({"key_file": "key", "enforce": True}))
    (tmp_path / "key").write_text(f"{NUMBER}\n")
    imports = [run("keys", "import-vllm", *keys, "--tokenizer", name, config) for name in (GPT2, SMOL, GPT2)]
    assert [done.returncode for done in imports] == [0, 0, 2]
    posts = [{"id": number, "author": "ann", "text": marked(9, number)} for number in range(12)]
    done = run("detect", *keys, "--payload", 0, "-", stdin=json_lines([*posts, *pieces("s", marked(80), 9)]))
    flagged = [(record.get("id"), record["scheme"]) for record in done.records if record["verdict"] == "watermarked"]
    assert flagged == [("s", "vllm"), (None, "vllm")]
    assert str(NUMBER) not in "".join(one.out + one.err for one in (*imports, done, run("keys", "list", *keys)))
    with pytest.raises(ConfigError, match="no active key that marks"):
        Session.create(Keyring.load(keys[1]), tokenizer=GPT2)
    assert "weave" in run("keygen", *keys, "--tokenizer", GPT2).out


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"\ufeff{NUMBER}\r\n", Vllm(4, None)),
        (f'{{"key": "{NUMBER}", "alpha": 0.3}}', Vllm(4, None)),
        (f'{{"key": {NUMBER}, "algorithm": "dual_key_gumbel", "context_width": 2}}', Vllm(2, 0.1)),
        (f'{{"key": {NUMBER}, "algorithm": "{NUMBER}"}}', "algorithm"),
        (f'{{"key": {NUMBER}, "width": 2}}', "unknown field `width`"),
        (f'{{"key": {NUMBER}, "context_width": 99}}', "from 1 to 32"),
        (f'{{"key": -{NUMBER // 4}}}', "whole number"),
        (f"{{key: {NUMBER}}}", "neither"),
        ("{}", "either key or key_file"),
        ('{"key_file": "missing"}', "cannot read"),
    ],
)
def test_a_config_is_read_or_refused_without_showing_its_key(tmp_path, text, expected):
    (tmp_path / "config").write_text(text)
    if isinstance(expected, Vllm):
        assert read_watermark_config(tmp_path / "config") == (NUMBER, expected)
        return
    with pytest.raises(ConfigError, match=expected) as error:
        read_watermark_config(tmp_path / "config")
    assert str(NUMBER) not in str(error.value)
