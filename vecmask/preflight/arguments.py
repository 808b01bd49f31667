"""Advice on the arguments of an env or a wrapper that could not be made."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress

from vecmask.config.expressions import evaluate_text
from vecmask.config.references import Component, load_refs
from vecmask.errors import did_you_mean

_MOST_LISTED = 12


def parameters_of(made: Component) -> list[str]:
    """The names that it takes. None are known if it takes any, or has no signature."""
    with suppress(Exception):
        parameters = inspect.signature(load_refs(made.target)).parameters.values()
        if all(one.kind is not one.VAR_KEYWORD for one in parameters):
            return [one.name for one in parameters if one.kind is not one.VAR_POSITIONAL]
    return []


def what_it_takes(names: list[str]) -> str:
    return f"It takes {', '.join(names[:_MOST_LISTED])}{', ...' if len(names) > _MOST_LISTED else '.'}"


def advice_on(error: BaseException, made: Component) -> Iterator[str]:
    """For each argument that `error` points at, by its name or by its type."""
    if not isinstance(error, TypeError | AttributeError):
        return
    # gym.make adds all the arguments to the env's own message.
    words = set(re.findall(r"\w+", str(error).partition(" was raised from")[0]))
    names = [name for name in parameters_of(made) if name != "env"]  # A wrapper is given that one.
    for key in made.kwargs:
        if names and key in words and key not in names:
            yield did_you_mean(key, names, what_it_takes(names))
    for key, value in made.kwargs.items():
        if isinstance(value, list) and "list" in words:
            yield (
                f"{key} is a list. For an array, put it in a module, and "
                f"{_as_one_expression(key, 'my_module.ARRAY')}"
            )
        elif isinstance(value, str) and words & {"str", "string"} and _spells_an_object(value):
            example = value if len(value) < 40 else f"{value[:20]}..."
            yield f"{key} is passed as text. For what it spells, {_as_one_expression(key, example)}"


def _spells_an_object(text: str) -> bool:
    with suppress(Exception):
        return not isinstance(evaluate_text(text), str)
    return False


def _as_one_expression(key: str, value: str) -> str:
    return f"write the arguments as one expression: dict({key}={value})"
