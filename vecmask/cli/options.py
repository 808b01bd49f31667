"""Short ways to declare the commands' flags."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

import typer

FAILED, REFUSED = 1, 2
"""Exit codes."""


def panel(title: str) -> Callable[..., Any]:
    """A maker of options that `--help` shows together. One whose default is an int takes 1e5 too."""

    def option(default: object, text: str, *names: str, **settings: Any) -> Any:
        settings |= WHOLE if type(default) in (int, Untyped) else {}
        return typer.Option(default, *names, help=text, rich_help_panel=title, **settings)

    return option


class Untyped(int):
    """A flag's default, where it matters that the user has not typed that same number."""


def _parse_int(text: str | int) -> int:
    if isinstance(text, Untyped):
        return text
    try:
        number = Decimal(text)
        if number.adjusted() < 19 and number == number.to_integral_value():
            return int(number)
    except ArithmeticError:
        pass
    raise typer.BadParameter(f"{text!r} is not a whole number. Write it as 100000, 100_000 or 1e5.")


def _parse_bool(text: str | bool) -> bool:
    return str(text).lower() not in ("false", "no", "0", "")


WHOLE: dict = {"parser": _parse_int, "metavar": "N"}
TRUTH: dict = {"parser": _parse_bool, "metavar": "BOOL"}
PAIRS: dict = {"metavar": "KEY:VALUE..."}
