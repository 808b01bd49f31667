"""Carry out `vecmask train -optimize` and `vecmask train --seeds`."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from vecmask.config.backends import resets_as_one
from vecmask.config.expressions import as_text
from vecmask.config.objective import REWARD
from vecmask.config.plan import Plan
from vecmask.config.run_config import RunConfig
from vecmask.config.study_config import StudyConfig
from vecmask.display import scores
from vecmask.display.output import program, say
from vecmask.display.trial_table import LiveTrialTable, describe_scores, describe_settings
from vecmask.errors import StudyError, without_passwords
from vecmask.evaluation.instances import CONFIRMATION, FINAL
from vecmask.evaluation.results import Measures
from vecmask.evaluation.statistics import mean_of
from vecmask.preflight.evaluation import too_few_evaluations
from vecmask.preflight.facts import EnvFacts
from vecmask.preflight.resume import with_entry_of_its_run
from vecmask.preflight.stages import with_eval_episodes
from vecmask.runs.record import command_line
from vecmask.runs.signals import StopSignals
from vecmask.tuning import baselines, confirm, storage
from vecmask.tuning.driver import Driver
from vecmask.tuning.executors import open_executor
from vecmask.tuning.jobs import Result
from vecmask.tuning.outputs import write_outputs
from vecmask.tuning.study import Study
from vecmask.tuning.sweep import Sweep


@contextmanager
def _open_driver(flags: StudyConfig, config: RunConfig, plan: Plan) -> Iterator[Driver]:
    table = LiveTrialTable(config)
    with (
        table.live or nullcontext(),
        closing(open_executor(flags, plan, config.device, table)) as executor,
        StopSignals() as stop,
    ):
        yield Driver(executor, table, stop)


def run_sweep(flags: StudyConfig, config: RunConfig, plan: Plan, facts: EnvFacts | None) -> int:
    # A sweep that an upgrade has interrupted keeps its entry, for the seeds that have not begun too.
    planned = with_eval_episodes(with_entry_of_its_run(replace(plan.config, resume=config.resume)))
    config, plan = with_eval_episodes(with_entry_of_its_run(config)), replace(plan, config=planned)
    with _open_driver(flags, config, plan) as driver:
        sweep = Sweep(flags.seeds, config, plan, facts, driver.executor.shares_disk)
        played = baselines.for_sweep(config, facts, driver)
        sweep.share(played)
        driver.run(sweep)
    results = {name: sweep.results.get(name) for name in (f"seed {seed}" for seed in flags.seeds)}
    finished = [result for result in results.values() if result and result.status == "finished"]
    say(f"{len(finished)} of {len(results)} seeds finished.", "bold")
    for name, result in results.items():
        if result is not None:
            found = describe_scores(result.score, result.means, config.objective) or result.status
            say(f"  {name:<12} {found}  {result.cause or result.folder or ''}")
    _show_means(config, finished)
    _show_baselines(played.get(FINAL, {}), "the same instances")
    if details := next((result.details for result in results.values() if result and result.details), ""):
        say(details, stderr=True)
    if len(finished) < len(results):
        say("To finish the sweep, run the same command with --resume.")
    return 128 + driver.stop.number if driver.stop.number else int(len(finished) < len(results))


def _show_means(config: RunConfig, finished: list[Result]) -> None:
    ranked_by = config.objective.measure
    episodes = f"of {config.eval_episodes} episodes" if config.eval_freq > 0 else "in training"
    for name in dict.fromkeys([ranked_by, REWARD, *config.metrics]):
        values = [one.score if name == ranked_by else one.means.get(name) for one in finished]
        if known := [value for value in values if value is not None and not math.isnan(value)]:
            how = f"final {name} {episodes}" + ", with its 95% interval over the seeds" * (len(known) > 1)
            how += f"; only {len(known)} of {len(values)} seeds have one" * (len(known) < len(values))
            say(f"Mean {name} {mean_of(known)} ({how})", "bold" * (name == ranked_by))


def _show_baselines(played: dict[str, Measures], instances: str) -> None:
    if played:
        say(f"Baselines on {instances}, with 95% intervals over the episodes:", "bold")
    for name, measures in played.items():
        say(f"  {name:<12} {scores.means(measures)}")


def run_study(flags: StudyConfig, config: RunConfig, plan: Plan, facts: EnvFacts | None) -> int:
    every = max(config.n_timesteps // flags.evaluations_in(config.n_timesteps), 1)
    config = replace(config, seed=plan.config.seed, eval_freq=every)
    if resets_as_one(plan.vec_env):  # Left open, the number would follow each trial's n_envs.
        left_open = tuple(name for name in config.left_open if name != "n_eval_envs")
        config = replace(config, n_eval_envs=plan.config.n_eval_envs, left_open=left_open)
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
        best = confirm.best_of(ranked)
        held_out = CONFIRMATION if best and best.is_confirmed else FINAL
        played = baselines.for_trial(study, best, held_out, driver) if best else {}
    _show_ranking(study, ranked)
    _show_baselines(played, f"the instances of the {'trials' if held_out == FINAL else 'fresh seeds'}")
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
    for key, needed in too_few_evaluations(study.config, study.n_evaluations - 1):
        yield f"{key} cannot end a trial early with --n-evaluations below {needed + 1}."
    if study.flags.storage and not study.flags.study_name:
        yield "With no --study-name, no other command can join this study."
    if study.flags.max_total_trials and not study.storage.can_lock:
        yield "This kind of database has no lock here, so several commands may pass --max-total-trials."


def _show_ranking(study: Study, ranked: list[confirm.Candidate]) -> None:
    trials = study.read(study.trials)
    outcomes = Counter(trial.user_attrs.get("outcome", trial.state.name.lower()) for trial in trials)
    counts = ", ".join(f"{count} {name}" for name, count in outcomes.items())
    objective, sign = study.config.objective, study.config.objective.sign
    say(f"{outcomes.total()} trials: {counts}" + f". The best by {objective}:" * bool(ranked), "bold")
    for place, candidate in enumerate(ranked):
        if place < max(study.flags.confirm, 3) or candidate.confirmed:
            known, failed = candidate.fresh_scores, candidate.confirmed.count(None)
            fresh = f"  on {len(known)} fresh seeds: {mean_of(known)}" if known else ""
            fresh += f"  {failed} of {len(candidate.confirmed)} retrains failed" if failed else ""
            fresh = fresh or "  its settings crashed when retrained" * candidate.crashes
            own = describe_scores(candidate.score, candidate.means, objective)
            say(f"  trial {candidate.number:<5} {own}{fresh}")
    lowest = min((sign * one.score for one in ranked if one.confirmed), default=math.inf)
    if not study.flags.confirm:  # A confirmed score may have been luck that no new trial reaches.
        lowest = min([lowest, *(sign * one.fresh_mean for one in ranked[:1] if one.fresh_mean is not None)])
    untried = [one for one in ranked if not one.confirmed and not one.crashes]
    rivals = [str(one.number) for one in untried if sign * one.score > lowest or one is ranked[0]]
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
