"""Finds candidate payloads by decoding, for codes with too many to try each.

Without mask and pad, all blocks of a marked text spell one codeword. So a block agrees with its neighbours at the
right alignment, and only such alignments are decoded. The choice costs no alpha: the lattice charges each candidate
its share of all payloads, and leaves the others out.
"""

import functools
from typing import Any

import numpy as np

from blockmark.codes import decoder_for
from blockmark.compiled import kernel
from blockmark.schemes.block.schedule import BlockSchedule
from blockmark.schemes.lattice import Symbols

# In standard deviations. Most marks start with the text, and that alignment is one guess instead of 250.
_AGREEMENT, _AGREEMENT_AT_START = 4.5, 2.5


class CodewordFinder:
    def __init__(self, schedule: BlockSchedule) -> None:
        self._schedule = schedule
        decode = decoder_for(schedule.code)
        # A stream meets the same words again at each block.
        self._decode = functools.lru_cache(4096)(
            lambda votes: decode(np.frombuffer(votes, np.int64).reshape(schedule.block_length, -1))
        )

    def __call__(self, sides: Symbols) -> list[int]:
        """The list for a longer segment starts with the list for any whole number of its blocks."""
        schedule, size = self._schedule, self._schedule.block_length
        words: dict[int, Symbols] = {}
        for count, shift in _agreeing(sides, schedule.offsets, schedule.alphabet):
            places = (np.arange(count) + shift) % schedule.length
            cells = places % size * schedule.alphabet + (
                sides[np.arange(count), places // size] ^ schedule.offsets[places]
            )
            for some in (cells, *(cells[at : at + size] for at in range(-shift % size, count - size + 1, size))):
                votes = np.bincount(some, minlength=size * schedule.alphabet).astype(np.int64)
                word = votes.reshape(size, -1).argmax(axis=1)
                if all((word != known).sum() > schedule.radius for known in words.values()):
                    message = self._decode(votes.tobytes())
                    if message is not None:
                        words[message] = schedule.code.encode([message])[0]
        return schedule.permutation.backward(list(words))


@kernel
def _agreeing(sides: Any, offsets: Any, alphabet: int) -> Any:
    """After each block and the last token: (tokens so far, shift) for the alignments at which blocks agree."""
    length, size = len(offsets), len(offsets) // sides.shape[1]
    votes, agreements = np.zeros((size, alphabet, length), np.uint8), np.zeros(length)
    pairs, found = 0, []
    for token in range(len(sides)):
        pairs += token // size
        for block in range(sides.shape[1]):
            for place in range(size):
                position = block * size + place
                shift, symbol = position - token + length * (position < token), sides[token, block] ^ offsets[position]
                agreements[shift] += votes[place, symbol, shift]
                votes[place, symbol, shift] += 1
        if pairs and (token % size == size - 1 or token == len(sides) - 1):
            deviation, best = np.sqrt(pairs * (alphabet - 1)) / alphabet, int(np.argmax(agreements))
            if agreements[0] > pairs / alphabet + _AGREEMENT_AT_START * deviation:
                found.append((token + 1, 0))
            if best and agreements[best] > pairs / alphabet + _AGREEMENT * deviation:
                found.append((token + 1, best))
    return found
