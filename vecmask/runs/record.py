"""A run's metadata: our run.json, and the zoo's config.yml, args.yml and command.txt."""

import hashlib
import json
import os
import platform
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields
from importlib import metadata
from pathlib import Path
from typing import Any

import cloudpickle

from vecmask import __version__
from vecmask.config import yaml_files
from vecmask.config.plan import Plan
from vecmask.config.references import Ref, Values, as_json
from vecmask.config.run_config import PATH_FLAGS, RunConfig
from vecmask.errors import ConfigError, Problem, shown
from vecmask.redaction import without_passwords
from vecmask.runs.damage import RESTORE, reading
from vecmask.runs.files import replacing, write_text
from vecmask.runs.folder import RunFolder
from vecmask.runs.provenance import provenance

Record = dict[str, Any]
"""The contents of run.json, or a part of them."""

FORMAT_VERSION = 1
AGENTS_FILE = "agents.pkl"
"""The spaces of a PettingZoo env's agents."""

SPACES_FILE = "spaces.pkl"
"""The env's own spaces, if the policy sees others."""

OBJECTS_FILE = "config.pkl"
"""The settings of a .py config that YAML cannot hold, such as its own classes and functions."""

ACTIVITIES = ("env", "policy", "update", "evaluation", "saving")
"""What a run's time is split into."""

_PACKAGES = ("stable-baselines3", "sb3-contrib", "rl-zoo3", "gymnasium", "torch", "numpy")

_NUMBER = int | float
_REQUIRED = {"status": str, "num_timesteps": int, "seed": int, "plan": dict, "config": dict}
_OPTIONAL = {"seconds": _NUMBER, "time": dict, "legal_share": _NUMBER | None, "score": _NUMBER | None}
_IN_THE_PLAN = {"vec_env": str, "action_mask": str, "action_mask_format": str}


def new_record(plan: Plan) -> Record:
    versions = {"vecmask": __version__, "python": platform.python_version()}
    asked = fixed_settings(plan.config.as_asked())
    return {
        "format_version": FORMAT_VERSION,
        **({"name": plan.config.name} if plan.config.name else {}),
        "status": "running",
        "num_timesteps": 0,
        "seed": plan.config.seed,
        "plan": without_passwords(plan.as_json()),
        "config": fixed_settings(plan.config),
        **({} if plan.resume_from else {"started_from": first_model(plan.config.trained_agent)}),
        "fingerprints": {key: dict(fingerprint) for key, fingerprint in plan.identity.items()},
        "pickled_settings": sorted(_objects(plan.config)),
        **({} if asked == fixed_settings(plan.config) else {"asked_config": asked}),
        "versions": versions | {name: metadata.version(name) for name in _PACKAGES},
        **provenance(plan, read_record(RunFolder.at(Path(plan.resume_from))) if plan.resume_from else None),
    }


def first_model(path: str) -> Record | None:
    """The model of `-i`, which is known by its content. None if there is none."""
    if not Path(path).is_file():
        return None
    return {"path": path, "sha256": hashlib.sha256(Path(path).read_bytes()).hexdigest()}


def started_from(record: Record, path: str) -> bool:
    """Whether the run began with that model, or with none if there is none. One of 0.1.0 may have."""
    given = first_model(path)
    return (record.get("started_from", given) or {}).get("sha256") == (given or {}).get("sha256")


def fixed_settings(config: RunConfig) -> Record:
    """Return the settings and flags that must stay the same for a run to be the same run."""
    flags = {"--env": config.env, "--seed": config.seed, "--eval-env-kwargs": config.eval_env_kwargs}
    evaluation = {"--eval-freq": config.eval_freq, "--eval-episodes": config.eval_episodes}
    return without_passwords(
        as_json(config.without("search", "eval_episodes").hyperparams | flags | evaluation)
    )


def write_record(folder: RunFolder, record: Record) -> None:
    write_text(folder.record, json.dumps(record, indent=2) + "\n")


def read_record(folder: RunFolder) -> Record | None:
    """A run's run.json. None for a run of the zoo's, which has none."""
    if not folder.record.exists() and not _is_ours(folder):
        return None
    with reading(folder.record, "Restore it from a copy of the run, or move the run out of its log folder."):
        record = json.loads(folder.record.read_bytes())
        if (version := record["format_version"]) > FORMAT_VERSION:
            what = f"has format_version {version}, and this vecmask reads up to {FORMAT_VERSION}."
            raise ConfigError(Problem(str(folder.record), what, "Upgrade vecmask."))
        _check_types(record, _REQUIRED | {key: kind for key, kind in _OPTIONAL.items() if key in record})
        _check_types(record["plan"], _IN_THE_PLAN)
        _check_types(record.get("time", {}), dict.fromkeys(record.get("time", ()), _NUMBER))
    return record


def _check_types(record: Record, types: dict[str, Any]) -> None:
    for key, kind in types.items():
        if not isinstance(record[key], kind):
            raise TypeError(f"{key} is {shown(record[key])}")


def _is_ours(folder: RunFolder) -> bool:
    """Whether args.yml has a flag that the zoo lacks. It is written after run.json."""
    with suppress(ConfigError):
        return "checkpoint_seconds" in read_settings_file(folder.params / "args.yml")
    return False


def read_settings_file(path: Path, keys: Iterable[str] = ()) -> Values:
    """A config.yml or args.yml. One that was cut short may still be YAML, so it must have `keys`."""
    if not path.exists():
        raise ConfigError(Problem(str(path), "is missing.", RESTORE))
    data = yaml_files.plain(yaml_files.load_file(path, stored=True))
    if not isinstance(data, dict):
        raise ConfigError(Problem(str(path), "does not hold settings.", RESTORE))
    if lost := [key for key in keys if key not in data]:
        raise ConfigError(Problem(str(path), f"lacks {', '.join(lost)}, which the run had.", RESTORE))
    return data


def read_zoo_files(folder: RunFolder, record: Record) -> tuple[Values, Values]:
    """The flags of args.yml, and the settings of config.yml."""
    flags = ("algo", "env", *(("gym_packages", "learner", "trained_agent") if record else ()))
    had = [key for key, value in record.get("config", {}).items() if value is not None and key[:1] != "-"]
    args = read_settings_file(folder.params / "args.yml", flags)
    return args, read_settings_file(folder.params / "config.yml", had)


def resumable_runs(config: RunConfig) -> list[tuple[RunFolder, Record]]:
    """The runs that `--resume` may mean, with their records, the newest first. None without that flag."""
    folders = RunFolder.all_of(config.log_folder, config.algo, config.env) if config.resume else []
    if config.exp_id is not None:  # As in the zoo's enjoy, 0 is the latest.
        folders = [one for one in folders if one.number == config.exp_id] if config.exp_id else folders[-1:]
    runs = [(folder, record) for folder in reversed(folders) if (record := read_record(folder))]
    if config.name and config.exp_id is None:
        # The seeds of one experiment share its name.
        return [
            run
            for run in runs
            if run[1].get("name") == config.name and (config.seed < 0 or config.seed == run[1]["seed"])
        ]
    return [run for run in runs if run[1]["seed"] == config.seed] or runs


def write_zoo_files(folder: RunFolder, config: RunConfig) -> None:
    typed = {key: _for_the_zoo(key, config) for key in sorted(config.settings) if config.get(key) is not None}
    write_text(folder.params / "config.yml", yaml_files.dump(typed))
    args = {field.name: getattr(config, field.name) for field in fields(config)}
    del args["settings"], args["cwd"], args["command"], args["live_env"]
    args["grid_point"] = as_json(config.grid_point)
    args |= {name: args[name].removeprefix(config.cwd + os.sep) for name in PATH_FLAGS}
    overrides = {key: typed.get(key) for key, item in config.settings.items() if item.where == "-params"}
    args |= {"env_kwargs": config.get("env_kwargs"), "n_timesteps": config.n_timesteps}
    args["hyperparams"] = overrides
    args = {key: list(value) if isinstance(value, tuple) else value for key, value in sorted(args.items())}
    write_text(folder.params / "args.yml", yaml_files.dump(args))
    write_text(folder.params / "command.txt", config.command)
    if objects := _objects(config):
        with replacing(folder.params / OBJECTS_FILE) as file:
            cloudpickle.dump(objects, file)


def _objects(config: RunConfig) -> Values:
    """Less the callbacks, which play has no use for, and which may hold files or a whole model."""
    objects = {}
    for key, setting in config.without("callback").settings.items():
        value = setting.value
        if yaml_files.is_plain(value) and config.hyperparams.get(key) is not None:
            value = _for_the_zoo(key, config)  # Text may spell an array, which config.yml has as a list.
        if not yaml_files.is_plain(value):
            objects[key] = value
    return objects


def _for_the_zoo(key: str, config: RunConfig) -> object:
    """A setting in the form that the zoo's enjoy takes: it converts less than we do."""
    value = config.hyperparams[key]
    if key in ("env_wrapper", "vec_env_wrapper"):
        return [{_name(part.target): part.kwargs} if part.kwargs else _name(part.target) for part in value]
    if key == "replay_buffer_class":
        return "HerReplayBuffer" if _name(value) == "stable_baselines3.HerReplayBuffer" else _name(value)
    if isinstance(value, int | float) or key in ("normalize", "env_kwargs"):
        return value == {} or value if key == "normalize" else value
    return config.settings[key].value


def _name(target: object) -> str:
    return target.path.replace(":", ".") if isinstance(target, Ref) else str(as_json(target))
