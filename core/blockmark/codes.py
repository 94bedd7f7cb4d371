"""Error-correcting codes for the block scheme."""

from typing import Annotated, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from blockmark.errors import ConfigError

DEFAULT_CODE = "bch:31,6"


class Code(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A binary linear code.

    A key stores the generator matrix, which keeps galois off the start-up path and makes marked text
    independent of galois' version.
    """

    name: str
    radius: Annotated[int, msgspec.Meta(ge=0)]
    generator: tuple[Annotated[str, msgspec.Meta(pattern=r"\A[01]+\Z")], ...]

    def __post_init__(self) -> None:
        if self.name != DEFAULT_CODE:
            raise ConfigError(f"code {self.name!r} is not supported; use {DEFAULT_CODE}")
        if self.name.partition(":")[2] != f"{self.length},{self.message_bits}" or any(
            len(row) != self.length for row in self.generator
        ):
            raise ConfigError(f"the generator matrix does not have the shape of {self.name}")

    @classmethod
    def build(cls, name: str) -> Self:
        if name != DEFAULT_CODE:
            raise ConfigError(f"code {name!r} is not supported; use {DEFAULT_CODE}")
        import galois

        # Compiling a field for one small matrix would take longer than building it in Python.
        bch = galois.BCH(31, 6, extension_field=galois.GF(2**5, compile="python-calculate"))
        return cls(name, bch.t, tuple("".join(map(str, row)) for row in bch.G.tolist()))

    @property
    def length(self) -> int:
        return max(map(len, self.generator), default=0)

    @property
    def message_bits(self) -> int:
        return len(self.generator)

    def encode(self, messages: NDArray[np.intp]) -> NDArray[np.uint8]:
        """Messages of shape (...), most significant bit first, to codewords of shape (..., length)."""
        matrix = np.array([list(map(int, row)) for row in self.generator])
        bits = messages[..., None] >> np.arange(self.message_bits)[::-1] & 1
        return np.asarray(bits @ matrix % 2, np.uint8)
