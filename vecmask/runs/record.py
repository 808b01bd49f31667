"""A run's metadata: our run.json, and the zoo's config.yml, args.yml and command.txt."""

import json
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import fields
from importlib import metadata
from pathlib import Path
from typing import Any

import cloudpickle

from vecmask import __version__
from vecmask.config import yaml_files
from vecmask.config.plan import Plan
from vecmask.config.references import Ref, as_json
from vecmask.config.run_config import RunConfig
from vecmask.errors import ConfigError, Problem, one_line, without_passwords
from vecmask.runs.files import replacing, write_text
from vecmask.runs.folder import RunFolder

Record = dict[str, Any]
"""The contents of run.json, or a part of them."""

FORMAT_VERSION = 1
AGENTS_FILE = "agents.pkl"
"""The spaces of a PettingZoo env's agents."""

OBJECTS_FILE = "config.pkl"
"""The settings of a .py config that YAML cannot hold, such as its own classes and functions."""

ACTIVITIES = ("env", "policy", "update", "evaluation", "saving")
"""What a run's time is split into."""

_PACKAGES = ("stable-baselines3", "sb3-contrib", "rl-zoo3", "gymnasium", "torch", "numpy")


def new_record(plan: Plan) -> Record:
    versions = {"vecmask": __version__, "python": platform.python_version()}
    return {
        "format_version": FORMAT_VERSION,
        "status": "running",
        "num_timesteps": 0,
        "seed": plan.config.seed,
        "plan": without_passwords(plan.as_json()),
        "config": identity(plan.config),
        "versions": versions | {name: metadata.version(name) for name in _PACKAGES},
    }


def identity(config: RunConfig) -> Record:
    """What must stay the same for a run to be the same run."""
    flags = {"--env": config.env, "--seed": config.seed, "--eval-env-kwargs": config.eval_env_kwargs}
    evaluation = {"--eval-freq": config.eval_freq, "--eval-episodes": config.eval_episodes}
    return without_passwords(as_json(config.without("search").hyperparams | flags | evaluation))


def write_record(folder: RunFolder, record: Record) -> None:
    write_text(folder.record, json.dumps(record, indent=2) + "\n")


def read_record(path: Path) -> Record | None:
    """A run.json. None if there is none, as in a run of the zoo's."""
    try:
        record = json.loads(path.read_bytes())
        is_newer = record["format_version"] > FORMAT_VERSION
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        what = f"cannot be read: {one_line(error)}."
        raise ConfigError(Problem(str(path), what, "Restore it, or move it out of the folder.")) from None
    if is_newer:
        version = record["format_version"]
        what = f"has format_version {version}, and this vecmask reads up to {FORMAT_VERSION}."
        raise ConfigError(Problem(str(path), what, "Upgrade vecmask."))
    return record


def resumable_runs(config: RunConfig) -> list[tuple[RunFolder, Record]]:
    """The runs that `--resume` may mean, with their records, the newest first. None without that flag."""
    runs = RunFolder.all_of(config.log_folder, config.algo, config.env) if config.resume else []
    return [(folder, record) for folder in reversed(runs) if (record := read_record(folder.record))]


def write_zoo_files(folder: RunFolder, config: RunConfig) -> None:
    typed = {key: _for_the_zoo(key, config) for key in sorted(config.settings) if config.get(key) is not None}
    write_text(folder.params / "config.yml", yaml_files.dump(typed))
    args = {field.name: getattr(config, field.name) for field in fields(config) if field.name != "settings"}
    overrides = {key: typed.get(key) for key, item in config.settings.items() if item.where == "-params"}
    args |= {"env_kwargs": config.get("env_kwargs"), "n_timesteps": config.n_timesteps}
    args["hyperparams"] = overrides
    args = {key: list(value) if isinstance(value, tuple) else value for key, value in sorted(args.items())}
    write_text(folder.params / "args.yml", yaml_files.dump(args))
    write_text(folder.params / "command.txt", command_line(without_passwords(sys.orig_argv)))
    values = {key: item.value for key, item in config.settings.items()}
    if objects := {key: value for key, value in values.items() if not yaml_files.is_plain(value)}:
        with replacing(folder.params / OBJECTS_FILE) as file:
            cloudpickle.dump(objects, file)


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


def command_line(words: Sequence[str]) -> str:
    """Quoted so that it can be pasted into this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
