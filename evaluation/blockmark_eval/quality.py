"""Perplexity under the generating model, and BLEU and BERTScore against reference texts."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import sacrebleu
import torch

from blockmark import ConfigError
from blockmark_eval.bench import Bench, Sample
from blockmark_eval.shares import Mean

DEFAULT_ENCODER = "FacebookAI/roberta-base"


def perplexity(bench: Bench, samples: Sequence[Sample]) -> Mean:
    """The geometric mean over texts."""

    def losses() -> list[float]:
        return [_loss(bench, sample) for sample in samples if sample.text]

    inputs = ("loss", bench.writer.model, bench.writer.chat, [(sample.prompt, sample.text) for sample in samples])
    return Mean(*map(math.exp, Mean.of(bench.cache.get(list[float], inputs, losses))))


@torch.inference_mode()
def _loss(bench: Bench, sample: Sample) -> float:
    generator = bench.writer.generator
    prompt, own = generator.encode_prompt(sample.prompt), generator.tokenizer.encode([sample.text])[0].tolist()
    tokens = torch.tensor([prompt + own[: generator.sampling.max_tokens]], device=generator.model.device)
    if generator.model.config.is_encoder_decoder:
        return float(generator.model(tokens[:, : len(prompt)], labels=tokens[:, len(prompt) :]).loss)
    logits = generator.model(tokens, use_cache=False).logits[0, len(prompt) - 1 : -1]
    return float(torch.nn.functional.cross_entropy(logits.float(), tokens[0, len(prompt) :]))


def bleu(texts: Sequence[str], references: Sequence[str]) -> Mean:
    pairs = zip(texts, references, strict=True)
    return Mean.of([sacrebleu.sentence_bleu(text, [reference]).score for text, reference in pairs])


def bertscore(bench: Bench, texts: Sequence[str], references: Sequence[str], encoder: str = DEFAULT_ENCODER) -> Mean:
    def scores() -> list[float]:
        pairs = [pair for pair in zip(texts, references, strict=True) if all(map(str.strip, pair))]
        found = _scorer(encoder).score(*map(list, zip(*pairs, strict=True)), batch_size=16)[2].tolist() if pairs else []
        return found + [0.0] * (len(texts) - len(pairs))

    return Mean.of(bench.cache.get(list[float], ("bertscore", encoder, texts, references), scores))


@functools.lru_cache(maxsize=1)
def _scorer(encoder: str) -> Any:
    from bert_score import BERTScorer
    from bert_score.utils import model2layers
    from transformers import AutoConfig

    try:
        # The library knows the best layer under a model's short name.
        layers = model2layers.get(encoder.rpartition("/")[2]) or AutoConfig.from_pretrained(encoder).num_hidden_layers
        return BERTScorer(encoder, num_layers=layers)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot load encoder {encoder!r}: {str(error).splitlines()[0]}") from None
