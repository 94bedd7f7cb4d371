"""What a result or a stored state is about."""

from typing import Literal

import msgspec

# A post arrives whole or as a stream of pieces. A list is one of issued payloads, kept for the streams that use it.
# A doubt or a claim is a post's place in the queue for a second look or for its receipt.
Kind = Literal["post", "author", "list", "doubt", "claim"]


class Subject(msgspec.Struct, frozen=True, gc=False):
    """A post and an author may have the same name, and are still two subjects."""

    kind: Kind
    name: str
