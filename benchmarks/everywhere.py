"""Every scheme and code, through every interface, on every kind of input."""

import contextlib
import itertools
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import msgspec

from benchmarks import corpus, timing
from benchmarks.http_speed import poster
from benchmarks.kafka_speed import Rig
from blockmark import Detector, Keyring
from blockmark.text.tokenizer import load_tokenizer
from blockmark_eval.methods import parse_method
from blockmark_stream.broker.records import pack
from blockmark_stream.records.fields import Fields
from blockmark_stream.step import States, Step
from dev.deployment import BLOCKMARK
from dev.local_kafka import LocalKafka

SENTENCEPIECE = "google-t5/t5-small"
CODES = "bch:15,5 bch:31,16 bch:63,7 bch:63,45 bch:127,92 rs:15,2 ldpc:32,8 conv:28,8 conv:60,24"
# By name: the method, the tokenizer and the number of keys.
KEYRINGS = {
    **{name: (name, corpus.MODEL, 1) for name in ("block", "weave", "codebook")},
    **{f"{name}, 10 keys": (name, corpus.MODEL, 10) for name in ("block", "weave")},
    **{f"{name}, T5's tokenizer": (name, SENTENCEPIECE, 1) for name in ("block", "weave")},
    **{code: (f"block code={code}", corpus.MODEL, 1) for code in CODES.split()},
}
# An input is cut short where the library would need longer than this for all of it.
SECONDS = 1.0
UNITS = {
    "One short post, ms": 1e-3,
    "100,000 posts, µs each": 1e-6,
    "A whole book, ms": 1e-3,
    "One token an event, µs each": 1e-6,
    "Paragraphs in 11 languages, µs each": 1e-6,
}
encode = msgspec.json.encode


def inputs(data):
    """The events for each column but the first."""
    posts = itertools.islice(itertools.cycle(row["text"] for row in corpus.rows(data, "posts")), 100_000)
    book, rows = corpus.rows(data, "books")[0]["text"], timing.human_passages(data)[:200].tolist()
    scripts = [row["text"] for row in corpus.rows(data, "multilingual")]
    return [
        [{"id": n, "text": text} for n, text in enumerate(posts)],
        [{"id": 0, "text": book}],
        [
            {"id": n, "seq": seq, "tokens": [token % 32_000], "final": seq == 199}
            for n, row in enumerate(rows)
            for seq, token in enumerate(row)
        ],
        # In steps that visit every language early.
        [{"id": n, "text": scripts[n * 241 % len(scripts)]} for n in range(len(scripts))],
    ]


def library(detector, events):
    if "seq" not in events[0]:
        detector.detect_batch([event["text"] for event in events])
        return
    for _, own in itertools.groupby(events, lambda event: event["id"]):
        stream = detector.stream()
        for event in own:
            stream.feed(event["tokens"])
        stream.close()


def fitting(detector, events):
    """Whole streams, for about SECONDS."""
    cost = timing.seconds(lambda: library(detector, events[:200]), 1)
    return events[: max(int(SECONDS / cost), 1) * 200]


@contextlib.contextmanager
def command_line(folder):
    """One process, fed by a pipe, so that its start-up is not timed."""
    command = [BLOCKMARK, "detect", "--keys", folder / "keys.json", "--format", "jsonl", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pipesize=1 << 20) as process:

        def run(events):
            lines = msgspec.json.Encoder().encode_lines([*events, {"id": "the end", "text": ""}])
            started, seen = time.perf_counter(), b""
            threading.Thread(target=process.stdin.raw.write, args=(lines,)).start()
            while b"the end" not in seen:
                seen = seen[-8:] + process.stdout.read1(1 << 20)
                if process.poll() is not None:
                    raise RuntimeError(f"detect exited with {process.returncode}")
            return time.perf_counter() - started

        yield run


@contextlib.contextmanager
def http(folder):
    with poster(folder) as post:
        yield lambda events: sum(post(encode(events[at : at + 2000])) for at in range(0, len(events), 2000))


@contextlib.contextmanager
def processor(folder, kafka, detector):
    """In CPU time. Posts are packed as `send` packs them, and each piece has its own record."""
    with Rig(kafka, folder) as rig:

        def run(events):
            batch = [Fields().event(event, "") for event in events]
            if batch[0].seq is None:
                records, updates = list(pack(zip(batch, map(encode, events), strict=True))), len(events)
            else:
                records = [(str(event["id"]), encode(event)) for event in events]
                updates = len(Step(detector).apply(States(), batch).updates)
            return updates / rig.work_off(records, updates)[0]

        yield run


def measure(folder, kafka, detector, everything):
    """One short post, then each input: the seconds an event, through each interface."""
    # Another detector takes the trial runs, since a decoder remembers its words.
    trial = Detector(Keyring(detector.keys), alpha=1e-7)
    some, one = [fitting(trial, events) for events in everything], everything[0][:1]
    costs = [[timing.seconds(lambda e=events: library(detector, e), 1) / len(events) for events in some]]
    alone = [timing.seconds(lambda: library(detector, one), 20)]
    alone.append(timing.seconds(lambda: timing.run_detect(folder / "keys.json", folder / "one.jsonl"), 1))
    for number, interface in enumerate((command_line(folder), http(folder), processor(folder, kafka, detector))):
        with interface as run:
            run(everything[0][:2000])
            alone += [min(run(one) for _ in range(20))] if number == 1 else []
            costs.append([run(events) / len(events) for events in some])
    return [alone, *zip(*costs, strict=True)]


def main():
    parser = corpus.arguments(__doc__)
    parser.add_argument("--only", choices=KEYRINGS, action="append")
    options = parser.parse_args()
    everything, body = inputs(options.data), []
    with tempfile.TemporaryDirectory() as name, LocalKafka(Path(name) / "kafka") as kafka:
        folder = Path(name)
        timing.write_records(folder / "one.jsonl", everything[0][:1])
        for label in options.only or KEYRINGS:
            method, tokenizer, keys = KEYRINGS[label]
            own = parse_method(method, load_tokenizer(tokenizer))
            keyring = Keyring(own.keyring(f"everywhere/{number}").keys[0] for number in range(keys))
            keyring.save(folder / "keys.json")
            cells = zip(measure(folder, kafka, Detector(keyring), everything), UNITS.values(), strict=True)
            body.append(
                [label, *(" / ".join(f"{float(f'{c / unit:.2g}'):,g}" for c in costs) for costs, unit in cells)]
            )
            print(body[-1], file=sys.stderr)
    corpus.table(["Keyring", *UNITS], body)


if __name__ == "__main__":
    main()
