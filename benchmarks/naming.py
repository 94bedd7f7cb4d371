"""Three cases in which a detector is tempted to name a wrong id, and how well a passage is located."""

import random

import numpy as np

from benchmarks import corpus
from benchmarks.power import detector
from blockmark import Detector
from blockmark.text.tokenizer import load_tokenizer

TRIALS = 2000


def overlap(spans, start, end):
    shared = sum(max(min(end, stop) - max(start, begin), 0) for begin, stop in spans)
    return shared / (end - start + sum(stop - begin for begin, stop in spans) - shared)


def main():
    parser = corpus.arguments(__doc__)
    parser.add_argument("--split", choices=corpus.SPLITS, default="report")
    parser.add_argument("--setup", choices=corpus.SETUPS, default="weave")
    options = parser.parse_args()
    setup, rng, tokenizer = options.setup, random.Random(options.split), load_tokenizer(corpus.MODEL)
    made, decode = corpus.generations(options.data, options.split, setup), tokenizer.reference.decode
    novel = tokenizer.encode([corpus.rows(options.data, "books")[options.split == "report"]["text"]])[0].tolist()
    count, overlaps = corpus.scheme_of(setup).payload_count, []

    def unlisted(one):
        # Near misses are the danger, and the more ids are listed, the nearer the nearest is.
        others = set(rng.sample(range(count), min(count, rng.choice([64, 5000])))) - {one["payload"]}
        return Detector(corpus.keyring(one["key"], setup), payloads=others).detect(decode(one["tokens"])), set()

    def joined(one):
        other = rng.choice([text for text in made if text["key"] == one["key"] and text is not one])
        text = decode(one["tokens"][: rng.randint(30, 200)] + other["tokens"][: rng.randint(30, 200)])
        return detector(one["key"], setup).detect(text), {one["payload"], other["payload"]}

    def diluted(one):
        at, split = rng.randrange(len(novel) - 5000), rng.randrange(5000)
        before, passage = decode(novel[at : at + split]), decode(one["tokens"])
        result = detector(one["key"], setup).detect(before + passage + decode(novel[at + split : at + 5000]))
        overlaps.append(overlap(result.spans, len(before), len(before) + len(passage)))
        return result, {one["payload"]}

    cases = {
        "The true id is not among those issued": unlisted,
        "Two texts of 30 to 200 tokens, with different ids, joined": joined,
        "200 marked tokens within 5,000 of a novel": diluted,
    }
    body = []
    for name, case in cases.items():
        outcomes = [case(made[trial % len(made)]) for trial in range(TRIALS)]
        named = [result.payload in right for result, right in outcomes if result.payload is not None]
        detected = np.mean([result.verdict == "watermarked" for result, _ in outcomes])
        body.append([name, f"{TRIALS:,}", f"{detected:.3f}", f"{len(named):,}", named.count(False)])
    corpus.table(["Case", "Trials", "Detected", "Ids named", "Wrong"], body)
    print(f"Median overlap of the spans with the passage (intersection over union): {np.median(overlaps):.2f}")


if __name__ == "__main__":
    main()
