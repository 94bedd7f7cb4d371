"""Where the broker is, and how to prove who we are."""

import contextlib
import logging
import logging.handlers
import re
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from blockmark import ConfigError

DEFAULT_PARTITIONS = 12
SASL_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
_CONNECT_MILLISECONDS = 8000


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

    def __post_init__(self) -> None:
        if not all(re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}", server) for server in self.servers):
            # Not echoed: people paste URLs with passwords in them.
            raise ConfigError("the broker must be given as HOST:PORT, or several with commas between them")
        sasl = (self.sasl_mechanism, self.sasl_username, self.sasl_password)
        if any(sasl) and not all(sasl):
            raise ConfigError("SASL needs --sasl-mechanism, --sasl-username and a password")
        if self.sasl_mechanism == "PLAIN" and not self._uses_tls:
            raise ConfigError("SASL PLAIN without --tls would send the password in the clear; use TLS or SCRAM")

    @property
    def servers(self) -> list[str]:
        return [server.strip() for server in self.address.split(",")]

    @property
    def _uses_tls(self) -> bool:
        return bool(self.tls or self.tls_ca or self.tls_cert)

    def topic(self, name: str) -> str:
        return f"{self.prefix}.{name}"

    def settings(self) -> dict[str, Any]:
        """Keyword arguments that kafka-python and aiokafka both take."""
        transport = "SSL" if self._uses_tls else "PLAINTEXT"
        settings: dict[str, Any] = {"bootstrap_servers": self.servers, "client_id": "blockmark"}
        settings["security_protocol"] = f"SASL_{transport}" if self.sasl_mechanism else transport
        if self._uses_tls:
            try:
                settings["ssl_context"] = context = ssl.create_default_context(cafile=self.tls_ca)
                if self.tls_cert:
                    context.load_cert_chain(self.tls_cert, self.tls_key)
            except OSError as error:
                raise ConfigError(f"cannot load the TLS certificates or key: {error}") from None
        if self.sasl_mechanism:
            settings["sasl_mechanism"] = self.sasl_mechanism
            settings["sasl_plain_username"], settings["sasl_plain_password"] = self.sasl_username, self.sasl_password
        return settings

    def connect(self, client: Any, **settings: Any) -> Any:
        """Makes a kafka-python client."""
        # The client only raises that it timed out. The cause, such as a wrong password, goes to its log.
        log, causes = logging.getLogger("kafka"), logging.handlers.BufferingHandler(1 << 20)
        causes.setLevel(logging.WARNING)
        log.addHandler(causes)
        try:
            with self.explaining("connect to"):
                timing = {"bootstrap_timeout_ms": _CONNECT_MILLISECONDS, "reconnect_backoff_max_ms": 1000}
                return client(**self.settings(), **timing, **settings)
        except BrokerError as error:
            messages = (record.getMessage().partition(" (backoff") for record in causes.buffer)
            attempts = list(dict.fromkeys(cause for cause, retried, _ in messages if retried))[:3]
            # The broker's reason can be lost in a race with its hanging up.
            if self.sasl_mechanism and any("socket disconnected" in cause for cause in attempts):
                attempts.append("Authentication may have failed: a broker hangs up on a wrong user name or password")
            raise BrokerError("\n  ".join([str(error), *attempts])) from None
        finally:
            log.removeHandler(causes)

    @contextlib.contextmanager
    def explaining(self, action: str) -> Iterator[None]:
        from kafka.errors import KafkaError

        try:
            yield
        except KafkaError as error:
            raise BrokerError(
                f"cannot {action} Kafka at {self.address}: {error}. Check the address, TLS, SASL and access rights"
            ) from None


class BrokerError(ConfigError):
    """The broker cannot be reached, or refuses us."""
