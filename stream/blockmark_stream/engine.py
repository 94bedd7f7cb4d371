"""The pipeline as a long-running service uses it: under a keyring that may change, and observed."""

from collections.abc import Callable, Sequence

from blockmark import Detector, Keyring
from blockmark_stream.authors import AuthorPost, Authors
from blockmark_stream.events import Batch
from blockmark_stream.monitoring.decoy import Decoy
from blockmark_stream.monitoring.metrics import ProcessorMetrics
from blockmark_stream.pipeline import Limits, Output, Pipeline
from blockmark_stream.pooling import pool
from blockmark_stream.reloading import Following
from blockmark_stream.streams import Streams


class Engine:
    def __init__(
        self,
        detectors: Following[Detector],
        build: Callable[[Keyring], Detector],
        decoy_share: float,
        limits: Limits | None = None,
        passed: Sequence[str] = (),
    ) -> None:
        """`build` makes a detector with the service's own settings, for the decoy keys."""
        assert detectors.current is not None
        self._detectors = detectors
        self._pipeline = Pipeline(detectors.current, limits, passed)
        self.metrics = ProcessorMetrics()
        self.metrics.watch_keyring(detectors, lambda detector: detector.keys)
        self._decoy = Decoy(build, decoy_share, self.metrics)

    @property
    def ready(self) -> bool:
        """False while every key is revoked."""
        return self._detectors.current is not None

    @property
    def detector(self) -> Detector:
        return self._detectors.current or self._pipeline.detector

    def step(self, streams: Streams, batch: Batch, now: float = 0.0) -> Output:
        self._pipeline.detector = detector = self.detector
        output = self._pipeline.step(streams, batch, now)
        self.metrics.observe(batch, output)
        self._decoy.sample(batch, detector.keys)
        return output

    def pool(self, authors: Authors, posts: Sequence[AuthorPost], now: float = 0.0) -> Output:
        self._pipeline.detector = self.detector
        output = pool(self._pipeline, authors, posts, now)
        self.metrics.observe_pooling(output)
        return output
