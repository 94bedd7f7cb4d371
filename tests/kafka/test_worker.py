import threading
import time

import msgspec
import pytest

from blockmark import Keyring
from blockmark.generation import Generator, Sampling
from blockmark_stream.broker import worker
from blockmark_stream.inputs.reloading import Reloading
from blockmark_stream.monitoring.metrics import WorkerMetrics
from dev.local_kafka import wait_until
from tests.conftest import make_key
from tests.test_codebook import codebook_key
from tests.test_weave import weave_key


@pytest.fixture
def start_worker(deployment):
    """Runs a worker in this process, so that a test can slow its model down."""
    stop, threads = threading.Event(), []

    def start(generator):
        keyrings = Reloading([deployment.keys], lambda keyring: keyring, generator.has_key_in)
        options = worker.WorkerOptions(deployment.prefix, batch_size=4, payload=5, send_tokens=False)
        running = worker.Worker(deployment.broker, generator, keyrings, options, WorkerMetrics())
        threads.append(threading.Thread(target=running.run, args=[stop]))
        threads[-1].start()
        return keyrings

    deployment.create_topics()
    yield start
    stop.set()
    for thread in threads:
        thread.join()


def prompt(deployment, name):
    deployment.produce([(name, {"id": name, "prompt": "The news today"})], deployment.broker.topic("prompts"))


def test_a_slow_batch_keeps_its_place_in_the_group_and_is_made_once(deployment, start_worker, monkeypatch):
    monkeypatch.setattr(worker, "_MAX_POLL_MILLISECONDS", 3000)
    generator = Generator("distilbert/distilgpt2", Sampling(max_tokens=2))
    generator.model.register_forward_hook(lambda *_: time.sleep(3.5))
    start_worker(generator)
    for count, name in enumerate("ab", 1):
        prompt(deployment, name)
        wait_until(lambda count=count: len(deployment.read("events")) >= count, "a text")
    assert sorted(event["id"] for event in deployment.read("events")) == ["a", "b"]


def test_a_staged_key_marks_only_once_it_is_activated(deployment, start_worker, key):
    keyring = Keyring([key, msgspec.structs.replace(make_key("next"), status="staged")])
    keyring.save(deployment.keys)
    deployment.processor()
    keyrings = start_worker(Generator("distilbert/distilgpt2", Sampling(max_tokens=130, min_tokens=130), seed=0))
    prompt(deployment, "before")
    assert deployment.finals(1)["before"]["key_id"] == key.id
    keyring.set_status(keyring.keys[1].id, "active")
    keyring.save(deployment.keys)
    wait_until(lambda: keyrings.current.marking_key().id != key.id, "the reload")
    prompt(deployment, "after")
    assert deployment.finals(2)["after"].items() >= {"key_id": keyring.keys[1].id, "payload": 5}.items()


@pytest.mark.parametrize("make", [weave_key, codebook_key])
def test_the_other_schemes_go_from_prompt_to_progressive_updates(deployment, start_worker, make, tmp_path):
    Keyring([make()]).save(deployment.keys)
    (tmp_path / "issued.csv").write_text("4,other\n5,the worker\n")
    deployment.processor("--payloads", tmp_path / "issued.csv")
    start_worker(Generator("distilbert/distilgpt2", Sampling(max_tokens=130, min_tokens=130), seed=0))
    prompt(deployment, "a")
    assert deployment.finals(1)["a"].items() >= {"scheme": make().scheme.name, "label": "the worker"}.items()
    assert not deployment.read("alerts")[0]["final"]
