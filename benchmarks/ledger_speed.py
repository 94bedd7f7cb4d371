"""The ledger with a million receipts: writing, size and look-ups. And what it costs unflagged traffic."""

import contextlib
import itertools
import random
import tempfile
import time
from pathlib import Path

import numpy as np
from numba import njit

from benchmarks import corpus, timing
from blockmark import Detector, Ledger, Session
from blockmark.excerpt import Excerpt
from blockmark.ledger.writer import Draft
from blockmark.text.tokenizer import load_tokenizer
from blockmark_eval import edits
from dev.local_postgres import LocalPostgres

TOKENS, ACCOUNTS, ROUND = 200, 100_000, 20_000
KEY = "report/0"


@njit
def _walks(tokens, order, group_of, bounds, count, seed):
    """Texts that follow a corpus, and often move to another place with the same two tokens."""
    np.random.seed(seed)
    rows = np.empty((count, TOKENS), np.uint32)
    for row in range(count):
        at = np.random.randint(len(tokens) - 1)
        for place in range(TOKENS):
            low, high = bounds[group_of[at]], bounds[group_of[at] + 1]
            at = order[np.random.randint(low, high)] if np.random.random() < 0.9 else np.random.randint(len(order))
            at = (at + 1) % len(order)
            rows[row, place] = tokens[at]
    return rows


def filler(data):
    """Yields rounds of texts that share their phrases, as a model's do, and far more often."""
    texts = [row["text"] for name in ("c4", "wikitext") for row in corpus.rows(data, name)]
    tokens = load_tokenizer(corpus.MODEL).encode(texts)[0]
    pairs = (np.roll(tokens, 1).astype(np.int64) << 32) | tokens
    _, group_of, sizes = np.unique(pairs, return_inverse=True, return_counts=True)
    for seed in itertools.count():
        yield _walks(tokens, group_of.argsort(), group_of, np.append(0, sizes.cumsum()), ROUND, seed)


def fill(ledger, keyring, data, count):
    """Returns the receipts a second of the last tenth. Each round is handed over at once, and then awaited."""
    (key,), tokenizer, seconds = keyring.keys, load_tokenizer(corpus.MODEL), []
    ledger.import_ids([key], {number: f"account {number}" for number in range(1, ACCOUNTS)})
    issuer, _ = ledger.owner_for(key, None)
    for rows in itertools.islice(filler(data), count // ROUND):
        started = time.perf_counter()
        for row in rows:
            payload = random.randrange(1, ACCOUNTS)
            ledger.writer.add(Draft(key, issuer, payload, corpus.MODEL, time.time(), tokenizer, row, 0.0))
        ledger.flush(600)
        seconds.append(time.perf_counter() - started)
    return ROUND / np.mean(seconds[-max(len(seconds) // 10, 1) :])


def look_ups(ledger, keyring, data):
    """Returns the milliseconds of each look-up of real marked texts, and the share that names the right account."""
    tokenizer, rng = load_tokenizer(corpus.MODEL), random.Random(0)
    made = [one for one in corpus.generations(data, "report", "weave") if one["key"] == KEY]
    common = edits.common_words(tokenizer, [row["text"] for row in corpus.rows(data, "c4")[:200]])
    for number, one in enumerate(made):
        Session.create(keyring, account=str(number), tokenizer=corpus.MODEL, ledger=ledger).finish(one["tokens"])
    ledger.flush()
    detector, costs, right = Detector(keyring, ledger=ledger), [], []
    for (number, one), _ in itertools.product(enumerate(made), range(30)):
        tokens = edits.edit(one["tokens"], rng, common, edits.MIXED, rng.choice([0, 0.02, 0.2]))
        text = tokenizer.reference.decode(tokens[: rng.choice([32, 64, TOKENS])])
        if detector.traces(result := detector.first_looks([text])[0]):
            started = time.perf_counter()
            right.append(detector.trace(result, Excerpt.of(text, result)).account == str(number))
            costs.append(1000 * (time.perf_counter() - started))
    return costs, np.mean(right)


def size_of(ledger, location):
    if location.startswith("postgresql"):
        query = "SELECT pg_total_relation_size('blockmark_receipts') + pg_total_relation_size('blockmark_phrases')"
        return ledger.database.read(lambda connection: connection.exec_driver_sql(query).scalar())
    ledger.database.scrub()
    return Path(location).stat().st_size


def unflagged(ledger, keyring, data):
    """By CPU time, in turns, so that a busy machine slows all three alike."""
    texts = load_tokenizer(corpus.MODEL).reference.decode_batch(timing.human_passages(data).tolist())
    detectors = {
        "No ledger, blind": Detector(keyring),
        "No ledger, the same ids as a list": Detector(keyring, payloads=ledger.lists(keyring)),
        "The ledger": Detector(keyring, ledger=ledger),
    }
    inputs = {"200-token texts": texts, "Real posts": [row["text"] for row in corpus.rows(data, "posts")]}
    best = dict.fromkeys(itertools.product(detectors, inputs), np.inf)
    for _, (name, kind) in itertools.product(range(9), list(best)):
        started = time.process_time()
        detectors[name].detect_batch(inputs[kind])
        best[name, kind] = min(best[name, kind], (time.process_time() - started) / len(inputs[kind]))
    rows = ([name, *(f"{best[name, kind] * 1e6:.2f}" for kind in inputs)] for name in detectors)
    corpus.table(["Microseconds a human text", *inputs], rows)


def main():
    parser = corpus.arguments(__doc__)
    parser.add_argument("--receipts", type=int, default=1_000_000)
    parser.add_argument("--postgresql", action="store_true", help="with the settings of docker/compose.yml")
    options, keyring = parser.parse_args(), corpus.keyring(KEY, "weave")
    with contextlib.ExitStack() as stack:
        if options.postgresql:
            location = stack.enter_context(LocalPostgres("benchmark", shared_buffers="1GB", max_wal_size="8GB")).url()
        else:
            location = str(Path(stack.enter_context(tempfile.TemporaryDirectory())) / "ledger.sqlite")
        ledger = stack.enter_context(Ledger(location))
        rate = fill(ledger, keyring, options.data, options.receipts)
        costs, right = look_ups(ledger, keyring, options.data)
        row = [f"{rate:,.0f}", f"{size_of(ledger, location) / options.receipts:,.0f}", len(costs), f"{right:.3f}"]
        header = ["Written a second", "Bytes each", "Look-ups", "Right account", "Median, ms", "p99, ms"]
        corpus.table(header, [[*row, *(f"{cost:.1f}" for cost in np.quantile(costs, [0.5, 0.99]))]])
        if not options.postgresql:
            unflagged(ledger, keyring, options.data)


if __name__ == "__main__":
    main()
