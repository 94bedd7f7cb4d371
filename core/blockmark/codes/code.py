"""The one interface behind every family of codes."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from blockmark.errors import ConfigError

DEFAULT_CODE = "bch:31,6"
MIN_LENGTH, MAX_LENGTH = 7, 127

Row = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]+\Z")]


class Code(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A code that is linear under XOR. Rows hold one hex digit for each symbol.

    A key stores all of it, which makes marked text independent of the libraries that built it.
    """

    name: Annotated[str, msgspec.Meta(pattern=r"\A(bch|rs|ldpc|conv):\d{1,3},\d{1,3}\Z")]
    radius: Annotated[int, msgspec.Meta(ge=0)]
    generator: tuple[Row, ...]
    """The codeword of each message bit, from the most significant, in reduced echelon form."""
    checks: tuple[Row, ...] = ()
    """The parity checks, for a code that is decoded from them."""

    def __post_init__(self) -> None:
        length, dimension = self.shape
        rows = (*self.generator, *self.checks)
        if not (
            MIN_LENGTH <= length <= MAX_LENGTH
            and self.alphabet in (2, 8, 16)
            and 0 < dimension < length
            and self.message_bits == dimension * self.symbol_bits
            and len(self.checks) == (length - dimension) * (self.family in ("ldpc", "conv"))
            and all(len(row) == length and int(max(row), 16) < self.alphabet for row in rows)
        ):
            raise ConfigError(f"the stored matrices do not have the shape of {self.name}")

    @property
    def family(self) -> str:
        return self.name.partition(":")[0]

    @property
    def shape(self) -> tuple[int, int]:
        """The symbols in a codeword, and in a message."""
        length, dimension = self.name.partition(":")[2].split(",")
        return int(length), int(dimension)

    @property
    def length(self) -> int:
        return self.shape[0]

    @property
    def alphabet(self) -> int:
        return self.length + 1 if self.family == "rs" else 2

    @property
    def symbol_bits(self) -> int:
        return self.alphabet.bit_length() - 1

    @property
    def message_bits(self) -> int:
        return len(self.generator)

    def encode(self, messages: Sequence[int]) -> NDArray[np.uint8]:
        """To shape (messages, length)."""
        packed = np.frombuffer(b"".join(message.to_bytes(16) for message in messages), np.uint8).reshape(-1, 16)
        words = np.zeros((len(messages), self.length), np.uint8)
        for bits, row in zip(
            np.unpackbits(packed, axis=1).T[-self.message_bits :], matrix(self.generator), strict=True
        ):
            words ^= bits[:, None] * row
        return words

    def message_of(self, codeword: NDArray[np.uint8]) -> int:
        message = 0
        for row in self.generator:
            place = len(row) - len(row.lstrip("0"))
            message = message << 1 | bool(codeword[place] & int(row[place], 16))
        return message


def matrix(rows: Sequence[str]) -> NDArray[np.uint8]:
    return np.array([list(bytes.fromhex("0" + "0".join(row))) for row in rows], np.uint8)
