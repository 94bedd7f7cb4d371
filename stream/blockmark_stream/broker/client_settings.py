"""The settings that users may pass to the Kafka clients, under Kafka's own names."""

import difflib
import inspect
import re
from collections.abc import Mapping
from typing import Any

from blockmark import ConfigError

_MOST = (1 << 31) - 1  # Kafka's protocol has 32-bit sizes and times
_POSITIVE, _ZERO_OR_MORE = range(1, _MOST + 1), range(_MOST + 1)
_NAME = re.compile(r"[\w.:/@-]{1,255}", re.ASCII)

# What each setting may be: a range of whole numbers, one of a few words, or text that matches a pattern.
ALLOWED: dict[str, range | tuple[str, ...] | re.Pattern[str]] = {
    "batch.size": _POSITIVE,
    "bootstrap.timeout.ms": _POSITIVE,
    "client.dns.lookup": ("use_all_dns_ips", "resolve_canonical_bootstrap_servers_only"),
    "client.id": _NAME,
    "client.rack": _NAME,
    "compression.type": ("none", "gzip", "snappy", "lz4", "zstd"),
    "connections.max.idle.ms": _POSITIVE,
    "delivery.timeout.ms": _POSITIVE,
    "fetch.max.bytes": _POSITIVE,
    "fetch.max.wait.ms": _POSITIVE,
    "fetch.min.bytes": _POSITIVE,
    "heartbeat.interval.ms": _POSITIVE,
    "linger.ms": _ZERO_OR_MORE,
    "max.block.ms": _POSITIVE,
    "max.in.flight.requests.per.connection": range(1, 6),  # more would turn idempotence off
    "max.partition.fetch.bytes": _POSITIVE,
    "max.poll.interval.ms": _POSITIVE,
    "max.poll.records": _POSITIVE,
    "max.request.size": range(1 << 18, _MOST + 1),  # less would refuse the records that we pack ourselves
    "metadata.max.age.ms": _POSITIVE,
    "rebalance.timeout.ms": _POSITIVE,
    "receive.buffer.bytes": _POSITIVE,
    "receive.message.max.bytes": _POSITIVE,
    "reconnect.backoff.max.ms": _POSITIVE,
    "reconnect.backoff.ms": _POSITIVE,
    "request.timeout.ms": _POSITIVE,
    "retry.backoff.ms": _POSITIVE,
    "send.buffer.bytes": _POSITIVE,
    "session.timeout.ms": _POSITIVE,
}
_AIOKAFKA_KEYWORDS = {"batch.size": "max_batch_size"}

# Patterns of names, and why those are refused. The first that matches wins.
_REFUSED = {
    r".*(password|secret|jaas|credential|proxy|\.key$|\.pem$).*": (
        "may hold a secret, and every user can read a command line; see --sasl-password-file and --tls-key"
    ),
    r"(sasl|ssl|security)\..*": "follows from the --tls and --sasl options",
    r"bootstrap\.servers": "is given by --broker",
    r"group\.id": "is given by --group",
    r"auto\.offset\.reset": "is given by --from",
    r"acks|retries|enable\.(idempotence|auto\.commit)|auto\.commit\..*|isolation\.level|transaction.*|group\..*"
    r"|(key|value)\.(de)?serializer|partition.*|allow\.auto\.create\.topics|check\.crcs": (
        "cannot be changed: Blockmark's delivery guarantees depend on it"
    ),
}

# In each pair the first must be less than the second. The clients find that out late, or never.
_ORDERED = (
    ("heartbeat.interval.ms", "session.timeout.ms"),
    ("session.timeout.ms", "max.poll.interval.ms"),
    ("fetch.max.wait.ms", "request.timeout.ms"),
    ("request.timeout.ms", "connections.max.idle.ms"),
    ("request.timeout.ms", "delivery.timeout.ms"),
)
# Where our clients differ, this is the value that leaves the least room.
_DEFAULTS = {
    "connections.max.idle.ms": 540_000,
    "delivery.timeout.ms": 120_000,
    "fetch.max.wait.ms": 500,
    "heartbeat.interval.ms": 1000,
    "max.poll.interval.ms": 180_000,
    "request.timeout.ms": 30_000,
    "session.timeout.ms": 10_000,
}


def parse(settings: Mapping[str, str | int]) -> dict[str, Any]:
    """Returns the values as the clients take them. Raises ConfigError, which never shows a refused value."""
    parsed = {name: _parse_one(name, str(value)) for name, value in settings.items()}
    effective: dict[str, Any] = _DEFAULTS | parsed
    for lesser, greater in _ORDERED:
        if effective[lesser] >= effective[greater]:
            raise ConfigError(f"client setting {lesser} must be less than {greater}, which is {effective[greater]}")
    return parsed


def keywords_for(client: Any, parsed: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of the settings that a class of kafka-python or aiokafka has, as its keyword arguments."""
    taken = getattr(client, "DEFAULT_CONFIG", None) or inspect.signature(client).parameters
    return {
        keyword: value
        for name, value in parsed.items()
        for keyword in (name.replace(".", "_"), _AIOKAFKA_KEYWORDS.get(name, ""))
        if keyword in taken
    }


def _parse_one(name: str, value: str) -> int | str | None:
    match allowed := ALLOWED.get(name):
        case range():
            if re.fullmatch(r"[0-9]{1,10}", value) and int(value) in allowed:
                return int(value)
            rule = f"a whole number from {allowed[0]} to {allowed[-1]}"
        case tuple():
            if value in allowed:
                return None if value == "none" else value
            rule = f"one of {', '.join(allowed)}"
        case re.Pattern():
            if allowed.fullmatch(value):
                return value
            rule = "up to 255 letters, digits and any of _.:/@-"
        case None:
            raise ConfigError(_why_not(name))
    raise ConfigError(f"client setting {name} must be {rule}")


def _why_not(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9._-]{0,79}", name):
        # Not echoed: it may be the start of a pasted secret.
        return "a client setting's name must be in Kafka's spelling, such as request.timeout.ms"
    for pattern, reason in _REFUSED.items():
        if re.fullmatch(pattern, name.replace("_", ".")):
            return f"client setting {name} {reason}"
    similar = difflib.get_close_matches(name, ALLOWED, n=1, cutoff=0.7)
    hint = f"did you mean {similar[0]}?" if similar else f"these can: {', '.join(ALLOWED)}"
    return f"client setting {name} cannot be passed to any client; {hint}"
