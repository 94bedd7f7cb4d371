"""What the routes stand on: results that can be looked up and followed, and somewhere to put events."""

import abc
import asyncio
import concurrent.futures
import logging
import sqlite3
import time
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import msgspec

from blockmark_stream.engine import Engine
from blockmark_stream.events import Fields, Rejection
from blockmark_stream.updates import Subject, Update, decode_update
from blockmark_stream.web.store import Store
from blockmark_stream.web.traffic import Bucket, Traffic

# A stream's text is shown up to this many characters.
MAX_SHOWN_TEXT = 200_000
_LISTED = 12

_log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


class Receipt(msgspec.Struct):
    accepted: int
    updates: list[msgspec.Raw]
    """Those that the events caused. Empty with a broker, where they come later."""
    rejections: list[Rejection]


class Point(msgspec.Struct):
    tokens: int
    p_value: float


class Listed(msgspec.Struct):
    time: float
    update: msgspec.Raw


class Summary(msgspec.Struct):
    alpha: float
    traffic: list[Bucket]
    streams: list[Listed]
    alerts: list[Listed]


class Backend(abc.ABC):
    def __init__(self, engine: Engine, fields: Fields, store: Store) -> None:
        self.engine, self.fields, self.store = engine, fields, store
        self.traffic = Traffic()
        self.changed = asyncio.Event()
        """Set, and replaced, whenever the store may have new updates."""
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "store")

    @property
    @abc.abstractmethod
    def ready(self) -> bool: ...

    @abc.abstractmethod
    async def submit(self, body: bytes, origin: str) -> Receipt:
        """Returns once the accepted events would survive a crash."""

    @abc.abstractmethod
    async def delete(self, stream_id: str) -> None: ...

    @abc.abstractmethod
    async def delete_author(self, author: str) -> None: ...

    @abc.abstractmethod
    async def _text_of(self, update: Update, source: str | None) -> str | None: ...

    @abc.abstractmethod
    async def _work(self) -> None:
        """About a second of the work that no request asks for."""

    async def run(self) -> None:
        while True:
            try:
                await self._work()
                await self.call(self.store.expire)
            except sqlite3.OperationalError as error:
                _log.error("cannot write the state: %s", error)
                await asyncio.sleep(1)

    async def close(self) -> None:
        await self.call(self.store.close)

    async def call(self, function: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
        """Runs on the one thread that uses the store, so that a large batch does not hold up the event loop."""
        return await asyncio.wrap_future(self._thread.submit(function, *arguments, **named))

    def announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    async def latest(self, subject: Subject) -> dict[str, Any] | None:
        """A stream's or author's latest update, with its `history` and, if it is flagged, its `text`."""
        history: dict[str, Update] = {}
        latest, body, source = None, b"", None
        for row in await self.call(self.store.updates_of, subject):
            if isinstance(update := decode_update(row[0]), Update):
                if latest and (update.revision < latest.revision or update.update_id in history):
                    continue
                if latest and (update.revision > latest.revision or latest.final):
                    history = {}
                history[update.update_id] = latest = update
                body, source = row
        if latest is None:
            return None
        text = await self._text_of(latest, source) if latest.spans else None
        points = [Point(update.tokens, update.p_value) for update in history.values()]
        return {**msgspec.json.decode(body), "history": points, "text": text}

    def summary(self) -> Summary:
        streams: dict[Subject, Listed] = {}
        for stream_id, when, body in self.store.newest("updates", 20 * _LISTED):
            streams.setdefault(stream_id, Listed(when, msgspec.Raw(body)))
        shown = [listed for listed in streams.values() if b'"verdict"' in bytes(listed.update)][:_LISTED]
        alerts = [Listed(when, msgspec.Raw(body)) for _, when, body in self.store.newest("alerts", _LISTED)]
        return Summary(self.engine.detector.alpha, self.traffic.recent(time.time()), shown, alerts)


def joined(pieces: Iterable[str]) -> str | None:
    text = ""
    for piece in pieces:
        text += piece
        if len(text) > MAX_SHOWN_TEXT:
            break
    return text[:MAX_SHOWN_TEXT] or None
