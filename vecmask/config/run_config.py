"""The flags and settings of one run, before preflight has made a Plan of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from vecmask.config.algorithms import ALGORITHMS, Algorithm
from vecmask.config.objective import REWARD, Objective
from vecmask.config.references import LiveEnv, Values, as_json
from vecmask.config.settings import Params, Written, names_set_policy, read_settings
from vecmask.errors import Problem, shown

CHECKPOINT_SECONDS = 180.0
ROLLOUTS = ("auto", "workers", "lockstep")
PATH_FLAGS = ("log_folder", "tensorboard_log", "trained_agent")
FROM_TRAINED_AGENT = "-i"
"""The place of a setting that the model of `-i` has decided."""


@dataclass(frozen=True)
class RunConfig:
    """The command line's flags, under the zoo's names, and the settings of the env's entry.

    `settings` holds values as they were typed, each with its place. Before preflight has looked up the
    entry (`entry` is None) it holds only the overrides. `hyperparams` has the same values, converted.
    """

    algo: str = "ppo"
    env: str = "CartPole-v1"
    settings: Mapping[str, Written] = field(default_factory=dict)
    entry: str | None = None
    grid_point: Values = field(default_factory=dict)
    """This run's values of `--grid`, by path. They go into `settings` along with the entry's."""
    conf_file: str | None = None
    gym_packages: tuple[str, ...] = ()
    live_env: LiveEnv | None = None
    eval_env_kwargs: Mapping[str, Any] | None = None
    seed: int = -1
    slots_per_env: int = 1
    """The agents that share the policy, once the probe has counted them."""
    first_rank: int = 0
    """The lowest of its envs' ranks, which go on for `n_training_envs + n_eval_envs`."""
    is_trial: bool = False
    """It is one of a study's trials, which need a final score and can do without any other."""
    keeps_boxes: bool = False
    """Adapt neither EnvPool's integer Box actions nor a Box of shape (): a model of 0.1.0 has them."""

    vec_env: str = "auto"
    ray_address: str | None = None
    n_workers: int | None = None
    step_timeout: float | None = None
    max_restarts: int = 0
    rollouts: str = "auto"
    learner: str = "auto"
    device: str = "auto"
    num_threads: int = -1

    eval_freq: int = 25_000
    eval_episodes: int = 5
    n_eval_envs: int = 1
    left_open: tuple[str, ...] = ()
    """Those of the last two that no flag has set. The entry and the Plan then choose them."""
    video: bool = False

    log_folder: str = "logs"
    name: str | None = None
    uuid: bool = False
    save_freq: int = -1
    save_replay_buffer: bool = False
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    resume: bool = False
    exp_id: int | None = None
    accept_changes: bool = False
    trained_agent: str = ""
    truncate_last_trajectory: bool = True

    tensorboard_log: str = ""
    log_interval: int = -1
    verbose: int = 1
    track: bool = False
    wandb_project_name: str = "sb3"
    wandb_entity: str | None = None
    wandb_group: str | None = None
    wandb_tags: tuple[str, ...] = ()

    cwd: str = ""
    """The folder that relative paths start from. The user's code may change the process's own at any time."""
    command: str = ""
    """The command line or the call, for the record."""

    def with_absolute_paths(self) -> "RunConfig":
        cwd = self.cwd or str(Path.cwd())
        typed = {name: getattr(self, name) for name in PATH_FLAGS} | {"log_folder": self.log_folder or "."}
        paths: Values = {name: str(Path(cwd, path)) for name, path in typed.items() if path}
        return replace(self, cwd=cwd, **paths)

    def locate(self, name: str) -> str:
        """For a name that is recorded as typed, and may be a relative path: what finds that file now."""
        path = Path(self.cwd, name)
        return str(path) if path.exists() and path != Path(name).absolute() else name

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
        return "--learner stock" if self.learner == "stock" and self.algorithm.ours else self.algo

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

    def get(self, key: str, default: Any = None) -> Any:
        """A setting; else the algorithm's default, if the table has it; else `default`."""
        value = self.hyperparams.get(key)
        return self.algorithm.defaults.get(key, default) if value is None else value

    @property
    def normalize_kwargs(self) -> Values | None:
        """The arguments of `VecNormalize`, or None if `normalize` is off. An empty mapping is on."""
        setting = self.get("normalize", False)
        return None if setting is False else {} if setting is True else dict(setting)

    @property
    def normalizes(self) -> bool:
        return self.normalize_kwargs is not None

    @property
    def n_envs(self) -> int:
        return self.get("n_envs", 1)

    @property
    def n_slots(self) -> int:
        """The rows of each step: one for each agent of each env."""
        return self.n_envs * self.slots_per_env

    @property
    def n_training_envs(self) -> int:
        """Beside the envs that play its candidates, ARS has one of its own."""
        return self.n_envs + (self.algorithm.population and self.n_envs > 1)

    @property
    def objective(self) -> Objective:
        return Objective(*self.get("objective", "max").split(" ", 1))

    @property
    def metrics(self) -> tuple[str, ...]:
        """The objective's measure is one, whether it is listed or not."""
        names = dict.fromkeys([*self.get("metrics", ()), self.objective.measure])
        return tuple(name for name in names if name != REWARD)

    @property
    def named_baselines(self) -> dict[str, Any]:
        """Each baseline by its name. Two lambdas have the same, so the later one gets its number too."""
        named: dict[str, Any] = {}
        for number, player in enumerate(self.get("baselines", ()), 1):
            name = str(as_json(player))
            named[f"{name} ({number})" if name in named else name] = player
        return named

    def env_kwargs(self, evaluating: bool = False) -> Mapping[str, Any]:
        """The key `eval_env_kwargs` changes some of them. As in the zoo, the flag replaces them all."""
        if evaluating and self.eval_env_kwargs:
            return self.eval_env_kwargs
        return self.get("env_kwargs", {}) | (self.get("eval_env_kwargs", {}) if evaluating else {})

    def opponents(self, evaluating: bool = False) -> tuple[str, ...]:
        """The opponents in a turn-based game. An evaluation leaves out `self`, unless it is told not to."""
        named = self.get("opponent", ("self",))
        stationary = tuple(opponent for opponent in named if opponent != "self") or ("random",)
        return self.get("eval_opponent", stationary) if evaluating else named

    @property
    def n_timesteps(self) -> int:
        return self.get("n_timesteps", 0)

    @property
    def uses_set_policy(self) -> bool:
        """A policy of the user's own is imported, to see whether it is a subclass."""
        return names_set_policy(self.get("policy"))

    @property
    def uses_her(self) -> bool:
        buffer = self.get("replay_buffer_class")
        names = [cls.__name__ for cls in getattr(buffer, "__mro__", ())]
        return any(name.endswith("HerReplayBuffer") for name in (*names, getattr(buffer, "path", "")))

    @property
    def train_freq(self) -> tuple[int, str]:
        """A count and its unit, "step" or "episode"."""
        freq = self.get("train_freq", 1)
        return freq if isinstance(freq, tuple) else (freq, "step")

    def where(self, *keys: str) -> str:
        """The place of one of these settings: a flag before a file, since that is the newer change."""
        places = [self.settings[key].where for key in keys if key in self.settings]
        return min(places, key=lambda place: not place.startswith("-"), default=f"--algo {self.algo}")

    @property
    def where_eval_env_kwargs(self) -> str:
        return "--eval-env-kwargs" if self.eval_env_kwargs else self.where("eval_env_kwargs")

    def spell(self, key: str) -> str:
        """`key: value`, for a message."""
        return f"{key}: {shown(self.get(key))}"

    def with_values(self, values: Mapping[str, object], where: str | None = None) -> "RunConfig":
        """A copy with these settings. Without `where`, each keeps the place that it had."""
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
        """A copy with the settings as they were before the model of `-i` had its say."""
        asked = {
            key: item.overridden if item.where == FROM_TRAINED_AGENT else item
            for key, item in self.settings.items()
        }
        return replace(self, settings={key: item for key, item in asked.items() if item})

    def without(self, *keys: str) -> "RunConfig":
        return replace(self, settings={key: item for key, item in self.settings.items() if key not in keys})


def _with_key(mapping: object, keys: list[str], value: object) -> object:
    if not keys:
        return value
    mapping = mapping if isinstance(mapping, dict) else {}
    return mapping | {keys[0]: _with_key(mapping.get(keys[0]), keys[1:], value)}
