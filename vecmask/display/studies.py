"""Show how a study has ended: its best trials, and how to train with the best."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from vecmask.config.expressions import as_text
from vecmask.config.request import Request
from vecmask.config.run_config import RunConfig
from vecmask.display.output import again, command_line, program, say
from vecmask.display.trial_table import describe_scores, describe_settings
from vecmask.errors import counted
from vecmask.evaluation.statistics import mean_of
from vecmask.preflight.evaluation import too_few_evaluations
from vecmask.redaction import HIDDEN, without_passwords
from vecmask.tuning import confirm
from vecmask.tuning.study import Study


def notes_on(study: Study) -> Iterator[str]:
    if study.config.tensorboard_log or study.config.track:
        yield "Trials do not log to TensorBoard or Weights & Biases."
    for key, needed in too_few_evaluations(study.config, study.n_evaluations - 1):
        yield f"{key} cannot end a trial early with --n-evaluations below {needed + 1}."
    if study.flags.storage and not study.flags.study_name:
        yield "With no --study-name, no other command can join this study."
    if study.flags.max_total_trials and not study.storage.can_lock:
        yield "This kind of database has no lock here, so several commands may pass --max-total-trials."


def show_ranking(study: Study, ranked: list[confirm.Candidate]) -> None:
    trials = study.read(study.trials)
    outcomes = Counter(trial.user_attrs.get("outcome", trial.state.name.lower()) for trial in trials)
    counts = ", ".join(f"{count} {name}" for name, count in outcomes.items())
    objective, sign = study.config.objective, study.config.objective.sign
    total = counted(len(trials), "trial")
    say(f"{total}: {counts}" + (f". The best by {objective}:" if ranked else ""), "bold")
    for place, candidate in enumerate(ranked):
        if place < max(study.flags.confirm, 3) or candidate.confirmed:
            known, failed = candidate.fresh_scores, candidate.confirmed.count(None)
            fresh = f"  on {counted(len(known), 'fresh seed')}: {mean_of(known)}" if known else ""
            fresh += f"  {failed} of {len(candidate.confirmed)} retrains failed" if failed else ""
            fresh = fresh or ("  its settings crashed when retrained" if candidate.crashes else "")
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


def show_best(
    request: Request, study: Study, ranked: list[confirm.Candidate], folder: Path, was_stopped: bool
) -> None:
    if (best := confirm.best_of(ranked)) is None:
        why = "Every retrain failed" if ranked else "No trial is complete"
        say(f"{why}, so there is no best one. {folder / 'trials.csv'} has the trials and their causes.")
    else:
        say(f"Best trial: {best.number}, with {describe_settings(best.settings)}")
        say(f"Results are in {folder}." + (" To train with the best settings:" if request.from_shell else ""))
        if request.from_shell:
            command = _training_command(study.config, folder)
            say(f"  {command}")
            if HIDDEN in command:
                say(f"Put the real value in place of each {HIDDEN}.")
    if was_stopped:
        say(f"To go on, {again(request, study_name=study.optuna.study_name)}.")


def _training_command(config: RunConfig, folder: Path) -> str:
    words = ["--algo", config.algo, "--env", config.env, "-conf", str(folder / "best.yml")]
    words += ["--gym-packages", *config.gym_packages] if config.gym_packages else []
    words += ["--vec-env", config.vec_env] if config.vec_env != "auto" else []
    words += ["--learner", config.learner] if config.learner != "auto" else []
    words += ["-i", config.trained_agent] if config.trained_agent else []
    if kwargs := without_passwords(dict(config.eval_env_kwargs or {})):
        words += ["--eval-env-kwargs", *(f"{key}:{as_text(value)}" for key, value in kwargs.items())]
    return command_line([*program("train"), *words])
