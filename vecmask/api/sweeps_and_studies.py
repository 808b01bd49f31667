"""Carry out a sweep or a study, and show how it has ended. `tuning/` has their parts."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from vecmask.api.checks import Checked
from vecmask.api.launch import Ending
from vecmask.config.references import Values
from vecmask.display.output import say
from vecmask.display.study_view import (
    LiveTrialTable,
    notes_on,
    show_best,
    show_ranking,
    show_showdown,
    show_sweep,
)
from vecmask.errors import StudyError, counted
from vecmask.run.run import Run
from vecmask.training.signals import StopSignals
from vecmask.tuning.confirmation import Candidate, Showdown, against_the_baselines, best_of, confirm, ranking
from vecmask.tuning.driver import Driver, open_executor
from vecmask.tuning.outputs import SummaryWriter, best_config, write_outputs
from vecmask.tuning.storage import open_to_tune
from vecmask.tuning.study import Study, config_of_trials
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


def run_sweep(checked: Checked) -> Ending:
    request = checked.request
    combinations = [
        Combination.of(label, config, report)
        for (label, report), config in zip(checked.reports.items(), checked.configs_of_jobs(), strict=True)
    ]
    with _open_driver(checked) as driver, closing(Sweep(combinations, request.seeds, driver)) as sweep:
        played = sweep.play_baselines()
        driver.run(sweep)
    show_sweep(request, sweep, played)

    results = [result for combination in sweep.ranking() for result in sweep.results_of(combination).values()]
    runs = [Run(result.folder) for result in results if result.status == "finished" and result.folder]
    if driver.is_stopping or len(runs) == len(sweep.names):
        return Ending(runs, driver.stop.number)
    failure = next(result for result in results if result.status != "finished")
    what = f"{len(sweep.names) - len(runs)} of {counted(len(sweep.names), 'run')} did not finish"
    first = f"The first: {failure.cause or failure.status}\n{failure.details}"
    return Ending(error=StudyError(f"{what}. {first}"))


def run_study(checked: Checked) -> Ending:
    request = checked.request
    flags = request.study
    plan = checked.plan
    (config,) = checked.configs_of_jobs()
    config = config_of_trials(config, flags, plan)
    is_verbose = config.verbose or request.from_shell

    with _open_driver(checked) as driver:
        storage, name, folder = open_to_tune(flags, config)
        study = Study(storage, name, flags, config, plan, checked.first.facts, driver)
        with SummaryWriter(study, folder, driver) as summary:
            if is_verbose:
                so_far = counted(len(study.read(study.trials)), "trial")
                say(f"Study {name}, in {storage.label}: {so_far} so far.")
            for note in notes_on(study):
                driver.table.note(note)
            driver.run(study)
            study.interrupt_waiting_trials()
            if flags.confirm and not study.keeps_failing:
                confirm(study, driver)
            ranked = ranking(study)
            best = best_of(ranked)
            summary.conclude(best)
            showdown = Showdown({}, [])
            if best is not None:
                showdown = against_the_baselines(best, study, driver)

    for note in write_outputs(study, ranked, folder):
        say(note, "yellow")
    if is_verbose or driver.is_stopping:
        show_ranking(study, ranked)
        show_showdown(showdown)
        show_best(request, study, ranked, folder, was_stopped=driver.is_stopping)
    if driver.is_stopping:
        return Ending(signal=driver.stop.number)
    _raise_failures(study, ranked)
    if best is None:
        return Ending(error=StudyError(f"the study {name} has no best trial."))
    params = {key: setting.value for key, setting in best_config(study, best).settings.items()}
    return Ending(StudyResult(name, folder.absolute(), best.number, best.final_score, params, study.optuna))


@contextmanager
def _open_driver(checked: Checked) -> Iterator[Driver]:
    request = checked.request
    plan = checked.plan
    table = LiveTrialTable(plan.config)
    with (
        table.live,
        closing(open_executor(request.study, plan, request.config.device, table)) as executor,
        StopSignals(may_exit=request.from_shell) as stop,
    ):
        yield Driver(executor, table, stop)


def _raise_failures(study: Study, ranked: list[Candidate]) -> None:
    """Raise `StudyError` if the trials kept failing, or if none came through `--confirm`."""
    if study.keeps_failing or (study.failures and not ranked):
        last = study.failures[-1]
        cause = f"{last.cause}\n{last.details}"
        raise StudyError(f"{counted(len(study.failures), 'trial')} in a row failed. The last: {cause}")
    if study.flags.confirm and ranked and not any(candidate.is_confirmed for candidate in ranked):
        fix = "Fix what made the retrains fail, and run it again."
        raise StudyError(f"no trial came through --confirm. {fix}")
