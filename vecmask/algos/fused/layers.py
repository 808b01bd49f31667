"""Forward and backward passes through MLPs, for training.

Activations are `(net, feature, batch)`. Nets of one shape, as the actor and the critic mostly are, share
each call. Every activation ends in a row of ones, so a bias is a column of its layer's matrix and needs no
call of its own, forward or backward.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from vecmask.algos.fused.features import Features
from vecmask.algos.fused.parameters import GRADIENTS, WEIGHTS, FlatParameters
from vecmask.nested import Obs

ZERO, ONE = np.zeros((), np.float32), np.ones((), np.float32)
"""As arrays: NumPy spends longer on a Python number than on a small array's arithmetic."""


class Dense:
    def __init__(self, flat: FlatParameters, linears: Sequence[nn.Linear]) -> None:
        block = flat.reserve(len(linears), linears[0].out_features, linears[0].in_features + 1)
        for net, linear in enumerate(linears):
            flat.bind(linear.weight, block[:, net, :, :-1])
            flat.bind(linear.bias, block[:, net, :, -1])
        self.weights, self.gradients = block[WEIGHTS], block[GRADIENTS]
        self.shape, self.transposed = self.weights.shape[:2], self.weights.mT

    def forward(self, x: np.ndarray, out: np.ndarray) -> None:
        """y = W x"""
        np.matmul(self.weights, x, out)

    def backward(self, x: np.ndarray, d_out: np.ndarray) -> None:
        """dW = dy x^T"""
        np.matmul(d_out, x.mT, self.gradients)


class Lookup:
    """A first layer whose input is one-hot. `x` is the index of the one, so the product is one column.

    The matrix is kept transposed, so that a minibatch touches only a few whole cache lines of it.
    """

    transposed: np.ndarray  # Never set: there is no layer below.

    def __init__(self, flat: FlatParameters, linears: Sequence[nn.Linear]) -> None:
        nets, width, states = len(linears), linears[0].out_features, linears[0].in_features
        block = flat.reserve(states + 1, nets, width)
        for net, linear in enumerate(linears):
            flat.bind(linear.weight, block[:, :-1, net].mT)
            flat.bind(linear.bias, block[:, -1, net])
        self.shape = nets, width
        self._table, self._bias = block[WEIGHTS], block[WEIGHTS, -1]
        self._d_table = block[GRADIENTS].reshape(states + 1, -1)
        self._d_tensor = torch.from_numpy(self._d_table)
        self._touched = np.zeros(0, np.int64)

    def forward(self, x: np.ndarray, out: np.ndarray) -> None:
        """y = W[:, x] + b"""
        rows = self._table.take(x, 0)
        rows += self._bias
        out[...] = rows.transpose(1, 2, 0)

    def backward(self, x: np.ndarray, d_out: np.ndarray) -> None:
        """dW[:, x] += dy,  db = sum(dy)"""
        rows = d_out.transpose(2, 0, 1).copy().reshape(len(x), -1)
        self._d_table[self._touched], self._touched = ZERO, x
        np.add.reduce(rows, 0, out=self._d_table[-1])
        self._d_tensor.index_add_(0, torch.from_numpy(x), torch.from_numpy(rows))


class _Hidden:
    """One hidden layer, with its arrays for one size of batch.

    Elementwise calls take an array whole, last row included: that is twice as fast as a slice of it.
    """

    def __init__(self, layer: Dense | Lookup, batch: int, relu: bool) -> None:
        nets, width = layer.shape
        self.layer, self._relu = layer, relu
        self._y, self.h, self.d_h, self._slope = np.zeros((4, nets, width + 1, batch), np.float32)
        self._y[:, -1] = 1 if relu else 20  # What the activation turns into the row of ones.
        self._own_y, self._d_y = self._y[:, :-1], self.d_h[:, :-1]

    def forward(self, x: np.ndarray) -> np.ndarray:
        self._x = x
        self.layer.forward(x, self._own_y)
        return np.maximum(self._y, ZERO, out=self.h) if self._relu else np.tanh(self._y, self.h)

    def backward(self, below: "_Hidden | None") -> None:
        slope = self._slope
        if self._relu:
            np.greater(self.h, ZERO, slope)  # relu'(y) = [h > 0]
        else:
            np.subtract(ONE, np.square(self.h, slope), slope)  # tanh'(y) = 1 - h^2
        self.d_h *= slope
        self.layer.backward(self._x, self._d_y)
        if below is not None:
            np.matmul(self.layer.transposed, self._d_y, below.d_h)  # dx = W^T dy


class Mlps:
    """Nets with the same hidden layers, each with a last layer of its own."""

    def __init__(
        self, flat: FlatParameters, features: Features, nets: Sequence[Sequence[nn.Linear]], relu: bool
    ) -> None:
        self._features, self._relu = features, relu
        hidden = list(zip(*(net[:-1] for net in nets), strict=True))
        self._looks_up = features.is_index and bool(hidden)
        self._layers = [
            (Lookup if self._looks_up and depth == 0 else Dense)(flat, linears)
            for depth, linears in enumerate(hidden)
        ]
        self._heads = [Dense(flat, net[-1:]) for net in nets]
        self._batch = 0

    def _allocate(self, batch: int) -> None:
        self._batch = batch
        self._rows = np.ones((batch, 1 if self._looks_up else self._features.width + 1), np.float32)
        self._hidden = [_Hidden(layer, batch, self._relu) for layer in self._layers]
        self._downwards = list(zip(self._hidden, [None, *self._hidden], strict=False))[::-1]
        top = self._hidden[-1] if self._hidden else None
        # For each net: its last layer's weights and their gradient, and that layer's input and its gradient.
        self._tops = [
            (head.weights[0], head.gradients[0], top.h[net] if top else self._rows.T, top and top.d_h[net])
            for net, head in enumerate(self._heads)
        ]

    def forward(self, obs: Obs, batch: int) -> list[np.ndarray]:
        """Each net's output, `(width, batch)`."""
        if batch != self._batch:
            self._allocate(batch)
        if self._looks_up:
            x = obs.reshape(-1).astype(np.int64, copy=False)
        else:
            self._features.write(obs, self._rows)
            x = self._rows.T
        for hidden in self._hidden:
            x = hidden.forward(x)
        return [weights.dot(h) for weights, _, h, _ in self._tops]

    def backward(self, *d_outputs: np.ndarray) -> None:
        """Fill in the weights' gradients, given those of the last `forward`'s outputs."""
        for (weights, d_weights, h, d_h), d_output in zip(self._tops, d_outputs, strict=True):
            d_output.dot(h.T, d_weights)
            if d_h is not None:
                weights.T.dot(d_output, d_h)
        for hidden, below in self._downwards:
            hidden.backward(below)
