"""A large file gives the same lines however many processes share it."""

import functools
import itertools
import multiprocessing
import time

from blockmark import Detector, Keyring
from blockmark_stream import embedded, parallel
from blockmark_stream.events import Fields
from blockmark_stream.pipeline import Pipeline
from blockmark_stream.updates import encode
from tests.conftest import human_text, json_lines, marked_text, pieces, run
from tests.test_weave import weave_key


def traffic(key, count):
    """Mostly whole posts, with bad records and a stream whose pieces lie far apart."""
    records = [{"id": n, "text": human_text(n % 300), "author": n % 7 or None, "lang": n} for n in range(count)]
    for number, piece in enumerate(pieces("s", marked_text(key, 7), 400), 1):
        records[number * count // 6 : number * count // 6] = [piece, {"id": number}]
    return records


def test_helpers_change_nothing_even_if_one_dies(key, tmp_path):
    keyring, fields, path = Keyring([key, weave_key()]), Fields(passed=["lang"]), tmp_path / "posts.jsonl"
    path.write_bytes(json_lines(traffic(key, 3000)))
    pipeline, used, helped = Pipeline(Detector(keyring), passed=fields.passed), [], []
    chunks = itertools.cycle(embedded.read_chunks([str(path)], "auto", fields))

    def lines(chunks, helpers):
        work = parallel.share_out(chunks, pipeline, fields, functools.partial(Detector, keyring), helpers)
        for _, output in embedded.run(pipeline, ((item, 0) for item in work)):
            helped.extend([output] * bool(output.lines))
            yield from [*output.lines.splitlines(), *map(encode, [*output.updates, *output.rejections])]

    def eventful():
        while len(helped) < 8:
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
