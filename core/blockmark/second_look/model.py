"""Asks a language model how free each choice in a text was. It is given no prompt, and knows nothing of any key."""

import functools
import threading
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

from blockmark.errors import ConfigError
from blockmark.schemes.base import Advice
from blockmark.text.plain import BLANK, plain_vocabulary
from blockmark.text.tokenizer import Tokenizer, Tokens, load_tokenizer

# A chat model expects to have been asked for something.
_REQUEST = [{"role": "user", "content": "Write something."}]
# The model reads no more than this, which bounds a look's time and memory.
_MOST_TOKENS = 600
_LIKELIEST = 8


class Step(NamedTuple):
    """What the model expected of one token."""

    summary: NDArray[np.float32]
    """The token's log-probability, its distribution's entropy, and the highest probability in that."""
    likeliest: list[int]
    chances: list[float]


class Forecast(NamedTuple):
    tokenizer: Tokenizer
    steps: dict[int, Step]
    """By the bytes before the token in the text's plain reading, on which all tokenizers agree."""


class LanguageModel:
    def __init__(self, name: str) -> None:
        self._tokenizer = load_tokenizer(name)
        self._lengths = plain_vocabulary(self._tokenizer).lengths
        transformers_logging.disable_progress_bar()
        device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            prompter: Any = AutoTokenizer.from_pretrained(name)
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                name, dtype="auto" if device == "cuda" else torch.float32
            )
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot load model {name!r} for the second look: {str(error).splitlines()[0]}") from None
        self._model = loaded.to(device).eval()
        if prompter.chat_template:
            request = prompter.apply_chat_template(_REQUEST, add_generation_prompt=True, tokenize=False)
            self._prefix: list[int] = prompter.encode(request, add_special_tokens=False)
        else:
            self._prefix = [prompter.eos_token_id if prompter.bos_token_id is None else prompter.bos_token_id]
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", 1 << 20)
        self._room = min(context - len(self._prefix), _MOST_TOKENS)
        self._busy = threading.Lock()

    def forecast(self, text: str) -> Forecast:
        tokens = self._tokenizer.encode([text])[0][: self._room]
        if not len(tokens):
            return Forecast(self._tokenizer, {})
        given = torch.tensor([self._prefix + tokens.tolist()], device=self._model.device)
        with self._busy, torch.inference_mode():
            logs = self._model(given[:, :-1], use_cache=False).logits[0, -len(tokens) :].float().log_softmax(1)
            chances, own = logs.exp(), logs.gather(1, given[0, -len(tokens) :, None])[:, 0]
            best = chances.topk(_LIKELIEST)
            summaries = torch.stack([own, torch.special.entr(chances).sum(1), best.values[:, 0]], 1).numpy(force=True)
        steps = map(Step, summaries, best.indices.tolist(), best.values.tolist(), strict=True)
        lengths = self._lengths[tokens]
        placed = zip((lengths.cumsum() - lengths).tolist(), lengths, steps, strict=True)
        return Forecast(self._tokenizer, {place: step for place, length, step in placed if length})


@functools.lru_cache(maxsize=2)
def load_model(name: str) -> LanguageModel:
    """A service builds a detector for each new keyring, and they share the model."""
    return LanguageModel(name)


def advice_for(tokens: Tokens, tokenizer: Tokenizer, forecast: Forecast) -> Advice:
    """Returns the advice for a text's tokens. There is none where no token of the model's starts at the same place."""
    vocabulary, pieces = plain_vocabulary(tokenizer), _pieces_of(forecast.tokenizer, tokenizer)
    lengths, shape = vocabulary.lengths.take(tokens, mode="clip"), (len(tokens), _LIKELIEST)
    advice = Advice(
        np.full((len(tokens), 3), np.nan, np.float32), np.zeros(shape, np.uint32), np.zeros(shape, np.float32)
    )
    for index, place in enumerate((lengths.cumsum() - lengths).tolist()):
        if (step := forecast.steps.get(place)) is None:
            continue
        advice.forecast[index] = step.summary
        rivals: defaultdict[int, float] = defaultdict(float)
        for piece, chance in zip(pieces.take(step.likeliest, mode="clip").tolist(), step.chances, strict=True):
            if piece not in (BLANK, vocabulary.pieces.take(tokens[index], mode="clip")):
                rivals[piece] += chance
        advice.rivals[index, : len(rivals)] = list(rivals)
        advice.rival_chances[index, : len(rivals)] = list(rivals.values())
    return advice


@functools.lru_cache(maxsize=16)
def _pieces_of(models: Tokenizer, keys: Tokenizer) -> Tokens:
    return plain_vocabulary(keys).pieces_of(plain_vocabulary(models))
