"""ARS with several envs: sb3-contrib plays its candidates in processes that each hold an env stack."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from sb3_contrib.common.vec_env import AsyncEval
from stable_baselines3.common.vec_env import VecEnv

from vecmask.backends.shared_memory.process import default_start_method
from vecmask.backends.shared_memory.worker import follow_the_trainer
from vecmask.config.plan import Plan
from vecmask.vec.normalize import pickle_normalizers
from vecmask.vec.stack import build_stack


@contextmanager
def candidate_players(plan: Plan, model: Any) -> Iterator[AsyncEval]:
    pickled = pickle_normalizers(model.get_env())
    stack_fns = [partial(_stack, plan, plan.config.seed + rank, pickled) for rank in range(plan.n_envs)]
    players = AsyncEval(stack_fns, model.policy, default_start_method(), model.n_eval_episodes)  # type: ignore[arg-type]
    try:
        yield players
    finally:
        # Its own close() waits for every episode under way, and for ever if a process has died.
        for process in players.processes:
            process.kill()
            process.join()


def _stack(plan: Plan, seed: int, vec_normalize: bytes | None) -> VecEnv:
    follow_the_trainer()
    torch.set_num_threads(1)
    return build_stack(replace(plan, vec_env="dummy"), 1, seed, vec_normalize=vec_normalize)
