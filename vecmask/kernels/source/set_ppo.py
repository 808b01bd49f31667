"""Acting and PPO's update for sets and boards, with the loss of `ppo.py` and the net of `set_net.py`."""

import math

import numpy as np

from vecmask.kernels import arguments as column
from vecmask.kernels.arguments import (
    ACTED,
    ACTOR,
    BLOCK,
    BOTH,
    CRITIC,
    NOT_FINITE,
    WITH_LOGITS,
    Floats,
    Ints,
    Parameter,
    PpoUpdate,
    Rollout,
)
from vecmask.kernels.set_arguments import Items, SetActing, SetNet, SetTraining
from vecmask.kernels.source import adam, set_net
from vecmask.kernels.source.acting import categorical, uniform
from vecmask.kernels.source.jit import kernel
from vecmask.kernels.source.layers import exp
from vecmask.kernels.source.linear_algebra import ZERO, add_to, dot, fill, total
from vecmask.kernels.source.ppo import advantage_scale, may_step, meet, policy_loss, value_loss


def act_on_items(acting: SetActing, seed: int, first_draw: int) -> int:
    """Pick the flat number of an item or an extra action for each row, with the draws of `act`."""
    net, items, start = acting.net, acting.items, 0
    if acting.takes_weights:
        set_net.take_weights(net)
    while start < acting.choices.size:
        with_value = acting.values.size > 0
        count = set_net.forward(net, items, _rows_from(net, start, acting.choices.size), with_value)
        for row in range(start, start + count):
            if with_value:
                acting.values[row] = net.value_net.outputs[row - start, 0]
            z = set_net.legal_logits(net, items, row, row - start)
            if not math.isfinite(total(z)):
                return NOT_FINITE
            if seed == WITH_LOGITS:
                for i in range(z.size):
                    acting.logits[row, net.actions[i]] = z[i]
            quantile = uniform(seed, 2 * (first_draw + row)) if seed >= 0 else -1.0
            acting.choices[row] = net.actions[categorical(z, quantile)] if z.size else 0
        start += count
    return ACTED


def evaluate_items(training: SetTraining, rollout: Rollout, with_value: int) -> int:
    """Fill in each row's value, if asked, and its action's log-probability, if there is room for it."""
    net, items, start = training.halves[0], training.items, 0
    set_net.take_weights(net)
    while start < rollout.values.size:
        count = set_net.forward(net, items, _rows_from(net, start, rollout.values.size), with_value > 0)
        for row in range(start, start + count):
            if with_value:
                rollout.values[row] = net.value_net.outputs[row - start, 0]
            if rollout.log_probs.size:
                log_p, _, taken = _softmax(net, items, rollout, row, row - start)
                rollout.log_probs[row] = log_p[taken]
        start += count
    return 0


def ppo_update_on_items(ppo: PpoUpdate, training: SetTraining, first: int, last: int, share: int) -> int:
    """Step as `ppo_update` does. Actor and critic are one net, so a thread's share is half of the rows."""
    for batch in range(first, last):
        rows, log = ppo.order[ppo.bounds[batch] : ppo.bounds[batch + 1]], ppo.log[batch]
        if share != BOTH and not meet(ppo, 2 * batch):  # The last step's weights are there.
            return batch
        if share & ACTOR:
            _gradient(ppo, training, 0, ppo.actor_parameters, rows)
        if share & CRITIC:
            _gradient(ppo, training, 1, ppo.critic_parameters, rows)
        if share != BOTH and not meet(ppo, 2 * batch + 1):
            return batch

        if share & ACTOR:
            for i in range(len(ppo.actor_parameters)):
                add_to(ppo.actor_parameters[i].gradient, ppo.critic_parameters[i].gradient)
            for i in range(log.size):
                log[i] = training.sums[0, i] + training.sums[1, i]
            norm = math.sqrt(adam.squared_norm(ppo.actor_parameters))
            if not may_step(ppo, log, norm):
                return batch
            adam.step(ppo.adam, ppo.actor_parameters, norm)
    return last


@kernel
def _gradient(
    ppo: PpoUpdate, training: SetTraining, half: int, parameters: list[Parameter], minibatch: Ints
) -> None:
    """Work out the gradient of the whole loss over one half of the rows."""
    net, items, log, size = training.halves[half], training.items, training.sums[half], minibatch.size
    rows = minibatch[size // 2 :] if half else minibatch[: size // 2]
    d_entropy = np.float32(-ppo.ent_coef / size)
    mean, std = advantage_scale(ppo, minibatch)
    set_net.take_weights(net)
    adam.zero_gradients(parameters)
    fill(log, ZERO)

    while rows.size:
        count = set_net.forward(net, items, rows, ppo.has_critic > 0)
        for j in range(count):
            log_p, p, taken = _softmax(net, items, ppo.rollout, rows[j], j)
            entropy = -dot(p, log_p)
            d_log_prob = np.float32(policy_loss(ppo, rows[j], log_p[taken], mean, std, size, log))
            log[column.ENTROPY] += entropy / size
            # d log p(a) / dz = onehot(a) - p,  dH / dz = -p (log p + H)
            d_z = p
            for i in range(p.size):
                d_z[i] = -p[i] * (d_log_prob + d_entropy * (log_p[i] + entropy))
            d_z[taken] += d_log_prob
            set_net.backward_from_logits(net, items, rows[j], j, d_z)
            d_value = 0.0
            if ppo.has_critic:
                d_value = value_loss(ppo, rows[j], net.value_net.outputs[j, 0], size, log)
            net.value_net.d_outputs[j, 0] = d_value
        set_net.backward(net, count, ppo.has_critic > 0)
        rows = rows[count:]


@kernel
def _softmax(net: SetNet, items: Items, rollout: Rollout, row: int, j: int) -> tuple[Floats, Floats, int]:
    """log p and p of the legal actions, and the place among them of the one that was taken."""
    z, top, taken = set_net.legal_logits(net, items, row, j), np.float32(-np.inf), 0
    p = net.d_logits[: z.size]
    for i in range(z.size):
        top = z[i] if z[i] > top else top
        if net.actions[i] == rollout.actions[row, 0]:
            taken = i
    for i in range(z.size):
        p[i] = exp(z[i] - top)
    mass = total(p)
    log_mass = top + np.float32(math.log(mass))
    for i in range(z.size):
        z[i], p[i] = z[i] - log_mass, p[i] / mass
    return z, p, taken


@kernel
def _rows_from(net: SetNet, start: int, end: int) -> Ints:
    rows = net.rows[: min(BLOCK, end - start)]
    for j in range(rows.size):
        rows[j] = start + j
    return rows
