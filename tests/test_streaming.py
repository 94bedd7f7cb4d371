"""A stream ends as the whole text does, under every scheme and for every kind of content."""

import functools
import itertools

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockmark import Detector, Keyring
from blockmark.progress import Progress
from blockmark.text.tokenizer import load_tokenizer
from tests.conftest import GPT2, SMOL, make_key
from tests.test_list_prior import human_tokens, key_named, marked
from tests.test_weave import as_text

SCHEMES = ("block", "bch:31,16", "codebook", "weave-1", "weave")
LISTS = {"blind": None, "listed": (3, 4), "unlisted": (4, 5), "long list": range(20_000)}


@functools.cache
def detector_for(keys, listed):
    own = [make_key("smol", SMOL), *map(key_named, SCHEMES)] if keys == "mixed" else [key_named(keys)]
    ids = LISTS[listed] and LISTS[listed][: max(key.scheme.payload_count for key in own)]
    return Detector(Keyring(own), payloads=ids)


def respelled(tokens, places):
    """The same text, with a token for each letter of some words."""
    tokenizer, chosen = load_tokenizer(GPT2), {place % max(len(tokens), 1) for place in places}
    spellings = (
        tokenizer.encode(list(as_text([token])))[0].tolist() if place in chosen else [token]
        for place, token in enumerate(tokens)
    )
    return list(itertools.chain.from_iterable(spellings))


def streamed(detector, content, cuts):
    """Stores and restores the stream's state between pieces."""
    progress, results = detector.open(), []
    for start, end in itertools.pairwise([0, *sorted(cut % (len(content) + 1) for cut in cuts), len(content)]):
        results += detector.advance(progress, content[start:end])
        progress = msgspec.msgpack.decode(msgspec.msgpack.encode(progress), type=Progress)
    return results + detector.advance(progress, "", final=True)


@pytest.mark.parametrize("keys", [*SCHEMES, "mixed"])
@pytest.mark.parametrize("kind", ["text", "tokens", "unusual tokens"])
@settings(max_examples=24)
@given(
    listed=st.sampled_from(list(LISTS)),
    scheme=st.sampled_from(SCHEMES),
    before=st.just(0) | st.integers(0, 300),
    length=st.sampled_from([0, 50, 127, 128, 129, 300]),
    after=st.integers(0, 300),
    unusual=st.lists(st.integers(0, 200), min_size=1, max_size=3),
    cuts=st.lists(st.integers(0, 5000), max_size=8),
)
def test_a_stream_ends_as_the_whole_does(keys, kind, listed, scheme, before, length, after, unusual, cuts):
    passage = passage_under(scheme if keys == "mixed" else keys)[:length]
    tokens = human_tokens()[:before] + passage + human_tokens()[500 : 500 + after]
    content = {"text": as_text(tokens), "tokens": tokens, "unusual tokens": respelled(tokens, unusual)}[kind]
    detector = detector_for(keys, listed)
    results = streamed(detector, content, cuts)
    assert results[-1] == detector.detect(content)
    assert all(later.p_value <= earlier.p_value for earlier, later in itertools.pairwise(results))


@functools.cache
def passage_under(scheme):
    return marked(scheme, 3, 300)


def test_an_unusual_spelling_does_not_hide_a_codebook_mark_in_a_stream():
    tokens = respelled(passage_under("codebook"), [10])
    assert streamed(detector_for("codebook", "blind"), tokens, range(0, 300, 7))[-1].payload == 3
