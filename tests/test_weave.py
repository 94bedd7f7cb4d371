import itertools
import math
import random

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockmark import ConfigError, Detector, Key, Keyring, Weave
from blockmark.prf import Permutation
from blockmark.progress import Pool
from blockmark.schemes.base import NO_TOKEN
from blockmark.schemes.weave import bets, contexts, kernel
from blockmark.schemes.weave.pattern import SYMBOL_PART, Pattern
from blockmark.text.tokenizer import load_tokenizer
from tests.conftest import GPT2, HUMAN, human_text, json_lines, make_key, marked_text, pieces, plain_words, run
from tests.test_text import cut, texts


def weave_key(label="weave", bits=24):
    return Key.from_secret(label.encode().ljust(32), load_tokenizer(GPT2).ref, Weave(bits))


def woven(key, payload, count=200, choices=8, seed=0):
    """The real marker on a stand-in model that offers a few equally likely words."""
    marker, rng, tokens = key.scheme.marker(key.secret, None), np.random.default_rng(seed), []
    for _ in range(count):
        words = rng.choice(plain_words(GPT2), choices)
        tokens.append(marker.pick(payload, marker.context(tokens), words, np.full(choices, 1 / choices), rng))
    return tokens


def as_text(tokens):
    return load_tokenizer(GPT2).reference.decode(tokens)


@pytest.fixture(scope="module")
def key():
    return weave_key()


@pytest.fixture(scope="module")
def keyring(key):
    return Keyring([key])


@pytest.fixture(scope="module")
def detector(keyring):
    return Detector(keyring)


def test_over_keys_the_next_token_keeps_its_distribution():
    chances, rng, trials = np.array([0.55, 0.25, 0.12, 0.06, 0.019, 0.001]), np.random.default_rng(0), 20_000

    def counts(markers):
        return np.bincount([marker.pick(5, (1, 2, 0), np.arange(6), chances, rng) for marker in markers], minlength=6)

    def chi_square(observed):
        return ((observed - trials * chances) ** 2 / (trials * chances)).sum()

    assert chi_square(counts(Weave(6).marker(rng.bytes(32), None) for _ in range(trials))) < 20.5  # p = 0.001
    assert chi_square(counts([Weave(6).marker(bytes(32), None)] * trials)) > 1000


def test_the_density_is_fair():
    for bet in range(len(bets.WEIGHTS)):
        assert 0.999 < np.mean([float(kernel.density(byte, bet)) for byte in range(256)]) <= 1


@pytest.mark.parametrize("bits", [0, 1, 2, 5, 12])
def test_payloads_are_shuffled_one_to_one(bits):
    permutation, numbers = Permutation(bytes(32), "test", bits), list(range(1 << bits))
    assert sorted(permutation.forward(numbers)) == numbers
    assert permutation.backward(permutation.forward(numbers)) == numbers
    assert bits < 5 or np.mean(np.equal(permutation.forward(numbers), numbers)) < 0.2


def test_the_kernel_equals_the_formula():
    key = weave_key(bits=13)
    ids = Pattern(key.secret, 13).symbols_of(range(1 << 13))
    opening = load_tokenizer(GPT2).encode([human_text(1, 300)])[0].tolist()
    tokens = opening + woven(key, 9, 70, choices=6) + opening
    cipher, logs, marker = (
        Pattern(key.secret, 13).cipher,
        np.zeros((len(tokens), 4, 64)),
        key.scheme.marker(key.secret, None),
    )
    kinds, padded = bets.token_kinds(load_tokenizer(GPT2)), [NO_TOKEN, NO_TOKEN, *tokens]
    for place, token in enumerate(tokens):
        before, last, repeats = marker.context(tokens[:place])
        pair, triple = (
            any(padded[at + 3 - size : at + 3] == padded[place + 3 - size : place + 3] for at in range(place))
            for size in (2, 3)
        )
        bet = (kinds[token] * bets.KINDS + kinds[last if place else -1]) * 3 + pair + triple
        word = cipher.encrypt(np.array([before, last, NO_TOKEN, 256 * repeats + SYMBOL_PART], "<u4"))[:4]
        keyed = cipher.encrypt(np.array([[before, last, token, 256 * repeats + part] for part in range(4)], "<u4"))
        logs[place, int.from_bytes(word, "little") % 4] = [math.log(kernel.density(byte, bet)) for byte in keyed]
    blocks = -(-len(tokens) // 31)
    evidence = max(
        np.exp(logs[start * 31 : end * 31].sum(axis=0)[np.arange(4), ids].sum(axis=1)).mean()
        * kernel._start_prior(start)
        for start, end in itertools.combinations(range(blocks + 1), 2)
    )
    assert evidence > 10
    assert Detector(Keyring([key])).detect(tokens).p_value * evidence == pytest.approx(1, rel=1e-3)
    assert sum(map(kernel._start_prior, range(100_000))) <= 1


@given(seed=st.integers(0, 1000), words=st.integers(1, 30), post_length=st.sampled_from([3, 40, 10_000]))
def test_no_keyed_number_is_used_twice_in_a_run_and_contexts_are_the_markers(key, seed, words, post_length):
    rng, marker = np.random.default_rng(seed), key.scheme.marker(key.secret, None)
    tokens = np.where(rng.random(1500) < 1 / post_length, NO_TOKEN, rng.integers(words, size=1500)).astype(np.uint32)
    inputs, places, _, _ = contexts.cipher_inputs(tokens, np.array([0, 1500]), np.zeros(1, np.uint8), 0, 0)
    last_used, text = {}, tokens.tolist()
    for (before, last, token, repeats), place in zip(inputs[:, 0].tolist(), places.tolist(), strict=True):
        assert place - last_used.get((before, last, token, repeats), -1000) > contexts.REACH * contexts.BLOCK
        last_used[before, last, token, repeats] = place
        start = np.flatnonzero(tokens[:place] == NO_TOKEN).max(initial=-1) + 1
        assert marker.context(text[start:place]) == (before, last, repeats // 256)


@pytest.mark.parametrize("bits", [0, 1, 7, 24, 32, 48])
def test_every_size_of_payload_is_found_blind(bits):
    key, payloads = weave_key(bits=bits), [0, (1 << bits) - 1, 0x123456789ABC % (1 << bits)]
    results = Detector(Keyring([key])).detect_batch(as_text(woven(key, payload, 250)) for payload in payloads)
    assert [(result.payload, result.scheme, result.match_ratio) for result in results] == [
        (p, "weave", 1) for p in payloads
    ]


def test_edits_cost_only_the_tokens_next_to_them(key, detector):
    tokens, rng = woven(key, 77)[30:], random.Random(0)
    for _ in range(15):
        del tokens[rng.randrange(len(tokens))]
        tokens.insert(rng.randrange(len(tokens)), 262)
    assert detector.detect(tokens).payload == 77


@pytest.mark.parametrize("before", [0, 700, 45_000])
def test_a_passage_inside_a_long_human_text_is_located(key, detector, before):
    passage = as_text(woven(key, 30))
    result = detector.detect(HUMAN[:before] + passage + " " + HUMAN[60_000:80_000])
    ((start, end),) = result.spans
    assert result.payload == 30
    assert abs(start - before) + abs(end - before - len(passage)) < 120
    assert 6 <= result.blocks_matched <= 8


def test_a_wrong_id_is_never_named(key, keyring, detector):
    listed = Detector(keyring, payloads=range(1000, 3000))
    for number in range(40):
        first, second = woven(key, number, 100, 4, number), woven(key, 2000 + number, 30 + 3 * number, 4, 99 - number)
        assert listed.detect(first).payload is None
        assert detector.detect(first + second).payload in (None, number, 2000 + number)
    assert detector.detect(woven(key, 1) + woven(key, 2, seed=1)).payload is None


def test_issued_ids_find_a_mark_that_is_too_faint_to_find_blind(key, keyring, detector):
    faint = [woven(key, 5, 30, seed=seed) for seed in range(40)]
    # Half of the prior stays blind, so the list's own half is held to 1e-6.
    listed, large = Detector(keyring, payloads=range(64), alpha=2e-6), Detector(keyring, payloads=range(6, 50_000))
    blind, known = (sum(result.payload == 5 for result in d.detect_batch(faint)) for d in (detector, listed))
    assert known > blind + 8
    assert [large.detect(woven(key, payload)).payload for payload in (5, 49_999)] == [None, 49_999]


@given(
    before=texts,
    human=st.integers(0, 6000),
    marked=st.integers(0, 700),
    after=st.integers(0, 6000),
    places=st.lists(st.integers(0, 20_000), max_size=40),
)
def test_any_cutting_gives_the_same_final_result(key, detector, before, human, marked, after, places):
    text = before + HUMAN[:human] + as_text(woven(key, 3, marked, choices=3)) + HUMAN[human // 2 :][:after]
    stream = detector.stream()
    results = [*map(stream.feed, cut(text, places)), stream.close()]
    assert results[-1] == detector.detect(text)
    assert all(later.p_value <= earlier.p_value for earlier, later in itertools.pairwise(results))


@pytest.mark.parametrize("count", [0, 12, 30, 31, 62, 496, 992, 1023, 256 * 31, 256 * 31 + 40])
def test_token_streams_end_like_whole_texts_at_every_boundary(key, detector, count):
    tokens, progress = woven(key, 3, count, choices=2), detector.open()
    results = [result for at in range(0, count, 31) for result in detector.advance(progress, tokens[at : at + 31])]
    assert [result.blocks for result in results] == list(range(1, count // 31 + 1))
    assert len(msgspec.msgpack.encode(progress)) < 17_000
    assert detector.advance(progress, [], final=True) == [detector.detect(tokens)]


def test_false_alarms_stay_within_alpha_on_plain_and_repeated_text():
    tokens = load_tokenizer(GPT2).encode([HUMAN])[0].tolist()
    plain = [tokens[at : at + 250] for at in range(0, 10_000, 250)]
    repeated = [tokens[size : 2 * size] * (3000 // size) for size in (1, 2, 3, 7, 31, 100, 496, 500, 700)]
    detectors = [Detector(Keyring([weave_key(str(number), number % 2 * 24)])) for number in range(200)]
    for contents in (plain, repeated):
        p_values = np.array([result.p_value for detector in detectors for result in detector.detect_batch(contents)])
        assert np.mean(p_values <= 0.1) <= 0.1
        assert np.mean(p_values <= 0.01) <= 0.01


def test_one_keyring_mixes_schemes_on_the_command_line(tmp_path):
    path = tmp_path / "keys.json"
    assert "--scheme weave" in run("keygen", "--keys", path, "--tokenizer", GPT2).out
    assert (
        "4294967296 ids"
        in run("keygen", "--keys", path, "--tokenizer", GPT2, "--scheme", "weave", "--payload-bits", 32).out
    )
    refused = run("keygen", "--keys", path, "--tokenizer", GPT2, "--scheme", "weave", "--delta", 2)
    assert (refused.returncode, "no delta" in refused.err) == (2, True)
    block, weave = Keyring.load(path).keys
    events = [
        {"text": marked_text(block, 7)},
        *pieces("w", as_text(woven(weave, 4_000_000_000)), 50),
        {"text": human_text(1)},
    ]
    found = run("detect", "--keys", path, "-", stdin=json_lines(events)).records
    assert [(r["scheme"], r["payload"]) for r in found] == [("block", 7), ("weave", 4_000_000_000), (None, None)]
    with pytest.raises(ConfigError, match="paper"):
        Detector(Keyring([weave]), payloads=[1], rule="paper")


def pooled(detector, posts):
    state, results = b"", []
    for post in posts:
        result, state = detector.pool(state, post)
        results.append(result)
        assert len(state) < 5500
    return results


def test_short_posts_add_up_even_after_a_long_history_in_bounded_state(key, detector):
    posts = [as_text(woven(key, 41, 14, seed=seed)) for seed in range(8)]
    assert "watermarked" not in {result.verdict for result in detector.detect_batch(posts)}
    assert (pooled(detector, posts)[-1].payload, pooled(detector, posts)[-1].tokens) == (41, 8 * 14)
    results = pooled(detector, [*(human_text(number, 100) for number in range(1500)), *posts, human_text(0)])
    assert (results[1499].verdict, results[-1].verdict, results[-1].payload) == ("pending", "watermarked", 41)
    assert all(later.p_value <= earlier.p_value for earlier, later in itertools.pairwise(results))


def test_a_change_of_list_costs_a_pool_only_part_of_the_lists_half(key, keyring, detector):
    def after_a_change(payload):
        posts, state = [woven(key, payload, 14, seed=seed) for seed in range(8)], b""
        for number, post in enumerate(posts):
            result, state = Detector(keyring, payloads=[0, 1] if number < 4 else [0, 41]).pool(state, post)
        return result, pooled(Detector(keyring, payloads=[0, 41]), posts)[-1], pooled(detector, posts)[-1]

    changed, steady, _ = after_a_change(41)
    assert (changed.payload, changed.p_value / steady.p_value) == (41, pytest.approx(4 / (1 - 0.5**0.5), 1e-2))
    changed, _, blind = after_a_change(99)
    assert (changed.payload, changed.p_value / blind.p_value) == (None, pytest.approx(2, 1e-2))
    pool = Pool()
    assert 0.99 < sum(pool.share_under(str(number).encode()) for number in range(10_000)) <= 1
    assert 0.99 < sum(pool.share_of_list(key.id, str(number)) for number in range(10_000)) <= 1


def test_reposts_and_signatures_count_once(key, detector):
    signature = as_text(woven(key, 41, 16))
    assert pooled(detector, [signature] * 200)[-1].verdict == "pending"
    assert pooled(detector, [signature + human_text(number, 60) for number in range(200)])[-1].verdict == "pending"


def test_pooled_ids_are_not_mixed_into_a_third_and_pooling_needs_weave(key, detector):
    posts = [woven(key, seed % 2, 20, seed=seed) for seed in range(30)]
    results = pooled(detector, posts)
    assert (results[-1].verdict, results[-1].payload) == ("watermarked", None)
    assert {result.payload for result in results} <= {None, 0, 1}
    with pytest.raises(ConfigError, match="weave"):
        Detector(Keyring([make_key("block")])).pool(b"", "post")
