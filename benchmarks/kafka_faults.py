"""Kills processors and the broker at random points, and compares the topics with `blockmark detect`."""

import random
import tempfile
from pathlib import Path

from benchmarks import corpus, timing
from blockmark.text.tokenizer import load_tokenizer
from dev.deployment import Deployment, FaultRun, interleaved
from dev.local_kafka import LocalKafka


def traffic(data, rng, count=3000):
    """The key's label, and events of marked and human texts: whole, or in text or token pieces."""
    made = corpus.generations(data, "report")
    marked = [one["tokens"] for one in made if one["key"] == made[0]["key"]]
    human, decode = timing.human_passages(data).tolist(), load_tokenizer(corpus.MODEL).reference.decode
    streams = []
    for number in range(count):
        tokens = rng.choice(human)[: rng.randrange(200)] + rng.choice(rng.choice([marked, human]))
        field, content, size = rng.choice([("tokens", tokens, 20), ("text", decode(tokens), 90)])
        starts = range(0, len(content), size)
        events = [
            {"id": str(number), field: content[at : at + size], "seq": seq, "final": at == starts[-1]}
            for seq, at in enumerate(starts)
        ]
        streams.append([{"id": str(number), field: content}] if number % 4 == 0 else events)
    return made[0]["key"], list(interleaved(streams, rng, 300))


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


def main():
    options = corpus.arguments(__doc__).parse_args()
    label, events = traffic(options.data, random.Random(0))
    scenarios = {
        "kill -9 of the processor": (kills, 24),
        "A processor joins or leaves": (joins_and_leaves, 8),
        "kill -9 of the broker": (broker_kills, 3),
    }
    body, sound = [], True
    with tempfile.TemporaryDirectory() as name, LocalKafka(Path(name) / "kafka") as kafka:
        corpus.keyring(label).save(Path(name) / "keys.json")
        for fault, (scenario, count) in scenarios.items():
            with Deployment(kafka, Path(name) / "keys.json", name).create_topics() as deployment:
                faults = FaultRun(deployment, events, parts=count + 1)
                scenario(deployment, faults, count)
                counts, differences = faults.finish()
            body.append([fault, count, *counts.values(), *differences.values()])
            sound &= not any(differences.values())
    corpus.table(["Fault", "Times", *map(str.capitalize, [*counts, *differences])], body)
    raise SystemExit(not sound)


if __name__ == "__main__":
    main()
