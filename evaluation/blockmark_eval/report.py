"""Runs an evaluation, and writes its tables and plots."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from blockmark_eval import plots, quality
from blockmark_eval.attacks import Attacker
from blockmark_eval.bench import Bench
from blockmark_eval.methods import Method
from blockmark_eval.shares import Mean, Share, table

UNMARKED = "unmarked"


@dataclass
class Results:
    """By method, then by attack or measure."""

    alpha: float
    detected: dict[str, dict[str, Share]] = field(default_factory=dict)
    exact_id: dict[str, dict[str, Share]] = field(default_factory=dict)
    wrong_ids: dict[str, Share] = field(default_factory=dict)
    false_alarms: dict[str, Share] = field(default_factory=dict)
    quality: dict[str, dict[str, Mean]] = field(default_factory=dict)


@dataclass
class Evaluation:
    bench: Bench
    attacker: Attacker
    human: Sequence[str]
    references: Sequence[str] | None = None
    """What people wrote after each prompt. Without them, marked texts are compared with the unmarked."""
    alpha: float = 1e-6
    null_keys: int = 10
    encoder: str | None = quality.DEFAULT_ENCODER
    on_stage: Callable[[str], None] = lambda _: None

    def run(self, methods: Mapping[str, Method], attacks: Sequence[str]) -> Results:
        results, references = Results(self.alpha), self.references
        for name, method in {UNMARKED: None, **methods}.items():
            self.on_stage(f"{name}: generating")
            samples = self.bench.samples(method)
            texts = [sample.text for sample in samples]
            self.on_stage(f"{name}: quality")
            measures = results.quality[name] = {"Perplexity": quality.perplexity(self.bench, samples)}
            references = references or texts
            if method or self.references:
                measures["BLEU"] = quality.bleu(texts, references)
                if self.encoder:
                    measures["BERTScore"] = quality.bertscore(self.bench, texts, references, self.encoder)
            if method is None:
                continue
            results.detected[name], results.exact_id[name], wrong = {}, {}, []
            for attack in attacks:
                self.on_stage(f"{name}: {attack}")
                outcomes = self.bench.judge(method, samples, self.attacker.apply(attack, texts), self.alpha)
                right = [o.payload == sample.payload for o, sample in zip(outcomes, samples, strict=True)]
                wrong += [not exact for exact, o in zip(right, outcomes, strict=True) if o.payload is not None]
                results.detected[name][attack] = Share.of(outcome.flagged for outcome in outcomes)
                if method.payload_count > 1:
                    results.exact_id[name][attack] = Share.of(right)
            self.on_stage(f"{name}: false alarms")
            results.wrong_ids[name] = Share.of(wrong)
            results.false_alarms[name] = self.bench.false_alarms(method, self.human, self.alpha, self.null_keys)
        return results


def _by_attack(shares: Mapping[str, Mapping[str, Share]]) -> dict[str, dict[str, Share]]:
    attacks = dict.fromkeys(attack for own in shares.values() for attack in own)
    return {attack: {name: own[attack] for name, own in shares.items() if own} for attack in attacks}


def markdown(results: Results) -> str:
    parts = [f"Alpha is {results.alpha:g}. Ranges are 95% confidence intervals.\n"]
    for title, shares in (("Detected", results.detected), ("Exact id reported", results.exact_id)):
        if rows := _by_attack(shares):
            trials = next(iter(next(iter(rows.values())).values())).trials
            header = [f"{title}, of {trials} texts", *next(iter(rows.values()))]
            parts.append(table(header, ([attack, *row.values()] for attack, row in rows.items())))
    errors = (
        [name, f"{alarms.hits:,} of {alarms.trials:,}", alarms, "{:,} of {:,}".format(*results.wrong_ids[name])]
        for name, alarms in results.false_alarms.items()
    )
    parts.append(table(["Method", "Human texts flagged", "False-alarm rate", "Wrong ids"], errors))
    measures = list(dict.fromkeys(measure for own in results.quality.values() for measure in own))
    rows_of_quality = ([name, *(own.get(m, "") for m in measures)] for name, own in results.quality.items())
    return "\n".join([*parts, table(["Method", *measures], rows_of_quality)])


def plot_tradeoff(results: Results, path: Path) -> None:
    """Methods that differ only in their options are joined by a line."""
    panels: dict[str, dict[str, list[plots.Point]]] = {}
    for attack, shares in _by_attack(results.detected).items():
        for name in sorted(shares, key=lambda name: results.quality[name]["Perplexity"]):
            family, _, options = name.partition(" ")
            point = plots.Point(results.quality[name]["Perplexity"].value, shares[name], options.removeprefix("delta="))
            panels.setdefault(attack, {}).setdefault(family, []).append(point)
    plain = results.quality[UNMARKED]["Perplexity"].value
    plots.line_chart(path, panels, f"Perplexity (unmarked: {plain:.1f})", f"Detected at alpha {results.alpha:g}")


def write(results: Results, folder: Path) -> None:
    plots.bar_chart(folder / "detection.png", _by_attack(results.detected), f"Detected at alpha {results.alpha:g}")
    plot_tradeoff(results, folder / "tradeoff.png")
    pictures = "\n![Detection](detection.png)\n\n![Detection against perplexity](tradeoff.png)\n"
    (folder / "report.md").write_text(markdown(results) + pictures, encoding="utf-8")
    (folder / "results.json").write_bytes(msgspec.json.format(msgspec.json.encode(results)))
