"""Hashes and stores receipts on a thread of its own, in batches, and holds them while the ledger is down."""

import functools
import itertools
import logging
import queue
import threading
import time
from typing import NamedTuple

from blockmark.errors import BlockmarkError, LedgerError
from blockmark.key import Key
from blockmark.ledger import receipts
from blockmark.ledger.database import Database
from blockmark.ledger.hashes import hasher_for
from blockmark.text.tokenizer import Tokenizer, Tokens

# With this many waiting, no generation may start.
MOST_WAITING = 100_000
# The larger a batch, the more of its phrases share a page of the index.
_BATCH = 20_000
_RETRY_SECONDS = 1.0
_SWEEP_SECONDS = 600.0

_log = logging.getLogger(__name__)


class Draft(NamedTuple):
    """A generation whose receipt is still to be made."""

    key: Key
    issuer: str
    payload: int
    model: str
    time: float
    tokenizer: Tokenizer
    tokens: Tokens
    surprise: float


class Writer:
    def __init__(self, database: Database, keep_seconds: float) -> None:
        self._database, self._keep_seconds = database, keep_seconds
        # It is the one queue that a finalizer may use. None ends the thread.
        self._queue: queue.SimpleQueue[Draft | threading.Event | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, daemon=True, name="receipts")
        self._starting = threading.Lock()
        self._counter, self._added, self._stored = itertools.count(1), 0, 0
        self.problem: str | None = None
        """Why the waiting receipts cannot be stored."""

    @property
    def waiting(self) -> int:
        return self._added - self._stored

    def admit(self) -> None:
        """Raises LedgerError unless a generation that starts now can have its receipt."""
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()
        if self.waiting >= MOST_WAITING:
            raise LedgerError(f"{MOST_WAITING} receipts wait to be stored: {self.problem or 'the ledger is too slow'}")

    def add(self, draft: Draft) -> None:
        self._added = next(self._counter)
        self._queue.put(draft)

    def flush(self, seconds: float) -> None:
        if not self._thread.is_alive():
            return
        self._queue.put(done := threading.Event())
        if not done.wait(seconds):
            raise LedgerError(self.problem or f"the ledger {self._database.name} has not stored the receipts yet")

    def stop(self, seconds: float) -> None:
        self._queue.put(None)
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(seconds)
            if self._thread.is_alive():
                _log.error("%d receipts are not stored yet, and are lost if this process ends", self.waiting)

    def _run(self) -> None:
        next_sweep = 0.0
        while True:
            items = self._take(max(next_sweep - time.monotonic(), 0))
            self._store([item for item in items if isinstance(item, Draft)])
            for item in items:
                if isinstance(item, threading.Event):
                    item.set()
            if any(item is None for item in items):
                return
            if time.monotonic() >= next_sweep and not sweep(self._database):
                next_sweep = time.monotonic() + _SWEEP_SECONDS

    def _take(self, seconds: float) -> list[Draft | threading.Event | None]:
        """A batch is whatever came while the last one was being stored, so a lone receipt does not wait."""
        try:
            first = self._queue.get(timeout=seconds)
        except queue.Empty:
            return []
        return [first, *(self._queue.get() for _ in range(min(self._queue.qsize(), _BATCH)))]

    def _store(self, drafts: list[Draft]) -> None:
        new = list(map(self._sealed, drafts))
        while new:
            try:
                self._database.write(functools.partial(receipts.add, new=new))
                self._stored, self.problem = self._stored + len(new), None
                return
            except BlockmarkError as error:
                if self.problem is None:
                    _log.error("receipts wait in memory: %s", error)
                self.problem = str(error)
                time.sleep(_RETRY_SECONDS)

    def _sealed(self, draft: Draft) -> receipts.NewReceipt:
        text = draft.tokenizer.reference.decode(draft.tokens.tolist())
        sealed, phrases = hasher_for(draft.key.secret).seal(text, draft.surprise, draft.payload, draft.time)
        expires = round(draft.time + self._keep_seconds)
        return receipts.NewReceipt(
            draft.issuer, draft.payload, draft.time, expires, draft.key.id, draft.model, sealed, phrases
        )


def sweep(database: Database) -> bool:
    """Deletes some expired receipts, and returns whether there may be more. A failure is left to the next sweep."""
    try:
        if not database.read(lambda connection: receipts.exist(connection, receipts.expired())):
            return False
        return database.write(lambda connection: receipts.delete_some(connection, receipts.expired())) > 0
    except BlockmarkError:
        return False
