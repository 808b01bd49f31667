"""Records of arrays and numbers that Python fills in and a kernel reads through one pointer."""

from typing import Annotated, Any, ClassVar, dataclass_transform, get_args, get_origin

import numpy as np

Floats = Annotated[np.ndarray, np.float32, 1]
Matrix = Annotated[np.ndarray, np.float32, 2]
Ints = Annotated[np.ndarray, np.int64, 1]
Indices = Annotated[np.ndarray, np.uint64, 1]
"""Unsigned, so that numba does not test each for whether it counts from the end."""
IntMatrix = Annotated[np.ndarray, np.int64, 2]
Flags = Annotated[np.ndarray, np.bool_, 1]
FlagMatrix = Annotated[np.ndarray, np.bool_, 2]

WORDS_PER_FIELD = 3
"""A number or an address, and then up to two lengths."""


@dataclass_transform(kw_only_default=True)
class Struct:
    """Its fields are ints, floats, arrays, other structs, and lists of those. Arrays are shared, not copied.

    :ivar address: what a kernel is called with
    """

    fields: ClassVar[dict[str, tuple[int, Any]]]
    """Each field's first word and its annotation."""

    def __init_subclass__(cls) -> None:
        annotations = enumerate(cls.__annotations__.items())
        cls.fields = {name: (index * WORDS_PER_FIELD, kind) for index, (name, kind) in annotations}

    def __init__(self, **values: Any) -> None:
        self._words = np.zeros(len(self.fields) * WORDS_PER_FIELD, np.int64)
        self._lists: dict[str, np.ndarray] = {}
        self.address: int = self._words.ctypes.data
        for name in self.fields:
            setattr(self, name, values[name])

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.fields:
            first, kind = self.fields[name]
            if kind is int or kind is float:
                self._words.view(np.float64 if kind is float else np.int64)[first] = value
            else:
                words = self._words_of(name, kind, value)
                self._words[first : first + len(words)] = words
        vars(self)[name] = value  # Which also keeps its memory alive.

    def _words_of(self, name: str, kind: Any, value: Any) -> tuple[int, ...]:
        if get_origin(kind) is list:
            addresses = self._lists[name] = np.array([item.address for item in value], np.int64)
            return addresses.ctypes.data, len(value)
        if get_origin(kind) is not Annotated:
            return (value.address,)
        _, dtype, ndim = get_args(kind)
        if value.dtype != dtype or value.ndim != ndim or not value.flags.c_contiguous:
            raise TypeError(f"{name} must be a contiguous {ndim}-d array of {dtype.__name__}")
        return value.ctypes.data, *value.shape

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.fields}

    def __setstate__(self, values: dict[str, Any]) -> None:
        Struct.__init__(self, **values)


def scratch(size: int) -> np.ndarray:
    """Float32 zeros that start on a cache line, and share none with another thread's array."""
    memory = np.zeros(size + 32, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + size]
