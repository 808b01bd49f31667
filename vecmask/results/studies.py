"""What a study's folder says of it. The storage is not opened: that takes Optuna, and perhaps a server."""

import csv
import json
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from vecmask.config.run_config import Objective
from vecmask.errors import ConfigError
from vecmask.locks import is_locked
from vecmask.runs.damage import reading
from vecmask.runs.record import read_settings_file

SUMMARY_FILE = "study.json"
LOCK_PREFIX = ".lock-"
"""Several commands may share a study, so each holds a lock of its own."""

_REWRITTEN = "The study's next command writes it anew."


@dataclass
class StudySummary:
    """:param status: as a run's
    :param trials: how many there are in each of Optuna's states
    :param total_trials: the complete and pruned ones at which its last command would end
    :param score: of the best trial, on fresh seeds if it was confirmed
    """

    path: Path
    name: str
    algo: str
    env: str | None = None
    status: str = "unfinished"
    seed: int | None = None
    objective: Objective = field(default_factory=Objective)
    trials: dict[str, int] = field(default_factory=dict)
    total_trials: int | None = None
    best_trial: int | None = None
    score: float | None = None
    error: str | None = None

    @property
    def trials_done(self) -> int:
        return self.trials.get("complete", 0) + self.trials.get("pruned", 0)


def summarize_study(path: Path) -> StudySummary:
    """It never raises: a study whose files cannot be read is "damaged"."""
    real = path.resolve()
    unnamed = re.fullmatch(r"(.+)-study-[0-9a-f]+", real.name)
    study = StudySummary(path, real.name, real.parent.parent.name, unnamed[1] if unnamed else None)
    try:
        if (path / SUMMARY_FILE).exists():
            _add_summary(study)
        elif (path / "trials.csv").exists():
            _add_outputs(study)
    except ConfigError as error:
        return StudySummary(path, study.name, study.algo, study.env, "damaged", error=str(error))
    return study


def _add_summary(study: StudySummary) -> None:
    def is_alive() -> bool:
        return any(map(is_locked, study.path.glob(f"{LOCK_PREFIX}*")))

    with reading(file := study.path / SUMMARY_FILE, _REWRITTEN):
        # Before and after, for a command that ends or starts meanwhile.
        was_alive, data = is_alive(), json.loads(file.read_bytes())
        study.name, study.algo, study.env = (str(data[key]) for key in ("name", "algo", "env"))
        study.seed, study.objective = int(data["seed"]), Objective(*data["objective"].split(" ", 1))
        study.trials = {str(state): int(count) for state, count in data["trials"].items()}
        study.total_trials = int(data["total_trials"])
        if data["score"] is not None and math.isfinite(data["score"]):
            study.best_trial, study.score = int(data["best_trial"]), float(data["score"])
        ended = "killed" if data["status"] == "running" else str(data["status"])
        study.status = "running" if was_alive or is_alive() else ended


def _add_outputs(study: StudySummary) -> None:
    """A study of 0.1.0 has only what it wrote as it ended."""
    with reading(table := study.path / "trials.csv", _REWRITTEN):
        with table.open(encoding="utf-8", newline="") as file:
            rows = {int(row["number"]): row for row in csv.DictReader(file)}
        study.trials = Counter(row["state"].lower() for row in rows.values())
        retried = {row["retry_of"] for row in rows.values()}
        stopped = any(
            row["outcome"] == "interrupted" and row["number"] not in retried for row in rows.values()
        )
        study.status = "interrupted" if stopped else "finished" if study.trials_done else "failed"
    if (best := study.path / "best.yml").exists():
        with reading(best, _REWRITTEN):
            ((env, entry),) = read_settings_file(best).items()
            study.env, study.objective = str(env), Objective(*entry.get("objective", "max").split(" ", 1))
            if number := re.match(r"# Trial (\d+)", best.read_text("utf-8")):
                row = rows[int(number[1])]
                if math.isfinite(score := float(row["confirmed"] or row["value"])):
                    study.best_trial, study.score = int(number[1]), score
