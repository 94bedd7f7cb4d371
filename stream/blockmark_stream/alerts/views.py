"""What the routes and the page show of the stored results."""

import itertools
from typing import NamedTuple

import msgspec

from blockmark_stream.alerts.store import Row, Store
from blockmark_stream.records.subjects import Subject
from blockmark_stream.records.updates import Update, from_json

_LISTED = 12


class Point(msgspec.Struct):
    tokens: int
    p_value: float


class Listed(msgspec.Struct):
    time: float
    update: msgspec.Raw


class Latest(NamedTuple):
    update: Update
    row: Row
    history: list[Point]


def latest_of(store: Store, subject: Subject) -> Latest | None:
    """Returns a subject's latest update, with the curve that led to it. Replays and lower revisions are passed over."""
    history: dict[str, Point] = {}
    latest: tuple[Update, Row] | None = None
    for row in store.updates_of(subject):
        update = from_json(row.body)
        if not isinstance(update, Update):
            continue
        if latest:
            before = latest[0]
            if update.revision < before.revision or update.update_id in history:
                continue
            if update.revision > before.revision or (before.result.final and not update.follow_up):
                history = {}
            if update.follow_up == "receipt":
                row = row._replace(source=row.source or latest[1].source)
        history[update.update_id] = Point(update.result.tokens, update.result.p_value)
        latest = update, row
    return Latest(*latest, list(history.values())) if latest else None


def recent_updates(store: Store) -> list[Listed]:
    """Returns the latest update of each of the subjects that changed last."""
    latest: dict[Subject, Row] = {}
    for row in store.newest("updates", 20 * _LISTED):
        latest.setdefault(row.subject, row)
    shown = (row for row in latest.values() if isinstance(from_json(row.body), Update))
    return [Listed(row.time, msgspec.Raw(row.body)) for row in itertools.islice(shown, _LISTED)]


def recent_alerts(store: Store) -> list[Listed]:
    return [Listed(row.time, msgspec.Raw(row.body)) for row in store.newest("alerts", _LISTED)]
