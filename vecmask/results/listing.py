"""The entries of `vecmask ls`."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vecmask.config.differences import differences
from vecmask.results.finding import Note, find
from vecmask.results.studies import StudySummary, summarize_study
from vecmask.results.summary import RunSummary, summarize


@dataclass
class Entry:
    """A run or a study. What it does not have, or does not tell, is None.

    :param scored_by: "evaluation" or "training"
    :param settings: the text of its value at each path where the runs of its env and algorithm differ
    """

    kind: str
    path: Path
    name: str | None
    algo: str
    env: str | None
    status: str
    seed: int | None
    score: float | None
    objective: str
    error: str | None
    scored_by: str | None = None
    illegal_actions: int = 0
    episodes_without_objective: int = 0
    num_timesteps: int | None = None
    total_timesteps: int | None = None
    trials: int | None = None
    total_trials: int | None = None
    best_trial: int | None = None
    settings: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, kind: str, one: RunSummary | StudySummary, **own: Any) -> "Entry":
        shared = one.path, one.name, one.algo, one.env, one.status, one.seed, one.score
        return cls(kind, *shared, str(one.objective), one.error, **own)

    def as_json(self) -> dict[str, Any]:
        settings = {path: text or None for path, text in self.settings.items()}
        return vars(self) | {"path": str(self.path), "settings": settings}


def entries_in(root: Path, note: Note) -> list[Entry]:
    """The runs, and then the studies."""
    found = find(root, note)
    runs = [summarize(path, note) for path in found.runs]
    alike = defaultdict(list)
    for run in runs:
        if run.settings:
            alike[run.env, run.algo].append(run)
    varied = {
        run.path: own
        for group in alike.values()
        for run, own in zip(group, differences([run.settings for run in group]), strict=True)
    }
    entries = [_of_run(run, varied.get(run.path, {})) for run in runs]
    return entries + [_of_study(summarize_study(path)) for path in found.studies]


def _of_run(run: RunSummary, settings: dict[str, str]) -> Entry:
    return Entry.of(
        "run",
        run,
        scored_by=None if run.score is None else run.scored_by,
        illegal_actions=run.held_out[0].illegal_actions if run.held_out else 0,
        episodes_without_objective=run.held_out[0].lacking if run.held_out else 0,
        num_timesteps=None if run.status == "damaged" else run.steps,
        total_timesteps=run.total_steps,
        settings=settings,
    )


def _of_study(study: StudySummary) -> Entry:
    trials = None if study.status in ("damaged", "unfinished") else study.trials_done
    return Entry.of(
        "study", study, trials=trials, total_trials=study.total_trials, best_trial=study.best_trial
    )
