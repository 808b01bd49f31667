"""Carry out a sweep or a study."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from vecmask.api.checking import Checked
from vecmask.api.launching import Ending
from vecmask.api.runs import Run
from vecmask.config.backends import resets_as_one
from vecmask.config.references import Values
from vecmask.display.output import say
from vecmask.display.study_view import (
    LiveTrialTable,
    notes_on,
    show_baselines,
    show_best,
    show_ranking,
    show_sweep,
)
from vecmask.errors import StudyError, counted
from vecmask.runs.provenance import git_state
from vecmask.seeds import Stream
from vecmask.training.signals import StopSignals
from vecmask.tuning import baselines, confirm, storage
from vecmask.tuning.driver import Driver
from vecmask.tuning.executors import open_executor
from vecmask.tuning.outputs import best_config, write_outputs
from vecmask.tuning.study import Study
from vecmask.tuning.summary import SummaryWriter
from vecmask.tuning.sweep import Combination, Sweep

if TYPE_CHECKING:
    import optuna


@dataclass(frozen=True)
class StudyResult:
    """What `tune` has found.

    :param name: the study's, with which another call goes on
    :param path: the folder of best.yml, trials.csv and the plots
    :param best_trial: its number
    :param best_score: its objective: the mean on the fresh seeds of `confirm`, or else its own score
    :param best_params: all its settings, with your objects among them, ready to be `train`'s `params`
    :param optuna: Optuna's own study, with every trial

    Example::

        study = vecmask.tune("ppo_mask", "Taxi-v4", n_timesteps=512, n_trials=1, no_optim_plots=True)
        print(study.best_score, study.optuna.trials[study.best_trial].params)
    """

    name: str
    path: Path
    best_trial: int
    best_score: float
    best_params: Values
    optuna: "optuna.Study" = field(repr=False)


@contextmanager
def _open_driver(checked: Checked) -> Iterator[Driver]:
    request, plan = checked.request, checked.plan
    table = LiveTrialTable(plan.config)
    with (
        table.live,
        closing(open_executor(request.study, plan, request.config.device, table)) as executor,
        StopSignals(may_exit=request.from_shell) as stop,
    ):
        yield Driver(executor, table, stop)


def run_sweep(checked: Checked) -> Ending:
    request = checked.request
    combinations = [
        Combination.of(label, config, report)
        for (label, report), config in zip(checked.reports.items(), checked.configs_of_jobs(), strict=True)
    ]
    with _open_driver(checked) as driver, closing(Sweep(combinations, request.seeds, driver)) as sweep:
        played = baselines.for_sweep(combinations, driver)
        sweep.share(played)
        driver.run(sweep)
    show_sweep(request, sweep, played)
    results = [result for one in sweep.ranking() for result in sweep.results_of(one).values()]
    runs = [Run(result.folder) for result in results if result.status == "finished" and result.folder]
    if driver.stop.number or len(runs) == len(sweep.names):
        return Ending(runs, driver.stop.number)
    failure = next(result for result in results if result.status != "finished")
    what = f"{len(sweep.names) - len(runs)} of {counted(len(sweep.names), 'run')} did not finish"
    return Ending(
        error=StudyError(f"{what}. The first: {failure.cause or failure.status}\n{failure.details}")
    )


def run_study(checked: Checked) -> Ending:
    request, plan, (config,) = checked.request, checked.plan, checked.configs_of_jobs()
    flags = request.study
    every = max(config.n_timesteps // flags.evaluations_in(config.n_timesteps), 1)
    config = replace(config, seed=plan.config.seed, eval_freq=every, is_trial=True)
    if resets_as_one(plan.vec_env):  # Left open, the number would follow each trial's n_envs.
        left_open = tuple(name for name in config.left_open if name != "n_eval_envs")
        config = replace(config, n_eval_envs=plan.config.n_eval_envs, left_open=left_open)
    with _open_driver(checked) as driver, ExitStack() as stack:
        store, name, folder = storage.open_to_tune(flags, config)
        commit = None if driver.executor.shares_disk else git_state(plan)
        study = Study(store, name, flags, config, checked.first.facts, driver, plan.identity, commit)
        summary = stack.enter_context(SummaryWriter(study, folder, driver))
        if config.verbose or request.from_shell:
            say(f"Study {name}, in {store.label}: {counted(len(study.read(study.trials)), 'trial')} so far.")
        for note in notes_on(study):
            driver.table.note(note)
        driver.run(study)
        if flags.confirm and not study.keeps_failing:
            confirm.confirm(study, driver)
        ranked = confirm.ranking(study)
        summary.conclude(ranked)
        best = confirm.best_of(ranked)
        is_confirmed = best is not None and best.is_confirmed
        purpose = Stream.CONFIRMATION if is_confirmed else study.purpose
        played = baselines.for_trial(study, best, purpose, driver) if best else {}
    for note in write_outputs(study, ranked, folder):
        say(note, "yellow")
    if config.verbose or request.from_shell or driver.stop.number:
        show_ranking(study, ranked)
        show_baselines(played, f"the instances of the {'fresh seeds' if is_confirmed else 'trials'}")
        show_best(request, study, ranked, folder, was_stopped=bool(driver.stop.number))
    if driver.stop.number:
        return Ending(signal=driver.stop.number)
    _check_outcome(study, ranked)
    if best is None:
        return Ending(error=StudyError(f"the study {name} has no best trial."))
    score = best.score if best.fresh_mean is None else best.fresh_mean
    params = {key: setting.value for key, setting in best_config(study, best).settings.items()}
    return Ending(StudyResult(name, folder.absolute(), best.number, score, params, study.optuna))


def _check_outcome(study: Study, ranked: list[confirm.Candidate]) -> None:
    if study.keeps_failing or (study.failures and not ranked):
        last = study.failures[-1]
        cause = f"{last.cause}\n{last.details}"
        raise StudyError(f"{counted(len(study.failures), 'trial')} in a row failed. The last: {cause}")
    if study.flags.confirm and ranked and not any(candidate.is_confirmed for candidate in ranked):
        raise StudyError(
            "no trial came through --confirm. Fix what made the retrains fail, and run it again."
        )
