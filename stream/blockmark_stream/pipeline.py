"""The pipeline step: events and stream states in, updates and new states out. It does no I/O.

Its output depends on the order of the events, and not on how they were batched.
"""

import logging
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from blockmark import ConfigError, Detector, InputError, Result
from blockmark_stream.authors import POOLED_CHARACTERS, AuthorPost, pooled_part
from blockmark_stream.events import Batch, Event, Rejection
from blockmark_stream.ordering import Piece, checksum
from blockmark_stream.streams import Streams, StreamState
from blockmark_stream.updates import Alert, Erasure, Update, UpdateMaker, stable_id

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Limits:
    idle_timeout: float = 300.0
    remember_closed: float = 900.0
    remember_authors: float = 7 * 86_400.0
    max_open: int = 100_000
    max_held_bytes: int = 1 << 28
    max_closed: int = 200_000
    max_authors: int = 100_000

    def __post_init__(self) -> None:
        if not (self.idle_timeout > 0 and self.remember_closed > 0 and self.remember_authors > 0):
            raise ConfigError("idle-timeout, remember-closed and remember-authors must be above 0 seconds")


class Source(NamedTuple):
    """Where a flagged text came from, so that its spans can be shown."""

    text: str | None
    """A whole post's, and empty if that was tokens. None for a stream."""
    first_offset: int
    last_offset: int


@dataclass
class Output:
    updates: list[Update | Erasure] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)
    changed: set[str] = field(default_factory=set)
    """The streams whose state is to be stored or removed."""
    sources: dict[str, Source] = field(default_factory=dict)
    """By `update_id`, for the watermarked updates."""
    posts: list[AuthorPost] = field(default_factory=list)
    """For `pooling.pool`, wherever their authors' states are."""
    lines: bytes = b""
    """Updates as JSON Lines, in place of `updates`, from another process."""
    evicted: int = 0
    """The streams or pools that were ended early, to make room."""


class Pipeline:
    def __init__(self, detector: Detector, limits: Limits | None = None, passed: Sequence[str] = ()) -> None:
        self.detector = detector
        self.limits = limits or Limits()
        self.make_update = UpdateMaker(passed)

    def step(self, streams: Streams, batch: Batch, now: float = 0.0) -> Output:
        """Applies a batch, then lets the source's clock run on to `now`."""
        step = _Step(self, streams)
        step.apply(batch)
        step.advance_clock(now)
        return step.output


class _Step:
    def __init__(self, pipeline: Pipeline, streams: Streams) -> None:
        self.output = Output()
        self._streams = streams
        self._detector, self._limits, self._make_update = (
            pipeline.detector,
            pipeline.limits,
            pipeline.make_update,
        )

    def apply(self, batch: Batch) -> None:
        results = iter(self._score_whole_texts(batch))
        for event in batch:
            if isinstance(event, Rejection):
                self.output.rejections.append(event)
                continue
            result = next(results, None) if event.seq is None and type(event.content) is str else None
            if event.time > self._streams.clock:
                self.advance_clock(event.time)
            try:
                if event.deleted:
                    self._erase(event)
                elif event.seq is None:
                    self._whole_post(event, result or self._detector.detect(event.content))
                else:
                    self._piece(event, event.seq)
            except InputError as error:
                self.output.rejections.append(Rejection(error.code, error.message, event.origin, event.id))
            except Exception as error:
                # A record that trips a bug would otherwise stop its partition at every replay.
                _log.error("cannot score %s:\n%s", event.origin, "".join(traceback.format_tb(error.__traceback__)))
                message = f"scoring it raised {type(error).__name__}; this is a bug in Blockmark"
                self.output.rejections.append(Rejection("internal_error", message, event.origin, event.id))

    def _score_whole_texts(self, batch: Batch) -> list[Result]:
        """Tokenising them all at once is what makes short posts cheap. If that fails, each is tried alone."""
        texts = [e.content for e in batch if type(e) is Event and e.seq is None and type(e.content) is str]
        try:
            return self._detector.detect_batch(texts) if texts else []
        except Exception:
            return []

    def advance_clock(self, now: float) -> None:
        streams, limits = self._streams, self._limits
        streams.clock = max(streams.clock, now)
        while streams.open:
            stream_id, state = next(iter(streams.open.items()))
            if state.time + limits.idle_timeout > streams.clock:
                if not self._crowded():
                    break
                self.output.evicted += 1
            self._score(stream_id, state, timed_out=True)
        while streams.closed:
            stream_id = next(iter(streams.closed))
            expired = streams.closed_at(stream_id) + limits.remember_closed <= streams.clock
            if not expired and len(streams.closed) <= limits.max_closed:
                break
            streams.remove(stream_id)
            self.output.changed.add(stream_id)

    def _crowded(self) -> bool:
        return len(self._streams.open) > self._limits.max_open or self._streams.held_bytes > self._limits.max_held_bytes

    def _whole_post(self, event: Event, result: Result) -> None:
        content = checksum(event.content)
        update = self._make_update(event.id, result, event.revision, content, event.passed)
        self.output.updates.append(update)
        if result.verdict == "watermarked":
            text = event.content if isinstance(event.content, str) else ""
            self.output.sources[update.update_id] = Source(text, event.offset, event.offset)
            self._alert(update, content)
        if event.author and event.content and self._detector.pools:
            self.output.posts.append(AuthorPost(event.author, pooled_part(event.content)))
        if event.revision and (state := self._streams.get(event.id)) and event.revision > state.revision:
            self._store(event.id, StreamState(revision=event.revision, offset=max(event.offset, state.offset)))

    def _erase(self, event: Event) -> None:
        state = self._streams.get(event.id)
        if state and _replayed(event, state):
            return
        self.output.updates.append(Erasure(event.id))
        if state:
            # Only the id stays, so that a replay of earlier pieces cannot bring the stream back.
            self._store(event.id, StreamState(erased=True, offset=event.offset))

    def _piece(self, event: Event, seq: int) -> None:
        self._detector.check(event.content)
        state = self._streams.get(event.id)
        if state and (_replayed(event, state) or event.revision < state.revision):
            return
        if state is None or state.erased or event.revision > state.revision:
            state = StreamState(revision=event.revision, progress=self._detector.open(), first_offset=event.offset)
        piece = Piece(event.content, event.final)
        if state.order.is_repeat(seq, piece):
            return
        if state.progress is None:
            raise InputError("stream_closed", f"piece {seq} is new, but the stream is closed; raise its revision")
        state.progress.expect(event.content)
        state.order.add(seq, piece)
        self.output.changed.update(self._streams.share_list(state.progress))
        state.offset = event.offset
        state.author = state.author or (event.author if self._detector.pools else None)
        if len(state.passed) == len(event.passed):
            state.passed = tuple(old or new for old, new in zip(state.passed, event.passed, strict=True))
        else:
            state.passed = event.passed
        self._score(event.id, state)
        if self._crowded():
            self.advance_clock(event.time)

    def _score(self, stream_id: str, state: StreamState, *, timed_out: bool = False) -> None:
        progress, order = state.progress, state.order
        assert progress is not None
        for piece in order.take(give_up=timed_out):
            state.checksum = checksum(piece.content, state.checksum)
            if state.opening is None:
                state.opening = state.checksum
            if state.author and piece.content and len(state.head) < POOLED_CHARACTERS:
                state.head = pooled_part(state.head + piece.content if state.head else piece.content)  # type: ignore[operator]
            results = self._detector.advance(progress, piece.content, final=piece.final)
            self._report(stream_id, state, results, incomplete=order.missing > 0)
            if piece.final:
                state.progress = None
        if timed_out and state.progress:
            self._report(stream_id, state, self._detector.advance(progress, "", final=True), incomplete=True)
            state.progress = None
        if state.progress is None:
            if state.author and state.head:
                self.output.posts.append(AuthorPost(state.author, state.head))
            state.passed, state.author, state.head = (), None, ""
        self._store(stream_id, state)

    def _report(self, stream_id: str, state: StreamState, results: list[Result], *, incomplete: bool) -> None:
        for result in results:
            state.updates += 1
            update = self._make_update(
                stream_id,
                result,
                state.revision,
                state.checksum,
                state.passed,
                state.order.missing,
                incomplete,
                state.updates,
            )
            self.output.updates.append(update)
            if result.verdict == "watermarked":
                self.output.sources[update.update_id] = Source(None, state.first_offset, state.offset)
                if not state.alerted:
                    state.alerted = True
                    self._alert(update, state.opening)

    def _alert(self, update: Update, content: int | None) -> None:
        # The paper's rule flags a tenth of all unmarked texts, so it must never accuse anyone.
        if not self._detector.paper:
            self.output.alerts.append(Alert(stable_id(update.id, update.revision, content), update))

    def _store(self, stream_id: str, state: StreamState) -> None:
        state.time = self._streams.clock
        self._streams.put(stream_id, state)
        self.output.changed.add(stream_id)


def _replayed(event: Event, state: StreamState) -> bool:
    return 0 <= event.offset <= state.offset
