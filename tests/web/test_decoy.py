from blockmark import Detector
from blockmark_stream.events import Event
from blockmark_stream.monitoring.decoy import Decoy
from blockmark_stream.monitoring.metrics import ProcessorMetrics
from tests.conftest import human_text, marked_text


def trials_and_hits(build, share, texts, key):
    metrics = ProcessorMetrics()
    decoy = Decoy(build, share, metrics)
    for number, text in enumerate(texts):
        decoy.sample([Event(str(number), text, "test")], [key])
    read = metrics.registry.get_sample_value
    return read("blockmark_decoy_trials_total"), read("blockmark_decoy_hits_total", {"level": "0.0001"})


def test_a_detector_that_finds_marks_under_a_decoy_is_exposed_and_copies_count_once(key, detector):
    texts = [marked_text(key, payload) for payload in range(10)] * 2
    assert trials_and_hits(lambda _: detector, 1, texts, key) == (20, 10)
    assert trials_and_hits(Detector, 1, texts, key) == (20, 0)


def test_the_share_is_sampled_even_from_batches_of_one(key):
    assert 50 < trials_and_hits(Detector, 0.1, [human_text(1)] * 1000, key)[0] < 150
