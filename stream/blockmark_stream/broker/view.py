"""The HTTP service with a broker. It follows the updates and alerts topics, and so answers for the whole group."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import Any

import aiokafka
import msgspec
from aiokafka.errors import KafkaError

from blockmark import InputError
from blockmark_stream.authors import AuthorPost
from blockmark_stream.broker.connection import Broker
from blockmark_stream.broker.processor import Processor
from blockmark_stream.broker.records import INDEX_BITS, SOURCE_HEADER, pack, read_records
from blockmark_stream.engine import Engine
from blockmark_stream.events import Event, Fields, Rejection, decode_record, elements
from blockmark_stream.updates import Erasure, Update, decode_update, encode, finals_of
from blockmark_stream.web.backend import Backend, Receipt, joined
from blockmark_stream.web.guard import RefusalError
from blockmark_stream.web.store import Store

_SEND_SECONDS = 10
_TEXT_SECONDS = 3
# An update takes about this much of the store, which bounds how far back it is worth reading.
_ROW_BYTES = 600


class _AlertHead(msgspec.Struct):
    alert_id: str


class BrokerBackend(Backend):
    def __init__(self, engine: Engine, fields: Fields, store: Store, broker: Broker, processor: Processor) -> None:
        super().__init__(engine, fields, store)
        self._broker, self._processor = broker, processor
        self._follower: Any = None

    @property
    def ready(self) -> bool:
        return self._processor.ready and self._follower is not None

    async def submit(self, body: bytes, origin: str) -> Receipt:
        if self._broker.topic("events") not in self._processor.app.stores:
            message = f"these processors do not read {self._broker.topic('events')}; add it with --topic"
            raise RefusalError(409, "read_only", message)
        events, rejections = await self.call(self._check, body, origin)
        await self._send([(self._broker.topic("events"), value, key, None) for key, value in pack(events)])
        return Receipt(len(events), [], rejections)

    def _check(self, body: bytes, origin: str) -> tuple[list[tuple[Event, bytes]], list[Rejection]]:
        events, rejections = [], []
        try:
            records = elements(decode_record(body), origin)
        except InputError as error:
            return [], [Rejection(error.code, error.message, origin)]
        for record, place in records:
            event = self.fields.event(record, place)
            if isinstance(event, Rejection):
                rejections.append(event)
            else:
                events.append((event, encode(record | {self.fields.id: event.id})))
        return events, rejections

    async def delete(self, stream_id: str) -> None:
        key, events = stream_id.encode(), self._broker.topic("events")
        records: list[Any] = [(self._broker.topic("updates"), encode(Erasure(stream_id)), key, None)]
        if events in self._processor.app.stores:
            # To every partition, because we cannot know which partitioner the stream's producer uses.
            records += [(events, None, key, number) for number in await self._sender().partitions_for(events)]
        await self._send(records)
        await self.call(self.store.erase, stream_id)

    async def delete_author(self, author: str) -> None:
        await self._send([(self._broker.topic("authors"), encode(AuthorPost(author, None)), author.encode())])
        await self.call(self.store.erase, author.encode())

    def _sender(self) -> Any:
        if not self._processor.app.producer.started:
            raise RefusalError(503, "unavailable", "the service is still connecting to the broker")
        return self._processor.app.sender

    async def _send(self, records: list[Any]) -> None:
        try:
            async with asyncio.timeout(_SEND_SECONDS):
                for sent in [await self._sender().send(*record) for record in records]:
                    await asyncio.shield(sent)
        except (KafkaError, TimeoutError) as error:
            raise RefusalError(503, "unavailable", f"the broker did not confirm the events: {error!r}") from None

    def _consumer(self) -> Any:
        settings = {"isolation_level": "read_committed", "auto_offset_reset": "earliest", "fetch_max_wait_ms": 200}
        return aiokafka.AIOKafkaConsumer(**self._broker.settings(), **settings, enable_auto_commit=False)

    async def _start_follower(self) -> Any:
        consumer = self._consumer()
        consumer.subscribe([self._broker.topic("updates"), self._broker.topic("alerts")])
        await consumer.start()
        partitions = list(consumer.assignment())
        retention = self.store.retention
        since = max(int((time.time() - retention.hours * 3600) * 1000), 0)
        recent = await consumer.offsets_for_times(dict.fromkeys(partitions, since))
        fitting = (retention.megabytes << 20) // _ROW_BYTES // len(partitions)
        for tp, end in (await consumer.end_offsets(partitions)).items():
            consumer.seek(tp, max(recent[tp].offset, end - fitting) if recent[tp] else end)
        return consumer

    async def _work(self) -> None:
        self._follower = self._follower or await self._start_follower()
        until = time.monotonic() + 1
        while time.monotonic() < until:
            if fetched := await self._follower.getmany(timeout_ms=200):
                await self.call(self._store, [record for records in fetched.values() for record in records])
                self.announce()

    def _store(self, records: list[Any]) -> None:
        with self.store.transaction():
            for record in records:
                # Anything that is not ours on these topics is passed over.
                with contextlib.suppress(ValueError, TypeError):
                    (self._store_alert if record.topic == self._broker.topic("alerts") else self._store_update)(record)

    def _store_update(self, record: Any) -> None:
        update, when = decode_update(record.value), record.timestamp / 1000
        if isinstance(update, Erasure):
            self.store.erase(update.subject)
        self.traffic.add(finals_of([update]), when)
        source = next((value.decode() for name, value in record.headers if name == SOURCE_HEADER), None)
        self.store.add_updates([(update.subject, when, record.value, source)])

    def _store_alert(self, record: Any) -> None:
        subject, when = decode_update(record.value).subject, record.timestamp / 1000
        # The two topics are read in no fixed order, so the alert's erasure may have been here first.
        if not self.store.erased_since(subject, when):
            self.store.add_alert(
                subject, when, record.value, msgspec.json.decode(record.value, type=_AlertHead).alert_id
            )

    async def _text_of(self, update: Update, source: str | None) -> str | None:
        """Reads the events again, so that no copy of the text is kept here."""
        if source is None:
            return None
        topic, partition, first, last = msgspec.json.decode(source)
        tp, pieces, consumer = aiokafka.TopicPartition(topic, partition), dict[int, str](), self._consumer()
        try:
            async with asyncio.timeout(_TEXT_SECONDS):
                await consumer.start()
                consumer.assign([tp])
                consumer.seek(tp, first >> INDEX_BITS)
                while await consumer.position(tp) <= last >> INDEX_BITS:
                    records = (await consumer.getmany(tp, timeout_ms=200)).get(tp, [])
                    for event in self._events_of(update, records, first, last):
                        if isinstance(event.content, str):
                            pieces.setdefault(event.seq or 0, event.content)
        except (KafkaError, TimeoutError):
            return None
        finally:
            await consumer.stop()
        return joined(text for _, text in sorted(pieces.items()))

    def _events_of(self, update: Update, records: list[Any], first: int, last: int) -> Iterator[Event]:
        name = update.id.encode()
        candidates = (r for r in records if r.offset == first >> INDEX_BITS or name in (r.key or b""))
        for event in read_records(candidates, self.fields):
            if isinstance(event, Rejection) or not first <= event.offset <= last:
                continue
            if (event.id, event.revision) == (update.id, update.revision):
                yield event
