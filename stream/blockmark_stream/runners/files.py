"""Runs the step over files and pipes. Its states stay in memory, and the end of the input ends them all."""

import logging
import queue
import threading
import time
from collections.abc import Iterable, Iterator

from blockmark_stream.records.events import Batch
from blockmark_stream.step import Output, States, Step

_TICK_SECONDS = 0.25
_AUTHORS_IN_MEMORY = 250_000

_log = logging.getLogger(__name__)


class FileRunner:
    def __init__(self, step: Step) -> None:
        self.step = step
        self._states = States()
        self._warned = False

    def apply(self, batch: Batch, silence: float = 0.0) -> Output:
        output = self.step.apply(self._states, batch, silence)
        self._states.forget_changes()
        if self._states.authors.unsaved > _AUTHORS_IN_MEMORY:
            self._states.authors.save()
        if output.evicted and not self._warned:
            self._warned = True
            _log.warning("too many streams are open, so the longest idle are being ended early")
        return output

    def finish(self) -> Iterator[Output]:
        return self.step.finish(self._states)


def with_silences(batches: Iterable[Batch]) -> Iterator[tuple[Batch, float]]:
    """Yields each batch of a pipe with the seconds waited for it, and empty batches while the pipe is silent."""
    arrived: queue.Queue[Batch | BaseException | None] = queue.Queue(2)

    def read() -> None:
        try:
            for batch in batches:
                arrived.put(batch)
            arrived.put(None)
        except BaseException as error:
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        started = time.monotonic()
        try:
            item = arrived.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            item = []
        if item is None:
            return
        if isinstance(item, BaseException):
            raise item
        # A longer wait means that this process was suspended, and not that the pipe was silent.
        yield item, min(time.monotonic() - started, 2 * _TICK_SECONDS)
