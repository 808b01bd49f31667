"""The loop that collects a rollout, with masks and invalid rows: in lockstep, or behind the workers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import (
    BaseCallback,
)
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from vecmask.algos import cpu
from vecmask.algos.base import Learner
from vecmask.algos.callbacks import may_read_locals
from vecmask.algos.collectors import Collector
from vecmask.algos.entropy import ScheduledEntropy
from vecmask.algos.model_player import check_obeys_masks
from vecmask.envs.infos import FINAL_MASK, FINAL_OBS, NO_TRANSITION, TRUNCATED
from vecmask.nested import Obs
from vecmask.vec import ahead
from vecmask.vec.masker import required_masks


class OnPolicyLearner(Learner, ScheduledEntropy, OnPolicyAlgorithm):
    """After a rollout, `rollout_buffer.valid[step, env]` says which rows are transitions."""

    def _collector(self, buffer: RolloutBuffer, reads_locals: bool) -> Collector:
        """`reads_locals` says whether a callback may read each step's values."""
        raise NotImplementedError

    def _workers_for(self, env: VecEnv, collector: Collector, reads_locals: bool) -> bool:
        """Whether the workers are to pick this rollout's actions."""
        return False

    def _mask_getter(self, env: VecEnv) -> Callable[[], Any]:
        return required_masks(env)

    def _for_the_critic(self, get_masks: Callable[[], Any] | None) -> np.ndarray | None:
        """Most critics take no masks."""
        return None

    @contextmanager
    def _collecting(
        self, env: VecEnv, collector: Collector, n_steps: int, reads_locals: bool, uses_masks: bool
    ) -> Iterator[None]:
        with cpu.lean_torch(), ExitStack() as stack:
            if self._workers_for(env, collector, reads_locals):
                policy, seed = collector.for_workers()
                actor = ahead.actor_under(env, policy, self._last_obs, seed, uses_masks)
                collector.ahead = stack.enter_context(ahead.running_ahead(env, actor, n_steps, reads_locals))
            try:
                yield
            finally:
                if collector.ahead and not collector.buffer.full:
                    self._last_obs = None  # The envs have gone further, so the next `learn` resets them.

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        # Callbacks read this function's locals, so they keep the names that they have in SB3.
        get_masks = self._mask_getter(env) if self.takes_masks and use_masking else None
        if self.takes_masks and self.num_timesteps == self._num_timesteps_at_start:
            self.trained_with_masks = use_masking
            if use_masking:
                self._refuse_unmasked_evaluation(callback)
                check_obeys_masks(self, env)
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        valid = np.ones((rollout_buffer.buffer_size, env.num_envs), dtype=bool)
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        reads_locals = may_read_locals(callback)
        collector = self._collector(rollout_buffer, reads_locals)
        box = self.action_space if isinstance(self.action_space, spaces.Box) else None
        new_obs: Obs

        with self._collecting(env, collector, n_rollout_steps, reads_locals, get_masks is not None):
            for n_steps in range(n_rollout_steps):
                if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                    self.policy.reset_noise(env.num_envs)
                action_masks = get_masks() if get_masks else None
                actions, obs_tensor, values, log_probs = collector.act(self._last_obs, action_masks)
                action_masks = collector.masks_to_keep(action_masks)
                clipped_actions = actions if box is None else self._within_bounds(actions, box)
                new_obs, rewards, dones, infos = env.step(clipped_actions)
                self.num_timesteps += env.num_envs
                if reads_locals:
                    callback.update_locals(locals())
                if not callback.on_step():
                    return False
                self._update_info_buffer(infos, dones)

                starts = dones
                for index, info in enumerate(infos):
                    if info.get(NO_TRANSITION):
                        valid[n_steps, index] = False
                        starts = dones | ~valid[n_steps]
                    elif info.get(TRUNCATED) and dones[index] and FINAL_OBS in info:
                        # A time limit is not the task's end: add the value of what would have followed.
                        final_mask = self._for_the_critic(partial(_final_masks, info))
                        final_value = collector.values_of(info[FINAL_OBS], index, final_mask).item()
                        rewards[index] += self.gamma * final_value
                row = self._last_obs, actions, rewards, self._last_episode_starts, values, log_probs
                collector.add(row, action_masks)
                self._last_obs, self._last_episode_starts = new_obs, starts

        n_steps, values = n_rollout_steps, collector.values_of(new_obs, masks=self._for_the_critic(get_masks))
        collector.complete()
        # An invalid row ends an episode, and its reward is its value. So its advantage is 0, and the row
        # before it is bootstrapped from that value, as at a truncation.
        rollout_buffer.rewards[~valid] = rollout_buffer.values[~valid]
        with np.errstate(all="ignore"):  # A far reward's share underflows. The update checks its loss.
            collector.estimate_advantages(values, starts)
        rollout_buffer.valid = valid  # type: ignore[attr-defined]
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def _within_bounds(self, actions: np.ndarray, box: spaces.Box) -> np.ndarray:
        if self.policy.squash_output:
            return self.policy.unscale_action(actions)
        return np.minimum(np.maximum(actions, box.low), box.high)


def _final_masks(info: dict[str, Any]) -> np.ndarray | None:
    return info[FINAL_MASK][None] if FINAL_MASK in info else None
