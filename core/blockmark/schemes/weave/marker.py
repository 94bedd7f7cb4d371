"""Draws each token by the Gumbel-max rule: of pieces with weights w and keyed numbers u, the largest log(u) / w."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockmark.compiled import kernel
from blockmark.schemes.base import Turn
from blockmark.schemes.weave import last_look
from blockmark.schemes.weave.contexts import BLOCK, EARLY_TOKENS, MEMORY, next_context
from blockmark.schemes.weave.opening import follow_opening
from blockmark.schemes.weave.pattern import Pattern
from blockmark.text.plain import BLANK

# The mark chooses among this many fresh draws from the model, so that one prompt does not give one text.
DRAWS = 512
# Among a text's first tokens, chance alone chooses between those that are this likely. Such a choice would show little
# of the mark, and two texts that have parted stay apart.
LIKELY = 0.1


class WeaveMarker:
    """`opening` is the p-value that ends a text's opening, if the pattern has one."""

    def __init__(self, pattern: Pattern, *, opening: float) -> None:
        self._pattern = pattern
        self._terms, self._pieces = pattern.terms(), np.ascontiguousarray(pattern.lexicon.entries["piece"])
        self._goal = 1 / opening
        self._symbols = functools.lru_cache(4096)(lambda payload: pattern.code.symbols_of([payload])[0])

    def first_turn(self, rng: np.random.Generator) -> Turn:
        salt = int(rng.integers(len(self._pattern.code.masks)))
        return self.next_turn(Turn((), 0, salt, opening=self._pattern.has_opening), [])

    def next_turn(self, turn: Turn, text: Sequence[int]) -> Turn:
        lexicon = self._pattern.lexicon
        recent = np.array(text[-MEMORY - lexicon.context_tokens :], np.uint32)
        context = next_context(recent, lexicon.entries, lexicon.context_mask)
        # An opening that is still too weak by then would stay so.
        opening = turn.opening and len(text) < last_look.LONGEST and self._evidence_of(text) < self._goal
        return Turn(context, len(text), turn.salt, opening)

    def _evidence_of(self, text: Sequence[int]) -> float:
        """Returns what a detector makes of the opening so far."""
        keyed, _ = self._pattern.keyed(np.array(text, np.uint32), np.array([0, len(text)]))
        blocks = follow_opening(keyed, self._terms, 0, len(text) // BLOCK + 1)
        return self._terms.opening_share * float(blocks["weight"].max())

    def carries(self, token: int) -> bool:
        return bool(self._pieces[min(token, len(self._pieces) - 1)] != BLANK)

    def pick(
        self, payload: int, turn: Turn, tokens: NDArray[np.intp], chances: NDArray[np.float64], rng: np.random.Generator
    ) -> int:
        if turn.opening and turn.place < EARLY_TOKENS:
            chances = _with_one_likely(chances, rng)
        counts = rng.multinomial(DRAWS, chances)
        drawn = np.flatnonzero(counts)
        pieces, (recent, repeats) = self._pieces.take(tokens[drawn], mode="clip"), turn.context
        inputs = np.empty((len(drawn), 2), np.uint64)
        inputs[:, 0], inputs[:, 1] = recent, pieces | np.uint64(256 * repeats << 32)
        numbers = self._pattern.numbers(inputs)
        if turn.opening:
            keyed = numbers.opening
        else:
            symbols = self._symbols(payload) ^ self._pattern.code.masks[turn.salt]
            keyed = numbers.table[numbers.rows + symbols[numbers.symbols]]
        return int(tokens[drawn[_race(pieces, counts[drawn], keyed, rng.random(len(drawn) + 2))]])


def _with_one_likely(chances: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.float64]:
    """Gives one of the likely tokens the chances of them all. On average, each keeps its own."""
    likely = np.flatnonzero(chances >= LIKELY)
    if len(likely) < 2:
        return chances
    together, changed = chances[likely].sum(), chances.copy()
    changed[likely] = 0
    changed[rng.choice(likely, p=chances[likely] / together)] = min(together, 1.0)
    return changed


@kernel
def _race(pieces: Any, counts: Any, keyed: Any, fresh: Any) -> int:
    """Returns the winner among some tokens, each of which was drawn `count` times. `fresh` has uniform numbers.

    Tokens with one piece run as one. A blank token cannot show a mark, so it wins by a fair draw before the race.
    """
    lucky = np.searchsorted(counts.cumsum(), fresh[-2] * counts.sum(), side="right")
    if pieces[lucky] == BLANK:
        return int(lucky)
    order, best, team = np.argsort(pieces, kind="mergesort"), -np.inf, (0, 0)
    start = 0
    while start < len(order) and pieces[order[start]] != BLANK:
        end, weight = start, 0
        while end < len(order) and pieces[order[end]] == pieces[order[start]]:
            end, weight = end + 1, weight + counts[order[end]]
        # The key gives a number's first byte. Fresh randomness below it makes it exactly uniform.
        score = np.log((keyed[order[start]] + (1 - fresh[order[start]])) / 256) / weight
        if score > best:
            best, team = score, (start, end)
        start = end
    members = order[team[0] : team[1]]
    totals = counts[members].cumsum()
    return int(members[np.searchsorted(totals, fresh[-1] * totals[-1], side="right")])
