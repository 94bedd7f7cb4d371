"""`blockmark serve` with no broker: batched throughput beside `detect`, latency, the cost of metrics, and fairness."""

import concurrent.futures
import contextlib
import http.client
import itertools
import multiprocessing
import tempfile
import time
from pathlib import Path

import msgspec
import numpy as np

from benchmarks import corpus, timing
from blockmark import Detector
from blockmark.text.tokenizer import load_tokenizer
from blockmark_stream.monitoring.decoy import Decoy
from blockmark_stream.monitoring.metrics import ProcessorMetrics
from blockmark_stream.records.events import Event
from blockmark_stream.step import States, Step
from dev.deployment import BLOCKMARK, Api, Service

LARGE_BYTES = 15_000_000
# Small requests are due at this interval, and their delay counts from then, so a stall counts for each that it delays.
SMALL_SECONDS = 0.01


@contextlib.contextmanager
def service_in(folder):
    """Yields the address of a fresh service."""
    with tempfile.TemporaryDirectory() as state:
        command = [BLOCKMARK, "serve", "--keys", folder / "keys.json", "--state", state, "--port", 0]
        service = Service([*command, "--rate-limit", 100_000], folder / "serve.log")
        try:
            yield Api(service).host
        finally:
            service.kill()


def timed_post(connection, body):
    started = time.perf_counter()
    connection.request("POST", "/v1/events", body)
    response = connection.getresponse()
    response.read()
    if response.status != 200:
        raise RuntimeError(f"the service answered {response.status}")
    return time.perf_counter() - started


@contextlib.contextmanager
def poster(folder):
    """Yields a function that posts a body to a fresh service, and returns the seconds that the answer took."""
    with service_in(folder) as host:
        connection = http.client.HTTPConnection(host)
        yield lambda body: timed_post(connection, body)


def post_file(host, path):
    return timed_post(http.client.HTTPConnection(host), path.read_bytes())


def large_bodies(data, texts, posts):
    def filled(records):
        encoded = map(msgspec.json.encode, records)
        sized = itertools.accumulate(((len(one) + 1, one) for one in encoded), lambda a, b: (a[0] + b[0], b[1]))
        return b"[%b]" % b",".join(one for _, one in itertools.takewhile(lambda pair: pair[0] < LARGE_BYTES, sized))

    books = "".join(row["text"] for row in corpus.rows(data, "books")) * 8
    return {
        "Real posts": filled({"id": n, "text": text} for n, text in enumerate(itertools.cycle(posts))),
        "Real posts with authors": filled(
            {"id": n, "text": text, "author": n % 20_000} for n, text in enumerate(itertools.cycle(posts))
        ),
        "200-token texts": filled({"id": n, "text": text} for n, text in enumerate(itertools.cycle(texts))),
        "One text": filled([{"id": "book", "text": books[:14_000_000]}]),
        "Pieces of a million characters": filled(
            {"id": "book", "seq": n, "text": books[n * 10**6 :][: 10**6]} for n in range(14)
        ),
    }


def beside_large(folder, body, small):
    """The seconds that a large body takes, and the delays of the small requests that are due meanwhile."""
    (folder / "large.json").write_bytes(body)
    context, delays = multiprocessing.get_context("spawn"), []
    with service_in(folder) as host, concurrent.futures.ProcessPoolExecutor(1, context) as sender:
        connection = http.client.HTTPConnection(host)
        timed_post(connection, small)
        sender.submit(post_file, host, folder / "small.json").result()
        started, large = time.perf_counter(), sender.submit(post_file, host, folder / "large.json")
        while not large.done():
            due = started + len(delays) * SMALL_SECONDS
            time.sleep(max(due - time.perf_counter(), 0))
            timed_post(connection, small)
            delays.append(time.perf_counter() - due)
        return large.result(), delays


def fairness(folder, bodies, small):
    (folder / "small.json").write_bytes(small)
    rows = []
    for scheme in ("block", "weave"):
        corpus.keyring("http", scheme).save(folder / "keys.json")
        for label, body in bodies.items():
            seconds, delays = beside_large(folder, body, small)
            percentiles = (f"{value * 1000:.0f} ms" for value in np.percentile(delays, [50, 99, 100]))
            rows.append([scheme, label, f"{seconds:.1f} s", len(delays), *percentiles])
    corpus.table(["Key", "The large body", "Its time", "Small requests", "Median", "p99", "Worst"], rows)


def metrics_cost(keyring, records, size):
    """Seconds a text in the metrics and in the decoy check. Whole runs differ by more than these cost."""
    step, metrics, spent = Step(Detector(keyring)), ProcessorMetrics(), np.zeros(3)
    decoy = Decoy(step.detector, 0.01, metrics)
    for at in range(0, len(records), size):
        batch = [Event(record["id"], record["text"], "") for record in records[at : at + size]]
        marks = [time.perf_counter()]
        output = step.apply(States(), batch)
        marks.append(time.perf_counter())
        metrics.observe(batch, output)
        marks.append(time.perf_counter())
        decoy.sample(batch, step.detector)
        spent += np.diff([*marks, time.perf_counter()])
    return spent[1:] / len(records)


def main():
    parser = corpus.arguments(__doc__)
    parser.add_argument("--beside-large", action="store_true", help="Time small requests beside one of 15 MB instead.")
    options = parser.parse_args()
    keyring = corpus.keyring("http")
    texts = load_tokenizer(corpus.MODEL).reference.decode_batch(timing.human_passages(options.data).tolist())
    posts = [row["text"] for row in corpus.rows(options.data, "posts")]
    with tempfile.TemporaryDirectory() as name:
        folder, body = Path(name), []
        if options.beside_large:
            small = msgspec.json.encode({"id": "small", "text": texts[0], "author": "small"})
            fairness(folder, large_bodies(options.data, texts, posts), small)
            return
        timing.use_one_core()
        keyring.save(folder / "keys.json")
        for label, contents, size in (("200-token texts", texts * 10, 200), ("Real posts", posts * 10, 2000)):
            records = [{"id": str(10**15 + number), "text": text} for number, text in enumerate(contents)]
            bodies = [msgspec.json.encode(records[at : at + size]) for at in range(0, len(records), size)]
            embedded = timing.detect_rate(folder, records)
            with poster(folder) as post:
                served = len(records) / sum(map(post, bodies))
            costs = (f"{cost * served:.1%}" for cost in metrics_cost(keyring, records, size))
            body.append(
                [
                    f"{label}, {size:,} a request",
                    f"{served:,.0f}",
                    f"{embedded:,.0f}",
                    f"{served / embedded:.2f}",
                    *costs,
                ]
            )
        corpus.table(
            ["Input", "HTTP, texts/s", "`detect`, texts/s", "Ratio", "Time in metrics", "In the decoy check"], body
        )
        with poster(folder) as post:
            delays = [post(msgspec.json.encode({"id": number, "text": text})) for number, text in enumerate(texts * 2)]
        percentiles = (f"{value * 1000:.1f} ms" for value in np.percentile(delays, [50, 99, 100]))
        corpus.table(["Requests of one 200-token post", "Median", "p99", "Worst"], [[f"{len(delays):,}", *percentiles]])


if __name__ == "__main__":
    main()
