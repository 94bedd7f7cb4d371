"""A register's worth of float32 values, which Numba keeps there.

Numba vectorises loops over memory, but cannot carry vectors from one turn of a loop to the next, which
the lattice needs. No result depends on the width.
"""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

WIDEST = 16
_FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
WIDTH = WIDEST if "+avx512f" in _FEATURES else 8
_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)


class _LanesType(types.Type):  # type: ignore[misc]
    pass


_LANES = _LanesType("lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _row_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.gep(builder.bitcast(data, _VECTOR.as_pointer()), [arguments[1]])


@intrinsic
def load(_typing: Any, rows: Any, _row: Any) -> Any:
    """Row `row` of a contiguous (n, WIDTH) array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_row_address(context, builder, signature, arguments), align=4)

    return _LANES(rows, types.intp), emit


@intrinsic
def store(_typing: Any, rows: Any, _row: Any, _value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _row_address(context, builder, signature, arguments), align=4)

    return types.void(rows, types.intp, _LANES), emit


@intrinsic
def splat(_typing: Any, _value: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))

    return _LANES(types.float32), emit


@intrinsic
def multiply_add(_typing: Any, _a: Any, _b: Any, _c: Any) -> Any:
    """a * b + c"""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{WIDTH}f32")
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
