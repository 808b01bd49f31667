"""Read the flags of `train`, from the command line or from Python, into configs."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, get_origin

from pydantic import TypeAdapter, ValidationError

from vecmask.config.grid import grid_problems
from vecmask.config.references import Values
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import SETTING_TYPES, Written
from vecmask.config.study_config import StudyConfig
from vecmask.errors import Problem, did_you_mean, shown

_NOT_FLAGS = (
    "settings entry slots_per_env first_rank is_trial keeps_boxes left_open cwd command live_env grid_point"
)
_FIELDS = {
    field.name: field
    for field in (*fields(RunConfig), *fields(StudyConfig))
    if field.name not in _NOT_FLAGS.split()
}
_TYPES: dict[str, Any] = {
    **{name: field.type for name, field in _FIELDS.items()},
    **dict.fromkeys(("params", "env_kwargs"), Mapping[str, Any]),
    **dict.fromkeys(("dry_run", "strict", "progress"), bool),
    "n_timesteps": Any,  # A setting, and checked as one.
}


@dataclass(frozen=True)
class Request:
    """What one command or one call asks for.

    :param problems: what could not be read of it
    :param from_shell: advice is then worded as commands, and a second signal ends the process
    """

    config: RunConfig
    study: StudyConfig
    problems: tuple[Problem, ...] = ()
    dry_run: bool = False
    strict: bool = False
    progress: bool = False
    from_shell: bool = False

    @property
    def seeds(self) -> tuple[int, ...]:
        """A sweep's. A grid draws none at random, so that `--resume` finds its runs."""
        return self.study.seeds or (max(self.config.seed, 0),)


def read_request(
    flags: Mapping[str, object], found: Iterable[Problem] = (), from_shell: bool = False, **known: Any
) -> Request:
    """A flag that is None was not given.

    :param found: problems that the caller has already met
    :param known: fields of the `RunConfig` that are no flags
    """
    given, problems = _checked({name: value for name, value in flags.items() if value is not None})
    settings = {key: Written(value, "-params") for key, value in given.get("params", {}).items()}
    if given.get("env_kwargs"):
        settings["env_kwargs"] = Written(dict(given["env_kwargs"]), "--env-kwargs")
    if given.get("n_timesteps", -1) != -1:
        settings["n_timesteps"] = Written(given["n_timesteps"], "-n")
    given["eval_env_kwargs"] = dict(given.get("eval_env_kwargs", {})) or None
    if given.get("optimize_hyperparameters") and not given.get("study_name"):
        given["study_name"] = given.pop("name", None)
    for name in ("seeds", "grid"):
        if not (from_shell or given.get(name, True)):
            problems.append(Problem(name, "is empty.", "Give some, or leave it out for a single run."))

    def part(cls: Any) -> Values:
        return {field.name: given[field.name] for field in fields(cls) if field.name in given}

    left_open = tuple(name for name in ("eval_episodes", "n_eval_envs") if name not in given)
    config = RunConfig(
        **part(RunConfig), **known, settings=settings, left_open=left_open, cwd=str(Path.cwd())
    )
    grid = {path: _as_list(values) for path, values in given.pop("grid", {}).items()}
    if unusable := list(grid_problems(grid, config)):
        problems += unusable
    elif grid:
        given["grid"] = grid
    study = StudyConfig(**part(StudyConfig))
    return Request(config, study, (*found, *problems), from_shell=from_shell, **part(Request))


def _as_list(values: Any) -> Any:
    """Such as those of `np.logspace`."""
    return values.tolist() if hasattr(values, "tolist") else values


def _checked(flags: Mapping[str, object]) -> tuple[Values, list[Problem]]:
    """Those that are flags and have a value of their type, converted to it."""
    values, problems = {}, []
    for name, value in flags.items():
        if name not in _TYPES:
            fix = f"It is a setting: params={{{name!r}: ...}}." if name in SETTING_TYPES else ""
            fix = fix or did_you_mean(name, _TYPES, "The keywords are the flags of `vecmask train --help`.")
            problems.append(Problem(name, "is not a flag.", fix))
            continue
        try:
            values[name] = _converted(value, _TYPES[name])
        except ValidationError as error:
            fix = f"{error.errors()[0]['msg'].replace('Input', 'It')}."
            problems.append(Problem(name, f"{shown(value)} has the wrong type.", fix))
    return values, problems


def _converted(value: object, annotation: Any) -> object:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if get_origin(annotation) is tuple and isinstance(value, str | int):
        value = (value,)
    return value if type(value) is annotation else TypeAdapter(annotation).validate_python(value)
