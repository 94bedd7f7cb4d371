"""Puts a stream's pieces in order, once each."""

import zlib
from array import array
from collections.abc import Iterator

import msgspec

from blockmark import InputError
from blockmark_stream.records.events import Content

# Pieces that wait for an earlier one. Beyond either bound, the missing piece is given up.
WINDOW_PIECES = 256
WINDOW_SIZE = 1 << 17
# Of the pieces already used, this many of the first and the latest can be compared with a repeat.
_FIRST_KNOWN, _LATEST_KNOWN = 32, 224
_SKIPPED = bytes(2)


class Piece(msgspec.Struct, array_like=True):
    content: Content
    final: bool

    def digest(self) -> bytes:
        return (checksum(self.content, self.final) % 0xFFFF + 1).to_bytes(2, "big")


def checksum(content: Content, before: int = 0) -> int:
    """Running it over the pieces of a text gives the same as running it over the whole."""
    return zlib.crc32(content.encode() if isinstance(content, str) else array("I", content), before)


class Order(msgspec.Struct, array_like=True):
    next_seq: int = 0
    final_seq: int | None = None
    early: dict[int, Piece] = {}
    digests: bytes = b""
    missing: int = 0

    @property
    def waiting_bytes(self) -> int:
        """The most memory that the waiting pieces can take."""
        return sum(len(p.content) * (4 if isinstance(p.content, str) else 40) + 200 for p in self.early.values())

    def is_repeat(self, seq: int, piece: Piece) -> bool:
        """Raises InputError if `seq` is known with other content, or was given up."""
        if seq in self.early:
            known = self.early[seq].digest()
        elif seq >= self.next_seq:
            return False
        else:
            place = seq if seq < _FIRST_KNOWN else len(self.digests) // 2 - (self.next_seq - seq)
            if place < min(seq, _FIRST_KNOWN):
                return True
            known = self.digests[2 * place : 2 * place + 2]
        if known == _SKIPPED:
            raise InputError("late_piece", f"piece {seq} came after the stream had gone on without it")
        if known != piece.digest():
            raise InputError(
                "conflicting_piece",
                f"piece {seq} is known with other content; a new text needs a higher revision",
            )
        return True

    def add(self, seq: int, piece: Piece) -> None:
        if self.final_seq is not None and (seq > self.final_seq or piece.final):
            raise InputError("conflicting_piece", f"piece {seq} disagrees with final piece {self.final_seq}")
        if piece.final:
            if self.early and max(self.early) > seq:
                raise InputError("conflicting_piece", f"piece {seq} is final, but {max(self.early)} is known")
            self.final_seq = seq
        self.early[seq] = piece

    def take(self, *, give_up: bool = False) -> Iterator[Piece]:
        """Yields the pieces that are now in order or, with `give_up`, all that have arrived."""
        while self.early:
            if self.next_seq not in self.early:
                size = sum(len(piece.content) for piece in self.early.values())
                if not give_up and len(self.early) <= WINDOW_PIECES and size <= WINDOW_SIZE:
                    return
                gap = min(self.early) - self.next_seq
                self.missing += gap
                self._pass(gap, _SKIPPED)
            piece = self.early.pop(self.next_seq)
            self._pass(1, piece.digest())
            yield piece

    def _pass(self, count: int, digest: bytes) -> None:
        self.next_seq += count
        digests = self.digests + digest * min(count, _FIRST_KNOWN + _LATEST_KNOWN)
        self.digests = digests[: 2 * _FIRST_KNOWN] + digests[2 * _FIRST_KNOWN :][-2 * _LATEST_KNOWN :]
