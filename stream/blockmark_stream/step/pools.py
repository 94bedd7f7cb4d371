"""The second half of the step, for keys that pool: finished posts in, their authors' updates out."""

import contextlib
import functools

import msgspec

from blockmark import Detector, InputError, Result
from blockmark.result import UNREAD
from blockmark_stream.records.events import AuthorPost, Content
from blockmark_stream.records.subjects import Subject
from blockmark_stream.records.updates import IDENTIFYING_FIELDS, Alert, Erasure, Update, stable_id
from blockmark_stream.step.follow_ups import traced_id
from blockmark_stream.step.formats import AuthorState
from blockmark_stream.step.ordering import checksum
from blockmark_stream.step.output import Output
from blockmark_stream.step.patience import Patience
from blockmark_stream.step.states import States

_KNOWN_POSTS = 64


class Pools:
    def __init__(self, detector: Detector, states: States, output: Output, patience: Patience | None) -> None:
        self._detector, self._states, self._output, self._patience = detector, states, output, patience

    def apply(self, post: AuthorPost) -> None:
        state = self._states.authors.get(post.author) or AuthorState()
        if state.accounts_for(post.offset):
            return
        if post.content is None:
            state = AuthorState()
            self._output.updates.append(Erasure(Subject("author", post.author)))
        elif self._detector.pools:
            # It was checked before it was sent here, so only a change of keys since then can make it unfit.
            with contextlib.suppress(InputError):
                self._add(post.author, state, post.content)
        state.time, state.offset = self._states.clock.now, post.offset
        self._states.authors.put(post.author, state)

    def close(self, author: str, state: AuthorState) -> None:
        """Gives a pool its final update. It is judged afresh, since keys may have been revoked after its last post."""
        if not state.posts:
            return
        by_key = self._detector.pooled(state.evidence)
        result = by_key[0] if by_key else msgspec.structs.replace(UNREAD, tokens=state.tokens)
        if result.verdict == "pending":
            short = result.tokens < self._detector.shortest
            result = msgspec.structs.replace(result, verdict="too_short" if short else "not_detected")
        self._output.updates.append(self._update(author, state, msgspec.structs.replace(result, final=True)))

    def _add(self, author: str, state: AuthorState, content: Content) -> None:
        digest = checksum(content)
        if digest in state.recent:
            return
        result, state.evidence = self._detector.add_to_pool(state.evidence, content)
        state.posts, state.tokens = state.posts + 1, result.tokens
        state.recent = [*state.recent[1 - _KNOWN_POSTS :], digest]
        if state.opening is None:
            state.opening = digest
        self._output.updates.append(self._update(author, state, result))
        if result.key_id:
            self._alert_under_new_keys(author, state, result)

    def _alert_under_new_keys(self, author: str, state: AuthorState, strongest: Result) -> None:
        """An author who is caught under another key has used the model again, however strong the first case was."""
        others = self._detector.pooled(state.evidence) if len(self._detector.keys) > 1 else []
        for result in (strongest, *others):
            if result.key_id and result.key_id not in state.alerted_keys:
                alert_id = stable_id("author", author, state.opening, *state.alerted_keys)
                self._output.alerts.append(Alert(alert_id, self._update(author, state, result)))
                state.alerted_keys += (result.key_id,)

    def _update(self, author: str, state: AuthorState, result: Result) -> Update:
        identifying = dict(
            zip(Result.__struct_fields__[:IDENTIFYING_FIELDS], msgspec.structs.astuple(result), strict=False)
        )
        update_id = stable_id("author", author, identifying, state.posts, state.recent[-1])
        if self._detector.traces(result):
            trace = functools.partial(self._detector.trace_pool, result)
            result = self._patience.spend(trace) if self._patience else trace()
            update_id = traced_id(update_id, result)
        return Update(Subject("author", author), result, update_id, state.posts + result.final, posts=state.posts)
