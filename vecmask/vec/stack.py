"""The one builder of the env stack, for training, evaluation, tuning and enjoy."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize

from vecmask.backends.cores import usable_cores
from vecmask.config.algorithms import ABLE_TO_SKIP
from vecmask.config.plan import Plan
from vecmask.config.references import Ref
from vecmask.envs.batches.batch import Batch
from vecmask.envs.batches.recipe import make_engine
from vecmask.envs.pettingzoo.aec import RANDOM, Opponent
from vecmask.envs.recipe import EnvRecipe
from vecmask.masks.options import MaskOptions
from vecmask.vec.backends import MaskedDummyVecEnv, MaskedSubprocVecEnv
from vecmask.vec.batched import BatchVecEnv
from vecmask.vec.finite import VecFiniteCheck
from vecmask.vec.keys import renaming_keys, safe_key
from vecmask.vec.masker import VecActionMasker
from vecmask.vec.multi_agent import MultiAgentVecEnv
from vecmask.vec.normalize import VecNormalizeTransitions
from vecmask.vec.shared_policy import SharedPolicyVecEnv
from vecmask.vec.stopwatch import VecStopwatch


def build_stack(
    plan: Plan,
    n_envs: int,
    seed: int,
    *,
    evaluating: bool = False,
    monitor_dir: Path | None = None,
    vec_normalize: bytes | None = None,
    render_mode: str | None = None,
    opponents: Sequence[str | Opponent] = (RANDOM,),
    stand_in: Callable[[], gym.Env] | None = None,
) -> VecEnv:
    """From the bottom: backend, batch masks, `vec_env_wrapper`, `normalize`, `frame_stack`, channels first.

    :param evaluating: use the evaluation's env_kwargs, leave the statistics alone and rewards as they are
    :param vec_normalize: a pickled VecNormalize to start from, as a saved run has it
    :param opponents: those of a turn-based game
    :param stand_in: makes envs to use in the place of the real ones
    """
    recipe = replace(
        EnvRecipe.of(plan.config, plan.env, evaluating), render_mode=render_mode, opponents=tuple(opponents)
    )
    is_team = plan.env.kind == "parallel" and stand_in is None
    if is_team and plan.action_mask == "none":
        recipe = replace(recipe, masks=MaskOptions("none"))
    if plan.env.is_batch and stand_in is None:
        backend = _batch_backend(plan, recipe, n_envs, seed, monitor_dir)
    else:
        files = [monitor_dir and monitor_dir / f"{rank}.monitor.csv" for rank in range(n_envs)]
        env_fns = [stand_in or partial(recipe.make, seed + rank, file) for rank, file in enumerate(files)]
        backend = _backend(plan, env_fns)
    try:
        backend = _sharing_a_policy(backend, plan, evaluating) if is_team else backend
        backend.seed(seed)
        return _wrap(backend, plan, evaluating, vec_normalize)
    except BaseException:
        backend.close()
        raise


def _batch_function(plan: Plan) -> Ref | None:
    kind, _, path = str(plan.action_mask).partition(":")
    return Ref(path) if kind == "batch" else None


def _mask_settings(plan: Plan) -> dict[str, Any]:
    return {
        "action_mask_format": plan.action_mask_format,
        "on_empty_mask": plan.config.get("on_empty_mask", "error"),
    }


def _sharing_a_policy(teams: Any, plan: Plan, evaluating: bool) -> VecEnv:
    config = plan.config
    reason = (
        f"{config.learner_name} would learn from its made-up steps. "
        f"Use our learner for one of {ABLE_TO_SKIP}."
    )
    refuses_absence = "" if evaluating or config.skips_invalid_rows else reason
    identity, masked = config.get("agent_identity", False), plan.action_mask != "none"
    return SharedPolicyVecEnv(MultiAgentVecEnv.over(teams), identity, masked, refuses_absence)


def _backend_masks(plan: Plan) -> dict[str, Any]:
    if plan.env.is_multi_agent:
        # The adapters read the game's masks themselves. A seat passes them on as `action_masks()`.
        is_read = plan.env.kind == "aec" and plan.action_mask != "none"
        return _mask_settings(plan) | {
            "action_mask": "auto" if is_read else "none",
            "action_mask_format": "auto",
        }
    return {"action_mask": "none" if _batch_function(plan) else plan.action_mask, **_mask_settings(plan)}


def _batch_backend(plan: Plan, recipe: EnvRecipe, n_envs: int, seed: int, monitor_dir: Path | None) -> VecEnv:
    engine = make_engine(recipe, n_envs, seed, plan.config.get("frame_stack"), usable_cores())
    masks = MaskOptions(*_backend_masks(plan).values())
    keywords = recipe.monitor_kwargs.get("info_keywords", ())
    batch = Batch(engine, masks, monitor_dir=monitor_dir, info_keywords=keywords)
    batch.keeps_final_frames = recipe.render_mode == engine.render_mode == "rgb_array"
    return BatchVecEnv(batch)


def _backend(plan: Plan, env_fns: list[Callable[[], gym.Env]]) -> VecEnv:
    masks = _backend_masks(plan)
    if plan.vec_env == "dummy":
        return MaskedDummyVecEnv(env_fns, **masks)
    return MaskedSubprocVecEnv(
        env_fns,
        n_workers=len(env_fns) if plan.worker_per_env else plan.n_workers,
        step_timeout=plan.config.step_timeout,
        max_restarts=plan.config.max_restarts,
        **masks,
    )


def _wrap(venv: VecEnv, plan: Plan, evaluating: bool, vec_normalize: bytes | None) -> VecEnv:
    config = plan.config
    if mask_fn := _batch_function(plan):
        venv = VecActionMasker(venv, mask_fn.load(), **_mask_settings(plan))
    for wrapper in config.get("vec_env_wrapper", ()):
        venv = wrapper.build(venv)
    venv = renaming_keys(VecFiniteCheck(VecStopwatch(venv), "evaluation env" if evaluating else "env"))
    if vec_normalize is not None:
        normalizer = pickle.loads(vec_normalize)
        normalizer.set_venv(venv)
        venv = normalizer
    elif (normalize := config.get("normalize", False)) is not False:
        kwargs = {} if normalize is True else dict(normalize)
        if kwargs.get("norm_obs_keys"):
            kwargs["norm_obs_keys"] = list(map(safe_key, kwargs["norm_obs_keys"]))
        venv = VecNormalize(venv, **kwargs | {"gamma": config.get("gamma", kwargs.get("gamma", 0.99))})
    if plan.may_have_invalid_rows and isinstance(venv, VecNormalize):
        venv.__class__ = VecNormalizeTransitions
    if evaluating and isinstance(venv, VecNormalize):
        venv.training = venv.norm_reward = False
    if (n_stack := config.get("frame_stack")) and not plan.env.stacks_its_frames:
        venv = VecFrameStack(_BinaryAsBox(venv), n_stack)
    # What each algorithm does to its training env, so that every stack gives the policy the same layout.
    return BaseAlgorithm._wrap_env(venv)


class _BinaryAsBox(VecEnvWrapper):
    """SB3 stacks only Box spaces, and a mask inside an observation is often a MultiBinary."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv, _as_box(venv.observation_space))

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        return self.venv.step_wait()


def _as_box(space: spaces.Space) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _as_box(part)) for key, part in space.spaces.items()])
    return spaces.Box(0, 1, space.shape, np.int8) if isinstance(space, spaces.MultiBinary) else space
