"""What authors cost under the default key: for each post, and with millions of them on one Kafka processor."""

import itertools
import json
import random
import resource
import subprocess
import tempfile
import time
from pathlib import Path

import confluent_kafka
import psutil

from benchmarks import corpus
from benchmarks.chat import text_of
from benchmarks.kafka_speed import Rig, encode
from dev.deployment import BLOCKMARK
from dev.local_kafka import LocalKafka, wait_until

POSTS, POSTS_AN_AUTHOR, BOTS = 200_000, 5, 200


def posts(data, count, authors):
    """Real posts, whose authors come in turn. With no `authors`, they have none."""
    texts = itertools.cycle(row["text"] for row in corpus.rows(data, "posts"))
    for number, text in enumerate(itertools.islice(texts, count)):
        author = {"author": f"user{number * 7919 % authors}"} if authors else {}
        yield {"id": f"post{number}", "text": text, **author}


def detect_seconds(folder, events):
    (folder / "posts.jsonl").write_bytes(b"\n".join(map(encode, events)))
    command = [BLOCKMARK, "detect", "--keys", folder / "keys.json", "--jobs", "1", folder / "posts.jsonl"]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def cost(kafka, folder, options):
    """CPU time without start-up."""
    kinds = {"No author": 0, f"{POSTS_AN_AUTHOR} posts an author": POSTS // POSTS_AN_AUTHOR, "All new authors": POSTS}
    columns = []
    for authors in kinds.values():
        events = list(posts(options.data, POSTS, authors))
        start_up = min(detect_seconds(folder, events[:2000]) for _ in range(2))
        own = [1e6 * (detect_seconds(folder, events) - start_up) / (POSTS - 2000)]
        for size in (1, 200):
            records = [
                (None, encode(some if size > 1 else some[0])) for some in itertools.batched(events, size, strict=True)
            ]
            with Rig(kafka, folder) as rig:
                updates = 2 if authors else 1
                own.append(1e6 * updates / rig.work_off(records, updates * POSTS)[0])
        columns.append(own)
    rows = [
        [kind, *(f"{own:.1f} ({own / base:.1f}x)" for own, base in zip(column, columns[0], strict=True))]
        for kind, column in zip(kinds, columns, strict=True)
    ]
    corpus.table(["CPU µs a post", "`detect`", "Processor, one post a record", "200 a record"], rows)


def scaling(kafka, folder, options):
    """By the clock, on a backlog. The broker shares the machine's cores."""
    events = posts(options.data, 2 * POSTS, 2 * POSTS // POSTS_AN_AUTHOR)
    records, body = [(None, encode(some)) for some in itertools.batched(events, 200, strict=True)], []
    for count in (1, 2):
        with Rig(kafka, folder) as rig:
            others = [rig.deployment.processor().wait_for("processing 2") for _ in range(count - 1)]
            rig.service.wait_for(f"processing {4 // count}")
            broker, own = psutil.Process(kafka.process.pid), [psutil.Process(one.process.pid) for one in others]
            before = [sum(one.cpu_times()[:2]) for one in (broker, rig.process, *own)]
            rate = rig.work_off(records, 4 * POSTS, beside=own)[1] / 2
            used = [
                sum(one.cpu_times()[:2]) - was for one, was in zip((broker, rig.process, *own), before, strict=True)
            ]
            cores = [f"{seconds * rate / 2 / POSTS:.2f}" for seconds in (sum(used[1:]), used[0])]
            body.append([count, f"{rate:,.0f}", f"{2 * POSTS / sum(used[1:]):,.0f}", *cores])
    corpus.table(["Processors", "Posts a second", "A CPU-second", "Cores: processors", "Broker"], body)


def bots(data):
    """The key's label, and five rounds in which each bot posts 20 tokens of a chat model."""
    made, rng = corpus.generations(data, "report", "posts"), random.Random(0)
    texts = [text_of(one, 20) for one in made if one["key"] == made[0]["key"]]
    chosen = [rng.sample(texts, POSTS_AN_AUTHOR) for _ in range(BOTS)]
    rounds = (enumerate(own[turn] for own in chosen) for turn in range(POSTS_AN_AUTHOR))
    return made[0]["key"], [
        [{"id": f"bot{bot}/{turn}", "author": f"bot{bot}", "text": text} for bot, text in some]
        for turn, some in enumerate(rounds)
    ]


def crowd(kafka, folder, options):
    """Each human author posts once. The bots' posts are spread evenly among those."""
    body = []
    for authors in (10_000, options.authors):
        with Rig(kafka, folder) as rig:
            humans, sent = posts(options.data, authors, authors), 0
            for planted in bots(options.data)[1]:
                events = itertools.chain(itertools.islice(humans, authors // POSTS_AN_AUTHOR), planted)
                for part in itertools.batched(events, 200_000, strict=False):
                    rig.send((None, encode(some)) for some in itertools.batched(part, 200, strict=False))
                    wait_until(lambda sent=sent: rig.written() >= 2 * sent, "the updates", 600)
                    sent += len(part)
            wait_until(lambda sent=sent: rig.written() >= 2 * sent, "the updates", 600)
            status = Path(f"/proc/{rig.process.pid}/status").read_text()
            peak = int(status.partition("VmHWM:")[2].split()[0]) // 1024
            cpu = sum(rig.process.cpu_times()[:2])
            alerted = [alert["author"] for alert in rig.deployment.read("alerts") if "id" not in alert]
            found = sum(author.startswith("bot") for author in alerted)
            disk = sum(path.stat().st_size for path in (folder / "state").rglob("*") if path.is_file()) >> 20
            row = [f"{authors:,}", found, len(alerted) - found, f"{peak} MB", f"{disk} MB", f"{cpu:.0f} s"]
            rig.service.kill()
            row.append(restart_seconds(rig, 1, "--state", folder / "state"))
            body.append([*row, restart_seconds(rig, 2, "--state", folder / f"new disk {authors}")])
    header = ["Authors", f"Of {BOTS} bots, found", "Others flagged", "Peak memory", "Disk", "CPU time"]
    corpus.table([*header, "After kill -9", "On a new disk"], body)


def restart_seconds(rig, earlier_posts, *options):
    """From the start of a processor until an author's next post has been added to the earlier ones."""
    started = time.monotonic()
    ends = [(tp, rig.reader.get_watermark_offsets(tp)[1]) for tp in rig.outputs]
    rig.reader.assign([confluent_kafka.TopicPartition(tp.topic, tp.partition, end) for tp, end in ends])
    processor = rig.deployment.processor(*options)
    rig.send([(None, encode({"author": "user7", "text": f"Back again, after {earlier_posts} posts"}))])

    def is_pooled():
        updates = (json.loads(record.value()) for record in rig.reader.consume(10_000, 0.1))
        return any((update.get("author"), update.get("posts")) == ("user7", earlier_posts + 1) for update in updates)

    wait_until(is_pooled, "the author's update", 1800)
    seconds = time.monotonic() - started
    processor.stop()
    return f"{seconds:.0f} s"


def main():
    parts = {part.__name__: part for part in (cost, scaling, crowd)}
    parser = corpus.arguments(__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--authors", type=int, default=10_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, LocalKafka(Path(name) / "kafka") as kafka:
        corpus.keyring(bots(options.data)[0], "posts").save(Path(name) / "keys.json")
        for part in options.only or parts:
            parts[part](kafka, Path(name), options)


if __name__ == "__main__":
    main()
