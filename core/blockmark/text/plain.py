"""Reads a text without its case, white space and Markdown. This is part of weave's format 2.

A token's *plain form* is its text in lower case, with Markdown's markers as spaces. Those that are one word are the
*pieces*. A text is split into pieces by a guess at how the model wrote it, which needs no tokenizer. That guess is no
part of the format: a wrong one loses the mark of the pieces that it gets wrong, and little else.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockmark.compiled import inline, kernel, tight_loop
from blockmark.text.folding import fold
from blockmark.text.tokenizer import Tokenizer, Tokens

# The piece of a token that has none, such as a line end.
BLANK = 0xFFFFFFFE
# In bytes.
LONGEST_PIECE = 24

_SEPARATORS = bytes(range(33)) + b"*_`~#>\\[]|-"
_CAPITALS = bytes(range(ord("A"), ord("Z") + 1))
_PLAIN = bytes.maketrans(_SEPARATORS + _CAPITALS, b" " * len(_SEPARATORS) + _CAPITALS.lower())
_PLAIN_BYTES = np.frombuffer(_PLAIN, np.uint8)
# Bullets and dashes as editors write them, a wide space, an ellipsis, and the Turkish forms of i.
_REPLACEMENTS = {
    **dict.fromkeys("\u2022\u25e6\u25aa\u2013\u2014\u3000", " "),
    "\u2026": "...",
    "\u0131": "i",
    "i\u0307": "i",
}
_SPACE = ord(" ")
# How a token spells its piece: after a space, with a capital and no space, with no space, or in any way.
_SPACED, _CAPITAL, _UNSPACED, _ANY = range(4)
# A piece's hash, and the lowest token that spells it in each way, or BLANK.
_SLOT = np.dtype([("hash", "u8"), ("tokens", "u4", (4,))])
# The likeliest spelling after each byte.
_SPELLING_AFTER = np.full(256, _UNSPACED, np.uint8)
_SPELLING_AFTER[list(bytes(range(33)) + b"*_[>")] = _SPACED
_SPELLING_AFTER[list(b'"#@')] = _CAPITAL
# Those of alphabets. The characters of other scripts, and their punctuation, start with a higher byte.
_IS_LETTER = np.isin(_PLAIN_BYTES, [*range(ord("a"), ord("z") + 1), *range(0x80, 0xE0)])


class PlainVocabulary:
    """The pieces of one tokenizer. Each array has an entry for every token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        written = tokenizer.token_bytes()
        self.forms = [(raw if raw.isascii() else _fold_token(raw)).translate(_PLAIN) for raw in written]
        """Each token's plain form."""
        first_bytes = np.array(written, "S1")
        spaced, capital = first_bytes == b" ", np.char.isupper(first_bytes)
        self.starts_word: NDArray[np.bool_] = spaced | capital
        # Other tokenizers put a space before a text's first word.
        first_spelling = _CAPITAL if tokenizer.byte_level else _SPACED
        data, bounds = _joined(self.forms)
        self._slots = np.zeros(1 << (2 * len(written)).bit_length(), _SLOT)
        _add_pieces(data, bounds, np.column_stack([spaced, capital | (first_bytes >= b"\x80"), ~spaced]), self._slots)
        self.splitter = self._slots, first_spelling
        """What `split_all` takes beside the text."""
        self.pieces: Tokens = _first_pieces(data, bounds, self._slots)
        """The lowest token that has the same first piece as its whole plain form, or BLANK."""
        self.lengths: NDArray[np.int64] = np.diff(np.append(0, np.cumsum(data != _SPACE))[bounds])
        """The bytes of the plain form, without its spaces."""

    def pieces_of(self, other: PlainVocabulary) -> Tokens:
        """Returns this vocabulary's piece for each token of another, or BLANK."""
        pieces: Tokens = _first_pieces(*_joined(other.forms), self._slots)
        return pieces

    def encode(self, texts: Sequence[str]) -> tuple[Tokens, list[int]]:
        """Returns a token for each piece of some folded texts, as `Tokenizer.encode` returns them."""
        data, bounds = _joined([(text if text.isascii() else lower(text)).encode() for text in texts])
        tokens, counts = np.empty(len(data), np.uint32), np.zeros_like(bounds)
        split_all(data, bounds, *self.splitter, np.empty(LONGEST_PIECE, np.uint64), tokens, counts)
        return tokens[: counts[-1]].copy(), counts.tolist()


@functools.lru_cache(maxsize=16)
def plain_vocabulary(tokenizer: Tokenizer) -> PlainVocabulary:
    return PlainVocabulary(tokenizer)


def lower(text: str) -> str:
    """Returns a folded text without its case."""
    text = text.casefold()
    for written, plain in _REPLACEMENTS.items():
        text = text.replace(written, plain)
    return text


def _fold_token(raw: bytes) -> bytes:
    try:
        return lower(fold(raw.decode())[0]).encode()
    except UnicodeDecodeError:  # it holds part of a character
        return raw


def _joined(rows: list[bytes]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    return np.frombuffer(b"".join(rows), np.uint8), np.array([0, *itertools.accumulate(map(len, rows))])


@inline
def _extended(digest: Any, byte: Any) -> Any:
    return (digest + np.uint64(byte)) * np.uint64(0x9E3779B97F4A7C15) ^ digest >> np.uint64(29)


@inline
def _slot_of(slots: Any, digest: Any) -> Any:
    """Returns the place that has this hash, or else the empty one that would take it."""
    last = np.uint64(len(slots) - 1)
    place = (digest >> np.uint64(40)) & last
    while slots[place].hash != digest and slots[place].hash != 0:
        place = (place + np.uint64(1)) & last
    return place


@kernel
def _add_pieces(data: Any, bounds: Any, spellings: Any, slots: Any) -> None:
    for token in range(len(bounds) - 1):
        start, end = bounds[token], bounds[token + 1]
        while start < end and data[start] == _SPACE:
            start += 1
        while start < end and data[end - 1] == _SPACE:
            end -= 1
        if not 0 < end - start <= LONGEST_PIECE or _SPACE in data[start:end]:
            continue
        digest = _digest_of(data, start, end)
        slot = slots[_slot_of(slots, digest)]
        if slot.hash == 0:
            slot.hash, slot.tokens[:] = digest, BLANK
        for spelling in range(_ANY + 1):
            # The space before a digit or ASCII punctuation says little, and copying may change it.
            if spelling == _ANY or spellings[token, spelling] or data[start] < ord("a"):
                slot.tokens[spelling] = min(slot.tokens[spelling], token)


@inline
def _digest_of(data: Any, start: int, end: int) -> Any:
    digest = np.uint64(0)
    for index in range(np.uint64(start), np.uint64(end)):
        digest = _extended(digest, _PLAIN_BYTES[data[index]])
    return digest


@inline
def _token_of(slots: Any, digest: Any, spelling: int) -> Any:
    slot = slots[_slot_of(slots, digest)]
    return slot.tokens[np.uint64(spelling)] if slot.hash else np.uint32(BLANK)


@inline
def _hash_prefixes(data: Any, start: int, end: int, digests: Any) -> int:
    """Writes the hash of each prefix of the word at `start` that could be a piece, and returns how many those are."""
    length, digest, limit = 0, np.uint64(0), min(end - start, LONGEST_PIECE)
    while length < limit:
        byte = _PLAIN_BYTES[data[np.uint64(start + length)]]
        if byte == _SPACE:
            break
        digest = digests[np.uint64(length)] = _extended(digest, byte)
        length += 1
    return length


@inline
def _longest_piece(digests: Any, length: int, slots: Any, spelling: int) -> Any:
    """Returns the length and the token of the longest of some prefixes that is a piece, or 0 and BLANK."""
    token = np.uint32(BLANK)
    while length:
        token = _token_of(slots, digests[np.uint64(length - 1)], spelling)
        if token != BLANK:
            break
        length -= 1
    return length, token


@kernel
def _first_pieces(data: Any, bounds: Any, slots: Any) -> Any:
    pieces, digests = np.full(len(bounds) - 1, BLANK, np.uint32), np.empty(LONGEST_PIECE, np.uint64)
    for token in range(len(pieces)):
        start, end = bounds[token], bounds[token + 1]
        while start < end and pieces[token] == BLANK:
            _, pieces[token] = _longest_piece(digests, _hash_prefixes(data, start, end, digests), slots, _ANY)
            start += 1
    return pieces


@inline
def _first_of_two(data: Any, start: int, end: int, digests: Any, longest: Any, slots: Any, spelling: int) -> Any:
    """Returns the length and the token of the first of the two commonest pieces that make up a word, else `longest`.

    A tokenizer joins common pieces first, so it seldom starts such a word with the longest that fits.
    """
    word_end, best, rarest = start + longest[0], longest, np.uint32(BLANK)
    while word_end < min(end, start + 2 * LONGEST_PIECE) and _IS_LETTER[data[np.uint64(word_end)]]:
        word_end += 1
    for length in range(1, longest[0] + 1):
        first = _token_of(slots, digests[np.uint64(length - 1)], spelling)
        if first < rarest:
            rarer = max(first, _token_of(slots, _digest_of(data, start + length, word_end), _UNSPACED))
            if rarer < rarest:
                best, rarest = (length, first), rarer
    return best


@tight_loop
def split_all(data: Any, bounds: Any, slots: Any, first_spelling: int, digests: Any, tokens: Any, counts: Any) -> None:
    """Writes the texts' tokens in a row, and their bounds to `counts`. A byte that starts no piece is passed over."""
    count = 0
    for text in range(len(bounds) - 1):
        start, end = bounds[text], bounds[text + 1]
        while start < end:
            if _PLAIN_BYTES[data[np.uint64(start)]] == _SPACE:
                start += 1
                continue
            spelling = _SPELLING_AFTER[data[np.uint64(start - 1)]] if start > bounds[text] else first_spelling
            prefixes = _hash_prefixes(data, start, end, digests)
            length, token = _longest_piece(digests, prefixes, slots, spelling)
            if not length:
                length, token = _longest_piece(digests, prefixes, slots, _ANY)
            elif (
                length < prefixes and _IS_LETTER[data[np.uint64(start + length)]] and _IS_LETTER[data[np.uint64(start)]]
            ):
                length, token = _first_of_two(data, start, end, digests, (length, token), slots, spelling)
            tokens[np.uint64(count)] = token
            start, count = start + max(length, 1), count + (length > 0)
        counts[text + 1] = count
