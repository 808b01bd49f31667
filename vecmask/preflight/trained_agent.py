"""`-i`: the settings that the saved model decides, so that the Plan and the record say what will run."""

import inspect
import pickle
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from torch.optim import RMSprop

from vecmask.algos import build, entropy, internals
from vecmask.algos.acting import misfit
from vecmask.algos.callbacks import is_stock
from vecmask.algos.dqn.replay import MaskedReplayBuffer
from vecmask.algos.structured import TABLE_BUFFERS
from vecmask.config.algorithms import SET_POLICY
from vecmask.config.conversion import Written
from vecmask.config.plan import Plan
from vecmask.config.references import Values, as_json, load_refs
from vecmask.config.run_config import FROM_TRAINED_AGENT, RunConfig
from vecmask.envs.shapes import same_shapes
from vecmask.errors import ConfigError, Problem, counted, one_line, shown
from vecmask.policies.autoregressive import AutoregressivePolicy
from vecmask.runs.folder import RunFolder, folder_name
from vecmask.runs.models import vec_normalize_of
from vecmask.runs.record import read_record, started_from
from vecmask.runs.start_point import find_start_point
from vecmask.vec import normalize
from vecmask.vec.keys import safe_key

_PART_OF_THE_POLICY = ("use_sde", "zero_policy")
_PART_OF_THE_BUFFER = ("optimize_memory_usage", "replay_buffer_class", "replay_buffer_kwargs")
_ATTRIBUTES = {"stats_window_size": internals.STATS_WINDOW_SIZE, "delta_std": "delta_std_schedule"}
_EMPTY_BUFFER = "copy the model to a folder without replay_buffer.pkl, to start with an empty buffer."


def starting_model(plan: Plan) -> Path | None:
    """That of `-i`. A run that began with one that is now gone has its own newest model."""
    given = Path(plan.config.trained_agent) if plan.config.trained_agent else None
    if plan.resume_from is None or given is None:
        return given
    record = read_record(folder := RunFolder(Path(plan.resume_from), folder_name(plan.config.env))) or {}
    return given if started_from(record, str(given)) else find_start_point(folder, record).path


def spaces_are_those_of_its_run(plan: Plan, model: Any) -> Iterator[Problem]:
    """The env's code may have changed since the run that is resumed was saved.

    :param model: a new one, made for the env as it is now
    """
    if plan.resume_from is None:
        return
    folder = RunFolder(Path(plan.resume_from), folder_name(plan.config.env))
    if (saved := find_start_point(folder, read_record(folder) or {}).path) is None:
        return
    stored = build.stored_attributes(plan.config, saved)
    for name in ("observation_space", "action_space"):
        if (now := getattr(model, name)) != stored[name]:
            what = f"the env's {name} is {now}, but the run in {folder.path} has {stored[name]}."
            yield Problem("--resume", what, "Put the env back as it was, or start a new run.")


def with_settings_of(saved: Path, config: RunConfig) -> tuple[RunConfig, list[Problem]]:
    """The config that will truly run, and a warning for each setting that the files override."""
    statistics = normalize.unpickle_normalizers(vec_normalize_of(saved, folder_name(config.env)))
    stored, model = build.stored_attributes(config, saved), build.load_to_act(config, saved, "cpu")
    values = _as_settings(config, stored)
    fixed = {key: values[key] for key in _PART_OF_THE_POLICY if key in values}
    fixed |= _policy(config, model) | _normalize(config, statistics)
    if isinstance(config.get("ent_coef"), str) or isinstance(stored.get("ent_coef"), str):
        fixed["ent_coef"] = values["ent_coef"]  # One that is learnt is among the weights.
    of_buffer = _buffer(config, saved.with_name("replay_buffer.pkl"), model, values)

    defaults, settings, warnings = _defaults(config), dict(config.settings), []
    for key, value in (values | fixed | of_buffer).items():
        asked = config.settings.get(key)
        if asked is None and key in defaults and _same(value, defaults[key]):
            continue
        if asked and (key not in fixed | of_buffer or _same(value, _loaded(config, key))):
            continue
        settings[key] = Written(value, FROM_TRAINED_AGENT, asked)
        # Preflight has picked the policy where its place is the algorithm's flag.
        if asked and asked.where != config.where() and not _includes(value, _loaded(config, key)):
            what = f"{config.spell(key)} has no effect: -i keeps the saved {shown(as_json(value))}."
            fix = f"Remove it, or {_EMPTY_BUFFER if key in of_buffer else 'train a new model without -i.'}"
            warnings.append(Problem(asked.where, what, fix))
    return replace(config, settings=settings), warnings


def check_fits(saved: Path, config: RunConfig, venv: VecEnv) -> None:
    model = build.load_to_act(config, saved, "cpu")
    if reason := misfit(model, venv):
        what = (
            f"{saved} was trained on {model.observation_space} and {model.action_space}, "
            f"and this run has {venv.observation_space} and {venv.action_space}: {reason}."
        )
        fix = "Give the env_kwargs, wrappers and frame_stack of its training, or train without -i."
        raise ConfigError(Problem("-i", what, fix)) from None


def _loaded(config: RunConfig, key: str) -> Any:
    value = load_refs(config.hyperparams.get(key))
    return {} if key == "normalize" and value is True else value


def _same(first: object, second: object) -> bool:
    return as_json({} if first is None else first) == as_json({} if second is None else second)


def _includes(value: object, asked: object) -> bool:
    """A mapping may have more than was asked for."""
    if isinstance(value, dict) and isinstance(asked, dict):
        return all(key in value and _same(value[key], one) for key, one in asked.items())
    return _same(value, asked)


def _defaults(config: RunConfig) -> Values:
    constructors = (cls.__init__ for cls in reversed(build.model_class(config).__mro__))  # type: ignore[misc]
    parameters = (one for init in constructors for one in inspect.signature(init).parameters.values())
    return {one.name: one.default for one in parameters if one.default is not one.empty}


def _as_settings(config: RunConfig, stored: Values) -> Values:
    """A model's attributes as a config would give them. They hold wherever this one says nothing."""
    names = {key: _ATTRIBUTES.get(key, key) for key in config.algorithm.parameters.split()}
    values = {key: _as_typed(stored[name]) for key, name in names.items() if name in stored}
    if schedule := stored.get(entropy.SCHEDULE):
        values["ent_coef"] = _as_typed(schedule)
    if build.chose_its_buffer(stored):
        kwargs = {
            key: one for key, one in stored["replay_buffer_kwargs"].items() if key not in build.N_STEP_KEYS
        }
        values |= {"replay_buffer_class": None, "replay_buffer_kwargs": kwargs}
    if (buffer := values.get("rollout_buffer_class")) in TABLE_BUFFERS or is_stock(buffer or object):
        values["rollout_buffer_class"] = None  # The model has picked it.
    if "n_top" in values:
        values["n_top"] = min(values["n_top"], config.hyperparams.get("n_delta", values["n_delta"]))
    if config.get("noise_type"):
        values.pop("action_noise", None)
    return {key: value for key, value in values.items() if config.algorithm.takes(key)}


def _as_typed(value: Any) -> Any:
    while isinstance(value, FloatSchedule):
        value = value.value_schedule
    if isinstance(value, ConstantSchedule):
        return value.val
    if isinstance(value, LinearSchedule) and (value.end, value.end_fraction) == (0, 1):
        return f"lin_{value.start}"
    if isinstance(value, TrainFreq):
        return value.frequency if value.unit.value == "step" else [value.frequency, value.unit.value]
    return value.base_noise if isinstance(value, VectorizedActionNoise) else value


def _is_completed_from(stored: Any, keys: Any) -> bool:
    """A `SetPolicy` stores its keys as a dict, with an axis or an offset for each."""
    keys = [keys] if isinstance(keys, str) else keys or ()
    return isinstance(stored, dict) and set(map(safe_key, stored)) == set(map(safe_key, keys))


def _policy(config: RunConfig, model: Any) -> Values:
    names = [name for name, cls in model.policy_aliases.items() if cls is model.policy_class]
    asked, kwargs = _loaded(config, "policy"), dict(model.policy_kwargs)
    is_as_asked = asked in names or asked is model.policy_class
    if model.policy_class is AutoregressivePolicy and asked in model.policy_aliases and asked != SET_POLICY:
        is_as_asked = True  # It has taken the place of such a one.
    values = {"policy": asked if is_as_asked else next(iter(names), model.policy_class)}
    for key, wanted in (_loaded(config, "policy_kwargs") or {}).items():
        # Where the file has left it to the default, the policy knows what that was.
        if (true := kwargs.get(key, getattr(model.policy, key, None))) is not None:
            parts = true.values() if key == "net_arch" and isinstance(true, dict) else [true]
            if key in ("item_keys", "index_keys") and _is_completed_from(true, wanted):
                parts = []
            kwargs[key] = wanted if all(_same(part, wanted) for part in parts) else true
    if config.algorithm.takes("use_rms_prop"):
        values["use_rms_prop"] = isinstance(model.policy.optimizer, RMSprop)
        values["rms_prop_eps"] = model.policy.optimizer.defaults.get("eps", 1e-5)
    return values | {"policy_kwargs": kwargs}


def _normalize(config: RunConfig, saved: list[VecNormalize]) -> Values:
    """The statistics come with their settings. Those of a `vec_env_wrapper` go back into it."""
    asked = _loaded(config, "normalize")
    wrappers = (load_refs(wrapper.target) for wrapper in config.get("vec_env_wrapper", ()))
    may_wrap = any(not isinstance(one, type) or issubclass(one, VecNormalize) for one in wrappers)
    if not saved or (may_wrap and asked in (None, False)):
        return {}
    defaults = {name: one.default for name, one in inspect.signature(VecNormalize).parameters.items()}
    asked, true = asked or {}, {name: getattr(saved[0], name) for name in normalize.SETTINGS}
    if true["norm_obs_keys"] in (list(map(safe_key, asked.get("norm_obs_keys") or ())), None):
        true["norm_obs_keys"] = asked.get("norm_obs_keys")
    elif "norm_obs_keys" not in asked and len(true["norm_obs_keys"]) == len(saved[0].obs_spaces):
        true["norm_obs_keys"] = None
    defaults["gamma"] = config.get("gamma", defaults["gamma"])
    changed = {name: value for name, value in true.items() if name in asked or value != defaults[name]}
    return {"normalize": changed} if changed or not config.normalizes else {}


def _buffer(config: RunConfig, path: Path, model: Any, values: Values) -> Values:
    """The replay buffer beside the model takes the place of a new one."""
    if not (config.algorithm.off_policy and config.trained_agent and path.exists()):
        return {}
    try:
        with path.open("rb") as file:
            buffer = pickle.load(file)
    except Exception as error:
        fix = build.import_fix(error) or f"Restore it, or {_EMPTY_BUFFER}"
        raise ConfigError(Problem(str(path), f"cannot be read: {one_line(error)}.", fix)) from None
    if problems := list(_buffer_fits(config, path, buffer, model)):
        raise ConfigError(*problems)
    fixed = {key: values[key] for key in _PART_OF_THE_BUFFER if key in values}
    if "optimize_memory_usage" in fixed:
        fixed["optimize_memory_usage"] = buffer.optimize_memory_usage
    if isinstance(buffer, NStepReplayBuffer) and not values.get("replay_buffer_class"):
        fixed |= {"n_steps": buffer.n_steps, "gamma": buffer.gamma}
    elif not config.algorithm.masks:  # Ours is told the number of steps when it is sampled.
        fixed["n_steps"] = values.get("n_steps", 1)
    if (
        max(config.hyperparams.get("buffer_size", values["buffer_size"]) // buffer.n_envs, 1)
        != buffer.buffer_size
    ):
        fixed["buffer_size"] = buffer.buffer_size * buffer.n_envs
    return fixed


def _buffer_fits(config: RunConfig, path: Path, buffer: object, model: Any) -> Iterator[Problem]:
    needed = MaskedReplayBuffer if config.algorithm.masks else ReplayBuffer
    if not isinstance(buffer, needed):
        what = f"holds a {type(buffer).__name__}, and {config.algo} needs a {needed.__name__}."
        yield Problem(str(path), what, _EMPTY_BUFFER.capitalize())
    elif not same_shapes(buffer, model):
        what = (
            f"holds steps of {buffer.observation_space} and {buffer.action_space}, which are not the model's."
        )
        yield Problem(str(path), what, _EMPTY_BUFFER.capitalize())
    elif buffer.n_envs != config.n_slots:
        what = f"{path} was filled by {counted(buffer.n_envs, 'env')}, and this run has {config.n_slots}."
        fix = f"Use -params n_envs:{buffer.n_envs // config.slots_per_env}, or {_EMPTY_BUFFER}"
        yield Problem(config.where("n_envs") if "n_envs" in config.settings else "-i", what, fix)
