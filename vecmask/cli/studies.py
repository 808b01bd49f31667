"""Carry out `vecmask train -optimize` and `vecmask train --seeds`."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from vecmask.cli.output import program, say
from vecmask.cli.trial_table import LiveTrialTable, describe_settings
from vecmask.config.expressions import as_text
from vecmask.config.plan import Plan
from vecmask.config.run_config import RunConfig
from vecmask.config.study_config import StudyConfig
from vecmask.errors import StudyError, without_passwords
from vecmask.evaluation.statistics import mean_of
from vecmask.preflight.facts import EnvFacts
from vecmask.runs.record import command_line
from vecmask.runs.signals import StopSignals
from vecmask.tuning import confirm, storage
from vecmask.tuning.driver import Driver
from vecmask.tuning.executors import open_executor
from vecmask.tuning.outputs import write_outputs
from vecmask.tuning.study import Study
from vecmask.tuning.sweep import Sweep


@contextmanager
def _open_driver(flags: StudyConfig, config: RunConfig, plan: Plan) -> Iterator[Driver]:
    table = LiveTrialTable(config.verbose)
    with (
        table.live or nullcontext(),
        closing(open_executor(flags, plan, config.device, table)) as executor,
        StopSignals() as stop,
    ):
        yield Driver(executor, table, stop)


def run_sweep(flags: StudyConfig, config: RunConfig, plan: Plan, facts: EnvFacts | None) -> int:
    with _open_driver(flags, config, plan) as driver:
        driver.run(sweep := Sweep(flags.seeds, config, plan, facts, driver.executor.shares_disk))
    results = {name: sweep.results.get(name) for name in (f"seed {seed}" for seed in flags.seeds)}
    finished = [result for result in results.values() if result and result.status == "finished"]
    say(f"{len(finished)} of {len(results)} seeds finished.", "bold")
    for name, result in results.items():
        if result is not None:
            score = result.status if result.score is None else f"{result.score:,.2f}"
            say(f"  {name:<12} {score:>10}  {result.cause or result.folder or ''}")
    if scores := [result.score for result in finished if result.score is not None]:
        measure = f"of {config.eval_episodes} episodes" if config.eval_freq > 0 else "in training"
        interval = ", with its 95% interval over the seeds" * (len(scores) > 1)
        say(f"Mean reward {mean_of(scores)} (final reward {measure}{interval})", "bold")
    if details := next((result.details for result in results.values() if result and result.details), ""):
        say(details, stderr=True)
    if len(finished) < len(results):
        say("To finish the sweep, run the same command with --resume.")
    return 128 + driver.stop.number if driver.stop.number else int(len(finished) < len(results))


def run_study(flags: StudyConfig, config: RunConfig, plan: Plan, facts: EnvFacts | None) -> int:
    every = max(config.n_timesteps // flags.evaluations_in(config.n_timesteps), 1)
    config = replace(config, seed=plan.config.seed, eval_freq=every)
    with _open_driver(flags, config, plan) as driver:
        store, name, folder = storage.open_to_tune(flags, config)
        study = Study(store, name, flags, config, facts, driver)
        say(f"Study {name}, in {store.label}: {len(study.read(study.trials))} trials so far.")
        for note in _notes(study):
            driver.table.note(note)
        driver.run(study)
        if flags.confirm and not study.keeps_failing:
            confirm.confirm(study, driver)
        ranked = confirm.ranking(study)
    _show_ranking(study, ranked)
    for note in write_outputs(study, ranked, folder):
        say(note, "yellow")
    _show_best(study.config, ranked, folder)
    if driver.stop.number:
        say(f"To go on, run the same command with --study-name {command_line([name])}.")
        return 128 + driver.stop.number
    if study.keeps_failing or (study.failures and not ranked):
        last = study.failures[-1]
        cause = f"{last.cause}\n{last.details}"
        raise StudyError(f"{len(study.failures)} trials in a row failed. The last: {cause}")
    if flags.confirm and ranked and not any(candidate.is_confirmed for candidate in ranked):
        raise StudyError(
            "no trial came through --confirm. Fix what made the retrains fail, and run it again."
        )
    return 0 if confirm.best_of(ranked) else 1


def _notes(study: Study) -> Iterator[str]:
    if study.config.tensorboard_log or study.config.track:
        yield "Trials do not log to TensorBoard or Weights & Biases."
    if study.flags.storage and not study.flags.study_name:
        yield "With no --study-name, no other command can join this study."
    if study.flags.max_total_trials and not study.storage.can_lock:
        yield "This kind of database has no lock here, so several commands may pass --max-total-trials."


def _show_ranking(study: Study, ranked: list[confirm.Candidate]) -> None:
    trials = study.read(study.trials)
    outcomes = Counter(trial.user_attrs.get("outcome", trial.state.name.lower()) for trial in trials)
    counts = ", ".join(f"{count} {name}" for name, count in outcomes.items())
    say(f"{outcomes.total()} trials: {counts}", "bold")
    for place, candidate in enumerate(ranked):
        if place < max(study.flags.confirm, 3) or candidate.confirmed:
            scores, failed = candidate.fresh_scores, candidate.confirmed.count(None)
            fresh = f"  on {len(scores)} fresh seeds: {mean_of(scores)}" if scores else ""
            fresh += f"  {failed} of {len(candidate.confirmed)} retrains failed" if failed else ""
            fresh = fresh or "  its settings crashed when retrained" * candidate.crashes
            say(f"  trial {candidate.number:<5} {candidate.score:>10,.2f}{fresh}")
    lowest = min((one.score for one in ranked if one.confirmed), default=math.inf)
    if not study.flags.confirm:  # A confirmed score may have been luck that no new trial reaches.
        lowest = min([lowest, *(one.fresh_mean for one in ranked[:1] if one.fresh_mean is not None)])
    untried = [one for one in ranked if not one.confirmed and not one.crashes]
    rivals = [str(one.number) for one in untried if one.score > lowest or one is ranked[0]]
    if rivals and lowest < math.inf:
        which = ", ".join(rivals[:5])
        say(f"Not retrained on fresh seeds: trial {which}. --confirm compares like with like.", "yellow")


def _show_best(config: RunConfig, ranked: list[confirm.Candidate], folder: Path) -> None:
    if (best := confirm.best_of(ranked)) is None:
        why = "Every retrain failed" if ranked else "No trial is complete"
        say(f"{why}, so there is no best one. {folder / 'trials.csv'} has the trials and their causes.")
        return
    say(f"Best trial: {best.number}, with {describe_settings(best.settings)}")
    say(f"Results are in {folder}. To train with the best settings:")
    words = ["--algo", config.algo, "--env", config.env, "-conf", str(folder / "best.yml")]
    words += ["--gym-packages", *config.gym_packages] if config.gym_packages else []
    words += ["--vec-env", config.vec_env] if config.vec_env != "auto" else []
    words += ["--learner", config.learner] if config.learner != "auto" else []
    words += ["-i", config.trained_agent] if config.trained_agent else []
    if kwargs := without_passwords(dict(config.eval_env_kwargs or {})):
        words += ["--eval-env-kwargs", *(f"{key}:{as_text(value)}" for key, value in kwargs.items())]
    say("  " + command_line([*program("train"), *words]))
