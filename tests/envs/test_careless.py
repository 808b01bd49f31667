"""Envs that leave out what PettingZoo does not ask for, or that forbid actions by changing their space."""

import numpy as np
import pytest
from gymnasium import spaces

from tests import toys
from tests.helpers import SMALL, check, enjoy, finish, record_of

games = pytest.importorskip("tests.games")


def bare_parallel():
    env = games.Shifts()
    del env.metadata
    return env


def bare_turns():
    env = games.Script("abab")
    del env.metadata
    return env


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bare_parallel", "bare_turns"])
def test_a_pettingzoo_env_needs_no_metadata_and_no_render_mode(name, tmp_path, capsys):
    flags = f"--algo ppo_mask --env {__name__}:{name} --vec-env dummy -n 64 --eval-freq 64 --eval-episodes 2"
    folder = finish(flags, "-params n_envs:2 final_episodes:2", SMALL, "-f", tmp_path)
    assert record_of(folder.path)["status"] == "finished"
    said = enjoy(capsys, folder.path, "--n-episodes 2")
    assert "nothing to show" in said
    assert "Illegal actions: 0" in said


class Hand(toys.Noise):
    """Each step leaves it one card, or one unit, fewer."""

    def __init__(self, way):
        super().__init__(action_space=spaces.Box(0, 6, (1,)) if way == "box" else spaces.Discrete(6))
        self.way = way

    def step(self, action):
        if self.way == "strict":
            assert action < self.action_space.n
        if self.way == "in_place":
            self.action_space.n = np.int64(5)
        elif self.way == "box":
            self.action_space = spaces.Box(0, 5, (1,))
        elif self.way == "same":
            self.action_space = spaces.Discrete(6)
        else:
            self.action_space = spaces.Discrete(max(self.action_space.n - 1, 1))
        return super().step(action)


class ShrinkingShifts(games.Leavers):
    steps = 0

    def action_space(self, agent):
        return spaces.Discrete(1 if self.steps else 2)


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ("Hand --env-kwargs way:replaces", "action_space from Discrete(6) to Discrete(5)"),
        ("Hand --env-kwargs way:in_place", "add an action_masks() method"),
        ("Hand --env-kwargs way:box", "scale or clip the action"),
        ("ShrinkingShifts", "action_space('worker_0') from Discrete(2) to Discrete(1)"),
    ],
)
@pytest.mark.slow
def test_an_env_that_changes_its_action_space_is_warned_of_once(env, said):
    report = check(f"--algo ppo --env {__name__}:{env}")
    (warning,) = [problem for problem in report.plan.warnings if problem.code == "action-space-changes"]
    assert said in str(warning)


@pytest.mark.slow
def test_a_new_space_like_the_old_is_no_change():
    assert check(f"--algo ppo --env {__name__}:Hand --env-kwargs way:same --strict").problems == []


def test_an_env_that_raises_at_an_action_outside_its_new_space_is_pointed_to_masks():
    (problem,) = check(f"--algo ppo --env {__name__}:Hand --env-kwargs way:strict").problems
    assert problem.code == "env-raised"
    assert "AssertionError" in problem.what
    assert "action_masks()" in problem.fix
