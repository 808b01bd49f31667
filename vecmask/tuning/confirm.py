"""Retrain a study's best trials on fresh seeds and instances. The best score of many is partly luck."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from statistics import fmean

from optuna.trial import TrialState

from vecmask.config.references import Values
from vecmask.evaluation.comparison import ILLEGAL_ACTIONS
from vecmask.seeds import Stream, seeds_for
from vecmask.training.trainer import Scoring
from vecmask.tuning.driver import Driver, JobList
from vecmask.tuning.jobs import Result
from vecmask.tuning.space import settings_of
from vecmask.tuning.study import Study, job_for

FRESH_SEEDS = 3
ROUNDS = 5
"""How often the next best trials are retrained, while no trial has come through."""


@dataclass
class Candidate:
    """A complete trial. `confirmed` has its score on each fresh seed, or None where that run failed.

    :param means: its final model's reward and metrics
    :param crashes: every retrain of its settings failed, so it cannot be the best
    """

    number: int
    score: float
    settings: Values
    means: dict[str, float] = field(default_factory=dict)
    confirmed: list[float | None] = field(default_factory=list)
    crashes: bool = False

    @property
    def fresh_scores(self) -> list[float]:
        return [score for score in self.confirmed if score is not None]

    @property
    def fresh_mean(self) -> float | None:
        return fmean(self.fresh_scores) if self.fresh_scores else None

    @property
    def is_confirmed(self) -> bool:
        return bool(self.confirmed) and None not in self.confirmed


def ranking(study: Study) -> list[Candidate]:
    """The complete trials, the best first.

    Confirmed trials go by their fresh seeds and before the others, but for a later trial that beats both
    scores of the best of them. Those that took illegal actions follow, and then those with a failed retrain.
    """
    candidates, sign = _by_score(study), study.config.objective.sign

    def when_retrained(candidate: Candidate) -> float:
        return -math.inf if candidate.fresh_mean is None else sign * candidate.fresh_mean

    confirmed = sorted((one for one in candidates if one.is_confirmed), key=when_retrained, reverse=True)
    bar = max(sign * confirmed[0].score, when_retrained(confirmed[0])) if confirmed else math.inf
    untried = [one for one in candidates if not one.confirmed and not one.crashes]
    failed = [one for one in candidates if None in one.confirmed or one.crashes]
    in_order = [
        *(one for one in untried if sign * one.score > bar),
        *confirmed,
        *(one for one in untried if sign * one.score <= bar),
    ]
    in_order.sort(key=lambda candidate: ILLEGAL_ACTIONS in candidate.means)
    return [*in_order, *sorted(failed, key=when_retrained, reverse=True)]


def best_of(ranked: list[Candidate]) -> Candidate | None:
    return next((candidate for candidate in ranked if not candidate.crashes), None)


def _by_score(study: Study) -> list[Candidate]:
    attributes, candidates = study.read(lambda: study.optuna.user_attrs), []
    for trial in study.read(partial(study.trials, TrialState.COMPLETE)):
        confirmed = attributes.get(f"confirmed_{trial.number}", [])
        settings, means = settings_of(trial, study.config), trial.user_attrs.get("means", {})
        candidates.append(Candidate(trial.number, trial.values[0], settings, means, confirmed))
    crashed = [one.settings for one in candidates if one.confirmed and not one.fresh_scores]
    for one in candidates:
        one.crashes = not one.fresh_scores and one.settings in crashed
    sign = study.config.objective.sign
    return sorted(candidates, key=lambda trial: (ILLEGAL_ACTIONS in trial.means, -sign * trial.score))


def confirm(study: Study, driver: Driver) -> None:
    """Retrain the top trials, all on the same seeds. The study keeps the scores, so none is trained twice.

    A trial whose retrain failed under an earlier command is tried again: the cause may have been fixed.
    """
    seeds = study.flags.seeds or tuple(seeds_for(Stream.CONFIRMING_RUN, study.config.seed, count=FRESH_SEEDS))
    waiting = _by_score(study)
    for _ in range(ROUNDS):
        top, waiting = waiting[: study.flags.confirm], waiting[study.flags.confirm :]
        _retrain([one for one in top if len(one.fresh_scores) < len(seeds)], seeds, study, driver)
        if not top or driver.stop.number or any(one.is_confirmed for one in top):
            return
        waiting = [one for one in waiting if all(one.settings != failed.settings for failed in top)]


def _retrain(trials: list[Candidate], seeds: tuple[int, ...], study: Study, driver: Driver) -> None:
    # Nothing is pruned here, so evaluations on the way are of use only to what may stop a run.
    may_stop = any(study.config.get(key) is not None for key in ("stop_at", "stop_patience", "callback"))
    scoring, jobs = Scoring((study.n_evaluations - 1) * may_stop, Stream.CONFIRMATION), {}
    for trial, seed in product(trials, seeds):
        job = job_for(study.config, study.facts, trial.settings, seed, f"trial {trial.number}")
        jobs[_name(trial, seed)] = replace(job, scoring=scoring)
    driver.run(job_list := JobList(jobs))
    for trial in trials:
        results = [job_list.results.get(_name(trial, seed), Result("interrupted")) for seed in seeds]
        if all(result.status != "interrupted" for result in results):
            trial.confirmed = [result.as_scored().score for result in results]
            record = partial(study.optuna.set_user_attr, f"confirmed_{trial.number}", trial.confirmed)
            study.backlog.write(record, f"trial {trial.number} scored {trial.confirmed} on fresh seeds")


def _name(trial: Candidate, seed: int) -> str:
    return f"trial {trial.number}, seed {seed}"
