"""How numba compiles a kernel, and how it reads a `Struct`."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar, get_args, get_origin

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core.typing.templates import AttributeTemplate

from vecmask.kernels.arguments import Struct

Function = TypeVar("Function", bound=Callable[..., Any])

_WORD = ir.IntType(64)
OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True}
"""Dividing by 0 gives infinity, as in NumPy, where Python would raise."""


def kernel(function: Function) -> Function:
    """A product and a sum may be fused. NaN and infinity keep their meaning."""
    return _compiled(function, {"contract"})


def reduction(function: Function) -> Function:
    """A kernel that may also add its terms in any order, which lets a sum vectorise."""
    return _compiled(function, {"contract", "reassoc"})


def _compiled(function: Any, fastmath: set[str]) -> Any:
    options: dict[str, Any] = OPTIONS | {"fastmath": fastmath, "no_cfunc_wrapper": True}
    return numba.njit(function, **options)


class StructType(types.Type):
    """A pointer to a struct's words."""

    def __init__(self, cls: type[Struct]) -> None:
        self.cls = cls
        super().__init__(cls.__name__)


def numba_type(kind: Any) -> Any:
    """For the annotation of a field or an argument."""
    if get_origin(kind) is list:
        return types.Array(StructType(*get_args(kind)), 1, "C")
    if get_origin(kind) is Annotated:
        _, dtype, ndim = get_args(kind)
        return types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C")
    return {int: types.int64, float: types.float64}.get(kind) or StructType(kind)


@extending.register_model(StructType)
class _StructModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, struct: StructType) -> None:
        super().__init__(manager, struct, _WORD.as_pointer())


@extending.infer_getattr
class _FieldTypes(AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> Any:  # type: ignore[override]
        return numba_type(struct.cls.fields[name][1])


@extending.lower_getattr_generic(StructType)
def _load_field(context: Any, builder: Any, struct: StructType, words: Any, name: str) -> Any:
    first, kind = struct.cls.fields[name]
    field = numba_type(kind)

    def load(offset: int, as_type: Any = _WORD) -> Any:
        value = builder.load(
            builder.bitcast(builder.gep(words, [_WORD(first + offset)]), as_type.as_pointer())
        )
        value.set_metadata("invariant.load", builder.module.add_metadata([]))  # No kernel changes a field.
        return value

    if not isinstance(field, types.Array):
        return load(0, context.get_value_type(field))
    shape = [load(1 + axis) for axis in range(field.ndim)]
    return array_at(context, builder, field, load(0, context.get_data_type(field.dtype).as_pointer()), shape)


def array_at(context: Any, builder: Any, array_type: Any, data: Any, shape: list[Any]) -> Any:
    """A contiguous array over memory that something else owns."""
    item = _WORD(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))
    strides = [builder.mul(shape[1], item), item] if len(shape) == 2 else [item]
    array = context.make_array(array_type)(context, builder)
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=item, meminfo=None)
    return array._getvalue()
