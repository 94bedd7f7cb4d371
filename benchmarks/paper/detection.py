"""Detection under the paper's attacks: its Figures 2 to 5, 8 to 12 and 14 to 17, and their tables."""

import csv
import dataclasses
import difflib

import numpy as np

from benchmarks.paper import published
from benchmarks.paper.rig import BATCH, CODES, DELTAS, SHIFTS, STRENGTHS
from blockmark_eval.plots import Point, line_chart
from blockmark_eval.shares import Share, table

SYNONYMS = [f"synonym-{kind}:{share}" for kind in ("same", "shorter", "longer") for share in (0.05, 0.1)]
ATTACKS = ["clean", *SYNONYMS, "synonym-mixed:0.2"]
MAIN = ["synonym-same:0.1", "synonym-shorter:0.1", "synonym-longer:0.1", "synonym-mixed:0.2"]
OURS = "ours"


def measure(rig, name, attack, tokens):
    """By detector: the paper's rule as (shifts, threshold), and ours."""
    attack = f"first:{tokens}+{attack}"
    matches = rig.matches(name, attack)
    cell = {(shifts, needed): Share.of(n >= needed for n in matches[shifts]) for shifts in SHIFTS for needed in (1, 2)}
    return cell | {OURS: rig.detected(name, attack)}


def grid(rig):
    """By (model, prompts, code length, strength, tokens, attack)."""
    cells = {}
    few = dataclasses.replace(rig, texts=BATCH)
    short = dataclasses.replace(few, tokens=200)
    for own in (rig, dataclasses.replace(few, source="wikitext"), rig.second_model):
        for strength in STRENGTHS:
            place = (own.model.split("/")[1], own.source, 31, strength)
            for tokens in {200, own.tokens}:
                cells |= {(*place, tokens, a): measure(own, f"block {strength}", a, tokens) for a in ATTACKS}
    cells |= {
        ("gpt2", "c4", 31, s, 200, "paraphrase"): measure(few, f"block {s}", "paraphrase", 200) for s in STRENGTHS
    }
    for length in (15, 63):
        for strength in DELTAS:
            name = f"block {strength} code={CODES[length]}"
            cells |= {("gpt2", "c4", length, strength, 200, a): measure(short, name, a, 200) for a in ATTACKS}
    return cells


def write_grid(cells, path):
    with path.open("w", newline="") as file:
        writer, detectors = csv.writer(file, lineterminator="\n"), list(next(iter(cells.values())))
        names = [d if d == OURS else f"shifts {d[0]} threshold {d[1]}" for d in detectors]
        writer.writerow(["model", "prompts", "code length", "strength", "tokens", "attack", "texts", *names])
        for place, cell in cells.items():
            writer.writerow([*place, cell[OURS].trials, *(f"{cell[detector].value:.2f}" for detector in detectors)])


def against_delta(share_at):
    return [Point(float(strength.removeprefix("delta=")), share_at(strength)) for strength in DELTAS]


def draw(cells, folder):
    def lines(model, source, tokens, attack):
        detectors = {f"Paper's rule, {shifts} shifts": (shifts, 1) for shifts in SHIFTS}
        detectors |= {"5 shifts, two blocks": (5, 2), "Ours, blind, 1e-6": OURS}
        return {
            name: against_delta(lambda strength, d=d: cells[model, source, 31, strength, tokens, attack][d])
            for name, d in detectors.items()
        }

    sets = [("gpt2", "c4", 200), ("gpt2", "c4", 500), ("gpt2", "wikitext", 200), ("SmolLM2-135M-Instruct", "c4", 200)]
    panels = {f"{m.split('-')[0]}, {s}, {t}: {a}": lines(m, s, t, a) for m, s, t in sets for a in MAIN}
    line_chart(folder / "attacks.png", panels, "Delta", "Detected", 4)
    panels = {
        f"{attack}: {name}": {
            code: against_delta(lambda s, n=length, a=attack, d=detector: cells["gpt2", "c4", n, s, 200, a][d])
            for length, code in CODES.items()
        }
        for name, detector in (("paper's rule", (5, 1)), ("ours", OURS))
        for attack in MAIN[:3]
    }
    line_chart(folder / "lengths.png", panels, "Delta", "Detected")


def beside_the_paper(cells):
    body = []
    for attack in dict.fromkeys(attack for attack, _ in published.DETECTED):
        row = [cells["gpt2", "c4", 31, strength, 200, attack] for strength in STRENGTHS]
        for shifts in (0, 5):
            if theirs := published.DETECTED.get((attack, shifts)):
                both = [f"{cell[shifts, 1].value:.2f} [{their:.2f}]" for cell, their in zip(row, theirs, strict=False)]
                body.append([attack, f"Paper's, {shifts} shifts", *both, f"{row[-1][shifts, 1].value:.2f}"])
        body.append([attack, "Ours", *(f"{cell[OURS].value:.2f}" for cell in row)])
    return table(["Attack", "Rule", *STRENGTHS], body)


def severity(rig):
    """What the attacks really change, since a text may lack words with a fitting synonym."""
    few, body = dataclasses.replace(rig, texts=BATCH), []
    before = [rig.tokenizer.encode([text])[0].tolist() for text in few.attacked("block delta=3", "first:200")[2]]
    for attack in (*MAIN, "paraphrase"):
        after = [rig.tokenizer.encode([t])[0].tolist() for t in few.attacked("block delta=3", f"first:200+{attack}")[2]]
        pairs = list(zip(before, after, strict=True))
        kept = [
            sum(b.size for b in difflib.SequenceMatcher(None, *pair, False).get_matching_blocks()) for pair in pairs
        ]
        growth = np.mean([len(new) - len(old) for old, new in pairs])
        body.append([attack, f"{np.mean(list(map(len, before))) - np.mean(kept):.0f}", f"{growth:+.0f}"])
    return table(["Attack on 200 tokens", "Tokens lost or changed", "Change in length"], body)


def baselines(rig):
    short, body = dataclasses.replace(rig, tokens=200, texts=BATCH), []
    for name, own in (("rs-segments", short), ("any-codeword", rig)):
        shares = [own.detected(f"{name} {strength}", f"first:200+{MAIN[2]}").value for strength in DELTAS]
        exact = own.exact(f"{name} delta=3", f"first:200+{MAIN[2]}")
        alarms = own.bench.false_alarms(own.method(name), rig.human(200, 500), 1e-6, 4)
        body.append([name, *(f"{share:.2f}" for share in shares), f"{exact.value:.2f}", alarms])
    return table([f"Baseline, {MAIN[2]}", *DELTAS, "Right id at delta 3", "False alarms in 2,000"], body)
