"""Turn whatever holds a mask's numbers into NumPy arrays: tensors, lists, sets, arrays of objects."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from vecmask.masks.faults import NAME_ANOTHER, NotNumbers

_NUMERIC_KINDS = "biuf"


def as_array(value: Any) -> np.ndarray | None:
    """Return None unless the value is numbers in rows of one length."""
    if type(value) is np.ndarray and value.dtype.kind in _NUMERIC_KINDS:
        return value
    try:
        array = np.asarray(_plain(value))
    except (ValueError, TypeError):
        return None
    if array.dtype.kind in _NUMERIC_KINDS:
        return array
    return None


def arrays_in(value: Any) -> list[np.ndarray]:
    """Return the value as one array or, where its items differ in shape, as several in their order."""
    if type(value) is np.ndarray and value.dtype.kind in _NUMERIC_KINDS and value.ndim > 0:
        return [value]
    pending = [_plain(value)]
    arrays = []
    while pending:
        item = pending.pop()
        array = as_array(item)
        if array is not None and array.ndim > 0:
            arrays.append(array)
        elif isinstance(item, list):
            pending.extend(reversed(item))
        else:
            raise NotNumbers(value, "a list, array or tensor of numbers", NAME_ANOTHER)
    return arrays


def rows_in(value: Any) -> list[np.ndarray]:
    """Return the rows along the last axis of each array in the value. An empty array is one empty row."""
    rows: list[np.ndarray] = []
    for array in arrays_in(value):
        if array.size:
            rows.extend(array.reshape(-1, array.shape[-1]))
        else:
            rows.append(np.zeros(0, dtype=int))
    return rows


def long_axes(shape: Iterable[int]) -> tuple[int, ...]:
    """Return a shape without its axes of length 1, which change the order of no numbers."""
    return tuple(length for length in shape if length != 1)


def are_whole(numbers: np.ndarray) -> bool:
    return numbers.dtype.kind != "f" or bool(np.isfinite(numbers).all() and (numbers % 1 == 0).all())


def are_zero_or_one(numbers: np.ndarray) -> bool:
    return numbers.dtype == bool or bool((numbers == numbers.astype(bool)).all())


def has_sets(value: Any) -> bool:
    """Whether the value is or lists a set or a range. Those can hold legal values, but never flags."""
    if type(value) is np.ndarray:
        return False
    items = value if isinstance(value, list | tuple) else [value]
    return any(issubclass(cls, Set | range) for cls in set(map(type, items)))


def _plain(value: Any) -> Any:
    """Return any container of numbers as an array or as nested lists, and anything else as it is."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value
    if type(value) is list or type(value) is tuple:
        items = list(value)
    elif hasattr(value, "detach"):  # A tensor, which may have a gradient or be on a GPU.
        tensor = value.detach().cpu()
        if tensor.is_floating_point():  # NumPy lacks some of torch's floats, such as bfloat16.
            tensor = tensor.double()
        return tensor.numpy()
    elif hasattr(value, "tolist"):
        return _plain(value.tolist())
    elif hasattr(value, "__array__"):
        return _plain(np.asarray(value))
    elif isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        items = list(value)
    else:
        return value
    if not items or not hasattr(items[0], "__iter__"):
        return items
    if set(map(type, items)) == {tuple} and set(map(type, items[0])) == {int}:
        return items  # A list of combinations, which may be long.
    return [_plain(item) for item in items]
