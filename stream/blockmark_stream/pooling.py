"""The second step, for keys that pool: finished posts and author states in, pooled updates out."""

import contextlib
from collections.abc import Iterable
from typing import Any

import msgspec

from blockmark import Detector, InputError, Result
from blockmark_stream.authors import AuthorPost, Authors, AuthorState
from blockmark_stream.ordering import checksum
from blockmark_stream.pipeline import Output, Pipeline
from blockmark_stream.updates import Alert, AuthorErasure, Pooled, stable_id

_KNOWN_POSTS = 64


def pool(pipeline: Pipeline, authors: Authors, posts: Iterable[AuthorPost], now: float = 0.0) -> Output:
    output = Output()
    for post in posts:
        _forget_silent(pipeline, authors, post.time, output)
        state = authors.states.get(post.author) or AuthorState()
        if 0 <= post.offset <= state.offset:
            continue
        if post.content is None:
            state = AuthorState()
            output.updates.append(AuthorErasure(post.author))
        elif pipeline.detector.pools:
            # It was checked before it was sent here, so only a change of keys since then can make it unfit.
            with contextlib.suppress(InputError):
                _add(pipeline.detector, post.author, state, post.content, output)
        state.time, state.offset = authors.clock, post.offset
        authors.states[post.author] = state
        authors.states.move_to_end(post.author)
        output.changed.add(post.author)
    _forget_silent(pipeline, authors, now, output)
    return output


def _add(detector: Detector, author: str, state: AuthorState, content: str | list[int], output: Output) -> None:
    digest = checksum(content)
    if digest in state.recent:
        return
    state.latest, state.evidence = detector.pool(state.evidence, content)
    state.posts, state.recent = state.posts + 1, [*state.recent[1 - _KNOWN_POSTS :], digest]
    state.opening = digest if state.opening is None else state.opening
    update = _update(author, state, state.latest)
    output.updates.append(update)
    if update.verdict == "watermarked" and not state.alerted:
        state.alerted = True
        output.alerts.append(Alert(stable_id("author", author, state.opening), update))


def _forget_silent(pipeline: Pipeline, authors: Authors, now: float, output: Output) -> None:
    authors.clock, limits = max(authors.clock, now), pipeline.limits
    while authors.states:
        author, state = next(iter(authors.states.items()))
        if state.time + limits.remember_authors > authors.clock:
            if len(authors) <= limits.max_authors:
                return
            output.evicted += 1
        del authors.states[author]
        output.changed.add(author)
        if last := state.latest:
            if last.verdict == "pending":
                short = last.tokens < pipeline.detector.shortest
                last = msgspec.structs.replace(last, verdict="too_short" if short else "not_detected")
            output.updates.append(_update(author, state, msgspec.structs.replace(last, final=True)))


def _update(author: str, state: AuthorState, result: Result) -> Pooled:
    update_id = stable_id("author", author, result, state.posts, state.recent[-1])
    own = {"update_seq": state.posts + result.final, "update_id": update_id, "posts": state.posts}
    fields: dict[str, Any] = msgspec.structs.asdict(result) | own
    return Pooled(author, **fields, revision=0, missing_pieces=0, incomplete=False)
