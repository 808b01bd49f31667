"""SB3's `VecEnv` contract over EnvPool and over Gymnasium's vector envs."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from vecmask.backends.cores import usable_cores
from vecmask.envs.batches.batch import Batch
from vecmask.envs.batches.pool import PoolEngine
from vecmask.envs.monitor import SB3_MONITOR, class_path
from vecmask.envs.nested import take
from vecmask.errors import ConfigError, Problem, VecmaskError, WorkerError, one_line
from vecmask.masks.options import MaskOptions
from vecmask.vec.base import HoldsMasks, resolve_indices


class BatchVecEnv(HoldsMasks):
    """There are no single envs to ask, so attributes and methods are those of the library's one object."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._engine, self.closed = batch, batch.engine, False
        super().__init__(self._engine.n_envs, self._engine.observation_space, self._engine.action_space)
        self.reset_infos = batch.reset_infos
        self.metadata["render_fps"] = getattr(self._engine.env, "metadata", {}).get("render_fps", 30)

    @contextmanager
    def _blame(self, doing: str) -> Iterator[None]:
        if self.closed:
            raise WorkerError("this VecEnv has been closed.")
        try:
            yield
        except VecmaskError:
            raise
        except Exception as error:
            trace = traceback.format_exc().rstrip()
            raise WorkerError(
                f"{self._engine.name} failed in {doing}: {one_line(error)}\n\n{trace}", cause=one_line(error)
            ) from error

    def reset(self) -> VecEnvObs:
        self._reset()
        self._reset_seeds()
        self._reset_options()
        return self._batch.obs

    def _reset(self) -> None:
        seeds: Any = None if self._seeds[0] is None else self._seeds
        with self._blame("reset()"):
            self._batch.reset(seeds, self._options[0])

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        return self._step(self._actions, self._batch.ids)

    def _step(self, actions: np.ndarray, ids: np.ndarray) -> VecEnvStepReturn:
        if len(actions) != len(ids):
            raise ValueError(f"step() got {len(actions)} actions for {len(ids)} envs.")
        if self._batch.obs is None:
            raise WorkerError("there is no episode to step yet: call reset() first.")
        with self._blame("step()"):
            rewards, dones, infos = self._batch.step(actions, ids)
        obs = self._batch.obs if ids is self._batch.ids else take(self._batch.obs, ids)
        return obs, rewards, dones, infos

    @property
    def mask_options(self) -> MaskOptions:
        if self._batch.obs is None:
            self._reset()
        return self._batch.decoder.options if self._batch.decoder else MaskOptions("none")

    def _read_masks(self) -> np.ndarray:
        assert self._batch.decoder is not None
        return self._batch.decoder.masks.copy()

    def _get_attr(self, name: str, indices: list[int]) -> list[Any]:
        value = self._engine.render_mode if name == "render_mode" else self._engine.attribute(name)
        return [value] * len(indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if len(set(resolve_indices(indices, self.num_envs))) < self.num_envs:
            raise ValueError(f"the envs of {self._engine.name} share their attributes: leave out `indices`.")
        env = self._engine.env.unwrapped
        env.set_attr(attr_name, value) if hasattr(env, "set_attr") else setattr(env, attr_name, value)

    def _env_method(self, name: str, indices: list[int], args: Any, kwargs: Any) -> list[Any]:
        if name != "render":
            return [self._engine.attribute(name)(*args, **kwargs)] * len(indices)
        with self._blame("render()"):
            return self._engine.render(indices)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """It keeps episode statistics as a `Monitor` would."""
        return [class_path(wrapper_class) == SB3_MONITOR] * len(resolve_indices(indices, self.num_envs))

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._batch.close()


class EnvPoolVecEnv(BatchVecEnv):
    """EnvPool as an SB3 `VecEnv`: a finished env is reset in the same step, and no action is dropped.

    Atari has the zoo's preprocessing, unless `episodic_life=False` or `reward_clip=False` is given.

    :param seed: env i gets `seed + i`
    :param autoreset: without it a finished env stays finished until `reset_subset`. `step` skips it, and its
        row has `info["no_transition"]`.
    :param action_mask: "auto", "none", "obs:KEY" or "info:KEY"
    :param monitor_dir: a folder for `monitor.csv` files
    """

    def __init__(
        self,
        env_id: str,
        n_envs: int,
        seed: int | None = 0,
        *,
        autoreset: bool = True,
        action_mask: str = "auto",
        action_mask_format: str = "auto",
        on_empty_mask: str = "error",
        monitor_dir: str | Path | None = None,
        **envpool_kwargs: Any,
    ) -> None:
        masks = MaskOptions(action_mask, action_mask_format, on_empty_mask)
        if n_envs < 1:
            raise ConfigError(Problem("n_envs", f"{n_envs} is not above 0.", "Raise it."))
        engine = PoolEngine(
            env_id, n_envs, seed, {"num_threads": min(n_envs, usable_cores())} | envpool_kwargs
        )
        super().__init__(Batch(engine, masks, autoreset, Path(monitor_dir) if monitor_dir else None))
        # So that the first episodes are the seed's first, even if asking for masks has cost a reset.
        self._seeds = list(engine.seeds)

    def step_subset(self, actions: np.ndarray, env_ids: Sequence[int] | np.ndarray) -> VecEnvStepReturn:
        """Like `step`, for these envs alone, with the rows in their order."""
        return self._step(actions, self._checked(env_ids))

    def reset_subset(self, env_ids: Sequence[int] | np.ndarray) -> VecEnvObs:
        """Start the next episode in these envs alone, and return their observations."""
        ids = self._checked(env_ids)
        if self._batch.obs is None:
            self.reset()
        else:
            with self._blame("reset_subset()"):
                self._batch.reset_some(ids)
        return take(self._batch.obs, ids)

    def _checked(self, env_ids: Any) -> np.ndarray:
        """EnvPool itself would crash or hang on a wrong id."""
        ids = np.ravel(env_ids)
        is_whole = ids.dtype.kind in "iu" or not len(ids)
        if not is_whole or len(set(ids.tolist()) & set(range(self.num_envs))) < len(ids):
            raise ValueError(f"env_ids must be different whole numbers from 0 to {self.num_envs - 1}: {ids}.")
        return ids.astype(int)

    def getattr_depth_check(self, name: str, already_found: bool) -> str | None:
        # Only a wrapper asks this, when it is about to hand the call down.
        if name in ("step_subset", "reset_subset"):
            raise AttributeError(f"{name} would bypass the wrappers above EnvPoolVecEnv. Use step().")
        return super().getattr_depth_check(name, already_found)
