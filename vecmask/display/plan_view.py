"""Show what is about to be done."""

from vecmask.config.plan import Plan
from vecmask.config.request import Request
from vecmask.config.settings import SELF
from vecmask.display.output import say, show_problems
from vecmask.errors import counted


def show_plan(plan: Plan, request: Request) -> None:
    rows = _run_rows(plan)
    if request.study.runs_jobs:
        rows |= _job_rows(plan, request)
    say(f"{plan.config.algo} on {plan.config.env}", "bold")
    for name, value in rows.items():
        if value:
            say(f"  {name:<12} {value}")


def _run_rows(plan: Plan) -> dict[str, object]:
    """Return the Plan's rows for a single run. An empty one is not shown."""
    config = plan.config
    envs = f"{plan.n_envs} on {plan.vec_env}"
    if plan.n_workers:
        envs += f", {counted(plan.n_workers, 'worker')}"
    mask = plan.as_json()["action_mask"]
    if plan.action_mask_format != "auto":
        mask = f"{mask} ({plan.action_mask_format})"
    learner = f"{plan.learner} ({plan.learner_reason})"
    if plan.update_threads == 2:
        learner += ", on two cores"
    rollouts = ""
    if config.algorithm.acts_in_workers:
        rollouts = f"{plan.rollouts} ({plan.rollouts_reason})"
    return {
        "name": config.name,
        "entry": config.entry,
        "envs": envs,
        "agents": _agents(plan),
        "action mask": str(mask),
        "policy": f"{plan.policy} on {plan.device}, {counted(plan.threads, 'thread')}",
        "learner": learner,
        "advantages": _advantages(plan),
        "rollouts": rollouts,
        "steps": f"{config.n_timesteps:,}, seed {config.seed}",
        "evaluation": _evaluation(plan),
        "resuming": plan.resume_from,
    }


def _job_rows(plan: Plan, request: Request) -> dict[str, object]:
    """Return the rows that a study or a sweep adds to those of a run, or puts in their place."""
    study = request.study
    rows: dict[str, object] = {}
    at_once = "one a core" if study.n_jobs == -1 else f"{study.n_jobs} at a time"
    jobs = f"{at_once} ({study.executor})"
    if study.optimize_hyperparameters:
        count = f"{study.max_total_trials} in all" if study.max_total_trials else study.n_trials
        if study.trial_seeds > 1:
            count = f"{count}, of {study.trial_seeds} seeds each"
        rows["trials"] = f"{count}, {jobs}, {study.sampler} sampler, {study.pruner} pruner"
    else:
        rows["steps"] = f"{plan.config.n_timesteps:,}"
        if study.grid:
            sizes = " x ".join(f"{len(values)} of {path}" for path, values in study.grid.items())
            rows["grid"] = f"{sizes}; the rows above are for the first"
        rows["seeds"] = f"{' '.join(map(str, request.seeds))}, {jobs}"
    if study.n_jobs != 1 or study.executor != "local":
        rows["envs"] = f"{plan.n_envs}, placed by each job's share of the cores"
        rows["rollouts"] = ""
    device = request.config.device
    if study.executor == "ray" and device not in ("cpu", "cpu:0", "mps"):
        which = "that torch trains, if Ray has any" if device == "auto" else f"on {device}"
        rows["policy"] = f"{plan.policy}, {counted(plan.threads, 'thread')}"
        rows["GPUs"] = f"{study.gpus_per_job or 1:g} for each job {which}"
    return rows


def _advantages(plan: Plan) -> str:
    config = plan.config
    if config.group_size:
        return f"{config.objective}, in groups of {config.group_size} episodes on one instance"
    if plan.critic_reason:
        return f"the rewards, with a critic ({plan.critic_reason})"
    return ""


def _evaluation(plan: Plan) -> str:
    config = plan.config
    if config.eval_freq <= 0:
        return ""
    line = f"{config.objective}, over {counted(config.eval_episodes, 'episode')}"
    if config.params.eval_options:
        line += " of eval_options"
    line += f" on {counted(config.n_eval_envs, 'env')}"
    if plan.final_episodes > config.eval_episodes:
        line += f", and {plan.final_episodes:,} at the end"
    if config.params.test_instances:
        line += f", and then {counted(len(config.params.test_instances), 'test instance')}"
    if not plan.evaluates_deterministically:
        line += ", sampling"
    if plan.baselines:
        line += f", against {', '.join(plan.baselines)}"
    return line


def _agents(plan: Plan) -> str:
    if plan.agents is None:
        return ""
    config = plan.config
    count = len(plan.agents[0])
    if plan.env.shares_policy and not config.params.teams:
        return f"{count} share one policy"
    training = " or ".join(plan.named_opponents())
    if plan.past_reason:
        training += f" (snapshots, since {plan.past_reason})"
    evaluation = " or ".join(plan.named_opponents(evaluating=True))
    if not config.params.teams:
        return f"{count} seats, against {training}; evaluated against {evaluation}"
    policies = "a policy for each of" if config.has_a_policy_for_each_team else "one policy for"
    text = f"{policies} {', '.join(config.learning_teams)}"
    others = [name for name in plan.named_opponents() if not name.endswith(f": {SELF}")]
    if others:
        text += f"; also played by {', '.join(others)}"
    return f"{text}; evaluated against {', '.join(plan.named_opponents(evaluating=True))}"


def show_remarks(plan: Plan) -> None:
    _show_notes(plan)
    show_problems(plan.repairs, "repaired: ", "cyan")
    show_problems(plan.warnings, "warning: ", "yellow")


def show_finished(plan: Plan) -> None:
    if plan.config.verbose:
        say(f"The run in {plan.resume_from} has finished already. A larger -n extends it.")
    _show_notes(plan)


def _show_notes(plan: Plan) -> None:
    for note in plan.notes:
        say(f"  note: {note}")
