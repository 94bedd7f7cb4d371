"""The last few minutes of final results, counted for the page's charts."""

from collections.abc import Sequence

import msgspec

from blockmark_stream.updates import Update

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

    def add(self, finals: Sequence[Update], when: float) -> None:
        start = int(when // BUCKET_SECONDS * BUCKET_SECONDS)
        if start not in self._buckets:
            self._buckets[start] = Bucket(start)
            for old in sorted(self._buckets)[:-BUCKETS]:
                del self._buckets[old]
        bucket = self._buckets.get(start) or Bucket(start)
        judged = [update for update in finals if update.verdict != "too_short"]
        bucket.posts += len(finals)
        bucket.too_short += len(finals) - len(judged)
        for update in judged:
            flagged = update.verdict == "watermarked"
            bucket.flagged += flagged
            ratios = bucket.flagged_ratios if flagged else bucket.other_ratios
            ratios[min(int((update.match_ratio or 0) * RATIO_BINS), RATIO_BINS - 1)] += 1

    def recent(self, now: float) -> list[Bucket]:
        last = int(now // BUCKET_SECONDS)
        starts = (index * BUCKET_SECONDS for index in range(last - BUCKETS + 1, last + 1))
        return [self._buckets.get(start) or Bucket(start) for start in starts]
