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
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from blockmark.errors import ConfigError
from blockmark.text.folding import INVISIBLE, SPACES, fold
from blockmark.text.markup import settled_length, undo_markup
from blockmark.text.tokenizer import Tokenizer, Tokens

# A run with no safe cut is cut by force after this many characters, which bounds the waiting text.
LONGEST_RUN = 1024

# Added tokens such as <mask> may swallow the space after them, hence no cut after ">".
_WORD_END = rf"[^\s>{INVISIBLE}][{INVISIBLE}]*+(?=[ {SPACES}])"
# Byte-level tokenizers also split letters from line ends and CJK punctuation.
_CLAUSE_END = r"[A-Za-z\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fa5](?=[\r\n\u3001\u3002\uff01\uff0c\uff1f])"
# Stands in for the text before a cut, for tokenizers that treat the start of a text specially.
_ANCHOR = "a"
# What may follow trailing white space: it is split differently before a letter, a digit and more white space.
_FOLLOWERS = "a1"
_REMEMBERED_WORDS = 1 << 14
# In characters. A long text is read, and its tokens are placed, one such section at a time. Regular expressions and
# tokenizers would otherwise keep other threads waiting.
_SECTION = 1 << 12
# Texts of up to this many sections are still read together, which is quicker.
_BATCHED_SECTIONS = 16

Places = NDArray[np.int64]
# As it was sent; with its HTML and quote prefixes undone; or also without case, white space and Markdown.
Form = Literal["sent", "no markup", "plain"]


class Cursor(msgspec.Struct, array_like=True):
    """Records how far a text has been tokenised."""

    waiting: str = ""
    characters: int = 0
    after_safe_cut: bool = False
    disguised: bool = False
    unsettled: str = ""
    """What follows `waiting`, and may still turn out to be markup."""


class Reader:
    """Folds and tokenises text as a detector does, whole or in pieces."""

    def __init__(self, tokenizer: Tokenizer, form: Form = "sent") -> None:
        self.tokenizer, self.form = tokenizer, form
        self._encode_all = tokenizer.encode
        if form == "plain":
            from blockmark.text.plain import plain_vocabulary  # it imports Numba, which takes half a second

            self._encode_all = plain_vocabulary(tokenizer).encode
        cut = f"(?:{_WORD_END}|{_CLAUSE_END})" if tokenizer.byte_level else _WORD_END
        self._last_cut = re.compile(f"(?s).*{cut}").match
        self._words = re.compile(f"(?s).*?{cut}|.+").findall
        adds_prefix = not tokenizer.byte_level or np.array_equal(self._encode("it"), self._encode(" it"))
        self._anchor = _ANCHOR if adds_prefix else ""
        self._anchor_tokens = len(self._encode(self._anchor))
        self._followers = {follower: tokenizer.reference.token_to_id(follower) for follower in _FOLLOWERS}
        # A marker reads every word twice, before and after its end is known, and most words recur.
        self._read_word = functools.lru_cache(_REMEMBERED_WORDS)(self._read_new_word)
        sample = "It is one of the best,  in a way"
        if not np.array_equal(self.read(Cursor(), sample, final=True)[0], self._encode(sample)):
            raise ConfigError(f"tokenizer {tokenizer.ref.name} has tokens that span words: not supported")

    def _encode(self, text: str) -> Tokens:
        return self._encode_all([text])[0]

    def read_whole(self, texts: Sequence[str]) -> tuple[Tokens, list[int]]:
        """Returns the tokens that `read` would give for each text, as `Tokenizer.encode` returns them."""
        longest = max(map(len, texts), default=0)
        if longest > _BATCHED_SECTIONS * _SECTION:
            rows = [self.read(Cursor(), text, final=True, placed=False)[0] for text in texts]
            return np.concatenate(rows), list(itertools.accumulate(map(len, rows), initial=0))
        if self.form != "sent":
            texts = [undo_markup(text) for text in texts]
        if longest <= LONGEST_RUN:
            return self._encode_all([fold(text)[0] for text in texts])
        parts: list[str] = []
        first_parts = [0]
        for text in texts:
            disguised = False
            forced, _ = self._find_cuts(text)
            for start, end in itertools.pairwise([0, *forced, len(text)]):
                part, disguised = fold(text[start:end], disguised)
                parts.append(part)
            first_parts.append(len(parts))
        tokens, bounds = self._encode_all(parts)
        return tokens, [bounds[first] for first in first_parts]

    def read(self, cursor: Cursor, piece: str, *, final: bool, placed: bool = True) -> tuple[Tokens, Places]:
        """Advances `cursor`. Returns the tokens that are now certain and, if `placed`, the character that ends each."""
        if len(piece) > _SECTION:
            starts = range(0, len(piece), _SECTION)
            parts = [
                self.read(cursor, piece[at : at + _SECTION], final=final and at == starts[-1], placed=placed)
                for at in starts
            ]
            return np.concatenate([tokens for tokens, _ in parts]), np.concatenate([ends for _, ends in parts])
        text = cursor.waiting + self._settle(cursor, piece, final=final)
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
        tokens, bounds = self._encode_all(folded)
        if self._anchor:
            tokens, bounds = self._drop_anchors(tokens, bounds, anchored)
        ends = _token_ends(words, bounds, cursor.characters) if placed else []
        cursor.characters += ready
        return tokens, np.array(ends, np.int64)

    def read_short(self, cursor: Cursor, piece: str) -> Tokens:
        """Does what `read` does for a piece that is not the last, without places. It is quicker for a token's text."""
        if len(cursor.waiting) + len(cursor.unsettled) + len(piece) > LONGEST_RUN:
            return self.read(cursor, piece, final=False, placed=False)[0]
        text = cursor.waiting + self._settle(cursor, piece, final=False)
        _, ready = self._find_cuts(text)
        cursor.waiting = text[ready:]
        if not ready:
            return np.empty(0, np.uint32)
        tokens, cursor.disguised = self._read_word(text[:ready], cursor.after_safe_cut, cursor.disguised)
        cursor.after_safe_cut = True
        cursor.characters += ready
        return tokens

    def peek(self, cursor: Cursor, held: str, *, last_token: int) -> Tokens:
        """Returns the tokens that the waiting text and `held` will have, if a new token starts right after them.

        For trailing white space that depends on what follows. `last_token`, the one with which the model ended the
        text, shows what it has in mind: it writes a space as a token of its own before a number, but not before a word.
        """
        text = cursor.waiting + cursor.unsettled + held
        alone, _ = self._read_word(text, cursor.after_safe_cut, cursor.disguised)
        # The text is empty if decoding has dropped the space at its start.
        if text and not text[-1].isspace():
            return alone
        splits = []
        for follower, own_token in self._followers.items():
            followed, _ = self._read_word(text + follower, cursor.after_safe_cut, cursor.disguised)
            if followed[-1] == own_token:  # otherwise the follower has swallowed some of the white space
                splits.append(followed[:-1])
        splits.append(alone)
        return next((tokens for tokens in splits if last_token in tokens[-1:]), splits[0])

    def _settle(self, cursor: Cursor, piece: str, *, final: bool) -> str:
        """Returns as much of the next text as is certain, with its markup undone. The cursor keeps the rest."""
        if self.form == "sent":
            return piece
        # A cut always leaves a character waiting, so none waits only at the text's start.
        text, before = cursor.unsettled + piece, cursor.waiting[-1:] or "\n"
        settled = len(text) if final else settled_length(text, before)
        cursor.unsettled = text[settled:]
        return undo_markup(text[:settled], before)

    def _read_new_word(self, word: str, after_safe_cut: bool, disguised: bool) -> tuple[Tokens, bool]:
        plain, disguised = fold(word, disguised)
        if after_safe_cut:
            return self._encode(self._anchor + plain)[self._anchor_tokens :], disguised
        return self._encode(plain), disguised

    def _find_cuts(self, text: str) -> tuple[list[int], int]:
        """Returns the forced cuts, and the last cut of either kind."""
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
    """Finds the character at which a token of a whole text starts, given the text's number of tokens.

    A detector makes one for every text and asks few of them, so it reads nothing until it is asked.
    """

    __slots__ = ("_count", "_reader", "_sections", "_text")

    def __init__(self, reader: Reader, text: str, count: int) -> None:
        self._reader = reader
        self._text = text
        self._count = count
        self._sections: _Sections | None = None

    def __call__(self, token: int) -> int:
        if token == 0:
            return 0
        if token == self._count:
            return len(self._text)
        if self._sections is None:
            self._sections = _Sections(self._reader, self._text)
        return self._sections.end_of(token - 1)


class _Sections:
    """Counts a text's tokens section by section, and goes word by word only in the section that is asked about."""

    def __init__(self, reader: Reader, text: str) -> None:
        self._reader = reader
        self._text = text
        # For each section that has been reached: the cursor at its start, and the number of its first token.
        self._cursors = [Cursor()]
        self._first_tokens = [0]
        self._placed_section: int | None = None
        self._ends: Places = np.empty(0, np.int64)

    def end_of(self, token: int) -> int:
        while self._first_tokens[-1] <= token and len(self._cursors) * _SECTION < len(self._text):
            cursor, tokens, _ = self._read(len(self._cursors) - 1, placed=False)
            self._cursors.append(cursor)
            self._first_tokens.append(self._first_tokens[-1] + len(tokens))
        section = bisect.bisect_right(self._first_tokens, token) - 1
        if section != self._placed_section:
            _, _, self._ends = self._read(section, placed=True)
            self._placed_section = section
        return int(self._ends[token - self._first_tokens[section]])

    def _read(self, section: int, *, placed: bool) -> tuple[Cursor, Tokens, Places]:
        cursor = copy.copy(self._cursors[section])
        start, end = section * _SECTION, (section + 1) * _SECTION
        tokens, ends = self._reader.read(cursor, self._text[start:end], final=end >= len(self._text), placed=placed)
        return cursor, tokens, ends


def _token_ends(words: list[str], bounds: list[int], at: int) -> list[int]:
    """Returns the character that ends each token. A word's tokens share its characters evenly."""
    ends = []
    for index, word in enumerate(words):
        count = bounds[index + 1] - bounds[index]
        if count == 1:
            ends.append(at + len(word))
        else:
            ends += [at + len(word) * token // count for token in range(1, count + 1)]
        at += len(word)
    return ends


_recent_readers = functools.lru_cache(maxsize=32)(Reader)


def reader_for(tokenizer: Tokenizer, form: Form = "sent") -> Reader:
    return _recent_readers(tokenizer, form)
