"""What varies between the runs of one command: an entry's `search:` block for a study, and `--grid`.

Both name settings by their paths, such as `gamma` or `policy_kwargs.net_arch`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.declarations import Tag
from vecmask.config.differences import flattened
from vecmask.config.references import Values, as_json, at_path
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import keys_with, run_keys_without
from vecmask.config.value_types import FLAG, POSITIVE, REAL, InvalidValue
from vecmask.errors import Problem, did_you_mean, shown
from vecmask.redaction import HIDDEN

KEEP, OTHERS = "keep", "others"
_RANGE_KEYS = ("low", "high", "log", "step")
_FORMS = f"Write a list of choices, {{low: 1e-5, high: 1e-3, log: true}}, or {KEEP}."
_OTHERS_FORM = f"`{OTHERS}: {KEEP}` searches only what is listed. Otherwise leave it out."


@dataclass(frozen=True)
class Range:
    """The numbers that a study may draw for one setting."""

    low: float
    high: float
    log: bool
    step: float | None
    is_integer: bool


@dataclass
class Search:
    """A parsed `search:` block.

    :param dimensions: a `Range`, or a list of choices as JSON data
    :param kept: the settings that stay as the entry has them
    :param others: whether the rest of the algorithm's built-in space is searched too
    """

    dimensions: dict[str, Range | list] = field(default_factory=dict)
    kept: set[str] = field(default_factory=set)
    others: bool = True
    problems: list[Problem] = field(default_factory=list)


def is_fixed_by_model(config: RunConfig, path: str) -> bool:
    """With `-i` the policy, its statistics and any replay buffer are the saved ones."""
    if not config.trained_agent:
        return False
    fixed = list(keys_with(Tag.IN_MODEL))
    if config.algorithm.off_policy:
        fixed.append("ent_coef")  # A learnt coefficient is among the weights.
        if Path(config.trained_agent).with_name("replay_buffer.pkl").exists():
            fixed += keys_with(Tag.IN_BUFFER)
    return _key_of(path) in fixed


def full_path(config: RunConfig, name: str) -> str:
    """Return the path that a name stands for: `net_arch` is short for `policy_kwargs.net_arch`."""
    if name in config.algorithm.policy_parameters.split() and not config.algorithm.takes(name):
        return f"policy_kwargs.{name}"
    return name


def _key_of(path: str) -> str:
    return path.partition(".")[0]


def read_search(config: RunConfig) -> Search:
    search = Search()
    for name, written in config.params.search.items():
        path = full_path(config, name)
        try:
            if name == OTHERS:
                if written != KEEP:
                    raise InvalidValue(_OTHERS_FORM)
                search.others = False
            elif written == KEEP:
                search.kept.add(path)
                problems = _problems_with(config, path, [None])
                search.problems += [problem for problem in problems if problem.code == "unknown-setting"][:1]
            else:
                dimension = _dimension(config, path, written)
                search.dimensions[path] = dimension
                ends = [dimension.low, dimension.high] if isinstance(dimension, Range) else dimension
                search.problems += _problems_with(config, path, ends)[:1]
        except InvalidValue as error:
            what = f"search: {name}: {shown(written)} cannot be searched."
            fix = str(error) or _FORMS
            search.problems.append(Problem(config.where("search"), what, fix, code="not-searchable"))
    return search


def _dimension(config: RunConfig, path: str, written: object) -> Range | list:
    if path in ("n_timesteps", "search"):
        raise InvalidValue("Trials must be equally long to be compared. Remove it.")
    if _key_of(path) in keys_with(Tag.SCORES):
        raise InvalidValue("Trials must be scored alike to be compared. Remove it.")
    if isinstance(written, dict) and set(written) == {"choices"}:
        written = written["choices"]
    if isinstance(written, list | tuple) and written:
        return as_json(written)
    if not isinstance(written, dict):
        raise InvalidValue
    return _range(config, path, written)


def _range(config: RunConfig, path: str, written: Values) -> Range:
    for key in written:
        if key not in _RANGE_KEYS:
            raise InvalidValue(did_you_mean(key, _RANGE_KEYS))
    low, high = REAL.convert(written.get("low")), REAL.convert(written.get("high"))
    log = FLAG.convert(written.get("log", False))
    step = POSITIVE.convert(written["step"]) if "step" in written else None
    if low > high:
        raise InvalidValue("Its low is above its high.")
    if log and (low <= 0 or step):
        raise InvalidValue("A log range needs a low above 0, and takes no step.")
    if _key_of(path) in ("env_kwargs", "replay_buffer_kwargs") or path.count(".") > 1:
        # Nothing is known of these but how the numbers are written.
        is_integer = all(type(written.get(key, 1)) is int for key in ("low", "high", "step"))
    else:
        looks_integer = all(number.is_integer() for number in (low, high, step or 1.0))
        is_integer = looks_integer and bool(_problems_with(config, path, [low + 0.5]))
    if is_integer:
        return Range(int(low), int(high), log, step, is_integer=True)
    return Range(low, high, log, step, is_integer=False)


def _problems_with(config: RunConfig, path: str, values: list) -> list[Problem]:
    """Return the problems that a setting has with the first of these values that it does not take."""
    for value in values:
        problems = [
            replace(problem, where=config.where("search"), what=f"search: {problem.what}")
            for problem in config.with_paths({path: value}, "search").invalid_settings
            if problem.where == "search"
        ]
        if problems:
            return problems
    return []


def grid_problems(grid: Mapping[str, Any], config: RunConfig) -> Iterator[Problem]:
    """Yield what is wrong with `--grid`, given a config with the settings that other flags have set."""
    paths = _paths(config, grid)
    settings = config.settings
    for number, (path, values) in enumerate(zip(paths, grid.values(), strict=True)):
        key, _, inner = path.partition(".")
        if not isinstance(values, list | tuple | range) or not values:
            what = f"{path}: {shown(values)} is not a list of values."
            yield Problem("--grid", what, f"Write {path}:[A,B].", code="invalid-value")
        elif len({str(flattened({path: value})) for value in values}) < len(values):
            fix = "Give each once."
            if any(map(callable, values)):
                fix += " Functions go by their names, so no two can be lambdas."
            if HIDDEN in str(flattened({path: values})):
                fix += " Secrets are not compared: rename a key that is none."
            yield Problem("--grid", f"{path} has a value twice.", fix, code="given-twice")
        elif key == "seed":
            fix = "Use --seeds, which goes with --grid."
            yield Problem("--grid", "seed is not a setting.", fix, code="unknown-setting")
        elif key in keys_with(Tag.SCORES) or key == "search":
            what = f"{path} would score the runs differently."
            yield Problem("--grid", what, "Remove it: they are ranked.", code="not-searchable")
        elif key in settings and (not inner or at_path(settings[key].value, inner) is not None):
            what = f"{path} is set by {settings[key].where} too."
            yield Problem("--grid", what, "Keep one.", code="given-twice")
        elif path in paths[:number] or (inner and _is_in_a_value(grid.get(key), inner)):
            yield Problem("--grid", f"{path} is varied by two of the lists.", "Keep one.", code="given-twice")


def _is_in_a_value(values: object, path: str) -> bool:
    return isinstance(values, list | tuple) and any(at_path(value, path) is not None for value in values)


def _paths(config: RunConfig, grid: Mapping[str, Any]) -> list[str]:
    if config.algo not in ALGORITHMS:
        return list(grid)
    return [full_path(config, name) for name in grid]


def combinations(config: RunConfig, grid: Mapping[str, Any]) -> list[RunConfig]:
    """Return a config for each point of the grid. With no grid, that is the config itself."""
    paths = _paths(config, grid)
    configs = []
    for values in product(*grid.values()):
        point = dict(zip(paths, values, strict=True))
        # A policy decides which defaults the entry gets, so it cannot wait for it as a nested key must.
        whole_settings = {path: value for path, value in point.items() if "." not in path}
        configs.append(replace(config.with_values(whole_settings, "--grid"), grid_point=point))
    return configs


def env_of(point: Values) -> str:
    """Return the part of a point that may change the env. Runs that share it share probe and baselines."""
    keys = {*run_keys_without(Tag.TRAINING_ONLY, Tag.IN_MODEL), *keys_with(Tag.PROBED)}
    of_the_env = {path: value for path, value in point.items() if _key_of(path) in keys}
    return ", ".join(f"{path} {text}" for path, text in flattened(of_the_env).items())
