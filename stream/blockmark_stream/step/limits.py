"""How long states are kept, and how many."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from blockmark import ConfigError

# A post that has waited this long for its second look keeps the first look's result.
_DOUBT_SECONDS = 3600.0
# One whose ledger has not answered for this long stays pending.
_CLAIM_SECONDS, _CLAIM_BYTES = 86_400.0, 1 << 26


class Allowance(NamedTuple):
    """What one table of states may hold."""

    seconds: float
    """A state is ended after this much silence."""
    states: float
    size: float = math.inf


@dataclass(frozen=True)
class Limits:
    idle_timeout: float = 300.0
    remember_closed: float = 900.0
    remember_authors: float = 7 * 86_400.0
    max_open: int = 100_000
    max_held_bytes: int = 1 << 28
    max_closed: int = 200_000
    max_doubts: int = 1000
    max_claims: int = 20_000
    authors_to_end: int = 0
    """Pools have no limit but the disk. A runner that is out of room has this many ended."""

    def __post_init__(self) -> None:
        if not (self.idle_timeout > 0 and self.remember_closed > 0 and self.remember_authors > 0):
            raise ConfigError("idle-timeout, remember-closed and remember-authors must be above 0 seconds")

    @property
    def longest_gap(self) -> float:
        """The most seconds that a gap counts for, if nobody witnessed that the source was silent in it."""
        return self.idle_timeout / 10

    @functools.cached_property
    def open(self) -> Allowance:
        return Allowance(self.idle_timeout, self.max_open, self.max_held_bytes)

    @functools.cached_property
    def closed(self) -> Allowance:
        return Allowance(self.remember_closed, self.max_closed)

    @functools.cached_property
    def doubts(self) -> Allowance:
        return Allowance(_DOUBT_SECONDS, self.max_doubts)

    @functools.cached_property
    def claims(self) -> Allowance:
        return Allowance(_CLAIM_SECONDS, self.max_claims, _CLAIM_BYTES)
