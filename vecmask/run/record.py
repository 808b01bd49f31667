"""What describes a run: our run.json, and the zoo's config.yml, args.yml and command.txt."""

import hashlib
import json
import os
import platform
from dataclasses import fields
from importlib import metadata
from pathlib import Path
from typing import Any

import cloudpickle

from vecmask import __version__
from vecmask.config import yaml_files
from vecmask.config.declarations import Tag
from vecmask.config.plan import Plan
from vecmask.config.references import Ref, Values, as_json
from vecmask.config.run_config import PATH_FLAGS, RunConfig
from vecmask.config.settings import keys_with
from vecmask.errors import shown
from vecmask.redaction import without_passwords
from vecmask.run.files import Note, ignore_note, read_settings_file, reading, replacing, write_text
from vecmask.run.folder import RunFolder
from vecmask.run.provenance import code_of
from vecmask.run.upgrade import FORMAT_VERSION, Record, is_foreign, upgrade

ACTIVITIES = ("env", "policy", "update", "evaluation", "saving")
"""What a run's time is split into."""

_PACKAGES = ("stable-baselines3", "sb3-contrib", "rl-zoo3", "gymnasium", "torch", "numpy")
_KEYS_OF_AN_ENDING = ("error", "score", "held_out", "test", "rule", "stop_reason")

_NUMBER = int | float
_TYPES = {
    "trained_by": str,
    "status": str,
    "num_timesteps": int,
    "seconds": _NUMBER,
    "seed": int,
    "plan": dict,
    "config": dict,
    "started_from": dict | None,
    "fingerprints": dict,
    "pickled_settings": list,
    "versions": dict,
    "code": dict | None,
    "time": dict,
    "legal_share": _NUMBER | None,
}
"""The keys that every record has. The others are there only where they apply."""
_TYPES_IN_THE_PLAN = {
    "algo": str,
    "env": str,
    "entry": str | None,
    "vec_env": str,
    "worker_per_env": bool,
    "learner": str | None,
    "action_mask": str,
    "action_mask_format": str,
    "has_one_mask_source": bool,
    "agents": list | None,
    "slots_per_env": int,
    "eval_opponents": list,
    "past_reason": str,
    "is_cooperative": bool,
    "perfect_information": bool,
    "mixes": bool,
    "observation_shapes": list,
    "env_stacks_frames": bool,
    "adapts_spaces": bool,
    "keeps_boxes": bool,
}
"""The keys of `plan` that are read back."""


def read_record(folder: RunFolder, note: Note = ignore_note) -> Record:
    """Return the record of any run, ours or the zoo's, in today's format."""
    if is_foreign(folder):
        return upgrade(None, folder, note)
    with reading(folder.record, "Restore it from a copy of the run, or move the run out of its log folder."):
        stored = json.loads(folder.record.read_bytes())
        if not isinstance(stored, dict):
            raise TypeError(f"it holds {shown(stored)}")
        record = upgrade(stored, folder, note)
        _check_types(record, _TYPES)
        _check_types(record["plan"], _TYPES_IN_THE_PLAN)
        _check_types(record["time"], dict.fromkeys(record["time"], _NUMBER))
        if "score" in record:
            _check_types(record, {"score": _NUMBER | None})
    return record


def _check_types(record: Record, types: dict[str, Any]) -> None:
    for key, kind in types.items():
        if not isinstance(record[key], kind):
            raise TypeError(f"{key} is {shown(record[key])}")


def is_ours(record: Record) -> bool:
    """Return whether vecmask trained the run. Only such a run has a lock and can be resumed."""
    return record["trained_by"] == "vecmask"


def recorded_settings(record: Record) -> Values:
    """Return the settings in a record's `config`, which has some flags too."""
    return {key: value for key, value in record["config"].items() if not str(key).startswith("-")}


def read_settings(folder: RunFolder, record: Record) -> Values:
    """Return a run's settings as they were typed. config.yml may be edited, but must keep its keys."""
    recorded = recorded_settings(record)
    if not is_ours(record):
        return recorded  # This record was made of that file.
    return read_settings_file(folder.settings_file, [key for key in recorded if recorded[key] is not None])


def read_flags(folder: RunFolder, record: Record) -> Values:
    """Return a run's args.yml."""
    keys = ["algo", "env"]
    if is_ours(record):
        keys += ["gym_packages", "learner", "trained_agent"]
    return read_settings_file(folder.flags_file, keys)


def new_record(plan: Plan, before: Record | None = None) -> Record:
    """Return the record of a run that starts now.

    :param before: that of the run which it goes on with
    """
    config = plan.config
    record: Record = {"format_version": FORMAT_VERSION, "trained_by": "vecmask"}
    if config.name:
        record["name"] = config.name
    versions = {"vecmask": __version__, "python": platform.python_version()}
    record |= {
        "status": "running",
        "num_timesteps": 0,
        "seed": config.seed,
        "plan": _recorded_plan(plan),
        "config": fixed_settings(config),
        "fingerprints": {key: dict(fingerprint) for key, fingerprint in plan.identity.items()},
        "pickled_settings": sorted(_objects(config)),
        "versions": versions | {name: metadata.version(name) for name in _PACKAGES},
    }
    asked = fixed_settings(config.as_asked())
    if asked != record["config"]:
        record["asked_config"] = asked
    if before is None:
        return record | {"started_from": first_model(config.trained_agent), "code": code_of(plan)}
    kept = {key: value for key, value in before.items() if key not in _KEYS_OF_AN_ENDING}
    return _with_history(kept | record, before, plan)


def _recorded_plan(plan: Plan) -> Record:
    of_agents = {
        "slots_per_env": plan.slots_per_env,
        "eval_opponents": plan.named_opponents(evaluating=True),
        # Each agent of a PettingZoo env finds its own mask, so the Plan's source is only that of the first.
        "has_one_mask_source": not plan.agents,
    }
    return without_passwords(plan.as_json() | of_agents)


def _with_history(record: Record, before: Record, plan: Plan) -> Record:
    """Add to a resumed run's record what it has left behind: other code, and smaller totals."""
    code = code_of(plan)
    resumed_code = before.get("resumed_code", [])
    if code != [before["code"], *resumed_code][-1]:
        record["resumed_code"] = [*resumed_code, code]
    totals = [*record.pop("extended_from", ()), before["config"].get("n_timesteps", 0)]
    smaller_totals = [total for total in totals if total < plan.config.n_timesteps]
    if smaller_totals:
        record["extended_from"] = smaller_totals
    return record


def first_model(path: str) -> Record | None:
    """Return the path and the hash of the model of `-i`, or None if there is no such file."""
    if not Path(path).is_file():
        return None
    return {"path": path, "sha256": hashlib.sha256(Path(path).read_bytes()).hexdigest()}


def fixed_settings(config: RunConfig) -> Record:
    """Return the settings and flags that must stay the same for a run to be the same run."""
    flags = {
        "--env": config.env,
        "--seed": config.seed,
        "--eval-env-kwargs": config.eval_env_kwargs,
        "--eval-freq": config.eval_freq,
        "--eval-episodes": config.eval_episodes,
    }
    return without_passwords(as_json(config.without("search", "eval_episodes").hyperparams | flags))


def write_record(folder: RunFolder, record: Record) -> None:
    write_text(folder.record, json.dumps(record, indent=2) + "\n")


def write_zoo_files(folder: RunFolder, plan: Plan) -> None:
    """Write config.yml, args.yml and command.txt, and the settings that YAML cannot hold."""
    config = plan.config
    given = [key for key in sorted(config.settings) if config.hyperparams.get(key) is not None]
    settings = {key: _for_the_zoo(key, config) for key in given}
    write_text(folder.settings_file, yaml_files.dump(settings))
    write_text(folder.flags_file, yaml_files.dump(_flags_of(plan, settings)))
    write_text(folder.params / "command.txt", config.command)
    objects = _objects(config)
    if objects:
        with replacing(folder.objects_file) as file:
            cloudpickle.dump(objects, file)


def _flags_of(plan: Plan, settings: Values) -> Values:
    config = plan.config
    flags = {}
    for field in fields(config):
        value = getattr(config, field.name)
        if field.name in PATH_FLAGS:
            flags[field.name] = value.removeprefix(config.cwd + os.sep)
        elif isinstance(value, tuple):
            flags[field.name] = list(value)
        elif field.name not in ("settings", "cwd", "command", "live_env"):
            flags[field.name] = value
    overridden = [key for key, setting in config.settings.items() if setting.where == "-params"]
    flags |= {
        "grid_point": as_json(config.grid_point),
        "env_kwargs": config.hyperparams.get("env_kwargs"),
        "n_timesteps": config.n_timesteps,
        "slots_per_env": plan.slots_per_env,
        "hyperparams": {key: settings.get(key) for key in overridden},
    }
    return dict(sorted(flags.items()))


def _objects(config: RunConfig) -> Values:
    """Return the settings that YAML cannot hold.

    The callbacks are left out: play has no use for them, and they may hold files or a whole model.
    """
    objects = {}
    for key, setting in config.without("callback").settings.items():
        value = setting.value
        if yaml_files.is_plain(value) and config.hyperparams.get(key) is not None:
            value = _for_the_zoo(key, config)  # Text may spell an array, which config.yml has as a list.
        if not yaml_files.is_plain(value):
            objects[key] = value
    return objects


def _for_the_zoo(key: str, config: RunConfig) -> object:
    """Return a setting in the form that the zoo's enjoy takes: it converts less than we do."""
    value = config.hyperparams[key]
    if key in keys_with(Tag.WRAPS):
        return [_wrapper_for_the_zoo(wrapper) for wrapper in value]
    if key == "replay_buffer_class":
        name = _dotted_name(value)
        if name == "stable_baselines3.HerReplayBuffer":
            return "HerReplayBuffer"
        return name
    if key == "normalize" and value == {}:
        return True  # The zoo takes an empty mapping for "off".
    if isinstance(value, int | float) or key in ("normalize", "env_kwargs"):
        return value
    return config.settings[key].value


def _wrapper_for_the_zoo(wrapper: Any) -> object:
    name = _dotted_name(wrapper.target)
    if wrapper.kwargs:
        return {name: wrapper.kwargs}
    return name


def _dotted_name(target: object) -> str:
    if isinstance(target, Ref):
        return target.path.replace(":", ".")
    return str(as_json(target))
