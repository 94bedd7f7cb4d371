"""What a detector accepts as a text: a string, or a flat list of token ids."""

from collections.abc import Sequence
from typing import TypeGuard, cast

import numpy as np

from blockmark.errors import InputError
from blockmark.text.tokenizer import Tokens

# In characters or tokens. The longest novels have under 10 million characters.
MAX_CONTENT = 1 << 24

# A pool and a second look read only this much of a post's start. A longer post can be judged without them.
HEAD_CHARACTERS = 2000
HEAD_TOKENS = 500

Content = str | Sequence[int] | Tokens


def head_of[C: Content](content: C) -> C:
    return cast(C, content[: HEAD_CHARACTERS if isinstance(content, str) else HEAD_TOKENS])


def longer_head(head: str | list[int], piece: str | list[int]) -> str | list[int]:
    """Adds a stream's next piece to its head. Both are text or both are tokens, apart from an empty head."""
    if isinstance(head, list) and isinstance(piece, list):
        return head_of(head + piece)
    return head_of(head + piece if isinstance(head, str) and isinstance(piece, str) else piece)


def is_checked(content: Content) -> TypeGuard[Tokens]:
    """Tells whether these are token ids in the form that `check_content` returns."""
    return isinstance(content, np.ndarray) and content.dtype == np.uint32 and content.ndim == 1


def check_content(content: Content, vocabulary: int) -> str | Tokens:
    """Returns a string as it is and token ids as an array, or raises InputError. Ids must be below `vocabulary`."""
    if isinstance(content, bytes | bytearray) or not hasattr(content, "__len__"):
        raise InputError("bad_content", f"expected a string or token ids, not {type(content).__name__}")
    if len(content) > MAX_CONTENT:
        raise InputError("too_large", f"{len(content)} characters or tokens exceed the limit of {MAX_CONTENT}")
    if isinstance(content, str):
        return content
    try:
        tokens = np.asarray(content)
    except ValueError:  # ragged
        tokens = np.array(None)
    whole = tokens.ndim == 1 and (tokens.dtype.kind in "iu" or not tokens.size)
    # As unsigned numbers, negative ids are too large as well.
    unsigned = tokens.astype(np.uint64) if whole and tokens.dtype.kind != "u" else tokens
    if not whole or (len(tokens) and unsigned[unsigned.argmax()] >= vocabulary):
        raise InputError("bad_tokens", f"tokens must be a flat list of ids from 0 to {vocabulary - 1}")
    return tokens.astype(np.uint32)
