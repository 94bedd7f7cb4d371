"""The service with no broker: each request is one pipeline step and one SQLite transaction."""

import asyncio
import time
from collections.abc import Callable, Sequence

import msgspec

from blockmark_stream.authors import AuthorPost, Authors
from blockmark_stream.engine import Engine
from blockmark_stream.events import MAX_REVISION, Batch, Event, Fields
from blockmark_stream.pipeline import Output
from blockmark_stream.streams import Streams
from blockmark_stream.updates import Erasure, Update, encode, finals_of
from blockmark_stream.web.backend import MAX_SHOWN_TEXT, Backend, Receipt, joined
from blockmark_stream.web.store import Store, UpdateRow


class LocalBackend(Backend):
    def __init__(self, engine: Engine, fields: Fields, store: Store) -> None:
        super().__init__(engine, fields, store)
        self._states: tuple[Streams, Authors] | None = self._restore()

    @property
    def ready(self) -> bool:
        return self.engine.ready

    async def submit(self, body: bytes, origin: str) -> Receipt:
        return (await self._step(lambda: self.fields.parse(body, origin)))[0]

    async def apply(self, batch: Batch) -> Output:
        return (await self._step(lambda: batch))[1]

    async def delete(self, stream_id: str) -> None:
        await self.apply([Event(stream_id, "", "http", deleted=True)])

    async def delete_author(self, author: str) -> None:
        await self._step(list, [AuthorPost(author, None)])

    async def _work(self) -> None:
        await asyncio.sleep(1)
        if self.ready:
            await self.apply([])

    async def _text_of(self, update: Update, source: str | None) -> str | None:
        if source is not None:
            return source or None
        return await self.call(lambda: joined(self.store.pieces_of(update.id, update.revision)))

    async def _step(self, read: Callable[[], Batch], posts: Sequence[AuthorPost] = ()) -> tuple[Receipt, Output]:
        now = time.time()
        receipt, output = await self.call(lambda: self._apply(read(), posts, now))
        if output.updates:
            self.announce()
        return receipt, output

    def _restore(self) -> tuple[Streams, Authors]:
        streams, authors = Streams(), Authors()
        for subject, state in self.store.states():
            if isinstance(subject, str):
                streams.restore(subject, state)
            else:
                authors.restore(subject.decode(), state)
        streams.resume(time.time())
        authors.resume(streams.clock)
        return streams, authors

    def _apply(self, batch: Batch, posts: Sequence[AuthorPost], now: float) -> tuple[Receipt, Output]:
        # If this step is not stored, memory is ahead of the file and must be read from it again.
        (streams, authors), self._states = self._states or self._restore(), None
        if first := next((item for item in batch if isinstance(item, Event)), None):
            first.time = now
        opening = {e.id for e in batch if type(e) is Event and e.seq is not None and e.id not in streams}
        output = self.engine.step(streams, batch, now)
        pooled = self.engine.pool(authors, [*posts, *output.posts], now)
        output.updates += pooled.updates
        output.alerts += pooled.alerts
        with self.store.transaction():
            for stream_id in opening & output.changed:  # the id may have been a flagged stream's, long ago
                self.store.drop_pieces(stream_id, below_revision=MAX_REVISION)
            bodies, erased = self._store_updates(output, now)
            for stream_id in output.changed:
                self.store.put_state(stream_id, streams.stored(stream_id))
            for author in pooled.changed:
                self.store.put_state(author.encode(), authors.stored(author))
            if output.changed:
                self._store_pieces(batch, output, streams, now)
        self._states = streams, authors
        self.engine.metrics.open_streams.set(len(streams.open))
        if erased:
            self.store.scrub()
        self.traffic.add(finals_of(output.updates), now)
        return Receipt(len(batch) - len(output.rejections), list(map(msgspec.Raw, bodies)), output.rejections), output

    def _store_updates(self, output: Output, now: float) -> tuple[list[bytes], bool]:
        bodies = list(map(encode, output.updates))
        rows: list[UpdateRow] = []
        erased = set()
        for update, body in zip(output.updates, bodies, strict=True):
            text = None
            if isinstance(update, Erasure):
                self.store.add_updates(rows)
                self.store.erase(update.subject)
                rows = []
                erased.add(update.subject)
            elif update.key_id:
                text = source.text if (source := output.sources.get(update.update_id)) else None
                erased.discard(update.subject)
            rows.append((update.subject, now, body, text and text[:MAX_SHOWN_TEXT]))
        self.store.add_updates(rows)
        for alert in output.alerts:
            if alert.update.subject not in erased:
                self.store.add_alert(alert.update.subject, now, alert.to_json(), alert.alert_id)
        return bodies, any(isinstance(update, Erasure) for update in output.updates)

    def _store_pieces(self, batch: Batch, output: Output, streams: Streams, now: float) -> None:
        """A stream's text is held while it is open, and after that only if it was flagged."""
        rejected = {rejection.origin for rejection in output.rejections}
        for event in batch:
            if isinstance(event, Event) and event.id in output.changed and event.origin not in rejected:
                if event.deleted:
                    self.store.drop_pieces(event.id, below_revision=MAX_REVISION)
                elif event.seq is not None and isinstance(event.content, str):
                    self.store.add_piece(event.id, now, event.revision, event.seq, event.content)
        for stream_id in output.changed:
            if state := streams.get(stream_id):
                wanted = state.progress or state.alerted
                self.store.drop_pieces(stream_id, below_revision=state.revision if wanted else MAX_REVISION)
