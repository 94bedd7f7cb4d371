"""Where the broker is, and how to prove who we are."""

import contextlib
import functools
import logging
import logging.handlers
import re
import ssl
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from blockmark import ConfigError
from blockmark_stream.broker import client_settings
from blockmark_stream.broker.tokens import TokenEndpoint, TokenError, TokenFile

DEFAULT_PARTITIONS = 12
SASL_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER")
_CONNECT_MILLISECONDS = 8000
# At the debug level these log tokens and passwords: in a request, in its raw bytes, or in the configuration.
_INDISCREET_LOGGERS = ("kafka.admin.client", "kafka.net.connection", "kafka.protocol.parser", "aiokafka.conn")
_INDISCREET_MESSAGE = re.compile("SaslAuthenticateRequest| Send: |sasl_plain_")


@dataclass(frozen=True)
class Broker:
    address: str
    """HOST:PORT, or several with commas between them."""
    prefix: str = "blockmark"
    tls: bool = False
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    sasl_mechanism: str | None = None
    sasl_username: str | None = None
    sasl_password: str | None = field(default=None, repr=False)
    sasl_token_file: Path | None = None
    sasl_token_url: str | None = None
    """Gives tokens for the user name and password, as an OAuth client's id and secret."""
    sasl_scope: str | None = None
    sasl_extensions: Mapping[str, str] = field(default_factory=dict, hash=False)
    client_settings: Mapping[str, str | int] = field(default_factory=dict, hash=False)
    """By Kafka's own names, such as {"compression.type": "gzip"}."""

    def __post_init__(self) -> None:
        if not all(re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}", server) for server in self.servers):
            # Not echoed: people paste URLs with passwords in them.
            raise ConfigError("the broker must be given as HOST:PORT, or several with commas between them")
        if self.sasl_mechanism == "OAUTHBEARER":
            self._check_oauth()
        else:
            self._check_password_login()
        client_settings.parse(self.client_settings)

    def _check_password_login(self) -> None:
        if self.sasl_token_file or self.sasl_token_url or self.sasl_scope or self.sasl_extensions:
            raise ConfigError("a token, a scope or an extension needs --sasl-mechanism OAUTHBEARER")
        sasl = (self.sasl_mechanism, self.sasl_username, self.sasl_password)
        if any(sasl) and not all(sasl):
            raise ConfigError("SASL needs --sasl-mechanism, --sasl-username and a password")
        if self.sasl_mechanism == "PLAIN" and not self._uses_tls:
            raise ConfigError("SASL PLAIN without --tls would send the password in the clear; use TLS or SCRAM")

    def _check_oauth(self) -> None:
        if not self._uses_tls:
            raise ConfigError("SASL OAUTHBEARER without --tls would send the token in the clear")
        if self._tokens is None:
            raise ConfigError(
                "OAUTHBEARER needs either --sasl-token-file alone, "
                "or --sasl-token-url with the client's id as --sasl-username and its secret as the password"
            )
        for name, value in self.sasl_extensions.items():
            # RFC 7628, section 3.1.
            if name == "auth" or not (re.fullmatch(r"[A-Za-z]+", name) and re.fullmatch(r"[ -~]+", value)):
                raise ConfigError("a SASL extension needs a name of letters other than 'auth', and a value in ASCII")

    @functools.cached_property
    def _tokens(self) -> TokenFile | TokenEndpoint | None:
        url, client_id, secret = self.sasl_token_url, self.sasl_username, self.sasl_password
        if self.sasl_token_file and not (url or client_id or secret or self.sasl_scope):
            return TokenFile(self.sasl_token_file)
        if url and client_id and secret and not self.sasl_token_file:
            return TokenEndpoint(url, client_id, secret, scope=self.sasl_scope, authority=self.tls_ca)
        return None

    @property
    def servers(self) -> list[str]:
        return [server.strip() for server in self.address.split(",")]

    @property
    def _uses_tls(self) -> bool:
        return bool(self.tls or self.tls_ca or self.tls_cert)

    def topic(self, name: str) -> str:
        return f"{self.prefix}.{name}"

    def settings(self, client: Any, **ours: Any) -> dict[str, Any]:
        """Returns all keyword arguments for a client class of kafka-python or aiokafka.

        They are the address and security, the defaults in `ours`, and over those the user's client settings.
        """
        theirs = client_settings.keywords_for(client, client_settings.parse(self.client_settings))
        return {"bootstrap_servers": self.servers, "client_id": "blockmark"} | self._security(client) | ours | theirs

    def _security(self, client: Any) -> dict[str, Any]:
        transport = "SSL" if self._uses_tls else "PLAINTEXT"
        settings: dict[str, Any] = {"security_protocol": f"SASL_{transport}" if self.sasl_mechanism else transport}
        if self._uses_tls:
            try:
                settings["ssl_context"] = context = ssl.create_default_context(cafile=self.tls_ca)
                if self.tls_cert:
                    context.load_cert_chain(self.tls_cert, self.tls_key)
            except OSError as error:
                raise ConfigError(f"cannot load the TLS certificates or key: {error}") from None
        if self.sasl_mechanism:
            settings["sasl_mechanism"] = self.sasl_mechanism
            for name in _INDISCREET_LOGGERS:
                logging.getLogger(name).addFilter(_has_no_credentials)
        if self._tokens:
            from blockmark_stream.broker.token_providers import provider_for

            settings["sasl_oauth_token_provider"] = provider_for(client, self._tokens.token, self.sasl_extensions)
        elif self.sasl_mechanism:
            settings["sasl_plain_username"], settings["sasl_plain_password"] = self.sasl_username, self.sasl_password
        return settings

    def connect(self, client: Any, **ours: Any) -> Any:
        """Makes a kafka-python client."""
        timing = {"bootstrap_timeout_ms": _CONNECT_MILLISECONDS, "reconnect_backoff_max_ms": 1000}
        settings = self.settings(client, **timing, **ours)
        if self._tokens:
            try:
                self._tokens.token()  # the client would ask again and again until it timed out
            except TokenError as error:
                raise BrokerError(f"there is no token for Kafka: {error}") from None
        # The client only raises that it timed out. The cause, such as a wrong password, goes to its log.
        log, causes = logging.getLogger("kafka"), logging.handlers.BufferingHandler(1 << 20)
        causes.setLevel(logging.WARNING)
        log.addHandler(causes)
        try:
            with self.explaining("connect to"):
                return client(**settings)
        except BrokerError as error:
            messages = (record.getMessage().partition(" (backoff") for record in causes.buffer)
            attempts = list(dict.fromkeys(cause for cause, retried, _ in messages if retried))[:3]
            # The broker's reason can be lost in a race with its hanging up.
            if self.sasl_mechanism and any("socket disconnected" in cause for cause in attempts):
                attempts.append("Authentication may have failed: a broker hangs up on a wrong password or token")
            raise BrokerError("\n  ".join([str(error), *attempts])) from None
        finally:
            log.removeHandler(causes)

    @contextlib.contextmanager
    def explaining(self, action: str) -> Iterator[None]:
        from kafka.errors import KafkaConfigurationError, KafkaError

        try:
            yield
        except KafkaConfigurationError as error:
            raise ConfigError(f"the client settings do not fit together: {error}") from None
        except KafkaError as error:
            raise BrokerError(
                f"cannot {action} Kafka at {self.address}: {error}. Check the address, TLS, SASL and access rights"
            ) from None


def _has_no_credentials(record: logging.LogRecord) -> bool:
    return record.levelno > logging.DEBUG or not _INDISCREET_MESSAGE.search(record.getMessage())


class BrokerError(ConfigError):
    """The broker cannot be reached, or refuses us."""
