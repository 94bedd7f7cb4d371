"""Makes sure that a generation gets its one receipt, however it ends."""

import time
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from blockmark.key import Key
from blockmark.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from blockmark.ledger import Ledger

RECEIPT_DAYS = 90.0


class _Notes:
    def __init__(self) -> None:
        self.tokens: Sequence[int] = ()
        self.count = 0
        """How many of those count. Their owner may go on adding to them."""
        self.picked: int | None = None
        """The token that was picked to follow those."""
        self.surprises: dict[int, float] = {}
        """By place, so that a token which is picked again counts once."""


class Recording:
    """A session and its copies share one. If they are all dropped unfinished, the latest tokens are recorded."""

    def __init__(
        self, ledger: Ledger, key: Key, tokenizer: Tokenizer, *, account: str | None, payload: int, model: str
    ) -> None:
        from blockmark.ledger.writer import Draft

        issuer, self.payload = ledger.owner_for(key, account, payload)
        notes = self._notes = _Notes()
        draft = Draft(key, issuer, self.payload, model, time.time(), tokenizer, np.empty(0, np.uint32), 0.0)

        def write() -> None:
            tokens = np.array([*notes.tokens[: notes.count], *([] if notes.picked is None else [notes.picked])])
            surprise = sum(nats for place, nats in notes.surprises.items() if place < len(tokens))
            if len(tokens):
                ledger.writer.add(draft._replace(tokens=tokens.astype(np.uint32), surprise=surprise))

        self._write = weakref.finalize(self, write)

    def note(self, tokens: Sequence[int], picked: int | None = None, surprise: float = 0.0) -> None:
        notes = self._notes
        notes.tokens, notes.count, notes.picked = tokens, len(tokens), picked
        if picked is not None:
            notes.surprises[notes.count] = surprise

    def finish(self, tokens: Sequence[int]) -> None:
        self.note(tokens)
        self._write()
