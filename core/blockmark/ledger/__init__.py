"""The ledger: which account has which id, and a receipt for each generation. docs/ledger.md describes it."""

import functools
import math
import os
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from blockmark.errors import ConfigError, InputError, LedgerError
from blockmark.key import Key, check_account
from blockmark.keys import Keyring
from blockmark.ledger import accounts, receipts
from blockmark.ledger.accounts import MOST_IDS, NO_ACCOUNT, Account, Listing
from blockmark.ledger.database import Database
from blockmark.ledger.writer import Writer, sweep
from blockmark.marking.recording import RECEIPT_DAYS

__all__ = ["Account", "Ledger"]

# The longest wait for an answer, for a write, and for the last receipts as a process ends.
READ_SECONDS, _WRITE_SECONDS, _CLOSE_SECONDS = 5.0, 30.0, 30.0
# After a failure, generations start on remembered ids alone for this long.
_REST_SECONDS = 5.0
_REMEMBERED_IDS = 100_000


class Owner(NamedTuple):
    """Whose a generation is."""

    issuer: str
    payload: int


class Ledger:
    """A SQLite file, made if it is missing and `create` is set, or a PostgreSQL URL. Processes may share one.

    Receipts that are written through this object expire after `receipt_days`. It may be shared between threads.
    Its methods raise LedgerError while the database cannot be reached.
    """

    def __init__(
        self, location: str | os.PathLike[str], *, receipt_days: float = RECEIPT_DAYS, create: bool = True
    ) -> None:
        if not 0 < receipt_days < 1e6:
            raise ConfigError(f"receipts must be kept for more than 0 days and under a million, not {receipt_days}")
        self.database = Database(os.fspath(location), create=create)
        self.writer = Writer(self.database, receipt_days * 86_400)
        self._issuers: dict[str, str] = {}
        """By the id of each key that is known to have receipts."""
        self._remembered: dict[tuple[str, str | int], int] = {}
        self._failure, self._failed_at = "", -math.inf
        self._stop_writer = weakref.finalize(self, self.writer.stop, _CLOSE_SECONDS)

    def __repr__(self) -> str:
        return f"Ledger({self.database.name!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Ledger cannot be pickled; open it in each process")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def waiting(self) -> int:
        """The receipts that are still in memory."""
        return self.writer.waiting

    @property
    def problem(self) -> str | None:
        """Why the last attempt to store receipts or to get an id failed, if it did."""
        return self.writer.problem or self._failure or None

    def flush(self, seconds: float = _CLOSE_SECONDS) -> None:
        """Waits until the receipts of all finished generations are stored, or raises LedgerError."""
        self.writer.flush(seconds)

    def close(self) -> None:
        """Stores the last receipts. That also happens as the process ends."""
        self._stop_writer()
        self.database.close()

    def owner_for(self, key: Key, account: str | None, payload: int = NO_ACCOUNT) -> Owner:
        """Prepares a generation for an account, or else for an id. A new account gets its id, and a new id is taken."""
        if not self._stop_writer.alive:
            raise ConfigError("this ledger has been closed")
        who = payload if account is None else check_account(account)
        if payload >= MOST_IDS:
            raise InputError("bad_payload", f"a ledger holds ids below 2 ** {MOST_IDS.bit_length() - 1}")
        self.writer.admit()
        if time.monotonic() > self._failed_at + _REST_SECONDS:
            try:
                self._remember(key, who)
                self._failure = ""
            except LedgerError as error:
                self._failure, self._failed_at = str(error), time.monotonic()
        # An id never passes to another account, so one that is remembered is safe.
        if (own := self._remembered.get((key.id, who))) is None:
            raise LedgerError(self._failure or "the ledger has only just come back; try again")
        if own >= key.scheme.payload_count:
            raise InputError("out_of_ids", f"the account's id is {own}, and key {key.id} has too few ids to carry it")
        return Owner(self._issuers[key.id], own)

    def _remember(self, key: Key, who: str | int) -> None:
        read = functools.partial(self.database.read, seconds=READ_SECONDS)
        write = functools.partial(self.database.write, seconds=_WRITE_SECONDS)
        if key.id not in self._issuers:
            self._issuers[key.id] = write(lambda connection: accounts.bind(connection, key, has_receipts=True))
        issuer, payload = self._issuers[key.id], who
        if isinstance(who, str):
            payload = read(lambda connection: accounts.id_of(connection, issuer, who)) or write(
                lambda connection: accounts.issue(connection, issuer, who, key)
            )
        elif who != NO_ACCOUNT:
            erased = read(lambda connection: accounts.is_erased(connection, issuer, who))
            if erased:
                raise InputError("bad_payload", f"id {who} was that of an account that has been erased")
            if erased is None:
                write(lambda connection: accounts.take(connection, issuer, {who: None}))
        if len(self._remembered) >= _REMEMBERED_IDS:
            self._remembered = {}
        self._remembered[key.id, who] = int(payload)

    def accounts(self, *, account: str | None = None, payload: int | None = None) -> Iterator[Account]:
        """Yields every id that is taken, or those of one account, or those with one number."""
        name, last = None if account is None else check_account(account), None
        if payload is not None and not 0 <= payload < MOST_IDS:
            return
        while page := self.database.read(functools.partial(accounts.page, after=last, account=name, payload=payload)):
            yield from page
            last = page[-1]

    def count_receipts(self, own: Account) -> int:
        return self.database.read(lambda connection: receipts.count(connection, receipts.of_id(*own[:2])))

    def import_ids(self, keys: list[Key], given: Mapping[int, str | None]) -> int:
        """Takes in the ids that one issuer's keys have carried, each with its account or None. All go in, or none.

        Returns how many are new or newly named.
        """
        count = min(max(key.scheme.payload_count for key in keys), MOST_IDS)
        for payload, account in given.items():
            if not NO_ACCOUNT < payload < count:
                raise ConfigError(f"cannot import id {payload}: an account's id is from 1 to {count - 1}")
            if account is not None:
                check_account(account)

        def take(connection: sa.Connection) -> int:
            issuers = {accounts.bind(connection, key, has_receipts=False) for key in keys}
            return max(accounts.take(connection, issuer, given) for issuer in sorted(issuers))

        return self.database.write(take)

    def erase(self, account: str) -> tuple[int, int]:
        """Erases an account's name and receipts, and returns the numbers of its ids and receipts.

        The ids stay taken. The name goes last, so that an erasure which is cut short can be run again.
        """
        owned, count = list(self.accounts(account=account)), 0
        self.database.write(lambda connection: accounts.erase(connection, owned))
        for own in owned:
            its_receipts = functools.partial(receipts.delete_some, chosen=receipts.of_id(*own[:2]))
            while deleted := self.database.write(its_receipts):
                count += deleted
        self.database.write(lambda connection: accounts.forget_name(connection, account))
        self.database.scrub()
        return len(owned), count

    def sweep(self) -> bool:
        """Deletes some expired receipts, and returns whether there may be more. Writers and services call it."""
        return sweep(self.database)

    def listings(self) -> dict[str, Listing]:
        """Returns a value that changes whenever `lists` would."""
        return self.database.read(accounts.listings, READ_SECONDS)

    def lists(self, keyring: Keyring) -> dict[str, NDArray[Any]]:
        """Returns, by issuer, the ids that are taken or soon may be."""
        listings = self.listings()
        lists: dict[str, NDArray[Any]] = {}

        def read(connection: sa.Connection) -> None:
            for own, issuer in {(key.issuer, accounts.issuer_of(connection, key)) for key in keyring.keys}:
                if listing := listings.get(issuer):
                    beyond = np.array(accounts.listed_beyond(connection, issuer, listing), np.int64)
                    lists[own] = np.concatenate([lists.get(own, beyond[:0]), np.arange(listing.room), beyond])

        if listings:
            self.database.read(read, 10 * _WRITE_SECONDS)
        return lists
