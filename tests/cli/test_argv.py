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
        ("-params a:1 b:2 --seed 3", {"params": ["a:1", "b:2"], "seed": 3}),
        ("-params a:1 -params b:-2", {"params": ["a:1", "b:-2"]}),
        ("--n-time 1e5 --eval-f -1", {"n_timesteps": 100_000, "eval_freq": -1}),
        ("-n1_000 --env=Taxi-v4", {"n_timesteps": 1000, "env": "Taxi-v4"}),
        ("-par a:1 -P -uuid", {"params": ["a:1"], "progress": True, "uuid": True}),
        ("--d cpu", {"device": "cpu", "dry_run": False}),
        ("-tags a b --gym-packages x y", {"wandb_tags": ["a", "b"], "gym_packages": ["x", "y"]}),
    ],
)
def test_argparses_habits_work(line, expected):
    flags = parse(line)
    assert {name: flags[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "where", "code", "named"),
    [
        ("-params --dry-run", "-params", "missing-value", "-params=VALUE"),
        ("--eval 5", "--eval", "ambiguous-flag", "--eval-freq"),
        ("--ex 5", "--ex", "ambiguous-flag", "--exp-id or --executor"),
        ("--n_timesteps 5", "--n_timesteps", "unknown-flag", "--n-timesteps"),
        ("--env My Env", "--env", "too-many-values", "'Env'"),
        ("--strict yes", "--strict", "too-many-values", "'yes'"),
        ("ppo", "argv", "too-many-values", "'ppo'"),
    ],
)
def test_a_wrong_command_line_is_explained(line, where, code, named):
    with pytest.raises(ConfigError) as raised:
        parse(line)
    (problem,) = raised.value.problems
    assert (problem.where, problem.code) == (where, code)
    assert named in str(problem)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("command", ["train", "enjoy"])
def test_every_flag_of_the_zoo_is_there_with_its_default_and_its_abbreviations(command):
    def caught(parser):
        raise LookupError(parser)

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", caught),
        pytest.raises(LookupError) as raised,
    ):
        runpy.run_module(f"rl_zoo3.{command}", run_name="__main__")
    parser = typer.main.get_command(make_app(command))
    ours = {name: param for param in parser.params for name in param.opts}
    defaults = parse("", command)
    actions = raised.value.args[0]._actions
    theirs = [name for action in actions for name in action.option_strings]
    for action in actions[1:]:
        assert set(action.option_strings) <= set(ours)
        option = ours[action.option_strings[0]]
        if action.dest != "vec_env":
            assert (defaults[option.name] or None) == (action.default or None)
        for name in action.option_strings:
            for prefix in (name[:end] for end in range(3, len(name))):
                if sum(other.startswith(prefix) for other in theirs) == 1:
                    context = parser.make_context(command, [prefix] if option.is_flag else [prefix, "1"])
                    assert context.get_parameter_source(option.name).name == "COMMANDLINE", prefix
