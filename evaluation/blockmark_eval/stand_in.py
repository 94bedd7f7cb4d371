"""A made-up language model, for planning without a real one. The real markers and detector run on its tokens."""

import functools
import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers

from blockmark.schemes.base import BiasMarker, Marker
from blockmark.text.tokenizer import Tokenizer, load_tokenizer

VOCABULARY = 4096
_CHOICES = 50
_COLD = 1.2
_LOG_RANKS = np.log(np.arange(1, _CHOICES + 1))


class Style(NamedTuple):
    """Chances fall as a power of the rank, and the likeliest token has a random lead on top of that."""

    power: float
    lead: float
    """Its mean in a typical text, in nats."""
    by_text: float
    """The spread of its logarithm. A few texts are far more predictable than the rest."""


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
    """(length, choices), before the temperature."""
    # Cold sampling also steers a text to where the model is sure of itself.
    lead = style.lead * (1 + _COLD * max(1 - temperature, 0))
    logits = np.tile(-style.power * _LOG_RANKS, (length, 1))
    logits[:, 0] += rng.exponential(lead * rng.lognormal(0, style.by_text), length)
    return logits


def write(
    marker: Marker, payload: int, length: int, style: Style, temperature: float, rng: np.random.Generator
) -> list[int]:
    text: list[int] = []
    offers = (rng.integers(VOCABULARY, size=(length, 1)) + 81 * np.arange(_CHOICES)) % VOCABULARY
    noises = temperature * rng.gumbel(size=(length, _CHOICES))
    for tokens, logits, noise in zip(offers, _logits(style, length, temperature, rng), noises, strict=True):
        if isinstance(marker, BiasMarker):
            bias = 1e3 if math.isinf(marker.delta) else marker.delta * max(temperature, 1)
            text.append(int(tokens[np.argmax(logits + noise + bias * marker.favoured(payload, text)[tokens])]))
        else:
            chances = np.exp(logits / temperature)
            text.append(marker.pick(payload, marker.context(text), tokens, chances / chances.sum(), rng))
    return text
