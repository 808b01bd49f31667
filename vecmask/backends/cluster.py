"""Join a Ray cluster or start a local one, and send the user's code along. Ray is imported only then.

`--vec-env ray` and `--executor ray` share this connection.
"""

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
from contextlib import ExitStack, contextmanager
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
        """Return what Ray is to send: the working folder less what Git ignores, and the user's modules."""
        if self.address is None:
            return {"env_vars": {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}}
        here = Path(self.folder).resolve()
        unwanted = [Path(folder).resolve() for folder in (*self.left_out, sys.prefix)]
        excludes = [f"/{path.relative_to(here).as_posix()}" for path in unwanted if here in path.parents]
        excludes += [".git", "__pycache__", "*.db"]
        modules = sorted({str(path) for path in self._uninstalled_modules() if path.parent != here})
        return {"working_dir": str(here), "py_modules": modules, "excludes": excludes}

    def _uninstalled_modules(self) -> Iterator[Path]:
        """Yield the file or folder of each top-level module in use that pip did not install."""
        folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
        installed = [Path(folder).resolve() for folder in folders]
        names = set(map(package_of, (*sys.modules, *self.import_paths)))
        for name in names - {"__main__", "__mp_main__", ""}:
            for path in _locations_of(name):
                is_installed = any(path.is_relative_to(folder) for folder in installed)
                if not is_installed and (path.is_dir() or path.suffix == ".py"):
                    yield path


def _locations_of(module: str) -> list[Path]:
    try:
        spec = importlib.util.find_spec(module)
    except (ValueError, ImportError):  # A module that was made at run time has no spec.
        return []
    if spec is None:
        return []
    places = list(spec.submodule_search_locations or ())
    if not places and spec.has_location and spec.origin:
        places = [spec.origin]
    return [Path(place).resolve() for place in places if place]


def with_import_hint(failure: str) -> str:
    """Return a node's failure, with the likely reason in its first line if a module is missing there."""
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
            runtime_env = None
            if sends_code:
                runtime_env = cluster.runtime_env()
            _connect(cluster.address, runtime_env, flag)
            self._holds.add(self)
        elif self._holds:
            self._holds.add(self)

    @property
    def is_local(self) -> bool:
        """Whether it is one machine that nobody has named, where processes may outnumber the cores."""
        if self._address:
            return False
        live_nodes = [node for node in sys.modules["ray"].nodes() if node["Alive"]]
        return len(live_nodes) == 1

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
        """The free CPUs, or all of them if none is free, since the run will then have to wait anyway."""
        return self.free or self.total or 1


def count_cpus() -> Cpus:
    """Count the CPUs of the Ray that this process is connected to."""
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
        with _keeping_sigterm(), ExitStack() as settings:
            if is_private:
                settings.enter_context(_on_loopback())
            ray.init(
                address or "local",
                runtime_env=runtime_env,
                logging_level=logging.ERROR,
                include_dashboard=None if address else False,
            )
    except Exception as error:
        ray.shutdown()
        where = "--ray-address" if address else flag
        what = f"Ray cannot be used: {one_line(error)[:300]}."
        fix = "Check the address, and run from a folder that holds only what the nodes need."
        raise ConfigError(Problem(where, what, fix, code="cannot-connect")) from None


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Keep Ray on loopback. It takes even 127.0.0.1 for the outer address, unless one switch says otherwise.

    Ray reads that variable once, at its import, so setting it serves only the processes that Ray starts. This
    process has no other way than to set Ray's private constant.
    """
    from ray._private import ray_constants

    variable = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
    if variable in os.environ:  # The user has chosen.
        yield
        return
    before = ray_constants.ENABLE_RAY_CLUSTER
    os.environ[variable] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before
        del os.environ[variable]


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Restore the handler that saves a run. `ray.init` sets one that exits, and `ray.shutdown` none."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _reach(address: str) -> tuple[str, int]:
    """Return the IP and port. Refuses an address that does not answer, which Ray would try for minutes."""
    url = address
    if "://" not in address:
        url = f"//{address}"
    try:
        place = urlsplit(url)
        with socket.create_connection((place.hostname, place.port or 6379), timeout=10) as connection:
            return connection.getpeername()[:2]
    except (OSError, ValueError) as error:
        what = f"nothing answers at {address}: {one_line(error)}."
        fix = "Give the head node's HOST:PORT."
        raise ConfigError(Problem("--ray-address", what, fix, code="cannot-connect")) from None


def _is_loopback_only(peer: str, port: int) -> bool:
    """Return whether the Ray at this IP and port is on this machine, and listens on no other address."""
    if sys.platform != "linux" or not ip_address(peer).is_loopback:
        return False
    for entry in psutil.net_connections("tcp"):
        if entry.status != psutil.CONN_LISTEN or not entry.laddr:
            continue
        if entry.laddr.port == port and entry.laddr.ip.removeprefix("::ffff:") != peer:
            return False
    return True
