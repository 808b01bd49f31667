"""The public `VecEnv` of each backend."""

from collections.abc import Callable, Sequence
from functools import cached_property
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvObs, VecEnvStepReturn

from vecmask.backends.contract import Backend, EnvFns, Info
from vecmask.backends.cores import default_workers
from vecmask.backends.envpool import EnvPoolBackend
from vecmask.backends.in_process import InProcessBackend
from vecmask.backends.shared_memory import SharedMemoryBackend
from vecmask.envs.monitor import EpisodeMonitor, is_monitored
from vecmask.errors import ConfigError, Problem
from vecmask.masks.options import MaskOptions
from vecmask.nested import take
from vecmask.vec.adapter import BackendVecEnv, GroupedVecEnv, wrong_action_count


class MaskedSubprocVecEnv(GroupedVecEnv):
    """A drop-in for SB3's `SubprocVecEnv` that steps through shared memory and carries action masks.

    :param env_fns: functions that each make one env. They are called in the workers.
    :param start_method: "forkserver" (the default where it exists), "spawn" or "fork"
    :param n_workers: how many processes share the envs. The default follows the usable cores. An env that
        waits more than it computes, or that allows one instance in a process, wants `len(env_fns)`.
    :param action_mask: "auto", "none", "env:NAME", "info:KEY", "obs:KEY", "next:NAME", "fn:pkg.mod.name", or
        a function of one env
    :param action_mask_format: "auto", "flags", "indices", "table" or "combinations"
    :param on_empty_mask: "error", "allow_all" or "end_episode"
    :param step_timeout: the seconds after which a call into one env that has not come back is a `WorkerError`
    :param max_restarts: how often a worker that fails is rebuilt. Its episodes then end as truncated, in rows
        with `info["no_transition"]`, which vecmask's learners leave out and SB3's do not. `restarts` lists
        the failures.

    Example::

        venv = vecmask.MaskedSubprocVecEnv([lambda: gym.make("Taxi-v4")] * 4, n_workers=2)
        obs = venv.reset()
        obs, rewards, dones, infos = venv.step(venv.action_masks().argmax(axis=1))
        venv.close()
    """

    _backend: SharedMemoryBackend

    def __init__(
        self,
        env_fns: EnvFns,
        start_method: str | None = None,
        *,
        n_workers: int | None = None,
        action_mask: str | Callable[[gym.Env], Any] = "auto",
        action_mask_format: str = "auto",
        on_empty_mask: str = "error",
        step_timeout: float | None = None,
        max_restarts: int = 0,
    ) -> None:
        masks = _masks_of_single_envs(action_mask, action_mask_format, on_empty_mask)
        env_fns = _checked_env_fns(env_fns)
        for name, value in (("n_workers", n_workers), ("step_timeout", step_timeout)):
            if value is not None and not value > 0:
                what = f"{value!r} is not above 0."
                raise ConfigError(Problem(name, what, "Raise it, or pass None.", code="invalid-value"))
        n_workers = n_workers or default_workers(len(env_fns))
        super().__init__(
            SharedMemoryBackend(env_fns, masks, n_workers, start_method, step_timeout, max_restarts)
        )

    @property
    def n_workers(self) -> int:
        return len(self._backend.shares)

    @property
    def processes(self) -> list[BaseProcess]:
        return self._backend.pool.processes


class MaskedDummyVecEnv(GroupedVecEnv):
    """`MaskedSubprocVecEnv` in one process, and a drop-in for SB3's `DummyVecEnv`. `envs` has the envs.

    :param env_fns: functions that each make one env
    :param action_mask: where the mask comes from, as for `MaskedSubprocVecEnv`
    :param action_mask_format: "auto", "flags", "indices", "table" or "combinations"
    :param on_empty_mask: "error", "allow_all" or "end_episode"

    Example::

        venv = vecmask.MaskedDummyVecEnv([lambda: gym.make("Taxi-v4")] * 4)
        print(venv.mask_options.label, venv.action_masks().shape)
    """

    _backend: InProcessBackend

    def __init__(
        self,
        env_fns: EnvFns,
        *,
        action_mask: str | Callable[[gym.Env], Any] = "auto",
        action_mask_format: str = "auto",
        on_empty_mask: str = "error",
    ) -> None:
        masks = _masks_of_single_envs(action_mask, action_mask_format, on_empty_mask)
        super().__init__(InProcessBackend(_checked_env_fns(env_fns), masks))
        self.metadata = self.envs[0].metadata

    @cached_property
    def envs(self) -> list[gym.Env]:
        return list(self._backend.group.envs.values())


def vec_env_of(env: Any, masks: MaskOptions | None = None) -> VecEnv:
    """Return a VecEnv as it is, and a user's single env as a batch of one."""
    if isinstance(env, VecEnv):
        return env
    if isinstance(env, gym.Env) and not is_monitored(env):
        env = EpisodeMonitor(env)  # It adds the rewards up in float64.
    masks = masks or MaskOptions()
    return MaskedDummyVecEnv(  # It converts one of the old gym's too.
        [lambda: env], action_mask=masks.source, action_mask_format=masks.format, on_empty_mask=masks.on_empty
    )


def _masks_of_single_envs(source: str | Callable[[gym.Env], Any], format: str, on_empty: str) -> MaskOptions:
    masks = MaskOptions(source, format, on_empty)
    if masks.origin == "batch":
        what = f"{masks.label} is a function of the whole batch."
        fix = "Wrap the VecEnv instead: VecActionMasker(venv, mask_fn)."
        raise ConfigError(Problem("action_mask", what, fix, code="mask-conflict"))
    return masks


def _checked_env_fns(env_fns: EnvFns) -> EnvFns:
    env_fns = list(env_fns)
    if not env_fns or not all(map(callable, env_fns)):
        what = "must be one or more functions that each make an env."
        fix = "For example: [lambda: gym.make(env_id)] * 4."
        raise ConfigError(Problem("env_fns", what, fix, code="invalid-value"))
    return env_fns


class EnvPoolVecEnv(BackendVecEnv):
    """EnvPool as an SB3 `VecEnv`: a finished env is reset in the same step, and no action is dropped.

    Atari has the zoo's preprocessing, unless `episodic_life=False` or `reward_clip=False` is given.

    :param env_id: one of `envpool.list_all_envs()`
    :param n_envs: how many envs the pool has
    :param seed: env i gets `seed + i`
    :param autoreset: without it a finished env stays finished until `reset_subset`. `step` skips it, and its
        row has `info["no_transition"]`.
    :param action_mask: "auto", "none", "obs:KEY" or "info:KEY"
    :param action_mask_format: "auto", "flags", "indices", "table" or "combinations"
    :param on_empty_mask: "error", "allow_all" or "end_episode"
    :param monitor_dir: a folder for `monitor.csv` files
    :param envpool_kwargs: the task's own arguments

    Example::

        venv = vecmask.EnvPoolVecEnv("Knapsack-v1", n_envs=8, seed=0)
        obs = venv.reset()
        obs, rewards, dones, infos = venv.step(venv.action_masks().argmax(axis=1))
    """

    _backend: EnvPoolBackend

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
            what = f"{n_envs} is not above 0."
            raise ConfigError(Problem("n_envs", what, "Raise it.", code="invalid-value"))
        options: Info = {"autoreset": autoreset, "monitor_dir": Path(monitor_dir) if monitor_dir else None}
        super().__init__(EnvPoolBackend(env_id, n_envs, seed, envpool_kwargs, masks, **options))
        # So that the first episodes are the seed's first, even if asking for masks has cost a reset.
        self.seed(self._backend.seeds[0])

    def step_subset(self, actions: np.ndarray, env_ids: Sequence[int] | np.ndarray) -> VecEnvStepReturn:
        """Like `step`, for these envs alone, with the rows in their order."""
        ids = self._checked(env_ids)
        if len(actions) != len(ids):
            raise wrong_action_count(actions, len(ids))
        self.backend.send(actions, ids)
        obs, rewards, dones, infos = self.step_wait()
        return take(obs, ids), rewards[ids], dones[ids], [infos[index] for index in ids]

    def reset_subset(self, env_ids: Sequence[int] | np.ndarray) -> VecEnvObs:
        """Start the next episode in these envs alone, and return their observations."""
        ids = self._checked(env_ids)
        if self._backend.obs is None:
            return take(self.reset(), ids)
        return take(self._keep(self.backend.reset(env_ids=ids)).obs, ids)

    def _checked(self, env_ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the ids as an array. EnvPool itself would crash or hang on a wrong one."""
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


def as_vec_env(backend: Backend) -> BackendVecEnv:
    """Return the backend under its public class if it has one: callbacks reach for `envs` and `processes`."""
    if isinstance(backend, InProcessBackend):
        return MaskedDummyVecEnv.over(backend)
    if isinstance(backend, SharedMemoryBackend):
        return MaskedSubprocVecEnv.over(backend)
    return BackendVecEnv(backend)
