"""Carry out a request that has been checked, and show how it goes. The command and the functions both do."""

import os
from dataclasses import dataclass
from typing import Any

from vecmask.api.checking import Checked
from vecmask.config.plan import Plan
from vecmask.config.request import Request
from vecmask.display.output import say
from vecmask.display.plan_view import show_finished, show_plan, show_remarks
from vecmask.training.signals import StopSignals


@dataclass(frozen=True)
class Ending:
    """What there is to return, and the signal or the error that cut the work short."""

    result: Any = None
    signal: int | None = None
    error: BaseException | None = None


def launch(checked: Checked) -> Ending:
    """Raises preflight's problems. Whatever becomes of the training itself is in the `Ending`."""
    request, plan = checked.request, checked.plan
    if plan.is_finished:
        show_finished(plan)
    else:
        if request.config.verbose or request.dry_run:
            show_plan(plan, request)
        show_remarks(plan)
    if request.dry_run:
        if not plan.is_finished:
            say("Ready to train. Nothing was written.", "green")
        return Ending(checked.as_json())
    if not request.study.runs_jobs:
        return _train(request, plan)
    from vecmask.api.studies import run_study, run_sweep

    os.chdir(request.config.cwd)  # Preflight has run the user's code. From here on, only the jobs do.
    return run_sweep(checked) if request.study.is_sweep else run_study(checked)


def _train(request: Request, plan: Plan) -> Ending:
    from vecmask.api.runs import Run

    if plan.is_finished and plan.resume_from:
        return Ending(Run(plan.resume_from))
    from vecmask.display.run_view import Display, show_outcome
    from vecmask.training.trainer import train

    display = Display(plan.config, request.progress)
    with display.live, StopSignals(may_exit=request.from_shell) as stop:
        outcome = train(plan, display, stop=stop)
        display.ended(outcome.progress)
    show_outcome(request, plan, outcome)
    if outcome.error is not None:
        return Ending(error=outcome.error)
    return Ending(outcome.folder and Run(outcome.folder.path), outcome.signal)
