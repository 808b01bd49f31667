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
from vecmask.config.settings import RUN_TYPES, Setting
from vecmask.errors import Problem, shown

_OF_THE_ENV = {*RUN_TYPES, "imitate"} - {"n_timesteps", "normalize", "callback"}


def grid_problems(grid: Mapping[str, Any], settings: Mapping[str, Setting]) -> Iterator[Problem]:
    """:param settings: those that other flags have set"""
    for path, values in grid.items():
        key, _, inner = path.partition(".")
        if not isinstance(values, list | tuple | range) or not values:
            yield Problem(
                "--grid", f"{path}: {shown(values)} is not a list of values.", f"Write {path}:[A,B]."
            )
        elif len({str(flattened({path: value})) for value in values}) < len(values):
            fix = "Give each once. Functions go by their names, so no two can be lambdas."
            yield Problem("--grid", f"{path} has a value twice.", fix)
        elif key == "seed":
            yield Problem("--grid", "seed is not a setting.", "Use --seeds, which goes with --grid.")
        elif key in (*SCORING_KEYS, "search"):
            yield Problem(
                "--grid", f"{path} would score the runs differently.", "Remove it: they are ranked."
            )
        elif key in settings and (not inner or at_path(settings[key].value, inner) is not None):
            yield Problem("--grid", f"{path} is set by {settings[key].where} too.", "Keep one.")


def combinations(config: RunConfig, grid: Mapping[str, Any]) -> list[RunConfig]:
    """A config for each point of the grid. With no grid, that is the config itself."""
    paths = [full_path(config, name) if config.algo in ALGORITHMS else name for name in grid]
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
