"""The second half of the step, for keys that pool: finished posts and deletions in, their authors' updates out."""

import functools
import zlib
from typing import TYPE_CHECKING

import msgspec

from blockmark import Detector, Result
from blockmark_stream.records.events import AuthorPost, Deletion
from blockmark_stream.records.subjects import Subject
from blockmark_stream.records.updates import Alert, Erasure, Update, stable_id
from blockmark_stream.step.follow_ups import traced_id
from blockmark_stream.step.formats import AuthorState, hash_of
from blockmark_stream.step.output import Output
from blockmark_stream.step.patience import Patience
from blockmark_stream.step.states import States

if TYPE_CHECKING:
    from blockmark.pooling import Case


class Pools:
    """A pool ends after `seconds` of silence. Unless `every_update` is wanted, it has only its final one."""

    def __init__(
        self,
        detector: Detector,
        states: States,
        output: Output,
        patience: Patience | None,
        *,
        seconds: float,
        every_update: bool,
    ) -> None:
        self._detector, self._states, self._output, self._patience = detector, states, output, patience
        self._authors, self._seconds, self._every_update = states.authors, seconds, every_update

    def add(self, post: AuthorPost) -> None:
        author, sketched, states = post.author, post.sketched, self._states
        if sketched is None or not self._detector.pools:
            return
        if post.stamp <= max(states.erasures.latest, states.deleted_posts.latest) and self._is_erased(post):
            return
        state = self.current(author) or AuthorState(stamp=post.stamp)
        if state.replays(post.offset, post.time):
            return
        own_hash, digest = hash_of(post.name), sketched.tokens
        for sketch in sketched.sketches:
            digest = zlib.crc32(sketch.numbers, digest)
        if not state.repeats(digest):
            if post.revision:
                self._take_out(state, own_hash)
            self._put_in(post, state, own_hash, digest)
            self._report(author, state, digest)
        state.time, state.offset, state.logged = states.clock.now, post.offset, post.time
        self._authors.put(author, state)

    def _is_erased(self, post: AuthorPost) -> bool:
        """A deletion may overtake its post, if they come from two partitions."""
        subject = Subject("post", post.name)
        is_overtaken = post.stamp < self._states.deleted_posts.stamp_of(subject)
        return is_overtaken or self._states.erasures.covers(post.stamp, subject, post.author)

    def _put_in(self, post: AuthorPost, state: AuthorState, own_hash: bytes, digest: int) -> None:
        assert post.sketched
        pool, forgotten = state.pool, state.remember(own_hash, digest, post.sketched.tokens)
        number, runs = pool.posts, pool.runs
        self._detector.pooler.add(pool, post.sketched)
        state.posts += 1
        state.opening = digest if state.opening is None else state.opening
        self._authors.index(own_hash, post.author)
        if pool.runs or runs:
            state.in_runs[number] = post.name, post.sketched.tokens
            self._forget_beyond_runs(state)
        if forgotten and not state.knows(forgotten):
            self._authors.index(forgotten, None)

    def _take_out(self, state: AuthorState, own_hash: bytes) -> bool:
        """Undoes all that a post has added. Returns whether it was known."""
        sizes = state.forget(own_hash)
        in_runs = {number: size for number, (name, size) in state.in_runs.items() if hash_of(name) == own_hash}
        for number in in_runs:
            self._detector.pooler.remove(state.pool, number)
        sizes = sizes or list(in_runs.values())
        state.posts, state.pool.tokens = state.posts - len(sizes), state.pool.tokens - sum(sizes)
        self._forget_beyond_runs(state)
        self._authors.index(own_hash, None)
        return bool(sizes)

    def _forget_beyond_runs(self, state: AuthorState) -> None:
        numbers = {entry.number for run in state.pool.runs for entry in run.entries}
        for number in state.in_runs.keys() - numbers:
            if not state.knows(own_hash := hash_of(state.in_runs.pop(number)[0])):
                self._authors.index(own_hash, None)

    def delete(self, deletion: Deletion) -> None:
        subject = deletion.subject
        if subject.kind == "author":
            state = self._authors.get(subject.name)
            if state and state.stamp <= deletion.stamp:
                self._authors.remove(subject.name)
                self._output.erased_pool = True
                if deletion.is_notice:  # it then also follows the pool's last update
                    self._output.updates.append(Erasure(subject, deletion.stamp))
            return
        if deletion.stamp:
            self._states.deleted_posts.add(subject, deletion.stamp)
        author = self._authors.author_of(own_hash := hash_of(subject.name))
        state = self.current(author) if author else None
        if author and state and not state.replays(deletion.offset, deletion.time) and self._take_out(state, own_hash):
            self._report(author, state, 0)
            if deletion.offset >= 0:
                state.offset, state.logged = deletion.offset, deletion.time
            self._authors.put(author, state)
            self._output.erased_pool = True

    def current(self, author: str) -> AuthorState | None:
        """Returns an author's state in today's format. One that has been silent for too long is ended instead."""
        state = self._authors.get(author)
        if state is None:
            return None
        if state.format_1_pool:
            state.pool, state.format_1_pool = self._detector.pooler.decode(state.format_1_pool, state.pool), b""
            self._authors.put(author, state)
            self._output.erased_pool = True
        if state.time + self._seconds <= self._states.clock.now:
            self.end(author, state)
            return None
        return state

    def end(self, author: str, state: AuthorState) -> None:
        self._authors.remove(author)
        self.report_end(author, state)

    def report_end(self, author: str, state: AuthorState) -> None:
        """Gives a pool its final update. It is judged afresh, since keys may have been revoked after its last post."""
        if not state.updates:
            return
        state.updates += 1
        case = self._detector.pooler.cases(state.pool)[0]
        verdict = case.result.verdict
        if verdict == "pending":
            verdict = "too_short" if case.result.tokens < self._detector.shortest else "not_detected"
        result = msgspec.structs.replace(case.result, verdict=verdict, final=True)
        self._output.updates.append(self._update(author, state, result, case, 0))

    def _report(self, author: str, state: AuthorState, digest: int) -> None:
        """An author who is caught under another key has used the model again, however strong the first case was."""
        state.updates += 1
        if not self._every_update:
            return
        cases = self._detector.pooler.cases(state.pool)
        self._output.updates.append(self._update(author, state, cases[0].result, cases[0], digest))
        self._output.pooled += bool(digest)
        for case in cases:
            if (key_id := case.result.key_id) and key_id not in state.alerted_keys:
                alert_id = stable_id("author", author, state.opening, *state.alerted_keys)
                self._output.alerts.append(Alert(alert_id, self._update(author, state, case.result, case, digest)))
                state.alerted_keys += (key_id,)

    def _update(self, author: str, state: AuthorState, result: Result, case: Case, digest: int) -> Update:
        finding = result.final, result.p_value, result.tokens, result.key_id, result.payload, result.label
        update_id = stable_id("author", author, state.opening, state.updates, digest, finding)
        if result.key_id and self._detector.traces(result):
            trace = functools.partial(self._detector.trace_pool, result)
            result = self._patience.spend(trace) if self._patience else trace()
            update_id = traced_id(update_id, result)
        update = Update(
            Subject("author", author), result, update_id, state.updates, posts=state.posts, stamp=state.stamp
        )
        if case.posts:  # those that a pool of format 1 had have no names
            update.post_ids = [state.in_runs[n][0] for n in case.posts if state.in_runs.get(n, ("",))[0]]
        return update
