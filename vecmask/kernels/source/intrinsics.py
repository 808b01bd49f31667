"""The few operations that numba has no word for, in LLVM's instructions. They suit any processor."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typing.templates import infer_global, make_concrete_template

from vecmask.kernels.arguments import LANES
from vecmask.kernels.source.jit import array_at

_FLOAT, _INT, _WORD = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_FLOAT, LANES)
_MATRIX, _FLOATS, _INTS = types.float32[:, ::1], types.float32[::1], types.int64[::1]
_CELL = _MATRIX, types.int64, types.int64


class _Lanes(types.Type):
    """`LANES` floats, in vector registers."""


@extending.register_model(_Lanes)
class _LanesModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: _Lanes) -> None:
        super().__init__(manager, lanes, _VECTOR)


_LANES = _Lanes("Lanes")


def _instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes a kernel of a function that emits its instructions."""
    signature = result(*parameters)

    def decorate(emit: Callable[..., Any]) -> Any:
        def kernel(*arguments: Any) -> Any:
            raise TypeError(f"only a kernel can call {emit.__name__}")

        infer_global(kernel, types.Function(make_concrete_template(emit.__name__, kernel, [signature])))
        extending.lower_builtin(kernel, *parameters)(lambda context, b, _, values: emit(context, b, *values))
        return kernel

    return decorate


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, *indices: Any) -> Any:
    view = context.make_array(array_type)(context, builder, array)
    return cgutils.get_item_pointer(context, builder, array_type, view, indices)


def _floats_at(context: Any, builder: Any, count: int, *cell: Any) -> Any:
    vector = ir.VectorType(_FLOAT, count)
    return builder.bitcast(_pointer(context, builder, _MATRIX, *cell), vector.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, places: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(places))(list(places)))


@_instruction(_MATRIX, _FLOATS, types.int64, types.int64)
def matrix(context: Any, builder: Any, room: Any, n_rows: Any, n_columns: Any) -> Any:
    """The start of `room`, as a matrix."""
    data = _pointer(context, builder, _FLOATS, room, _WORD(0))
    return array_at(context, builder, _MATRIX, data, [n_rows, n_columns])


@_instruction(_FLOATS, _MATRIX)
def flat(context: Any, builder: Any, array: Any) -> Any:
    """A matrix's rows, end to end."""
    view = context.make_array(_MATRIX)(context, builder, array)
    return array_at(context, builder, _FLOATS, view.data, [view.nitems])


def _splat(context: Any, builder: Any, value: Any) -> Any:
    first_lane = builder.insert_element(_VECTOR(ir.Undefined), value, _INT(0))
    return _shuffle(builder, first_lane, first_lane, [0] * LANES)


splat = _instruction(_LANES, types.float32)(_splat)
"""The same value in every lane."""


@_instruction(_LANES, *_CELL)
def load(context: Any, builder: Any, *cell: Any) -> Any:
    """The lanes that start at a row and a column of a matrix."""
    return builder.load(_floats_at(context, builder, LANES, *cell), align=4)


@_instruction(types.none, _LANES, *_CELL)
def store(context: Any, builder: Any, lanes: Any, *cell: Any) -> Any:
    builder.store(lanes, _floats_at(context, builder, LANES, *cell), align=4)
    return context.get_dummy_value()


@_instruction(_LANES, _LANES, types.float32, _LANES)
def multiply_add(context: Any, builder: Any, total: Any, factor: Any, lanes: Any) -> Any:
    """total + factor * lanes"""
    product = builder.fmul(_splat(context, builder, factor), lanes, flags=["contract"])
    return builder.fadd(total, product, flags=["contract"])


@_instruction(types.none, *_CELL, _MATRIX)
def transpose_4x4(context: Any, builder: Any, source: Any, row: Any, column: Any, target: Any) -> Any:
    """Copy the square that starts at a row and a column to its mirror image in `target`."""

    def line(array: Any, first: Any, offset: int, start: Any) -> Any:
        return _floats_at(context, builder, 4, array, builder.add(first, _WORD(offset)), start)

    a, b, c, d = (builder.load(line(source, row, offset, column), align=4) for offset in range(4))
    upper, lower = _shuffle(builder, a, b, range(8)), _shuffle(builder, c, d, range(8))
    for offset in range(4):
        mirrored = _shuffle(builder, upper, lower, range(offset, 16, 4))
        builder.store(mirrored, line(target, column, offset, row), align=4)
    return context.get_dummy_value()


@_instruction(types.float32, types.float32)
def low_bits_as_exponent(context: Any, builder: Any, value: Any) -> Any:
    """2^n, where n is the whole number in the last bits of `value`."""
    biased = builder.add(builder.bitcast(value, _INT), _INT(127))
    return builder.bitcast(builder.shl(biased, _INT(23)), _FLOAT)


@_instruction(types.int64, _INTS, types.int64)
def atomic_load(context: Any, builder: Any, array: Any, index: Any) -> Any:
    return builder.load_atomic(_pointer(context, builder, _INTS, array, index), "acquire", 8)


@_instruction(types.int64, _INTS, types.int64, types.int64, types.int64)
def compare_and_swap(context: Any, builder: Any, array: Any, index: Any, expected: Any, new: Any) -> Any:
    """Returns what was there."""
    pointer = _pointer(context, builder, _INTS, array, index)
    return builder.extract_value(builder.cmpxchg(pointer, expected, new, "seq_cst"), 0)
