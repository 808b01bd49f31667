"""The two backends. They give the same results, and differ only in where the envs run."""

from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

import gymnasium as gym

from vecmask.backends.cores import default_workers
from vecmask.backends.shared_memory.restarts import RestartingRunner
from vecmask.backends.shared_memory.runners import EnvFns, LocalRunner, ProcessRunner
from vecmask.errors import ConfigError, Problem, WorkerError
from vecmask.vec.base import MaskedVecEnv, backend_masks


class MaskedSubprocVecEnv(MaskedVecEnv):
    """A drop-in for SB3's `SubprocVecEnv` that steps through shared memory and carries action masks.

    :param env_fns: functions that each make one env. They are called in the workers.
    :param start_method: "forkserver" (the default where it exists), "spawn" or "fork"
    :param n_workers: how many processes share the envs. The default follows the usable cores. An env that
        waits more than it computes, or that allows one instance in a process, wants `len(env_fns)`.
    :param action_mask: "auto", "none", "env:NAME", "info:KEY", "obs:KEY", "fn:pkg.mod.name", or a function
        of one env
    :param action_mask_format: "auto", "flags" or "indices"
    :param on_empty_mask: "error", "allow_all" or "end_episode"
    :param step_timeout: the seconds after which a step that has not come back is a `WorkerError`
    :param max_restarts: how often a worker that fails is rebuilt. Its episodes then end as truncated, in rows
        with `info["no_transition"]`, which vecmask's learners leave out and SB3's do not.
    """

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
        masks = backend_masks(action_mask, action_mask_format, on_empty_mask)
        env_fns = _checked(env_fns)
        for name, value in (("n_workers", n_workers), ("step_timeout", step_timeout)):
            if value is not None and not value > 0:
                raise ConfigError(Problem(name, f"{value!r} is not above 0.", "Raise it, or pass None."))
        self.n_workers = default_workers(len(env_fns)) if n_workers is None else min(n_workers, len(env_fns))
        settings = env_fns, self.n_workers, start_method, step_timeout
        runner = RestartingRunner(*settings, max_restarts) if max_restarts > 0 else ProcessRunner(*settings)
        self._pool = runner.pool
        self.restarts: list[WorkerError] = getattr(runner, "failures", [])
        """The failure behind each restart so far."""
        super().__init__(runner, masks)

    @property
    def processes(self) -> list[BaseProcess]:
        return self._pool.processes


class MaskedDummyVecEnv(MaskedVecEnv):
    """`MaskedSubprocVecEnv` in one process, and a drop-in for SB3's `DummyVecEnv`."""

    def __init__(
        self,
        env_fns: EnvFns,
        *,
        action_mask: str | Callable[[gym.Env], Any] = "auto",
        action_mask_format: str = "auto",
        on_empty_mask: str = "error",
    ) -> None:
        masks = backend_masks(action_mask, action_mask_format, on_empty_mask)
        runner = LocalRunner(_checked(env_fns))
        super().__init__(runner, masks)
        self.envs: list[gym.Env] = list(runner.group.envs.values())
        self.metadata = self.envs[0].metadata


def _checked(env_fns: EnvFns) -> EnvFns:
    env_fns = list(env_fns)
    if not env_fns or not all(callable(env_fn) for env_fn in env_fns):
        what = "must be one or more functions that each make an env."
        raise ConfigError(Problem("env_fns", what, "For example: [lambda: gym.make(env_id)] * 4."))
    return env_fns
