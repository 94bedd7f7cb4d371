"""Human texts, repeatable keys, and generated texts that are cached between runs."""

import argparse
import functools
import hashlib
import json
import sys
from pathlib import Path

from blockmark.keys import Key, Keyring
from blockmark.schemes import Block
from blockmark.text.tokenizer import load_tokenizer

MODEL = "openai-community/gpt2"
CACHE = Path(__file__).parent.parent / ".cache" / "benchmarks"
BATCH = 32
# Rows of c4.jsonl. The detector's constants were chosen on "tune" alone, and figures come from "report".
SPLITS = {"tune": range(256), "report": range(500, 1012)}


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="folder of corpora; see docs/figures.md")
    return parser


def rows(data, name):
    with (data / f"{name}.jsonl").open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


@functools.cache
def default_scheme():
    return Block.create()


def keyring(label):
    secret = hashlib.sha256(f"benchmark/{label}".encode()).digest()
    return Keyring([Key.from_secret(secret, load_tokenizer(MODEL).ref, default_scheme())])


def generations(data, split):
    """Marked texts of 200 tokens at temperature 1 and top-k 50. Each batch has its own key."""
    path = CACHE / f"generations-{split}.json"
    if not path.exists():
        from blockmark.generation import Generator, Sampling

        generator = Generator(MODEL, Sampling(max_tokens=200, min_tokens=200), seed=SPLITS[split].start)
        c4 = rows(data, "c4")
        prompts = [generator.encode_prompt(c4[row]["prompt"])[:50] for row in SPLITS[split]]
        made = []
        for first in range(0, len(prompts), BATCH):
            batch = [{"key": f"{split}/{first}", "payload": (first + row) % 64, "tokens": []} for row in range(BATCH)]

            def keep(row, token, _piece, batch=batch):
                if token is not None:
                    batch[row]["tokens"].append(token)

            payloads = [text["payload"] for text in batch]
            generator.generate(prompts[first : first + BATCH], keyring(batch[0]["key"]), payloads, keep)
            made += batch
            print(f"generated {len(made)} of {len(prompts)}", file=sys.stderr)
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(made))
    return json.loads(path.read_text())


def table(header, body):
    """Prints a Markdown table."""
    for row in (header, ["---"] * len(header), *body):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
