"""Rewrites texts sentence by sentence with an instruction-tuned encoder-decoder model."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from blockmark import ConfigError

_SENTENCE = re.compile(r"\S.{0,299}?(?:[.!?](?=\s)|$)|\S.{0,299}", re.MULTILINE)
_BATCH = 64


@functools.lru_cache(maxsize=1)
def load(name: str) -> tuple[Any, Any]:
    try:
        model: Any = AutoModelForSeq2SeqLM.from_pretrained(name)
        return AutoTokenizer.from_pretrained(name), model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot load paraphraser {name!r}: {str(error).splitlines()[0]}") from None


def paraphrase(name: str, texts: Sequence[str]) -> list[str]:
    tokenizer, model = load(name)
    torch.manual_seed(0)
    sentences = sorted({sentence for text in texts for sentence in _SENTENCE.findall(text)}, key=lambda s: (len(s), s))
    rewritten = []
    for at in range(0, len(sentences), _BATCH):
        requests = [f"Paraphrase this sentence: {sentence}" for sentence in sentences[at : at + _BATCH]]
        inputs = tokenizer(requests, return_tensors="pt", padding=True).to(model.device)
        # Greedy decoding mostly copies its input.
        rows = model.generate(**inputs, do_sample=True, top_k=10, max_new_tokens=inputs["input_ids"].shape[1])
        rewritten.append(tokenizer.batch_decode(rows, skip_special_tokens=True))
    new = dict(zip(sentences, itertools.chain.from_iterable(rewritten), strict=True))
    return [_SENTENCE.sub(lambda sentence: new[sentence[0]], text) for text in texts]
