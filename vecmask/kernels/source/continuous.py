"""One gradient step of DDPG, TD3, SAC or TQC: the critics, the actor, the entropy's weight, the targets.

DDPG is Lillicrap et al. (2015), and TD3 Fujimoto et al. (2018). SAC (Haarnoja et al., 2018) adds the entropy,
and TQC (Kuznetsov et al., 2020) gives SAC's critics quantiles.
"""

import math

import numpy as np

from vecmask.kernels.arguments import BLOCK, Adam, Floats, Inputs, Ints, Matrix, Net, Parameter
from vecmask.kernels.continuous_arguments import (
    ACTOR_LOSS,
    ALL_QUANTILES,
    CRITIC_LOSS,
    FIRST_CRITIC,
    LOWEST_CRITIC,
    MEAN_LOG_PROB,
    ContinuousUpdate,
    Half,
)
from vecmask.kernels.source import adam
from vecmask.kernels.source.intrinsics import atomic_load, compare_and_swap, flat, matrix
from vecmask.kernels.source.jit import kernel
from vecmask.kernels.source.layers import backward, exp, forward, input_gradient, padded, tanh, write_features
from vecmask.kernels.source.linear_algebra import HALF, ONE, ZERO, add_to, copy, fill, total

_LEAST_LOG_STD, _MOST_LOG_STD, _EPSILON = np.float32(-20), np.float32(2), np.float32(1e-6)
"""SB3's."""
_LOG_ROOT_TWO_PI = np.float32(math.log(2 * math.pi) / 2)

_NO_TASK, _CRITIC_GRADIENT, _ACTOR_GRADIENT, _TAKEN = range(4)


def continuous_update(update: ContinuousUpdate, moves_actor: int, moves_targets: int, has_help: int) -> int:
    """Return 1, or 0 as soon as a gradient is not finite. No step is taken along such a one."""
    first, second = update.halves[0], update.halves[1]
    for parameter in update.log_ent_coef:
        update.ent_coef[0] = math.exp(parameter.values[0])

    _on_both_halves(update, _CRITIC_GRADIENT, has_help)
    update.log[CRITIC_LOSS] = first.log[CRITIC_LOSS] + second.log[CRITIC_LOSS]
    if not _step(update.critic_adam, first.critic_parameters, second.critic_parameters):
        return 0

    if moves_actor:
        _on_both_halves(update, _ACTOR_GRADIENT, has_help)
        update.log[ACTOR_LOSS] = first.log[ACTOR_LOSS] + second.log[ACTOR_LOSS]
        update.log[MEAN_LOG_PROB] = first.log[MEAN_LOG_PROB] + second.log[MEAN_LOG_PROB]
        if not _step(update.actor_adam, first.actor_parameters, second.actor_parameters):
            return 0

    # The loss of the entropy's weight is -log(alpha) mean(log p + target_entropy).
    for parameter in update.log_ent_coef:
        parameter.gradient[0] = -(update.log[MEAN_LOG_PROB] + update.target_entropy)
    adam.step(update.ent_coef_adam, update.log_ent_coef, 0.0)

    # Polyak's average: target = (1 - tau) target + tau online.
    if moves_targets:
        tau, rest = np.float32(update.tau), np.float32(1 - update.tau)
        for follower in update.followers:
            target, online = follower.target, follower.online
            for i in range(target.size):
                target[i] = rest * target[i] + tau * online[i]
    return 1


@kernel
def _step(settings: Adam, parameters: list[Parameter], of_second_half: list[Parameter]) -> bool:
    for i in range(len(parameters)):
        add_to(parameters[i].gradient, of_second_half[i].gradient)
    norm = math.sqrt(float(adam.squared_norm(parameters)))
    if not math.isfinite(norm):
        return False
    adam.step(settings, parameters, norm)
    return True


# The critics


@kernel
def _critic_gradient(update: ContinuousUpdate, half: Half) -> None:
    adam.zero_gradients(half.critic_parameters)
    half.log[CRITIC_LOSS] = 0
    for start in range(0, half.rows.size, BLOCK):
        rows = half.rows[start : start + BLOCK]
        _work_out_targets(update, half, rows)

        for j in range(rows.size):
            write_features(update.inputs, rows[j], half.pairs.numbers[j])
            copy(update.actions[rows[j]], half.pairs.numbers[j][update.inputs.width :])
        for critic in half.critics:
            values = _values_of(critic, half.pairs, rows.size)
            d_values = matrix(critic.traces[-1].d_outputs, values.shape[0], values.shape[1])
            if update.objective == ALL_QUANTILES:
                half.log[CRITIC_LOSS] += _quantile_loss(update, half, values, d_values, rows.size)
            else:
                half.log[CRITIC_LOSS] += _squared_error(update, half, values[0], d_values[0], rows.size)
            backward(critic, half.pairs, critic.counting[: rows.size], _outputs_of(critic), d_values)


@kernel
def _work_out_targets(update: ContinuousUpdate, half: Half, rows: Ints) -> None:
    """y = r + discount (z - alpha log p(a')), for each of the lowest outputs z of the targets at (s', a').

    For TD3 and SAC that is the one lowest, and for TQC all but the top quantiles.
    """
    outputs = forward(half.next_actor, update.next_inputs, rows, _outputs_of(half.next_actor))
    if update.is_soft:
        _sample_actions(half, outputs, update.next_noise, rows)
    else:  # Target policy smoothing: a' = clip(tanh(z) + noise, -1, 1).
        for i in range(half.actions.shape[0]):
            for j in range(rows.size):
                half.actions[i, j] = min(
                    max(_squash(outputs[i, j]) + update.next_noise[rows[j], i], -ONE), ONE
                )
    _ask_critics(half, half.target_critics, update.next_inputs, rows)

    # Each pass of a bubble sort takes the highest that is left to the end, in every column at once.
    values = half.values
    for end in range(values.shape[0] - 1, update.n_kept - 1, -1):
        for i in range(end):
            lower, upper = values[i], values[i + 1]
            for j in range(rows.size):
                a, b = lower[j], upper[j]
                lower[j], upper[j] = b if a > b else a, a if a > b else b

    alpha = update.ent_coef[0]
    for i in range(update.n_kept):
        for j in range(rows.size):
            worth = values[i, j] - alpha * half.log_probs[j]
            half.targets[i, j] = update.rewards[rows[j]] + update.discounts[rows[j]] * worth


@kernel
def _squared_error(update: ContinuousUpdate, half: Half, values: Floats, d_values: Floats, n: int) -> float:
    """Return these rows' part of weight mean((Q - y)^2)."""
    scale, loss = update.error_weight / update.rewards.size, 0.0
    for j in range(n):
        error = values[j] - half.targets[0, j]
        d_values[j] = 2 * scale * error
        loss += scale * error * error
    return loss


@kernel
def _quantile_loss(update: ContinuousUpdate, half: Half, values: Matrix, d_values: Matrix, n: int) -> float:
    """Return these rows' part of mean(|tau - [e < 0]| huber(e)), over each e = y - z of a quantile tau."""
    scale = np.float32(1 / (update.rewards.size * half.values.shape[0] * update.n_kept))
    losses = half.losses[:n]
    fill(losses, ZERO)
    fill(flat(d_values), ZERO)
    for i in range(values.shape[0]):
        tau, z, d_z = np.float32((i + 0.5) / values.shape[0]), values[i], d_values[i]
        for k in range(update.n_kept):
            y = half.targets[k]
            for j in range(n):
                # huber(e) = c (e - c / 2), whose slope is c = clip(e, -1, 1).
                error = y[j] - z[j]
                slope = -ONE if error < -ONE else error
                slope = ONE if slope > ONE else slope
                weighted = slope * (ONE - tau if error < ZERO else tau)
                losses[j] += weighted * (error - HALF * slope)
                d_z[j] -= weighted * scale
    return float(total(losses) * scale)


# The actor


@kernel
def _actor_gradient(update: ContinuousUpdate, half: Half) -> None:
    """Work out the gradient of mean(alpha log p(a) - Q(s, a)), at the actor's own a."""
    actor, actions, d_actions = half.actor, half.actions, half.d_actions
    n_actions, share = actions.shape[0], np.float32(1 / update.rewards.size)
    alpha = update.ent_coef[0]
    adam.zero_gradients(half.actor_parameters)
    half.log[ACTOR_LOSS] = half.log[MEAN_LOG_PROB] = 0
    for start in range(0, half.rows.size, BLOCK):
        rows = half.rows[start : start + BLOCK]
        outputs = forward(actor, update.inputs, rows, _outputs_of(actor))
        if update.is_soft:
            _sample_actions(half, outputs, update.noise, rows)
        else:
            for i in range(n_actions):
                for j in range(rows.size):
                    actions[i, j] = _squash(outputs[i, j])
        log_prob = total(half.log_probs[: rows.size]) * share
        half.log[MEAN_LOG_PROB] += log_prob
        half.log[ACTOR_LOSS] += alpha * log_prob - _climb(update, half, rows) * share

        # The chain rule, through a = tanh(u) and u = mean + std noise.
        d_outputs = matrix(actor.traces[-1].d_outputs, outputs.shape[0], outputs.shape[1])
        for i in range(n_actions):
            for j in range(rows.size):
                a = actions[i, j]
                d_log_prob = (a + a) / (ONE - a * a + _EPSILON)
                d_outputs[i, j] = share * (alpha * d_log_prob - d_actions[i, j]) * (ONE - a * a)
            if update.is_soft:
                for j in range(rows.size):
                    log_std = outputs[n_actions + i, j]
                    slope = d_outputs[i, j] * exp(log_std) * update.noise[rows[j], i] - share * alpha
                    d_outputs[n_actions + i, j] = (
                        slope if _LEAST_LOG_STD <= log_std <= _MOST_LOG_STD else ZERO
                    )
        backward(actor, update.inputs, rows, _outputs_of(actor), d_outputs)


@kernel
def _sample_actions(half: Half, outputs: Matrix, noise: Matrix, rows: Ints) -> None:
    """a = tanh(mean + std noise),  log p = sum(log N(noise) - log std - log(1 - a^2))"""
    n_actions = half.actions.shape[0]
    fill(half.log_probs, ZERO)
    for i in range(n_actions):
        for j in range(rows.size):
            log_std = min(max(outputs[n_actions + i, j], _LEAST_LOG_STD), _MOST_LOG_STD)
            draw = noise[rows[j], i]
            half.actions[i, j] = _squash(outputs[i, j] + exp(log_std) * draw)
            half.log_probs[j] -= HALF * draw * draw + _LOG_ROOT_TWO_PI + log_std
        for j in range(rows.size):
            a = half.actions[i, j]
            half.log_probs[j] -= math.log(ONE - a * a + _EPSILON)


@kernel
def _squash(u: np.float32) -> np.float32:
    """tanh(u), rounded as well near -1 as near 1. There the last bits decide 1 - a^2."""
    return np.float32(math.copysign(tanh(abs(u)), u))


@kernel
def _climb(update: ContinuousUpdate, half: Half, rows: Ints) -> np.float32:
    """Return the sum of Q(s, a) over these rows, and leave dQ / da in `d_actions`."""
    critics = half.critics[:1] if update.objective == FIRST_CRITIC else half.critics
    _ask_critics(half, critics, update.inputs, rows)
    n_outputs, n = critics[0].wanted.size, padded(rows.size)
    d_actions = matrix(flat(half.d_actions_of_one), half.actions.shape[0], n)
    fill(flat(half.d_actions), ZERO)
    worth = ZERO
    for number in range(len(critics)):
        critic = critics[number]
        weights = matrix(critic.traces[-1].d_outputs, n_outputs, n)
        fill(flat(weights), np.float32(1 / (len(critics) * n_outputs)))
        if update.objective == LOWEST_CRITIC:
            for j in range(rows.size):
                lowest = 0
                for other in range(len(critics)):
                    if half.values[other, j] < half.values[lowest, j]:
                        lowest = other
                weights[0, j] = lowest == number
        for i in range(n_outputs):
            for j in range(rows.size):
                worth += weights[i, j] * half.values[number * n_outputs + i, j]
        input_gradient(critic, weights, d_actions)
        for i in range(d_actions.shape[0]):
            add_to(half.d_actions[i][:n], d_actions[i])
    return worth


@kernel
def _ask_critics(half: Half, critics: list[Net], inputs: Inputs, rows: Ints) -> None:
    """Fill `half.values` with what these critics make of `half.actions` in these states."""
    for j in range(rows.size):
        pair = half.pairs.numbers[j]
        write_features(inputs, rows[j], pair)
        for i in range(half.actions.shape[0]):
            pair[inputs.width + i] = half.actions[i, j]
    for number in range(len(critics)):
        values = _values_of(critics[number], half.pairs, rows.size)
        for i in range(values.shape[0]):
            copy(values[i], half.values[number * values.shape[0] + i])


@kernel
def _values_of(critic: Net, pairs: Inputs, n_rows: int) -> Matrix:
    return forward(critic, pairs, critic.counting[:n_rows], _outputs_of(critic))


@kernel
def _outputs_of(net: Net) -> Ints:
    return net.counting[: net.wanted.size]


# On two cores. Whichever thread comes first takes the second half, so the result is the same to the bit.


@kernel
def _on_both_halves(update: ContinuousUpdate, task: int, has_help: int) -> None:
    if has_help:
        compare_and_swap(update.task, 0, _NO_TASK, task)
    _carry_out(update, task, update.halves[0])
    if not has_help or compare_and_swap(update.task, 0, task, _NO_TASK) == task:
        _carry_out(update, task, update.halves[1])
    while atomic_load(update.task, 0) != _NO_TASK:
        pass


def help_with_updates(update: ContinuousUpdate) -> int:
    """Take the second half of each task, until none has come for a while."""
    looks = 0
    while looks < update.patience:
        looks += 1
        task = atomic_load(update.task, 0)
        if task != _NO_TASK and compare_and_swap(update.task, 0, task, _TAKEN) == task:
            _carry_out(update, task, update.halves[1])
            compare_and_swap(update.task, 0, _TAKEN, _NO_TASK)
            looks = 0
    return 0


@kernel
def _carry_out(update: ContinuousUpdate, task: int, half: Half) -> None:
    if task == _CRITIC_GRADIENT:
        _critic_gradient(update, half)
    else:
        _actor_gradient(update, half)
