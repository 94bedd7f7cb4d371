"""Asks a language model how free each choice in a text was. It is given no prompt, and knows nothing of any key."""

import functools
import threading
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

from blockmark.errors import ConfigError
from blockmark.text.plain import plain_vocabulary
from blockmark.text.tokenizer import Tokenizer, Tokens, load_tokenizer

# A chat model expects to have been asked for something.
_REQUEST = [{"role": "user", "content": "Write something."}]
# The model reads no more than this, which bounds a look's time and memory.
_MOST_TOKENS = 600

Forecast = dict[int, NDArray[np.float32]]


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
        """Returns each token's log-probability, its distribution's entropy, and the highest probability in that.

        A token is named by the bytes before it in the text's plain reading, on which all tokenizers agree.
        """
        tokens = self._tokenizer.encode([text])[0][: self._room]
        if not len(tokens):
            return {}
        given = torch.tensor([self._prefix + tokens.tolist()], device=self._model.device)
        with self._busy, torch.inference_mode():
            logs = self._model(given[:, :-1], use_cache=False).logits[0, -len(tokens) :].float().log_softmax(1)
            chances, own = logs.exp(), logs.gather(1, given[0, -len(tokens) :, None])[:, 0]
            rows = torch.stack([own, torch.special.entr(chances).sum(1), chances.amax(1)], 1).numpy(force=True)
        lengths = self._lengths[tokens]
        return dict(zip((lengths.cumsum() - lengths)[lengths > 0].tolist(), rows[lengths > 0], strict=True))


@functools.lru_cache(maxsize=2)
def load_model(name: str) -> LanguageModel:
    """A service builds a detector for each new keyring, and they share the model."""
    return LanguageModel(name)


def advice_for(tokens: Tokens, tokenizer: Tokenizer, forecast: Forecast) -> NDArray[np.float32]:
    """Returns the forecast for each of a text's tokens, or NaN where none of the model's starts at the same place."""
    lengths = plain_vocabulary(tokenizer).lengths.take(tokens, mode="clip")
    unknown = np.full(3, np.nan, np.float32)
    rows = [forecast.get(place, unknown) for place in (lengths.cumsum() - lengths).tolist()]
    return np.array(rows, np.float32).reshape(-1, 3)
