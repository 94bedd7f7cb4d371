"""The topic of notices, which every processor reads whole: erasures, and how many partitions each source has had."""

import bisect
import contextlib
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from blockmark_stream.broker.connection import Broker
from blockmark_stream.broker.producer import Producer
from blockmark_stream.broker.reading import follow
from blockmark_stream.broker.topics import Topic, changelog_of, check_group, describe, ensure_topics
from blockmark_stream.records.events import Deletion
from blockmark_stream.records.subjects import Subject
from blockmark_stream.step.erasures import Erasures


class _Value(msgspec.Struct):
    time: float | None = None
    """That of an erasure, unless it is the record's own."""


class Notices:
    def __init__(self) -> None:
        self.erasures = Erasures()
        self.next_offset = 0
        self._deletions: list[tuple[int, Deletion]] = []
        self._counts: set[bytes] = set()

    def read(self, record: Any) -> None:
        """Passes over anything that is not ours."""
        if record.partition == 0:  # erasures go there, however many the topic has been given
            self.next_offset = record.offset + 1
        kind, _, name = (record.key or b"").partition(b"/")
        with contextlib.suppress(ValueError, TypeError):
            stamp = msgspec.json.decode(record.value, type=_Value).time or record.timestamp / 1000
            if kind == b"partitions":
                self._counts.add(record.key)
            elif kind in (b"post", b"author"):
                subject = Subject("post" if kind == b"post" else "author", name.decode())
                self.erasures.add(subject, stamp)
                self._deletions.append((record.offset, Deletion(subject, stamp, is_notice=True)))

    def deletions_from(self, offset: int) -> list[Deletion]:
        first = bisect.bisect_left(self._deletions, offset, key=operator.itemgetter(0))
        return [deletion for _, deletion in self._deletions[first:]]

    def counts(self, group: str, topic: Topic) -> list[int]:
        prefix = _count_key(group, topic, "")
        return sorted(int(key.removeprefix(prefix)) for key in self._counts if key.startswith(prefix))


def erasure_record(subject: Subject, stamp: float | None = None) -> tuple[bytes, bytes]:
    """Returns its key and its value."""
    return f"{subject.kind}/{subject.name}".encode(), msgspec.json.encode(_Value(stamp))


def _count_key(group: str, topic: Topic, count: int | str) -> bytes:
    return f"partitions/{group}/{topic.name}/{topic.id}/{count}".encode()


class Source(NamedTuple):
    topic: Topic
    changelog: Topic
    counts: list[int]
    """The numbers of partitions that the group has known it to have, from the first to today's."""


class Layout(NamedTuple):
    sources: dict[str, Source]
    notices: Notices
    widened: list[str]
    """The sources of events that have gained partitions, and so have a topic of moved pieces."""


def prepare(broker: Broker, group: str, sources: Sequence[str], partitions: int) -> Layout:
    """Creates the topics that a group needs, and reads the notices so far."""
    changelogs = {name: changelog_of(broker, group, name) for name in sources}
    before = describe(broker, list(changelogs.values()))
    kinds = ["updates", "alerts", "rejected", "notices"]
    ensure_topics(broker, kinds, partitions=partitions, sources=sources, group=group)
    check_group(broker, group)
    notices = Notices()
    for records in follow(broker, broker.topic("notices"), to_end=True):
        for record in records:
            notices.read(record)
    topics, counts, news = describe(broker, [*sources, *changelogs.values()]), {}, []
    for name, changelog in changelogs.items():
        known = set(notices.counts(group, topics[name]))
        # A group that 0.1.0 ran has left no notices, but its changelog shows what it had.
        seen = {topics[name].partitions, before.get(changelog, topics[name]).partitions}
        counts[name] = sorted(known | seen)
        news += [_count_key(group, topics[name], count) for count in seen - known]
    if news:
        with Producer(broker, broker.topic("notices")) as producer:
            for key in news:
                producer.send_record(b"{}", key)
    if widened := [name for name in sources if len(counts[name]) > 1 and name != broker.topic("authors")]:
        ensure_topics(broker, [], sources=sources, group=group, widened=widened)
    described = {name: Source(topics[name], topics[changelogs[name]], counts[name]) for name in sources}
    return Layout(described, notices, widened)
