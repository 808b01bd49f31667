"""What the commands print. Users' text is never read as markup."""

import json
import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from vecmask.config.references import as_json
from vecmask.errors import Problem, VecmaskError, saving, without_passwords

if TYPE_CHECKING:
    from rich.console import Console

    from vecmask.config.plan import Plan
    from vecmask.config.study_config import StudyConfig


@cache
def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str = "", style: str = "", stderr: bool = False) -> None:
    stream = sys.stderr if stderr else sys.stdout
    # Under a live display, the stream is a stand-in of rich's.
    stream = getattr(stream, "rich_proxied_file", stream)
    encoding = stream.encoding or "utf-8"
    text = without_passwords(text).encode(encoding, "backslashreplace").decode(encoding)
    if stream.isatty():
        console(stderr).print(text, style=style)
    else:
        print(text, file=stream, flush=True)


def program(command: str) -> list[str]:
    """How to run another of the commands, in the way that this one was run."""
    script = Path(sys.argv[0])
    if script.name == "train.py":
        return ["python", str(script.with_name(f"{command}.py"))]
    return ["vecmask", command]


@cache
def reserve_stdout() -> int:
    """Keep stdout for `print_json`. Whatever else writes there, a C library too, goes to stderr."""
    sys.stdout.flush()
    reserved = os.dup(1)
    os.dup2(2, 1)
    return reserved


def print_json(data: object) -> None:
    """A reader that has gone wants no more. A full disk would leave half a result, and that is an error."""
    with (
        saving("stdout"),
        suppress(BrokenPipeError),
        open(reserve_stdout(), "w", encoding="utf-8", closefd=False) as stream,
    ):
        print(json.dumps(without_passwords(data), indent=2), file=stream)


def show_problems(
    problems: Iterable[Problem], label: str = "", style: str = "", stderr: bool = False
) -> None:
    places = [(f"  {label}{problem.where}  ", problem) for problem in problems]
    width = min(max((len(place) for place, _ in places), default=0), 44)
    for place, problem in places:
        say(f"{place:<{width}}{problem.what}", style, stderr)
        if problem.fix:
            say(f"{'':<{width}}{problem.fix}", "dim", stderr)


def show_refusal(problems: Sequence[Problem]) -> None:
    say(f"{len(problems)} problem{'s' * (len(problems) > 1)}; nothing was started.", "bold red", stderr=True)
    show_problems(problems, stderr=True)


def show_failure(error: BaseException) -> None:
    if not isinstance(error, VecmaskError):
        say("".join(traceback.format_exception(error)).rstrip(), stderr=True)
        return
    headline, _, details = str(error).partition("\n")
    say(f"{type(error).__name__}: {headline}", "bold red", stderr=True)
    if details:
        say(details.strip("\n"), stderr=True)


def show_plan(plan: "Plan", study: "StudyConfig") -> None:
    config, summary = plan.config, plan.as_json()
    workers = f", {plan.n_workers} worker{'s' * (plan.n_workers > 1)}" if plan.n_workers else ""
    mask_format = f" ({plan.action_mask_format})" * (plan.action_mask_format != "auto")
    rows = {
        "entry": config.entry,
        "envs": f"{plan.n_envs} on {plan.vec_env}{workers}",
        "agents": _agents(plan),
        "action mask": f"{summary['action_mask']}{mask_format}",
        "policy": f"{plan.policy} on {plan.device}, {plan.threads} thread{'s' * (plan.threads > 1)}",
        "learner": f"{plan.learner} ({plan.learner_reason})" + ", on two cores" * (plan.update_threads == 2),
        "rollouts": config.algorithm.acts_in_workers and f"{plan.rollouts} ({plan.rollouts_reason})",
        "steps": f"{config.n_timesteps:,}, seed {config.seed}",
        "evaluation": _evaluation(plan),
        "resuming": plan.resume_from,
    }
    jobs = "one a core" if study.n_jobs == -1 else f"{study.n_jobs} at a time"
    jobs += f" ({study.executor})"
    if study.optimize_hyperparameters:
        count = f"{study.max_total_trials} in all" if study.max_total_trials else study.n_trials
        rows["trials"] = f"{count}, {jobs}, {study.sampler} sampler, {study.pruner} pruner"
    elif study.seeds:
        rows["steps"] = f"{config.n_timesteps:,}"
        rows["seeds"] = f"{' '.join(map(str, study.seeds))}, {jobs}"
    if study.runs_jobs and (study.n_jobs != 1 or study.executor != "local"):
        rows["envs"] = f"{plan.n_envs}, placed by each job's share of the cores"
        rows["rollouts"] = None
    say(f"{config.algo} on {config.env}", "bold")
    for name, value in rows.items():
        if value:
            say(f"  {name:<12} {value}")


def _evaluation(plan: "Plan") -> str:
    config = plan.config
    envs = f"{config.n_eval_envs} env{'s' * (config.n_eval_envs > 1)}"
    line = f"{config.objective}, over {config.eval_episodes} episodes"
    line += " of eval_options" * bool(config.get("eval_options")) + f" on {envs}"
    line += ", sampling" * (not plan.evaluates_deterministically)
    line += f", against {', '.join(plan.baselines)}" * bool(plan.baselines)
    return line * (config.eval_freq > 0)


def _agents(plan: "Plan") -> str:
    if plan.agents is None:
        return ""
    if plan.env.shares_policy:
        return f"{len(plan.agents[0])} share one policy"
    training, evaluation = (" or ".join(as_json(plan.opponents(evaluating))) for evaluating in (False, True))
    return f"{len(plan.agents[0])} seats, against {training}; evaluated against {evaluation}"


def show_remarks(plan: "Plan") -> None:
    for note in plan.notes:
        say(f"  note: {note}")
    show_problems(plan.repairs, "repaired: ", "cyan")
    show_problems(plan.warnings, "warning: ", "yellow")


def clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}"
