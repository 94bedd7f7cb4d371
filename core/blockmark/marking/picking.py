"""Follows generations under a marker that picks, a whole batch at a time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from blockmark.marking.endings import Ending
from blockmark.marking.history import History
from blockmark.schemes.base import CONTEXT_LENGTH, SamplingMarker, Turn

if TYPE_CHECKING:
    from blockmark.marking.recent import RecentTexts


class Turns(History):
    """Holds what follows from the first `done` tokens. To go back before those, it starts again."""

    def __init__(self, first: Turn, no_text: bytes) -> None:
        super().__init__()
        self._start = first, no_text
        self._start_again()

    def _start_again(self) -> None:
        self.done = 0
        self.turn, self.text = self._start
        self.ending: Ending | None = Ending()
        self.used_contexts: set[bytes] = set()
        self.unused = True
        """Whether no earlier token has used the turn's context."""

    def _forget_beyond(self, count: int) -> None:
        if count < self.done:
            self._start_again()


def catch_up(histories: Sequence[Turns], marker: SamplingMarker, texts: RecentTexts) -> None:
    """Gives each history the turn of its next token."""
    carries = marker.carries
    while histories := [history for history in histories if history.done < len(history.written)]:
        tokens = [history.written[history.done] for history in histories]
        endings = [history.ending for history in histories]
        recent = texts.advance([history.text for history in histories], endings, tokens)
        # A record starts with its tokens. Numba would compile again for fields, which have gaps between them.
        rows = recent.view(np.uint32).reshape(len(recent), -1)
        kept, lengths = recent["kept"].copy(), recent["length"].copy()
        turns = marker.next_turns([history.turn for history in histories], rows, kept, lengths)
        records = recent.view(f"V{recent.itemsize}").tolist()
        for history, token, turn, text, ending in zip(histories, tokens, turns, records, endings, strict=True):
            if carries(token):
                history.used_contexts.add(history.turn[:CONTEXT_LENGTH])
            history.unused = turn[:CONTEXT_LENGTH] not in history.used_contexts
            history.turn, history.text, history.ending = turn, text, ending
            history.done += 1
