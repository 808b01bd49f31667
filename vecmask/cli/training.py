"""Carry out `vecmask train`: read its words, and turn its ending into an exit code."""

import sys
from typing import Any

from vecmask.api.checking import Checked, check
from vecmask.api.claims import claimed
from vecmask.api.launching import launch
from vecmask.cli.options import FAILED, REFUSED, Untyped
from vecmask.config.overrides import read_pairs
from vecmask.config.request import Request, read_request
from vecmask.display import output
from vecmask.display.output import command_line
from vecmask.errors import ConfigError

_PAIRS = {
    "params": "-params",
    "env_kwargs": "--env-kwargs",
    "eval_env_kwargs": "--eval-env-kwargs",
    "grid": "--grid",
}


def request_from(flags: dict[str, Any]) -> Request:
    given = {name: value for name, value in flags.items() if not isinstance(value, Untyped)}
    given["params"] = given.pop("hyperparams")
    given["as_json"] = None
    problems = []
    for name, flag in _PAIRS.items():
        given[name], unreadable = read_pairs(given[name] or (), flag)
        problems += unreadable
    return read_request(given, problems, from_shell=True, command=command_line(sys.orig_argv))


def run_training(flags: dict[str, Any]) -> int:
    if flags["as_json"]:
        output.reserve_stdout()
    with claimed(check(request_from(flags))) as checked:
        return _carry_out(checked, flags["as_json"])


def _carry_out(checked: Checked, as_json: bool) -> int:
    if as_json:
        output.print_json(checked.as_json())
    if problems := checked.found("problems"):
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
    return 128 + ending.signal if ending.signal else 0
