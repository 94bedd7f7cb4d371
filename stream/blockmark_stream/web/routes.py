"""The HTTP routes. `openapi.py` describes them."""

import asyncio
import codecs
import contextlib
import secrets
import sqlite3
from collections.abc import Callable, Iterator
from importlib import resources

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from blockmark import Detector, InputError
from blockmark_stream.events import MAX_RECORD_BYTES, Event, Fields, Rejection, check_piece
from blockmark_stream.web import openapi
from blockmark_stream.web.backend import Backend, Point
from blockmark_stream.web.guard import RefusalError, json_response

MAX_FOLLOWERS = 64
_ROWS_PER_WRITE = 500
_KEEP_ALIVE_SECONDS = 10
_SLOW_READER_SECONDS = 30
_PAGE = {"/": "index.html", "/app.js": "app.js", "/charts.js": "charts.js", "/style.css": "style.css"}
_MEDIA = {"html": "text/html", "js": "text/javascript", "css": "text/css"}


def health_routes(registry: CollectorRegistry, is_ready: Callable[[], bool]) -> list[web.RouteDef]:
    async def metrics(request: web.Request) -> web.Response:
        encode, media = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(registry), headers={"Content-Type": media})

    async def alive(_: web.Request) -> web.Response:
        return json_response({"status": "alive"})

    async def ready(_: web.Request) -> web.Response:
        return json_response({"status": "ready"}) if is_ready() else json_response({"status": "not ready"}, 503)

    return [web.get("/metrics", metrics), web.get("/healthz", alive), web.get("/readyz", ready)]


def _fixed(body: bytes, media: str) -> Handler:
    async def respond(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=media, charset="utf-8")

    return respond


class Routes:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._followers = 0

    def all(self) -> list[web.RouteDef]:
        page = resources.files(__package__) / "page"
        # Ids may hold any character, slashes included.
        stream, author = r"/v1/streams/{id:[\s\S]+}", r"/v1/authors/{author:[\s\S]+}"
        return [
            web.post("/v1/events", self._post_events),
            web.post("/v1/check", self._check),
            web.get(stream, self._get_stream),
            web.delete(stream, self._delete_stream),
            web.get(author, self._get_author),
            web.delete(author, self._delete_author),
            web.get("/v1/updates", self._follow, allow_head=False),
            web.get("/v1/summary", self._summary),
            web.get("/openapi.json", _fixed(msgspec.json.encode(openapi.describe()), "application/json")),
            *health_routes(self._backend.engine.metrics.registry, lambda: self._backend.ready),
            *(web.get(path, _fixed((page / n).read_bytes(), _MEDIA[n.split(".")[1]])) for path, n in _PAGE.items()),
        ]

    def _require_key(self) -> None:
        if not self._backend.engine.ready:
            raise RefusalError(503, "unavailable", "every key is revoked; add one with `blockmark keygen`")

    async def _post_events(self, request: web.Request) -> web.Response:
        self._require_key()
        body = (await _body(request)).removeprefix(codecs.BOM_UTF8)
        with _storage_errors():
            receipt = await self._backend.submit(body, f"http:{secrets.token_hex(6)}")
        return json_response(receipt, 400 if receipt.rejections and not receipt.accepted else 200)

    async def _check(self, request: web.Request) -> web.Response:
        self._require_key()
        batch = Fields().parse(await _body(request), "body")
        if len(batch) != 1:
            raise RefusalError(400, "bad_record", "send one object with `text` or `tokens`")
        if isinstance(batch[0], Rejection):
            raise RefusalError(400, batch[0].code, batch[0].message)
        return json_response(await self._backend.call(_score_by_block, self._backend.engine.detector, batch[0]))

    async def _get_stream(self, request: web.Request) -> web.Response:
        found = await self._backend.latest(request.match_info["id"])
        if found is None:
            raise RefusalError(404, "not_found", "no update is held for this id; the first comes after 31 tokens")
        return json_response(found)

    async def _delete_stream(self, request: web.Request) -> web.Response:
        with _storage_errors():
            await self._backend.delete(request.match_info["id"])
        return web.Response(status=204)

    async def _get_author(self, request: web.Request) -> web.Response:
        found = await self._backend.latest(request.match_info["author"].encode())
        if found is None:
            raise RefusalError(404, "not_found", "nothing is held for this author; only weave keys pool evidence")
        return json_response(found)

    async def _delete_author(self, request: web.Request) -> web.Response:
        with _storage_errors():
            await self._backend.delete_author(request.match_info["author"])
        return web.Response(status=204)

    async def _summary(self, _: web.Request) -> web.Response:
        return json_response(await self._backend.call(self._backend.summary))

    async def _follow(self, request: web.Request) -> web.StreamResponse:
        """Each reader has only its place in the store, so a slow one holds up nothing and loses nothing."""
        if self._followers >= MAX_FOLLOWERS:
            raise RefusalError(503, "unavailable", f"{MAX_FOLLOWERS} readers are following updates already")
        backend, resume = self._backend, request.headers.get("Last-Event-ID", "")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self._followers += 1
        try:
            place = await backend.call(backend.store.last_number)
            place = min(int(resume[:18]), place) if resume.isdecimal() else place
            await response.prepare(request)
            await response.write(b": following\n\n")
            while True:
                changed = backend.changed
                rows = await backend.call(backend.store.updates_after, place, _ROWS_PER_WRITE)
                place = rows[-1][0] if rows else place
                data = b"".join(b"id: %d\ndata: %b\n\n" % row for row in rows)
                if not rows:
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(changed.wait(), _KEEP_ALIVE_SECONDS)
                        continue
                await asyncio.wait_for(response.write(data or b":\n\n"), _SLOW_READER_SECONDS)
        except (ConnectionError, TimeoutError):
            if request.transport:
                request.transport.abort()
            return response
        finally:
            self._followers -= 1


async def _body(request: web.Request) -> bytes:
    if (request.content_length or 0) > MAX_RECORD_BYTES:
        raise RefusalError(413, "too_large", f"the body exceeds the limit of {MAX_RECORD_BYTES} bytes")
    return await request.read()


def _score_by_block(detector: Detector, event: Event) -> dict[str, object]:
    try:
        check_piece(event.content)
        results = detector.advance(detector.open(), event.content, final=True)
    except InputError as error:
        raise RefusalError(400, error.code, error.message) from None
    history = [Point(result.tokens, result.p_value) for result in results]
    return {**msgspec.structs.asdict(results[-1]), "history": history}


@contextlib.contextmanager
def _storage_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise RefusalError(
            503, "unavailable", f"nothing was accepted, since the state cannot be written: {error}"
        ) from None
