"""Draw one trial's settings: from the entry's `search:` block, and from the zoo's space for the rest."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import optuna
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER

from vecmask.config.expressions import as_text
from vecmask.config.run_config import RunConfig
from vecmask.config.search import Range, read_search
from vecmask.config.settings import types_for

# The zoo's parameters that are not named after the setting that they decide.
_DECIDES = {
    "subsample_steps": "gradient_steps",
    "top_frac_size": "n_top",
    **{name: f"policy_kwargs.{name}" for name in ("net_arch", "activation_fn", "n_quantiles")},
    **{name: f"replay_buffer_kwargs.{name}" for name in ("n_sampled_goal", "goal_selection_strategy")},
}


def _setting_of(parameter: str) -> str:
    return _DECIDES.get(parameter, parameter.removesuffix("_pow").removeprefix("one_minus_"))


def _by_path(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and key.endswith("_kwargs"):
            yield from ((f"{key}.{inner}", item) for inner, item in value.items())
        else:
            yield key, value


def pinned(config: RunConfig) -> set[str]:
    """What the command line has set."""
    keys = [key for key, setting in config.settings.items() if setting.where.startswith("-")]
    return {path for path, _ in _by_path({key: config.hyperparams[key] for key in keys})}


def sample(trial: Any, config: RunConfig) -> dict[str, Any]:
    """The settings by their paths, as JSON data."""
    search, fixed = read_search(config), pinned(config)
    drawn = {path: _draw(trial, path, part) for path, part in search.dimensions.items() if path not in fixed}
    if not search.others:
        return drawn
    closed = fixed | search.kept | set(drawn)
    return _from_the_zoo(_Narrowed(trial, config.with_paths(drawn, "search"), closed)) | drawn


def settings_of(trial: optuna.trial.FrozenTrial, config: RunConfig) -> dict[str, Any]:
    """What a stored trial ran with. One that the zoo ran has only its parameters."""
    if "settings" in trial.user_attrs:
        return trial.user_attrs["settings"]
    replay = _Narrowed(optuna.trial.FixedTrial(trial.params), config, set())
    replay.only = set(trial.params)
    return _from_the_zoo(replay)


def _draw(trial: Any, path: str, dimension: Range | list[Any]) -> Any:
    if isinstance(dimension, list):
        # Optuna stores only numbers and text.
        labels = [json.dumps(value) if isinstance(value, list | dict) else value for value in dimension]
        return dimension[labels.index(trial.suggest_categorical(path, labels))]
    if dimension.whole:
        return trial.suggest_int(
            path, dimension.low, dimension.high, log=dimension.log, step=int(dimension.step or 1)
        )
    return trial.suggest_float(path, dimension.low, dimension.high, log=dimension.log, step=dimension.step)


class _Narrowed:
    """Stands in for the trial in the zoo's sampler, and keeps closed settings out of the study."""

    def __init__(self, trial: Any, config: RunConfig, closed: set[str]) -> None:
        self.trial, self.config, self.closed = trial, config, closed
        self.only: set[str] | None = None
        self.drawn: dict[str, Any] = {}

    def _suggest(self, method: str, name: str, anything: Any, *args: Any, **kwargs: Any) -> Any:
        path = _setting_of(name)
        is_open = path not in self.closed and path.partition(".")[0] in types_for(self.config.algorithm)
        if is_open and (self.only is None or name in self.only):
            self.drawn[path] = getattr(self.trial, method)(name, *args, **kwargs)
            return self.drawn[path]
        # Its own result is dropped, but other settings may be worked out from it.
        actual = dict(_by_path(self.config.hyperparams)).get(path)
        if type(actual) is not int or method != "suggest_int":
            return anything
        return math.log2(actual) if name.endswith("_pow") else actual if path.endswith(name) else anything

    def suggest_int(self, name: str, low: int, high: int, **kwargs: Any) -> Any:
        return self._suggest("suggest_int", name, low, low, high, **kwargs)

    def suggest_float(self, name: str, low: float, high: float, **kwargs: Any) -> Any:
        return self._suggest("suggest_float", name, low, low, high, **kwargs)

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        return self._suggest("suggest_categorical", name, choices[0], choices)

    def set_user_attr(self, key: str, value: Any) -> None:
        """The trial's `settings` attribute has all of these."""


def _from_the_zoo(trial: _Narrowed) -> dict[str, Any]:
    config, drawn = trial.config, trial.drawn
    sampler: Any = HYPERPARAMS_SAMPLER[config.algorithm.search_space or config.algo]
    found = sampler(trial, 1, config.n_envs, {"using_her_replay_buffer": config.uses_her, "her_kwargs": {}})
    wanted = set(drawn) | ({"gradient_steps"} - trial.closed if "train_freq" in drawn else set())
    wanted |= {"n_top"} - trial.closed if "n_delta" in drawn else set()
    # The zoo makes an object of the noise. Here it stays the two settings that a YAML file would have.
    values = drawn | {path: value for path, value in _by_path(found) if path in wanted}
    return {path: as_text(value) if isinstance(value, type) else value for path, value in values.items()}
