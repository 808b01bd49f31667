"""`vecmask evaluate`, and the metrics of `enjoy`."""

import csv
import json
import shutil
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import vecmask
from tests.compat.cases import CASES, FIXTURES, run_in
from tests.evaluation.envs import Queue
from tests.helpers import (
    SMALL,
    Watcher,
    command,
    enjoy,
    finish,
    json_of,
    parsed,
    record_of,
    refused,
    run,
)
from vecmask import ConfigError
from vecmask.api.scoring import compare
from vecmask.cli.evaluate import _config_from
from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.run_config import RunConfig
from vecmask.play import loop
from vecmask.preflight.entrants import plan_comparison
from vecmask.run.opening import algorithms_of
from vecmask.training import evaluator

pytestmark = pytest.mark.slow

QUEUE, SHORTEST, LONGEST = (f"tests.evaluation.envs:{name}" for name in ("Queue", "shortest", "longest"))
MEASURES = ["metrics:[flow,instance]", "objective:min flow"]


def planned(*parts):
    return plan_comparison(_config_from(SimpleNamespace(**parsed("evaluate", *parts))))


def players(*parts):
    code, result = json_of("evaluate", *parts)
    assert code == 0
    return [player | {"seconds": player["seconds"] > 0} for player in result["players"]]


def column(player, metric):
    return [episode["metrics"][metric] for episode in player["episodes"]]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs on one env, whose models see it in different ways."""
    job = f"--env {QUEUE} -n 128 --eval-freq 64 --eval-episodes 6 --seed 0 --vec-env dummy -f"
    job = job, tmp_path_factory.mktemp("runs"), "-params n_envs:2 final_episodes:6", SMALL, MEASURES
    stacked = finish("--algo ppo_mask", *job, "normalize:True frame_stack:2")
    return stacked, finish("--algo ppo_lstm_mask", *job, "policy_kwargs:dict(lstm_hidden_size=4)")


def test_each_model_plays_through_its_own_preprocessing_on_the_held_out_instances(runs):
    found = players(runs[0].path, runs[1].path, runs[0].best_model, SHORTEST, "--n-episodes 6")
    recorded = [record_of(one.path)["held_out"]["players"] for one in runs]
    for player, own in zip(found, (recorded[0][0], recorded[1][0], recorded[0][1]), strict=False):
        assert player["metrics"] == pytest.approx(own["metrics"])
    assert all(column(player, "instance") == column(found[0], "instance") for player in found)
    assert not set(column(found[0], "instance")) & set(np.load(runs[0].evaluations)["instance"].ravel())
    difference = np.subtract(column(found[3], "flow"), column(found[0], "flow"))
    paired = found[3]["versus_first"]
    assert (paired["difference"], paired["losses"]) == (pytest.approx(difference.mean()), 0)
    assert paired["wins"] == (difference < -1e-9).sum() > 0


@pytest.mark.parametrize("how", ["--deterministic", "--stochastic"])
def test_the_number_of_envs_changes_no_result(runs, how):
    job = runs[0].path, runs[1].path, "random --n-episodes 7", how
    assert players(*job, "--n-envs 1") == players(*job, "--n-envs 3 --vec-env subproc")


def test_a_seed_names_another_set_and_flags_change_the_runs_env(runs):
    job = runs[1].path, LONGEST, "--n-envs 1 --n-episodes 3"
    usual, other = (column(players(*job, flags)[0], "instance") for flags in ("", "--seed 1"))
    assert not set(usual) & set(other)
    own = "eval_options:[dict(times=[1,1,1,1,1]),dict(times=[1,1,1,1,0.5])]"
    assert column(players(LONGEST, runs[1].path, "--n-envs 1 -params", [own])[1], "instance") == [5, 4.5]


def test_a_rule_of_the_current_folder_and_a_bare_model_as_json_and_csv(tmp_path):
    from sb3_contrib import MaskablePPO

    MaskablePPO("MlpPolicy", Queue(n=4)).save(tmp_path / "=stock.zip")
    (tmp_path / "mine.py").write_text("def first(obs, mask):\n    print('noise')\n    return mask.argmax()\n")
    (tmp_path / "my.yml").write_text("Queue:\n  gamma: 0.9\n  objective: min flow\n  env_kwargs: {n: 4}\n")
    flags = f"--env {QUEUE} -conf my.yml --n-episodes 5 --n-envs 2 --json --csv out/rows.csv"
    # A fork's workers would hold the stdout that the command had before it reserved that for the JSON.
    done = run("-m vecmask evaluate mine.first =stock.zip random", flags, cwd=tmp_path, fresh=True)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["objective"], result["players"][0]["versus_first"]["ties"]) == ("min flow", 5)
    assert "On flow, mine.first" in done.stderr
    rows = list(csv.DictReader((tmp_path / "out/rows.csv").read_text().splitlines()))
    assert [row["player"] for row in rows] == ["mine.first"] * 5 + ["'=stock.zip"] * 5 + ["random"] * 5
    (env := Queue(n=4)).reset(seed=int(rows[3]["seed"]))
    while not env.step(env.action_masks().argmax())[2]:
        pass
    assert env.flow == float(rows[3]["flow"]) == column(result["players"][0], "flow")[3]


def test_a_model_that_was_copied_out_of_its_run_keeps_its_statistics(runs, tmp_path):
    copy = shutil.copy(runs[0].final_model, tmp_path / "copy.zip")
    in_run, bare = players(runs[0].path, copy, "--n-envs 1 --n-episodes 9 -params frame_stack:2")
    assert in_run["episodes"] == bare["episodes"]


def test_the_illegal_actions_of_a_model_without_masks_are_counted(tmp_path, capsys):
    vecmask.PPO("MlpPolicy", "Taxi-v4", seed=0).save(path := tmp_path / "ppo.zip")
    flags = "random --env Taxi-v4 --n-episodes 1 --n-envs 1 --stochastic"
    code, said = command(capsys, "evaluate", path, flags)
    assert (code, said.count("actions that the mask forbade")) == (0, 1)
    assert f"{path} took" in said


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_bare_models_algorithm_is_read_from_its_file(name, tmp_path):
    from vecmask.algos.builder import load_to_act, model_class

    row = ALGORITHMS[name]
    env = Queue() if "Discrete" in row.actions else gym.make("Pendulum-v1")
    for learner in ("auto", "stock") if row.ours and row.stock else ("auto",):
        options = {"buffer_size": 1} if row.off_policy else {}
        model = model_class(RunConfig(name, learner=learner))(row.policies["vector"], env, **options)
        model.save(path := tmp_path / "model.zip")
        found = algorithms_of(path)
        # SB3's DDPG is a TD3.
        assert found == (["ppo_lstm", "ppo_lstm_mask"] if row.recurrent else [name.replace("ddpg", "td3")])
        assert load_to_act(RunConfig(found[-1]), path).policy_class is model.policy_class


def test_a_bare_recurrent_model_obeys_a_mask_if_the_env_has_one(runs, tmp_path):
    plan = planned(shutil.copy(runs[1].final_model, tmp_path / "lstm.zip"), "--n-episodes 1 --env", QUEUE)
    assert plan.warnings[0].code == "ambiguous-algorithm"
    assert compare(plan).as_json()["players"][0]["illegal_actions"] == 0


class Untouchable(Queue):
    """It takes the probe's steps, which are in another process."""

    is_watched = False

    def step(self, action):
        assert not self.is_watched
        return super().step(action)


@pytest.mark.parametrize("which", [0, 1])
def test_a_model_that_does_not_fit_is_named_before_anyone_plays(runs, which, monkeypatch):
    monkeypatch.setattr(Untouchable, "is_watched", True)
    with refused("not-as-trained") as raised:
        players("random", runs[which].path, f"--env {__name__}:Untouchable --env-kwargs n:6 --n-envs 1")
    assert raised.value.problems[0].where == str(runs[which].path)


@pytest.mark.parametrize(
    ("words", "where", "code", "named"),
    [
        ("--env Taxi-v4", "players", "missing-value", ""),
        ("random", "--env", "missing-value", ""),
        ("random random --env Taxi-v4", "random", "given-twice", ""),
        ("randon --env Taxi-v4", "randon", "no-such-file", "Did you mean random"),
        ("gone.zip --env Taxi-v4", "gone.zip", "no-such-file", ""),
        ("tests --env Taxi-v4", "tests", "not-a-run", ""),
        ("train.py --env Taxi-v4", "train.py", "damaged-file", "train.NAME"),
        ("tests.evaluation.envs.shortes --env Taxi-v4", "shortes", "cannot-import", "Did you mean shortest"),
        ("nowhere.spt --env Taxi-v4", "nowhere.spt", "cannot-import", "'nowhere'"),
        ("os.getcwd --env Taxi-v4", "os.getcwd", "not-a-rule", ""),
        ("os.sep --env Taxi-v4", "os.sep", "not-a-rule", ""),
        ("random --env Taxi-v4 -params gamma:0.9", "-params", "no-effect", "gamma"),
        ("random --env Taxi-v4 -params baselines:random", "-params", "no-effect", "baselines"),
        ("random --env Taxi-v4 -params metric:flow", "-params", "unknown-setting", "Did you mean metrics"),
        ("random --env Taxi-v4 -params objective:flow", "-params", "invalid-value", "min or max"),
        (f"random --env {QUEUE} -params metrics:flw", "-params", "unknown-metric", "Did you mean flow"),
        (
            f"random --env {QUEUE} -params eval_options:[{{'times':'x'}}]",
            "-params",
            "options-fail",
            "number 1",
        ),
        ("random --env Taxi-v4 --n-episodes 0", "--n-episodes", "invalid-value", ""),
        ("random --env Taxi-v4 --csv rows.txt", "--csv", "wrong-suffix", ".csv"),
        ("random --env Taxi-v4 --opponent random", "--opponent", "wrong-kind-of-env", "turn-based"),
        ("random --env Taxi-v4 --env-kwargs colour:red", "", "cannot-make-env", "colour"),
    ],
)
def test_bad_input_is_refused(words, where, code, named):
    with pytest.raises(ConfigError) as raised:
        players(words)
    problem = raised.value.problems[0]
    assert problem.code == code
    assert problem.where.endswith(where)
    assert named in str(problem)


def test_a_misspelt_objective_is_refused_before_a_run_plays(runs):
    with pytest.raises(ConfigError, match="objective: 'flw'") as raised:
        players(runs[0].path, "-params", ["objective:min flw"])
    assert raised.value.problems[0].code == "unknown-metric"


def test_an_episode_that_does_not_end_is_reported(monkeypatch):
    monkeypatch.setattr(loop, "MAX_EPISODE_STEPS", 500)
    monkeypatch.setattr(evaluator, "_ENDLESS_SECONDS", 0.1)
    plan = planned("random --env tests.evaluation.test_runs:Endless --n-episodes 1")
    (row,) = compare(plan, watcher := Watcher()).rows()
    assert "has not ended after" in watcher.notes[0]
    assert (row["cut_off"], watcher.players) == (True, {"random"})


@pytest.mark.parametrize("case", CASES)
def test_runs_of_the_released_version_are_evaluated(case):
    folder = run_in(FIXTURES / case / "finished")
    model, chance = players(folder, "random --n-episodes 4 --n-envs 2 --vec-env dummy")
    assert (len(model["episodes"]), model["illegal_actions"], chance["illegal_actions"]) == (4, 0, 0)
    seats = [[episode.get("seat") for episode in one["episodes"]] for one in (model, chance)]
    assert seats[0] == seats[1]
    assert ("by_seat" in model) == (case == "self_play")


def test_envpool_is_seeded_by_episode(tmp_path):
    pytest.importorskip("envpool")
    job = "--algo ppo --env CartPole-v1 --vec-env envpool -n 64 --eval-freq -1 -params n_envs:2"
    job = finish(job, SMALL, "-f", tmp_path).path, "--n-episodes 5"
    assert planned(*job).entrants[0][1].vec_env == "envpool"
    assert players(*job, "--n-envs 2") == players(*job)


def push_left(obs, mask):
    return 0


def test_a_native_batch_says_that_it_has_one_seed_and_still_plays_each_of_the_options():
    job = f"{__name__}.push_left --env CartPole-v1 --vec-env native"
    assert not planned(job).notes
    assert "cannot be seeded by episode" in planned(job, "--n-envs 2").notes[0]
    own = "-params", ["eval_options:[dict(low=0.0,high=0.0),dict(low=0.2,high=0.2)]"]
    (one,), (two,) = (players(job, "--n-envs", count, *own) for count in "12")
    assert one == two
    assert one["episodes"][0]["length"] > one["episodes"][1]["length"]


def test_enjoy_shows_the_runs_metrics_with_intervals(runs, capsys):
    job = f"--algo ppo_mask --env {QUEUE} --no-render -f", runs[0].path.parents[1]
    assert "], flow " in enjoy(capsys, *job, "-n 30")
    _, result = json_of("enjoy", *job, "--n-episodes 5")
    low, high = result["intervals"]["flow"]
    assert low < result["metrics"]["flow"] == pytest.approx(-result["mean_reward"], abs=1e-4)
    assert (result["episodes"], result["metrics"]["flow"] < high) == (5, True)


def test_help_loads_no_torch():
    script = "import sys\nfrom vecmask.cli.app import make_app\n"
    script += "make_app()(['evaluate', '--help'], standalone_mode=False)\nassert 'torch' not in sys.modules"
    done = run(["-c", script])
    assert (done.returncode, "PLAYER..." in done.stdout) == (0, True), done.stderr


class Lives(gym.Env):
    """Three lives of two steps each, as Atari's wrappers show them. The reward is the action."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(9)

    def __init__(self):
        self.ale = SimpleNamespace(lives=lambda: 3 - self.steps // 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), float(action), self.steps == 6, False, {}


def test_a_lost_life_does_not_move_the_draws_on_to_the_next_episodes(tmp_path):
    vecmask.PPO("MlpPolicy", Lives()).save(path := tmp_path / "ppo.zip")
    wrapper = "env_wrapper:stable_baselines3.common.atari_wrappers.EpisodicLifeEnv"
    job = (
        path,
        f"random --env {__name__}:Lives --stochastic --n-episodes 4 --vec-env subproc -params",
        wrapper,
    )
    assert players(*job, "--n-envs 1") == players(*job, "--n-envs 2")


def test_nor_does_an_agent_that_leaves_early():
    job = "random --env tests.games:Leavers --n-episodes 4 --vec-env subproc"
    (one,), (two,) = (players(job, "--n-envs", count) for count in "12")
    assert one == two
    assert len({episode["reward"] for episode in one["episodes"]}) > 1
