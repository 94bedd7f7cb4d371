"""Every family of codes on a real model, and the planner against measurement."""

import dataclasses

from benchmarks import corpus
from benchmarks.paper.rig import QuickWriter
from blockmark_eval import planner
from blockmark_eval.shares import table

# Each at delta 3, and again at 6 where `keygen` warns of 3.
CODES = (
    "bch:15,5 bch:31,6 bch:31,16 bch:63,7 bch:63,45 bch:127,92 rs:15,2 rs:7,5 ldpc:32,8 ldpc:96,32 conv:28,8 conv:60,24"
)
# The stand-in model was fitted to none of these lengths, prompts or keys.
PLANS = [
    (
        planner.Needs(tokens=40, ids=5000, edits=0.1, daily_posts=1e8),
        False,
        "--scheme weave --payload-bits 13 --opening 1e-09",
    ),
    (planner.Needs(tokens=150, ids=200, edits=0.05), False, "--scheme block --code conv:28,8 --delta 2"),
    (
        planner.Needs(tokens=80, ids=1000, edits=0.05, temperature=0),
        False,
        "--scheme codebook --payload-bits 10 --delta 6",
    ),
    (
        planner.Needs(tokens=150, ids=2_000_000, temperature=0.7),
        True,
        "--scheme weave --payload-bits 21 --opening 1e-12",
    ),
]


def all_codes(rig):
    own, body = dataclasses.replace(rig, tokens=250, texts=25), []
    for code in CODES.split():
        for delta in (3, 6):
            name = f"block delta={delta} code={code}"
            method = own.method(name)
            outcomes = [own.exact(name, attack) for attack in ("clean", "crop", "mixed:0.05")]
            alarms = own.bench.false_alarms(method, own.human(250, 500), 0.01, 10)
            warned = "yes" if method.scheme.warning else ""
            shares = (f"{share.value:.2f}" for share in outcomes)
            body.append([code, method.scheme.code.message_bits, delta, warned, *shares, f"{alarms.value:.4f}"])
            if not warned:
                break
    header = [
        "Code",
        "Bits",
        "Delta",
        "Warning",
        "Clean",
        "Cropped",
        "5% mixed edits",
        "Of 5,000 human, flagged at 0.01",
    ]
    return table(header, body)


def plans(rig):
    body = []
    for needs, chat, keygen in PLANS:
        scheme, model = planner.candidates(needs)[keygen], corpus.CHAT_MODEL if chat else corpus.MODEL
        plain = planner.writer_for(needs, model, chat=chat)
        writer = QuickWriter(plain.model, plain.sampling, chat, seed=1)
        questions = [row["prompt"] for row in corpus.rows(rig.data, "questions")][:128]
        prompts = (
            questions
            if chat
            else [prompt for prompt, _ in dataclasses.replace(rig, source="wikitext", texts=128).passages]
        )
        sources = (planner.simulated(needs, chat=chat), planner.measured(needs, writer, prompts, rig.bench.cache))
        predicted, real = (planner.assess(needs, keygen, scheme, source).detected for source in sources)
        settings = f"{needs.tokens} tokens, {needs.ids} ids, {needs.edits:.0%} edits, alpha {needs.alpha:g}"
        body.append([model.split("/")[1], settings, f"`{keygen}`", f"{predicted.value:.2f}", real])
    return table(["Model", "Needs", "Key", "Predicted", f"Measured on {real.trials}"], body)
