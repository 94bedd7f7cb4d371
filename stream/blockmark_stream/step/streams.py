"""The first half of the step: whole posts and the pieces of streams in, updates and finished posts out."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from blockmark import Detector, InputError, Result
from blockmark.content import head_of, longer_head
from blockmark.excerpt import Excerpt
from blockmark_stream.records.events import AuthorPost, Deletion, Event, Passed
from blockmark_stream.records.subjects import Subject
from blockmark_stream.records.updates import IDENTIFYING_FIELDS, Alert, Erasure, Source, Update, stable_id
from blockmark_stream.step.follow_ups import drop_outdated, held_back, may_change, traced_id
from blockmark_stream.step.formats import FollowUp, StreamState
from blockmark_stream.step.ordering import Piece, checksum
from blockmark_stream.step.output import Output, TextChange, TextPiece
from blockmark_stream.step.patience import Patience
from blockmark_stream.step.states import States
from blockmark_stream.step.table import Table


class Streams:
    def __init__(
        self, detector: Detector, states: States, output: Output, passed: Sequence[str], patience: Patience | None
    ) -> None:
        self._detector, self._states, self._output, self._passed = detector, states, output, passed
        self._patience = patience

    def apply(self, event: Event, result: Result | None) -> None:
        """Applies one event. `result` is the first look at a whole post, if it has been scored already."""
        if (self._states.doubts or self._states.claims) and (event.deleted or event.seq is None):
            drop_outdated(self._states, event)
        if event.deleted:
            self._delete(event)
        elif event.seq is None:
            self._whole_post(event, result or self._detector.first_looks([event.content])[0])
        else:
            self._piece(event, event.seq)

    def close(self, name: str, state: StreamState) -> None:
        """Ends a stream that was never finished, with every piece that did arrive."""
        try:
            self._score_ready_pieces(name, state, give_up=True)
            if state.progress:
                self._advance(name, state, Piece("", final=True), incomplete=True)
        finally:
            state.progress = None
            self._store(name, state)

    def _whole_post(self, event: Event, result: Result) -> None:
        known = self._states.closed.get(event.name)
        if known and known.erased and known.accounts_for(event.offset):
            return
        content, in_doubt = checksum(event.content), self._detector.in_doubt(result)
        if in_doubt and not self._patience:
            result = self._detector.look_again(event.content, result)
        # It is numbered as if each block had had an update.
        update = self._update(event.name, result, event.revision, content, event.passed, number=result.blocks + 1)
        update.author, update.stamp = event.author, event.time
        if result.verdict == "watermarked":
            update.source = Source(event.content if isinstance(event.content, str) else "", event.offset, event.offset)
            alert_id = _alert_id(update, content)
            if self._detector.traces(result):
                self._trace(update, Excerpt.of(event.content, result), (event.offset, event.offset), alert_id)
            self._alert(Alert(alert_id, update))
        if in_doubt and self._patience:
            head = Excerpt(head_of(event.content))
            self._queue(self._states.doubts, update, head, (event.offset, event.offset), _alert_id(update, content))
        if event.author and event.content and self._detector.pools:
            post = AuthorPost(event.author, event.content, event.name, event.revision, event.time, event.offset)
            self._output.posts.append(post)
        if event.revision and (state := self._states.stream(event.name)) and event.revision > state.revision:
            self._store(event.name, StreamState(revision=event.revision, offset=max(event.offset, state.offset)))

    def _delete(self, event: Event) -> None:
        subject = Subject("author", event.author or "") if event.deletes_author else Subject("post", event.name)
        if event.deletes_author:
            self._erase_by({subject.name: event.time})
        elif state := self._states.stream(event.name):
            if state.accounts_for(event.offset):
                return
            self.erase(event.name, event.offset, state.revision)
        self._output.updates.append(Erasure(subject, event.time))
        if self._detector.pools or event.deletes_author:
            self._output.posts.append(Deletion(subject, event.time, event.offset))

    def heed(self, notices: Sequence[Deletion]) -> None:
        """Erases what is held from before these deletions."""
        stamps: dict[str, dict[str, float]] = {"post": {}, "author": {}}
        for notice in notices:
            stamps[notice.subject.kind][notice.subject.name] = notice.stamp
        self._erase_by(stamps["author"], stamps["post"])

    def _erase_by(self, authors: Mapping[str, float], posts: Mapping[str, float] = {}) -> None:
        """Takes the timestamps of some deletions, by name."""
        states = self._states
        tables: list[Table[Any]] = [states.open, *states.follow_ups.values()]
        for table in tables:
            candidates = table.items() if authors else [(name, table.get(name)) for name in posts]
            for name, state in list(candidates):
                stamp = max(posts.get(name, -1), authors.get(state.author or "", -1)) if state else -1
                if state and state.stamp <= stamp:
                    table.remove(name)
                    self._output.updates.append(Erasure(Subject("post", name), stamp))
                    if table is states.open:
                        self.erase(name, state.offset, state.revision)

    def erase(self, name: str, offset: int, revision: int = 0) -> None:
        """Only the name stays, so that neither a replay nor its further pieces bring the stream back."""
        self._store(name, StreamState(erased=True, offset=offset, revision=revision))

    def _piece(self, event: Event, seq: int) -> None:
        self._detector.check(event.content)
        state = self._states.stream(event.name)
        if state and state.accounts_for(event.offset):
            return
        if state and state.erased and seq and event.revision <= state.revision:
            self.erase(event.name, max(event.offset, state.offset), state.revision)  # for as long as it goes on
            return
        if state and not state.erased and event.revision < state.revision:
            return
        if state is None or state.erased or state.moved_to is not None or event.revision > state.revision:
            state = self._open(event)
        piece = Piece(event.content, event.final)
        if state.order.is_repeat(seq, piece):
            return
        if state.progress is None:
            raise InputError("stream_closed", f"piece {seq} is new, but the stream is closed; raise its revision")
        state.progress.expect(event.content)
        state.order.add(seq, piece)
        state.offset = max(event.offset, state.offset)
        state.author = state.author or event.author
        state.passed = _first_given(state.passed, event.passed)
        if isinstance(event.content, str):
            self._text_of(event.name).pieces.append(TextPiece(event.revision, seq, event.content))
        self._score_ready_pieces(event.name, state, give_up=False)
        self._store(event.name, state, event.offset)

    def _open(self, event: Event) -> StreamState:
        drop_outdated(self._states, event)
        self._states.keep_lists(self._detector.lists)
        self._output.texts[event.name] = TextChange(replaces=True)
        state = StreamState(revision=event.revision, progress=self._detector.open(), first_offset=event.offset)
        state.stamp = event.time
        state.excerpt = Excerpt() if self._detector.ledger else None
        return state

    def _score_ready_pieces(self, name: str, state: StreamState, *, give_up: bool) -> None:
        for piece in state.order.take(give_up=give_up):
            state.checksum = checksum(piece.content, state.checksum)
            if state.opening is None:
                state.opening = state.checksum
            if piece.content and ((state.author and self._detector.pools) or self._detector.looks > 1):
                state.head = longer_head(state.head, piece.content)
            if state.excerpt:
                state.excerpt.add(piece.content, flagged=bool(state.alerted_keys))
            self._advance(name, state, piece, incomplete=state.order.missing > 0)

    def _advance(self, name: str, state: StreamState, piece: Piece, *, incomplete: bool) -> None:
        assert state.progress is not None
        results = self._detector.advance(
            state.progress, piece.content, final=piece.final, kept_lists=self._states.lists
        )
        for result in results:
            in_doubt = state.progress.looks > 1 and self._detector.in_doubt(result)
            if in_doubt and not self._patience:
                result = self._detector.look_again(state.head, result)
            state.updates += 1
            update = self._update(
                name,
                result,
                state.revision,
                state.checksum,
                state.passed,
                number=state.updates,
                missing=state.order.missing,
                incomplete=incomplete,
            )
            update.author, update.stamp = state.author, state.stamp
            if result.key_id:
                self._flag(state, update, result.key_id)
            if in_doubt and self._patience:
                alert_id = _alert_id(update, state.opening, *state.alerted_keys)
                self._queue(
                    self._states.doubts, update, Excerpt(state.head), (state.first_offset, state.offset), alert_id
                )
        if piece.final:
            state.progress = None

    def _flag(self, state: StreamState, update: Update, key_id: str) -> None:
        """Raises a stream's alert at its first flagged update, and again if its last one settles the receipt."""
        result, offsets = update.result, (state.first_offset, state.offset)
        update.source = Source(None, *offsets)
        # An alert under a key that has been revoked since stands for nothing.
        is_first = not any(key.id in state.alerted_keys for key in self._detector.keys)
        if is_first:
            state.alerted_keys += (key_id,)
        alert_id = _alert_id(update, state.opening, *state.alerted_keys[:-1])
        if self._detector.traces(result):
            self._trace(
                update, state.excerpt.around(result) if state.excerpt and result.final else None, offsets, alert_id
            )
        if is_first or update.result.receipt not in (None, "pending"):
            self._alert(Alert(alert_id, update, is_repeat=not is_first))

    def _update(
        self,
        name: str,
        result: Result,
        revision: int,
        content_checksum: int,
        passed: Passed,
        *,
        number: int,
        missing: int = 0,
        incomplete: bool = False,
    ) -> Update:
        """Adds an update to the output. Its id covers the content, so two texts under one name never share one."""
        copied = self._copies(passed) if self._passed else []
        identifying = msgspec.structs.astuple(result)[:IDENTIFYING_FIELDS]
        update_id = stable_id(name, identifying, revision, content_checksum, missing, incomplete, copied)
        update = Update(Subject("post", name), result, update_id, number, revision, missing, incomplete)
        if copied:
            update.passed = dict(zip(self._passed, copied, strict=True))
        self._output.updates.append(update)
        return update

    def _copies(self, passed: Passed) -> list[msgspec.Raw | None]:
        if len(passed) != len(self._passed):  # the stream opened under another list of fields
            return [None] * len(self._passed)
        return [msgspec.Raw(value) if value else None for value in passed]

    def _alert(self, alert: Alert) -> None:
        # The paper's rule flags a tenth of all unmarked texts, so it must never accuse anyone.
        if not self._detector.paper:
            self._output.alerts.append(alert)

    def _trace(self, update: Update, excerpt: Excerpt | None, offsets: tuple[int, int], alert_id: str) -> None:
        """Gives a flagged update its account and receipt. In a service, a finished post may have to wait for those."""
        result, detector = update.result, self._detector
        # A stream that opened with no ledger has kept no text.
        unknown = result.final and excerpt is None
        trace = (
            functools.partial(detector.trace_pool, result)
            if unknown
            else functools.partial(detector.trace, result, excerpt)
        )
        shown = held_back(result, self._patience.spend(trace)) if self._patience else trace()
        if self._patience and excerpt and may_change(shown):
            self._queue(self._states.claims, update, excerpt, offsets, alert_id)
        update.result, update.update_id = shown, traced_id(update.update_id, shown)

    def _queue(
        self, table: Table[FollowUp], update: Update, excerpt: Excerpt, offsets: tuple[int, int], alert_id: str
    ) -> None:
        """Keeps a post for one more update, unless a later revision or record of it is waiting already."""
        if table.get(update.subject.name):
            return
        waiting = FollowUp(
            time=self._states.clock.now,
            first_offset=offsets[0],
            offset=offsets[1],
            excerpt=excerpt,
            result=update.result,
            update_id=update.update_id,
            update_seq=update.update_seq,
            revision=update.revision,
            missing_pieces=update.missing_pieces,
            incomplete=update.incomplete,
            passed={field: None if value is None else bytes(value) for field, value in (update.passed or {}).items()},
            alert_id=alert_id,
            author=update.author,
            stamp=update.stamp,
        )
        table.put(update.subject.name, waiting)

    def _text_of(self, name: str) -> TextChange:
        if name not in self._output.texts:
            self._output.texts[name] = TextChange()
        return self._output.texts[name]

    def _store(self, name: str, state: StreamState, place: int = -1) -> None:
        """Keeps a stream's state. One that has ended goes to its author's pool, and keeps none of its text.

        `place` is the offset of the event that has changed it, if one has.
        """
        if state.progress is None:
            if state.author and state.head and self._detector.pools:
                self._output.posts.append(
                    AuthorPost(state.author, state.head, name, state.revision, state.stamp, place)
                )
            state.passed, state.author, state.head, state.excerpt, state.order.early = (), None, "", None, {}
            if state.alerted_keys:
                self._text_of(name).ended = True
            else:
                self._output.texts[name] = TextChange(replaces=True)
        state.time = self._states.clock.now
        self._states.put_stream(name, state)


def _alert_id(update: Update, *distinguishing: object) -> str:
    return stable_id(update.subject.name, update.revision, *distinguishing)


def _first_given(known: Passed, new: Passed) -> Passed:
    """Each passed field keeps the first value that any piece gave it."""
    if not known or len(known) != len(new):
        return new
    return tuple(old or value for old, value in zip(known, new, strict=True))
