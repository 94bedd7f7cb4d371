"""Detection speed on one core, beside transformers' SynthID detector; start-up time; memory."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import corpus, timing, word_pairs
from blockmark import Detector
from blockmark.text.tokenizer import load_tokenizer


def synthid_scorer():
    """The mean g-value, with the settings of transformers' own example."""
    import torch
    from transformers import SynthIDTextWatermarkLogitsProcessor

    torch.set_num_threads(1)
    keys = [654, 400, 836, 123, 340, 443, 597, 160, 57]
    processor = SynthIDTextWatermarkLogitsProcessor(5, keys, 2**16, 0, 1024, torch.device("cpu"))

    def score(rows):
        for first in range(0, len(rows), 64):
            batch = torch.as_tensor(np.asarray(rows[first : first + 64], np.int64))
            values, mask = processor.compute_g_values(batch), processor.compute_context_repetition_mask(batch)
            (values * mask[..., None]).sum(dim=(1, 2)) / (mask.sum(dim=1) * len(keys))

    return score


def marked_passages(data, keyring, setup, count):
    """Distinct texts with many ids. A real model would take hours to write so many."""
    path = corpus.CACHE / f"{setup}-speed.npy"
    if not path.exists():
        model, rng = word_pairs.Model(data, load_tokenizer(corpus.MODEL)), np.random.default_rng(0)
        ids = rng.integers(corpus.scheme_of(setup).payload_count, size=count).tolist()
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, [word_pairs.marked(model, keyring, payload, rng) for payload in ids])
    return np.load(path)


def against_peer(data, folder, keys, keyring, setup):
    reference, detector, peer = load_tokenizer(corpus.MODEL).reference, Detector(keyring), synthid_scorer()
    human, body = timing.human_passages(data), []
    for name, rows in (("human", human), ("all marked", marked_passages(data, keyring, setup, len(human)))):
        texts = reference.decode_batch(rows.tolist())

        def peer_from_text(texts=texts):
            peer([(row.ids + [0] * 200)[:200] for row in reference.encode_batch_fast(texts)])

        theirs = len(rows) / timing.seconds(lambda rows=rows: peer(rows))
        theirs_from_text = len(rows) / timing.seconds(peer_from_text)
        many = texts * 10
        path = timing.write_records(folder / "texts.jsonl", ({"id": n, "text": text} for n, text in enumerate(many)))
        for way, count, work, rate in (
            ("Token ids, `detect_batch`", len(rows), lambda rows=rows: detector.detect_batch(rows), theirs),
            ("Text, `detect_batch`", len(rows), lambda texts=texts: detector.detect_batch(texts), theirs_from_text),
            ("Text, `blockmark detect`", len(many), lambda path=path: timing.run_detect(keys, path), theirs_from_text),
        ):
            ours = count / timing.seconds(work, 2)
            body.append([f"{way}, {name}", f"{count:,}", f"{ours:,.0f}", f"{rate:,.0f}", f"{ours / rate:.1f}x"])
    corpus.table(["200-token texts", "Texts", "Blockmark, texts/s", "SynthID, texts/s", "Ratio"], body)


def short_posts(data, folder, keys, keyring):
    tokenizer, detector = load_tokenizer(corpus.MODEL), Detector(keyring)
    posts = [row["text"] for row in corpus.rows(data, "posts")]
    posts = [post for post, r in zip(posts, detector.detect_batch(posts), strict=True) if r.verdict == "too_short"]
    path = timing.write_records(folder / "posts.jsonl", ({"id": n, "text": text} for n, text in enumerate(posts * 20)))
    costs = {
        "`tokenizers` alone": timing.seconds(lambda: tokenizer.reference.encode_batch_fast(posts)),
        "`fastokens` alone": timing.seconds(lambda: tokenizer.encode(posts)),
        "`detect_batch`": timing.seconds(lambda: detector.detect_batch(posts)),
        "`blockmark detect`": timing.seconds(lambda: timing.run_detect(keys, path), 2) / 20,
    }
    body = [[name, f"{cost / len(posts) * 1e6:.1f}"] for name, cost in costs.items()]
    corpus.table([f"{len(posts):,} posts too short to judge", "Microseconds a post"], body)


def time_and_memory(keys, path, jobs=1):
    """By GNU time, because a child of this large process would inherit its peak."""
    command = ["/usr/bin/time", "-f", "%e %M", timing.BLOCKMARK, "detect", "--jobs", str(jobs), "--keys", keys, path]
    seconds, peak = subprocess.run(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True
    ).stderr.split()
    return f"{float(seconds):.1f} s", f"{int(peak) / 1024:.0f} MB"


def large_files(data, folder, keys, _keyring):
    texts, body = load_tokenizer(corpus.MODEL).reference.decode_batch(timing.human_passages(data).tolist()), []
    for name, contents, count in (
        ("200-token texts", texts, 10_000),
        ("real posts", [row["text"] for row in corpus.rows(data, "posts")], 200_000),
    ):
        for size in (count, 10 * count):
            records = ({"id": number, "text": contents[number % len(contents)]} for number in range(size))
            path = timing.write_records(folder / "large.jsonl", records)
            body.append([f"{size:,} {name}", *(", ".join(time_and_memory(keys, path, jobs)) for jobs in (1, 2))])
    corpus.table(["`blockmark detect`, with start-up", "One process", "Two, with the larger one's memory"], body)


def streams(data, folder, keys, keyring):
    texts = load_tokenizer(corpus.MODEL).reference.decode_batch(timing.human_passages(data).tolist())
    one = timing.write_records(folder / "one.jsonl", [{"text": texts[0]}])
    events = (
        {"id": number, "seq": seq, "text": texts[(number + seq // 5) % len(texts)][seq % 5 * 200 :][:200]}
        for seq in range(10)
        for number in range(10_000)
    )
    peak = time_and_memory(keys, timing.write_records(folder / "open.jsonl", events))[1]
    body = [
        ["`blockmark detect` of one post, warm", f"{timing.seconds(lambda: timing.run_detect(keys, one)):.2f} s"],
        ["Peak memory with 10,000 open streams of 400 tokens", peak],
    ]
    book, detector = corpus.rows(data, "books")[0]["text"], Detector(keyring)
    for size in (20_000, 200_000):

        def feed(size=size):
            stream = detector.stream()
            for at in range(0, size, 4):
                stream.feed(book[at : at + 4])

        body.append([f"A 4-character piece in a stream of {size:,}", f"{timing.seconds(feed) / size * 4e6:.1f} µs"])
    corpus.table(["Measure", "Result"], body)


def main():
    parser = corpus.arguments(__doc__)
    parser.add_argument("--setup", choices=["block", "weave"], default="weave")
    options = parser.parse_args()
    keyring = corpus.keyring("speed/0", options.setup)
    with tempfile.TemporaryDirectory() as name:
        rig = (options.data, Path(name), Path(name) / "keys.json", keyring)
        keyring.save(Path(name) / "keys.json")
        large_files(*rig)
        timing.use_one_core()
        against_peer(*rig, options.setup)
        short_posts(*rig)
        streams(*rig)


if __name__ == "__main__":
    main()
