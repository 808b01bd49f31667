"""`--search`, `Agent.solve` and `Agent.search`."""

import json
import signal

import gymnasium as gym
import numpy as np
import pytest

import vecmask
from tests.helpers import SMALL, command, finish, json_of, refused, start, wait_for
from tests.objective.envs import Errands, shortest
from tests.policies import envs as policy_envs
from tests.search import envs
from vecmask.algos.agent import Agent

pytestmark = pytest.mark.slow

ENVS = "tests.search.envs"
FIRST = "tests.objective.envs.first"
WAITING = "-params", ["objective:min waiting"]


def results_of(player, measure="waiting"):
    return np.array([episode["metrics"].get(measure, episode["reward"]) for episode in player["episodes"]])


@pytest.mark.parametrize(
    ("env", "way"),
    [
        ("WithState", "uses the env's get_state"),
        ("ForgetsItsCost", "copies"),
        ("ForgetsAMetric", "copies"),
        ("Views", "copies"),
        ("Pickled", "copies"),
        ("Outer", "copies"),
        ("Locked", "replays"),
        ("Closure", "replays"),
    ],
)
def test_any_env_is_searched_in_a_way_that_has_been_tried(env, way, capsys):
    """With time to try every order, the search of a poor rule finds the best."""
    words = (
        f"{FIRST} tests.objective.envs.shortest --env {ENVS}:{env} --n-episodes 3 --vec-env dummy",
        "--env-kwargs n:4",
        *WAITING,
    )
    _, result = json_of("evaluate", *words, "--search none rollout:2 --search-seconds 20")
    assert f"Search {way}" in "".join(capsys.readouterr())
    greedy, searched, best, _ = map(results_of, result["players"])
    np.testing.assert_allclose(searched, best)
    assert greedy.sum() > best.sum()
    assert [player["search"] for player in result["players"]] == ["none", "rollout:2"] * 2


@pytest.mark.parametrize(
    "env",
    [
        "Coins",
        "Coins --env-kwargs source:global",
        "Coins --env-kwargs source:nested",
        "Coins --env-kwargs source:module way:replay",
        "Coins --env-kwargs source:spawned",
        "Coins --env-kwargs source:iterator",
        "CoinsWithState",
    ],
)
def test_a_search_cannot_peek_and_leaves_the_real_draws_alone(env, tmp_path):
    words = f"--env {ENVS}:{env} --n-episodes 8 --vec-env dummy"
    file = tmp_path / "played.jsonl"
    _, result = json_of("evaluate", f"{ENVS}.heads", words, "--search none rollout:3 --solutions", file)
    guessing, searching = (player["mean_reward"] for player in result["players"])
    assert guessing < 2 < searching < 3.5  # A sure 3.2, where peeking gives 4.
    _, replayed = json_of("evaluate", file, words)
    assert [player["episodes"] for player in replayed["players"]] == [
        player["episodes"] for player in result["players"]
    ]


@pytest.mark.parametrize(
    ("words", "code", "named"),
    [
        (f"{ENVS}.heads --env {ENVS}:Coins --search sample:4", "random-steps", "rollout"),
        (f"{ENVS}.counting --env {ENVS}:WithState --search rollout:2", "cannot-search", "counting"),
        ("random --env Taxi-v4 --search rolout:2", "invalid-value", "rollout"),
        ("random --env Taxi-v4 --search sample:0", "invalid-value", "sample:N"),
        ("random --env Taxi-v4 --search none --search-seconds 1", "no-effect", "--search-seconds"),
        ("random --env TSP-v1 --vec-env envpool --search sample:2", "cannot-search", "whole batch"),
        ("random --env classic/leduc_holdem-v4 --search rollout:2", "cannot-search", "perfect_information"),
    ],
)
def test_what_cannot_be_searched_is_refused_by_name(words, code, named):
    with refused(code, named):
        json_of("evaluate", words, "--n-episodes 2")


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("tests.objective.envs:Errands --env-kwargs pays:True", "policy:SetPolicy"),
        ("tests.objective.envs:Errands --env-kwargs pays:True", "normalize:True frame_stack:2"),
        ("tests.objective.envs:Errands --env-kwargs pays:True --algo ppo_lstm_mask", "frame_stack:2"),
        ("examples.job_shop:JobShop --env-kwargs n_jobs:3 n_machines:2", "baselines:[]"),
    ],
    ids=["items", "frames", "an LSTM", "pairs"],
)
def test_a_search_is_never_behind_greedy_and_the_same_in_any_layout(env, settings, tmp_path):
    training = "--algo ppo_mask --env", env, "-n 64 --seed 0 --eval-freq -1 --vec-env dummy -f", tmp_path
    run = finish(*training, "-params n_envs:2", SMALL, settings).path
    layouts = {"dummy --n-envs 1": tmp_path / "here.jsonl", "subproc --n-envs 3": tmp_path / "there.jsonl"}
    for layout, file in layouts.items():
        words = "--n-episodes 5 --search none sample:4 rollout:3 --vec-env", layout, "--solutions", file
        _, result = json_of("evaluate", run, *words)
    assert len({file.read_text() for file in layouts.values()}) == 1
    greedy, *searched = (results_of(player, "reward") for player in result["players"])
    for rewards in searched:
        assert (rewards >= greedy - 1e-9).all()
        assert rewards.sum() > greedy.sum()
    assert not any(player["illegal_actions"] for player in result["players"])

    line = json.loads(file.read_text().splitlines()[-1])
    make = vecmask.Run(run).saved_config
    env = gym.envs.registration.load_env_creator(make.env)(**make.env_kwargs())
    solution = vecmask.load(run).solve(env, "rollout:3", seed=line["seed"])
    assert (np.array(solution.actions).tolist(), solution.reward) == (line["actions"], line["reward"])


@pytest.mark.parametrize(
    ("make", "cls"),
    [
        (lambda: policy_envs.Pairs("next", start=1), vecmask.MaskablePPO),
        (lambda: policy_envs.Pairs("combinations"), vecmask.MaskablePPO),
        (policy_envs.Orders, vecmask.MaskablePPO),
        (lambda: Errands(pays=True), vecmask.MaskableDQN),
        (lambda: gym.make("Taxi-v4", max_episode_steps=5), vecmask.MaskablePPO),
        (lambda: gym.make("Pendulum-v1", max_episode_steps=5), vecmask.PPO),
    ],
    ids=["asked masks", "combinations", "amounts", "a Q-learner", "a mask in the info", "no choices"],
)
def test_a_solutions_actions_are_legal_and_give_its_reward(make, cls, tmp_path):
    cls("MlpPolicy", make(), seed=0).save(tmp_path / "model.zip")
    solution = vecmask.load(tmp_path / "model.zip").solve(make(), "rollout:3", seed=5)
    env = make()
    env.reset(seed=5)
    steps = [env.step(action) for action in solution.actions]  # These envs raise at an illegal one.
    assert sum(step[1] for step in steps) == pytest.approx(solution.reward)
    assert any(steps[-1][2:4])
    assert solution.info.keys() == steps[-1][4].keys() - {"TimeLimit.truncated"}


@pytest.mark.parametrize("cls", [envs.WithState, envs.Outer, envs.Coins])
def test_one_decision_leaves_a_live_env_as_it_was(cls):
    env, twin = (gym.wrappers.TimeLimit(gym.wrappers.RecordEpisodeStatistics(cls()), 3) for _ in range(2))
    agent = Agent(vecmask.MaskablePPO("MlpPolicy", cls(), seed=0))
    obs, _ = env.reset(seed=3)
    twin.reset(seed=3)
    is_over = False
    while not is_over:
        assert env.unwrapped.action_masks()[agent.search(env, obs, "rollout:3")]
        action = env.unwrapped.action_masks().argmax()
        (obs, *ours, _), (their_obs, *theirs, _) = env.step(action), twin.step(action)
        np.testing.assert_equal((obs, ours), (their_obs, theirs))
        is_over = any(ours[1:])
    assert env.env.return_queue == twin.env.return_queue


def test_a_set_policy_solves_a_larger_instance_than_it_knows():
    agent = Agent(vecmask.MaskablePPO("SetPolicy", Errands(3), seed=0))
    solution = agent.solve(Errands(5, pays=True), options={"times": [5, 3, 4, 2, 1]}, seconds=60)
    assert (solution.actions, solution.info) == ([4, 3, 1, 2, 0], {"waiting": 35})


def test_one_decision_is_the_best_of_those_tried():
    env = Errands(pays=True)
    agent = Agent(vecmask.MaskablePPO("SetPolicy", env, seed=0))
    for times in ([9, 1], [1, 9]):
        obs, _ = env.reset(options={"times": times})
        assert agent.search(env, obs, "rollout:2") == shortest(obs, env.open)
    with refused("cannot-search", "get_state"):
        agent.search(env := envs.Locked(), env.reset()[0])


@pytest.mark.parametrize(
    ("make", "cls"), [(Errands, vecmask.MaskablePPO), (lambda: gym.make("CartPole-v1"), vecmask.PPO)]
)
def test_one_decision_in_an_env_that_was_never_reset_says_so(make, cls):
    env = make()
    with refused("cannot-search", "not to have been reset"):
        Agent(cls("MlpPolicy", make())).search(env, env.observation_space.sample())


def test_a_rule_that_reads_the_env_sees_the_simulated_one():
    words = (
        f"{FIRST} {ENVS}.by_the_env --env {ENVS}:Pickled --n-episodes 4 --vec-env dummy --search rollout:9"
    )
    by_mask, by_env = json_of("evaluate", words, *WAITING)[1]["players"]
    np.testing.assert_allclose(results_of(by_mask), results_of(by_env))


def test_a_game_that_deepcopy_would_deal_anew_is_searched():
    words = f"{ENVS}.heads --env classic/tictactoe-v3 --n-episodes 6 --vec-env dummy --search none rollout:3"
    plain, searching = json_of("evaluate", words)[1]["players"]
    assert searching["mean_reward"] > plain["mean_reward"]
    assert searching["illegal_actions"] == 0


def test_one_decision_in_a_live_game_stops_a_loss_and_leaves_the_game_as_it_was(tmp_path, any_seed):
    pettingzoo = pytest.importorskip("pettingzoo")
    words = (
        f"--algo ppo_mask --env classic/tictactoe-v3 --seed {any_seed} -n 32 --eval-freq -1 --vec-env dummy"
    )
    agent = vecmask.load(finish(words, "-f", tmp_path, "-params n_envs:1", SMALL).path)
    game = pettingzoo.make("aec", "classic/tictactoe-v3")
    game.reset()
    for move in (0, 1, 2, 4, 3, 5, 7):  # The board is full after 6 and 8. Only taking 6 stops a line.
        game.step(move)
    obs = game.last()[0]
    assert agent.search(game, obs, "rollout:2") == 6
    np.testing.assert_equal(game.last()[0], obs)
    agent.solver.perfect_information = False
    with refused("cannot-search", "perfect_information"):
        agent.search(game, obs)


def test_enjoy_takes_a_method_and_says_so(tmp_path, capsys):
    words = f"--algo ppo_mask --env {ENVS}:WithState --env-kwargs pays:True -n 64 --eval-freq -1 -f", tmp_path
    run = finish(*words, "--vec-env dummy -params n_envs:1", SMALL).path
    _, said = command(capsys, "enjoy", run, "--no-render --n-episodes 3 --search sample:3")
    assert "+ sample:3" in said
    assert "3 Episodes" in said


def test_ctrl_c_gives_the_best_so_far(tmp_path):
    words = f"-m vecmask evaluate {FIRST} --env {ENVS}:Announces --env-kwargs file:{tmp_path}/begun"
    flags = (
        "--search none sample:2 --search-seconds 1000 --vec-env subproc --json --solutions",
        tmp_path / "s.jsonl",
    )
    process = start(words, "--n-episodes 4", *WAITING, *flags)
    wait_for((tmp_path / "begun").exists)
    process.send_signal(signal.SIGINT)
    out, err = process.communicate()
    assert process.returncode == 130, err
    result = json.loads(out)
    greedy, searched = map(results_of, result["players"])
    assert result["interrupted"]
    assert (searched <= greedy).all()
    assert searched.sum() < greedy.sum()
    assert len((tmp_path / "s.jsonl").read_text().splitlines()) == 8
