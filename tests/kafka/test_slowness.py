"""Slow progress is progress. The watchdog's patience is cut to 4 seconds here, and the work is slowed to outlast it."""

import sys

import pytest

from blockmark_stream.broker.topics import changelog_of
from dev.local_kafka import wait_until

SLOW_PROCESSOR = """
import time
from blockmark_stream.cli import main
from blockmark_stream.records.updates import Update
from blockmark_stream.runners.kafka import changelog, processor, side_reader, watchdog
from blockmark_stream.step import Step

def slowed(function, seconds):
    return lambda *given, **named: time.sleep(seconds(*given)) or function(*given, **named)

watchdog.PATIENCE_SECONDS = 4
{}
main()
"""


def start(deployment, slowing):
    options = [*deployment.options, "--keys", deployment.keys, "--group", f"{deployment.prefix}-serve"]
    options += ["--state", deployment.folder / "state"]
    return deployment.start([sys.executable, "-c", SLOW_PROCESSOR.format(slowing), "serve", *options])


@pytest.fixture
def deployment(deployment):
    deployment.partitions = 1
    return deployment.create_topics()


@pytest.mark.parametrize(
    "slowing",
    [
        "Update.to_json = slowed(Update.to_json, lambda _: 0.0009)",
        "Step.apply = slowed(Step.apply, lambda _step, _states, batch, *_: 5 * (len(batch) == 500))",
    ],
    ids=["publishing", "scoring"],
)
def test_a_large_record(deployment, slowing):
    deployment.produce([(None, [{"id": number, "text": "x"} for number in range(5500)])])
    processor = start(deployment, slowing)
    deployment.finals(5500)
    assert (processor.stop(), "restarting" in processor.log, len(deployment.read("updates"))) == (0, False, 5500)


def test_a_long_changelog(deployment):
    deployment.produce((str(number), {"id": number, "seq": 0, "text": "x"}) for number in range(8000))
    first = deployment.processor()
    changelog = changelog_of(deployment.broker, f"{deployment.prefix}-serve", deployment.broker.topic("events"))
    first.wait_for("processing")
    wait_until(lambda: len(deployment.raw(changelog)) >= 8000, "the checkpoint")
    assert first.stop() == 0
    processor = start(
        deployment,
        "changelog.Changelog.restore = slowed(changelog.Changelog.restore, lambda _, some, __: len(some) * 0.0007)\n"
        "side_reader._RECORDS_AT_ONCE = 100",
    )
    deployment.produce([("7999", {"id": 7999, "seq": 1, "text": " y", "final": True})])
    assert (deployment.finals(1)["7999"]["tokens"], "restarting" in processor.log) == (2, False)


def test_a_large_record_does_not_hold_up_a_rebalance(deployment):
    deployment.produce([(None, [{"id": number, "text": "x"} for number in range(30_000)])])
    slow = start(deployment, "Update.to_json = slowed(Update.to_json, lambda _: 0.001)")
    wait_until(lambda: deployment.read("updates"), "the first update")
    assert (slow.stop(), "without a checkpoint" in slow.log) == (0, False)
    assert len(deployment.read("updates")) < 30_000
    deployment.processor()
    deployment.finals(30_000)


def test_a_processor_that_is_stuck_still_restarts(deployment):
    processor = start(deployment, "processor.Processor._take_over = lambda _: __import__('asyncio').sleep(0)")
    processor.wait_for("no progress for 4 s").wait_for("restarting")
