"""The flags and settings of one run, before preflight has made a Plan of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from vecmask.config.algorithms import ALGORITHMS, Algorithm
from vecmask.config.conversion import Written, read_settings
from vecmask.config.flags import PATH_FLAGS, RunFlags
from vecmask.config.policies import PolicyRow, policy_row
from vecmask.config.references import LiveEnv, Values, as_json
from vecmask.config.settings import PAST, RANDOM, SELF, Opponents, Params
from vecmask.errors import Problem, shown

FROM_TRAINED_AGENT = "-i"
"""The place of a setting that the model of `-i` has decided."""
REWARD = "reward"


class Objective(NamedTuple):
    """The measure by which models, trials and runs are ranked: the reward, or one of the metrics."""

    direction: str = "max"
    measure: str = REWARD

    @property
    def sign(self) -> int:
        """Times this, a better value is a larger one."""
        return 1 if self.direction == "max" else -1

    def __str__(self) -> str:
        return f"{self.direction} {self.measure}"


@dataclass(frozen=True)
class RunConfig(RunFlags):
    """The command line's flags, and the settings of the env's entry.

    The settings come in three forms. `settings` has them as they were written, each with its place.
    `hyperparams` has the valid ones, converted. `params` reads each as a typed attribute, with its default.

    :param entry: the file and the name of the entry. Until preflight has looked it up it is None, and
        `settings` holds only what flags have set.
    :param grid_point: this run's values of `--grid`, by path. They go into `settings` along with the entry's.
    :param first_rank: the lowest of its envs' ranks, which go on for `n_training_envs + n_eval_envs`
    :param is_trial: it is one of a study's trials, which need a final score and can do without any other
    :param gives_verdict: it is such a trial, with as many episodes for that score as any run has
    :param keeps_boxes: adapt neither EnvPool's integer Box actions nor a Box of shape (), since the run's
        model was made for them as they are
    :param left_open: the flags that were not given, and that the entry and the Plan therefore choose
    :param cwd: the folder that relative paths start from. The user's code may change the process's own at
        any time.
    :param command: the command line or the call, for the record
    """

    settings: Mapping[str, Written] = field(default_factory=dict)
    entry: str | None = None
    grid_point: Values = field(default_factory=dict)
    live_env: LiveEnv | None = None
    first_rank: int = 0
    is_trial: bool = False
    gives_verdict: bool = False
    keeps_boxes: bool = False
    left_open: tuple[str, ...] = ()
    cwd: str = ""
    command: str = ""

    def with_absolute_paths(self) -> "RunConfig":
        cwd = self.cwd or str(Path.cwd())
        typed = {name: getattr(self, name) for name in PATH_FLAGS} | {"log_folder": self.log_folder or "."}
        paths: Values = {name: str(Path(cwd, path)) for name, path in typed.items() if path}
        return replace(self, cwd=cwd, **paths)

    def locate(self, name: str) -> str:
        """Return what now finds the file of a name that is recorded as typed, and may be a relative path."""
        path = Path(self.cwd, name)
        if path.exists() and path != Path(name).absolute():
            return str(path)
        return name

    @property
    def names_a_run(self) -> bool:
        """`--resume` then means that very run, whether it has finished or not."""
        return bool(self.name) or self.exp_id is not None

    @property
    def algorithm(self) -> Algorithm:
        return ALGORITHMS[self.algo]

    @property
    def skips_invalid_rows(self) -> bool:
        return self.learner != "stock" and self.algorithm.skips_invalid_rows

    @property
    def learner_name(self) -> str:
        if self.learner == "stock" and self.algorithm.ours:
            return "--learner stock"
        return self.algo

    @cached_property
    def _read(self) -> tuple[Values, list[Problem]]:
        return read_settings(self.settings, ALGORITHMS.get(self.algo))

    @property
    def hyperparams(self) -> Values:
        """The valid settings, converted."""
        return self._read[0]

    @property
    def invalid_settings(self) -> list[Problem]:
        return self._read[1]

    @cached_property
    def params(self) -> Params:
        """The settings as typed attributes. One that is not given, or not valid, reads as its default."""
        algorithm = ALGORITHMS.get(self.algo)
        return Params(self.hyperparams, algorithm.defaults if algorithm else {})

    @property
    def normalize_kwargs(self) -> Values | None:
        """The arguments of `VecNormalize`, or None if `normalize` is off. An empty mapping is on."""
        normalize = self.params.normalize
        if isinstance(normalize, dict):
            return dict(normalize)
        return {} if normalize else None

    @property
    def normalizes(self) -> bool:
        return self.normalize_kwargs is not None

    @property
    def n_envs(self) -> int:
        return self.params.n_envs

    @property
    def n_training_envs(self) -> int:
        """Beside the envs that play its candidates, ARS has one of its own."""
        if self.algorithm.population and self.n_envs > 1:
            return self.n_envs + 1
        return self.n_envs

    @property
    def group_size(self) -> int | None:
        """None with a critic, and until preflight has settled `auto`."""
        size = self.params.group_size
        return size if isinstance(size, int) else None

    @property
    def objective(self) -> Objective:
        return Objective(*self.params.objective.split(" ", 1))

    @property
    def metrics(self) -> tuple[str, ...]:
        """The objective's measure is one, whether it is listed or not. So is each learning team's return."""
        names = dict.fromkeys([*self.learning_teams, *self.params.metrics, self.objective.measure])
        return tuple(name for name in names if name != REWARD)

    @property
    def named_baselines(self) -> dict[str, Any]:
        """Each baseline by its name. Two lambdas have the same, so the later one gets its number too."""
        named: dict[str, Any] = {}
        for number, player in enumerate(self.params.baselines, 1):
            name = str(as_json(player))
            if name in named:
                name = f"{name} ({number})"
            named[name] = player
        return named

    def env_kwargs(self, evaluating: bool = False) -> Mapping[str, Any]:
        """Return the env's arguments.

        For an evaluation, the key `eval_env_kwargs` changes some. As in the zoo, the flag replaces them all.
        """
        if not evaluating:
            return dict(self.params.env_kwargs)
        return self.eval_env_kwargs or self.params.env_kwargs | self.params.eval_env_kwargs

    def evaluating_with(self, env_kwargs: Mapping[str, Any]) -> "RunConfig":
        """Return a copy whose evaluation envs have these arguments over their own."""
        return replace(self, eval_env_kwargs={**self.env_kwargs(evaluating=True), **env_kwargs})

    @property
    def learning_teams(self) -> tuple[str, ...]:
        """Those that no fixed player has taken."""
        teams = tuple(self.params.teams)
        if not isinstance(self.params.opponent, dict):
            return teams
        return tuple(team for team in teams if {SELF, PAST} & set(self._opponents_in(team, evaluating=False)))

    @property
    def has_a_policy_for_each_team(self) -> bool:
        return len(self.learning_teams) > 1 and not self.params.shared_policy

    def opponents_by_team(self, evaluating: bool = False) -> dict[str | None, tuple[str, ...]]:
        """Return who may take each team's other seats. With no teams, all the seats are under None."""
        teams: list[str | None] = [*self.params.teams]
        if evaluating and len(self.learning_teams) == 1:  # It is the one that is scored.
            teams.remove(self.learning_teams[0])
        if not self.params.teams:
            teams = [None]
        return {team: self._opponents_in(team, evaluating) for team in teams}

    def _opponents_in(self, team: str | None, evaluating: bool) -> tuple[str, ...]:
        """An evaluation meets only those that stay the same throughout a run, unless it is told otherwise."""
        training = _of_team(self.params.opponent, team) or (SELF,)
        if not evaluating:
            return training
        stationary = tuple(opponent for opponent in training if opponent not in (SELF, PAST))
        return _of_team(self.params.eval_opponent, team) or stationary or (RANDOM,)

    def opponents(self, evaluating: bool = False) -> tuple[str, ...]:
        """Return all the opponents, of whichever team."""
        return names_in(self.opponents_by_team(evaluating))

    @property
    def n_timesteps(self) -> int:
        return self.params.n_timesteps

    @property
    def policy_row(self) -> PolicyRow:
        """What the policy states of itself. A class of the user's is imported to find its parent."""
        return policy_row(self.params.policy)

    @property
    def uses_her(self) -> bool:
        buffer = self.params.replay_buffer_class
        names = [cls.__name__ for cls in getattr(buffer, "__mro__", ())]
        return any(name.endswith("HerReplayBuffer") for name in (*names, getattr(buffer, "path", "")))

    @property
    def train_freq(self) -> tuple[int, str]:
        """A count and its unit, "step" or "episode"."""
        freq = self.params.train_freq
        if isinstance(freq, tuple):
            return freq
        return freq, "step"

    def where(self, *keys: str) -> str:
        """Return the place of one of these settings: a flag before a file, as that is the newer change."""
        places = [self.settings[key].where for key in keys if key in self.settings]
        return min(places, key=lambda place: not place.startswith("-"), default=f"--algo {self.algo}")

    @property
    def where_eval_env_kwargs(self) -> str:
        if self.eval_env_kwargs:
            return "--eval-env-kwargs"
        return self.where("eval_env_kwargs")

    def spell(self, key: str) -> str:
        """Return `key: value`, for a message."""
        value = self.hyperparams.get(key, self.algorithm.defaults.get(key))
        return f"{key}: {shown(value)}"

    def with_values(self, values: Mapping[str, object], where: str | None = None) -> "RunConfig":
        """Return a copy with these settings. Without `where`, each keeps the place that it had."""
        changed = {key: Written(value, where or self.where(key)) for key, value in values.items()}
        return replace(self, settings={**self.settings, **changed})

    def with_paths(self, values: Mapping[str, object], where: str) -> "RunConfig":
        """Like `with_values`, but `policy_kwargs.net_arch` changes that one key and keeps the others."""
        changed: dict[str, object] = {}
        for path, value in values.items():
            key, *inner = path.split(".")
            changed[key] = _with_key(changed.get(key, self.hyperparams.get(key)), inner, value)
        return self.with_values(changed, where)

    def as_asked(self) -> "RunConfig":
        """Return a copy with the settings as they were before the model of `-i` had its say."""
        asked = {}
        for key, written in self.settings.items():
            if written.where != FROM_TRAINED_AGENT:
                asked[key] = written
            elif written.overridden is not None:
                asked[key] = written.overridden
        return replace(self, settings=asked)

    def without(self, *keys: str) -> "RunConfig":
        return replace(self, settings={key: item for key, item in self.settings.items() if key not in keys})


def _of_team(opponents: Opponents, team: str | None) -> tuple[str, ...]:
    if isinstance(opponents, dict):
        return opponents.get(team or "", ())
    return opponents


def names_in(opponents: tuple[Any, ...] | Mapping[Any, tuple[Any, ...]]) -> tuple[Any, ...]:
    """Return the opponents of a setting that may have them by team, each once."""
    if isinstance(opponents, Mapping):
        return tuple(dict.fromkeys(name for names in opponents.values() for name in names))
    return opponents


def _with_key(mapping: object, keys: list[str], value: object) -> object:
    """Return a copy of nested dicts that has `value` at the end of these keys."""
    if not keys:
        return value
    if not isinstance(mapping, dict):
        mapping = {}
    return mapping | {keys[0]: _with_key(mapping.get(keys[0]), keys[1:], value)}
