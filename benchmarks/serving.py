"""One marking step at a serving engine's size, on a GPU if there is one, beside vLLM's own watermark sampler.

No model runs. Each row follows a human text, so its opening does not end, which is the costliest case. Its logits fall
as a power of a token's rank, and the text's next token has a lead.
"""

import statistics
import time
from unittest import mock

import numpy as np
import torch
from vllm.v1.watermarking.gumbel import GumbelWatermarker

from benchmarks import corpus
from blockmark import Block, Key, Keyring, Session, Weave
from blockmark.marking import device, history, session
from blockmark.marking.transformers_adapter import MarkProcessor
from blockmark.text.tokenizer import load_tokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, STEPS = 151_936, 128
# On a CPU, vLLM's sampler would need gigabytes for a whole batch.
_PEER_ROWS = 256 if DEVICE == "cuda" else 8


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
        return time.perf_counter()
    return time.thread_time()


def logits_for(following, flat):
    ranks = torch.arange(1, WIDTH + 1, device=DEVICE)
    logits = (ranks.log() * (0 if flat else -1.1)).repeat(len(following), 1)
    leads = torch.full((len(following), 1), 0.0 if flat else 3.0, device=DEVICE)
    return logits.scatter_(1, following[:, None], leads)


def marking_steps(keyring, texts, flat):
    """Returns the mean seconds of a step and of its part on the host, and the bytes that it brings from the device."""
    name, whole, host, moved = keyring.keys[0].tokenizer.name, 0.0, 0.0, 0

    def timed(owner, method):
        function = getattr(owner, method)

        def call(*arguments):
            nonlocal host
            started = time.thread_time()
            result = function(*arguments)
            host += time.thread_time() - started
            return result

        return mock.patch.object(owner, method, call)

    def counted(tensor, numpy=torch.Tensor.numpy, **options):
        nonlocal moved
        moved += tensor.nbytes
        return numpy(tensor, **options)

    processor = MarkProcessor([Session.create(keyring, row % 64, tokenizer=name) for row in range(len(texts))])
    with (
        timed(session.Picking, "__init__"),
        timed(session.Picking, "choose"),
        timed(history, "put_all"),
        timed(device, "favoured_by"),
        mock.patch.object(torch.Tensor, "numpy", counted),
    ):
        for step in range(1, STEPS + 1):
            logits = logits_for(texts[:, step], flat)
            started = now()
            processor(texts[:, :step], logits)
            whole += now() - started
    return whole / STEPS, host / STEPS, moved / STEPS + texts[:, -1].nbytes


def peer_step(texts):
    marker, logits, seconds = GumbelWatermarker(42), logits_for(texts[:, 4], flat=False), []
    for _ in range(20 if DEVICE == "cuda" else 1):
        started = now()
        for first in range(0, len(texts), _PEER_ROWS):
            marker.sample(logits[first : first + _PEER_ROWS], texts[first : first + _PEER_ROWS, :4].contiguous())
        seconds.append(now() - started)
    return statistics.median(seconds)


def main():
    parser = corpus.arguments(__doc__)
    parser.add_argument("--tokenizer", required=True, help="one of about 150,000 tokens, such as Qwen's")
    parser.add_argument("--batch", type=int, default=256)
    options = parser.parse_args()
    tokenizer, batch, body = load_tokenizer(options.tokenizer), options.batch, []

    def batches(name):
        """Returns one to warm up on, as a server would have, and one to time."""
        rows = (tokenizer.encode([row["text"]])[0][: STEPS + 1] for row in corpus.rows(options.data, name))
        long = np.random.default_rng(0).permutation([row for row in rows if len(row) > STEPS]).astype(np.int64)
        return torch.tensor(long[: 2 * batch], device=DEVICE).split(batch)

    english = batches("c4")
    peer = peer_step(english[0])
    weave, block = (Keyring([Key.generate(options.tokenizer, scheme.create())]) for scheme in (Weave, Block))
    Session.create(weave, tokenizer=options.tokenizer).pick(range(300, 340), [0.0])  # loads the kernels
    languages = batches("multilingual")
    for name, keyring, texts, flat in (
        ("Weave, a server's first batch", weave, english[0], False),
        ("Weave, its second", weave, english[1], False),
        ("Weave, eleven languages, flat logits", weave, languages[0], True),
        ("Block, first batch", block, english[0], False),
    ):
        whole, host, moved = marking_steps(keyring, texts, flat)
        figures = [f"{1e6 * host / batch:.1f}", f"{moved / batch:,.0f}", f"{1e3 * whole:.2f}", f"{peer / whole:.2f}x"]
        body.append([name, *figures])
    print(f"On {DEVICE}, vLLM's sampler takes {1e3 * peer:.2f} ms for {batch} rows.")
    corpus.table(["Marking", "Host, µs a row", "Bytes a row from the device", "Whole step, ms", "Against vLLM's"], body)


if __name__ == "__main__":
    main()
