"""Runs a Hugging Face model on batches of prompts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig
from transformers.generation.streamers import BaseStreamer
from transformers.utils import logging as transformers_logging

from blockmark.errors import ConfigError, InputError
from blockmark.keys import Key, Keyring
from blockmark.marking import Session, marking
from blockmark.marking.transformers_adapter import end_tokens_of, temperature_of
from blockmark.text.decoder import Decoder
from blockmark.text.tokenizer import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from blockmark.ledger import Ledger

# Called with a prompt's place in the batch, its next token and the text which that token completes.
# A token of None means that the text has ended, and comes with whatever text was still held back.
OnToken = Callable[[int, int | None, str], None]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Says how long texts are and how their tokens are drawn. A temperature of 0 is greedy."""

    max_tokens: int = 200
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0

    def __post_init__(self) -> None:
        rules = {
            "max-tokens must be at least 1": self.max_tokens >= 1,
            "min-tokens must be between 0 and max-tokens": 0 <= self.min_tokens <= self.max_tokens,
            "temperature must be 0 or more": 0 <= self.temperature < math.inf,
            "top-k must be 0 (off) or more": self.top_k >= 0,
            "top-p must be above 0 and at most 1": 0 < self.top_p <= 1,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ConfigError(rule)

    def arguments(self) -> dict[str, Any]:
        """Returns these settings as keyword arguments of `model.generate`."""
        lengths = {"max_new_tokens": self.max_tokens, "min_new_tokens": self.min_tokens, "num_beams": 1}
        if self.temperature == 0:
            return lengths | {"do_sample": False}
        truncation = {"top_k": self.top_k, "top_p": self.top_p}
        return lengths | truncation | {"do_sample": True, "temperature": float(self.temperature)}


class Generator:
    """Loads a decoder-only or encoder-decoder model by its folder or hub name, and writes with it.

    With `chat`, prompts are put in the model's chat template. None does that if it has one.
    """

    def __init__(self, model: str, sampling: Sampling, *, chat: bool | None = False, seed: int | None = None) -> None:
        self.name = model
        self.sampling = sampling
        self.tokenizer = load_tokenizer(model)
        transformers_logging.disable_progress_bar()
        device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            self._prompter: Any = AutoTokenizer.from_pretrained(model)
            self._has_encoder = AutoConfig.from_pretrained(model).is_encoder_decoder
            loader = AutoModelForSeq2SeqLM if self._has_encoder else AutoModelForCausalLM
            loaded: Any = loader.from_pretrained(model, dtype="auto" if device == "cuda" else torch.float32)
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot load model {model!r}: {str(error).splitlines()[0]}") from None
        self.model = loaded.to(device).eval()
        if chat and not self._prompter.chat_template:
            raise ConfigError(f"model {model} has no chat template; leave out --chat")
        self._chat = bool(self._prompter.chat_template) if chat is None else chat
        self._context = getattr(self.model.config.get_text_config(), "max_position_embeddings", math.inf)
        if sampling.max_tokens >= self._context:
            raise ConfigError(f"max-tokens must be below the model's context of {self._context} tokens")
        self._end_tokens = end_tokens_of(self.model.generation_config)
        self.seed(seed)

    @staticmethod
    def seed(seed: int | None) -> None:
        if seed is None:
            torch.seed()
        else:
            torch.manual_seed(seed)

    def key_in(self, keyring: Keyring) -> Key:
        """Returns the key that marks this model's output. Raises ConfigError if this decoding cannot carry it."""
        temperature = temperature_of(GenerationConfig(**self.sampling.arguments()))
        Session.create(keyring, tokenizer=self.name, temperature=temperature)
        return keyring.marking_key(self.tokenizer.ref.fingerprint)

    def has_key_in(self, keyring: Keyring) -> bool:
        return bool(keyring.marking_keys(self.tokenizer.ref.fingerprint))

    def encode_prompt(self, prompt: str) -> list[int]:
        """Returns a prompt's tokens. Raises InputError if it is empty or does not fit the model's context."""
        if not prompt.strip():
            raise InputError("empty_prompt", "the prompt is empty")
        if self._chat:
            prompt = self._prompter.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
            )
        tokens: list[int] = self._prompter.encode(prompt, add_special_tokens=not self._chat, verbose=False)
        # An encoder has the context to itself.
        new_tokens = 0 if self._has_encoder else self.sampling.max_tokens
        if len(tokens) + new_tokens > self._context:
            beside = f" and {new_tokens} new ones" if new_tokens else ""
            raise InputError(
                "prompt_too_long",
                f"the prompt's {len(tokens)} tokens{beside} exceed the model's context of {self._context}",
            )
        return tokens

    def generate(
        self,
        prompts: Sequence[list[int]],
        keyring: Keyring | None,
        payloads: Sequence[int] = (0,),
        on_token: OnToken | None = None,
        ledger: Ledger | None = None,
    ) -> list[str]:
        """Returns the continuations of encoded prompts: marked, or unmarked if `keyring` is None."""
        arguments = marking(keyring, payloads, tokenizer=self.name, ledger=ledger) if keyring else {}
        return self.run(prompts, arguments, on_token)

    def run(
        self, prompts: Sequence[list[int]], arguments: dict[str, Any], on_token: OnToken | None = None
    ) -> list[str]:
        """Returns the continuations of encoded prompts, under any further arguments of `model.generate`."""
        padding = self._end_tokens[0] if self._end_tokens else 0
        rows = [torch.tensor(prompt) for prompt in prompts]
        # A decoder goes on from the right edge, and an encoder may count positions from the left one.
        side = "right" if self._has_encoder else "left"
        tokens = pad_sequence(rows, batch_first=True, padding_value=padding, padding_side=side)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side)
        collector = _Collector(self.tokenizer, len(prompts), self._end_tokens, on_token)
        self.model.generate(
            input_ids=tokens.to(self.model.device),
            attention_mask=mask.to(self.model.device),
            pad_token_id=padding,
            streamer=collector,
            **self.sampling.arguments(),
            **arguments,
        )
        return collector.texts


class _Collector(BaseStreamer):
    """Decodes each row as it grows, so that the pieces always add up to the returned text."""

    def __init__(self, tokenizer: Tokenizer, rows: int, end_tokens: list[int], on_token: OnToken | None) -> None:
        self.texts = [""] * rows
        self._open = {row: Decoder(tokenizer) for row in range(rows)}
        self._end_tokens = end_tokens
        self._on_token = on_token or (lambda *_: None)
        self._prompt_seen = False

    def put(self, value: torch.Tensor) -> None:
        if not self._prompt_seen:
            self._prompt_seen = True
            return
        for row, token in enumerate(value.tolist()):
            if row not in self._open:
                continue
            if token in self._end_tokens:
                self._close(row)
            else:
                self._add(row, token, self._open[row].step(token))

    def end(self) -> None:
        for row in list(self._open):
            self._close(row)

    def _close(self, row: int) -> None:
        self._add(row, None, self._open.pop(row).held)

    def _add(self, row: int, token: int | None, piece: str) -> None:
        self.texts[row] += piece
        self._on_token(row, token, piece)
