import multiprocessing
import os

import pytest
from hypothesis import HealthCheck, settings

os.environ["SDL_VIDEODRIVER"] = os.environ["SDL_AUDIODRIVER"] = "dummy"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    """Compile before any test, so that none sees the announcement or waits for it under a timeout."""
    from vecmask.kernels.library import MLP, SETS, engine

    engine(MLP)
    engine(SETS)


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
