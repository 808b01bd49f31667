"""The files in a study's folder: best.yml, trials.csv and the plots at its end, and study.json as it goes."""

import importlib.util
import json
import math
import secrets
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from vecmask.config import yaml_files
from vecmask.config.expressions import as_text
from vecmask.config.references import MAIN, Values, as_json
from vecmask.config.run_config import REWARD, RunConfig
from vecmask.errors import SaveError, one_line, saving
from vecmask.locks import Lock, remove
from vecmask.redaction import without_passwords
from vecmask.run.catalog import LOCK_PREFIX, SUMMARY_FILE
from vecmask.run.files import replacing, write_csv, write_text
from vecmask.seeds import Stream
from vecmask.tuning.confirmation import Candidate, best_of
from vecmask.tuning.driver import Driver
from vecmask.tuning.storage import STORAGE_ERRORS
from vecmask.tuning.study import Study

_PLOT_SETTINGS: Any = {"text.parse_math": False, "interactive": False}
_PLOT_ERRORS = (ValueError, RuntimeError, ImportError, ZeroDivisionError, SaveError, *STORAGE_ERRORS)


def write_outputs(study: Study, ranked: list[Candidate], folder: Path) -> Iterator[str]:
    """Write the study's files, and yield a note for anything that could not be written."""
    best = best_of(ranked)
    if best is not None:
        yield from _write_best(study, best, folder / "best.yml")
    elif ranked:  # An earlier command's would name a trial that is now known to crash.
        (folder / "best.yml").unlink(missing_ok=True)
    _write_trials(study, ranked, folder / "trials.csv")
    if not ranked or study.flags.no_optim_plots:
        return
    if importlib.util.find_spec("matplotlib") is None:
        yield "The plots need matplotlib: pip install 'vecmask[report]'"
    else:
        yield from _plot(study, folder)


def best_config(study: Study, best: Candidate) -> RunConfig:
    """Return the best trial's config to train with, at full length: trials are often cut short with -n."""
    tuned = study.config
    config = tuned.with_paths(best.settings, "best").without("search")
    if study.purpose == Stream.HELD_OUT:  # That set has picked this trial, so it is held out no more.
        config = config.with_values({"eval_seed": tuned.params.eval_seed + 1})
    entrys_length = config.settings["n_timesteps"].overridden
    if entrys_length is not None:
        steps = config.with_values({"n_timesteps": entrys_length.value}).n_timesteps
        config = config.with_values({"n_timesteps": max(steps, tuned.n_timesteps)})
    if config.trained_agent:
        config = config.without("policy_kwargs")
    return config


def _write_best(study: Study, best: Candidate, path: Path) -> Iterator[str]:
    config = best_config(study, best)
    header = f"# Trial {best.number}, scored after {study.config.n_timesteps:,} steps.\n"
    if config.trained_agent:
        header += f"# Train it with -i {config.trained_agent!r}, which has the policy.\n"
    entry = _entry(config)
    objects = [key for key, value in entry.items() if not yaml_files.is_plain(value)]
    if objects:
        yield f"YAML cannot hold the Python objects in {', '.join(objects)}: best.yml has only their text."
    write_text(path, header + yaml_files.dump({config.env.removeprefix(f"{MAIN}:"): entry}))


def _entry(config: RunConfig) -> Values:
    """Return the settings as a YAML entry would have them."""
    entry = {key: setting.value for key, setting in config.settings.items()}
    for key, value in config.hyperparams.items():
        if isinstance(value, dict):
            # With a class or an array in it, as the text that the zoo takes too.
            is_data = yaml_files.is_plain(value) and as_json(value) == value
            entry[key] = value if is_data else as_text(value)
        elif (key.endswith(("_class", "policy")) and not isinstance(value, str)) or key == "train_freq":
            entry[key] = as_json(value)
    return entry


def _write_trials(study: Study, ranked: list[Candidate], path: Path) -> None:
    fresh_means = {candidate.number: candidate.fresh_mean for candidate in ranked}
    trials = study.read(study.trials)
    recorded = [name for trial in trials for name in trial.user_attrs.get("means", ())]
    measures = list(dict.fromkeys([REWARD, *study.config.metrics, *recorded]))
    write_csv(path, [_row(trial, fresh_means.get(trial.number), measures) for trial in trials])


def _row(trial: FrozenTrial, fresh_mean: float | None, measures: Sequence[str]) -> Values:
    attributes = without_passwords(trial.user_attrs)
    row: Values = {
        "number": trial.number,
        "state": trial.state.name,
        "value": trial.value,
        "confirmed": fresh_mean,
        "seconds": None if trial.duration is None else round(trial.duration.total_seconds(), 2),
    }
    for key in ("seed", "outcome", "cause", "retry_of", "stop_reason"):
        row[key] = attributes.get(key)
    if "by_seed" in attributes:
        row["by_seed"] = json.dumps(attributes["by_seed"])
    for name in measures:
        row[f"mean_{name}"] = attributes.get("means", {}).get(name)
    for path, value in attributes.get("settings", {}).items():
        row[path] = json.dumps(value) if isinstance(value, list | dict) else value
    for name, value in without_passwords(trial.params).items():
        row[f"params_{name}"] = value
    return row


def _plot(study: Study, folder: Path) -> Iterator[str]:
    import matplotlib
    from matplotlib import pyplot
    from optuna.visualization import matplotlib as plots

    drawings: dict[str, Callable] = {
        "history": plots.plot_optimization_history,
        "importance": plots.plot_param_importances,
    }
    for name, draw in drawings.items():
        theirs = set(pyplot.get_fignums())  # A notebook's own figures stay open.
        try:
            with warnings.catch_warnings(action="ignore"), matplotlib.rc_context(_PLOT_SETTINGS):
                figure = draw(study.optuna, target_name=study.config.objective.measure).figure
                with replacing(folder / f"{name}.png") as file:
                    figure.savefig(file, format="png", bbox_inches="tight", dpi=110)
        except _PLOT_ERRORS as error:
            yield f"There is no {name} plot: {one_line(error)}"
        finally:
            for number in set(pyplot.get_fignums()) - theirs:
                pyplot.close(number)


class SummaryWriter:
    """Keeps study.json current, so that `vecmask ls` need not open the study's storage.

    While it is entered it holds a lock in the folder, by which a live study is told from a killed one.
    """

    def __init__(self, study: Study, folder: Path, driver: Driver) -> None:
        self._study = study
        self._folder = folder
        self._driver = driver
        self._lock = Lock(folder / f"{LOCK_PREFIX}{secrets.token_hex(4)}")
        self._total_trials = 0
        self._progress: Values = {}
        self._written = ""
        self._has_complained = False

    def __enter__(self) -> "SummaryWriter":
        study = self._study
        trials = study.read(study.trials)
        done = [trial for trial in trials if trial.state in (TrialState.COMPLETE, TrialState.PRUNED)]
        self._total_trials = study.flags.max_total_trials or len(done) + study.flags.n_trials
        with saving(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        study.on_trials = self.update
        self.update(trials)
        return self

    def update(self, trials: list[FrozenTrial]) -> None:
        sign = self._study.config.objective.sign
        scores = {trial.number: trial.values[0] for trial in trials if trial.state == TrialState.COMPLETE}
        if scores:
            best = max(scores, key=lambda number: sign * scores[number])
            self._set_progress(trials, best, scores[best])
        else:
            self._set_progress(trials)
        self._write("running")

    def conclude(self, best: Candidate | None) -> None:
        """Take the ranking's last word on the best trial, since that knows of `--confirm`."""
        trials = self._study.read(self._study.trials)
        if best is None:
            self._set_progress(trials)
        else:
            self._set_progress(trials, best.number, best.final_score)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._driver.is_stopping or not isinstance(error, Exception | None):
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

    def _set_progress(
        self, trials: list[FrozenTrial], best: int | None = None, score: float = math.nan
    ) -> None:
        self._progress = {
            "trials": Counter(trial.state.name.lower() for trial in trials),
            "total_trials": self._total_trials,
            "best_trial": best,
            "score": score if math.isfinite(score) else None,
        }

    def _write(self, status: str) -> None:
        """Write the file if it has changed. A study is not ended for the sake of its listing."""
        config = self._study.config
        summary = {
            "name": self._study.optuna.study_name,
            "algo": config.algo,
            "env": config.env,
            "seed": config.seed,
            "objective": str(config.objective),
            "status": status,
            **self._progress,
        }
        text = json.dumps(without_passwords(summary), indent=2) + "\n"
        if text == self._written:
            return
        try:
            write_text(self._folder / SUMMARY_FILE, text)
            self._written = text
        except SaveError as error:
            if not self._has_complained:
                self._driver.table.note(f"{error} The study goes on, but `vecmask ls` may be behind.")
            self._has_complained = True
