import argparse
import runpy
from unittest import mock

import pytest
import typer.main

from vecmask import ConfigError
from vecmask.cli.app import make_app


def parse(line, command="train"):
    return typer.main.get_command(make_app(command)).make_context(command, line.split()).params


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-params a:1 b:2 --seed 3", {"hyperparams": ["a:1", "b:2"], "seed": 3}),
        ("-params a:1 -params b:-2", {"hyperparams": ["a:1", "b:-2"]}),
        ("--n-time 1e5 --eval-f -1", {"n_timesteps": 100_000, "eval_freq": -1}),
        ("-n1_000 --env=Taxi-v4", {"n_timesteps": 1000, "env": "Taxi-v4"}),
        ("-par a:1 -P -uuid", {"hyperparams": ["a:1"], "progress": True, "uuid": True}),
        ("--d cpu", {"device": "cpu", "dry_run": False}),
        ("-tags a b --gym-packages x y", {"wandb_tags": ["a", "b"], "gym_packages": ["x", "y"]}),
    ],
)
def test_argparses_habits_work(line, expected):
    flags = parse(line)
    assert {name: flags[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("-params --dry-run", "-params: needs a value"),
        ("--eval 5", "could be --eval-freq or"),
        ("--n_timesteps 5", "Did you mean --n-timesteps"),
        ("--env My Env", "'Env' is one value too many"),
        ("ppo", "Put a flag before it"),
    ],
)
def test_a_wrong_command_line_is_explained(line, said):
    with pytest.raises(ConfigError, match=said):
        parse(line)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("command", ["train", "enjoy"])
def test_every_flag_of_the_zoo_is_there_with_its_default(command):
    def caught(parser):
        raise LookupError(parser)

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", caught),
        pytest.raises(LookupError) as raised,
    ):
        runpy.run_module(f"rl_zoo3.{command}", run_name="__main__")
    ours = {name: param for param in typer.main.get_command(make_app(command)).params for name in param.opts}
    defaults = parse("", command)
    for action in raised.value.args[0]._actions[1:]:
        assert set(action.option_strings) <= set(ours)
        if action.dest != "vec_env":
            assert (defaults[ours[action.option_strings[0]].name] or None) == (action.default or None)
