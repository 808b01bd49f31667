"""Run the product as a user does: in this process where that is enough, and as a command where it is not."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import typer.main

from tests import forks
from vecmask.cli.app import make_app
from vecmask.cli.train import request_from
from vecmask.preflight.stages import preflight

ROOT = Path(__file__).parent.parent
SMALL = "n_steps:32 batch_size:32 n_epochs:1"


def words_of(*parts):
    """Strings are split at spaces. Anything else, such as a path or a list, is kept whole."""
    return [
        str(word)
        for part in parts
        for word in (part.split() if isinstance(part, str) else part if isinstance(part, list) else [part])
    ]


def check(*parts):
    """Preflight's report on a command line."""
    flags = typer.main.get_command(make_app("train")).make_context("train", words_of(*parts)).params
    request = request_from(flags)
    return preflight(request.config, strict=request.strict, found=request.problems)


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


def text_of(problems):
    return "\n".join(map(str, problems))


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


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
