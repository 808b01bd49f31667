"""`-i`: the settings that the saved model decides, so that the Plan and the record say what will run."""

import inspect
import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from torch.optim import RMSprop

from vecmask.algos import builder, internals, on_policy
from vecmask.algos.callback_traits import is_stock
from vecmask.algos.dqn.replay import MaskedReplayBuffer
from vecmask.algos.model_player import misfit
from vecmask.algos.structured import TABLE_BUFFERS
from vecmask.config.conversion import Written
from vecmask.config.declarations import Tag
from vecmask.config.plan import Plan
from vecmask.config.policies import STOCK, policy_row
from vecmask.config.references import Values, as_json, load_refs
from vecmask.config.run_config import FROM_TRAINED_AGENT, RunConfig
from vecmask.config.settings import keys_with
from vecmask.envs.shapes import same_shapes
from vecmask.errors import ConfigError, Problem, counted, one_line, shown
from vecmask.run.folder import folder_name
from vecmask.run.models import vec_normalize_of
from vecmask.run.run import Run
from vecmask.vec.normalizers import SETTINGS, unpickle_normalizers
from vecmask.vec.vec_wrappers import safe_key

_ATTRIBUTES = {"stats_window_size": internals.STATS_WINDOW_SIZE, "delta_std": "delta_std_schedule"}
"""The settings that a model keeps under another name."""
_EMPTY_BUFFER = "copy the model to a folder without replay_buffer.pkl, to start with an empty buffer."


def starting_model(plan: Plan) -> Path | None:
    """Return the model of `-i`. A resumed run that began with one that is now gone has its own newest."""
    if not plan.config.trained_agent:
        return None
    given = Path(plan.config.trained_agent)
    if plan.resume_from is None:
        return given
    run = Run(plan.resume_from)
    if run.began_with(str(given)):
        return given
    return run.start_point.path


def check_spaces_of_its_run(plan: Plan, model: Any) -> None:
    """Refuse to resume if the env's code has changed its spaces since the run was saved.

    :param model: a new one, made for the env as it is now
    """
    if plan.resume_from is None:
        return
    run = Run(plan.resume_from)
    saved = run.start_point.path
    if saved is None:
        return
    stored = builder.stored_attributes(plan.config, saved)
    problems = []
    for name in ("observation_space", "action_space"):
        now = getattr(model, name)
        if now != stored[name]:
            what = f"the env's {name} is {now}, but the run in {run.path} has {stored[name]}."
            fix = "Put the env back as it was, or start a new run."
            problems.append(Problem("--resume", what, fix, code="spaces-differ"))
    if problems:
        raise ConfigError(*problems)


def check_fits(saved: Path, config: RunConfig, venv: VecEnv) -> None:
    """Refuse a saved model that cannot act in these envs."""
    model = builder.load_to_act(config, saved, "cpu")
    reason = misfit(model, venv)
    if reason:
        what = (
            f"{saved} was trained on {model.observation_space} and {model.action_space}, "
            f"and this run has {venv.observation_space} and {venv.action_space}: {reason}."
        )
        fix = "Give the env_kwargs, wrappers and frame_stack of its training, or train without -i."
        raise ConfigError(Problem("-i", what, fix, code="spaces-differ")) from None


def with_settings_of(saved: Path, plan: Plan) -> tuple[RunConfig, list[Problem]]:
    """Return the config that will truly run, and a warning for each setting that the files override.

    What is built into the model or its replay buffer goes over the config. The model's other settings hold
    wherever the config says nothing.
    """
    config = plan.config
    normalizers = unpickle_normalizers(vec_normalize_of(saved, folder_name(config.env)))
    stored = builder.stored_attributes(config, saved)
    model = builder.load_to_act(config, saved, "cpu")
    values = _as_settings(config, stored)
    in_model = {key: values[key] for key in keys_with(Tag.IN_MODEL) if key in values}
    in_model |= _settings_of_policy(config, model)
    in_model |= _settings_of_normalizer(config, normalizers)
    if isinstance(config.params.ent_coef, str) or isinstance(stored.get("ent_coef"), str):
        in_model["ent_coef"] = values["ent_coef"]  # One that is learnt is among the weights.
    in_buffer = _settings_of_buffer(plan, saved.with_name("replay_buffer.pkl"), model, values)

    defaults = _class_defaults(config)
    settings = dict(config.settings)
    warnings = []
    for key, value in (values | in_model | in_buffer).items():
        asked = config.settings.get(key)
        if asked is None:
            if key not in defaults or not _same(value, defaults[key]):
                settings[key] = Written(value, FROM_TRAINED_AGENT)
            continue
        if (key not in in_model and key not in in_buffer) or _same(value, _asked_value(config, key)):
            continue
        settings[key] = Written(value, FROM_TRAINED_AGENT, asked)
        # Preflight has picked the policy where its place is the algorithm's flag.
        if asked.where != config.where() and not _includes(value, _asked_value(config, key)):
            what = f"{config.spell(key)} has no effect: -i keeps the saved {shown(as_json(value))}."
            other_way = _EMPTY_BUFFER if key in in_buffer else "train a new model without -i."
            warnings.append(Problem(asked.where, what, f"Remove it, or {other_way}", code="no-effect"))
    return replace(config, settings=settings), warnings


def _asked_value(config: RunConfig, key: str) -> Any:
    value = load_refs(config.hyperparams.get(key))
    if key == "normalize" and value is True:
        return {}
    return value


def _same(first: object, second: object) -> bool:
    """Return whether two values of a setting mean the same. None is as good as an empty mapping."""
    if first is None:
        first = {}
    if second is None:
        second = {}
    return as_json(first) == as_json(second)


def _includes(value: object, asked: object) -> bool:
    """A mapping may have more than was asked for."""
    if isinstance(value, dict) and isinstance(asked, dict):
        return all(key in value and _same(value[key], asked[key]) for key in asked)
    return _same(value, asked)


def _class_defaults(config: RunConfig) -> Values:
    """Return the defaults of the algorithm's arguments, from its constructor and those of its parents."""
    defaults = {}
    for cls in reversed(builder.model_class(config).__mro__):
        for name, parameter in inspect.signature(cls.__init__).parameters.items():  # type: ignore[misc]
            if parameter.default is not parameter.empty:
                defaults[name] = parameter.default
    return defaults


def _as_settings(config: RunConfig, stored: Values) -> Values:
    """Return a model's attributes as a config would give them."""
    names = {key: _ATTRIBUTES.get(key, key) for key in config.algorithm.parameters.split()}
    values = {key: _as_typed(stored[name]) for key, name in names.items() if name in stored}
    if stored.get(on_policy.SCHEDULE):
        values["ent_coef"] = _as_typed(stored[on_policy.SCHEDULE])
    if builder.chose_its_buffer(stored):
        kwargs = stored["replay_buffer_kwargs"]
        values["replay_buffer_class"] = None
        values["replay_buffer_kwargs"] = {
            key: kwargs[key] for key in kwargs if key not in builder.N_STEP_KEYS
        }
    buffer = values.get("rollout_buffer_class")
    if buffer and (buffer in TABLE_BUFFERS or is_stock(buffer)):
        values["rollout_buffer_class"] = None  # The model has picked it.
    if "n_top" in values:
        values["n_top"] = min(values["n_top"], config.hyperparams.get("n_delta", values["n_delta"]))
    if config.params.noise_type:
        values.pop("action_noise", None)
    return {key: value for key, value in values.items() if config.algorithm.takes(key)}


def _as_typed(value: Any) -> Any:
    """Undo what SB3 has made of an argument, such as a schedule of a number."""
    while isinstance(value, FloatSchedule):
        value = value.value_schedule
    if isinstance(value, ConstantSchedule):
        return value.val
    if isinstance(value, LinearSchedule) and (value.end, value.end_fraction) == (0, 1):
        return f"lin_{value.start}"
    if isinstance(value, TrainFreq) and value.unit.value == "step":
        return value.frequency
    if isinstance(value, TrainFreq):
        return [value.frequency, value.unit.value]
    if isinstance(value, VectorizedActionNoise):
        return value.base_noise
    return value


# The policy and the statistics


def _settings_of_policy(config: RunConfig, model: Any) -> Values:
    if policy_row(model.policy).has_members:
        return {key: model.policy_kwargs[key] for key in ("policy", "policy_kwargs")}
    values = {"policy": _saved_policy(model, _asked_value(config, "policy"))}
    if config.algorithm.takes("use_rms_prop"):
        values["use_rms_prop"] = isinstance(model.policy.optimizer, RMSprop)
        values["rms_prop_eps"] = model.policy.optimizer.defaults.get("eps", 1e-5)
    kwargs = dict(model.policy_kwargs)
    for key, asked in (_asked_value(config, "policy_kwargs") or {}).items():
        # Where the file has left it to the default, the policy knows what that was.
        saved = kwargs.get(key, getattr(model.policy, key, None))
        if saved is not None:
            kwargs[key] = asked if _was_made_from(key, saved, asked) else saved
    values["policy_kwargs"] = kwargs
    return values


def _saved_policy(model: Any, asked: Any) -> Any:
    """Return the model's policy: as the config names it if that is the same one, or else by its alias."""
    aliases = [name for name, cls in model.policy_aliases.items() if cls is model.policy_class]
    if asked in aliases or asked is model.policy_class:
        return asked
    row = policy_row(model.policy_class)
    asks_for_stock = asked in model.policy_aliases and policy_row(asked) is STOCK
    if asks_for_stock and row.stands_in and model.policy_class is row.load():
        return asked  # It has taken the place of such a one.
    return next(iter(aliases), model.policy_class)


def _was_made_from(key: str, saved: Any, asked: Any) -> bool:
    """Return whether a saved value of `policy_kwargs` is the asked one, or what a policy makes of that."""
    if key == "net_arch" and isinstance(saved, dict):
        return all(_same(widths, asked) for widths in saved.values())
    if key in ("item_keys", "index_keys") and isinstance(saved, dict):
        # A policy over items stores its keys as a dict, with an axis or an offset for each.
        names = [asked] if isinstance(asked, str) else asked
        if set(map(safe_key, saved)) == set(map(safe_key, names or ())):
            return True
    return _same(saved, asked)


def _settings_of_normalizer(config: RunConfig, normalizers: list[VecNormalize]) -> Values:
    """The statistics come with their settings. Those of a `vec_env_wrapper` go back into it."""
    asked = _asked_value(config, "normalize")
    wrappers = [load_refs(wrapper.target) for wrapper in config.params.vec_env_wrapper]
    may_wrap = any(not isinstance(wrapper, type) or issubclass(wrapper, VecNormalize) for wrapper in wrappers)
    if not normalizers or (may_wrap and asked in (None, False)):
        return {}
    asked = asked or {}
    saved = {name: getattr(normalizers[0], name) for name in SETTINGS}
    if saved["norm_obs_keys"] in (list(map(safe_key, asked.get("norm_obs_keys") or ())), None):
        saved["norm_obs_keys"] = asked.get("norm_obs_keys")
    elif "norm_obs_keys" not in asked and len(saved["norm_obs_keys"]) == len(normalizers[0].obs_spaces):
        saved["norm_obs_keys"] = None
    parameters = inspect.signature(VecNormalize).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    defaults["gamma"] = config.params.gamma
    changed = {name: value for name, value in saved.items() if name in asked or value != defaults[name]}
    if config.normalizes and not changed:
        return {}
    return {"normalize": changed}


# The replay buffer


def _settings_of_buffer(plan: Plan, path: Path, model: Any, values: Values) -> Values:
    """The replay buffer beside the model takes the place of a new one.

    :param values: the model's settings
    """
    config = plan.config
    if not (config.algorithm.off_policy and config.trained_agent and path.exists()):
        return {}
    buffer = _load_buffer(path)
    _check_buffer(plan, path, buffer, model)

    # Its size and its steps are read from the buffer itself, below.
    keys = [key for key in keys_with(Tag.IN_BUFFER) if key not in ("buffer_size", "n_steps")]
    settings = {key: values[key] for key in keys if key in values}
    if "optimize_memory_usage" in settings:
        settings["optimize_memory_usage"] = buffer.optimize_memory_usage
    if isinstance(buffer, NStepReplayBuffer) and not values.get("replay_buffer_class"):
        settings.update(n_steps=buffer.n_steps, gamma=buffer.gamma)
    elif not config.algorithm.masks:  # Ours is told the number of steps when it is sampled.
        settings["n_steps"] = values.get("n_steps", 1)
    asked_size = config.hyperparams.get("buffer_size", values["buffer_size"])
    if max(asked_size // buffer.n_envs, 1) != buffer.buffer_size:
        settings["buffer_size"] = buffer.buffer_size * buffer.n_envs
    return settings


def _load_buffer(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return pickle.load(file)
    except Exception as error:
        what = f"cannot be read: {one_line(error)}."
        fix = builder.import_fix(error) or f"Restore it, or {_EMPTY_BUFFER}"
        raise ConfigError(Problem(str(path), what, fix, code="damaged-file")) from None


def _check_buffer(plan: Plan, path: Path, buffer: object, model: Any) -> None:
    config = plan.config
    needed = MaskedReplayBuffer if config.algorithm.masks else ReplayBuffer
    if not isinstance(buffer, needed):
        what = f"holds a {type(buffer).__name__}, and {config.algo} needs a {needed.__name__}."
        raise ConfigError(Problem(str(path), what, _EMPTY_BUFFER.capitalize(), code="buffer-misfit"))
    if not same_shapes(buffer, model):
        what = (
            f"holds steps of {buffer.observation_space} and {buffer.action_space}, which are not the model's."
        )
        raise ConfigError(Problem(str(path), what, _EMPTY_BUFFER.capitalize(), code="buffer-misfit"))
    if buffer.n_envs != plan.n_slots:
        where = config.where("n_envs") if "n_envs" in config.settings else "-i"
        what = f"{path} was filled by {counted(buffer.n_envs, 'env')}, and this run has {plan.n_slots}."
        fix = f"Use -params n_envs:{buffer.n_envs // plan.slots_per_env}, or {_EMPTY_BUFFER}"
        raise ConfigError(Problem(where, what, fix, code="buffer-misfit"))
