"""What marking costs: generation time, and perplexity.

Whole runs differ by more than the mark costs, so the mark's own code is timed inside marked runs.
"""

import time
from unittest import mock

import torch

from benchmarks import corpus
from blockmark import Detector
from blockmark.generation import Generator, Sampling, hook


def overhead(generator, prompts):
    spent = 0.0

    def timed(function):
        def call(*arguments):
            nonlocal spent
            started = time.perf_counter()
            result = function(*arguments)
            spent += time.perf_counter() - started
            return result

        return call

    keyring = corpus.keyring("marking")
    with (
        mock.patch.object(hook.MarkProcessor, "__call__", timed(hook.MarkProcessor.__call__)),
        mock.patch.object(hook._Marking, "construct_processor", timed(hook._Marking.construct_processor)),
    ):
        started = time.perf_counter()
        marked = generator.generate(prompts, keyring)
    middle = time.perf_counter()
    plain = generator.generate(prompts, None)
    times = [f"{time.perf_counter() - middle:.1f}", f"{middle - started:.1f}"]
    return [len(prompts), *times, f"{spent / (middle - started - spent):.1%}"], marked, plain


@torch.no_grad()
def perplexity(generator, prompts, texts):
    losses = []
    for prompt, text in zip(prompts, texts, strict=True):
        tokens = torch.tensor([prompt + generator.encode_prompt(text)])
        labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < len(prompt), -100)
        losses.append(generator.model(tokens, labels=labels).loss)
    return torch.stack(losses).mean().exp().item()


def main():
    options = corpus.arguments(__doc__).parse_args()
    generator = Generator(corpus.MODEL, Sampling(max_tokens=200, min_tokens=200), seed=0)
    prompts = [generator.encode_prompt(row["prompt"])[:50] for row in corpus.rows(options.data, "c4")[500:532]]
    Detector(corpus.keyring("marking"))  # loads the tokenizer, as any earlier call would have
    single, _, _ = overhead(generator, prompts[:1])
    batch, marked, plain = overhead(generator, prompts)
    corpus.table(["Batch", "Unmarked, s", "Marked, s", "Time in the mark's code"], [single, batch])
    scores = [
        [name, f"{perplexity(generator, prompts, t):.1f}"] for name, t in (("Unmarked", plain), ("Marked", marked))
    ]
    corpus.table([f"{len(prompts)} texts", "Perplexity under the same model"], scores)


if __name__ == "__main__":
    main()
