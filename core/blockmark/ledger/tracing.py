"""Looks a flagged text up in the ledger, and says which account and which generation it came from."""

import logging
import math
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from blockmark.errors import BlockmarkError
from blockmark.excerpt import Excerpt
from blockmark.issued import Issued
from blockmark.key import Key
from blockmark.ledger import receipts
from blockmark.ledger.accounts import MOST_IDS, NO_ACCOUNT
from blockmark.ledger.comparison import AMPLE_WORDS, Comparison, compare
from blockmark.ledger.database import Database
from blockmark.ledger.hashes import LONGEST_STRIDE, PHRASE_WORDS, TAG_BITS, Contents, hasher_for, tags_of
from blockmark.ledger.receipts import Receipt, Standing
from blockmark.ledger.words import read_words
from blockmark.result import Generation, Result
from blockmark.text.decoder import Decoder
from blockmark.text.tokenizer import Tokenizer

# A long passage is looked up by this many windows of phrases. Any unchanged window has one of its receipt's.
_WINDOWS = 16
# The receipts that are read for each phrase, and those that are compared. The second pair is for a text whose
# phrases are nearly all common, as when many accounts have sent one prompt.
_SEARCHES = ((8, 12), (2000, 100))
# After a failure the ledger is left alone for this many times the wait, so that detection keeps most of its time.
_REST = 4
# A key that the ledger does not know is not asked for again so soon. No text could be generated in that time.
_UNUSED_SECONDS = 0.02
_WARN_EVERY_SECONDS = 60

_log = logging.getLogger(__name__)


class _Match(NamedTuple):
    receipt: Receipt
    contents: Contents
    comparison: Comparison


class _Passage:
    """A flagged text's words, as hashes under its key."""

    def __init__(self, excerpt: Excerpt, result: Result, key: Key, tokenizer: Tokenizer) -> None:
        self.key, self._hasher, self._end = key, hasher_for(key.secret), excerpt.end
        words, self._places = _words_of(excerpt, tokenizer)
        hashes, middles = self._hasher.hashes(words), self._places.mean(axis=1)
        self._tags = tags_of(hashes)
        # An odd number of the spans' edges lies before a word that is within one.
        self._marked = np.searchsorted(np.ravel(result.spans), middles, side="right") % 2 == 1
        self._marked_tags = self._tags[self._marked]
        near = np.convolve(np.append(self._marked, False), np.ones(2 * LONGEST_STRIDE + 1))[LONGEST_STRIDE:] > 0
        starts = np.flatnonzero(near[: max(len(words) - PHRASE_WORDS + 1, 1)])
        if len(starts) > _WINDOWS * LONGEST_STRIDE:
            firsts = np.linspace(0, len(starts) - LONGEST_STRIDE, _WINDOWS).astype(int)
            starts = starts[(firsts[:, None] + np.arange(LONGEST_STRIDE)).ravel()]
        self.phrases = self._hasher.phrases(hashes, starts.tolist())

    def match(self, receipt: Receipt) -> _Match | None:
        contents = self._hasher.unseal(receipt.sealed, receipt.payload, receipt.time)
        if contents is None:
            return None
        has_tag = np.zeros(TAG_BITS + 1, np.bool_)
        has_tag[contents.tags & TAG_BITS] = True
        # Most of those that share a phrase have too few of the words to be worth aligning.
        if has_tag[self._marked_tags].sum() < min(len(self._marked_tags) / 2, AMPLE_WORDS):
            return None
        comparison = compare(self._tags, self._marked, contents.tags)
        return comparison and _Match(receipt, contents, comparison)

    def is_wholly(self, match: _Match) -> bool:
        return match.comparison.matched == len(self._tags) and not match.comparison.changes

    def place_of(self, words: tuple[int, int]) -> tuple[int, int]:
        first, end = words
        last = int(self._places[end - 1, 1])
        return int(self._places[first, 0]) if first < end else last, last

    def spans_within(self, spans: tuple[tuple[int, int], ...], words: tuple[int, int]) -> tuple[tuple[int, int], ...]:
        """Cuts off the words outside a passage, and any text that was too far on to be compared."""
        first, end = words
        start, stop = self.place_of(words)
        low = start if self._marked[:first].any() else 0
        high = stop if self._marked[end:].any() else self._end
        return tuple((max(begin, low), min(finish, high)) for begin, finish in spans if begin < high and finish > low)


def _words_of(excerpt: Excerpt, tokenizer: Tokenizer) -> tuple[list[str], NDArray[np.int64]]:
    """Returns the words, and where each starts and ends in the units of a span."""
    if isinstance(excerpt.content, str):
        words, places = read_words(excerpt.content)
        return words, np.array(places, np.int64).reshape(-1, 2) + excerpt.start
    decoder = Decoder(tokenizer)
    pieces = [*map(decoder.step, excerpt.content)]
    words, places = read_words("".join(pieces) + decoder.held)
    last_characters = np.array(places, np.int64).reshape(-1, 2) - (0, 1)
    tokens = np.searchsorted(np.cumsum([len(piece) for piece in pieces[:-1]]), last_characters, side="right")
    return words, tokens + np.array([0, 1]) + excerpt.start


class Tracer:
    """`keys` has each key, by its id, with its tokenizer."""

    def __init__(self, database: Database, keys: Mapping[str, tuple[Key, Tokenizer]], issued: Issued) -> None:
        self._database, self._keys, self._issued = database, keys, issued
        self._rests_until = self._warned = -math.inf
        self._unused: dict[str, float] = {}
        compare(np.ones(1, np.uint16), np.ones(1, np.bool_), np.ones(1, np.uint16))  # loads the kernel

    def trace(self, result: Result, excerpt: Excerpt | None, seconds: float) -> Result:
        """See `Detector.trace`."""
        started, unanswered = time.monotonic(), msgspec.structs.replace(result, receipt="pending")
        if result.key_id is None or result.key_id not in self._keys or started < self._unused.get(result.key_id, 0):
            return result
        if started < self._rests_until or seconds <= 0:
            return unanswered
        key, tokenizer = self._keys[result.key_id]
        payload = result.payload if result.payload is not None and result.payload < MOST_IDS else -1

        def look_up(connection: sa.Connection) -> Result:
            standing = receipts.standing(connection, key.id, key.issuer, payload)
            by_id = self._by_id(result, standing)
            if not (standing.has_receipts or standing.has_list):
                self._unused[key.id] = started + _UNUSED_SECONDS
            if not standing.has_receipts or excerpt is None:
                return msgspec.structs.replace(by_id, receipt="pending" if standing.has_receipts else None)
            passage = _Passage(excerpt, result, key, tokenizer)
            return _by_receipt(by_id, passage, _matches(connection, passage))

        try:
            return self._database.read(look_up, seconds)
        except BlockmarkError as error:
            if started > self._warned + _WARN_EVERY_SECONDS:
                self._warned = started
                _log.warning("%s; receipts are pending until it answers", error)
            self._rests_until = started + (1 + _REST) * (time.monotonic() - started)
            return unanswered

    def _by_id(self, result: Result, standing: Standing) -> Result:
        """The ledger's list has room for later accounts, so only here is an id that nobody was given withheld."""
        if standing.has_list and not standing.is_taken and result.payload not in (None, NO_ACCOUNT):
            assert result.issuer is not None and result.payload is not None
            if not self._issued.was_given(result.issuer, result.payload):
                return msgspec.structs.replace(result, payload=None, payload_confidence=None)
        return msgspec.structs.replace(result, account=standing.account)


def _matches(connection: sa.Connection, passage: _Passage) -> list[_Match]:
    matches: list[_Match] = []
    compared: set[int] = set()
    for most, count in _SEARCHES:
        sharers = receipts.sharing(connection, passage.phrases, most)
        numbers = receipts.likeliest(sharers, count) - compared
        compared |= numbers
        matches += filter(None, map(passage.match, receipts.load(connection, passage.key.id, numbers)))
        common = sum(len(numbers) == most for numbers in sharers)
        if 2 * common <= len(sharers) or any(map(passage.is_wholly, matches)):
            break
    return matches


def _by_receipt(result: Result, passage: _Passage, matches: list[_Match]) -> Result:
    if not matches:
        return msgspec.structs.replace(result, receipt="unconfirmed")
    sources = [match for match in matches if not any(_is_echo(match, of=other) for other in matches)]

    def fit(match: _Match) -> tuple[bool, int, int]:
        """An echo keeps its source's id, and texts of one prompt that part each have their own."""
        return match.receipt.payload == result.payload, match.comparison.matched, -len(match.comparison.changes)

    best = max(sources, key=lambda match: (fit(match), -match.receipt.time))
    others = {match.receipt.payload for match in sources if fit(match) == fit(best)} - {best.receipt.payload}
    receipt, (_, words, changes) = best.receipt, best.comparison
    made = datetime.fromtimestamp(int(receipt.time), UTC).isoformat().replace("+00:00", "Z")
    return msgspec.structs.replace(
        result,
        spans=passage.spans_within(result.spans, words),
        account=None if receipt.account is None else receipt.account.decode(),
        receipt="altered" if changes else "confirmed",
        changes=tuple(map(passage.place_of, changes)),
        generation=Generation(made, receipt.model, receipt.payload, len(others)),
    )


def _is_echo(match: _Match, *, of: _Match) -> bool:
    """A model that recites makes few choices, so the mark in its text is its source's, however well the text fits."""
    own, its = match.contents, of.contents
    is_surer = 2 * own.surprise < its.surprise and 2 * own.surprise / len(own.tags) < its.surprise / len(its.tags)
    return of.receipt.time < match.receipt.time and is_surer
