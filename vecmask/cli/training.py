"""Carry out `vecmask train`."""

import os
from contextlib import nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vecmask.cli.options import Untyped
from vecmask.config.overrides import read_pairs
from vecmask.config.plan import Plan
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import Setting
from vecmask.config.study_config import StudyConfig
from vecmask.display import output
from vecmask.display.output import clock, say
from vecmask.errors import ConfigError, Problem
from vecmask.preflight.resume import with_backend_of_its_run
from vecmask.preflight.stages import look_up, preflight
from vecmask.preflight.studies import study_problems

if TYPE_CHECKING:
    from vecmask.experiment import Outcome


def config_from(flags: dict[str, Any]) -> tuple[RunConfig, list[Problem]]:
    """The flags as a RunConfig, and what could not be read of them."""
    overrides, problems = read_pairs(flags["hyperparams"] or (), "-params")
    env_kwargs, env_problems = read_pairs(flags["env_kwargs"] or (), "--env-kwargs")
    eval_kwargs, eval_problems = read_pairs(flags["eval_env_kwargs"] or (), "--eval-env-kwargs")
    settings = {key: Setting(value, "-params") for key, value in overrides.items()}
    if env_kwargs:
        settings["env_kwargs"] = Setting(env_kwargs, "--env-kwargs")
    if flags["n_timesteps"] != -1:
        settings["n_timesteps"] = Setting(flags["n_timesteps"], "-n")
    plain = {field.name: flags[field.name] for field in fields(RunConfig) if field.name in flags}
    plain |= {name: tuple(flags[name] or ()) for name in ("gym_packages", "wandb_tags")}
    plain |= {"settings": settings, "eval_env_kwargs": eval_kwargs or None, "cwd": str(Path.cwd())}
    left_open = {name: int(value) for name, value in plain.items() if isinstance(value, Untyped)}
    plain |= left_open | {"left_open": tuple(left_open)}
    return RunConfig(**plain), problems + env_problems + eval_problems


def study_config_from(flags: dict[str, Any]) -> StudyConfig:
    values = {field.name: flags[field.name] for field in fields(StudyConfig)}
    return replace(StudyConfig(**values), seeds=tuple(flags["seeds"] or ()))


def _with_stored_settings(config: RunConfig, study: StudyConfig, dry_run: bool) -> RunConfig:
    """The config with the backend of the study or sweep that is resumed, and the settings of `--trial-id`."""
    if study.is_sweep:
        config = with_backend_of_its_run(config, finished_too=True)
    may_resume = study.optimize_hyperparameters and (study.study_name or config.resume) and not dry_run
    if study.trial_id is None and not may_resume:
        return config
    from vecmask.tuning import space, storage

    try:
        stored = storage.stored_study(study, config)
    except ConfigError:
        if study.trial_id is None:
            return config  # It is about to be made.
        raise
    if config.vec_env == "auto":
        config = replace(config, vec_env=stored.user_attrs.get("vec_env", "auto"))
    if study.trial_id is None:
        return config
    # As in the zoo, a trial's settings go over the entry's, and `-params` over both.
    trial, report = storage.stored_trial(stored, study.trial_id), look_up(config)
    if report.problems:
        return config
    pinned, settings = space.pinned(report.config), space.settings_of(trial, report.config)
    settings = {path: value for path, value in settings.items() if path not in pinned}
    return report.config.with_paths(settings, f"trial {trial.number}")


def _as_checked_here(config: RunConfig, study: StudyConfig) -> RunConfig:
    """The config for this process's preflight, which in a study or a sweep stands in for the jobs'."""
    if study.optimize_hyperparameters:
        config = replace(config, eval_freq=1)
    if study.runs_jobs:
        config = replace(config, resume=False, device="cpu" if study.ray_address else config.device)
    return config


def run_training(flags: dict[str, Any]) -> int:
    if flags["as_json"]:
        output.reserve_stdout()
    (config, problems), study = config_from(flags), study_config_from(flags)
    problems += study_problems(study, config)
    if not problems:
        config = _with_stored_settings(config, study, flags["dry_run"])
    report = preflight(_as_checked_here(config, study), strict=flags["strict"], found=problems)
    if flags["as_json"]:
        output.print_json(report.as_json())
    if (plan := report.plan) is None:
        output.show_refusal(report.problems)
        if not report.env_is_checked:
            say("The env was not checked. It will be once these are fixed.", stderr=True)
        return 2
    if config.verbose or flags["dry_run"]:
        output.show_plan(plan, study)
    output.show_remarks(plan)
    if flags["dry_run"]:
        say("Ready to train. Nothing was written.", "green")
        return 0

    if study.runs_jobs:
        from vecmask.cli.studies import run_study, run_sweep

        os.chdir(config.cwd)  # Preflight has run the user's code. From here on, only the jobs' processes do.
        assert report.looked_up is not None
        found = report.looked_up
        config = replace(
            config, settings=found.settings, entry=found.entry, eval_episodes=found.eval_episodes
        )
        run = run_study if study.optimize_hyperparameters else run_sweep
        return run(study, config, plan, report.facts)
    return _run_one(plan, flags["progress"], flags["log_folder"])


def _run_one(plan: Plan, force_bar: bool, log_folder: str) -> int:
    from vecmask.display.progress import Display
    from vecmask.experiment import train

    config = plan.config
    display = Display(config, force_bar)
    with display.bar or nullcontext():
        outcome = train(plan, display)
    if outcome.error is not None:
        output.show_failure(outcome.error)
    if config.verbose or outcome.status != "finished":
        _show_outcome(plan, outcome, log_folder)
    else:
        _show_diagnoses(outcome)
    return {"finished": 0, "failed": 1}.get(outcome.status, 128 + (outcome.signal or 0))


def _show_diagnoses(outcome: "Outcome") -> None:
    from vecmask.display.progress import show_diagnosis

    if outcome.diagnoses:
        say("What may keep it from learning:", "bold yellow")
    for diagnosis in outcome.diagnoses:
        show_diagnosis(diagnosis)


def _show_outcome(plan: Plan, outcome: "Outcome", log_folder: str) -> None:
    """`log_folder` is as it was typed."""
    import numpy as np

    from vecmask.display import scores
    from vecmask.evaluation.statistics import spell
    from vecmask.runs.evaluation import BEST_MODEL, FINAL_MODEL
    from vecmask.runs.record import command_line

    progress, config, folder = outcome.progress, plan.config, outcome.folder
    if progress is None or folder is None:
        say(f"{outcome.status.capitalize()} before the first step.", "bold")
        return
    path = Path(log_folder, config.algo, folder.path.name)
    took = f"{clock(outcome.seconds)} ({progress.steps_per_second:,.0f} steps/s)"
    say(f"{outcome.status.capitalize()} at {progress.steps:,} steps, in {took}.", "bold")
    if outcome.stop_reason:
        say(f"  ended by         {outcome.stop_reason}")
    if progress.mean_reward is not None:
        metrics = "".join(f", {name} {spell(mean)}" for name, mean in progress.metrics.items())
        say(f"  training reward  {spell(progress.mean_reward)}{metrics} over the last episodes")
    if outcome.best_score is not None:
        say(f"  best evaluation  {config.objective.measure} {spell(outcome.best_score)}")
    if outcome.saved:
        say(f"  saved in         {path}")
    else:
        say(f"  not saved; earlier models in {path} stand")
    if outcome.held_out:
        which = "episodes of eval_options" if config.get("eval_options") else "held-out instances"
        say(f"On {config.eval_episodes} {which}, with 95% intervals:", "bold")
        players = dict(outcome.held_out)
        if (best := players.get(BEST_MODEL)) and all(
            np.array_equal(best[name], values, equal_nan=True)
            for name, values in players[FINAL_MODEL].items()
        ):
            del players[BEST_MODEL]  # Most likely they are one model.
        for line in scores.comparison(players, config.objective):
            say(f"  {line}")
    _show_diagnoses(outcome)
    if outcome.status != "finished":
        say("To go on, run the same command with --resume.")
    elif outcome.saved:
        words = ["--algo", config.algo, "--env", config.env, "-f", log_folder]
        words += ["--exp-id", str(folder.number), "--no-render", "--n-episodes", "20"]
        say("To play it:")
        say("  " + command_line([*output.program("enjoy"), *words]))
