"""The topics that Blockmark needs, and their settings."""

import contextlib
import dataclasses
import functools
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kafka import KafkaAdminClient
from kafka.admin import ConfigResource
from kafka.errors import GroupAuthorizationFailedError, IncompatibleBrokerVersion, KafkaError

from blockmark import ConfigError
from blockmark_stream.broker.connection import DEFAULT_PARTITIONS, Broker
from blockmark_stream.broker.topic_creation import Need, Wish, create, widen
from blockmark_stream.records.events import MAX_RECORD_BYTES

# Room for a record's key, and for its batch's header.
_FRAMING_BYTES = 1 << 16
MAX_MESSAGE_BYTES = MAX_RECORD_BYTES + _FRAMING_BYTES
_USUAL_MESSAGE_BYTES = 1 << 20

_HOUR = 3_600_000
_DAY = 24 * _HOUR

_log = logging.getLogger(__name__)


def _retention(days: int) -> Wish:
    return Wish("retention.ms", [days * _DAY], "records may be deleted sooner, or kept for longer")


# Several managed services stop at 8 MiB.
_LARGE_RECORDS = Wish("max.message.bytes", [MAX_MESSAGE_BYTES, 8 << 20], "a larger record cannot be written")
_BROKERS_TIME = Wish("message.timestamp.type", ["LogAppendTime"], "producers' clocks decide when a stream is idle")
_WISHES = {
    "events": [_LARGE_RECORDS, _BROKERS_TIME, _retention(7)],
    "prompts": [_LARGE_RECORDS, _BROKERS_TIME, _retention(7)],
    "authors": [_LARGE_RECORDS, _BROKERS_TIME, _retention(1)],
    # The broker compresses these, because some refuse what a producer has compressed.
    "updates": [_retention(7), Wish("compression.type", ["lz4"], "updates may take more disk space")],
    "alerts": [_retention(90)],
    "rejected": [_retention(14)],
    "notices": [dataclasses.replace(_BROKERS_TIME, cost="processors' clocks decide which events an erasure covers")],
}
# Young segments keep the changelog close to the size of the live state, which keeps recovery quick
# and bounds how long erased state lingers.
_CHANGELOG_WISHES = [
    _LARGE_RECORDS,
    Wish("segment.ms", [600_000, 4 * _HOUR], "compaction starts later, and recovery reads more"),
    Wish("max.compaction.lag.ms", [_HOUR, 6 * _HOUR, 7 * _DAY], "erased state stays on the broker for longer"),
]


def changelog_of(broker: Broker, group: str, source: str) -> str:
    return broker.topic(f"state.{group}.{source}")


def moved_of(broker: Broker, group: str, source: str) -> str:
    """Names the topic that takes pieces back to their streams' partitions, once the source has gained some."""
    return broker.topic(f"moved.{group}.{source}")


class Topic(NamedTuple):
    name: str
    partitions: int
    id: str
    """A topic that is deleted and created again has another."""
    largest_record: int = _USUAL_MESSAGE_BYTES - _FRAMING_BYTES


def ensure_topics(
    broker: Broker,
    kinds: Sequence[str],
    *,
    partitions: int = DEFAULT_PARTITIONS,
    sources: Sequence[str] = (),
    group: str | None = None,
    widened: Sequence[str] = (),
) -> dict[str, int]:
    """Creates what is missing of our own `kinds` of topic and of the `group`'s changelogs.

    `sources` are read, and never created unless they are our own. Returns their partition counts.
    Those that are `widened` also get a topic for moved pieces. Raises ConfigError if a topic cannot be created, or
    if a changelog or the topic of notices is not compacted.
    """
    own = {broker.topic(kind): kind for kind in _WISHES if kind in kinds or broker.topic(kind) in sources}
    changelogs = {changelog_of(broker, group, source): source for source in sources if group}
    moved = {moved_of(broker, group, source): source for source in widened if group}
    names = [*own, *sources, *changelogs, *moved]
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name):
            raise ConfigError(f"{name!r} is no topic name: use up to 249 letters, digits, dots, dashes and underscores")
    with _admin(broker) as admin:
        sizes = {name: topic.partitions for name, topic in _described(admin, names).items()}
        for source in sources:
            if source not in sizes and source not in own:
                raise ConfigError(f"topic {source} does not exist, or this user may not read it")
        source_sizes = {source: sizes.get(source, partitions) for source in sources}
        # State follows its partition, so the two topics must have equally many.
        for name, source in (changelogs | moved).items():
            if sizes.get(name, 0) > source_sizes[source]:
                raise ConfigError(f"{name} has more partitions than {source}; delete it, or use another --group")
        needs = []
        for name, kind in own.items():
            size = sizes.get(name, 1 if kind == "notices" else partitions)
            needs.append(Need(name, size, _WISHES[kind], compacted=kind == "notices"))
        for name, source in changelogs.items():
            needs.append(Need(name, source_sizes[source], _CHANGELOG_WISHES, compacted=True))
        for name, source in moved.items():
            needs.append(Need(name, source_sizes[source], _WISHES["authors"]))
        _provide(admin, needs, sizes)
        for need in needs:
            if need.compacted:
                _check_compacted(admin, need.name, is_new=need.name not in sizes)
    return source_sizes


def describe(broker: Broker, names: Sequence[str]) -> dict[str, Topic]:
    """Leaves out those that do not exist. One whose settings cannot be read is taken to have Kafka's usual limit."""
    with _admin(broker) as admin:
        topics = _described(admin, names)
        for name, topic in topics.items():
            if limit := _setting_of(admin, name, "max.message.bytes"):
                topics[name] = topic._replace(largest_record=min(int(limit), MAX_MESSAGE_BYTES) - _FRAMING_BYTES)
        return topics


def check_group(broker: Broker, group: str) -> None:
    """Consumers that may not join their group only retry in silence."""
    with _admin(broker) as admin:
        try:
            admin.list_group_offsets(group)
        except GroupAuthorizationFailedError:
            raise ConfigError(f"this user may not join the consumer group {group}; name another with --group") from None
        except KafkaError:
            pass  # a new cluster has no coordinator until the first consumer asks for one


@contextlib.contextmanager
def _admin(broker: Broker) -> Iterator[Any]:
    with contextlib.closing(broker.connect(KafkaAdminClient)) as admin, broker.explaining("manage topics on"):
        yield admin


def _described(admin: Any, names: Sequence[str]) -> dict[str, Topic]:
    described = admin.describe_topics(sorted(set(names)))
    return {
        topic["name"]: Topic(topic["name"], len(topic["partitions"]), str(topic.get("topic_id")))
        for topic in described
        if topic["partitions"]
    }


def _provide(admin: Any, needs: Sequence[Need], sizes: dict[str, int]) -> None:
    refused = []
    for need in needs:
        if sizes.get(need.name) != need.partitions:
            provide = widen if need.name in sizes else create
            if reason := provide(admin, need):
                refused.append(f"\n  {need} ({reason})")
    if refused:
        raise ConfigError(f"these topics are needed and could not be created; ask for them:{''.join(refused)}")


def _setting_of(admin: Any, topic: str, name: str) -> str | None:
    try:
        described = admin.describe_configs([ConfigResource("topic", topic, [name])], config_filter="all")
        return str(described["topic"][topic][name]["value"])
    except KeyError, IncompatibleBrokerVersion:  # kafka-python turns a refusal into a topic with no settings
        return None


def _check_compacted(admin: Any, name: str, *, is_new: bool) -> None:
    """A new topic is checked too, since a service may ignore what it was asked for."""
    if (policy := _setting_of(admin, name, "cleanup.policy")) is None:
        if not is_new:
            _warn_unchecked(name)
        return
    if policy != "compact":
        raise ConfigError(
            f"{name} has cleanup.policy={policy}, so the broker may delete records that are still needed. "
            f"Set it to compact alone: kafka-configs.sh --bootstrap-server HOST:PORT --alter --topic {name} "
            "--add-config cleanup.policy=compact. Where that cannot be changed, create the topic again"
        )


@functools.cache  # once for each topic
def _warn_unchecked(name: str) -> None:
    _log.warning("cannot check that %s has cleanup.policy=compact: this user may not describe its settings", name)
