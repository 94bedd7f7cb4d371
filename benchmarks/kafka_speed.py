"""A processor on a real broker: throughput per CPU-second, latency, memory and changelog size."""

import contextlib
import itertools
import json
import signal
import sys
import tempfile
import time
from pathlib import Path

import confluent_kafka
import msgspec
import numpy as np
import psutil

from benchmarks import corpus, timing
from blockmark.text.tokenizer import load_tokenizer
from blockmark_stream.broker.topics import changelog_of
from dev.deployment import Deployment
from dev.local_kafka import LocalKafka, wait_until

encode = msgspec.json.encode


class Rig(contextlib.ExitStack):
    """One job between the events and updates topics of a fresh deployment."""

    def __init__(self, kafka, folder, job="blockmark", options=()):
        super().__init__()
        self.deployment = deployment = self.enter_context(
            Deployment(kafka, folder / "keys.json", folder).create_topics()
        )
        self.events, updates = deployment.broker.topic("events"), deployment.broker.topic("updates")
        relay = [sys.executable, "-m", "benchmarks.relays", job, kafka.address, self.events, updates, folder / "faust"]
        service = deployment.processor(*options) if job == "blockmark" else deployment.start(relay)
        self.service = service.wait_for("processing")
        self.process = psutil.Process(service.process.pid)
        self.producer = deployment.client(**{"queue.buffering.max.messages": 0, "linger.ms": 2})
        self.reader = confluent_kafka.Consumer(
            {"bootstrap.servers": kafka.address, "group.id": "unused", "fetch.wait.max.ms": 50}
        )
        self.callback(self.reader.close)
        self.outputs = [confluent_kafka.TopicPartition(updates, n, 0) for n in range(deployment.partitions)]

    def written(self):
        return sum(self.reader.get_watermark_offsets(partition)[1] for partition in self.outputs)

    def send(self, records):
        for key, value in records:
            self.producer.produce(self.events, value, key)
        self.producer.flush()

    def work_off(self, records, outputs, beside=()):
        """Outputs per CPU-second and per second, on a backlog that is built while the job is stopped.

        The processes `beside` it are stopped too.
        """
        for process in (self.process, *beside):
            process.send_signal(signal.SIGSTOP)
        self.send(records)
        goal = self.written() + outputs
        cpu, started = sum(self.process.cpu_times()[:2]), time.monotonic()
        for process in (self.process, *beside):
            process.send_signal(signal.SIGCONT)
        wait_until(lambda: self.written() >= goal, "the outputs", 600)
        return outputs / (sum(self.process.cpu_times()[:2]) - cpu), outputs / (time.monotonic() - started)


def throughput(kafka, folder, data):
    posts = [(None, encode(row)) for row in corpus.rows(data, "posts")]
    texts = load_tokenizer(corpus.MODEL).reference.decode_batch(timing.human_passages(data).tolist()) * 12
    events = [{"id": number, "text": text} for number, text in enumerate(texts)]
    batched = [(None, encode(events[at : at + 64])) for at in range(0, len(events), 64)]
    rates = {}
    for job, repeats in (("faust", 1), ("confluent", 10), ("blockmark", 5)):
        with Rig(kafka, folder, job) as rig:
            rates[job] = rig.work_off(posts * repeats, len(posts) * repeats)[0]
    with Rig(kafka, folder) as rig:
        ours = rig.work_off(batched, len(events))[0]
    embedded = timing.detect_rate(folder, events)
    body = [
        ["One post a record", "Empty Faust job", f"{rates['faust']:,.0f}", "1"],
        ["", "Processor", f"{rates['blockmark']:,.0f}", f"{rates['blockmark'] / rates['faust']:.1f}"],
        ["", "Bare confluent-kafka loop", f"{rates['confluent']:,.0f}", f"{rates['confluent'] / rates['faust']:.1f}"],
        ["64 texts of 200 tokens a record", "`blockmark detect`", f"{embedded:,.0f}", "1"],
        ["", "Processor", f"{ours:,.0f}", f"{ours / embedded:.2f}"],
    ]
    corpus.table(["Input", "Job", "Texts per CPU-second", "Ratio"], body)


def block_pieces(data, open_streams, length=8):
    """Endless pieces of one block each, round-robin over streams whose ends are staggered."""
    tokens = timing.human_passages(data).ravel()
    blocks = itertools.cycle(tokens[: len(tokens) // 31 * 31].reshape(-1, 31).tolist())
    for turn in itertools.count():
        for lane in range(open_streams):
            if (step := turn - lane % length) >= 0:
                name, seq = f"{lane}-{step // length}", step % length
                yield {"id": name, "seq": seq, "tokens": next(blocks), "final": seq == length - 1}


def as_records(events):
    return [(event["id"], encode(event)) for event in events]


def latency(kafka, folder, data, seconds=30):
    events = list(itertools.islice(block_pieces(data, 1000), 60_000))
    with Rig(kafka, folder) as rig:
        full = rig.work_off(as_records(events), len(events) + sum(event["final"] for event in events))[1]
        full *= len(events) / (len(events) + sum(event["final"] for event in events))
    events = list(itertools.islice(block_pieces(data, 1000), int(full / 2 * seconds)))
    records, sent, delays = as_records(events), {}, []
    with Rig(kafka, folder) as rig:
        rig.reader.assign(rig.outputs)
        rig.send([(None, encode({"text": "connects both clients"}))])
        wait_until(lambda: rig.reader.poll(0.1), "the first update")
        started = time.monotonic()
        while len(delays) < len(events):
            for number in range(len(sent), min(int((time.monotonic() - started) * full / 2), len(events))):
                # From when it was due, so that a stall of this loop counts against the figure.
                sent[events[number]["id"], events[number]["seq"] + 1] = started + number / (full / 2)
                rig.producer.produce(rig.events, records[number][1], records[number][0])
            rig.producer.poll(0)
            for record in rig.reader.consume(1000, 0.002):
                update = json.loads(record.value())
                if not update["final"]:
                    delays.append(time.monotonic() - sent[update["id"], update["blocks"]])
    percentiles = (f"{value * 1000:.0f} ms" for value in np.percentile(delays, [50, 99, 100]))
    row = [f"{full:,.0f}", f"{full / 2:,.0f}", f"{len(delays):,}", *percentiles]
    corpus.table(["Full load, blocks/s", "Offered", "Blocks", "Median", "p99", "Worst"], [row])


def memory(kafka, folder, data, steps=10):
    events, body, outputs = block_pieces(data, 10_000, length=20), [], 0
    # The run is shorter than the default memory of closed ids, which would hide their steady state.
    with Rig(kafka, folder, options=["--remember-closed", 30]) as rig:
        for step in range(1, steps + 1):
            part = list(itertools.islice(events, 1_000_000 // steps))
            outputs += len(part) + sum(event["final"] for event in part)
            rig.send(as_records(part))
            wait_until(lambda outputs=outputs: rig.written() >= outputs, "the updates", 600)
            body.append([f"{step * len(part):,}", f"{rig.process.memory_info().rss / 2**20:.0f} MB"])
    corpus.table(["Events, with 10,000 streams open", "Resident memory"], body)


def changelog(kafka, folder, data):
    """The worst case: each piece waits for its own checkpoint."""
    book, body = corpus.rows(data, "books")[0]["text"], []
    with Rig(kafka, folder) as rig:
        log = changelog_of(rig.deployment.broker, f"{rig.deployment.prefix}-serve", rig.events)
        for seq in range(40):
            rig.send(
                as_records({"id": str(n), "seq": seq, "text": book[n * 30_000 + seq * 700 :][:700]} for n in range(10))
            )
            time.sleep(1.3)
            if seq + 1 in (10, 20, 40):
                written = sum(len(record.value) for record in rig.deployment.raw(log)) / 10
                body.append([f"{(seq + 1) * 700:,}", f"{written:,.0f}", f"{written / (seq + 1):,.0f}"])
    corpus.table(["Characters in the stream", "Changelog bytes", "Bytes a piece"], body)


def main():
    parts = {part.__name__: part for part in (throughput, latency, memory, changelog)}
    parser = corpus.arguments(__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, LocalKafka(Path(name) / "kafka") as kafka:
        corpus.keyring("kafka", "weave").save(Path(name) / "keys.json")
        for part in options.only or parts:
            parts[part](kafka, Path(name), options.data)


if __name__ == "__main__":
    main()
