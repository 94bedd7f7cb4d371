"""Bounds the time that a service's detection spends waiting for the ledger."""

import time
from collections.abc import Callable

from blockmark import Result

_SHARE = 0.3
# In seconds: the longest wait, and the shortest that is worth starting.
_LONGEST, _SHORTEST = 0.5, 0.1


class Patience:
    def __init__(self) -> None:
        self._seconds, self._last = _LONGEST, time.monotonic()

    def spend(self, ask: Callable[[float], Result]) -> Result:
        """Calls `ask` with the seconds that it may wait, which may be none."""
        started = time.monotonic()
        self._seconds = min(self._seconds + _SHARE * (started - self._last), _LONGEST)
        result = ask(self._seconds if self._seconds > _SHORTEST else 0.0)
        self._last = time.monotonic()
        self._seconds = max(self._seconds - (self._last - started), 0.0)
        return result
