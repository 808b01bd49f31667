"""PPO's update on one rollout: forward, loss, backward, step."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from vecmask.algos.fused.actor_critic import TrainableActorCritic
from vecmask.nested import Obs, parts


class Rollout(NamedTuple):
    """A rollout buffer's arrays, with one row for each step of each env."""

    observations: Obs
    actions: np.ndarray
    illegal: np.ndarray | None
    log_probs: np.ndarray
    values: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray


@dataclass(frozen=True)
class Settings:
    clip_range: float
    clip_range_vf: float | None
    normalize_advantage: bool
    ent_coef: float
    vf_coef: float
    max_grad_norm: float
    target_kl: float | None


class Epoch(NamedTuple):
    """What the logger wants of an epoch, with one value for each minibatch."""

    policy_gradient_loss: np.ndarray
    value_loss: np.ndarray
    entropy_loss: np.ndarray
    approx_kl: np.ndarray
    clip_fraction: np.ndarray
    stopped_early: bool


def train_epoch(
    net: TrainableActorCritic, rollout: Rollout, order: np.ndarray, bounds: np.ndarray, settings: Settings
) -> Epoch:
    """One pass over the rows in `order`. Minibatch i is `order[bounds[i] : bounds[i + 1]]`."""
    actions, old_log_probs = rollout.actions[order].T.copy(), rollout.log_probs[order]
    old_values, returns, advantages = rollout.values[order], rollout.returns[order], rollout.advantages[order]
    if settings.normalize_advantage:
        advantages = _normalized(advantages, bounds)
    # min(r A, clip(r, 1 - e, 1 + e) A) = min(r A, A + e |A|), whatever the sign of A.
    ceilings = advantages + settings.clip_range * np.abs(advantages)
    log_ratios, value_errors, entropies = np.zeros_like(returns), np.zeros_like(returns), []
    observations, stopped_early = parts(rollout.observations).items(), False

    for start, stop in pairwise(bounds.tolist()):
        # Forward.
        part, size, rows = slice(start, stop), stop - start, order[start:stop]
        obs = {key: array.take(rows, 0) for key, array in observations}
        output, values = net.forward(obs.get(None, obs), size)
        illegal = None if rollout.illegal is None else rollout.illegal.take(rows, 0).T
        log_probs, entropy = net.distribution.evaluate(output, illegal, actions[:, part])
        entropies.append(entropy / size)

        # Policy loss: -mean(min(r A, ceiling)), with r = p / p_old. Past the ceiling it is flat.
        log_ratio = np.subtract(log_probs, old_log_probs[part], log_ratios[part])
        surrogate = np.exp(log_ratio) * advantages[part]
        d_log_probs = surrogate * (-1 / size)
        d_log_probs[surrogate > ceilings[part]] = 0

        # Value loss: mean((V - R)^2), with V kept within clip_range_vf of its old value, and flat beyond.
        if settings.clip_range_vf is None:
            d_values = np.subtract(values, returns[part], value_errors[part]) * (2 * settings.vf_coef / size)
        else:
            change = values - old_values[part]
            allowed = change.clip(-settings.clip_range_vf, settings.clip_range_vf)
            error = np.subtract(old_values[part] + allowed, returns[part], value_errors[part])
            d_values = error * (allowed == change) * (2 * settings.vf_coef / size)

        if settings.target_kl is not None and _kl(log_ratio).sum() / size > 1.5 * settings.target_kl:
            stopped_early = True
            break

        # Backward, of policy loss + vf_coef * value loss - ent_coef * mean(entropy).
        net.backward(net.distribution.gradient(d_log_probs, -settings.ent_coef / size), d_values)

        # Step: clip the gradient's norm, then Adam.
        net.parameters.step(settings.max_grad_norm)

    # The gradients needed none of the losses' own values, so those are worked out here, all at once.
    ratios, done = np.exp(log_ratios), len(entropies)
    return Epoch(
        policy_gradient_loss=-_means(np.minimum(ratios * advantages, ceilings), bounds)[:done],
        value_loss=_means(np.square(value_errors), bounds)[:done],
        entropy_loss=-np.array(entropies),
        approx_kl=_means(_kl(log_ratios), bounds)[:done],
        clip_fraction=_means((np.abs(ratios - 1) > settings.clip_range).astype(np.float32), bounds)[:done],
        stopped_early=stopped_early,
    )


def _kl(log_ratio: np.ndarray) -> np.ndarray:
    """Schulman's estimator: (r - 1) - log r."""
    return np.expm1(log_ratio) - log_ratio


def _normalized(advantages: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """(A - mean) / std within each minibatch. One row has no std, and stays as it is."""
    sizes = np.diff(bounds)
    centred = advantages - _means(advantages, bounds).repeat(sizes)
    std = np.sqrt(_means(np.square(centred), bounds) * sizes / np.maximum(sizes - 1, 1)).astype(np.float32)
    return np.where((sizes > 1).repeat(sizes), centred / (std + 1e-8).repeat(sizes), advantages)


def _means(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values, bounds[:-1]) / np.diff(bounds).astype(np.float32)
