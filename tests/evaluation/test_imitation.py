import numpy as np
import pytest
import torch

import vecmask
from tests.helpers import SMALL, check, finish, record_of, train
from vecmask.training.imitation import _returns

QUEUE = "--algo ppo_mask --env tests.evaluation.envs:Queue --seed 1"
SHORTEST = "tests.evaluation.envs.shortest"


def first_legal(obs, mask):
    return mask.argmax()


def weights_of(folder):
    return torch.nn.utils.parameters_to_vector(vecmask.load(folder.path).model.policy.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("scaling", ["normalize:false", "normalize:true frame_stack:2"])
def test_the_clone_plays_like_the_rule_and_the_first_updates_keep_it(tmp_path, scaling, any_seed):
    settings = f"imitate:{SHORTEST} imitate_steps:8000 baselines:[random,{SHORTEST}] n_envs:2 n_steps:256"
    folder = finish(
        QUEUE,
        f"--seed {any_seed}",
        "-n 2048 --eval-freq 1024 --eval-episodes 50 --vec-env dummy -f",
        tmp_path,
        "-params final_episodes:2",
        settings,
        scaling,
    )
    record, evaluations = record_of(folder.path), np.load(folder.path / "evaluations.npz")
    assert record["imitation"]["agreement"] > 0.85
    assert record["imitation"]["explained_variance"] > 0.9
    worst, best = (record["baselines"][name]["mean_reward"] for name in ("random", SHORTEST))
    assert evaluations["timesteps"].tolist() == [0, 1024, 2048]
    assert (evaluations["results"].mean(1) > worst + 0.95 * (best - worst)).all()
    # The rule's episodes are not the agent's.
    lengths = [
        np.loadtxt(file, delimiter=",", skiprows=2)[:, 1] for file in folder.path.glob("*.monitor.csv")
    ]
    assert 2000 < np.concatenate(lengths).sum() <= 2048


@pytest.mark.slow
def test_a_rule_that_reads_the_env_gives_one_clone_in_the_workers_and_in_this_process(tmp_path):
    settings = f"-params {SMALL} n_envs:2 imitate:tests.evaluation.envs.longest imitate_steps:200"
    here, there = (
        finish(QUEUE, "-n 64 --eval-freq -1 -f", tmp_path, settings, "--vec-env", backend)
        for backend in ("dummy", "subproc")
    )
    assert torch.equal(weights_of(here), weights_of(there))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "rule"),
    [
        ("classic/tictactoe-v3 --vec-env dummy", f"{__name__}.first_legal"),
        ("TSP-v1 --vec-env envpool", "examples.jumanji_rules.nearest_neighbour"),
    ],
)
def test_games_and_envpool_can_be_imitated(tmp_path, env, rule, any_seed):
    settings = f"-params {SMALL} n_envs:2 imitate:{rule} imitate_steps:1000"
    folder = finish(
        "--algo ppo_mask --env", env, f"--seed {any_seed}", "-n 64 --eval-freq -1 -f", tmp_path, settings
    )
    assert record_of(folder.path)["imitation"]["agreement"] > 0.7


@pytest.mark.slow
def test_an_illegal_move_of_the_rule_ends_the_run_by_name(tmp_path):
    outcome = train(QUEUE, "-n 64 -f", tmp_path, f"-params {SMALL} imitate:{__name__}.slips_late")
    assert outcome.status == "failed"
    assert "slips_late picked" in outcome.cause


def slips_late(obs, mask):
    return mask.argmin() if mask.sum() == 1 and obs.max() > 0.998 else mask.argmax()


def test_imitation_that_cannot_take_effect_is_named():
    refused = check("--algo dqn_mask --env Taxi-v4 -params", f"imitate:{SHORTEST}")
    assert (refused.problems[0].code, "ppo_mask" in str(refused.problems[0])) == ("unknown-setting", True)
    warnings = check(QUEUE, "-params imitate_steps:500").warnings
    assert [warning.code for warning in warnings if "imitate_steps" in warning.what] == ["no-effect"]


def test_an_episode_that_is_cut_short_is_worth_what_would_have_followed():
    ones, cuts = np.ones((40, 1)), (np.arange(40) % 10 == 9)[:, None]
    assert np.allclose(_returns(ones, cuts, cuts, ones > 0, 0.9), 10)
    ended = _returns(ones, cuts, ones < 0, ones > 0, 1.0)
    assert ended[:, 0].tolist() == list(range(10, 0, -1)) * 4
