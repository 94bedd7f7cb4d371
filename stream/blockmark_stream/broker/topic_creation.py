"""Creates a topic with the settings that it needs, and with as many of the helpful ones as the broker allows."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kafka.errors import InvalidPartitionsError, NoError, TopicAlreadyExistsError, for_code

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Wish:
    """A setting that Blockmark works without. Managed services refuse many."""

    name: str
    values: Sequence[int | str]
    """The best first."""
    cost: str
    """What follows if the best is refused."""


@dataclass(frozen=True)
class Need:
    name: str
    partitions: int
    wishes: Sequence[Wish] = ()
    compacted: bool = False

    @property
    def essential(self) -> dict[str, str]:
        return {"cleanup.policy": "compact"} if self.compacted else {}

    @property
    def wished(self) -> dict[str, str]:
        return {wish.name: str(wish.values[0]) for wish in self.wishes}

    def __str__(self) -> str:
        text = f"{self.name} with {self.partitions} partitions"
        if self.essential:
            text += f" and {_listed(self.essential)}"
        if self.wished:
            text += f"; if possible also {_listed(self.wished)}"
        return text


def create(admin: Any, need: Need) -> str | None:
    """Creates a topic with the cluster's own replication factor. Returns the broker's reason if it refuses."""
    if _ask(admin, need, need.essential | need.wished) is None:
        admin.wait_for_topics([need.name])
        return None
    # A refusal does not say in any fixed form which setting is at fault, so each is tried without creating anything.
    settings, warnings = need.essential, []
    for wish in need.wishes:
        value, reason = _best_value(admin, need, settings, wish)
        if value is not None:
            settings[wish.name] = value
        if reason:
            outcome = "the broker's default" if value is None else value
            refused = f"{wish.name}={wish.values[0]} for {need.name}"
            warnings.append(f"the broker refused {refused} ({reason}). It has {outcome} instead, so {wish.cost}")
    if reason := _ask(admin, need, settings):
        return reason
    for warning in warnings:
        _log.warning("%s", warning)
    admin.wait_for_topics([need.name])
    return None


def widen(admin: Any, need: Need) -> str | None:
    """Adds partitions to a topic. Returns the broker's reason if it refuses."""
    (result,) = admin.create_partitions({need.name: need.partitions}, raise_errors=False).results
    # That error means that it has as many already, because another process was quicker.
    if result.error_code != InvalidPartitionsError.errno and (
        reason := _reason(result.error_code, result.error_message)
    ):
        return reason
    admin.wait_for_topics([need.name])
    return None


def _best_value(admin: Any, need: Need, accepted: dict[str, str], wish: Wish) -> tuple[str | None, str | None]:
    """Returns the first value that the broker takes, if any, and its reason if it refused the best."""
    first_reason = None
    for value in map(str, wish.values):
        reason = _ask(admin, need, accepted | {wish.name: value}, validate_only=True)
        if reason is None:
            return value, first_reason
        first_reason = first_reason or reason
    return None, first_reason


def _ask(admin: Any, need: Need, settings: Mapping[str, str], *, validate_only: bool = False) -> str | None:
    request = {need.name: {"num_partitions": need.partitions, "configs": settings}}
    (result,) = admin.create_topics(request, validate_only=validate_only, raise_errors=False)["topics"]
    return _reason(result["error_code"], result.get("error_message"))


def _reason(code: int, message: str | None) -> str | None:
    error = for_code(code)
    if error in (NoError, TopicAlreadyExistsError):
        return None
    return f"{error.message}: {' '.join(message.split())}" if message else str(error.message)


def _listed(settings: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())
