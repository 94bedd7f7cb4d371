"""The marking session, with real tokenizers and no model."""

import copy
import inspect
import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockmark import BlockmarkError, Detector, Key, Keyring, Session, Weave
from blockmark.marking.endings import Ending
from blockmark.marking.growing import GrowingText
from blockmark.marking.recent import NO_TEXT, RecentTexts
from blockmark.text.decoder import Decoder
from blockmark.text.reader import reader_for
from blockmark.text.tokenizer import load_tokenizer
from tests.conftest import GPT2, HUMAN, SMOL, make_key, plain_words
from tests.families import CONVERTERS, tokenizer_name
from tests.test_codebook import codebook_key
from tests.test_weave import weave_1_key, weave_key

END, WIDTH = 50256, 50257
T5 = "google/flan-t5-small"
KEYS = {"block": lambda: make_key("session"), "codebook": codebook_key, "weave-1": weave_1_key, "weave": weave_key}
NUMERIC = (
    "In 2023 the firm sold 14,250 units at 399 dollars, up 12.5% from 2022. By March 3, 2024 it had 87 stores "
    "in 19 states and 1,204 staff, who worked 38 hours in 5 days."
)
LAYOUTS = [
    NUMERIC,
    "7 totals:\n\n1. one  22\n\n 2.\t333   4\n    5 \n\n\n- 6  x\t\ty  (7)\n",
    "Première ligne\n𝄞 鬱蒼とした森\n🦩🦩 3 फ़ोन\nend",
    inspect.getsource(textwrap.dedent),
    HUMAN[:1000],
]


def session_for(key, payload=5, **options):
    return Session.create(Keyring([key]), payload, tokenizer=key.tokenizer.name, **{"seed": 0} | options)


def answer(session, tokens, logits, **options):
    return np.asarray((session.pick if session.picks else session.bias)(tokens, logits, **options))


def chances(logits):
    weights = np.exp(logits.astype(np.float64) - logits.max())
    return weights / weights.sum()


def reference_text(tokenizer, tokens):
    """What the tokenizers library decodes, short of last tokens that end within a character."""
    texts = (tokenizer.reference.decode(tokens[:end]) for end in range(len(tokens), -1, -1))
    return next(text for text in texts if not text.endswith("\ufffd"))


def odd_rows(tokenizer):
    """Rows of words, bytes, white space, special tokens and ids beyond the vocabulary."""
    awkward = tokenizer.encode(["\n", " ", "  1", "\n\n🦩", "鬱\u2019\ufffd", "\r\u0301"])[0].tolist()
    ends = st.integers(0, 300) | st.integers(tokenizer.size - 3, tokenizer.size + 3)
    return st.lists(st.sampled_from(awkward) | ends | st.integers(0, tokenizer.size), max_size=30)


@pytest.mark.parametrize("scheme", KEYS)
def test_a_session_writes_a_mark_that_is_found(scheme):
    key, rng, tokens = KEYS[scheme](), np.random.default_rng(0), []
    session = session_for(key)
    for _ in range(140):
        offered, logits = rng.choice(plain_words(GPT2), 20, replace=False), rng.normal(size=20)
        if session.picks:
            tokens.append(session.pick(tokens, logits, candidates=offered))
        else:
            marked = logits + session.bias(tokens, logits, candidates=offered)
            tokens.append(rng.choice(offered, p=chances(marked)))
    result = Detector(Keyring([key])).detect(load_tokenizer(GPT2).reference.decode(tokens))
    assert (result.key_id, result.payload) == (session.key_id, session.payload) == (key.id, 5)


@pytest.mark.parametrize("scheme", KEYS)
@given(data=st.data())
def test_an_answer_does_not_depend_on_earlier_calls_or_on_copies(scheme, data):
    key, logits = KEYS[scheme](), np.zeros(300)
    # Few tokens, so that contexts repeat: words, a space, a line end and the halves of a quotation mark.
    rows = st.lists(st.sampled_from([262, 286, 220, 198, 447, 247, END]), max_size=12)
    session, tokens = session_for(key), []
    for _ in range(4):
        tokens = tokens[: data.draw(st.integers(0, 40))] + data.draw(rows)
        assert np.array_equal(answer(session, tokens, logits), answer(session_for(key), tokens, logits))
        draft, drafted = data.draw(st.sampled_from([Session.copy, copy.copy, copy.deepcopy]))(session), data.draw(rows)
        expected = answer(session_for(key), tokens + drafted, logits)
        assert np.array_equal(answer(draft, tokens + drafted, logits), expected)


def test_each_position_and_each_unseeded_session_has_its_own_randomness():
    key, logits = weave_key(), np.zeros(WIDTH)
    assert len({session_for(key, seed=None).pick([], logits) for _ in range(20)}) > 15
    # A special token adds no text, so under format 1 the context repeats and the draws are plain ones.
    session = session_for(weave_1_key())
    assert len({session.pick([END] * count, logits) for count in range(1, 21)}) > 15


def test_a_repeated_context_is_drawn_without_the_mark():
    key, logits = weave_1_key(), np.zeros(4)
    first = {session_for(key, seed=seed).pick([262], logits) for seed in range(60)}
    again = {session_for(key, seed=seed).pick([262, END], logits) for seed in range(60)}
    assert len(first) <= 2 and len(again) == 4


@pytest.mark.parametrize("key", [{}, {"hard": True}], ids=str)
@pytest.mark.parametrize("temperature", [0.7, 1.0, 1.5])
def test_marking_keeps_the_chance_of_ending(key, temperature):
    logits = np.random.default_rng(0).normal(size=WIDTH).astype(np.float32)
    logits[END] = 10
    for payload in range(8):
        session = session_for(make_key("end", **key), payload, temperature=temperature, end_tokens=[END, 10**6])
        marked = logits + session.bias([], logits)
        assert chances(marked / temperature)[END] == pytest.approx(chances(logits / temperature)[END], rel=1e-3)


@pytest.mark.parametrize(("temperature", "delta"), [(0, 3), (0.5, 3), (2, 6)])
def test_the_bias_grows_with_a_temperature_above_one_and_forbids_padding(key, temperature, delta):
    bias = session_for(key, temperature=temperature).bias([], np.zeros(WIDTH + 3))
    assert (set(bias[:WIDTH]), set(bias[WIDTH:])) == ({0, delta}, {-np.inf})


@pytest.mark.parametrize("scheme", KEYS)
def test_candidates_give_what_the_whole_vocabulary_gives(scheme):
    candidates = np.array([11, 262, 286, 290, 400, END, WIDTH + 1])
    logits = np.full(WIDTH + 3, -np.inf)
    logits[candidates] = np.random.default_rng(0).normal(size=len(candidates))
    session = session_for(KEYS[scheme](), end_tokens=[END])
    for count in range(8):
        whole = answer(session, [262] * count, logits)
        few = answer(session, [262] * count, logits[candidates], candidates=candidates)
        np.testing.assert_allclose(few, whole if session.picks else whole[candidates], atol=1e-5)


@pytest.mark.parametrize("only", [5, END])
def test_a_forced_token_survives_the_hard_variant(only):
    logits = np.full(WIDTH, -np.inf)
    logits[only] = 0
    for payload in range(8):
        bias = session_for(make_key("hard", hard=True), payload, end_tokens=[END]).bias([], logits)
        assert chances(logits + bias)[only] == 1


@pytest.mark.parametrize("scheme", KEYS)
@pytest.mark.parametrize("logits", [[0, np.nan, 1], [0, np.inf], [-np.inf] * 2, [], [[0, 1]]], ids=str)
def test_logits_that_are_no_distribution_are_refused(scheme, logits):
    with pytest.raises(BlockmarkError, match="logits"):
        answer(session_for(KEYS[scheme]()), [], logits)


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda: session_for(weave_key(), temperature=0), "greedy"),
        (lambda: session_for(weave_key()).bias([], [0]), "call `pick`"),
        (lambda: session_for(make_key("a")).pick([], [0]), "call `bias`"),
        (lambda: session_for(make_key("a"), 64), "from 0 to 63"),
        (lambda: session_for(make_key("a"), temperature=-1), "temperature"),
        (lambda: session_for(make_key("a")).bias([[1]], [0]), "one row"),
        (lambda: session_for(make_key("a")).bias([], [0], candidates=[1, 2]), "one for each"),
        (lambda: Session.create(Keyring([make_key("a")]), tokenizer=SMOL), "fingerprint"),
    ],
)
def test_misuse_is_refused(misuse, cause):
    with pytest.raises(BlockmarkError, match=cause):
        misuse()


def test_the_session_needs_no_torch_and_marking_stays_a_function(keys_file):
    script = f"""
        import sys
        sys.modules["torch"] = sys.modules["transformers"] = None
        import blockmark.marking.session
        import blockmark
        keyring = blockmark.Keyring.load({str(keys_file)!r})
        print(blockmark.Session.create(keyring, tokenizer={GPT2!r}).bias([], [0] * 99).max())
        blockmark.marking(keyring)
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert (done.stdout, done.stderr.endswith("install blockmark[generate]\n")) == ("3.0\n", True)


@pytest.mark.parametrize("family", ["mistral", "llama3", GPT2, T5])
@given(data=st.data())
def test_any_row_is_decoded_and_read_as_its_whole_text_is(family, data):
    tokenizer = load_tokenizer(tokenizer_name(family))
    tokens, reader = data.draw(odd_rows(tokenizer)), reader_for(tokenizer)
    decoder, growing, text = Decoder(tokenizer), GrowingText(tokenizer, reader), ""
    tokens += tokenizer.encode([" the end"])[0].tolist()
    for count, token in enumerate(tokens, 1):
        text += decoder.step(token)
        growing.written.append(token)
        assert text + decoder.held == reference_text(tokenizer, tokens[:count])
    assert growing.tokens == reader.read_whole([text])[0].tolist()


def test_a_run_without_spaces_is_read_as_its_whole_text_is():
    tokenizer, text = load_tokenizer(GPT2), "a " + "ab3-" * 600 + " end"
    growing = GrowingText(tokenizer, reader_for(tokenizer))
    for token in tokenizer.encode([text])[0].tolist():
        growing.written.append(token)
    assert growing.tokens == reader_for(tokenizer).read_whole([text])[0].tolist()


@pytest.mark.parametrize("family", [*CONVERTERS, GPT2, SMOL, T5])
def test_every_step_is_marked_in_the_context_that_the_detector_sees(family):
    tokenizer = load_tokenizer(tokenizer_name(family))
    reader = reader_for(tokenizer)
    for text in [NUMERIC] if family == T5 else LAYOUTS:  # T5 cannot write line ends
        tokens, growing = reader.read_whole([text])[0].tolist(), GrowingText(tokenizer, reader)
        for count, token in enumerate(tokens[:-1], 1):
            growing.written.append(token)
            assert growing.tokens == tokens[:count], tokenizer.reference.decode(tokens[:count])


@pytest.mark.parametrize("family", ["llama3", "qwen", "mistral"])
def test_a_text_whose_only_choices_are_digits_carries_the_mark(family):
    tokenizer = load_tokenizer(tokenizer_name(family))
    key, rng = Key.from_secret(bytes(32), tokenizer.ref, Weave.create(payload_bits=6)), np.random.default_rng(0)
    digits = [tokenizer.reference.token_to_id(digit) for digit in "0123456789"]
    session, tokens = session_for(key), []
    for word in rng.choice(sorted({word for word in HUMAN.split() if word.isascii() and word.isalpha()}), 300):
        tokens += tokenizer.encode([f"and {word} 0"])[0][1:-1].tolist()
        tokens.append(session.pick(tokens, np.zeros(10), candidates=digits))
    assert Detector(Keyring([key])).detect(tokenizer.reference.decode(tokens)).payload == 5


def test_quotes_are_counted_as_the_detector_will(detector):
    tokenizer, text = load_tokenizer(GPT2), "I don’t know, “she” said.\n\nIt’s 😀 fine"
    growing, tokens = GrowingText(tokenizer, reader_for(tokenizer)), tokenizer.reference.encode(text).ids
    for token in tokens:
        growing.written.append(token)
    assert len(growing.tokens) == detector.detect(text).tokens != len(tokens)


def recent_after_each(tokenizer, form, rows):
    """Yields, after each token of some rows, their lengths and last tokens for a detector."""
    follower, texts, endings = (
        RecentTexts(tokenizer, reader_for(tokenizer, form)),
        [NO_TEXT] * len(rows),
        [Ending()] * len(rows),
    )
    for tokens in zip(*rows, strict=True):
        recent = follower.advance(texts, endings, list(tokens))
        texts = [text.tobytes() for text in recent]
        yield [(text["length"], text["tokens"][: text["kept"]].tolist()) for text in recent]


def assert_recent_as_growing(tokenizer, form, rows):
    alone = [GrowingText(tokenizer, reader_for(tokenizer, form)) for _ in rows]
    for place, texts in enumerate(recent_after_each(tokenizer, form, rows)):
        for growing, row, (length, recent) in zip(alone, rows, texts, strict=True):
            growing.written.append(row[place])
            assert (length, recent) == (len(growing.tokens), growing.tokens[length - len(recent) :])
            assert len(recent) >= min(length, 496)


@pytest.mark.parametrize("form", ["plain", "sent"])
@pytest.mark.parametrize("family", ["qwen", "mistral", GPT2])
def test_a_batch_is_followed_as_each_text_alone_is(family, form):
    tokenizer = load_tokenizer(tokenizer_name(family))
    texts = [
        *LAYOUTS,
        '## Hi\n> quoted &amp; <a href="x y">linked</a>, **so** x<3 > 2\r\nI don’t — “Know”… ❤️ 👩‍🚀 ÉTÉ İz ',
        "他说，今天的天气很好。我们去公园散步吧！" * 2 + "很长" * 40 + " Привет, Мир! ",
        "a" + "b3/" * 90 + " ",
    ]
    rows = [tokenizer.encode([text * (1 + 4000 // len(text))])[0][:700].tolist() for text in texts]
    assert_recent_as_growing(tokenizer, form, [row[: min(map(len, rows))] for row in rows])


@pytest.mark.parametrize("family", ["mistral", GPT2])
@given(data=st.data())
def test_any_row_is_followed_in_a_batch_as_it_is_alone(family, data):
    tokenizer = load_tokenizer(tokenizer_name(family))
    # A kernel does not join a letter with an accent or a look-alike from another token, and loses that word's mark.
    joins = re.compile("[\u0300-\u052f]")
    row = [token for token in data.draw(odd_rows(tokenizer)) if not joins.search(tokenizer.reference.decode([token]))]
    assert_recent_as_growing(tokenizer, "plain", [row])
