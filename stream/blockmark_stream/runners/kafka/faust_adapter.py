"""The Faust app, and the only place that uses private names of Faust and aiokafka.

Faust manages the group, and assigns the partitions. But it hands an agent one record at a time, at about 200
microseconds each, and acknowledges a record whose agent fails. So the processor takes whole fetches from Faust's
consumer instead, and commits them itself.
"""

import inspect
from collections.abc import Awaitable, Callable, Iterable
from importlib.metadata import version
from typing import Any, Protocol

import aiokafka
import faust
import mode
from aiokafka.consumer.group_coordinator import GroupCoordinator
from faust.transport.drivers import aiokafka as driver

from blockmark import ConfigError
from blockmark_stream.broker.connection import Broker
from blockmark_stream.runners.kafka.publisher import producer_settings

# An override of a method that has been renamed would never be called, and nothing would say so. For `_settings_auth`,
# that would drop the producer's TLS.
PRIVATE_NAMES: dict[Any, tuple[str, ...]] = {
    faust.App: ("_create_directories", "_new_producer_transport", "_new_transport", "_stop_fetcher"),
    mode.Service: ("_crash_reason",),
    driver.Consumer: ("_getmany", "_new_consumer_thread", "_thread", "verify_event_path"),
    driver.AIOKafkaConsumerThread: ("_create_worker_consumer", "_ensure_consumer"),
    driver.Producer: ("_ensure_producer", "_settings_auth"),
    aiokafka.AIOKafkaConsumer: ("_coordinator",),
    GroupCoordinator: ("fetch_committed_offsets",),
}
_SET_ON_INSTANCES = ("_coordinator", "_crash_reason", "_thread")

SESSION_SECONDS = 10
_FETCH_SECONDS = 0.2
_FETCH_BYTES = 1 << 19
_NOTHING = {aiokafka.TopicPartition("", -1)}

Records = dict[Any, list[Any]]


class Handler(Protocol):
    async def poll(self, fetch: Callable[[], Awaitable[Records]]) -> None: ...

    async def on_revoked(self) -> None: ...

    def on_assigned(self, partitions: Iterable[Any]) -> None: ...


def check_private_names() -> None:
    """Raises ConfigError unless the installed libraries have every name that this module relies on."""
    for owner, names in PRIVATE_NAMES.items():
        methods = (value for base in owner.__mro__ for value in vars(base).values())
        functions = (inspect.unwrap(method) for method in methods if inspect.isfunction(method))
        used = {name for function in functions for name in function.__code__.co_names}
        for name in names:
            if not hasattr(owner, name) and not (name in _SET_ON_INSTANCES and name in used):
                installed = ", ".join(f"{package} {version(package)}" for package in ("faust-streaming", "aiokafka"))
                raise ConfigError(
                    f"{owner.__name__} has no {name} in {installed}; install the versions of blockmark[kafka]"
                )


async def committed_offsets(consumer: Any, partitions: list[Any]) -> dict[Any, Any]:
    """The public `committed` leaves out each offset's metadata."""
    offsets: dict[Any, Any] = await consumer._coordinator.fetch_committed_offsets(partitions)
    return offsets


class _ConsumerThread(driver.AIOKafkaConsumerThread):
    def _create_worker_consumer(self, transport: object) -> aiokafka.AIOKafkaConsumer:
        """Faust's own cannot be told to skip aborted transactions, or to wait less than 1.5 s for a fetch."""
        settings = self.app.broker.settings(
            aiokafka.AIOKafkaConsumer,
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
            max_poll_interval_ms=86_400_000,  # the processor's own watchdog can tell slow from stuck
            metadata_max_age_ms=30_000,
        )
        return aiokafka.AIOKafkaConsumer(**settings)


class _Consumer(driver.Consumer):
    def _new_consumer_thread(self) -> _ConsumerThread:
        return _ConsumerThread(self, loop=self.loop, beacon=self.beacon)

    async def _getmany(self, active_partitions: set[Any], timeout: float) -> Records:
        handler: Handler = self.app.handler
        # A copy, because a rebalance empties Faust's set, and aiokafka takes an empty one for "all".
        await handler.poll(lambda: self._thread.getmany(set(active_partitions) or _NOTHING, _FETCH_SECONDS))
        return {}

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
        return producer_settings(self.app.broker)  # they take the place of Faust's own


class _Transport(driver.Transport):
    Consumer = _Consumer
    Producer = _Producer


class App(faust.App):
    def __init__(self, broker: Broker, group: str, sources: Iterable[str], handler: Handler) -> None:
        super().__init__(
            group,
            broker=[f"kafka://{server}" for server in broker.servers],
            web_enabled=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
            broker_session_timeout=SESSION_SECONDS * 6,  # only how long Faust waits before it logs a trace
            key_serializer="raw",
            value_serializer="raw",
        )
        self.broker, self.handler = broker, handler
        # Faust subscribes to a topic only while something else refers to it.
        self._sources = [self.topic(source, acks=False) for source in sources]
        for topic in self._sources:
            self.topics.add(topic)

    def _new_transport(self) -> _Transport:
        return _Transport(self.conf.broker, self)

    _new_producer_transport = _new_transport

    def _create_directories(self) -> None:
        """Faust keeps nothing on disk."""

    @property
    def failure(self) -> BaseException | None:
        """Why Faust has given up, if it has."""
        reason: BaseException | None = self._crash_reason
        return reason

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
