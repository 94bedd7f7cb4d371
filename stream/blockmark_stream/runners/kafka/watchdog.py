"""Tells a processor that is stuck from one that is slow."""

import contextlib
import time
from collections.abc import Iterator

# How long a processor may make no progress, and wait for a rebalance, before it restarts.
PATIENCE_SECONDS = 30.0
GROUP_PATIENCE_SECONDS = 70.0


class Watchdog:
    """Faust's rebalancing has races that would otherwise leave partitions unread, with no error.

    Any piece of work counts as progress, however slowly they come. A restart would only meet the same work again.
    """

    def __init__(self) -> None:
        self._last_progress = time.monotonic()
        self._working = False

    def note_progress(self) -> None:
        self._last_progress = time.monotonic()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Surrounds a computation, which waits for nobody and so cannot be stuck."""
        self._working = True
        try:
            yield
        finally:
            self._working = False
            self.note_progress()

    def stalled_for(self) -> float:
        return 0.0 if self._working else time.monotonic() - self._last_progress

    def check(self, *, waits_for_group: bool) -> None:
        patience = GROUP_PATIENCE_SECONDS if waits_for_group else PATIENCE_SECONDS
        if self.stalled_for() > patience:
            raise TimeoutError(f"the partitions have made no progress for {patience:g} s")
