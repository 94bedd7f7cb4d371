import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockmark import Codebook, ConfigError, Detector, Key, Keyring
from blockmark.schemes.codebook.search import nearest
from blockmark.schemes.codebook.words import Words, chances_within, threshold_distance
from blockmark.text.tokenizer import load_tokenizer
from tests.conftest import GPT2, HUMAN, favoured, human_text, json_lines, marked_text, marked_tokens, pieces, run
from tests.test_text import cut, texts


def codebook_key(label="codebook", bits=24):
    return Key.from_secret(label.encode().ljust(32), load_tokenizer(GPT2).ref, Codebook.create(payload_bits=bits))


@pytest.fixture(scope="module")
def key():
    return codebook_key()


@pytest.fixture(scope="module")
def keyring(key):
    return Keyring([key])


@pytest.fixture(scope="module")
def detector(keyring):
    return Detector(keyring)


def test_thresholds_follow_from_alpha():
    assert [threshold_distance(alpha, 1 << 24) for alpha in (1e-6, 1e-4, 1e-3)] == [23, 26, 28]
    assert [chances_within(128)[distance] * 2**24 for distance in (30, 32)] == pytest.approx([1e-2, 1e-1], rel=0.1)
    assert threshold_distance(1e-6, 1 << 24, bits=43) == -1


@pytest.mark.parametrize("bits", [0, 3, 16])
def test_the_search_equals_a_plain_scan(bits):
    words, rng = Words(bytes(32), 1 << bits, 6), np.random.default_rng(bits)
    table, queries = words.wanted(range(1 << bits)), [rng.integers(2, size=n, dtype="u1") for n in (1, 63, 64, 65, 128)]
    distances = [(table[:, : len(query)] != query).sum(axis=1) for query in queries]
    assert nearest(words, queries) == [(row.argmin(), row.min()) for row in distances]


def test_exactly_the_threshold_of_wrong_bits_is_flagged(key, detector):
    def with_errors(count):
        marker, tokens = key.scheme.marker(key.secret, load_tokenizer(GPT2)), []
        words = np.array(marked_tokens(key, 0, 300))
        for place in range(128):
            tokens.append(
                int(words[favoured(marker, 9_999_999, tokens)[words] != (place % 5 == 0 and place < 5 * count)][0])
            )
            words = np.roll(words, 7)
        return tokens

    found, missed = detector.detect_batch([with_errors(23), with_errors(24)])
    assert (found.payload, found.spans, missed.verdict) == (9_999_999, ((0, 128),), "not_detected")
    assert found.p_value == pytest.approx(chances_within(128)[23] * 2**24, 1e-3)


def test_short_and_long_texts_are_found_blind(key, detector):
    lengths, payloads = (43, 44, 80, 128, 300), (0, 1, 2**24 - 1, 77, 5)
    results = detector.detect_batch(marked_text(key, p, n, agreement=1) for p, n in zip(payloads, lengths, strict=True))
    assert [result.payload for result in results] == [None, *payloads[1:]]
    assert (results[0].verdict, results[-1].block_map) == ("too_short", "1" * 9)
    assert results[-1].spans == ((0, len(marked_text(key, 5, 300, agreement=1))),)


def test_a_models_own_spelling_of_a_word_shifts_nothing(key, detector):
    tokenizer, tokens = load_tokenizer(GPT2), marked_tokens(key, 5, 128, agreement=1)
    letters = tokenizer.encode(list(tokenizer.reference.decode(tokens[10:11])))[0].tolist()
    assert detector.detect(tokens[:10] + letters + tokens[11:]).payload == 5


def test_blind_it_looks_once_and_with_issued_ids_it_is_progressive_and_follows_edits(key, keyring, detector):
    tokens, listed, rng = marked_tokens(key, 5, 160, 0.98), Detector(keyring, payloads=range(1000)), random.Random(0)
    blind, known = ([r.p_value for r in d.advance(d.open(), tokens)] for d in (detector, listed))
    assert blind[:3] == [1, 1, 1] and blind[3] == blind[4] < 1e-6
    assert 1e-6 > known[1] > known[2] > known[3]
    for _ in range(4):
        del tokens[rng.randrange(len(tokens))]
        tokens.insert(rng.randrange(len(tokens)), 262)
    assert (detector.detect(tokens[9:]).verdict, listed.detect(tokens[9:]).payload) == ("not_detected", 5)
    assert listed.detect(marked_tokens(key, 5000)).verdict == "not_detected"


@settings(max_examples=40)
@given(
    marked=st.integers(0, 400),
    human=st.integers(0, 900),
    after=texts,
    places=st.lists(st.integers(0, 5000), max_size=30),
    issued=st.sampled_from([None, (3, 4)]),
)
def test_any_cutting_gives_the_same_final_result(marked, human, after, places, issued):
    key = codebook_key(bits=16)
    detector, text = Detector(Keyring([key]), payloads=issued), marked_text(key, 3, marked) + HUMAN[:human] + after
    stream = detector.stream()
    results = [*map(stream.feed, cut(text, places)), stream.close()]
    assert results[-1] == detector.detect(text)
    assert all(later.p_value <= earlier.p_value for earlier, later in itertools.pairwise(results))


@pytest.mark.parametrize("issued", [None, range(20)])
def test_false_alarms_stay_within_alpha_on_plain_and_repeated_text(issued):
    tokens = load_tokenizer(GPT2).encode([HUMAN])[0].tolist()
    contents = [tokens[at : at + 150] for at in range(0, 3000, 150)]
    contents += [tokens[size : 2 * size] * (400 // size) for size in (1, 2, 3, 7, 32, 64, 128)]
    detectors = (Detector(Keyring([codebook_key(str(number), 12)]), payloads=issued) for number in range(200))
    p_values = np.array([result.p_value for detector in detectors for result in detector.detect_batch(contents)])
    assert np.mean(p_values <= 0.2) <= 0.2
    assert np.mean(p_values <= 0.02) <= 0.02


def test_on_the_command_line_beside_a_key_with_other_blocks(tmp_path):
    path = tmp_path / "keys.json"
    run("keygen", "--keys", path, "--tokenizer", GPT2, "--code", "bch:15,5")
    made = run("keygen", "--keys", path, "--tokenizer", GPT2, "--scheme", "codebook")
    assert ("16777216 ids" in made.out, "23 wrong bits" in made.out, made.err) == (True, True, "")
    events = [*pieces("c", marked_text(Keyring.load(path).keys[1], 12345678), 50), {"id": "h", "text": human_text(1)}]
    *updates, human = run("detect", "--keys", path, "--updates", "-", stdin=json_lines(events)).records
    assert (updates[-1]["scheme"], updates[-1]["payload"], human["verdict"]) == ("codebook", 12345678, "not_detected")
    assert [update["update_seq"] for update in updates] == list(range(1, len(updates) + 1))
    assert "cannot work" in run("keygen", "--keys", path, "--tokenizer", GPT2, "--scheme", "codebook", "--delta", 1).err
    with pytest.raises(ConfigError, match="0 to 24"):
        Codebook.create(payload_bits=25)
