"""Ask preflight as a user does, in this process: by `vecmask train --dry-run --json`, or from Python."""

import tempfile
from typing import NamedTuple

import pytest

import vecmask
from tests.helpers import json_of


class Remark(NamedTuple):
    """A problem of the JSON, with the attributes and the text of a `Problem`."""

    where: str
    what: str
    fix: str
    code: str

    def __str__(self):
        return f"{self.where}: {self.what} {self.fix}"


def dry_run(*parts):
    """The JSON that the command prints. Its runs are looked for in an empty folder, unless `-f` is given."""
    with tempfile.TemporaryDirectory() as logs:
        exit_code, result = json_of("train", ["-f", logs], *parts, "--dry-run")
    assert result["ok"] == (exit_code == 0) == (result["plan"] is not None) == (not result["problems"])
    return result


def plan_of(*parts):
    result = dry_run(*parts)
    assert result["problems"] == []
    return result["plan"]


def refusal_of(*parts):
    """The one problem of a command line."""
    (problem,) = dry_run(*parts)["problems"]
    return Remark(**problem)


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
