"""What a pool is given of a post, and what it keeps. A later version may append fields that have defaults."""

from typing import Literal

import msgspec

Test = Literal["opening", "id"]


class Sketch(msgspec.Struct, array_like=True, gc=False):
    """One post under one key. All but the key's id is noise to anyone who lacks that key."""

    key_id: str
    numbers: bytes
    """A row for each scored token, as `weights` lays them out."""
    opening_nats: float
    peak_nats: float
    id_nats: float
    """The logarithms of its evidence alone: of an opening, at its end and at its highest, and of an id."""


class Post(msgspec.Struct, array_like=True, gc=False):
    tokens: int
    sketches: tuple[Sketch, ...]


class Entry(msgspec.Struct, array_like=True, gc=False):
    """A post in a run."""

    number: int
    """Its place among all of the author's posts."""
    kept: bytes
    """What its test needs of its sketch, in an order that says nothing of the text's."""
    nats: float
    """What it added to an opening run."""
    excess: float = 0.0
    """If it would be flagged alone: the nats that count only in its own update."""


class Run(msgspec.Struct, array_like=True, gc=False):
    key_id: str
    test: Test
    keys: int
    """How many keys shared alpha when it started."""
    entries: tuple[Entry, ...]
    promise: float = 0.0
    """Its nats, less its prior's. Under the id test, those are quick to work out and only a guide."""
    evidence: float = 0.0
    """On unmarked posts, that of any run ever reaches x with probability at most 1 / x."""
    payload: str | None = None
    confidence: float | None = None
    first_list: str = ""
    latest_list: str = ""
    """The digests of issued lists, or empty for none."""
    list_changes: int = 0


class Pool(msgspec.Struct, array_like=True, gc=False):
    posts: int = 0
    tokens: int = 0
    runs: tuple[Run, ...] = ()
