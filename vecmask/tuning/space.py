"""Draw one trial's settings: from the entry's `search:` block, and from the zoo's space for the rest."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from optuna.trial import BaseTrial, FixedTrial, FrozenTrial

from vecmask.config.declarations import Tag
from vecmask.config.expressions import as_text
from vecmask.config.references import Values
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import keys_with, types_for
from vecmask.config.variations import Range, is_fixed_by_model, read_search

# The zoo's parameters that are not named after the setting that they decide.
_SETTING_OF = {
    "subsample_steps": "gradient_steps",
    "top_frac_size": "n_top",
    **{name: f"policy_kwargs.{name}" for name in ("net_arch", "activation_fn", "n_quantiles")},
    **{name: f"replay_buffer_kwargs.{name}" for name in ("n_sampled_goal", "goal_selection_strategy")},
}
# The settings that the zoo works out from another.
_WORKED_OUT = {"train_freq": "gradient_steps", "n_delta": "n_top"}


def pinned(config: RunConfig) -> set[str]:
    """Return the paths of the settings that the command line has set, which a study does not vary."""
    keys = [key for key, setting in config.settings.items() if setting.where.startswith("-")]
    return {path for path, _ in _by_path({key: config.hyperparams[key] for key in keys})}


def sample(trial: BaseTrial, config: RunConfig) -> Values:
    """Draw a trial's settings, by their paths and as JSON data."""
    search = read_search(config)
    given = pinned(config)
    drawn = {
        path: _draw(trial, path, dimension)
        for path, dimension in search.dimensions.items()
        if path not in given
    }
    if not search.others:
        return drawn
    excluded = given | search.kept | set(drawn)
    if config.with_paths(drawn, "search").group_size:
        excluded |= set(keys_with(Tag.FOR_CRITIC))
    return _from_the_zoo(_FilteredTrial(trial, config.with_paths(drawn, "search"), excluded)) | drawn


def settings_of(trial: FrozenTrial, config: RunConfig) -> Values:
    """Return what a stored trial ran with. One that the zoo ran has only its parameters."""
    if "settings" in trial.user_attrs:
        drawn = trial.user_attrs["settings"].items()
        return {path: value for path, value in drawn if not is_fixed_by_model(config, path)}
    return _from_the_zoo(_FilteredTrial(FixedTrial(trial.params), config, set(), set(trial.params)))


def _draw(trial: BaseTrial, path: str, dimension: Range | list) -> object:
    if isinstance(dimension, list):
        # Optuna stores only numbers and text.
        labels = [json.dumps(value) if isinstance(value, list | dict) else value for value in dimension]
        return dimension[labels.index(trial.suggest_categorical(path, labels))]
    low, high = dimension.low, dimension.high
    if dimension.is_integer:
        return trial.suggest_int(path, int(low), int(high), log=dimension.log, step=int(dimension.step or 1))
    return trial.suggest_float(path, low, high, log=dimension.log, step=dimension.step)


@dataclass
class _FilteredTrial:
    """Stands in for the trial in the zoo's sampler, and keeps the `excluded` paths out of the study.

    :param only: the names of the parameters to pass on, if not all
    """

    trial: BaseTrial
    config: RunConfig
    excluded: set[str]
    only: set[str] | None = None
    drawn: Values = field(default_factory=dict)

    def _is_searched(self, name: str) -> bool:
        path = _setting_of(name)
        return (
            path not in self.excluded
            and path.partition(".")[0] in types_for(self.config.algorithm)
            and not is_fixed_by_model(self.config, path)
            and (self.only is None or name in self.only)
        )

    def _suggest(self, method: str, name: str, default: object, *args: object, **kwargs: object) -> object:
        path = _setting_of(name)
        if self._is_searched(name):
            self.drawn[path] = getattr(self.trial, method)(name, *args, **kwargs)
            return self.drawn[path]
        # Its own result is dropped, but other settings may be worked out from it.
        actual = dict(_by_path(self.config.hyperparams)).get(path)
        if type(actual) is not int or method != "suggest_int":
            return default
        if name.endswith("_pow"):
            return math.log2(actual)
        if path.endswith(name):
            return actual
        return default

    def suggest_int(self, name: str, low: int, high: int, **kwargs: object) -> object:
        return self._suggest("suggest_int", name, low, low, high, **kwargs)

    def suggest_float(self, name: str, low: float, high: float, **kwargs: object) -> object:
        return self._suggest("suggest_float", name, low, low, high, **kwargs)

    def suggest_categorical(self, name: str, choices: Sequence[object]) -> object:
        return self._suggest("suggest_categorical", name, choices[0], choices)

    def set_user_attr(self, key: str, value: object) -> None:
        """Store nothing: the trial's `settings` attribute has all of these."""


def _from_the_zoo(trial: _FilteredTrial) -> Values:
    """Run the zoo's sampler, and return the settings that it has drawn or worked out from those."""
    # Imported late: it is slow to load, and neither a sweep nor a study with `others: keep` needs it.
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER

    config = trial.config
    sampler: Any = HYPERPARAMS_SAMPLER[config.algorithm.search_space or config.algo]
    sampled = sampler(trial, 1, config.n_envs, {"using_her_replay_buffer": config.uses_her, "her_kwargs": {}})
    wanted = set(trial.drawn)
    for cause, effect in _WORKED_OUT.items():
        if cause in trial.drawn and effect not in trial.excluded:
            wanted.add(effect)
    # The zoo makes an object of the noise. Here it stays the two settings that a YAML file would have.
    values = trial.drawn | {path: value for path, value in _by_path(sampled) if path in wanted}
    return {path: as_text(value) if isinstance(value, type) else value for path, value in values.items()}


def _setting_of(parameter: str) -> str:
    return _SETTING_OF.get(parameter, parameter.removesuffix("_pow").removeprefix("one_minus_"))


def _by_path(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each setting with its path. Each argument in a `*_kwargs` is a setting by itself."""
    for key, value in values.items():
        if isinstance(value, dict) and key.endswith("_kwargs"):
            yield from ((f"{key}.{inner}", item) for inner, item in value.items())
        else:
            yield key, value
