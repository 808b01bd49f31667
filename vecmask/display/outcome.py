"""Show how a run has ended, and what can be done with it next."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from vecmask.config.plan import Plan
from vecmask.config.request import Request
from vecmask.display import scores
from vecmask.display.output import again, clock, command_line, program, say
from vecmask.display.progress import show_diagnosis
from vecmask.errors import counted
from vecmask.evaluation.statistics import spell
from vecmask.runs.evaluation import BEST_MODEL, FINAL_MODEL
from vecmask.runs.finishing import Outcome


def show_outcome(request: Request, plan: Plan, outcome: Outcome) -> None:
    if plan.config.verbose or outcome.status != "finished":
        _show_summary(request, plan, outcome)
    else:
        _show_diagnoses(outcome)


def _show_diagnoses(outcome: Outcome) -> None:
    if outcome.diagnoses:
        say("What may keep it from learning:", "bold yellow")
    for diagnosis in outcome.diagnoses:
        show_diagnosis(diagnosis)


def _show_summary(request: Request, plan: Plan, outcome: Outcome) -> None:
    progress, config, folder = outcome.progress, plan.config, outcome.folder
    if progress is None or folder is None:
        say(f"{outcome.status.capitalize()} before the first step.", "bold")
        return
    path = Path(request.config.log_folder, config.algo, folder.path.name)
    took = f"{clock(outcome.seconds)} ({progress.steps_per_second:,.0f} steps/s)"
    say(f"{outcome.status.capitalize()} at {counted(progress.steps, 'step')}, in {took}.", "bold")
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
        players = dict(outcome.held_out.players)
        if BEST_MODEL in players and all(
            np.array_equal(players[BEST_MODEL].measures[name], values, equal_nan=True)
            for name, values in players[FINAL_MODEL].measures.items()
        ):
            del players[BEST_MODEL]  # Most likely they are one model.
        shown = replace(outcome.held_out, players=players)
        say(f"On {shown.instances}, with 95% intervals:", "bold")
        for line in scores.comparison(shown):
            say(f"  {line}")
    _show_diagnoses(outcome)
    if outcome.status != "finished":
        say(f"To go on, {again(request, resume=True)}.")
    elif outcome.saved and request.from_shell:
        say("To play it:")
        say("  " + command_line([*program("enjoy"), str(path), "--no-render", "--n-episodes", "20"]))
