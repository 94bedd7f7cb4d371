"""Perplexity, repetition and length of marked and unmarked text, on the same prompts, with a key for each few."""

import numpy as np
import torch

from benchmarks import corpus
from blockmark.generation import Sampling

PER_KEY = 16


@torch.no_grad()
def measures(generator, prompt, tokens):
    """Log-perplexity under the same model, the share of 4-grams that repeat, and the length."""
    whole = torch.tensor([prompt + tokens])
    labels = whole.masked_fill(torch.arange(whole.shape[1]) < len(prompt), -100)
    grams = [tuple(tokens[at : at + 4]) for at in range(len(tokens) - 3)]
    loss = generator.model(whole, labels=labels).loss.item() if tokens else np.nan
    return loss, 1 - len(set(grams)) / len(grams) if grams else np.nan, len(tokens)


def main():
    parser = corpus.arguments(__doc__)
    parser.add_argument("--texts", type=int, default=512)
    options = parser.parse_args()
    generator, prompts = corpus.generator_and_prompts(options.data, "report", "weave")
    generator.sampling, body = Sampling(max_tokens=200), []
    for setup in (None, "weave"):
        rows = []
        for first in range(0, options.texts, PER_KEY):
            some = prompts[first : first + PER_KEY]
            made = [[] for _ in some]

            def keep(row, token, _piece, made=made):
                made[row] += [] if token is None else [token]

            generator.generate(some, setup and corpus.keyring(f"quality/{first}", setup), range(len(some)), keep)
            rows += [measures(generator, prompt, tokens) for prompt, tokens in zip(some, made, strict=True)]
        means, errors = np.nanmean(rows, axis=0), 1.96 * np.nanstd(rows, axis=0) / np.sqrt(len(rows))
        low, high = np.exp([means[0] - errors[0], means[0] + errors[0]])
        perplexity = f"{np.exp(means[0]):.1f} ({low:.1f} to {high:.1f})"
        body.append(
            [setup or "unmarked", perplexity, f"{means[1]:.3f} ± {errors[1]:.3f}", f"{means[2]:.0f} ± {errors[2]:.0f}"]
        )
    corpus.table([f"{options.texts} texts, 95% intervals", "Perplexity", "Repeated 4-grams", "Tokens"], body)


if __name__ == "__main__":
    main()
