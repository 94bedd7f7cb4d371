"""Output records: updates and alerts, with ids that are the same whenever they are made again."""

import contextlib
import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec

from blockmark import ConfigError, Result
from blockmark.result import Verdict

encode = msgspec.json.Encoder().encode

# What a record is about: a stream's id, or an author's name as bytes, so that the two can never be confused.
Subject = str | bytes


class Update(msgspec.Struct, gc=False):
    """The fields are described in docs/records.md."""

    id: str
    # Those of Result, in its order.
    final: bool
    verdict: Verdict
    p_value: float
    tokens: int
    key_id: str | None
    scheme: str | None
    payload: int | None
    payload_confidence: float | None
    label: str | None
    blocks: int
    blocks_matched: int
    match_ratio: float | None
    block_map: str
    spans: tuple[tuple[int, int], ...]

    revision: int
    missing_pieces: int
    incomplete: bool
    update_seq: int
    update_id: str

    @property
    def subject(self) -> Subject:
        return self.id


class Pooled(Update, gc=False):
    """An author's update. In JSON its `id` is named `author`."""

    id: str = msgspec.field(name="author")
    posts: int

    @property
    def subject(self) -> Subject:
        return self.id.encode()


class Erasure(msgspec.Struct, gc=False):
    """Stands among the updates for an id whose earlier results are to be erased."""

    id: str
    deleted: bool = True

    @property
    def subject(self) -> Subject:
        return self.id


class AuthorErasure(Erasure, gc=False):
    id: str = msgspec.field(name="author")

    @property
    def subject(self) -> Subject:
        return self.id.encode()


class Alert(msgspec.Struct, gc=False):
    alert_id: str
    update: Update

    def to_json(self) -> bytes:
        return encode({"alert_id": self.alert_id, **msgspec.json.decode(encode(self.update))})


def stable_id(*parts: object) -> str:
    return hashlib.blake2s(encode(parts), digest_size=12).hexdigest()


class UpdateMaker:
    """Makes updates that carry the user's passed fields beside our own."""

    def __init__(self, passed: Sequence[str] = ()) -> None:
        for name in passed:
            if name in (*Update.__struct_fields__, "alert_id", "deleted", "posts") or passed.count(name) > 1:
                raise ConfigError(f"cannot pass the field {name!r}: updates already have one of that name")
        names = {f"passed_{number}": name for number, name in enumerate(passed)}
        self._kind: Any = Update
        try:
            if passed:
                self._kind = msgspec.defstruct("Update", list(names), bases=(Update,), rename=names)
        except ValueError as error:
            raise ConfigError(f"cannot pass these fields: {error}") from None
        self._unset = (None,) * len(passed)

    def __call__(
        self,
        stream_id: str,
        result: Result,
        revision: int,
        checksum: int,
        passed: tuple[bytes | None, ...],
        missing: int = 0,
        incomplete: bool = False,
        number: int | None = None,
    ) -> Update:
        """`checksum` covers the content, so two texts under one id never share an `update_id`.

        `number` is a stream's count of updates. A whole post is numbered as if each block had had one.
        """
        if self._unset:
            # A stream may have been opened under another list of fields.
            values = passed if len(passed) == len(self._unset) else self._unset
            copied = [value and msgspec.Raw(value) for value in values]
        else:
            copied = []
        own = msgspec.structs.astuple(result)
        update_id = stable_id(stream_id, own, revision, checksum, missing, incomplete, copied)
        update: Update = self._kind(
            stream_id, *own, revision, missing, incomplete, number or result.blocks + 1, update_id, *copied
        )
        return update


def finals_of(updates: Sequence[Update | Erasure]) -> list[Update]:
    """The final results of streams and posts, without those of authors."""
    return [update for update in updates if isinstance(update, Update) and update.final and type(update) is not Pooled]


_DECODERS: list[Any] = [msgspec.json.Decoder(kind) for kind in (Update, Pooled, Erasure, AuthorErasure)]


def decode_update(data: bytes) -> Update | Erasure:
    """Raises ValueError for anything that is not a record of the updates topic, or an alert."""
    for decoder in _DECODERS:
        with contextlib.suppress(msgspec.ValidationError):
            record: Update | Erasure = decoder.decode(data)
            if isinstance(record, Update) or b'"deleted"' in data:
                return record
    raise ValueError("not an update")
