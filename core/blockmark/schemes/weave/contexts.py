"""Works out each token's context, whether it is scored, and with which bet."""

from typing import Any

import numpy as np

from blockmark.compiled import kernel
from blockmark.schemes.base import NO_TOKEN
from blockmark.schemes.weave.bets import KINDS, NEW, PAIR_SEEN, TRIPLE_SEEN
from blockmark.schemes.weave.pattern import MEMORY, SYMBOL_PART

BLOCK = 31
# A run has at most this many blocks, and no keyed number is used twice within that distance.
REACH = 16
# Whether and how a token is scored depends on this many before it.
HISTORY = REACH * BLOCK + MEMORY + 2


@kernel
def _link_pairs(padded: Any) -> Any:
    """For each two neighbouring tokens, the last place that had the same two, or -1."""
    size = 64
    while size < 4 * len(padded):
        size *= 2
    latest, earlier = np.full(size, -1, np.int32), np.empty(len(padded) - 1, np.int32)
    pairs = np.empty(len(earlier), np.uint64)
    for index in range(len(earlier)):
        before, last = padded[index], padded[index + 1]
        pair = pairs[index] = np.uint64(before if last != NO_TOKEN else last) << np.uint64(32) | np.uint64(last)
        slot = np.int64(pair * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)) & size - 1
        while latest[slot] >= 0 and pairs[np.uint32(latest[slot])] != pair:
            slot = slot + 1 & size - 1
        earlier[index], latest[slot] = latest[slot], index
    return earlier


@kernel
def cipher_inputs(tokens: Any, bounds: Any, kinds: Any, first: int, start: int) -> Any:
    """For the scored tokens of some texts: the AES inputs (n, 5, 4), places (n,), bets (n,), and the texts' bounds.

    Each text begins at place `first`, which is 0 or at least HISTORY before `start`, where scoring begins.
    NO_TOKEN parts two pooled posts.
    """
    inputs = np.empty((len(tokens), SYMBOL_PART + 1, 4), np.uint32)
    places, bets, counts = np.empty(len(tokens), np.int64), np.empty(len(tokens), np.uint8), np.zeros_like(bounds)
    for text in range(len(bounds) - 1):
        at, own = counts[text], tokens[bounds[text] : bounds[text + 1]]
        counts[text + 1] = at + _fill(own, kinds, first, start, inputs[at:], places[at:], bets[at:])
    return inputs[: counts[-1]], places[: counts[-1]], bets[: counts[-1]], counts


@kernel
def _fill(tokens: Any, kinds: Any, first: int, start: int, inputs: Any, places: Any, bets: Any) -> int:
    padded = np.full(len(tokens) + 2, NO_TOKEN, np.uint32)
    for index in range(len(tokens)):
        padded[index + 2] = tokens[index]
    earlier, repeats, words = _link_pairs(padded), np.zeros(len(tokens), np.int32), inputs.ravel()
    count = post = 0
    for index in range(len(tokens)):
        token, last = tokens[index], padded[index + 1]
        if token == NO_TOKEN:
            post = index + 1
            continue
        seen, repeat = earlier[index], 0
        while seen >= max(index - MEMORY, post):
            repeat, seen = repeat + 1, earlier[seen]
        reach, seen, repeats[index] = max(index - REACH * BLOCK, 0), earlier[index], repeat
        novelty, used = PAIR_SEEN if earlier[index + 1] > reach else NEW, False
        while seen >= reach and not used:
            same = tokens[seen] == token
            novelty = TRIPLE_SEEN if same else novelty
            # One text marks a context once. Two posts may both mark it, but the same token counts once.
            used, seen = repeats[seen] == repeat and (same or seen >= post), earlier[seen]
        if first + index >= start and not used:
            before = padded[index] if last != NO_TOKEN else last
            for part in range(SYMBOL_PART + 1):
                at = np.uint64(4 * (SYMBOL_PART + 1) * count + 4 * part)
                words[at], words[at + np.uint64(1)] = before, last
                words[at + np.uint64(2)] = token if part < SYMBOL_PART else NO_TOKEN
                words[at + np.uint64(3)] = 256 * repeat + part
            kind, last_kind = kinds[min(token, len(kinds) - 1)], kinds[min(last, len(kinds) - 1)]
            places[count], bets[count] = first + index, (kind * KINDS + last_kind) * 3 + novelty
            count += 1
    return count
