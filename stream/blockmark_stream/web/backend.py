"""What the routes stand on: somewhere to put events, and stored results that can be looked up and followed."""

import abc
import asyncio
import concurrent.futures
import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from blockmark_stream.alerts import views
from blockmark_stream.alerts.database import Database, StorageError
from blockmark_stream.alerts.retention import Retention, Sweeper
from blockmark_stream.alerts.store import MAX_SHOWN_TEXT, Entry, Store
from blockmark_stream.alerts.traffic import Bucket, Traffic
from blockmark_stream.records.events import Rejection
from blockmark_stream.records.fields import Fields
from blockmark_stream.records.subjects import Subject
from blockmark_stream.records.updates import Update
from blockmark_stream.runners.live import NO_KEY, LiveStep

# A disk is often full only for a moment. After this long, unflagged updates are dropped to make room within the file.
_FULL_DISK_SECONDS = 10
_WARN_EVERY_SECONDS = 60

_log = logging.getLogger(__name__)


@dataclass
class Acknowledgement:
    accepted: int = 0
    updates: list[bytes] = field(default_factory=list)
    """Runs of the JSON of the updates that the events caused, with commas. Empty with a broker: they come later."""
    rejections: list[Rejection] = field(default_factory=list)


class Summary(msgspec.Struct):
    alpha: float
    traffic: list[Bucket]
    streams: list[views.Listed]
    alerts: list[views.Listed]


class Backend(abc.ABC):
    def __init__(self, step: LiveStep, fields: Fields, database: Database, retention: Retention) -> None:
        self.step, self.fields, self.store = step, fields, Store(database)
        self.changed = asyncio.Event()
        """Set, and replaced, whenever the store may have new updates."""
        self._database, self._retention, self._sweeper = database, retention, Sweeper(database, retention)
        self._traffic = Traffic()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "store")
        self._warned: dict[str, float] = {}
        step.metrics.disk_full.set_function(lambda: database.full_since is not None)

    def problem(self) -> str | None:
        """Returns why it cannot take events now."""
        if not self.step.ready:
            return NO_KEY
        return self._database.failure and f"the state cannot be written: {self._database.failure}"

    @abc.abstractmethod
    async def submit(self, body: bytes, origin: str) -> Acknowledgement:
        """Returns once the accepted events would survive a crash."""

    @abc.abstractmethod
    async def erase(self, subject: Subject) -> None: ...

    @abc.abstractmethod
    async def _text_of(self, update: Update, source: str | None) -> str | None: ...

    @abc.abstractmethod
    async def _work(self) -> None:
        """Does up to about a second of the work that no request asks for."""

    async def run(self) -> None:
        while True:
            with contextlib.suppress(StorageError):
                await self._work()
            with contextlib.suppress(StorageError):
                while await self.call(lambda: self._sweeper.drop_expired() or self._free_some()):
                    pass
            await self.call(self._database.recover)

    async def close(self) -> None:
        await self.call(self._database.close)

    async def call[**P, T](self, function: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
        """Runs on the one thread that uses the store. Calls take turns there, so each must be short."""
        return await asyncio.wrap_future(self._thread.submit(function, *arguments, **named))

    def _announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def _keep(self, entries: Sequence[Entry], also: Callable[[], None] = lambda: None, *, adds: bool = True) -> None:
        """Stores results, in one transaction with whatever `also` writes."""
        with self._database.transaction(adds=adds):
            erased = self.store.add(entries)
            also()
        if erased:
            self._database.scrub()
        self._traffic.add(entries)

    def _make_room(self) -> None:
        """Follows each write, so that the size holds however fast results come."""
        with contextlib.suppress(StorageError):  # what was asked for has been stored all the same
            while self._free_some():
                pass

    def _free_some(self) -> bool:
        """Gives something up if the store is short of room, and returns whether it did."""
        database = self._database
        if database.used_bytes > self._retention.max_bytes:
            return self._give_up_least_valuable()
        stays_full = database.full_since is not None and time.monotonic() - database.full_since > _FULL_DISK_SECONDS
        return stays_full and not database.has_room_within and self._sweeper.drop_unflagged()

    def _give_up_least_valuable(self) -> bool:
        return self._sweeper.drop_unflagged() or self._give_up_alert()

    def _give_up_alert(self) -> bool:
        if not self._sweeper.drop_oldest_alert():
            return self._sweeper.drop_leftovers()
        self.step.metrics.evictions["alert"].inc()
        self._warn_of_size("the oldest alerts are being dropped")
        return True

    def _warn_of_size(self, loss: str) -> None:
        if loss not in self._warned or time.monotonic() - self._warned[loss] > _WARN_EVERY_SECONDS:
            self._warned[loss] = time.monotonic()
            _log.warning("the store has reached --retention-mb %d, so %s", self._retention.megabytes, loss)

    async def latest(self, subject: Subject) -> dict[str, Any] | None:
        """Returns a subject's latest update, with its `history` and, if it is flagged, its `text`."""
        latest = await self.call(views.latest_of, self.store, subject)
        if latest is None:
            return None
        text = await self._text_of(latest.update, latest.row.source) if latest.update.result.spans else None
        return {**msgspec.json.decode(latest.row.body), "history": latest.history, "text": text}

    def summary(self) -> Summary:
        traffic = self._traffic.recent(time.time())
        return Summary(
            self.step.detector.alpha, traffic, views.recent_updates(self.store), views.recent_alerts(self.store)
        )


def joined(pieces: Iterable[str]) -> str | None:
    text = ""
    for piece in pieces:
        text += piece
        if len(text) > MAX_SHOWN_TEXT:
            break
    return text[:MAX_SHOWN_TEXT] or None
