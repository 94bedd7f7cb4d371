"""The topics that Blockmark needs, and their settings."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kafka import KafkaAdminClient
from kafka.errors import GroupAuthorizationFailedError, KafkaError, NoError, TopicAlreadyExistsError, for_code

from blockmark import ConfigError
from blockmark_stream.broker.connection import DEFAULT_PARTITIONS, Broker
from blockmark_stream.records.events import MAX_RECORD_BYTES

# Room for a record of the largest size, with its key and framing.
MAX_MESSAGE_BYTES = MAX_RECORD_BYTES + (1 << 16)

_DAY = 86_400_000
_INPUT = {"max.message.bytes": MAX_MESSAGE_BYTES, "message.timestamp.type": "LogAppendTime", "retention.ms": 7 * _DAY}
_SETTINGS: dict[str, Mapping[str, object]] = {
    "events": _INPUT,
    "prompts": _INPUT,
    "authors": _INPUT | {"retention.ms": _DAY},
    "updates": {"retention.ms": 7 * _DAY},
    "alerts": {"retention.ms": 90 * _DAY},
    "rejected": {"retention.ms": 14 * _DAY},
    "notices": {"cleanup.policy": "compact"},
}
# Small, young segments keep the changelog close to the size of the live state, which keeps recovery quick
# and bounds how long erased state lingers.
_CHANGELOG = {
    "cleanup.policy": "compact",
    "max.message.bytes": MAX_MESSAGE_BYTES,
    "segment.bytes": 1 << 25,
    "segment.ms": 600_000,
    "max.compaction.lag.ms": 3_600_000,
}


def changelog_of(broker: Broker, group: str, source: str) -> str:
    return broker.topic(f"state.{group}.{source}")


def moved_of(broker: Broker, group: str, source: str) -> str:
    """Names the topic that takes pieces back to their streams' partitions, once the source has gained some."""
    return broker.topic(f"moved.{group}.{source}")


class Topic(NamedTuple):
    partitions: int
    id: str
    """A topic that is deleted and created again has another."""


@dataclass(frozen=True)
class _Need:
    name: str
    partitions: int
    settings: Mapping[str, object]

    def __str__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self.settings.items())
        return f"{self.name} with {self.partitions} partitions and {settings}"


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
    Those that are `widened` also get a topic for moved pieces.
    """
    own = {broker.topic(kind): kind for kind in _SETTINGS if kind in kinds or broker.topic(kind) in sources}
    changelogs = {source: changelog_of(broker, group, source) for source in sources if group}
    companions = [(source, name, _CHANGELOG) for source, name in changelogs.items()]
    companions += [(source, moved_of(broker, group, source), _SETTINGS["authors"]) for source in widened if group]
    names = [*own, *sources, *(name for _, name, _ in companions)]
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name):
            raise ConfigError(f"{name!r} is no topic name: use up to 249 letters, digits, dots, dashes and underscores")
    with _admin(broker) as admin:
        sizes = {name: topic.partitions for name, topic in _described(admin, names).items()}
        for source in sources:
            if source not in sizes and source not in own:
                raise ConfigError(f"topic {source} does not exist, or this user may not read it")
        source_sizes = {source: sizes.get(source, partitions) for source in sources}
        needs = [
            _Need(name, 1 if kind == "notices" else partitions, _SETTINGS[kind])
            for name, kind in own.items()
            if name not in sizes
        ]
        for source, name, settings in companions:
            # State follows its partition, so the two topics must have equally many.
            if sizes.get(name, 0) > source_sizes[source]:
                raise ConfigError(f"{name} has more partitions than {source}; delete it, or use another --group")
            if sizes.get(name) != source_sizes[source]:
                needs.append(_Need(name, source_sizes[source], settings))
        refused = [f"\n  {need} ({cause})" for need in needs if (cause := _provide(admin, need, need.name in sizes))]
        if refused:
            raise ConfigError(f"these topics are needed and could not be created; ask for them:{''.join(refused)}")
    return source_sizes


def describe(broker: Broker, names: Sequence[str]) -> dict[str, Topic]:
    """Leaves out those that do not exist."""
    with _admin(broker) as admin:
        return _described(admin, names)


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
        topic["name"]: Topic(len(topic["partitions"]), str(topic.get("topic_id")))
        for topic in described
        if topic["partitions"]
    }


def _provide(admin: Any, need: _Need, exists: bool) -> str | None:
    """Creates or widens a topic, with the cluster's own replication factor. Returns why it could not."""
    if exists:
        results = admin.create_partitions({need.name: need.partitions}, raise_errors=False).results
        error = for_code(results[0].error_code)
    else:
        settings = {name: str(value) for name, value in need.settings.items()}
        request = {need.name: {"num_partitions": need.partitions, "configs": settings}}
        error = for_code(admin.create_topics(request, raise_errors=False)["topics"][0]["error_code"])
    if error not in (NoError, TopicAlreadyExistsError):
        return str(error.message)
    admin.wait_for_topics([need.name])
    return None
