"""The activation functions, and the forward and backward passes of one block of rows through an MLP."""

import math

import numpy as np

from vecmask.kernels import arguments
from vecmask.kernels.arguments import (
    ELU,
    GELU,
    RELU,
    SILU,
    TANH,
    FlagMatrix,
    Floats,
    Indices,
    Inputs,
    Ints,
    Layer,
    Matrix,
    Net,
    Trace,
)
from vecmask.kernels.source.intrinsics import low_bits_as_exponent, matrix
from vecmask.kernels.source.jit import kernel
from vecmask.kernels.source.linear_algebra import (
    HALF,
    ONE,
    ZERO,
    add_to,
    copy,
    fill,
    flatnonzero,
    product,
    total,
    transpose,
)

padded = kernel(arguments.padded)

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
def tanh(x: np.float32) -> np.float32:
    return ONE - _TWO / (ONE + exp(_TWO * x))


@kernel
def activate(layer: Layer, values: Floats, slopes: Floats) -> None:
    """Replace each y by h = f(y), and note f'(y)."""
    alpha = np.float32(layer.alpha)
    if layer.activation == TANH:
        for i in range(values.size):
            h = tanh(values[i])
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


@kernel
def legal_in_any(net: Net, masks: FlagMatrix, rows: Ints) -> Ints:
    """The outputs that some row's mask allows. The others have no part in any loss."""
    is_wanted = net.is_wanted
    if masks.shape[1] == 0:
        return net.counting[: is_wanted.size]
    fill(is_wanted, False)
    for row in rows:
        mask = masks[row]
        for output in range(mask.size):
            is_wanted[output] |= mask[output]
    return flatnonzero(is_wanted, net.wanted)


@kernel
def forward(net: Net, inputs: Inputs, rows: Ints, wanted: Ints) -> Matrix:
    """The `wanted` outputs for these rows of the inputs, with the columns padded."""
    n, last = padded(rows.size), len(net.layers) - 1
    x = matrix(net.features, inputs.width, n)
    if not _looks_up(net, inputs):
        transpose(_feature_rows(net, inputs, rows), x)

    for depth in range(last):
        layer, trace = net.layers[depth], net.traces[depth]
        y = matrix(trace.outputs, layer.bias.size, n)
        if depth == 0 and _looks_up(net, inputs):
            _look_up(net, inputs, rows, y)
        else:
            product(layer.weights, x, layer.bias, y)  # y = W x + b
        activate(layer, trace.outputs[: y.size], trace.slopes)
        x = y

    head, weights = net.layers[last], matrix(net.wanted_weights, wanted.size, x.shape[0])
    for i in range(wanted.size):
        copy(head.weights[wanted[i]], weights[i])
        net.wanted_bias[i] = head.bias[wanted[i]]
    y = matrix(net.traces[last].outputs, wanted.size, n)
    product(weights, x, net.wanted_bias, y)
    return y


@kernel
def backward(net: Net, inputs: Inputs, rows: Ints, wanted: Ints, d_y: Matrix) -> None:
    """Add to the weights' gradients, given the loss's at the outputs of the last `forward`."""
    n, last = padded(rows.size), len(net.layers) - 1
    for i in range(wanted.size):
        fill(d_y[i][rows.size :], ZERO)
    weights, units = matrix(net.wanted_weights, wanted.size, net.layers[last].weights.shape[1]), wanted

    for depth in range(last, 0, -1):
        below, width = net.traces[depth - 1], weights.shape[1]
        x_rows = matrix(net.transposed, n, padded(width))
        transpose(matrix(below.outputs, width, n), x_rows)
        _add_gradients(net, net.traces[depth], units, d_y, x_rows)

        d_y = _back_to(below, weights, d_y)
        weights, units = net.layers[depth - 1].weights, net.counting[:width]

    if _looks_up(net, inputs):
        _add_looked_up_gradients(net, inputs, rows, d_y)
    else:
        _add_gradients(net, net.traces[0], units, d_y, _feature_rows(net, inputs, rows))


@kernel
def input_gradient(net: Net, d_y: Matrix, d_x: Matrix) -> None:
    """Fill `d_x` with the gradient at so many of the last inputs, given that at all the outputs."""
    for depth in range(len(net.layers) - 1, 0, -1):
        d_y = _back_to(net.traces[depth - 1], net.layers[depth].weights, d_y)
    weights = net.layers[0].weights
    product(weights.T[weights.shape[1] - d_x.shape[0] :], d_y, net.wanted_bias[:0], d_x)


@kernel
def _back_to(below: Trace, weights: Matrix, d_y: Matrix) -> Matrix:
    """dx = W^T dy, and then back through the activation of the layer below: dy = dx f'(y)."""
    d_x, d_flat, slopes = (
        matrix(below.d_outputs, weights.shape[1], d_y.shape[1]),
        below.d_outputs,
        below.slopes,
    )
    product(weights.T, d_y, slopes[:0], d_x)
    for i in range(d_x.size):
        d_flat[i] *= slopes[i]
    return d_x


@kernel
def _add_gradients(net: Net, trace: Trace, units: Ints, d_y: Matrix, x_rows: Matrix) -> None:
    """dW += dy x^T,  db += sum(dy)"""
    d_weights = matrix(net.products, units.size, x_rows.shape[1])
    product(d_y, x_rows, net.wanted_bias[:0], d_weights)
    for i in range(units.size):
        add_to(trace.d_weights[units[i]], d_weights[i])
        trace.d_bias[units[i]] += total(d_y[i])


@kernel
def write_features(inputs: Inputs, row: int, features: Floats) -> None:
    numbers, choices = inputs.numbers[row], inputs.choices[row]
    if choices.size == 0:
        copy(numbers, features)
        return
    fill(features[: inputs.width], ZERO)
    for i in range(numbers.size):
        features[inputs.number_features[i]] = numbers[i]
    for i in range(choices.size):
        features[inputs.first_features[i] + choices[i]] = ONE


@kernel
def _feature_rows(net: Net, inputs: Inputs, rows: Ints) -> Matrix:
    x_rows = matrix(net.transposed, padded(rows.size), padded(inputs.width))
    fill(net.transposed[: x_rows.size], ZERO)
    for i in range(rows.size):
        write_features(inputs, rows[i], x_rows[i])
    return x_rows


@kernel
def _looks_up(net: Net, inputs: Inputs) -> bool:
    return inputs.is_sparse != 0 and len(net.layers) > 1


@kernel
def _ones(net: Net, inputs: Inputs, rows: Ints, choice: int) -> Indices:
    """The feature that a choice sets in each row."""
    features = net.ones[: rows.size]
    for i in range(rows.size):
        features[i] = inputs.first_features[choice] + inputs.choices[rows[i], choice]
    return features


@kernel
def _look_up(net: Net, inputs: Inputs, rows: Ints, y: Matrix) -> None:
    """For one-hot inputs, y = W[:, x] + b."""
    layer = net.layers[0]
    for unit in range(y.shape[0]):
        fill(y[unit], layer.bias[unit])
    for choice in range(inputs.sizes.size):
        features = _ones(net, inputs, rows, choice)
        for unit in range(y.shape[0]):
            weights, out = layer.weights[unit], y[unit]
            for i in range(features.size):
                out[i] += weights[features[i]]


@kernel
def _add_looked_up_gradients(net: Net, inputs: Inputs, rows: Ints, d_y: Matrix) -> None:
    """dW[:, x] += dy,  db += sum(dy)"""
    trace = net.traces[0]
    for unit in range(d_y.shape[0]):
        trace.d_bias[unit] += total(d_y[unit])
    for choice in range(inputs.sizes.size):
        features = _ones(net, inputs, rows, choice)
        for unit in range(d_y.shape[0]):
            d_weights, d_out = trace.d_weights[unit], d_y[unit]
            for i in range(features.size):
                d_weights[features[i]] += d_out[i]
