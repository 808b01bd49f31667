"""End whatever a test has started, however the test or the whole session ends.

Each process of a session carries its mark in the environment, so it is found even when its parent is gone.
"""

import os
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress

import psutil

_MARK = "VECMASK_TEST_SESSION"
_kept = set()
_janitors = []


def begin_session():
    """Mark what is started from now on, and start the janitor that ends it all once this process is gone."""
    mark = uuid.uuid4().hex
    # The pipe closes however this process ends. In a session of its own, no signal to our group reaches it.
    janitor = subprocess.Popen(
        [sys.executable, "-I", __file__, mark],
        env={name: value for name, value in os.environ.items() if name != _MARK},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    _janitors.append(janitor)
    os.environ[_MARK] = mark


@contextmanager
def kept():
    """Let a server that this block starts during a test serve the later tests too."""
    before = set(psutil.Process().children())
    yield
    _kept.update(child.pid for child in set(psutil.Process().children()) - before)


def end_those_since(earlier_pids):
    """Kill the session's processes that are new, less those of a server that outlives the test."""
    mark = os.environ[_MARK]

    def is_left_over(process):
        if process.pid in _kept or process.pid in earlier_pids:
            return False
        for parent in process.parents():
            if parent.pid == os.getpid():
                return True
            is_older = parent.pid in _kept or parent.pid in earlier_pids
            if is_older and _has_mark(parent, mark):
                return _is_fork_server(parent)
        return _has_mark(process, mark)

    _end_all(lambda: set(psutil.pids()) - earlier_pids, is_left_over)


def _is_fork_server(process):
    """Its children are the tests'. Those of any other server, such as a Ray node, are the server's."""
    words = " ".join(process.cmdline())
    return "multiprocessing.forkserver" in words or "forks.py" in words


def _has_mark(process, mark):
    with suppress(psutil.Error):
        return process.environ().get(_MARK) == mark
    return False


def _end_all(list_pids, is_wanted):
    """Look again until none is left: one may have started another meanwhile."""
    while True:
        doomed = []
        for pid in list_pids():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE and is_wanted(process):
                    doomed += [process, *process.children(recursive=True)]
        if not doomed:
            return
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.02)


def _clean_up_after(mark):
    sys.stdin.read()
    # multiprocessing's tracker ends by itself after the others, and removes their semaphores first.
    _end_all(psutil.pids, lambda process: _has_mark(process, mark) and not _is_tracker(process))


def _is_tracker(process):
    return "multiprocessing.resource_tracker" in " ".join(process.cmdline())


if __name__ == "__main__":
    _clean_up_after(sys.argv[1])
