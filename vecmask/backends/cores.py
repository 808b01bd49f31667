"""How many cores this process may use, and how to keep thread pools within them."""

import math
import os
import sys
from collections.abc import Iterator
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


_SHARE = "VECMASK_CORES"


def usable_cores() -> int:
    """The cores that the affinity mask, the cgroup's CPU quota and this job's share all allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, math.ceil(cpu_quota() or cores), share_of_cores() or cores))


def usable_threads() -> int:
    """The usable cores, or `OMP_NUM_THREADS` if that is less. Of a list such as `4,2` the first counts."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(usable_cores(), int(asked)) if asked.isdecimal() and int(asked) else usable_cores()


def share_of_cores() -> int | None:
    """None, unless this process is one of several jobs on the machine."""
    share = os.environ.get(_SHARE, "")
    return int(share) if share.isdecimal() else None


def take_share(cores: int) -> None:
    """Keep this process, and those that it starts, to so many cores."""
    os.environ.update({_SHARE: str(cores), **thread_variables(cores)})


def default_workers(n_envs: int, cores: int | None = None) -> int:
    """A worker for each core, less those that would not shorten the longest queue of envs."""
    envs_each = math.ceil(n_envs / (cores or usable_cores()))
    return math.ceil(n_envs / envs_each)


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> float | None:
    """The tightest quota, in cores, of this process's cgroup and its ancestors."""
    quotas = []
    for folder in cgroup_folders("cpu", root, own):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            try:
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
            except (OSError, ValueError):  # The other version of cgroups, or "max".
                continue
            if quota > 0:
                quotas.append(quota / period)
    return min(quotas, default=None)


def cgroup_folders(controller: str, root: Path, own: Path) -> Iterator[Path]:
    """The folders whose limits bind this process, in cgroups v1 and v2."""
    try:
        memberships = [line.split(":", 2) for line in own.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / controllers / folder for folder in (group, *group.parents))


def thread_variables(threads: int) -> dict[str, str]:
    """Settings that cap the thread pools of libraries yet to load. A lower cap that is already set stays."""
    current = {name: os.environ.get(name, "") for name in THREAD_VARIABLES}
    return {
        name: value if value.isdigit() and 0 < int(value) < threads else str(threads)
        for name, value in current.items()
    }


def cap_threads(threads: int) -> None:
    """Cap the thread pools of the libraries that are loaded."""
    for pool in threadpoolctl.ThreadpoolController().lib_controllers:
        if (pool.num_threads or 0) > threads:
            pool.set_num_threads(threads)
    torch = sys.modules.get("torch")
    if torch is not None and torch.get_num_threads() > threads:
        torch.set_num_threads(threads)
