"""Text quality (the paper's Table 3), and detection against perplexity beside KGW and SynthID."""

import dataclasses

from benchmarks.paper import published
from benchmarks.paper.rig import ALPHA, BATCH, DELTAS, STRENGTHS
from blockmark_eval import quality, report
from blockmark_eval.shares import Share, table

METHODS = [
    *(f"block {strength}" for strength in DELTAS),
    "codebook delta=3",
    "codebook delta=6",
    "weave",
    "weave payload-bits=0",
    *(f"kgw delta={delta}" for delta in (1, 2, 4)),
    "synthid",
]
ATTACKS = ["first:32", "first:64", "mixed:0.2"]


def _first_200(rig, name):
    """Block texts were made with 500 tokens."""
    own = rig if name and name.startswith("block") else dataclasses.replace(rig, tokens=200)
    method = name and own.method(name)
    samples = own.bench.samples(method)
    texts = own.attacker.apply("first:200", [sample.text for sample in samples])
    return method, [sample._replace(text=text) for sample, text in zip(samples, texts, strict=True)]


def text_quality(rig):
    names = [None, *(f"block {strength}" for strength in STRENGTHS), "weave"]
    references, body = [text for _, text in rig.passages][:BATCH], []
    for number, name in enumerate(names):
        samples = _first_200(rig, name)[1]
        texts, theirs = [sample.text for sample in samples][:BATCH], published.PERPLEXITY[number : number + 1]
        measures = (quality.bleu(texts, references), quality.bertscore(rig.bench, texts, references))
        body.append([name or report.UNMARKED, quality.perplexity(rig.bench, samples), *(theirs or [""]), *measures])
    return table(["Mark", "Perplexity", "The paper's", "BLEU", "BERTScore"], body)


def against_peers(rig, folder):
    results, human, body = report.Results(ALPHA), rig.human(200, 500), []
    results.quality[report.UNMARKED] = {"Perplexity": quality.perplexity(rig.bench, _first_200(rig, None)[1])}
    for name in METHODS:
        method, samples = _first_200(rig, name)
        attacked = {attack: rig.attacker.apply(attack, [sample.text for sample in samples]) for attack in ATTACKS}
        results.detected[name] = {
            attack: Share.of(outcome.flagged for outcome in rig.bench.judge(method, samples, texts, ALPHA))
            for attack, texts in attacked.items()
        }
        results.quality[name] = {"Perplexity": quality.perplexity(rig.bench, samples)}
        alarms = rig.bench.false_alarms(method, human, 0.01, 4)
        shares = (f"{share.value:.2f}" for share in results.detected[name].values())
        bits = method.payload_count.bit_length() - 1
        body.append([name, bits, results.quality[name]["Perplexity"], *shares, f"{alarms.value:.4f}"])
    report.plot_tradeoff(results, folder / "tradeoff.png")
    return table(["Mark", "Payload bits", "Perplexity", *ATTACKS, f"Of {alarms.trials:,} human, flagged at 0.01"], body)
