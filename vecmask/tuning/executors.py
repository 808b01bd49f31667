"""Choose where jobs run."""

import os
import socket
import sys
from ipaddress import ip_address
from urllib.parse import urlsplit

import psutil

from vecmask.config.plan import Plan
from vecmask.config.study_config import StudyConfig
from vecmask.errors import ConfigError, Problem, one_line
from vecmask.tuning.driver import Executor, TrialTable
from vecmask.tuning.local import LocalExecutor


def open_executor(flags: StudyConfig, plan: Plan, device: str, table: TrialTable) -> Executor:
    """The executor of `--executor`. `device` is the flag's: on a cluster the driver's Plan has the CPU."""
    if flags.executor == "local":
        return LocalExecutor(flags.n_jobs)
    _prepare_for_ray(flags.ray_address)
    from vecmask.tuning.on_ray import RayExecutor

    needs_gpu = any(name.startswith("cuda") for name in (device, plan.device))
    executor = RayExecutor(flags.n_jobs, flags.ray_address, plan, needs_gpu)
    if executor.lacks_gpu:
        table.note("No Ray node has a GPU. The jobs wait until one joins.")
    return executor


def _prepare_for_ray(address: str | None) -> None:
    """Ray reads these variables when it is imported."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Without the next one, Ray takes 127.0.0.1 to mean the machine's outer address.
    if address is None or (":" in address and _is_loopback_only(address)):
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")


def _is_loopback_only(address: str) -> bool:
    """Refuses an address at which nothing answers, which Ray would go on trying for many minutes."""
    try:
        place = urlsplit(address if "://" in address else f"//{address}")
        with socket.create_connection((place.hostname, place.port or 6379), timeout=10) as connection:
            peer, port = connection.getpeername()[:2]
    except (OSError, ValueError) as error:
        what = f"nothing answers at {address}: {one_line(error)}."
        raise ConfigError(Problem("--ray-address", what, "Give the head node's HOST:PORT.")) from None
    if sys.platform != "linux" or not ip_address(peer).is_loopback:
        return False
    sockets = (one for one in psutil.net_connections("tcp") if one.status == psutil.CONN_LISTEN)
    listening = [one.laddr.ip for one in sockets if one.laddr and one.laddr.port == port]
    return all(ip.removeprefix("::ffff:") == peer for ip in listening)
