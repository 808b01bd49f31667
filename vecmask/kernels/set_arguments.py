"""What the kernels of sets and boards take. Here a matrix has a row for each item or observation, padded."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vecmask.kernels.arguments import (
    BLOCK,
    FlagMatrix,
    Floats,
    Inputs,
    IntMatrix,
    Ints,
    Layer,
    Matrix,
    Struct,
    padded,
    scratch,
)

LARGEST = float(np.finfo(np.float32).max)
"""What stands for infinity before scaling, since a scale may be 0."""

ITEM_BLOCK = 256
"""The items that pass through the net together, unless one observation has more."""


def _room(n_rows: int, width: int) -> Matrix:
    return scratch(n_rows * padded(width)).reshape(n_rows, padded(width))


class Dense(Struct):
    """A layer, with padded copies of its weights and room for one block. Its `bias` may be empty."""

    layer: Layer
    weights: Matrix
    transposed: Matrix
    outputs: Matrix
    slopes: Floats
    d_inputs: Matrix
    d_outputs: Matrix
    products: Matrix
    d_weights: Matrix
    d_bias: Floats

    @classmethod
    def of(cls, layer: Layer, n_rows: int, n_inputs: int = 0) -> "Dense":
        """Make room for a layer. `n_inputs` is its input's width, if that has more columns than it takes."""
        n_out, n_in = layer.weights.shape
        return cls(
            layer=layer,
            weights=_room(n_out, n_in),
            transposed=_room(n_in, n_out),
            outputs=_room(n_rows, n_out),
            slopes=scratch(n_rows * padded(n_out)),
            d_inputs=_room(n_rows, n_in),
            d_outputs=_room(n_rows, n_out),
            products=_room(padded(n_out), max(n_in, n_inputs)),
            d_weights=scratch(n_out * n_in).reshape(n_out, n_in),
            d_bias=scratch(layer.bias.size),
        )


class Scale(Struct):
    mean: Floats
    scale: Floats
    clip: float


class Items(Struct):
    """A row for each observation. `table` has its items' features end to end, and `present` those to pool.

    The last three are a `Board`'s, whose items are its cells. For a set they are empty.
    """

    table: Matrix
    indices: IntMatrix
    context: Inputs
    masks: FlagMatrix
    present: FlagMatrix
    neighbours: IntMatrix
    actions: IntMatrix
    sources: IntMatrix


class SetNet(Struct):
    """The layers have the names that they have in the policy, and `layers` lists them all.

    In a block, observation j has the items from `ends[j]` up to `ends[j + 1]`, and `places` says which.
    A linear rule has no `score_in` and no `pool_in`: its heads take the inputs, and only its critic the rest.
    """

    item_scale: Scale
    context_scale: Scale
    item_in: Dense
    context_in: Dense
    encoder: list[Dense]
    score_in: list[Dense]
    pool_in: list[Dense]
    action_net: Dense
    summary_in: Dense
    value_net: Dense
    extra_net: list[Dense]
    layers: list[Dense]
    gain: float
    item_inputs: Matrix
    shared: Matrix
    pooled: Matrix
    d_encoded: Matrix
    ties: Floats
    ends: Ints
    places: Ints
    rows: Ints
    actions: Ints
    logits: Floats
    d_logits: Floats

    @classmethod
    def of(
        cls, layers: Mapping[str, Any], scales: Mapping[str, Scale], gain: float, n_actions: int
    ) -> "SetNet":
        """Make room for a net. `layers` has a `Layer`, or a list of those, under each name.

        :param n_actions: or the number of items, if that is more
        """
        n_items = max(ITEM_BLOCK, n_actions)
        n_pooled = layers["summary_in"].weights.shape[1]
        fields: dict[str, Any] = dict(scales)
        all_layers = []
        for name, given in layers.items():
            n_rows = n_items if name in ("item_in", "encoder", "score_in", "action_net") else BLOCK
            n_inputs = n_pooled if name == "pool_in" else 0
            if isinstance(given, list):
                fields[name] = [Dense.of(layer, n_rows, n_inputs) for layer in given]
                all_layers += fields[name]
            else:
                fields[name] = Dense.of(given, n_rows, n_inputs)
                all_layers.append(fields[name])
        return cls(
            **fields,
            layers=all_layers,
            gain=gain,
            item_inputs=_room(n_items, layers["item_in"].weights.shape[1]),
            shared=_room(BLOCK, layers["context_in"].weights.shape[1]),
            pooled=_room(BLOCK, n_pooled),
            d_encoded=_room(n_items, layers["summary_in"].weights.shape[0] // 2),
            ties=scratch(n_pooled),
            ends=np.zeros(BLOCK + 1, np.int64),
            places=np.zeros(n_items + n_actions, np.int64),
            rows=np.zeros(BLOCK, np.int64),
            actions=np.zeros(n_actions, np.int64),
            logits=scratch(n_actions),
            d_logits=scratch(n_actions),
        )


class SetActing(Struct):
    net: SetNet
    items: Items
    choices: Ints
    logits: Matrix
    values: Floats
    """Empty, unless they are wanted."""
    takes_weights: int


class SetTraining(Struct):
    """Each of the two nets takes half of a minibatch, on the same weights. `sums` has their logs' rows."""

    halves: list[SetNet]
    items: Items
    sums: Matrix
