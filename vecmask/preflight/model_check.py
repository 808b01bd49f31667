"""Build the model, collect a few steps and make one small update, to meet whatever no rule has foreseen."""

import copy
import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import ConstantSchedule
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecVideoRecorder

from vecmask.algos.build import build_model, import_fix
from vecmask.algos.callbacks import is_stock
from vecmask.algos.cpu import threads_worth_using
from vecmask.backends.cores import usable_threads
from vecmask.backends.in_process import InProcessBackend
from vecmask.config.conversion import Written
from vecmask.config.plan import Plan
from vecmask.config.references import Ref, load_refs, references_in
from vecmask.config.run_config import RunConfig
from vecmask.envs.pettingzoo.aec import SELF
from vecmask.errors import CompileError, ConfigError, MaskError, Problem, did_you_mean, one_line
from vecmask.masks.discovery import CONVENTION, NEXT
from vecmask.masks.layout import MaskLayout
from vecmask.masks.options import NO_MASKS, MaskOptions
from vecmask.preflight import callbacks, trained_agent
from vecmask.preflight.facts import EnvFacts
from vecmask.preflight.open_files import workers_fit
from vecmask.preflight.stand_in import StandIn
from vecmask.runs.folder import folder_name
from vecmask.runs.loading import frames_in
from vecmask.runs.models import vec_normalize_of
from vecmask.runs.opponents import opponents_named
from vecmask.runs.video import needs_no_display, picture_of
from vecmask.vec.stack import build_stack

_STEPS = 2 * StandIn.EPISODE_STEPS
_STACK_KEYS = ("vec_env_wrapper", "action_mask", "normalize", "frame_stack")
_BUFFER_KEYS = ("replay_buffer_class", "rollout_buffer_class")
_MODEL_KEYS = (
    "policy_kwargs",
    "replay_buffer_kwargs",
    "rollout_buffer_kwargs",
    "optimize_memory_usage",
    *_BUFFER_KEYS,
    "action_noise",
    "policy",
)
_ONCE = "n_epochs gradient_steps policy_delay cg_max_steps n_critic_updates n_delta n_top n_eval_episodes"
"""The settings that repeat work, which the check does once."""


class _LearningFailed(ConfigError):
    """The model could be built, but not trained."""


def check_model(plan: Plan, facts: EnvFacts) -> Plan:
    """The Plan with its learner, device and threads, the settings that `-i` decides, and warnings."""
    config = plan.config
    problems = [*_imports_work(config), *_device_works(config.device), *workers_fit(plan)]
    if problems := problems or list(callbacks.problems_with_callbacks(config)):
        raise ConfigError(*problems)
    saved = trained_agent.starting_model(plan)
    with warnings.catch_warnings(action="ignore"):
        config, overridden = trained_agent.with_settings_of(saved, config) if saved else (config, [])
        plan = replace(plan, config=config, warnings=(*overridden, *callbacks.warnings_of_callbacks(config)))
        # These two may ask anything of the envs, so they need real ones.
        needs_envs = config.get("vec_env_wrapper") or str(plan.action_mask).startswith("batch:")
        try:
            model = _try_out(plan, saved, None if needs_envs else facts)
        except _LearningFailed:
            if needs_envs:
                raise
            model = _try_out(plan, saved, None)  # What fails on made-up steps may work on the env's own.
        except ConfigError:
            if saved:  # A model of other sizes fails deep in its statistics or its file.
                with _small_stack(plan, None if needs_envs else facts, None) as venv:
                    trained_agent.check_fits(saved, config, venv)
            raise
        if problems := list(trained_agent.spaces_are_those_of_its_run(plan, model)):
            raise ConfigError(*problems)
    if config.video:
        needs_no_display()
        with closing(build_stack(plan, 1, 0, evaluating=True, render_mode="rgb_array")) as venv:
            venv.reset()
            picture_of(venv)
    if SELF in (*plan.opponents(), *plan.opponents(evaluating=True)):
        frames_in(config)
    for key, evaluating in (("opponent", False), ("eval_opponent", True)):
        opponents_named(plan.opponents(evaluating), plan, config.where(key))
    return _with_learner(plan, model)


def _try_out(plan: Plan, saved: Path | None, facts: EnvFacts | None) -> Any:
    """Train on the run's stack: over stand-ins if there are `facts`, and else over the real envs."""
    config = plan.config
    vec_normalize = vec_normalize_of(saved, folder_name(config.env)) if saved else None
    with _small_stack(plan, facts, vec_normalize) as venv:
        if problems := list(callbacks.evaluations_fit(config, venv)):
            raise ConfigError(*problems)
        with _blaming(config, _MODEL_KEYS, f"{config.algo} cannot be built with these settings"):
            model = build_model(_small(plan), venv, saved, **_small_settings(config, venv.num_envs))
        keys = ("callback", *_MODEL_KEYS, *_STACK_KEYS)
        with _blaming(config, keys, f"{config.algo} fails in its first steps or update", _LearningFailed):
            _learn(model, config)
    return model


def _small(plan: Plan) -> Plan:
    return replace(plan, config=replace(_writing_nothing(plan.config), seed=0, verbose=0), device="cpu")


@contextmanager
def _small_stack(plan: Plan, facts: EnvFacts | None, vec_normalize: bytes | None) -> Iterator[VecEnv]:
    config = plan.config
    n_envs = 1 if config.algorithm.population else min(config.n_slots, 2) if facts else plan.n_envs
    source = NEXT if facts and facts.has_dependent_masks else CONVENTION
    masks = MaskOptions(source, "flags") if config.algorithm.masks else NO_MASKS
    with ExitStack() as resources:
        with _blaming(config, _STACK_KEYS, "the env stack cannot be built"):
            backend = InProcessBackend([partial(StandIn, facts)] * n_envs, masks) if facts else None
            venv = build_stack(_small(plan), n_envs, 0, vec_normalize=vec_normalize, backend=backend)
            resources.enter_context(closing(venv)).reset()
        yield venv


def _writing_nothing(config: RunConfig) -> RunConfig:
    """Without the files of SB3's own VecEnv wrappers."""
    wrappers = []
    for wrapper in config.get("vec_env_wrapper", ()):
        if (cls := load_refs(wrapper.target)) is not VecVideoRecorder:
            wrappers.append({cls: wrapper.kwargs | ({"filename": None} if cls is VecMonitor else {})})
    setting = Written(wrappers, config.where("vec_env_wrapper"))
    return replace(config, settings={**config.settings, "vec_env_wrapper": setting})


def _own_buffer(config: RunConfig) -> bool:
    """A buffer of the user's own may need more rows than the check collects before it gives any."""
    classes = (load_refs(config.get(key)) for key in _BUFFER_KEYS)
    return any(cls and not is_stock(cls) and not cls.__module__.startswith("vecmask.") for cls in classes)


def _small_settings(config: RunConfig, n_envs: int) -> dict[str, Any]:
    small: dict[str, Any] = dict.fromkeys(_ONCE.split(), 1) | {"line_search_max_iter": 0}
    small["sub_sampling_factor"] = 1
    if config.algorithm.off_policy:
        small |= {"buffer_size": 2 * _STEPS * n_envs, "batch_size": min(config.get("batch_size"), _STEPS)}
        small |= {"train_freq": _STEPS, "learning_starts": n_envs}
    elif not _own_buffer(config):
        small |= {"n_steps": _STEPS, "batch_size": _STEPS * n_envs}
    return {key: value for key, value in small.items() if config.algorithm.takes(key)}


class _Enough(Exception):
    pass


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
        if isinstance(buffer := getattr(self.model, "replay_buffer", None), HerReplayBuffer):
            buffer.truncate_last_trajectory()  # It samples from finished episodes only.


def _learn(model: Any, config: RunConfig) -> None:
    """It leaves the policy as it was, since a module in `policy_kwargs` is the real run's too."""
    state = copy.deepcopy(model.policy.state_dict())
    model.lr_schedule = ConstantSchedule(0.0)
    model.set_logger(Logger(None, []))
    try:
        with suppress(_Enough):
            model.learn(1, [*callbacks.safe_callbacks(config), _FewSteps(updates=not _own_buffer(config))])
    finally:
        model.policy.load_state_dict(state)
        model.policy.zero_grad()


@contextmanager
def _blaming(
    config: RunConfig, keys: tuple[str, ...], doing: str, cls: type[ConfigError] = ConfigError
) -> Iterator[None]:
    """Turns any error into a problem with those of `keys` that the user has set."""
    try:
        yield
    except ConfigError:
        raise
    except CompileError as error:
        raise ConfigError(Problem("--learner", str(error))) from None
    except MaskError as error:
        raise cls(Problem(config.where("action_mask"), str(error))) from None
    except (Exception, SystemExit) as error:
        what = f"{doing}: {getattr(error, 'cause', '') or one_line(error).rstrip('.')}."
        suspects = [key for key in keys if key in config.settings and config.where(key) != config.where()]
        if config.algorithm.off_policy and config.get("n_steps") > 1:
            suspects.append("n_steps")
        fix = f"Check {', '.join(suspects)}." if suspects else "Try another --algo, or other spaces."
        raise cls(Problem(config.where(*suspects), what, import_fix(error) or fix)) from None


def _with_learner(plan: Plan, model: Any) -> Plan:
    config = plan.config
    stock = "stock", "--learner stock" if config.learner == "stock" else f"SB3's {type(model).__name__}"
    learner, reason = getattr(model, "learner", stock)
    device = config.device
    if device == "auto":
        device = "cuda" if replace(plan, learner=learner).suits_a_gpu and torch.cuda.is_available() else "cpu"
    if learner == "fused" and not device.startswith("cpu"):
        learner, reason = "torch", f"--device {device}"
    threads = config.num_threads if config.num_threads > 0 else _threads(model, config)
    has_two = learner == "fused" and config.algorithm.acts_in_workers and config.num_threads != 1
    plan = replace(plan, update_threads=min(2, usable_threads()) if has_two else None)
    return replace(plan, learner=learner, learner_reason=reason, device=device, threads=threads)


def _threads(model: Any, config: RunConfig) -> int:
    rows = config.get("batch_size") or config.get("n_steps", 1) * config.n_slots
    if config.uses_set_policy and model.learner[0] != "fused":
        rows *= math.prod(MaskLayout(model.action_space).sizes)  # One net for each item.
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
                yield Problem(config.where(key), what, import_fix(error) or near or "Check the path.")


def _device_works(device: str) -> Iterator[Problem]:
    try:
        torch.zeros(1, device="cpu" if device == "auto" else device)
    except (RuntimeError, AssertionError) as error:
        what = f"{device} cannot be used, as if there were no GPU: {one_line(error)[:200]}."
        yield Problem("--device", what, "Use --device cpu.")
