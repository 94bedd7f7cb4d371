"""The pipeline as a long-running service uses it: under a keyring that may change."""

from collections.abc import Sequence

from blockmark import Detector
from blockmark_stream.events import Batch
from blockmark_stream.pipeline import Limits, Output, Pipeline
from blockmark_stream.reloading import Reloading
from blockmark_stream.streams import Streams


class Engine:
    def __init__(self, detectors: Reloading[Detector], limits: Limits, passed: Sequence[str]) -> None:
        assert detectors.current is not None
        self._detectors = detectors
        self._pipeline = Pipeline(detectors.current, limits, passed)

    @property
    def ready(self) -> bool:
        """False while every key is revoked."""
        return self._detectors.current is not None

    def step(self, streams: Streams, batch: Batch, now: float = 0.0) -> Output:
        self._pipeline.detector = self._detectors.current or self._pipeline.detector
        return self._pipeline.step(streams, batch, now)
