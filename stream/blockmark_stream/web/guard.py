"""Checks every request: its rate, the site that it comes from, and its token."""

import hmac
import time
from collections import OrderedDict
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from blockmark_stream.web.access import Access, is_loopback

# These hold nothing secret. The page asks for the token itself.
OPEN_PATHS = frozenset({"/", "/app.js", "/charts.js", "/style.css", "/healthz", "/readyz"})
_BURST_SECONDS = 2
_CLIENTS = 10_000
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class RefusalError(Exception):
    def __init__(self, status: int, code: str, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.response = json_response({"code": code, "message": message}, status)
        self.response.headers.update(headers or {})


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


class _RateLimit:
    """A token bucket for each address."""

    def __init__(self, rate: float) -> None:
        self._rate, self._burst = rate, max(rate * _BURST_SECONDS, 1)
        self._buckets: OrderedDict[str | None, tuple[float, float]] = OrderedDict()

    def allows(self, client: str | None) -> bool:
        now = time.monotonic()
        left, then = self._buckets.pop(client, (self._burst, now))
        left = min(left + (now - then) * self._rate, self._burst)
        self._buckets[client] = (left - (left >= 1), now)
        if len(self._buckets) > _CLIENTS:
            self._buckets.popitem(last=False)
        return left >= 1


def guard(access: Access) -> Middleware:
    limit = _RateLimit(access.rate_limit)

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if not limit.allows(request.remote):
                message = f"over {access.rate_limit:g} requests a second; send events in arrays"
                raise RefusalError(429, "rate_limited", message, {"Retry-After": "1"})
            _check_site(request, access)
            if access.token and request.path not in OPEN_PATHS:
                _check_token(request, access.token)
            return await handler(request)
        except RefusalError as refusal:
            return refusal.response
        except web.HTTPClientError as error:
            code = "too_large" if error.status == 413 else error.reason.lower().replace(" ", "_")
            return json_response({"code": code, "message": error.text}, error.status)

    return check


def _check_site(request: web.Request, access: Access) -> None:
    # Another site can point its own name at 127.0.0.1, and would then count as our origin.
    name = request.host.lower() if request.host.endswith("]") else request.host.lower().rsplit(":", 1)[0]
    if not access.token and not is_loopback(name.strip("[]")):
        raise RefusalError(403, "wrong_host", "without a token, the service answers only as localhost or 127.0.0.1")
    origin, site = request.headers.get("Origin"), request.headers.get("Sec-Fetch-Site")
    # Browsers that send the second header are believed first: behind a proxy, Host may not be ours.
    foreign = site not in ("same-origin", "none") if site else origin and origin.partition("://")[2] != request.host
    if foreign and not (request.method == "GET" and request.path == "/"):
        raise RefusalError(403, "cross_site", "other sites' pages may not use this service")


def _check_token(request: web.Request, token: str) -> None:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode(errors="replace"), token.encode()):
        raise RefusalError(
            401, "unauthorized", "send the token as Authorization: Bearer", {"WWW-Authenticate": "Bearer"}
        )


async def add_headers(_request: Any, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
