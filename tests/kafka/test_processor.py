import itertools
import json
import time

import msgspec
import pytest
from confluent_kafka.admin import AdminClient, ConfigResource
from kafka import KafkaAdminClient, KafkaProducer

from blockmark import InputError, Keyring
from blockmark_stream.broker.producer import Producer
from blockmark_stream.broker.topics import changelog_of
from dev.deployment import Api, compare_with_detect
from dev.local_kafka import wait_until
from tests.conftest import HUMAN, human_text, json_lines, make_key, marked_text, marked_tokens, pieces, run


def keyed(events):
    return [(str(event["id"]), event) for event in events]


def changelog(deployment):
    return changelog_of(deployment.broker, f"{deployment.prefix}-serve", deployment.broker.topic("events"))


def latest_states(deployment):
    return {record.key: record.value for record in deployment.raw(changelog(deployment))}


def test_send_serve_and_tail_agree_with_detect(deployment, key):
    events = [
        *pieces("text", marked_text(key, 7), 37),
        *pieces("tokens", marked_tokens(key, 8), 9),
        *({"id": f"post {number}", "text": human_text(number, 300)} for number in range(200)),
        {"id": "whole", "text": marked_text(key, 9)},
        {"id": "larger than a default record", "text": HUMAN * 4},
    ]
    sent = run("send", *deployment.options, "--partitions", 4, "-", stdin=json_lines([*events, {"id": "bad"}]))
    assert (sent.returncode, [error["code"] for error in sent.errors]) == (1, ["missing_text"])
    assert len(deployment.raw(deployment.broker.topic("events"))) < 30
    processor = deployment.processor().wait_for("processing 4 partitions")
    counts, differences = compare_with_detect(deployment, events)
    assert (counts["alerts"], set(differences.values())) == (3, {0})
    assert processor.stop() == 0
    alerts = run("tail", *deployment.options, "--topic", deployment.broker.topic("alerts"), "--exit-at-end")
    assert sorted(alert["payload"] for alert in alerts.records) == [7, 8, 9]
    # The drain was clean, so a successor has nothing to repeat.
    deployment.processor().wait_for("processing 4 partitions")
    deployment.produce([(None, {"id": "last", "text": "x"})])
    deployment.finals(205)
    assert len(run("tail", *deployment.options, "--exit-at-end").records) == counts["updates"] + 1


def test_topics_are_created_with_their_settings(deployment):
    deployment.processor().wait_for("processing")
    admin = AdminClient({"bootstrap.servers": deployment.kafka.address, "log_level": 0})

    def setting(topic, name):
        (answer,) = admin.describe_configs([ConfigResource("topic", topic)]).values()
        return answer.result()[name].value

    assert setting(changelog(deployment), "cleanup.policy") == "compact"
    assert setting(deployment.broker.topic("events"), "message.timestamp.type") == "LogAppendTime"
    assert setting(deployment.broker.topic("alerts"), "retention.ms") == str(90 * 86_400_000)


def test_events_from_users_own_producers(deployment, key):
    deployment.create_topics().processor()
    text, topic = marked_text(key, 7), deployment.broker.topic("events")
    codecs = ["gzip", "snappy", "lz4", "zstd"]
    for codec in codecs:
        records = [(None, {"id": f"post {codec}", "text": text}), *keyed(pieces(f"crc32 {codec}", text, 90))]
        deployment.produce(records, **{"compression.type": codec, "linger.ms": 50})
        client = KafkaProducer(bootstrap_servers=deployment.kafka.address, compression_type=codec, linger_ms=50)
        for name, event in keyed(pieces(f"murmur2 {codec}", text, 90)):
            client.send(topic, json.dumps(event).encode(), name.encode())
        client.close()
    client = deployment.client(**{"transactional.id": deployment.prefix})
    client.init_transactions()
    for name, end in (("aborted", client.abort_transaction), ("committed", client.commit_transaction)):
        client.begin_transaction()
        client.produce(topic, json.dumps({"id": name, "text": text}), partition=0)
        client.flush()
        end()
    deployment.produce([(None, b"\0\0\0\0\x07" + json.dumps({"id": "framed", "text": text}).encode())])
    with Producer(deployment.broker) as producer:
        stream = producer.stream("ours", revision=3)
        stream.write(text[:500])
        stream.write(text[500:])
        stream.close()
        with pytest.raises(InputError, match="event 1"):
            producer.send([{"id": "unsent", "text": text}, {"seq": 0, "text": "no id"}])
    finals = deployment.finals(3 * len(codecs) + 3)
    assert {final["payload"] for final in finals.values()} == {7}
    assert len({final["p_value"] for final in finals.values()}) == 1
    assert not {"aborted", "unsent"} & finals.keys()


def test_bad_records_go_to_the_dead_letter_topic_without_their_text(deployment):
    deployment.partitions = 1
    deployment.create_topics().processor()
    private = "private words"
    bad = [
        (None, {"id": "a", "text": private, "seq": 0}, "wrong_key"),
        ("other", {"id": "a", "text": private, "seq": 0}, "wrong_key"),
        (None, b"\0\0\0\0\x07\x1a" + private.encode(), "Avro"),
        (None, private.encode(), "plain text"),
        (None, msgspec.msgpack.encode({"text": private}), "MessagePack"),
        (None, b'{"text": "' + private.encode(), "bad_json"),
        (None, {"tokens": [10**9]}, "bad_tokens"),
    ]
    deployment.produce([*((name, value) for name, value, _ in bad), (None, {"text": "fine"})])
    assert list(deployment.finals(1)) == [f"{deployment.prefix}.events:0:{len(bad)}"]
    rejections = wait_until(lambda: len(found := deployment.read("rejected")) == len(bad) and found, "rejections")
    for offset, (rejection, (_, _, cause)) in enumerate(zip(rejections, bad, strict=True)):
        assert rejection["origin"] == f"{deployment.prefix}.events:0:{offset}"
        assert cause in rejection["code"] + rejection["message"]
        assert private not in str(rejection)


def test_idleness_is_judged_by_record_time(deployment, key):
    admin = KafkaAdminClient(bootstrap_servers=deployment.kafka.address)
    topic = f"{deployment.prefix}-backlog"
    admin.create_topics({topic: {"num_partitions": 1}}, wait_for_metadata=True)
    admin.close()
    client, yesterday = deployment.client(), int(time.time() - 86_400)
    live, abandoned = pieces("live", marked_text(key, 7), 50), pieces("abandoned", marked_text(key, 8), 50)
    for second, event in enumerate([abandoned[0], *live, pieces("last", "never finished", 5)[0]]):
        client.produce(topic, json.dumps(event), event["id"], timestamp=(yesterday + second) * 1000)
    client.flush()
    deployment.processor("--topic", topic, "--idle-timeout", 3, "--remember-closed", 2).wait_for("processing")
    finals = deployment.finals(3)
    assert {name: final["incomplete"] for name, final in finals.items()} == {
        "live": False,
        "abandoned": True,
        "last": True,
    }
    log = changelog_of(deployment.broker, f"{deployment.prefix}-serve", topic)

    def all_removed():
        states = {record.key: record.value for record in deployment.raw(log)}
        return b"last" in states and not any(states.values())

    wait_until(all_removed, "every state to be removed")


def test_deletion_erases_the_stored_state(deployment):
    deployment.create_topics().processor().wait_for("processing")
    deployment.produce(keyed([{"id": "a", "seq": 0, "text": "some confidential"}]))
    wait_until(
        lambda: any(b"confidential" in record.value for record in deployment.raw(changelog(deployment))), "state"
    )
    deployment.produce([("a", None)])
    wait_until(lambda: b"confidential" not in latest_states(deployment)[b"a"], "erasure")
    assert deployment.read("updates") == [{"id": "a", "deleted": True}]


def test_from_latest_skips_the_backlog(deployment):
    deployment.create_topics().produce([(None, {"id": "old", "text": "x"})])
    deployment.processor("--from", "latest").wait_for("processing")
    deployment.produce([(None, {"id": "new", "text": "x"})])
    assert list(deployment.finals(1)) == ["new"]


def test_the_keyring_reloads_and_a_broken_one_leaves_the_old_in_use(deployment, key):
    processor = deployment.create_topics().processor().wait_for("processing")
    new, sent = msgspec.structs.replace(make_key("new"), status="staged"), []

    def found_under(marking_key):
        sent.append(str(len(sent)))
        deployment.produce([(None, {"id": sent[-1], "text": marked_text(marking_key, 1)})])
        return deployment.finals(len(sent))[sent[-1]]["key_id"]

    assert found_under(new) is None
    Keyring([key, new]).save(deployment.keys)
    processor.wait_for("reloaded the keyring")
    assert found_under(new) == new.id
    deployment.keys.write_text("{broken")
    processor.wait_for("keeping the old keyring")
    assert found_under(key) == key.id
    Keyring([msgspec.structs.replace(key, status="revoked")]).save(deployment.keys)
    processor.wait_for("pausing")
    deployment.produce([(None, {"id": "waits", "text": marked_text(new, 1)})])
    sent.append("waits")
    Keyring([msgspec.structs.replace(key, status="revoked"), new]).save(deployment.keys)
    assert deployment.finals(len(sent))["waits"]["key_id"] == new.id
    assert found_under(key) is None


def test_records_stamped_ahead_of_a_backlog_close_no_stream(deployment, key):
    topic = f"{deployment.prefix}-backlog"
    deployment.create_platform_topics(topic)
    client, an_hour_ago = deployment.client(), int(time.time() - 3600)
    streams = [pieces(str(number), marked_text(key, number, seed=number), 200) for number in range(12)]
    for second, events in enumerate(itertools.zip_longest(*streams)):
        for event in filter(None, events):
            client.produce(topic, json.dumps(event), event["id"], 0, timestamp=(an_hour_ago + second) * 1000)
        for _ in range(20):
            client.produce(
                topic, '{"id": "ahead", "text": "x"}', None, 0, timestamp=(an_hour_ago + 600 + second) * 1000
            )
    client.flush()
    deployment.processor("--topic", topic)
    finals = deployment.finals(13)
    assert [(finals[str(number)]["payload"], finals[str(number)]["incomplete"]) for number in range(12)] == [
        (number, False) for number in range(12)
    ]


FRAME = b"\0\0\0\0\x07"
# Each key of a record with no value, with the id that it deletes, or None if it is rejected.
TOMBSTONES = {
    b"plain": "plain",
    b'"quoted \\u00e9"': "quoted é",
    b"12": "12",
    FRAME + b'"framed"': "framed",
    FRAME + b"13": "13",
    b'{"id": 14}': "14",
    b'{"schema": {"type": "string"}, "payload": "wrapped"}': "wrapped",
    FRAME + b'{"id": "framed object"}': "framed object",
    b'"half a quote': '"half a quote',
    b'{"user": 15}': None,
    FRAME + b"\x08avro": None,
    b"\x08avro": None,
    b'["shard", 17]': None,
    (16).to_bytes(8): None,
    b"caf\xe9": None,
    b"x" * 2000: None,
    None: None,
}


def test_a_tombstone_erases_the_id_that_its_key_spells_or_is_rejected(deployment):
    deployment.partitions = 1
    api = Api(deployment.create_topics().processor("--port", 0)).ready()
    deployment.produce(
        [(FRAME + b'"framed"', {"id": "framed", "seq": 0, "text": "x"}), *((k, None) for k in TOMBSTONES)]
    )
    rejected = [offset for offset, name in enumerate(TOMBSTONES.values(), 1) if name is None]
    rejections = wait_until(lambda: len(found := deployment.read("rejected")) >= len(rejected) and found, "rejections")
    assert [int(rejection["origin"].rpartition(":")[2]) for rejection in rejections] == rejected
    # Our own deletions are never taken for JSON.
    assert api.call("DELETE", "/v1/streams/%22quotes%22")[0] == 204
    expected = [*filter(None, TOMBSTONES.values()), '"quotes"']
    wait_until(lambda: len(deployment.read("updates")) >= len(expected), "the erasures")
    assert [update["id"] for update in deployment.read("updates")] == expected
