"""ARS with several envs: sb3-contrib plays its candidates in processes that each hold an env stack."""

import multiprocessing
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from sb3_contrib.common.vec_env import AsyncEval
from stable_baselines3.common.vec_env import VecEnv

from vecmask.backends.processes import default_start_method, follow_the_trainer
from vecmask.backends.transport import CLOSE_SECONDS
from vecmask.config.plan import Plan
from vecmask.vec.normalize import pickle_normalizers
from vecmask.vec.stack import build_stack


@contextmanager
def candidate_players(plan: Plan, model: Any) -> Iterator[AsyncEval]:
    pickled = pickle_normalizers(model.get_env())
    stack_fns = [partial(_stack, plan, rank, pickled) for rank in range(plan.n_envs)]
    players = AsyncEval(stack_fns, model.policy, default_start_method(), model.n_eval_episodes)  # type: ignore[arg-type]
    try:
        yield players
    finally:
        # Its own close() waits for every episode under way, and for ever if a process has died.
        for remote in () if players.waiting else players.remotes:
            with suppress(OSError):
                remote.send(("close", None))
        deadline = time.monotonic() + (0 if players.waiting else CLOSE_SECONDS)
        for rank, process in enumerate(players.processes, start=1):
            process.join(max(0.0, deadline - time.monotonic()))
            if process.is_alive():
                warnings.warn(f"env {rank} was still busy, and did not close.", RuntimeWarning, stacklevel=1)
            process.kill()
            process.join()


def _stack(plan: Plan, index: int, vec_normalize: bytes | None) -> VecEnv:
    follow_the_trainer()
    torch.set_num_threads(1)
    config = replace(plan.config, first_rank=plan.config.first_rank + 1 + index)
    # Only an env in a worker can be timed out.
    multiprocessing.current_process().daemon, vec_env = False, "subproc" if config.step_timeout else "dummy"
    return build_stack(
        replace(plan, config=config, vec_env=vec_env), 1, config.seed + index, vec_normalize=vec_normalize
    )
