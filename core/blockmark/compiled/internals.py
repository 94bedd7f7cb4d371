"""All that relies on parts of Numba and llvmlite which may change without notice. pyproject.toml bounds the version.

Most of it is for lanes: a register's worth of float32 or int8 values, which Numba keeps there. Numba vectorises loops
over memory, but cannot carry vectors from one turn of a loop to the next, which the lattice needs. No result depends
on the width.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

import numba
from numba import types
from numba.extending import intrinsic, register_model

from blockmark.errors import ConfigError


def _unsupported(cause: str) -> ConfigError:
    return ConfigError(f"Numba {numba.__version__} {cause}; install a version within Blockmark's requirements")


def _private(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except ImportError, AttributeError:
        raise _unsupported(f"lacks {name}") from None


ir = _private("llvmlite.ir")
_declare_function = _private("numba.core.cgutils:get_or_insert_function")
_PrimitiveModel = _private("numba.extending:models.PrimitiveModel")
# These are called only while compiling, where their absence would be one line in pages of Numba's own errors.
_private("numba.core.base:BaseContext.make_array")
for _method in (
    *("bitcast", "call", "ctpop", "fcmp_ordered", "gep", "insert_element"),
    *("load", "select", "shuffle_vector", "store", "trunc"),
):
    _private(f"llvmlite.ir:IRBuilder.{_method}")
_private("numba.core.options:DefaultOptions._nrt")
NO_REFERENCE_COUNTS = {"_nrt": False}


def compile_with_cache(function: Callable[..., Any], version: str, options: dict[str, Any]) -> Any:
    """Returns `njit` of the function, with machine code that is kept apart from that of any other `version`."""
    function.__qualname__ += f"_{version}"
    compiled = numba.njit(cache=True, **options)(function)
    try:
        file_name = compiled._cache._impl.filename_base
    except AttributeError:
        file_name = ""
    if version not in file_name:
        raise _unsupported("does not name its cache's files after the function, so it could run outdated code")
    return compiled


@intrinsic
def popcount(_typing: Any, _word: Any) -> Any:
    """Counts the bits that are set in a 64-bit word."""
    return types.int64(types.uint64), lambda _context, builder, _signature, arguments: builder.ctpop(arguments[0])


WIDEST = 16
_FEATURES = _private("numba:config.CPU_FEATURES")
if _FEATURES is None:
    _FEATURES = _private("llvmlite.binding:get_host_cpu_features")().flatten()
WIDTH = WIDEST if "+avx512f" in _FEATURES else 8
BYTE_WIDTH = 32
_VECTOR, _BYTE_VECTOR = ir.VectorType(ir.FloatType(), WIDTH), ir.VectorType(ir.IntType(8), BYTE_WIDTH)


class _LanesType(types.Type):  # type: ignore[misc]
    pass


_LANES, _BYTE_LANES = _LanesType("lanes"), _LanesType("byte lanes")
_LANES_OF = {types.float32: _LANES, types.int8: _BYTE_LANES}
_VECTOR_OF = {_LANES: _VECTOR, _BYTE_LANES: _BYTE_VECTOR}
register_model(_LanesType)(lambda manager, kind: _PrimitiveModel(manager, kind, _VECTOR_OF[kind]))


def _row_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    vector = _VECTOR_OF[_LANES_OF[signature.args[0].dtype]]
    return builder.gep(builder.bitcast(data, vector.as_pointer()), [arguments[1]])


@intrinsic
def load(_typing: Any, rows: Any, _row: Any) -> Any:
    """Returns row `row` of a contiguous array: (n, WIDTH) of float32, or (n, BYTE_WIDTH) of int8."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_row_address(context, builder, signature, arguments), align=1)

    return _LANES_OF[rows.dtype](rows, types.intp), emit


@intrinsic
def store(_typing: Any, rows: Any, _row: Any, _value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _row_address(context, builder, signature, arguments), align=1)

    return types.void(rows, types.intp, _LANES_OF[rows.dtype]), emit


@intrinsic
def splat(_typing: Any, value: Any) -> Any:
    """Returns lanes that all hold this float32 or int8."""
    lanes = _LANES_OF[value]
    vector = _VECTOR_OF[lanes]

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(vector(None), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), vector.count)(None))

    return lanes(value), emit


@intrinsic
def multiply_add(_typing: Any, _a: Any, _b: Any, _c: Any) -> Any:
    """Returns a * b + c."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        function = _declare_function(builder.module, kind, f"llvm.fmuladd.v{WIDTH}f32")
        return builder.call(function, arguments)

    return _LANES(_LANES, _LANES, _LANES), emit


@intrinsic
def choose(_typing: Any, _bits: Any, _if_one: Any, _if_zero: Any) -> Any:
    """Lane i comes from `if_one` if bit i of `bits` is set."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        mask = builder.bitcast(builder.trunc(arguments[0], ir.IntType(WIDTH)), ir.VectorType(ir.IntType(1), WIDTH))
        return builder.select(mask, arguments[1], arguments[2])

    return _LANES(types.uint16, _LANES, _LANES), emit


@intrinsic
def minimum(_typing: Any, _a: Any, _b: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments), *arguments)

    return _LANES(_LANES, _LANES), emit


def _on_byte_lanes(instruction: str) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_BYTE_VECTOR, [_BYTE_VECTOR] * 2)
        return builder.call(_declare_function(builder.module, kind, f"llvm.{instruction}.v{BYTE_WIDTH}i8"), arguments)

    return _BYTE_LANES(_BYTE_LANES, _BYTE_LANES), emit


@intrinsic
def saturating_add(_typing: Any, _a: Any, _b: Any) -> Any:
    """Adds lanes of int8. A sum stops at -128 and at 127."""
    return _on_byte_lanes("sadd.sat")


@intrinsic
def maximum(_typing: Any, _a: Any, _b: Any) -> Any:
    """Returns the larger of each two lanes of int8."""
    return _on_byte_lanes("smax")
