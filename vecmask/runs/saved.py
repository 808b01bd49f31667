"""Going: use `vecmask.run.run`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vecmask.config.run_config import RunConfig
from vecmask.run import run as runs
from vecmask.run.folder import RunFolder, is_run
from vecmask.run.summary import RunSummary
from vecmask.run.upgrade import Record, blank_record


def find_run(log_folder: str, algo: str, env: str, exp_id: int = 0) -> RunFolder:
    folder = runs.run_named_by(log_folder, algo, env, exp_id).folder
    return RunFolder(Path(log_folder) / folder.path.relative_to(Path(log_folder).absolute()), folder.env_name)


def find_model(
    folder: RunFolder, best: bool = False, checkpoint: int | None = None, last: bool = False
) -> Path:
    return folder.path / runs.Run(folder).find_model(best, checkpoint, last).relative_to(
        folder.path.absolute()
    )


def is_bare_model(folder: RunFolder) -> bool:
    return not (folder.number or folder.params.exists() or folder.record.exists())


def is_a_run(path: Path) -> bool:
    return is_run(path, with_settings=True)


def summarize(path: Path) -> RunSummary:
    return runs.Run(path).summary()


def _opened(folder: RunFolder, record: Record) -> runs.Run:
    run = runs.Run(folder)
    run.record = record
    return run


def started_from(record: Record, path: str) -> bool:
    return _opened(RunFolder(Path(), ""), record).began_with(path)


def find_start_point(folder: RunFolder, record: Record) -> runs.StartPoint:
    return _opened(folder, record).start_point


def locate_model(path: Path) -> tuple["SavedRun | None", Path]:
    run, model = runs.locate_model(path)
    return None if run is None else SavedRun.of(run), model


@dataclass(frozen=True)
class SavedRun:
    folder: RunFolder
    config: RunConfig
    recorded_plan: dict[str, Any]

    @classmethod
    def of(cls, run: runs.Run) -> "SavedRun":
        return cls(run.folder, run.saved_config, run.record["plan"])

    @classmethod
    def open(cls, folder: RunFolder, algo: str, env: str) -> "SavedRun":
        if is_bare_model(folder):
            return cls.of(runs.stand_in_run(folder.path, algo, env))
        run = runs.Run(folder)
        vars(run)["_named_as"] = algo, env
        return cls.of(run)

    @classmethod
    def at(cls, path: Path) -> tuple["SavedRun", Path]:
        run, model = runs.locate_run(path)
        return cls.of(run), model

    def config_to_play(
        self, n_envs: int, env_kwargs: dict[str, Any], gym_packages: Sequence[str]
    ) -> RunConfig:
        run = _opened(self.folder, {"plan": self.recorded_plan or blank_record(self.folder)["plan"]})
        run.saved_config = self.config
        return run.config_to_play(n_envs, env_kwargs, gym_packages)
