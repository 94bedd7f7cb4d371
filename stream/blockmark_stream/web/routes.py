"""The HTTP routes. `openapi.py` describes them."""

import asyncio
import codecs
import contextlib
import secrets
from collections.abc import Callable, Iterator
from importlib import resources

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from blockmark import Detector, InputError
from blockmark.excerpt import Excerpt
from blockmark_stream.alerts.database import StorageError
from blockmark_stream.alerts.views import Point
from blockmark_stream.records.events import MAX_RECORD_BYTES, Rejection, check_piece
from blockmark_stream.records.fields import Fields
from blockmark_stream.records.subjects import Subject
from blockmark_stream.runners.live import NO_KEY, QUICK_BYTES, aside_unless
from blockmark_stream.web import openapi
from blockmark_stream.web.backend import Acknowledgement, Backend
from blockmark_stream.web.guard import RefusalError, json_response

MAX_FOLLOWERS = 64
_ROWS_PER_WRITE = 500
_KEEP_ALIVE_SECONDS = 10
_SLOW_READER_SECONDS = 30
_PAGE = {"/": "index.html", "/app.js": "app.js", "/charts.js": "charts.js", "/style.css": "style.css"}
_MEDIA = {"html": "text/html", "js": "text/javascript", "css": "text/css"}


def health_routes(registry: CollectorRegistry, problem: Callable[[], str | None]) -> list[web.RouteDef]:
    """`problem` returns why the process cannot take work now, or None."""

    async def metrics(request: web.Request) -> web.Response:
        encode, media = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(registry), headers={"Content-Type": media})

    async def alive(_: web.Request) -> web.Response:
        return json_response({"status": "alive"})

    async def ready(_: web.Request) -> web.Response:
        if reason := problem():
            return json_response({"status": "not ready", "reason": reason}, 503)
        return json_response({"status": "ready"})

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
            *health_routes(self._backend.step.metrics.registry, self._backend.problem),
            *(web.get(path, _fixed((page / n).read_bytes(), _MEDIA[n.split(".")[1]])) for path, n in _PAGE.items()),
        ]

    def _require_key(self) -> None:
        if not self._backend.step.ready:
            raise RefusalError(503, "unavailable", NO_KEY)

    async def _post_events(self, request: web.Request) -> web.StreamResponse:
        self._require_key()
        body = (await _body(request)).removeprefix(codecs.BOM_UTF8)
        with _storage_errors():
            answer = await self._backend.submit(body, f"http:{secrets.token_hex(6)}")
        return await _acknowledge(request, answer)

    async def _check(self, request: web.Request) -> web.Response:
        self._require_key()
        body, detector = await _body(request), self._backend.step.detector
        quick = len(body) <= QUICK_BYTES and detector.looks == 1 and not detector.ledger
        return json_response(await aside_unless(quick, _score_by_block, detector, body))

    async def _get_stream(self, request: web.Request) -> web.Response:
        found = await self._backend.latest(Subject("post", request.match_info["id"]))
        if found is None:
            raise RefusalError(404, "not_found", "no update is held for this id; the first comes after 31 tokens")
        return json_response(found)

    async def _delete_stream(self, request: web.Request) -> web.Response:
        with _storage_errors():
            await self._backend.erase(Subject("post", request.match_info["id"]))
        return web.Response(status=204)

    async def _get_author(self, request: web.Request) -> web.Response:
        found = await self._backend.latest(Subject("author", request.match_info["author"]))
        if found is None:
            raise RefusalError(404, "not_found", "nothing is held for this author; only weave keys pool evidence")
        return json_response(found)

    async def _delete_author(self, request: web.Request) -> web.Response:
        with _storage_errors():
            await self._backend.erase(Subject("author", request.match_info["author"]))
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
        except ConnectionError, TimeoutError:
            if request.transport:
                request.transport.abort()
            return response
        finally:
            self._followers -= 1


async def _body(request: web.Request) -> bytes:
    if (request.content_length or 0) > MAX_RECORD_BYTES:
        raise RefusalError(413, "too_large", f"the body exceeds the limit of {MAX_RECORD_BYTES} bytes")
    return await request.read()


async def _acknowledge(request: web.Request, answer: Acknowledgement) -> web.StreamResponse:
    """A large answer is written in parts, since putting it together would hold up other clients."""
    status = 400 if answer.rejections and not answer.accepted else 200
    updates = [part for run in answer.updates for part in (b",", run)][1:]
    ending = b'],"rejections":%b}' % msgspec.json.encode(answer.rejections)
    parts = [b'{"accepted":%d,"updates":[' % answer.accepted, *updates, ending]
    if len(answer.updates) <= 1:
        return web.Response(body=b"".join(parts), status=status, content_type="application/json")
    response = web.StreamResponse(status=status)
    response.content_type, response.content_length = "application/json", sum(map(len, parts))
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        for part in parts:
            await response.write(part)
            await asyncio.sleep(0)
    return response


def _score_by_block(detector: Detector, body: bytes) -> dict[str, object]:
    events = Fields().parse(body, "body")
    if len(events) != 1:
        raise RefusalError(400, "bad_record", "send one object with `text` or `tokens`")
    if isinstance(event := events[0], Rejection):
        raise RefusalError(400, event.code, event.message)
    try:
        check_piece(event.content)
        results = detector.advance(detector.open(), detector.check(event.content), final=True)
    except InputError as error:
        raise RefusalError(400, error.code, error.message) from None
    if detector.in_doubt(results[-1]):
        results.append(detector.look_again(event.content, results[-1]))
    history = [Point(result.tokens, result.p_value) for result in results]
    if detector.traces(results[-1]):
        results[-1] = detector.trace(results[-1], Excerpt.of(event.content, results[-1]))
    return {**msgspec.structs.asdict(results[-1]), "history": history}


@contextlib.contextmanager
def _storage_errors() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        raise RefusalError(503, "unavailable", f"{error}; try again once /readyz answers 200") from None
