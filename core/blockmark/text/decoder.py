"""Turns a model's tokens into text, one token at a time."""

import functools
from typing import NamedTuple

from blockmark.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"


class Decoding(NamedTuple):
    """All that the text of a row's next token depends on."""

    window: tuple[int, ...] = ()
    """Decoders treat a text's first token specially, so a settled one is decoded again in front of the unsettled."""
    settled_length: int = 0
    held: str = ""
    """The text after the last piece, if the row were to end here."""
    unfinished: bool = False
    """Whether the row ends within a character."""


def decode_next(tokenizer: Tokenizer, before: Decoding, token: int) -> tuple[str, Decoding]:
    """Returns the text that a token makes certain, and the state after it.

    Any row is accepted, also one whose bytes are not UTF-8. A piece is never taken back, so text is held while a later
    token could still change it. With byte fallback that is a whole run of byte tokens, because one bad byte turns all
    of its run into replacement characters. Special tokens, and last tokens that end within a character, give no text.
    """
    if not tokenizer.is_text(token):
        return "", before
    decode, window = tokenizer.reference.decode, (*before.window, token)
    text = decode(window)[before.settled_length :]
    if text.endswith(_REPLACEMENT):
        return "", Decoding(window, before.settled_length, before.held, unfinished=True)
    if token in tokenizer.byte_tokens:
        return "", Decoding(window, before.settled_length, held=text)
    return text, _settled_after(tokenizer, token)


@functools.lru_cache(maxsize=1 << 16)
def _settled_after(tokenizer: Tokenizer, token: int) -> Decoding:
    """Nearly all tokens leave the next one as a plain letter does. They share its state, which helps a cache."""
    decode, letter = tokenizer.reference.decode, settled_decoding(tokenizer).window[0]

    def joint(first: int) -> str:
        return str(decode((first, letter))[len(decode((first,))) :])

    return settled_decoding(tokenizer) if joint(token) == joint(letter) else Decoding((token,), len(decode((token,))))


@functools.lru_cache(maxsize=16)
def settled_decoding(tokenizer: Tokenizer) -> Decoding:
    """Returns the state after a plain letter."""
    letter = tokenizer.reference.encode("a", add_special_tokens=False).ids[-1]
    return Decoding((letter,), len(tokenizer.reference.decode([letter])))


class Decoder:
    """Gives, in pieces, the text that the tokenizer would decode from the whole row without its special tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._state = tokenizer, Decoding()

    @property
    def held(self) -> str:
        """The text after the last piece, if the row were to end here."""
        return self._state.held

    def step(self, token: int) -> str:
        """Adds a token, and returns the text that is now certain."""
        piece, self._state = decode_next(self._tokenizer, self._state, token)
        return piece
