"""Works out what each of a model's tokens does to its text, as a detector will read that.

A model may spell a word or a quote with other tokens than the tokenizer would. Going by the model's
own tokens would make each such place look like an edit.
"""

import functools
from typing import Any, NamedTuple

import msgspec
import numpy as np

from blockmark.text.decoder import Decoding, decode_next, settled_decoding
from blockmark.text.reader import Cursor, Reader
from blockmark.text.tokenizer import Tokenizer

_REMEMBERED_STEPS = 1 << 15

_Place = tuple[Any, ...]
"""The fields of a Cursor, without its count of characters."""


class Ending(NamedTuple):
    """The end of a text, which later tokens may still change."""

    decoding: Decoding = Decoding()
    place: _Place = msgspec.structs.astuple(Cursor())
    tokens: bytes = b""
    """The detector's, if the text were to end here."""


class Endings:
    """`tokenizer` is the model's, and `reader` the detector's. Most steps recur, in any text, and so are remembered."""

    def __init__(self, tokenizer: Tokenizer, reader: Reader) -> None:
        self._tokenizer, self._reader = tokenizer, reader
        remembered = functools.lru_cache(_REMEMBERED_STEPS)
        self._decode = remembered(functools.partial(decode_next, tokenizer))
        self._end_word = remembered(functools.partial(self._read, piece=" "))
        self._go_on = remembered(self._read_and_peek)

    def step(self, ending: Ending, token: int) -> tuple[bytes, Ending]:
        """Returns the detector's tokens that become certain, and the new ending."""
        before, place, tokens = ending
        piece, decoding = self._decode(before, token)
        if piece[:1] == " ":
            # Any two words seldom meet twice, but each one's end and start do recur.
            word, place = self._end_word(place)
            more, ending = self._go_on(place, piece[1:], decoding, token)
            return word + more, ending
        if not piece and not self._tokenizer.is_text(token):
            return b"", ending
        if decoding.unfinished:
            return b"", Ending(decoding, place, tokens + np.uint32(token).tobytes())
        return self._go_on(place, piece, decoding, token)

    def of_word(self, word: str, tokens: bytes) -> Ending:
        """Returns the ending of a text whose last word holds no markup and no part of a character."""
        return Ending(settled_decoding(self._tokenizer), msgspec.structs.astuple(Cursor(word)), tokens)

    def word_of(self, ending: Ending) -> str | None:
        """Returns the word from which `of_word` would make an ending that goes on like this one, if there is any."""
        cursor = Cursor(*ending.place)
        is_clear = ending.decoding == settled_decoding(self._tokenizer) and not (cursor.unsettled or cursor.disguised)
        return cursor.waiting if is_clear else None

    def _read(self, place: _Place, piece: str) -> tuple[bytes, _Place]:
        cursor = Cursor(*place)
        certain = self._reader.read_short(cursor, piece)
        cursor.characters = 0
        return certain.tobytes(), msgspec.structs.astuple(cursor)

    def _read_and_peek(self, place: _Place, piece: str, decoding: Decoding, token: int) -> tuple[bytes, Ending]:
        certain, place = self._read(place, piece)
        waiting = self._reader.peek(Cursor(*place), decoding.held, last_token=token)
        return certain, Ending(decoding, place, waiting.tobytes())


endings_for = functools.lru_cache(maxsize=16)(Endings)
