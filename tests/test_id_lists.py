"""Issued lists: their form, their issuers, and streams and pools that outlive them."""

import gc
import hashlib
import pickle
import tracemalloc

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockmark import ConfigError, Detector, InputError, Keyring
from blockmark.issued import IdList, Issued
from blockmark.schemes.weave.code import Code
from tests.conftest import SMOL, make_key, marked_text
from tests.test_codebook import codebook_key
from tests.test_weave import as_text, weave_key, woven


def changed(key, **fields):
    return msgspec.structs.replace(key, **fields)


numbers = st.integers(0, 20) | st.integers(2**64 - 3, 2**64 + 3) | st.integers(2**53, 2**53 + 3) | st.integers(0, 2**92)


@given(payloads=st.lists(numbers, min_size=1), probe=numbers)
def test_a_list_behaves_as_a_sorted_set_and_is_stored_as_in_format_1(payloads, probe):
    ids, expected = IdList(payloads), sorted(set(payloads))
    assert (list(ids), probe in ids) == (expected, probe in payloads)
    assert ids.below(probe).tolist() == [payload for payload in expected if payload < probe]
    assert ids.to_bytes() == str(expected).replace(" ", "").encode()
    assert ids.digest == hashlib.sha256(ids.to_bytes()).hexdigest()[:32]
    assert IdList.from_bytes(ids.to_bytes()) == pickle.loads(pickle.dumps(ids)) == ids


def test_a_long_list_is_named_by_its_content():
    assert [IdList(range(count)).is_short for count in (10_000, 10_001)] == [True, False]
    assert IdList(range(10_001)) == IdList(np.arange(10_001)[::-1]) != IdList(range(1, 10_002))


@pytest.mark.parametrize("payloads", [[64], [-1, 3], [True], [1.0], np.array([-1, 3]), np.array([0.5]), [1, "2"]])
def test_a_payload_that_no_key_of_its_issuer_can_carry_is_refused(keyring, payloads):
    with pytest.raises(InputError, match="0 to 63"):
        Issued(payloads, keyring)


def test_ids_and_labels_belong_to_an_issuer():
    ours, theirs = changed(make_key("ours"), issuer="us"), changed(make_key("theirs"), issuer="them")
    keyring = Keyring([ours, rotated := make_key("rotated"), theirs])
    detector = Detector(keyring, payloads=pickle.loads(pickle.dumps(Issued({"us": {7: "Ann"}}, keyring))))
    cases = [(ours, 7), (rotated, 7), (ours, 8), (theirs, 7), (theirs, 8)]
    results = detector.detect_batch([*(marked_text(key, payload) for key, payload in cases), "unmarked"])
    assert [(result.issuer, result.payload, result.label) for result in results] == [
        ("us", 7, "Ann"),
        ("us", 7, "Ann"),
        ("us", None, None),
        ("them", 7, None),
        ("them", 8, None),
        (None, None, None),
    ]
    with pytest.raises(ConfigError, match=r"them, us.*--payloads ISSUER=FILE"):
        Detector(keyring, payloads={7: "Ann"})
    with pytest.raises(ConfigError, match=r"'we'.*them, us"):
        Detector(keyring, payloads={"we": [7]})
    keyring.set_status(theirs.id, "revoked")
    assert Detector(keyring, payloads={7: "Ann"}).detect(marked_text(ours, 7)).label == "Ann"


@pytest.mark.parametrize("narrow", [weave_key("narrow", 8), make_key("narrow"), codebook_key("narrow", 8)], ids=repr)
def test_a_list_beyond_a_keys_range_leaves_it_blind_and_blocks_no_change_of_keys(narrow):
    text = as_text(woven(narrow, 5)) if narrow.scheme.name == "weave" else marked_text(narrow, 5)
    before = Keyring([weave_key(), narrow])
    detector = Detector(Keyring(before.keys[1:]), payloads=Issued([1001], before))
    blind = Detector(Keyring(before.keys[1:])).detect(text)
    assert blind.payload == 5
    assert detector.detect(text) == changed(blind, payload=None, payload_confidence=None)
    decoy = detector.decoy()
    assert (decoy.lists, decoy.alpha, decoy.keys[0].scheme) == (detector.lists, detector.alpha, narrow.scheme)
    assert decoy.keys[0].id not in (narrow.id, detector.decoy().keys[0].id)


def test_a_stream_keeps_its_list_and_takes_labels_from_the_current_one(key, keyring):
    def finished(payload, opening, current):
        first, text = Detector(keyring, payloads=opening), marked_text(key, payload)
        progress = first.open()
        first.advance(progress, text[:500])
        result = Detector(keyring, payloads=current).advance(progress, text[500:], final=True, kept_lists=first.lists)[
            -1
        ]
        assert result.p_value == first.detect(text).p_value
        return result.payload, result.label

    assert finished(7, {7: "old"}, {7: "new", 8: None}) == (7, "new")
    assert finished(7, {7: "old"}, [8]) == (7, None)
    assert finished(7, None, [8]) == (None, None)
    assert finished(7, [7], None) == (7, None)


def test_a_kept_long_list_is_prepared_once(monkeypatch):
    keyring = Keyring([weave_key()])
    kept, later = IdList(range(20_000)), Detector(keyring, payloads=[1])
    progress, prepared, prepare = Detector(keyring, payloads=kept).open(), [], Code.packed_symbols
    monkeypatch.setattr(Code, "packed_symbols", lambda *given: prepared.append(1) or prepare(*given))
    for piece in ("one ", "two ", "three"):
        later.advance(progress, piece, kept_lists={kept.digest: kept})
    assert len(prepared) == 1


def test_a_replaced_long_list_is_freed_at_once():
    keyring, count = Keyring([weave_key(), make_key("block")]), 200_000
    Detector(keyring, payloads=range(20_000))  # loads the kernels
    gc.disable()
    tracemalloc.start()
    try:
        detector = Detector(keyring, payloads=range(count))
        detector.decoy()
        in_use, _ = tracemalloc.get_traced_memory()
        del detector
        left, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert left < 4 * count < 16 * count < in_use


@pytest.mark.parametrize("make", [make_key, weave_key, codebook_key])
def test_tokens_that_were_accepted_before_a_revocation_are_still_read(make):
    kept = changed(make("kept"), tokenizer=make_key("smol", SMOL).tokenizer)
    before, after = Detector(Keyring([make_key("gpt2"), kept])), Detector(Keyring([kept]))
    progress, tokens = before.open(), [50_000, 50_001] * 100
    assert after.advance(progress, before.check(tokens), final=True)[-1].verdict == "not_detected"
    with pytest.raises(InputError, match="0 to 49151"):
        after.stream().feed(tokens)


def cases(detector, state):
    return [case.result for case in detector.pooler.cases(detector.pooler.decode(state)) if case.posts]


def test_a_pool_is_judged_again_under_each_key_that_still_detects():
    old, new, state = weave_key("old"), weave_key("new"), b""
    both = Detector(Keyring([old, new]))
    for key, payload, count in ((old, 1, 200), (old, 1, 190), (new, 2, 150), (new, 2, 140)):
        latest, state = both.pool(state, woven(key, payload, count, seed=count))
    results = cases(both, state)
    assert [(r.verdict, r.key_id, r.payload) for r in results] == [
        ("watermarked", old.id, 1),
        ("watermarked", new.id, 2),
    ]
    assert results[0] == latest
    assert cases(Detector(Keyring([changed(old, status="revoked"), new])), state) == results[1:]
    assert cases(both, b"") == cases(Detector(Keyring([make_key("block"), weave_key("third")])), state) == []
    assert cases(Detector(Keyring([make_key("block")])), state) == []
