"""The suite's own promises: no test inherits its launcher's signals, and none leaves a process."""

import os
import signal

import psutil
import pytest

from tests.helpers import ROOT, start, wait_for

pytestmark = pytest.mark.slow

CONFTEST = "from tests.conftest import _no_process_is_left, pytest_configure"
TESTS = """
import os, pathlib, signal, subprocess, sys, time
import psutil, pytest

def leave_processes():
    "A child, and an orphan in a session of its own."
    child = subprocess.Popen(["sleep", "600"])
    orphan = subprocess.check_output(["sh", "-c", "sleep 600 > /dev/null & echo $!"], start_new_session=True)
    pathlib.Path("pids").write_text(f"{child.pid} {int(orphan)}")

@pytest.mark.parametrize("name", ["SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM"])
def test_a_child_gets_a_signal(name):
    child = subprocess.Popen(["sleep", "600"])
    child.send_signal(getattr(signal, name))
    assert child.wait(30) == -getattr(signal, name)

@pytest.mark.timeout(0.5, func_only=True)
def test_that_hangs():
    leave_processes()
    time.sleep(600)

def test_its_processes_are_gone():
    for pid in map(int, pathlib.Path("pids").read_text().split()):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"

def test_that_is_killed():
    leave_processes()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def as_a_background_job_under_nohup():
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGALRM))


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_signals_work_and_processes_end_however_the_suite_starts_and_ends(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_inner.py").write_text(TESTS)
    options = {"env": os.environ | {"PYTHONPATH": str(ROOT)}, "preexec_fn": as_a_background_job_under_nohup}
    suite = start("-m pytest -v", cwd=tmp_path, **options)
    said, _ = suite.communicate()
    assert suite.returncode == -signal.SIGKILL
    assert "test_that_hangs FAILED" in said
    assert said.count("PASSED") == 5, said
    wait_for(lambda: all(has_ended(int(pid)) for pid in (tmp_path / "pids").read_text().split()))
