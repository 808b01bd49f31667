"""The one builder of the env stack, for training, evaluation, tuning and enjoy."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from vecmask.backends.cluster import Cluster
from vecmask.backends.contract import Backend, BackendConfig
from vecmask.backends.factory import make_backend
from vecmask.config.algorithms import ABLE_TO_SKIP
from vecmask.config.plan import Plan
from vecmask.config.references import Ref
from vecmask.config.run_config import RunConfig
from vecmask.envs.lineup import Opponents
from vecmask.envs.recipe import EnvRecipe
from vecmask.envs.roster import TEAM
from vecmask.envs.shapes import same_shapes
from vecmask.errors import ConfigError, Problem
from vecmask.masks.options import NO_MASKS, MaskOptions
from vecmask.nested import parts
from vecmask.vec.masker import VecActionMasker
from vecmask.vec.normalizers import (
    LeanVecNormalize,
    VecNormalizeValidRows,
    VecNormalizeView,
    declare_floats,
    normalizers_in,
    restore_statistics,
    stop_scaling_rewards,
    unpickle_normalizers,
)
from vecmask.vec.vec_envs import as_vec_env
from vecmask.vec.vec_wrappers import (
    VecFiniteCheck,
    VecTally,
    safe_key,
    widen_sizes,
    with_adapted_spaces,
    with_escaped_keys,
    with_stacked_frames,
)


def open_backend(
    plan: Plan,
    n_envs: int,
    seed: int,
    *,
    evaluating: bool = False,
    makes_envs_alike: bool = False,
    monitor_dir: Path | None = None,
    render_mode: str | None = None,
    opponents: Opponents | None = None,
) -> Backend:
    """Make a Plan's envs.

    :param evaluating: use the evaluation's env_kwargs
    :param makes_envs_alike: each env is made with `seed`, and not with one of its own
    :param opponents: those of a game; by default, random play
    """
    config = plan.config
    masks = _masks_of(plan)
    recipe = EnvRecipe.of(config, plan.env, evaluating)
    wanted = BackendConfig(
        recipe=replace(
            recipe, render_mode=render_mode, lineup=replace(recipe.lineup, opponents=opponents or {})
        ),
        n_envs=n_envs,
        seed=seed,
        masks=NO_MASKS if masks.origin == "batch" else masks,
        monitor_dir=monitor_dir,
        frame_stack=config.params.frame_stack,
        n_workers=n_envs if plan.worker_per_env else plan.n_workers,
        step_timeout=config.step_timeout,
        max_restarts=config.max_restarts,
        cluster=Cluster.of(plan),
        makes_envs_alike=makes_envs_alike,
    )
    refusal = ""
    if not (evaluating or config.skips_invalid_rows):
        refusal = f"{config.learner_name} would learn from its made-up steps."
        refusal += f" Use our learner for one of {ABLE_TO_SKIP}."
    return make_backend(plan.vec_env, wanted, refusal)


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
    """Make a Plan's envs under their wrappers.

    From the bottom: backend, batch masks, `vec_env_wrapper`, adapted spaces, `normalize`, `frame_stack`.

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
        # To the statistics, the parts that stand for another team's observation are as made up as such rows.
        has_invalid_rows = backend.has_invalid_rows or TEAM in parts(backend.observation_space)
        return _wrap(venv, plan, evaluating, vec_normalize, has_invalid_rows)
    except BaseException:
        venv.close()
        raise


def _wrap(
    venv: VecEnv, plan: Plan, evaluating: bool, vec_normalize: bytes | None, has_invalid_rows: bool
) -> VecEnv:
    config, params = plan.config, plan.config.params
    for wrapper in params.vec_env_wrapper:
        venv = wrapper.build(venv)
    users_layers = venv
    venv = with_adapted_spaces(VecTally(venv, config.metrics), config.keeps_boxes)
    label = "evaluation env" if evaluating else "env"
    venv = with_escaped_keys(VecFiniteCheck(venv, label, checks_obs=not params.allow_nonfinite_obs))
    is_adapted = venv.observation_space is not users_layers.observation_space
    if is_adapted and config.algorithm.off_policy and not evaluating and normalizers_in(users_layers):
        what = "a replay buffer would take VecNormalize's observations from below the layer that adapts them."
        fix = "Take it out of vec_env_wrapper, and give its arguments to normalize."
        raise ConfigError(Problem(config.where("vec_env_wrapper"), what, fix, code="cannot-normalize"))
    venv = single_frames = _normalized(venv, config, evaluating, vec_normalize, has_invalid_rows)
    if params.frame_stack and not plan.env.stacks_its_frames:
        venv = with_stacked_frames(venv, params.frame_stack)
    # What each algorithm does to its training env, so that every stack gives the policy the same layout.
    venv = widen_sizes(BaseAlgorithm._wrap_env(venv))
    normalizers = normalizers_in(venv)
    if config.algorithm.off_policy and normalizers:
        outermost = normalizers[0]
        if same_shapes(outermost, single_frames) and not same_shapes(single_frames, venv):
            return VecNormalizeView(venv, outermost)
    return venv


def _normalized(
    venv: VecEnv, config: RunConfig, evaluating: bool, pickled: bytes | None, has_invalid_rows: bool
) -> VecEnv:
    """Add the layer of `normalize`. Stored statistics go back into it, and then into `vec_env_wrapper`'s."""
    wrappers = normalizers_in(venv)
    saved = unpickle_normalizers(pickled)
    cls = VecNormalizeValidRows if has_invalid_rows else LeanVecNormalize
    if saved and (config.normalizes or len(saved) > len(wrappers)):
        outermost = saved.pop(0)
        if has_invalid_rows or type(outermost) is VecNormalize:
            outermost = cls.like(outermost)
        if not outermost.norm_obs:  # A SetPolicy may meet another number of items.
            outermost.observation_space = venv.observation_space
            outermost.action_space = venv.action_space
        outermost.set_venv(venv)
        venv = outermost
    elif config.normalize_kwargs is not None:
        venv = cls(venv, **_normalize_arguments(config))
        declare_floats(venv)
    saved = list(filter(None, saved))
    for wrapper, stored in zip(wrappers, saved, strict=False):
        restore_statistics(wrapper, stored)
    if evaluating:
        # A file with the outermost statistics alone leaves the others to be estimated afresh.
        unknown = wrappers[len(saved) :] if pickled else []
        for normalizer in normalizers_in(venv):
            normalizer.training = normalizer in unknown
            stop_scaling_rewards(normalizer)
    return venv


def _normalize_arguments(config: RunConfig) -> dict[str, Any]:
    kwargs = dict(config.normalize_kwargs or {})
    if config.policy_row.scales_observations:  # With statistics that all its items share.
        kwargs |= {"norm_obs": False, "norm_obs_keys": None}
    if kwargs.get("norm_obs_keys"):
        kwargs["norm_obs_keys"] = list(map(safe_key, kwargs["norm_obs_keys"]))
    if "gamma" in config.hyperparams:
        kwargs["gamma"] = config.params.gamma
    return kwargs
