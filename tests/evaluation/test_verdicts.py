"""What the commands and the public API say of one player against another must be true."""

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats
from stable_baselines3.common.vec_env import VecNormalize

import vecmask
from tests.evaluation import tricky
from tests.helpers import command, json_of, record_of
from vecmask.config.run_config import Objective
from vecmask.play.standings import Standing
from vecmask.play.verdicts import Scores

pytestmark = pytest.mark.slow

SMALL = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "n_envs": 1}


def path_of(name):
    return name if name == "random" or "/" in name else f"tests.evaluation.tricky:{name}"


def compare(env, players, *flags):
    names = [path_of(str(name)) for name in players]
    code, result = json_of("evaluate", names, "--env", path_of(env), "--vec-env dummy", *flags)
    assert code == 0, result
    return result


def rewards_of(player):
    return [episode["reward"] for episode in player["episodes"]]


def train(folder, env, params=(), **flags):
    flags = {"n_timesteps": 64, "seed": 0, "verbose": 0, "vec_env": "dummy"} | flags
    return vecmask.train("ppo_mask", path_of(env), params=SMALL | dict(params), log_folder=folder, **flags)


def test_random_play_does_not_know_the_envs_cards():
    (player,) = compare("Card", ["random"], "--n-episodes 1000")["players"]
    in_python = vecmask.evaluate("random", tricky.Card(), 1000, seed=0)
    assert player["mean_reward"] == in_python.mean_reward == pytest.approx(0.2, abs=0.06)


def test_the_seat_does_not_follow_the_games_first_draw():
    (player,) = compare("Show", ["random"], "--n-episodes 400")["players"]
    counts = [seat[outcome] for seat in player["by_seat"].values() for outcome in ("wins", "losses")]
    assert min(counts) > 60


def test_runs_with_neighbouring_seeds_train_on_other_instances(tmp_path):
    seen = []
    for seed in (1, 2):
        log = tmp_path / f"{seed}.txt"
        train(tmp_path, "Market", {"n_envs": 4}, seed=seed, eval_freq=-1, env_kwargs={"log": str(log)})
        seen.append(set(log.read_text().split()[-128:]))
    assert len(seen[0]) == 128
    assert not seen[0] & seen[1]


def test_python_and_the_command_play_the_held_out_set_and_not_the_one_that_picks_models(tmp_path):
    trained = train(tmp_path, "Market", {"metrics": ["first_price"], "eval_episodes": 20}, eval_freq=32)
    in_python = vecmask.evaluate(trained, tricky.Market(), 100, seed=0, metrics=["first_price"])
    (player,) = compare("Market", [trained.path])["players"]
    assert in_python.returns.tolist() == rewards_of(player)
    assert record_of(trained.path)["held_out"]["n_episodes"] == 100
    assert trained.score == pytest.approx(in_python.mean_reward)
    assert not set(in_python.metrics["first_price"]) & set(trained.evaluations["first_price"].ravel())


@pytest.mark.parametrize("source", ["seed", "constructor", "own generator", "data"])
def test_a_rule_ties_with_itself_wherever_the_env_draws_its_instance(source):
    flags = ["--env-kwargs", f"source:'{source}'"], "--n-envs 3 --n-episodes 30"
    result = compare("Market", ["first", "first_again"], *flags)
    ours, theirs = result["players"]
    assert rewards_of(ours) == rewards_of(theirs)
    assert (theirs["versus_first"]["verdict"], result["n_games"]) == ("ties", 30)
    assert ("held-out" in result["instances"]) == (source != "data")


@pytest.mark.parametrize(
    ("env", "flags"),
    [
        ("Tiring", ""),
        ("Tiring", "--env-kwargs counts:all"),
        ("Lottery", ""),
        ("Show", f"--env-kwargs pay:together --opponent {path_of('growing_bolder')}"),
    ],
)
def test_no_player_inherits_what_another_has_left_in_the_env_or_its_opponent(env, flags, monkeypatch):
    monkeypatch.setattr(tricky, "_games_seen", [])
    result = compare(env, ["first", "first_again"], flags, "--n-envs 2 --n-episodes 50")
    ours, theirs = result["players"]
    assert rewards_of(ours) == rewards_of(theirs)
    assert len(set(rewards_of(ours))) > 1


def test_instances_that_cannot_be_repeated_give_no_verdict():
    result = compare("Market", ["first", "dearer"], "--env-kwargs source:entropy")
    paired = result["players"][1]["versus_first"]
    assert paired["verdict"] == "other_instances"
    assert [paired[key] for key in ("difference", "low", "wins")] == [None] * 3


def test_a_verdict_is_the_paired_t_test():
    ours, theirs = compare("Market", ["first", "dearer"])["players"]
    interval = stats.ttest_rel(rewards_of(theirs), rewards_of(ours)).confidence_interval()
    paired = theirs["versus_first"]
    assert (paired["low"], paired["high"]) == pytest.approx(tuple(interval))
    assert (paired["verdict"], paired["losses"], paired["wins"] + paired["ties"]) == ("beats", 0, 100)


def test_repeats_of_a_game_count_once():
    result = compare("Market", ["first", "second"], ["--env-kwargs", "source:'three days'"])
    paired = result["players"][1]["versus_first"]
    assert result["instances"] == "3 distinct games in 100 episodes"
    assert paired["wins"] + paired["losses"] + paired["ties"] == 3
    assert paired["verdict"] == "open"


def test_a_handful_of_drawn_instances_gives_no_verdict():
    def verdict_on(count):
        result = compare("Tour", ["random", "dearest_stop"], f"--n-episodes {count}")
        return result["players"][1]["versus_first"]["verdict"]

    assert [verdict_on(10), verdict_on(20)] == ["too_few_instances", "beats"]


@pytest.mark.parametrize(
    ("count", "are_the_users", "verdict"),
    [(5, False, "too_few_instances"), (20, False, "beats"), (5, True, "open"), (6, True, "beats")],
)
def test_equal_scores_have_no_interval_and_a_few_give_no_verdict(count, are_the_users, verdict):
    flags = [f"--n-episodes {count}"]
    if are_the_users:
        flags += ["-params", [f"eval_options:{[{'day': day} for day in range(count)]}"]]
    winner = compare("FlatRate", ["first", "second"], *flags)["players"][1]
    paired = winner["versus_first"]
    assert (winner["mean_reward"], winner["intervals"]["reward"]) == (1, [1, 1])
    assert (paired["verdict"], paired["difference"], paired["low"]) == (verdict, 1, 1)


@pytest.mark.parametrize(("n_instances", "verdict"), [(1, "beats"), (3, "open"), (7, "beats")])
def test_repeats_make_the_users_instances_no_larger_a_sample(n_instances, verdict):
    starts = np.arange(21) % n_instances
    ours, theirs = (Scores({"reward": starts + lead}, starts, n_options=n_instances) for lead in (1.0, 0.0))
    standing = Standing.of(ours, "the rule", theirs, Objective())
    assert standing.paired.verdict == Standing.across([standing] * 3).paired.verdict == verdict


def test_seeds_that_are_each_open_by_the_sign_test_are_open_together_and_show_no_interval():
    starts = np.arange(3)
    theirs = Scores({"reward": starts + 0.0}, starts, n_options=3)
    seeds = [Scores({"reward": starts + lead}, starts, n_options=3) for lead in (0.9, 1.0, 1.1)]
    said = str(Standing.across([Standing.of(ours, "the rule", theirs, Objective()) for ours in seeds]))
    assert said == "is not clearly better or worse than the rule: the difference is 1.00"


def test_differences_that_are_equal_but_for_rounding_go_by_the_sign_test():
    rewards = np.array([1.0, 2.0, 30.0, 400.0, 5000.0])
    ours, theirs = (Scores({"reward": rewards + lead}, np.arange(5), n_options=5) for lead in (0.1, 0.0))
    said = str(Standing.of(ours, "the rule", theirs, Objective()))
    assert said == "is not clearly better or worse than the rule: the difference is 0.10"


def test_seeds_that_all_lead_by_the_same_have_a_verdict_and_no_interval():
    starts = np.arange(20)
    ours, theirs = (Scores({"reward": np.full(20, reward)}, starts) for reward in (1.0, 0.0))
    standing = Standing.of(ours, "the rule", theirs, Objective())
    assert str(Standing.across([standing] * 3)) == str(standing) == "beats the rule by 1.00"


def test_a_player_whose_bad_episodes_lack_the_objective_beats_nobody():
    result = compare("Market", ["first", "second"], ["-params", "objective:max profit"])
    steady, lacking = result["players"]
    assert lacking["metrics"]["profit"] > steady["metrics"]["profit"]
    assert lacking["episodes_without_objective"] > 30
    assert lacking["versus_first"]["verdict"] in ("loses", "lacks_objective")


def test_a_model_with_illegal_actions_beats_nobody_and_is_marked_everywhere(tmp_path, capsys, any_seed):
    params = SMALL | {"baselines": [path_of("first")], "learning_rate": 0.01, "n_steps": 128, "n_epochs": 10}
    trained = vecmask.train(
        "ppo", path_of("Market"), params=params, n_timesteps=1024, log_folder=tmp_path, seed=any_seed
    )
    model, *_, rule = record_of(trained.path)["held_out"]["players"]
    assert model["mean_reward"] > rule["mean_reward"]
    assert rule["versus_first"]["verdict"] == "illegal_actions"
    count = f"{model['illegal_actions']} illegal actions"
    assert count in capsys.readouterr().out
    assert count in command(capsys, "ls", tmp_path)[1]
    assert count in vecmask.report(tmp_path, output=tmp_path / "report.html").read_text("utf-8")


def test_the_whole_team_that_takes_the_points_has_won():
    (player,) = compare("Show", ["random"], "--env-kwargs pay:teams")["players"]
    outcomes = {(episode["reward"], episode["outcome"]) for episode in player["episodes"]}
    assert outcomes == {(1, "win"), (-1, "loss")}


def test_a_cooperative_game_is_scored_with_copies_of_each_player(tmp_path):
    params = {"baselines": [path_of("first"), path_of("second")]}
    trained = train(tmp_path, "Show", params, env_kwargs={"pay": "together"})
    scores = {
        player["name"]: player["mean_reward"] for player in record_of(trained.path)["held_out"]["players"]
    }
    assert [scores[name] for name in params["baselines"]] == [0, 2]


@pytest.mark.parametrize("flags", ["--n-envs 4 --vec-env dummy", "--n-envs 5 --vec-env subproc"])
def test_a_rule_with_state_scores_the_same_with_any_number_of_envs(flags):
    rules = ["dearest_stop", "planner_in_an_object", "planner_in_a_module"]
    plain, *planners = compare("Tour", rules, flags, "--n-episodes 20")["players"]
    assert [rewards_of(planner) for planner in planners] == [rewards_of(plain)] * 2


def test_tiny_rewards_are_not_rounded_away():
    usual, tiny = (
        compare("Market", ["first", "dearer"], f"--env-kwargs scale:{scale}")["players"][1]
        for scale in (1.0, 1e-9)
    )
    assert np.array(rewards_of(tiny)) * 1e9 == pytest.approx(rewards_of(usual))
    assert tiny["versus_first"]["verdict"] == "beats"


@pytest.mark.parametrize("wrapper", ["NewInfo", "Shortcut"])
def test_episodes_end_under_a_wrapper_that_drops_what_is_below_it(wrapper):
    flags = f"-params env_wrapper:tests.evaluation.tricky.{wrapper} --n-episodes 10"
    (wrapped,) = compare("Tour", ["dearest_stop"], flags)["players"]
    (bare,) = compare("Tour", ["dearest_stop"], "--n-episodes 10")["players"]
    assert wrapped["episodes"] == bare["episodes"]


def test_envs_that_share_a_modules_state_and_draw_at_random_get_a_process_each(tmp_path):
    trained = train(tmp_path, "SharedDeck", {"n_envs": 3}, vec_env="auto", eval_freq=-1)
    assert (trained.status, record_of(trained.path)["plan"]["n_workers"]) == ("finished", 3)


def test_the_baselines_do_not_use_up_the_time_limit(tmp_path):
    params = {
        "baselines": [path_of("slow_first")],
        "eval_episodes": 10,
        "final_episodes": 1,
        "time_limit": "1s",
    }
    assert "stop_reason" not in record_of(train(tmp_path, "Market", params).path)


def test_a_live_model_is_scored_under_its_statistics_and_they_stay(closing):
    def shifted():
        return gym.wrappers.TransformObservation(tricky.Tour(), lambda obs: 100 * obs + 500, None)

    venv = closing(VecNormalize(vecmask.MaskedDummyVecEnv([shifted])))
    model = vecmask.MaskablePPO("MlpPolicy", venv, n_steps=64, batch_size=64, seed=0).learn(128)
    mean, count = venv.obs_rms.mean.copy(), venv.obs_rms.count
    fresh = closing(VecNormalize(vecmask.MaskedDummyVecEnv([shifted])))
    own, bare, other = (vecmask.evaluate(model, env, 20, seed=0).returns for env in (venv, shifted(), fresh))
    assert own.tolist() == pytest.approx(bare.tolist()) == other.tolist()
    assert (venv.obs_rms.mean.tolist(), venv.obs_rms.count, venv.training) == (mean.tolist(), count, True)


def test_an_evaluation_resets_and_steps_in_proportion_to_its_episodes(closing):
    calls = []

    class Counted(gym.Wrapper):
        def step(self, action):
            calls.append(action)
            return self.env.step(action)

    venv = closing(vecmask.MaskedDummyVecEnv([lambda: Counted(tricky.Tour())] * 4))
    assert len(vecmask.evaluate(tricky.dearest_stop, venv, 50, seed=0).episodes) == 50
    assert len(calls) == 50 * 5


def test_while_one_workers_rule_thinks_the_other_plays_only_its_share(tmp_path, closing):
    log = tmp_path / "steps"
    venv = closing(vecmask.MaskedSubprocVecEnv([lambda: tricky.Busy(log)] * 2, n_workers=2))
    vecmask.evaluate(tricky.thinker, venv, 2, options=[{"seconds": 0}, {"seconds": 0.5}])
    assert log.stat().st_size == 2 * 5
