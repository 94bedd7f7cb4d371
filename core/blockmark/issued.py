"""The ids that were issued, and their labels."""

from collections.abc import Iterable, Mapping

import msgspec

from blockmark.errors import ConfigError
from blockmark.keys import Key

# A longer list is used only to withhold unlisted ids. Searching it would cost much, and gain under 8 nats at 24 bits.
MAX_SEARCHED_IDS = 10_000

Payloads = Iterable[int] | Mapping[int, str | None]


class Issued:
    def __init__(self, payloads: Payloads | None, keys: Iterable[Key]) -> None:
        """With no `payloads`, every id counts as issued."""
        check = max(keys, key=lambda key: key.scheme.payload_count).check_payload
        given = payloads if isinstance(payloads, Mapping) else dict.fromkeys(() if payloads is None else payloads)
        self.labels: dict[int, str | None] = {check(payload): label for payload, label in given.items()}
        if payloads is not None and not self.labels:
            raise ConfigError("the list of issued payloads is empty; leave it out to consider every id")
        if not all(isinstance(label, str | None) for label in self.labels.values()):
            raise ConfigError("a payload's label must be a string or None")
        self.searched = msgspec.json.encode(sorted(self.labels)) if 0 < len(self.labels) <= MAX_SEARCHED_IDS else b""
        """The ids that evidence is spent on, in a form that a stream can keep. Empty for all."""

    def withholds(self, payload: int) -> bool:
        """Scorers see only a list that is searched, so a longer one is applied to what they find."""
        return len(self.labels) > MAX_SEARCHED_IDS and payload not in self.labels


def ids_in(searched: bytes) -> tuple[int, ...] | None:
    return msgspec.json.decode(searched, type=tuple[int, ...]) if searched else None
