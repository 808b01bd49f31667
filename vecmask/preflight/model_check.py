"""Build the model, collect a few steps and make one small update, to meet whatever no rule has foreseen."""

import copy
import math
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import (
    BaseCallback,
    LogEveryNTimesteps,
    StopTrainingOnMaxEpisodes,
)
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import ConstantSchedule
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecMonitor,
    VecVideoRecorder,
)

from vecmask.algos.builder import build_model, import_fix
from vecmask.algos.callback_traits import (
    is_stock,
)
from vecmask.algos.internals import threads_worth_using
from vecmask.backends.cores import usable_threads
from vecmask.backends.in_process import InProcessBackend
from vecmask.config.declarations import Tag
from vecmask.config.entries import is_shipped
from vecmask.config.plan import Plan
from vecmask.config.references import Component, Ref, load_refs, references_in
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import PAST, keys_with
from vecmask.errors import (
    CompileError,
    ConfigError,
    MaskError,
    Problem,
    did_you_mean,
    one_line,
    with_source_line,
)
from vecmask.masks.discovery import CONVENTION, NEXT
from vecmask.masks.layout import MaskLayout
from vecmask.masks.options import NO_MASKS, MaskOptions
from vecmask.nested import map_leaves
from vecmask.policies.traits import traits_of
from vecmask.preflight import trained_agent
from vecmask.preflight.callback_rules import (
    callbacks_can_work,
    doubts_about_callbacks,
    evaluation_callbacks_fit,
)
from vecmask.preflight.findings import EnvFacts
from vecmask.preflight.planner import workers_fit
from vecmask.run.folder import folder_name
from vecmask.run.loading import frames_in
from vecmask.run.models import vec_normalize_of
from vecmask.training.opponents import is_scored_with_copies, opponents_of
from vecmask.training.video import needs_no_display, picture_of
from vecmask.vec.stack import build_stack

_EPISODE_STEPS = 2
_STEPS = 2 * _EPISODE_STEPS
_LEARNERS_LIBRARIES = ("torch", "stable_baselines3", "sb3_contrib", "numpy", "gymnasium")
_PACKAGE = Path(__file__).parents[1]
_SAFE_TO_RUN = (StopTrainingOnMaxEpisodes, LogEveryNTimesteps)
"""The callbacks that touch nothing but the model."""


def check_model(plan: Plan, facts: EnvFacts) -> Plan:
    """Return the Plan with its learner, device and threads, the settings that `-i` decides, and warnings."""
    config = plan.config
    problems = [*_imports_work(config), *_device_works(config.device), *workers_fit(plan)]
    if not problems:
        problems += callbacks_can_work(config)
    if problems:
        raise ConfigError(*problems)

    saved = trained_agent.starting_model(plan)
    with warnings.catch_warnings(action="ignore"):
        overridden: list[Problem] = []
        if saved:
            config, overridden = trained_agent.with_settings_of(saved, plan)
        plan = replace(plan, config=config, warnings=(*overridden, *doubts_about_callbacks(config)))
        model = _tried_model(plan, saved, facts)
        trained_agent.check_spaces_of_its_run(plan, model)

    if config.video:
        needs_no_display()
        with closing(build_stack(plan, 1, 0, evaluating=True, render_mode="rgb_array")) as venv:
            venv.reset()
            picture_of(venv)
    # Each of these raises what it would raise in the run.
    if PAST in plan.opponents() or is_scored_with_copies(plan):
        frames_in(config)
    opponents_of(plan)
    opponents_of(plan, evaluating=True)
    return _with_learner(plan, model)


def _imports_work(config: RunConfig) -> Iterator[Problem]:
    # What the env alone uses has been imported by the probe.
    wanted = list(config.without("env_wrapper", "env_kwargs").hyperparams.items())
    mask = config.params.action_mask
    if isinstance(mask, str) and mask.startswith("batch:"):
        wanted.append(("action_mask", Ref(mask.removeprefix("batch:"))))
    for key, value in wanted:
        for ref in references_in(value):
            try:
                ref.load()
            except (Exception, SystemExit) as error:
                what = f"{key}: {ref} cannot be imported: {one_line(error)}."
                near = did_you_mean(getattr(error, "name", ""), dir(getattr(error, "obj", None)))
                fix = import_fix(error) or near or "Check the path."
                yield Problem(config.where(key), what, fix, code="cannot-import")


def _device_works(device: str) -> Iterator[Problem]:
    try:
        torch.zeros(1, device="cpu" if device == "auto" else device)
    except (RuntimeError, AssertionError) as error:
        what = f"{device} cannot be used, as if there were no GPU: {one_line(error)[:200]}."
        yield Problem("--device", what, "Use --device cpu.", code="no-such-device")


def _with_learner(plan: Plan, model: Any) -> Plan:
    config = plan.config
    if hasattr(model, "learner"):
        learner, reason = model.learner
    elif config.learner == "stock":
        learner, reason = "stock", "--learner stock"
    else:
        learner, reason = "stock", f"SB3's {type(model).__name__}"
    plan = replace(plan, learner=learner, learner_reason=reason, device=config.device)
    threads = config.num_threads
    if threads <= 0:
        threads = _threads_for(model, plan)

    if plan.device == "auto":
        plan = replace(plan, device="cuda" if plan.suits_a_gpu and torch.cuda.is_available() else "cpu")
    if plan.learner == "fused" and not plan.device.startswith("cpu"):
        plan = replace(plan, learner="torch", learner_reason=f"--device {plan.device}")
    if plan.learner == "fused" and config.algorithm.updates_on_two_cores and config.num_threads != 1:
        plan = replace(plan, update_threads=min(2, usable_threads()))
    return replace(plan, threads=threads)


def _threads_for(model: Any, plan: Plan) -> int:
    rows = plan.config.params.batch_size or plan.config.params.n_steps * plan.n_slots
    if plan.config.policy_row.scores_items and plan.learner != "fused":
        rows *= math.prod(MaskLayout(model.action_space).sizes)  # One net for each item.
    if traits_of(model.policy).is_recurrent:
        rows //= 8  # An LSTM takes only a row of each sequence at a time.
    n_weights = sum(weights.numel() for weights in model.policy.parameters())
    if any(isinstance(module, torch.nn.Conv2d) for module in model.policy.modules()):
        n_weights *= 10  # A filter is applied all over the image.
    return min(threads_worth_using(n_weights, rows), usable_threads())


# A very small run


class _LearningFailed(ConfigError):
    """The model could be built, but not trained."""


def _tried_model(plan: Plan, saved: Path | None, facts: EnvFacts) -> Any:
    """Return a model that has trained for a few steps, on stand-ins wherever those can do."""
    stand_for: EnvFacts | None = facts
    if plan.config.params.vec_env_wrapper or str(plan.action_mask).startswith("batch:"):
        stand_for = None  # These two may ask anything of the envs, so they need real ones.
    try:
        return _train_briefly(plan, saved, stand_for)
    except _LearningFailed:
        if stand_for is None:
            raise
        return _train_briefly(plan, saved, None)  # What fails on made-up steps may work on the env's own.
    except ConfigError:
        if saved:  # A model of other sizes fails deep in its statistics or its file.
            with _small_stack(plan, stand_for, None) as venv:
                trained_agent.check_fits(saved, plan.config, venv)
        raise


def _train_briefly(plan: Plan, saved: Path | None, facts: EnvFacts | None) -> Any:
    """Train on the run's stack: over stand-ins if there are `facts`, and else over the real envs."""
    config = plan.config
    vec_normalize = None
    if saved:
        vec_normalize = vec_normalize_of(saved, folder_name(config.env))
    with _small_stack(plan, facts, vec_normalize) as venv:
        problems = list(evaluation_callbacks_fit(config, venv))
        if problems:
            raise ConfigError(*problems)
        suspects = keys_with(Tag.BUILDS_MODEL)
        with _blaming(config, suspects, f"{config.algo} cannot be built with these settings", "cannot-build"):
            model = build_model(_quiet(plan), venv, saved, **_small_settings(config, venv.num_envs))
        suspects = ("callback", *suspects, *keys_with(Tag.BUILDS_STACK))
        doing = f"{config.algo} fails in its first steps or update"
        with _blaming(config, suspects, doing, "cannot-learn", _LearningFailed):
            _learn(model, config)
    return model


@contextmanager
def _small_stack(plan: Plan, facts: EnvFacts | None, vec_normalize: bytes | None) -> Iterator[VecEnv]:
    config = plan.config
    n_envs = plan.n_envs
    if config.algorithm.population:
        n_envs = 1
    elif facts is not None:
        n_envs = min(plan.n_slots, 2)
    with ExitStack() as resources:
        with _blaming(config, keys_with(Tag.BUILDS_STACK), "the env stack cannot be built", "cannot-wrap"):
            backend = None
            if facts is not None:
                backend = InProcessBackend(
                    [partial(StandIn, facts)] * n_envs, StandIn.masks_for(config, facts)
                )
            venv = build_stack(_quiet(plan), n_envs, 0, vec_normalize=vec_normalize, backend=backend)
            resources.enter_context(closing(venv))
            venv.reset()
        yield venv


class StandIn(gym.Env):
    """An env that costs nothing to make or to step, with the probed env's spaces and one of its observations.

    Its episodes are truncated and terminated by turns.
    """

    def __init__(self, facts: EnvFacts) -> None:
        # VecNormalize changes a Dict in place.
        self.observation_space = copy.deepcopy(facts.observation_space)
        self.action_space = facts.action_space
        self._observation = map_leaves(self._without_padding, facts.observation)
        self._steps = 0

    @staticmethod
    def masks_for(config: RunConfig, facts: EnvFacts) -> MaskOptions:
        """Return how to read a stand-in's masks, so that they have the form of the real env's."""
        if not config.algorithm.masks:
            return NO_MASKS
        return MaskOptions(NEXT if facts.has_dependent_masks else CONVENTION, "flags")

    @staticmethod
    def _without_padding(part: Any) -> Any:
        """The mask allows every item, so none may be padding."""
        if isinstance(part, np.ndarray):
            return np.nan_to_num(part, posinf=0, neginf=0)
        return part

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        return self._observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        terminated = self._steps % (2 * _EPISODE_STEPS) == 0
        truncated = self._steps % _EPISODE_STEPS == 0 and not terminated
        return self._observation, 1 / self._steps, terminated, truncated, {}

    def action_masks(self) -> np.ndarray:
        return np.ones(MaskLayout(self.action_space).width, bool)

    def next_action_mask(self, chosen: tuple[int, ...]) -> np.ndarray:
        return np.ones(MaskLayout(self.action_space).sizes[len(chosen)], bool)

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return np.zeros(len(achieved_goal))


def _quiet(plan: Plan) -> Plan:
    """Return the Plan of a run on the CPU that prints nothing, and whose SB3 wrappers write no files."""
    config = plan.config
    wrappers = []
    for wrapper in config.params.vec_env_wrapper:
        cls = load_refs(wrapper.target)
        if cls is VecMonitor:
            wrappers.append({cls: wrapper.kwargs | {"filename": None}})
        elif cls is not VecVideoRecorder:
            wrappers.append({cls: wrapper.kwargs})
    config = config.with_values({"vec_env_wrapper": wrappers})
    return replace(plan, config=replace(config, seed=0, verbose=0), device="cpu")


def _small_settings(config: RunConfig, n_envs: int) -> dict[str, Any]:
    small = dict.fromkeys(keys_with(Tag.REPEATS), 1)
    small.update(line_search_max_iter=0, sub_sampling_factor=1)
    if config.algorithm.off_policy:
        small.update(buffer_size=2 * _STEPS * n_envs, batch_size=min(config.params.batch_size, _STEPS))
        small.update(train_freq=_STEPS, learning_starts=n_envs)
    elif not _has_own_buffer(config):
        small.update(n_steps=_STEPS, batch_size=_STEPS * n_envs)
    return {key: value for key, value in small.items() if config.algorithm.takes(key)}


def _has_own_buffer(config: RunConfig) -> bool:
    """A buffer of the user's own may need more rows than the check collects before it gives any."""
    classes = load_refs((config.params.replay_buffer_class, config.params.rollout_buffer_class))
    return any(cls and not is_stock(cls) and not cls.__module__.startswith("vecmask.") for cls in classes)


class _Enough(Exception):
    """Leaves SB3's `learn` from inside a rollout."""


class _FewSteps(BaseCallback):
    """Ends a rollout that could not be made short: an episode of ARS, or one into the user's own buffer."""

    reads_locals = False

    def __init__(self, updates: bool) -> None:
        super().__init__()
        self.updates = updates

    def _on_step(self) -> bool:
        if self.n_calls > _STEPS:
            raise _Enough
        return True

    def _on_rollout_end(self) -> None:
        if not self.updates:
            raise _Enough
        buffer = getattr(self.model, "replay_buffer", None)
        if isinstance(buffer, HerReplayBuffer):
            buffer.truncate_last_trajectory()  # It samples from finished episodes only.


def _learn(model: Any, config: RunConfig) -> None:
    """Leave the policy as it was afterwards, since a module in `policy_kwargs` is the real run's too."""
    state = copy.deepcopy(model.policy.state_dict())
    if config.group_size:
        model.groups = None  # A round would play whole episodes, and the update is the same.
    vars(model).pop("turns", None)  # The stand-ins have one seat.
    model.lr_schedule = ConstantSchedule(0.0)
    model.set_logger(Logger(None, []))
    callbacks = []
    for given in config.params.callback:
        if isinstance(given, Component) and load_refs(given.target) in _SAFE_TO_RUN:
            callbacks.append(given.build())
    try:
        with suppress(_Enough):
            model.learn(1, [*callbacks, _FewSteps(updates=not _has_own_buffer(config))])
    finally:
        model.policy.load_state_dict(state)
        model.policy.zero_grad()


@contextmanager
def _blaming(
    config: RunConfig, keys: tuple[str, ...], doing: str, code: str, cls: type[ConfigError] = ConfigError
) -> Iterator[None]:
    """Turn any error into a problem with those of `keys` that the user has set."""
    try:
        yield
    except ConfigError:
        raise
    except CompileError as error:
        raise ConfigError(Problem("--learner", str(error), code="cannot-compile")) from None
    except MaskError as error:
        raise cls(Problem(config.where("action_mask"), str(error), code="bad-mask")) from None
    except (Exception, SystemExit) as error:
        cause = getattr(error, "cause", "") or with_source_line(error, _LEARNERS_LIBRARIES).rstrip(".")
        what = f"{doing}: {cause}."
        suspects = [key for key in keys if key in config.settings and config.where(key) != config.where()]
        if config.algorithm.off_policy and config.params.n_steps > 1:
            suspects.append("n_steps")
        place = _place_of_our_failure(error)
        if place:
            suspects = [key for key in suspects if _is_the_users_own(config, key)]
            fix = f"This is a fault in vecmask, at {place}. Please report it."
            if suspects:
                fix = f"Check {', '.join(suspects)}, or else report it as a fault in vecmask, at {place}."
        elif suspects:
            fix = f"Check {', '.join(suspects)}."
        else:
            fix = "Try another --algo, or other spaces."
        raise cls(Problem(config.where(*suspects), what, import_fix(error) or fix, code=code)) from None


def _place_of_our_failure(error: BaseException) -> str:
    """Return the line of vecmask's that has failed. It is empty if other code has, or if ours has refused."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    file = Path(frame.filename)
    if not file.is_relative_to(_PACKAGE) or (frame.line or "").startswith("raise "):
        return ""
    return f"{file.relative_to(_PACKAGE).as_posix()}:{frame.lineno}"


def _is_the_users_own(config: RunConfig, key: str) -> bool:
    """Return whether a setting may hold what vecmask has not foreseen. A policy's name cannot."""
    if key == "policy" and isinstance(config.params.policy, str):
        return False
    return not is_shipped(config.where(key))
