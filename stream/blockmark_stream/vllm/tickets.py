"""What the middleware tells the processor of one request. A client can set the same field, so it is signed."""

import hmac
from collections.abc import Callable
from typing import Any

import msgspec

from blockmark import Key
from blockmark.prf import subkey

FIELD = "blockmark"


class Ticket(msgspec.Struct, frozen=True, array_like=True):
    key_id: str
    payload: int | None
    """None lets the text go unmarked."""
    nonce: bytes
    """Joins the request's seed, so that a client who keeps one seed does not keep one salt."""


def sign(ticket: Ticket, key: Key) -> bytes:
    body = msgspec.msgpack.encode(ticket)
    return _signature(body, key) + body


def signed_ticket_in(params: Any) -> bytes | None:
    """Returns it unchecked. JSON has no bytes, so a request's body cannot supply one."""
    signed = (params.extra_args or {}).get(FIELD)
    return signed if isinstance(signed, bytes) else None


def verify(signed: bytes, find_key: Callable[[str], Key | None]) -> tuple[Ticket, Key] | None:
    signature, body = signed[:32], signed[32:]
    try:
        ticket = msgspec.msgpack.decode(body, type=Ticket)
    except msgspec.DecodeError:
        return None
    key = find_key(ticket.key_id)
    return (ticket, key) if key and hmac.compare_digest(signature, _signature(body, key)) else None


def seed_of(ticket: Ticket, key: Key, request_seed: int) -> int:
    """Returns a session's seed, from which a client cannot work out the salt or the draws."""
    return int.from_bytes(hmac.digest(subkey(key.secret, "vllm/seed"), b"%d/" % request_seed + ticket.nonce, "sha256"))


def _signature(body: bytes, key: Key) -> bytes:
    return hmac.digest(subkey(key.secret, "vllm/ticket"), body, "sha256")
