"""What a receipt says of a flagged text, and how each way of marking writes one."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation.streamers import BaseStreamer

import blockmark
from benchmarks.copies import COPIES
from blockmark import ConfigError, Detector, Keyring, Ledger, Session
from blockmark.ledger import comparison, tables
from blockmark.ledger.hashes import OPTIONAL
from blockmark.ledger.words import generated_words, read_words
from blockmark.text.tokenizer import load_tokenizer
from tests.conftest import GPT2, human_text, make_key
from tests.ledger.conftest import receipts_of, write, written
from tests.test_weave import as_text

VECTORS = Path(__file__).parent.parent / "vectors"


def traced(keyring, ledger, content):
    return Detector(keyring, ledger=ledger).detect(content)


def test_a_short_cut_names_its_account_and_a_forgery_with_that_id_is_unconfirmed(ledger, keyring):
    tokens = write(keyring, ledger, "5f0c", 200, model="chat-7b")
    written(keyring, ledger, "another", 200, prompt=1)
    cut = traced(keyring, ledger, as_text(tokens[:28]))
    assert (cut.payload, cut.account, cut.receipt, cut.changes) == (None, "5f0c", "confirmed", ())
    assert (cut.generation.model, cut.generation.payload, cut.generation.other_accounts) == ("chat-7b", 1, 0)
    forged = traced(keyring, ledger, written(keyring, None, None, 200, prompt=2, payload=1))
    assert (forged.payload, forged.account, forged.receipt, forged.generation) == (1, "5f0c", "unconfirmed", None)
    assert traced(keyring, ledger, human_text(0)) == Detector(keyring).detect(human_text(0))


def test_a_key_without_receipts_gives_none_and_a_recitation_is_not_flagged(file_ledger, keyring):
    assert traced(keyring, file_ledger, written(keyring, None, None)).receipt is None
    quote = load_tokenizer(GPT2).encode([human_text(0)])[0].tolist()
    recited = traced(keyring, file_ledger, written(keyring, file_ledger, "a", len(quote), recite=quote))
    assert (recited.verdict, recited.account, recited.receipt) == ("not_detected", None, None)


@pytest.mark.parametrize("copy", [*COPIES.values(), lambda text: text.replace("e", "е\u200b")], ids=[*COPIES, "hidden"])
def test_copying_changes_nothing(file_ledger, keyring, copy):
    markdown = "1. **Don't** wait & see\n2. Read [the café's guide](https://example.org/a) 😀\n\n"
    start = load_tokenizer(GPT2).encode([markdown])[0].tolist()
    tokens = write(keyring, file_ledger, "a", 30, prompt=1) + start
    text = written(keyring, file_ledger, "b", 100, recite=[*tokens[:3], 198, 198, *start, 1135])
    assert (result := traced(keyring, file_ledger, copy(text))).receipt == "confirmed"
    assert result.account == "b"


def test_changes_are_shown_in_the_text_as_sent_whole_streamed_or_as_tokens(ledger, keyring):
    tokens = write(keyring, ledger, "a", 90)
    edited = [*tokens[:1], 40253, *tokens[2:30], 1239, 3737, *tokens[30:60], *tokens[62:]]
    text = "<p>" + as_text(edited).replace(" ", "\u00a0\u200b", 5)
    detector = Detector(keyring, ledger=ledger)
    result, stream = detector.detect(text), detector.stream()
    assert (result.receipt, result.account) == ("altered", "a")
    assert [text[start:end] for start, end in result.changes] == [as_text([40253]).strip(), "never perhaps", ""]
    assert text[result.changes[2][0] :] == as_text(tokens[62:])
    assert detector.detect(edited).changes == ((1, 2), (30, 32), (62, 62))
    assert [stream.feed(text[at : at + 9]) for at in range(0, len(text), 9)][-1].receipt == "pending"
    assert stream.close() == result


def test_a_persons_own_words_are_never_within_a_confirmed_span(file_ledger, keyring):
    text, detector = written(keyring, file_ledger, "a", 120), Detector(keyring, ledger=file_ledger)
    for before, after in (("Look:", " Wow."), ("", " I hate him"), (human_text(0, 30_000), " " + human_text(1, 9000))):
        whole, stream = before + text + after, detector.stream()
        result = detector.detect(whole)
        assert result.receipt == "confirmed"
        assert len(before) <= result.spans[0][0] and result.spans[-1][1] <= len(before + text)
        for at in range(0, len(whole), 500):
            stream.feed(whole[at : at + 500])
        assert stream.close() == result


def test_long_cuts_moves_and_other_marked_text_make_it_altered(file_ledger, keyring):
    tokens, other = write(keyring, file_ledger, "a", 200), write(keyring, None, None, 50, prompt=1, payload=1)
    for edited, changes in (
        (tokens[:30] + tokens[150:], ((30, 30),)),
        (tokens[100:] + tokens[:100], ((100, 100),)),
        (tokens[:90] + other, ((90, 140),)),
    ):
        result = traced(keyring, file_ledger, edited)
        assert (result.receipt, result.changes) == ("altered", changes)


def test_no_echo_takes_the_first_accounts_place(ledger, keyring):
    tokens = write(keyring, ledger, "first", 24)
    echoes = [[1374, 318] * number + tokens[:12] + [1239] * (number % 2) + tokens[12:] for number in range(40)]
    for number, echo in enumerate(echoes):
        write(keyring, ledger, f"echo {number}", len(echo), recite=echo)
    results = Detector(keyring, ledger=ledger).detect_batch([tokens, echoes[1], echoes[2]])
    assert [(result.account, result.receipt) for result in results[:2]] == [
        ("first", "confirmed"),
        ("first", "altered"),
    ]
    assert results[2].account == "first"


def test_many_accounts_with_one_prompt_are_told_apart(ledger, keyring):
    start = write(keyring, None, None, 40)
    texts = [written(keyring, ledger, str(number), 46, recite=start, prompt=number) for number in range(60)]
    results = Detector(keyring, ledger=ledger).detect_batch(texts)
    assert [(result.account, result.receipt) for result in results] == [(str(n), "confirmed") for n in range(60)]
    shared = traced(keyring, ledger, start)
    assert shared.account == "0" and shared.generation.other_accounts > 0


def test_a_receipt_holds_no_text_and_cannot_be_moved_to_another_account(file_ledger, keyring, tmp_path):
    text = written(keyring, file_ledger, "a")
    file_ledger.owner_for(keyring.keys[0], "framed")
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert not any(f"{one} {other}".encode() in stored for one, other in itertools.pairwise(text.split()))
    file_ledger.database.write(lambda connection: connection.execute(tables.receipts.update().values(payload=2)))
    assert traced(keyring, file_ledger, text).receipt == "unconfirmed"


@pytest.mark.parametrize("scheme", ["weave", "block"])
def test_a_session_that_is_dropped_or_copied_or_finished_twice_writes_one_receipt(file_ledger, keyring, scheme):
    keyring = keyring if scheme == "weave" else Keyring([make_key("ledger")])
    result = traced(keyring, file_ledger, written(keyring, file_ledger, "gone", 120, finish=False))
    assert (result.account, result.receipt) == ("gone", "confirmed")
    session = Session.create(keyring, account="copied", ledger=file_ledger, tokenizer=GPT2)
    for one in (session.copy(), session, session):
        one.finish([100, 200])
    file_ledger.flush()
    assert receipts_of(file_ledger, "copied") == 1
    with pytest.raises(ConfigError, match="needs a ledger"):
        Session.create(keyring, account="a", tokenizer=GPT2)


class Disconnecting(BaseStreamer):
    def __init__(self):
        self.steps = []

    def put(self, value):
        self.steps.append(value.tolist())
        if len(self.steps) > 70:
            raise ConnectionResetError


@pytest.mark.parametrize("scheme", ["weave", "block"])
def test_model_generate_writes_each_rows_receipt_also_when_its_client_goes(file_ledger, keyring, scheme):
    keyring = keyring if scheme == "weave" else Keyring([make_key("ledger", delta=6.0)])
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    inputs = AutoTokenizer.from_pretrained(GPT2)(["The council", "My brother"], return_tensors="pt")
    marking = blockmark.marking(keyring, accounts=["a", "b"], ledger=file_ledger)
    options = {**inputs, **marking, "do_sample": True, "no_repeat_ngram_size": 2}
    rows = model.generate(**options, min_new_tokens=70, max_new_tokens=70)[:, 2:].tolist()
    with pytest.raises(ConnectionResetError):
        model.generate(**options, min_new_tokens=99, max_new_tokens=99, streamer=(streamer := Disconnecting()))
    file_ledger.flush()
    results = Detector(keyring, ledger=file_ledger).detect_batch([*rows, *zip(*streamer.steps[1:], strict=True)])
    assert [(result.account, result.receipt) for result in results] == [("a", "confirmed"), ("b", "confirmed")] * 2
    assert [result.spans for result in results[:2]] == [r.spans for r in Detector(keyring).detect_batch(rows)]
    assert results[0].generation.model == "distilbert/distilgpt2"


def test_a_stored_ledger_of_format_1_still_confirms_its_texts(tmp_path):
    keyring, marks = Keyring.load(VECTORS / "weave-2" / "keyring.json"), VECTORS / "weave-2" / "marks.json"
    texts = [mark["text"] for mark in json.loads(marks.read_text())["marks"]]
    with Ledger(shutil.copy(VECTORS / "ledger-1" / "ledger.sqlite", tmp_path)) as ledger:
        results = Detector(keyring, ledger=ledger).detect_batch(texts)
    assert [(r.account, r.receipt) for r in results] == [(f"account {n}", "confirmed") for n in range(len(texts))]


@given(st.text(st.sampled_from("ab1.) \n[](`é😀中\u200b&;<>Σ") | st.characters(), max_size=60))
def test_a_generation_and_its_copy_have_the_same_words(text):
    words = read_words(text)
    assert generated_words(text)[0] == words.plain
    assert all(start < end <= later for (start, end), (later, _) in itertools.pairwise(words.places))


@given(seed=st.integers(0, 999), size=st.integers(30, 300), kinds=st.sampled_from([1, 3, 1000]), cells=st.booleans())
def test_every_stretch_of_a_receipt_fits_it_and_one_foreign_word_inside_is_the_change(seed, size, kinds, cells):
    rng = np.random.default_rng(seed)
    receipt = rng.integers(kinds, size=size).astype(np.uint16)
    start = rng.integers(size - 20)
    text = receipt[start : rng.integers(start + 20, size + 1)].copy()
    receipt[rng.random(size) < 0.05] |= OPTIONAL
    marked, place = np.ones(len(text), np.bool_), int(rng.integers(1, len(text) - 1))
    with pytest.MonkeyPatch.context() as patch:
        if cells and kinds == 1000:
            patch.setattr(comparison, "_MOST_CELLS", 30 * size)
        assert comparison.compare(text, marked, receipt) == (len(text), (0, len(text)), [])
    text[place] = 5000
    assert comparison.compare(text, marked, receipt).changes == [(place, place + 1)]
