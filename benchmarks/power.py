"""Share of marked texts detected under edits, payload accuracy, and the comparison with the paper's rule."""

import collections
import functools
import random

import numpy as np

from benchmarks import corpus, edits
from blockmark import Detector
from blockmark.text.tokenizer import load_tokenizer

HUMAN_ROWS = {"tune": slice(256, 500), "report": slice(1012, None)}


@functools.cache
def detector(key, payload=None, rule="calibrated"):
    return Detector(corpus.keyring(key), payloads=None if payload is None else [payload], rule=rule)


def human_passages(data, split, tokenizer):
    texts = [row["prompt"] + row["text"] for row in corpus.rows(data, "c4")[HUMAN_ROWS[split]]]
    passages = [tokenizer.encode([text])[0].tolist() for text in texts]
    return texts, [passage[:200] for passage in passages if len(passage) >= 200]


def edited_texts(data, split, repeats):
    """For each condition, (generation, edited text) pairs."""
    tokenizer = load_tokenizer(corpus.MODEL)
    texts, passages = human_passages(data, split, tokenizer)
    conditions = edits.conditions(random.Random(split), edits.common_words(tokenizer, texts), passages)
    made = corpus.generations(data, split)
    return {
        name: [(one, tokenizer.reference.decode(change(one["tokens"]))) for one in made * repeats]
        for name, change in conditions.items()
    }


def matched_threshold(data, split, keys=40):
    """The paper rule's measured false-alarm rate, and the p-value at which ours flags no more than that."""
    _, passages = human_passages(data, split, load_tokenizer(corpus.MODEL))
    paper, ours = [], []
    for number in range(keys):
        key = f"{split}/null/{number}"
        paper += [r.verdict == "watermarked" for r in detector(key, 0, "paper").detect_batch(passages)]
        ours += [r.p_value for r in detector(key, 0).detect_batch(passages)]
    # p-values stop at 1, so ours may be unable to raise as many false alarms as the paper's rule.
    cut = np.sort(ours)[sum(paper)]
    return np.mean(paper), cut, np.mean(np.array(ours) < cut), len(ours)


def main():
    parser = corpus.arguments(__doc__)
    parser.add_argument("--split", choices=corpus.SPLITS, default="report")
    options = parser.parse_args()
    paper_rate, cut, our_rate, trials = matched_threshold(options.data, options.split)
    body, named = [], collections.Counter()
    for name, pairs in edited_texts(options.data, options.split, 1).items():
        blind = [detector(one["key"]).detect(text) for one, text in pairs]
        paper = [detector(one["key"], one["payload"], "paper").detect(text) for one, text in pairs]
        known = [detector(one["key"], one["payload"]).detect(text) for one, text in pairs]
        named.update(
            r.payload == one["payload"] for r, (one, _) in zip(blind, pairs, strict=True) if r.payload is not None
        )
        columns = (
            [r.verdict == "watermarked" for r in blind],
            [r.payload is not None for r in blind],
            [r.match_ratio for r in blind],
            [r.verdict == "watermarked" for r in paper],
            [r.p_value < cut for r in known],
        )
        body.append([name, *(f"{np.mean(column):.3f}" for column in columns)])
    print(f"{len(pairs)} texts a row; {named[False]} of {named.total()} reported payloads were wrong.")
    print(
        f"False alarms in {trials} human trials: paper's rule {paper_rate:.3f}, ours at p < {cut:g}: {our_rate:.3f}\n"
    )
    header = ["Text", "Detected", "Id reported", "Match ratio", "Paper's rule, id known", "Ours, id known"]
    corpus.table(header, body)


if __name__ == "__main__":
    main()
