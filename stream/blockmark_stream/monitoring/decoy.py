"""Checks calibration on the operator's own traffic, by scoring a sample under keys that mark nothing."""

import logging
import random
import threading
import time
import zlib

import msgspec

from blockmark import Detector
from blockmark_stream.monitoring.metrics import DistinctTexts, ProcessorMetrics
from blockmark_stream.records.events import Batch, Event
from blockmark_stream.step import Limits, States, Step

# The promise holds over the choice of key, so the decoy is drawn again and again.
_KEY_SECONDS = 600
_LIMITS = Limits(remember_closed=60, max_open=2000, max_closed=10_000)

_log = logging.getLogger(__name__)


class Decoy:
    """Its keys are never stored, and its updates go nowhere. Whatever happens to it, real traffic goes on."""

    def __init__(self, real: Detector, share: float, metrics: ProcessorMetrics) -> None:
        self._share, self._metrics = share, metrics
        self._states = States(pools_here=False)
        self._texts = DistinctTexts()
        self._busy = threading.Lock()
        self._step: Step | None = None
        self._drawn = self._sampled = time.monotonic()
        if share:
            self._draw(real)

    def sample(self, batch: Batch, real: Detector) -> None:
        chosen = self._choose(batch) if self._share else []
        # A sample that another thread would have to wait for is not worth taking.
        if not (chosen or self._states.open) or not self._busy.acquire(blocking=False):
            return
        try:
            if time.monotonic() - self._drawn > _KEY_SECONDS:
                self._drawn = time.monotonic()
                # With a long issued list, drawing takes seconds.
                threading.Thread(target=self._draw, args=[real], daemon=True, name="decoy").start()
            if self._step:
                self._score(self._step, chosen)
        finally:
            self._busy.release()

    def _draw(self, real: Detector) -> None:
        try:
            self._step = Step(real.decoy(), _LIMITS)
        except Exception as error:
            _log.error("cannot draw a new decoy key, because of %s; calibration is checked less", type(error).__name__)

    def _choose(self, batch: Batch) -> list[Event]:
        count = min(int(len(batch) * self._share + random.random()), len(batch))
        posts = [item for item in random.sample(batch, count) if type(item) is Event and item.seq is None]
        # A stream is taken whole or not at all.
        below = self._share * 2**32
        pieces = [e for e in batch if type(e) is Event and e.seq is not None and zlib.crc32(e.name.encode()) < below]
        return [msgspec.structs.replace(event, time=0.0, offset=-1, passed=(), author=None) for event in posts + pieces]

    def _score(self, step: Step, events: list[Event]) -> None:
        before, self._sampled = self._sampled, time.monotonic()
        output = step.apply(self._states, events, silence=self._sampled - before)
        self._states.forget_changes()
        for result in (update.result for update in output.finals()):
            # A stream that outlived its decoy key has no blocks.
            if result.verdict != "too_short" and result.blocks:
                self._metrics.decoy_trials.inc()
                if result.p_value < 1 and self._texts.is_new(result):
                    for level, hits in self._metrics.decoy_hits.items():
                        hits.inc(result.p_value <= level)
