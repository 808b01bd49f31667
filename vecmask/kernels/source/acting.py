"""Pick actions, one row at a time, so that no row's rounding or random draw depends on the rows beside it."""

import math

import numpy as np

from vecmask.kernels.arguments import (
    ACTED,
    BERNOULLI,
    CATEGORICAL,
    NOT_FINITE,
    OUT_OF_RANGE,
    STATE_DEPENDENT,
    WITH_LOGITS,
    Acting,
    Floats,
)
from vecmask.kernels.source.jit import kernel
from vecmask.kernels.source.layers import activate, exp, sigmoid, write_features
from vecmask.kernels.source.linear_algebra import ZERO, copy, dot, flatnonzero, total

_GOLDEN, _MIX_1, _MIX_2 = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)


def act(acting: Acting, seed: int, first_draw: int) -> int:
    """Row i is sampled by the seed's draw number `first_draw + i`. With a seed below 0 it gets the mode."""
    distribution, inputs = acting.distribution, acting.inputs
    head, n_dimensions = acting.layers[-1], distribution.ends.size
    for row in range(acting.masks.shape[0]):
        for i in range(inputs.sizes.size):
            if not 0 <= inputs.choices[row, i] < inputs.sizes[i]:
                return OUT_OF_RANGE
        hidden, room = _hidden(acting, row)

        # Only the legal actions' outputs are worked out.
        legal = flatnonzero(acting.masks[row], acting.legal) if acting.masks.shape[1] else acting.legal
        z = room[: legal.size]
        for i in range(legal.size):
            z[i] = dot(head.weights[legal[i]], hidden) + head.bias[legal[i]]
            if not math.isfinite(z[i]):
                return NOT_FINITE
            if seed == WITH_LOGITS:
                acting.logits[row, legal[i]] = z[i]

        first = start = 0
        for dimension in range(n_dimensions):
            draw = 2 * ((first_draw + row) * n_dimensions + dimension)
            if distribution.kind == CATEGORICAL:
                end, last = distribution.ends[dimension], first
                while last < legal.size and legal[last] < end:
                    last += 1
                place = categorical(z[first:last], uniform(seed, draw) if seed >= 0 else -1.0)
                acting.choices[row, dimension] = legal[first + place] - start if last > first else 0
                first, start = last, end
            elif distribution.kind == BERNOULLI:
                is_set = uniform(seed, draw) < sigmoid(z[dimension]) if seed >= 0 else z[dimension] > 0
                acting.numbers[row, dimension] = is_set
            elif distribution.kind == STATE_DEPENDENT:  # The same draws give the same weights for the noise.
                total_noise = 0.0
                for unit in range(head.weights.shape[1] if seed >= 0 else 0):
                    std = exp(distribution.log_std[unit * n_dimensions + dimension])
                    total_noise += hidden[unit] * std * _normal(seed, draw * head.weights.shape[1] + 2 * unit)
                acting.numbers[row, dimension] = z[dimension] + total_noise
            else:
                noise = _normal(seed, draw) * exp(distribution.log_std[dimension]) if seed >= 0 else 0.0
                acting.numbers[row, dimension] = z[dimension] + noise
    return ACTED


@kernel
def _hidden(acting: Acting, row: int) -> tuple[Floats, Floats]:
    """The input of the last layer, and room for its output."""
    inputs, layers, x, y = acting.inputs, acting.layers, acting.activations[0], acting.activations[1]
    looks_up = inputs.is_sparse != 0 and len(layers) > 1
    if not looks_up:
        write_features(inputs, row, x)
    for depth in range(len(layers) - 1):
        layer = layers[depth]
        copy(layer.bias, y)
        if depth == 0 and looks_up:
            for i in range(inputs.sizes.size):
                feature = inputs.first_features[i] + inputs.choices[row, i]
                for unit in range(layer.bias.size):
                    y[unit] += layer.weights[unit, feature]
        else:
            for unit in range(layer.bias.size):
                y[unit] += dot(layer.weights[unit], x)
        activate(layer, y[: layer.bias.size], acting.activations[2])
        x, y = y, x
    return x, y


@kernel
def categorical(z: Floats, quantile: float) -> int:
    """A sample of softmax(z), by inverting its running sum. With `quantile` below 0, the argmax."""
    best = 0
    for i in range(z.size):
        if z[i] > z[best]:
            best = i
    if quantile < 0 or z.size < 2:
        return best
    top = z[best]
    for i in range(z.size):
        z[i] = exp(z[i] - top)
    left = quantile * total(z)
    for i in range(z.size):
        left -= z[i]
        if left < 0 and z[i] > ZERO:
            return i
    return best


@kernel
def uniform(seed: int, draw: int) -> float:
    """Between 0 and 1, and never either. It is SplitMix64, whose draws can be had in any order."""
    bits = np.uint64(seed) + np.uint64(draw + 1) * _GOLDEN
    bits = (bits ^ (bits >> np.uint64(30))) * _MIX_1
    bits = (bits ^ (bits >> np.uint64(27))) * _MIX_2
    return (float((bits ^ (bits >> np.uint64(31))) >> np.uint64(12)) + 0.5) * 2.0**-52


@kernel
def _normal(seed: int, draw: int) -> float:
    """Box and Muller's transform of two draws."""
    return math.sqrt(-2 * math.log(uniform(seed, draw))) * math.cos(2 * math.pi * uniform(seed, draw + 1))
