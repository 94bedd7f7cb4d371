"""False alarms over (human text, key) trials.

Evidence only grows, so a trial's final p-value is the smallest that any of its blocks showed.
"""

import functools
import random

import msgspec
import numpy as np

from benchmarks import corpus
from benchmarks.pooling import pooled
from blockmark import Detector
from blockmark.issued import Issued
from blockmark.text.reader import reader_for
from blockmark.text.tokenizer import load_tokenizer

ALPHAS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
HEADER = ["Trials", *(f"Flagged at {alpha:.0e}" for alpha in ALPHAS)]


def suites(data, setup):
    """For each kind of text: its token lists, and the number of keys to try at full scale."""
    tokenizer = load_tokenizer(corpus.SETUPS[setup].model)
    reader, rng = reader_for(tokenizer, corpus.scheme_of(setup).form), random.Random(0)
    # Well above the shortest text that can be flagged.
    shortest = 2 * Detector(corpus.keyring("calibration", setup)).shortest

    def tokens(texts):
        flat, bounds = reader.read_whole(texts)
        return [row for row in np.split(flat, bounds[1:-1]) if len(row) >= shortest]

    web = corpus.rows(data, "c4")[500:] + corpus.rows(data, "wikitext")
    prose = [row[:250] for row in tokens([row["prompt"] + row["text"] for row in web])]
    posts = [row["text"] for row in corpus.rows(data, "posts")]
    phrases = [np.resize(row[: rng.choice([1, 2, 3, 5, 8, 15, 31, 62])], 400) for row in rng.sample(prose, 200)]
    pasted = [np.tile(row[: rng.choice([50, 124, 200, 248])], rng.randint(10, 15)) for row in rng.sample(prose, 60)]
    languages = [row["text"] for row in rng.sample(corpus.rows(data, "multilingual"), 220)]
    return {
        "Web and Wikipedia prose": (prose, 560),
        "Social posts": (tokens(rng.sample(posts, 1000)), 200),
        "Social posts, ten joined": (tokens(["\n".join(rng.sample(posts, 10)) for _ in range(500)]), 200),
        "One phrase repeated": (phrases, 250),
        "A passage pasted 10 to 15 times": (pasted, 500),
        "Eleven languages": (tokens(languages), 200),
        "Whole novels": (tokens([row["text"] for row in corpus.rows(data, "books")]), 60),
    }


def shares(p_values):
    flagged = (f"{np.mean(np.array(p_values) <= alpha):.1e}".replace("0.0e+00", "0") for alpha in ALPHAS)
    return [f"{len(p_values):,}", *flagged]


def first_look(options):
    body, all_p, all_ratios = [], [], []
    listed = corpus.issued(options.setup, options.issued) if options.issued else None
    issued = Issued(listed, corpus.keyring("calibration", options.setup))
    for name, (texts, keys) in suites(options.data, options.setup).items():
        p_values, ratios = [], []
        for number in range(round(keys * options.scale)):
            keyring = corpus.keyring(f"calibration/{name}/{options.first_key + number}", options.setup)
            detector = Detector(keyring, payloads=issued)
            if options.pooled:
                results = [pooled(detector, [text[at : at + 25] for at in range(0, len(text), 25)]) for text in texts]
            else:
                results = detector.detect_batch(texts)
            p_values += [result.p_value for result in results]
            ratios += [result.match_ratio or 0 for result in results]
        if p_values:
            body.append([name, *shares(p_values), f"{np.mean(ratios):.4f}"])
        all_p += p_values
        all_ratios += ratios
    corpus.table(
        ["Human text", *HEADER, "Mean match ratio"], [*body, ["All", *shares(all_p), f"{np.mean(all_ratios):.4f}"]]
    )


def second_look(options):
    """On posts and on prose of a chat answer's length, each under many keys."""
    from blockmark.schemes.weave import scorer
    from blockmark.schemes.weave.last_look import LastLook
    from blockmark.second_look.model import load_model

    rng, model = random.Random(0), load_model(corpus.SMALL_CHAT_MODEL)
    model.forecast = functools.cache(model.forecast)  # it does not depend on the key
    posts = [row["text"] for row in corpus.rows(options.data, "posts") if len(row["text"]) >= 100]
    texts = rng.sample(posts, 200) + [row["text"][:600] for row in corpus.rows(options.data, "c4")[500:600]]
    both, alone, given, some = [], [], 0, []
    for number in range(round(3500 * options.scale)):
        keyring = corpus.keyring(f"calibration/second look/{number}", options.setup)
        detector = Detector(keyring, second_look=corpus.SMALL_CHAT_MODEL)
        results = detector.detect_batch(texts)
        both += [result.p_value for result in results]
        given += sum(bool(result.second_look) for result in results)
        some += [detector] * (number % 10 == 0)
    # Nor do a text's bets, whose transforms take most of the rest of the time.
    last_look = functools.lru_cache(1)(lambda bets: LastLook(np.frombuffer(bets, np.float32).reshape(-1, 256)))
    scorer.LastLook = lambda densities: last_look(densities.tobytes())
    for text in texts:
        nothing = msgspec.structs.replace(some[0].first_looks([text])[0], p_value=1.0)
        # Its p-value has been doubled for the two looks, which would hide a fault of that size.
        alone += [detector.look_again(text, nothing).p_value / 2 for detector in some]
    rows = [["Both looks", *shares(both)], ["The second alone, given every text and all of alpha", *shares(alone)]]
    corpus.table(["Look", *HEADER], rows)
    print(f"{given / len(both):.2e} of the texts were given a second look.")


def main():
    parser = corpus.arguments(__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of keys")
    parser.add_argument("--first-key", type=int, default=0, help="a run from a later one has new trials")
    parser.add_argument("--setup", choices=corpus.SETUPS, default="weave")
    parser.add_argument("--issued", type=int, nargs="?", const=64, help="with a list of this many ids, 64 by default")
    parser.add_argument("--pooled", action="store_true", help="each text is one author's posts of 25 tokens")
    parser.add_argument("--second-look", action="store_true")
    options = parser.parse_args()
    (second_look if options.second_look else first_look)(options)


if __name__ == "__main__":
    main()
