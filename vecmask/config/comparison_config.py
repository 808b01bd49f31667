"""What `vecmask evaluate` was asked for, before preflight has made a Plan for each player."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vecmask.config.settings import Written


@dataclass(frozen=True)
class ComparisonConfig:
    """The command's flags. What they leave open is as the first run has it.

    :param players: each a run's folder, a model's file, "random", a rule or a rule's import path
    :param settings: those of `-params`, which go over the entry of `conf_file`
    :param algo: that of the models outside runs, which is otherwise read from their files
    :param seed: names the set of instances, in the place of `eval_seed`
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
    n_envs: int | None = None
    vec_env: str = "auto"
    device: str = "cpu"
    verbose: int = 1
    cwd: str = field(default_factory=lambda: str(Path.cwd()))
