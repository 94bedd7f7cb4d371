"""The states of the streams of one source, such as a file or a Kafka partition."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Literal

import msgspec

from blockmark import ConfigError
from blockmark.progress import Progress
from blockmark_stream.ordering import Order

STATE_FORMAT = 1


class StreamState(msgspec.Struct, array_like=True):
    format: Literal[1] = 1
    revision: int = 0
    progress: Progress | None = None
    """None once the stream is closed."""
    order: Order = msgspec.field(default_factory=Order)
    checksum: int = 0
    opening: int | None = None
    """The checksum of the first piece, which tells apart streams that reuse an id."""
    alerted: bool = False
    erased: bool = False
    passed: tuple[bytes | None, ...] = ()
    time: float = 0.0
    """When it last got a piece, or was closed."""
    offset: int = -1
    """The last record of a replayable log that this state accounts for."""

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @staticmethod
    def from_bytes(data: bytes) -> "StreamState":
        try:
            return _decode_state(data)
        except msgspec.DecodeError as error:
            raise ConfigError(f"stored stream state is not in format {STATE_FORMAT}: {error}") from None


_decode_state = msgspec.msgpack.Decoder(StreamState).decode


class Streams:
    """Open and closed streams, each from the longest idle to the most recent."""

    def __init__(self, states: Iterable[tuple[str, StreamState]] = (), clock: float = 0.0) -> None:
        self.open: OrderedDict[str, StreamState] = OrderedDict()
        self.closed: OrderedDict[str, StreamState] = OrderedDict()
        self.clock = clock
        """The source's own time, so that working through a backlog closes no live stream."""
        for stream_id, state in sorted(states, key=lambda item: (item[1].time, item[1].offset)):
            (self.open if state.progress else self.closed)[stream_id] = state

    def get(self, stream_id: str) -> StreamState | None:
        return self.open.get(stream_id) or self.closed.get(stream_id)

    def put(self, stream_id: str, state: StreamState) -> None:
        self.remove(stream_id)
        state.time = self.clock
        (self.open if state.progress else self.closed)[stream_id] = state

    def remove(self, stream_id: str) -> None:
        self.open.pop(stream_id, None)
        self.closed.pop(stream_id, None)
