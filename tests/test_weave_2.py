"""What format 2 of weave adds: the plain reading, the opening, the last look and the salt."""

import hashlib
import hmac
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.copies import COPIES
from blockmark import ConfigError, Detector, Key, Keyring, Session, Weave
from blockmark.schemes.weave import opening, terms
from blockmark.schemes.weave.bets import fitted_bets
from blockmark.schemes.weave.last_look import LastLook
from blockmark.text.folding import fold
from blockmark.text.plain import BLANK, plain_vocabulary
from blockmark.text.reader import reader_for
from blockmark.text.tokenizer import load_tokenizer
from tests.conftest import GPT2, HUMAN, SMOL, human_text, plain_words, run
from tests.families import CONVERTERS, tokenizer_name
from tests.test_weave import as_text, pooled, turn_after, weave_key, woven

VECTORS = Path(__file__).parent / "vectors" / "weave-2"
MARKS = json.loads((VECTORS / "marks.json").read_text())


@pytest.fixture(scope="module")
def key():
    return weave_key()


@pytest.fixture(scope="module")
def detector(key):
    return Detector(Keyring([key]))


def plain(text, name=GPT2):
    tokenizer = load_tokenizer(name)
    tokens = reader_for(tokenizer, "plain").read_whole([text])[0]
    return [plain_vocabulary(tokenizer).forms[token].strip().decode(errors="replace") for token in tokens]


def test_the_vectors_keyring_is_saved_unchanged_and_finds_its_texts(tmp_path):
    keyring = Keyring.load(VECTORS / "keyring.json")
    keyring.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == (VECTORS / "keyring.json").read_bytes()
    for mark in MARKS["marks"]:
        result = Detector(keyring).detect(mark["text"])
        assert (result.key_id, result.payload) == (mark["key_id"], mark["payload"])


def test_the_pinned_symbols_pieces_and_numbers_hold():
    key = Keyring.load(VECTORS / "keyring.json").keys[0]
    tokenizer = load_tokenizer(key.tokenizer.name)
    pattern, vocabulary = key.scheme.pattern(key.secret, tokenizer), plain_vocabulary(tokenizer)
    assert (pattern.code.symbols_of([1234567]) ^ pattern.code.masks).tobytes().hex() == MARKS["rows_of_1234567"]
    entries = pattern.lexicon.entries
    digest = hashlib.sha256(b"".join(entries[field].astype("<u8").tobytes() for field in ("piece", "tail", "shift")))
    assert digest.hexdigest() == MARKS["digest_of_pieces_and_tails"]
    assert hashlib.sha256(pattern.table).hexdigest() == MARKS["digest_of_table"]
    assert np.bincount(pattern.table[: 1 << 14]).tolist() == [64] * 256

    # The numbers of "World" after "Hello, big", as docs/keys.md defines them.
    marker, (token,) = key.scheme.marker(key.secret, tokenizer), tokenizer.encode([" World"])[0]
    turn = turn_after(marker, marker.first_turn(0, bytes(32)), tokenizer.encode(["Hello, big"])[0].tolist())
    piece = min(other for other, form in enumerate(vocabulary.forms) if form.strip() == b"world")
    block = b"\0\0lo,big" + piece.to_bytes(4, "little") + bytes(4)
    assert (turn[:16], vocabulary.pieces[token]) == (block[:8] + bytes(8), piece)
    subkey = hmac.digest(key.secret, b"blockmark/1/weave/2/pattern", "sha256")
    output = Cipher(algorithms.AES(subkey), modes.ECB()).encryptor().update(block)
    numbers = pattern.numbers(np.frombuffer(block, "<u8").reshape(1, 2))
    row, selector = (int.from_bytes(output[at : at + 2], "little") for at in (0, 2))
    assert (numbers.rows[0], numbers.symbols[0], numbers.opening[0]) == (row % 16384, selector * 6 >> 16, output[4])


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("## **The  END**\n\n- is `near`…", ["the", "end", "is", "near", "..."]),
        ("• Don’t—STOP | now", ["don", "'t", "stop", "now"]),
        ("STRASSE", plain("Straße")),
        ("<p>A caf&eacute;</p>", ["a", "café"]),
    ],
)
def test_the_plain_reading_ignores_case_layout_and_markdown(text, pieces):
    assert plain(text) == pieces


@pytest.mark.parametrize("name", [GPT2, SMOL, *CONVERTERS])
def test_the_plain_reading_finds_most_of_the_models_own_tokens(name):
    tokenizer = load_tokenizer(tokenizer_name(name))
    text, _ = fold(HUMAN[:12_000].replace("<", "") + " Привет, мир 🎉🎮 中文。")
    vocabulary = plain_vocabulary(tokenizer)

    def placed(tokens):
        lengths, pieces = vocabulary.lengths[tokens], vocabulary.pieces[tokens]
        return set(zip((lengths.cumsum() - lengths)[pieces != BLANK], pieces[pieces != BLANK], strict=True))

    written, read = placed(tokenizer.encode([text])[0]), placed(reader_for(tokenizer, "plain").read_whole([text])[0])
    assert len(written & read) > 0.9 * len(written)


@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_is_found_as_its_original_is(detector, key, copy):
    words = as_text(woven(key, 9, 150)).split()
    text = f"## {' '.join(words[:5])}\n\n- **{words[5]}** {' '.join(words[6:60])}\n- {' '.join(words[60:])}"
    original, copied = detector.detect(text), detector.detect(COPIES[copy](text))
    assert (original.payload, copied.payload) == (9, 9)
    assert copied.p_value < original.p_value * 100


def test_a_short_text_shows_its_mark_and_a_long_one_its_id(key, detector):
    texts = [woven(key, 1000 + seed, 150, seed=seed) for seed in range(30)]
    short, whole = (detector.detect_batch(tokens[:count] for tokens in texts) for count in (28, 150))
    assert sum(result.verdict == "watermarked" and result.payload is None for result in short) >= 24
    assert [result.payload for result in whole] == list(range(1000, 1030))
    assert [detector.detect(tokens[45:]).verdict for tokens in texts] == ["watermarked"] * 30

    without = weave_key(opening=1.0)
    texts, detector = [woven(without, 7, 70, seed=seed) for seed in range(30)], Detector(Keyring([without]))
    assert sum(detector.detect(tokens[:28]).verdict == "watermarked" for tokens in texts) <= 3
    assert sum(detector.detect(tokens).payload == 7 for tokens in texts) >= 27


@pytest.mark.parametrize("goal", [1e-7, 1e-12])
def test_the_opening_lasts_until_a_stream_shows_its_p_value(goal):
    key = weave_key(opening=goal)
    for seed in range(10):
        results = Detector(Keyring([key])).advance(Detector(Keyring([key])).open(), woven(key, 5, 217, 3, seed))
        assert goal / 1000 < next(result.p_value for result in results if result.p_value <= goal)


def test_an_opening_alone_names_nobody_and_its_span_leaves_out_a_persons_words(key, detector):
    covered = 0
    for seed in range(60):
        before, passage = " ".join(human_text(seed).split()[:25]), as_text(woven(key, seed, 120, seed=seed))
        covered += detector.detect(before + passage).spans[0][0] < len(before) / 2
        followed = detector.detect(as_text(woven(key, seed, 30, 30, seed)[:20]) + " " + human_text(seed, 2000))
        assert followed.payload is None and all(end < 600 for _, end in followed.spans)
    assert covered <= 3


def test_an_id_has_many_patterns_and_two_of_its_texts_still_name_it(key, detector):
    def continuation(seed):
        session, rng, tokens = (
            Session.create(Keyring([key]), 7, tokenizer=GPT2, seed=seed),
            np.random.default_rng(0),
            [],
        )
        start = woven(key, 7, 60)
        for _ in range(10):
            offered = rng.choice(plain_words(GPT2), 3, replace=False)
            tokens.append(session.pick(start + tokens, np.log([0.6, 0.3, 0.1]), candidates=offered))
        return tuple(tokens)

    assert len({continuation(seed) for seed in range(16)}) >= 9
    joined = [woven(key, 7, 140, seed=seed) + woven(key, 7, 140, seed=seed + 100) for seed in range(100)]
    named = [result.payload for result in detector.detect_batch(joined)]
    assert set(named) <= {7, None} and named.count(7) >= 94


def test_short_posts_add_up_under_the_default_key_with_human_ones_between(key, detector):
    texts = (as_text(woven(key, 41, 5, 12, seed)) for seed in itertools.count())
    posts = list(itertools.islice((text for text in texts if detector.detect(text).p_value > 1e-4), 10))
    mixed = itertools.chain(*zip(posts, (human_text(number, 100) for number in range(10)), strict=True))
    history = [human_text(number, 100) for number in range(10, 300)]
    for own in (posts, mixed, history + posts):
        assert pooled(detector, own)[-1].verdict == "watermarked"
    assert pooled(detector, [*history, *posts[:1] * 50])[-1].verdict == "pending"


@given(bets=st.lists(st.integers(0, 95), min_size=1, max_size=150), beyond=st.floats(-2, 9))
def test_the_last_looks_tail_is_the_convolution_of_its_scores(bets, beyond):
    scores = np.rint(np.log(fitted_bets()[0].densities) * 8).astype(int)[bets]
    chances = np.ones(1)
    for row in scores:
        chances = np.convolve(chances, np.bincount(row - row.min()) / 256)
    total = round(scores.mean(axis=1).sum() + beyond * np.sqrt(scores.var(axis=1).sum()))
    exact = chances[max(total - scores.min(axis=1).sum(), 0) :].sum()
    tail = LastLook(fitted_bets()[0].densities).tail(np.array(bets), total)
    assert exact <= tail * (1 + 1e-9) <= exact * 1.001 + 2e-13


def test_the_priors_and_shares_sum_to_at_most_one():
    assert pytest.approx(1) == terms.LAST_LOOK_SHARE + terms.OPENING_SHARE + terms.LEAD_SHARE + terms.RUN_SHARE
    assert 0.99 < opening.FIRST_TOKEN_PRIOR + 31 * sum(map(opening.start_prior, range(50_000))) <= 1
    assert 0.99 < sum(map(opening.level_prior, range(50_000))) <= 1


def test_false_alarms_come_near_alpha_and_stay_within_it():
    posts = [human_text(number, 200) for number in range(400)]
    keys = (Keyring([weave_key(f"null {number}")]) for number in range(250))
    p_values = np.array([result.p_value for keyring in keys for result in Detector(keyring).detect_batch(posts)])
    for alpha in (0.005, 0.001):
        assert 0.4 * alpha < np.mean(p_values <= alpha) <= alpha


@pytest.mark.parametrize("settings", [{"salt_bits": 5}, {"opening": 0}, {"opening": 2}, {"opening": float("nan")}])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(ConfigError, match=r"salt|opening"):
        Weave.create(**settings)


def test_plain_keygen_makes_format_2_and_its_options_are_kept(tmp_path):
    def keygen(*options):
        done = run("keygen", "--keys", tmp_path / "keys.json", "--tokenizer", GPT2, *options)
        return done, Keyring.load(tmp_path / "keys.json").keys[-1]

    done, first = keygen()
    assert (first.format, first.scheme, Key.generate(GPT2).scheme) == (2, Weave.create(), Weave.create())
    assert "chat model" in done.out
    assert keygen("--no-opening", "--salt-bits", 0)[1].scheme == Weave(24, 0, 1.0)
    assert keygen("--opening", "1e-9")[1].scheme == Weave(24, 0, 1e-9)
    assert "give --scheme block or codebook" in keygen("--delta", 2)[0].err
