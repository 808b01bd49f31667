"""A `SetPolicy`'s net, forward and backward, on a block of observations. It costs by the items present."""

import math

import numpy as np

from vecmask.kernels.arguments import BLOCK, Floats, Ints, Matrix
from vecmask.kernels.set_arguments import CLIP, LARGEST, Items, Scale, SetNet
from vecmask.kernels.source import dense
from vecmask.kernels.source.intrinsics import flat
from vecmask.kernels.source.jit import kernel
from vecmask.kernels.source.layers import write_features
from vecmask.kernels.source.linear_algebra import ONE, ZERO, add_to, copy, dot, fill, flatnonzero

_CLIP, _LARGEST = np.float32(CLIP), np.float32(LARGEST)


@kernel
def take_weights(net: SetNet) -> None:
    for layer in net.layers:
        dense.take_weights(layer)


@kernel
def forward(net: SetNet, items: Items, rows: Ints) -> int:
    """Run the net on as many of the first rows as fit in a block, and return their number."""
    count = _gather(net, items, rows)
    ends, c = net.ends, net.shared[:count]
    h = dense.forward_with(net.item_in, net.item_inputs[: ends[count]], net.context_in, c, ends)
    for layer in net.encoder:
        h = dense.forward(layer, h)

    width, pooled = net.score_in.layer.weights.shape[1], net.pooled[:count]
    for j in range(count):
        n_present = ends[j + 1] - ends[j]
        mean, top, rest = pooled[j][:width], pooled[j][width : 2 * width], pooled[j][2 * width :]
        fill(mean, ZERO)
        fill(top, np.float32(-np.inf) if n_present else ZERO)
        for item in range(ends[j], ends[j + 1]):
            hidden = h[item]
            for unit in range(width):
                mean[unit] += hidden[unit]
                top[unit] = hidden[unit] if hidden[unit] > top[unit] else top[unit]
        for unit in range(width):
            mean[unit] /= np.float32(max(n_present, 1))
        copy(c[j][: net.context_in.layer.weights.shape[1]], rest)
        rest[net.context_in.layer.weights.shape[1]] = math.log(1.0 + n_present)

    dense.forward_with(net.score_in, h, net.pool_in, pooled, ends)
    summary = dense.forward(net.summary_in, pooled)
    dense.forward(net.value_net, summary)
    for layer in net.extra_net:
        dense.forward(layer, summary)
    return count


@kernel
def legal_logits(net: SetNet, items: Items, row: int, j: int) -> Floats:
    """Return the legal logits of observation j of the block. `net.actions` says whose they are."""
    mask, head, count = items.masks[row], net.action_net.layer, 0
    for item in range(net.ends[j], net.ends[j + 1]):
        if mask[net.places[item]]:
            net.logits[count] = dot(head.weights[0], net.score_in.outputs[item]) + head.bias[0]
            net.actions[count] = net.places[item]
            count += 1
    for layer in net.extra_net:
        first = mask.size - layer.layer.bias.size
        for action in range(first, mask.size):
            if mask[action]:
                net.logits[count], net.actions[count] = layer.outputs[j, action - first], action
                count += 1
    return net.logits[:count]


@kernel
def backward_from_logits(net: SetNet, items: Items, row: int, j: int, d_logits: Floats) -> None:
    """Go back through `legal_logits`, and fill in this observation's share of the heads' `d_outputs`."""
    mask, head, count = items.masks[row], net.action_net, 0
    weights, d_weights = head.layer.weights[0], head.d_weights[0]
    for item in range(net.ends[j], net.ends[j + 1]):
        d_logit = ZERO
        if mask[net.places[item]]:
            d_logit = d_logits[count]
            count += 1
        hidden, d_hidden = net.score_in.outputs[item], net.score_in.d_outputs[item]
        for unit in range(weights.size):
            d_weights[unit] += d_logit * hidden[unit]
            d_hidden[unit] = d_logit * weights[unit]
        head.d_bias[0] += d_logit
    for layer in net.extra_net:
        first = mask.size - layer.layer.bias.size
        for action in range(first, mask.size):
            layer.d_outputs[j, action - first] = ZERO
            if mask[action]:
                layer.d_outputs[j, action - first] = d_logits[count]
                count += 1


@kernel
def backward(net: SetNet, count: int) -> None:
    """Add to the weights' gradients, given the `d_outputs` of `score_in`, `value_net` and `extra_net`."""
    ends, pooled, summary = net.ends, net.pooled[:count], net.summary_in.outputs[:count]
    dense.add_gradients(net.value_net, summary, net.value_net.d_outputs[:count])
    d_summary = dense.input_gradient(net.value_net, net.value_net.d_outputs[:count])
    for layer in net.extra_net:
        dense.add_gradients(layer, summary, layer.d_outputs[:count])
        add_to(flat(d_summary), flat(dense.input_gradient(layer, layer.d_outputs[:count])))
    dense.add_gradients(net.summary_in, pooled, d_summary)
    d_pooled = dense.input_gradient(net.summary_in, d_summary)

    h, d_scores = _encoded(net, len(net.encoder), ends[count]), net.score_in.d_outputs[: ends[count]]
    dense.add_gradients_with(net.score_in, h, net.pool_in, pooled, ends, d_scores)
    d_h = dense.input_gradient(net.score_in, d_scores)
    d_from_scores = dense.input_gradient(net.pool_in, net.pool_in.d_outputs[:count])

    # Each item gets an equal share of the mean's gradient. Those that have the maximum share that one's.
    width, ties = net.score_in.layer.weights.shape[1], net.ties
    for j in range(count):
        add_to(d_pooled[j][: 2 * width], d_from_scores[j])
        top, d_mean, d_top = pooled[j][width:], d_pooled[j], d_pooled[j][width:]
        fill(ties[:width], ZERO)
        for item in range(ends[j], ends[j + 1]):
            hidden = h[item]
            for unit in range(width):
                ties[unit] += ONE if hidden[unit] == top[unit] else ZERO
        for unit in range(width):
            d_mean[unit] /= np.float32(ends[j + 1] - ends[j])
            d_top[unit] /= ties[unit]
        for item in range(ends[j], ends[j + 1]):
            hidden, d_hidden = h[item], d_h[item]
            for unit in range(width):
                d_hidden[unit] += d_mean[unit] + (d_top[unit] if hidden[unit] == top[unit] else ZERO)

    for depth in range(len(net.encoder) - 1, -1, -1):
        dense.add_gradients(net.encoder[depth], _encoded(net, depth, ends[count]), d_h)
        d_h = dense.input_gradient(net.encoder[depth], d_h)
    dense.add_gradients_with(
        net.item_in, net.item_inputs[: ends[count]], net.context_in, net.shared[:count], ends, d_h
    )


@kernel
def _encoded(net: SetNet, depth: int, n_items: int) -> Matrix:
    """Return the items after the first layer and so many more."""
    return (net.encoder[depth - 1] if depth else net.item_in).outputs[:n_items]


@kernel
def _gather(net: SetNet, items: Items, rows: Ints) -> int:
    """An item's input is [its features, is legal], and for each index [less that item's, is that item].

    What they share is [1, the context], and for each index [that item's features, there is one].
    """
    width, n_context = net.item_scale.mean.size, items.context.width
    n_items = items.table.shape[1] // width
    for j in range(min(rows.size, BLOCK)):
        row, first = rows[j], net.ends[j]
        places = flatnonzero(items.present[row][:n_items], net.places[first:])
        if first + places.size > net.item_inputs.shape[0]:
            return j
        net.ends[j + 1] = first + places.size
        table, shared, indices = items.table[row], net.shared[j], items.indices[row]

        shared[0] = ONE
        write_features(items.context, row, shared[1:])
        _scale(net.context_scale, shared[1:], shared[1:])
        for k in range(indices.size):
            pointed_at = shared[1 + n_context + k * (width + 1) :][: width + 1]
            fill(pointed_at, ZERO)
            if 0 <= indices[k] < n_items:
                _scale(net.item_scale, table[indices[k] * width :], pointed_at)
                pointed_at[width] = ONE

        for i in range(places.size):
            item = net.item_inputs[first + i]
            _scale(net.item_scale, table[places[i] * width :], item)
            item[width] = items.masks[row, places[i]]
            for k in range(indices.size):
                pointed_at = shared[1 + n_context + k * (width + 1) :]
                relative = item[(k + 1) * (width + 1) :]
                for feature in range(width):
                    relative[feature] = (item[feature] - pointed_at[feature]) * pointed_at[width]
                relative[width] = places[i] == indices[k]
    return min(rows.size, BLOCK)


@kernel
def _scale(scale: Scale, source: Floats, target: Floats) -> None:
    for i in range(scale.mean.size):
        target[i] = _within(_within(source[i] - scale.mean[i], _LARGEST) * scale.scale[i], _CLIP)


@kernel
def _within(value: np.float32, bound: np.float32) -> np.float32:
    """Clip a value to plus or minus the bound. NaN stays NaN."""
    if value > bound:
        return bound
    if value < -bound:
        return -bound
    return value
