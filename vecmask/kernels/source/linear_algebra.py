"""Products, sums and searches."""

import numpy as np

from vecmask.kernels.arguments import LANES, Flags, Floats, Ints, Matrix
from vecmask.kernels.source.intrinsics import load, multiply_add, splat, store, transpose_4x4
from vecmask.kernels.source.jit import kernel, reduction

ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)
"""A bare Python number would make a float64 of all that it touches."""


@kernel
def product(a: Matrix, x: Matrix, bias: Floats, out: Matrix) -> None:
    """out = a x + bias, four rows and `LANES` columns at a time. `bias` may be empty.

    Each entry is summed in the order of k, so its rounding does not depend on the other columns.
    """
    last = a.shape[0] - 1
    for i0 in range(0, last + 1, 4):
        i1, i2, i3 = min(i0 + 1, last), min(i0 + 2, last), min(i0 + 3, last)  # The last row may repeat.
        b0, b1, b2, b3 = (bias[i0], bias[i1], bias[i2], bias[i3]) if bias.size else (ZERO, ZERO, ZERO, ZERO)
        for column in range(0, x.shape[1], LANES):
            s0, s1, s2, s3 = splat(b0), splat(b1), splat(b2), splat(b3)
            for k in range(x.shape[0]):
                lanes = load(x, k, column)
                s0, s1 = multiply_add(s0, a[i0, k], lanes), multiply_add(s1, a[i1, k], lanes)
                s2, s3 = multiply_add(s2, a[i2, k], lanes), multiply_add(s3, a[i3, k], lanes)
            store(s0, out, i0, column)
            store(s1, out, i1, column)
            store(s2, out, i2, column)
            store(s3, out, i3, column)


@kernel
def transpose(source: Matrix, target: Matrix) -> None:
    """Transpose one matrix into another. Both must have room for their rows and columns, padded."""
    for row in range(0, source.shape[0], 4):
        for column in range(0, source.shape[1], 4):
            transpose_4x4(source, row, column, target)


@reduction
def dot(a: Floats, b: Floats) -> np.float32:
    result = ZERO
    for i in range(a.size):
        result += a[i] * b[i]
    return result


@reduction
def total(values: Floats) -> np.float32:
    result = ZERO
    for i in range(values.size):
        result += values[i]
    return result


@kernel
def fill(values: np.ndarray, value: float | np.float32) -> None:
    for i in range(values.size):
        values[i] = value


@kernel
def copy(source: Floats, target: Floats) -> None:
    for i in range(source.size):
        target[i] = source[i]


@kernel
def add_to(target: Floats, source: Floats) -> None:
    for i in range(target.size):
        target[i] += source[i]


@kernel
def flatnonzero(flags: Flags, room: Ints) -> Ints:
    """Return the positions of the true flags. Long runs of false are skipped a vector at a time."""
    count = 0
    for start in range(0, flags.size, 256):
        run, has_any = flags[start : start + 256], False
        for i in range(run.size):
            has_any |= run[i]
        if not has_any:
            continue
        for i in range(run.size):
            if run[i]:
                room[count] = start + i
                count += 1
    return room[:count]
