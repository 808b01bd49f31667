"""`--vec-env ray`: whether the cluster is there, and has a CPU for each worker."""

from collections.abc import Iterator
from contextlib import closing

from vecmask.backends.cluster.connection import Cluster, Connection, Cpus, count_cpus, is_connected
from vecmask.config.backends import is_remote
from vecmask.config.plan import Plan
from vecmask.config.run_config import RunConfig
from vecmask.errors import Problem


def cpus_for(config: RunConfig) -> Cpus | None:
    """None where the workers share this machine's cores. No local Ray is started, and no code is sent."""
    if not is_remote(config.vec_env) or not (config.ray_address or is_connected()):
        return None
    with closing(Connection(Cluster(config.ray_address), "--vec-env ray", sends_code=False)) as connection:
        return None if connection.is_local else count_cpus()


def workers_have_cpus(plan: Plan, cpus: Cpus | None) -> Iterator[Problem]:
    if cpus is None or plan.n_workers <= cpus.total:
        return
    what = f"{plan.n_workers} workers need a CPU each, and the Ray cluster has {cpus.total}."
    where, fewer = (plan.config.where("n_envs"), "n_envs:") if plan.worker_per_env else ("--n-workers", "")
    yield Problem(
        where, what, f"Add nodes, or lower it to {fewer}{cpus.total}." if cpus.total else "Add nodes."
    )
