"""The step as a service runs it: under a keyring that may change, and observed."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from blockmark import Detector
from blockmark_stream.inputs.reloading import Following
from blockmark_stream.monitoring.decoy import Decoy
from blockmark_stream.monitoring.metrics import ProcessorMetrics
from blockmark_stream.records.events import Batch, lengths_in
from blockmark_stream.step import Limits, Output, Patience, States, Step

NO_KEY = "every key is revoked; add one with `blockmark keygen`"
# Work on more than any of these takes long enough to be done on another thread, where it holds up nothing else.
QUICK_BYTES = 1 << 15
_QUICK_RECORDS = 32
_QUICK_LENGTH = 1 << 14


def is_quick(batch: Batch) -> bool:
    return len(batch) <= _QUICK_RECORDS and sum(lengths_in(batch)) <= _QUICK_LENGTH


async def aside_unless[T](quick: bool, function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function here if it is quick, and otherwise on another thread."""
    return function(*arguments) if quick else await asyncio.to_thread(function, *arguments)


class LiveStep:
    def __init__(
        self,
        detectors: Following[Detector],
        decoy_share: float = 0.0,
        limits: Limits | None = None,
        passed: Sequence[str] = (),
    ) -> None:
        assert detectors.current is not None
        self._detectors, self._passed = detectors, passed
        self._last_detector = detectors.current
        self.limits = limits or Limits()
        self.patience = Patience()
        self.metrics = ProcessorMetrics()
        self.metrics.watch_keyring(detectors, lambda detector: detector.keys)
        self._decoy = Decoy(detectors.current, decoy_share, self.metrics)

    @property
    def ready(self) -> bool:
        """False while every key is revoked. A runner may then apply only deletions, and let no time pass."""
        return self._detectors.current is not None

    @property
    def detector(self) -> Detector:
        self._last_detector = self._detectors.current or self._last_detector
        return self._last_detector

    def apply(self, states: States, batch: Batch, silence: float = 0.0, limits: Limits | None = None) -> Output:
        """A runner that is out of room passes tighter `limits`, which end the longest silent states."""
        step = Step(self.detector, limits or self.limits, self._passed, self.patience)
        output = step.apply(states, batch, silence)
        self.metrics.observe(batch, output)
        self._decoy.sample(batch, step.detector)
        return output
