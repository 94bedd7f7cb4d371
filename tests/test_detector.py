import itertools
import random

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockmark import ConfigError, Detector, InputError, Keyring, PaperRule
from blockmark.bounds import designated_chance
from blockmark.text.tokenizer import load_tokenizer
from tests.conftest import GPT2, HUMAN, SMOL, human_text, make_key, marked_text, marked_tokens, plain_words
from tests.test_text import cut, texts


def test_every_payload_is_found_blind(detector, key):
    results = detector.detect_batch(marked_text(key, payload, seed=payload) for payload in range(64))
    assert [result.payload for result in results] == list(range(64))
    assert {(result.verdict, result.key_id, result.scheme, result.blocks) for result in results} == {
        ("watermarked", key.id, "block", 6)
    }
    assert np.mean([result.match_ratio for result in results]) > 0.95


def test_text_and_its_token_ids_give_the_same_evidence(detector, key):
    from_ids, from_text = detector.detect(marked_tokens(key, 4)), detector.detect(marked_text(key, 4))
    assert msgspec.structs.replace(from_text, spans=((0, 200),)) == from_ids


@pytest.mark.parametrize("edit", ["insert", "delete", "crop", "wrap"])
def test_a_mark_is_followed_through_shifts(detector, key, edit):
    rng, tokens = random.Random(edit), marked_tokens(key, 9, 360, 0.97)
    if edit in ("crop", "wrap"):
        tokens = tokens[57:200] if edit == "crop" else tokens[170:]
    else:
        tokens = tokens[:200]
        for place in sorted(rng.sample(range(200), 16), reverse=True):
            tokens[place : place + 1] = [int(rng.choice(plain_words(GPT2))), tokens[place]] if edit == "insert" else []
    result = detector.detect(tokens)
    assert result.payload == 9
    assert result.match_ratio >= 0.8


@pytest.mark.parametrize("before", [300, 900, 1100, 20_000])
def test_a_passage_inside_human_text_is_located(detector, key, before):
    passage = marked_text(key, 30, 240)
    result = detector.detect(HUMAN[:before] + passage + " " + HUMAN[30_000:33_000])
    ((start, end),) = result.spans
    assert result.payload == 30
    assert abs(start - before) < 100
    assert abs(end - before - len(passage)) < 100
    assert 6 <= result.blocks_matched <= 8


def test_two_marked_texts_joined_name_no_id_and_both_are_located(detector, key):
    result = detector.detect(marked_tokens(key, 1) + marked_tokens(key, 2, seed=1))
    assert (result.verdict, result.payload) == ("watermarked", None)
    assert sum(end - start for start, end in result.spans) > 380


def test_issued_ids_sharpen_the_test_and_an_unlisted_id_is_never_named(keyring, detector, key):
    text = marked_text(key, 7)
    gain = detector.detect(text).p_value / Detector(keyring, payloads=[7]).detect(text).p_value
    assert gain == pytest.approx((64 + 1) / 2, 1e-2)
    assert Detector(keyring, payloads=set(range(64)) - {7}).detect(text).payload is None


def test_keys_share_alpha_across_tokenizers(detector, key):
    other = make_key("other", SMOL)
    both = Detector(Keyring([key, other]))
    text = marked_text(key, 7)
    assert both.detect(text).p_value / detector.detect(text).p_value == pytest.approx(2, 1e-2)
    assert both.detect(marked_text(other, 8)).key_id == other.id
    assert both.detect([50256] * 100).verdict == "not_detected"


def test_too_short_means_that_not_even_a_flawless_mark_is_flagged(detector, key):
    def verdicts(count):
        return {detector.detect(marked_tokens(key, 0, count, 1.0, seed)).verdict for seed in range(30)}

    assert verdicts(detector.shortest - 1) == {"too_short"}
    assert "watermarked" in verdicts(detector.shortest + 1)
    empty = detector.detect("")
    assert (empty.verdict, empty.p_value, empty.tokens, empty.match_ratio) == ("too_short", 1, 0, None)


@pytest.fixture(scope="module")
def mixed_detector(key):
    return Detector(Keyring([make_key("t5", "google-t5/t5-small"), key, make_key("smol", SMOL)]))


@given(
    before=texts,
    human=st.integers(0, 1500),
    marked=st.integers(0, 550),
    after=texts,
    places=st.lists(st.integers(0, 10_000), max_size=40),
    several=st.booleans(),
)
def test_any_cutting_gives_the_same_final_result(
    detector, mixed_detector, key, before, human, marked, after, places, several
):
    detector = mixed_detector if several else detector
    text = before + HUMAN[:human] + marked_text(key, 3, marked) + after
    stream = detector.stream()
    results = [*map(stream.feed, cut(text, places)), stream.close()]
    assert results[-1] == detector.detect(text)
    assert all(later.p_value <= earlier.p_value for earlier, later in itertools.pairwise(results))


@pytest.mark.parametrize("count", [0, 30, 31, 247, 248, 249, 496, 600])
def test_token_streams_end_like_whole_texts_at_every_boundary(detector, key, count):
    tokens, stream = marked_tokens(key, 3, count), detector.stream()
    for token in tokens:
        assert not stream.feed([token]).final
    assert stream.result.blocks == count // 31
    assert stream.close() == detector.detect(tokens)
    with pytest.raises(InputError, match="closed"):
        stream.feed([1])


@pytest.mark.parametrize("text", [HUMAN[:200_000], "中文没有空格" * 10_000], ids=["words", "no spaces"])
def test_a_streams_state_does_not_grow(detector, text):
    progress, sizes = detector.open(), []
    for at in range(0, len(text), 200):
        detector.advance(progress, text[at : at + 200])
        sizes.append(len(msgspec.msgpack.encode(progress)))
    assert max(sizes) < 12_000


def test_a_stream_keeps_its_keys_but_revocation_is_immediate(key):
    other, text = make_key("other"), marked_text(key, 3)

    def finished_by(later_keys, first_keys):
        progress = Detector(Keyring(first_keys)).open()
        Detector(Keyring(first_keys)).advance(progress, text[:900])
        return Detector(Keyring(later_keys)).advance(progress, text[900:], final=True)[-1]

    assert finished_by([key, other], [key]) == Detector(Keyring([key])).detect(text)
    assert finished_by([other], [key, other]).verdict == "not_detected"
    assert finished_by([other], [key]).verdict == "not_detected"


def test_false_alarms_stay_within_alpha_on_plain_and_repeated_text():
    tokens = load_tokenizer(GPT2).encode([HUMAN])[0].tolist()
    kinds = {
        "plain": [tokens[at : at + 250] for at in range(0, 10_000, 250)],
        "pasted": [tokens[at : at + 248] * 10 for at in range(0, 1000, 250)],
        "phrase": [
            tokens[at : at + size] * (400 // size)
            for at, size in zip(range(0, 800, 100), (1, 2, 3, 5, 8, 13, 31, 62), strict=True)
        ],
    }
    detectors = [Detector(Keyring([make_key(f"null {number}")]), alpha=0.05) for number in range(150)]
    for contents in kinds.values():
        results = [result for detector in detectors for result in detector.detect_batch(contents)]
        assert np.mean([result.verdict == "watermarked" for result in results]) <= 0.05
        assert np.mean([result.p_value <= 0.3 for result in results]) <= 0.3
        assert np.mean([result.match_ratio for result in results]) <= 0.05


def test_the_papers_rule_finds_its_payload_and_flags_as_theorem_2_says(keyring, key):
    paper, tokens = Detector(keyring, payloads=[7], rule="paper"), marked_tokens(key, 7, agreement=1.0)
    assert paper.detect(tokens).block_map == "111111"
    assert paper.detect(tokens[3:]).blocks_matched >= 4
    assert paper.detect(tokens[15:]).blocks_matched == 0
    stream = paper.stream()
    for at in range(0, 200, 45):
        stream.feed(tokens[at : at + 45])
    assert stream.close() == paper.detect(tokens)
    noise = np.random.default_rng(0).integers(0, 50257, (3000, 200))
    flagged = np.mean([result.verdict == "watermarked" for result in paper.detect_batch(noise)])
    assert flagged == pytest.approx(1 - (1 - designated_chance(31, 7, shifts=5)) ** 6, abs=0.02)


def test_the_papers_rule_takes_a_shift_range_and_a_threshold(keyring, key):
    def flags(tokens, **settings):
        return Detector(keyring, payloads=[7], rule=PaperRule(**settings)).detect(tokens).verdict == "watermarked"

    tokens = marked_tokens(key, 7, agreement=1.0)
    assert [flags(tokens[3:], shifts=shifts) for shifts in (0, 2, 3)] == [False, False, True]
    assert [flags(tokens[3:], edit_rate=rate) for rate in (0.04, 0.05)] == [False, True]
    half = tokens[:93] + [262] * 93
    assert [flags(half, shifts=0, threshold=needed) for needed in (3, 4, 0.5, 0.51)] == [True, False, True, False]
    for wrong in ({"shifts": -1}, {"threshold": 0}, {"threshold": 1.5}, {"shifts": 1, "edit_rate": 0.1}):
        with pytest.raises(ConfigError):
            PaperRule(**wrong)


@pytest.mark.parametrize(
    "content", [b"bytes", None, [1.5], [-1], [50257], [[1], [2, 3]], ["a"], [2**70], "x" * (2**24 + 1)], ids=range(9)
)
def test_bad_content_is_refused(detector, content):
    with pytest.raises(InputError):
        detector.detect(content)


@pytest.mark.parametrize(
    "options", [{"alpha": 0}, {"alpha": 1}, {"alpha": float("nan")}, {"payloads": []}, {"rule": "paper"}]
)
def test_bad_options_are_refused(keyring, options):
    with pytest.raises(ConfigError):
        Detector(keyring, **options)


@pytest.mark.parametrize(
    "text", [" " * 10**6, "a" * 10**6, "\u200b" * 10**6, "a" + "\u0301\u0323" * 10**5, "\ud800" * 999], ids=range(5)
)
def test_extreme_texts_are_scored(detector, text):
    assert detector.detect(text).verdict in ("not_detected", "too_short")


def test_a_batch_equals_its_texts_one_by_one(detector, key):
    contents = [human_text(1), "short", marked_tokens(key, 1), marked_text(key, 2), "", human_text(2, 3000)]
    assert detector.detect_batch(contents) == [detector.detect(content) for content in contents]
