"""`PPO` and `MaskablePPO`: the stock classes, with the same maths and model file, and less overhead."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from vecmask.algos import cpu
from vecmask.algos.fused import actor_critic
from vecmask.algos.fused.actor_critic import FusedActorCritic
from vecmask.algos.fused.eligibility import is_patched
from vecmask.algos.rollouts import FusedRollout, TorchRollout
from vecmask.algos.updates import Update
from vecmask.envs.rows import NO_TRANSITION
from vecmask.errors import MaskError
from vecmask.vec.backends import MaskedDummyVecEnv
from vecmask.vec.keys import renaming_keys, with_safe_keys
from vecmask.vec.masker import checked_masks, mask_getter

_STOCK_PACKAGES = ("stable_baselines3.", "sb3_contrib.")


class _FastLearner:
    """What the two classes share. Its `self` is a stock PPO."""

    masked = False
    _last_obs: Any
    _last_episode_starts: Any
    _fused: FusedActorCritic | None = None

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return renaming_keys(BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper))

    def _obstacles(self: Any) -> Iterator[str]:
        stock = [cls for cls in self.policy_aliases.values() if cls.__module__.startswith(_STOCK_PACKAGES)]
        yield from actor_critic.obstacles(self.policy, stock)
        buffer = self.rollout_buffer
        if not type(buffer).__module__.startswith(_STOCK_PACKAGES) or is_patched(buffer):
            yield f"the rollout buffer is a {type(buffer).__name__} of the user's own"

    @property
    def learner(self) -> tuple[str, str]:
        """The path that the model takes as it stands, "fused" or "torch", and why."""
        obstacle = next(self._obstacles(), None)
        return ("torch", obstacle) if obstacle else ("fused", "a plain MLP on the CPU")

    def _fused_policy(self: Any, trust_fingerprint: bool = False) -> FusedActorCritic | None:
        is_current = self._fused is not None and self._fused.fingerprint.matches(self.policy)
        if is_current and trust_fingerprint:
            return self._fused
        if any(self._obstacles()):
            self._fused = None
        elif not is_current:
            self._fused = FusedActorCritic(self.policy, self.masked)
        return self._fused

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_fused"]  # type: ignore[misc]

    def collect_rollouts(
        self: Any,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        # Callbacks read this function's locals, so they keep the names that they have in SB3.
        get_masks = mask_getter(env) if self.masked and use_masking else None
        if self.masked and use_masking and get_masks is None:
            raise MaskError(
                "the env has no action masks. A MaskedSubprocVecEnv or MaskedDummyVecEnv finds them."
            )
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        void = np.zeros((rollout_buffer.buffer_size, env.num_envs), dtype=bool)
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        watching, fused = _reads_locals(callback), self._fused_policy()
        rollout = (
            FusedRollout(self, rollout_buffer, fused, watching)
            if fused
            else TorchRollout(self, rollout_buffer)
        )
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
                        rewards[index] += self.gamma * rollout.values_of(info["terminal_observation"]).item()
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

    def train(self: Any) -> None:
        update = Update(self)
        if not update.has_rows:
            return
        if (fused := self._fused_policy()) is not None:
            update.run_fused(fused)
        else:
            update.run_torch(super().train)  # type: ignore[misc]

    def _predict_fused(self: Any, observation: Any, deterministic: bool, masks: Any) -> np.ndarray | None:
        fused = self._fused_policy(trust_fingerprint=True)
        if fused is None or (batch := fused.features.as_batch(observation)) is None:
            return None
        obs, is_batch = batch
        fused.features.check(obs)
        output = fused.actor(obs)
        noise = None if deterministic else fused.distribution.noise(*output.shape)
        actions = fused.pick(output, None if masks is None else np.broadcast_to(masks, output.shape), noise)
        if isinstance(self.action_space, spaces.Box):
            actions = self._within_bounds(actions)
        return actions if is_batch else actions.squeeze(axis=0)


class PPO(_FastLearner, stable_baselines3.PPO):
    """SB3's `PPO`, with the same arguments. `.learner` says whether it runs fused or through torch."""

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        observation = with_safe_keys(observation)
        actions = self._predict_fused(observation, deterministic, None)
        return (
            super().predict(observation, state, episode_start, deterministic)
            if actions is None
            else (actions, state)
        )


class MaskablePPO(_FastLearner, sb3_contrib.MaskablePPO):
    """sb3-contrib's `MaskablePPO`, with the same arguments. A mask that allows nothing is a `MaskError`."""

    masked = True

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """A single env goes on our backend, which finds its masks wherever it has them."""
        if isinstance(env, gym.Env):
            single = Monitor(env) if monitor_wrapper and not is_wrapped(env, Monitor) else env
            env = MaskedDummyVecEnv([lambda: single])
        return _FastLearner._wrap_env(env, verbose, monitor_wrapper)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        observation = with_safe_keys(observation)
        if action_masks is not None:
            action_masks = checked_masks(action_masks, self.action_space)
        actions = self._predict_fused(observation, deterministic, action_masks)
        if actions is None:
            return super().predict(observation, state, episode_start, deterministic, action_masks)
        return actions, state


def _reads_locals(callback: BaseCallback) -> bool:
    """Every callback does, but for the stand-in for none and one that says that it does not."""
    if type(callback) is ConvertCallback:
        return callback.callback is not None
    if type(callback) is CallbackList:
        return any(map(_reads_locals, callback.callbacks))
    return getattr(callback, "reads_locals", True)
