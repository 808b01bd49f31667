"""PPO's update (Schulman et al., 2017): forward, loss, backward, step. What a rollout needs comes last."""

import math

import numpy as np

from vecmask.kernels import arguments as column  # For the log's columns. `statistics` has rows of like names.
from vecmask.kernels.arguments import (
    ACTOR,
    BLOCK,
    BOTH,
    CRITIC,
    STATE_DEPENDENT,
    ActorCritic,
    Floats,
    Gae,
    Ints,
    Matrix,
    Net,
    PpoUpdate,
    Rollout,
)
from vecmask.kernels.source import adam
from vecmask.kernels.source.distributions import (
    D_LOG_PROB,
    ENTROPY,
    LOG_PROB,
    add_gradient_of_variances,
    evaluate_actions,
    work_out_variances,
)
from vecmask.kernels.source.intrinsics import atomic_load, compare_and_swap, matrix
from vecmask.kernels.source.jit import kernel
from vecmask.kernels.source.layers import backward, forward, legal_in_any
from vecmask.kernels.source.linear_algebra import ONE, ZERO, copy, fill

_NOBODY, _WAITING, _MET, _LEFT = range(4)


def ppo_update(ppo: PpoUpdate, policy: ActorCritic, first: int, last: int, share: int) -> int:
    """Take a step on each minibatch from `first` up to `last`, and return the first that got none.

    The actor and the critic meet only in the gradient's norm. So two threads can each run this for their
    `share`, with the very result that one gets for BOTH.
    """
    for batch in range(first, last):
        rows, log = ppo.order[ppo.bounds[batch] : ppo.bounds[batch + 1]], ppo.log[batch]
        if share & ACTOR:
            _policy_gradient(ppo, policy, rows, log)
        if share & CRITIC and ppo.has_critic:
            _value_gradient(ppo, policy.critic, rows, log)
        if share != BOTH and not meet(ppo, batch):
            return batch

        norm = math.sqrt(float(log[column.ACTOR_SQUARES]) + log[column.CRITIC_SQUARES])
        if not may_step(ppo, log, norm):
            return batch
        if share & ACTOR:
            adam.step(ppo.adam, ppo.actor_parameters, norm)
        if share & CRITIC and ppo.has_critic:
            adam.step(ppo.adam, ppo.critic_parameters, norm)
    return last


@kernel
def policy_loss(
    ppo: PpoUpdate, row: int, log_prob: np.float32, mean: float, std: float, size: int, log: Floats
) -> float:
    """Log a row's part of -mean(min(r A, clip(r, 1 - e, 1 + e) A)), r = p / p_old. Returns d / d log p."""
    advantage = (ppo.advantages[row] - mean) / std
    log_ratio = float(log_prob - ppo.rollout.log_probs[row])
    ratio = math.exp(log_ratio)
    # Whatever the sign of A, the surrogate is min(r A, A + e |A|). Past that ceiling it is flat.
    surrogate, ceiling = ratio * advantage, advantage + ppo.clip_range * abs(advantage)
    log[column.POLICY_LOSS] -= (ceiling if surrogate > ceiling else surrogate) / size
    log[column.APPROX_KL] += (ratio - 1 - log_ratio) / size  # Schulman's estimator.
    if abs(ratio - 1) > ppo.clip_range:
        log[column.CLIP_FRACTION] += 1 / size
    return 0.0 if surrogate > ceiling else -surrogate / size


@kernel
def value_loss(ppo: PpoUpdate, row: int, value: np.float32, size: int, log: Floats) -> float:
    """Log a row's part of mean((V - R)^2), with V kept within clip_range_vf of its old value.

    Returns vf_coef d / dV.
    """
    old = ppo.rollout.values[row]
    is_clipped = abs(float(value) - old) > ppo.clip_range_vf
    if is_clipped:
        error = old + math.copysign(ppo.clip_range_vf, value - old) - ppo.returns[row]
    else:
        error = float(value) - ppo.returns[row]
    log[column.VALUE_LOSS] += error * error / size
    return 0.0 if is_clipped else 2 * ppo.vf_coef * error / size


@kernel
def may_step(ppo: PpoUpdate, log: Floats, norm: float) -> bool:
    log[column.STOPPED] = log[column.APPROX_KL] > 1.5 * ppo.target_kl or not math.isfinite(norm)
    return log[column.STOPPED] == 0


@kernel
def _policy_gradient(ppo: PpoUpdate, policy: ActorCritic, minibatch: Ints, log: Floats) -> None:
    """Work out the gradient of the policy's loss - ent_coef mean(H)."""
    rollout, size, sums = ppo.rollout, minibatch.size, policy.actor.sums
    statistics, d_entropy = policy.statistics, np.float32(-ppo.ent_coef / size)
    mean, std = advantage_scale(ppo, minibatch)
    adam.zero_gradients(ppo.actor_parameters)
    fill(sums, ZERO)

    for start in range(0, size, BLOCK):
        rows = minibatch[start : start + BLOCK]
        wanted, d_z, scores = _evaluate_block(policy, rollout, rows)
        for j in range(rows.size):
            statistics[D_LOG_PROB, j] = policy_loss(
                ppo, rows[j], statistics[LOG_PROB, j], mean, std, size, sums
            )
            sums[column.ENTROPY] += statistics[ENTROPY, j] / size

        # The chain rule, from the log-probability and the entropy to the net's output.
        d_log_prob = statistics[D_LOG_PROB]
        for i in range(wanted.size):
            for j in range(rows.size):
                d_z[i, j] = d_log_prob[j] * scores[i, j] + d_entropy * d_z[i, j]
        if policy.distribution.kind == STATE_DEPENDENT:
            add_gradient_of_variances(policy, scores, d_entropy, rows.size)
        else:  # And to a Gaussian's own parameter: d log p / d log_std = u^2 - 1,  dH / d log_std = 1.
            for i in range(policy.d_log_std.size):
                variance = math.exp(policy.distribution.log_std[i]) ** 2
                for j in range(rows.size):
                    policy.d_log_std[i] += d_log_prob[j] * (scores[i, j] ** 2 * variance - ONE) + d_entropy
        backward(policy.actor, rollout.inputs, rows, wanted, d_z)

    copy(sums[: column.ACTOR_SQUARES], log)
    log[column.ACTOR_SQUARES] = adam.squared_norm(ppo.actor_parameters)


@kernel
def _value_gradient(ppo: PpoUpdate, critic: Net, minibatch: Ints, log: Floats) -> None:
    inputs, size, sums = ppo.rollout.inputs, minibatch.size, critic.sums
    adam.zero_gradients(ppo.critic_parameters)
    fill(sums, ZERO)

    for start in range(0, size, BLOCK):
        rows, only = minibatch[start : start + BLOCK], critic.counting[:1]
        values = d_values = forward(critic, inputs, rows, only)
        for j in range(rows.size):
            d_values[0, j] = value_loss(ppo, rows[j], values[0, j], size, sums)
        backward(critic, inputs, rows, only, d_values)

    log[column.VALUE_LOSS] = sums[column.VALUE_LOSS]
    log[column.CRITIC_SQUARES] = adam.squared_norm(ppo.critic_parameters)


@kernel
def _evaluate_block(policy: ActorCritic, rollout: Rollout, rows: Ints) -> tuple[Ints, Matrix, Matrix]:
    """Return the outputs that are legal in any row, and the gradients there of the entropy and of log p."""
    actor = policy.actor
    wanted = legal_in_any(actor, rollout.masks, rows)
    z = forward(actor, rollout.inputs, rows, wanted)
    scores = matrix(actor.traces[-1].d_outputs, z.shape[0], z.shape[1])
    if policy.distribution.kind == STATE_DEPENDENT:
        work_out_variances(policy, z.shape[1])
    evaluate_actions(
        policy.distribution, rollout, rows, wanted, z, scores, policy.statistics, policy.variances
    )
    return wanted, z, scores


@kernel
def advantage_scale(ppo: PpoUpdate, rows: Ints) -> tuple[float, float]:
    """Return the mean and std that normalise a minibatch's advantages. A single row stays as it is."""
    if rows.size == 1 or not ppo.normalize_advantage:
        return 0.0, 1.0
    advantages = ppo.advantages
    mean = squares = 0.0
    for row in rows:
        mean += advantages[row]
    mean /= rows.size
    for row in rows:
        squares += (advantages[row] - mean) ** 2
    return mean, math.sqrt(squares / (rows.size - 1)) + 1e-8


@kernel
def meet(ppo: PpoUpdate, meeting: int) -> bool:
    """Wait for the other thread. If it has lost its core and is late, both get False."""
    if compare_and_swap(ppo.arrivals, meeting, _NOBODY, _WAITING) != _NOBODY:
        return compare_and_swap(ppo.arrivals, meeting, _WAITING, _MET) == _WAITING
    for _ in range(ppo.patience):
        if atomic_load(ppo.arrivals, meeting) == _MET:
            return True
    return compare_and_swap(ppo.arrivals, meeting, _WAITING, _LEFT) == _MET


def evaluate_rollout(policy: ActorCritic, rollout: Rollout) -> int:
    """Fill in each row's value and, if the rollout has room for it, its action's log-probability."""
    critic = policy.critic
    for start in range(0, rollout.values.size, BLOCK):
        rows = policy.rows[: min(BLOCK, rollout.values.size - start)]
        for j in range(rows.size):
            rows[j] = start + j
        values = forward(critic, rollout.inputs, rows, critic.counting[:1])
        copy(values[0][: rows.size], rollout.values[start:])
        if rollout.log_probs.size:
            _evaluate_block(policy, rollout, rows)
            copy(policy.statistics[LOG_PROB][: rows.size], rollout.log_probs[start:])
    return 0


def estimate_advantages(gae: Gae) -> int:
    """Generalised advantage estimation (Schulman et al., 2015, https://arxiv.org/abs/1506.02438).

    A[t] = delta[t] + gamma lambda A[t + 1],  delta[t] = r[t] + gamma V[t + 1] - V[t]
    """
    n_steps, n_envs = gae.rewards.shape
    for env in range(n_envs):
        advantage, next_value, next_non_terminal = 0.0, gae.last_values[env], 1 - gae.last_starts[env]
        for t in range(n_steps - 1, -1, -1):
            delta = gae.rewards[t, env] + gae.gamma * next_value * next_non_terminal - gae.values[t, env]
            advantage = delta + gae.gamma * gae.gae_lambda * next_non_terminal * advantage
            gae.advantages[t, env] = advantage
            next_value, next_non_terminal = gae.values[t, env], 1 - gae.episode_starts[t, env]
    return 0
