"""How many cores this process may use, and how to keep thread pools within them."""

import math
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import threadpoolctl

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)

_SHARE_VARIABLE = "VECMASK_CORES"


def usable_cores() -> int:
    """Return the cores that the affinity mask, the cgroup's CPU quota and this job's share all allow."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    for limit in (cpu_quota(), share_of_cores()):
        if limit:
            cores = min(cores, math.ceil(limit))
    return max(1, cores)


def usable_threads() -> int:
    """Return the usable cores, or `OMP_NUM_THREADS` if that is less. Of `4,2` the first counts."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return min(usable_cores(), int(asked))
    return usable_cores()


def share_of_cores() -> int | None:
    """Return this job's cores if it is one of several on the machine, and else None."""
    share = os.environ.get(_SHARE_VARIABLE, "")
    if share.isdecimal():
        return int(share)
    return None


def take_share(cores: int) -> None:
    """Keep this process, and those that it starts, to so many cores."""
    os.environ.update({_SHARE_VARIABLE: str(cores), **thread_variables(cores)})


def default_workers(n_envs: int, cores: int | None = None) -> int:
    """Return a worker for each core, less those that would not shorten the longest queue of envs."""
    envs_each = math.ceil(n_envs / (cores or usable_cores()))
    return math.ceil(n_envs / envs_each)


@cache  # Each update asks, and reading the files takes half a millisecond.
def cpu_quota(
    root: Path = Path("/sys/fs/cgroup"), memberships: Path = Path("/proc/self/cgroup")
) -> float | None:
    """Return the tightest quota, in cores, of this process's cgroup and its ancestors."""
    quotas = []
    for folder in cgroup_folders("cpu", root, memberships):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            try:
                text = " ".join((folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
            except (OSError, ValueError):  # The other version of cgroups, or "max".
                continue
            if quota > 0:
                quotas.append(quota / period)
    return min(quotas, default=None)


def cgroup_folders(controller: str, root: Path, memberships: Path) -> Iterator[Path]:
    """Yield the folders whose limits bind this process, in cgroups v1 and v2."""
    try:
        lines = memberships.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / controllers / folder


def thread_variables(threads: int) -> dict[str, str]:
    """Return the variables that cap the thread pools of libraries yet to load. A lower cap stays."""
    variables = dict.fromkeys(THREAD_VARIABLES, str(threads))
    for name in THREAD_VARIABLES:
        current = os.environ.get(name, "")
        if current.isdigit() and 0 < int(current) < threads:
            variables[name] = current
    return variables


def cap_threads(threads: int) -> None:
    """Cap the thread pools of the libraries that are loaded."""
    for pool in threadpoolctl.ThreadpoolController().lib_controllers:
        if (pool.num_threads or 0) > threads:
            pool.set_num_threads(threads)
    torch = sys.modules.get("torch")
    if torch is not None and torch.get_num_threads() > threads:
        torch.set_num_threads(threads)
