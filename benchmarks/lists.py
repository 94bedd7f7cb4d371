"""What an issued list of each length costs and gains under weave."""

import itertools
import time

import numpy as np

from benchmarks import corpus
from benchmarks.power import flagged, human_passages, share
from blockmark import Detector
from blockmark.issued import Issued
from blockmark.text.tokenizer import load_tokenizer

LENGTHS = (0, 64, 10_000, 10_001, 1_000_000, 10_000_000)
# Few enough that many texts are near the threshold.
TOKENS = 48


def texts_per_second(detector, texts):
    """The best of five runs, by this process's CPU time."""
    seconds = []
    for _ in range(5):
        start = time.process_time()
        detector.detect_batch(texts)
        seconds.append(time.process_time() - start)
    return f"{len(texts) / min(seconds):,.0f}"


def main():
    parser = corpus.arguments(__doc__)
    parser.add_argument("--setup", choices=["weave", "weave-32"], default="weave")
    options = parser.parse_args()
    setup, tokenizer = options.setup, load_tokenizer(corpus.MODEL)
    made = corpus.generations(options.data, "report", setup)
    human = tokenizer.reference.decode_batch(human_passages(options.data, "report", tokenizer)[1])
    Detector(corpus.keyring("loads the kernels", setup))
    body = []
    for length in LENGTHS:
        listed = np.array(corpus.issued(setup, length)) if length else None
        issued, results, builds = Issued(listed, corpus.keyring("lists", setup)), [], []
        for key, group in itertools.groupby(made, lambda one: one["key"]):
            start = time.process_time()
            detector = Detector(corpus.keyring(key, setup), payloads=issued)
            builds.append(time.process_time() - start)
            marked = [one["tokens"] for one in group]
            results += detector.detect_batch(tokenizer.reference.decode_batch([tokens[:TOKENS] for tokens in marked]))
        named = [result.payload == one["payload"] for result, one in zip(results, made, strict=True)]
        wrong = sum(result.payload is not None for result in results) - sum(named)
        speeds = [texts_per_second(detector, texts) for texts in (human, tokenizer.reference.decode_batch(marked))]
        body.append([f"{length:,}", flagged(results), share(named), wrong, f"{np.median(builds):.2f}", *speeds])
    header = ["Ids listed", "Detected", "Exact id", "Wrong ids", "Seconds a key", "Human texts/s", "Marked texts/s"]
    corpus.table(header, body)
    print(f"{len(made)} texts of {TOKENS} tokens.")


if __name__ == "__main__":
    main()
