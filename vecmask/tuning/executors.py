"""Choose where jobs run."""

from dataclasses import replace

from vecmask.backends.cluster.connection import Cluster, Connection
from vecmask.config.plan import Plan
from vecmask.config.study_config import StudyConfig
from vecmask.tuning.driver import Executor, TrialTable
from vecmask.tuning.local import LocalExecutor


def open_executor(flags: StudyConfig, plan: Plan, device: str, table: TrialTable) -> Executor:
    """The executor of `--executor`. `device` is the flag's: on a cluster the driver's Plan has the CPU."""
    if flags.executor == "local":
        return LocalExecutor(flags.n_jobs)
    connection = Connection(replace(Cluster.of(plan), address=flags.ray_address), "--executor")
    from vecmask.tuning.on_ray import RayExecutor

    needs_gpu = any(name.startswith("cuda") for name in (device, plan.device))
    executor = RayExecutor(flags.n_jobs, connection, plan, needs_gpu)
    if executor.lacks_gpu:
        table.note("No Ray node has a GPU. The jobs wait until one joins.")
    return executor
