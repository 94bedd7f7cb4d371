"""A sorted list of issued payloads that stays compact at ten million."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from blockmark.errors import ConfigError

# A list of up to this many payloads is stored beside the streams that opened with it, and each can have a lane.
MAX_SHORT_LIST = 10_000


class IdList:
    """Distinct payloads in order. It never changes, and two lists with the same payloads are equal."""

    def __init__(self, payloads: Iterable[int] | NDArray[Any]) -> None:
        """Takes whole numbers from 0 up, in any order. `Issued` checks them."""
        self._payloads = _distinct(_as_array(payloads))
        self._payloads.flags.writeable = False
        digest = hashlib.sha256()
        if self.is_short or self._payloads.dtype == object:
            digest.update(self.to_bytes())
        else:
            digest.update(b"uint64")
            digest.update(self._payloads.data)
        self.digest = digest.hexdigest()[:32]
        """Names the list in stored state."""

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            return cls(msgspec.json.decode(data, type=list[int]))
        except msgspec.DecodeError as error:
            raise ConfigError(f"a stored list of issued ids is damaged: {error}") from None

    def to_bytes(self) -> bytes:
        """Returns the list as JSON, such as b"[1,2]"."""
        return msgspec.json.encode(self._payloads.tolist())

    @property
    def is_short(self) -> bool:
        return len(self) <= MAX_SHORT_LIST

    def below(self, count: int) -> NDArray[Any]:
        """Returns the payloads that a key with `count` of them can carry, as a read-only array."""
        return self._payloads[: self._rank(count)]

    def _rank(self, payload: int) -> int:
        """Counts the payloads that are smaller than this one."""
        if not len(self) or payload > int(self._payloads[-1]):
            return len(self)
        # Given a Python int, NumPy would convert the whole array to floats.
        return int(self._payloads.searchsorted(np.array(payload, self._payloads.dtype)))

    def __contains__(self, payload: int) -> bool:
        rank = self._rank(payload)
        return rank < len(self) and int(self._payloads[rank]) == payload

    def __iter__(self) -> Iterator[int]:
        return map(int, self._payloads)

    def __len__(self) -> int:
        return len(self._payloads)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdList) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"IdList({len(self)} ids, digest={self.digest!r})"


def _as_array(payloads: Iterable[int] | NDArray[Any]) -> NDArray[Any]:
    """Returns a new array of 64-bit numbers, or of Python's own if one is larger."""
    numbers = payloads if isinstance(payloads, np.ndarray | list) else list(payloads)
    try:
        return np.array(numbers, "<u8")
    except OverflowError:
        return np.array([int(number) for number in numbers], object)


def _distinct(payloads: NDArray[Any]) -> NDArray[Any]:
    """Sorts in place and drops repeats, in a fraction of the time and memory that `np.unique` takes."""
    payloads.sort()
    is_new = np.ones(len(payloads), np.bool_)
    is_new[1:] = payloads[1:] != payloads[:-1]
    return payloads if is_new.all() else payloads[is_new]
