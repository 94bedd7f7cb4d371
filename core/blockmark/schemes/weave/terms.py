"""What weave's kernels work on: a text's keyed numbers, and the terms on which they are weighed."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockmark.compiled import inline

# No evidence is allowed above this, so that none overflows.
CAP = 1e250
# Leaving out evidence is always safe, and less than this is not worth working out.
HOPELESS = 100.0
# A run that follows an opening counts only if it has this much evidence of its own.
OWN_EVIDENCE = 20.0
# How a key with an opening divides its alpha. Most marked texts are short, and end within their opening.
LAST_LOOK_SHARE, OPENING_SHARE, LEAD_SHARE, RUN_SHARE = 0.72, 0.13, 0.06, 0.09


class Keyed(NamedTuple):
    """Some scored tokens."""

    places: NDArray[np.int64]
    bets: NDArray[np.uint16]
    symbols: NDArray[np.uint8]
    rows: NDArray[np.int64]
    ratios: NDArray[np.float32]
    """A token multiplies value x of its symbol by `ratios[row + x]`: its bet's density of its number for x."""
    opening: NDArray[np.uint8]
    """Its number for the opening."""


class Terms(NamedTuple):
    """The bets, the code and the priors of one check."""

    densities: NDArray[np.float32]
    """Those of a run's bets."""
    opening_densities: NDArray[np.float32]
    sizes: NDArray[np.int64]
    """Each symbol's number of values."""
    checks: int
    syndromes: NDArray[np.uint16]
    solutions: NDArray[np.uint16]
    masks: NDArray[np.uint8]
    listed: NDArray[np.int64]
    """From `Code.packed_symbols`. It is empty for a blind check."""
    blind_share: float
    """The part of the prior over payloads that is spread over all of them,"""
    list_share: float
    """and the part that is spread over the listed ones."""
    opening_share: float
    """The share of alpha for an opening alone, which is 0 if texts have none,"""
    lead_share: float
    """for runs that follow an opening,"""
    run_share: float
    """and for runs alone."""
    cautious_spans: bool
    enough: float
    """The evidence from which spans, matched blocks and payloads are looked for."""


@inline
def rows_of(terms: Any) -> float:
    """Returns the number of rows of symbols that are a payload's, under any salt."""
    return float(terms.sizes[: -terms.checks].prod())


@inline
def part_of(keyed: Any, low: int, high: int) -> Any:
    places, bets, symbols, rows, ratios, opening = keyed
    own = slice(low, high)
    return Keyed(places[own], bets[own], symbols[own], rows[own], ratios, opening[own])
