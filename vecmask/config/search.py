"""An entry's `search:` block: the settings that a study varies, and over what."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from vecmask.config.references import as_json
from vecmask.config.run_config import RunConfig
from vecmask.config.value_types import FLAG, POSITIVE, REAL, InvalidValue
from vecmask.errors import Problem, did_you_mean, shown

KEEP, OTHERS = "keep", "others"
_RANGE_KEYS = ("low", "high", "log", "step")
_FORMS = f"Write a list of choices, {{low: 1e-5, high: 1e-3, log: true}}, or {KEEP}."


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool
    step: float | None
    whole: bool


@dataclass
class Search:
    """Settings go by their paths, such as `gamma` or `policy_kwargs.net_arch`.

    :param dimensions: a `Range`, or a list of choices as JSON data
    :param kept: the settings that stay as the entry has them
    :param others: whether the rest of the algorithm's built-in space is searched too
    """

    dimensions: dict[str, Range | list[Any]] = field(default_factory=dict)
    kept: set[str] = field(default_factory=set)
    others: bool = True
    problems: list[Problem] = field(default_factory=list)


def read_search(config: RunConfig) -> Search:
    search, where = Search(), config.where("search")
    for name, written in config.get("search", {}).items():
        path = f"policy_kwargs.{name}" if name in config.algorithm.policy_parameters.split() else name
        path = name if config.algorithm.takes(name) else path
        try:
            if name == OTHERS:
                if written != KEEP:
                    raise InvalidValue(
                        f"`{OTHERS}: {KEEP}` searches only what is listed. Otherwise leave it out."
                    )
                search.others = False
            elif written == KEEP:
                search.kept.add(path)
                search.problems += _unfit(config, path, [None], unknown_only=True)
            else:
                dimension = search.dimensions[path] = _dimension(config, path, written)
                ends = [dimension.low, dimension.high] if isinstance(dimension, Range) else dimension
                search.problems += _unfit(config, path, ends)
        except InvalidValue as unfit:
            what = f"search: {name}: {shown(written)} cannot be searched."
            search.problems.append(Problem(where, what, str(unfit) or _FORMS))
    return search


def _dimension(config: RunConfig, path: str, written: Any) -> Range | list[Any]:
    if path in ("n_timesteps", "search"):
        raise InvalidValue("Trials must be equally long to be compared. Remove it.")
    if isinstance(written, dict) and set(written) == {"choices"}:
        written = written["choices"]
    if isinstance(written, list | tuple) and written:
        return as_json(written)
    if not isinstance(written, dict):
        raise InvalidValue
    if unknown := [key for key in written if key not in _RANGE_KEYS]:
        raise InvalidValue(did_you_mean(unknown[0], _RANGE_KEYS))
    low, high = REAL.convert(written.get("low")), REAL.convert(written.get("high"))
    log = FLAG.convert(written.get("log", False))
    step = POSITIVE.convert(written["step"]) if "step" in written else None
    if low > high:
        raise InvalidValue("Its low is above its high.")
    if log and (low <= 0 or step):
        raise InvalidValue("A log range needs a low above 0, and takes no step.")
    if path.partition(".")[0] in ("env_kwargs", "replay_buffer_kwargs") or path.count(".") > 1:
        # Nothing is known of these but how the numbers are written.
        whole = all(type(written.get(key, 1)) is int for key in ("low", "high", "step"))
    else:
        looks_whole = all(x.is_integer() for x in (low, high, step or 1.0))
        whole = looks_whole and any(_unfit(config, path, [low + 0.5]))
    return Range(int(low), int(high), log, step, True) if whole else Range(low, high, log, step, False)


def _unfit(config: RunConfig, path: str, values: list[Any], unknown_only: bool = False) -> Iterator[Problem]:
    """The first of the values that the setting would not take."""
    where = config.where("search")
    for value in values:
        for problem in config.with_paths({path: value}, "search").invalid_settings:
            is_unknown = " is not a parameter " in problem.what or " is not a key " in problem.what
            if problem.where == "search" and (is_unknown or not unknown_only):
                yield Problem(where, f"search: {problem.what}", problem.fix)
                return


def search_is_sound(config: RunConfig) -> Iterator[Problem]:
    yield from read_search(config).problems
