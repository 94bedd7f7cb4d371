import functools
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockmark import ConfigError, Detector, Keyring
from blockmark_stream.records.events import Event, Rejection
from blockmark_stream.records.fields import Fields
from blockmark_stream.records.subjects import Subject
from blockmark_stream.records.updates import Update, from_json
from blockmark_stream.step import Limits, Output, States, Step
from blockmark_stream.step.ordering import WINDOW_PIECES
from blockmark_stream.step.shelf import SqliteShelf
from tests.conftest import SMOL, human_text, make_key, marked_text, marked_tokens, pieces


class Run:
    """Feeds records to the step, and passes every state through its stored form between calls."""

    def __init__(self, detector, limits=None, fields=None):
        self.detector, self.limits, self.fields = detector, limits or Limits(), fields or Fields()
        self.shelf = SqliteShelf.temporary()
        self.stored, self.clock, self.updates, self.alerts, self.codes = {}, None, [], [], []

    def feed(self, records, **values):
        """`values` are lists of an attribute of the events, such as `offset`."""
        batch = [item for record in records for item in self.fields.parse(json.dumps(record).encode(), "test")]
        for attribute, some in values.items():
            for event, value in zip(batch, some, strict=True):
                setattr(event, attribute, value)
        return self._call(lambda step, states: step.apply(states, batch))

    def wait(self, seconds):
        return self._call(lambda step, states: step.apply(states, [], seconds))

    def end(self):
        return self._call(lambda step, states: functools.reduce(Output.followed_by, step.finish(states)))

    def _call(self, work):
        states = States(self.shelf)
        for subject, data in self.stored.items():
            states.restore(subject, data)
        states.resume(self.clock)
        output = work(Step(self.detector, self.limits, self.fields.passed), states)
        self.clock = states.clock
        states.authors.save()
        self.stored = {subject: data for subject, data in (self.stored | states.take_changes()).items() if data}
        # As JSON, which is all that users see.
        self.updates += [json.loads(update.to_json()) for update in output.updates if isinstance(update, Update)]
        self.alerts += [json.loads(alert.to_json()) for alert in output.alerts]
        self.codes += [rejection.code for rejection in output.rejections]
        return self

    def state_of(self, name):
        return self.stored[Subject("post", name)]

    @property
    def finals(self):
        return [update for update in self.updates if update["final"]]


@pytest.fixture(scope="module")
def text(key):
    return marked_text(key, 7, 300)


@given(size=st.integers(12, 400), batch=st.integers(1, 40), rng=st.randoms(use_true_random=False))
def test_order_duplicates_and_batching_change_nothing(detector, text, size, batch, rng):
    streams = {"a": text, "b": human_text(3)}
    events = [event for name, content in streams.items() for event in pieces(name, content, size)]
    tidy = Run(detector).feed(events)
    events += rng.sample(events, len(events) // 3)
    rng.shuffle(events)
    messy = Run(detector)
    for at in range(0, len(events), batch):
        messy.feed(events[at : at + batch])
    whole = Run(detector).feed([{"id": name, "text": content} for name, content in streams.items()])
    assert sorted(messy.updates, key=lambda update: update["id"]) == tidy.updates
    assert tidy.finals == whole.finals
    assert (messy.alerts, messy.codes) == (tidy.alerts, [])


def test_each_block_gives_an_update_and_the_first_crossing_one_alert(detector, key):
    run = Run(detector).feed(pieces("a", marked_tokens(key, 7), 5))
    assert [update["update_seq"] for update in run.updates] == [1, 2, 3, 4, 5, 6, 7]
    assert len({update["update_id"] for update in run.updates}) == 7
    assert run.updates[0]["verdict"] == "pending"
    (alert,) = run.alerts
    assert alert == {"alert_id": alert["alert_id"], **next(u for u in run.updates if u["verdict"] == "watermarked")}


def test_a_gap_is_reported_and_detection_goes_on(detector, text):
    events = pieces("a", text, 3)
    assert len(events) > WINDOW_PIECES + 50
    run = Run(detector).feed(events[:20] + events[30:])
    (final,) = run.finals
    assert (final["payload"], final["incomplete"], final["missing_pieces"]) == (7, True, 10)
    assert run.feed([events[25]]).codes == ["late_piece"]


def test_an_idle_stream_is_closed_and_later_forgotten(detector, text):
    events = pieces("a", text, 100)
    run = Run(detector, Limits(idle_timeout=10, remember_closed=100)).feed(events[:3] + events[4:-1]).wait(9)
    assert not run.finals
    (final,) = run.wait(1).finals
    assert (final["verdict"], final["incomplete"], final["missing_pieces"]) == ("watermarked", True, 1)
    assert run.wait(99).feed([events[0], events[-1]]).codes == ["stream_closed"]
    assert not run.wait(1).stored


def test_a_flood_of_streams_closes_the_oldest_with_a_result(detector):
    run = Run(detector, Limits(max_open=3)).feed({"id": number, "text": "hi", "seq": 0} for number in range(5))
    assert [(update["id"], update["incomplete"]) for update in run.finals] == [("0", True), ("1", True)]


def test_streams_that_wait_for_a_missing_piece_have_bounded_memory_and_evictions_are_counted(detector):
    states, events = States(), [Event(str(number), "word " * 1000, "", seq=1) for number in range(10)]
    output = Step(detector, Limits(max_held_bytes=70_000)).apply(states, events)
    assert (output.evicted, list(states.open)) == ({"stream": 7}, ["7", "8", "9"])
    assert [(update.result.tokens, update.missing_pieces) for update in output.finals()] == [(1001, 1)] * 7
    list(Step(detector).finish(states))
    assert states.open.size == 0


def test_a_higher_revision_supersedes_and_is_never_spliced(detector, text):
    old, new = pieces("a", human_text(1), 50), pieces("a", text, 50, revision=2)
    run = Run(detector).feed(old[:5] + new[:3] + old[5:] + new[3:]).end()
    assert run.finals == Run(detector).feed([{"id": "a", "text": text, "revision": 2}]).finals
    assert (run.finals[0]["revision"], run.codes) == (2, [])
    edited = Run(detector).feed([*old[:5], {"id": "a", "text": text, "revision": 1}, *old[5:]]).end()
    assert [update["revision"] for update in edited.finals] == [1]


def test_a_whole_post_is_scored_under_any_id(detector, text):
    run = Run(detector).feed([*pieces(7, text, 500), {"id": "7", "text": "one"}, {"id": 7, "text": "two"}])
    assert [(update["id"], update["verdict"]) for update in run.finals] == [
        ("7", "watermarked"),
        *[("7", "too_short")] * 2,
    ]
    assert len({update["update_id"] for update in run.finals}) == 3


@pytest.mark.parametrize(
    ("record", "code"),
    [
        ({"text": "other", "seq": 0}, "conflicting_piece"),
        ({"text": "other", "seq": 2}, "conflicting_piece"),
        ({"text": "x", "seq": 1, "final": True}, "conflicting_piece"),
        ({"tokens": [1], "seq": 1}, "mixed_content"),
        ({"tokens": [50257], "seq": 1}, "bad_tokens"),
        ({"tokens": [2**80]}, "bad_tokens"),
        ({"tokens": [True]}, "bad_tokens"),
        ({"text": "x", "seq": -1}, "bad_field"),
        ({"text": "x", "seq": 10**30}, "bad_field"),
        ({"text": "x", "tokens": [1]}, "bad_field"),
        ({"text": 5}, "bad_field"),
        ({"text": "\ud800"}, "bad_json"),
        ({"body": "x"}, "missing_text"),
        ({"id": None, "text": "x", "seq": 1}, "missing_id"),
        ({"id": "x" * 2000, "text": "x"}, "too_large"),
    ],
)
def test_a_bad_record_is_rejected_and_harms_nothing(detector, text, record, code):
    events = pieces("a", text, 200)
    run = Run(detector).feed([events[0], events[2], {"id": "a"} | record, *events])
    assert run.codes == [code]
    assert run.updates == Run(detector).feed(events).updates


def test_deletion_erases_the_state(detector, text):
    run = Run(detector).feed([*pieces("a", text, 200)[:3], {"id": "a", "deleted": True}])
    assert len(run.state_of("a")) < 50
    assert not run.wait(1000).finals
    assert run.feed(pieces("a", human_text(1), 300)).finals[0]["verdict"] == "not_detected"


def test_replaying_a_log_onto_a_later_state_adds_nothing(detector, text):
    events = [*pieces("a", text, 200), *pieces("b", text, 200)[:4], {"id": "b", "deleted": True}]
    run = Run(detector).feed(events, offset=range(len(events)))
    before = (list(run.updates), dict(run.stored))
    run.feed(events[2:], offset=range(2, len(events)))
    assert (run.updates, run.stored, run.codes) == (*before, [])


def test_own_field_names_and_passed_fields(detector, text):
    fields = Fields("post.key", "post.body", "user.name", ["lang", "user.number"])
    record = {"post": {"key": 5, "body": text}, "lang": "en", "user": {"number": 2**70}, "tokens": 12}
    run = Run(detector, fields=fields).feed(
        [record, record | {"seq": 0}, {"post": {"key": 5}, "seq": 1, "final": True}]
    )
    for update in run.finals:
        assert update.items() >= {"id": "5", "payload": 7, "lang": "en", "user.number": 2**70}.items()
    assert len(run.finals) == 2
    with pytest.raises(ConfigError, match="verdict"):
        Fields(passed=["verdict"])


def test_the_papers_rule_raises_no_alert(keyring, text):
    run = Run(Detector(keyring, payloads=[7], rule="paper")).feed([{"text": text}])
    assert (run.finals[0]["verdict"], run.alerts) == ("watermarked", [])


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)
plausible = {
    "id": st.sampled_from("ab"),
    "text": st.text(max_size=200),
    "tokens": st.none() | st.lists(st.integers(0, 60_000), max_size=80),
    "seq": st.integers(0, 4),
    "final": st.booleans(),
    "revision": st.integers(0, 2),
    "deleted": st.sampled_from([False, False, True]),
}


@given(st.lists(st.fixed_dictionaries({}, optional={k: v | v | values for k, v in plausible.items()}), max_size=30))
def test_no_records_can_break_the_step(detector, records):
    run = Run(detector).feed(records).end().wait(1000)
    assert (run.stored, "internal_error" in run.codes) == ({}, False)


@given(st.binary(max_size=40), st.randoms(use_true_random=False))
def test_any_bytes_parse_to_events_or_rejections(junk, rng: random.Random):
    good = b'[{"id": "a", "text": "b", "seq": 1}]'
    at = rng.randrange(len(good))
    for data in (junk, good[:at] + junk + good[at:], b"[" * 100_000):
        assert all(isinstance(item, Event | Rejection) for item in Fields().parse(data, "test"))


def test_bytes_stored_grow_linearly_with_a_streams_length(detector):
    run, sizes = Run(detector), []
    # The first markup adds a second reading to the state, once.
    for event in pieces("a", "<p>" + human_text(0, 80_000), 40):
        sizes.append(len(run.feed([event]).state_of("a")))
    assert sum(sizes) < 4.4 * sum(sizes[:500])


def test_a_record_that_trips_a_bug_is_rejected_alone(keyring, monkeypatch):
    detector = Detector(keyring)
    check = detector.check
    monkeypatch.setattr(detector, "check", lambda content: 1 / 0 if content == "poison" else check(content))
    run = Run(detector).feed({"text": text} for text in ("before", "poison", "after"))
    assert (len(run.finals), run.codes) == (2, ["internal_error"])


def test_json_gives_back_the_records_that_were_written(detector, text):
    batch = [Event("a", text, "", passed=(b'{"name": 1}',)), Event("a", "", "", deleted=True)]
    output = Step(detector, passed=["author"]).apply(States(), batch)
    records = [*output.updates, *output.alerts]
    written = [record.to_json() for record in records]
    output.updates[0].passed = output.updates[0].source = None
    assert list(map(from_json, written)) == records
    for other in (b"{}", b"[]", b'{"id": "a"}', b'{"author": 5, "deleted": true}'):
        with pytest.raises(ValueError):
            from_json(other)


@given(
    ahead=st.sampled_from([301, 600, 1e5]),
    skewed=st.lists(st.integers(0, 40), min_size=1, max_size=200),
)
def test_records_from_a_clock_that_runs_ahead_close_no_stream(detector, text, ahead, skewed):
    events = pieces("a", text, 40)
    timed = [(1000 + 5 * number, 0, event) for number, event in enumerate(events)]
    timed += [(1000 + 5 * number, ahead, {"text": "x"}) for number in skewed]
    timed.sort(key=lambda item: item[0])
    run = Run(detector).feed([event for *_, event in timed], time=[time + skew for time, skew, _ in timed])
    assert [final for final in run.finals if final["id"] == "a"] == Run(detector).feed(events).finals


def test_a_gap_in_a_log_is_not_silence_but_steady_traffic_is(detector, text):
    events, others = pieces("a", text, 200), [{"id": "other", "text": "x"}] * 40
    run = Run(detector).feed(events[:2], time=[1000, 1001]).feed(events[2:3], time=[5000])
    assert not run.finals
    run.feed(others[:29], time=range(5010, 5300, 10))
    assert "a" not in {final["id"] for final in run.finals}
    run.feed(others[:1], time=[5300])
    assert [final["incomplete"] for final in run.finals if final["id"] == "a"] == [True]


@pytest.mark.parametrize("ending", ["silence", "the missing piece", "the end of input"])
def test_tokens_that_wait_while_their_key_is_revoked_still_get_a_result(key, ending):
    other = make_key("smol", SMOL)
    run = Run(Detector(Keyring([key, other]))).feed([{"id": "x", "seq": 1, "tokens": [50000], "final": True}])
    run.detector = Detector(Keyring([other]))
    {
        "silence": lambda: run.wait(300),
        "the missing piece": lambda: run.feed([{"id": "x", "seq": 0, "tokens": [5]}]),
        "the end of input": run.end,
    }[ending]()
    assert ([final["verdict"] for final in run.finals], run.codes) == (["too_short"], [])


def test_a_stream_that_trips_a_bug_as_it_closes_is_rejected_once_and_alone(keyring, monkeypatch):
    run = Run(Detector(keyring)).feed({"id": text, "seq": 1, "text": text} for text in ("ahead", "poison", "then"))
    advance = run.detector.advance
    monkeypatch.setattr(run.detector, "advance", lambda *a, **k: 1 / 0 if a[1] == "poison" else advance(*a, **k))
    run.wait(300).wait(300)
    assert ([final["id"] for final in run.finals], run.codes) == (["ahead", "then"], ["internal_error"])


def test_a_stream_alerts_again_only_if_the_key_of_its_alert_is_revoked(key):
    other = make_key("other")
    events = pieces("a", marked_text(key, 7, 200) + marked_text(other, 8, 300), 100)
    steady, revoking = (Run(Detector(Keyring([key, other]))).feed(events[:14]) for _ in range(2))
    revoking.detector = Detector(Keyring([other]))
    assert [alert["key_id"] for alert in steady.feed(events[14:]).alerts] == [key.id]
    assert [alert["key_id"] for alert in revoking.feed(events[14:]).alerts] == [key.id, other.id]
    assert len({alert["alert_id"] for alert in revoking.alerts}) == 2
