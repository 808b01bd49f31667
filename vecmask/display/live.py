"""A part of the screen that is drawn again and again: at the foot of a terminal, or in a notebook's cell."""

import sys
from typing import Any

from rich.console import RenderableType
from rich.live import Live

from vecmask.display.output import console


class LiveArea:
    """It shows while it is entered. `is_shown` is false in a pipe or a file, where lines must do."""

    def __init__(self, wanted: bool = True) -> None:
        is_terminal = sys.stdout.isatty() and console().is_interactive
        self.is_shown = wanted and (is_terminal or console().is_jupyter)
        self._live = None
        if wanted and is_terminal:
            # Of a stderr that goes to a file, nothing is to land on the terminal.
            options: dict[str, Any] = {"auto_refresh": False, "redirect_stderr": sys.stderr.isatty()}
            self._live = Live(console=console(), transient=True, vertical_overflow="crop", **options)
        self._output: Any = None

    def __enter__(self) -> "LiveArea":
        if self._live is not None:
            self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live is not None:
            self._live.stop()

    def draw(self, content: RenderableType) -> None:
        if self._live is not None:
            self._live.update(content, refresh=True)
        elif self._output is not None:
            self._output.update(content)
        elif self.is_shown:
            # rich's own way there needs ipywidgets, which a notebook may lack.
            from IPython.display import display

            self._output = display(content, display_id=True)
