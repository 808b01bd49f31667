"""Forward and backward passes of one block of rows through an MLP."""

from vecmask.kernels import arguments
from vecmask.kernels.arguments import Inputs, Net, Trace
from vecmask.kernels.source.activations import activate
from vecmask.kernels.source.arrays import (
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
from vecmask.kernels.source.intrinsics import matrix
from vecmask.kernels.source.jit import kernel
from vecmask.kernels.structs import FlagMatrix, Floats, Indices, Ints, Matrix

padded = kernel(arguments.padded)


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
    n, last, no_bias = padded(rows.size), len(net.layers) - 1, net.wanted_bias[:0]
    for i in range(wanted.size):
        fill(d_y[i][rows.size :], ZERO)
    weights, units = matrix(net.wanted_weights, wanted.size, net.layers[last].weights.shape[1]), wanted

    for depth in range(last, 0, -1):
        below, width = net.traces[depth - 1], weights.shape[1]
        x_rows = matrix(net.transposed, n, padded(width))
        transpose(matrix(below.outputs, width, n), x_rows)
        _add_gradients(net, net.traces[depth], units, d_y, x_rows)

        # dx = W^T dy, and then back through the activation: dy = dx f'(y).
        d_x, d_flat, slopes = matrix(below.d_outputs, width, n), below.d_outputs, below.slopes
        product(weights.T, d_y, no_bias, d_x)
        for i in range(d_x.size):
            d_flat[i] *= slopes[i]
        d_y, weights, units = d_x, net.layers[depth - 1].weights, net.counting[:width]

    if _looks_up(net, inputs):
        _add_looked_up_gradients(net, inputs, rows, d_y)
    else:
        _add_gradients(net, net.traces[0], units, d_y, _feature_rows(net, inputs, rows))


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
