"""The Faust table of one source topic's stream states, kept apart by partition."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import faust
from faust.stores.memory import Store

from blockmark_stream.authors import Authors
from blockmark_stream.streams import Streams


class StreamStore(Store):
    """Maps a partition to its streams or authors: what the changelog holds, and what has happened since.

    Writes reach the changelog through the processor's checkpoint.
    """

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        kind = Authors if self.table.name == self.app.broker.topic("authors") else Streams
        self.data: defaultdict[int, Streams | Authors] = defaultdict(kind)
        self._offsets: dict[int, int] = {}

    def apply_changelog_batch(self, batch: Iterable[Any], to_key: object, to_value: object) -> None:
        for event in batch:
            message = event.message
            self.data[message.partition].restore(message.key.decode(), message.value)
            self._offsets[message.partition] = message.offset

    def persisted_offset(self, tp: Any) -> int | None:
        """Lets Faust skip the changelog of a partition that stays with us through a rebalance."""
        return self._offsets.get(tp.partition)

    def set_persisted_offset(self, tp: Any, offset: int) -> None:
        self._offsets[tp.partition] = offset

    async def on_rebalance(self, assigned: set[Any], *_: object) -> None:
        kept = {tp.partition for tp in assigned if tp.topic == self.table.changelog_topic_name}
        for partition in (self.data.keys() | self._offsets.keys()) - kept:
            self.data.pop(partition, None)
            self._offsets.pop(partition, None)


class StreamTable(faust.Table):
    def _new_store(self) -> StreamStore:
        return StreamStore("memory://", self.app, self, loop=self.loop)
