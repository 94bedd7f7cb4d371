"""Posts from a real vLLM server, 16 accounts at a time, beside the same prompts under transformers."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import corpus
from blockmark import Detector, Ledger
from blockmark.generation import Generator, Sampling
from dev.local_kafka import wait_until
from dev.local_vllm import LocalVllm

MODEL, TEMPERATURE, TOKENS, AT_ONCE = corpus.SMALL_CHAT_MODEL, 0.7, 56, 16


def from_vllm(folder, prompts):
    def post(number):
        messages = [{"role": "user", "content": prompts[number]}]
        chunks = server.client(str(number)).chat.completions.create(
            model=MODEL, messages=messages, temperature=TEMPERATURE, max_tokens=TOKENS, stream=True
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    marking = ["--keys", folder / "keys.json", "--ledger", folder / "ledger.sqlite"]
    with LocalVllm(folder, MODEL, marking) as server, ThreadPoolExecutor(AT_ONCE) as pool:
        posts = list(pool.map(post, range(len(prompts))))
        wait_until(lambda: server.metric("receipts_unwritten") == 0, "the receipts")
    return posts


def from_transformers(keyring, prompts):
    generator = Generator(MODEL, Sampling(max_tokens=TOKENS, temperature=TEMPERATURE, top_k=0), chat=True)
    rows = [generator.encode_prompt(prompt) for prompt in prompts]
    return [text for at in range(0, len(rows), 32) for text in generator.generate(rows[at : at + 32], keyring)]


def main():
    parser = corpus.arguments(__doc__)
    parser.add_argument("--posts", type=int, default=96)
    options, keyring = parser.parse_args(), corpus.keyring("server", "posts")
    prompts = [row["prompt"] for row in corpus.rows(options.data, "post-prompts")[: options.posts]]
    with tempfile.TemporaryDirectory() as name:
        keyring.save(Path(name) / "keys.json")
        posts = from_vllm(Path(name), prompts)
        with Ledger(Path(name) / "ledger.sqlite") as ledger:
            served = Detector(keyring, ledger=ledger).detect_batch(posts)
    own = Detector(keyring).detect_batch(from_transformers(keyring, prompts))
    found = [sum(result.verdict == "watermarked" for result in results) for results in (served, own)]
    right = [result.account == str(number) for number, result in enumerate(served) if result.account]
    header = ["Posts", "Found: vLLM", "Found: transformers", "Right account", "Wrong account"]
    corpus.table(header, [[len(prompts), *found, right.count(True), right.count(False)]])


if __name__ == "__main__":
    main()
