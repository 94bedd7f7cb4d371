"""Tokenises text that arrives in pieces, with the same result however it was cut.

A *safe cut* is a place, such as the end of a word, across which neither folding nor the tokenizer
looks. Text up to the last safe cut can be tokenised at once, and only the rest has to wait.
"""

import bisect
import copy
import functools
import itertools
import re
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from blockmark.errors import ConfigError
from blockmark.text.folding import INVISIBLE, SPACES, fold
from blockmark.text.tokenizer import Tokenizer, Tokens

# A run with no safe cut is cut by force after this many characters, which bounds the waiting text.
LONGEST_RUN = 1024

# Added tokens such as <mask> may swallow the space after them, hence no cut after ">".
_WORD_END = rf"[^\s>{INVISIBLE}][{INVISIBLE}]*+(?=[ {SPACES}])"
# Byte-level tokenizers also split letters from line ends and CJK punctuation.
_CLAUSE_END = r"[A-Za-z\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fa5](?=[\r\n\u3001\u3002\uff01\uff0c\uff1f])"
# Stands in for the text before a cut, for tokenizers that treat the start of a text specially.
_ANCHOR = "a"
# In characters. A long text's tokens are placed one such section at a time.
_SECTION = 1 << 12

Places = NDArray[np.int64]


class Cursor(msgspec.Struct, array_like=True):
    """How far a text has been tokenised."""

    waiting: str = ""
    characters: int = 0
    after_safe_cut: bool = False
    disguised: bool = False


class Reader:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        cut = f"(?:{_WORD_END}|{_CLAUSE_END})" if tokenizer.byte_level else _WORD_END
        self._last_cut = re.compile(f"(?s).*{cut}").match
        self._words = re.compile(f"(?s).*?{cut}|.+").findall
        adds_prefix = not tokenizer.byte_level or np.array_equal(self._encode("it"), self._encode(" it"))
        self._anchor = _ANCHOR if adds_prefix else ""
        self._anchor_tokens = len(self._encode(self._anchor))
        sample = "It is one of the best,  in a way"
        if not np.array_equal(self.read(Cursor(), sample, final=True)[0], self._encode(sample)):
            raise ConfigError(f"tokenizer {tokenizer.ref.name} has tokens that span words: not supported")

    def _encode(self, text: str) -> Tokens:
        return self.tokenizer.encode([text])[0]

    def read_whole(self, texts: Sequence[str]) -> tuple[Tokens, list[int]]:
        """The tokens that `read` would give for each text, as `Tokenizer.encode` returns them."""
        if max(map(len, texts), default=0) <= LONGEST_RUN:
            return self.tokenizer.encode([fold(text)[0] for text in texts])
        parts: list[str] = []
        first_parts = [0]
        for text in texts:
            disguised = False
            forced, _ = self._find_cuts(text)
            for start, end in itertools.pairwise([0, *forced, len(text)]):
                part, disguised = fold(text[start:end], disguised)
                parts.append(part)
            first_parts.append(len(parts))
        tokens, bounds = self.tokenizer.encode(parts)
        return tokens, [bounds[first] for first in first_parts]

    def read(self, cursor: Cursor, piece: str, *, final: bool, placed: bool = True) -> tuple[Tokens, Places]:
        """Advances `cursor`. Returns the tokens that are now certain and, if `placed`, the character that ends each."""
        text = cursor.waiting + piece
        forced, last_cut = self._find_cuts(text)
        ready = len(text) if final else last_cut
        cursor.waiting = text[ready:]
        if not ready:
            return np.empty(0, np.uint32), np.empty(0, np.int64)
        words: list[str] = []
        folded: list[str] = []
        anchored: list[bool] = []
        for start, end in itertools.pairwise([0, *forced, ready]):
            cursor.after_safe_cut &= start == 0
            for word in self._words(text, start, end) if placed or start == end else [text[start:end]]:
                plain, cursor.disguised = fold(word, cursor.disguised)
                words.append(word)
                folded.append(self._anchor + plain if cursor.after_safe_cut else plain)
                anchored.append(cursor.after_safe_cut)
                cursor.after_safe_cut = True
        tokens, bounds = self.tokenizer.encode(folded)
        if self._anchor:
            tokens, bounds = self._drop_anchors(tokens, bounds, anchored)
        ends = _token_ends(words, bounds, cursor.characters) if placed else []
        cursor.characters += ready
        return tokens, np.array(ends, np.int64)

    def peek(self, cursor: Cursor) -> Tokens:
        """The tokens that the waiting text will have, if a new token starts right after it."""
        # Trailing white space is split differently once a word follows it.
        filler = _ANCHOR if cursor.waiting[-1:].isspace() else ""
        anchor = self._anchor if cursor.after_safe_cut else ""
        tokens = self._encode(anchor + fold(cursor.waiting, cursor.disguised)[0] + filler)
        return tokens[self._anchor_tokens if anchor else 0 : len(tokens) - len(filler)]

    def _find_cuts(self, text: str) -> tuple[list[int], int]:
        """The forced cuts, and the last cut of either kind."""
        forced: list[int] = []
        at = 0
        while True:
            match = self._last_cut(text, at, at + LONGEST_RUN + 1)
            if len(text) <= at + LONGEST_RUN:
                return forced, match.end() if match else at
            if match:
                at = match.end()
            else:
                at += LONGEST_RUN
                forced.append(at)

    def _drop_anchors(self, tokens: Tokens, bounds: list[int], anchored: list[bool]) -> tuple[Tokens, list[int]]:
        rows = [
            tokens[start + self._anchor_tokens * skip : end]
            for (start, end), skip in zip(itertools.pairwise(bounds), anchored, strict=True)
        ]
        return np.concatenate(rows), list(itertools.accumulate(map(len, rows), initial=0))


class Locator:
    """Finds the character at which a whole text's token starts. It goes word by word only near that token."""

    __slots__ = ("_count", "_cursors", "_ends", "_firsts", "_reader", "_section", "_text")

    def __init__(self, reader: Reader, text: str, count: int) -> None:
        self._reader, self._text, self._count, self._section = reader, text, count, -1

    def __call__(self, token: int) -> int:
        if token in (0, self._count):
            return len(self._text) if token else 0
        if self._section < 0:
            self._cursors, self._firsts = [Cursor()], [0]
        while self._firsts[-1] < token and len(self._cursors) * _SECTION < len(self._text):
            cursor, tokens, _ = self._read(len(self._cursors) - 1, placed=False)
            self._cursors.append(cursor)
            self._firsts.append(self._firsts[-1] + len(tokens))
        section = bisect.bisect_left(self._firsts, token) - 1
        if section != self._section:
            self._section, self._ends = section, self._read(section, placed=True)[2]
        return int(self._ends[token - 1 - self._firsts[section]])

    def _read(self, section: int, *, placed: bool) -> tuple[Cursor, Tokens, Places]:
        cursor, end = copy.copy(self._cursors[section]), (section + 1) * _SECTION
        piece = self._text[end - _SECTION : end]
        return cursor, *self._reader.read(cursor, piece, final=end >= len(self._text), placed=placed)


def _token_ends(words: list[str], bounds: list[int], at: int) -> list[int]:
    """Exact at the end of a word. Within a word, its tokens share its characters evenly."""
    ends = []
    for index, word in enumerate(words):
        count = bounds[index + 1] - bounds[index]
        if count == 1:
            ends.append(at + len(word))
        else:
            ends += [at + len(word) * token // count for token in range(1, count + 1)]
        at += len(word)
    return ends


@functools.lru_cache(maxsize=16)
def reader_for(tokenizer: Tokenizer) -> Reader:
    return Reader(tokenizer)
