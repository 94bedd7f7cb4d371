"""What holds for both formats of weave."""

import functools
import itertools
import random
import statistics

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockmark import ConfigError, Detector, Key, Keyring, Weave
from blockmark.prf import Permutation
from blockmark.schemes.base import NO_TOKEN
from blockmark.schemes.pooling import priors
from blockmark.schemes.pooling.records import Pool
from blockmark.schemes.weave import Weave1, bets_1, contexts, runs
from blockmark.schemes.weave.bets import fitted_bets
from blockmark.schemes.weave.code import Code
from blockmark.schemes.weave.decoding import over_all
from blockmark.schemes.weave.marker import TURN
from blockmark.schemes.weave.race import DRAWS
from blockmark.text.tokenizer import load_tokenizer
from tests.conftest import GPT2, HUMAN, human_text, json_lines, make_key, marked_text, pieces, plain_words, run
from tests.test_text import cut, texts


def weave_key(label="weave", bits=24, **settings):
    return Key.from_secret(label.encode().ljust(32), load_tokenizer(GPT2).ref, Weave(bits, **settings))


def weave_1_key(label="weave", bits=24):
    return Key.from_secret(label.encode().ljust(32), load_tokenizer(GPT2).ref, Weave1(bits))


def pooling_key(label="weave", bits=24):
    """With no opening and no salt, an author's short posts add up to their id."""
    return weave_key(label, bits, opening=1.0, salt_bits=0)


@functools.cache
def marker_of(key):
    return key.scheme.marker(key.secret, load_tokenizer(key.tokenizer.name))


def woven(key, payload, count=200, choices=8, seed=0):
    """The real marker on a stand-in model that offers a few equally likely words."""
    marker, rng, tokens = marker_of(key), np.random.default_rng(seed), []
    turn = marker.first_turn(payload, rng.bytes(32))
    for _ in range(count):
        words = rng.choice(plain_words(GPT2), choices).astype(np.int32)
        tokens.append(int(marker.pick([turn], [True], words[rng.integers(choices, size=(1, DRAWS))])[0]))
        turn = turn_after(marker, turn, tokens)
    return tokens


def turn_after(marker, turn, tokens):
    length = np.array([len(tokens)])
    return marker.next_turns([turn], np.array([tokens], np.uint32), length, length)[0]


def as_text(tokens):
    return load_tokenizer(GPT2).reference.decode(tokens)


@pytest.fixture(scope="module", params=[weave_1_key, weave_key])
def make(request):
    return request.param


@pytest.fixture(scope="module")
def key(make):
    return make()


@pytest.fixture(scope="module")
def keyring(key):
    return Keyring([key])


@pytest.fixture(scope="module")
def detector(keyring):
    return Detector(keyring)


@pytest.mark.parametrize(
    ("scheme", "place", "opening"),
    [(Weave1(6), 9, False), (Weave(6), 0, True), (Weave(6), 9, True), (Weave(6), 9, False)],
    ids=["format 1", "early", "opening", "id"],
)
def test_over_keys_the_next_token_keeps_its_distribution(scheme, place, opening):
    tokenizer, rng, trials = load_tokenizer(GPT2), np.random.default_rng(0), 12_000
    # Three share a piece, and two have none.
    tokens = tokenizer.encode([" the", " The", "THE", "\n", "**", " cat", " dog", "."])[0].astype(np.int32)
    chances = np.array([0.35, 0.15, 0.03, 0.2, 0.02, 0.19, 0.058, 0.002])

    def chi_square(picks):
        observed = (np.array(list(picks))[:, None] == tokens).sum(axis=0)
        return ((observed - trials * chances) ** 2 / (trials * chances)).sum()

    def picks(contexts):
        marker = scheme.marker(rng.bytes(32), tokenizer)
        turns = np.frombuffer(marker.first_turn(5, rng.bytes(32)), TURN).repeat(len(contexts))
        turns["context"], turns["seed"] = contexts, rng.integers(1 << 63, size=len(turns))
        turns["place"], turns["opening"] = place, opening
        draws = rng.choice(tokens, (len(turns), DRAWS), p=chances)
        return marker.pick([turn.tobytes() for turn in turns], [True] * len(turns), draws)

    # A new context has new numbers, as a new key has.
    many_keys = np.concatenate([picks(np.arange(trials // 100) << 16) for _ in range(100)])
    assert chi_square(many_keys) < 24.3  # p = 0.001
    assert chi_square(picks(np.ones(trials))) > 300


def test_every_density_is_fair():
    for bets in (bets_1.BETS, *fitted_bets()):
        means = bets.densities.astype(float).mean(axis=1)
        assert means.min() > 0.999 and means.max() <= 1


@pytest.mark.parametrize("bits", [0, 1, 2, 5, 12])
def test_payloads_are_shuffled_one_to_one(bits):
    permutation, numbers = Permutation(bytes(32), "test", bits), list(range(1 << bits))
    assert sorted(permutation.forward(numbers)) == numbers
    assert permutation.backward(permutation.forward(numbers)) == numbers
    assert bits < 5 or np.mean(np.equal(permutation.forward(numbers), numbers)) < 0.2


def test_format_1_equals_the_formula():
    key, tokenizer = weave_1_key(bits=13), load_tokenizer(GPT2)
    pattern, opening = key.scheme.pattern(key.secret, tokenizer), tokenizer.encode([human_text(1, 300)])[0].tolist()
    ids, tokens = pattern.code.symbols_of(range(1 << 13)), opening + woven(key, 9, 70, choices=6) + opening
    logs, padded = np.zeros((len(tokens), 4, 64)), [NO_TOKEN, NO_TOKEN, *tokens]
    kinds = [*bets_1.kinds_of(tokenizer), 0]
    for place, token in enumerate(tokens):
        before, last = padded[place : place + 2]
        repeats = sum(padded[at : at + 2] == [before, last] for at in range(max(place - 248, 0), place))
        pair, triple = (
            any(padded[at + 3 - size : at + 3] == padded[place + 3 - size : place + 3] for at in range(place))
            for size in (2, 3)
        )
        bet = (kinds[token] * bets_1.KINDS + kinds[last if place else -1]) * 3 + pair + triple
        word = pattern.cipher.encrypt(np.array([before, last, NO_TOKEN, 256 * repeats + 4], "<u4"))[:4]
        keyed = pattern.cipher.encrypt(np.array([[before, last, token, 256 * repeats + n] for n in range(4)], "<u4"))
        logs[place, int.from_bytes(word, "little") % 4] = np.log(bets_1.BETS.densities[bet, list(keyed)])
    blocks = -(-len(tokens) // 31)
    evidence = max(
        np.exp(logs[start * 31 : end * 31].sum(axis=0)[np.arange(4), ids].sum(axis=1)).mean() * runs.start_prior(start)
        for start, end in itertools.combinations(range(blocks + 1), 2)
    )
    assert evidence > 10
    assert Detector(Keyring([key])).detect(tokens).p_value * evidence == pytest.approx(1, rel=1e-3)
    assert sum(map(runs.start_prior, range(100_000))) <= 1


@pytest.mark.parametrize(("symbol_bits", "checks", "salt_bits"), [(6, 1, 0), (7, 2, 0), (7, 2, 4)])
@pytest.mark.parametrize("bits", [0, 1, 3, 4, 7, 8, 11, 15, 24, 48])
def test_a_row_with_one_wrong_symbol_for_each_check_is_no_payloads(bits, symbol_bits, checks, salt_bits):
    code = Code(bytes(32), bits, symbol_bits=symbol_bits, checks=checks, salt_bits=salt_bits)
    payloads = np.random.default_rng(0).integers(1 << bits, size=50).tolist()
    rows, symbols = code.symbols_of(payloads), np.arange(len(code.sizes))
    assert code.payloads_of([int.from_bytes(row[:-checks], "little") for row in rows]) == payloads
    assert not np.bitwise_xor.reduce(code.syndromes[symbols, rows[:, None] ^ code.masks], axis=2).any()
    assert (rows < code.sizes).all() and (code.masks < code.sizes).all()
    for some in itertools.combinations(symbols, checks):
        changes = [code.syndromes[symbol, : code.sizes[symbol]] for symbol in some]
        assert np.count_nonzero(functools.reduce(np.bitwise_xor.outer, changes) == 0) == 1


@given(seed=st.integers(0, 999), strength=st.floats(0, 14), bits=st.sampled_from([2, 9, 13]))
def test_decoding_never_overstates_the_evidence_and_finds_a_clear_leader(make, seed, strength, bits):
    key, rng = make(bits=bits), np.random.default_rng(seed)
    pattern = key.scheme.pattern(key.secret, load_tokenizer(GPT2))
    code, symbols = pattern.code, np.arange(len(pattern.code.sizes))
    rows = (code.symbols_of(range(1 << bits))[:, None] ^ code.masks).reshape(-1, len(symbols))
    run, leader = rng.lognormal(-1, 1.5, (len(symbols), code.sizes[-1])), np.zeros(len(symbols), np.uint8)
    run[symbols, rng.choice(rows)] *= np.exp(strength * rng.random(len(symbols)))
    each = run[symbols, rows].prod(axis=1)
    evidence, share = over_all(run, pattern.terms(), leader)
    assert evidence <= each.mean() * 1.000001
    if each.max() > 0.9 * each.sum() and each.mean() > 1:
        assert leader.tolist() == rows[each.argmax()].tolist()
        # With two checks there is no exact sum. Weak rows are left out of the evidence, and guessed for the share.
        assert (0.98 if code.checks == 1 else 0.9) < share / (each.max() / each.sum()) < 1.02
        assert evidence >= (0.98 * each.mean() if code.checks == 1 else each.max() / len(each) / 1.000001)


@given(seed=st.integers(0, 1000), words=st.integers(1, 400))
def test_no_keyed_number_is_used_twice_in_a_run_and_contexts_are_the_markers(key, seed, words):
    rng, marker = np.random.default_rng(seed), marker_of(key)
    # GPT-2's first tokens have white space, capitals, Markdown's markers and parts of characters among them.
    offered = rng.choice(300, words // 13 + 1)
    tokens = rng.choice(offered, 1500).astype(np.uint32)
    lexicon = key.scheme.pattern(key.secret, load_tokenizer(GPT2)).lexicon
    inputs, places, *_ = contexts.scored_tokens(tokens, np.array([0, 1500]), lexicon, 0, 0)
    last_used, text = {}, tokens.tolist()
    for (context, rest), place in zip(inputs.tolist(), places.tolist(), strict=True):
        assert place - last_used.get((context, rest), -1000) > contexts.REACH * contexts.BLOCK
        last_used[context, rest] = place
        if place % 7 == 0:
            turn = np.frombuffer(turn_after(marker, bytes(TURN.itemsize), text[:place]), TURN)[0]
            assert (turn["context"], turn["repeats"]) == (context, rest >> 40)


@pytest.mark.parametrize("bits", [0, 1, 7, 24, 32, 48])
def test_every_size_of_payload_is_found_blind(make, bits):
    key, payloads = make(bits=bits), [0, (1 << bits) - 1, 0x123456789ABC % (1 << bits)]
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
    errors, matched = [], []
    for seed in range(20):
        passage = as_text(woven(key, 30, seed=seed))
        result = detector.detect(HUMAN[:before] + passage + " " + HUMAN[60_000:80_000])
        ((start, end),) = result.spans
        assert result.payload == 30
        errors.append(abs(start - before) + abs(end - before - len(passage)))
        matched.append(result.blocks_matched)
    assert np.quantile(errors, 0.75) < 120
    assert 6 <= np.median(matched) <= max(matched) <= 8


def test_a_wrong_id_is_never_named(key, keyring, detector):
    listed = Detector(keyring, payloads=range(1000, 3000))
    for number in range(40):
        first, second = woven(key, number, 100, 4, number), woven(key, 2000 + number, 30 + 3 * number, 4, 99 - number)
        assert listed.detect(first).payload is None
        assert detector.detect(first + second).payload in (None, number, 2000 + number)
    assert detector.detect(woven(key, 1) + woven(key, 2, seed=1)).payload is None


@pytest.mark.parametrize("key", [weave_1_key, functools.partial(weave_key, opening=1.0)], ids=["format 1", "format 2"])
def test_issued_ids_find_a_mark_that_is_too_faint_to_find_blind(key):
    key = key()
    keyring = Keyring([key])
    detector = Detector(keyring)
    faint = [woven(key, 5, 30 if key.format == 1 else 38, seed=seed) for seed in range(40)]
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
    assert len(msgspec.msgpack.encode(progress)) < (17_000 if key.format == 1 else 22_000)
    assert detector.advance(progress, [], final=True) == [detector.detect(tokens)]


def test_false_alarms_stay_within_alpha_on_plain_and_repeated_text(make):
    tokens = load_tokenizer(GPT2).encode([HUMAN])[0].tolist()
    plain = [tokens[at : at + 250] for at in range(0, 10_000, 250)]
    repeated = [tokens[size : 2 * size] * (3000 // size) for size in (1, 2, 3, 7, 31, 100, 496, 500, 700)]
    detectors = [Detector(Keyring([make(str(number), number % 2 * 24)])) for number in range(200)]
    for contents in (plain, repeated):
        p_values = np.array([result.p_value for detector in detectors for result in detector.detect_batch(contents)])
        assert np.mean(p_values <= 0.1) <= 0.1
        assert np.mean(p_values <= 0.01) <= 0.01


def test_one_keyring_mixes_schemes_on_the_command_line(tmp_path):
    path = tmp_path / "keys.json"
    assert "--scheme weave" in run("keygen", "--keys", path, "--tokenizer", GPT2, "--scheme", "block").out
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
        # Format 1 has 64 numbers for each of a run's tokens, where format 2 has a row's place in its table.
        assert len(state) < (7500 if detector.keys[0].format == 2 else 37_000)
    return results


@pytest.fixture(scope="module", params=[weave_1_key, pooling_key])
def pooling(request):
    keyring = Keyring([request.param()])
    return keyring.keys[0], keyring, Detector(keyring)


def test_short_posts_add_up_even_after_a_long_history_in_bounded_state(pooling):
    key, _, detector = pooling
    posts = [as_text(woven(key, 41, 14, seed=seed)) for seed in range(8)]
    assert "watermarked" not in {result.verdict for result in detector.detect_batch(posts)}
    assert (pooled(detector, posts)[-1].payload, pooled(detector, posts)[-1].tokens) == (41, 8 * 14)
    results = pooled(detector, [*(human_text(number, 100) for number in range(1500)), *posts, human_text(0)])
    assert (results[1499].verdict, results[-1].verdict, results[-1].payload) == ("pending", "watermarked", 41)
    flagged = itertools.dropwhile(lambda result: result.verdict == "pending", results)
    assert all(later.p_value <= earlier.p_value for earlier, later in itertools.pairwise(flagged))


def test_a_change_of_list_costs_a_pool_only_part_of_the_lists_half(pooling):
    key, keyring, detector = pooling

    def after_a_change(payload):
        posts, state = [woven(key, payload, 14, seed=seed) for seed in range(8)], b""
        for number, post in enumerate(posts):
            result, state = Detector(keyring, payloads=[0, 1] if number < 4 else [0, 41]).pool(state, post)
        return result, pooled(Detector(keyring, payloads=[0, 41]), posts)[-1], pooled(detector, posts)[-1]

    changed, steady, _ = after_a_change(41)
    assert (changed.payload, changed.p_value / steady.p_value) == (41, pytest.approx(4 / (1 - 0.5**0.5), 1e-2))
    changed, _, blind = after_a_change(99)
    assert (changed.payload, changed.p_value / blind.p_value) == (None, pytest.approx(2, 1e-2))
    assert 0.99 < sum(map(priors.list_share, range(10_000))) <= 1


def test_reposts_and_signatures_count_once(pooling):
    key, _, detector = pooling
    signature = as_text(woven(key, 41, 16))
    assert pooled(detector, [signature] * 200)[-1].verdict == "pending"
    assert pooled(detector, [signature + human_text(number, 60) for number in range(200)])[-1].verdict == "pending"


def test_pooled_ids_are_not_mixed_into_a_third_and_pooling_needs_weave(pooling):
    key, _, detector = pooling
    posts = [woven(key, seed % 2, 20, seed=seed) for seed in range(30)]
    results = pooled(detector, posts)
    pool = Pool()
    for post in detector.pooler.posts(list(map(detector.check, posts))):
        detector.pooler.add(pool, post)
    ((result, numbers),) = map(msgspec.structs.astuple, detector.pooler.cases(pool))
    assert (result, result.verdict) == (results[-1], "watermarked")
    assert result.payload is None or statistics.mode(number % 2 for number in numbers) == result.payload
    assert {result.payload for result in results} <= {None, 0, 1}
    with pytest.raises(ConfigError, match="weave"):
        Detector(Keyring([make_key("block")])).pool(b"", "post")
