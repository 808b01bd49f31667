"""`--vec-env ray`: whether the cluster is there, and has a CPU for each worker of each job."""

from collections.abc import Iterator
from contextlib import closing

from vecmask.backends.cluster.connection import (
    Cluster,
    Connection,
    Cpus,
    count_cpus,
    is_connected,
    joined_address,
)
from vecmask.backends.cores import usable_cores
from vecmask.config.backends import is_remote
from vecmask.config.flags import StudyConfig
from vecmask.config.plan import Plan
from vecmask.config.run_config import RunConfig
from vecmask.errors import Problem


def cpus_for(config: RunConfig) -> Cpus | None:
    """None where the workers share this machine's cores. No local Ray is started, and no code is sent."""
    if not is_remote(config.vec_env) or not (config.ray_address or is_connected()):
        return None
    with closing(Connection(Cluster(config.ray_address), "--vec-env ray", sends_code=False)) as connection:
        return None if connection.is_local else count_cpus()


def address_is_used(address: str | None) -> Iterator[Problem]:
    """A process has one connection to Ray, and the caller may have made it."""
    if address and is_connected() and (joined := joined_address()) != address:
        what = f"is not used: your program has already joined the Ray at {joined}."
        yield Problem("--ray-address", what, "Leave it out, or call ray.shutdown() first.")


def workers_have_cpus(plan: Plan, cpus: Cpus | None) -> Iterator[Problem]:
    if cpus is None or plan.n_workers <= cpus.total:
        return
    what = f"{plan.n_workers} workers need a CPU each, and the Ray cluster has {cpus.total}."
    where, fewer = (plan.config.where("n_envs"), "n_envs:") if plan.worker_per_env else ("--n-workers", "")
    yield Problem(
        where, what, f"Add nodes, or lower it to {fewer}{cpus.total}." if cpus.total else "Add nodes."
    )


def jobs_leave_cpus(plan: Plan, study: StudyConfig) -> Iterator[Problem]:
    """Ray starts actors one by one, so jobs that do not all fit would each hold CPUs that another awaits."""
    if not study.runs_jobs or (cpus := cpus_for(plan.config)) is None:
        return
    own = plan.threads if study.executor == "ray" else 0
    if study.n_jobs == -1 and own:
        what = "-1 gives all the cluster's CPUs to learners, and none to the workers of --vec-env ray."
        yield Problem("--n-jobs", what, "Give a number.")
        return
    jobs = usable_cores() if study.n_jobs == -1 else study.n_jobs
    # By default a job takes the CPUs that are free, so one that is alone makes do with any.
    workers = plan.n_workers if jobs > 1 or plan.config.n_workers or plan.worker_per_env else 1
    if (needed := jobs * (own + workers)) <= cpus.total:
        return
    each = f"{workers} for its workers" + (f" and {own} for its learner" if own else "")
    what = f"{jobs} at a time would need {needed} CPUs, each {each}, and the Ray cluster has {cpus.total}."
    fixes = ["Add nodes"]
    if (most := cpus.total // jobs - own) > 0 and not plan.worker_per_env:
        fixes.append(f"use --n-workers {most}")
    if most := cpus.total // (own + workers):
        fixes.append(f"use --n-jobs {most}")
    yield Problem("--n-jobs", what, ", or ".join(fixes) + ".")
