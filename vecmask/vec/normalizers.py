"""`VecNormalize` in a stack: quicker, over invalid rows, below a frame stack, and with stored statistics.

Every class here pickles as SB3's own, so that a run's statistics load where vecmask is not installed.
"""

import copy
import io
import math
import pickle
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from vecmask import nested
from vecmask.backends.rollouts import at_step
from vecmask.envs.infos import FINAL_OBS, valid_rows
from vecmask.envs.pipeline import Normalize, clipped
from vecmask.envs.roster import rows_that_have
from vecmask.nested import Obs
from vecmask.vec.adapter import VecRollout

SETTINGS = (
    "training",
    "norm_obs",
    "norm_reward",
    "clip_obs",
    "clip_reward",
    "gamma",
    "epsilon",
    "norm_obs_keys",
)
RESTORED_IN_PLACE = "restored_in_place"
"""Marks statistics that went on in their own layer, and not in a second one. `run/upgrade.py` reads it."""
_FEW_ENVS = 16
_OF_ITS_STACK = ("venv", "num_envs", "render_mode", "observation_space", "action_space", "obs_spaces")


class LeanVecNormalize(VecNormalize):
    """SB3's `VecNormalize` in fewer NumPy calls, which on a few envs are all its cost.

    It keeps the statistics. The formula for observations is that of the `Pipeline`'s `Normalize`.
    """

    @classmethod
    def like(cls, saved: VecNormalize) -> Self:
        """Return a copy of one that has been unpickled, and so waits for `set_venv`."""
        twin = cls.__new__(cls)
        vars(twin).update(vars(saved))
        return twin

    @property
    def scales_few_rewards(self) -> bool:
        """Whether all its work is on the rewards of a few envs, where Python's floats are quicker still."""
        return self.training and self.norm_reward and not self.norm_obs and self.num_envs <= _FEW_ENVS

    def step_wait(self) -> VecEnvStepReturn:
        if not self.scales_few_rewards:
            return super().step_wait()
        self.old_obs, self.old_reward, dones, infos = self.venv.step_wait()  # type: ignore[assignment]
        scaled = self.scale_few_rewards([self.old_reward.tolist()], [dones.tolist()])
        return self.normalize_obs(self.old_obs), scaled[0], dones, infos

    def scale_few_rewards(self, rewards: list[list[float]], dones: list[list[bool]]) -> np.ndarray:
        """Take some steps' rewards into the statistics, and return them scaled."""
        n_envs, gamma, statistics = self.num_envs, self.gamma, self.ret_rms
        mean, variance, count = float(statistics.mean), float(statistics.var), statistics.count
        returns = self.returns.tolist()
        variances = []
        for step_rewards, step_dones in zip(rewards, dones, strict=True):
            total = squares = 0.0
            for env, reward in enumerate(step_rewards):
                returns[env] = gamma * returns[env] + reward
                total += returns[env]
            step_mean = total / n_envs
            for env, done in enumerate(step_dones):
                squares += (returns[env] - step_mean) ** 2
                if done:
                    returns[env] = 0.0
            # Chan's rule for the moments of two sets together.
            shift, joint_count = step_mean - mean, count + n_envs
            mean += shift * n_envs / joint_count
            between_the_sets = shift * shift * count * n_envs / joint_count
            variance = (variance * count + squares + between_the_sets) / joint_count
            count = joint_count
            variances.append(variance)
        vars(statistics).update(mean=np.float64(mean), var=np.float64(variance), count=count)
        self.returns = np.array(returns)
        scaled = np.array(rewards) / np.sqrt(np.array(variances) + self.epsilon)[:, None]
        return clipped(scaled, -self.clip_reward, self.clip_reward).astype(np.float32)

    def _update_reward(self, reward: np.ndarray, rows: np.ndarray | None = None) -> None:
        self.returns = self.returns * self.gamma + reward
        returns = self.returns if rows is None else self.returns[rows]
        mean: Any = sum(returns.tolist()) / len(returns)
        centred = returns - mean
        self.ret_rms.update_from_moments(mean, centred.dot(centred) / len(returns), len(returns))

    def normalize_reward(self, reward: np.ndarray) -> np.ndarray:
        if self.norm_reward:
            scaled = reward / np.sqrt(self.ret_rms.var + self.epsilon)
            reward = clipped(scaled, -self.clip_reward, self.clip_reward)
        return reward.astype(np.float32)

    def normalize_obs(self, obs: Any) -> Any:
        obs = nested.snapshot(obs)
        if not self.norm_obs:
            return obs
        return Normalize.of(self).observations(obs)

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (VecNormalize,), self.__getstate__()


class VecNormalizeValidRows(LeanVecNormalize):
    """Keeps made-up rewards and observations out of the statistics.

    An observation counts one step late, when it is known whether anyone has acted on it.
    """

    def reset(self) -> Any:
        self.old_obs = self.venv.reset()  # type: ignore[assignment]
        self.returns = np.zeros(self.num_envs)
        return self.normalize_obs(self.old_obs)

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        scaled = self.take_in(obs, rewards, dones, np.array(valid_rows(infos)))
        for info in infos:
            if FINAL_OBS in info:
                info[FINAL_OBS] = self.normalize_obs(info[FINAL_OBS])
        return self.normalize_obs(obs), scaled, dones, infos

    def take_in(self, obs: Obs, rewards: np.ndarray, dones: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """Update the statistics with one step, and return its scaled rewards."""
        if self.training and valid.any():
            if self.norm_obs:
                for path, obs_rms in nested.leaves(self.obs_rms):
                    rows = valid & rows_that_have(self.old_obs, path)
                    if rows.any():
                        obs_rms.update(nested.at(self.old_obs, path)[rows])
            self._update_reward(rewards, valid)
        self.old_obs, self.old_reward = obs, rewards
        self.returns[dones] = 0
        return self.normalize_reward(rewards)


def stop_scaling_rewards(normalizer: VecNormalize) -> None:
    """Have it pass the env's own rewards on. It still knows its `reward_unit`."""
    vars(normalizer).setdefault("scaled_rewards", normalizer.norm_reward)
    normalizer.norm_reward = False


def reward_unit(normalizer: VecNormalize | None) -> float:
    """Return how much of the env's reward was 1 to the model that was trained under it."""
    if normalizer is None or not vars(normalizer).get("scaled_rewards", normalizer.norm_reward):
        return 1.0
    return math.sqrt(normalizer.ret_rms.var + normalizer.epsilon)


def take_in_rollout(normalizer: VecNormalize, rollout: VecRollout) -> None:
    """Update the statistics as a `step_wait` for each step would, and scale the rewards with them.

    They go step by step, since sums in another order would round differently, and a run would then depend on
    how its steps were cut into chunks.
    """
    raw = rollout.rewards
    if isinstance(normalizer, VecNormalizeValidRows):
        scaled = []
        for step, (dones, valid) in enumerate(zip(rollout.dones, rollout.valid, strict=True)):
            scaled.append(normalizer.take_in(at_step(rollout.obs, step), raw[step], dones, valid))
        rollout.rewards = np.array(scaled)
    elif isinstance(normalizer, LeanVecNormalize) and normalizer.scales_few_rewards:
        rollout.rewards = normalizer.scale_few_rewards(raw.tolist(), rollout.dones.tolist())
    else:
        rollout.rewards = np.array([_take_in_step(normalizer, rollout, step) for step in range(len(rollout))])
    normalizer.old_obs = at_step(rollout.obs, -1)
    normalizer.old_reward = raw[-1]


def _take_in_step(normalizer: VecNormalize, rollout: VecRollout, step: int) -> np.ndarray:
    """Do the part of SB3's `step_wait` that updates the statistics, and return the scaled rewards."""
    if normalizer.training:
        if normalizer.norm_obs:
            for path, obs_rms in nested.leaves(normalizer.obs_rms):
                obs_rms.update(nested.at(rollout.obs, path)[step])
        normalizer._update_reward(rollout.rewards[step])
    normalizer.returns[rollout.dones[step]] = 0
    return normalizer.normalize_reward(rollout.rewards[step])


class VecNormalizeView(VecNormalize):
    """Stands for a `VecNormalize` above the layers that stack or transpose its output, and pickles as it.

    A replay buffer stores the outermost one's original observations, and has it normalise each sample.
    So those must have the layout that the policy sees. Steps pass through unchanged.
    """

    def __init__(self, venv: VecEnv, normalizer: VecNormalize) -> None:
        VecEnvWrapper.__init__(self, venv)
        self.normalizer = normalizer

    def __getattr__(self, name: str) -> Any:
        attributes = vars(vars(self).get("normalizer", self))
        if name in attributes:
            return attributes[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (*SETTINGS, "obs_rms", "ret_rms"):
            setattr(self.normalizer, name, value)
        else:
            object.__setattr__(self, name, value)

    def reset(self) -> Any:
        obs = self.venv.reset()
        self.old_obs = self.unnormalize_obs(obs)  # type: ignore[arg-type]
        return obs

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        self.old_obs = self.unnormalize_obs(obs)  # type: ignore[arg-type]
        return obs, rewards, dones, infos

    def _normalize_obs(self, obs: np.ndarray, obs_rms: RunningMeanStd) -> np.ndarray:
        return super()._normalize_obs(obs, _for_each_frame(obs_rms, obs))

    def _unnormalize_obs(self, obs: np.ndarray, obs_rms: RunningMeanStd) -> np.ndarray:
        return super()._unnormalize_obs(obs, _for_each_frame(obs_rms, obs))

    def __reduce__(self) -> Any:
        return self.normalizer.__reduce__()


def _for_each_frame(obs_rms: RunningMeanStd, obs: np.ndarray) -> RunningMeanStd:
    """Return the statistics of a whole stack. Normalised frames are floats, and so lie on the last axis."""
    n_frames = obs.shape[-1] // obs_rms.mean.shape[-1] if obs_rms.mean.ndim else 1
    tiled = copy.copy(obs_rms)
    tiled.mean = np.tile(obs_rms.mean, n_frames)
    tiled.var = np.tile(obs_rms.var, n_frames)
    return tiled


def declare_floats(normalizer: VecNormalize) -> None:
    """Make a normalised integer Box one of floats. SB3's buffers would otherwise cut the scaled values."""

    def as_floats(space: spaces.Space) -> spaces.Space:
        if np.issubdtype(space.dtype, np.floating):
            return space
        return spaces.Box(-normalizer.clip_obs, normalizer.clip_obs, space.shape, np.float32)

    if not normalizer.norm_obs:
        return
    space = normalizer.observation_space
    if isinstance(space, spaces.Dict):
        parts = dict(space.spaces)
        for key in normalizer.norm_obs_keys or ():
            parts[key] = as_floats(parts[key])
        normalizer.observation_space = spaces.Dict(list(parts.items()))
    else:
        normalizer.observation_space = as_floats(space)


# Stored statistics


def normalizers_in(venv: VecEnv | None) -> list[VecNormalize]:
    """Return the stack's `VecNormalize` layers, the outermost first."""
    normalizers = []
    while isinstance(venv, VecEnvWrapper):
        if isinstance(venv, VecNormalize) and not isinstance(venv, VecNormalizeView):
            normalizers.append(venv)
        venv = venv.venv
    return normalizers


def pickle_normalizers(venv: VecEnv | None) -> bytes | None:
    """Return one pickle after another, so that `pickle.load` gives the outermost, as from the zoo's file."""
    pickles = [pickle.dumps(normalizer, pickle.HIGHEST_PROTOCOL) for normalizer in normalizers_in(venv)]
    return b"".join(pickles) or None


def unpickle_normalizers(pickled: bytes | None) -> list[Any]:
    """Return the normalisers, the outermost first. A later one is None if its statistics were lost."""
    pickled = pickled or b""
    stream = io.BytesIO(pickled)
    normalizers = []
    while stream.tell() < len(pickled):
        normalizer = pickle.load(stream)
        if isinstance(normalizer, VecNormalize):  # SB3 cannot pickle one again without these.
            vars(normalizer).update(class_attributes={}, returns=np.zeros(0))
        normalizers.append(normalizer)
    return normalizers


def restore_statistics(normalizer: VecNormalize, saved: VecNormalize) -> None:
    """Put all that `saved` has learnt into a layer that keeps its own settings and place."""
    if normalizer.norm_obs and _shapes_of(normalizer) != _shapes_of(saved):
        raise ValueError(
            f"the statistics are of {saved.observation_space}, not {normalizer.observation_space}"
        )
    kept = (*SETTINGS, *_OF_ITS_STACK)
    vars(normalizer).update({name: value for name, value in vars(saved).items() if name not in kept})
    vars(normalizer)[RESTORED_IN_PLACE] = True


def _shapes_of(normalizer: VecNormalize) -> Any:
    return nested.map_leaves(lambda part: part.shape, normalizer.observation_space)
