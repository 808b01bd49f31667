"""Rules on the config's callbacks. The model check applies them, since SB3's callbacks load torch.

Those of the user's own are never built or run: they may do anything.
"""

import dis
import inspect
from collections.abc import Iterator
from typing import Any

from sb3_contrib import TQC
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import (
    BaseCallback,
    EvalCallback,
)
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import (
    VecEnv,
    sync_envs_normalization,
    unwrap_vec_normalize,
)

from vecmask.algos.builder import model_class
from vecmask.algos.callback_traits import (
    evaluations_without_masks,
    follows_an_evaluation,
    is_stock,
    names_used_by,
    stock_step_of,
    with_parents,
)
from vecmask.config.references import Component, load_refs
from vecmask.config.run_config import RunConfig
from vecmask.config.value_types import is_schedule
from vecmask.envs.wrappers import class_path
from vecmask.errors import Problem, one_line


def callbacks_can_work(config: RunConfig) -> Iterator[Problem]:
    where = config.where("callback")
    for given in config.params.callback:
        try:
            callback = _built_if_stock(given)
        except Exception as error:
            what = f"callback: {given.target} cannot be built: {one_line(error).rstrip('.')}."
            fix = "Fix its name or its arguments. One that takes an env or a callback needs a .py config."
            yield Problem(where, what, fix, code="cannot-build")
            continue
        for index, (cls, parent) in enumerate(_classes_in(callback)):
            if follows_an_evaluation(cls) and index > 0:
                yield from _has_an_evaluation(config, cls, parent)
            elif follows_an_evaluation(cls) and config.eval_freq <= 0:  # The run's own are its parent.
                what = f"{cls.__name__} reads the scores of each evaluation, and there are none."
                yield Problem(where, what, "Remove it, or raise --eval-freq.", code="needs-evaluation")
            yield from _zoo_callback_fits(config, cls)
        if config.algorithm.masks:
            yield from evaluations_without_masks(callback, where, _stock_evaluation_works(config))


def _stock_evaluation_works(config: RunConfig) -> bool:
    is_masked_lstm = config.algorithm.masks and config.algorithm.recurrent
    return not config.normalizes and not is_masked_lstm


def _built_if_stock(given: Any) -> Any:
    """Return an instance, or else the class or function that makes one. SB3's constructors write nothing."""
    if not isinstance(given, Component):
        return given
    target = load_refs(given.target)
    if isinstance(target, type) and not issubclass(target, BaseCallback):
        raise TypeError("it does not subclass SB3's BaseCallback")
    inspect.signature(target).bind(**given.kwargs)
    if isinstance(target, type) and is_stock(target):
        return given.build()
    return target


def _classes_in(callback: Any) -> list[tuple[type, BaseCallback | None]]:
    """Return the class of the callback and then of each one inside it, with the one that triggers it."""
    if isinstance(callback, type):
        return [(callback, None)]
    return [(type(child), parent) for child, parent in with_parents([callback])]


def _zoo_callback_fits(config: RunConfig, cls: type) -> Iterator[Problem]:
    where = config.where("callback")
    paths = set(map(class_path, cls.__mro__))
    if "rl_zoo3.callbacks.RawStatisticsCallback" in paths and not config.tensorboard_log:
        what = f"{cls.__name__} writes to TensorBoard."
        yield Problem(where, what, "Pass -tb FOLDER, or remove it.", code="callback-misfit")
    if "rl_zoo3.callbacks.ParallelTrainCallback" not in paths:
        return
    if not issubclass(model_class(config), SAC | TQC):
        what = f"{cls.__name__} cannot train {config.algo}."
        yield Problem(where, what, "Remove it, or use sac or tqc.", code="callback-misfit")
    elif is_schedule(config.params.ent_coef):
        what = f"{cls.__name__} trains a copy of the model, which a schedule of ent_coef does not reach."
        fix = "Use a number or auto, or remove the callback."
        yield Problem(config.where("ent_coef"), what, fix, code="callback-misfit")


def _has_an_evaluation(config: RunConfig, cls: type, parent: BaseCallback | None) -> Iterator[Problem]:
    is_orphan = parent is None or (is_stock(type(parent)) and not isinstance(parent, EvalCallback))
    if not is_orphan or _finds_its_own_parent(cls):
        return
    what = f"{cls.__name__} reads the scores of an EvalCallback, and has none as its parent."
    fix = "Remove it."
    if _stock_evaluation_works(config):
        evaluation = "MaskableEvalCallback" if config.algorithm.masks else "EvalCallback"
        fix += f" Or, in a .py config, make it the callback_after_eval of {evaluation}."
    yield Problem(config.where("callback"), what, fix, code="needs-evaluation")


def _finds_its_own_parent(cls: type) -> bool:
    """Return whether the class assigns `parent` itself.

    Only its bytecode can tell: it may not be run, and a class from a prompt has no source.
    """
    instructions = (step for method in _methods_added_by(cls) for step in dis.get_instructions(method))
    return any(step.opname == "STORE_ATTR" and step.argval == "parent" for step in instructions)


def _methods_added_by(cls: type) -> list[Any]:
    members = [member for owner in cls.__mro__ if not is_stock(owner) for member in vars(owner).values()]
    return [inspect.unwrap(member) for member in members if inspect.isfunction(member)]


def doubts_about_callbacks(config: RunConfig) -> Iterator[Problem]:
    """Warn of what the user's own code seems to do. It may know better, so these are no refusals."""
    for callback in config.params.callback:
        if isinstance(callback, Component):
            callback = load_refs(callback.target)
        for cls, parent in _classes_in(callback):
            methods = _methods_added_by(cls)
            used = {
                name: method.__globals__.get(name) for method in methods for name in names_used_by(method)
            }
            if config.algorithm.masks and any(value is evaluate_policy for value in used.values()):
                what = f"{cls.__name__} calls SB3's evaluate_policy, which passes no action masks."
                fix = "Call vecmask.evaluate in its place."
                yield Problem(config.where("callback"), what, fix, code="unmasked-evaluation")
            reads_scores = "parent" in used and ("best_mean_reward" in used or "last_mean_reward" in used)
            if reads_scores and not issubclass(cls, EvalCallback):
                yield from _has_an_evaluation(config, cls, parent)


def evaluation_callbacks_fit(config: RunConfig, venv: VecEnv) -> Iterator[Problem]:
    """Find what an `EvalCallback` would find out at its first evaluation."""
    where = config.where("callback")
    for callback, _ in with_parents(config.params.callback):
        step = stock_step_of(type(callback))
        if not isinstance(callback, EvalCallback) or step is None or callback.eval_freq <= 0:
            continue
        name = type(callback).__name__
        uses_masks = step is MaskableEvalCallback and getattr(callback, "use_masking", False)
        if uses_masks and not is_masking_supported(callback.eval_env):
            fix = "Give it a vecmask.MaskedDummyVecEnv, which finds the env's masks."
            yield Problem(where, f"{name} finds no action_masks() on its env.", fix, code="no-mask")
        try:
            if unwrap_vec_normalize(venv):
                sync_envs_normalization(venv, _copy_of_layers(callback.eval_env))
        except (AssertionError, AttributeError):
            what = f"{name} cannot copy the normalisation to its env, which is not wrapped as the run's is."
            fix = "Remove it: --eval-freq evaluates with the run's statistics."
            yield Problem(where, what, fix, code="callback-misfit")


def _copy_of_layers(venv: VecEnv) -> VecEnv:
    """Copy each wrapper, so that the user's own keep their statistics. `copy.copy` would drop their envs."""
    twin = object.__new__(type(venv))
    vars(twin).update(vars(venv))
    if "venv" in vars(venv):
        vars(twin)["venv"] = _copy_of_layers(vars(venv)["venv"])
    return twin
