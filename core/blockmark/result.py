"""What a detector says of a text."""

from typing import Literal

import msgspec

Verdict = Literal["watermarked", "pending", "not_detected", "too_short"]
Receipt = Literal["confirmed", "altered", "unconfirmed", "pending"]


class Generation(msgspec.Struct, frozen=True, gc=False):
    """What the receipt that matches a text says."""

    time: str
    model: str
    payload: int
    other_accounts: int


class Result(msgspec.Struct, frozen=True, gc=False):
    """The fields are described in docs/records.md."""

    final: bool
    verdict: Verdict
    p_value: float
    tokens: int
    key_id: str | None
    scheme: str | None
    payload: int | None
    payload_confidence: float | None
    label: str | None
    blocks: int
    blocks_matched: int
    match_ratio: float | None
    block_map: str
    spans: tuple[tuple[int, int], ...]
    issuer: str | None = None
    second_look: bool = False
    account: str | None = None
    receipt: Receipt | None = None
    changes: tuple[tuple[int, int], ...] = ()
    generation: Generation | None = None


UNREAD = Result(
    final=False,
    verdict="pending",
    p_value=1.0,
    tokens=0,
    key_id=None,
    scheme=None,
    payload=None,
    payload_confidence=None,
    label=None,
    blocks=0,
    blocks_matched=0,
    match_ratio=None,
    block_map="",
    spans=(),
)
"""The result of a stream before its first block."""
