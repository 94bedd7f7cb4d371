"""False alarms over (human text, key) trials.

Evidence only grows, so a trial's final p-value is the smallest that any of its blocks showed.
"""

import random

import numpy as np

from benchmarks import corpus
from benchmarks.pooling import pooled
from blockmark import Detector
from blockmark.issued import Issued
from blockmark.text.reader import reader_for
from blockmark.text.tokenizer import load_tokenizer

ALPHAS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
# Well above the shortest text that can be flagged.
SHORTEST = 64


def suites(data):
    """For each kind of text: its token lists, and the number of keys to try at full scale."""
    reader, rng = reader_for(load_tokenizer(corpus.MODEL)), random.Random(0)

    def tokens(texts):
        flat, bounds = reader.read_whole(texts)
        return [row for row in np.split(flat, bounds[1:-1]) if len(row) >= SHORTEST]

    web = corpus.rows(data, "c4")[500:] + corpus.rows(data, "wikitext")
    prose = [row[:250] for row in tokens([row["prompt"] + row["text"] for row in web])]
    posts = [row["text"] for row in corpus.rows(data, "posts")]
    phrases = [np.resize(row[: rng.choice([1, 2, 3, 5, 8, 15, 31, 62])], 400) for row in rng.sample(prose, 200)]
    pasted = [np.tile(row[: rng.choice([50, 124, 200, 248])], rng.randint(10, 15)) for row in rng.sample(prose, 60)]
    languages = [row["text"] for row in rng.sample(corpus.rows(data, "multilingual"), 220)]
    return {
        "Web and Wikipedia prose": (prose, 560),
        "Social posts, ten joined": (tokens(["\n".join(rng.sample(posts, 10)) for _ in range(500)]), 200),
        "One phrase repeated": (phrases, 250),
        "A passage pasted 10 to 15 times": (pasted, 500),
        "Eleven languages": (tokens(languages), 200),
        "Whole novels": (tokens([row["text"] for row in corpus.rows(data, "books")]), 60),
    }


def main():
    parser = corpus.arguments(__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of keys")
    parser.add_argument("--setup", choices=corpus.SETUPS, default="block")
    parser.add_argument("--issued", type=int, nargs="?", const=64, help="with a list of this many ids, 64 by default")
    parser.add_argument("--pooled", action="store_true", help="each text is one author's posts of 25 tokens")
    options = parser.parse_args()
    body, all_p, all_ratios = [], [], []
    listed = corpus.issued(options.setup, options.issued) if options.issued else None
    issued = Issued(listed, corpus.keyring("calibration", options.setup))

    def row(name, p_values, ratios):
        shares = (f"{np.mean(np.array(p_values) <= alpha):.1e}".replace("0.0e+00", "0") for alpha in ALPHAS)
        return [name, f"{len(p_values):,}", *shares, f"{np.mean(ratios):.4f}"]

    for name, (texts, keys) in suites(options.data).items():
        p_values, ratios = [], []
        for number in range(round(keys * options.scale)):
            keyring = corpus.keyring(f"calibration/{name}/{number}", options.setup)
            detector = Detector(keyring, payloads=issued)
            if options.pooled:
                results = [pooled(detector, [text[at : at + 25] for at in range(0, len(text), 25)]) for text in texts]
            else:
                results = detector.detect_batch(texts)
            p_values += [result.p_value for result in results]
            ratios += [result.match_ratio for result in results]
        body.append(row(name, p_values, ratios))
        all_p += p_values
        all_ratios += ratios
    header = ["Human text", "Trials", *(f"Flagged at {alpha:.0e}" for alpha in ALPHAS), "Mean match ratio"]
    corpus.table(header, [*body, row("All", all_p, all_ratios)])


if __name__ == "__main__":
    main()
