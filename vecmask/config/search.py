"""An entry's `search:` block: the settings that a study varies, and over what."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from vecmask.config.references import as_json
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import UnknownKey
from vecmask.config.value_types import FLAG, POSITIVE, REAL, InvalidValue
from vecmask.errors import Problem, did_you_mean, shown

KEEP, OTHERS = "keep", "others"
_RANGE_KEYS = ("low", "high", "log", "step")
_FORMS = f"Write a list of choices, {{low: 1e-5, high: 1e-3, log: true}}, or {KEEP}."
_OTHERS_FORM = f"`{OTHERS}: {KEEP}` searches only what is listed. Otherwise leave it out."
_BUFFER_KEYS = (
    "buffer_size",
    "n_steps",
    "optimize_memory_usage",
    "replay_buffer_class",
    "replay_buffer_kwargs",
)
_POLICY_KEYS = ("policy", "policy_kwargs", "use_sde")
SCORING_KEYS = (
    "objective",
    "metrics",
    "baselines",
    "eval_seed",
    "eval_options",
    "eval_episodes",
    "final_episodes",
    "eval_env_kwargs",
    "eval_opponent",
)


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool
    step: float | None
    is_integer: bool


@dataclass
class Search:
    """A parsed `search:` block. Settings go by their paths, such as `gamma` or `policy_kwargs.net_arch`.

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
    fixed = [*_POLICY_KEYS, "zero_policy", "normalize"]
    if config.algorithm.off_policy:
        has_buffer = Path(config.trained_agent).with_name("replay_buffer.pkl").exists()
        fixed += ["ent_coef", *_BUFFER_KEYS * has_buffer]  # A learnt coefficient is among the weights.
    return path.partition(".")[0] in fixed


def full_path(config: RunConfig, name: str) -> str:
    """`net_arch` stands for `policy_kwargs.net_arch`."""
    is_the_policys = name in config.algorithm.policy_parameters.split() and not config.algorithm.takes(name)
    return f"policy_kwargs.{name}" if is_the_policys else name


def read_search(config: RunConfig) -> Search:
    search, where = Search(), config.where("search")
    for name, written in config.get("search", {}).items():
        path = full_path(config, name)
        try:
            if name == OTHERS:
                if written != KEEP:
                    raise InvalidValue(_OTHERS_FORM)
                search.others = False
            elif written == KEEP:
                search.kept.add(path)
                search.problems += _first_problem(config, path, [None], UnknownKey)
            else:
                dimension = search.dimensions[path] = _dimension(config, path, written)
                ends = [dimension.low, dimension.high] if isinstance(dimension, Range) else dimension
                search.problems += _first_problem(config, path, ends)
        except InvalidValue as error:
            what = f"search: {name}: {shown(written)} cannot be searched."
            search.problems.append(Problem(where, what, str(error) or _FORMS))
    return search


def _dimension(config: RunConfig, path: str, written: object) -> Range | list:
    if path in ("n_timesteps", "search"):
        raise InvalidValue("Trials must be equally long to be compared. Remove it.")
    if path.partition(".")[0] in SCORING_KEYS:
        raise InvalidValue("Trials must be scored alike to be compared. Remove it.")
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
        is_integer = all(type(written.get(key, 1)) is int for key in ("low", "high", "step"))
    else:
        looks_integer = all(x.is_integer() for x in (low, high, step or 1.0))
        is_integer = looks_integer and any(_first_problem(config, path, [low + 0.5]))
    return Range(int(low), int(high), log, step, True) if is_integer else Range(low, high, log, step, False)


def _first_problem(config: RunConfig, path: str, values: list, counted: type = Problem) -> Iterator[Problem]:
    """The first problem, of the class `counted`, that the setting has with any of the values."""
    where = config.where("search")
    for value in values:
        for problem in config.with_paths({path: value}, "search").invalid_settings:
            if problem.where == "search" and isinstance(problem, counted):
                yield Problem(where, f"search: {problem.what}", problem.fix)
                return


def search_is_valid(config: RunConfig) -> Iterator[Problem]:
    yield from read_search(config).problems
