"""vLLM's built-in watermark: its own keyed function and detector, run on transformers' logits.

Benchmarks that use it run in the environment that `make install-vllm` builds.
"""

import hashlib

import torch
from transformers import LogitsProcessor
from vllm.v1.watermarking import gumbel

from blockmark import Key, Keyring
from blockmark.schemes import Vllm

DEFAULT = Vllm.create()


def _key(label):
    return int.from_bytes(hashlib.sha256(label.encode()).digest()[:8])


def imported(label, scheme, tokenizer):
    """Returns a keyring with which Blockmark reads this mark."""
    return Keyring([Key.from_secret(scheme.secret_of(_key(label), tokenizer.ref), tokenizer.ref, scheme)])


class Marker(LogitsProcessor):
    """It leaves a token unmarked if its context has come before.

    vLLM's server also leaves out the first tokens, which have no whole context. `from_the_start` marks those too.
    """

    def __init__(self, label, sampling, scheme=DEFAULT, from_the_start=False):
        dual = gumbel.DualKeyGumbelWatermarker(_key(label))
        single = scheme.dual_alpha is None
        self._markers = (
            [gumbel.GumbelWatermarker(_key(label))] if single else [dual.draft_watermarker, dual.target_watermarker]
        )
        self._sampling, self._scheme, self._from_the_start = sampling, scheme, from_the_start
        self._prompt_length = None

    def __call__(self, tokens, logits):
        self._prompt_length, width = self._prompt_length or tokens.shape[1], self._scheme.context_width
        contexts = torch.nn.functional.pad(tokens[:, self._prompt_length :], (width, 0), value=-1).unfold(1, width, 1)
        unmarked = (contexts[:, :-1] == contexts[:, -1:]).all(2).any(1)
        if not self._from_the_start:
            unmarked |= contexts[:, -1, 0] < 0
        # Its sampler's own rule, on only the tokens that top-k leaves. The others cannot win.
        best = (logits / self._sampling.temperature).topk(self._sampling.top_k)
        numbers = [marker.prf.uniform(contexts[:, -1], best.indices) for marker in self._markers]
        uniform = torch.where(torch.rand(len(logits), 1) < (self._scheme.dual_alpha or 0), numbers[-1], numbers[0])
        picks = best.indices.gather(1, (best.values - torch.log(-torch.log(uniform))).argmax(1, keepdim=True))
        return torch.where(unmarked[:, None], logits, torch.full_like(logits, -torch.inf).scatter_(1, picks, 0.0))


def detector(label, scheme=DEFAULT):
    if scheme.dual_alpha is None:
        return gumbel.GumbelWatermarkDetector(_key(label), scheme.context_width)
    return gumbel.DualKeyGumbelWatermarkDetector(_key(label), scheme.context_width, alpha=scheme.dual_alpha)


def p_value(label, tokens, scheme=DEFAULT):
    return detector(label, scheme).detect(list(tokens)).p_value
