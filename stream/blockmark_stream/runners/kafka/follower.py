"""The HTTP service with a broker. It follows the updates and alerts topics, and so answers for the whole group."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import aiokafka
import msgspec
from aiokafka.errors import KafkaError

from blockmark import InputError
from blockmark_stream.alerts.database import Database
from blockmark_stream.alerts.retention import Retention
from blockmark_stream.alerts.store import Entry
from blockmark_stream.broker.connection import Broker
from blockmark_stream.broker.records import INDEX_BITS, headers_of, pack, read_events, read_published
from blockmark_stream.records.events import Event, Rejection
from blockmark_stream.records.fields import Fields
from blockmark_stream.records.json_values import decode_record, elements
from blockmark_stream.records.subjects import Subject
from blockmark_stream.records.updates import Alert, Erasure, Update, encode
from blockmark_stream.runners.kafka.notices import erasure_record
from blockmark_stream.runners.kafka.processor import Processor
from blockmark_stream.runners.kafka.publisher import Headers
from blockmark_stream.runners.kafka.side_reader import new_consumer
from blockmark_stream.runners.live import QUICK_BYTES, LiveStep, aside_unless
from blockmark_stream.web.backend import Acknowledgement, Backend, joined
from blockmark_stream.web.guard import RefusalError

_SEND_SECONDS = 10
_TEXT_SECONDS = 3
_RECORDS_PER_TURN = 500
# An update takes about this much of the store, which bounds how far back it is worth reading.
_ROW_BYTES = 600

# A record's topic, value, key and partition.
_Outgoing = tuple[str, bytes, bytes | None, int | None]


class Follower(Backend):
    def __init__(
        self,
        step: LiveStep,
        fields: Fields,
        database: Database,
        retention: Retention,
        broker: Broker,
        processor: Processor,
    ) -> None:
        super().__init__(step, fields, database, retention)
        self._broker, self._processor = broker, processor
        self._consumer: Any = None
        self._unstored: list[Any] = []
        """Records that were fetched, and wait for their turn or for room on the disk."""

    def problem(self) -> str | None:
        starting = "it is connecting to the broker" if self._consumer is None else None
        return super().problem() or self._processor.problem() or starting

    @property
    def _reads_events(self) -> bool:
        return self._broker.topic("events") in self._processor.layout.sources

    async def submit(self, body: bytes, origin: str) -> Acknowledgement:
        if not self._reads_events:
            message = f"these processors do not read {self._broker.topic('events')}; add it with --topic"
            raise RefusalError(409, "read_only", message)
        records, answer = await aside_unless(len(body) <= QUICK_BYTES, self._check_and_pack, body, origin)
        await self._send(records)
        return answer

    def _check_and_pack(self, body: bytes, origin: str) -> tuple[list[_Outgoing], Acknowledgement]:
        events, rejections = [], []
        try:
            records = elements(decode_record(body), origin)
        except InputError as error:
            return [], Acknowledgement(rejections=[Rejection.of(error, origin)])
        topic = self._broker.topic("events")
        # After the broker has refused one record, the producer could write nothing more to its partition.
        limit = self._processor.layout.sources[topic].topic.largest_record
        for record, place in records:
            event = self.fields.event(record, place)
            if isinstance(event, Rejection):
                rejections.append(event)
            elif len(encoded := encode(record | {self.fields.id: event.name})) > limit:
                message = f"it exceeds the limit of {limit} bytes that the max.message.bytes of {topic} leaves"
                rejections.append(Rejection("too_large", message, place, event.name))
            else:
                events.append((event, encoded))
        return [(topic, value, key, None) for key, value in pack(events)], Acknowledgement(len(events), [], rejections)

    async def erase(self, subject: Subject) -> None:
        """Every processor reads the notice, and erases what it holds from before."""
        notice, value = erasure_record(subject)
        (stored,) = await self._send([(self._broker.topic("notices"), value, notice, 0)])
        erasure = Erasure(subject, stored.timestamp / 1000)
        body, headers = erasure.to_json(), headers_of(erasure, "", 0)
        await self._send([(self._broker.topic("updates"), body, subject.name.encode(), None)], headers)
        await self.call(self._keep, [Entry(erasure, body, time.time())], adds=False)

    def _sender(self) -> Any:
        if not self._processor.app.producer.started:
            raise RefusalError(503, "unavailable", "the service is still connecting to the broker")
        return self._processor.app.sender

    async def _send(self, records: Sequence[_Outgoing], headers: Headers = None) -> list[Any]:
        try:
            async with asyncio.timeout(_SEND_SECONDS):
                sent = [await self._sender().send(*record, headers=headers) for record in records]
                return [await asyncio.shield(one) for one in sent]
        except (KafkaError, TimeoutError) as error:
            raise RefusalError(503, "unavailable", f"the broker did not confirm the events: {error!r}") from None

    async def _start_following(self) -> Any:
        consumer = new_consumer(self._broker)
        consumer.subscribe([self._broker.topic("updates"), self._broker.topic("alerts")])
        await consumer.start()
        partitions = list(consumer.assignment())
        since = max(int((time.time() - self._retention.hours * 3600) * 1000), 0)
        recent = await consumer.offsets_for_times(dict.fromkeys(partitions, since))
        fitting = self._retention.max_bytes // _ROW_BYTES
        for tp, end in (await consumer.end_offsets(partitions)).items():
            # Alerts are the last to be dropped, so any one partition of theirs may fill the store.
            share = fitting if tp.topic == self._broker.topic("alerts") else fitting // len(partitions)
            consumer.seek(tp, max(recent[tp].offset, end - share) if recent[tp] else end)
        return consumer

    async def _work(self) -> None:
        self._consumer = self._consumer or await self._start_following()
        if self._database.failure:
            await asyncio.sleep(1)
            return
        until = time.monotonic() + 1
        while time.monotonic() < until:
            if not self._unstored:
                fetched = await self._consumer.getmany(timeout_ms=200, max_records=_RECORDS_PER_TURN)
                self._unstored = [record for records in fetched.values() for record in records]
            if self._unstored:
                await self.call(self._store, self._unstored)
                self._unstored = []
                self._announce()

    def _store(self, records: list[Any]) -> None:
        entries = []
        for record in records:
            # Anything that is not ours on these topics is passed over.
            with contextlib.suppress(ValueError, TypeError, RecursionError):
                published, source = read_published(record)
                if not (isinstance(published, Alert) and self._is_erased(published.update)):
                    entries.append(Entry(published, record.value, record.timestamp / 1000, source))
        self._keep(entries)
        self._make_room()

    def _is_erased(self, alert: Update) -> bool:
        """Alerts are read from further back than the updates that have their erasures."""
        return self._processor.layout.notices.erasures.covers(alert.stamp, alert.subject, alert.author)

    async def _text_of(self, update: Update, source: str | None) -> str | None:
        """Reads the events again, so that no copy of the text is kept here."""
        if source is None:
            return None
        topic, partition, first, last = msgspec.json.decode(source)
        if first < 0:  # it began with a piece that was moved
            return None
        tp, pieces, consumer = aiokafka.TopicPartition(topic, partition), dict[int, str](), new_consumer(self._broker)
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
        except KafkaError, TimeoutError:
            return None
        finally:
            await consumer.stop()
        return joined(text for _, text in sorted(pieces.items()))

    def _events_of(self, update: Update, records: list[Any], first: int, last: int) -> Iterator[Event]:
        name = update.subject.name
        spellings = (name.encode(), encode(name))
        for record in records:
            if record.offset == first >> INDEX_BITS or any(spelling in (record.key or b"") for spelling in spellings):
                for event in read_events(record, self.fields, time.time()):
                    if isinstance(event, Rejection) or not first <= event.offset <= last:
                        continue
                    if (event.name, event.revision) == (name, update.revision):
                        yield event
