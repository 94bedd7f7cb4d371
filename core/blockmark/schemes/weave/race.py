"""Chooses among a token's draws by the Gumbel-max rule: of pieces drawn w times with numbers u, the largest log(u) / w.

The kernels take a batch of rows. docs/statistics.md shows why each token keeps its chance.
"""

from typing import Any

import numpy as np

from blockmark.compiled import inline, kernel
from blockmark.schemes.base import DRAW_BITS
from blockmark.schemes.weave.contexts import EARLY_TOKENS
from blockmark.text.plain import BLANK

# The mark chooses among this many fresh draws from the model, so that one prompt does not give one text.
DRAWS = 512
# Among a text's first tokens, chance alone chooses between pieces with this share of the draws. Such a choice would
# show little of the mark, and two texts that have parted stay apart.
LIKELY = 0.1
_SLOTS = 4 * DRAWS
# The first draws, from which the most common token is guessed.
_GLANCE = 8

TEAM = np.dtype([("row", "i4"), ("piece", "u4"), ("token", "i4"), ("weight", "i4")])
"""The draws of one row that have one piece. They run as one, for the token that came first."""


@inline
def _random(seed: Any, index: int) -> Any:
    """Returns 64 bits of SplitMix64's stream. It is no secret: it only makes a seed's text repeatable."""
    bits = seed + np.uint64(index + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inline
def next_seed(seed: Any) -> Any:
    """A turn uses two numbers of its stream for each draw. The one after those starts the next turn's."""
    return _random(seed, 2 * DRAWS)


@kernel
def numbers_for_draws(turns: Any) -> Any:
    """Returns (rows, DRAWS) words, each of which holds two numbers of DRAW_BITS."""
    words, one = np.empty((len(turns), DRAWS), np.uint64), (1 << DRAW_BITS) - 1
    for row in range(len(turns)):
        seed = turns[row].seed
        for index in range(DRAWS):
            words[row, index] = _random(seed, index) & np.uint64((one << 32) | one)
    return words


@kernel
def form_teams(turns: Any, unused: Any, draws: Any, pieces: Any) -> Any:
    """Returns the teams of all rows in order, and the AES input of each.

    A blank token cannot show a mark, so it wins if it is drawn first. Its row has no teams, like an unmarked one.
    """
    teams, count, last_token = np.empty(draws.size, TEAM), 0, np.uint32(len(pieces) - 1)
    # A hash table from pieces to teams. Those of earlier rows count as empty.
    slots, others = np.full(_SLOTS, -1, np.int32), np.empty(draws.shape[1] + 1, np.int32)
    their_pieces, inputs = np.empty(len(others), np.uint32), np.empty((draws.size, 2), np.uint64)
    for row in range(len(draws)):
        if not unused[row] or pieces[min(np.uint32(draws[row, 0]), last_token)] == BLANK:
            continue
        first, common = count, _common_draw(draws[row])
        distinct = _without_repeats_of(common, draws[row], others)
        # In a loop with no branch, so that the processor can wait for many of them at once.
        for at in range(np.uint64(distinct)):
            their_pieces[at] = pieces[min(np.uint32(others[at]), last_token)]
        for at in range(np.uint64(distinct)):
            token, piece = others[at], their_pieces[at]
            weight = 1 + (draws.shape[1] - distinct if token == common else 0)
            slot = np.uint32(piece * 0x9E3779B1) // np.uint32((1 << 32) // _SLOTS)
            while slots[slot] >= first and teams[np.uint32(slots[slot])].piece != piece:
                slot = np.uint32((slot + 1) % _SLOTS)
            if slots[slot] >= first:
                teams[np.uint32(slots[slot])].weight += weight
            elif piece != BLANK:
                team = teams[np.uint32(count)]
                team.row, team.piece, team.token, team.weight = row, piece, token, weight
                slots[slot], count = count, count + 1
        if turns[row].opening and turns[row].place < EARLY_TOKENS:
            _join_likely(teams[first:count])
        context, repeats = turns[row].context, turns[row].repeats << np.uint64(40)
        for index in range(np.uint64(first), np.uint64(count)):
            inputs[index, 0], inputs[index, 1] = context, teams[index].piece | repeats
    return teams[:count], inputs[:count]


@inline
def _common_draw(draws: Any) -> Any:
    """Returns the most frequent of the first few draws. A wrong guess at the most common token costs only time."""
    common, most, glance = draws[0], 0, min(_GLANCE, len(draws))
    for index in range(glance):
        count = 0
        for other in range(glance):
            count += draws[other] == draws[index]
        if count > most:
            common, most = draws[index], count
    return common


@inline
def _without_repeats_of(common: Any, draws: Any, others: Any) -> int:
    """Writes the draws to `others`, with only the first of `common`, and returns their number."""
    count, met = np.uint64(0), False
    while not met:
        others[count], met = draws[count], draws[count] == common
        count += np.uint64(1)
    # With no branch, which the processor could not predict.
    for index in range(count, np.uint64(len(draws))):
        others[count] = draws[index]
        count += np.uint64(draws[index] != common)
    return int(count)


@inline
def _join_likely(teams: Any) -> None:
    """Gives the first likely team the weight of them all. Each is first in proportion to its weight."""
    first = -1
    for index in range(len(teams)):
        if teams[index].weight >= LIKELY * DRAWS:
            if first < 0:
                first = index
            else:
                teams[first].weight, teams[index].weight = teams[first].weight + teams[index].weight, 0


@kernel
def run_races(turns: Any, teams: Any, numbers: Any, picks: Any) -> None:
    """Writes the token of each row's winning team to `picks`. `numbers` are the teams' keyed ones."""
    symbols, rows, table, opening = numbers
    row, first, best, to_beat = -1, 0, -np.inf, 0.0
    for index in range(len(teams)):
        at = np.uint64(index)
        team = teams[at]
        if team.row != row:
            row, first, best, to_beat = team.row, index, -np.inf, 0.0
        turn = turns[np.uint32(row)]
        keyed = opening[at] if turn.opening else table[np.uint64(rows[at] + turn.symbols[symbols[at]])]
        # Most teams have one draw and no hope, and can do without a logarithm.
        if team.weight == 0 or (team.weight == 1 and keyed + 1 < to_beat):
            continue
        # The key gives a number's first byte. Fresh randomness below it makes it exactly uniform.
        fresh = (_random(turn.seed, DRAWS + index - first) >> np.uint64(11)) / 2.0**53
        score = np.log((keyed + 1 - fresh) / 256) / team.weight
        if score > best:
            best, to_beat, picks[row] = score, 256 * np.exp(score), team.token
