"""The one builder of the env stack, for training, evaluation, tuning and enjoy."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from vecmask.backends.cluster import Cluster
from vecmask.backends.contract import Backend, BackendConfig
from vecmask.backends.factory import make_backend
from vecmask.config.algorithms import ABLE_TO_SKIP
from vecmask.config.plan import Plan
from vecmask.config.references import Ref
from vecmask.config.run_config import RunConfig
from vecmask.envs.players import RANDOM, Player
from vecmask.envs.preprocessing import Stage
from vecmask.envs.recipe import EnvRecipe
from vecmask.envs.shapes import same_shapes
from vecmask.errors import ConfigError, Problem
from vecmask.masks.options import NO_MASKS, MaskOptions
from vecmask.vec import normalize
from vecmask.vec.adapting import adapting_spaces
from vecmask.vec.backends import as_vec_env
from vecmask.vec.finite import VecFiniteCheck
from vecmask.vec.keys import VecMapObservation, renaming_keys, safe_key
from vecmask.vec.masker import VecActionMasker
from vecmask.vec.metrics import VecMetrics
from vecmask.vec.sizes import widen_sizes
from vecmask.vec.stopwatch import VecStopwatch
from vecmask.vec.successes import VecSuccesses


def open_backend(
    plan: Plan,
    n_envs: int,
    seed: int,
    *,
    evaluating: bool = False,
    makes_envs_alike: bool = False,
    monitor_dir: Path | None = None,
    render_mode: str | None = None,
    opponents: Sequence[str | Player] = (RANDOM,),
) -> Backend:
    """Make a Plan's envs.

    :param evaluating: use the evaluation's env_kwargs
    :param makes_envs_alike: each env is made with `seed`, and not with one of its own
    :param opponents: those of a turn-based game
    """
    config, masks = plan.config, _masks_of(plan)
    recipe = EnvRecipe.of(config, plan.env, evaluating)
    wanted = BackendConfig(
        replace(recipe, render_mode=render_mode, opponents=tuple(opponents)),
        n_envs,
        seed,
        NO_MASKS if masks.origin == "batch" else masks,
        monitor_dir,
        config.get("frame_stack"),
        n_envs if plan.worker_per_env else plan.n_workers,
        config.step_timeout,
        config.max_restarts,
        Cluster.of(plan),
        makes_envs_alike,
    )
    refusal = f"{config.learner_name} would learn from its made-up steps. Use our learner for one of"
    may_skip = evaluating or config.skips_invalid_rows
    return make_backend(plan.vec_env, wanted, "" if may_skip else f"{refusal} {ABLE_TO_SKIP}.")


def _masks_of(plan: Plan) -> MaskOptions:
    return MaskOptions.of(plan.config).settled(plan.action_mask, plan.action_mask_format)


def build_stack(
    plan: Plan,
    n_envs: int,
    seed: int,
    *,
    evaluating: bool = False,
    monitor_dir: Path | None = None,
    vec_normalize: bytes | None = None,
    backend: Backend | None = None,
    **options: Any,
) -> VecEnv:
    """From the bottom: backend, batch masks, `vec_env_wrapper`, adapted spaces, `normalize`, `frame_stack`.

    :param evaluating: use the evaluation's env_kwargs, leave the statistics alone and rewards as they are
    :param vec_normalize: the pickled statistics to start from, as a saved run has them
    :param backend: one to use in the place of the Plan's
    :param options: the other arguments of `open_backend`
    """
    masks = _masks_of(plan)
    if backend is None:
        backend = open_backend(plan, n_envs, seed, evaluating=evaluating, monitor_dir=monitor_dir, **options)
    bottom = as_vec_env(backend)
    bottom.monitor_dir = monitor_dir
    venv: VecEnv = bottom
    try:
        venv.seed(seed)
        if masks.origin == "batch":
            settings = {"action_mask_format": masks.format, "on_empty_mask": masks.on_empty}
            venv = VecActionMasker(venv, Ref(masks.name).load(), **settings)
        return _wrap(venv, plan, evaluating, vec_normalize, backend.has_invalid_rows)
    except BaseException:
        venv.close()
        raise


def _wrap(
    venv: VecEnv, plan: Plan, evaluating: bool, vec_normalize: bytes | None, has_invalid_rows: bool
) -> VecEnv:
    config = plan.config
    for wrapper in config.get("vec_env_wrapper", ()):
        venv = wrapper.build(venv)
    label, checks_obs = "evaluation env" if evaluating else "env", not config.get("allow_nonfinite_obs")
    if config.metrics:
        venv = VecMetrics(venv, config.metrics)
    own = venv
    venv = VecStopwatch(VecSuccesses(venv))
    venv = adapting_spaces(venv, config.keeps_boxes)
    venv = renaming_keys(VecFiniteCheck(venv, label, checks_obs))
    is_adapted = venv.observation_space is not own.observation_space
    if is_adapted and config.algorithm.off_policy and not evaluating and normalize.normalizers_in(own):
        what = "a replay buffer would take VecNormalize's observations from below the layer that adapts them."
        fix = "Take it out of vec_env_wrapper, and give its arguments to normalize."
        raise ConfigError(Problem(config.where("vec_env_wrapper"), what, fix))
    venv = frames = _normalized(venv, config, evaluating, vec_normalize, has_invalid_rows)
    if (n_stack := config.get("frame_stack")) and not plan.env.stacks_its_frames:
        # SB3 stacks only Box spaces, and a mask inside an observation is often a MultiBinary.
        as_box = VecMapObservation(venv, _as_box(venv.observation_space), Stage())
        venv = VecFrameStack(as_box, n_stack)
    # What each algorithm does to its training env, so that every stack gives the policy the same layout.
    venv = widen_sizes(BaseAlgorithm._wrap_env(venv))
    normalizers = normalize.normalizers_in(venv) if config.algorithm.off_policy else []
    if normalizers and same_shapes(normalizers[0], frames) and not same_shapes(frames, venv):
        return normalize.VecNormalizeView(venv, normalizers[0])
    return venv


def _normalized(
    venv: VecEnv, config: RunConfig, evaluating: bool, pickled: bytes | None, has_invalid_rows: bool
) -> VecEnv:
    """Stored statistics go back into the layers that they came from: `normalize`, then `vec_env_wrapper`."""
    wrappers, saved = normalize.normalizers_in(venv), normalize.unpickle_normalizers(pickled)
    kwargs = config.normalize_kwargs
    cls = normalize.VecNormalizeValidRows if has_invalid_rows else normalize.LeanVecNormalize
    if saved and (config.normalizes or len(saved) > len(wrappers)):
        outermost = saved.pop(0)
        outermost = cls.like(outermost) if has_invalid_rows or type(outermost) is VecNormalize else outermost
        if not outermost.norm_obs:  # A SetPolicy may meet another number of items.
            outermost.observation_space, outermost.action_space = venv.observation_space, venv.action_space
        outermost.set_venv(venv)
        venv = outermost
    elif kwargs is not None:
        if config.uses_set_policy:  # It scales them itself, with statistics that all the items share.
            kwargs |= {"norm_obs": False, "norm_obs_keys": None}
        if kwargs.get("norm_obs_keys"):
            kwargs["norm_obs_keys"] = list(map(safe_key, kwargs["norm_obs_keys"]))
        venv = cls(venv, **kwargs | {"gamma": config.get("gamma", kwargs.get("gamma", 0.99))})
        normalize.declare_floats(venv)
    saved = list(filter(None, saved))
    for wrapper, stored in zip(wrappers, saved, strict=False):
        normalize.restore_statistics(wrapper, stored)
    # A file with the outermost statistics alone leaves the others to be estimated afresh.
    unknown = wrappers[len(saved) :] if pickled else []
    for normalizer in normalize.normalizers_in(venv) if evaluating else ():
        normalizer.training, normalizer.norm_reward = normalizer in unknown, False
    return venv


def _as_box(space: spaces.Space) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _as_box(part)) for key, part in space.items()])
    return spaces.Box(0, 1, space.shape, np.int8) if isinstance(space, spaces.MultiBinary) else space
