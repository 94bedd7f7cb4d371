"""TLS, SASL and access rights."""

import os

import pytest
from confluent_kafka import admin as ck

from dev.local_kafka import free_port
from tests.conftest import PASSWORD, json_lines, marked_text, run

SECRET = {"BLOCKMARK_SASL_PASSWORD": PASSWORD}


def sasl(kafka, certificates, user, mechanism="SCRAM-SHA-512"):
    connection = ["--broker", kafka.listeners["SASL_SSL"], "--tls-ca", certificates / "cert.pem"]
    return [*connection, "--sasl-mechanism", mechanism, "--sasl-username", user]


@pytest.mark.parametrize("method", ["PLAIN", "SCRAM-SHA-512", "client certificate"])
def test_secured_connections(deployment, kafka, certificates, key, method):
    options = sasl(kafka, certificates, "admin", method)
    if method == "client certificate":
        files = ["--tls-ca", certificates / "cert.pem", "--tls-cert", certificates / "cert.pem"]
        options = ["--broker", kafka.listeners["SSL"], *files, "--tls-key", certificates / "key.pem"]
    env = {} if method == "client certificate" else SECRET
    processor = deployment.processor(*options, env=env).wait_for("processing")
    post = json_lines([{"id": "a", "text": marked_text(key, 7)}])
    assert run("send", *deployment.options, *options, "-", stdin=post, env=os.environ | env).returncode == 0
    deployment.finals(1)
    assert run("tail", *deployment.options, *options, "--exit-at-end", env=os.environ | env).records[0]["payload"] == 7
    assert PASSWORD not in processor.log


def test_a_refused_connection_exits_2_and_shows_no_password(kafka, certificates):
    env = os.environ | {"BLOCKMARK_SASL_PASSWORD": "wrong-password"}
    untrusted = ["--broker", kafka.listeners["SSL"], "--tls"]
    in_the_clear = ["--broker", kafka.address, "--sasl-mechanism", "PLAIN", "--sasl-username", "admin"]
    for options, variables, cause in (
        (sasl(kafka, certificates, "admin"), env, "Authentication"),
        (in_the_clear, env, "in the clear"),
        (untrusted, None, "CERTIFICATE_VERIFY_FAILED"),
        (["--broker", f"127.0.0.1:{free_port()}"], None, "cannot connect"),
    ):
        done = run("tail", *options, env=variables)
        assert (done.returncode, cause in done.err) == (2, True), done.err
        assert "wrong-password" not in done.err


def test_a_platforms_topic_with_read_access_only(deployment, kafka, certificates, key):
    admin = ck.AdminClient({"bootstrap.servers": kafka.address, "log_level": 0})
    topic, group = f"platform-{deployment.prefix}", f"{deployment.prefix}-serve"

    def grant(kind, name, operation):
        rule = ("User:guest", "*", operation, ck.AclPermissionType.ALLOW)
        (made,) = admin.create_acls([ck.AclBinding(kind, name, ck.ResourcePatternType.PREFIXED, *rule)]).values()
        made.result()

    deployment.create_platform_topics(topic)
    grant(ck.ResourceType.TOPIC, topic, ck.AclOperation.READ)
    grant(ck.ResourceType.TOPIC, deployment.prefix, ck.AclOperation.READ)
    grant(ck.ResourceType.TOPIC, deployment.prefix, ck.AclOperation.WRITE)
    deployment.produce([("user 5", {"post": {"n": 12, "body": marked_text(key, 7)}, "lang": "en"})], topic)
    fields = ["--id-field", "post.n", "--text-field", "post.body", "--pass-fields", "lang"]
    options = [*sasl(kafka, certificates, "guest"), "--topic", topic, *fields]

    refused = deployment.processor(*options, env=SECRET)
    assert refused.process.wait(60) == 2
    needed = [line.split()[0] for line in refused.log.splitlines() if line.startswith("  ")]
    changelogs = [f"state.{group}.{source}" for source in (topic, deployment.broker.topic("authors"))]
    assert needed == [deployment.broker.topic(n) for n in ("authors", "updates", "alerts", "rejected", *changelogs)]
    assert "3 partitions and cleanup.policy=compact" in refused.log

    deployment.create_platform_topics(*needed)
    groupless = deployment.processor(*options, env=SECRET)
    assert (groupless.process.wait(60), "may not join" in groupless.log) == (2, True)

    grant(ck.ResourceType.GROUP, group, ck.AclOperation.READ)
    deployment.processor(*options, env=SECRET)
    assert deployment.finals(1)["12"].items() >= {"payload": 7, "lang": "en"}.items()
