"""Pools and erasures through replays, second groups, added partitions and compaction."""

import zlib

import pytest
from aiokafka.partitioner import murmur2 as reference_murmur2
from hypothesis import given
from hypothesis import strategies as st
from kafka import KafkaAdminClient

from blockmark import Keyring
from blockmark_stream.broker.topics import changelog_of
from blockmark_stream.runners.kafka.partitioning import former_partition, murmur2
from dev.deployment import Api, compare_with_detect
from dev.local_kafka import wait_until
from tests.conftest import HUMAN, human_text, pieces
from tests.test_runs import faint_texts
from tests.test_weave import as_text, weave_key, woven

# Processors notice added partitions when they refresh their metadata, and a killed one when its session ends.
QUICKLY = ["--client-setting", "metadata.max.age.ms=1000", "--client-setting", "session.timeout.ms=6000"]


@pytest.fixture(scope="module")
def key():
    return weave_key()


@pytest.fixture(scope="module")
def keyring(key):
    return Keyring([key])


@given(st.binary(max_size=40), st.integers(1, 12), st.integers(1, 4))
def test_partitions_are_those_of_other_clients(key_bytes, before, factor):
    assert murmur2(key_bytes) == reference_murmur2(key_bytes) & 0x7FFFFFFF
    for value in (murmur2(key_bytes), zlib.crc32(key_bytes)):
        assert former_partition(key_bytes, value % (before * factor), [before, before * factor]) == value % before
    assert former_partition(key_bytes, murmur2(key_bytes) % 13, [before, 13]) == murmur2(key_bytes) % before


def posts_of(deployment, author):
    return [
        update["posts"] for update in deployment.read("updates") if update.get("author") == author and "posts" in update
    ]


def log_of(deployment, kind):
    return changelog_of(deployment.broker, f"{deployment.prefix}-serve", deployment.broker.topic(kind))


def test_a_post_counts_once_and_what_is_erased_stays_so(deployment, key):
    deployment.partitions = 2
    busy = [{"id": f"b{n}", "author": "busy", "text": HUMAN[70 * n :][:90]} for n in range(1200)]
    bot = [{"id": f"m{n}", "author": "erased-bot", "text": text} for n, text in enumerate(faint_texts(key, 6))]
    flagged = {"id": "flagged", "author": "erased-bot", "text": as_text(woven(key, 41, 80))}
    stream = pieces("open", as_text(woven(key, 41, 150, seed=1)), 400, author="erased-bot")
    first = deployment.create_topics().processor(*QUICKLY).wait_for("processing")
    deployment.produce((event["id"], event) for event in [*bot, flagged, stream[0], *busy[:600]])
    wait_until(lambda: deployment.raw(log_of(deployment, "authors")), "a checkpoint")
    wait_until(lambda: 600 in posts_of(deployment, "busy"), "the first half")
    earlier = len(deployment.raw(deployment.broker.topic("authors")))
    deployment.produce((event["id"], event) for event in busy[600:-2])
    wait_until(lambda: len(deployment.raw(deployment.broker.topic("authors"))) > earlier, "some of the burst")
    first.kill()
    second = deployment.processor("--port", 0, *QUICKLY)
    api = Api(second).ready()
    wait_until(lambda: api.call("GET", "/v1/authors/erased-bot")[1].get("posts") == 7, "the bot's pool")
    assert wait_until(lambda: api.stream("flagged"), "its post")["text"] == flagged["text"]

    wait_until(lambda: 1198 in posts_of(deployment, "busy"), "the burst")
    deployment.produce((event["id"], event) for event in busy[-2:])
    wait_until(lambda: 1200 in posts_of(deployment, "busy"), "the latest posts")
    assert api.call("DELETE", "/v1/authors/erased-bot")[0] == api.call("DELETE", "/v1/streams/b1199")[0] == 204
    deployment.produce([("b1198", None)])
    wait_until(lambda: posts_of(deployment, "busy")[-1] == 1198, "both deletions")
    assert max(posts_of(deployment, "busy")) == 1200
    deployment.produce((event["id"], event) for event in stream[1:2])

    def on_disk():
        files = (path for path in (deployment.folder / "state").glob("*/pools/*/*"))
        return [path for path in files if path.suffix in (".sst", ".log") and b"erased-bot" in read_or_nothing(path)]

    wait_until(lambda: not on_disk(), "the local copy to be rewritten")
    for kind in ("events", "authors"):
        assert not any(
            b"erased-bot" in (state or b"")
            for state in {r.key: r.value for r in deployment.raw(log_of(deployment, kind))}.values()
        )

    # Another group reads every event again, and also deletes an author by an event.
    seen = len(deployment.read("updates"))
    deployment.produce([(None, {"id": "x", "author": "other", "text": "x"})] * 2)
    other = deployment.processor("--group", f"{deployment.prefix}-other")
    wait_until(lambda: posts_of(deployment, "busy").count(1198) >= 3 and len(posts_of(deployment, "other")) == 2, "it")
    assert other.stop() == 0
    again = deployment.read("updates")
    deployment.produce([(None, {"author": "other", "deleted": True}), (None, busy[0] | {"id": "new", "text": "More"})])
    wait_until(lambda: api.stream("new") and api.stream("x") is None, "the last events")
    wait_until(lambda: api.call("GET", "/v1/authors/other")[0] == 404, "the erasure by an event")
    wait_until(lambda: api.call("GET", "/v1/authors/busy")[1]["posts"] == 1199, "the first group's count")
    assert len(again) > seen + 2000 and max(posts_of(deployment, "erased-bot")) == 7
    assert [api.stream(name) for name in ("m0", "flagged", "open", "b1198", "b1199")] == [None] * 5
    assert (api.call("GET", "/v1/authors/erased-bot")[0], api.call("GET", "/v1/summary")[1]["alerts"]) == (404, [])


def read_or_nothing(path):
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


@pytest.mark.parametrize("count", [3, 4])
def test_adding_partitions_splits_no_stream_and_no_pool(deployment, key, count):
    deployment.partitions, texts = 2, faint_texts(key, 8)
    posts = [{"id": f"{a}/{n}", "author": f"bot {a}", "text": text} for n, text in enumerate(texts) for a in range(12)]
    streams = [pieces(f"s{n}", as_text(woven(key, n, 90, seed=n)), 150, author=f"writer {n}") for n in range(16)]
    before = [*posts[:60], *(stream[0] for stream in streams)]
    unnoticed, after = [stream[1] for stream in streams], [*posts[60:], *(one for own in streams for one in own[2:])]
    processor = deployment.create_topics().processor(*QUICKLY).wait_for("processing 2")
    partitioner = {"partitioner": "murmur2" if count == 3 else "consistent"}
    for events in (before, unnoticed, after):
        deployment.produce(((event["id"], event) for event in events), **partitioner)
        if events is before:
            deployment.add_partitions(count)
        elif events is unnoticed:
            processor.wait_for(f"processing {count}")
    counts, differences = compare_with_detect(deployment, [*before, *unnoticed, *after])
    assert (counts["authors"], counts["alerts"], set(differences.values())) == (28, 44, {0})


def test_a_quiet_changelog_is_compacted_and_restored_without_its_last_record(deployment):
    deployment.partitions, log = 1, log_of(deployment, "events")
    admin = KafkaAdminClient(bootstrap_servers=deployment.kafka.address)
    settings = {"cleanup.policy": "compact", "segment.ms": "1000", "max.compaction.lag.ms": "1000"}
    admin.create_topics({log: {"num_partitions": 1, "configs": settings}}, wait_for_metadata=True)
    admin.close()
    first = deployment.create_topics().processor().wait_for("processing")
    kept = pieces("kept", human_text(0), 600)
    deployment.produce([("a", {"id": "a", "seq": 0, "text": "some confidential", "author": "ann"}), ("kept", kept[0])])

    def holds_text():
        return any(b"confidential" in (record.value or b"") for record in deployment.raw(log))

    wait_until(holds_text, "the state")
    deployment.produce([(None, {"author": "ann", "deleted": True})])
    wait_until(lambda: not holds_text(), "compaction")
    assert first.stop() == 0
    # A transaction's marker takes the last offset, so that is no record either.
    client = deployment.client(**{"transactional.id": deployment.prefix})
    client.init_transactions()
    client.begin_transaction()
    client.produce(log, None, "a")
    client.commit_transaction()
    deployment.processor()
    deployment.produce([("kept", kept[1])])
    assert not deployment.finals(1)["kept"]["incomplete"]
