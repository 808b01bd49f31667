"""SB3's replay buffers, with each next state's mask, n-step returns for any observation, and invalid rows."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from vecmask.algos.transitions import Transitions, rows_of
from vecmask.envs.infos import TRUNCATED
from vecmask.nested import Obs


class MaskedReplayBuffer(ReplayBuffer):
    """Stored checkpoints name this class and the next, so they keep their names and their module."""

    action_space: spaces.Discrete

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.next_action_masks = np.zeros((self.buffer_size, self.n_envs, self.action_space.n), dtype=bool)
        self.valid = np.ones((self.buffer_size, self.n_envs), dtype=bool)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "void_rows" in state:  # Older files flag the invalid rows.
            state["valid"] = ~state.pop("void_rows")
        vars(self).update(state)

    def add(
        self, obs: Obs, next_obs: Obs, action: np.ndarray, reward: Any, done: Any, infos: list[dict]
    ) -> None:
        """Store a step as SB3's `add` does, which copies each value twice."""
        pos = self.pos
        _put(self.observations, pos, obs)
        _put(self.next_observations, pos, next_obs)
        self.actions[pos, :, 0] = action.ravel()
        self.rewards[pos] = reward
        self.dones[pos] = done
        if self.handle_timeout_termination:
            self.timeouts[pos] = [info.get(TRUNCATED, False) for info in infos]
        self.pos = (pos + 1) % self.buffer_size
        self.full = self.full or not self.pos

    def sample_transitions(
        self, count: int, n_steps: int, gamma: float, env: VecNormalize | None
    ) -> Transitions | None:
        """Return valid rows at random, or None if there are none."""
        rows = np.random.randint(self.size() * self.n_envs, size=count)
        valid = self.valid.ravel()
        n_invalid = count - np.count_nonzero(valid[rows])
        if n_invalid:
            choices = valid[: self.size() * self.n_envs].nonzero()[0]
            if not len(choices):
                return None
            rows[~valid[rows]] = np.random.choice(choices, n_invalid)
        dones, timeouts, raw_rewards = self.dones.ravel(), self.timeouts.ravel(), self.rewards.ravel()
        rewards = self._normalize_reward(raw_rewards[rows], env)
        last = rows
        discounts = np.full(count, gamma, np.float32)
        for _ in range(n_steps - 1):
            # A return stops at an episode's end, at the newest row, and before an invalid one.
            following = (last + self.n_envs) % len(valid)
            continues = (dones[last] == 0) & (following // self.n_envs != self.pos) & valid[following]
            rewards += continues * discounts * self._normalize_reward(raw_rewards[following], env)
            last = np.where(continues, following, last)
            discounts = np.where(continues, discounts * gamma, discounts)
        next_masks = rows_of(self.next_action_masks, last)
        # A state with no legal action is worth nothing, like a terminal one.
        discounts *= (dones[last] <= timeouts[last]) & next_masks.any(1)
        obs = self._normalize_obs(rows_of(self.observations, rows), env)
        next_obs = self._normalize_obs(rows_of(self.next_observations, last), env)
        # They are stored in the space's dtype, in which an index into the batch would overflow.
        actions = self.actions.ravel()[rows].astype(np.intp, copy=False)
        return Transitions(obs, actions, rewards, discounts, next_obs, next_masks)


class MaskedDictReplayBuffer(MaskedReplayBuffer, DictReplayBuffer):
    pass


def truncate_episodes(buffer: ReplayBuffer) -> None:
    """End the episodes that are under way as truncated, since the envs are starting new ones."""
    if buffer.handle_timeout_termination and buffer.size():
        under_way = buffer.dones[buffer.pos - 1] == 0
        buffer.dones[buffer.pos - 1, under_way] = buffer.timeouts[buffer.pos - 1, under_way] = 1


def _put(array: Obs, step: int, rows: Obs) -> None:
    if isinstance(array, dict):
        for key, part in array.items():
            _put(part, step, rows[key])
    else:
        array[step] = rows.reshape(array.shape[1:])
