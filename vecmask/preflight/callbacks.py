"""Rules on the config's callbacks. Those of the user's own are never built or run: they may do anything."""

import dis
import inspect
from collections.abc import Iterator
from typing import Any

from sb3_contrib import TQC
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3 import SAC
from stable_baselines3.common import callbacks as stock
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization, unwrap_vec_normalize

from vecmask.algos import callbacks
from vecmask.algos.build import model_class
from vecmask.algos.callbacks import is_stock, stock_step_of, with_parents
from vecmask.config.references import Component, load_refs
from vecmask.config.run_config import RunConfig
from vecmask.config.value_types import is_schedule
from vecmask.envs.wrappers import class_path
from vecmask.errors import Problem, one_line

_SCORES = {"best_mean_reward", "last_mean_reward"}
_SAFE_TO_RUN = (stock.StopTrainingOnMaxEpisodes, stock.LogEveryNTimesteps)


def problems_with_callbacks(config: RunConfig) -> Iterator[Problem]:
    where = config.where("callback")
    for given in config.get("callback", ()):
        try:
            callback = _built_if_stock(given)
        except Exception as error:
            what = f"callback: {given.target} cannot be built: {one_line(error).rstrip('.')}."
            fix = "Fix its name or its arguments. One that takes an env or a callback needs a .py config."
            yield Problem(where, what, fix)
            continue
        for place, (cls, parent) in enumerate(_classes_in(callback)):
            yield from _needs_are_met(config, cls, parent, is_listed=place == 0)
        if config.algorithm.masks:
            yield from callbacks.evaluations_without_masks(callback, where, _can_evaluate(config))


def _can_evaluate(config: RunConfig) -> bool:
    """Whether a stock evaluation callback would work in this run."""
    is_masked_lstm = config.algorithm.masks and config.algorithm.recurrent
    return not config.normalizes and not is_masked_lstm


def _built_if_stock(given: Any) -> Any:
    """An instance, or else the class or function that will make one. SB3's constructors write nothing."""
    if not isinstance(given, Component):
        return given
    target = load_refs(given.target)
    if isinstance(target, type) and not issubclass(target, BaseCallback):
        raise TypeError("it does not subclass SB3's BaseCallback")
    inspect.signature(target).bind(**given.kwargs)
    return given.build() if isinstance(target, type) and is_stock(target) else target


def _classes_in(callback: Any) -> list[tuple[type, BaseCallback | None]]:
    if isinstance(callback, type):
        return [(callback, None)]
    return [(type(one), parent) for one, parent in with_parents([callback])]


def _needs_are_met(
    config: RunConfig, cls: type, parent: BaseCallback | None, is_listed: bool
) -> Iterator[Problem]:
    """`is_listed`: it is an item of the setting itself, and not inside another callback."""
    where, paths = config.where("callback"), set(map(class_path, cls.__mro__))
    if callbacks.follows_an_evaluation(cls) and is_listed:
        if config.eval_freq <= 0:
            what = f"{cls.__name__} reads the scores of each evaluation, and there are none."
            yield Problem(where, what, "Remove it, or raise --eval-freq.")
    elif callbacks.follows_an_evaluation(cls):
        yield from _has_an_evaluation(config, cls, parent)
    if "rl_zoo3.callbacks.RawStatisticsCallback" in paths and not config.tensorboard_log:
        yield Problem(where, f"{cls.__name__} writes to TensorBoard.", "Pass -tb FOLDER, or remove it.")
    if "rl_zoo3.callbacks.ParallelTrainCallback" in paths and not issubclass(model_class(config), SAC | TQC):
        yield Problem(where, f"{cls.__name__} cannot train {config.algo}.", "Remove it, or use sac or tqc.")
    elif "rl_zoo3.callbacks.ParallelTrainCallback" in paths and is_schedule(config.get("ent_coef")):
        what = f"{cls.__name__} trains a copy of the model, which a schedule of ent_coef does not reach."
        yield Problem(config.where("ent_coef"), what, "Use a number or auto, or remove the callback.")


def _has_an_evaluation(config: RunConfig, cls: type, parent: BaseCallback | None) -> Iterator[Problem]:
    is_orphan = parent is None or (is_stock(type(parent)) and not isinstance(parent, EvalCallback))
    # A class that assigns `parent` itself has found a way round.
    code = (step for method in _own_methods(cls) for step in dis.get_instructions(method))
    if is_orphan and not any((step.opname, step.argval) == ("STORE_ATTR", "parent") for step in code):
        evaluation = "MaskableEvalCallback" if config.algorithm.masks else "EvalCallback"
        what = f"{cls.__name__} reads the scores of an EvalCallback, and has none as its parent."
        other = f" Or, in a .py config, make it the callback_after_eval of {evaluation}."
        yield Problem(config.where("callback"), what, "Remove it." + other * _can_evaluate(config))


def _own_methods(cls: type) -> list[Any]:
    members = (member for owner in cls.__mro__ if not is_stock(owner) for member in vars(owner).values())
    return [inspect.unwrap(member) for member in members if inspect.isfunction(member)]


def warnings_of_callbacks(config: RunConfig) -> Iterator[Problem]:
    """What the user's own code seems to do. It may know better, so these are no refusals."""
    for given in config.get("callback", ()):
        for cls, parent in _classes_in(load_refs(given.target) if isinstance(given, Component) else given):
            used = {
                name: method.__globals__.get(name)
                for method in _own_methods(cls)
                for name in callbacks.names_used_by(method)
            }
            if config.algorithm.masks and any(value is evaluate_policy for value in used.values()):
                what = f"{cls.__name__} calls SB3's evaluate_policy, which passes no action masks."
                yield Problem(config.where("callback"), what, "Call vecmask.evaluate in its place.")
            if "parent" in used and used.keys() & _SCORES and not issubclass(cls, EvalCallback):
                yield from _has_an_evaluation(config, cls, parent)


def evaluations_fit(config: RunConfig, venv: VecEnv) -> Iterator[Problem]:
    """What an `EvalCallback` would find out at its first evaluation."""
    for one, _ in with_parents(config.get("callback", ())):
        step = stock_step_of(type(one))
        if not isinstance(one, EvalCallback) or step is None or one.eval_freq <= 0:
            continue
        name, where = type(one).__name__, config.where("callback")
        if step is MaskableEvalCallback and one.use_masking and not is_masking_supported(one.eval_env):  # type: ignore[attr-defined]
            what = f"{name} finds no action_masks() on its env."
            yield Problem(where, what, "Give it a vecmask.MaskedDummyVecEnv, which finds the env's masks.")
        try:
            if unwrap_vec_normalize(venv):
                sync_envs_normalization(venv, _copy_of_layers(one.eval_env))
        except (AssertionError, AttributeError):
            what = f"{name} cannot copy the normalisation to its env, which is not wrapped as the run's is."
            yield Problem(where, what, "Remove it: --eval-freq evaluates with the run's statistics.")


def _copy_of_layers(venv: VecEnv) -> VecEnv:
    """So that the user's own keeps its statistics."""
    vars(twin := object.__new__(type(venv))).update(vars(venv))
    if "venv" in vars(venv):
        vars(twin)["venv"] = _copy_of_layers(vars(venv)["venv"])
    return twin


def safe_callbacks(config: RunConfig) -> list[BaseCallback]:
    """New instances of those that touch nothing but the model."""
    given = config.get("callback", ())
    return [
        one.build() for one in given if isinstance(one, Component) and load_refs(one.target) in _SAFE_TO_RUN
    ]
