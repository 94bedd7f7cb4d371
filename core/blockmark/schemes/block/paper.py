"""The paper's detection rule (Algorithms 2, 4 and 5), for reproduction. It is not calibrated."""

from collections.abc import Sequence

import msgspec
import numpy as np

from blockmark import bounds
from blockmark.errors import ConfigError
from blockmark.id_list import IdList
from blockmark.schemes.base import BLOCK_MAP_LENGTH, NO_TOKEN, Reading, Window, WindowScorer, add_span
from blockmark.schemes.block.schedule import BlockSchedule
from blockmark.schemes.paper_rule import PaperRule


class PaperScorer(WindowScorer):
    def __init__(self, schedule: BlockSchedule, rule: PaperRule, issued: IdList | None) -> None:
        if issued is None or len(issued) != 1:
            raise ConfigError("the paper's rule needs to know the payload; give exactly one with --payload")
        self.block_length = self.shortest = length = schedule.block_length
        self._schedule = schedule
        self._designated = schedule.wanted(list(issued)).reshape(-1, length)
        shifts = min(rule.shift_range(length), length // 2)
        self._rotations = (np.arange(length) + np.arange(-shifts, shifts + 1)[:, None]) % length
        self._chance = bounds.designated_chance(length, schedule.radius, schedule.alphabet, shifts)

    def read_windows(self, windows: Sequence[Window]) -> list[Reading]:
        return [self.read(b"", window, final=True)[0][-1] for window in windows]

    def read(self, state: bytes, window: Window, *, final: bool) -> tuple[list[Reading], bytes, int]:
        reading = msgspec.msgpack.decode(state, type=Reading) if state else Reading()
        length, total = self.block_length, window.first + len(window.tokens)
        readings = []
        for block in range(reading.blocks, total // length):
            start, end = block * length, (block + 1) * length
            tokens = window.tokens[start - window.first : end - window.first]
            place = block % self._schedule.blocks
            symbols = self._schedule.sides(tokens, NO_TOKEN)[:, place]
            # "Decodes to the designated codeword" is the same as "lies within the code's radius of it".
            distance = (symbols[self._rotations] != self._designated[place]).sum(axis=1).min()
            match = bool(distance <= self._schedule.radius)
            matched = reading.blocks_matched + match
            reading = Reading(
                tokens=end,
                # Theorem 3 assumes independent blocks and a single look.
                evidence=1 / max(bounds.false_alarm_bound(block + 1, matched / (block + 1), self._chance), 1e-260),
                blocks=block + 1,
                blocks_matched=matched,
                block_map=(reading.block_map + "01"[match])[-BLOCK_MAP_LENGTH:],
                spans=add_span(reading.spans, window.locate(start), window.locate(end)) if match else reading.spans,
            )
            readings.append(reading)
        if final:
            readings.append(msgspec.structs.replace(reading, tokens=total))
        return readings, msgspec.msgpack.encode(reading), reading.blocks * length
