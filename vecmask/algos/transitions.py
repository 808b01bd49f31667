"""Minibatches from SB3's replay buffers, as the arrays that a fused update reads."""

from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from vecmask.algos.internals import hindsight_goals
from vecmask.nested import Obs

_MOST_REDRAWS = 20


class Transitions(NamedTuple):
    """The target of a row is `rewards + discounts * (the worth of next_observations)`.

    :param next_masks: None where every action is legal
    """

    observations: Obs
    actions: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    next_observations: Obs
    next_masks: np.ndarray | None = None


def sample_from(buffer: ReplayBuffer, count: int, gamma: float, env: VecNormalize | None) -> Transitions:
    """Return what the buffer's `sample` gives, whether it is SB3's or the user's."""
    is_as_it_came = "sample" not in vars(buffer) and not buffer.optimize_memory_usage
    if is_as_it_came and type(buffer) in (ReplayBuffer, DictReplayBuffer):  # The same draws, with no tensors.
        rows = np.random.randint(buffer.size(), size=count)
        if buffer.n_envs > 1:
            rows = rows * buffer.n_envs + np.random.randint(buffer.n_envs, size=count)
        return _normalised(_stored_at(buffer, rows, gamma), env)
    if is_as_it_came and type(buffer) is HerReplayBuffer and not buffer.copy_info_dict:
        whole = _rows_of_whole_episodes(buffer, count)
        if whole is not None:
            return _normalised(_with_hindsight(buffer, whole, gamma), env)
    batch = buffer.sample(count, env=env)
    discounts = gamma if batch.discounts is None else _arrays_of(batch.discounts).ravel()
    return Transitions(
        _arrays_of(batch.observations),
        _arrays_of(batch.actions),
        _arrays_of(batch.rewards).ravel(),
        (1 - _arrays_of(batch.dones).ravel()) * discounts,
        _arrays_of(batch.next_observations),
    )


def _stored_at(buffer: ReplayBuffer, rows: np.ndarray, gamma: float) -> Transitions:
    goes_on = buffer.dones.take(rows) <= buffer.timeouts.take(rows)
    return Transitions(
        rows_of(buffer.observations, rows),
        rows_of(buffer.actions, rows),
        buffer.rewards.take(rows),
        goes_on * np.float32(gamma),
        rows_of(buffer.next_observations, rows),
    )


def _normalised(batch: Transitions, env: VecNormalize | None) -> Transitions:
    if env is None:
        return batch
    return batch._replace(
        observations=env.normalize_obs(batch.observations),
        rewards=env.normalize_reward(batch.rewards),
        next_observations=env.normalize_obs(batch.next_observations),
    )


def _arrays_of(tensors: torch.Tensor | dict[str, torch.Tensor]) -> Any:
    if isinstance(tensors, dict):
        return {key: tensor.numpy() for key, tensor in tensors.items()}
    return tensors.numpy()


def rows_of(array: Obs, rows: np.ndarray) -> Obs:
    """Return rows of a `(step, env, ...)` array. `map_leaves` would cost several times as much."""
    if isinstance(array, dict):
        return {key: rows_of(part, rows) for key, part in array.items()}
    return array.reshape(-1, *array.shape[2:]).take(rows, 0)


# Hindsight experience replay (Andrychowicz et al., 2017)


def _rows_of_whole_episodes(buffer: HerReplayBuffer, count: int) -> np.ndarray | None:
    """Draw evenly among those, or return None if they are rare. SB3 lists them all for each minibatch."""
    lengths = buffer.ep_length.ravel()
    n_stored = buffer.size() * buffer.n_envs
    rows = np.zeros(0, np.int64)
    for _ in range(_MOST_REDRAWS if n_stored else 0):
        drawn = np.random.randint(n_stored, size=2 * count)
        rows = np.concatenate([rows, drawn[lengths[drawn] > 0]])
        if len(rows) >= count:
            return rows[:count]
    return None


def _with_hindsight(buffer: HerReplayBuffer, rows: np.ndarray, gamma: float) -> Transitions:
    """Give the buffer's share of the rows a goal that their episode achieved, and the reward for it."""
    batch = _stored_at(buffer, rows, gamma)
    count = int(buffer.her_ratio * len(rows))
    goals = hindsight_goals(buffer, *np.divmod(rows[:count], buffer.n_envs))
    batch.observations["desired_goal"][:count] = batch.next_observations["desired_goal"][:count] = goals
    assert buffer.env is not None
    infos: list[dict[str, Any]] = [{} for _ in range(count)]
    achieved = batch.next_observations["achieved_goal"][:count]
    (rewards,) = buffer.env.env_method("compute_reward", achieved, goals, infos, indices=[0])
    batch.rewards[:count] = np.ravel(rewards)
    return batch
