"""Reads a pool of format 1, which kept its author's last tokens."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from blockmark.schemes.base import NO_TOKEN
from blockmark.text.tokenizer import Tokens


class _Tally(msgspec.Struct, array_like=True):
    blocks: int
    previous: float
    evidence: float
    symbols: int | None
    confidence: float
    two_payloads: bool


class _KeyState(msgspec.Struct, array_like=True):
    tally: _Tally
    first: int
    recent: bytes
    tokens: int


class _Pool(msgspec.Struct, array_like=True):
    settings: bytes
    changes: int
    states: dict[str, bytes]
    evidence: dict[str, float]


class OldPool(NamedTuple):
    """What it held under one key."""

    posts: list[Tokens]
    tokens: int
    evidence: float
    symbols: int | None
    """Those of the payload that it named."""
    confidence: float


def is_format_1(state: bytes) -> bool:
    return isinstance(msgspec.msgpack.decode(state, type=list[Any])[0], bytes)


def read(state: bytes) -> dict[str, OldPool]:
    pool, by_key = msgspec.msgpack.decode(state, type=_Pool), {}
    for key_id, stored in pool.states.items():
        own = msgspec.msgpack.decode(stored, type=_KeyState)
        tally, recent = own.tally, np.frombuffer(own.recent, "<u4")
        posts = [post[:-1] for post in np.split(recent, np.flatnonzero(recent == NO_TOKEN) + 1)[:-1]]
        symbols = tally.symbols if tally.confidence and not tally.two_payloads else None
        by_key[key_id] = OldPool(posts, own.tokens, pool.evidence[key_id], symbols, tally.confidence)
    return by_key
