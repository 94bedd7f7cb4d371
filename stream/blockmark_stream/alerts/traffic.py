"""The last few minutes of final results, counted for the page's charts."""

import itertools
from collections.abc import Sequence

import msgspec

from blockmark import Result
from blockmark_stream.alerts.store import Entry
from blockmark_stream.records.updates import finals_among

BUCKET_SECONDS = 2
BUCKETS = 90
RATIO_BINS = 10


class Bucket(msgspec.Struct):
    time: int
    posts: int = 0
    flagged: int = 0
    too_short: int = 0
    flagged_ratios: list[int] = msgspec.field(default_factory=lambda: [0] * RATIO_BINS)
    other_ratios: list[int] = msgspec.field(default_factory=lambda: [0] * RATIO_BINS)


class Traffic:
    def __init__(self) -> None:
        self._buckets: dict[int, Bucket] = {}

    def add(self, entries: Sequence[Entry]) -> None:
        for when, together in itertools.groupby(entries, lambda entry: entry.time):
            finals = finals_among(entry.record for entry in together)
            self._count([update.result for update in finals if update.follow_up != "receipt"], when)

    def _count(self, finals: Sequence[Result], when: float) -> None:
        start = int(when // BUCKET_SECONDS * BUCKET_SECONDS)
        if start not in self._buckets:
            self._buckets[start] = Bucket(start)
            for old in sorted(self._buckets)[:-BUCKETS]:
                del self._buckets[old]
        bucket = self._buckets.get(start) or Bucket(start)
        # The first look has counted the post already.
        bucket.flagged += sum(result.verdict == "watermarked" for result in finals if result.second_look)
        finals = [result for result in finals if not result.second_look]
        judged = [result for result in finals if result.verdict != "too_short"]
        bucket.posts += len(finals)
        bucket.too_short += len(finals) - len(judged)
        for result in judged:
            flagged = result.verdict == "watermarked"
            bucket.flagged += flagged
            ratios = bucket.flagged_ratios if flagged else bucket.other_ratios
            ratios[min(int((result.match_ratio or 0) * RATIO_BINS), RATIO_BINS - 1)] += 1

    def recent(self, now: float) -> list[Bucket]:
        last = int(now // BUCKET_SECONDS)
        starts = (index * BUCKET_SECONDS for index in range(last - BUCKETS + 1, last + 1))
        return [self._buckets.get(start) or Bucket(start) for start in starts]
