"""A made-up language model, for planning without a real one. The real session and detector run on its tokens."""

import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers

from blockmark import Keyring, Session
from blockmark.text.tokenizer import Tokenizer, load_tokenizer

VOCABULARY = 4096
_CHOICES = 50
_SPACING = VOCABULARY // _CHOICES
_COLD = 1.2
_LOG_RANKS = np.log(np.arange(1, _CHOICES + 1))


class Style(NamedTuple):
    """Chances fall as a power of the rank, and the likeliest token has a random lead on top of that."""

    power: float
    lead: float
    """This is the lead's mean in a typical text, in nats."""
    by_text: float
    """This is the spread of that mean's logarithm. A few texts are far more predictable than the rest."""


# Fitted to the tokens that GPT-2 and SmolLM2-135M-Instruct sample at top-k 50, and to how often they take a bias.
PROSE, CHAT = Style(1.11, 0.6, 0.61), Style(1.17, 0.74, 0.35)


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


@functools.cache
def tokenizer() -> Tokenizer:
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"\u2581w{n}": n for n in range(VOCABULARY)}, "\u2581w0"))
    made.pre_tokenizer, made.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    made.save(path := str(Path(_folder().name) / "tokenizer.json"))
    return load_tokenizer(path)


def _logits(style: Style, length: int, temperature: float, rng: np.random.Generator) -> np.ndarray:
    """Returns logits of shape (length, choices), before the temperature."""
    # Cold sampling also steers a text to where the model is sure of itself.
    lead = style.lead * (1 + _COLD * max(1 - temperature, 0))
    logits = np.tile(-style.power * _LOG_RANKS, (length, 1))
    logits[:, 0] += rng.exponential(lead * rng.lognormal(0, style.by_text), length)
    return logits


def write(
    keyring: Keyring, payload: int, *, length: int, style: Style, temperature: float, rng: np.random.Generator
) -> list[int]:
    """Returns the tokens of one marked text. The keyring's key must be for `tokenizer()`."""
    seed = int(rng.integers(1 << 62))
    session = Session.create(keyring, payload, tokenizer=tokenizer().ref.name, temperature=temperature, seed=seed)
    offers = (rng.integers(VOCABULARY, size=(length, 1)) + _SPACING * np.arange(_CHOICES)) % VOCABULARY
    logits = _logits(style, length, temperature, rng).astype(np.float32)
    # The highest logit after adding Gumbel noise is a draw at this temperature.
    noisy = logits + temperature * rng.gumbel(size=logits.shape)
    text = np.empty(length, np.int64)
    for at, offered in enumerate(offers):
        if session.picks:
            text[at] = session.pick(text[:at], logits[at] / temperature, candidates=offered)
        else:
            bias = session.bias(text[:at], logits[at], candidates=offered)
            text[at] = offered[(noisy[at] + bias).argmax()]
    return [int(token) for token in text]
