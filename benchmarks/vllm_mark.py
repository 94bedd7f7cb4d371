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
        made = corpus.generations(data, "report", setup)
        marked = [one["tokens"] for one in made if one["key"] == made[0]["key"]]
        theirs, own = vllm_peer.detector(made[0]["key"], corpus.scheme_of(setup)), ours(made[0]["key"], setup)
        for kind, rows in (("human", human), ("marked", marked)):
            texts = tokenizer.reference.decode_batch(rows)
            peer = _rate(
                lambda texts=texts, theirs=theirs: [
                    theirs.detect(row.ids) for row in tokenizer.reference.encode_batch_fast(texts)
                ]
            )
            batch = _rate(functools.partial(own.detect_batch, texts))
            each = _rate(lambda texts=texts, own=own: list(map(own.detect, texts)))
            body.append([f"{name}, {kind}", len(rows), f"{peer:,.0f}", f"{batch / peer:.0f}x", f"{each / peer:.0f}x"])
    corpus.table(["From text", "Texts", "vLLM's detector, texts/s", "`detect_batch`", "`detect`, one by one"], body)


def _rate(run):
    """Returns results for each CPU second, after a first run."""
    run()
    started = time.process_time()
    return len(run()) / (time.process_time() - started)


def main():
    data = corpus.arguments(__doc__).parse_args().data
    power(data)
    speed(data)


if __name__ == "__main__":
    main()
