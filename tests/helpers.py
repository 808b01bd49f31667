"""Run the product as a user does: in this process where that is enough, and as a command where it is not."""

import io
import json
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import pytest
import typer.main

import vecmask
from tests import forks
from vecmask.cli.app import make_app
from vecmask.cli.train import request_from
from vecmask.preflight.stages import preflight
from vecmask.training.listener import ProgressListener

ROOT = Path(__file__).parent.parent
SMALL = "n_steps:32 batch_size:32 n_epochs:1"


def words_of(*parts):
    """Strings are split at spaces. Anything else, such as a path or a list, is kept whole."""
    return [
        str(word)
        for part in parts
        for word in (part.split() if isinstance(part, str) else part if isinstance(part, list) else [part])
    ]


def parsed(name, *parts):
    """Every flag of a command, with its value on this command line."""
    return typer.main.get_command(make_app(name)).make_context(name, words_of(*parts)).params


def check(*parts):
    """Preflight's report on a command line."""
    request = request_from(parsed("train", *parts))
    return preflight(request.config, strict=request.strict, found=request.problems)


class Watcher(ProgressListener):
    """Keep what a run says, and send SIGTERM, or call `action`, after its evaluation at `steps`.

    A callback would be a setting of the run, and would keep its workers in lockstep.
    """

    def __init__(self, steps=None, action=lambda: signal.raise_signal(signal.SIGTERM)):
        self.steps, self.action = steps, action
        self.notes, self.checks, self.players = [], [], set()

    def evaluated(self, steps, evaluation, is_best):
        if steps == self.steps:
            self.action()

    def note(self, text):
        self.notes.append(text)

    def diagnosed(self, diagnosis):
        self.checks.append(diagnosis.check)

    def evaluating(self, player, done, total, seconds):
        self.players.add(player)


def train(*parts, listener=None):
    from vecmask.training import trainer

    report = check(*parts)
    assert not report.problems, text_of(report.problems)
    return trainer.train(report.plan, listener)


def finish(*parts):
    outcome = train(*parts)
    if outcome.error:
        raise outcome.error
    return outcome.folder


def enjoy(capsys, *parts):
    """What enjoy prints."""
    capsys.readouterr()
    assert make_app("enjoy")(words_of(*parts), standalone_mode=False) == 0
    return capsys.readouterr().out


def start(*parts, cwd=ROOT, fresh=None, **options):
    """Start `python ...`, in a new interpreter if `fresh`, and else in a fork that has torch loaded.

    By default our commands, the zoo's and the examples are forks, and anything else, such as `-c`, is fresh.
    """
    words = words_of(*parts)
    if fresh is None and words[0] == "-m":
        fresh = not words[1].startswith(("vecmask", "rl_zoo3.", "examples."))
    elif fresh is None:
        fresh = Path(words[0]).name not in ("train.py", "enjoy.py")
    if not fresh and forks.can_take(options):
        return forks.Fork(words, cwd, **options)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *words], cwd=cwd, **pipes | options)


def run(*parts, **options):
    process = start(*parts, **options)
    out, err = process.communicate()
    return subprocess.CompletedProcess(parts, process.returncode, out, err)


def record_of(path):
    return json.loads((Path(path) / "run.json").read_text())


def steps_of(model_file):
    with zipfile.ZipFile(model_file) as archive:
        return json.loads(archive.read("data"))["num_timesteps"]


def member_of(model_file, name):
    """One of the members that docs/run-format.md lists for a model's zip."""
    with zipfile.ZipFile(model_file) as archive:
        return pickle.loads(archive.read(f"vecmask/{name}.pkl"))


def text_of(problems, code=None):
    """The text of the problems, or of those with this code."""
    return "\n".join(str(problem) for problem in problems if code is None or problem.code == code)


@contextmanager
def refused(code, value=""):
    """Expect a ConfigError with a problem of this code, whose text matches the pattern `value`."""
    with pytest.raises(vecmask.ConfigError) as raised:
        yield raised
    said = text_of(raised.value.problems, code)
    assert said, raised.value.problems
    assert re.search(value, said), said


def is_of_kind(error, kind):
    """Whether it is an error of vecmask's of this kind, by the name that the commands print."""
    return isinstance(error, vecmask.VecmaskError) and kind in [cls.__name__ for cls in type(error).__mro__]


@contextmanager
def raises(kind, match):
    with pytest.raises(vecmask.VecmaskError, match=match) as raised:
        yield raised
    assert is_of_kind(raised.value, kind), raised.value


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def command(capsys, name, *parts):
    """Run a command in this process. Returns its exit code and all that it printed."""
    capsys.readouterr()
    code = make_app(name)(words_of(*parts), standalone_mode=False)
    return code, "".join(capsys.readouterr())


def json_of(name, *parts):
    """Run a command with `--json` in this process. Returns its exit code and its result."""
    with tempfile.TemporaryFile() as stdout, pytest.MonkeyPatch.context() as patch:
        # The command would take this process's stdout for good.
        patch.setattr("vecmask.display.output.reserve_stdout", stdout.fileno)
        code = make_app(name)(words_of(*parts, "--json"), standalone_mode=False)
        stdout.seek(0)
        return code, json.load(stdout)


def listed(folder):
    """The runs and studies that `ls` finds. It must leave out no file."""
    with redirect_stderr(io.StringIO()) as stderr:
        code, rows = json_of("ls", folder)
    assert (code, stderr.getvalue()) == (0, "")
    return rows


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
