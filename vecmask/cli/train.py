"""`vecmask train`: its options, made from `config/flags.py`, and the exit code of its ending.

All that is heavy is imported once the command runs, so that `--help` is quick.
"""

import inspect
import sys
from collections.abc import Mapping
from dataclasses import MISSING
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, get_args, get_origin

from vecmask.cli.argv import FAILED, PAIRS, REFUSED, TRUTH, WHOLE, Untyped, panel
from vecmask.config.flags import FIELDS, FLAGS, spellings
from vecmask.display import output
from vecmask.errors import ConfigError

if TYPE_CHECKING:
    from vecmask.api.checks import Checked
    from vecmask.config.request import Request


def train(**flags: Any) -> int:
    """Train an agent. Everything is checked before the first step."""
    from vecmask.api.checks import check
    from vecmask.api.claims import claimed

    if flags["as_json"]:
        output.reserve_stdout()
    with claimed(check(request_from(flags))) as checked:
        return _carry_out(checked, flags["as_json"])


def request_from(flags: Mapping[str, Any]) -> "Request":
    """Return the request that the parsed options make."""
    from vecmask.config.expressions import read_pairs
    from vecmask.config.request import read_request

    given, problems = {}, []
    for name, value in flags.items():
        if _takes_pairs(name):
            given[name], unreadable = read_pairs(value or (), spellings(name)[0])
            problems += unreadable
        elif FLAGS[name].is_keyword and not isinstance(value, Untyped):
            given[name] = value
    return read_request(given, problems, from_shell=True, command=output.command_line(sys.orig_argv))


def _carry_out(checked: "Checked", as_json: bool) -> int:
    from vecmask.api.launch import launch

    if as_json:
        output.print_json(checked.as_json())
    problems = checked.found("problems")
    if problems:
        output.show_refusal(problems)
        if not checked.first.env_is_checked:
            output.say("The env was not checked. It will be once these are fixed.", stderr=True)
        return REFUSED
    try:
        ending = launch(checked)
    except ConfigError as error:
        if not as_json:
            raise
        output.show_refusal(list(error.problems))  # The app would print a second JSON document.
        return REFUSED
    if ending.error is not None:
        output.show_failure(ending.error)
        return FAILED
    if ending.signal:
        return 128 + ending.signal
    return 0


def _type_of(name: str) -> Any:
    """Return the type of a flag's field, without the None that stands for "not given"."""
    annotation = FIELDS[name].type
    if isinstance(annotation, UnionType):
        (annotation,) = (member for member in get_args(annotation) if member is not NoneType)
    return annotation


def _takes_pairs(name: str) -> bool:
    return get_origin(_type_of(name)) is Mapping


def _parameter_for(name: str) -> inspect.Parameter:
    """Return a flag as a parameter of `train`, in the form that typer reads."""
    flag, annotation, default = FLAGS[name], _type_of(name), FIELDS[name].default
    details: dict[str, Any] = {}
    if _takes_pairs(name):
        annotation, details = list[str], PAIRS
    elif annotation == tuple[int, ...]:
        annotation, details = list[int], WHOLE
    elif annotation == tuple[str, ...]:
        annotation = list[str]
    elif annotation is int:
        details = WHOLE
    elif annotation is str:
        details = {"metavar": "NAME"}
    elif default is True:  # A switch could not turn it off, so it takes a value.
        annotation, default, details = str, "True", TRUTH

    if flag.metavar:
        details = details | {"metavar": flag.metavar}
    if default in (MISSING, ()):
        default = None
    elif flag.may_be_left_open:
        default = Untyped(default)
    option = panel(flag.panel)(default, flag.description, *spellings(name), **details)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation)


train.__signature__ = inspect.Signature([_parameter_for(name) for name in FLAGS])  # type: ignore[attr-defined]
