"""SB3's replay buffers, with each next state's mask, n-step returns for any observation, and invalid rows."""

from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize


class Transitions(NamedTuple):
    """The target of a row is `rewards + discounts * (the best legal value of next_observations)`."""

    observations: Any
    actions: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    next_observations: Any
    next_masks: np.ndarray


class _WithMasks:
    """Its `self` is one of the stock buffers."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.next_action_masks = np.zeros((self.buffer_size, self.n_envs, self.action_space.n), dtype=bool)
        self.void_rows = np.zeros((self.buffer_size, self.n_envs), dtype=bool)

    def draw(
        self: Any, count: int, n_steps: int, gamma: float, normalizer: VecNormalize | None
    ) -> Transitions | None:
        """Rows at random, or None if the buffer has only void ones."""
        rows = np.random.randint(self.size() * self.n_envs, size=count)
        void = self.void_rows.ravel()
        if (is_void := void[rows]).any():
            if not len(real := (~void[: self.size() * self.n_envs]).nonzero()[0]):
                return None
            rows[is_void] = np.random.choice(real, np.count_nonzero(is_void))
        dones, timeouts, raw_rewards = self.dones.ravel(), self.timeouts.ravel(), self.rewards.ravel()
        rewards = self._normalize_reward(raw_rewards[rows], normalizer)
        last, discounts = rows, np.full(count, gamma, np.float32)
        for _ in range(n_steps - 1):
            # A return stops at an episode's end, at the newest row, and before a void one.
            following = (last + self.n_envs) % len(void)
            next_non_terminal = (dones[last] == 0) & (following // self.n_envs != self.pos) & ~void[following]
            rewards += (
                next_non_terminal * discounts * self._normalize_reward(raw_rewards[following], normalizer)
            )
            last = np.where(next_non_terminal, following, last)
            discounts = np.where(next_non_terminal, discounts * gamma, discounts)
        next_masks = _flat_rows(self.next_action_masks, last)
        # A state with no legal action is worth nothing, like a terminal one.
        discounts *= (dones[last] <= timeouts[last]) & next_masks.any(1)
        return Transitions(
            self._normalize_obs(_flat_rows(self.observations, rows), normalizer),
            self.actions.ravel()[rows],
            rewards,
            discounts,
            self._normalize_obs(_flat_rows(self.next_observations, last), normalizer),
            next_masks,
        )


def cut_off_episodes(buffer: ReplayBuffer) -> None:
    """End the episodes that are under way as truncated, since the envs are starting new ones."""
    if buffer.handle_timeout_termination and buffer.size():
        under_way = buffer.dones[buffer.pos - 1] == 0
        buffer.dones[buffer.pos - 1, under_way] = buffer.timeouts[buffer.pos - 1, under_way] = 1


def _flat_rows(array: Any, rows: np.ndarray) -> Any:
    if isinstance(array, dict):
        return {key: _flat_rows(part, rows) for key, part in array.items()}
    return array.reshape(-1, *array.shape[2:]).take(rows, 0)


class MaskedReplayBuffer(_WithMasks, ReplayBuffer):
    pass


class MaskedDictReplayBuffer(_WithMasks, DictReplayBuffer):
    pass
