"""HTML, entities and quote prefixes are undone, and spans stay in the text as sent."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.copies import as_html
from blockmark import Detector, Keyring
from blockmark.text.folding import fold
from blockmark.text.markup import undo_markup
from blockmark.text.reader import Cursor, reader_for
from blockmark.text.tokenizer import load_tokenizer
from tests.conftest import GPT2, human_text
from tests.test_list_prior import key_named, marked
from tests.test_streaming import streamed
from tests.test_text import cut
from tests.test_weave import as_text

PARTS = ["<p>", "</P>", "<br/>", '<a href="x">', "<b", "<!--", "-->", "<", ">", "> ", "&amp;", "&#x27;", "&", ";", "#"]
PARTS += ["\n", "\r", " ", "word", "The", "p", "**", "-", '"', "é", "中。", "x" * 1100]
with_markup = st.lists(st.sampled_from(PARTS), max_size=25).map("".join)


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        ("<p>It&#39;s <b>so</b></p><p>a &amp; b<br />c</p>", "It's so\n\na & b\nc\n"),
        ('<a href="https://example.org/?a=1&amp;b" rel=tag>#<span>tax</span></a><!-- x -->', "#tax"),
        ("> one\n> > two\r\n>three > 2", "one\ntwo\nthree > 2"),
        ("&lt;b&gt; &amp;amp; &nosuch; AT&T", "<b> &amp; &nosuch; AT&T"),
        ("List<String> if a<b, or <3", "List<String> if a<b, or <3"),
    ],
)
def test_markup_is_undone_and_other_text_is_left(sent, read):
    assert fold(undo_markup(sent))[0] == read


@pytest.mark.parametrize("form", ["no markup", "plain"])
@given(text=with_markup, places=st.lists(st.integers(0, 300), max_size=30))
def test_any_cutting_reads_the_same_tokens_at_the_same_places(form, text, places):
    reader, cursor = reader_for(load_tokenizer(GPT2), form), Cursor()
    parts = [reader.read(cursor, piece, final=False) for piece in cut(text, places)]
    parts.append(reader.read(cursor, "", final=True))
    tokens, ends = (list(itertools.chain(*own)) for own in zip(*parts, strict=True))
    assert tokens == reader.read_whole([text])[0].tolist()
    assert ends == reader.read(Cursor(), text, final=True)[1].tolist()
    assert len(undo_markup(text)) == cursor.characters == len(text)


def test_a_stream_holds_back_little_behind_a_tag_that_never_closes():
    reader, cursor = reader_for(load_tokenizer(GPT2), "plain"), Cursor()
    for piece in ["<a ", *["and so on "] * 1000]:
        reader.read(cursor, piece, final=False)
        assert len(cursor.unsettled) < 2100


@pytest.mark.parametrize("scheme", ["block", "codebook", "weave-1", "weave"])
def test_every_scheme_finds_its_text_in_html_whole_and_streamed(scheme):
    detector, words = Detector(Keyring([key_named(scheme)])), as_text(marked(scheme, 3, 200)).split(" ")[1:]
    before = "" if scheme == "codebook" else as_html(human_text(2))
    sent = before + "".join(f' <span class="w">{word}</span>' for word in words)
    result = detector.detect(sent)
    assert result.payload == 3
    assert abs(result.spans[0][0] - len(before)) < 300 and result.spans[-1][1] > len(sent) - 300
    results = streamed(detector, sent, range(0, len(sent), 97))
    assert results[-1] == result
    assert all(later.p_value <= earlier.p_value for earlier, later in itertools.pairwise(results))


@pytest.mark.parametrize("scheme", ["block", "weave-1"])
def test_a_text_that_was_marked_with_its_markup_is_still_found_and_the_two_readings_share_alpha(scheme):
    detector, text = Detector(Keyring([key_named(scheme)])), as_text(marked(scheme, 3, 200))
    plain = detector.detect(text).p_value
    # The tag comes after the last marked token, so it moves none.
    assert detector.detect(text + "</span>").p_value <= plain * 20
    hidden = detector.detect(f'<a title="{text}">')
    assert hidden.payload == 3 and undo_markup(f'<a title="{text}">').strip("\u2060") == ""
    assert detector.detect(text.replace(" ", "&#32;")).p_value / plain == pytest.approx(10, rel=0.01)
    assert detector.detect(text).p_value == streamed(detector, text, range(0, len(text), 97))[-1].p_value
