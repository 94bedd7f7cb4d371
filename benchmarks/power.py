"""Share of marked texts detected under edits, and payload accuracy. For block, also beside the paper's rule."""

import collections
import functools
import itertools
import random

import numpy as np

from benchmarks import corpus
from blockmark import Detector
from blockmark.issued import IdList
from blockmark.schemes.base import Window
from blockmark.schemes.lattice.scorer import LatticeScorer
from blockmark.schemes.lattice.search import listed_payloads
from blockmark.text.reader import reader_for
from blockmark.text.tokenizer import load_tokenizer
from blockmark_eval.edits import MIXED, common_words, crop, edit

HUMAN_ROWS = {"tune": slice(256, 500), "report": slice(1012, None)}


@functools.cache
def detector(key, setup="block", payloads=None, rule="calibrated"):
    return Detector(corpus.keyring(key, setup), payloads=payloads, rule=rule)


def human_passages(data, split, tokenizer):
    texts = [row["prompt"] + row["text"] for row in corpus.rows(data, "c4")[HUMAN_ROWS[split]]]
    passages = [tokenizer.encode([text])[0].tolist() for text in texts]
    return texts, [passage[:200] for passage in passages if len(passage) >= 200]


def conditions(rng, words, openings):
    """Named functions from tokens to tokens. `openings` are human texts of at least 100 tokens."""
    return {
        "Clean": lambda tokens: tokens,
        "First 64 tokens": lambda tokens: tokens[:64],
        "10% substituted": lambda tokens: edit(tokens, rng, words, ["substitute"], 0.1),
        "10% inserted": lambda tokens: edit(tokens, rng, words, ["insert"], 0.1),
        "10% deleted": lambda tokens: edit(tokens, rng, words, ["delete"], 0.1),
        "20% mixed": lambda tokens: edit(tokens, rng, words, MIXED, 0.2),
        "Cropped": lambda tokens: crop(tokens, rng),
        "After 100 human tokens": lambda tokens: rng.choice(openings)[:100] + tokens,
    }


def edited_texts(data, split, setup, repeats=1):
    """For each condition, (generation, edited text) pairs."""
    tokenizer = load_tokenizer(corpus.SETUPS[setup].model)
    texts, passages = human_passages(data, split, tokenizer)
    changes = conditions(random.Random(split), common_words(tokenizer, texts), passages)
    made = corpus.generations(data, split, setup)
    return {
        name: [(one, tokenizer.reference.decode(change(one["tokens"]))) for one in made * repeats]
        for name, change in changes.items()
    }


def evidence(key, payload, texts):
    """Ours, with the id known. A p-value stops at 1, and so could not be loosened to the paper's false-alarm rate."""
    own, tokenizer = corpus.keyring(key).keys[0], load_tokenizer(corpus.MODEL)
    tokens, bounds = reader_for(tokenizer).read_whole(texts)
    scorer = LatticeScorer(own.scheme.schedule(own.secret, tokenizer), 1e6, listed_payloads(64, IdList([payload])))
    return [
        reading.evidence
        for reading in scorer.read_windows([Window.of_tokens(r) for r in np.split(tokens, bounds[1:-1])])
    ]


def matched_threshold(data, split, keys=40):
    """The paper rule's measured false-alarm rate, and the evidence above which ours flags no more than that."""
    tokenizer = load_tokenizer(corpus.MODEL)
    passages = tokenizer.reference.decode_batch(human_passages(data, split, tokenizer)[1])
    paper, ours = [], []
    for number in range(keys):
        key = f"{split}/null/{number}"
        paper += [r.verdict == "watermarked" for r in detector(key, "block", (0,), "paper").detect_batch(passages)]
        ours += evidence(key, 0, passages)
    cut = np.sort(ours)[-1 - sum(paper)]
    return np.mean(paper), cut, np.mean(np.array(ours) > cut), len(ours)


def share(flags):
    return f"{np.mean(flags):.3f}"


def flagged(results):
    return share([result.verdict == "watermarked" for result in results])


def detect_all(pairs, setup):
    """Blind, with one batch for each key."""
    by_key = itertools.groupby(pairs, lambda pair: pair[0]["key"])
    return [result for key, some in by_key for result in detector(key, setup).detect_batch([text for _, text in some])]


def blind_and_issued(rows, setup):
    body, named = [], collections.Counter()
    for name, pairs in rows.items():
        blind = detect_all(pairs, setup)
        listed = [detector(one["key"], setup, tuple(corpus.issued(setup))).detect(text) for one, text in pairs]
        exact = [r.payload == one["payload"] for r, (one, _) in zip(blind, pairs, strict=True) if r.payload is not None]
        named.update(exact)
        ratio = share([result.match_ratio or 0 for result in blind])
        body.append([name, flagged(blind), f"{sum(exact) / len(pairs):.3f}", ratio, flagged(listed)])
    print(f"{len(pairs)} texts a row; {named[False]} of {named.total()} reported payloads were wrong.\n")
    corpus.table(["Text", "Detected", "Exact id reported", "Match ratio", "Detected among 64 issued ids"], body)


def beside_the_paper(rows, data, split):
    paper_rate, cut, our_rate, trials = matched_threshold(data, split)
    body = []
    for name, pairs in rows.items():
        paper = [detector(one["key"], "block", (one["payload"],), "paper").detect(text) for one, text in pairs]
        known = [evidence(one["key"], one["payload"], [text])[0] > cut for one, text in pairs]
        body.append([name, flagged(paper), share(known)])
    print(f"False alarms in {trials} human trials: paper's rule {paper_rate:.3f}, ours {our_rate:.3f}\n")
    corpus.table(["Text, with the id known", "Paper's rule", "Ours"], body)


def main():
    parser = corpus.arguments(__doc__)
    parser.add_argument("--split", choices=HUMAN_ROWS, default="report")
    parser.add_argument("--setup", choices=corpus.SETUPS, default="block")
    options = parser.parse_args()
    rows = edited_texts(options.data, options.split, options.setup)
    blind_and_issued(rows, options.setup)
    if options.setup == "block":
        beside_the_paper(rows, options.data, options.split)


if __name__ == "__main__":
    main()
