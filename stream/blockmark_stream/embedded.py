"""Runs the pipeline over files and pipes, with no broker."""

import itertools
import logging
import math
import queue
import threading
import time
from collections.abc import Iterable, Iterator, Sequence

from blockmark import InputError
from blockmark_stream import sources
from blockmark_stream.authors import Authors
from blockmark_stream.events import Batch, Event, Fields, Rejection
from blockmark_stream.pipeline import Output, Pipeline
from blockmark_stream.pooling import pool
from blockmark_stream.streams import Streams

_TICK_SECONDS = 0.25

_log = logging.getLogger(__name__)


def layout_of(fields: Fields) -> sources.Layout:
    typed = ("seq", "final", "revision", "deleted", "tokens")
    return sources.Layout(fields.text, fields.id, typed, (fields.author, *fields.passed), in_pieces=True)


def read_chunks(names: Sequence[str], form: sources.Format, fields: Fields) -> Iterator[sources.Chunk]:
    for name in names:
        yield from sources.read_chunks(name, form, layout_of(fields))


def events_of(chunk: sources.Chunk, fields: Fields) -> Batch:
    return [
        Rejection(record.code, record.message, origin) if type(record) is InputError else fields.event(record, origin)
        for record, origin in chunk()
    ]


def run(pipeline: Pipeline, work: Iterable[tuple[Batch | Output, float]]) -> Iterator[tuple[Batch, Output]]:
    """Each batch with its output. `work` has the seconds waited for each, and outputs in place of some batches."""
    streams, authors, warned = Streams(), Authors(), False
    # The end of the input is a wait that never ends.
    for item, waited in itertools.chain(work, [([], math.inf)]):
        batch, now = [] if isinstance(item, Output) else item, streams.clock + waited
        if batch and isinstance(batch[0], Event):
            batch[0].time = now
        output = item if isinstance(item, Output) else pipeline.step(streams, batch, now)
        yield batch, output
        yield [], (pooled := pool(pipeline, authors, output.posts, now))
        if (output.evicted or pooled.evicted) and not warned:
            warned = True
            _log.warning("too many streams or authors are open, so the longest idle are being ended early")


def with_waits(batches: Iterable[Batch]) -> Iterator[tuple[Batch, float]]:
    """Reads on a thread, and yields empty batches while a pipe is silent."""
    arrived: queue.Queue[Batch | BaseException | None] = queue.Queue(2)

    def read() -> None:
        try:
            for batch in batches:
                arrived.put(batch)
            arrived.put(None)
        except BaseException as error:
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        started = time.monotonic()
        try:
            item = arrived.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            item = []
        if item is None:
            return
        if isinstance(item, BaseException):
            raise item
        yield item, time.monotonic() - started
