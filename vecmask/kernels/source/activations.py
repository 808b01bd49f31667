"""The activation functions with their slopes, on an exponential that vectorises."""

import math

import numpy as np

from vecmask.kernels.arguments import ELU, GELU, RELU, SILU, TANH, Layer
from vecmask.kernels.source.arrays import HALF, ONE, ZERO
from vecmask.kernels.source.intrinsics import low_bits_as_exponent
from vecmask.kernels.source.jit import kernel
from vecmask.kernels.structs import Floats

_TWO, _LARGEST_POWER = np.float32(2), np.float32(87)
_LOG2_E, _LN_2 = np.float32(1 / math.log(2)), np.float32(math.log(2))
_ROUNDER = np.float32(1.5 * 2**23)
"""Adding it leaves a float no bits for a fraction."""
_C2, _C3, _C4, _C5, _C6 = (np.float32(1 / math.factorial(n)) for n in range(2, 7))

_DENSITY_AT_0 = np.float32(1 / math.sqrt(2 * math.pi))
_P, _B1, _B2, _B3, _B4, _B5 = np.array(
    [0.2316419, 0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429], np.float32
)
"""The normal distribution's tail to 1e-7: Abramowitz and Stegun, 26.2.17."""


@kernel
def exp(x: np.float32) -> np.float32:
    """e^x = 2^n e^r, with a whole n and |r| <= ln(2) / 2, where seven terms of Taylor's series suffice."""
    bounded = _LARGEST_POWER if x > _LARGEST_POWER else x
    rounded = bounded * _LOG2_E + _ROUNDER
    r = bounded - (rounded - _ROUNDER) * _LN_2
    series = ONE + r * (ONE + r * (_C2 + r * (_C3 + r * (_C4 + r * (_C5 + r * _C6)))))
    return ZERO if x < -_LARGEST_POWER else series * low_bits_as_exponent(rounded)


@kernel
def sigmoid(x: np.float32) -> np.float32:
    return ONE / (ONE + exp(-x))


@kernel
def activate(layer: Layer, values: Floats, slopes: Floats) -> None:
    """Replace each y by h = f(y), and note f'(y)."""
    alpha = np.float32(layer.alpha)
    if layer.activation == TANH:
        for i in range(values.size):
            h = ONE - _TWO / (ONE + exp(_TWO * values[i]))
            values[i], slopes[i] = h, ONE - h * h
    elif layer.activation == RELU:  # Leaky, unless alpha is 0.
        for i in range(values.size):
            slope = ONE if values[i] > ZERO else alpha
            values[i], slopes[i] = values[i] * slope, slope
    elif layer.activation == ELU:
        for i in range(values.size):
            y, below = values[i], alpha * exp(values[i])
            values[i], slopes[i] = y if y > ZERO else below - alpha, ONE if y > ZERO else below
    elif layer.activation == SILU:
        for i in range(values.size):
            y, gate = values[i], sigmoid(values[i])
            values[i], slopes[i] = y * gate, gate * (ONE + y * (ONE - gate))
    elif layer.activation == GELU:  # y P(Z < y), for a standard normal Z.
        for i in range(values.size):
            y = values[i]
            density, t = _DENSITY_AT_0 * exp(-HALF * y * y), ONE / (ONE + _P * abs(y))
            tail = density * t * (_B1 + t * (_B2 + t * (_B3 + t * (_B4 + t * _B5))))
            gate = ONE - tail if y > ZERO else tail
            values[i], slopes[i] = y * gate, gate + y * density
