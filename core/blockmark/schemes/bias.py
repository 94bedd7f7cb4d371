"""What a bias on the logits achieves on typical text."""

import functools
import math

import numpy as np

from blockmark.bounds import embedding_error
from blockmark.errors import ConfigError

MAX_DELTA = 30.0
# The chances that a model gives to the parts of a random split are close to Dirichlet. This is GPT-2's concentration.
TYPICAL_SPREAD = 3.0


def check_delta(delta: float) -> None:
    if not 0 < delta <= MAX_DELTA:
        raise ConfigError(f"delta must be above 0 and at most {MAX_DELTA:g}, not {delta}")


def describe_bias(delta: float) -> str:
    return "hard" if math.isinf(delta) else f"delta {delta:g}"


@functools.cache
def typical_error(delta: float, alphabet: int = 2) -> float:
    """The share of tokens that are off target: the paper's Theorem 4, averaged over the target side's mass."""
    logits = np.linspace(-60, 20, 400)
    mass, rest = 1 / (1 + np.exp(-logits)), 1 / (1 + np.exp(logits))
    weights = (mass * rest ** (alphabet - 1)) ** (TYPICAL_SPREAD / alphabet)
    # A model leaves some chance on every side.
    errors = [embedding_error(min(delta, MAX_DELTA), max(share, 1e-3 / alphabet)) for share in mass.tolist()]
    return float(np.average(errors, weights=weights))


def relative_strength(delta: float, alphabet: int = 2) -> float:
    """How far above chance tokens are on target, as a share of the same for two sides at delta 3. At most 1."""
    return min((1 - typical_error(delta, alphabet) * alphabet / (alphabet - 1)) / (1 - 2 * typical_error(3.0)), 1)
