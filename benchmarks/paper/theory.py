"""False alarms against the theorems, bit errors, timings and Algorithm 3: Figures 7 and 13, and Table 4."""

import itertools
import random

import numpy as np

from benchmarks import corpus, timing
from benchmarks.paper import published
from benchmarks.paper.rig import ALPHA, CODES, DELTAS, SHIFTS, STRENGTHS
from blockmark import Detector, PaperRule, bounds
from blockmark.codes import build_code
from blockmark.schemes.base import NO_TOKEN
from blockmark.schemes.bias import typical_error
from blockmark.text.reader import reader_for
from blockmark_eval.methods import secret_of
from blockmark_eval.peers import diverse_codewords
from blockmark_eval.plots import Point, line_chart
from blockmark_eval.shares import Share, table

KEYS = 20


def _human_tokens(rig, tokens):
    flat = rig.tokenizer.encode([row["text"] for row in corpus.rows(rig.data, "c4")])[0]
    return flat[-500 * tokens :].reshape(-1, tokens)


def false_alarms(rig):
    body = []
    for (length, name), tokens in itertools.product(CODES.items(), (200, 500)):
        method, texts = rig.method(f"block code={name}"), _human_tokens(rig, tokens)
        keyrings, cells = [method.keyring(f"null/{key}") for key in range(KEYS)], []
        for shifts, theirs in itertools.zip_longest(SHIFTS, published.FALSE_ALARMS.get((length, tokens), ())):
            detectors = (Detector(keyring, payloads=[1], rule=PaperRule(shifts=shifts)) for keyring in keyrings)
            matched = np.array([result.blocks_matched for d in detectors for result in d.detect_batch(texts)])
            chance = bounds.designated_chance(length, method.scheme.code.radius, shifts=shifts)
            one, two = (
                f"{np.mean(matched >= n):.3f} ({bounds.at_least(n, tokens // length, chance):.3f})" for n in (1, 2)
            )
            cells.append(one if theirs is None else f"{one} [{theirs:.3f}]")
        ours = Share.of(
            r.verdict == "watermarked" for k in keyrings for r in Detector(k, alpha=ALPHA).detect_batch(texts)
        )
        body.append([name, tokens, *cells, two, ours.hits])
    header = ["Code", "Tokens", *(f"{s} shifts" for s in SHIFTS), "5 shifts, two blocks", f"Ours, of {ours.trials:,}"]
    return table(header, body)


def bit_errors(rig, folder):
    def measured(own, strength, marked=True):
        method, samples, texts = own.attacked(f"block {strength}", "clean")
        errors = []
        for sample, text in zip(samples, texts if marked else own.human(200), strict=False):
            schedule = method.scheme.schedule(secret_of(sample.seed), own.tokenizer)
            # One block, before a rare difference in tokenising can shift the rest.
            tokens = reader_for(own.tokenizer).read_whole([text])[0][:31]
            errors += list(
                schedule.sides(tokens, NO_TOKEN)[:, 0] != schedule.wanted([sample.payload])[0, : len(tokens)]
            )
        return Share.of(errors)

    rows = {
        "GPT-2": [measured(rig, strength) for strength in STRENGTHS],
        "SmolLM2": [measured(rig.second_model, strength) for strength in STRENGTHS],
        "Human text": [measured(rig, strength, marked=False) for strength in STRENGTHS],
    }
    deltas = [float(strength.removeprefix("delta=")) for strength in DELTAS]
    lines = {name: list(map(Point, deltas, shares, strict=True)) for name, shares in rows.items()}
    line_chart(folder / "bit-errors.png", {"First block of each text": lines}, "Delta", "Bit error rate")
    body = [[name, *(f"{share.value:.3f}" for share in shares)] for name, shares in rows.items()]
    for name, formula in (("Theorem 4, even split", bounds.embedding_error), ("What `keygen` assumes", typical_error)):
        body.append([name, *(f"{formula(delta):.3f}" for delta in (*deltas, 30))])
    return table(["Bit error rate", *STRENGTHS], body)


def timings(rig):
    body = []
    for tokens, (length, name) in itertools.product((200, 500), CODES.items()):
        keyring, texts = rig.method(f"block code={name}").keyring("timing"), rig.human(tokens, 300)
        detectors = [*(Detector(keyring, payloads=[1], rule=PaperRule(shifts=s)) for s in SHIFTS), Detector(keyring)]
        costs = [timing.seconds(lambda d=d, texts=texts: list(map(d.detect, texts))) / len(texts) for d in detectors]
        body.append(
            [tokens, length, *(f"{cost * 1e3:.2f}" for cost in costs), f"{published.SECONDS[length, tokens] * 1e3:.0f}"]
        )
    return table(["Tokens", "Code length", *(f"{s} shifts" for s in SHIFTS), "Ours", "The paper, 5 shifts"], body)


def algorithm_3():
    code, rng = build_code(CODES[31]), random.Random(0)
    plain = code.encode([rng.randrange(1, 64) for _ in range(10_000)])
    body = [
        [name, f"{words.sum(axis=1).mean():.2f}", f"{(words[1:] != words[:-1]).sum(axis=1).mean():.2f}"]
        for name, words in (("Algorithm 3", diverse_codewords(code, 10_000, rng)), ("Any non-zero codeword", plain))
    ]
    return table(["10,000 codewords", "Mean weight", "Mean distance to the next"], body)
