"""Works out each token's context, whether it is scored, and with which bet."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockmark.compiled import inline, kernel, tight_loop
from blockmark.text.plain import BLANK

BLOCK = 31
# A run has at most this many blocks, and no keyed number is used twice within that distance.
REACH = 16
# A token's numbers depend on its context, and on how many of this many earlier tokens had the same one.
MEMORY = 248
# After this many tokens in a row that add nothing to the context, it starts afresh. So it has a longest history.
LONGEST_IDLE = 8
# Whether the text has had the context that a token leads to, or that same token after the same context.
NEW, OUTCOME_SEEN, STEP_SEEN = range(3)
# An opening leaves more to chance in this many first tokens, which gives texts of one prompt their variety.
EARLY_TOKENS = 5
# Pieces that share one of this many slots pass for each other in a bet.
_PIECE_SLOTS = 1024

ENTRY = np.dtype([("tail", "u8"), ("piece", "u4"), ("stake", "i2"), ("next_stake", "i1"), ("shift", "u1")])
"""What a token does. It moves the context down by `shift` bits, and puts `tail` on top. It has the numbers of `piece`.
Its bet is its `stake`, plus the `next_stake` of the token before, plus those of the lexicon."""

_NO_CONTEXT = np.uint64(0xFFFF_FFFF_FFFF_FFFF)


class Lexicon(NamedTuple):
    """How one format reads one tokenizer's tokens."""

    entries: NDArray[Any]
    """An ENTRY for each token. The last stands for all later tokens, and for the start of a text."""
    context_mask: np.uint64
    novelty_stakes: tuple[int, int, int]
    known_stake: int
    """What a bet gains if the text seems to have had its piece."""
    early_stake: int
    """What it gains among a text's first EARLY_TOKENS."""
    last_bet: int
    context_tokens: int
    """The most tokens that a context depends on."""


def history_of(lexicon: Lexicon) -> int:
    """Whether and how a token is scored depends on this many before it."""
    return REACH * BLOCK + MEMORY + lexicon.context_tokens


@inline
def _entry_of(entries: Any, token: int) -> Any:
    return entries[np.uint64(min(token, len(entries) - 1))]


@inline
def _following(context: Any, idle: int, entry: Any, mask: Any) -> Any:
    """Returns the context after a token, and the tokens in a row that have added nothing to it."""
    if entry.shift:
        # In two steps, since a shift by 64 is undefined.
        return ((context >> np.uint64(entry.shift - 1) >> np.uint64(1)) | entry.tail) & mask, 0
    return (context if idle + 1 < LONGEST_IDLE else _NO_CONTEXT & mask), idle + 1


@tight_loop
def next_context(tokens: Any, entries: Any, mask: Any, contexts: Any) -> Any:
    """Returns the context of the token that follows these, and its count. `contexts` is room for one of each token."""
    context, idle, first, counted = _NO_CONTEXT & mask, 0, len(tokens) - MEMORY, np.uint64(0)
    for index in range(len(tokens)):
        entry = _entry_of(entries, tokens[np.uint64(index)])
        contexts[counted] = context
        counted += np.uint64(index >= first and entry.piece != BLANK)
        context, idle = _following(context, idle, entry, mask)
    count = 0
    for index in range(counted):
        count += contexts[index] == context
    return context, count


@kernel
def scored_tokens(tokens: Any, bounds: Any, lexicon: Any, first: int, start: int) -> Any:
    """Returns the scored tokens of some texts: their AES inputs, places and bets, and the texts' bounds.

    An input is the context, and then the piece with 256 times the context's count above it. Each text begins at place
    `first`, which is 0 or at least the lexicon's history before `start`, where scoring begins.
    """
    room = len(tokens)
    inputs, places = np.empty((room, 2), np.uint64), np.empty(room, np.int64)
    bets, counts = np.empty(room, np.uint16), np.zeros_like(bounds)
    contexts, links = np.empty(room, np.uint64), np.empty((3, room), np.int64)
    for text in range(len(bounds) - 1):
        at, own = counts[text], tokens[bounds[text] : bounds[text + 1]]
        size = 64
        while size < 4 * len(own):
            size *= 2
        tables = np.full(size, -1, np.int32), np.full(_PIECE_SLOTS, -1, np.int32)
        scored = inputs[at:], places[at:], bets[at:]
        counts[text + 1] = at + _fill(own, lexicon, first, start, tables, contexts, links, scored)
    used = counts[-1]
    return inputs[:used], places[:used], bets[:used], counts


@inline
def _slot_of(context: Any, latest: Any, contexts: Any) -> Any:
    """Returns the place in the hash table `latest` for the last token that had this context."""
    last = np.uint64(len(latest) - 1)
    slot = ((context ^ (context >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)) & last
    while latest[slot] >= 0 and contexts[np.uint32(latest[slot])] != context:
        slot = (slot + np.uint64(1)) & last
    return slot


@tight_loop
def _fill(
    tokens: Any, lexicon: Any, first: int, start: int, tables: Any, contexts: Any, links: Any, scored: Any
) -> int:
    """Writes one text's scored tokens, and returns their number. `tables` find the last of a context or piece."""
    (latest, last_met), (inputs, places, bets) = tables, scored
    entries, mask, novelty_stakes, known_stake, early_stake, last_bet, _ = lexicon
    # For each token: the last one before it that had the same context, the count of those, and its piece.
    earlier, repeats, pieces = links[0], links[1], links[2]
    context, idle, stake, count = _NO_CONTEXT & mask, 0, entries[-1].next_stake, 0
    slot = _slot_of(context, latest, contexts)
    for index in range(len(tokens)):
        entry = _entry_of(entries, tokens[index])
        piece = entry.piece
        if piece == BLANK:
            context, idle = _following(context, idle, entry, mask)
            slot = _slot_of(context, latest, contexts)
            continue
        earlier[index], contexts[index], pieces[index], latest[slot] = latest[slot], context, piece, index
        seen, repeat = earlier[index], 0
        while seen >= max(index - MEMORY, 0):
            repeat, seen = repeat + 1, earlier[seen]
        context, idle = _following(context, idle, entry, mask)
        slot = _slot_of(context, latest, contexts)
        reach, seen, repeats[index] = max(index - REACH * BLOCK, 0), earlier[index], repeat
        novelty, used = OUTCOME_SEEN if latest[slot] > reach else NEW, False
        while seen >= reach and not used:
            novelty = STEP_SEEN if pieces[seen] == piece else novelty
            used, seen = repeats[seen] == repeat, earlier[seen]  # a text marks each context once
        if not used and first + index >= start:
            at = np.uint64(count)
            inputs[at, 0], inputs[at, 1] = contexts[index], np.uint64(piece) | np.uint64(256 * repeat << 32)
            known, early = last_met[piece % _PIECE_SLOTS] >= reach, index < EARLY_TOKENS
            bet = entry.stake + stake + novelty_stakes[novelty] + known * known_stake + early * early_stake
            bets[at], places[at] = min(max(bet, 0), last_bet), first + index
            count += 1
        stake, last_met[piece % _PIECE_SLOTS] = entry.next_stake, index
    return count
