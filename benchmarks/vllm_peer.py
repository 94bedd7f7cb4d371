"""vLLM's built-in watermark: its own keyed function and detector, run from its wheel on transformers' logits.

The wheel is downloaded once. Only its watermarking modules are imported, so none of its dependencies is installed.
"""

import functools
import hashlib
import importlib
import subprocess
import sys
import types
from pathlib import Path

import torch
from transformers import LogitsProcessor

VERSION = "0.36.0"
_FOLDER = Path(__file__).parent.parent / ".cache" / "vllm-wheel"


@functools.cache
def _gumbel():
    if not (wheels := list(_FOLDER.glob(f"vllm-{VERSION}-*.whl"))):
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", _FOLDER]
        subprocess.run([*download, f"vllm=={VERSION}"], check=True)
        wheels = list(_FOLDER.glob(f"vllm-{VERSION}-*.whl"))
    # Empty parents keep vLLM's own __init__ files, which import the whole server, from running.
    for name in ("vllm", "vllm.config", "vllm.v1", "vllm.v1.watermarking"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(wheels[0].joinpath(*name.split(".")))]
    # These serve type hints, the dual-key mark and unmarked rows on a GPU.
    sys.modules["vllm.config.watermarking"] = types.SimpleNamespace(
        WatermarkContextScope=str, WatermarkPRFName=str, derive_watermark_key=None
    )
    sys.modules["vllm.v1.worker.gpu.sample.gumbel"] = types.SimpleNamespace(gumbel_sample=None)
    return importlib.import_module("vllm.v1.watermarking.gumbel")


def _key(label):
    return int.from_bytes(hashlib.sha256(label.encode()).digest()[:8])


class Marker(LogitsProcessor):
    """With vLLM's defaults: four generated tokens of context, and no mark where a context has come before."""

    def __init__(self, label, sampling):
        self._sampler, self._prompt_length = _gumbel().GumbelWatermarker(_key(label)), None
        self._sampling = sampling

    def __call__(self, tokens, logits):
        self._prompt_length = self._prompt_length or tokens.shape[1]
        padded = torch.nn.functional.pad(tokens[:, self._prompt_length :], (self._sampler.context_width, 0), value=-1)
        contexts = padded.unfold(1, self._sampler.context_width, 1)
        repeated = (contexts[:, :-1] == contexts[:, -1:]).all(2).any(1)
        # Its sampler's own rule, on only the tokens that top-k leaves. The others cannot win.
        best = (logits / self._sampling.temperature).topk(self._sampling.top_k)
        uniform = self._sampler.prf.uniform(contexts[:, -1], best.indices).clamp_min(torch.finfo(torch.float32).tiny)
        picks = best.indices.gather(1, (best.values - torch.log(-torch.log(uniform))).argmax(1, keepdim=True))
        return torch.where(repeated[:, None], logits, torch.full_like(logits, -torch.inf).scatter_(1, picks, 0.0))


def p_value(label, tokens):
    return _gumbel().GumbelWatermarkDetector(_key(label)).detect(list(tokens)).p_value
