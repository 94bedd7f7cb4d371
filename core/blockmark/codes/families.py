"""Builds a code from its name: FAMILY:LENGTH,DIMENSION."""

import functools
import itertools
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from blockmark.codes.code import MAX_LENGTH, MIN_LENGTH, Code
from blockmark.errors import ConfigError

DEFAULT_SHAPES = {"bch": "31,6", "rs": "15,2", "ldpc": "32,8", "conv": "28,8"}
# For 2, 3 and 4 output bits a step: the taps with the best free distance at constraint length 7.
_TAPS = {2: (0o171, 0o133), 3: (0o171, 0o133, 0o165), 4: (0o117, 0o127, 0o155, 0o171)}
_TAIL = 6
_CHECKS_A_BIT = 3
_GRAPHS_TRIED = 12

# A generator matrix with a row for each message bit, the radius, and the parity checks to keep.
Parts = tuple[Any, int, Any]


@functools.cache
def build_code(name: str) -> Code:
    family, _, shape = name.lower().replace(" ", "").partition(":")
    numbers = re.fullmatch(r"(\d{1,3}),(\d{1,3})", shape or DEFAULT_SHAPES.get(family, ""))
    if family not in _BUILDERS or not numbers:
        raise ConfigError(f"code {name!r} is not FAMILY:N,K, such as bch:31,6; the families are {', '.join(_BUILDERS)}")
    length, dimension = map(int, numbers.groups())
    if not (MIN_LENGTH <= length <= MAX_LENGTH and 0 < dimension < length):
        raise ConfigError(f"code {name}: N must be from {MIN_LENGTH} to {MAX_LENGTH}, and K from 1 to N - 1")
    generator, radius, checks = _BUILDERS[family](length, dimension)
    return Code(f"{family}:{length},{dimension}", radius, _rows(generator), _rows(checks))


def _rows(matrix: Any) -> tuple[str, ...]:
    return tuple("".join(f"{symbol:x}" for symbol in row) for row in np.asarray(matrix).tolist())


def _field(order: int) -> Any:
    import galois

    # Compiling a field takes many seconds, far longer than the few small matrices here take in Python.
    return galois.GF(order, compile="python-calculate")


@functools.cache
def algebraic(family: str, length: int, dimension: int) -> Any:
    """galois' own BCH or Reed-Solomon code."""
    import galois

    field = _field(length + 1)
    _field(2)
    if family == "rs":
        return galois.ReedSolomon(length, dimension, field=field)
    return galois.BCH(length, dimension, extension_field=field)


def _bch(length: int, dimension: int) -> Parts:
    if length & length + 1:
        raise ConfigError(f"a BCH code's length is 7, 15, 31, 63 or 127, not {length}")
    try:
        code = algebraic("bch", length, dimension)
    except ValueError:
        raise ConfigError(f"there is no BCH code of length {length} and dimension {dimension}") from None
    return code.G, code.t, ()


def _reed_solomon(length: int, dimension: int) -> Parts:
    if length not in (7, 15):
        raise ConfigError(f"a Reed-Solomon code's length is 7 or 15, for a split into 8 or 16 parts, not {length}")
    code = algebraic("rs", length, dimension)
    return [row * code.field(1 << bit) for row in code.G for bit in range(length.bit_length())[::-1]], code.t, ()


def _convolutional(length: int, dimension: int) -> Parts:
    outputs, rest = divmod(length, dimension + _TAIL)
    if rest or outputs not in _TAPS:
        raise ConfigError(f"a convolutional code's N is 2, 3 or 4 times (K + {_TAIL}), as in conv:28,8")
    response = [taps >> delay & 1 for delay in range(_TAIL, -1, -1) for taps in _TAPS[outputs]]
    steps = [np.pad(response, (step * outputs, (dimension - 1 - step) * outputs)) for step in range(dimension)]
    generator = _field(2)(steps).row_reduce()
    return generator, _radius(generator), generator.null_space()


def _ldpc(length: int, dimension: int) -> Parts:
    """The best of a few random graphs in which each bit has three checks, and few bits share two."""
    if length - dimension < 2 * _CHECKS_A_BIT:
        raise ConfigError(f"an LDPC code's N must exceed its K by at least {2 * _CHECKS_A_BIT}")
    rng = np.random.default_rng([length, dimension])
    codes: list[Parts] = []
    while len(codes) < _GRAPHS_TRIED:
        checks = np.zeros((length - dimension, length), np.int64)
        for bit in range(length):
            for _ in range(_CHECKS_A_BIT):
                shared = checks @ checks[checks[:, bit] == 1].sum(axis=0)
                cost = length * checks[:, bit] + 2 * shared + checks.sum(axis=1) + 1.5 * rng.random(len(checks))
                checks[cost.argmin(), bit] = 1
        generator = _field(2)(checks).null_space()
        if len(generator) == dimension:
            codes.append((generator, _radius(generator), checks))
    return max(codes, key=lambda code: code[1])


def _radius(generator: Any) -> int:
    """From the lightest codeword: among all of a small code's, or else among the sums of up to three rows."""
    rows = [int(row, 2) for row in _rows(generator)]
    counts = range(1, (len(rows) if len(rows) <= 14 else 3) + 1)
    sums = (functools.reduce(operator.xor, some) for count in counts for some in itertools.combinations(rows, count))
    return (min(map(int.bit_count, sums)) - 1) // 2


_BUILDERS: dict[str, Callable[[int, int], Parts]] = {
    "bch": _bch,
    "rs": _reed_solomon,
    "ldpc": _ldpc,
    "conv": _convolutional,
}
