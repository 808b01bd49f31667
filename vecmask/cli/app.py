"""Assemble the commands, run one, and turn its end into an exit code."""

import os
import re
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from vecmask import __version__
from vecmask.backends.streams import tolerate_closed_streams
from vecmask.cli.argv import FAILED, REFUSED, ArgparseLike, Commands
from vecmask.cli.enjoy import enjoy
from vecmask.cli.evaluate import evaluate
from vecmask.cli.readers import export, ls, report
from vecmask.cli.train import train
from vecmask.display import output
from vecmask.errors import ConfigError, Problem, VecmaskError
from vecmask.redaction import HIDDEN, is_secret, remember_secrets, without_passwords
from vecmask.training.signals import Stopped

COMMANDS: dict[str, Callable[..., int]] = {
    "train": train,
    "enjoy": enjoy,
    "evaluate": evaluate,
    "ls": ls,
    "report": report,
    "export": export,
}

_FLAG_OF_PAIRS = re.compile(r"-p|--(hy|env[-_]|eval.en|gr)")
"""The shortest forms of the flags that take `key:value` words."""
_PAIR = re.compile(r"(?P<flag>-[\w-]+=)?(?P<key>[\w. -]+)(?P<sign>[:=])(?P<value>.*)", re.DOTALL)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"vecmask {__version__}")
        raise typer.Exit


def _vecmask(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """The RL Zoo's command line, with action masks that work everywhere and a fast backend."""


def make_app(command: str | None = None) -> typer.Typer:
    settings = {"help_option_names": ["-h", "--help"]}
    app = typer.Typer(
        cls=Commands, add_completion=False, pretty_exceptions_enable=False, context_settings=settings
    )
    if command is None:
        app.callback()(_vecmask)
    for name, function in COMMANDS.items():
        if command in (None, name):
            app.command(name, cls=ArgparseLike, context_settings=settings)(function)
    return app


def _ensure_temporary_folder() -> None:
    """A container with a read-only root has no /tmp, and torch and the fork server both want one."""
    if "TMPDIR" not in os.environ and not os.access("/tmp", os.W_OK) and os.access("/dev/shm", os.W_OK):
        os.environ["TMPDIR"] = "/dev/shm"


def _stop(number: int, frame: object) -> NoReturn:
    raise Stopped


def _as_recorded(words: list[str]) -> list[str]:
    """Return a command line with no secret in it. Only its flag tells `secret:abc` from an import path."""
    recorded = []
    takes_pairs = False
    open_key = ""
    for word in words:
        if re.match(r"--?[^\W\d]", word):
            takes_pairs = bool(_FLAG_OF_PAIRS.match(word))
            open_key = ""
        if open_key:  # A space was typed after the colon.
            remember_secrets({open_key: word})
            word = HIDDEN
            open_key = ""
        pair = _PAIR.fullmatch(word)
        if takes_pairs and pair and is_secret(pair["key"]) and pair["value"] not in ("None", "True", "False"):
            if pair["value"]:
                remember_secrets({pair["key"]: pair["value"]})
                word = word[: pair.start("value")] + HIDDEN
            else:
                open_key = pair["key"]
        recorded.append(word)
    return without_passwords(recorded)


def run(command: str | None) -> NoReturn:
    tolerate_closed_streams()
    # So that `--env my_envs:Shop` finds my_envs.py in the user's folder. Last, so that it shadows nothing.
    sys.path.append(str(Path.cwd()))
    # Until training takes over the signal. As a container's first process, we would otherwise ignore it.
    signal.signal(signal.SIGTERM, _stop)
    _ensure_temporary_folder()
    words = sys.argv[1:]
    if not words and command is None:
        words = ["--help"]
    # Run folders, studies and trackers all record the command line.
    sys.argv[:] = _as_recorded(sys.argv)
    sys.orig_argv[:] = _as_recorded(sys.orig_argv)
    try:
        sys.exit(_exit_code(command, words))
    except Stopped:
        sys.exit(128 + signal.SIGTERM)


def _exit_code(command: str | None, words: list[str]) -> int:
    try:
        return make_app(command)(words, standalone_mode=False) or 0
    except typer.TyperException as error:
        param = getattr(error, "param", None)
        what = getattr(error, "message", str(error))
        if param is None:
            problems = [Problem("argv", what, code="wrong-usage")]
        else:
            problems = [Problem(param.opts[0], what, code="invalid-value")]
    except ConfigError as error:
        problems = list(error.problems)
    except (VecmaskError, SystemExit) as error:  # The user's sys.exit(0) must not pass for a success.
        output.show_failure(error)
        return FAILED
    if "--json" in words:
        refusal = {"ok": False, "problems": list(map(asdict, problems)), "repairs": [], "warnings": []}
        output.print_json(refusal | {"plan": None, "hyperparams": {}})
    output.show_refusal(problems)
    return REFUSED
