"""Each tool opens the other's runs, with the real rl_zoo3."""

import re

import pytest

import vecmask
from tests.helpers import SMALL, enjoy, finish, run

pytestmark = pytest.mark.slow

CASES = {
    "wrapped": (
        "--env Pendulum-v1",
        [
            *SMALL.split(),
            "normalize:True",
            "frame_stack:2",
            "use_sde:False",
            "learning_rate:'lin_1e-3'",
            "env_wrapper:[{'rl_zoo3.wrappers.HistoryWrapper': {'horizon': 2}}]",
            "policy_kwargs:dict(net_arch=(8,), activation_fn=nn.ReLU)",
            "--env-kwargs",
            "g:3.0",
        ],
    ),
    "her": (
        "--algo sac --env Reach-v0 --gym-packages tests.toys",
        [
            "policy:'MultiInputPolicy'",
            "replay_buffer_class:'HerReplayBuffer'",
            "buffer_size:500",
            "learning_starts:120",
        ],
    ),
}


def mean_reward(said):
    return float(re.search(r"Mean reward: (\S+)", said)[1])


@pytest.mark.parametrize("trainer", ["ours", "zoo"])
@pytest.mark.parametrize("case", CASES)
def test_both_tools_play_a_run_to_the_same_score(case, trainer, tmp_path, capsys):
    which, params = CASES[case]
    if trainer == "ours":
        finish(which, "-n 128 -f", tmp_path, "-params", params)
    else:
        trained = run("-m rl_zoo3.train", which, "-n 128 -f", tmp_path, "-params", params)
        assert "Saving to" in trained.stdout, trained.stderr
    (listed,) = vecmask.list_runs(tmp_path)
    assert (listed.status, listed.config["n_timesteps"]) == ("finished", 128)
    assert listed.num_timesteps == listed.load().model.num_timesteps >= 128
    assert listed.config.get("env_kwargs") == ({"g": 3.0} if case == "wrapped" else None)
    playing = which, "--no-render -n 400 --seed 5 -f", tmp_path
    theirs = run("-m rl_zoo3.enjoy", *playing)
    assert "Mean reward" in theirs.stdout, theirs.stderr
    assert mean_reward(enjoy(capsys, *playing)) == pytest.approx(mean_reward(theirs.stdout), abs=0.1)
