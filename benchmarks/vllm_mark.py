"""Reading vLLM's built-in watermark: how often and how fast, beside its own detector."""

import functools
import time

import numpy as np

from benchmarks import corpus, vllm_peer
from benchmarks.chat import ALPHA, found, text_of
from benchmarks.pooling import pooled
from blockmark import Detector
from blockmark.text.tokenizer import load_tokenizer

SETUPS = {"Single key": "vllm", "Dual key": "vllm-dual"}


@functools.cache
def ours(label, setup):
    return Detector(vllm_peer.imported(label, corpus.scheme_of(setup), load_tokenizer(corpus.CHAT_MODEL)), alpha=ALPHA)


def power(data):
    tokenizer, body = load_tokenizer(corpus.CHAT_MODEL), []
    for name, setup in SETUPS.items():
        made = corpus.generations(data, "report", setup)
        for tokens in (32, 56, 80):
            texts = [(one["key"], text_of(one, tokens)) for one in made]
            read = [(key, tokenizer.encode([text])[0].tolist()) for key, text in texts]
            theirs = [vllm_peer.p_value(key, row, corpus.scheme_of(setup)) <= ALPHA for key, row in read]
            own = found(ours(key, setup).detect(text) for key, text in texts)
            body.append([name, tokens, len(made), f"{np.mean(theirs):.3f}", f"{own.mean():.3f}"])
        fives = (made[at : at + 5] for at in range(0, len(made), 8))  # each five share a key
        authors = found(pooled(ours(five[0]["key"], setup), [text_of(one, 20) for one in five]) for five in fives)
        body.append([f"{name}, five posts pooled", 20, len(authors), "", f"{authors.mean():.3f}"])
    corpus.table(["Detected", "Tokens", "Texts", "vLLM's detector", "Blockmark"], body)


def speed(data):
    tokenizer, body = load_tokenizer(corpus.CHAT_MODEL), []
    human = [tokenizer.encode([row["text"]])[0][:200].tolist() for row in corpus.rows(data, "c4")[500:1000]]
    for name, setup in SETUPS.items():
        marked = {}
        for one in corpus.generations(data, "report", setup):
            marked.setdefault(one["key"], []).append(one["tokens"])
        for kind, by_key in (("human", {next(iter(marked)): human}), ("marked", marked)):
            peer, batch, each = np.sum([_seconds(key, setup, rows) for key, rows in by_key.items()], axis=0)
            count = sum(map(len, by_key.values()))
            body.append(
                [f"{name}, {kind}", count, f"{count / peer:,.0f}", f"{peer / batch:.0f}x", f"{peer / each:.0f}x"]
            )
    corpus.table(["From text", "Texts", "vLLM's detector, texts/s", "`detect_batch`", "`detect`, one by one"], body)


def _seconds(key, setup, rows):
    """Returns the CPU seconds of the peer, of one batch, and of a call for each text. Each has run once before."""
    reference = load_tokenizer(corpus.CHAT_MODEL).reference
    theirs, own = vllm_peer.detector(key, corpus.scheme_of(setup)), ours(key, setup)
    texts, seconds = reference.decode_batch(rows), []
    for run in (
        lambda: [theirs.detect(row.ids) for row in reference.encode_batch_fast(texts)],
        lambda: own.detect_batch(texts),
        lambda: list(map(own.detect, texts)),
    ):
        run()
        started = time.process_time()
        run()
        seconds.append(time.process_time() - started)
    return seconds


def main():
    data = corpus.arguments(__doc__).parse_args().data
    power(data)
    speed(data)


if __name__ == "__main__":
    main()
