"""Carry out `vecmask train -optimize` and `vecmask train --seeds`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from vecmask.cli.output import program, say
from vecmask.cli.trial_table import LiveTrialTable, describe_settings
from vecmask.config.plan import Plan
from vecmask.config.run_config import RunConfig
from vecmask.config.study_config import StudyConfig
from vecmask.errors import StudyError
from vecmask.preflight.facts import EnvFacts
from vecmask.results.statistics import mean_of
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
    try:
        with _open_driver(flags, config, plan) as driver:
            store, name, folder = storage.open_to_tune(flags, config)
            study = Study(store, name, flags, config, facts, driver.table)
            say(f"Study {name}, in {store.label}: {len(study.trials())} trials so far.")
            for note in _notes(study):
                driver.table.note(note)
            driver.run(study)
            if flags.confirm and not study.keeps_failing:
                confirm.confirm(study, driver)
        ranked = confirm.ranking(study)
        for note in write_outputs(study, ranked, folder):
            say(note, "yellow")
        _show_study(study, ranked, folder)
    except storage.STORAGE_ERRORS as error:
        what = f"the study's storage failed: {storage.explain(error)}."
        raise StudyError(f"{what} Its finished trials stand; run the command again.") from None
    if driver.stop.number:
        say(f"To go on, run the same command with --study-name {command_line([name])}.")
        return 128 + driver.stop.number
    if study.keeps_failing or (study.failures and not ranked):
        last = study.failures[-1]
        cause = f"{last.cause}\n{last.details}"
        raise StudyError(f"{len(study.failures)} trials in a row failed. The last: {cause}")
    return 0 if ranked else 1


def _notes(study: Study) -> Iterator[str]:
    if study.config.tensorboard_log or study.config.track:
        yield "Trials do not log to TensorBoard or Weights & Biases."
    if study.flags.storage and not study.flags.study_name:
        yield "With no --study-name, no other command can join this study."
    if study.flags.max_total_trials and not study.storage.can_lock:
        yield "This kind of database has no lock here, so several commands may pass --max-total-trials."


def _show_study(study: Study, ranked: list[confirm.Candidate], folder: Path) -> None:
    outcomes = Counter(trial.user_attrs.get("outcome", trial.state.name.lower()) for trial in study.trials())
    counts = ", ".join(f"{count} {name}" for name, count in outcomes.items())
    say(f"{outcomes.total()} trials: {counts}", "bold")
    if not ranked:
        say(f"No trial is complete, so there is no best one. {folder / 'trials.csv'} has the causes.")
        return
    for candidate in ranked[: max(study.flags.confirm, 3)]:
        scores = [score for score in candidate.confirmed if score is not None]
        failed = len(candidate.confirmed) - len(scores)
        fresh = f"  on {len(scores)} fresh seeds: {mean_of(scores)}" if scores else ""
        fresh += f"  {failed} failed" if failed else ""
        say(f"  trial {candidate.number:<5} {candidate.score:>10,.2f}{fresh}")
    config = study.config
    say(f"Best trial: {ranked[0].number}, with {describe_settings(ranked[0].settings)}")
    say(f"Results are in {folder}. To train with the best settings:")
    words = ["--algo", config.algo, "--env", config.env, "-conf", str(folder / "best.yml")]
    words += ["--gym-packages", *config.gym_packages] if config.gym_packages else []
    words += ["--vec-env", config.vec_env] if config.vec_env != "auto" else []
    say("  " + command_line([*program("train"), *words]))
