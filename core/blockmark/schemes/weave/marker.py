"""Follows each text from turn to turn, and picks its tokens. Every step serves a whole batch."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockmark.compiled import kernel
from blockmark.schemes.base import Counts, Turn
from blockmark.schemes.weave import last_look, race
from blockmark.schemes.weave.contexts import BLOCK, MEMORY, next_context
from blockmark.schemes.weave.opening import follow_opening
from blockmark.schemes.weave.pattern import Pattern
from blockmark.schemes.weave.terms import Keyed, part_of
from blockmark.text.plain import BLANK
from blockmark.text.tokenizer import Tokens

_MOST_SYMBOLS = 15
# Only an id's evidence needs them, and an opening has none.
_NO_RATIOS = np.empty(0, np.float32)

TURN = np.dtype(
    [
        ("context", "u8"),
        ("repeats", "u8"),
        ("seed", "u8"),
        ("place", "i8"),
        ("next_check", "i8"),
        ("opening", "?"),
        ("symbols", "u1", (_MOST_SYMBOLS,)),
    ]
)
"""`seed` gives the turn's random numbers. The opening cannot end before place `next_check`. `symbols` are salted."""


class WeaveMarker:
    """`opening` is the p-value that ends a text's opening, if the pattern has one."""

    def __init__(self, pattern: Pattern, *, opening: float) -> None:
        self._pattern = pattern
        self._terms, self._pieces = pattern.terms(), np.ascontiguousarray(pattern.lexicon.entries["piece"])
        self._carries = (self._pieces != BLANK).tobytes()
        self._goal, self._most_nats = 1 / opening, math.log(self._terms.opening_densities.max())
        self._symbols = functools.lru_cache(4096)(lambda payload: pattern.code.symbols_of([payload])[0])

    def first_turn(self, payload: int, randomness: bytes) -> Turn:
        masks, turn = self._pattern.code.masks, np.zeros(1, TURN)
        turn["seed"], turn["opening"] = int.from_bytes(randomness[:8]), self._pattern.has_opening
        turn["symbols"][0, : masks.shape[1]] = self._symbols(payload) ^ masks[randomness[8] % len(masks)]
        no_count = np.zeros(1, np.int64)
        return self.next_turns([turn.tobytes()], np.zeros((1, 0), np.uint32), no_count, no_count)[0]

    def next_turns(self, turns: Sequence[Turn], recent: Tokens, kept: Counts, lengths: Counts) -> list[Turn]:
        following, lexicon = _as_array(turns), self._pattern.lexicon
        following["place"] = lengths
        depth = MEMORY + lexicon.context_tokens
        due, tokens, bounds = _move_on(following, recent, kept, lexicon.entries, lexicon.context_mask, depth)
        if len(due):
            inputs, places, bets, bounds = self._pattern.scored(tokens, bounds, 0, 0)
            symbols, rows, _, opening = self._pattern.numbers(inputs)
            keyed = Keyed(places, bets, symbols, rows, _NO_RATIOS, opening)
            _check_openings(following, due, keyed, bounds, self._terms, self._goal, self._most_nats)
        return following.view(f"V{TURN.itemsize}").tolist()  # type: ignore[no-any-return]

    def carries(self, token: int) -> bool:
        return bool(self._carries[token if token < len(self._carries) else -1])

    def random_numbers(self, turns: Sequence[Turn]) -> NDArray[np.int32]:
        words: NDArray[np.uint64] = race.numbers_for_draws(_as_array(turns))
        return words.view(np.int32).reshape(len(turns), race.DRAWS, 2)

    def pick(self, turns: Sequence[Turn], unused: Sequence[bool], draws: NDArray[np.int32]) -> NDArray[np.int32]:
        own, picks = _as_array(turns), draws[:, 0].copy()
        teams, inputs = race.form_teams(own, np.array(unused), draws, self._pieces)
        race.run_races(own, teams, self._pattern.numbers(inputs), picks)
        return picks


def _as_array(turns: Sequence[Turn]) -> NDArray[Any]:
    return np.frombuffer(bytearray().join(turns), TURN)


@kernel
def _move_on(turns: Any, recent: Any, kept: Any, entries: Any, mask: Any, depth: int) -> Any:
    """Gives each turn the context of its text's last `depth` tokens.

    Returns the rows whose opening may have ended, with their tokens in a row and the bounds of those.
    """
    room, due = np.empty(depth, np.uint64), np.zeros(len(turns), np.bool_)
    for row in range(len(turns)):
        turn, end = turns[row], kept[row]
        turn.context, turn.repeats = next_context(recent[row, max(end - depth, 0) : end], entries, mask, room)
        turn.seed = race.next_seed(turn.seed)
        # An opening that is still too weak by then would stay so.
        turn.opening = turn.opening and turn.place < last_look.LONGEST
        due[row] = turn.opening and turn.place >= max(turn.next_check, 1)
    rows = np.flatnonzero(due)
    tokens, bounds = np.empty(kept[rows].sum(), np.uint32), np.zeros(len(rows) + 1, np.int64)
    for text, own in enumerate(rows):
        bounds[text + 1] = bounds[text] + kept[own]
        for index in range(kept[own]):
            tokens[bounds[text] + index] = recent[own, index]
    return rows, tokens, bounds


@kernel
def _check_openings(turns: Any, rows: Any, keyed: Any, bounds: Any, terms: Any, goal: float, most_nats: float) -> None:
    """Ends each opening in which a detector would find the goal's evidence. No token adds more than `most_nats`."""
    for text, row in enumerate(rows):
        turn = turns[row]
        blocks = follow_opening(part_of(keyed, bounds[text], bounds[text + 1]), terms, 0, turn.place // BLOCK + 1)
        weight = blocks.weight.max()
        turn.opening = terms.opening_share * weight < goal
        # All paths that are yet to start weigh less than 1.
        turn.next_check = turn.place + int(np.log(goal / terms.opening_share / (weight + 1)) / most_nats)
