"""Requests and replies between the trainer and a worker, as bytes."""

import copyreg
import io
import marshal
import pickle
import traceback
from collections.abc import Iterator
from itertools import chain
from typing import Any

import cloudpickle
import numpy as np

from vecmask.backends.rollouts import Chunk
from vecmask.errors import VecmaskError, WorkerError, one_line

_PLAIN_TYPES = frozenset({bool, int, float, str, type(None)})
_NUMBER_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefd"))
_NUMPY_TYPES = frozenset({np.ndarray, *(dtype.type for dtype in _NUMBER_DTYPES)})
_PICKLE_MARK = pickle.PROTO[0]


def pack_request(method: str, args: tuple[Any, ...] = ()) -> bytes:
    return cloudpickle.dumps((method, args))


def carry_out(request: bytes, host: Any) -> Any:
    """Call the method of the hosted object that a packed request names."""
    method, args = unpack(request)
    return getattr(host, method)(*args)


def pack_flat_infos(extras: list[Any]) -> bytes | None:
    """Pack a step's extras quicker than pickle can, if they are only infos of numbers, text and arrays.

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
            if cls in _PLAIN_TYPES:
                continue
            if cls not in _NUMPY_TYPES or value.dtype not in _NUMBER_DTYPES:
                return None
            shape = value.shape if cls is np.ndarray else None
            arrays.append((info, key, value.dtype.char, shape))
    try:
        return marshal.dumps((extras, arrays))
    except ValueError:  # An array that is not contiguous.
        return None


def unpack(payload: bytes) -> Any:
    """Return what was packed, by pickle or by `pack_flat_infos`."""
    if payload[0] == _PICKLE_MARK:
        return pickle.loads(payload)
    extras, arrays = marshal.loads(payload)
    for info, key, code, shape in arrays:
        if shape is None:
            info[key] = np.ndarray((), code, bytearray(info[key]))[()]
        else:
            info[key] = np.ndarray(shape, code, bytearray(info[key]))
    return extras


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

    def pack_result(self, result: Any) -> bytes:
        """Pack what a group has returned. If that cannot be pickled, the error names the env and the key."""
        try:
            return self.pack(result)
        except Exception as error:
            for index, description, value in _values_by_env(result):
                try:
                    self.pack(value)
                except Exception:
                    what = f"env {index} gave {description} that cannot leave its process: {one_line(error)}."
                    fix = "Return plain data, or use the dummy backend."
                    env_index = index if isinstance(index, int) else None
                    raise WorkerError(f"{what} {fix}", env_index, one_line(error)) from error
            raise

    def pack_failure(self, error: Exception) -> bytes:
        """Pack what the trainer is to raise. Call it while `error` is being handled."""
        if not isinstance(error, VecmaskError):
            error = WorkerError(f"a worker failed: {traceback.format_exc()}", cause=one_line(error))
        return self.pack(error)


def _values_by_env(result: Any) -> Iterator[tuple[Any, str, Any]]:
    """Yield each value of each env's infos in a result, and then all of that env's, with their names."""
    entries = result
    if isinstance(result, Chunk):
        entries = chain(*result.extras)
    for entry in entries:
        if not isinstance(entry, tuple):
            continue
        index, *parts = entry
        for part in parts:
            info = getattr(part, "reset_info", part)
            if isinstance(info, dict):
                for key, value in info.items():
                    yield index, f"a value under the key {key!r}", value
        yield index, "a value", parts


def _reduce_array(array: np.ndarray) -> Any:
    # NumPy's own reduction pickles the dtype as an object, which costs more than a small env's step.
    dtype = array.dtype
    if dtype.kind in "biuf" and dtype.isnative:
        return np.ndarray, (array.shape, dtype.char, bytearray(array.tobytes()))
    return array.__reduce__()


def _reduce_scalar(scalar: np.generic) -> Any:
    return type(scalar), (scalar.item(),)
