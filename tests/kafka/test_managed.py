"""A broker with the limits of a managed service, the settings that users pass to the clients, and Compose."""

import re
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
import yaml
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from confluent_kafka import TopicCollection
from confluent_kafka import admin as ck
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from kafka.record import MemoryRecords

from blockmark import ConfigError
from blockmark_stream.broker import client_settings
from blockmark_stream.broker.connection import Broker, BrokerError
from blockmark_stream.broker.producer import Producer, TooLargeError
from blockmark_stream.broker.topics import changelog_of, describe, ensure_topics
from dev.local_kafka import wait_until
from tests.conftest import json_lines, marked_text, require, run

CLIENTS = [KafkaAdminClient, KafkaProducer, KafkaConsumer, AIOKafkaProducer, AIOKafkaConsumer]
# Within Blockmark's own limits, and above the broker's.
LARGE = "word " * 205_000
NO_CODEC, GZIP, LZ4 = 0, 1, 3


@pytest.fixture
def managed(deployment):
    """A deployment under the policy of dev/ManagedPolicy.java."""
    require("javac")
    deployment.prefix = f"managed-{deployment.prefix}"
    deployment.broker = Broker(deployment.kafka.address, deployment.prefix)
    deployment.options = ["--broker", deployment.kafka.address, "--prefix", deployment.prefix]
    return deployment


@pytest.fixture(scope="module")
def admin(kafka):
    return ck.AdminClient({"bootstrap.servers": kafka.address, "log_level": 0})


def own_settings(admin, topic):
    (described,) = admin.describe_configs([ck.ConfigResource("topic", topic)]).values()
    own = ck.ConfigSource.DYNAMIC_TOPIC_CONFIG.value
    return {name: entry.value for name, entry in described.result().items() if entry.source == own}


def create_topic(admin, deployment, name, settings):
    admin.create_topics([ck.NewTopic(name, 1, config=settings)])[name].result()
    wait_until(lambda: describe(deployment.broker, [name]), name)


def codecs_on_disk(kafka, topic):
    codecs = set()
    for segment in (kafka.folder / "data").glob(f"{topic}-*/*.log"):
        codecs |= {batch.compression_type for batch in MemoryRecords(segment.read_bytes())}
    return codecs


def test_the_commands_work_within_a_managed_services_limits(managed, admin, key):
    processor = managed.processor("--client-setting", "compression.type=gzip").wait_for("processing")
    topic = managed.broker.topic
    changelog = changelog_of(managed.broker, f"{managed.prefix}-serve", topic("events"))
    assert own_settings(admin, changelog) == {"cleanup.policy": "compact", "max.compaction.lag.ms": "21600000"}
    assert own_settings(admin, topic("events")) == {"retention.ms": "604800000"}
    warnings = [line for line in processor.log.splitlines() if f" for {changelog} " in line]
    assert len(warnings) == 3
    assert "This plan allows max.message.bytes of at most 1000000" in warnings[0]
    assert "It has 21600000 instead, so erased state stays" in warnings[2]

    # Several megabytes around the one that is refused, so that some are waiting when it is.
    posts = [{"id": f"p{number}", "text": marked_text(key, 7, 60), "padding": "x" * 20_000} for number in range(200)]
    posts.insert(100, {"id": "large", "text": LARGE})
    prompt = {"id": "long", "prompt": "Once", "padding": LARGE}
    sent = run("send", *managed.options, "-", stdin=json_lines([*posts, prompt]))
    assert sent.returncode == 1, sent.err
    assert [(error["id"], error["code"]) for error in sent.errors] == [("large", "too_large"), ("long", "too_large")]
    assert sent.errors[0]["origin"].endswith(":101")
    assert "max.message.bytes" in sent.errors[0]["message"]
    assert managed.finals(200).keys() == {f"p{number}" for number in range(200)}
    assert codecs_on_disk(managed.kafka, topic("events")) == {NO_CODEC}
    assert codecs_on_disk(managed.kafka, topic("updates")) == {GZIP}


def test_a_broker_with_no_policy_grants_every_wish(deployment, admin, caplog):
    updates = deployment.broker.topic("updates")
    ensure_topics(deployment.broker, ["updates"], partitions=1)
    assert own_settings(admin, updates) == {"retention.ms": "604800000", "compression.type": "lz4"}
    assert not [record for record in caplog.records if record.name.startswith("blockmark")]
    deployment.produce([(None, {"id": "a"})], updates)
    assert codecs_on_disk(deployment.kafka, updates) == {LZ4}


def test_a_refused_topic_is_reported_in_the_brokers_words(managed):
    with pytest.raises(ConfigError, match="POLICY_VIOLATION: This plan allows 32 partitions"):
        ensure_topics(managed.broker, ["events"], partitions=33)


@pytest.mark.parametrize("policy", ["delete", "compact,delete"])
def test_a_changelog_or_notices_that_are_not_compacted_are_refused(deployment, admin, policy):
    broker, events = deployment.broker, deployment.broker.topic("events")
    changelog = changelog_of(broker, "group", events)
    for name, kinds, group in ((changelog, [], "group"), (broker.topic("notices"), ["notices"], None)):
        create_topic(admin, deployment, name, {} if policy == "delete" else {"cleanup.policy": policy})
        with pytest.raises(ConfigError, match=f"{name} has cleanup.policy={policy}, .*cleanup.policy=compact"):
            ensure_topics(broker, kinds, partitions=1, sources=[events], group=group)


def test_describe_gives_the_brokers_id_of_a_topic(deployment, admin):
    name = deployment.broker.topic("alerts")
    ensure_topics(deployment.broker, ["alerts"], partitions=2)
    expected = admin.describe_topics(TopicCollection([name]))[name].result().topic_id
    halves = (expected.get_most_significant_bits(), expected.get_least_significant_bits())
    ((_, partitions, topic_id, _),) = describe(deployment.broker, [name, "no-such-topic"]).values()
    assert (partitions, topic_id.replace("-", "")) == (2, "".join(f"{half % (1 << 64):016x}" for half in halves))


def test_the_producer_loses_only_what_is_too_large(managed):
    ensure_topics(managed.broker, ["events"], partitions=1)
    texts = ["a", LARGE, "b", LARGE[:500_000], "c", LARGE, "d"]
    with Producer(managed.broker) as producer:
        with pytest.raises(TooLargeError, match=r"event 1: its \d+ bytes exceed the broker's limit") as refusal:
            producer.send({"id": str(number), "text": text} for number, text in enumerate(texts))
        producer.send([{"id": "later", "text": "e"}])
    assert (refusal.value.code, list(refusal.value.reasons)) == ("too_large", [1, 5])
    assert [event["id"] for event in managed.read("events")] == ["0", "2", "3", "4", "6", "later"]

    limited = Broker(managed.kafka.address, managed.prefix, client_settings={"max.request.size": 300_000})
    with Producer(limited) as producer, pytest.raises(TooLargeError, match=r"client setting max\.request\.size"):
        producer.send([{"text": LARGE[:500_000]}])


def test_a_topic_too_small_for_ordinary_records_is_named_as_the_cause(deployment, admin):
    create_topic(admin, deployment, deployment.broker.topic("events"), {"max.message.bytes": "1000"})
    with pytest.raises(BrokerError, match=r"max\.message\.bytes"), Producer(deployment.broker) as producer:
        producer.send([{"text": LARGE[:2000]}])


def test_each_client_gets_the_settings_that_it_has():
    theirs = {"request.timeout.ms": "60000", "batch.size": "16384", "compression.type": "none", "fetch.min.bytes": 2}
    broker = Broker("127.0.0.1:9", client_settings=theirs)
    shared = {"bootstrap_servers": ["127.0.0.1:9"], "client_id": "blockmark", "security_protocol": "PLAINTEXT"}
    shared |= {"request_timeout_ms": 60_000, "retry_backoff_ms": 7}
    expected = {
        KafkaAdminClient: {},
        KafkaProducer: {"batch_size": 16384, "compression_type": None},
        KafkaConsumer: {"fetch_min_bytes": 2},
        AIOKafkaProducer: {"max_batch_size": 16384, "compression_type": None},
        AIOKafkaConsumer: {"fetch_min_bytes": 2},
    }
    for client, own in expected.items():
        assert broker.settings(client, request_timeout_ms=1, retry_backoff_ms=7) == shared | own


def test_every_allowed_setting_reaches_some_client():
    for name in client_settings.ALLOWED:
        assert any(client_settings.keywords_for(client, {name: 1}) for client in CLIENTS), name


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("request_timeout_ms", "60001", "did you mean request.timeout.ms"),
        ("colour", "purple", "colour cannot be passed to any client"),
        ("linger.ms", "-17", "linger.ms must be a whole number"),
        ("linger.ms", "9" * 5000, "linger.ms must be a whole number"),
        ("compression.type", "brotli", "compression.type must be one of none, gzip"),
        ("client.id", "two words", "client.id must be up to"),
        ("max.in.flight.requests.per.connection", "6", "from 1 to 5"),
        ("heartbeat.interval.ms", "20000", "must be less than session.timeout.ms"),
        ("acks", "1", "acks cannot be changed"),
        ("enable.idempotence", "false", "cannot be changed"),
        ("enable.auto.commit", "true", "cannot be changed"),
        ("isolation.level", "read_uncommitted", "cannot be changed"),
        ("value.serializer", "avro", "cannot be changed"),
        ("group.id", "other", "--group"),
        ("security.protocol", "PLAINTEXT", "--tls"),
        ("sasl.jaas.config", "hunter2", "may hold a secret"),
        ("ssl.key.password", "hunter2", "may hold a secret"),
        ("Endpoint hunter2", "hunter2", "Kafka's spelling"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_setting_is_refused_without_its_value(name, value, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)) as refusal:
        Broker("127.0.0.1:9", client_settings={name: value})
    assert value not in str(refusal.value)


def test_a_setting_with_no_name_is_not_echoed(kafka):
    done = run("tail", "--broker", kafka.address, "--exit-at-end", "--client-setting", "hunter2")
    assert (done.returncode, "NAME=VALUE" in done.err, "hunter2" in done.err) == (2, True, False)


def test_composes_secrets_are_readable_by_the_services_and_private_on_the_host(tmp_path):
    require("openssl")
    docker = Path(__file__).parents[2] / "docker"
    compose = yaml.safe_load((docker / "compose.yml").read_text())
    script = shutil.copy(docker / "make_secrets.sh", tmp_path)
    (tmp_path / "secrets").mkdir()
    (tmp_path / "secrets" / "token").write_text("earlier")
    (tmp_path / "secrets" / "token").chmod(0o600)
    subprocess.run([script], check=True)

    files = {name: tmp_path / secret["file"] for name, secret in compose["secrets"].items()}
    with_own_users = [service for service in compose["services"].values() if "user" not in service]
    shared = {name for service in with_own_users for name in service.get("secrets", [])}
    assert {name for name, path in files.items() if path.stat().st_mode & stat.S_IROTH} == shared
    assert stat.S_IMODE((tmp_path / "secrets").stat().st_mode) == 0o700
    assert files["token"].read_text() == "earlier"
    assert files["pgpass"].read_text() == f"*:*:*:*:{files['ledger_password'].read_text()}"
