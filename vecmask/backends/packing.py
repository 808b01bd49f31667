"""Bytes for what cannot go through the shared buffers: infos, calls and their results."""

import copyreg
import io
import marshal
import pickle
from typing import Any

import cloudpickle
import numpy as np

_PLAIN = frozenset({bool, int, float, str, type(None)})
_NUMBERS = frozenset(map(np.dtype, "?bBhHiIlLqQefd"))
_NUMPY = frozenset({np.ndarray, *(dtype.type for dtype in _NUMBERS)})
_PICKLE_MARK = pickle.PROTO[0]


def pack_flat_infos(extras: list[Any]) -> bytes | None:
    """A step's extras, if they are only infos of numbers, text and arrays. It is quicker than pickle.

    marshal writes an array as its bytes, so a list goes along of what to turn back.
    """
    arrays = []
    for _, info, start, pickled in extras:
        if start is not None or pickled is not None or type(info) is not dict:
            return None
        for key, value in info.items():
            cls = type(value)
            if type(key) is not str:
                return None
            if cls in _PLAIN:
                continue
            if cls not in _NUMPY or value.dtype not in _NUMBERS:
                return None
            arrays.append((info, key, value.dtype.char, value.shape if cls is np.ndarray else None))
    try:
        return marshal.dumps((extras, arrays))
    except ValueError:  # An array that is not contiguous.
        return None


def unpack(payload: bytes) -> Any:
    if payload[0] == _PICKLE_MARK:
        return pickle.loads(payload)
    extras, arrays = marshal.loads(payload)
    for info, key, code, shape in arrays:
        array = np.ndarray(shape or (), code, bytearray(info[key]))
        info[key] = array[()] if shape is None else array
    return extras


def _reduce_array(array: np.ndarray) -> Any:
    """NumPy's own reduction pickles the dtype as an object, which costs more than a small env's step."""
    dtype = array.dtype
    if dtype.kind in "biuf" and dtype.isnative:
        return np.ndarray, (array.shape, dtype.char, bytearray(array.tobytes()))
    return array.__reduce__()


def _reduce_scalar(scalar: np.generic) -> Any:
    return type(scalar), (scalar.item(),)


class Packer:
    """Pickles a worker's replies: quickly where it can, and with cloudpickle where it must."""

    def __init__(self) -> None:
        self._stream = io.BytesIO()
        self._pickler = pickle.Pickler(self._stream, pickle.HIGHEST_PROTOCOL)
        self._pickler.dispatch_table = {
            **copyreg.dispatch_table,
            **dict.fromkeys((np.bool_, np.int32, np.int64, np.float32, np.float64), _reduce_scalar),
            np.ndarray: _reduce_array,
        }

    def pack(self, value: Any) -> bytes:
        try:
            self._pickler.dump(value)
            return self._stream.getvalue()
        except (pickle.PicklingError, AttributeError, TypeError):
            # A lambda, or a class that came by value from a script or a notebook.
            return cloudpickle.dumps(value)
        finally:
            self._pickler.clear_memo()
            self._stream.seek(0)
            self._stream.truncate()


class ByValue:
    """Carries a function into a worker: by cloudpickle if it must be pickled, and untouched through a fork.

    It is unpickled only when called, so that a failure is reported for the env that it belongs to.
    """

    def __init__(self, function: Any) -> None:
        self._function = function

    def __getstate__(self) -> dict[str, bytes]:
        return {"_function": cloudpickle.dumps(self._function)}

    def __call__(self) -> Any:
        return (unpack(self._function) if isinstance(self._function, bytes) else self._function)()
