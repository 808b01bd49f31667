"""Layers over a matrix with a row for each item. A row's rounding does not depend on the other rows."""

from vecmask.kernels.arguments import IDENTITY, Ints, Matrix
from vecmask.kernels.set_arguments import Dense
from vecmask.kernels.source.intrinsics import flat
from vecmask.kernels.source.jit import kernel
from vecmask.kernels.source.layers import activate
from vecmask.kernels.source.linear_algebra import ZERO, add_to, copy, fill, product


@kernel
def take_weights(dense: Dense) -> None:
    weights = dense.layer.weights
    for unit in range(weights.shape[0]):
        copy(weights[unit], dense.weights[unit])
        for i in range(weights.shape[1]):
            dense.transposed[i, unit] = weights[unit, i]


@kernel
def _affine(dense: Dense, x: Matrix) -> Matrix:
    """y = x W^T + b"""
    y, bias = dense.outputs[: x.shape[0]], dense.layer.bias
    product(x, dense.transposed, bias[:0], y)
    if bias.size:
        for row in range(y.shape[0]):
            add_to(y[row][: bias.size], bias)
    return y


@kernel
def forward(dense: Dense, x: Matrix) -> Matrix:
    y = _affine(dense, x)
    activate(dense.layer, flat(y), dense.slopes)
    return y


@kernel
def forward_with(dense: Dense, x: Matrix, shared: Dense, c: Matrix, ends: Ints) -> Matrix:
    """y = f(x W^T + c V^T + b), where the items of observation j share row j of c."""
    y, shifts = _affine(dense, x), _affine(shared, c)
    for j in range(c.shape[0]):
        for item in range(ends[j], ends[j + 1]):
            add_to(y[item], shifts[j])
    activate(dense.layer, flat(y), dense.slopes)
    return y


@kernel
def add_gradients(dense: Dense, x: Matrix, d_y: Matrix) -> None:
    """dW += dy^T x,  db += sum(dy). On the way, d_y goes back through any activation: dy = dy f'(y)."""
    d_flat, slopes = flat(d_y), dense.slopes
    if dense.layer.activation != IDENTITY:
        for i in range(d_flat.size):
            d_flat[i] *= slopes[i]
    product(d_y.T, x, slopes[:0], dense.products)
    for unit in range(dense.d_weights.shape[0]):
        add_to(dense.d_weights[unit], dense.products[unit])
    if dense.d_bias.size:
        for row in range(d_y.shape[0]):
            add_to(dense.d_bias, d_y[row])


@kernel
def add_gradients_with(dense: Dense, x: Matrix, shared: Dense, c: Matrix, ends: Ints, d_y: Matrix) -> None:
    """Go back through `forward_with`. The shared layer's `d_outputs` get the gradient at its output."""
    add_gradients(dense, x, d_y)
    d_shifts = shared.d_outputs[: c.shape[0]]
    fill(flat(d_shifts), ZERO)
    for j in range(c.shape[0]):
        for item in range(ends[j], ends[j + 1]):
            add_to(d_shifts[j], d_y[item])
    add_gradients(shared, c, d_shifts)


@kernel
def input_gradient(dense: Dense, d_y: Matrix) -> Matrix:
    """dx = dy W, after `add_gradients`."""
    d_x = dense.d_inputs[: d_y.shape[0]]
    product(d_y, dense.weights, dense.slopes[:0], d_x)
    return d_x
