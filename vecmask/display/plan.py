"""Show what is about to be done."""

from vecmask.config.plan import Plan
from vecmask.config.references import as_json
from vecmask.config.request import Request
from vecmask.display.output import say, show_problems
from vecmask.errors import counted


def show_plan(plan: Plan, request: Request) -> None:
    study = request.study
    config, summary = plan.config, plan.as_json()
    workers = f", {counted(plan.n_workers, 'worker')}" if plan.n_workers else ""
    mask_format = "" if plan.action_mask_format == "auto" else f" ({plan.action_mask_format})"
    rows = {
        "name": config.name,
        "entry": config.entry,
        "envs": f"{plan.n_envs} on {plan.vec_env}{workers}",
        "agents": _agents(plan),
        "action mask": f"{summary['action_mask']}{mask_format}",
        "policy": f"{plan.policy} on {plan.device}, {counted(plan.threads, 'thread')}",
        "learner": f"{plan.learner} ({plan.learner_reason})"
        + (", on two cores" if plan.update_threads == 2 else ""),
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
    elif study.is_sweep:
        rows["steps"] = f"{config.n_timesteps:,}"
        sizes = " x ".join(f"{len(values)} of {path}" for path, values in study.grid.items())
        rows["grid"] = sizes and f"{sizes}; the rows above are for the first"
        rows["seeds"] = f"{' '.join(map(str, request.seeds))}, {jobs}"
    if study.runs_jobs and (study.n_jobs != 1 or study.executor != "local"):
        rows["envs"] = f"{plan.n_envs}, placed by each job's share of the cores"
        rows["rollouts"] = None
    if study.executor == "ray" and (device := request.config.device) not in ("cpu", "cpu:0", "mps"):
        which = "that torch trains, if Ray has any" if device == "auto" else f"on {device}"
        rows["policy"] = f"{plan.policy}, {counted(plan.threads, 'thread')}"
        rows["GPUs"] = f"{study.gpus_per_job or 1:g} for each job {which}"
    say(f"{config.algo} on {config.env}", "bold")
    for name, value in rows.items():
        if value:
            say(f"  {name:<12} {value}")


def _evaluation(plan: Plan) -> str:
    config = plan.config
    envs = counted(config.n_eval_envs, "env")
    line = f"{config.objective}, over {counted(config.eval_episodes, 'episode')}"
    line += f" of eval_options on {envs}" if config.get("eval_options") else f" on {envs}"
    if plan.final_episodes > config.eval_episodes:
        line += f", and {plan.final_episodes:,} at the end"
    if not plan.evaluates_deterministically:
        line += ", sampling"
    if plan.baselines:
        line += f", against {', '.join(plan.baselines)}"
    return line if config.eval_freq > 0 else ""


def _agents(plan: Plan) -> str:
    if plan.agents is None:
        return ""
    if plan.env.shares_policy:
        return f"{len(plan.agents[0])} share one policy"
    training, evaluation = (" or ".join(as_json(plan.opponents(evaluating))) for evaluating in (False, True))
    return f"{len(plan.agents[0])} seats, against {training}; evaluated against {evaluation}"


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
