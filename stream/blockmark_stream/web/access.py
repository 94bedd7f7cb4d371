"""Who may use the service. Open scores would let anyone learn the key."""

import ipaddress
from dataclasses import dataclass, field

from blockmark import ConfigError

MIN_TOKEN_LENGTH = 16


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    token: str | None = field(default=None, repr=False)
    rate_limit: float = 1000.0

    def __post_init__(self) -> None:
        if self.token is None and not is_loopback(self.host):
            raise ConfigError(
                f"listening on {self.host!r} needs a token, since open scores let an attacker learn the key; "
                "give --token-file or set BLOCKMARK_TOKEN"
            )
        token = self.token
        if token is not None and not (len(token) >= MIN_TOKEN_LENGTH and all("!" <= letter <= "~" for letter in token)):
            raise ConfigError(f"the token must be at least {MIN_TOKEN_LENGTH} ASCII characters, with no spaces")
        if not self.rate_limit > 0:
            raise ConfigError("rate-limit must be above 0")
