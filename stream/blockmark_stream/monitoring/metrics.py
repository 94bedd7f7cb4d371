"""The metrics of processors and workers. Labels come from small fixed sets, and never hold an id or text."""

import abc
import collections
import operator
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from blockmark import Key, Result
from blockmark.errors import ErrorCode
from blockmark.result import Receipt
from blockmark_stream.inputs.reloading import Following
from blockmark_stream.records.events import AuthorPost, Batch, Deletion
from blockmark_stream.records.updates import Alert
from blockmark_stream.step.output import Evictable, Output

NO_KEY = "none"
DECOY_LEVELS = (0.01, 0.001, 0.0001)
_RATIOS = tuple(tenth / 10 for tenth in range(11))
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600)
_TOKENS = (31, 62, 93, 124, 155, 186, 248, 372, 496, 992)
_REMEMBERED_TEXTS = 100_000


class DistinctTexts:
    """Every copy of a flagged text is flagged, so copies must not add up to an alarm."""

    def __init__(self) -> None:
        self._seen: collections.OrderedDict[Hashable, None] = collections.OrderedDict()
        self._lock = threading.Lock()

    def is_new(self, result: Result) -> bool:
        # Copies have equal evidence, even when they are disguised.
        mark = (result.key_id, result.p_value, result.tokens)
        with self._lock:
            new = mark not in self._seen
            self._seen[mark] = None
            self._seen.move_to_end(mark)
            if len(self._seen) > _REMEMBERED_TEXTS:
                self._seen.popitem(last=False)
        return new


class _Gauges(Collector):
    """A family of gauges whose members are looked up at each scrape, so that none outlives its subject."""

    def __init__(self, name: str, text: str, labels: list[str], read: Callable[[], Mapping[Any, float]]) -> None:
        self._name, self._text, self._labels, self._read = name, text, labels, read

    def collect(self) -> Iterator[GaugeMetricFamily]:
        family = GaugeMetricFamily(self._name, self._text, labels=self._labels)
        for values, number in self._read().items():
            family.add_metric(list(map(str, values)), number)
        yield family


class _Metrics(abc.ABC):
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._own: dict[str, Any] = {"namespace": "blockmark", "registry": self.registry}
        self.ready = Gauge("ready", "1 while it can take work.", **self._own)
        self.rejections = Counter("rejections", "Records rejected.", ["code"], **self._own)
        # A counter that first appears above 0 shows no increase, so each starts at 0.
        for code in get_args(ErrorCode):
            self.rejections.labels(code)

    def watch_keyring(self, keyring: Following[Any], keys_of: Callable[[Any], Iterable[Key]]) -> None:
        def keys() -> dict[tuple[str, str], float]:
            current = keyring.current
            found = {(key.id, key.scheme.name): 1.0 for key in (keys_of(current) if current else ())}
            for key_id, _ in found:
                self._expect_key(key_id)
            return found

        keys()
        self.registry.register(_Gauges("blockmark_key_info", "The keys in use.", ["key", "scheme"], keys))
        broken = Gauge("keyring_broken", "1 while the keyring or the issued list cannot be used.", **self._own)
        broken.set_function(lambda: keyring.broken)

    def watch_ledger(self, is_up: Callable[[], bool]) -> None:
        Gauge("ledger_up", "1 while the ledger answers.", **self._own).set_function(is_up)

    @abc.abstractmethod
    def _expect_key(self, key_id: str) -> None:
        """Starts the counters that have this key as a label."""


class ProcessorMetrics(_Metrics):
    def __init__(self) -> None:
        super().__init__()
        own = self._own
        self._events = Counter("events", "Events and bad records read.", **own)
        self._verdicts = Counter("verdicts", "Final results.", ["key", "verdict"], **own)
        self._checked = Counter("blocks_checked", "Blocks of finished texts.", **own)
        self._matched = Counter("blocks_matched", "Those that match their designated codeword.", **own)
        self._alerts = Counter("alerts", "Streams and posts that crossed the threshold.", ["key"], **own)
        self._distinct = Counter("distinct_marked_texts", "The same, without copies.", ["key"], **own)
        self._pooled = Counter("pooled_posts", "Posts added to their authors' evidence.", **own)
        self._author_alerts = Counter("author_alerts", "Authors who crossed the threshold.", ["key"], **own)
        ratios = Histogram("match_ratio", "Of finished texts with a block.", ["verdict"], buckets=_RATIOS, **own)
        self._ratios = {verdict: ratios.labels(verdict) for verdict in ("watermarked", "not_detected", "too_short")}
        self._tokens = Histogram("tokens_to_detection", "Tokens seen at the alert.", buckets=_TOKENS, **own)
        self.latency = Histogram(
            "latency_seconds", "From the arrival of a batch's first event to its updates.", buckets=_SECONDS, **own
        )
        self.open_streams = Gauge("open_streams", "Streams that have not ended.", **own)
        evictions = Counter("evictions", "States and alerts given up early, to make room.", ["kind"], **own)
        self.evictions = {kind: evictions.labels(kind) for kind in get_args(Evictable)}
        self.doubts = Gauge("second_look_queue", "Posts that wait for a second look.", **own)
        looks = Counter("second_looks", "Second looks, by what they gave.", ["outcome"], **own)
        self._second_looks = {outcome: looks.labels(outcome) for outcome in ("watermarked", "not_detected", "failed")}
        self.second_look_seconds = Histogram("second_look_seconds", "The time of one.", buckets=_SECONDS, **own)
        receipts = Counter("receipts", "Final results that have a receipt.", ["outcome"], **own)
        self._receipts = {outcome: receipts.labels(outcome) for outcome in get_args(Receipt)}
        self.pending_receipts = Gauge("receipts_pending", "Flagged posts whose receipt is not settled.", **own)
        self.disk_full = Gauge("disk_full", "1 while the stored state cannot grow.", **own)
        self.decoy_trials = Counter("decoy_trials", "Texts long enough to judge, scored under a decoy key.", **own)
        hits = Counter("decoy_hits", "Distinct ones with a p-value within the level.", ["level"], **own)
        self.decoy_hits = {level: hits.labels(f"{level:g}") for level in DECOY_LEVELS}
        self._lags: dict[Any, float] = {}
        self.registry.register(
            _Gauges("blockmark_lag_records", "Records not yet read.", ["topic", "partition"], lambda: self._lags)
        )
        self._unflagged = {name: self._verdicts.labels(NO_KEY, name) for name in ("not_detected", "too_short")}
        self._texts = DistinctTexts()

    def _expect_key(self, key_id: str) -> None:
        self._verdicts.labels(key_id, "watermarked")
        self._alerts.labels(key_id)
        self._distinct.labels(key_id)
        self._author_alerts.labels(key_id)

    def set_partitions(self, partitions: Mapping[Any, tuple[int, int]]) -> None:
        """Takes the lag and the open streams of each (topic, partition) that is ours."""
        self._lags = {partition: lag for partition, (lag, _) in partitions.items()}
        self.open_streams.set(sum(streams for _, streams in partitions.values()))

    def observe(self, batch: Batch, output: Output) -> None:
        """Counts by the batch where it can, since one call to a metric costs a tenth of a short post."""
        if batch and not isinstance(batch[0], AuthorPost | Deletion):
            self._events.inc(len(batch))
        finals = [update.result for update in output.finals()]
        with_blocks = [result for result in finals if result.blocks or result.verdict != "too_short"]
        self._unflagged["too_short"].inc(len(finals) - len(with_blocks))
        if with_blocks:
            self._observe_finals(with_blocks)
        self._pooled.inc(output.pooled)
        for alert in output.alerts:
            self._observe_alert(alert)
        for rejection in output.rejections:
            self.rejections.labels(rejection.code).inc()
        for kind, count in output.evicted.items():
            self.evictions[kind].inc(count)

    def observe_second_look(self, result: Result | None, output: Output) -> None:
        """The post's verdict has been counted at its first look."""
        self._second_looks[result.verdict if result else "failed"].inc()
        for alert in output.alerts:
            self._observe_alert(alert)
            self.observe_receipts([alert.update.result])

    def observe_receipts(self, results: Iterable[Result]) -> None:
        for outcome in filter(None, map(operator.attrgetter("receipt"), results)):
            self._receipts[outcome].inc()

    def _observe_alert(self, alert: Alert) -> None:
        if alert.is_repeat:
            return
        result = alert.update.result
        # An author's posts count as one text, so that a wave of short posts is a surge too.
        self._distinct.labels(result.key_id).inc(self._texts.is_new(result))
        if alert.subject.kind == "author":
            self._author_alerts.labels(result.key_id).inc()
        else:
            self._alerts.labels(result.key_id).inc()
            self._tokens.observe(result.tokens)

    def _observe_finals(self, finals: list[Result]) -> None:
        counts = collections.Counter(map(operator.attrgetter("key_id", "verdict"), finals))
        for (key_id, verdict), count in counts.items():
            (self._verdicts.labels(key_id, verdict) if key_id else self._unflagged[verdict]).inc(count)
        self.observe_receipts(finals)
        self._checked.inc(sum(result.blocks for result in finals))
        self._matched.inc(sum(result.blocks_matched for result in finals))
        for result in finals:
            if result.match_ratio is not None:
                self._ratios[result.verdict].observe(result.match_ratio)


class WorkerMetrics(_Metrics):
    def __init__(self) -> None:
        super().__init__()
        own = self._own
        self.tokens = Counter("generated_tokens", "Tokens generated.", **own)
        self._checks = Counter(
            "self_checks", "Texts generated, by what detecting them gave.", ["key", "outcome"], **own
        )
        self.waiting_receipts = Gauge("receipts_unwritten", "Receipts that wait in memory for the ledger.", **own)
        self._ratios = Histogram("self_check_match_ratio", "Of those long enough to judge.", buckets=_RATIOS, **own)

    def _expect_key(self, key_id: str) -> None:
        for outcome in ("verified", "too_short", "weak", "wrong_payload"):
            self._checks.labels(key_id, outcome)

    def observe_text(self, key_id: str, payload: int, result: Result) -> None:
        if result.verdict == "watermarked":
            # A short text shows its mark before its id.
            outcome = "verified" if result.payload in (None, payload) else "wrong_payload"
        else:
            outcome = "too_short" if result.verdict == "too_short" else "weak"
        self._checks.labels(key_id, outcome).inc()
        if outcome != "too_short" and result.match_ratio is not None:
            self._ratios.observe(result.match_ratio)


class VllmMetrics:
    """They join vLLM's own, which it may gather from several processes."""

    def __init__(self, registry: CollectorRegistry) -> None:
        own: dict[str, Any] = {"namespace": "blockmark", "registry": registry}
        self.requests = Counter("vllm_requests", "Requests to generate, by what became of them.", ["outcome"], **own)
        for outcome in ("marked", "weak", "unmarked", "refused"):
            self.requests.labels(outcome)
        self.ledger_up = Gauge("ledger_up", "0 while the ledger fails.", multiprocess_mode="livemin", **own)
        own["multiprocess_mode"] = "livesum"
        self.keyring_broken = Gauge("keyring_broken", "1 while the keyring cannot be used.", **own)
        self.waiting_receipts = Gauge("receipts_unwritten", "Receipts that wait in memory for the ledger.", **own)
