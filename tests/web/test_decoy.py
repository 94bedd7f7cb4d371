from types import SimpleNamespace

from blockmark_stream.monitoring.decoy import Decoy
from blockmark_stream.monitoring.metrics import ProcessorMetrics
from blockmark_stream.records.events import Event
from tests.conftest import human_text, marked_text


def trials_and_hits(real, share, texts):
    metrics = ProcessorMetrics()
    decoy = Decoy(real, share, metrics)
    for number, text in enumerate(texts):
        decoy.sample([Event(str(number), text, "test")], real)
    read = metrics.registry.get_sample_value
    return read("blockmark_decoy_trials_total"), read("blockmark_decoy_hits_total", {"level": "0.0001"})


def test_a_detector_that_finds_marks_under_a_decoy_is_exposed_and_copies_count_once(key, detector):
    texts = [marked_text(key, payload) for payload in range(10)] * 2
    assert trials_and_hits(SimpleNamespace(decoy=lambda: detector), 1, texts) == (20, 10)
    assert trials_and_hits(detector, 1, texts) == (20, 0)


def test_the_share_is_sampled_even_from_batches_of_one(detector):
    assert 50 < trials_and_hits(detector, 0.1, [human_text(1)] * 1000)[0] < 150


def test_a_decoy_that_cannot_be_drawn_stops_nothing(caplog):
    assert trials_and_hits(SimpleNamespace(decoy=lambda: 1 / 0), 1, [human_text(1)]) == (0, 0)
    assert "cannot draw" in caplog.text
