"""An author's runs under the default key: what they hold, what they name, and what deletions leave."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockmark import Detector, Keyring
from blockmark.schemes.pooling import priors, weights
from blockmark.schemes.pooling.records import Pool
from blockmark.text.tokenizer import load_tokenizer
from blockmark_stream.records.fields import Fields
from blockmark_stream.records.subjects import Subject
from blockmark_stream.runners import files
from blockmark_stream.runners.files import FileRunner
from blockmark_stream.step import States, Step
from blockmark_stream.step.authors import Authors
from tests.conftest import GPT2, human_text, pieces
from tests.test_step import Run
from tests.test_weave import as_text, weave_1_key, weave_key, woven


@pytest.fixture(scope="module")
def key():
    return weave_key()


@pytest.fixture(scope="module")
def detector(key):
    return Detector(Keyring([key]))


def faint_texts(key, count):
    """None of them is flagged alone."""
    texts, detector = (as_text(woven(key, 41, 8, 6, seed)) for seed in itertools.count()), Detector(Keyring([key]))
    return list(itertools.islice((text for text in texts if 1e-5 < detector.detect(text).p_value < 1e-2), count))


@pytest.fixture(scope="module")
def faint(key):
    return [{"id": f"m{n}", "author": "ann", "text": text} for n, text in enumerate(faint_texts(key, 6))]


def human(first, count, author="ann"):
    return [{"id": f"h{n}", "author": author, "text": human_text(n, 100)} for n in range(first, first + count)]


def of_authors(updates):
    return [update for update in updates if "author" in update]


def test_the_priors_of_all_runs_sum_to_at_most_1():
    """A run stands for all that go on from it with no gap, so each is counted once: up to its last gap's end."""
    shortest = [
        run
        for size in range(1, 15)
        for run in itertools.combinations(range(14), size)
        if size == 1 or run[-1] > run[-2] + 1
    ]
    assert 0.75 < sum(math.exp(priors.run_nats(run)) for run in shortest) <= 1


@pytest.mark.parametrize("make", [weave_key, weave_1_key])
@given(first=st.integers(0, 300), length=st.integers(0, 700))
def test_a_sketchs_nats_are_those_of_the_obvious_sums(make, first, length):
    detector = Detector(Keyring([make()]))
    (pooler,), ((sketch,),) = (
        detector.pooler._by_key.values(),
        [p.sketches for p in detector.pooler.posts([human_text(first, length)])],
    )
    pattern, words = pooler._pattern, np.frombuffer(sketch.numbers, np.uint16).reshape(-1, pooler._width)
    ratios, count = (
        pooler._opening_densities[words[:, weights.BET], words[:, weights.SYMBOL] >> 8].astype(float),
        len(words),
    )
    edge = [0.95, *[0.05 / max(count - 1, 1)] * (count - 1)]
    stretches = itertools.combinations_with_replacement(range(count), 2)
    total = sum(edge[start] * edge[count - 1 - end] * ratios[start : end + 1].prod() for start, end in stretches)
    assert sketch.opening_nats == pytest.approx(math.log(total) if count else 0, abs=1e-4)
    factors, sizes = np.ones((len(pattern.code.sizes), pattern.code.sizes[-1])), pattern.code.sizes
    for row in words[np.unique(words[:, weights.HASH], return_index=True)[1]]:
        numbers = pattern.table[row[weights.ROW] :] if len(pattern.table) else row[weights.WORDS :].view(np.uint8)
        factors[row[weights.SYMBOL] & 255] *= pattern.bets.densities[row[weights.BET], numbers[: sizes[-1]]]
    nats = weights.id_nats(sketch.numbers * 2, pooler._width, pooler._table, pattern.bets.densities, sizes)
    assert nats == pytest.approx(
        sum(math.log(own[:size].mean()) for own, size in zip(factors, sizes, strict=True)), abs=1e-3
    )


def test_human_authors_are_flagged_no_more_often_than_alpha_and_most_are_only_counted():
    texts, flagged, with_runs = [human_text(n, 90) + " -- sent from my phone" * (n % 2) for n in range(400)], 0, 0
    for label in range(100):
        pooler = Detector(Keyring([weave_key(str(label))]), alpha=0.01).pooler
        for posts in itertools.batched(pooler.posts(texts), 10, strict=True):
            pool, verdicts = Pool(), set()
            for post in posts:
                pooler.add(pool, post)
                verdicts.add(pooler.cases(pool)[0].result.verdict)
            flagged, with_runs = flagged + ("watermarked" in verdicts), with_runs + bool(pool.runs)
    assert 0 < flagged <= 0.01 * 4000
    assert with_runs < 0.3 * 4000


def test_a_state_holds_no_words_and_no_tokens(detector, faint):
    posts = [*human(0, 40), *faint[:1]]
    rows = Run(detector).feed(posts).shelf.between(b"", b"\xff", 100)
    stored = b"".join(itertools.chain(*rows))
    assert len(rows) == 1 + len(posts) and len(stored) < 40 * len(posts)
    for post in posts:
        assert not any(word.encode() in stored for word in post["text"].split() if len(word) > 4)
        tokens = load_tokenizer(GPT2).encode([post["text"]])[0]
        pairs = (tokens[at : at + 2].astype(kind).tobytes() for at in range(len(tokens) - 1) for kind in ("<u2", "<u4"))
        assert not any(pair in stored for pair in pairs)


def test_an_alert_names_the_posts_that_made_its_case_and_the_case_stands(detector, faint):
    run = Run(detector).feed([*human(0, 3), *faint, *human(3, 50)]).end()
    (alert,) = run.alerts
    assert len(alert["post_ids"]) > 1 and set(alert["post_ids"]) <= {post["id"] for post in faint}
    later = [update for update in of_authors(run.updates) if update["posts"] >= alert["posts"]]
    assert {update["verdict"] for update in later} == {"watermarked"} and later[-1]["final"]
    assert all(update["post_ids"] == [] for update in of_authors(run.updates) if update not in later)


@pytest.mark.parametrize("make", [weave_key, weave_1_key])
def test_one_quoted_post_flags_one_update_and_a_second_makes_a_case(make):
    key = make()
    quotes = [{"id": f"q{n}", "author": "ann", "text": as_text(woven(key, 41, 150, seed=n))} for n in range(2)]
    run = Run(Detector(Keyring([key]))).feed([*human(0, 5), quotes[0], *human(5, 50)])
    flagged = [update for update in of_authors(run.updates) if update["verdict"] == "watermarked"]
    assert [(update["posts"], update["post_ids"][-1], update["payload"]) for update in flagged] == [(6, "q0", 41)]
    last = Run(run.detector).feed([quotes[0], *human(0, 2), quotes[1], *human(2, 50)]).updates[-1]
    assert last["verdict"] == "watermarked" and {"q0", "q1"} <= set(last["post_ids"])


@pytest.mark.parametrize("nobody", ["[deleted]", "[Removed]", "Deleted User", "<unknown>", "NULL", "N/A", "-", "", " "])
def test_a_placeholder_is_nobody(detector, faint, nobody):
    assert of_authors(Run(detector).feed([post | {"author": nobody} for post in faint]).end().updates) == []


def test_deleting_a_post_takes_back_what_it_added(detector, faint):
    def finding(run):
        return [of_authors(run.updates)[-1][name] for name in ("posts", "tokens", "verdict", "p_value", "post_ids")]

    run = Run(detector).feed([*faint, *human(0, 2)])
    deletions = [{"id": post["id"], "deleted": True} for post in (*human(0, 2), *faint[:0:-1])]
    assert finding(run.feed(deletions[:4])) == finding(Run(detector).feed(faint[:4]))
    assert finding(run)[2] == "watermarked"
    assert finding(run.feed(deletions * 2)) == finding(Run(detector).feed(faint[:1]))
    assert finding(run)[2] == "pending"
    # Also once it is no longer among the latest posts.
    run = Run(detector).feed([*faint, *human(0, 100)]).feed([{"id": post["id"], "deleted": True} for post in faint])
    assert finding(run)[:3:2] == [100, "pending"]


def test_an_edit_takes_the_place_of_its_post(detector, faint):
    edits = [post | {"revision": 1, "text": human_text(n, 50)} for n, post in enumerate(faint)]
    last = Run(detector).feed([*faint, *edits]).updates[-1]
    assert (last["posts"], last["verdict"]) == (len(faint), "pending")


def test_deleting_an_author_ends_their_open_stream_and_leaves_nothing(detector, faint):
    stream, other = (pieces(name, human_text(1, 300), 100, author=name) for name in ("ann", "bob"))
    run = Run(detector).feed([*faint, stream[0], other[0]]).feed([{"author": "ann", "deleted": True}])
    run.updates.clear()
    run.feed([*stream[1:], other[1]])
    assert (run.shelf.between(b"", b"\xff", 9), {update["id"] for update in run.updates}) == ([], {"bob"})
    assert len(run.stored[Subject("post", "ann")]) < 70
    assert run.feed([{"author": "bob", "text": "x", "deleted": True}, {"deleted": True}]).codes == ["missing_id"] * 2


def test_a_replay_of_an_erased_authors_events_brings_nothing_back(detector, faint):
    states, stream = States(), pieces("open", human_text(1, 300), 100, author="ann")
    states.erasures.add(Subject("author", "ann"), 10.0)
    events = [Fields().event(record, "") for record in (*faint, *stream, *human(0, 1))]
    for number, event in enumerate(events):
        event.time = 9.0 if number <= len(faint) else 11.0
    updates = Step(detector).apply(states, events).updates
    assert [(update.subject.name, update.posts) for update in updates] == [("h0", None), ("ann", 1)]


def test_authors_who_do_not_fit_in_memory_get_the_same_results(detector, faint, monkeypatch):
    posts = [post | {"id": f"{who}{post['id']}", "author": who} for post in (*faint, *human(0, 3)) for who in range(30)]

    def finals():
        runner = FileRunner(Step(detector))
        for batch in itertools.batched(posts, 7, strict=False):
            runner.apply([Fields().event(post, "") for post in batch])
        return sorted(update.to_json() for output in runner.finish() for update in output.updates)

    expected = finals()
    monkeypatch.setattr(files, "_AUTHORS_IN_MEMORY", 10)
    assert finals() == expected and len(expected) == 30


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 11), st.booleans()), max_size=30), st.integers(1, 9))
def test_updates_do_not_depend_on_batching_and_the_index_follows_from_the_states(detector, faint, actions, size):
    posts = [*faint, *human(0, 6)]
    events = [posts[n] | {"id": f"{who}/{n}", "author": who, "deleted": deleted} for who, n, deleted in actions]
    whole, parts, restored = Run(detector).feed(events), Run(detector), Run(detector)
    for batch in itertools.batched(events, size, strict=False):
        parts.feed(batch)
        states = {key[1:]: state for key, state in parts.shelf.between(b"a", b"b", 9)}
        Authors(restored.shelf).restore(states)
    assert of_authors(whole.updates) == of_authors(parts.updates)
    assert restored.shelf.between(b"", b"\xff", 99) == whole.shelf.between(b"", b"\xff", 99)
