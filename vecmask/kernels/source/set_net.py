"""A `PoolingPolicy`'s net, forward and backward, on a block of rows. It costs by the items present."""

import math

import numpy as np

from vecmask.kernels.arguments import BLOCK, Flags, Floats, Ints, Matrix
from vecmask.kernels.set_arguments import LARGEST, Items, Scale, SetNet
from vecmask.kernels.source import board_net, dense
from vecmask.kernels.source.intrinsics import flat
from vecmask.kernels.source.jit import kernel
from vecmask.kernels.source.layers import write_features
from vecmask.kernels.source.linear_algebra import ONE, ZERO, add_to, copy, dot, fill, flatnonzero

_LARGEST = np.float32(LARGEST)


@kernel
def take_weights(net: SetNet) -> None:
    for layer in net.layers:
        dense.take_weights(layer)


@kernel
def forward(net: SetNet, items: Items, rows: Ints, with_value: bool) -> int:
    """Run the net on as many of the first rows as fit in a block, and return their number."""
    count = board_net.gather(net, items, rows) if _is_a_board(items) else _gather(net, items, rows)
    if with_value or not _is_linear(net):
        h = _encode_and_pool(net, count)
        for i in range(len(net.score_in)):
            dense.forward_with(net.score_in[i], h, net.pool_in[i], net.pooled[:count], net.ends)
    if _needs_summary(net, with_value):
        dense.forward(net.value_net, dense.forward(net.summary_in, net.pooled[:count]))
    for layer in net.extra_net:
        dense.forward(layer, _inputs_of_extras(net, count))
    return count


@kernel
def _is_a_board(items: Items) -> bool:
    return items.neighbours.size > 0


@kernel
def _is_linear(net: SetNet) -> bool:
    return len(net.score_in) == 0


@kernel
def _needs_summary(net: SetNet, with_value: bool) -> bool:
    return with_value or (len(net.extra_net) > 0 and not _is_linear(net))


@kernel
def _inputs_of_scores(net: SetNet) -> Matrix:
    return net.item_inputs if _is_linear(net) else net.score_in[0].outputs


@kernel
def _inputs_of_extras(net: SetNet, count: int) -> Matrix:
    return (net.shared if _is_linear(net) else net.summary_in.outputs)[:count]


@kernel
def _encode_and_pool(net: SetNet, count: int) -> Matrix:
    """Return the encoded items, and fill `pooled` with their mean, their maximum and what they share."""
    ends, c = net.ends, net.shared[:count]
    h = dense.forward_with(net.item_in, net.item_inputs[: ends[count]], net.context_in, c, ends)
    for layer in net.encoder:
        h = dense.forward(layer, h)

    width, pooled = _width(net), net.pooled[:count]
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
    return h


@kernel
def _width(net: SetNet) -> int:
    """Return that of an encoded item."""
    return net.summary_in.layer.weights.shape[0] // 2


@kernel
def legal_logits(net: SetNet, items: Items, row: int, j: int) -> Floats:
    """Return the legal logits of observation j of the block. `net.actions` says whose they are."""
    mask, gain = items.masks[row], np.float32(net.gain)
    if _is_a_board(items):
        count = board_net.legal_logits(net, items, row, j)
    else:
        count = _logits_of_items(net, mask, j)
    for layer in net.extra_net:
        first = mask.size - layer.layer.bias.size
        for action in range(first, mask.size):
            if mask[action]:
                net.logits[count], net.actions[count] = gain * layer.outputs[j, action - first], action
                count += 1
    return net.logits[:count]


@kernel
def _logits_of_items(net: SetNet, mask: Flags, j: int) -> int:
    head, inputs, gain, count = net.action_net.layer, _inputs_of_scores(net), np.float32(net.gain), 0
    for item in range(net.ends[j], net.ends[j + 1]):
        if mask[net.places[item]]:
            net.logits[count] = gain * (dot(head.weights[0], inputs[item]) + head.bias[0])
            net.actions[count] = net.places[item]
            count += 1
    return count


@kernel
def backward_from_logits(net: SetNet, items: Items, row: int, j: int, d_logits: Floats) -> None:
    """Go back through `legal_logits`, and fill in this observation's share of the heads' `d_outputs`."""
    mask, gain = items.masks[row], np.float32(net.gain)
    if _is_a_board(items):
        count = board_net.backward_from_logits(net, items, j, d_logits)
    else:
        count = _backward_from_items(net, mask, j, d_logits)
    for layer in net.extra_net:
        first = mask.size - layer.layer.bias.size
        for action in range(first, mask.size):
            layer.d_outputs[j, action - first] = ZERO
            if mask[action]:
                layer.d_outputs[j, action - first] = gain * d_logits[count]
                count += 1


@kernel
def _backward_from_items(net: SetNet, mask: Flags, j: int, d_logits: Floats) -> int:
    head, count = net.action_net, 0
    weights, d_weights = head.layer.weights[0], head.d_weights[0]
    inputs, gain = _inputs_of_scores(net), np.float32(net.gain)
    for item in range(net.ends[j], net.ends[j + 1]):
        d_logit = ZERO
        if mask[net.places[item]]:
            d_logit = gain * d_logits[count]
            count += 1
        hidden = inputs[item]
        for unit in range(weights.size):
            d_weights[unit] += d_logit * hidden[unit]
        head.d_bias[0] += d_logit
        for layer in net.score_in:
            d_hidden = layer.d_outputs[item]
            for unit in range(weights.size):
                d_hidden[unit] = d_logit * weights[unit]
    return count


@kernel
def backward(net: SetNet, count: int, with_value: bool) -> None:
    """Add to the weights' gradients, given the `d_outputs` of `score_in`, `value_net` and `extra_net`."""
    for layer in net.extra_net:
        dense.add_gradients(layer, _inputs_of_extras(net, count), layer.d_outputs[:count])
    if _is_linear(net) and not with_value:
        return
    ends, pooled, width = net.ends, net.pooled[:count], _width(net)
    d_pooled = net.summary_in.d_inputs[:count]
    if _needs_summary(net, with_value):
        dense.add_gradients(net.value_net, net.summary_in.outputs[:count], net.value_net.d_outputs[:count])
        d_summary = dense.input_gradient(net.value_net, net.value_net.d_outputs[:count])
        if not _is_linear(net):
            for layer in net.extra_net:
                add_to(flat(d_summary), flat(dense.input_gradient(layer, layer.d_outputs[:count])))
        dense.add_gradients(net.summary_in, pooled, d_summary)
        d_pooled = dense.input_gradient(net.summary_in, d_summary)
    else:
        fill(flat(d_pooled), ZERO)

    h, d_h = _encoded(net, len(net.encoder), ends[count]), net.d_encoded[: ends[count]]
    if _is_linear(net):
        fill(flat(d_h), ZERO)
    else:
        score_in, pool_in = net.score_in[0], net.pool_in[0]
        d_scores = score_in.d_outputs[: ends[count]]
        dense.add_gradients_with(score_in, h, pool_in, pooled, ends, d_scores)
        d_h = dense.input_gradient(score_in, d_scores)
        d_from_scores = dense.input_gradient(pool_in, pool_in.d_outputs[:count])
        for j in range(count):
            add_to(d_pooled[j][: 2 * width], d_from_scores[j])

    # Each item gets an equal share of the mean's gradient. Those that have the maximum share that one's.
    ties = net.ties
    for j in range(count):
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
    clip = np.float32(scale.clip)
    for i in range(scale.mean.size):
        target[i] = _within(_within(source[i] - scale.mean[i], _LARGEST) * scale.scale[i], clip)


@kernel
def _within(value: np.float32, bound: np.float32) -> np.float32:
    """Clip a value to plus or minus the bound. NaN stays NaN."""
    if value > bound:
        return bound
    if value < -bound:
        return -bound
    return value
