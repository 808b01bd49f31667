"""`opponent: self`, and scores in turn-based games."""

import io
import json

import numpy as np
import onnxruntime
import pytest

import vecmask
from tests.helpers import Watcher, check, command, finish, json_of, record_of, refused, text_of, train
from vecmask.training.run_evaluator import RunEvaluator

envs = pytest.importorskip("tests.multiplayer.envs")
ENVS = envs.__name__


def job(game, steps, folder, **changes):
    params = {
        "n_envs": 8,
        "n_steps": 16,
        "batch_size": 64,
        "n_epochs": 4,
        "learning_rate": "lin_5e-3",
    } | changes
    flags = f"--algo ppo_mask --env {ENVS}:{game} --seed 1 -n {steps} --vec-env dummy -f"
    return flags, folder, "-params", [f"{key}:{value}" for key, value in params.items()]


def seen(size, number, n_actions=2):
    return {"observation": np.eye(size, dtype=np.float32)[number], "action_mask": np.ones(n_actions, np.int8)}


@pytest.fixture(scope="module")
def nim(tmp_path_factory):
    flags = "opening_moves:1 perfect_information:True final_episodes:20 --eval-freq 2000 --eval-episodes 20"
    return finish(*job("Nim", 12000, tmp_path_factory.mktemp("nim")), flags).path


def test_self_play_finds_the_winning_moves_of_both_seats(nim):
    agent = vecmask.load(nim)
    for stones in (3, 5, 6, 7, 9):
        obs = seen(11, stones, 3)
        assert agent.predict(obs, obs["action_mask"])[0] == stones % 4 - 1
    assert agent.values(seen(11, 4, 3), [1, 1, 1]) < -0.8 < 0.8 < agent.values(seen(11, 5, 3), [1, 1, 1])


@pytest.mark.parametrize("n_steps", [2, 16])
def test_each_seat_is_paid_for_its_own_moves_even_across_rollouts(tmp_path, n_steps):
    agent = vecmask.load(
        finish(
            *job("Relay", 4000, tmp_path, n_steps=n_steps, batch_size=16, gamma=0.5), "--eval-freq -1"
        ).path
    )
    values = [agent.values(seen(6, move), [1, 1]) for move in range(5)]
    assert values == pytest.approx([0.5, 1, 1, 3, 2], abs=0.05)


def test_a_cooperative_game_is_learnt_from_both_seats_and_scored_with_copies(tmp_path):
    record = record_of(finish(*job("Signals", 5000, tmp_path), "final_episodes:20 --eval-freq 5000").path)
    assert (record["score"], record["plan"]["eval_opponents"], record["plan"]["mixes"]) == (
        1,
        ["self"],
        False,
    )


@pytest.mark.slow
def test_workers_change_no_weight_and_the_run_resumes(tmp_path):
    weights = []
    for backend in ("dummy", "subproc"):
        flags = *job("Nim", 512, tmp_path / backend), "opponent:[self,random] normalize:dict(norm_obs=False)"
        flags += (f"final_episodes:2 --vec-env {backend} --eval-freq 256 --resume",)
        assert train(*flags, listener=Watcher(256)).status == "interrupted"
        folder = finish(*flags).path
        weights.append(vecmask.load(folder).model.policy.parameters_to_vector())
    assert record_of(folder)["plan"]["rollouts"] == "workers"
    assert np.array_equal(*weights)


@pytest.mark.parametrize(
    "flags", ["--algo dqn_mask", "--algo ppo_lstm_mask", "--algo ppo_mask -params frame_stack:2"]
)
def test_a_learner_that_follows_one_seat_meets_its_snapshots_and_says_so(flags):
    plan = check(f"--env {ENVS}:Nim --vec-env dummy", flags).plan.as_json()
    assert (plan["opponents"], bool(plan["past_reason"])) == (["past"], True)


@pytest.mark.slow
def test_a_model_scores_nothing_against_itself_and_each_opening_is_played_from_each_seat(nim):
    (player,) = json_of("evaluate", nim, "--opponent", nim, "--n-episodes 20 --n-envs 1")[1]["players"]
    assert player["mean_reward"] == 0
    assert [episode["seat"] for episode in player["episodes"]] == ["player_0", "player_1"] * 10
    assert {episode["reward"] for episode in player["episodes"][::2]} == {-1, 1}  # The openings differ.


@pytest.mark.slow
def test_best_model_is_picked_by_a_match_once_the_opponent_always_loses(tmp_path, monkeypatch):
    matches = {}
    play_match = RunEvaluator.beats_the_best

    def noting(self, model, evaluation):
        matches[model.num_timesteps] = play_match(self, model, evaluation)
        return matches[model.num_timesteps]

    monkeypatch.setattr(RunEvaluator, "beats_the_best", noting)
    flags = f"eval_opponent:{ENVS}.one_stone final_episodes:2 --eval-freq 1000 --eval-episodes 10"
    run = vecmask.Run(finish(*job("Nim", 8000, tmp_path), flags).path)
    scores = run.evaluations["results"].mean(1)
    first_perfect = run.evaluations["timesteps"][np.argmax(scores)]
    assert scores.max() == 1
    last_win = max(steps for steps, has_won in matches.items() if has_won)
    assert vecmask.load(run.path / "best_model.zip").model.num_timesteps == last_win > first_perfect


@pytest.mark.slow
def test_a_game_that_hides_a_move_is_evaluated_and_exported_with_samples(tmp_path):
    assert not check(f"--algo ppo_mask --env {ENVS}:Nim --vec-env dummy").plan.mixes
    folder = finish(*job("Pennies", 256, tmp_path), "ent_coef:1 final_episodes:2").path
    assert record_of(folder)["plan"]["evaluation"]["deterministic"] is False
    session = onnxruntime.InferenceSession(vecmask.export(folder, tmp_path / "pennies.onnx"))
    inputs = {f"obs_{key}": np.tile(part, (2000, 1)) for key, part in seen(2, 0).items()}
    masks = np.ones((2000, 2), bool)
    masks[1000:, 0] = False
    actions, probabilities = session.run(["action", "probabilities"], inputs | {"action_mask": masks})
    assert actions[:1000].mean() == pytest.approx(probabilities[0, 1], abs=0.07)
    assert actions[1000:].all()
    agent, obs = vecmask.load(folder), {key.removeprefix("obs_"): batch for key, batch in inputs.items()}
    assert agent.predict(obs, masks)[0][:1000].mean() == pytest.approx(probabilities[0, 1], abs=0.07)
    assert len(set(agent.predict(obs, masks, deterministic=True)[0][:1000])) == 1


@pytest.mark.slow
def test_a_tournament_ranks_its_players_and_counts_every_game(nim, capsys):
    players = "random", f"{ENVS}.perfect_nim", str(nim), f"{ENVS}.one_stone"
    code, result = json_of("evaluate", *players, "--tournament --n-episodes 40 --n-envs 1")
    ratings = {row["name"]: row for row in result["ratings"]}
    assert (code, len(result["matches"])) == (0, 6)
    assert all(match["wins"] + match["draws"] + match["losses"] == 40 for match in result["matches"])
    assert {row["name"] for row in result["ratings"][:2]} == set(players[1:3])
    assert ratings[players[1]]["low"] > ratings["random"]["high"]
    assert sum(row["rating"] for row in ratings.values()) == pytest.approx(0, abs=1e-6)
    said = command(capsys, "evaluate", players[1], players[3], f"--env {ENVS}:Nim --tournament --n-envs 1")[1]
    assert "+100 =0 -0" in said
    assert "opening_moves" in said  # They were two games.
    with refused("conflict", "turn-based"):
        json_of("evaluate", "random", f"{ENVS}.one_stone --env Taxi-v4 --tournament")


def test_equal_players_of_a_game_for_three_are_rated_alike_in_any_order():
    flags = f"--env {ENVS}:Dice --tournament --n-episodes 30 --n-envs 1"
    result = json_of("evaluate", f"random {ENVS}.one_stone", flags)[1]
    assert [row["rating"] for row in result["ratings"]] == pytest.approx([0, 0], abs=1e-6)
    assert [(match["wins"], match["losses"]) for match in result["matches"]] == [(30, 30)]


def test_two_players_are_rated_by_the_log_of_their_odds():
    from vecmask.play.tournament import Match, Tournament

    points = np.array([[1.0, 1]] * 750 + [[0.0, 1]] * 250)
    first = Tournament(["a", "b"], [Match("a", "b", 750, 0, 250, points)]).ratings["a"]
    assert first.value == pytest.approx(200 * np.log10(750.5 / 250.5))
    assert first.high - first.value == pytest.approx(
        1.96 * 200 / np.log(10) / np.sqrt(1000 * 0.75 * 0.25), rel=0.15
    )


@pytest.mark.slow
def test_a_person_is_asked_again_after_a_slip_and_not_after_the_last_game(nim, capsys, monkeypatch):
    typed = io.StringIO("seven\n3\n\n" + "0\n" * 30)
    monkeypatch.setattr("sys.stdin", typed)
    code, said = command(capsys, "enjoy", nim, "--no-render --opponent human --n-episodes 2")
    assert (code, said.count("is not a legal move")) == (0, 3)
    assert "Legal moves: 0, 1, 2" in said
    assert said.count("You lose.") + said.count("You win.") == 2
    assert said.rindex("Your move") < said.rindex("You lose.")
    monkeypatch.setattr("sys.stdin", io.StringIO("q\n"))
    assert command(capsys, "enjoy", nim, "--no-render --opponent human")[0] == 130


@pytest.mark.slow
def test_tree_search_wins_with_a_policy_that_has_learnt_nothing(tmp_path):
    folder = finish(*job("Nim", 128, tmp_path, learning_rate=0), "--eval-freq -1").path
    flags = folder, f"--opponent {ENVS}.perfect_nim --search mcts:400 --n-episodes 2 --n-envs 1"
    with refused("cannot-search", "perfect_information"):
        json_of("evaluate", *flags)
    (player,) = json_of("evaluate", *flags, "-params perfect_information:True")[1]["players"]
    assert [episode["outcome"] for episode in player["episodes"]] == ["win", "loss"]
    game = envs.Nim()
    game.reset()
    game.step(2)
    action = vecmask.load(folder).search(game, game.last()[0], "mcts:200", perfect_information=True)
    assert (action, game.stones, game.agent_selection) == (2, 7, "player_1")


@pytest.mark.slow
def test_openspiel_gives_the_information_state_and_says_what_a_game_hides(capsys):
    leduc = check("--algo ppo_mask --env open_spiel/leduc_poker --vec-env dummy").plan
    assert (leduc.mixes, leduc.has_perfect_information, leduc.observation_shapes[0]) == (True, False, (30,))
    flags = "random --env open_spiel/tic_tac_toe --search mcts:30 --n-episodes 10 --n-envs 1"
    assert json_of("evaluate", flags)[1]["players"][0]["mean_reward"] > 0.5
    assert "open_spiel/leduc_poker" in text_of(check("--algo ppo_mask --env open_spiel/leduc").problems)
    assert json.dumps(leduc.as_json())
