import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockmark import ConfigError, Detector
from blockmark_stream.events import Event, Fields, Rejection
from blockmark_stream.ordering import WINDOW_PIECES
from blockmark_stream.pipeline import Limits, Pipeline
from blockmark_stream.streams import Streams
from blockmark_stream.updates import Update, encode
from tests.conftest import human_text, marked_text, marked_tokens, pieces


class Run:
    """Feeds records to a pipeline, and passes every state through its stored form between steps."""

    def __init__(self, detector, limits=None, fields=None):
        self.fields = fields or Fields()
        self.pipeline = Pipeline(detector, limits, self.fields.passed)
        self.stored, self.clock, self.updates, self.alerts, self.codes = {}, 0.0, [], [], []

    def feed(self, records, now=0.0, offsets=None):
        batch = [item for record in records for item in self.fields.parse(json.dumps(record).encode(), "test")]
        for event, offset in zip(batch, offsets or [], strict=False):
            event.offset = offset
        streams = Streams()
        for name, data in self.stored.items():
            streams.restore(name, data)
        streams.resume(self.clock)
        output = self.pipeline.step(streams, batch, now)
        self.clock = streams.clock
        self.stored |= {name: streams.stored(name) for name in output.changed}
        self.stored = {name: data for name, data in self.stored.items() if data}
        self.updates += [update for update in output.updates if isinstance(update, Update)]
        self.alerts += output.alerts
        self.codes += [rejection.code for rejection in output.rejections]
        return self

    def end(self):
        return self.feed([], float("inf"))

    @property
    def finals(self):
        return [update for update in self.updates if update.final]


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
    assert sorted(messy.updates, key=lambda update: update.id) == tidy.updates
    assert tidy.finals == whole.finals
    assert (messy.alerts, messy.codes) == (tidy.alerts, [])


def test_each_block_gives_an_update_and_the_first_crossing_one_alert(detector, key):
    run = Run(detector).feed(pieces("a", marked_tokens(key, 7), 5))
    assert [update.update_seq for update in run.updates] == [1, 2, 3, 4, 5, 6, 7]
    assert len({update.update_id for update in run.updates}) == 7
    assert run.updates[0].verdict == "pending"
    assert [alert.update for alert in run.alerts] == [next(u for u in run.updates if u.verdict == "watermarked")]
    assert json.loads(run.alerts[0].to_json())["alert_id"] == run.alerts[0].alert_id


def test_a_gap_is_reported_and_detection_goes_on(detector, text):
    events = pieces("a", text, 3)
    assert len(events) > WINDOW_PIECES + 50
    run = Run(detector).feed(events[:20] + events[30:])
    (final,) = run.finals
    assert (final.payload, final.incomplete, final.missing_pieces) == (7, True, 10)
    assert run.feed([events[25]]).codes == ["late_piece"]


def test_an_idle_stream_is_closed_and_later_forgotten(detector, text):
    events = pieces("a", text, 100)
    run = Run(detector, Limits(idle_timeout=10, remember_closed=100)).feed(events[:3] + events[4:-1], now=9)
    assert not run.finals
    (final,) = run.feed([], now=10).finals
    assert (final.verdict, final.incomplete, final.missing_pieces) == ("watermarked", True, 1)
    assert run.feed([events[0], events[-1]], now=109).codes == ["stream_closed"]
    assert not run.feed([], now=110).stored


def test_a_flood_of_streams_closes_the_oldest_with_a_result(detector):
    run = Run(detector, Limits(max_open=3)).feed({"id": number, "text": "hi", "seq": 0} for number in range(5))
    assert [(update.id, update.incomplete) for update in run.finals] == [("0", True), ("1", True)]


def test_streams_that_wait_for_a_missing_piece_have_bounded_memory_and_evictions_are_counted(detector):
    streams, events = Streams(), [Event(str(number), "word " * 1000, "", seq=1) for number in range(10)]
    output = Pipeline(detector, Limits(max_held_bytes=70_000)).step(streams, events)
    assert (output.evicted, list(streams.open)) == (7, ["7", "8", "9"])
    assert [(u.tokens, u.missing_pieces) for u in output.updates if u.final] == [(1001, 1)] * 7
    Pipeline(detector).step(streams, [], float("inf"))
    assert streams.held_bytes == 0


def test_a_higher_revision_supersedes_and_is_never_spliced(detector, text):
    old, new = pieces("a", human_text(1), 50), pieces("a", text, 50, revision=2)
    run = Run(detector).feed(old[:5] + new[:3] + old[5:] + new[3:]).end()
    assert run.finals == Run(detector).feed([{"id": "a", "text": text, "revision": 2}]).finals
    assert (run.finals[0].revision, run.codes) == (2, [])
    edited = Run(detector).feed([*old[:5], {"id": "a", "text": text, "revision": 1}, *old[5:]]).end()
    assert [update.revision for update in edited.finals] == [1]


def test_a_whole_post_is_scored_under_any_id(detector, text):
    run = Run(detector).feed([*pieces(7, text, 500), {"id": "7", "text": "one"}, {"id": 7, "text": "two"}])
    assert [(update.id, update.verdict) for update in run.finals] == [("7", "watermarked"), *[("7", "too_short")] * 2]
    assert len({update.update_id for update in run.finals}) == 3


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
    assert len(run.stored["a"]) < 50
    assert not run.feed([], now=1000).finals
    assert run.feed(pieces("a", human_text(1), 300)).finals[0].verdict == "not_detected"


def test_replaying_a_log_onto_a_later_state_adds_nothing(detector, text):
    events = [*pieces("a", text, 200), *pieces("b", text, 200)[:4], {"id": "b", "deleted": True}]
    run = Run(detector).feed(events, offsets=range(len(events)))
    before = (list(run.updates), dict(run.stored))
    run.feed(events[2:], offsets=range(2, len(events)))
    assert (run.updates, run.stored, run.codes) == (*before, [])


def test_own_field_names_and_passed_fields(detector, text):
    fields = Fields("post.key", "post.body", "user.name", ["lang", "user.number"])
    record = {"post": {"key": 5, "body": text}, "lang": "en", "user": {"number": 2**70}, "tokens": 12}
    run = Run(detector, fields=fields).feed(
        [record, record | {"seq": 0}, {"post": {"key": 5}, "seq": 1, "final": True}]
    )
    for update in run.finals:
        assert (
            json.loads(encode(update)).items() >= {"id": "5", "payload": 7, "lang": "en", "user.number": 2**70}.items()
        )
    assert len(run.finals) == 2
    with pytest.raises(ConfigError, match="verdict"):
        Pipeline(detector, passed=["verdict"])


def test_the_papers_rule_raises_no_alert(keyring, text):
    run = Run(Detector(keyring, payloads=[7], rule="paper")).feed([{"text": text}])
    assert (run.finals[0].verdict, run.alerts) == ("watermarked", [])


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
    assert not Run(detector).feed(records).end().stored


@given(st.binary(max_size=40), st.randoms(use_true_random=False))
def test_any_bytes_parse_to_events_or_rejections(junk, rng: random.Random):
    good = b'[{"id": "a", "text": "b", "seq": 1}]'
    at = rng.randrange(len(good))
    for data in (junk, good[:at] + junk + good[at:], b"[" * 100_000):
        assert all(isinstance(item, Event | Rejection) for item in Fields().parse(data, "test"))


def test_bytes_stored_grow_linearly_with_a_streams_length(detector):
    run, sizes = Run(detector), []
    for event in pieces("a", human_text(0, 80_000), 40):
        sizes.append(len(run.feed([event]).stored["a"]))
    assert sum(sizes) < 4.4 * sum(sizes[:500])


def test_a_record_that_trips_a_bug_is_rejected_alone(keyring, monkeypatch):
    detector = Detector(keyring)
    check = detector.check
    monkeypatch.setattr(detector, "check", lambda content: 1 / 0 if content == "poison" else check(content))
    run = Run(detector).feed({"text": text} for text in ("before", "poison", "after"))
    assert (len(run.finals), run.codes) == (2, ["internal_error"])
