import functools
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from blockmark import Block, Detector, Key, Keyring
from blockmark.schemes.block.schedule import Schedule
from blockmark.text.tokenizer import load_tokenizer
from blockmark_stream import demo

# Spinning threads would starve the brokers and servers that share the machine with a model.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCKMARK = str(Path(sys.executable).parent / "blockmark")
# Python's manual: text by people that every machine has.
HUMAN = " ".join(" ".join(topics[name] for name in sorted(topics)).split())

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def make_key(label, tokenizer=GPT2, **parameters):
    scheme = Block(**{"delta": 3.0, "hard": False, "code": demo.bundled()[0].scheme.code} | parameters)
    return Key.from_secret(hashlib.sha256(label.encode()).digest(), load_tokenizer(tokenizer).ref, scheme)


@functools.cache
def plain_words(name):
    """Tokens that are whole words, so that any row of them decodes and encodes to itself."""
    tokenizer = load_tokenizer(name)
    words = [f" {word}" for word in sorted(set(HUMAN.split())) if word.isascii() and word.isalpha()]
    tokens, bounds = tokenizer.encode(words)
    return np.array([tokens[bounds[i]] for i in range(len(words)) if bounds[i + 1] - bounds[i] == 1])


def marked_tokens(key, payload, count=200, agreement=0.92, seed=0):
    """Random words that follow a key's schedule: a mark of known strength, with no model."""
    schedule = Schedule(key.secret, key.scheme.code, load_tokenizer(key.tokenizer.name).size)
    rng, words, tokens = np.random.default_rng(seed), plain_words(key.tokenizer.name), []
    for position in range(count):
        place = position % schedule.length
        side = schedule.bits[payload, place] ^ (rng.random() > agreement)
        tokens.append(int(rng.choice(words[schedule.splits[words] >> place // 31 & 1 == side])))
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
