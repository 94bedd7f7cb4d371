"""Finished posts that may get one more update. They are states like any other, so they outlast a restart.

A *doubt* waits for its second look. A *claim* is a flagged post whose receipt may still be on its way.
"""

import msgspec

from blockmark import Result
from blockmark_stream.records.events import Event
from blockmark_stream.records.subjects import Subject
from blockmark_stream.records.updates import Alert, FollowUpKind, Source, Update, stable_id
from blockmark_stream.step.formats import FollowUp
from blockmark_stream.step.output import Output
from blockmark_stream.step.states import States
from blockmark_stream.step.table import Table

# The seconds before each further look-up of a claim. Only those that the ledger answers count.
_WAITS = (1, 2, 4, 8, 60, 300, 3000)
# A finding is held back for this many answers, since the right receipt may come later than its post.
_ANSWERS_BEFORE = {"altered": 3, "unconfirmed": 5}


def drop_outdated(states: States, event: Event) -> None:
    """Forgets what waits for a post that this event erases or replaces, unless the event is being replayed."""
    for table in states.follow_ups.values():
        waiting = table.get(event.name)
        if waiting and not waiting.accounts_for(event.offset) and (event.deleted or event.revision >= waiting.revision):
            table.remove(event.name)


def held_back(result: Result, traced: Result, answers: int = 0) -> Result:
    """Returns what may be said of a traced result after this many look-ups."""
    if traced.receipt is None or answers >= _ANSWERS_BEFORE.get(traced.receipt, 0):
        return traced
    by_id = None if traced.generation else traced.account
    return msgspec.structs.replace(
        traced, spans=result.spans, account=by_id, receipt="pending", changes=(), generation=None
    )


def may_change(traced: Result) -> bool:
    return traced.receipt not in (None, "confirmed")


def traced_id(update_id: str, result: Result) -> str:
    """Returns the id of an update with what the ledger has added to its result."""
    found = (result.account, result.receipt, result.changes, result.generation)
    return stable_id(update_id, result.payload, *found) if any(found) else update_id


def settle_doubt(states: States, name: str, doubt: FollowUp, results: tuple[Result, Result] | None) -> Output:
    """Takes the second look's result and that result traced, or None if the look failed."""
    output = Output()
    if not _take(states.doubts, name, doubt) or results is None:
        return output
    result, shown = results[0], held_back(*results)
    post = msgspec.structs.replace(doubt, result=result, update_id=stable_id(doubt.update_id, result))
    update = _publish(output, name, post, shown, "second_look")
    if result.verdict == "watermarked":
        head = doubt.excerpt.content
        update.source = Source(head if isinstance(head, str) else "", doubt.first_offset, doubt.offset)
        output.alerts.append(Alert(doubt.alert_id, update))
    if may_change(shown):
        states.claims.put(name, post)
    return output


def settle_claim(states: States, name: str, claim: FollowUp, traced: Result, now: float, output: Output) -> None:
    """Takes the ledger's answer at the time `now`. A new finding is published, and the post's alert with it."""
    if not _take(states.claims, name, claim):
        return
    claim = msgspec.structs.replace(claim, answers=claim.answers + 1, time=states.clock.now)
    shown = held_back(claim.result, traced, claim.answers)
    if shown.receipt != "pending" and traced_id(claim.update_id, shown) != claim.published:
        update = _publish(output, name, claim, shown, "receipt")
        update.source = Source(None, claim.first_offset, claim.offset)
        output.alerts.append(Alert(claim.alert_id, update, is_repeat=True))
    if may_change(shown) and claim.answers <= len(_WAITS):
        claim.due = now + _WAITS[claim.answers - 1]
        states.claims.put(name, claim)


def _take(table: Table[FollowUp], name: str, post: FollowUp) -> bool:
    """Removes a post from its table. It is no longer there if it was erased or edited in the meantime."""
    waiting = table.get(name)
    if waiting is None or waiting.update_id != post.update_id:
        return False
    table.remove(name)
    return True


def _publish(output: Output, name: str, post: FollowUp, result: Result, kind: FollowUpKind) -> Update:
    post.update_seq += 1
    update = Update(
        Subject("post", name),
        result,
        update_id=traced_id(post.update_id, result),
        update_seq=post.update_seq,
        revision=post.revision,
        missing_pieces=post.missing_pieces,
        incomplete=post.incomplete,
        passed={field: msgspec.Raw(value) if value else None for field, value in post.passed.items()} or None,
        follow_up=kind,
        author=post.author,
        stamp=post.stamp,
    )
    post.published = None if result.receipt == "pending" else update.update_id
    output.updates.append(update)
    return update
