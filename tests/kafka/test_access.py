"""TLS, SASL and access rights."""

import asyncio
import logging
import os
import time

import aiokafka
import pytest
from confluent_kafka import admin as ck
from kafka import KafkaAdminClient

from blockmark import ConfigError
from blockmark_stream.broker import tokens
from blockmark_stream.broker.connection import Broker, BrokerError
from blockmark_stream.broker.topics import describe
from dev.local_kafka import free_port
from dev.token_endpoint import TokenEndpoint, unsigned_token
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


def test_oauth_with_tokens_that_expire_while_serving(deployment, kafka, certificates, key, tmp_path):
    with TokenEndpoint(PASSWORD, seconds=4, pem=certificates / "both.pem") as endpoint:
        options = [*sasl(kafka, certificates, "admin", "OAUTHBEARER"), "--sasl-token-url", endpoint.url]
        options += ["--sasl-scope", "kafka rw", "--sasl-extension", "logicalCluster=lkc-1"]
        processor = deployment.processor(*options, env=SECRET).wait_for("processing")
        deployment.produce([(None, {"id": "a", "text": marked_text(key, 7)})])
        deployment.finals(1)
        expired = time.monotonic() + endpoint.seconds
        post = json_lines([{"id": "b", "text": marked_text(key, 8)}])
        sent = run("send", *deployment.options, *options, "-", stdin=post, env=os.environ | SECRET)
        assert sent.returncode == 0, sent.err
        time.sleep(max(expired - time.monotonic(), 0))
        deployment.produce([(None, {"id": "c", "text": marked_text(key, 9)})])
        deployment.finals(3)
    assert endpoint.forms[0] == {"grant_type": "client_credentials", "scope": "kafka rw"}
    assert "restarting" not in processor.log
    assert not any(secret in processor.log + sent.err for secret in [PASSWORD, *endpoint.tokens])

    (tmp_path / "token").write_text(unsigned_token("admin") + "\n")
    from_file = [*options[:6], "--sasl-token-file", tmp_path / "token"]
    read = run("tail", *deployment.options, *from_file, "--exit-at-end")
    assert {update["payload"] for update in read.records} == {7, 8, 9}, read.err


def oauth_broker(kafka, certificates, **settings):
    return Broker(
        kafka.listeners["SASL_SSL"], tls_ca=certificates / "cert.pem", sasl_mechanism="OAUTHBEARER", **settings
    )


def test_a_token_file_is_read_for_each_connection_and_never_logged(kafka, certificates, tmp_path, caplog):
    async def connect_with_aiokafka():
        async with aiokafka.AIOKafkaProducer(**broker.settings(aiokafka.AIOKafkaProducer)):
            pass

    path, good, expired = tmp_path / "token", unsigned_token("admin"), unsigned_token("admin", seconds=-60)
    broker = oauth_broker(kafka, certificates, sasl_token_file=path, client_settings={"bootstrap.timeout.ms": 1500})
    caplog.set_level(logging.DEBUG)
    with pytest.raises(BrokerError, match=r"cannot read .*token"):
        describe(broker, ["any"])
    path.write_text(expired)
    with pytest.raises(BrokerError, match="Authentication") as refusal:
        describe(broker, ["any"])
    path.write_text(good)
    assert describe(broker, ["any"]) == {}
    asyncio.run(connect_with_aiokafka())
    assert "SaslHandshakeRequest" in caplog.text
    assert not any(token[:40] in caplog.text + str(refusal.value) for token in (good, expired))


@pytest.mark.parametrize("client", [KafkaAdminClient, aiokafka.AIOKafkaConsumer])
def test_both_libraries_get_the_extensions(client, tmp_path):
    extensions = {"logicalCluster": "lkc-1", "identityPoolId": "pool-2"}
    broker = Broker(
        "127.0.0.1:9", tls=True, sasl_mechanism="OAUTHBEARER", sasl_token_file=tmp_path, sasl_extensions=extensions
    )
    assert broker.settings(client)["sasl_oauth_token_provider"].extensions() == extensions


def test_a_token_is_kept_until_near_its_expiry_and_through_a_failure(monkeypatch):
    def token_at(seconds):
        monkeypatch.setattr(tokens, "time", type("Clock", (), {"monotonic": lambda: seconds}))
        return source.token()

    with TokenEndpoint("a:b c+d", seconds=100) as endpoint:
        source = tokens.TokenEndpoint(endpoint.url, "client", "a:b c+d", scope=None, authority=None)
        first, same, second = token_at(0), token_at(79), token_at(81)
        assert ([first, second], same) == (endpoint.tokens, first)
        endpoint.fixed_answer = (503, {}, "down")
        assert token_at(180) == second
        with pytest.raises(tokens.TokenError, match="status 503"):
            token_at(182)
        endpoint.fixed_answer = None
        with pytest.raises(tokens.TokenError, match="status 503"):
            token_at(182.5)  # too soon to ask again
        assert token_at(183) == endpoint.tokens[2]


def test_a_token_endpoints_failures_show_no_secret(kafka, certificates):
    with TokenEndpoint(PASSWORD) as endpoint, TokenEndpoint(PASSWORD, pem=certificates / "both.pem") as untrusted:
        login = {"sasl_token_url": endpoint.url, "sasl_username": "admin", "sasl_password": "hunter2"}
        for answer, cause in (
            (None, r"status 401 \(invalid_client\)"),
            ((302, {"Location": endpoint.url}, {}), "status 302"),
            ((200, {}, {"id_token": "hunter2"}), "JSON that has an access_token"),
            ((200, {}, {"access_token": "hunter2\x01admin=yes"}), "does not hold a bearer token"),
        ):
            endpoint.fixed_answer = answer
            with pytest.raises(BrokerError, match=cause) as refusal:
                describe(oauth_broker(kafka, certificates, **login), ["any"])
            assert "hunter2" not in str(refusal.value)
        with pytest.raises(tokens.TokenError, match="CERTIFICATE_VERIFY_FAILED"):
            tokens.TokenEndpoint(untrusted.url, "admin", PASSWORD, scope=None, authority=None).token()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tls": False}, "in the clear"),
        ({"sasl_token_url": "http://login.invalid/token"}, "https"),
        ({"sasl_token_url": "https://admin:hunter2@login.invalid/token"}, "no user name"),
        ({"sasl_token_url": None}, "needs either"),
        ({"sasl_password": None}, "needs either"),
        ({"sasl_token_file": "token"}, "needs either"),
        ({"sasl_extensions": {"auth": "hunter2"}}, "extension"),
        ({"sasl_extensions": {"pool": "hunter2\x01"}}, "extension"),
        ({"sasl_mechanism": "PLAIN"}, "needs --sasl-mechanism OAUTHBEARER"),
    ],
)
def test_unsafe_or_incomplete_oauth_options_are_refused(change, cause):
    login = {"sasl_username": "admin", "sasl_password": "hunter2", "sasl_token_url": "https://login.invalid/token"}
    with pytest.raises(ConfigError, match=cause) as refusal:
        Broker("127.0.0.1:9", **{"tls": True, "sasl_mechanism": "OAUTHBEARER"} | login | change)
    assert "hunter2" not in str(refusal.value)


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
    assert needed == [
        deployment.broker.topic(n) for n in ("authors", "updates", "alerts", "rejected", "notices", *changelogs)
    ]
    assert "3 partitions and cleanup.policy=compact" in refused.log
    assert "TOPIC_AUTHORIZATION_FAILED: Authorization failed" in refused.log

    deployment.create_platform_topics(*needed)
    groupless = deployment.processor(*options, env=SECRET)
    assert (groupless.process.wait(60), "may not join" in groupless.log) == (2, True)
    assert f"cannot check that {needed[-1]} has cleanup.policy=compact" in groupless.log

    grant(ck.ResourceType.GROUP, group, ck.AclOperation.READ)
    deployment.processor(*options, env=SECRET)
    assert deployment.finals(1)["12"].items() >= {"payload": 7, "lang": "en"}.items()
