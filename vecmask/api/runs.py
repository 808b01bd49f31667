"""Runs as objects. Nothing here loads torch until a model is asked for."""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vecmask.errors import ConfigError, Problem
from vecmask.evaluation.statistics import Estimate, spell
from vecmask.results.finding import find, is_run
from vecmask.results.summary import RunSummary, summarize
from vecmask.runs.damage import read_evaluations
from vecmask.runs.folder import RunFolder

if TYPE_CHECKING:
    from vecmask.algos.agent import Agent


class Run(os.PathLike[str]):
    """A run's folder, ours or the zoo's. It stands for its path wherever one is taken.

    Each attribute is read from the folder when it is asked for, so it follows a run that is live or extended.
    Two runs are equal if they are the same folder.

    :param path: a folder such as `logs/ppo_mask/Taxi-v4_1`

    Example::

        run = vecmask.Run("logs/ppo_mask/Taxi-v4_1")
        print(run.status, run.num_timesteps, run.config["n_steps"])
        agent = run.load()
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).absolute()
        if not is_run(self._path):
            what = "is not a run's folder." if self._path.exists() else "does not exist."
            fix = "Give a folder such as logs/ppo_mask/Taxi-v4_1. vecmask.list_runs finds them."
            raise ConfigError(Problem(os.fspath(path), what, fix))

    def _summary(self) -> RunSummary:
        if not self._path.is_dir():
            raise ConfigError(Problem(str(self._path), "no longer exists.", "Open the run where it is now."))
        return summarize(self._path)

    @property
    def path(self) -> Path:
        """The folder, as an absolute path."""
        return self._path

    @property
    def name(self) -> str | None:
        """That of `--name`. None if it was given none."""
        return self._summary().name

    @property
    def algo(self) -> str:
        """As `--algo` names it."""
        return self._summary().algo

    @property
    def env(self) -> str:
        """The env's id, or its import path."""
        return self._summary().env

    @property
    def seed(self) -> int | None:
        """The seed that it was given, or that was drawn for it."""
        return self._summary().seed

    @property
    def status(self) -> str:
        """`running`, `finished`, `interrupted`, `failed`, `killed` or `damaged`.

        A run of the zoo's that has no final model is `unfinished`, since nothing says whether it is alive.
        """
        return self._summary().status

    @property
    def error(self) -> str | None:
        """Why it has failed, or which file is damaged."""
        return self._summary().error

    @property
    def config(self) -> dict[str, Any]:
        """Its settings under their YAML keys, with classes and functions by name."""
        return self._summary().config

    @property
    def num_timesteps(self) -> int:
        """The steps that it has taken so far."""
        return self._summary().steps

    @property
    def objective(self) -> str:
        """What `score` measures, such as `max reward` or `min makespan`."""
        return str(self._summary().objective)

    @property
    def score(self) -> float | None:
        """The final model's on held-out instances, or else the last evaluation's, or else training's."""
        return self._summary().score

    @property
    def held_out(self) -> dict[str, dict[str, Estimate]]:
        """The final model, the best model and each baseline, on instances that picked none of them.

        `run.held_out["final model"]["reward"]` has `value`, and `low` and `high` of its 95% interval.
        It is empty until the run has finished, and for a run with no evaluations.
        """
        return {player.name: player.measures for player in self._summary().held_out}

    @property
    def evaluations(self) -> dict[str, np.ndarray]:
        """The arrays of evaluations.npz. It is empty until the first evaluation.

        `results`, `ep_lengths` and each metric have a row for each of `timesteps`, and a column an episode.
        """
        path = RunFolder.at(self._path).evaluations
        return read_evaluations(path) if path.exists() else {}

    def load(self, best: bool = False, device: str = "cpu") -> "Agent":
        """Open its final model, as `vecmask.load` does.

        :param best: the model of the best evaluation instead
        :param device: where torch keeps the policy
        """
        from vecmask import load

        path = RunFolder.at(self._path).best_model if best else self._path
        if best and not path.exists():
            what = "has no best model: it has not been evaluated."
            raise ConfigError(Problem(str(self._path), what, "Load the final model, with best=False."))
        return load(path, device=device)

    def __fspath__(self) -> str:
        return str(self._path)

    def __eq__(self, other: object) -> bool:
        return self._path.resolve() == other._path.resolve() if isinstance(other, Run) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._path.resolve())

    def __str__(self) -> str:
        return str(self._path)

    def __repr__(self) -> str:
        if not self._path.is_dir():
            return f"<Run in {self._path}, which no longer exists>"
        run = summarize(self._path)
        name = f" {run.name!r}" if run.name else ""
        score = "" if run.score is None else f", {run.objective.measure} {spell(run.score)}"
        if run.flaws:
            score += f" ({run.flaws})"
        steps = "" if run.status == "damaged" else f" at {run.steps:,} steps"
        return f"<Run{name} of {run.algo} on {run.env}: {run.status}{steps}{score}, in {self._path}>"


def list_runs(folder: str | os.PathLike[str] = "logs") -> list[Run]:
    """The runs anywhere below a folder, by algorithm and env, and the oldest first.

    A damaged run is listed too, with that `status`. Studies are not runs: `vecmask ls` lists both.

    :param folder: a log folder

    Example::

        finished = [run for run in vecmask.list_runs("logs") if run.status == "finished"]
        print({run.path.name: run.score for run in finished})
    """
    return [Run(path) for path in find(Path(folder), lambda note: warnings.warn(note, stacklevel=1)).runs]
