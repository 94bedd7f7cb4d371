"""Remembers deletions, so that events which are older, and come late or again from a log, bring nothing back."""

import math
from collections import OrderedDict

from blockmark_stream.records.subjects import Subject


class Erasures:
    def __init__(self, most: float = math.inf) -> None:
        """Beyond the `most`, the first are forgotten."""
        self._most = most
        self._stamps: OrderedDict[Subject, float] = OrderedDict()
        self.latest = -math.inf
        """No later event is covered, which is quicker to check."""

    def add(self, subject: Subject, stamp: float) -> None:
        self._stamps[subject] = max(stamp, self._stamps.get(subject, stamp))
        self.latest = max(self.latest, stamp)
        if len(self._stamps) > self._most:
            self._stamps.popitem(last=False)

    def stamp_of(self, subject: Subject) -> float:
        return self._stamps.get(subject, -math.inf)

    def covers(self, stamp: float, subject: Subject, author: str | None) -> bool:
        """Tells whether an event with this timestamp came before a deletion of its subject or its author."""
        subjects = [subject] if author is None else [subject, Subject("author", author)]
        return any(stamp <= self.stamp_of(one) for one in subjects)
