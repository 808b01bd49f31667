"""What a `BoardPolicy` has of its own round the net of `set_net.py`: its cells' inputs, and its logits."""

import numpy as np

from vecmask.kernels.arguments import BLOCK, Floats, Ints
from vecmask.kernels.set_arguments import Items, SetNet
from vecmask.kernels.source.jit import kernel
from vecmask.kernels.source.layers import write_features
from vecmask.kernels.source.linear_algebra import ONE, ZERO, dot, fill


@kernel
def gather(net: SetNet, items: Items, rows: Ints) -> int:
    """A cell's input is [the features of each in its window, which of its own actions are legal].

    What they share is [1, the context]. A row of the table ends in zeros, which stand for all off the board.
    """
    n_cells, n_neighbours = items.neighbours.shape
    width = items.table.shape[1] // (n_cells + 1)
    count = min(rows.size, BLOCK, net.item_inputs.shape[0] // n_cells)
    for j in range(count):
        table, mask = items.table[rows[j]], items.masks[rows[j]]
        net.ends[j + 1] = (j + 1) * n_cells
        net.shared[j, 0] = ONE
        write_features(items.context, rows[j], net.shared[j][1:])
        for cell in range(n_cells):
            inputs, neighbours = net.item_inputs[j * n_cells + cell], items.neighbours[cell]
            # Unsigned, so that numba does not test each index for whether it counts from the end.
            for feature in range(width):
                for i in range(n_neighbours):
                    inputs[np.uint64(i * width + feature)] = table[np.uint64(neighbours[i] * width + feature)]
            for kind in range(items.actions.shape[1]):
                inputs[n_neighbours * width + kind] = mask[items.actions[cell, kind]]
    return count


@kernel
def legal_logits(net: SetNet, items: Items, row: int, j: int) -> int:
    """Write the logits of the legal actions on the board, and return their number.

    Each is the best of its sources' scores, and `net.places` says which that was.
    """
    mask, head, hidden = items.masks[row], net.action_net.layer, net.score_in[0].outputs[net.ends[j] :]
    n_kinds, count = items.actions.shape[1], 0
    for action in range(items.sources.shape[0]):
        if not mask[action]:
            continue
        for i in range(items.sources.shape[1]):
            cell, kind = items.sources[action, i] // n_kinds, items.sources[action, i] % n_kinds
            score = dot(head.weights[kind], hidden[cell]) + head.bias[kind]
            if i == 0 or score > net.logits[count]:
                net.logits[count], net.places[count] = score, items.sources[action, i]
        net.actions[count] = action
        count += 1
    return count


@kernel
def backward_from_logits(net: SetNet, items: Items, j: int, d_logits: Floats) -> int:
    """Go back through the `legal_logits` just before, and return their number."""
    head, scoring, n_kinds = net.action_net, net.score_in[0], items.actions.shape[1]
    for item in range(net.ends[j], net.ends[j + 1]):
        fill(scoring.d_outputs[item], ZERO)
    count = 0
    while count < d_logits.size and net.actions[count] < items.sources.shape[0]:
        cell, kind = net.places[count] // n_kinds, net.places[count] % n_kinds
        hidden, d_hidden = scoring.outputs[net.ends[j] + cell], scoring.d_outputs[net.ends[j] + cell]
        weights, d_weights, d_logit = head.layer.weights[kind], head.d_weights[kind], d_logits[count]
        for unit in range(weights.size):
            d_weights[unit] += d_logit * hidden[unit]
            d_hidden[unit] += d_logit * weights[unit]
        head.d_bias[kind] += d_logit
        count += 1
    return count
