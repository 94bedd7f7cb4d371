"""Shares a large file out between processes. Whole posts need no state, so any of them can score a chunk of those."""

import collections
import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import NamedTuple

import msgspec

from blockmark import Detector
from blockmark_stream.embedded import events_of
from blockmark_stream.events import Batch, Event, Fields
from blockmark_stream.pipeline import Output, Pipeline
from blockmark_stream.sources import Chunk
from blockmark_stream.streams import Streams

# A helper takes about a second to start, which a shorter job would not win back.
HELP_AFTER_SECONDS = 0.3
_CHUNKS_PER_HELPER = 3

_helper: tuple[Pipeline, Fields]


class _Sent(NamedTuple):
    chunk: Chunk
    answer: Future[Output | None]


def default_jobs() -> int:
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 8)


def share_out(
    chunks: Iterable[Chunk], pipeline: Pipeline, fields: Fields, build: Callable[[], Detector], helpers: int
) -> Iterator[Batch | Output]:
    """For each chunk in order: its output, or else its events, which the caller is to apply to the streams."""
    remaining, started = iter(chunks), time.monotonic()
    for chunk in remaining:
        yield (batch := events_of(chunk, fields))
        if helpers and time.monotonic() - started > HELP_AFTER_SECONDS and _stateless(batch):
            # Not forked, because the tokenizers have threads.
            with ProcessPoolExecutor(helpers, multiprocessing.get_context("spawn"), _start, (build, fields)) as pool:
                yield from _with_help(remaining, pipeline, fields, pool, helpers)


def _with_help(
    chunks: Iterator[Chunk], pipeline: Pipeline, fields: Fields, pool: ProcessPoolExecutor, helpers: int
) -> Iterator[Batch | Output]:
    def collect(entry: _Sent | Batch | Output) -> Batch | Output:
        if not isinstance(entry, _Sent):
            return entry
        # If a helper has died, its work is done here.
        return (None if entry.answer.exception() else entry.answer.result()) or events_of(entry.chunk, fields)

    def waits(entry: _Sent | Batch | Output) -> bool:
        return isinstance(entry, _Sent) and not entry.answer.done()

    greetings = [pool.submit(bool) for _ in range(helpers)]
    queue: collections.deque[_Sent | Batch | Output] = collections.deque()
    for chunk in chunks:
        if greetings[0].done() and sum(map(waits, queue)) < _CHUNKS_PER_HELPER * helpers:
            try:
                queue.append(_Sent(chunk, pool.submit(_help, chunk)))
            except RuntimeError:
                queue.append(events_of(chunk, fields))
        else:
            batch = events_of(chunk, fields)
            queue.append(pipeline.step(Streams(), batch) if _stateless(batch) else batch)
        while queue and (not waits(queue[0]) or len(queue) > 3 * _CHUNKS_PER_HELPER * helpers):
            yield collect(queue.popleft())
    yield from map(collect, queue)


def _stateless(batch: Batch) -> bool:
    return not any(type(e) is Event and (e.seq is not None or e.revision or e.deleted) for e in batch)


def _start(build: Callable[[], Detector], fields: Fields) -> None:
    def leave_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(0)

    global _helper
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=leave_with_parent, daemon=True).start()
    _helper = Pipeline(build(), passed=fields.passed), fields
    gc.freeze()


def _help(chunk: Chunk) -> Output | None:
    pipeline, fields = _helper
    if not _stateless(batch := events_of(chunk, fields)):
        return None
    output = pipeline.step(Streams(), batch)
    lines = msgspec.json.Encoder().encode_lines(output.updates)
    return Output(rejections=output.rejections, posts=output.posts, lines=lines)
