"""The records that the step makes: updates, erasures and alerts. Their ids are the same at every replay."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import msgspec

from blockmark import Result
from blockmark_stream.records.subjects import Subject

encode = msgspec.json.Encoder().encode

# In JSON, the field that holds a subject's name also tells its kind.
_NAME_FIELDS = {"post": b'"id"', "author": b'"author"'}
_UPDATE = b'{%b:%b,%b,"revision":%d,"missing_pieces":%d,"incomplete":%b,"update_seq":%d,"update_id":"%b"%b}'

# An update's id covers this many of its result's fields, from the first. The others follow from those, or the ledger.
IDENTIFYING_FIELDS = Result.__struct_fields__.index("issuer")

FollowUpKind = Literal["second_look", "receipt"]


class Source(msgspec.Struct, gc=False):
    """Where a flagged text came from, so that its spans can be shown."""

    text: str | None
    """A whole post's text, empty if it was sent as tokens. None for a stream, or if an earlier update had it."""
    first_offset: int
    last_offset: int


class Update(msgspec.Struct, gc=False):
    """What is known of a post or an author at one moment. docs/records.md describes its JSON."""

    subject: Subject
    result: Result
    update_id: str
    update_seq: int
    revision: int = 0
    missing_pieces: int = 0
    incomplete: bool = False
    posts: int | None = None
    """The number of posts in an author's pool."""
    passed: dict[str, msgspec.Raw | None] | None = None
    """The user's own fields, which are copied from the events."""
    source: Source | None = None
    """Set for a flagged post. It is for runners, and is no part of the JSON."""
    follow_up: FollowUpKind | None = None
    """Why it comes after its post's final update."""
    post_ids: Sequence[str] = ()
    """The posts that a flagged author's case rests on."""
    author: str | None = None
    stamp: float = 0.0
    """A post's author, and the timestamp of the subject's first event. Both are for erasure, and not in the JSON."""

    def to_json(self) -> bytes:
        """The result's fields stand beside its own. Splicing them takes half the time of a joint dictionary."""
        if self.posts is not None:
            extra = b',"posts":%d,"post_ids":%b' % (self.posts, encode(self.post_ids))
        elif own := ({**(self.passed or {}), "follow_up": self.follow_up} if self.follow_up else self.passed):
            extra = b"," + _members_of(encode(own))
        else:
            extra = b""
        return _UPDATE % (
            _NAME_FIELDS[self.subject.kind],
            encode(self.subject.name),
            _members_of(encode(self.result)),
            self.revision,
            self.missing_pieces,
            b"true" if self.incomplete else b"false",
            self.update_seq,
            self.update_id.encode(),
            extra,
        )


class Erasure(msgspec.Struct, gc=False):
    """Stands among the updates for a subject whose earlier results are to be erased."""

    subject: Subject
    stamp: float = 0.0
    """The timestamp of the deletion in a log. It is no part of the JSON."""

    def to_json(self) -> bytes:
        return b'{%b:%b,"deleted":true}' % (_NAME_FIELDS[self.subject.kind], encode(self.subject.name))


class Alert(msgspec.Struct, gc=False):
    """The update at which a subject was first flagged, or a later one that settles its receipt."""

    alert_id: str
    update: Update
    is_repeat: bool = False
    """Whether it is such a later one. That is no part of the JSON."""

    @property
    def subject(self) -> Subject:
        return self.update.subject

    def to_json(self) -> bytes:
        return b'{"alert_id":%b,%b}' % (encode(self.alert_id), _members_of(self.update.to_json()))


Published = Update | Erasure | Alert


def finals_among(records: Iterable[Published]) -> list[Update]:
    """Returns the final updates of posts, without those of authors."""
    return [u for u in records if type(u) is Update and u.result.final and u.subject.kind == "post"]


class Envelope(msgspec.Struct):
    """The fields that an update's JSON has beside its subject and its result."""

    update_id: str
    update_seq: int
    revision: int
    missing_pieces: int
    incomplete: bool
    follow_up: FollowUpKind | None = None


class _Heading(msgspec.Struct):
    id: str | None = None
    author: Any = None
    """A post may have one too, of any type, as a passed field."""
    posts: int | None = None
    post_ids: Any = ()
    deleted: bool = False
    alert_id: str | None = None


RESERVED_FIELDS = frozenset(
    {*Result.__struct_fields__, *Envelope.__struct_fields__, "id", "posts", "deleted", "alert_id"}
)

_decode_heading = msgspec.json.Decoder(_Heading).decode
_decode_envelope = msgspec.json.Decoder(Envelope).decode
_decode_result = msgspec.json.Decoder(Result).decode


def _members_of(json_object: bytes) -> bytes:
    return json_object[1:-1]


def from_json(data: bytes) -> Published:
    """Reads what `to_json` wrote, apart from passed fields. Raises ValueError for anything else."""
    heading = _decode_heading(data)
    if heading.id is not None:
        subject = Subject("post", heading.id)
    else:
        subject = Subject("author", msgspec.convert(heading.author, str))
    if heading.deleted:
        return Erasure(subject)
    envelope = msgspec.structs.asdict(_decode_envelope(data))
    update = Update(subject, _decode_result(data), posts=heading.posts, **envelope)
    if subject.kind == "author":
        update.post_ids = msgspec.convert(heading.post_ids, tuple[str, ...])
    return update if heading.alert_id is None else Alert(heading.alert_id, update)


def stable_id(*parts: object) -> str:
    return hashlib.blake2s(encode(parts), digest_size=12).hexdigest()
