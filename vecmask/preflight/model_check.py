"""Build the model once, on a stand-in for the env, to meet whatever no rule has foreseen."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3.common.callbacks import BaseCallback

from vecmask.algos.build import build_model
from vecmask.algos.cpu import threads_worth_using
from vecmask.backends.cores import usable_threads
from vecmask.backends.in_process import InProcessBackend
from vecmask.config.plan import Plan
from vecmask.config.references import Component, Ref
from vecmask.config.run_config import RunConfig
from vecmask.envs.pettingzoo.aec import SELF
from vecmask.errors import ConfigError, MaskError, Problem, did_you_mean, one_line
from vecmask.masks.options import NO_MASKS
from vecmask.preflight.facts import EnvFacts
from vecmask.preflight.rules import references_in
from vecmask.runs.folder import folder_name
from vecmask.runs.loading import frames_in
from vecmask.runs.models import vec_normalize_of
from vecmask.runs.opponents import opponents_named
from vecmask.runs.video import needs_no_display, picture_of
from vecmask.vec.stack import build_stack


class _StandIn(gym.Env):
    def __init__(self, facts: EnvFacts) -> None:
        self.observation_space, self.action_space = facts.observation_space, facts.action_space
        self._observation = facts.observation

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        return self._observation, {}


def check_model(plan: Plan, facts: EnvFacts) -> Plan:
    """The Plan with its learner, device and threads."""
    config = plan.config
    if problems := [*_imports_work(config), *_device_works(config.device)] or list(_callbacks_fit(config)):
        raise ConfigError(*problems)
    # These two may ask anything of the envs, so they need real ones.
    needs_envs = config.get("vec_env_wrapper") or str(plan.action_mask).startswith("batch:")
    small_plan = replace(plan, config=replace(config, seed=0, verbose=0), device="cpu")
    saved = Path(config.trained_agent) if config.trained_agent else None
    vec_normalize = vec_normalize_of(saved, folder_name(config.env)) if saved else None
    small = {"buffer_size": 2 * config.n_slots} if config.algorithm.off_policy else {}
    keys: tuple[str, ...] = ("vec_env_wrapper", "action_mask", "normalize", "frame_stack")
    doing = "the env stack cannot be built"
    try:
        with warnings.catch_warnings(action="ignore"):
            stand_in = None if needs_envs else InProcessBackend([partial(_StandIn, facts)], NO_MASKS)
            venv = build_stack(small_plan, plan.n_envs, 0, vec_normalize=vec_normalize, backend=stand_in)
            with closing(venv):
                obs: Any = venv.reset()
                keys = ("policy_kwargs", "replay_buffer_kwargs", "optimize_memory_usage", "policy")
                doing = f"{config.algo} cannot be built with these settings"
                model = build_model(small_plan, venv, saved, **small)
                model.predict(obs)
    except ConfigError:
        raise
    except MaskError as error:
        raise ConfigError(Problem(config.where("action_mask"), str(error))) from None
    except Exception as error:
        named = [key for key in config.settings if f"`{key}`" in str(error) or f"{key} " in str(error)]
        what = f"{doing}: {getattr(error, 'cause', '') or one_line(error).rstrip('.')}."
        suspects = named or [key for key in keys if key in config.settings] or keys
        raise ConfigError(Problem(config.where(*suspects), what, f"Check {', '.join(suspects)}.")) from None
    if config.video:
        needs_no_display()
        with closing(build_stack(plan, 1, 0, evaluating=True, render_mode="rgb_array")) as venv:
            venv.reset()
            picture_of(venv)
    if SELF in plan.opponents():
        frames_in(config)
    for key, evaluating in (("opponent", False), ("eval_opponent", True)):
        opponents_named(plan.opponents(evaluating), plan, config.where(key))
    return _with_learner(plan, model)


def _with_learner(plan: Plan, model: Any) -> Plan:
    config = plan.config
    stock = "stock", "--learner stock" if config.learner == "stock" else f"SB3's {type(model).__name__}"
    learner, reason = getattr(model, "learner", stock)
    device = config.device
    if device == "auto":
        # A small MLP runs faster fused than on any GPU.
        device = "cuda" if torch.cuda.is_available() and learner != "fused" else "cpu"
    if learner == "fused" and not device.startswith("cpu"):
        learner, reason = "torch", f"--device {device}"
    threads = config.num_threads if config.num_threads > 0 else _threads(model, config.n_slots)
    return replace(plan, learner=learner, learner_reason=reason, device=device, threads=threads)


def _threads(model: Any, n_envs: int) -> int:
    rows = getattr(model, "batch_size", None) or getattr(model, "n_steps", 1) * n_envs
    if hasattr(model.policy, "lstm_actor"):
        rows //= 8  # An LSTM takes only a row of each sequence at a time.
    weights = sum(weights.numel() for weights in model.policy.parameters())
    # A filter is applied all over the image.
    has_filters = any(isinstance(module, torch.nn.Conv2d) for module in model.policy.modules())
    return min(threads_worth_using(weights * (10 if has_filters else 1), rows), usable_threads())


def _imports_work(config: RunConfig) -> Iterator[Problem]:
    # What the env alone uses has been imported by the probe.
    wanted = list(config.without("env_wrapper", "env_kwargs").hyperparams.items())
    if str(config.get("action_mask")).startswith("batch:"):
        wanted.append(("action_mask", Ref(config.get("action_mask").removeprefix("batch:"))))
    for key, value in wanted:
        for ref in references_in(value):
            try:
                ref.load()
            except (Exception, SystemExit) as error:
                near = did_you_mean(getattr(error, "name", ""), dir(getattr(error, "obj", None)))
                what = f"{key}: {ref} cannot be imported: {one_line(error)}."
                yield Problem(config.where(key), what, near or "Check the path, and what the module imports.")


def _callbacks_fit(config: RunConfig) -> Iterator[Problem]:
    """Without building them: a callback's constructor may open files or connections."""
    for callback in config.get("callback", ()):
        if isinstance(callback, Component):
            target = callback.target.load() if isinstance(callback.target, Ref) else callback.target
            try:
                if isinstance(target, type) and not issubclass(target, BaseCallback):
                    raise TypeError("it does not subclass SB3's BaseCallback")
                inspect.signature(target).bind(**callback.kwargs)
            except TypeError as error:
                what = f"callback: {callback.target} cannot be built: {error}."
                yield Problem(config.where("callback"), what, "Fix its name or its arguments.")


def _device_works(device: str) -> Iterator[Problem]:
    try:
        torch.zeros(1, device="cpu" if device == "auto" else device)
    except (RuntimeError, AssertionError) as error:
        what = f"{device} cannot be used, as if there were no GPU: {one_line(error)[:200]}."
        yield Problem("--device", what, "Use --device cpu.")
