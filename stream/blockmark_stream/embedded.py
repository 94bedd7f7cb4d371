"""Runs the pipeline over files and pipes, with no broker."""

import itertools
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


def layout_of(fields: Fields) -> sources.Layout:
    typed = ("seq", "final", "revision", "deleted", "tokens")
    return sources.Layout(fields.text, fields.id, typed, (fields.author, *fields.passed), in_pieces=True)


def read_events(names: Sequence[str], form: sources.Format, fields: Fields) -> Iterator[Batch]:
    for name in names:
        for items in sources.read(name, form, layout_of(fields)):
            yield [
                Rejection(record.code, record.message, origin)
                if type(record) is InputError
                else fields.event(record, origin)
                for record, origin in items
            ]


def run(pipeline: Pipeline, batches: Iterable[Batch], *, live: bool) -> Iterator[tuple[Batch, Output]]:
    """Each batch with its output. Only time spent waiting for a `live` input counts towards the idle timeout."""
    streams, authors = Streams(), Authors()
    # The end of the input is a wait that never ends.
    for batch, waited in itertools.chain(_with_waits(batches), [([], math.inf)]):
        now = streams.clock + (waited if live or waited == math.inf else 0)
        if batch and isinstance(batch[0], Event):
            batch[0].time = now
        output = pipeline.step(streams, batch, now)
        yield batch, output
        yield [], pool(pipeline, authors, output.posts, now)


def _with_waits(batches: Iterable[Batch]) -> Iterator[tuple[Batch, float]]:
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
