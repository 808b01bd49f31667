"""Which trial is a study's best. The best score of many is partly luck, so `--confirm` retrains the top ones.

They are retrained on fresh seeds and scored on fresh instances. Last, the best one meets the baselines.
"""

import hashlib
import json
import math
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np
from optuna.trial import TrialState

from vecmask.config.declarations import Tag
from vecmask.config.references import Values
from vecmask.config.run_config import Objective
from vecmask.config.settings import keys_with
from vecmask.play.standings import Flaws, Standing, Standings
from vecmask.play.verdicts import ILLEGAL_ACTIONS, Paired, Scores
from vecmask.run.record import fixed_settings
from vecmask.seeds import Stream, seeds_for
from vecmask.training.run_evaluator import Played
from vecmask.training.trainer import Scoring
from vecmask.tuning.driver import Driver
from vecmask.tuning.jobs import Job, Result
from vecmask.tuning.space import settings_of
from vecmask.tuning.study import Study

FRESH_SEEDS = 3
_ONLY_IN_THE_VERDICT = ("baselines", "test_instances")
ROUNDS = 5
"""How often the next best trials are retrained, while no trial has come through."""


@dataclass
class Candidate:
    """A complete trial.

    :param means: its final model's reward and metrics
    :param confirmed: its score on each fresh seed, or None where that run failed
    :param crashes: every retrain of its settings failed, so it cannot be the best
    """

    number: int
    score: float
    settings: Values
    means: dict[str, float] = field(default_factory=dict)
    confirmed: list[float | None] = field(default_factory=list)
    crashes: bool = False

    @property
    def name(self) -> str:
        return f"trial {self.number}"

    @property
    def fresh_scores(self) -> list[float]:
        return [score for score in self.confirmed if score is not None]

    @property
    def fresh_mean(self) -> float | None:
        return fmean(self.fresh_scores) if self.fresh_scores else None

    @property
    def final_score(self) -> float:
        """Its mean on the fresh seeds, or else its own score."""
        if self.fresh_mean is None:
            return self.score
        return self.fresh_mean

    @property
    def is_confirmed(self) -> bool:
        return bool(self.confirmed) and None not in self.confirmed

    @property
    def took_illegal_actions(self) -> bool:
        return ILLEGAL_ACTIONS in self.means


def ranking(study: Study) -> list[Candidate]:
    """Return the complete trials, the best first.

    Confirmed trials go by their fresh seeds and before the others, but for a later trial that beats both
    scores of the best of them. Those that took illegal actions follow, and then those with a failed retrain.
    """
    sign = study.config.objective.sign

    def fresh_merit(candidate: Candidate) -> float:
        if candidate.fresh_mean is None:
            return -math.inf
        return sign * candidate.fresh_mean

    confirmed, failed, untried = [], [], []
    for candidate in _by_score(study):
        if candidate.is_confirmed:
            confirmed.append(candidate)
        elif candidate.confirmed or candidate.crashes:
            failed.append(candidate)
        else:
            untried.append(candidate)
    confirmed.sort(key=fresh_merit, reverse=True)
    failed.sort(key=fresh_merit, reverse=True)

    bar = math.inf
    if confirmed:
        bar = max(sign * confirmed[0].score, fresh_merit(confirmed[0]))
    above = [candidate for candidate in untried if sign * candidate.score > bar]
    below = [candidate for candidate in untried if sign * candidate.score <= bar]
    return sorted(above + confirmed + below, key=lambda candidate: candidate.took_illegal_actions) + failed


def best_of(ranked: list[Candidate]) -> Candidate | None:
    return next((candidate for candidate in ranked if not candidate.crashes), None)


def _by_score(study: Study) -> list[Candidate]:
    """Return the complete trials by their own scores, those that took illegal actions last."""
    attributes = study.read(lambda: study.optuna.user_attrs)
    candidates = [
        Candidate(
            trial.number,
            trial.values[0],
            settings_of(trial, study.config),
            trial.user_attrs.get("means", {}),
            attributes.get(f"confirmed_{trial.number}", []),
        )
        for trial in study.read(partial(study.trials, TrialState.COMPLETE))
    ]
    unproven = [candidate for candidate in candidates if not candidate.fresh_scores]
    crashed = [candidate.settings for candidate in unproven if candidate.confirmed]
    for candidate in unproven:
        candidate.crashes = candidate.settings in crashed
    sign = study.config.objective.sign
    return sorted(candidates, key=lambda candidate: (candidate.took_illegal_actions, -sign * candidate.score))


def confirm(study: Study, driver: Driver) -> None:
    """Retrain the top trials, all on the same seeds. The study keeps the scores, so none is trained twice.

    A trial whose retrain failed under an earlier command is tried again: the cause may have been fixed.
    """
    seeds = study.flags.seeds or tuple(seeds_for(Stream.CONFIRMING_RUN, study.config.seed, count=FRESH_SEEDS))
    count = study.flags.confirm
    waiting = _by_score(study)
    attributes = study.read(lambda: study.optuna.user_attrs)

    def has_other_seeds(trial: Candidate) -> bool:
        return not set(study.flags.seeds) <= set(attributes.get(f"seeds_{trial.number}", seeds))

    for _ in range(ROUNDS):
        top = waiting[:count]
        due = [trial for trial in top if len(trial.fresh_scores) < len(seeds) or has_other_seeds(trial)]
        _retrain(due, seeds, study, driver)
        if not top or driver.is_stopping or any(trial.is_confirmed for trial in top):
            return
        failed = [trial.settings for trial in top]
        waiting = [trial for trial in waiting[count:] if trial.settings not in failed]


def _retrain(trials: list[Candidate], seeds: tuple[int, ...], study: Study, driver: Driver) -> None:
    scoring = _scoring(study, Stream.CONFIRMATION)
    jobs = {
        f"{trial.name}, seed {seed}": study.job_for(trial.name, trial.settings, seed, scoring)
        for trial in trials
        for seed in seeds
    }
    all_results = driver.run_all(jobs)
    for trial in trials:
        results = [all_results[f"{trial.name}, seed {seed}"] for seed in seeds]
        if any(result.status == "interrupted" for result in results):
            continue
        trial.confirmed = [result.as_scored().score for result in results]
        study.backlog.write(partial(study.optuna.set_user_attr, f"seeds_{trial.number}", list(seeds)))
        record = partial(study.optuna.set_user_attr, f"confirmed_{trial.number}", trial.confirmed)
        study.backlog.write(record, f"{trial.name} scored {trial.confirmed} on fresh seeds")


def _scoring(study: Study, purpose: Stream) -> Scoring:
    """Nothing is pruned in a retrain, so evaluations on the way are of use only to what may stop a run."""
    config = study.config
    keys = set(keys_with(Tag.STOPS)) & set(keys_with(Tag.NEEDS_EVALUATION))
    if config.params.callback or any(config.hyperparams.get(key) is not None for key in keys):
        return Scoring(study.n_evaluations - 1, purpose)
    return Scoring(0, purpose)


class Showdown(NamedTuple):
    """The best trial's settings against the baselines.

    :param baselines: their scores, if one play of them has served all the seeds
    :param results: of each seed that has finished
    """

    baselines: dict[str, Scores]
    results: list[Result]

    def as_json(self) -> Values:
        """Return what the verdict is told from: the baselines' scores, and each seed's standings."""
        return {
            "baselines": {name: _scores_as_json(scores) for name, scores in self.baselines.items()},
            "seeds": [_standings_as_json(result.standings) for result in self.results],
        }

    @classmethod
    def from_json(cls, stored: Values, objective: Objective) -> "Showdown":
        baselines = {name: _scores_from_json(scores) for name, scores in stored["baselines"].items()}
        seeds = [_standings_from_json(rows, objective) for rows in stored["seeds"]]
        return cls(baselines, [Result("finished", standings=standings) for standings in seeds])


def against_the_baselines(best: Candidate, study: Study, driver: Driver) -> Showdown:
    """Train the best settings once more, and play them beside the baselines in that trial's env.

    The scores that made it the best have its luck in them, so this takes seeds and instances that picked
    nothing. If it fails, the study's results stand. The study keeps a whole verdict for the next command.
    """
    if not study.config.params.baselines:
        return Showdown({}, [])
    n_seeds = max(study.flags.trial_seeds, len(best.confirmed))
    scoring = _scoring(study, Stream.VERDICT)
    job = study.job_for(best.name, best.settings, study.config.seed, scoring)
    reported = {
        key: study.config.settings[key] for key in _ONLY_IN_THE_VERDICT if key in study.config.settings
    }
    job = job.with_flags(settings={**job.config.settings, **reported}, gives_verdict=True)

    key = f"verdict_{best.number}"
    question = _digest_of_question(job, n_seeds, study)
    stored = study.read(lambda: study.optuna.user_attrs).get(key)
    if stored is not None and stored["question"] == question:
        driver.table.note(f"The study has a verdict on {best.name} already, so that is not trained again.")
        return Showdown.from_json(stored, study.config.objective)
    showdown = _train_for_verdict(job, n_seeds, study, driver)
    if len(showdown.results) == n_seeds:
        verdict = {"question": question, **showdown.as_json()}
        study.backlog.write(partial(study.optuna.set_user_attr, key, verdict))
    return showdown


def _digest_of_question(job: Job, n_seeds: int, study: Study) -> str:
    """Return a hash of the settings and the code behind a verdict. Another `--seed` asks nothing new."""
    settings = fixed_settings(replace(job.config, seed=0))
    text = json.dumps([settings, job.config.learner, n_seeds, study.identity], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _train_for_verdict(job: Job, n_seeds: int, study: Study, driver: Driver) -> Showdown:
    played: Played = {}
    if study.can_share_baselines:
        result = driver.run_all({"baselines": replace(job, baselines_on=(Stream.VERDICT,))})["baselines"]
        if result.cause:
            driver.table.note(f"The baselines have no scores: {result.cause}")
            return Showdown({}, [])
        played = result.baselines
    job = replace(job, scoring=replace(job.scoring, baselines=played))
    seeds = seeds_for(Stream.VERDICT_RUN, study.config.seed, count=n_seeds)
    results = driver.run_all({f"verdict, seed {seed}": job.with_flags(seed=seed) for seed in seeds}).values()
    for cause in dict.fromkeys(result.cause for result in results if result.cause):
        driver.table.note(f"A run for the verdict has failed: {cause}")
    finished = [result for result in results if result.status == "finished"]
    return Showdown(played.get(Stream.VERDICT, {}), finished)


def _scores_as_json(scores: Scores) -> Values:
    return {
        "measures": {name: values.tolist() for name, values in scores.measures.items()},
        "starts": scores.starts.tolist(),
        "illegal_actions": int(scores.illegal_actions),
        "n_options": scores.n_options,
    }


def _scores_from_json(stored: Values) -> Scores:
    measures = {name: np.array(values, float) for name, values in stored["measures"].items()}
    return Scores(measures, np.array(stored["starts"]), stored["illegal_actions"], stored["n_options"])


def _standings_as_json(standings: Standings) -> list[Values]:
    return [
        {
            "part": key,
            "rival": rival,
            "paired": standing.paired.as_json(),
            "rivals_mean": standing.rivals_mean,
            "n_episodes": standing.n_episodes,
            "flaws": list(standing.flaws),
            "rivals_flaws": list(standing.rivals_flaws),
            "instances": standing.instances,
        }
        for (key, rival), standing in standings.items()
    ]


def _standings_from_json(rows: list[Values], objective: Objective) -> Standings:
    return {
        (row["part"], row["rival"]): Standing(
            row["rival"],
            Paired.from_json(row["paired"], objective),
            row["rivals_mean"],
            row["n_episodes"],
            Flaws(*row["flaws"]),
            Flaws(*row["rivals_flaws"]),
            row["instances"],
        )
        for row in rows
    }
