"""Keep a study's study.json current, so that `vecmask ls` need not open its storage."""

import json
import math
import secrets
from collections import Counter
from pathlib import Path
from types import TracebackType

from optuna.trial import FrozenTrial, TrialState

from vecmask.errors import SaveError, saving
from vecmask.locks import Lock, remove
from vecmask.redaction import without_passwords
from vecmask.results.studies import LOCK_PREFIX, SUMMARY_FILE
from vecmask.runs.files import write_text
from vecmask.tuning.confirm import Candidate, best_of
from vecmask.tuning.driver import Driver
from vecmask.tuning.study import Study


class SummaryWriter:
    """While it is entered it holds a lock in the folder, by which a live study is told from a killed one."""

    def __init__(self, study: Study, folder: Path, driver: Driver) -> None:
        self._study, self._folder, self._driver = study, folder, driver
        self._lock = Lock(folder / f"{LOCK_PREFIX}{secrets.token_hex(4)}")
        self._progress: dict[str, object] = {}
        self._total, self._written, self._has_complained = 0, "", False

    def __enter__(self) -> "SummaryWriter":
        study, flags = self._study, self._study.flags
        trials = study.read(study.trials)
        done = sum(trial.state in (TrialState.COMPLETE, TrialState.PRUNED) for trial in trials)
        self._total = flags.max_total_trials or done + flags.n_trials
        with saving(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        study.on_trials = self.update
        self.update(trials)
        return self

    def update(self, trials: list[FrozenTrial]) -> None:
        sign = self._study.config.objective.sign
        scores = {one.number: one.value for one in trials if one.state == TrialState.COMPLETE}
        best = max(scores, key=lambda number: sign * (scores[number] or 0.0), default=None)
        self._set(trials, best, None if best is None else scores[best])
        self._write("running")

    def conclude(self, ranked: list[Candidate]) -> None:
        """The ranking has the last word on the best trial, since it knows of `--confirm`."""
        trials = self._study.read(self._study.trials)
        if (best := best_of(ranked)) is None:
            self._set(trials, None, None)
        else:
            self._set(trials, best.number, best.score if best.fresh_mean is None else best.fresh_mean)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._driver.stop.number or not isinstance(error, Exception | None):
            status = "interrupted"
        elif error or self._study.keeps_failing or self._progress["best_trial"] is None:
            status = "failed"
        else:
            status = "finished"
        try:
            self._write(status)
        finally:
            self._lock.release()
            remove(self._lock.path)

    def _set(self, trials: list[FrozenTrial], best: int | None, score: float | None) -> None:
        self._progress = {
            "trials": Counter(trial.state.name.lower() for trial in trials),
            "total_trials": self._total,
            "best_trial": best,
            "score": score if score is not None and math.isfinite(score) else None,
        }

    def _write(self, status: str) -> None:
        """A study is not ended for the sake of its listing."""
        config = self._study.config
        about: dict[str, object] = {
            "name": self._study.optuna.study_name,
            "algo": config.algo,
            "env": config.env,
        }
        about |= {"seed": config.seed, "objective": str(config.objective), "status": status}
        text = json.dumps(without_passwords(about | self._progress), indent=2) + "\n"
        try:
            if text != self._written:
                write_text(self._folder / SUMMARY_FILE, text)
                self._written = text
        except SaveError as error:
            if not self._has_complained:
                self._driver.table.note(f"{error} The study goes on, but `vecmask ls` may be behind.")
            self._has_complained = True
