import gc
import multiprocessing
import os
import signal

import psutil
import pytest
from hypothesis import HealthCheck, settings

from tests import processes, shortcuts

os.environ["SDL_VIDEODRIVER"] = os.environ["SDL_AUDIODRIVER"] = "dummy"
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Another test wants the core.
gc.set_threshold(50_000)  # As the commands do.

NODE = {"num_cpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--n-seeds", type=int, help="run only the tests that take `any_seed`, with so many seeds"
    )


def pytest_generate_tests(metafunc):
    """A test whose result rests on what was learnt takes `any_seed`, and must pass with each."""
    if "any_seed" in metafunc.fixturenames:
        metafunc.parametrize("any_seed", range(metafunc.config.getoption("n_seeds") or 1))


def pytest_collection_modifyitems(config, items):
    if config.getoption("n_seeds"):
        items[:] = [item for item in items if "any_seed" in item.fixturenames]


def pytest_configure(config):
    _restore_default_signals()
    processes.begin_session()


def _restore_default_signals():
    """Undo what the launcher has ignored or blocked, since each process of a test would inherit that.

    nohup ignores SIGHUP, and a shell's background job SIGINT and SIGQUIT. To let the suite outlive its
    terminal, start it with setsid.
    """
    ignored_by_python = {getattr(signal, name, None) for name in ("SIGPIPE", "SIGXFSZ")}
    for number in signal.valid_signals() - ignored_by_python:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_SETMASK, ())


def pytest_sessionstart(session):
    """Compile before any test, so that none sees the announcement or waits for it under a timeout."""
    from vecmask.kernels.library import CONTINUOUS, MLP, SETS, engine

    engine(MLP)
    engine(SETS)
    engine(CONTINUOUS)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """CI installs everything, so a skip there is a test that silently did not run."""
    report = yield
    if report.skipped and os.environ.get("VECMASK_NO_SKIPS") and not item.get_closest_marker("needs_docker"):
        report.outcome, report.longrepr = "failed", f"skipped, which CI does not allow: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _warm_fork_server(pytestconfig):
    """Start it before vecmask does, with more loaded, and where it finds this checkout's code."""
    if "forkserver" in multiprocessing.get_all_start_methods():
        from multiprocessing import forkserver

        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(pytestconfig.rootpath)
            for library in ("OMP", "OPENBLAS", "MKL"):  # As vecmask starts it.
                patch.setenv(f"{library}_NUM_THREADS", "1")
            forkserver.set_forkserver_preload(["tests.preload"])
            forkserver.ensure_running()


@pytest.fixture(scope="session", autouse=True)
def _shortcuts():
    from vecmask.backends.processes import default_start_method
    from vecmask.tuning import local_executor

    local_executor.START_METHOD = default_start_method()  # The fork server has torch loaded.
    shortcuts.keep_onnx_operators()
    gc.freeze()  # No collection need walk through the libraries and the tests.


@pytest.fixture(autouse=True)
def _no_process_is_left():
    """It comes after the fixtures of wider scope and before the test's own, so those end their own first."""
    earlier_pids = set(psutil.pids())
    yield
    processes.end_those_since(earlier_pids)


@pytest.fixture(autouse=True)
def _one_torch_thread():
    import torch

    torch.set_num_threads(1)


@pytest.fixture
def closing():
    """Close what is passed to it when the test ends."""
    opened = []
    yield lambda thing: opened.append(thing) or thing
    for thing in opened:
        thing.close()


@pytest.fixture(scope="module")
def head():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Loopback only.
        for unused in ("enable_worker_prestart", "prestart_worker_first_driver", "enable_metrics_collection"):
            patch.setenv(f"RAY_{unused}", "0")
        nodes = pytest.importorskip("ray.cluster_utils").Cluster()
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)  # Ray may have been loaded.
        quick_to_notice = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        nodes.add_node(include_dashboard=False, _system_config=quick_to_notice, **NODE)
        yield nodes
        nodes.shutdown()


@pytest.fixture
def cluster(head):
    """Two Ray nodes with a CPU each. The second has a logical GPU, and a test may remove it."""
    if not head.worker_nodes:
        with processes.kept():
            head.add_node(num_gpus=1, **NODE)
    return head
