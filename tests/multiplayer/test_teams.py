"""`teams`: a policy and a score for each."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
from stable_baselines3.common.monitor import load_results

import vecmask
from tests.helpers import SMALL, Watcher, check, command, finish, json_of, raises, record_of, text_of, train

envs = pytest.importorskip("tests.multiplayer.envs")
ENVS = envs.__name__
MARKET = f"--env {ENVS}:Market --seed 1 --vec-env dummy"
QUICK = "--eval-episodes 2 -params final_episodes:2 n_envs:4 n_steps:32 batch_size:64 n_epochs:4"
QUICK += " learning_rate:lin_1e-2 gamma:0"
TEAMS = ["teams:{'buyers': 'buyer_*', 'sellers': ['seller_0']}"]


def for_the_seller(number):
    return {"values": np.float32([100 + number]), "day": 2}


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "kind"), [("ppo", "discrete"), ("ppo", "pair"), ("ppo_mask", "box")])
def test_each_team_learns_in_its_own_spaces_and_is_loaded_and_exported(tmp_path, algo, kind):
    flags = f"--algo {algo} --env-kwargs kind:'{kind}' -n 8000 --eval-freq 8000 -f", tmp_path, QUICK, TEAMS
    folder = finish(MARKET, *flags, "normalize:True").path
    agent = vecmask.load(folder)
    masks = [1, 1, 1] if algo == "ppo_mask" else None
    likeliest = partial(agent.predict, deterministic=True)
    assert [likeliest(np.eye(3)[number], masks, agent="buyer_1")[0] for number in range(3)] == [0, 1, 2]
    named = [np.ravel(likeliest(for_the_seller(number), agent="seller_0")[0])[0] for number in range(4)]
    assert np.add(named, 1.5 * (kind == "box")) == pytest.approx(range(4), abs=0.5)
    with raises("VecmaskError", "agent="):
        agent.predict(np.eye(3)[0])
    if kind == "box":  # A team with choices, and one with reals.
        buyers, sellers = vecmask.export(folder, tmp_path / "policy.onnx")
        assert (buyers.name, sellers.name) == ("policy.buyers.onnx", "policy.sellers.onnx")
        inputs = {"obs": np.eye(3, dtype=np.float32), "action_mask": np.ones((3, 3), bool)}
        assert onnxruntime.InferenceSession(buyers).run(["action"], inputs)[0].tolist() == [0, 1, 2]
        inputs = {"obs_values": np.float32([[102]]), "obs_day": np.int64([2])}
        assert onnxruntime.InferenceSession(sellers).run(["action"], inputs)[0].item() == pytest.approx(
            named[2], abs=1e-4
        )


@pytest.mark.slow
def test_a_team_is_scored_by_its_own_return_against_fixed_opponents(tmp_path, capsys):
    folder = finish(MARKET, "--algo ppo -n 3000 --eval-freq 3000 -f", tmp_path, QUICK).path
    assert record_of(folder)["config"]["teams"] == {"buyer": ["buyer_0", "buyer_1"], "seller": ["seller_0"]}
    agent, random = json_of("evaluate", folder, "random --n-episodes 100 --n-envs 1")[1]["players"]
    # At random, a buyer is right one time in three and the seller one in four, on each of four days.
    assert random["by_team"]["buyer"]["mean_reward"] == pytest.approx(4 / 3 - 1, abs=0.25)
    assert random["by_team"]["seller"]["mean_reward"] == pytest.approx(1 - 4 / 3, abs=0.25)
    assert agent["by_team"]["buyer"]["mean_reward"] > 2
    assert agent["mean_reward"] == pytest.approx(
        np.mean([team["mean_reward"] for team in agent["by_team"].values()])
    )
    assert random["by_team"]["buyer"]["versus_first"]["verdict"] == "loses"

    flags = f"{ENVS}.honest_buyer --n-episodes 20 --n-envs 1 -params", ["objective:max buyer"]
    rule = json_of("evaluate", folder, *flags, [f"eval_opponent:{{'seller': '{ENVS}.honest_seller'}}"])[1][
        "players"
    ][1]
    assert (rule["mean_reward"], list(rule["by_team"])) == (0, ["buyer"])
    assert "seller" in command(capsys, "enjoy", folder, "--no-render --n-episodes 3")[1]


@pytest.mark.slow
def test_a_fixed_player_takes_a_team_and_any_algorithm_learns_the_rest(tmp_path):
    opponent = [f"opponent:{{'sellers': '{ENVS}.honest_seller'}}"]
    flags = (
        "--algo ppo -n 2000 --eval-freq 2000 -f",
        tmp_path,
        QUICK.replace("final_episodes:2", "final_episodes:30"),
    )
    folder = finish(MARKET, *flags, TEAMS, opponent).path
    record = record_of(folder)
    assert (record["plan"]["agents"], record["score"]) == (["buyer_0", "buyer_1"], 0)
    assert vecmask.load(folder).model.observation_space.shape == (3,)
    rival = [f"opponent:{{'buyers': '{folder}'}}"]
    flags = "--algo a2c -n 100 --eval-freq 100 -f", tmp_path, "-params final_episodes:20 normalize:False"
    assert record_of(finish(MARKET, *flags, TEAMS, rival).path)["score"] < -2


@pytest.mark.slow
@pytest.mark.parametrize("game", ["Market", "Nim"])
def test_teams_resume_and_workers_change_no_weight(tmp_path, game):
    teams = {"Market": [], "Nim": ["teams:{'first': 'player_0', 'second': 'player_1'}"]}[game]
    weights = []
    for backend in ("dummy", "subproc"):
        flags = f"--algo ppo_mask --env {ENVS}:{game} --seed 1 -n 768 --eval-freq 384 --resume", QUICK, teams
        flags += (f"--vec-env {backend} -f", tmp_path / backend)
        assert train(*flags, listener=Watcher(384)).status == "interrupted"
        folder = finish(*flags).path
        weights.append(vecmask.load(folder).model.policy.parameters_to_vector())
    assert (folder.name, record_of(folder)["plan"]["rollouts"]) == (f"{game}_1", "workers")
    assert np.array_equal(*weights)
    again = finish(
        *flags[:-2], "-n 128 --vec-env dummy -f", tmp_path / "again", "-i", folder / f"{game}.zip"
    ).path
    assert len(record_of(again)["plan"]["teams"]) == 2


@pytest.mark.slow
def test_teams_learn_on_the_torch_path_too(tmp_path):
    flags = MARKET, "--algo ppo_mask -n 3000 --eval-freq -1 -f", tmp_path, QUICK
    folder = finish(*flags, "policy_kwargs:dict(activation_fn=nn.Softsign)").path
    assert record_of(folder)["plan"]["learner"] == "torch"
    assert vecmask.load(folder).predict(np.eye(3), np.ones((3, 3)), agent="buyer_0")[0].tolist() == [0, 1, 2]


@pytest.mark.slow
def test_a_study_ranks_trials_by_the_team_that_its_objective_names(tmp_path):
    search = {"learning_rate": [0.0, 1e-2], "others": "keep"}
    params = {
        "n_envs": 4,
        "n_steps": 32,
        "batch_size": 64,
        "gamma": 0,
        "final_episodes": 10,
        "objective": "max buyer",
        "search": search,
    }
    options = {"n_trials": 4, "sampler": "random", "pruner": "none", "seed": 1, "vec_env": "dummy"}
    study = vecmask.tune(
        "ppo", f"{ENVS}:Market", n_timesteps=1500, params=params, log_folder=tmp_path, **options
    )
    assert study.best_params["learning_rate"] == 1e-2


def test_rivals_whose_names_show_no_teams_are_refused_with_the_line_to_add():
    flags = "--algo ppo --env tests.multiplayer.envs:Twins --vec-env dummy"
    text = text_of(check(flags).problems, "needs-teams")
    assert "teams: {trader_0: [trader_0], trader_1: [trader_1]}" in text
    assert text_of(check(flags, "-params", ["teams:{'all': '*'}"]).problems, "needs-teams")
    teams = ["teams:{'a': 'trader_0', 'b': 'trader_1'}"]
    assert check(flags, "-params shared_policy:True", teams).plan.teams_scored_apart == ("a", "b")


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("teams:{'buyers': 'buyer_*'}", "seller_0 is in no team"),
        ("teams:{'a': '*', 'b': 'seller_0'}", "seller_0 is in a and in b"),
        ("teams:{'a': 'buyer_*', 'b': 'seler_0'}", "Did you mean seller_0?"),
        ("opponent:{'selers': 'random'}", "Did you mean seller?"),
        ("opponent:{'seller': 'random', 'buyer': 'random'}", "taken them all"),
    ],
)
def test_a_mistake_in_the_teams_is_named(setting, words):
    assert words in text_of(check(MARKET, "--algo ppo -params", [setting]).problems, "bad-teams")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "n_teams"), [("simple_tag-v4", 2), ("simple_spread-v4", 0), ("simple_speaker_listener-v4", 0)]
)
def test_teams_are_found_only_where_rewards_oppose(tmp_path, env, n_teams):
    (tmp_path / "plain.yml").write_text("default: {n_timesteps: 100}")
    report = check(f"--algo ppo --env mpe/{env} --vec-env dummy -conf", tmp_path / "plain.yml")
    assert len(report.config.params.teams) == n_teams


def test_teams_are_found_where_rewards_oppose_only_at_the_end_of_a_long_game():
    assert len(check(f"--algo ppo --env {ENVS}:LateWinner --vec-env dummy").config.params.teams) == 2


def test_a_run_of_teams_with_no_evaluation_has_no_score_and_can_be_an_opponent(tmp_path):
    flags = MARKET, "--algo ppo --env-kwargs kind:'box' -n 96 --eval-freq -1 -f", tmp_path
    flags += ("-params n_envs:1", SMALL, TEAMS)
    folder = finish(*flags, "normalize:True").path
    assert vecmask.Run(folder).summary().score is None
    assert vecmask.load(folder).predict(np.eye(3)[0], agent="buyer_0")[0] in range(3)
    rival = finish(*flags, [f"opponent:{{'buyers': '{folder}'}}"]).path
    assert record_of(rival)["plan"]["agents"] == ["seller_0"]


def test_a_team_that_lists_self_among_others_sits_out_some_episodes_but_never_with_all_the_rest(tmp_path):
    mixed = ["opponent:{'buyers': ['self', 'random'], 'sellers': ['self', 'random']}"]
    folder = finish(MARKET, "--algo ppo -n 2400 --eval-freq -1 -f", tmp_path, QUICK, TEAMS, mixed)
    episodes = load_results(folder.path)
    took_part = episodes[["r/buyer_0", "r/buyer_1", "r/seller_0"]].notna().to_numpy()
    kinds, counts = np.unique(took_part, axis=0, return_counts=True)
    assert kinds.tolist() == [[False, False, True], [True, True, False], [True, True, True]]
    assert counts / counts.sum() == pytest.approx([3 / 8, 3 / 8, 1 / 4], abs=0.1)
