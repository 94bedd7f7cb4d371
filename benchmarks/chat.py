"""A chat model's posts and answers, with natural endings: beside vLLM's own mark, copied, pasted, and named."""

import functools
import itertools
import json
import random

import numpy as np

from benchmarks import corpus
from benchmarks.copies import COPIES, as_html
from benchmarks.pooling import pooled
from blockmark import Detector
from blockmark.text.tokenizer import load_tokenizer

ALPHA = 1e-6
LENGTHS = (("posts", 32), ("posts", 56), ("answers", 140))
POST_CHARACTERS, PASTED_WORDS, OPENING_TOKENS, SAMPLES = 280, 25, 8, 16


@functools.cache
def detector(key, setup, second_look=None):
    return Detector(corpus.keyring(key, setup), alpha=ALPHA, second_look=second_look)


def text_of(one, tokens=None):
    return load_tokenizer(corpus.CHAT_MODEL).reference.decode(one["tokens"][:tokens])


def results(made, setup, change, second_look=None):
    return [detector(one["key"], setup, second_look).detect(change(one)) for one in made]


def found(some):
    return np.array([result.verdict == "watermarked" for result in some])


def beside_vllm(data):
    from benchmarks import vllm_peer

    tokenizer, body = load_tokenizer(corpus.CHAT_MODEL), []
    for kind, tokens in LENGTHS:
        ours, theirs = (corpus.generations(data, "report", setup) for setup in (kind, f"{kind}-vllm"))
        start = functools.partial(text_of, tokens=tokens)
        peer = [vllm_peer.p_value(one["key"], tokenizer.encode([start(one)])[0].tolist()) <= ALPHA for one in theirs]
        first, both = (found(results(ours, kind, start, model)) for model in (None, corpus.SMALL_CHAT_MODEL))
        body.append(
            [f"{kind.title()}, {tokens} tokens", len(ours), *(f"{np.mean(f):.3f}" for f in (peer, first, both))]
        )
    corpus.table(["Detected", "Texts", "vLLM's own mark", "First look", "Both looks"], body)


def copied(data):
    columns = []
    for kind in ("posts", "answers"):
        made = corpus.generations(data, "report", kind)
        clean = found(results(made, kind, lambda one: text_of(one)[:POST_CHARACTERS]))
        copies = (
            found(results(made, kind, lambda one, copy=copy: copy(text_of(one)[:POST_CHARACTERS])))
            for copy in COPIES.values()
        )
        columns.append([f"{clean.sum()} of {len(made)}", *(f"{flags[clean].mean():.3f}" for flags in copies)])
    header = [f"Share kept of the clean detections, {POST_CHARACTERS} characters", "Posts", "Answers"]
    corpus.table(header, zip(["Clean", *COPIES], *columns, strict=True))


def block_in_html(data):
    made = corpus.generations(data, "report", "posts-block")
    plain, in_html = (
        found(results(made, "posts-block", change)) for change in (text_of, lambda o: as_html(text_of(o)))
    )
    print(f"Of {len(made)} posts under a block key, {plain.sum()} are found as they are and {in_html.sum()} in HTML.\n")


def pasted(data):
    openings = [" ".join(row["text"].split()[:PASTED_WORDS]) for row in corpus.rows(data, "c4")[1000:]]
    body = []
    for kind in ("posts", "answers"):
        pairs = list(zip(corpus.generations(data, "report", kind), openings, strict=False))
        after = [(opening, detector(one["key"], kind).detect(f"{opening} {text_of(one)}")) for one, opening in pairs]
        covers = [result.spans[0][0] <= len(opening) / 2 for opening, result in after if result.spans]
        alone = found(results([one for one, _ in pairs], kind, text_of))
        body.append(
            [kind.title(), f"{alone.mean():.3f}", f"{len(covers) / len(pairs):.3f}", f"{sum(covers)} of {len(covers)}"]
        )
    corpus.table(["Text", "Detected alone", f"After {PASTED_WORDS} human words", "Span covers half of those"], body)


def naming(data):
    body = []
    for name, setup in (("Format 1", "answers-1"), ("Format 2", "answers")):
        made, ends, wrong = corpus.generations(data, "report", setup), [], 0
        for one in made:
            lengths = [*range(10, len(one["tokens"]), 10), len(one["tokens"])]
            named = [r.payload for r in detector(one["key"], setup).detect_batch(text_of(one, n) for n in lengths)]
            wrong += sum(payload not in (None, one["payload"]) for payload in named)
            ends.append(
                (lengths[named.index(one["payload"])], True) if one["payload"] in named else (lengths[-1], False)
            )
        whole = results(made, setup, text_of)
        at_140 = found(results(made, setup, functools.partial(text_of, tokens=140))).mean()
        shares = (at_140, found(whole).mean(), np.mean([result.payload is not None for result in whole]))
        body.append(
            [name, *(f"{share:.3f}" for share in shares), *(tokens_to_name(ends, q) for q in (0.25, 0.5)), wrong]
        )
    header = ["Answers", "Detected at 140 tokens", "Whole", "Id named", "Tokens to name a quarter", "Half", "Wrong ids"]
    corpus.table(header, body)


def tokens_to_name(ends, share):
    """By Kaplan and Meier's estimate, since an answer may end before it is named."""
    unnamed = 1.0
    for done, (tokens, named) in enumerate(sorted(ends, key=lambda end: (end[0], not end[1]))):
        unnamed *= 1 - named / (len(ends) - done)
        if unnamed <= 1 - share:
            return tokens
    return "never"


def authors(data):
    made, flagged = corpus.generations(data, "report", "posts"), []
    rng = random.Random(0)
    for key, own in itertools.groupby(made, lambda one: one["key"]):
        posts = [text_of(one, 20) for one in own]
        flagged += [pooled(detector(key, "posts"), rng.sample(posts, 5)) for _ in range(200)]
    by_key = found(flagged).reshape(-1, 200)
    print(f"Of {by_key.size} authors with five 20-token posts, drawn from {len(made)}, {by_key.mean():.3f} are found.")
    print(f"Under the keys that the pools' constants were not chosen on, {by_key[1::2].mean():.3f} are.\n")


def variety(data):
    path = corpus.CACHE / "variety.json"
    if not path.exists():
        from blockmark.generation import Sampling

        generator, prompts = corpus.generator_and_prompts(data, "report", "posts")
        generator.sampling, counts = Sampling(max_tokens=OPENING_TOKENS, temperature=0.7), []
        for number, prompt in enumerate(prompts[:192:23][:8]):
            keyrings = None, corpus.keyring(f"variety/{number}", "posts")
            counts.append([len(set(generator.generate([prompt] * SAMPLES, keyring, [7]))) for keyring in keyrings])
        path.write_text(json.dumps(counts))
    counts = np.array(json.loads(path.read_text()))
    rows = ([name, *own, f"{own.mean():.1f}"] for name, own in zip(("Unmarked", "Marked"), counts.T, strict=True))
    corpus.table(
        [f"Distinct first {OPENING_TOKENS} tokens in {SAMPLES} samples", *range(1, len(counts) + 1), "Mean"], rows
    )


PARTS = {part.__name__: part for part in (beside_vllm, copied, block_in_html, pasted, naming, authors, variety)}


def main():
    parser = corpus.arguments(__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    options = parser.parse_args()
    for name in options.only or PARTS:
        PARTS[name](options.data)


if __name__ == "__main__":
    main()
