"""Start `python SCRIPT ...` or `python -m MODULE ...` as a fork of a server that has loaded torch already.

The fork is a real process, with its own arguments, folder, environment, streams, signals and exit code. The
server has imported vecmask and its libraries, and has used none of them.
"""

import atexit
import gc
import importlib
import multiprocessing.process
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from multiprocessing import forkserver, resource_tracker
from pathlib import Path
from unittest import mock

LIBRARIES = (
    "optuna optuna.storages._rdb.models sqlalchemy.dialects.sqlite alembic.migration scipy.stats "
    "typer.rich_utils huggingface_hub.hf_api wandb networkx jinja2"
)
_LONGEST_REQUEST = 1 << 17
_READ_LATER = {"PYTHONPATH", "PYTHONBREAKPOINT"}  # Ray sets the second.
_FIRST_ENVIRONMENT = dict(os.environ)


def can_take(options):
    """Whether a fork would do with these options of `Popen` what a new interpreter does."""
    changed = {name for name, _ in options.get("env", os.environ).items() ^ _FIRST_ENVIRONMENT.items()}
    read_at_start = (name.startswith("PYTHON") or name.endswith("_THREADS") for name in changed - _READ_LATER)
    return (
        sys.platform == "linux"
        and options.keys() <= {"env", "stdout", "stderr", "start_new_session"}
        and not any(read_at_start)
    )


@cache
def _server():
    from tests import processes  # The server runs this file too, with no package around it.

    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs, processes.kept():
        # Pipes, since the forks inherit its `sys.stdout`, which remembers whether it can seek.
        process = subprocess.Popen(
            [sys.executable, __file__, str(theirs.fileno())],
            env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[theirs.fileno()],
        )
    atexit.register(ours.close)  # That ends the server, as does any other end of this process.
    assert ours.recv(1), process.communicate()[0].decode()
    return ours, process


class Fork:
    """As much of `subprocess.Popen` as the tests use. A stream is a pipe of text, or the descriptor given."""

    def __init__(self, words, cwd, env=None, stdout=None, stderr=None, start_new_session=False):
        self.returncode = None
        pipes = [os.pipe() if given is None else (None, os.dup(given)) for given in (stdout, stderr, None)]
        request = words, Path(cwd).resolve(), dict(os.environ if env is None else env), start_new_session
        socket.send_fds(_server()[0], [pickle.dumps(request)], [far for _, far in pipes])
        for _, far in pipes:
            os.close(far)
        self.stdout, self.stderr, self._news = (near and os.fdopen(near) for near, _ in pipes)
        self.pid = int(self._news.readline())

    def wait(self):
        if self.returncode is None:
            self.returncode = int(self._news.readline())
            self._news.close()
        return self.returncode

    def communicate(self):
        def drain(stream):
            with stream:
                return stream.read()

        reader = ThreadPoolExecutor(1)
        try:
            err = self.stderr and reader.submit(drain, self.stderr)
            said = self.stdout and drain(self.stdout), err and err.result()
        except BaseException:  # The test has timed out.
            self.kill()
            raise
        reader.shutdown()
        self.wait()
        return said

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve(line):
    """Returns only in a fork, with its request and its descriptors."""
    from tests.shortcuts import load_vecmask

    gc.disable()
    for name in LIBRARIES.split():
        with suppress(ImportError):
            importlib.import_module(name)
    load_vecmask(without="rl_zoo3 ray envpool onnxruntime numba")  # The zoo's import changes Gymnasium.
    del sys.path[0], sys.modules["tests"], sys.modules["tests.shortcuts"]
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    line.send(b"!")
    while True:
        request, descriptors, _, _ = socket.recv_fds(line, _LONGEST_REQUEST, 3)
        if not request:
            os._exit(0)
        if os.fork() == 0:
            line.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            # Only a parent can learn an exit code, so each command has one that passes it on.
            if pid := os.fork():
                _pass_on_exit(pid, *descriptors)
            return pickle.loads(request), descriptors
        for descriptor in descriptors:
            os.close(descriptor)


def _pass_on_exit(pid, out, err, news):
    try:
        os.close(out)
        os.close(err)
        os.write(news, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _start_fork_server():
    """Give the command's workers a server that is itself a fork, taken before any of the command's code."""

    def fork(executable, words, kept_descriptors):
        pid = os.fork()
        if pid:
            return pid
        forkserver._forkserver._lock.release()  # Its children start servers of their own.
        for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, *kept_descriptors}:  # noqa: PTH208
            with suppress(OSError):
                os.close(descriptor)
        try:
            exec(words[-1])  # noqa: S102
        finally:
            os._exit(0)

    resource_tracker.ensure_running()
    with mock.patch("multiprocessing.util.spawnv_passfds", fork):
        forkserver.ensure_running()


def _become(request, descriptors):
    (words, cwd, environment, start_new_session), (out, err, news) = request, descriptors
    if start_new_session:
        os.setsid()
    os.write(news, b"%d\n" % os.getpid())
    os.dup2(out, 1)
    os.dup2(err, 2)
    for descriptor in descriptors:
        os.close(descriptor)
    sys.stdout.reconfigure(line_buffering=os.isatty(1))
    os.chdir(cwd)
    multiprocessing.process.ORIGINAL_DIR = str(cwd)  # Where a worker looks for the main script.
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    sys.orig_argv[:] = [sys.executable, *words]
    sys.path[:0] = map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    _start_fork_server()
    if not start_new_session:  # Nobody can signal its group.
        sys.modules["vecmask.tuning.local_executor"].START_METHOD = "forkserver"
    if words[0] == "-m":
        sys.argv[:], sys.path[:0] = words[1:], [str(cwd)]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:], sys.path[:0] = words, [str(Path(words[0]).resolve().parent)]
        runpy.run_path(words[0], run_name="__main__")


def _exit_after(program, *arguments):
    """End as Python does, but for tearing down the modules, which would copy all of the server's memory."""
    code = 0
    try:
        program(*arguments)
    except SystemExit as end:
        if not isinstance(end.code, int):
            raise
        code = end.code
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(code)


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parent.parent)
    _exit_after(_become, *_serve(socket.socket(fileno=int(sys.argv[1]))))
