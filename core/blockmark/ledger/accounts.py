"""Queries that give ids to accounts. An id is taken for good, whatever becomes of its account."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from blockmark.errors import ConfigError, InputError
from blockmark.key import Key
from blockmark.ledger.database import insert_new
from blockmark.ledger.tables import ids, issuers, keys

# It stands for no account.
NO_ACCOUNT = 0
MOST_IDS = 1 << 62
_ROWS_AT_ONCE = 5000
_SHORTEST_LIST = 16


class Account(NamedTuple):
    issuer: str
    payload: int
    account: str | None
    """None if the id was taken without an account, or that has been erased."""
    erased: bool


class Listing(NamedTuple):
    """What an issuer's list of ids depends on. It changes seldom, since each change costs streams and pools alpha."""

    room: int
    """The list has every id below this, which leaves room for the next accounts."""
    imports: int


def bind(connection: sa.Connection, key: Key, *, has_receipts: bool) -> str:
    """Notes a key's first use. Returns the issuer whose ids it carries."""
    connection.execute(insert_new(connection, keys), {"id": key.id, "issuer": key.issuer, "has_receipts": False})
    if has_receipts:
        connection.execute(keys.update().where(keys.c.id == key.id, ~keys.c.has_receipts).values(has_receipts=True))
    return issuer_of(connection, key)


def issuer_of(connection: sa.Connection, key: Key) -> str:
    bound: str | None = connection.scalar(sa.select(keys.c.issuer).where(keys.c.id == key.id))
    return key.issuer if bound is None else bound


_ID_OF = sa.select(sa.func.min(ids.c.payload)).where(
    ids.c.account == sa.bindparam("account"), ids.c.issuer == sa.bindparam("issuer"), ~ids.c.erased
)
_IS_ERASED = sa.select(ids.c.erased).where(
    ids.c.issuer == sa.bindparam("issuer"), ids.c.payload == sa.bindparam("payload")
)


def id_of(connection: sa.Connection, issuer: str, account: str) -> int | None:
    """An imported account may have several, and marks with its lowest."""
    payload: int | None = connection.scalar(_ID_OF, {"issuer": issuer, "account": account.encode()})
    return payload


def is_erased(connection: sa.Connection, issuer: str, payload: int) -> bool | None:
    """Returns None if the id has not been taken."""
    erased: bool | None = connection.scalar(_IS_ERASED, {"issuer": issuer, "payload": payload})
    return erased


def issue(connection: sa.Connection, issuer: str, account: str, key: Key) -> int:
    """Gives an account the lowest free id, unless another process has just given it one."""
    payload = _lock(connection, issuer)
    if (known := id_of(connection, issuer, account)) is not None:
        return known
    if is_erased(connection, issuer, payload) is not None:
        later = ids.alias()
        follows = sa.exists().where(later.c.issuer == issuer, later.c.payload == ids.c.payload + 1)
        last_of_run = sa.select(ids.c.payload).where(ids.c.issuer == issuer, ids.c.payload >= payload, ~follows)
        payload = connection.execute(last_of_run.order_by(ids.c.payload).limit(1)).scalar_one() + 1
    if payload >= key.scheme.payload_count:
        raise InputError(
            "out_of_ids",
            f"all {key.scheme.payload_count - 1} ids of key {key.id} are taken, so a new account can get none; "
            "add a key with more, as with `blockmark keygen --scheme weave --payload-bits 32`",
        )
    connection.execute(ids.insert(), _row(issuer, payload, account))
    connection.execute(issuers.update().where(issuers.c.name == issuer).values(next_payload=payload + 1))
    return payload


def take(connection: sa.Connection, issuer: str, given: Mapping[int, str | None]) -> int:
    """Takes some ids out of turn, each for its account or for none. Returns how many are new or newly named."""
    _lock(connection, issuer)
    changed, payloads = 0, iter(sorted(given))
    while some := list(itertools.islice(payloads, _ROWS_AT_ONCE)):
        known = sa.select(ids).where(ids.c.issuer == issuer, ids.c.payload.in_(some))
        taken = {row.payload: _account_in(row) for row in connection.execute(known)}
        for payload, own in taken.items():
            if (account := given[payload]) in (None, own.account) or own.erased:
                continue
            if own.account is not None:
                raise ConfigError(f"id {payload} belongs to another account in the ledger, so nothing was imported")
            connection.execute(
                ids.update().where(ids.c.issuer == issuer, ids.c.payload == payload), _row(issuer, payload, account)
            )
            changed += 1
        if new := [_row(issuer, payload, given[payload]) for payload in some if payload not in taken]:
            connection.execute(ids.insert(), new)
            changed += len(new)
    if changed:
        connection.execute(issuers.update().where(issuers.c.name == issuer).values(imports=issuers.c.imports + 1))
    return changed


def _lock(connection: sa.Connection, issuer: str) -> int:
    """Keeps others from taking the issuer's ids until the transaction ends. Returns the next id in turn."""
    connection.execute(insert_new(connection, issuers), {"name": issuer, "next_payload": NO_ACCOUNT + 1, "imports": 0})
    query = sa.select(issuers.c.next_payload).where(issuers.c.name == issuer).with_for_update()
    return int(connection.execute(query).scalar_one())


def _row(issuer: str, payload: int, account: str | None) -> dict[str, object]:
    return {"issuer": issuer, "payload": payload, "account": account and account.encode(), "erased": False}


def _account_in(row: sa.Row[*tuple[object, ...]]) -> Account:
    return Account(row.issuer, row.payload, row.account and row.account.decode(), row.erased)


def page(connection: sa.Connection, after: Account | None, account: str | None, payload: int | None) -> list[Account]:
    """Returns the next few ids in order: all, or those of one account, or those with one number."""
    query = sa.select(ids).order_by(ids.c.issuer, ids.c.payload).limit(_ROWS_AT_ONCE)
    if after:
        query = query.where(sa.tuple_(ids.c.issuer, ids.c.payload) > (after.issuer, after.payload))
    if account is not None:
        query = query.where(ids.c.account == account.encode())
    if payload is not None:
        query = query.where(ids.c.issuer.in_(sa.select(issuers.c.name)), ids.c.payload == payload)
    return list(map(_account_in, connection.execute(query)))


def erase(connection: sa.Connection, owned: Iterable[Account]) -> None:
    """Its receipts stop counting, and no more are stored."""
    for own in owned:
        its_row = sa.and_(ids.c.issuer == own.issuer, ids.c.payload == own.payload)
        connection.execute(ids.update().where(its_row).values(erased=True))


def forget_name(connection: sa.Connection, account: str) -> None:
    connection.execute(ids.update().where(ids.c.account == account.encode(), ids.c.erased).values(account=None))


def listings(connection: sa.Connection) -> dict[str, Listing]:
    """By issuer, for those that have taken any id."""
    return {
        name: Listing(max(1 << (next_payload * 3 // 2).bit_length(), _SHORTEST_LIST), imports)
        for name, next_payload, imports in connection.execute(sa.select(issuers))
    }


def listed_beyond(connection: sa.Connection, issuer: str, listing: Listing) -> Sequence[int]:
    query = sa.select(ids.c.payload).where(ids.c.issuer == issuer, ids.c.payload >= listing.room)
    return connection.scalars(query).all()
