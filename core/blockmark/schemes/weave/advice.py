"""Turns a language model's advice into bets: on each piece's keyed number, and against those of its rivals.

A *rival* is a piece that the generator might have chosen, and did not. It lost the race, so its number u is low: if its
chance was p, u has a density in proportion to 1 - u ** (1 / p - 1). On unmarked text it is as uniform as any other.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockmark.schemes.weave.bets import NUMBERS, Bets, fit, softmax

# For a rival that had no chance, and for chances from 3% to 77%.
RIVAL_SHAPES = np.column_stack([np.ones(256), 1 - NUMBERS[:, None] ** (32, 8, 2, 0.3)])
# A rival that is less likely than this would add more work than evidence.
LEAST_RIVAL = 0.03


def own_features(forecast: NDArray[np.float32], shares: NDArray[Any]) -> NDArray[np.float64]:
    """Returns what is known of each token: the model's forecast, and the `shares` of its bet without advice."""
    known = np.asarray(~np.isnan(forecast).any(axis=1))
    own, entropy, top = np.where(known[:, None], forecast, 0).T.astype(np.float64)
    # A floor keeps an absurd forecast, such as that of a token which the model has ruled out, within bounds.
    surprise = np.clip(-own, 0, 12)
    columns = [np.log(0.05 + surprise), surprise / 4, np.log(0.05 + entropy), entropy / 2, top, known]
    return np.column_stack([*columns, np.log(shares[:, -2:].sum(axis=1)) + 2])


def rival_features(of_its_token: NDArray[np.float64], chances: NDArray[np.float32]) -> NDArray[np.float64]:
    return np.column_stack([of_its_token, np.log(chances) / 2 + 1, 2 * chances])


def own_bets(features: NDArray[np.float64]) -> Bets:
    return Bets(_run(fit().adviser, features))


def rival_bets(features: NDArray[np.float64]) -> Bets:
    return Bets(_run(fit().rival_adviser, features), RIVAL_SHAPES)


def _run(network: list[list[list[float]]], features: NDArray[np.float64]) -> NDArray[np.float64]:
    hidden, last = map(np.array, network)
    return softmax(np.tanh(features @ hidden[:-1] + hidden[-1]) @ last[:-1] + last[-1])
