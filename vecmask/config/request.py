"""What one command or one call asks for, and how the flags of `train` are read into that."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_origin

from pydantic import TypeAdapter, ValidationError

from vecmask.config.conversion import Written
from vecmask.config.flags import FIELDS, FLAGS, StudyConfig
from vecmask.config.references import Values
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import SETTINGS
from vecmask.config.variations import grid_problems
from vecmask.errors import Problem, did_you_mean, shown

_KEYWORDS: dict[str, Any] = {name: FIELDS[name].type for name, flag in FLAGS.items() if flag.is_keyword}
"""The type of each keyword of `vecmask.train`."""
_KEYWORDS["n_timesteps"] = Any  # It becomes a setting, and is checked as one.


@dataclass(frozen=True)
class Request:
    """What `vecmask train` or `vecmask.train` was asked for.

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
        """The seeds of a sweep. A grid draws none at random, so that `--resume` finds its runs."""
        return self.study.seeds or (max(self.config.seed, 0),)


@dataclass(frozen=True)
class ComparisonConfig:
    """What `vecmask evaluate` was asked for. What its flags leave open is as the first run has it.

    :param players: each a run's folder, a model's file, "random", a rule or a rule's import path
    :param settings: those of `-params`, which go over the entry of `conf_file`
    :param algo: that of the models outside runs, which is otherwise read from their files
    :param seed: names the set of instances, in the place of `eval_seed`
    :param search: the methods of search, each of which gives each player a row
    :param solutions: the file for each episode's actions, if they are wanted
    :param tournament: the players meet each other, and not the env's opponents
    :param cwd: the folder that relative paths start from
    """

    players: Sequence[str | Path | Callable[..., Any]]
    env: str | None = None
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    gym_packages: tuple[str, ...] = ()
    conf_file: str | None = None
    settings: Mapping[str, Written] = field(default_factory=dict)
    algo: str | None = None
    n_episodes: int | None = None
    seed: int | None = None
    search: Sequence[str] = ()
    search_seconds: float | None = None
    solutions: str | None = None
    tournament: bool = False
    n_envs: int | None = None
    vec_env: str = "auto"
    device: str = "cpu"
    verbose: int = 1
    cwd: str = field(default_factory=lambda: str(Path.cwd()))


def read_request(
    flags: Mapping[str, object], found: Iterable[Problem] = (), from_shell: bool = False, **known: Any
) -> Request:
    """Return the request that these flags make. A flag that is None was not given.

    :param found: problems that the caller has already met
    :param known: fields of the `RunConfig` that are no flags
    """
    given, problems = _valid_flags(flags)
    given["eval_env_kwargs"] = dict(given.get("eval_env_kwargs", {})) or None
    if given.get("optimize_hyperparameters") and not given.get("study_name"):
        given["study_name"] = given.pop("name", None)
    for name in ("seeds", "grid"):
        if not from_shell and name in given and not given[name]:
            fix = "Give some, or leave it out for a single run."
            problems.append(Problem(name, "is empty.", fix, code="missing-value"))

    config = RunConfig(
        **_fields_for(RunConfig, given),
        **known,
        settings=_settings_in(given),
        left_open=tuple(name for name, flag in FLAGS.items() if flag.may_be_left_open and name not in given),
        cwd=str(Path.cwd()),
    )

    grid = {path: _as_list(values) for path, values in given.pop("grid", {}).items()}
    problems_of_grid = list(grid_problems(grid, config))
    if not problems_of_grid:
        given["grid"] = grid
    return Request(
        config,
        StudyConfig(**_fields_for(StudyConfig, given)),
        (*found, *problems, *problems_of_grid),
        from_shell=from_shell,
        **_fields_for(Request, given),
    )


def _valid_flags(flags: Mapping[str, object]) -> tuple[Values, list[Problem]]:
    """Return the flags that exist and have a value of their type, and a problem for each of the others."""
    values: Values = {}
    problems = []
    for name, value in flags.items():
        if value is None:
            continue
        if name not in _KEYWORDS:
            fix = did_you_mean(name, _KEYWORDS, "The keywords are the flags of `vecmask train --help`.")
            if name in SETTINGS:
                fix = f"It is a setting: params={{{name!r}: ...}}."
            problems.append(Problem(name, "is not a flag.", fix, code="unknown-flag"))
            continue
        try:
            values[name] = _converted(value, _KEYWORDS[name])
        except ValidationError as error:
            fix = f"{error.errors()[0]['msg'].replace('Input', 'It')}."
            problems.append(Problem(name, f"{shown(value)} has the wrong type.", fix, code="invalid-value"))
    return values, problems


def _converted(value: object, annotation: Any) -> object:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if get_origin(annotation) is tuple and isinstance(value, str | int):
        value = (value,)
    if type(value) is annotation:
        return value
    return TypeAdapter(annotation).validate_python(value)


def _settings_in(given: Values) -> dict[str, Written]:
    settings = {key: Written(value, "-params") for key, value in given.get("params", {}).items()}
    if given.get("env_kwargs"):
        settings["env_kwargs"] = Written(dict(given["env_kwargs"]), "--env-kwargs")
    if given.get("n_timesteps", -1) != -1:
        settings["n_timesteps"] = Written(given["n_timesteps"], "-n")
    return settings


def _fields_for(cls: Any, given: Values) -> Values:
    return {member.name: given[member.name] for member in fields(cls) if member.name in given}


def _as_list(values: Any) -> Any:
    """Return an array, such as one from `np.logspace`, as a list."""
    if hasattr(values, "tolist"):
        return values.tolist()
    return values
