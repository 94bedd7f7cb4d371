"""Evidence pooled by author: detection from short posts, and false alarms on human authors."""

import random

import numpy as np

from benchmarks import corpus
from benchmarks.power import detector, flagged
from blockmark import Detector
from blockmark.text.tokenizer import load_tokenizer


def pooled(detector, posts):
    state = b""
    for post in posts:
        result, state = detector.pool(state, post)
    return result


def main():
    parser = corpus.arguments(__doc__)
    parser.add_argument("--authors", type=int, default=100_000, help="human authors of ten posts each")
    options = parser.parse_args()
    rng, decode = random.Random(0), load_tokenizer(corpus.MODEL).reference.decode
    human = [row["text"] for row in corpus.rows(options.data, "posts")]
    made, body = corpus.generations(options.data, "report", "weave"), []
    # An author's posts either are the starts of five texts, or are parts of one text that do not touch.
    starts = [
        ((five[0]["key"], None), [decode(one["tokens"][:20]) for one in five])
        for five in (made[at : at + 5] for at in range(0, len(made), 5))
        if five[0]["key"] == five[-1]["key"]
    ]
    sliced = [
        ((one["key"], one["payload"]), [decode(one["tokens"][at : at + 20]) for at in range(0, 200, 40)])
        for one in made
    ]
    for name, authors, history in (
        ("Five 20-token posts", starts, 0),
        ("The same after 500 human posts", starts, 500),
        ("Five 20-token parts of one text", sliced, 0),
    ):
        results = [pooled(detector(key, "weave"), [*rng.sample(human, history), *posts]) for (key, _), posts in authors]
        named = [r.payload == sent for r, ((_, sent), _) in zip(results, authors, strict=True) if r.payload is not None]
        # Five starts have five ids, so any that is named counts as wrong.
        body.append([name, len(results), flagged(results), named.count(True), named.count(False)])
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
