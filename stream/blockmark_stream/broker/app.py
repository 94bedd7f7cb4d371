"""The Faust app. It manages the group, assigns each partition with its changelog, and restores the tables.

Faust hands an agent one record at a time, at about 200 microseconds each, and acknowledges a record whose
agent fails. So the processor takes whole fetches from Faust's consumer instead, and commits them itself.
"""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Protocol

import aiokafka
import faust
from faust.transport.drivers import aiokafka as driver

from blockmark_stream.broker.connection import Broker
from blockmark_stream.broker.table import StreamStore, StreamTable
from blockmark_stream.broker.topics import MAX_MESSAGE_BYTES, changelog_of

SESSION_SECONDS = 10
_FETCH_SECONDS = 0.2
_FETCH_BYTES = 1 << 19
_NOTHING = {aiokafka.TopicPartition("", -1)}

Records = dict[Any, list[Any]]


class Handler(Protocol):
    async def poll(self, fetch: Callable[[], Awaitable[Records]]) -> Records:
        """Takes the source topics' records out of a fetch, and returns the changelogs' for Faust."""

    async def on_revoked(self) -> None: ...

    def on_assigned(self, partitions: Iterable[Any]) -> None: ...


class _ConsumerThread(driver.AIOKafkaConsumerThread):
    def _create_worker_consumer(self, transport: object) -> aiokafka.AIOKafkaConsumer:
        """Faust's own cannot be told to skip aborted transactions, or to wait less than 1.5 s for a fetch."""
        return aiokafka.AIOKafkaConsumer(
            **self.app.broker.settings(),
            group_id=self.app.conf.id,
            partition_assignment_strategy=[self.app.assignor],
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            isolation_level="read_committed",
            fetch_max_wait_ms=int(_FETCH_SECONDS * 1000),
            max_partition_fetch_bytes=_FETCH_BYTES,
            fetch_max_bytes=4 * _FETCH_BYTES,
            session_timeout_ms=SESSION_SECONDS * 1000,
            heartbeat_interval_ms=1000,
            rebalance_timeout_ms=60_000,
            metadata_max_age_ms=30_000,
        )


class _Consumer(driver.Consumer):
    def _new_consumer_thread(self) -> _ConsumerThread:
        return _ConsumerThread(self, loop=self.loop, beacon=self.beacon)

    async def _getmany(self, active_partitions: set[Any], timeout: float) -> Records:
        handler: Handler = self.app.handler
        # A copy, because a rebalance empties Faust's set, and aiokafka takes an empty one for "all". A fetch
        # in flight would then swallow changelog records, and the restore would wait for them for ever.
        return await handler.poll(lambda: self._thread.getmany(set(active_partitions) or _NOTHING, _FETCH_SECONDS))

    async def on_partitions_revoked(self, revoked: set[Any]) -> None:
        await self.app.handler.on_revoked()
        await super().on_partitions_revoked(revoked)

    async def on_partitions_assigned(self, assigned: set[Any], generation_id: int = 0) -> None:
        await super().on_partitions_assigned(assigned, generation_id)
        self.app.handler.on_assigned(assigned)

    def verify_event_path(self, now: float, tp: object) -> None:
        """Faust's watchdog would report the records that it never sees as stuck."""


class _Producer(driver.Producer):
    def _settings_auth(self) -> dict[str, Any]:
        # Idempotence keeps a stream's updates in order through retries.
        return {**self.app.broker.settings(), "enable_idempotence": True}


class _Transport(driver.Transport):
    Consumer = _Consumer
    Producer = _Producer


class App(faust.App):
    def __init__(self, broker: Broker, group: str, sources: Iterable[str], handler: Handler) -> None:
        super().__init__(
            group,
            broker=[f"kafka://{server}" for server in broker.servers],
            Table=StreamTable,
            web_enabled=False,  # it would serve the tables to anyone
            topic_allow_declare=False,
            topic_disable_leader=True,
            table_standby_replicas=0,
            broker_session_timeout=SESSION_SECONDS * 6,  # only how long Faust waits before it logs a trace
            producer_max_request_size=MAX_MESSAGE_BYTES,
            producer_max_batch_size=1 << 18,
            producer_request_timeout=30,
            producer_compression_type="lz4",
            key_serializer="raw",
            value_serializer="raw",
        )
        self.broker, self.handler = broker, handler
        self.stores: dict[str, StreamStore] = {}
        # Faust subscribes to a topic only while something else refers to it.
        self._sources = [self.topic(source, acks=False) for source in sources]
        for topic in self._sources:
            source = topic.get_topic_name()
            changelog = self.topic(changelog_of(broker, group, source), acks=False, allow_empty=True, maxsize=1 << 17)
            self.stores[source] = self.Table(source, changelog_topic=changelog).data
            self.topics.add(topic)

    def _new_transport(self) -> _Transport:
        return _Transport(self.conf.broker, self)

    _new_producer_transport = _new_transport

    def _create_directories(self) -> None:
        """Nothing is kept on disk."""

    @property
    def sender(self) -> Any:
        """The aiokafka producer."""
        return self.producer._ensure_producer()

    async def leave_group(self) -> None:
        await self._stop_fetcher()
        await self.ask(lambda consumer: consumer.stop())

    async def ask(self, question: Callable[[Any], Awaitable[Any]]) -> Any:
        """Runs a call on the aiokafka consumer, on the thread that owns it."""
        thread = self.consumer._thread

        async def call() -> Any:
            return await question(thread._ensure_consumer())

        return await thread.call_thread(call)
