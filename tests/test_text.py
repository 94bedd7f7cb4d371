import itertools
import sys
import unicodedata
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockmark.text.folding import fold
from blockmark.text.reader import LONGEST_RUN, Cursor, Locator, reader_for
from blockmark.text.tokenizer import load_tokenizer
from tests.conftest import GPT2, HUMAN, SMOL, marked_text
from tests.families import tokenizer_name

FAMILIES = [GPT2, SMOL, "google-t5/t5-small", "google-bert/bert-base-uncased", "llama3", "mistral"]
FRAGMENTS = [
    *"ab Z19.,'\"\n\r\t>\u00a0\u3000\u200b\u200c\u200d\ufe0f\u20e3\u0301\u2019\u201c\ud83d",
    *[" the", " don't", "\r\n", "  ", "аре", " Привет", "中文", "。", "，", "می", "👩", "<|endoftext|>", "x" * 600],
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.characters(), max_size=60).map("".join)


def cut(text, places):
    bounds = sorted(place % (len(text) + 1) for place in places)
    return [text[start:end] for start, end in itertools.pairwise([0, *bounds, len(text)])]


@pytest.mark.parametrize("name", FAMILIES)
@given(text=texts, places=st.lists(st.integers(0, 10_000), max_size=30))
def test_any_cutting_gives_the_tokens_and_places_of_the_whole(name, text, places):
    reader, cursor = reader_for(load_tokenizer(tokenizer_name(name))), Cursor()
    parts = [reader.read(cursor, piece, final=False) for piece in cut(text, places)]
    assert len(cursor.waiting) <= LONGEST_RUN
    parts.append(reader.read(cursor, "", final=True))
    assert np.concatenate([tokens for tokens, _ in parts]).tolist() == reader.read_whole([text])[0].tolist()
    assert np.concatenate([ends for _, ends in parts]).tolist() == reader.read(Cursor(), text, final=True)[1].tolist()


@pytest.mark.parametrize("name", FAMILIES)
@given(text=texts, section=st.sampled_from([1, 7, 700]), rng=st.randoms())
def test_a_token_is_placed_alike_by_section_and_in_one_pass(name, text, section, rng):
    reader = reader_for(load_tokenizer(tokenizer_name(name)))
    ends = reader.read(Cursor(), text, final=True)[1].tolist()
    locate, tokens = Locator(reader, text, len(ends)), rng.sample(range(1, len(ends)), min(len(ends[1:]), 5))
    with mock.patch("blockmark.text.reader._SECTION", section):
        assert list(map(locate, tokens)) == [ends[token - 1] for token in tokens]


@pytest.mark.parametrize("name", FAMILIES)
@given(some=st.lists(texts, max_size=3), longest=st.sampled_from([7, 60, 700]))
def test_a_long_text_read_in_several_calls_gives_the_tokens_and_places_of_one(name, some, longest):
    reader, batch = reader_for(load_tokenizer(tokenizer_name(name))), [*some, HUMAN[:1100]]

    def read():
        tokens, bounds = reader.read_whole(batch)
        return tokens.tolist(), bounds, [reader.read(Cursor(), text, final=True)[1].tolist() for text in some]

    at_once = read()
    with mock.patch("blockmark.text.reader._SECTION", longest):
        assert read() == at_once


@pytest.mark.parametrize("name", FAMILIES)
def test_ordinary_text_gets_the_reference_tokens(name):
    tokenizer, text = load_tokenizer(tokenizer_name(name)), fold(HUMAN[:20_000] + "这是一个句子，还有一个。" * 80)[0]
    assert (
        reader_for(tokenizer).read_whole([text])[0].tolist()
        == tokenizer.reference.encode(text, add_special_tokens=False).ids
    )


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_the_fast_tokenizer_equals_the_reference(name):
    tokenizer = load_tokenizer(name)
    assert tokenizer._fast is not None
    assigned = [c for c in map(chr, range(sys.maxunicode)) if unicodedata.category(c) not in ("Cn", "Cs", "Co")]
    samples = ["".join(f"a{c}1{c} {c}'s" for c in assigned[at : at + 40]) for at in range(0, len(assigned), 40)]
    rng = np.random.default_rng(0)
    samples += ["".join(rng.choice([f for f in FRAGMENTS if f != "\ud83d"], 25)) for _ in range(500)]
    tokens, bounds = tokenizer.encode(samples)
    for index, row in enumerate(tokenizer.reference.encode_batch_fast(samples, add_special_tokens=False)):
        assert tokens[bounds[index] : bounds[index + 1]].tolist() == row.ids, ascii(samples[index])


DISGUISES = {
    "zero-width spaces": lambda text: "\u200b".join(text),
    "joiners": lambda text: "\u200d".join(text),
    "soft hyphens and selectors": lambda text: text.replace("e", "e\u00ad").replace("a", "a\ufe0f"),
    "no-break spaces": lambda text: text.replace(" ", "\u00a0"),
    "ideographic spaces": lambda text: text.replace(" ", "\u3000"),
    "Cyrillic letters": lambda text: text.translate(str.maketrans("aceiopsxy", "асеіорѕху")),
    "Greek letters": lambda text: text.translate(str.maketrans("ov", "ον")),
}


@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_a_disguise_does_not_hide_a_mark(detector, key, disguise):
    text = marked_text(key, 5, 120)
    plain, disguised = detector.detect(text), detector.detect(disguise(text))
    assert (disguised.p_value, disguised.payload) == (plain.p_value, 5)
    assert disguised.spans == ((0, len(disguise(text))),)


def test_quotes_line_ends_and_decomposed_letters_fold():
    assert fold("“It’s cafe\u0301”\r\nnext\rlast")[0] == '"It\'s café"\nnext\nlast'


@pytest.mark.parametrize(
    "text",
    [
        "Сорок роз, а у нас — оса. Купил iPhone и сахар.",
        "Ο ουρανός και ο νους.",
        "می\u200cخواهم کتاب\u200cها را بخوانم",
        "क्\u200dष",
        "这是全角\u3000空格，还有标点。日本語のテキスト。한국어",
        "👩\u200d👩\u200d👧 ❤\ufe0f\u200d🔥 1\ufe0f\u20e3 👍🏽",
        "🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",
    ],
)
def test_genuine_scripts_are_unharmed(text):
    assert fold(text) == (text, False)
