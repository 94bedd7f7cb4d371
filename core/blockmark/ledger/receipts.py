"""Queries that store, find and delete receipts."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from blockmark.ledger.hashes import pack_phrases, unpack_phrases
from blockmark.ledger.tables import ids, keys, phrases, receipts

_DELETED_AT_ONCE = 4000

# The databases differ in how they limit a join for each row.
_EARLIEST_WITH_PHRASES = {
    "sqlite": """
        SELECT phrase, receipt FROM json_each(?) AS wanted CROSS JOIN blockmark_phrases ON phrase = wanted.value
        AND receipt IN (SELECT receipt FROM blockmark_phrases WHERE phrase = wanted.value ORDER BY receipt LIMIT ?)
    """,
    "postgresql": """
        SELECT wanted::bigint, receipt FROM json_array_elements_text(%s::json) AS wanted,
        LATERAL (SELECT receipt FROM blockmark_phrases WHERE phrase = wanted::bigint ORDER BY receipt LIMIT %s) AS own
    """,
}


class NewReceipt(NamedTuple):
    issuer: str
    payload: int
    time: float
    expires: int
    key_id: str
    model: str
    sealed: bytes
    phrases: list[int]


class Receipt(NamedTuple):
    payload: int
    time: float
    model: str
    sealed: bytes
    account: bytes | None


class Standing(NamedTuple):
    """What the ledger knows of a key, and of the id in a text."""

    has_receipts: bool
    has_list: bool
    is_taken: bool
    account: str | None


def add(connection: sa.Connection, new: Sequence[NewReceipt]) -> None:
    """Passes over those of an account that has been erased meanwhile. The lock makes an erasure wait for the rest."""
    owners = sa.select(ids.c.issuer, ids.c.payload, ids.c.erased).where(
        ids.c.issuer.in_({one.issuer for one in new}), ids.c.payload.in_({one.payload for one in new})
    )
    erased = {row[:2] for row in connection.execute(owners.with_for_update(read=True)) if row.erased}
    rows = [
        {name: value for name, value in one._asdict().items() if name != "issuer"}
        | {"phrases": pack_phrases(one.phrases)}
        for one in new
        if (one.issuer, one.payload) not in erased
    ]
    if not rows:
        return
    stored = connection.execute(receipts.insert().returning(receipts.c.number, receipts.c.phrases), rows)
    # In order, so that neighbours share the pages that they change.
    entries = sorted((phrase, number) for number, packed in stored for phrase in unpack_phrases(packed))
    if entries:
        _add_phrases(connection, entries)


def _add_phrases(connection: sa.Connection, entries: list[tuple[int, int]]) -> None:
    """Each database has its own quick way. SQLAlchemy's takes several times as long."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("INSERT INTO blockmark_phrases VALUES (?, ?)", entries)
    else:
        arrays = tuple("{" + ",".join(map(str, column)) + "}" for column in zip(*entries, strict=True))
        connection.exec_driver_sql("INSERT INTO blockmark_phrases SELECT * FROM unnest(%s::int8[], %s::int8[])", arrays)


def sharing(connection: sa.Connection, wanted: Sequence[int], most: int) -> list[list[int]]:
    """Returns, for each of the phrases that any receipt has, the numbers of the earliest few."""
    query, found = _EARLIEST_WITH_PHRASES[connection.dialect.name], defaultdict(list)
    for phrase, number in connection.exec_driver_sql(query, (json.dumps(wanted), most)):
        found[phrase].append(number)
    return list(found.values())


def likeliest(sharers: list[list[int]], count: int) -> set[int]:
    """Returns the receipts that have the rarest phrases, and those that had the most phrases first."""
    rarity: defaultdict[int, float] = defaultdict(float)
    for numbers in sharers:
        for number in numbers:
            rarity[number] += 1 / len(numbers)
    rarest = sorted(rarity, key=lambda number: (-rarity[number], number))[:count]
    # Any number of later echoes would make a text's own phrases common.
    return {*rarest, *(number for number, _ in Counter(map(min, sharers)).most_common(count))}


_OWNER = sa.and_(ids.c.issuer == keys.c.issuer, ids.c.payload == receipts.c.payload)
_LOAD = (
    sa.select(receipts.c.payload, receipts.c.time, receipts.c.model, receipts.c.sealed, ids.c.account)
    .select_from(receipts.join(keys, keys.c.id == receipts.c.key_id).outerjoin(ids, _OWNER))
    .where(receipts.c.number.in_(sa.bindparam("numbers", expanding=True)), keys.c.id == sa.bindparam("key"))
    .where(receipts.c.expires > sa.bindparam("now"), ids.c.erased.is_not(True))
)


def load(connection: sa.Connection, key_id: str, numbers: set[int]) -> list[Receipt]:
    given = {"numbers": list(numbers), "key": key_id, "now": int(time.time())}
    return list(map(Receipt._make, connection.execute(_LOAD, given))) if numbers else []


_STANDING = sa.text("""
    SELECT coalesce(has_receipts, false), name IS NOT NULL, payload IS NOT NULL, CASE WHEN NOT erased THEN account END
    FROM (SELECT 1) AS one
    LEFT JOIN blockmark_keys AS keys ON id = :key
    LEFT JOIN blockmark_issuers ON name = coalesce(keys.issuer, :issuer)
    LEFT JOIN blockmark_ids AS ids ON ids.issuer = name AND payload = :payload
""")


def standing(connection: sa.Connection, key_id: str, issuer: str, payload: int) -> Standing:
    *flags, account = connection.execute(_STANDING, {"key": key_id, "issuer": issuer, "payload": payload}).one()
    has_receipts, has_list, is_taken = map(bool, flags)
    return Standing(has_receipts, has_list, is_taken, account and account.decode())


def of_id(issuer: str, payload: int) -> sa.ColumnElement[bool]:
    its_keys = sa.select(keys.c.id).where(keys.c.issuer == issuer)
    return sa.and_(receipts.c.payload == payload, receipts.c.key_id.in_(its_keys))


def expired() -> sa.ColumnElement[bool]:
    return receipts.c.expires <= int(time.time())


def exist(connection: sa.Connection, chosen: sa.ColumnElement[bool]) -> bool:
    return connection.scalar(sa.select(receipts.c.number).where(chosen).limit(1)) is not None


def count(connection: sa.Connection, chosen: sa.ColumnElement[bool]) -> int:
    return connection.execute(sa.select(sa.func.count()).select_from(receipts).where(chosen, ~expired())).scalar_one()


def delete_some(connection: sa.Connection, chosen: sa.ColumnElement[bool]) -> int:
    """Returns how many it deleted. That is less than one batch adds, so no other writer waits long."""
    some = sa.select(receipts.c.number).where(chosen).limit(_DELETED_AT_ONCE)
    statement = receipts.delete().where(receipts.c.number.in_(some)).returning(receipts.c.number, receipts.c.phrases)
    deleted: Sequence[Any] = connection.execute(statement).all()
    entries = [{"own": phrase, "number": number} for number, packed in deleted for phrase in unpack_phrases(packed)]
    if entries:
        entry = sa.and_(phrases.c.phrase == sa.bindparam("own"), phrases.c.receipt == sa.bindparam("number"))
        connection.execute(phrases.delete().where(entry), entries)
    return len(deleted)
