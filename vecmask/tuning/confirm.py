"""Retrain a study's best trials on fresh seeds. The best score of many is partly luck."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from optuna.trial import TrialState

from vecmask.runs.signals import StopSignals
from vecmask.tuning.driver import Executor, JobList, TrialTable, drive
from vecmask.tuning.space import settings_of
from vecmask.tuning.study import Study, derived_seed, job_for

FRESH_SEEDS = 3


@dataclass
class Candidate:
    """`confirmed` has a score for each fresh seed, or None where that run failed."""

    number: int
    score: float
    settings: dict[str, Any]
    confirmed: list[float | None] = field(default_factory=list)

    @property
    def rank(self) -> tuple[bool, float, float]:
        scores = [-np.inf if score is None else score for score in self.confirmed]
        return bool(scores), float(np.mean(scores)) if scores else 0.0, self.score


def ranking(study: Study) -> list[Candidate]:
    """The complete trials, the best first: by their fresh seeds where they have had any."""
    attributes = study.optuna.user_attrs
    candidates = [
        Candidate(
            trial.number,
            trial.values[0],
            settings_of(trial, study.config),
            attributes.get(f"confirmed_{trial.number}", []),
        )
        for trial in study.trials(TrialState.COMPLETE)
    ]
    return sorted(candidates, key=lambda candidate: candidate.rank, reverse=True)


def confirm(study: Study, executor: Executor, board: TrialTable, stop: StopSignals) -> None:
    """All get the same seeds. The scores are kept in the study, so no trial is retrained twice."""
    study_config, config = study.study_config, study.config
    seeds = study_config.seeds or [derived_seed(config.seed, turn, 2) for turn in range(FRESH_SEEDS)]
    top = sorted(ranking(study), key=lambda candidate: -candidate.score)[: study_config.confirm]
    top = [candidate for candidate in top if len(candidate.confirmed) < len(seeds)]
    jobs = {
        _name(candidate, seed): job_for(
            config, study.facts, candidate.settings, seed, f"trial {candidate.number}"
        )
        for candidate in top
        for seed in seeds
    }
    drive(job_list := JobList(jobs), executor, board, stop)
    for candidate in top:
        results = [job_list.results.get(_name(candidate, seed)) for seed in seeds]
        if all(result and result.status != "interrupted" for result in results):
            study.optuna.set_user_attr(
                f"confirmed_{candidate.number}", [result and result.score for result in results]
            )


def _name(candidate: Candidate, seed: int) -> str:
    return f"trial {candidate.number}, seed {seed}"
