"""Follows one generation as a detector will read it."""

import numpy as np

from blockmark.marking.endings import Ending, endings_for
from blockmark.marking.history import History
from blockmark.schemes.base import NO_TOKEN
from blockmark.text.reader import Reader
from blockmark.text.tokenizer import TOKEN_BYTES, Tokenizer


class GrowingText(History):
    """Holds a text's tokens as a detector will see them, after decoding, folding and tokenising again.

    It can go back to any earlier token at no cost. `tokenizer` is the model's, and `reader` the detector's.
    """

    def __init__(self, tokenizer: Tokenizer, reader: Reader) -> None:
        super().__init__()
        self._step = endings_for(tokenizer, reader).step
        self._certain = bytearray()
        # After each number of written tokens: the bytes that were certain, and the ending.
        self._lengths, self._endings = [0], [Ending()]

    @property
    def tokens(self) -> list[int]:
        ending = self._catch_up()
        return np.frombuffer(self._certain + ending, np.uint32).tolist()

    def end(self) -> tuple[int, int]:
        """Returns the number of the detector's tokens, and the last one or NO_TOKEN."""
        ending = self._catch_up()
        last = (ending or self._certain)[-TOKEN_BYTES:]
        return (len(self._certain) + len(ending)) // TOKEN_BYTES, int.from_bytes(last, "little") if last else NO_TOKEN

    def _catch_up(self) -> bytes:
        """Returns the tokens that are not certain yet."""
        for token in self.written[len(self._endings) - 1 :]:
            certain, ending = self._step(self._endings[-1], token)
            self._certain += certain
            self._lengths.append(len(self._certain))
            self._endings.append(ending)
        return self._endings[-1].tokens

    def _forget_beyond(self, count: int) -> None:
        del self._lengths[count + 1 :], self._endings[count + 1 :]
        del self._certain[self._lengths[-1] :]
