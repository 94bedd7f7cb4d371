"""vLLM's keyed function, "philox4x32-10-v1". Its 32-bit words are held in 64 bits."""

from typing import Any

import numpy as np

from blockmark.compiled import inline

_WORD, _BITS = np.uint64(0xFFFFFFFF), np.uint64(32)
# From Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)
_CONTEXT_DOMAIN, _TOKEN_DOMAIN = np.uint64(0x574D4358), np.uint64(0x574D544B)


@inline
def _philox(counter: Any, low_key: Any, high_key: Any) -> Any:
    a, b, c, d = counter
    for _ in range(10):
        first, second = _MULTIPLIERS[0] * a, _MULTIPLIERS[1] * c
        a, b, c, d = (second >> _BITS) ^ b ^ low_key, second & _WORD, (first >> _BITS) ^ d ^ high_key, first & _WORD
        low_key, high_key = (low_key + _KEY_STEPS[0]) & _WORD, (high_key + _KEY_STEPS[1]) & _WORD
    return a, b, c, d


@inline
def _context_word(tokens: Any, start: int, end: int, index: int) -> Any:
    """A context is absorbed four tokens at a time, and its last four are padded."""
    return np.uint64(tokens[start + index]) if start + index < end else _WORD - np.uint64(index)


@inline
def uniform(key: Any, tokens: Any, at: int, width: int) -> float:
    """Returns the number of token `at` after the `width` tokens before it. vLLM favours those near 1."""
    low_key, high_key = key & _WORD, key >> _BITS
    a, b, c, d = _CONTEXT_DOMAIN, np.uint64(width), np.uint64(0), np.uint64(0)
    for offset in range(0, width, 4):
        start = at - width + offset
        a, b = a ^ _context_word(tokens, start, at, 0), b ^ _context_word(tokens, start, at, 1)
        c, d = c ^ _context_word(tokens, start, at, 2), d ^ _context_word(tokens, start, at, 3)
        a, b, c, d = _philox((a, b, c, d), low_key ^ np.uint64(offset), high_key)
    words = _philox((np.uint64(tokens[at] >> 2), a, b, c), low_key ^ d, high_key ^ _TOKEN_DOMAIN)
    return float((words[tokens[at] & 3] + 0.5) / 2**32)
