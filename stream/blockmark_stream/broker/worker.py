"""Reads prompts from Kafka, and publishes marked text while it is being generated."""

import concurrent.futures
import contextlib
import logging
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kafka import ConsumerRebalanceListener, KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.errors import KafkaError

from blockmark import Detector, InputError, Keyring, LedgerError
from blockmark.generation import Generator
from blockmark_stream.broker.connection import Broker, BrokerError
from blockmark_stream.broker.producer import Producer, StreamWriter
from blockmark_stream.broker.records import json_of, origin_of
from blockmark_stream.inputs.reloading import Reloading
from blockmark_stream.monitoring.metrics import WorkerMetrics
from blockmark_stream.records.events import Rejection
from blockmark_stream.records.json_values import decode_record, elements
from blockmark_stream.records.prompts import Prompt, read_prompt
from blockmark_stream.records.updates import encode

if TYPE_CHECKING:
    from blockmark import Ledger

TOKENS_PER_PIECE = 4
_POLL_MILLISECONDS = 200
# Once one prompt has come, this long is spent gathering others to share its batch.
_GATHER_SECONDS = 0.25
# The consumer is polled throughout generation, so only a hung process takes this long.
_MAX_POLL_MILLISECONDS = 180_000

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerOptions:
    group: str
    batch_size: int
    payload: int
    send_tokens: bool
    ledger: Ledger | None = None


@dataclass
class _Text:
    writer: StreamWriter
    tokens: list[int] = field(default_factory=list)
    characters: str = ""


class Worker(ConsumerRebalanceListener):
    def __init__(
        self,
        broker: Broker,
        generator: Generator,
        keyrings: Reloading[Keyring],
        options: WorkerOptions,
        metrics: WorkerMetrics,
    ) -> None:
        self._broker, self._generator, self._keyrings, self._options = broker, generator, keyrings, options
        self._metrics = metrics
        self._producer = Producer(broker)
        self._consumer = broker.connect(
            KafkaConsumer,
            group_id=options.group,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            isolation_level="read_committed",
            allow_auto_create_topics=False,
            metadata_max_age_ms=30_000,
            session_timeout_ms=10_000,
            heartbeat_interval_ms=1000,
            max_poll_interval_ms=_MAX_POLL_MILLISECONDS,
        )
        self._revision = 0
        self._rebalances = 0
        self._stop = threading.Event()

    def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        self._rebalances += 1

    def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        _log.info("reading prompts from %d partitions", len(list(assigned)))

    def run(self, stop: threading.Event) -> None:
        """Returns once `stop` is set and the batch in hand is done."""
        self._stop = stop
        self._consumer.subscribe([self._broker.topic("prompts")], listener=self)
        with contextlib.closing(self._consumer), self._producer, concurrent.futures.ThreadPoolExecutor(1) as model:
            while not stop.is_set():
                try:
                    self._serve_batch(model)
                except (KafkaError, BrokerError, LedgerError, InputError) as error:
                    if "Authorization" in str(error):
                        raise BrokerError(f"the broker refuses this user: {error}") from None
                    _log.error("the batch will be tried again, because of %s", error)
                    stop.wait(1)
                    self._rewind()

    def _serve_batch(self, model: concurrent.futures.Executor) -> None:
        if self._keyrings.current is None:
            self._stay_in_group()
            return
        records = self._gather()
        keyring = self._keyrings.current
        if not records or keyring is None:
            self._rewind(records)
            return
        prompts = self._read_prompts(records, keyring)
        # Reversed, so that each partition's first record wins.
        starts = {TopicPartition(record.topic, record.partition): record.offset for record in reversed(records)}
        ends = {TopicPartition(record.topic, record.partition): record.offset + 1 for record in records}
        first_revision = self._reserve_revisions(starts, len(prompts))
        work = model.submit(self._generate, prompts, keyring, first_revision)
        try:
            while not work.done():
                self._stay_in_group()
        finally:
            work.result()
        self._commit(ends)

    def _gather(self) -> list[Any]:
        # A member that leads its group before it knows the topic assigns nothing, and may not try again for minutes.
        self._consumer.partitions_for_topic(self._broker.topic("prompts"))
        self._consumer.resume(*self._consumer.paused())
        records: list[Any] = []
        deadline = None
        while len(records) < self._options.batch_size and time.monotonic() < (deadline or float("inf")):
            before = self._rebalances
            fetched = self._consumer.poll(_POLL_MILLISECONDS, self._options.batch_size - len(records))
            if self._rebalances != before:
                records = []  # the group has rewound us to them
            records += [record for batch in fetched.values() for record in batch]
            if not records:
                break
            deadline = deadline or time.monotonic() + _GATHER_SECONDS
        return records

    def _stay_in_group(self) -> None:
        """Polls without taking prompts."""
        self._consumer.pause(*self._consumer.assignment())
        # A rebalance within the poll brings partitions that are not paused yet.
        self._rewind([record for batch in self._consumer.poll(_POLL_MILLISECONDS).values() for record in batch])

    def _rewind(self, records: list[Any] | None = None) -> None:
        """Goes back to these records, or else to the committed offsets."""
        if records is None:
            self._consumer.unsubscribe()
            self._consumer.subscribe([self._broker.topic("prompts")], listener=self)
        for record in reversed(records or []):
            self._consumer.seek(TopicPartition(record.topic, record.partition), record.offset)

    def _read_prompts(self, records: list[Any], keyring: Keyring) -> list[Prompt]:
        key, options, read = self._generator.key_in(keyring), self._options, []
        for record in records:
            try:
                value = decode_record(json_of(record.value or b""))
            except InputError as error:
                value = error
            for item, origin in elements(value, origin_of(record)):
                read.append(read_prompt(item, origin, self._generator, key, options.payload, options.ledger))
        # Only now, since a ledger that is down has the records read again and again.
        for rejection in (item for item in read if isinstance(item, Rejection)):
            self._producer.send_record(encode(rejection), rejection.origin.encode(), self._broker.topic("rejected"))
            self._metrics.rejections.labels(rejection.code).inc()
        return [item for item in read if isinstance(item, Prompt)]

    def _committed(self, tp: TopicPartition) -> OffsetAndMetadata:
        return self._consumer.committed(tp, metadata=True) or OffsetAndMetadata(-1, "", -1)

    def _reserve_revisions(self, starts: dict[TopicPartition, int], count: int) -> int:
        """Revisions above those of every earlier attempt at these prompts, whichever worker made it.

        The highest is stored with the group's offsets before any is used, so no clock has to be right. The
        time only orders prompts that reuse an id on different partitions.
        """
        used = (self._committed(tp).metadata for tp in starts)
        first = 1 + max(self._revision, time.time_ns() // 1_000_000, *(int(u) for u in used if u.isdecimal()))
        self._revision = first + count
        self._consumer.commit({tp: OffsetAndMetadata(at, str(self._revision), -1) for tp, at in starts.items()})
        return first

    def _commit(self, ends: dict[TopicPartition, int]) -> None:
        """A partition that another worker has taken up meanwhile is left to its higher revision."""
        ours = {}
        for tp, offset in ends.items():
            if tp in self._consumer.assignment() and self._committed(tp).metadata == str(self._revision):
                ours[tp] = OffsetAndMetadata(offset, str(self._revision), -1)
                self._consumer.seek(tp, offset)  # a rebalance during the batch has rewound it
        if ours:
            self._consumer.commit(ours)

    def _generate(self, prompts: list[Prompt], keyring: Keyring, first_revision: int) -> None:
        size = self._options.batch_size
        for first in range(0, len(prompts), size):
            self._generate_batch(prompts[first : first + size], keyring, first_revision + first)
            self._await_receipts()
        self._producer.flush()

    def _await_receipts(self) -> None:
        """So a ledger that is down makes prompts wait in Kafka, and never more than a batch of receipts in memory."""
        while self._options.ledger:
            try:
                self._options.ledger.flush(seconds=1)
                return
            except LedgerError:
                if self._stop.is_set():
                    raise

    def _generate_batch(self, prompts: list[Prompt], keyring: Keyring, first_revision: int) -> None:
        texts = [
            _Text(self._producer.stream(prompt.name, revision=revision))
            for revision, prompt in enumerate(prompts, first_revision)
        ]

        def on_token(row: int, token: int | None, piece: str) -> None:
            text = texts[row]
            text.characters += piece
            text.tokens += [] if token is None else [token]
            if token is None or len(text.tokens) == TOKENS_PER_PIECE:
                text.writer.write(text.tokens if self._options.send_tokens else text.characters, final=token is None)
                self._metrics.tokens.inc(len(text.tokens))
                text.tokens, text.characters = [], ""

        payloads = [prompt.payload for prompt in prompts]
        tokens = [prompt.tokens for prompt in prompts]
        made = self._generator.generate(tokens, keyring, payloads, on_token, self._options.ledger)
        self._check_own_output(made, payloads, keyring)

    def _check_own_output(self, texts: list[str], payloads: list[int], keyring: Keyring) -> None:
        """Reads the decoded texts blind, as a processor would."""
        key = self._generator.key_in(keyring)
        detector = Detector(Keyring([key]), tokenizers=[self._generator.name])
        for result, payload in zip(detector.detect_batch(texts), payloads, strict=True):
            self._metrics.observe_text(key.id, payload, result)
