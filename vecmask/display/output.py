"""What the commands print, on a terminal, in a log file or in a notebook. Users' text is never markup."""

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
from typing import TYPE_CHECKING, Any

from vecmask.errors import Problem, VecmaskError, counted, saving
from vecmask.redaction import without_passwords

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

    from vecmask.config.request import Request


def console(stderr: bool = False) -> "Console":
    """Return rich's console. A terminal has only one, which must see every line to keep a display below."""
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
    """Return the words that run another of the commands, in the way that this one was run."""
    script = Path(sys.argv[0])
    if script.name == "train.py":
        return ["python", str(script.with_name(f"{command}.py"))]
    return ["vecmask", command]


def again(request: "Request", **flags: str | bool) -> str:
    """Return the end of a sentence on how to go on, for the shell or for Python."""
    if not request.from_shell:
        return "make the same call with " + ", ".join(f"{name}={value!r}" for name, value in flags.items())
    words = []
    for name, value in flags.items():
        words.append(f"--{name.replace('_', '-')}")
        if isinstance(value, str):
            words.append(value)
    return f"run the same command with {command_line(words)}"


def command_line(words: Sequence[str]) -> str:
    """Quote words so that they can be pasted into this system's shell."""
    if sys.platform == "win32":
        return subprocess.list2cmdline(words)
    return shlex.join(words)


@cache
def reserve_stdout() -> int:
    """Keep stdout for `print_json`. Whatever else writes there, a C library too, goes to stderr."""
    sys.stdout.flush()
    reserved = os.dup(1)
    os.dup2(2, 1)
    return reserved


def print_json(data: object) -> None:
    """Print a result. A reader that has gone is no error, but a full disk is: it leaves half a result."""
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


class LiveArea:
    """A part of the screen that is drawn again and again: at the foot of a terminal, or in a notebook's cell.

    It shows while it is entered. `is_shown` is false in a pipe or a file, where lines must do.
    """

    def __init__(self, wanted: bool = True) -> None:
        is_terminal = sys.stdout.isatty() and console().is_interactive
        self.is_shown = wanted and (is_terminal or console().is_jupyter)
        self._live = None
        if wanted and is_terminal:
            from rich.live import Live

            self._live = Live(
                console=console(),
                transient=True,
                vertical_overflow="crop",
                auto_refresh=False,
                redirect_stderr=sys.stderr.isatty(),  # A stderr that goes to a file must stay there.
            )
        self._output: Any = None

    def __enter__(self) -> "LiveArea":
        if self._live is not None:
            self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live is not None:
            self._live.stop()

    def draw(self, content: "RenderableType") -> None:
        if self._live is not None:
            self._live.update(content, refresh=True)
        elif self._output is not None:
            self._output.update(content)
        elif self.is_shown:
            # rich's own way there needs ipywidgets, which a notebook may lack.
            from IPython.display import display

            self._output = display(content, display_id=True)
