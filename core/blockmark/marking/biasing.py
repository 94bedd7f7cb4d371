"""Works out what to add to the logits, from the tokens that a mark favours.

All arrays have one entry for each token on offer.
"""

import math

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]

# An end token this many nats below the best token is too unlikely to affect the text's length.
_NEGLIGIBLE = 5.0
_FORBID_OR_ALLOW = np.array([-np.inf, 0], np.float32)


def favour(favoured: NDArray[np.bool_], delta: float, temperature: float) -> Logits:
    """Returns the bias that raises the favoured tokens by `delta`, or forbids the others if that is infinite."""
    if math.isinf(delta):
        return _FORBID_OR_ALLOW.take(favoured.view(np.uint8))
    bias = favoured.astype(np.float32)
    # A temperature above 1 would otherwise divide the mark away.
    bias *= delta * max(temperature, 1)
    return bias


def spare_forced_tokens(bias: Logits, logits: Logits, best: int) -> None:
    """Clears a bias that forbids every token which the user's constraints allow. Such a token goes unmarked."""
    if bias[best] == -np.inf and (logits + bias).max() == -np.inf:
        bias.fill(0)


def keep_chance_of_ending(bias: Logits, logits: Logits, best: int, ends: NDArray[np.intp], temperature: float) -> None:
    """Sets the bias at `ends` so that those tokens keep their probability.

    Without this, marked text runs on whenever the end token is on the wrong side of the split.
    """
    if not len(ends) or logits[ends].max() <= logits[best] - _NEGLIGIBLE:
        return
    plain = logits.copy()
    plain[ends] = -np.inf
    marked = plain + bias
    if marked.max() == -np.inf:  # ending is all that the mark allows
        bias.fill(0)
    else:
        bias[ends] = _total(marked, temperature) - _total(plain, temperature)


def _total(logits: Logits, temperature: float) -> float:
    """Returns the logit of one token that would be as likely as all of these together."""
    top = float(logits.max())
    if temperature == 0:
        return top
    with np.errstate(over="ignore"):  # some processors rule a token out with the lowest finite number
        weights = np.exp((logits - top) / temperature)
    return top + temperature * math.log(weights.sum())
