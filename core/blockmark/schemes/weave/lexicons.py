"""Each format's table of what a tokenizer's tokens do: to the context, which is part of the format, and to the bets."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockmark.compiled import kernel
from blockmark.schemes.base import NO_TOKEN
from blockmark.schemes.weave import bets, bets_1
from blockmark.schemes.weave.contexts import ENTRY, LONGEST_IDLE, Lexicon
from blockmark.text.plain import BLANK, plain_vocabulary
from blockmark.text.tokenizer import Tokenizer

CONTEXT_BYTES = 6
# UTF-8 starts a character of several bytes with this or a higher one. Those say little, and stay out of a context.
_FIRST_LEAD_BYTE = 0xC0


@functools.lru_cache(maxsize=16)
def of_tokens(tokenizer: Tokenizer) -> Lexicon:
    """Returns format 1's, in which a token is its own piece and a context is the two tokens before."""
    kinds = bets_1.kinds_of(tokenizer)
    entries = np.zeros(tokenizer.size + 1, ENTRY)
    entries["piece"] = np.arange(len(entries))
    entries["tail"], entries["shift"] = entries["piece"].astype(np.uint64) << np.uint64(32), 32
    entries["stake"][: len(kinds)] = kinds * bets_1.KINDS * 3
    entries["next_stake"][: len(kinds)] = kinds * 3
    mask = np.uint64((NO_TOKEN << 32) | NO_TOKEN)
    return Lexicon(
        entries, mask, (0, 1, 2), known_stake=0, early_stake=0, last_bet=len(bets_1.BETS.shares) - 1, context_tokens=2
    )


@functools.lru_cache(maxsize=16)
def of_pieces(tokenizer: Tokenizer) -> Lexicon:
    """Returns format 2's, in which a context is the last bytes of the plain reading, without its spaces."""
    fit = bets.fit()
    return of_stakes(tokenizer, bets.stakes_of(plain_vocabulary(tokenizer), fit), fit.novelty, fit.known, fit.early)


def of_stakes(
    tokenizer: Tokenizer, stakes: NDArray[Any], novelty: tuple[int, int, int], known: int, early: int
) -> Lexicon:
    vocabulary = plain_vocabulary(tokenizer)
    entries = np.zeros(tokenizer.size + 1, ENTRY)
    entries["piece"] = np.append(vocabulary.pieces, BLANK)
    _add_tails(np.frombuffer(b"".join(vocabulary.forms), np.uint8), _lengths(vocabulary.forms), entries)
    entries["stake"], entries["next_stake"] = stakes.T
    mask = np.uint64(((1 << 8 * CONTEXT_BYTES) - 1) << (64 - 8 * CONTEXT_BYTES))
    return Lexicon(
        entries, mask, novelty, known, early, bets.LEVELS - 1, context_tokens=(CONTEXT_BYTES + 1) * LONGEST_IDLE
    )


def _lengths(forms: list[bytes]) -> NDArray[np.int64]:
    return np.fromiter(map(len, forms), np.int64)


@kernel
def _add_tails(data: Any, lengths: Any, entries: Any) -> None:
    start = 0
    for token, length in enumerate(lengths):
        entry = entries[token]
        for byte in data[start : start + length]:
            if entry.piece != BLANK and ord(" ") < byte < _FIRST_LEAD_BYTE:
                entry.tail = (entry.tail >> np.uint64(8)) | (np.uint64(byte) << np.uint64(56))
                entry.shift = min(entry.shift + 8, 64)
        start += length
