"""The paper's detection rule (Algorithms 2, 4 and 5), for reproduction. It is not calibrated."""

import math

import msgspec
import numpy as np

from blockmark.errors import ConfigError
from blockmark.schemes.base import BLOCK_MAP_LENGTH, Question, Reading, Window, add_span
from blockmark.schemes.block.schedule import BLOCKS, Schedule

MAX_SHIFT = 5


def chance_of_match(length: int, radius: int, shifts: int) -> float:
    """Theorem 2: the chance that an unmarked block matches at one of `shifts` rotations."""
    ball = sum(math.comb(length, errors) for errors in range(radius + 1)) / 2**length
    return -math.expm1(shifts * math.log1p(-ball))


class PaperScorer:
    def __init__(self, schedule: Schedule, question: Question) -> None:
        if question.issued is None or len(question.issued) != 1:
            raise ConfigError("the paper's rule needs to know the payload; give exactly one with --payload")
        (payload,) = question.issued
        self.block_length = self.shortest = length = schedule.code.length
        self._splits = schedule.splits
        self._radius = schedule.code.radius
        self._designated = schedule.bits[payload].reshape(BLOCKS, length)
        self._rotations = (np.arange(length) + np.arange(-MAX_SHIFT, MAX_SHIFT + 1)[:, None]) % length
        self._chance = chance_of_match(length, self._radius, len(self._rotations))

    def read_whole(self, window: Window) -> Reading:
        return self.read(b"", window, final=True)[0][-1]

    def read(self, state: bytes, window: Window, *, final: bool) -> tuple[list[Reading], bytes, int]:
        reading = msgspec.msgpack.decode(state, type=Reading) if state else Reading()
        length, total = self.block_length, window.first + len(window.tokens)
        readings = []
        for block in range(reading.blocks, total // length):
            start, end = block * length, (block + 1) * length
            tokens = window.tokens[start - window.first : end - window.first]
            bits = self._splits.take(tokens, mode="clip") >> block % BLOCKS & 1
            # "Decodes to the designated codeword" is the same as "lies within the code's radius of it".
            distance = (bits[self._rotations] != self._designated[block % BLOCKS]).sum(axis=1).min()
            match = bool(distance <= self._radius)
            matched = reading.blocks_matched + match
            reading = Reading(
                tokens=end,
                evidence=self._surprise(matched, block + 1),
                blocks=block + 1,
                blocks_matched=matched,
                block_map=(reading.block_map + "01"[match])[-BLOCK_MAP_LENGTH:],
                spans=add_span(reading.spans, window.locate(start), window.locate(end)) if match else reading.spans,
            )
            readings.append(reading)
        if final:
            readings.append(msgspec.structs.replace(reading, tokens=total))
        return readings, msgspec.msgpack.encode(reading), reading.blocks * length

    def _surprise(self, matched: int, blocks: int) -> float:
        """The reciprocal of Theorem 3's bound, which assumes independent blocks and a single look."""
        ratio = matched / blocks
        if ratio <= self._chance:
            return 1.0
        missed = (blocks - matched) * math.log((1 - ratio) / (1 - self._chance)) if matched < blocks else 0.0
        return math.exp(min(matched * math.log(ratio / self._chance) + missed, 600))
