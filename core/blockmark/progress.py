"""The durable state of a text that is still arriving. It does not grow with the text."""

from collections.abc import Sized
from typing import Literal

import msgspec
import numpy as np

from blockmark.errors import InputError
from blockmark.schemes.base import Reading, Window
from blockmark.text.reader import Cursor, Places
from blockmark.text.tokenizer import TOKEN_BYTES, Tokens

_PLACE_BYTES = 8


class Tape(msgspec.Struct, array_like=True):
    """A text's recent tokens under one reader."""

    cursor: Cursor = msgspec.field(default_factory=Cursor)
    first: int = 0
    tokens: bytes = b""
    places: bytes = bytes(_PLACE_BYTES)
    """The character at which each token starts, then that at which the last one ends."""

    @property
    def count(self) -> int:
        return self.first + len(self.tokens) // TOKEN_BYTES

    def append(self, tokens: Tokens, ends: Places) -> None:
        self.tokens += tokens.astype("<u4", copy=False).tobytes()
        self.places += ends.astype("<i8", copy=False).tobytes()

    def end_at(self, character: int) -> None:
        """Gives the last token any characters after it that have no tokens."""
        self.places = self.places[:-_PLACE_BYTES] + character.to_bytes(_PLACE_BYTES, "little")

    def window(self, sent_as: Literal["text", "tokens"]) -> Window:
        places, first = np.frombuffer(self.places, "<i8"), self.first
        return Window(np.frombuffer(self.tokens, "<u4"), first, lambda token: int(places[token - first]), sent_as)

    def forget_before(self, token: int) -> None:
        count, self.first = token - self.first, token
        self.tokens, self.places = self.tokens[count * TOKEN_BYTES :], self.places[count * _PLACE_BYTES :]


class Track(msgspec.Struct, array_like=True):
    """A text's evidence in one pass."""

    state: bytes = b""
    reading: Reading = Reading()
    needs_from: int = 0
    list_digest: str = ""
    """The digest of the list that the key's issuer had when the text opened, or empty if it had none."""


class Progress(msgspec.Struct, array_like=True):
    tracks: dict[str, Track | None]
    """By the name of its pass. The keys that the text opened with share alpha equally. None for one that it lost."""
    tapes: dict[str, Tape]
    """One for each way in which the keys' tokenizers read the text."""
    is_text: bool | None = None
    looks: int = 1
    """2 if half of its alpha is kept for a second look."""

    def expect(self, piece: Sized) -> None:
        """Raises InputError unless this piece fits the stream."""
        if not len(piece):
            return
        if self.is_text not in (None, isinstance(piece, str)):
            raise InputError("mixed_content", "a stream holds text or tokens, never both")
        self.is_text = isinstance(piece, str)
