"""Every family of codes, against galois and through the detector."""

import itertools
import random

import galois
import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockmark import Block, ConfigError, Detector, Keyring
from blockmark.codes import Code, build_code, decoder_for
from blockmark.codes.code import matrix
from blockmark.codes.families import algebraic
from blockmark.text.tokenizer import load_tokenizer
from tests.conftest import GPT2, HUMAN, json_lines, make_key, marked_text, marked_tokens, pieces, run
from tests.test_text import cut

RADII = {"bch:15,5": 3, "bch:31,6": 7, "bch:31,16": 3, "bch:63,7": 15, "bch:63,45": 3, "bch:127,92": 5, "rs:15,5": 5}
CODES = [*RADII, "rs:15,2", "rs:7,3", "ldpc:32,8", "ldpc:96,32", "conv:28,8", "conv:60,24"]


def key_for(code, label="codes"):
    return make_key(label, code=build_code(code), delta=8.0)


@pytest.mark.parametrize("name", RADII)
def test_a_code_is_the_one_that_galois_encodes_and_its_radius_is_a_distance(name):
    code, rng = build_code(name), np.random.default_rng(0)
    reference, message = algebraic(code.family, *code.shape), random.Random(name).getrandbits(code.message_bits)
    symbols = [message >> code.symbol_bits * place & code.alphabet - 1 for place in range(code.shape[1])][::-1]
    word = code.encode([message])[0]
    assert (word.tolist(), code.radius) == (reference.encode(reference.field(symbols)).tolist(), RADII[name])
    for errors in (code.radius, code.radius + 1):
        noisy = word ^ (rng.permutation(code.length) < errors) * rng.integers(1, code.alphabet, code.length)
        assert (decoder_for(code)(np.eye(code.alphabet, dtype=np.int64)[noisy]) == message) == (errors == code.radius)


@pytest.mark.parametrize("name", ["ldpc:32,8", "ldpc:96,32", "conv:28,8", "conv:90,24"])
def test_a_graph_code_meets_its_checks_and_corrects_errors(name):
    code, rng = build_code(name), np.random.default_rng(0)
    message = random.Random(name).getrandbits(code.message_bits)
    word, checks = code.encode([message])[0], matrix(code.checks)
    assert not (checks @ word % 2).any()
    assert decoder_for(code)(np.eye(2, dtype=np.int64)[word ^ (rng.permutation(code.length) < 2)]) == message
    assert code.family == "conv" or set(checks.sum(axis=0)) == {3}


def test_the_convolutional_code_is_that_of_its_polynomials():
    code, message = build_code("conv:28,8"), galois.Poly([1, 0, 1, 1, 0, 1, 0, 1])
    outputs = [(message * galois.Poly(list(map(int, f"{taps:b}")))).coefficients(14) for taps in (0o171, 0o133)]
    word = np.array(outputs).T.ravel()
    assert (code.encode([code.message_of(word)])[0].tolist(), code.radius) == (word.tolist(), 4)


@pytest.mark.parametrize("name", CODES)
def test_each_code_is_found_blind_whole_cropped_and_with_issued_ids_under_edits(name):
    key = key_for(name)
    detector, payload = Detector(Keyring([key])), key.scheme.payload_count - 2
    tokens = marked_tokens(key, payload, 330, 0.99)
    assert [result.payload for result in detector.detect_batch([tokens[:250], tokens[40:]])] == [payload] * 2
    del tokens[30::25]
    assert Detector(Keyring([key]), payloads=[1, payload]).detect(tokens).payload == payload


@settings(max_examples=40)
@given(
    name=st.sampled_from(["bch:15,5", "bch:63,45", "rs:7,3", "conv:60,24"]),
    human=st.integers(0, 600),
    marked=st.integers(0, 550),
    places=st.lists(st.integers(0, 5000), max_size=20),
)
def test_any_cutting_gives_the_same_updates(name, human, marked, places):
    key = key_for(name)
    detector, text = Detector(Keyring([key])), HUMAN[:human] + marked_text(key, 3, marked, agreement=0.97)
    progress = detector.open()
    results = [result for piece in cut(text, places) for result in detector.advance(progress, piece)]
    results += detector.advance(progress, "", final=True)
    assert results == detector.advance(detector.open(), text, final=True)
    assert results[-1] == detector.detect(text)
    assert all(later.p_value <= earlier.p_value for earlier, later in itertools.pairwise(results))


@pytest.mark.parametrize("name", ["bch:15,5", "bch:31,16", "rs:15,2", "conv:60,24"])
def test_false_alarms_stay_within_alpha_on_plain_and_repeated_text(name):
    tokens, size = load_tokenizer(GPT2).encode([HUMAN[:20_000]])[0].tolist(), build_code(name).length
    contents = [tokens[:250], tokens[300:550], tokens[:1] * 300, tokens[:size] * 10, tokens[: 256 // size * size] * 4]
    detectors = (Detector(Keyring([key_for(name, f"null {number}")])) for number in range(60))
    assert np.mean([r.p_value <= 0.1 for detector in detectors for r in detector.detect_batch(contents)]) <= 0.1


def test_an_issued_id_whose_word_is_near_the_true_one_is_not_named():
    key = key_for("bch:31,16")
    words = key.scheme.schedule(key.secret, load_tokenizer(GPT2)).wanted(range(3000))
    near = int((words[1:] != words[0]).sum(axis=1).argmin()) + 1
    result = Detector(Keyring([key]), payloads=[near]).detect(marked_tokens(key, 0, 248, 0.98))
    assert (result.verdict, result.payload) == ("watermarked", None)


def test_keygen_warns_of_a_code_that_cannot_work_and_92_bit_ids_survive_a_restart(tmp_path, serve):
    path, payload = tmp_path / "keys.json", 2**92 - 5
    weak = run("keygen", "--keys", path, "--tokenizer", GPT2, "--code", "bch:127,92")
    assert "cannot work at delta 3" in weak.err
    assert Block.create(code="bch:127,92", delta=6).warning is Block.create(code="rs:7,5").warning is None
    events = pieces("a", marked_text(Keyring.load(path).keys[-1], payload, 400, agreement=0.99), 100)
    api = serve()
    api.post(events[:-3])
    api.service.kill()
    assert serve().post(events[-3:])["updates"][-1]["payload"] == payload
    assert (
        run("detect", "--keys", path, "--payload", payload, "-", stdin=json_lines(events)).records[0]["payload"]
        == payload
    )


@pytest.mark.parametrize(
    "name", ["", "turbo", "bch:31", "bch:30,6", "bch:31,7", "bch:255,9", "rs:31,5", "conv:30,8", "ldpc:8,6", "rs:7,7"]
)
def test_a_code_that_does_not_exist_is_refused(name):
    with pytest.raises(ConfigError):
        build_code(name)


@pytest.mark.parametrize("damage", [{"generator": ["1"]}, {"name": "rs:31,6"}, {"name": "ldpc:31,6"}, {"name": "x"}])
def test_a_damaged_stored_code_is_refused(damage):
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(msgspec.to_builtins(build_code("bch")) | damage, Code)
