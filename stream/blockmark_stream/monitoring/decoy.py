"""Checks calibration on the operator's own traffic, by scoring a sample under keys that mark nothing."""

import random
import secrets
import time
import zlib
from collections.abc import Callable, Sequence

import msgspec

from blockmark import Detector, Key, Keyring
from blockmark_stream.events import Batch, Event
from blockmark_stream.monitoring.metrics import DistinctTexts, ProcessorMetrics
from blockmark_stream.pipeline import Limits, Pipeline
from blockmark_stream.streams import Streams
from blockmark_stream.updates import finals_of

# The promise holds over the choice of key, so the decoy is drawn again and again.
_KEY_SECONDS = 600
_LIMITS = Limits(remember_closed=60, max_open=2000, max_closed=10_000)


class Decoy:
    """Its keys are never stored, and its updates go nowhere. Nor does its state follow a partition."""

    def __init__(self, build: Callable[[Keyring], Detector], share: float, metrics: ProcessorMetrics) -> None:
        self._build, self._share, self._metrics = build, share, metrics
        self._pipeline: Pipeline | None = None
        self._streams = Streams()
        self._texts = DistinctTexts()
        self._drawn = 0.0

    def sample(self, batch: Batch, real_keys: Sequence[Key]) -> None:
        if not self._share:
            return
        count = min(int(len(batch) * self._share + random.random()), len(batch))
        posts = [item for item in random.sample(batch, count) if type(item) is Event and item.seq is None]
        # A stream is taken whole or not at all.
        below = self._share * 2**32
        pieces = [e for e in batch if type(e) is Event and e.seq is not None and zlib.crc32(e.id.encode()) < below]
        if not (posts or pieces or self._streams):
            return
        now = time.monotonic()
        if self._pipeline is None or now - self._drawn > _KEY_SECONDS:
            decoys = (Key.from_secret(secrets.token_bytes(32), key.tokenizer, key.scheme) for key in real_keys)
            self._pipeline, self._drawn = Pipeline(self._build(Keyring(decoys)), _LIMITS), now
        chosen: Batch = [msgspec.structs.replace(event, time=now, offset=-1, passed=()) for event in posts + pieces]
        for update in finals_of(self._pipeline.step(self._streams, chosen, now).updates):
            # A stream that outlived its decoy key has no blocks.
            if update.verdict != "too_short" and update.blocks:
                self._metrics.decoy_trials.inc()
                if update.p_value < 1 and self._texts.is_new(update):
                    for level, hits in self._metrics.decoy_hits.items():
                        hits.inc(update.p_value <= level)
