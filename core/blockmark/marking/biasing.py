"""Works out what to add to the logits, from the tokens that a mark favours.

Arrays have a row for each text, and a column for each token on offer. They are NumPy's or torch's, as `xp` says,
so that logits on a device can stay there.
"""

import math
from types import ModuleType
from typing import Any

type Array = Any

# An end token this many nats below the best token is too unlikely to affect the text's length.
_NEGLIGIBLE = 5.0
# Stands for greedy decoding, which it matches to within rounding.
_COLDEST = 1e-7


def favour(xp: ModuleType, favoured: Array, delta: float, temperatures: Array) -> Array:
    """Returns the bias that raises the favoured tokens by `delta`, or forbids the others if that is infinite."""
    if math.isinf(delta):
        return xp.where(favoured, xp.zeros_like(temperatures), -math.inf)
    # A temperature above 1 would otherwise divide the mark away.
    return favoured * (delta * temperatures.clip(min=1))


def spare_forced_tokens(xp: ModuleType, bias: Array, logits: Array) -> None:
    """Clears a bias that forbids every token which the user's constraints allow. Such a token goes unmarked."""
    bias[xp.amax(logits + bias, 1) == -math.inf] = 0


def keep_chance_of_ending(xp: ModuleType, bias: Array, logits: Array, ends: list[int], temperatures: Array) -> None:
    """Sets the bias in the columns `ends` so that those tokens keep their probability.

    Without this, marked text runs on whenever the end token is on the wrong side of the split.
    """
    if not ends:
        return
    may_end = xp.amax(logits[:, ends], 1) > xp.amax(logits, 1) - _NEGLIGIBLE
    if not may_end.any():
        return
    plain, own, temperature = logits[may_end], bias[may_end], temperatures[may_end].clip(min=_COLDEST)
    plain[:, ends] = -math.inf
    marked = plain + own
    own[:, ends] = _total(xp, marked, temperature) - _total(xp, plain, temperature)
    own[xp.amax(marked, 1) == -math.inf] = 0  # ending is all that the mark allows
    bias[may_end] = own


def _total(xp: ModuleType, logits: Array, temperatures: Array) -> Array:
    """Returns, as a column, the logit of one token that would be as likely as all of a row's together."""
    top = xp.amax(logits, 1)[:, None]
    return top + temperatures * xp.log(xp.exp((logits - top) / temperatures).sum(1))[:, None]
