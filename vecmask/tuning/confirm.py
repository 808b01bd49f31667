"""Retrain a study's best trials on fresh seeds. The best score of many is partly luck."""

from dataclasses import dataclass, field

import numpy as np
from optuna.trial import TrialState

from vecmask.config.references import Values
from vecmask.tuning.driver import Driver, JobList
from vecmask.tuning.space import settings_of
from vecmask.tuning.study import Study, derived_seed, job_for

FRESH_SEEDS = 3


@dataclass
class Candidate:
    """A complete trial. `confirmed` has its score on each fresh seed, or None where that run failed."""

    number: int
    score: float
    settings: Values
    confirmed: list[float | None] = field(default_factory=list)

    @property
    def rank(self) -> tuple[bool, float, float]:
        scores = [-np.inf if score is None else score for score in self.confirmed]
        return bool(scores), float(np.mean(scores)) if scores else 0.0, self.score


def ranking(study: Study) -> list[Candidate]:
    """The complete trials, the best first: by their fresh seeds where they have had any."""
    attributes, candidates = study.optuna.user_attrs, []
    for trial in study.trials(TrialState.COMPLETE):
        confirmed = attributes.get(f"confirmed_{trial.number}", [])
        settings = settings_of(trial, study.config)
        candidates.append(Candidate(trial.number, trial.values[0], settings, confirmed))
    return sorted(candidates, key=lambda candidate: candidate.rank, reverse=True)


def confirm(study: Study, driver: Driver) -> None:
    """Retrain the top trials, all on the same seeds. The study keeps the scores, so none is trained twice."""
    config = study.config
    seeds = study.flags.seeds or [derived_seed(config.seed, turn, 2) for turn in range(FRESH_SEEDS)]
    top = sorted(ranking(study), key=lambda trial: -trial.score)[: study.flags.confirm]
    top = [trial for trial in top if len(trial.confirmed) < len(seeds)]
    jobs = {
        _name(trial, seed): job_for(config, study.facts, trial.settings, seed, f"trial {trial.number}")
        for trial in top
        for seed in seeds
    }
    driver.run(job_list := JobList(jobs))
    for trial in top:
        results = [job_list.results.get(_name(trial, seed)) for seed in seeds]
        if all(result and result.status != "interrupted" for result in results):
            scores = [result and result.score for result in results]
            study.optuna.set_user_attr(f"confirmed_{trial.number}", scores)


def _name(trial: Candidate, seed: int) -> str:
    return f"trial {trial.number}, seed {seed}"
