"""DQN's gradient step under masks: target, forward, loss, backward, step."""

import math

import numpy as np

from vecmask.kernels.arguments import BLOCK, DqnUpdate, Ints
from vecmask.kernels.source import adam
from vecmask.kernels.source.jit import kernel
from vecmask.kernels.source.layers import backward, forward, legal_in_any
from vecmask.kernels.source.linear_algebra import ZERO, fill, flatnonzero


def dqn_update(dqn: DqnUpdate) -> int:
    """If the gradient is not finite, no step is taken and the loss is NaN."""
    net, size, loss = dqn.online, dqn.rows.size, 0.0
    adam.zero_gradients(dqn.parameters)

    for start in range(0, size, BLOCK):
        rows = dqn.rows[start : start + BLOCK]
        _work_out_targets(dqn, rows)

        fill(net.is_wanted, False)
        for row in rows:
            net.is_wanted[dqn.actions[row]] = True
        taken = flatnonzero(net.is_wanted, net.wanted)
        values = d_values = forward(net, dqn.inputs, rows, taken)

        # Huber loss: mean(c (e - c / 2)), with e = Q(s, a) - target. Its slope is c = clip(e, -1, 1).
        for i in range(taken.size):
            for j in range(rows.size):
                error = float(values[i, j] - dqn.targets[j]) if dqn.actions[rows[j]] == taken[i] else 0.0
                slope = math.copysign(1.0, error) if abs(error) > 1 else error
                d_values[i, j] = slope / size
                loss += slope * (error - slope / 2) / size
        backward(net, dqn.inputs, rows, taken, d_values)

    norm = math.sqrt(float(adam.squared_norm(dqn.parameters)))
    dqn.loss[0] = loss if math.isfinite(norm) else np.nan
    if math.isfinite(norm):
        adam.step(dqn.adam, dqn.parameters, norm)
    return 0


@kernel
def _work_out_targets(dqn: DqnUpdate, rows: Ints) -> None:
    """r + discount Q_target(s', a'), where a' is the best legal action: by the online net, in double DQN."""
    legal = legal_in_any(dqn.target, dqn.next_masks, rows)
    values = forward(dqn.target, dqn.next_inputs, rows, legal)
    ranking = forward(dqn.online, dqn.next_inputs, rows, legal) if dqn.double_q else values
    for j in range(rows.size):
        row, best = rows[j], -1
        for i in range(legal.size):
            if dqn.next_masks[row, legal[i]] and (best < 0 or ranking[i, j] > ranking[best, j]):
                best = i
        dqn.targets[j] = dqn.rewards[row] + (dqn.discounts[row] * values[best, j] if best >= 0 else ZERO)
