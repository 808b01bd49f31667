"""PPO's update (Schulman et al., 2017): forward, loss, backward, step."""

import math

import numpy as np

from vecmask.kernels import arguments as column
from vecmask.kernels.arguments import ACTOR, BLOCK, BOTH, CRITIC, ActorCritic, PpoUpdate, Rollout
from vecmask.kernels.source import adam
from vecmask.kernels.source.arrays import ONE, copy
from vecmask.kernels.source.distributions import D_LOG_PROB, ENTROPY, LOG_PROB, evaluate_actions
from vecmask.kernels.source.intrinsics import atomic_load, compare_and_swap, matrix
from vecmask.kernels.source.jit import kernel
from vecmask.kernels.source.layers import backward, forward, legal_in_any
from vecmask.kernels.structs import Floats, Ints, Matrix

_NOBODY, _WAITING, _MET, _LEFT = range(4)


def ppo_update(ppo: PpoUpdate, first: int, last: int, share: int) -> int:
    """Take a step on each minibatch from `first` up to `last`, and return the first that got none.

    The actor and the critic meet only in the gradient's norm. So two threads can each run this for their
    `share`, with the very result that one gets for BOTH.
    """
    for batch in range(first, last):
        rows, log = ppo.order[ppo.bounds[batch] : ppo.bounds[batch + 1]], ppo.log[batch]
        if share & ACTOR:
            _policy_gradient(ppo, rows, log)
        if share & CRITIC:
            _value_gradient(ppo, rows, log)
        if share != BOTH and not _meet(ppo, batch):
            return batch

        norm = math.sqrt(float(log[column.ACTOR_SQUARES]) + log[column.CRITIC_SQUARES])
        if log[column.APPROX_KL] > 1.5 * ppo.target_kl or not math.isfinite(norm):
            log[column.STOPPED] = 1
            return batch
        if share & ACTOR:
            adam.step(ppo.adam, ppo.actor_parameters, norm)
        if share & CRITIC:
            adam.step(ppo.adam, ppo.critic_parameters, norm)
    return last


@kernel
def _policy_gradient(ppo: PpoUpdate, minibatch: Ints, log: Floats) -> None:
    """Of -mean(min(r A, clip(r, 1 - e, 1 + e) A)) - ent_coef mean(H), where r = p / p_old."""
    policy, rollout, size = ppo.policy, ppo.rollout, minibatch.size
    statistics, d_entropy = policy.statistics, np.float32(-ppo.ent_coef / size)
    mean, std = _mean_and_std(ppo.advantages, minibatch) if ppo.normalize_advantage else (0.0, 1.0)
    surrogates = entropies = kl = clipped = 0.0
    adam.zero_gradients(ppo.actor_parameters)

    for start in range(0, size, BLOCK):
        rows = minibatch[start : start + BLOCK]
        wanted, d_z, scores = _evaluate_block(policy, rollout, rows)

        for j in range(rows.size):
            advantage = (ppo.advantages[rows[j]] - mean) / std
            log_ratio = float(statistics[LOG_PROB, j] - rollout.log_probs[rows[j]])
            ratio = math.exp(log_ratio)
            # Whatever the sign of A, the surrogate is min(r A, A + e |A|). Past that ceiling it is flat.
            surrogate, ceiling = ratio * advantage, advantage + ppo.clip_range * abs(advantage)
            statistics[D_LOG_PROB, j] = 0.0 if surrogate > ceiling else -surrogate / size
            surrogates += ceiling if surrogate > ceiling else surrogate
            entropies += statistics[ENTROPY, j]
            kl += ratio - 1 - log_ratio  # Schulman's estimator.
            clipped += abs(ratio - 1) > ppo.clip_range

        # The chain rule, from the log-probability and the entropy to the net's output.
        d_log_prob = statistics[D_LOG_PROB]
        for i in range(wanted.size):
            for j in range(rows.size):
                d_z[i, j] = d_log_prob[j] * scores[i, j] + d_entropy * d_z[i, j]
        # And to a Gaussian's own parameter: d log p / d log_std = u^2 - 1,  dH / d log_std = 1.
        for i in range(policy.d_log_std.size):
            variance = math.exp(policy.distribution.log_std[i]) ** 2
            for j in range(rows.size):
                policy.d_log_std[i] += d_log_prob[j] * (scores[i, j] ** 2 * variance - ONE) + d_entropy
        backward(policy.actor, rollout.inputs, rows, wanted, d_z)

    log[column.POLICY_LOSS], log[column.ENTROPY] = -surrogates / size, entropies / size
    log[column.APPROX_KL], log[column.CLIP_FRACTION] = kl / size, clipped / size
    log[column.ACTOR_SQUARES] = adam.squared_norm(ppo.actor_parameters)


@kernel
def _value_gradient(ppo: PpoUpdate, minibatch: Ints, log: Floats) -> None:
    """Of vf_coef mean((V - R)^2), with V kept within clip_range_vf of its old value, and flat beyond."""
    critic, rollout, size, squares = ppo.policy.critic, ppo.rollout, minibatch.size, 0.0
    adam.zero_gradients(ppo.critic_parameters)

    for start in range(0, size, BLOCK):
        rows, only = minibatch[start : start + BLOCK], critic.counting[:1]
        values = d_values = forward(critic, rollout.inputs, rows, only)
        for j in range(rows.size):
            value, old = float(values[0, j]), rollout.values[rows[j]]
            is_clipped = abs(value - old) > ppo.clip_range_vf
            kept = old + math.copysign(ppo.clip_range_vf, value - old) if is_clipped else value
            error = kept - ppo.returns[rows[j]]
            d_values[0, j] = 0.0 if is_clipped else 2 * ppo.vf_coef * error / size
            squares += error * error
        backward(critic, rollout.inputs, rows, only, d_values)

    log[column.VALUE_LOSS], log[column.CRITIC_SQUARES] = (
        squares / size,
        adam.squared_norm(ppo.critic_parameters),
    )


@kernel
def _evaluate_block(policy: ActorCritic, rollout: Rollout, rows: Ints) -> tuple[Ints, Matrix, Matrix]:
    """The outputs that are legal in any row, and the gradients there of the entropy and of log p."""
    actor = policy.actor
    wanted = legal_in_any(actor, rollout.masks, rows)
    z = forward(actor, rollout.inputs, rows, wanted)
    scores = matrix(actor.traces[-1].d_outputs, z.shape[0], z.shape[1])
    evaluate_actions(policy.distribution, rollout, rows, wanted, z, scores, policy.statistics)
    return wanted, z, scores


@kernel
def _mean_and_std(advantages: Floats, rows: Ints) -> tuple[float, float]:
    """What normalises a minibatch's advantages. One row has no std, and stays as it is."""
    if rows.size == 1:
        return 0.0, 1.0
    mean = squares = 0.0
    for row in rows:
        mean += advantages[row]
    mean /= rows.size
    for row in rows:
        squares += (advantages[row] - mean) ** 2
    return mean, math.sqrt(squares / (rows.size - 1)) + 1e-8


@kernel
def _meet(ppo: PpoUpdate, batch: int) -> bool:
    """Wait for the other thread. If it has lost its core and is late, both get False."""
    found = compare_and_swap(ppo.arrivals, batch, _NOBODY, _WAITING)
    if found != _NOBODY:
        return compare_and_swap(ppo.arrivals, batch, _WAITING, _MET) == _WAITING
    for _ in range(ppo.patience):
        if atomic_load(ppo.arrivals, batch) == _MET:
            return True
    return compare_and_swap(ppo.arrivals, batch, _WAITING, _LEFT) == _MET


def evaluate_rollout(policy: ActorCritic, rollout: Rollout) -> int:
    """Fill in each row's value and, if the rollout has room for it, its action's log-probability."""
    critic = policy.critic
    for start in range(0, rollout.values.size, BLOCK):
        rows = policy.rows[: min(BLOCK, rollout.values.size - start)]
        for j in range(rows.size):
            rows[j] = start + j
        copy(
            forward(critic, rollout.inputs, rows, critic.counting[:1])[0][: rows.size], rollout.values[start:]
        )
        if rollout.log_probs.size:
            _evaluate_block(policy, rollout, rows)
            copy(policy.statistics[LOG_PROB][: rows.size], rollout.log_probs[start:])
    return 0
