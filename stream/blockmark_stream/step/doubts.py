"""Finished posts that the first look left in doubt. They are states like any other, so they outlast a restart."""

import msgspec

from blockmark import Result
from blockmark_stream.records.events import Event
from blockmark_stream.records.subjects import Subject
from blockmark_stream.records.updates import Alert, Source, Update, stable_id
from blockmark_stream.step.formats import Doubt
from blockmark_stream.step.output import Output
from blockmark_stream.step.states import States


def drop_outdated(states: States, event: Event) -> None:
    """Forgets the doubt about a post that this event erases or replaces, unless the event is being replayed."""
    doubt = states.doubts.get(event.name)
    if doubt and not doubt.accounts_for(event.offset) and (event.deleted or event.revision >= doubt.revision):
        states.doubts.remove(event.name)


def settle(states: States, name: str, doubt: Doubt, result: Result | None) -> Output:
    """Returns the update that follows a post's final one, and any alert. `result` is None if the look failed.

    The post may have been erased or edited during the second look, and then there is neither.
    """
    output = Output()
    waiting = states.doubts.get(name)
    if waiting is None or waiting.update_id != doubt.update_id:
        return output
    states.doubts.remove(name)
    if result is None:
        return output
    update = Update(
        Subject("post", name),
        result,
        update_id=stable_id(doubt.update_id, result),
        update_seq=doubt.update_seq + 1,
        revision=doubt.revision,
        missing_pieces=doubt.missing_pieces,
        incomplete=doubt.incomplete,
        passed={field: msgspec.Raw(value) if value else None for field, value in doubt.passed.items()} or None,
    )
    output.updates.append(update)
    if result.verdict == "watermarked":
        update.source = Source(doubt.head if isinstance(doubt.head, str) else "", doubt.first_offset, doubt.offset)
        output.alerts.append(Alert(doubt.alert_id, update))
    return output
