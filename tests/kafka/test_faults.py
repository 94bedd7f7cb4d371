"""After each fault, the topics must hold just what `detect` makes of the same events."""

import random
import signal

from dev.deployment import FaultRun, compare_with_detect, interleaved
from dev.local_kafka import wait_until
from tests.conftest import human_text, json_lines, marked_text, pieces, run

MODEL = ["--model", "distilbert/distilgpt2", "--min-tokens", 150, "--max-tokens", 150]


def traffic(key, count=120):
    rng, streams = random.Random(0), []
    for number in range(count):
        text = marked_text(key, number % 64, 280, seed=number) if number % 2 else human_text(number, 1500)
        whole = number % 5 == 0
        streams.append(
            [{"id": str(number), "text": text}] if whole else pieces(str(number), text, rng.randint(30, 150))
        )
    return list(interleaved(streams, rng))


def assert_equals_detect(outcome):
    counts, differences = outcome
    assert counts["alerts"] > 0
    assert differences == dict.fromkeys(differences, 0)


def test_processors_are_killed_join_and_leave(deployment, key):
    faults = FaultRun(deployment.create_topics(), traffic(key), parts=7)
    for _ in range(3):
        faults.send_part(deployment.processor().wait_for("processing").kill)
    first = deployment.processor().wait_for("processing 4")
    second = deployment.processor()
    faults.send_part(seconds=5)
    first.wait_for("processing 2")
    faults.send_part(second.wait_for("processing 2").kill)
    third = deployment.processor().wait_for("processing 2")
    faults.send_part(third.stop)
    assert_equals_detect(faults.finish())
    assert third.process.returncode == 0


def test_a_frozen_processor_cannot_overwrite_its_successors_state(deployment, key):
    faults = FaultRun(deployment.create_topics(), traffic(key), parts=5)
    frozen = deployment.processor().wait_for("processing")
    faults.send_part()
    faults.send_part(lambda: frozen.process.send_signal(signal.SIGSTOP))
    successor = deployment.processor().wait_for("processing 4")
    faults.send_part()
    frozen.process.send_signal(signal.SIGCONT)
    successor.wait_for("processing 2")
    faults.send_part(successor.kill)
    assert_equals_detect(faults.finish())


def test_the_broker_is_killed_and_restarted(deployment, kafka, key):
    faults = FaultRun(deployment.create_topics(), traffic(key), parts=3)
    processors = [deployment.processor(), deployment.processor()]
    for processor in processors:
        processor.wait_for("processing 2")
    faults.send_part()
    faults.send_part(kafka.kill)
    kafka.start()
    assert_equals_detect(faults.finish())
    assert [processor.process.poll() for processor in processors] == [None, None]


def test_a_killed_worker_retries_under_a_higher_revision(deployment):
    deployment.create_topics().processor()
    prompts = [{"id": f"p{number}", "prompt": "The news today", "payload": number} for number in range(8)]
    assert run("send", *deployment.options, "-", stdin=json_lines(prompts)).returncode == 0
    deployment.produce([("bad", {"id": "bad", "prompt": "x", "payload": 99})], deployment.broker.topic("prompts"))
    worker = deployment.worker(*MODEL)
    wait_until(lambda: deployment.read("events"), "the first piece")
    worker.kill()
    assert not any(event["final"] for event in deployment.read("events"))

    worker = deployment.worker(*MODEL, "--events", "tokens")
    finals = deployment.finals(8)
    assert worker.stop() == 0
    # Batches form by timing, so no seed fixes the texts. About one in twenty is a loop, which cannot carry a mark.
    named = {name: final["payload"] for name, final in finals.items() if final["payload"] is not None}
    assert named.items() <= {prompt["id"]: prompt["payload"] for prompt in prompts}.items() and len(named) >= 5
    events = deployment.read("events")
    assert min(final["revision"] for final in finals.values()) > max(e["revision"] for e in events if "text" in e)
    assert {rejection["code"] for rejection in deployment.read("rejected")} == {"bad_payload"}
    assert (
        compare_with_detect(deployment, events)[1].items()
        >= {"missing updates": 0, "wrong updates": 0, "missing alerts": 0}.items()
    )
