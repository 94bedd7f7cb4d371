"""Where the tokens for SASL OAUTHBEARER come from: a file, or an OAuth 2 token endpoint."""

import base64
import contextlib
import http.client
import ipaddress
import logging
import re
import ssl
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import msgspec

from blockmark import ConfigError

_MAX_BYTES = 1 << 16
_REQUEST_SECONDS = 5
# A token is replaced after this share of its life. kafka-python logs in again after 0.85 at the earliest.
_RENEW_AFTER = 0.8
# The clients reconnect many times a second, which would flood an endpoint that is already failing.
_RETRY_SECONDS = 1

_log = logging.getLogger(__name__)


class TokenError(Exception):
    """No token can be had just now. The message holds neither a token nor a secret."""


class TokenFile:
    """A file that something else keeps fresh, so it is read again for each connection."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def token(self) -> str:
        try:
            with self._path.open(encoding="utf-8-sig", errors="replace") as file:
                return _checked(file.read(_MAX_BYTES).strip(), str(self._path))
        except OSError as error:
            raise TokenError(f"cannot read {self._path}: {error.strerror}") from None


class _Grant(msgspec.Struct):
    access_token: str
    expires_in: float = 60
    """Seconds. RFC 6749 lets an endpoint leave it out."""


class _Refusal(msgspec.Struct):
    error: str


class TokenEndpoint:
    """The client-credentials flow of RFC 6749, section 4.4. All clients of a process share the token."""

    def __init__(self, url: str, client_id: str, secret: str, *, scope: str | None, authority: Path | None) -> None:
        self._url, self._authority = url, authority
        self._host = _checked_host(url)
        self._form = {"grant_type": "client_credentials"} | ({"scope": scope} if scope else {})
        credentials = ":".join(urllib.parse.quote_plus(part) for part in (client_id, secret))
        self._headers = {"Authorization": f"Basic {base64.b64encode(credentials.encode()).decode()}"}
        self._lock = threading.Lock()
        self._token = ""
        self._failure: str | None = None
        self._renew_at = self._expires_at = float("-inf")

    def token(self) -> str:
        with self._lock:
            if time.monotonic() >= self._renew_at:
                self._renew()
            if self._failure and time.monotonic() >= self._expires_at:
                raise TokenError(self._failure)
            return self._token

    def _renew(self) -> None:
        asked = time.monotonic()
        try:
            grant = self._ask()
        except TokenError as error:
            self._failure, self._renew_at = str(error), time.monotonic() + _RETRY_SECONDS
            if asked < self._expires_at:
                _log.warning("keeping the token that is about to expire: %s", error)
        else:
            self._token, self._failure = grant.access_token, None
            self._renew_at, self._expires_at = asked + _RENEW_AFTER * grant.expires_in, asked + grant.expires_in

    def _ask(self) -> _Grant:
        source = f"the token endpoint at {self._host}"
        request = urllib.request.Request(self._url, urllib.parse.urlencode(self._form).encode(), self._headers)
        try:
            with self._opener().open(request, timeout=_REQUEST_SECONDS) as response:
                status, body = response.status, response.read(_MAX_BYTES)
        except OSError as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            raise TokenError(f"cannot reach {source}: {cause}") from None
        except http.client.HTTPException:
            raise TokenError(f"{source} did not answer in HTTP") from None
        if status != http.HTTPStatus.OK:
            raise TokenError(f"{source} answered with status {status}{_error_code(body)}")
        try:
            grant = msgspec.json.decode(body, type=_Grant, strict=False)  # some quote their numbers
        except ValueError:
            raise TokenError(f"{source} did not answer with JSON that has an access_token") from None
        _checked(grant.access_token, f"the answer of {source}")
        return grant

    def _opener(self) -> urllib.request.OpenerDirector:
        """Follows no redirect, which would take the secret elsewhere, and uses a proxy only under TLS."""
        context = ssl.create_default_context()
        if self._authority:
            context.load_verify_locations(self._authority)
        proxies = {scheme: proxy for scheme, proxy in urllib.request.getproxies().items() if scheme == "https"}
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.ProxyHandler(proxies))
        opener.add_handler(urllib.request.HTTPHandler())
        opener.add_handler(urllib.request.HTTPSHandler(context=context))
        return opener


def _checked_host(url: str) -> str:
    """Returns the URL's host. A refused URL is not echoed, since it may hold a password."""
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url)
        well_formed = re.fullmatch(r"[!-~]+", url) and parts.port != 0 and "@" not in parts.netloc
        if well_formed and (host := parts.hostname):
            if parts.scheme == "https":
                return host
            if parts.scheme == "http" and (host == "localhost" or ipaddress.ip_address(host).is_loopback):
                return host
    raise ConfigError("--sasl-token-url must be an https URL, or an http one on loopback, with no user name in it")


def _checked(token: str, source: str) -> str:
    # RFC 6750's alphabet. Other characters could add fields to the SASL message.
    if not re.fullmatch(r"[A-Za-z0-9._~+/-]+=*", token):
        raise TokenError(f"{source} does not hold a bearer token")
    return token


def _error_code(body: bytes) -> str:
    """Returns a code such as invalid_client. The rest of a refusal is free text, which may repeat the secret."""
    with contextlib.suppress(ValueError):
        if re.fullmatch(r"[a-z_]{1,40}", code := msgspec.json.decode(body, type=_Refusal).error):
            return f" ({code})"
    return ""
