"""A large file gives the same lines however many processes share it."""

import functools
import itertools
import multiprocessing
import time

from blockmark import Detector, Keyring
from blockmark_stream.inputs.files import event_chunks
from blockmark_stream.records.fields import Fields
from blockmark_stream.runners import parallel
from blockmark_stream.runners.files import FileRunner
from blockmark_stream.step import Step
from tests.conftest import human_text, json_lines, marked_text, pieces, run
from tests.test_weave import weave_key


def traffic(key, count):
    """Mostly whole posts, with bad records and a stream whose pieces lie far apart."""
    records = [{"id": n, "text": human_text(n % 300), "author": n % 7 or None, "lang": n} for n in range(count)]
    for number, piece in enumerate(pieces("s", marked_text(key, 7), 400), 1):
        records[number * count // 6 : number * count // 6] = [piece, {"id": number}]
    return records


def step_for(keyring):
    return Step(Detector(keyring), passed=["lang"])


def test_helpers_change_nothing_even_if_one_dies(key, tmp_path, monkeypatch):
    keyring, fields, path = Keyring([key, weave_key()]), Fields(passed=["lang"]), tmp_path / "posts.jsonl"
    path.write_bytes(json_lines(traffic(key, 3000)))
    job, used, read_here = parallel.Job(functools.partial(step_for, keyring), fields, every_update=True), [], []
    chunks, events_of = itertools.cycle(event_chunks([str(path)], "auto", fields)), parallel.events_of
    monkeypatch.setattr(parallel, "events_of", lambda chunk, fields: read_here.append(1) or events_of(chunk, fields))

    def lines(chunks, helpers):
        for printout in parallel.print_chunks(chunks, job, FileRunner(job.build_step()), helpers):
            yield from [*printout.lines.splitlines(), *printout.rejections]

    def eventful():
        while len(used) - len(read_here) < 12:  # the helper has read the others, or is about to
            assert len(used) < 300
            time.sleep(0.1)
            used.append(next(chunks))
            yield used[-1]
        (helper,) = multiprocessing.active_children()
        helper.kill()
        used.extend(itertools.islice(chunks, 5))
        yield from used[-5:]

    assert list(lines(eventful(), 1)) == list(lines(used, 0))


def test_the_command_prints_the_same_with_two_jobs(key, keys_file, tmp_path):
    (tmp_path / "posts.jsonl").write_bytes(json_lines(traffic(key, 20_000)))
    one, two = (run("detect", "--keys", keys_file, "--jobs", jobs, tmp_path / "posts.jsonl") for jobs in (1, 2))
    assert (len(one.records), one.returncode) == (20_001, 1)
    assert (two.out == one.out, two.err, two.returncode) == (True, one.err, 1)
