"""Turns files into JSON Lines, on several processes. Whole posts need no state, so any of them can score those."""

import collections
import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from blockmark_stream.inputs.files import Chunk, events_of
from blockmark_stream.records.events import AuthorPost, Batch, Deletion, Rejection, streams_in
from blockmark_stream.records.fields import Fields
from blockmark_stream.records.updates import Update
from blockmark_stream.runners.files import FileRunner
from blockmark_stream.step import Output, States, Step

# A helper takes about a second to start, which a shorter job would not win back.
HELP_AFTER_SECONDS = 0.3
_CHUNKS_PER_HELPER = 3


class Printout(NamedTuple):
    """Updates as JSON Lines, which cross between processes far more cheaply than records do."""

    lines: bytes
    rejections: list[Rejection]


@dataclass(frozen=True)
class Job:
    """All that a helper needs to know."""

    build_step: Callable[[], Step]
    fields: Fields
    every_update: bool

    def updates_to_print(self, output: Output) -> list[Update]:
        return [u for u in output.updates if type(u) is Update and (self.every_update or u.result.final)]

    def printout(self, output: Output) -> Printout:
        lines = [update.to_json() for update in self.updates_to_print(output)]
        return Printout(b"\n".join([*lines, b""]), output.rejections)


class _Scored(NamedTuple):
    """A chunk of whole posts, whose authors are still to be pooled in the order of the file."""

    printout: Printout
    posts: list[AuthorPost | Deletion]


class _Sent(NamedTuple):
    chunk: Chunk
    answer: Future[_Scored | None]


_helper: tuple[Job, Step]


def default_jobs() -> int:
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 8)


def print_chunks(chunks: Iterable[Chunk], job: Job, runner: FileRunner, helpers: int) -> Iterator[Printout]:
    """Yields the same lines in the same order, however many helpers there are."""
    for work in _share_out(iter(chunks), job, runner.step, helpers):
        if isinstance(work, _Scored):
            yield work.printout
        yield job.printout(runner.apply(work.posts if isinstance(work, _Scored) else work))
    yield from map(job.printout, runner.finish())


def _share_out(chunks: Iterator[Chunk], job: Job, step: Step, helpers: int) -> Iterator[Batch | _Scored]:
    """Yields each chunk in order: scored already, or else as its events."""
    started = time.monotonic()
    for chunk in chunks:
        yield (batch := events_of(chunk, job.fields))
        if helpers and time.monotonic() - started > HELP_AFTER_SECONDS and not streams_in(batch):
            # Not forked, because the tokenizers have threads.
            with ProcessPoolExecutor(helpers, multiprocessing.get_context("spawn"), _start, (job,)) as pool:
                yield from _with_help(chunks, job, step, pool, helpers)


def _with_help(
    chunks: Iterator[Chunk], job: Job, step: Step, pool: ProcessPoolExecutor, helpers: int
) -> Iterator[Batch | _Scored]:
    def collect(entry: _Sent | Batch | _Scored) -> Batch | _Scored:
        if not isinstance(entry, _Sent):
            return entry
        # If a helper has died, its work is done here.
        return (None if entry.answer.exception() else entry.answer.result()) or events_of(entry.chunk, job.fields)

    def waits(entry: _Sent | Batch | _Scored) -> bool:
        return isinstance(entry, _Sent) and not entry.answer.done()

    greetings = [pool.submit(bool) for _ in range(helpers)]
    queue: collections.deque[_Sent | Batch | _Scored] = collections.deque()
    for chunk in chunks:
        if greetings[0].done() and sum(map(waits, queue)) < _CHUNKS_PER_HELPER * helpers:
            try:
                queue.append(_Sent(chunk, pool.submit(_help, chunk)))
            except RuntimeError:
                queue.append(events_of(chunk, job.fields))
        else:
            batch = events_of(chunk, job.fields)
            queue.append(_score_alone(batch, job, step) or batch)
        while queue and (not waits(queue[0]) or len(queue) > 3 * _CHUNKS_PER_HELPER * helpers):
            yield collect(queue.popleft())
    yield from map(collect, queue)


def _score_alone(batch: Batch, job: Job, step: Step) -> _Scored | None:
    """Returns None for a batch that needs the states of streams."""
    if streams_in(batch):
        return None
    output = step.apply(States(pools_here=False), batch)
    return _Scored(job.printout(output), output.posts)


def _start(job: Job) -> None:
    def leave_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(0)

    global _helper
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=leave_with_parent, daemon=True).start()
    _helper = job, job.build_step()
    gc.freeze()


def _help(chunk: Chunk) -> _Scored | None:
    job, step = _helper
    return _score_alone(events_of(chunk, job.fields), job, step)
