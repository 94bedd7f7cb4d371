"""Evidence pooled by author: detection from short posts, and false alarms on human authors."""

import random

import numpy as np

from benchmarks import corpus
from benchmarks.power import detector, flagged
from blockmark import Detector
from blockmark.text.tokenizer import load_tokenizer


def pooled(detector, posts):
    states = {}
    return [detector.pool(states, post) for post in posts][-1]


def main():
    parser = corpus.arguments(__doc__)
    parser.add_argument("--authors", type=int, default=100_000, help="human authors of ten posts each")
    options = parser.parse_args()
    rng, decode = random.Random(0), load_tokenizer(corpus.MODEL).reference.decode
    human = [row["text"] for row in corpus.rows(options.data, "posts")]
    made, body = corpus.generations(options.data, "report", "weave"), []
    for name, history in (("Five 20-token posts", 0), ("The same after 500 human posts", 500)):
        # Each text's five posts are parts of it that do not touch.
        authors = [
            [*rng.sample(human, history), *(decode(one["tokens"][at : at + 20]) for at in range(0, 200, 40))]
            for one in made
        ]
        results = [pooled(detector(one["key"], "weave"), posts) for one, posts in zip(made, authors, strict=True)]
        named = [r.payload == one["payload"] for r, one in zip(results, made, strict=True) if r.payload is not None]
        body.append([name, len(made), flagged(results), named.count(True), named.count(False)])
    corpus.table(["Author", "Authors", "Detected", "Right ids", "Wrong ids"], body)
    p_values = []
    for number in range(options.authors):
        if number % 100 == 0:
            null = Detector(corpus.keyring(f"pooling/{number}", "weave"))
        signature = f" -- {rng.choice(human)}" * (number % 2)
        p_values.append(pooled(null, [post + signature for post in rng.sample(human, 10)]).p_value)
    alphas = (1e-2, 1e-3, 1e-4)
    shares = [f"{np.mean(np.array(p_values) <= alpha):.1e}" for alpha in alphas]
    corpus.table(
        ["Human authors, half with a signature", *(f"Flagged at {a:.0e}" for a in alphas)],
        [[f"{len(p_values):,}", *shares]],
    )


if __name__ == "__main__":
    main()
