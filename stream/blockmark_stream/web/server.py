"""Listens on a port."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CollectorRegistry

from blockmark import ConfigError
from blockmark_stream.records.events import MAX_RECORD_BYTES
from blockmark_stream.web.access import Access
from blockmark_stream.web.guard import add_headers, guard
from blockmark_stream.web.routes import health_routes

_log = logging.getLogger(__name__)
# aiohttp's report of a malformed request quotes it, and it may hold the token.
_request_log = logging.getLogger("blockmark_stream.web.requests")
_request_log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


@contextlib.asynccontextmanager
async def listening(access: Access, port: int, routes: list[web.RouteDef]) -> AsyncIterator[str]:
    """Yields the address, which tells the port if that was 0."""
    app = web.Application(middlewares=[guard(access)], client_max_size=MAX_RECORD_BYTES)
    app.add_routes(routes)
    app.on_response_prepare.append(add_headers)
    # No access log, since paths hold ids.
    runner = web.AppRunner(app, access_log=None, logger=_request_log, shutdown_timeout=2, max_line_size=1 << 14)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, access.host, port).start()
        except OSError as error:
            raise ConfigError(f"cannot listen on {access.host} port {port}: {error.strerror}") from None
        host = f"[{access.host}]" if ":" in access.host else access.host
        address = f"http://{host}:{runner.addresses[0][1]}"
        _log.info("listening on %s", address)
        yield address
    finally:
        await runner.cleanup()


def serve_metrics_in_background(
    access: Access, port: int, registry: CollectorRegistry, problem: Callable[[], str | None]
) -> None:
    """For a process with no event loop of its own. It serves until the process ends."""
    loop, server = asyncio.new_event_loop(), listening(access, port, health_routes(registry, problem))
    loop.run_until_complete(server.__aenter__())
    # The thread holds on to the server, which would stop if it were collected.
    threading.Thread(target=lambda _server=server: loop.run_forever(), daemon=True, name="metrics").start()
