"""Choose where jobs run."""

from dataclasses import replace

import torch

from vecmask.backends.cluster.connection import Cluster, Connection, is_connected
from vecmask.config.backends import is_remote
from vecmask.config.flags import StudyConfig
from vecmask.config.plan import Plan
from vecmask.tuning.driver import Executor, TrialTable
from vecmask.tuning.local import LocalExecutor
from vecmask.tuning.resources import Resources


def open_executor(flags: StudyConfig, plan: Plan, device: str, table: TrialTable) -> Executor:
    """The executor of `--executor`. `device` is the flag's: on a cluster the driver's Plan has the CPU."""
    if flags.executor == "local":
        return LocalExecutor(flags.n_jobs)
    is_on_this_machine = not (flags.ray_address or is_connected())
    connection = Connection(replace(Cluster.of(plan), address=flags.ray_address), "--executor")
    from vecmask.tuning.on_ray import RayExecutor

    cores = max(plan.threads, 1 if is_remote(plan.vec_env) else plan.config.n_workers or 1)
    # Ray counts a GPU whether or not torch is built for it.
    counts_gpus = not is_on_this_machine or torch.cuda.is_available()
    return RayExecutor(connection, Resources(flags, cores, device, counts_gpus), table.note)
