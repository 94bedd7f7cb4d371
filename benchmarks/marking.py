"""What marking adds to generation time.

Whole runs differ by more than the mark costs, so the mark's own code is timed inside marked runs.
"""

import time
from unittest import mock

from benchmarks import corpus
from blockmark import Detector
from blockmark.generation import Sampling
from blockmark.marking.transformers_adapter import MarkingConfig, MarkProcessor


def overhead(generator, prompts, keyring):
    """Returns the seconds that a marked run takes, and the time in the mark's code as a share of the rest."""
    spent = 0.0

    def timed(owner, name):
        function = getattr(owner, name)

        def call(*arguments):
            nonlocal spent
            started = time.perf_counter()
            result = function(*arguments)
            spent += time.perf_counter() - started
            return result

        return mock.patch.object(owner, name, call)

    with timed(MarkProcessor, "__call__"), timed(MarkingConfig, "construct_processor"):
        started = time.perf_counter()
        generator.generate(prompts, keyring)
        total = time.perf_counter() - started
    return f"{total:.1f}", f"{spent / (total - spent):.1%}"


def main():
    options = corpus.arguments(__doc__).parse_args()
    generator, prompts = corpus.generator_and_prompts(options.data, "report", "block", quick=False)
    body = []
    for setup, top_k in (("block", 50), ("codebook", 50), ("weave", 50), ("weave", 0)):
        keyring = corpus.keyring("marking", setup)
        Detector(keyring)  # loads the tokenizer, as any earlier call would have
        generator.sampling = Sampling(max_tokens=200, min_tokens=200, top_k=top_k)
        body += [[setup, top_k or "off", size, *overhead(generator, prompts[:size], keyring)] for size in (1, 32)]
    corpus.table(["Scheme", "Top-k", "Batch", "Seconds for 200 tokens", "Added by marking"], body)


if __name__ == "__main__":
    main()
