"""Holds a generation's tokens, for whatever is worked out from them."""

import abc
import array
import copy
from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.typing import NDArray


class History(abc.ABC):
    def __init__(self) -> None:
        self.written = array.array("q")
        """The model's own tokens."""

    def put(self, place: int, token: int) -> None:
        """Makes this token the last, at a place up to the present length."""
        if place < len(self.written):
            self._keep(place)
        self.written.append(token)

    def follow(self, tokens: NDArray[np.int64]) -> None:
        """Makes these the tokens."""
        shared = min(len(tokens), len(self.written))
        differ = np.flatnonzero(np.frombuffer(self.written[:shared], np.int64) != tokens[:shared])
        self._keep(kept := int(differ[0]) if len(differ) else shared)
        self.written.extend(tokens[kept:].tolist())

    def _keep(self, count: int) -> None:
        del self.written[count:]
        self._forget_beyond(count)

    @abc.abstractmethod
    def _forget_beyond(self, count: int) -> None:
        """Drops what has been worked out from any but this many first tokens."""

    def copy(self) -> Self:
        other = copy.copy(self)
        vars(other).update({name: copy.copy(value) for name, value in vars(self).items()})
        return other


def put_all(histories: Iterable[History], place: int, tokens: Iterable[int]) -> None:
    """Gives each history its token, all at one place."""
    for history, token in zip(histories, tokens, strict=True):
        history.put(place, token)
