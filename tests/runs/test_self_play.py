import json
import re
from collections import Counter

import numpy as np
import pytest

from tests.helpers import ROOT, SMALL, Watcher, check, command, enjoy, finish, member_of, raises, run, train
from vecmask.envs.aec import AECToGym
from vecmask.envs.players import Seat
from vecmask.masks.options import MaskOptions

games = pytest.importorskip("tests.games")
TICTACTOE = "--algo ppo_mask --env classic/tictactoe-v3"


def play_games(env, count=40):
    results = Counter()
    for game in range(count):
        env.reset(seed=game)
        rewards, done = [], False
        while not done:
            _, reward, done, _, info = env.step(env.action_masks().argmax())
            rewards.append(reward)
        results[info["seat"], tuple(rewards), info["outcome"]] += 1
    return results


def test_a_reward_goes_to_who_earned_it_whoever_moves_and_however_often():
    results = play_games(AECToGym(games.Script("aab"), MaskOptions()))
    assert set(results) == {("a", (1, -9), "loss"), ("b", (1,), "win")}
    assert min(results.values()) > 10


def test_a_game_that_ends_before_the_first_move_counts_in_scores_but_not_in_training():
    assert set(play_games(AECToGym(games.Script("a"), MaskOptions()))) == {("a", (1,), "win")}
    scored = AECToGym(games.Script("a"), MaskOptions(), evaluating=True)
    assert set(play_games(scored)) == {("a", (1,), "win"), ("b", (-10,), "loss")}


@pytest.mark.slow
def test_self_play_learns_and_enjoy_reports_by_seat(tmp_path, capsys, any_seed):
    settings = "-params opponent:self n_steps:32 final_episodes:2"
    folder = finish(TICTACTOE, f"-n 14000 --seed {any_seed} --vec-env dummy", settings, "-f", tmp_path)
    played = run("enjoy.py", TICTACTOE, "--no-render --n-episodes 200 --json --opponent random -f", tmp_path)
    result = json.loads(played.stdout)
    assert (result["illegal_actions"], list(result["by_seat"])) == (0, ["player_1", "player_2"])
    assert sum(sum(counts.values()) for counts in result["by_seat"].values()) == 200
    assert result["mean_reward"] > 0.3
    assert "As player_2: " in enjoy(
        capsys, TICTACTOE, "--no-render --n-episodes 9 -f", tmp_path, "--opponent", folder.path
    )
    other_game = check("--algo ppo_mask --env classic/connect_four-v3 -params", [f"opponent:{folder.path}"])
    assert [problem.code for problem in other_game.problems] == ["spaces-differ"]


@pytest.mark.slow
def test_snapshots_are_kept_in_checkpoints_and_workers_change_no_game(tmp_path):
    flags = (
        "--algo ppo_mask --env classic/tictactoe-v3 --seed 3 -n 384 --eval-freq 192 --resume -params "
        "n_envs:2 opponent:past normalize:True final_episodes:2"
    )
    pools, episodes = [], []
    for backend in ("dummy", "subproc"):
        job = flags, SMALL, "--save-freq 384 --vec-env", backend, "-f", tmp_path / backend
        folder = train(*job, listener=Watcher(192)).folder
        before = member_of(folder.checkpoints()[0][1], "state")["history"]["past_selves"]
        finish(*job)
        after = member_of(folder.checkpoints()[0][1], "state")["history"]["past_selves"]
        assert after[:3] == before
        pools.append([snapshot["steps"] for snapshot in after])
        episodes.append(
            [line.split(",")[:2] for line in folder.monitor_files[1].read_text().splitlines()[2:]]
        )
    assert pools == [[0, 64, 128, 192, 256, 320]] * 2
    assert episodes[0] == episodes[1]


# With this seed the learner opens the first game, so its opponent is drawn once there is a snapshot.
SHORT_GAME = "--vec-env dummy --seed 1 -n 96 --eval-freq 96 --eval-episodes 1 -params final_episodes:1"


@pytest.fixture
def moves_by_age(monkeypatch):
    """The moves that saved agents make in this process, by the steps that each had been trained for."""
    from tests.compat.cases import FIXTURES, run_in
    from vecmask import load

    agent_class = type(load(run_in(FIXTURES / "self_play/finished")))
    moves, predict = Counter(), agent_class.predict

    def counting(self, *args, **kwargs):
        moves[self.model.num_timesteps] += 1
        return predict(self, *args, **kwargs)

    monkeypatch.setattr(agent_class, "predict", counting)
    return moves


@pytest.mark.parametrize(
    "flags",
    [
        f"--algo ppo_mask --env classic/chess-v6 -params {SMALL}",
        f"--algo ppo_mask --env classic/hanabi-v5 -params {SMALL}",
        f"--algo ppo_lstm_mask --env classic/leduc_holdem-v4 -params {SMALL}",
        "--algo dqn_mask --env tests.games:Script -params learning_starts:10",
        f"--algo ppo --env classic/rps-v2 -params {SMALL}",
    ],
)
@pytest.mark.slow
def test_games_run_against_their_snapshots(tmp_path, flags, moves_by_age):
    folder = finish(flags, "-params n_envs:1 opponent:past", SHORT_GAME, "-f", tmp_path)
    assert np.isfinite(np.load(folder.evaluations)["results"]).all()
    # Only in a cooperative game is the final model scored with its copies.
    assert (moves_by_age.pop(96, 0) > 0) == ("hanabi" in flags)
    assert moves_by_age.total() >= 96 // 3
    assert moves_by_age[0] > 0
    # An opponent is drawn for a whole game, and the run ends within the first game of chess.
    assert max(moves_by_age) > 0 or "chess" in flags


@pytest.mark.slow
def test_no_past_self_plays_against_a_learner_whose_opponent_is_random(tmp_path, moves_by_age):
    finish(TICTACTOE, "-params n_envs:1 opponent:random", SMALL, SHORT_GAME, "-f", tmp_path)
    assert not moves_by_age


@pytest.mark.parametrize(
    ("algo", "actions"),
    [("ppo", "flat"), ("ppo", "bits"), ("ppo_lstm", "tuple"), ("dqn", "start"), ("qrdqn", "flat")],
)
def test_a_snapshot_that_was_trained_without_masks_obeys_them(algo, actions):
    from tests.envs.odd import Odd
    from vecmask import MaskedDummyVecEnv
    from vecmask.algos.agent import Agent
    from vecmask.config.algorithms import ALGORITHMS
    from vecmask.envs.adapting import SpaceAdapter
    from vecmask.envs.roster import AgentSpaces
    from vecmask.training.opponents import Snapshot
    from vecmask.vec.vec_wrappers import with_adapted_spaces

    row, env = ALGORITHMS[algo], Odd(act=actions)
    model = row.stock.load()(row.policies["vector"], with_adapted_spaces(MaskedDummyVecEnv([lambda: env])))
    own = env.observation_space, env.action_space
    agent = Agent(model, roster=AgentSpaces({"a": own[0]}, {"a": own[1]}), adapter=SpaceAdapter(*own))
    play = Snapshot.of(algo, agent).begin(Seat(own[1], np.random.default_rng(0), agent="a"))
    obs = env.reset(seed=0)[0]
    for _ in range(20):
        obs, reward, *_ = env.step(play(obs, env.action_masks()))  # It raises at an illegal action.
        assert reward == 1


RULES = """\
import sys

def first(obs, mask, env):
    assert "torch" not in sys.modules
    assert (env.observe(env.agent_selection)["observation"] == obs["observation"]).all()
    open("moved", "w").close()
    return mask.argmax()
"""


@pytest.mark.slow
def test_a_rule_is_an_opponent_in_workers_that_load_no_torch(tmp_path):
    (tmp_path / "rules.py").write_text(RULES)
    flags = "-n 64 --eval-freq 64 --vec-env subproc -params n_envs:2 opponent:[random,rules.first]"
    scoring = "final_episodes:2 eval_opponent:rules:first"
    done = run(ROOT / "train.py", TICTACTOE, flags, SMALL, scoring, cwd=tmp_path, fresh=True)
    assert done.returncode == 0, done.stderr
    assert "against random or rules.first; evaluated against rules:first" in done.stdout
    assert (tmp_path / "moved").exists()


def first_free(obs, mask):
    return mask.argmax()


def centre(obs, mask):
    return 4


def broken(obs, mask):
    return obs["board"]


@pytest.mark.slow
def test_whoever_opens_wins_when_both_take_the_first_free_square(capsys):
    rule = f"{__name__}.first_free"
    flags = "--env classic/tictactoe-v3 --n-envs 1 --n-episodes 12 --opponent"
    said = command(capsys, "evaluate", rule, flags, rule)[1]
    assert re.search(r"as player_1: [1-9]\d* wins, 0 draws, 0 losses\n.* as player_2: 0 wins, 0 draws", said)


@pytest.mark.parametrize(
    ("rule", "what"), [("centre", "picked 4, and the mask"), ("broken", "raised KeyError")]
)
@pytest.mark.slow
def test_a_rule_that_fails_as_an_opponent_is_named(tmp_path, rule, what):
    job = TICTACTOE, "--vec-env dummy -n 64 -f", tmp_path, "-params n_envs:1", SMALL
    with raises("RuleError", f"the rule {__name__}.{rule} {what}"):
        finish(*job, f"opponent:{__name__}.{rule}")


@pytest.mark.slow
def test_preflight_names_an_opponent_that_cannot_be_imported():
    flags = f"-params opponent:[self,{__name__}.center] eval_opponent:gone.zip"
    rule, model = check(TICTACTOE, flags).problems
    assert (rule.code, rule.fix) == ("cannot-import", "Did you mean centre?")
    assert (model.code, "gone.zip" in model.what) == ("no-such-player", True)
