"""`Run`, through which everything reads a run, and the ways to find one. Only a model needs torch."""

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.backends import is_vectorised
from vecmask.config.conversion import Written
from vecmask.config.declarations import Tag
from vecmask.config.references import Values
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import keys_with, run_keys_without
from vecmask.errors import ConfigError, Problem, did_you_mean, not_one_of
from vecmask.play.verdicts import Estimate, spell
from vecmask.run.files import Note, check_model_is_whole, damage_in, ignore_note, read_pickle, steps_in
from vecmask.run.folder import RunFolder, contents_of, folder_name, is_run
from vecmask.run.logs import read_evaluations
from vecmask.run.record import first_model, read_flags, read_record, read_settings
from vecmask.run.summary import RunSummary, summarize
from vecmask.run.upgrade import Record, blank_record

if TYPE_CHECKING:
    from vecmask.algos.agent import Agent


@dataclass(frozen=True)
class StartPoint:
    """The model that a stopped run goes on from.

    :param path: None for a run that was killed before it saved anything
    :param damaged: what is wrong with each model that was passed over
    """

    steps: int
    path: Path | None
    damaged: dict[Path, str]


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

    is_bare = False
    """It is no run, but stands in for that of a model which has none."""

    _named_as: tuple[str, str] | None = None
    """The `--algo` and `--env` by which it was found."""

    def __init__(self, path: str | os.PathLike[str] | RunFolder) -> None:
        if isinstance(path, RunFolder):  # Ours, which may have none of its files yet.
            self.folder = replace(path, path=path.path.absolute())
            return
        # Unpickling imports the user's modules, which may change the working folder.
        absolute = Path(path).absolute()
        if not is_run(absolute):
            fix = "Give a folder such as logs/ppo_mask/Taxi-v4_1. vecmask.list_runs finds them."
            raise ConfigError(_not_a_run(Path(path), os.fspath(path), "is not a run's folder.", fix))
        self.folder = RunFolder.at(absolute)

    # What the manual shows. These follow the folder.

    @property
    def path(self) -> Path:
        """The folder, as an absolute path."""
        return self.folder.path

    @property
    def name(self) -> str | None:
        """That of `--name`. None if it was given none."""
        return self.summary().name

    @property
    def algo(self) -> str:
        """As `--algo` names it."""
        return self.summary().algo

    @property
    def env(self) -> str:
        """The env's id, or its import path."""
        return self.summary().env

    @property
    def seed(self) -> int | None:
        """The seed that it was given, or that was drawn for it."""
        return self.summary().seed

    @property
    def status(self) -> str:
        """`running`, `finished`, `interrupted`, `failed`, `killed` or `damaged`.

        A run of the zoo's that has no final model is `unfinished`, since nothing says whether it is alive.
        """
        return self.summary().status

    @property
    def error(self) -> str | None:
        """Why it has failed, or which file is damaged."""
        return self.summary().error

    @property
    def config(self) -> dict[str, Any]:
        """Its settings under their YAML keys, with classes and functions by name."""
        return self.summary().config

    @property
    def num_timesteps(self) -> int:
        """The steps that it has taken so far."""
        return self.summary().steps

    @property
    def objective(self) -> str:
        """What `score` measures, such as `max reward` or `min makespan`."""
        return str(self.summary().objective)

    @property
    def score(self) -> float | None:
        """The final model's on held-out instances, or else the last evaluation's, or else training's."""
        return self.summary().score

    @property
    def held_out(self) -> dict[str, dict[str, Estimate]]:
        """The final model, the best model and each baseline, on instances that picked none of them.

        `run.held_out["final model"]["reward"]` has `value`, and `low` and `high` of its 95% interval.
        It is empty until the run has finished, and for a run with no evaluations.
        """
        return {player.name: player.measures for player in self.summary().held_out}

    @property
    def evaluations(self) -> dict[str, np.ndarray]:
        """The arrays of evaluations.npz. It is empty until the first evaluation.

        `results`, `ep_lengths` and each metric have a row for each of `timesteps`, and a column an episode.
        """
        if not self.folder.evaluations.exists():
            return {}
        return read_evaluations(self.folder.evaluations)

    def load(self, best: bool = False, device: str = "cpu") -> "Agent":
        """Open its final model, as `vecmask.load` does.

        :param best: the model of the best evaluation instead
        :param device: where torch keeps the policy
        """
        from vecmask import load

        if not best:
            return load(self.path, device=device)
        if not self.folder.best_model.exists():
            what = "has no best model: it has not been evaluated."
            fix = "Load the final model, with best=False."
            raise ConfigError(Problem(str(self.path), what, fix, code="no-such-model"))
        return load(self.folder.best_model, device=device)

    def summary(self, note: Note = ignore_note) -> RunSummary:
        """Return its status, its settings and its scores, all as they are at this moment.

        :meta private:
        """
        if not self.path.is_dir():
            fix = "Open the run where it is now."
            raise ConfigError(Problem(str(self.path), "no longer exists.", fix, code="no-such-folder"))
        return summarize(self.folder, note)

    # What it takes to play or resume it. Each file is read once, and one that is damaged is refused.

    @cached_property
    def record(self) -> Record:
        """Its run.json, in today's format whoever wrote the run."""
        return read_record(self.folder)

    @cached_property
    def flags(self) -> Values:
        """Its args.yml."""
        return read_flags(self.folder, self.record)

    @cached_property
    def saved_config(self) -> RunConfig:
        """The settings that shape the env and its stack. The model's file has the others."""
        algo, env = self._algo_and_env()
        values = read_settings(self.folder, self.record)
        if self.record["pickled_settings"] or self.folder.objects_file.exists():
            values |= read_pickle(self.folder.objects_file)
        where = str(self.folder.settings_file)
        played = run_keys_without(Tag.TRAINING_ONLY)
        settings = {key: Written(value, where) for key, value in values.items() if key in played}
        config = RunConfig(
            algo=algo,
            env=env,
            settings=settings,
            entry=where,
            gym_packages=tuple(self.flags.get("gym_packages") or ()),
            learner=self.flags.get("learner", "auto"),
        )
        if config.invalid_settings:
            raise ConfigError(*config.invalid_settings)
        return config

    def _algo_and_env(self) -> tuple[str, str]:
        trained_on = str(self.flags["env"])
        if self._named_as is not None:
            algo, env = self._named_as
            # `--env Shop` finds the folder of `my_pkg.envs:Shop`, and the run knows the rest.
            if env == folder_name(trained_on):
                return algo, trained_on
            return algo, env
        if str(self.flags["algo"]) not in ALGORITHMS:
            raise ConfigError(not_one_of(str(self.folder.flags_file), self.flags["algo"], ALGORITHMS))
        return self.flags["algo"], trained_on

    def config_to_play(
        self, n_envs: int, env_kwargs: Values, gym_packages: Sequence[str], keeps_mask: bool = True
    ) -> RunConfig:
        """Return the config of envs like those that it was trained on.

        :param env_kwargs: add to the run's
        :param gym_packages: take the place of its own
        :param keeps_mask: use the source and the format that its probe settled on, and do not look anew
        :meta private:
        """
        config = self.saved_config
        plan = self.record["plan"]
        if env_kwargs:
            config = config.with_values({"env_kwargs": config.params.env_kwargs | env_kwargs}, "--env-kwargs")
        if keeps_mask and plan["has_one_mask_source"] and plan["action_mask"] != "none":
            left_open = [key for key in keys_with(Tag.FINDS_MASK) if getattr(config.params, key) == "auto"]
            config = config.with_values({key: plan[key] for key in left_open}, str(self.folder.record))
        if is_vectorised(plan["vec_env"]):
            vec_env = plan["vec_env"]
        elif plan["worker_per_env"]:
            vec_env = "auto"
        else:
            vec_env = "dummy"  # A window is best opened by this process.
        return replace(
            config.with_values({"n_envs": n_envs}),
            vec_env=vec_env,
            gym_packages=tuple(gym_packages) or config.gym_packages,
            keeps_boxes=plan["keeps_boxes"],
            eval_freq=-1,
        )

    def find_model(self, best: bool = False, checkpoint: int | None = None, last: bool = False) -> Path:
        """Return the model that enjoy's `--load` flags mean: with none, the final one.

        :meta private:
        """
        folder = self.folder
        checkpoints = folder.checkpoints()
        if best:
            path = folder.best_model
        elif checkpoint is not None or last:
            missing = folder.path / f"rl_model_{checkpoint or '*'}_steps.zip"
            path = next((path for steps, path in checkpoints if checkpoint in (None, steps)), missing)
        else:
            path = folder.final_model
        if path.is_file():
            return path
        options = [f"--load-checkpoint {steps}" for steps, _ in checkpoints[:3]]
        if folder.best_model.exists():
            options.append("--load-best")
        if folder.final_model.exists():
            options.append("no --load flag")
        fix = "The run has saved no model yet."
        if options:
            fix = f"The run has models for: {', '.join(options)}."
        raise ConfigError(Problem(str(path), "does not exist.", fix, code="no-such-model"))

    def began_with(self, model: str) -> bool:
        """Return whether it began with the model at that path, or with none if there is no such file.

        :meta private:
        """
        then = self.record["started_from"]
        now = first_model(model)
        if then is None:
            return now is None
        if then["sha256"] is None:
            return True  # Its content is not known, so it may have been any.
        return now is not None and now["sha256"] == then["sha256"]

    @cached_property
    def start_point(self) -> StartPoint:
        """The newest whole checkpoint, or the final model if that is newer. With none, the best model too."""
        folder = self.folder
        damaged: dict[Path, str] = {}

        def is_whole(path: Path) -> bool:
            if not path.exists():
                return False
            damage = damage_in(path)
            if damage:
                damaged[path] = damage
            return not damage

        candidates = []
        for steps, path in folder.checkpoints():
            if is_whole(path):
                candidates.append((steps, path))
                break
        has_checkpoint = bool(candidates)
        for path in (folder.final_model, folder.best_model):
            if is_whole(path) and (path == folder.final_model or not has_checkpoint):
                with suppress(ConfigError):
                    candidates.append((steps_in(path), path))
        if self.record["status"] == "finished":
            # A checkpoint or a best model of its last step was saved before its last update.
            candidates.sort(key=lambda pair: pair[1] != folder.final_model)
        if candidates:
            return StartPoint(*max(candidates, key=lambda pair: pair[0]), damaged)
        if damaged or self.record["num_timesteps"] or folder.evaluations.exists():
            raise ConfigError(_nothing_to_go_on_from(folder, damaged))
        return StartPoint(0, None, {})

    def __fspath__(self) -> str:
        return str(self.path)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Run):
            return NotImplemented
        return self.path.resolve() == other.path.resolve()

    def __hash__(self) -> int:
        return hash(self.path.resolve())

    def __str__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        if not self.path.is_dir():
            return f"<Run in {self.path}, which no longer exists>"
        summary = self.summary()
        state = summary.status
        if summary.status != "damaged":
            state += f" at {summary.steps:,} steps"
        if summary.score is not None:
            state += f", {summary.objective.measure} {spell(summary.score)}"
        if summary.flaws:
            state += f" ({summary.flaws})"
        name = f" {summary.name!r}" if summary.name else ""
        return f"<Run{name} of {summary.algo} on {summary.env}: {state}, in {self.path}>"


def _not_a_run(path: Path, where: str, what: str, fix: str) -> Problem:
    if not path.exists():
        return Problem(where, "does not exist.", fix, code="no-such-file")
    return Problem(where, what, fix, code="not-a-run")


def _nothing_to_go_on_from(folder: RunFolder, damaged: dict[Path, str]) -> Problem:
    what = f"the run in {folder.path} has no whole checkpoint or model left to go on from."
    for path, damage in damaged.items():
        what += f" {path.name} is damaged ({damage})."
    fix = f"Restore {folder.final_model.name} or checkpoints/, or leave out --resume to start a new run."
    return Problem("--resume", what, fix, code="no-such-model")


def list_runs(folder: str | os.PathLike[str] = "logs") -> list[Run]:
    """The runs anywhere below a folder, by algorithm and env, and the oldest first.

    A damaged run is listed too, with that `status`. Studies are not runs: `vecmask ls` lists both.

    :param folder: a log folder

    Example::

        finished = [run for run in vecmask.list_runs("logs") if run.status == "finished"]
        print({run.path.name: run.score for run in finished})
    """
    paths = contents_of(Path(folder), lambda text: warnings.warn(text, stacklevel=1)).runs
    return [Run(RunFolder.at(path)) for path in paths]


def run_around(model: Path) -> Run | None:
    """Return the run that a model's file lies in, even if it is damaged. A bare model lies in none."""
    for home in model.absolute().parents[:2]:  # A rolling checkpoint is one folder down.
        if is_run(home, with_settings=True):
            return Run(RunFolder.at(home))
    return None


def locate_model(path: Path) -> tuple[Run | None, Path]:
    """Return the run, if there is one, and the model: the file that is named, or a folder's final one."""
    path = path.absolute()
    if not path.exists() and Path(f"{path}.zip").is_file():
        path = Path(f"{path}.zip")  # `model.save("name")` writes name.zip.
    if path.is_file() and run_around(path) is None:
        check_model_is_whole(path, "Give a run's folder, or a .zip that model.save() wrote.")
        return None, path
    return locate_run(path)


def locate_run(path: Path) -> tuple[Run, Path]:
    """Do as `locate_model` does, but refuse a bare model."""
    path = path.absolute()
    run = None
    if path.is_file():
        run = run_around(path)
    elif is_run(path, with_settings=True):
        run = Run(RunFolder.at(path))
    if run is None:
        what = "is not a run's folder: it has no <env>/args.yml."
        fix = "Give a folder such as logs/ppo_mask/Taxi-v4_1, or a model in it."
        raise ConfigError(_not_a_run(path, str(path), what, fix))
    _ = run.saved_config  # Damage is refused here, and not halfway through playing.
    if path.is_file():
        return run, path
    if not run.folder.final_model.exists():
        raise ConfigError(_no_final_model(run.folder))
    return run, run.folder.final_model


def _no_final_model(folder: RunFolder) -> Problem:
    fix = "Let it train first."
    for model in (folder.best_model, *(path for _, path in folder.checkpoints())):
        if model.exists():
            fix = f"Give the path of {model.name} in it."
            break
    what = f"has no final model, {folder.final_model.name}."
    return Problem(str(folder.path), what, fix, code="no-such-model")


def stand_in_run(home: Path, algo: str, env: str) -> Run:
    """Return what plays a bare model in the folder `home` as a run of the env's default settings."""
    run = Run(RunFolder(home, folder_name(env)))
    run.is_bare = True
    run.record = blank_record(run.folder)
    run.flags = {}
    run.saved_config = RunConfig(algo, env)
    return run


def run_named_by(log_folder: str, algo: str, env: str, exp_id: int = 0) -> Run:
    """Return the run that enjoy's flags name.

    As in the zoo, `exp_id` 0 is the latest run, and a negative one is the algorithm's folder itself.
    """
    if exp_id < 0:
        folder = RunFolder(Path(log_folder, algo), folder_name(env))
        if not (folder.params.exists() or folder.record.exists()):
            return stand_in_run(folder.path, algo, env)
    else:
        folder = _numbered_folder(log_folder, algo, env, exp_id)
    run = Run(folder)
    run._named_as = (algo, env)
    _ = run.saved_config  # Damage is refused here, and not halfway through playing.
    return run


def _numbered_folder(log_folder: str, algo: str, env: str, exp_id: int) -> RunFolder:
    folders = RunFolder.all_of(log_folder, algo, env)
    for folder in reversed(folders):
        if exp_id in (0, folder.number):
            return folder
    if folders:
        numbers = ", ".join(str(folder.number) for folder in folders)
        what = f"there is no run {exp_id} of {algo} on {env}."
        raise ConfigError(Problem("--exp-id", what, f"Use one of {numbers}.", code="no-such-run"))
    paths = Path(log_folder).glob("*/*_*")
    others = [f"--algo {path.parent.name} --env {path.name.rpartition('_')[0]}" for path in paths]
    otherwise = "Train one, or name the folder that train.py wrote to."
    fix = did_you_mean(f"--algo {algo} --env {env}", others, otherwise)
    if RunFolder.all_of("logs", algo, env):
        fix = "There is one in logs: pass -f logs."
    elif "rl-trained-agents" in log_folder or log_folder == "logs":  # Where enjoy looks by itself.
        download = f"python -m rl_zoo3.load_from_hub --algo {algo} --env {env} -f {log_folder} -orga sb3"
        fix += f" To get the zoo's own: {download}"
    raise ConfigError(Problem("-f", f"{log_folder} has no run of {algo} on {env}.", fix, code="no-such-run"))
