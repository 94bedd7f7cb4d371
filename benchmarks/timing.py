"""Shared by the speed benchmarks."""

import json
import os
import subprocess
import time

from benchmarks import corpus
from blockmark.text.tokenizer import load_tokenizer
from dev.deployment import BLOCKMARK


def use_one_core():
    """Child processes inherit it."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def seconds(work, repeats=3):
    """The best of a few runs, since other load can only add time."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def human_passages(data):
    """Distinct 200-token passages of web text, Wikipedia and novels."""
    texts = [row["text"] for name in ("c4", "wikitext", "books") for row in corpus.rows(data, name)]
    tokens = load_tokenizer(corpus.MODEL).encode(texts)[0]
    return tokens[: len(tokens) // 200 * 200].reshape(-1, 200)


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def run_detect(keys, path):
    """Returns the command's resource usage."""
    process = subprocess.Popen([BLOCKMARK, "detect", "--jobs", "1", "--keys", keys, path], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"detect exited with {process.returncode}")
    return usage


def detect_rate(folder, records):
    """Per CPU-second, without start-up, as running services are measured."""
    paths = [write_records(folder / f"{len(some)}.jsonl", some) for some in (records, records[:1])]
    whole, start_up = (sum(run_detect(folder / "keys.json", path)[:2]) for path in paths)
    return len(records) / (whole - start_up)
