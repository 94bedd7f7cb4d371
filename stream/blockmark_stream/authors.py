"""The pooled evidence of the authors of one source, such as a file or a Kafka partition."""

from collections import OrderedDict
from typing import Literal

import msgspec

from blockmark import ConfigError, Result

# Only the start of a post is pooled. A longer one can be judged alone.
POOLED_CHARACTERS = 2000
POOLED_TOKENS = 500


class AuthorPost(msgspec.Struct, gc=False):
    """A finished post on its way to its author's pool. With no content, it erases the pool."""

    author: str
    content: str | list[int] | None
    time: float = 0.0
    offset: int = -1


class AuthorState(msgspec.Struct, array_like=True):
    format: Literal[1] = 1
    time: float = 0.0
    offset: int = -1
    evidence: bytes = b""
    posts: int = 0
    latest: Result | None = None
    recent: list[int] = []
    """The checksums of the latest posts, to pass over repeats."""
    opening: int | None = None
    alerted: bool = False


_decode = msgspec.msgpack.Decoder(AuthorState).decode


def pooled_part(content: str | list[int]) -> str | list[int]:
    return content[: POOLED_CHARACTERS if isinstance(content, str) else POOLED_TOKENS]


class Authors:
    """From the longest silent to the most recent. It is stored and restored as `Streams` is."""

    def __init__(self) -> None:
        self.states: OrderedDict[str, AuthorState] = OrderedDict()
        self.clock = 0.0

    def __len__(self) -> int:
        return len(self.states)

    def stored(self, author: str) -> bytes | None:
        return msgspec.msgpack.encode(self.states[author]) if author in self.states else None

    def restore(self, author: str, stored: bytes | None) -> None:
        self.states.pop(author, None)
        try:
            if stored is not None:
                self.states[author] = _decode(stored)
        except msgspec.DecodeError as error:
            raise ConfigError(f"stored author state is not in format 1: {error}") from None

    def resume(self, clock: float, log_end: int | None = None) -> None:
        self.clock = clock
        self.states = OrderedDict(sorted(self.states.items(), key=lambda item: (item[1].time, item[1].offset)))
        for state in self.states.values():
            if log_end is not None and state.offset >= log_end:
                state.offset = -1
