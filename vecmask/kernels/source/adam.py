"""The gradient's norm, its clipping, and Adam and AdamW as torch has them."""

import math

import numpy as np

from vecmask.kernels.arguments import Adam, Parameter
from vecmask.kernels.source.jit import kernel
from vecmask.kernels.source.linear_algebra import ZERO, dot, fill


@kernel
def zero_gradients(parameters: list[Parameter]) -> None:
    for parameter in parameters:
        fill(parameter.gradient, ZERO)


@kernel
def squared_norm(parameters: list[Parameter]) -> np.float32:
    squares = ZERO
    for parameter in parameters:
        squares += dot(parameter.gradient, parameter.gradient)
    return squares


@kernel
def step(adam: Adam, parameters: list[Parameter], norm: float) -> None:
    """One pass over each tensor. `norm` is that of the whole model's gradient."""
    clipping = np.float32(min(adam.max_grad_norm / (norm + 1e-6), 1.0))
    beta1, beta2, eps = np.float32(adam.beta1), np.float32(adam.beta2), np.float32(adam.eps)
    gain1, gain2 = np.float32(1 - adam.beta1), np.float32(1 - adam.beta2)
    # Adam adds the decay to the gradient. AdamW shrinks the weights themselves.
    l2 = np.float32(0.0 if adam.is_decoupled else adam.weight_decay)
    shrinking = np.float32(1 - adam.lr * adam.weight_decay if adam.is_decoupled else 1.0)

    for parameter in parameters:
        parameter.step[0] += 1
        t = float(parameter.step[0])
        # The moments start at 0. Dividing by 1 - beta^t takes that bias out.
        rate = np.float32(adam.lr / (1 - adam.beta1**t))
        unbias = np.float32(1 / math.sqrt(1 - adam.beta2**t))
        weights, gradient = parameter.values, parameter.gradient
        m, v = parameter.exp_avg, parameter.exp_avg_sq
        for i in range(weights.size):
            clipped = gradient[i] * clipping
            g = clipped + l2 * weights[i]
            mean, square = beta1 * m[i] + gain1 * g, beta2 * v[i] + gain2 * g * g
            weights[i] = shrinking * weights[i] - rate * mean / (math.sqrt(square) * unbias + eps)
            gradient[i], m[i], v[i] = clipped, mean, square
