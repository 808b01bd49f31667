"""The loop that collects a rollout, with masks and invalid rows, for each of our on-policy learners."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.vec_env import VecEnv

from vecmask.algos import cpu
from vecmask.algos.masked_env import FindsMasks
from vecmask.algos.rollouts import TorchRollout
from vecmask.backends.base import NO_TRANSITION
from vecmask.vec.masker import required_masks


class CollectsRollouts(FindsMasks):
    """Its `self` is an on-policy algorithm of SB3's."""

    _last_obs: Any
    _last_episode_starts: Any

    def _rollout(self, buffer: RolloutBuffer, watching: bool) -> TorchRollout:
        """What acts and fills the buffer. `watching` says whether a callback may read each step's values."""
        raise NotImplementedError

    def collect_rollouts(
        self: Any,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        # Callbacks read this function's locals, so they keep the names that they have in SB3.
        get_masks = required_masks(env) if self.masked and use_masking else None
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        void = np.zeros((rollout_buffer.buffer_size, env.num_envs), dtype=bool)
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        watching = _reads_locals(callback)
        rollout = self._rollout(rollout_buffer, watching)
        is_box = isinstance(self.action_space, spaces.Box)

        with cpu.lean_torch():
            for n_steps in range(n_rollout_steps):
                if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                    self.policy.reset_noise(env.num_envs)
                action_masks = get_masks() if get_masks else None
                actions, obs_tensor, values, log_probs = rollout.act(self._last_obs, action_masks)
                clipped_actions = self._within_bounds(actions) if is_box else actions
                new_obs, rewards, dones, infos = env.step(clipped_actions)
                self.num_timesteps += env.num_envs
                if watching:
                    callback.update_locals(locals())
                if not callback.on_step():
                    return False
                self._update_info_buffer(infos, dones)

                starts = dones
                for index, info in enumerate(infos):
                    if info.get(NO_TRANSITION):
                        void[n_steps, index] = True
                        starts = dones | void[n_steps]
                    elif info.get("TimeLimit.truncated") and dones[index] and "terminal_observation" in info:
                        # A time limit is not the task's end: add the value of what would have followed.
                        rewards[index] += (
                            self.gamma * rollout.values_of(info["terminal_observation"], index).item()
                        )
                rollout.add(
                    self._last_obs,
                    action_masks,
                    actions,
                    rewards,
                    self._last_episode_starts,
                    values,
                    log_probs,
                )
                self._last_obs, self._last_episode_starts = new_obs, starts

        n_steps, values = n_rollout_steps, rollout.values_of(new_obs)
        rollout.finish(values, starts, void)
        rollout_buffer.void_rows = void  # type: ignore[attr-defined]
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def _within_bounds(self: Any, actions: np.ndarray) -> np.ndarray:
        if self.policy.squash_output:
            return self.policy.unscale_action(actions)
        return np.minimum(np.maximum(actions, self.action_space.low), self.action_space.high)


def _reads_locals(callback: BaseCallback) -> bool:
    """Every callback does, but for the stand-in for none and one that says that it does not."""
    if type(callback) is ConvertCallback:
        return callback.callback is not None
    if type(callback) is CallbackList:
        return any(map(_reads_locals, callback.callbacks))
    return getattr(callback, "reads_locals", True)
