"""What the commands print. Users' text is never read as markup."""

import json
import os
import shlex
import subprocess
import sys
import traceback
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from vecmask.errors import Problem, VecmaskError, counted, saving
from vecmask.redaction import without_passwords

if TYPE_CHECKING:
    from rich.console import Console

    from vecmask.config.request import Request


def console(stderr: bool = False) -> "Console":
    """A terminal has one, which must know of every line to keep a live display below them."""
    return _console(stderr and not sys.stdout.isatty())


@cache
def _console(stderr: bool) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(text: str = "", style: str = "", stderr: bool = False) -> None:
    stream = sys.stderr if stderr else sys.stdout
    # Under a live display, the stream is a stand-in of rich's.
    stream = getattr(stream, "rich_proxied_file", stream)
    encoding = stream.encoding or "utf-8"
    text = without_passwords(text).encode(encoding, "backslashreplace").decode(encoding)
    if stream.isatty():
        console(stderr).print(text, style=style, soft_wrap=True)
    else:
        print(text, file=stream, flush=True)


def program(command: str) -> list[str]:
    """How to run another of the commands, in the way that this one was run."""
    script = Path(sys.argv[0])
    if script.name == "train.py":
        return ["python", str(script.with_name(f"{command}.py"))]
    return ["vecmask", command]


def again(request: "Request", **flags: str | bool) -> str:
    """The end of a sentence on how to go on, for the shell or for Python."""
    if not request.from_shell:
        return "make the same call with " + ", ".join(f"{name}={value!r}" for name, value in flags.items())
    words = []
    for name, value in flags.items():
        words += [f"--{name.replace('_', '-')}", *([value] if isinstance(value, str) else [])]
    return f"run the same command with {command_line(words)}"


def command_line(words: Sequence[str]) -> str:
    """Quoted so that it can be pasted into this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


@cache
def reserve_stdout() -> int:
    """Keep stdout for `print_json`. Whatever else writes there, a C library too, goes to stderr."""
    sys.stdout.flush()
    reserved = os.dup(1)
    os.dup2(2, 1)
    return reserved


def print_json(data: object) -> None:
    """A reader that has gone wants no more. A full disk would leave half a result, and that is an error."""
    with (
        saving("stdout"),
        suppress(BrokenPipeError),
        open(reserve_stdout(), "w", encoding="utf-8", closefd=False) as stream,
    ):
        print(json.dumps(without_passwords(data), indent=2), file=stream)


def show_problems(
    problems: Iterable[Problem], label: str = "", style: str = "", stderr: bool = False
) -> None:
    places = [(f"  {label}{problem.where}  ", problem) for problem in problems]
    width = min(max((len(place) for place, _ in places), default=0), 44)
    for place, problem in places:
        say(f"{place:<{width}}{problem.what}", style, stderr)
        if problem.fix:
            say(f"{'':<{width}}{problem.fix}", "dim", stderr)


def show_refusal(problems: Sequence[Problem]) -> None:
    say(f"{counted(len(problems), 'problem')}; nothing was started.", "bold red", stderr=True)
    show_problems(problems, stderr=True)


def show_failure(error: BaseException) -> None:
    if not isinstance(error, VecmaskError):
        say("".join(traceback.format_exception(error)).rstrip(), stderr=True)
        return
    headline, _, details = str(error).partition("\n")
    say(f"{type(error).__name__}: {headline}", "bold red", stderr=True)
    if details:
        say(details.strip("\n"), stderr=True)


def clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}"
