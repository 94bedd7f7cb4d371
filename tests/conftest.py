import functools
import hashlib
import json
import os
import shutil
import subprocess
from pydoc_data.topics import topics

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from blockmark import Block, Detector, Key, Keyring
from blockmark.schemes.base import NO_TOKEN
from blockmark.text.tokenizer import load_tokenizer
from blockmark_stream.demo import recordings
from dev.deployment import BLOCKMARK, Api, Deployment, Service
from dev.local_kafka import LocalKafka, compile_policy, free_port
from dev.local_postgres import LocalPostgres, programs_folder

# A model's threads would starve the brokers, servers and other tests that share the machine.
# galois starts Numba's threads, which also resets the number of torch's.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("NUMBA_NUM_THREADS", "1")

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSWORD = "s3cret-for-tests"
# Python's manual: text by people that every machine has.
HUMAN = " ".join(" ".join(topics[name] for name in sorted(topics)).split())

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def make_key(label, tokenizer=GPT2, **parameters):
    scheme = Block(**{"delta": 3.0, "hard": False, "code": recordings.bundled()[0].block.code} | parameters)
    return Key.from_secret(hashlib.sha256(label.encode()).digest(), load_tokenizer(tokenizer).ref, scheme)


@functools.cache
def plain_words(name):
    """Tokens that are whole words, so that any row of them decodes and encodes to itself."""
    tokenizer = load_tokenizer(name)
    words = [f" {word}" for word in sorted(set(HUMAN.split())) if word.isascii() and word.isalpha()]
    tokens, bounds = tokenizer.encode(words)
    return np.array([tokens[bounds[i]] for i in range(len(words)) if bounds[i + 1] - bounds[i] == 1])


def favoured(marker, payload, tokens):
    return np.unpackbits(marker.favoured(payload, len(tokens), tokens[-1] if tokens else NO_TOKEN), bitorder="little")


def marked_tokens(key, payload, count=200, agreement=0.92, seed=0):
    """Random words that follow a key's marker: a mark of known strength, with no model."""
    marker = key.scheme.marker(key.secret, load_tokenizer(key.tokenizer.name))
    rng, words, tokens = np.random.default_rng(seed), plain_words(key.tokenizer.name), []
    for _ in range(count):
        on_target = rng.random() <= agreement
        tokens.append(int(rng.choice(words[favoured(marker, payload, tokens)[words] == on_target])))
    return tokens


def marked_text(key, payload, count=200, **options):
    tokens = marked_tokens(key, payload, count, **options)
    return load_tokenizer(key.tokenizer.name).reference.decode(tokens)


def human_text(number, length=1000):
    return HUMAN[number * length : (number + 1) * length]


def run(*arguments, stdin=None, env=None):
    """Runs the installed command. `records` and `errors` are its JSON Lines."""
    done = subprocess.run([BLOCKMARK, *map(str, arguments)], input=stdin, env=env, capture_output=True, timeout=300)
    done.out, done.err = done.stdout.decode(), done.stderr.decode()
    done.records = [json.loads(line) for line in done.stdout.splitlines() if line.startswith(b"{")]
    done.errors = [json.loads(line) for line in done.stderr.splitlines() if line.startswith(b"{")]
    return done


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def pieces(stream_id, text, size, **extra):
    starts = range(0, len(text), size)
    field = "text" if isinstance(text, str) else "tokens"
    return [
        {"id": stream_id, field: text[at : at + size], "seq": seq, "final": at == starts[-1], **extra}
        for seq, at in enumerate(starts)
    ]


@pytest.fixture(scope="session")
def key():
    return make_key("tests")


@pytest.fixture(scope="session")
def keyring(key):
    return Keyring([key])


@pytest.fixture(scope="session")
def detector(keyring):
    return Detector(keyring)


@pytest.fixture(scope="session")
def keys_file(keyring, tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.json"
    keyring.save(path)
    return path


def skip_or_fail(missing):
    """Skips a test whose service is not installed. Under CI that is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{missing} is not installed; see .ci/run")


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            skip_or_fail(program)


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """One self-signed certificate serves as authority, broker and client."""
    require("openssl")
    folder = tmp_path_factory.mktemp("tls")
    request = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", *request.split(), "-keyout", "key.pem", "-out", "cert.pem"],
        cwd=folder,
        check=True,
        capture_output=True,
    )
    (folder / "both.pem").write_text((folder / "key.pem").read_text() + (folder / "cert.pem").read_text())
    return folder


@pytest.fixture(scope="session")
def kafka(tmp_path_factory, certificates):
    """A real broker. Plain connections may do anything, and SASL users only what they are granted.

    Topics whose names start with "managed" have the limits of a managed service.
    """
    require("java", "mvn")
    folder = tmp_path_factory.mktemp("kafka")
    listeners = {"SSL": free_port(), "SASL_SSL": free_port()}
    login = "org.apache.kafka.common.security"
    plain = f'{login}.plain.PlainLoginModule required user_admin="{PASSWORD}";'
    # Kafka's own validator takes unsigned tokens. The broker logs itself in too, so it needs a subject.
    oauth = f'{login}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="admin";'
    settings = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": certificates / "both.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": certificates / "cert.pem",
        "listener.name.ssl.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512,OAUTHBEARER",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": plain,
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": f"{login}.scram.ScramLoginModule required;",
        "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": oauth,
        "listener.name.sasl_ssl.oauthbearer.connections.max.reauth.ms": 3_600_000,  # hangs up when a token expires
        "message.max.bytes": 1_000_000,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:admin;User:CN=test",
    }
    if shutil.which("javac"):
        settings |= compile_policy(folder)
    users = {"admin": PASSWORD, "guest": PASSWORD}
    with LocalKafka(folder, listeners=listeners, users=users, settings=settings) as broker:
        broker.listeners = {name: f"127.0.0.1:{port}" for name, port in listeners.items()}
        yield broker


@pytest.fixture(scope="session")
def postgres():
    if not programs_folder():
        skip_or_fail("postgresql")
    with LocalPostgres(PASSWORD) as server:
        yield server


@pytest.fixture
def serve(keyring, tmp_path):
    """Starts `blockmark serve` with no broker. Every start of one test shares its state."""
    keyring.save(tmp_path / "keys.json")
    services = []

    def start(*options, token=None):
        command = [BLOCKMARK, "serve", "--keys", tmp_path / "keys.json", "--state", tmp_path / "state", "--port", 0]
        env = {"BLOCKMARK_TOKEN": token} if token else {}
        services.append(Service([*command, *options], tmp_path / f"{len(services)}.log", env))
        return Api(services[-1], token)

    yield start
    for service in services:
        service.kill()


@pytest.fixture
def deployment(kafka, keyring, tmp_path):
    keyring.save(tmp_path / "keys.json")
    with Deployment(kafka, tmp_path / "keys.json", tmp_path) as deployment:
        yield deployment
