"""`VecNormalize` in a stack: over invalid rows, below a frame stack, and with stored statistics."""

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
from vecmask.envs.infos import valid_rows
from vecmask.vec.adapter import map_final_obs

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
"""Marks statistics that went on in their own layer. Older runs went on with them in a second one."""
_FEW_ENVS = 16
_OF_ITS_STACK = ("venv", "num_envs", "render_mode", "observation_space", "action_space", "obs_spaces")


def normalizers_in(venv: VecEnv | None) -> list[VecNormalize]:
    """The outermost first."""
    found = []
    while isinstance(venv, VecEnvWrapper):
        if isinstance(venv, VecNormalize) and not isinstance(venv, VecNormalizeView):
            found.append(venv)
        venv = venv.venv
    return found


def pickle_normalizers(venv: VecEnv | None) -> bytes | None:
    """One pickle after another, so that `pickle.load` gives the outermost, as from the zoo's file."""
    return b"".join(pickle.dumps(one, pickle.HIGHEST_PROTOCOL) for one in normalizers_in(venv)) or None


def unpickle_normalizers(pickled: bytes | None) -> list[Any]:
    """The outermost first. A later one is None if its statistics were lost."""
    stream, found = io.BytesIO(pickled or b""), []
    while stream.tell() < len(pickled or b""):
        found.append(pickle.load(stream))
    return found


def restore_statistics(normalizer: VecNormalize, saved: VecNormalize) -> None:
    """All that `saved` has learnt, into a layer that keeps its own settings and place."""
    shapes = (
        nested.map_leaves(lambda part: part.shape, one.observation_space) for one in (normalizer, saved)
    )
    if normalizer.norm_obs and next(shapes) != next(shapes):
        raise ValueError(
            f"the statistics are of {saved.observation_space}, not {normalizer.observation_space}"
        )
    kept = (*SETTINGS, *_OF_ITS_STACK)
    vars(normalizer).update({name: value for name, value in vars(saved).items() if name not in kept})
    vars(normalizer)[RESTORED_IN_PLACE] = True


def declare_floats(normalizer: VecNormalize) -> None:
    """SB3 leaves an integer Box as it is, and then its buffers and frame stack cut the scaled values."""

    def as_floats(space: spaces.Space) -> spaces.Space:
        if np.issubdtype(space.dtype, np.floating):
            return space
        return spaces.Box(-normalizer.clip_obs, normalizer.clip_obs, space.shape, np.float32)

    space, keys = normalizer.observation_space, normalizer.norm_obs_keys or ()
    if normalizer.norm_obs and isinstance(space, spaces.Dict):
        parts = [(key, as_floats(part) if key in keys else part) for key, part in space.items()]
        normalizer.observation_space = spaces.Dict(parts)
    elif normalizer.norm_obs:
        normalizer.observation_space = as_floats(space)


class VecNormalizeView(VecNormalize):
    """Stands for a `VecNormalize` above the layers that stack or transpose its output, and pickles as it.

    A replay buffer stores the outermost one's original observations, and has it normalise each sample.
    So those must have the layout that the policy sees. Steps pass through unchanged.
    """

    def __init__(self, venv: VecEnv, normalizer: VecNormalize) -> None:
        VecEnvWrapper.__init__(self, venv)
        self.normalizer = normalizer

    def __getattr__(self, name: str) -> Any:
        own = vars(vars(self).get("normalizer", self))
        return own[name] if name in own else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        owner = self.normalizer if name in (*SETTINGS, "obs_rms", "ret_rms") else self
        object.__setattr__(owner, name, value)

    def reset(self) -> Any:
        self.old_obs = self.unnormalize_obs(obs := self.venv.reset())  # type: ignore[arg-type]
        return obs

    def step_wait(self) -> VecEnvStepReturn:
        result = self.venv.step_wait()
        self.old_obs = self.unnormalize_obs(result[0])  # type: ignore[arg-type]
        return result

    def _normalize_obs(self, obs: np.ndarray, obs_rms: RunningMeanStd) -> np.ndarray:
        return super()._normalize_obs(obs, _for_each_frame(obs_rms, obs))

    def _unnormalize_obs(self, obs: np.ndarray, obs_rms: RunningMeanStd) -> np.ndarray:
        return super()._unnormalize_obs(obs, _for_each_frame(obs_rms, obs))

    def __reduce__(self) -> Any:
        return self.normalizer.__reduce__()


def _for_each_frame(obs_rms: RunningMeanStd, obs: np.ndarray) -> RunningMeanStd:
    """Normalised frames are floats, which are always stacked on the last axis."""
    tiled, n_frames = copy.copy(obs_rms), obs.shape[-1] // obs_rms.mean.shape[-1] if obs_rms.mean.ndim else 1
    tiled.mean, tiled.var = np.tile(obs_rms.mean, n_frames), np.tile(obs_rms.var, n_frames)
    return tiled


class LeanVecNormalize(VecNormalize):
    """The same sums in fewer NumPy calls, which on a few envs are all its cost. It pickles as stock."""

    @classmethod
    def like(cls, saved: VecNormalize) -> Self:
        """A copy of one that has been unpickled, and so waits for `set_venv`."""
        vars(twin := cls.__new__(cls)).update(vars(saved))
        return twin

    def step_wait(self) -> VecEnvStepReturn:
        """For the rewards alone of a few envs, Python's floats are quicker still."""
        if self.norm_obs or not (self.training and self.norm_reward) or self.num_envs > _FEW_ENVS:
            return super().step_wait()
        self.old_obs, self.old_reward, dones, infos = self.venv.step_wait()  # type: ignore[assignment]
        rewards, count, clip = self.old_reward.tolist(), self.num_envs, self.clip_reward
        returns = [self.gamma * old + new for old, new in zip(self.returns.tolist(), rewards, strict=True)]
        mean: Any = sum(returns) / count
        variance: Any = sum([(one - mean) ** 2 for one in returns]) / count
        self.ret_rms.update_from_moments(mean, variance, count)
        self.returns = np.array(
            [0.0 if done else one for done, one in zip(dones.tolist(), returns, strict=True)]
        )
        std = math.sqrt(self.ret_rms.var + self.epsilon)
        scaled = np.array([min(max(one / std, -clip), clip) for one in rewards], np.float32)
        return self.normalize_obs(self.old_obs), scaled, dones, infos

    def _update_reward(self, reward: np.ndarray, rows: np.ndarray | None = None) -> None:
        self.returns = self.returns * self.gamma + reward
        returns = self.returns if rows is None else self.returns[rows]
        mean: Any = sum(returns.tolist()) / len(returns)
        centred = returns - mean
        self.ret_rms.update_from_moments(mean, centred.dot(centred) / len(returns), len(returns))

    def normalize_reward(self, reward: np.ndarray) -> np.ndarray:
        if self.norm_reward:
            scaled = reward / np.sqrt(self.ret_rms.var + self.epsilon)
            reward = np.minimum(np.maximum(scaled, -self.clip_reward), self.clip_reward)
        return reward.astype(np.float32)

    def normalize_obs(self, obs: Any) -> Any:
        return super().normalize_obs(obs) if self.norm_obs else nested.snapshot(obs)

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
        acted_on = self.old_obs
        self.old_obs, self.old_reward, dones, infos = self.venv.step_wait()  # type: ignore[assignment]
        valid = np.array(valid_rows(infos))
        if self.training and valid.any():
            for path, obs_rms in nested.leaves(self.obs_rms) if self.norm_obs else ():
                obs_rms.update(nested.at(acted_on, path)[valid])
            self._update_reward(self.old_reward, valid)
        rewards = self.normalize_reward(self.old_reward)
        self.returns[dones] = 0
        map_final_obs(infos, self.normalize_obs)
        return self.normalize_obs(self.old_obs), rewards, dones, infos
