"""Human texts, repeatable keys, and generated texts that are cached between runs."""

import argparse
import functools
import hashlib
import itertools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from blockmark.keys import Key, Keyring
from blockmark.schemes import Block, Codebook, Scheme, Vllm, Weave, Weave1, has_marker
from blockmark.text.tokenizer import load_tokenizer
from blockmark_eval import shares

MODEL = "openai-community/gpt2"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = Path(__file__).parent.parent / ".cache" / "benchmarks"
BATCH = 32
# First rows of c4.jsonl. Constants were chosen on "tune" alone, and figures come from "report".
SPLITS = {"tune": 0, "report": 500}


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="folder of corpora; see docs/figures.md")
    return parser


def rows(data, name):
    with (data / f"{name}.jsonl").open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


class Setup(NamedTuple):
    """A scheme, and how its texts are generated, at top-k 50."""

    create_scheme: Callable[[], Scheme] | None
    """None for vLLM's own mark at its strongest, as the peer."""
    texts: dict
    model: str = MODEL
    temperature: float = 1.0
    tokens: int = 200
    prompts: str = "c4"
    ends_naturally: bool = False


def _chat(scheme, prompts, texts, tokens):
    return Setup(scheme, {"report": texts}, CHAT_MODEL, 0.7, tokens, prompts=prompts, ends_naturally=True)


SETUPS = {
    "block": Setup(Block.create, {"tune": 128, "report": 256}),
    "weave": Setup(Weave.create, {"tune": 128, "report": 960}),
    "weave-32": Setup(functools.partial(Weave.create, payload_bits=32), {"report": 480}),
    "posts": _chat(Weave.create, "post-prompts", 384, 80),
    "posts-block": _chat(Block.create, "post-prompts", 32, 80),
    "posts-vllm": _chat(None, "post-prompts", 384, 56),
    "answers": _chat(Weave.create, "questions", 200, 400),
    "answers-1": _chat(Weave1.create, "questions", 200, 400),
    "answers-vllm": _chat(None, "questions", 200, 140),
    "vllm": _chat(Vllm.create, "post-prompts", 256, 80),
    "vllm-dual": _chat(functools.partial(Vllm.create, dual_alpha=0.1), "post-prompts", 256, 80),
    "codebook": Setup(Codebook.create, {"tune": 64, "report": 400}, temperature=0, tokens=128),
    "codebook-chat": Setup(Codebook.create, {"report": 200}, SMALL_CHAT_MODEL, 0, 128, prompts="questions"),
}


@functools.cache
def scheme_of(setup):
    create = SETUPS[setup].create_scheme
    return create and create()


def keyring(label, setup="block"):
    secret, settings = hashlib.sha256(f"benchmark/{label}".encode()).digest(), SETUPS[setup]
    return Keyring([Key.from_secret(secret, load_tokenizer(settings.model).ref, scheme_of(setup), issuer="benchmark")])


def issued(setup, count=64):
    """A list of ids. The first 64 are those that a setup's texts carry."""
    scheme = scheme_of(setup)
    if scheme is None or isinstance(scheme, Block):
        return range(count)
    return (np.arange(count) * 0x9E3779B1 % scheme.payload_count).tolist()


def generator_and_prompts(data, split, setup, quick=True):
    from benchmarks.quick_cpu import quicken
    from blockmark.generation import Generator, Sampling

    settings, start = SETUPS[setup], SPLITS[split]
    chat, fewest = settings.model != MODEL, 0 if settings.ends_naturally else settings.tokens
    sampling = Sampling(max_tokens=settings.tokens, min_tokens=fewest, temperature=settings.temperature)
    generator = Generator(settings.model, sampling, chat=chat, seed=start)
    if quick:
        quicken(generator.model)
    sources = itertools.cycle(rows(data, settings.prompts)[0 if chat else start :])
    prompts = [row["prompt"] for row in itertools.islice(sources, settings.texts[split])]
    return generator, [generator.encode_prompt(prompt)[: None if chat else 50] for prompt in prompts]


def generations(data, split, setup="block"):
    """Marked texts. Each batch has its own key."""
    path = CACHE / f"{setup}-{split}.json"
    if not path.exists():
        generator, prompts = generator_and_prompts(data, split, setup)
        made = []
        # 200 questions then have eight keys.
        size = 25 if SETUPS[setup].prompts == "questions" else BATCH
        for first in range(0, len(prompts), size):
            some = prompts[first : first + size]
            payloads = [issued(setup)[(first + row) % 64] for row in range(len(some))]
            made += generate(generator, some, setup, f"{split}/{first}", payloads)
            print(f"generated {len(made)} of {len(prompts)}", file=sys.stderr)
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(made))
    return json.loads(path.read_text())


def generate(generator, prompts, setup, key, payloads):
    batch = [{"key": key, "payload": payload, "tokens": []} for payload in payloads]

    def keep(row, token, _piece):
        if token is not None:
            batch[row]["tokens"].append(token)

    scheme = scheme_of(setup)
    if has_marker(scheme):
        generator.generate(prompts, keyring(key, setup), payloads, keep)
    else:
        from benchmarks import vllm_peer

        marker = vllm_peer.Marker(key, generator.sampling, scheme or vllm_peer.DEFAULT, from_the_start=not scheme)
        generator.run(prompts, {"logits_processor": [marker]}, keep)
    return batch


def table(header, body):
    """Prints a Markdown table."""
    print(shares.table(header, body), flush=True)
