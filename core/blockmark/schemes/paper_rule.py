"""The settings of the paper's detection rule."""

from dataclasses import dataclass

from blockmark.bounds import shifts_for
from blockmark.errors import ConfigError

DEFAULT_SHIFTS = 5


@dataclass(frozen=True, kw_only=True)
class PaperRule:
    """The paper's rule, for reproduction. It is not calibrated.

    Blocks are tried at rotations of up to `shifts`, or of as many as the paper's Equation 1 gives for `edit_rate`.
    A whole `threshold` is a count of matching blocks, and a float is a share of them.
    """

    shifts: int | None = None
    edit_rate: float | None = None
    threshold: int | float = 1

    def __post_init__(self) -> None:
        if self.shifts is not None and self.edit_rate is not None:
            raise ConfigError("give the paper's rule shifts or an edit rate, not both")
        if self.shift_range(1) < 0:
            raise ConfigError(f"shifts must be 0 or more, not {self.shifts}")
        if not (self.threshold >= 1 if isinstance(self.threshold, int) else 0 < self.threshold <= 1):
            raise ConfigError(f"a threshold is a count from 1, or a ratio above 0 and up to 1.0, not {self.threshold}")

    def shift_range(self, block_length: int) -> int:
        if self.edit_rate is not None:
            return shifts_for(block_length, self.edit_rate)
        return DEFAULT_SHIFTS if self.shifts is None else self.shifts

    def accepts(self, matched: int, blocks: int) -> bool:
        return (matched if isinstance(self.threshold, int) else matched / max(blocks, 1)) >= self.threshold
