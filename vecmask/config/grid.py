"""`--grid`: lists of values by setting, and their combinations."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.differences import flattened
from vecmask.config.references import Values, at_path
from vecmask.config.run_config import RunConfig
from vecmask.config.search import SCORING_KEYS, full_path
from vecmask.config.settings import RUN_TYPES
from vecmask.errors import Problem, shown
from vecmask.redaction import HIDDEN

_OF_THE_ENV = {*RUN_TYPES, "imitate"} - {"n_timesteps", "normalize", "callback"}


def grid_problems(grid: Mapping[str, Any], config: RunConfig) -> Iterator[Problem]:
    """:param config: with the settings that other flags have set"""
    paths, settings = _paths(config, grid), config.settings
    for number, (path, values) in enumerate(zip(paths, grid.values(), strict=True)):
        key, _, inner = path.partition(".")
        if not isinstance(values, list | tuple | range) or not values:
            yield Problem(
                "--grid", f"{path}: {shown(values)} is not a list of values.", f"Write {path}:[A,B]."
            )
        elif len({str(flattened({path: value})) for value in values}) < len(values):
            why = " Functions go by their names, so no two can be lambdas." * any(map(callable, values))
            if HIDDEN in str(flattened({path: values})):
                why += " Secrets are not compared: rename a key that is none."
            yield Problem("--grid", f"{path} has a value twice.", f"Give each once.{why}")
        elif key == "seed":
            yield Problem("--grid", "seed is not a setting.", "Use --seeds, which goes with --grid.")
        elif key in (*SCORING_KEYS, "search"):
            yield Problem(
                "--grid", f"{path} would score the runs differently.", "Remove it: they are ranked."
            )
        elif key in settings and (not inner or at_path(settings[key].value, inner) is not None):
            yield Problem("--grid", f"{path} is set by {settings[key].where} too.", "Keep one.")
        elif path in paths[:number] or (inner and _is_in_a_value(grid.get(key), inner)):
            yield Problem("--grid", f"{path} is varied by two of the lists.", "Keep one.")


def _is_in_a_value(values: object, path: str) -> bool:
    return isinstance(values, list | tuple) and any(at_path(one, path) is not None for one in values)


def _paths(config: RunConfig, grid: Mapping[str, Any]) -> list[str]:
    return [full_path(config, name) if config.algo in ALGORITHMS else name for name in grid]


def combinations(config: RunConfig, grid: Mapping[str, Any]) -> list[RunConfig]:
    """A config for each point of the grid. With no grid, that is the config itself."""
    paths = _paths(config, grid)
    points = (dict(zip(paths, values, strict=True)) for values in product(*grid.values()))
    # A policy decides which defaults the entry gets, so it cannot wait for the entry as a nested key must.
    return [
        replace(
            config.with_values({k: v for k, v in point.items() if "." not in k}, "--grid"), grid_point=point
        )
        for point in points
    ]


def env_of(point: Values) -> str:
    """The part of a point that may change the env. Runs that share it share the probe and the baselines."""
    own = {path: one for path, one in point.items() if path.partition(".")[0] in _OF_THE_ENV}
    return ", ".join(f"{path} {text}" for path, text in flattened(own).items())
