"""Reads a text as the words that a receipt records. This is part of the ledger's format.

Case, layout, punctuation, markup and disguises are no part of a word, so copying a text changes none.
"""

import re
from typing import NamedTuple

from blockmark.text.folding import INVISIBLE, SPACES, fold
from blockmark.text.markup import undo_markup
from blockmark.text.plain import lower

# These stand alone: emoji and other signs, and the letters of scripts that are written without spaces.
_ALONE = (
    r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2190-\u259f\u2600-\u2bff\u2e80-\u2fff\u3040-\u3098\u309b-\u9fff"
    r"\uf900-\ufaff\U0001f000-\U0001faff\U00020000-\U0003ffff"
)
_BETWEEN = (
    rf"\x00-/:-@\[-`{{-\xa9\xab\xac\xae-\xb1\xb6\xb7\xbb\xbf{SPACES}\u2010-\u2029\u2030-\u205e\u25a0-\u25ff"
    r"\u3000-\u303f\ud800-\udfff\uff01-\uff0f\uff1a-\uff20\ufffd"
)
_WORD = re.compile(rf"[{_ALONE}][\u3099\u309a]?|[^{_BETWEEN}{_ALONE}{INVISIBLE}][^{_BETWEEN}{_ALONE}]*")
# Does to ASCII what `_WORD` and `_plain` do, several times as fast.
_ASCII_PLAIN = bytes(byte if chr(byte).isalnum() else ord(" ") for byte in range(128)).lower() + bytes(128)
_ANY_INVISIBLE = re.compile(f"[{INVISIBLE}]")
# What rendered Markdown does not show: a list item's number, a link's target, and the language of a code block.
_HIDDEN = re.compile(r"(?m)(^[ \t]{0,16}\d{1,9}[.)](?=\s)|\]\([^()\s]{1,2000}\)|^[ \t]{0,16}```\w+)")


class Words(NamedTuple):
    plain: list[str]
    places: list[tuple[int, int]]
    """Where each starts and ends in the text as it was sent."""


def read_words(text: str) -> Words:
    found = list(_WORD.finditer(undo_markup(text)))
    return Words(_plain([match[0] for match in found]), [match.span() for match in found])


def generated_words(text: str) -> tuple[list[str], list[int]]:
    """Returns the words that `read_words` gives, and the indexes of those that a copy may lack."""
    words: list[str] = []
    optional: list[int] = []
    for index, part in enumerate(_HIDDEN.split(undo_markup(text))):
        own = part.encode().translate(_ASCII_PLAIN).decode().split() if part.isascii() else _plain(_WORD.findall(part))
        if index % 2:
            optional += range(len(words), len(words) + len(own))
        words += own
    return words, optional


def _plain(written: list[str]) -> list[str]:
    if (joined := " ".join(written)).isascii():
        return joined.lower().split()
    words, disguised = [], False
    for word in written:
        if not word.isascii():
            word, disguised = fold(_ANY_INVISIBLE.sub("", word), disguised)
            word = lower(word)
        words.append(word.lower())
    return words
