"""Kills processors and the broker and adds partitions, at random points, and compares the topics with `detect`.

The key is the default one, with a ledger. Every post has an author, and one author has a third of the posts.
"""

import functools
import os
import random
import sys
import tempfile
from pathlib import Path

from benchmarks import corpus, timing
from blockmark import Ledger, Session
from blockmark.text.tokenizer import load_tokenizer
from dev.deployment import Deployment, FaultRun, interleaved
from dev.local_kafka import LocalKafka


def traffic(data, marked, rng, count=3000):
    """Events of marked and human texts: whole, or in text or token pieces."""
    human, decode = timing.human_passages(data).tolist(), load_tokenizer(corpus.MODEL).reference.decode
    streams = []
    for number in range(count):
        kind = rng.choice(["busy", "human", "bot"])
        tokens = rng.choice(human)[: rng.randrange(5, 200)] + rng.choice(marked if kind == "bot" else human)
        post = {"id": str(number), "author": kind if kind == "busy" else f"{kind} {rng.randrange(100)}"}
        field, content, size = rng.choice([("tokens", tokens, 20), ("text", decode(tokens), 90)])
        starts = range(0, len(content), size)
        events = [
            {**post, field: content[at : at + size], "seq": seq, "final": at == starts[-1]}
            for seq, at in enumerate(starts)
        ]
        streams.append([{**post, field: content}] if number % 4 == 0 else events)
    return list(interleaved(streams, rng, 300))


def kills(deployment, faults, count):
    for _ in range(count):
        faults.send_part(deployment.processor().wait_for("processing").kill, seconds=2.5)
    deployment.processor()


def joins_and_leaves(deployment, faults, count):
    deployment.processor().wait_for("processing")
    for number in range(count // 2):
        other = deployment.processor()
        faults.send_part(seconds=5)
        faults.send_part(other.wait_for("processing").kill if number % 2 else other.wait_for("processing").stop)


def broker_kills(deployment, faults, count):
    for processor in [deployment.processor(), deployment.processor()]:
        processor.wait_for("processing")
    for _ in range(count):
        faults.send_part(deployment.kafka.kill, seconds=4)
        deployment.kafka.start()


def added_partitions(deployment, faults, count):
    for processor in [deployment.processor(), deployment.processor()]:
        processor.wait_for("processing")
    for partitions in (6, 12)[:count]:
        faults.send_part(functools.partial(deployment.add_partitions, partitions), seconds=20)
        processor.wait_for(f"processing {partitions // 2}")


def main():
    parser = corpus.arguments(__doc__)
    parser.add_argument("--only", default="", help="a word in the name of a fault")
    options = parser.parse_args()
    made = corpus.generations(options.data, "report", "weave")
    keyring, made = corpus.keyring(made[0]["key"], "weave"), [one for one in made if one["key"] == made[0]["key"]]
    events = traffic(options.data, [one["tokens"] for one in made], random.Random(0))
    scenarios = {
        "kill -9 of the processor": (kills, 24),
        "A processor joins or leaves": (joins_and_leaves, 8),
        "kill -9 of the broker": (broker_kills, 3),
        "Partitions are added": (added_partitions, 2),
    }
    body, sound = [], True
    with tempfile.TemporaryDirectory() as name, LocalKafka(Path(name) / "kafka") as kafka:
        keyring.save(Path(name) / "keys.json")
        os.environ["BLOCKMARK_LEDGER"] = f"{name}/ledger.sqlite"  # for the processors, and for `detect`
        with Ledger(os.environ["BLOCKMARK_LEDGER"]) as ledger:
            for one in made:
                Session.create(keyring, one["payload"], tokenizer=corpus.MODEL, ledger=ledger).finish(one["tokens"])
        for fault, (scenario, count) in scenarios.items():
            if options.only not in fault:
                continue
            with Deployment(kafka, Path(name) / "keys.json", name).create_topics() as deployment:
                faults = FaultRun(deployment, events, parts=count + 1)
                scenario(deployment, faults, count)
                counts, differences = faults.finish()
            body.append([fault, count, *counts.values(), *differences.values()])
            print(body[-1], file=sys.stderr)
            sound &= not any(differences.values())
    corpus.table(["Fault", "Times", *map(str.capitalize, [*counts, *differences])], body)
    raise SystemExit(not sound)


if __name__ == "__main__":
    main()
