"""Under weave and block, an issued list is a prior: it helps its own ids, and can do little harm to any."""

import base64
import functools
import json
import random
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockmark import Detector, Key, Keyring
from blockmark.codes import build_code
from blockmark.issued import IdList
from blockmark.progress import Progress
from blockmark.schemes.weave import Weave1
from blockmark.schemes.weave.listed import over_listed
from blockmark.text.tokenizer import load_tokenizer
from tests.conftest import GPT2, HUMAN, SMOL, make_key, marked_tokens
from tests.test_codebook import codebook_key
from tests.test_weave import weave_1_key, weave_key, woven

STORED = json.loads((Path(__file__).parent / "vectors" / "format-1-tracks" / "streams.json").read_text())
# P-values are rounded to four digits.
ROUNDING = 1.002


@functools.cache
def key_named(name):
    if name.startswith("weave"):
        bits = int(name.partition(":")[2] or 24)
        return weave_1_key(bits=bits) if name.startswith("weave-1") else weave_key("format 2", bits)
    if name == "codebook":
        return codebook_key(bits=16)
    return make_key("tests") if name == "block" else make_key("codes", code=build_code(name), delta=8.0)


@functools.cache
def detector_for(name, listed=0):
    """With the payloads below `listed` as its list."""
    return Detector(Keyring([key_named(name)]), payloads=range(listed) if listed else None)


@functools.cache
def human_tokens():
    return load_tokenizer(GPT2).encode([HUMAN[:100_000]])[0].tolist()


def marked(name, payload, count, seed=0):
    if name.startswith("weave"):
        return woven(key_named(name), payload, count, choices=12 if name == "weave:48" else 6, seed=seed)
    return marked_tokens(key_named(name), payload, count, 0.93 if name == "block" else 0.96, seed)


def texts_near_the_threshold(name, listed, rng):
    """Weak and strong marks of listed and unlisted payloads: alone, among human text, edited, and two joined."""
    count = key_named(name).scheme.payload_count

    def passage():
        payload = rng.randrange(listed if rng.random() < 0.7 else count)
        tokens = marked(name, payload, rng.randint(30, 170), rng.randrange(1000))
        return [token for token in tokens if rng.random() > 0.005]

    def human():
        return human_tokens()[rng.randrange(10_000) :][: rng.choice([0, 0, 0, 20, 220])]

    return [human() + passage() + (passage() if rng.random() < 0.2 else []) + human() for _ in range(40)]


@pytest.mark.parametrize(
    ("name", "listed"),
    [
        *(("weave", listed) for listed in (1, 64, 10_000, 10_001, 1_000_000)),
        ("weave-1", 64),
        ("weave-1", 1_000_000),
        ("weave:8", 200),
        ("weave:48", 20_000),
        *(("block", listed) for listed in (1, 20, 64)),
        ("bch:63,10", 300),
        *(("bch:31,16", listed) for listed in (1, 300, 10_001, 60_000)),
    ],
)
def test_a_list_at_most_doubles_a_p_value_and_loses_no_listed_id(name, listed):
    texts = texts_near_the_threshold(name, listed, random.Random(f"{name} {listed}"))
    pairs = list(zip(*(detector_for(name, size).detect_batch(texts) for size in (0, listed)), strict=True))
    for blind, informed in pairs:
        assert informed.p_value <= 2 * blind.p_value * ROUNDING
        assert informed.payload is None or informed.payload < listed
    named = [(blind, informed) for blind, informed in pairs if blind.payload is not None and blind.payload < listed]
    assert len(named) >= 5
    assert all(informed.payload == blind.payload for blind, informed in named)


def test_the_right_id_alone_in_the_list_is_still_named():
    # A chat model's answer, in which the run that is best for this id is not the one that is best blind.
    text = (
        "1. Rome (Rome, Italy) - 15th: Arrive in Rome, spend a night in the city, and then start exploring the "
        "surrounding countryside. Book a guided tour with a guide to immerse yourself in the local culture.\n\n"
        "2. Florence (Florence, Italy) - 16th: Start your day in Florence, followed by lunch in the historic center. "
        "Enjoy a stroll in the Duomo, admire the Ducchetto, and visit the iconic Duomo's Cathedral.\n\n"
        "3. Venice (Venice, Italy) - 17th: Spend the afternoon exploring the canals of Venice, visit the Baptistery, "
        "and enjoy a dinner in the nearby sea. End your day in Venice's charming"
    )
    throwaway = base64.b64decode("dPsNJu/yXNlWxc+vHvYxRkTGGmls+ZsnPYf/CpXvo7w=")
    keyring = Keyring([Key.from_secret(throwaway, load_tokenizer(SMOL).ref, Weave1(24))])
    assert [Detector(keyring, payloads=ids).detect(text).payload for ids in (None, [1155554])] == [1155554] * 2


@pytest.mark.parametrize(
    ("name", "listed"),
    [
        ("weave-1", 1),
        ("weave", 1),
        ("weave", 10_000),
        ("weave", 10_001),
        ("weave", 1_000_000),
        ("block", 20),
        ("bch:31,16", 10_001),
    ],
)
def test_a_list_of_any_length_gives_its_ids_half_of_the_prior(name, listed):
    count, tokens = key_named(name).scheme.payload_count, marked(name, 0, 240)
    gain = detector_for(name).detect(tokens).p_value / detector_for(name, listed).detect(tokens).p_value
    assert gain == pytest.approx((1 + count / listed) / 2, rel=0.01)
    unlisted = detector_for(name, listed).detect(marked(name, count - 1, 240))
    assert (unlisted.verdict, unlisted.payload) == ("watermarked", None)


@settings(max_examples=40)
@given(bits=st.sampled_from([0, 1, 6, 7, 13, 24, 48]), size=st.integers(1, 3000), seed=st.integers(0, 99))
@pytest.mark.parametrize("make", [weave_1_key, weave_key])
def test_the_walk_over_a_list_equals_the_plain_sum(make, bits, size, seed):
    rng, pattern = np.random.default_rng(seed), make(bits=bits).scheme.pattern(bytes(32), load_tokenizer(GPT2))
    code = pattern.code
    payloads = IdList(rng.integers(1 << bits, size=size)).below(1 << bits)
    symbols = (code.symbols_of(payloads.tolist())[:, None] ^ code.masks).reshape(-1, len(code.sizes))
    terms = pattern.terms()._replace(listed=code.packed_symbols(payloads))
    run, leader = rng.lognormal(0, 1.5, (len(code.sizes), code.sizes[-1])), np.empty(len(code.sizes), np.uint8)
    each = run[np.arange(len(run)), symbols].prod(axis=1)
    for precision in (1e-30, 1e-3, 0.3):
        mean, largest = over_listed(run, terms, each.max() * 0.99, precision, leader)
        assert largest / each.max() == pytest.approx(1)
        assert leader.tolist() == symbols[each.argmax()].tolist()
        assert each[each > precision * each.max()].sum() * 0.999999 < mean * len(each) < each.sum() * 1.000001
    assert over_listed(run, terms, each.max() * 3, 1e-3, leader) == (0, 0)


@pytest.mark.parametrize("name", ["weave-1", "weave", "weave:8", "block", "bch:31,16"])
def test_false_alarms_stay_within_alpha_with_a_list(name):
    tokens, model, p_values = human_tokens(), key_named(name), []
    contents = [tokens[at : at + 250] for at in range(0, 5000, 250)]
    contents += [tokens[size : 2 * size] * (500 // size) for size in (1, 3, 31, 124, 248)]
    for number in range(120 if name.startswith("weave") else 24):
        key = Key.from_secret(str(number).encode().ljust(32), model.tokenizer, model.scheme)
        listed = range(min((1, 30, 20_000)[number % 3], model.scheme.payload_count // 2))
        p_values += [result.p_value for result in Detector(Keyring([key]), payloads=listed).detect_batch(contents)]
    for alpha in (0.3, 0.01):
        assert np.mean(np.array(p_values) <= alpha) <= alpha


@pytest.mark.parametrize("name", ["weave", "block", "bch:31,16"])
@pytest.mark.parametrize("listed", [[9, 40], range(30, 20_000)], ids=["short", "long"])
def test_a_stream_whose_list_is_lost_goes_on_with_the_blind_half(name, listed):
    keyring = Keyring([weave_key("widens the range of ids"), key_named(name)])
    opening, later = Detector(keyring, payloads=listed), Detector(keyring, payloads=[40])
    tokens, progress = human_tokens()[:200] + marked(name, 40, 500), opening.open()
    results = opening.advance(progress, tokens[:300]) + later.advance(progress, tokens[300:600])
    results += later.advance(progress, tokens[600:], final=True)
    assert [result.p_value for result in results] == sorted((result.p_value for result in results), reverse=True)
    assert results[-1].payload == 40
    assert results[-1].p_value / Detector(keyring).detect(tokens).p_value == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize("name", ["weave", "block", "bch:31,16", "codebook"])
def test_losing_its_list_takes_back_nothing_that_a_stream_has_shown(name):
    opening, progress = detector_for(name, 2), detector_for(name, 2).open()
    flagged = opening.advance(progress, marked(name, 1, 200) + human_tokens()[:100])[-1]
    final = detector_for(name, 3).advance(progress, human_tokens()[100:400], final=True)[-1]
    assert (final.verdict, final.payload, final.tokens) == ("watermarked", 1, 600)
    assert final.p_value <= flagged.p_value


@pytest.mark.parametrize("stored", STORED, ids=lambda stored: f"{stored['key']} {stored['issued']}")
def test_every_scorers_format_1_state_goes_on(stored):
    key = key_named(stored["key"].replace("weave", "weave-1"))
    as_stored_then = msgspec.structs.replace(key, tokenizer=msgspec.structs.replace(key.tokenizer, splitting=None))
    detector = Detector(Keyring([as_stored_then]), payloads=stored["issued"])
    progress = msgspec.msgpack.decode(base64.b64decode(stored["progress"]), type=Progress)
    for track in progress.tracks.values():
        track.list_digest = IdList(stored["issued"]).digest if stored["issued"] else ""
    final = detector.advance(progress, stored["rest"], final=True)[-1]
    assert (final.verdict, final.payload) == ("watermarked", stored["payload"])
    assert list(map(list, final.spans)) == stored["spans"]
    # The list had the whole prior then.
    halved = stored["issued"] and stored["key"] != "codebook"
    factor = final.p_value / stored["p_value"]
    assert factor == pytest.approx(2 if halved else 1, rel=0.035 if halved else ROUNDING - 1)
