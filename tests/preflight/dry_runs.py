"""Ask preflight as a user does, in this process: by `vecmask train --dry-run --json`, or from Python."""

import json
import tempfile
from unittest import mock

import pytest

import vecmask
from tests.helpers import words_of
from vecmask.cli.app import make_app
from vecmask.errors import Problem


def dry_run(*parts):
    """The JSON that the command prints. Its runs are looked for in an empty folder, unless `-f` is given."""
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryDirectory() as logs:
        # The command would take this process's stdout for good.
        with mock.patch("vecmask.display.output.reserve_stdout", stdout.fileno):
            words = words_of(["-f", logs], *parts, "--dry-run --json")
            exit_code = make_app("train")(words, standalone_mode=False)
        stdout.seek(0)
        result = json.load(stdout)
    assert result["ok"] == (exit_code == 0) == (result["plan"] is not None) == (not result["problems"])
    return result


def plan_of(*parts):
    result = dry_run(*parts)
    assert result["problems"] == []
    return result["plan"]


def refusal_of(*parts):
    """The one problem of a command line."""
    (problem,) = dry_run(*parts)["problems"]
    return Problem(**problem)


def refusal_of_call(algo, env, **flags):
    """The one problem of a call, which can give objects that no command line can."""
    with pytest.raises(vecmask.ConfigError) as refused:
        vecmask.train(algo, env, dry_run=True, **flags)
    (problem,) = refused.value.problems
    return problem


def codes_of(remarks):
    return [remark["code"] for remark in remarks]


def said_in(remark):
    return f"{remark['what']} {remark['fix']}"
