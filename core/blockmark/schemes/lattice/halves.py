"""An issued list as a prior, for codes with too many payloads to follow all: half blind, and half on the list.

Each half's evidence has mean at most 1 on unmarked text, and so has their mean. The blind half is the blind check
itself, so a list at worst doubles the p-value, and cannot hide a payload that the blind check names.
"""

from collections.abc import Sequence

import msgspec

from blockmark.schemes.base import BLIND_SHARE, Question, Reading, Window, WindowScorer
from blockmark.schemes.lattice import Finder, Schedule
from blockmark.schemes.lattice.scorer import STATE_FORMAT, LatticeScorer, State
from blockmark.schemes.lattice.search import found_payloads, list_half


class HalvesScorer(WindowScorer):
    def __init__(self, schedule: Schedule, question: Question, finder: Finder) -> None:
        count, self.block_length = schedule.payload_count, schedule.block_length
        self._blind = LatticeScorer(schedule, question.threshold, found_payloads(count, finder))
        self._listed, self.shortest = None, self._blind.shortest
        if question.issued is not None:
            threshold_alone = question.threshold / (1 - BLIND_SHARE)
            self._listed = LatticeScorer(schedule, threshold_alone, list_half(count, question.issued, finder))
            self.shortest = min(self.shortest, self._listed.shortest)

    def read_windows(self, windows: Sequence[Window]) -> list[Reading]:
        listed = self._listed.read_windows(windows) if self._listed else [Reading()] * len(windows)
        return [_join(*halves) for halves in zip(self._blind.read_windows(windows), listed, strict=True)]

    def read(self, state: bytes, window: Window, *, final: bool) -> tuple[list[Reading], bytes, int]:
        known = msgspec.msgpack.decode(state, type=State) if state else State(format=STATE_FORMAT)
        if known.format < STATE_FORMAT:  # it followed the list alone
            known = State(start=known.start, reported=known.reported, format=STATE_FORMAT, listed=known)
        if self._listed:
            known.listed = known.listed or State(start=known.start, reported=known.reported)
            listed = self._listed.advance(known.listed, window, final=final, each_block=True)
        blind = self._blind.advance(known, window, final=final, each_block=True)
        if not self._listed:
            known.listed, listed = None, [Reading()] * len(blind)
        readings = [_join(*halves) for halves in zip(blind, listed, strict=True)]
        return readings, msgspec.msgpack.encode(known), self._blind.first_needed(known)


def _join(blind: Reading, listed: Reading) -> Reading:
    """Takes the spans of the stronger half, and the blind half's payload if it names one."""
    stronger = listed if listed.evidence > blind.evidence and listed.spans else blind
    named = stronger if blind.payload is None else blind
    return msgspec.structs.replace(
        stronger,
        evidence=BLIND_SHARE * blind.evidence + (1 - BLIND_SHARE) * listed.evidence,
        payload=named.payload,
        payload_confidence=named.payload_confidence,
    )
