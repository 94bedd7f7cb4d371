"""`blockmark serve` with no broker: batched throughput beside `detect`, latency, and the cost of metrics."""

import contextlib
import http.client
import tempfile
import time
from pathlib import Path

import msgspec
import numpy as np

from benchmarks import corpus, timing
from blockmark import Detector
from blockmark.text.tokenizer import load_tokenizer
from blockmark_stream.engine import Engine
from blockmark_stream.events import Event
from blockmark_stream.reloading import Following
from blockmark_stream.streams import Streams
from dev.deployment import BLOCKMARK, Api, Service


@contextlib.contextmanager
def poster(folder):
    """Yields a function that posts a body to a fresh service, and returns the seconds that the answer took."""
    with tempfile.TemporaryDirectory() as state:
        command = [BLOCKMARK, "serve", "--keys", folder / "keys.json", "--state", state, "--port", 0]
        service = Service([*command, "--rate-limit", 100_000], folder / "serve.log")
        connection = http.client.HTTPConnection(Api(service).host)

        def post(body):
            started = time.perf_counter()
            connection.request("POST", "/v1/events", body)
            response = connection.getresponse()
            response.read()
            if response.status != 200:
                raise RuntimeError(f"the service answered {response.status}")
            return time.perf_counter() - started

        try:
            yield post
        finally:
            service.kill()


def metrics_cost(keyring, records, size):
    """Seconds a text in the metrics and in the decoy check. Whole runs differ by more than these cost."""
    engine, spent = Engine(Following(Detector(keyring)), Detector, decoy_share=0.01), np.zeros(3)
    for at in range(0, len(records), size):
        batch = [Event(record["id"], record["text"], "") for record in records[at : at + size]]
        marks = [time.perf_counter()]
        output = engine._pipeline.step(Streams(), batch)
        marks.append(time.perf_counter())
        engine.metrics.observe(batch, output)
        marks.append(time.perf_counter())
        engine._decoy.sample(batch, keyring.keys)
        spent += np.diff([*marks, time.perf_counter()])
    return spent[1:] / len(records)


def main():
    options = corpus.arguments(__doc__).parse_args()
    timing.use_one_core()
    keyring = corpus.keyring("http")
    texts = load_tokenizer(corpus.MODEL).reference.decode_batch(timing.human_passages(options.data).tolist())
    posts = [row["text"] for row in corpus.rows(options.data, "posts")]
    with tempfile.TemporaryDirectory() as name:
        folder, body = Path(name), []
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
