"""Follows a generation as a detector will read it."""

import copy
from typing import Self

from blockmark.text.decoder import Decoder
from blockmark.text.reader import Cursor, Reader
from blockmark.text.tokenizer import Tokenizer


class GrowingText:
    """Holds a text's tokens as a detector will see them, after decoding, folding and tokenising again.

    A model may spell a word or a quote with other tokens than the tokenizer would. Going by the model's
    own tokens would make each such place look like an edit. `tokenizer` is the model's, and `reader` the detector's.
    """

    def __init__(self, tokenizer: Tokenizer, reader: Reader) -> None:
        self.tokens: list[int] = []
        self._tokenizer = tokenizer
        self._reader = reader
        self._decoder = Decoder(tokenizer)
        self._cursor = Cursor()
        self._certain = 0

    def advance(self, token: int) -> None:
        """Adds one of the model's tokens."""
        if not self._tokenizer.is_text(token):
            return
        piece = self._decoder.step(token)
        if self._decoder.unfinished:
            self.tokens.append(token)
            return
        self.tokens[self._certain :] = self._reader.read_short(self._cursor, piece).tolist()
        self._certain = len(self.tokens)
        self.tokens += self._reader.peek(self._cursor, self._decoder.held, last_token=token).tolist()

    def copy(self) -> Self:
        other = copy.copy(self)
        other.tokens = self.tokens.copy()
        other._decoder = copy.copy(self._decoder)
        other._cursor = copy.copy(self._cursor)
        return other
