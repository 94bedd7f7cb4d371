"""Keeps the last tokens of many generations as a detector will read them, and moves them all on in one call.

Under the plain reading, most tokens only start or extend a word, which a kernel splits at once. Those that may be
markup or part of a character, and all tokens under other readings, go through `Endings`.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockmark.compiled import inline, kernel
from blockmark.marking.endings import Ending, endings_for
from blockmark.text.folding import INVISIBLE, fold
from blockmark.text.plain import LONGEST_PIECE, lower, plain_vocabulary, split_all
from blockmark.text.reader import Reader
from blockmark.text.tokenizer import TOKEN_BYTES, Tokenizer

_WORD_BYTES = 192
# More than any marker looks back.
_KEPT_TOKENS = 576
_NO_WORD = -1
_NOT_SIMPLE = re.compile(f"[<>&\ufffd{INVISIBLE}]")
# White space ends a word, and CJK punctuation a clause.
_STARTS_WORD = re.compile("[ \t\n\u3001\u3002\uff01\uff0c\uff1f]")

RECENT = np.dtype(
    [
        ("tokens", "u4", (_KEPT_TOKENS,)),
        ("length", "i8"),
        ("kept", "i8"),
        ("uncertain", "i8"),
        ("word_length", "i8"),
        ("word", "u1", (_WORD_BYTES,)),
    ]
)
"""A text has `length` tokens. The last `kept` are in `tokens`, and the last `uncertain` may still change.
Those are the tokens of `word`, unless its length is _NO_WORD and the text has an Ending instead."""
NO_TEXT = np.array([(0, 0, 0, 0, _NO_WORD, 0)], RECENT).tobytes()


class RecentTexts:
    """`tokenizer` is the model's, and `reader` the detector's."""

    def __init__(self, tokenizer: Tokenizer, reader: Reader) -> None:
        self._endings = endings_for(tokenizer, reader)
        self._splitter = plain_vocabulary(reader.tokenizer).splitter if reader.form == "plain" else None
        self._spellings = _spellings_of(tokenizer) if self._splitter else None

    def advance(self, texts: Sequence[bytes], endings: list[Ending | None], tokens: list[int]) -> NDArray[Any]:
        """Returns each RECENT text after its token, and changes `endings` to match."""
        recent = np.frombuffer(bytearray().join(texts), RECENT)
        rows = range(len(texts))
        if self._splitter:
            rows = _extend_words(recent, np.array(tokens), self._spellings, self._splitter).tolist()
        for row in rows:
            certain, ending = self._endings.step(endings[row] or self._ending_of(recent[row]), tokens[row])
            word = self._simple_word_of(ending)
            _replace_ending(recent, row, certain + ending.tokens, len(ending.tokens) // TOKEN_BYTES, word or b"")
            endings[row] = None if word else ending
        return recent

    def _ending_of(self, text: Any) -> Ending:
        tokens, _, kept, uncertain, word_length, word = text.item()
        return self._endings.of_word(word[:word_length].tobytes().decode(), tokens[kept - uncertain : kept].tobytes())

    def _simple_word_of(self, ending: Ending) -> bytes | None:
        word = self._endings.word_of(ending) if self._splitter else None
        # A word that is known to stay as it is may be followed by a kernel from here on.
        simple = _simple_form(word) if word else b""
        return simple if 0 < len(simple) <= _WORD_BYTES else None


recent_texts_for = functools.lru_cache(maxsize=16)(RecentTexts)


def _simple_form(text: str) -> bytes:
    """Returns a text as the splitter takes it, or nothing if that could depend on its neighbours."""
    if _NOT_SIMPLE.search(text):
        return b""
    return (text if text.isascii() else lower(fold(text)[0])).encode()


def _spellings_of(tokenizer: Tokenizer) -> tuple[NDArray[np.uint8], NDArray[np.int64], NDArray[np.bool_]]:
    """Returns the tokens' simple forms in a row, their bounds, and whether each starts a word."""
    texts = [raw.decode(errors="replace") for raw in tokenizer.token_bytes()]
    forms = [b"" if token in tokenizer.byte_tokens else _simple_form(text) for token, text in enumerate(texts)]
    starts = np.array([_STARTS_WORD.match(text) is not None for text in texts])
    return np.frombuffer(b"".join(forms), np.uint8), np.cumsum([0, *map(len, forms)]), starts


@inline
def _replace_uncertain(text: Any, new: Any, uncertain: int) -> None:
    text.length += len(new) - text.uncertain
    new = new[-_KEPT_TOKENS:]
    kept = max(text.kept - text.uncertain, 0)
    dropped = max(kept + len(new) - _KEPT_TOKENS, 0)
    for index in range(np.uint64(kept - dropped) if dropped else np.uint64(0)):
        text.tokens[index] = text.tokens[index + np.uint64(dropped)]
    for index in range(len(new)):
        text.tokens[kept - dropped + index] = new[index]
    text.kept, text.uncertain = kept - dropped + len(new), uncertain


@kernel
def _replace_ending(texts: Any, row: int, new: Any, uncertain: int, word: Any) -> None:
    text = texts[row]
    _replace_uncertain(text, np.frombuffer(new, np.uint32), uncertain)
    text.word_length = len(word) or _NO_WORD
    for index in range(len(word)):
        text.word[index] = word[index]


@kernel
def _extend_words(texts: Any, tokens: Any, spellings: Any, splitter: Any) -> Any:
    """Moves on the texts whose word and token are simple. Returns the rows of the others."""
    (forms, bounds, starts_word), others = spellings, np.zeros(len(texts), np.bool_)
    word, pieces = np.empty(_WORD_BYTES, np.uint8), np.empty(_WORD_BYTES, np.uint32)
    whole, counts, digests = np.zeros(2, np.int64), np.zeros(2, np.int64), np.empty(LONGEST_PIECE, np.uint64)
    for row, token in enumerate(tokens):
        text, known = texts[row], 0 <= token < len(starts_word)
        size = bounds[token + 1] - bounds[token] if known else 0
        start = 0 if size and starts_word[token] else text.word_length
        if text.word_length == _NO_WORD or size == 0 or start + size > _WORD_BYTES:
            others[row] = True
            continue
        if start == 0:
            text.uncertain = 0
        for index in range(size):
            text.word[start + index] = forms[bounds[token] + index]
        text.word_length = whole[1] = start + size
        for index in range(text.word_length):
            word[index] = text.word[index]
        split_all(word, whole, *splitter, digests, pieces, counts)
        _replace_uncertain(text, pieces[: counts[1]], counts[1])
    return np.flatnonzero(others)
