"""Join a Ray cluster or start a local one, and send the user's code along. Ray is imported only then."""

import importlib.util
import logging
import os
import signal
import site
import socket
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self
from urllib.parse import urlsplit

import psutil

from vecmask.config.plan import Plan
from vecmask.config.references import package_of, references_in
from vecmask.errors import ConfigError, Problem, one_line

_NOT_SENT = (
    "That is on a Ray node, which is not sent what pip installed or Git ignores, nor any code if your "
    "program called ray.init. Install the module on every node."
)


@dataclass(frozen=True)
class Cluster:
    """Which Ray to use, and what its nodes need of the user's code. No disk is shared.

    :param address: None for a local Ray
    :param folder: the working folder
    :param left_out: folders that need not be sent, should they be inside it
    :param import_paths: what the nodes will import, although this process may not have
    """

    address: str | None = None
    folder: str = ""
    left_out: tuple[str, ...] = ()
    import_paths: tuple[str, ...] = ()

    @classmethod
    def of(cls, plan: Plan) -> Self:
        config = plan.config
        paths = [*plan.env.modules, *(ref.path for ref in references_in(config.hyperparams))]
        if plan.env.is_path:
            paths.append(plan.env.target)
        if str(plan.action_mask).startswith(("fn:", "batch:")):
            paths.append(str(plan.action_mask).partition(":")[2])
        folders = filter(None, (config.log_folder, config.tensorboard_log))
        return cls(config.ray_address, config.cwd, tuple(folders), tuple(paths))

    def runtime_env(self) -> dict[str, Any]:
        """The working folder, less what Git ignores, and the other modules that pip did not install."""
        if self.address is None:
            return {"env_vars": {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}}
        here = Path(self.folder).resolve()
        unwanted = [Path(folder).resolve() for folder in (*self.left_out, sys.prefix)]
        excludes = [f"/{path.relative_to(here).as_posix()}" for path in unwanted if here in path.parents]
        excludes += [".git", "__pycache__", "*.db"]
        modules = sorted({str(path) for path in self._own_modules() if path.parent != here})
        return {"working_dir": str(here), "py_modules": modules, "excludes": excludes}

    def _own_modules(self) -> Iterator[Path]:
        names = set(map(package_of, (*sys.modules, *self.import_paths)))
        installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
        for name in names - {"__main__", "__mp_main__", ""}:
            with suppress(ValueError, ImportError):  # A module that was made at run time has no spec.
                spec = importlib.util.find_spec(name)
                if spec is None:
                    continue
                places = spec.submodule_search_locations or [spec.origin or ""] * spec.has_location
                for path in (Path(place).resolve() for place in places if place):
                    is_installed = any(path.is_relative_to(Path(folder).resolve()) for folder in installed)
                    if not is_installed and (path.is_dir() or path.suffix == ".py"):
                        yield path


def with_import_hint(failure: str) -> str:
    """A node's failure, with the likely reason in its first line if a module is missing there."""
    headline, newline, details = failure.partition("\n")
    if ModuleNotFoundError.__name__ not in failure or _NOT_SENT in headline:
        return failure
    return f"{headline.removesuffix('.')}. {_NOT_SENT}{newline}{details}"


class Connection:
    """A hold on this process's one connection to Ray.

    The last hold to be closed shuts Ray down. If the caller had connected, as a notebook may and a Ray task
    has, that Ray is used as it is, with its own runtime env, and is left running.

    :param flag: the one that has asked for Ray, to name in an error
    :param sends_code: false for a look at the cluster, which runs nothing there
    """

    _holds: ClassVar[set["Connection"]] = set()

    def __init__(self, cluster: Cluster, flag: str, sends_code: bool = True) -> None:
        self._address = cluster.address
        if not is_connected():
            _connect(cluster.address, cluster.runtime_env() if sends_code else None, flag)
            self._holds.add(self)
        elif self._holds:
            self._holds.add(self)

    @property
    def is_local(self) -> bool:
        """Whether it is one machine that nobody has named, where processes may outnumber the cores."""
        return not self._address and sum(node["Alive"] for node in sys.modules["ray"].nodes()) == 1

    def close(self) -> None:
        if self in self._holds:
            self._holds.remove(self)
            if not self._holds:
                with _keeping_sigterm():
                    sys.modules["ray"].shutdown()


class Cpus(NamedTuple):
    total: int
    free: int

    @property
    def to_plan_for(self) -> int:
        """Those that are free. If none is, the run will have to wait anyway."""
        return self.free or self.total or 1


def count_cpus() -> Cpus:
    """Of the Ray that this process is connected to."""
    ray = sys.modules["ray"]
    return Cpus(int(ray.cluster_resources().get("CPU", 0)), int(ray.available_resources().get("CPU", 0)))


def is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def joined_address() -> str:
    return sys.modules["ray"].get_runtime_context().gcs_address


def _connect(address: str | None, runtime_env: dict[str, Any] | None, flag: str) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    is_private = address is None or (":" in address and _is_loopback_only(*_reach(address)))
    import ray

    try:
        with _keeping_sigterm(), _on_loopback() if is_private else nullcontext():
            ray.init(
                address or "local",
                runtime_env=runtime_env,
                logging_level=logging.ERROR,
                include_dashboard=None if address else False,
            )
    except Exception as error:
        ray.shutdown()
        fix = "Check the address, and run from a folder that holds only what the nodes need."
        what = f"Ray cannot be used: {one_line(error)[:300]}."
        raise ConfigError(Problem("--ray-address" if address else flag, what, fix)) from None


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Ray takes even 127.0.0.1 to mean the machine's outer address, unless its one switch says otherwise.

    It reads the variable once, at its import, so that serves only the processes that it starts.
    """
    from ray._private import ray_constants

    with ExitStack() as undo:
        if (name := "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") not in os.environ:
            undo.callback(os.environ.pop, name)
            undo.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
            os.environ[name], ray_constants.ENABLE_RAY_CLUSTER = "0", False
        yield


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """`ray.init` puts in a handler that exits at once, where a run would save. `ray.shutdown` leaves none."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _reach(address: str) -> tuple[str, int]:
    """The IP and port. Refuses an address at which nothing answers, which Ray would try for many minutes."""
    try:
        place = urlsplit(address if "://" in address else f"//{address}")
        with socket.create_connection((place.hostname, place.port or 6379), timeout=10) as connection:
            return connection.getpeername()[:2]
    except (OSError, ValueError) as error:
        what = f"nothing answers at {address}: {one_line(error)}."
        raise ConfigError(Problem("--ray-address", what, "Give the head node's HOST:PORT.")) from None


def _is_loopback_only(peer: str, port: int) -> bool:
    if sys.platform != "linux" or not ip_address(peer).is_loopback:
        return False
    sockets = (one for one in psutil.net_connections("tcp") if one.status == psutil.CONN_LISTEN)
    listening = [one.laddr.ip for one in sockets if one.laddr and one.laddr.port == port]
    return all(ip.removeprefix("::ffff:") == peer for ip in listening)
