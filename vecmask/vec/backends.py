"""The public `VecEnv` classes: the adapter over each backend, with that backend's own arguments."""

from collections.abc import Callable, Sequence
from functools import cached_property
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from vecmask.backends.contract import Backend, EnvFns, Info
from vecmask.backends.cores import default_workers
from vecmask.backends.envpool import EnvPoolBackend
from vecmask.backends.in_process import GroupedBackend, InProcessBackend
from vecmask.backends.shared_memory import SharedMemoryBackend
from vecmask.errors import ConfigError, Problem, counted
from vecmask.masks.options import MaskOptions
from vecmask.nested import take
from vecmask.vec.adapter import BackendVecEnv


class GroupedVecEnv(BackendVecEnv):
    _backend: GroupedBackend

    def end_episodes(self, infos: dict[int, Info]) -> VecEnvObs:
        """Terminate the live episodes of the envs in `infos`, and return the observations of all envs.

        Each info is replaced by one that also has the final observation and the episode's statistics.
        """
        obs, _, _, ended = self._as_sb3(self._backend.end_episodes(infos))
        infos.update((index, ended[index]) for index in infos)
        return obs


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
        env_fns, masks = _checked(env_fns, MaskOptions(action_mask, action_mask_format, on_empty_mask))
        for name, value in (("n_workers", n_workers), ("step_timeout", step_timeout)):
            if value is not None and not value > 0:
                raise ConfigError(Problem(name, f"{value!r} is not above 0.", "Raise it, or pass None."))
        n_workers = n_workers or default_workers(len(env_fns))
        limits = step_timeout, max_restarts
        super().__init__(SharedMemoryBackend(env_fns, masks, n_workers, start_method, *limits))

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
        masks = MaskOptions(action_mask, action_mask_format, on_empty_mask)
        super().__init__(InProcessBackend(*_checked(env_fns, masks)))
        self.metadata = self.envs[0].metadata

    @cached_property
    def envs(self) -> list[gym.Env]:
        return list(self._backend.group.envs.values())


def _checked(env_fns: EnvFns, masks: MaskOptions) -> tuple[EnvFns, MaskOptions]:
    if masks.origin == "batch":
        fix = "Wrap the VecEnv instead: VecActionMasker(venv, mask_fn)."
        raise ConfigError(Problem("action_mask", f"{masks.label} is a function of the whole batch.", fix))
    if not (env_fns := list(env_fns)) or not all(map(callable, env_fns)):
        what = "must be one or more functions that each make an env."
        raise ConfigError(Problem("env_fns", what, "For example: [lambda: gym.make(env_id)] * 4."))
    return env_fns, masks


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
            raise ConfigError(Problem("n_envs", f"{n_envs} is not above 0.", "Raise it."))
        options: Info = {"autoreset": autoreset, "monitor_dir": Path(monitor_dir) if monitor_dir else None}
        super().__init__(EnvPoolBackend(env_id, n_envs, seed, envpool_kwargs, masks, **options))
        # So that the first episodes are the seed's first, even if asking for masks has cost a reset.
        self.seed(self._backend.seeds[0])

    def step_subset(self, actions: np.ndarray, env_ids: Sequence[int] | np.ndarray) -> VecEnvStepReturn:
        """Like `step`, for these envs alone, with the rows in their order."""
        if len(actions) != len(ids := self._checked(env_ids)):
            raise ValueError(f"step() got {counted(len(actions), 'action')} for {counted(len(ids), 'env')}.")
        self.backend.send(actions, ids)
        obs, rewards, dones, infos = self.step_wait()
        return take(obs, ids), rewards[ids], dones[ids], [infos[index] for index in ids]

    def reset_subset(self, env_ids: Sequence[int] | np.ndarray) -> VecEnvObs:
        """Start the next episode in these envs alone, and return their observations."""
        ids = self._checked(env_ids)
        obs = self.reset() if self._backend.obs is None else self._keep(self.backend.reset(env_ids=ids)).obs
        return take(obs, ids)

    def _checked(self, env_ids: Sequence[int] | np.ndarray) -> np.ndarray:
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


def as_vec_env(backend: Backend) -> BackendVecEnv:
    """Under its public class where it has one, since callbacks reach for `envs` and `processes`."""
    if isinstance(backend, InProcessBackend):
        return MaskedDummyVecEnv.over(backend)
    return (MaskedSubprocVecEnv if isinstance(backend, SharedMemoryBackend) else BackendVecEnv).over(backend)
