"""Human texts, repeatable keys, and generated texts that are cached between runs."""

import argparse
import functools
import hashlib
import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from blockmark.keys import Key, Keyring
from blockmark.schemes import create_scheme
from blockmark.text.tokenizer import load_tokenizer
from blockmark_eval import shares

MODEL = "openai-community/gpt2"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = Path(__file__).parent.parent / ".cache" / "benchmarks"
BATCH = 32
# First rows of c4.jsonl. Constants were chosen on "tune" alone, and figures come from "report".
SPLITS = {"tune": 0, "report": 500, "speed": 500}


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="folder of corpora; see docs/figures.md")
    return parser


def rows(data, name):
    with (data / f"{name}.jsonl").open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


class Setup(NamedTuple):
    """A scheme, and how its texts are generated, at top-k 50."""

    scheme: str
    parameters: dict
    texts: dict
    model: str = MODEL
    temperature: float = 1.0
    tokens: int = 200
    per_id: int = 1
    """The texts in a row that carry one id."""


SETUPS = {
    "block": Setup("block", {}, {"tune": 128, "report": 256, "speed": BATCH}),
    "weave": Setup("weave", {}, {"tune": 128, "report": 960, "speed": BATCH}),
    "weave-32": Setup("weave", {"payload_bits": 32}, {"report": 480}),
    "weave-chat": Setup("weave", {}, {"report": 200}, CHAT_MODEL, 0.7),
    "weave-posts": Setup("weave", {}, {"report": 980}, tokens=20, per_id=5),
    "codebook": Setup("codebook", {}, {"tune": 64, "report": 400}, temperature=0, tokens=128),
    "codebook-chat": Setup("codebook", {}, {"report": 200}, CHAT_MODEL, 0, 128),
}


@functools.cache
def scheme_of(setup):
    return create_scheme(SETUPS[setup].scheme, **SETUPS[setup].parameters)


def keyring(label, setup="block"):
    secret = hashlib.sha256(f"benchmark/{label}".encode()).digest()
    return Keyring(
        [Key.from_secret(secret, load_tokenizer(SETUPS[setup].model).ref, scheme_of(setup), issuer="benchmark")]
    )


def issued(setup, count=64):
    """A list of ids. The first 64 are those that a setup's texts carry."""
    if setup == "block":
        return range(count)
    return (np.arange(count) * 0x9E3779B1 % scheme_of(setup).payload_count).tolist()


def generator_and_prompts(data, split, setup, quick=True):
    from benchmarks.quick_cpu import quicken
    from blockmark.generation import Generator, Sampling

    settings, start = SETUPS[setup], SPLITS[split]
    chat = settings.model != MODEL
    sampling = Sampling(max_tokens=settings.tokens, min_tokens=settings.tokens, temperature=settings.temperature)
    generator = Generator(settings.model, sampling, chat=chat, seed=start)
    if quick:
        quicken(generator.model)
    sources = (rows(data, "questions") if chat else rows(data, "c4")[start:])[: settings.texts[split]]
    return generator, [generator.encode_prompt(row["prompt"])[: None if chat else 50] for row in sources]


def generations(data, split, setup="block"):
    """Marked texts. Each batch has its own key."""
    path = CACHE / f"{setup}-{split}.json"
    if not path.exists():
        generator, prompts = generator_and_prompts(data, split, setup)
        made, per_id = [], SETUPS[setup].per_id
        size = BATCH // per_id * per_id
        for first in range(0, len(prompts), size):
            some = prompts[first : first + size]
            payloads = [issued(setup)[(first + row) // per_id % 64] for row in range(len(some))]
            batch = [{"key": f"{split}/{first}", "payload": payload, "tokens": []} for payload in payloads]

            def keep(row, token, _piece, batch=batch):
                if token is not None:
                    batch[row]["tokens"].append(token)

            generator.generate(some, keyring(batch[0]["key"], setup), payloads, keep)
            made += batch
            print(f"generated {len(made)} of {len(prompts)}", file=sys.stderr)
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(made))
    return json.loads(path.read_text())


def table(header, body):
    """Prints a Markdown table."""
    print(shares.table(header, body), flush=True)
