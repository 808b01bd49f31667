import numpy as np
import pytest
import torch
from stable_baselines3.common.monitor import load_results

import vecmask
from tests.helpers import SMALL, check, enjoy, finish, record_of, run, text_of, train
from vecmask.algos.builder import build_model
from vecmask.vec.stack import build_stack

pettingzoo = pytest.importorskip("pettingzoo")
games = pytest.importorskip("tests.games")
KNIGHTS = "butterfly/knights_archers_zombies"


def tag():
    from mpe2 import simple_tag_v4

    return simple_tag_v4.parallel_env(max_cycles=7)


@pytest.mark.parametrize("make", [tag, games.comings_and_goings])
@pytest.mark.slow
def test_it_equals_plain_envs_step_for_step(closing, make):
    venv, plain = closing(vecmask.MultiAgentVecEnv([make] * 3, n_workers=2)), [make() for _ in range(3)]
    obs, _ = venv.reset(seed=4)
    seen, rng = [env.reset(seed=4 + k)[0] for k, env in enumerate(plain)], np.random.default_rng(0)
    for _ in range(20):
        for k, env in enumerate(plain):
            assert [agent for agent in venv.possible_agents if venv.present[agent][k]] == env.agents
            np.testing.assert_equal({a: obs[a][k] for a in env.agents}, {a: seen[k][a] for a in env.agents})
        actions = {
            agent: (masks * rng.random(masks.shape)).argmax(1) for agent, masks in venv.action_masks().items()
        }
        obs, *ours, infos = venv.step(actions)
        for k, env in enumerate(plain):
            acted = list(env.agents)
            seen[k], *theirs, _ = env.step({agent: actions[agent][k] for agent in acted})
            for agent in venv.possible_agents:
                assert [values[agent][k] for values in ours] == [values.get(agent, 0) for values in theirs]
                assert infos[agent][k].get("no_transition", False) == (agent not in acted)
                if agent in acted and agent not in env.agents:
                    np.testing.assert_equal(infos[agent][k]["terminal_observation"], seen[k][agent])
            seen[k] = seen[k] if env.agents else env.reset()[0]


def test_any_spaces_travel(closing):
    venv = closing(vecmask.MultiAgentVecEnv([games.Mixed] * 2))
    obs, _ = venv.reset()
    np.testing.assert_equal(obs["nested"], {"a": ([3, 3], np.ones((2, 2))), "b": [[0, 1]] * 2})
    assert list(obs["wordy"]) == ["hi", "hi"]
    *_, infos = venv.step({"nested": {"to": np.array([2, 1])}, "wordy": np.eye(2)})
    assert [info["did"] for info in infos["nested"]] == [{"to": 2}, {"to": 1}]
    with pytest.raises(ValueError, match="no actions for"):
        venv.step({"wordy": np.eye(2)})


def shifts(closing, algo, settings):
    plan = check(f"--algo {algo} --env tests.games:Shifts -params gamma:0.5 n_envs:1 {settings}").plan
    return build_model(plan, closing(build_stack(plan, 1, 0)))


@pytest.mark.slow
def test_a_value_is_bootstrapped_at_a_time_limit_and_only_there(closing):
    model = shifts(closing, "ppo_mask", "n_steps:32 batch_size:64 learning_rate:3e-3").learn(3000)
    np.testing.assert_allclose(model.policy.predict_values(torch.eye(2)).detach()[:, 0], [1, 2], atol=0.05)


def test_a_truncated_agent_has_its_final_mask_in_the_replay_buffer(closing):
    rows = shifts(closing, "dqn_mask", "").learn(20).replay_buffer.sample_transitions(50, 1, 0.5, None)
    assert (rows.discounts == 0.5 * rows.observations[:, 1]).all()
    assert (rows.next_masks[rows.discounts > 0] == [False, True]).all()


@pytest.mark.parametrize("algo", ["ppo_mask", "ppo_lstm_mask"])
@pytest.mark.slow
def test_an_absent_agent_enters_no_loss_and_no_statistic(closing, tmp_path, algo):
    flags = "--env tests.games:comings_and_goings -params n_envs:1 normalize:True n_steps:24 batch_size:24"
    plan = check("--algo", algo, flags).plan
    venv = closing(build_stack(plan, 1, 0, monitor_dir=tmp_path))
    model = build_model(plan, venv).learn(72)
    buffer = model.rollout_buffer
    assert buffer.valid.sum(0).tolist() == [8, 20, 12]
    np.testing.assert_allclose(venv.obs_rms.mean, [0.2, 0.5, 0.3], atol=1e-4)
    assert venv.ret_rms.count == pytest.approx(40, abs=0.01)
    episode = load_results(str(tmp_path)).iloc[0]
    assert [episode[key] for key in ("r/worker_0", "r/worker_1", "r/worker_2", "team", "l")] == [
        2,
        5,
        3,
        10,
        6,
    ]
    for array in (buffer.advantages, buffer.returns, buffer.observations):
        array[~buffer.valid] = np.nan
    model.train()
    assert all(weights.isfinite().all() for weights in model.policy.parameters())
    result = vecmask.evaluate(model, venv, 3)
    assert (result.lengths.tolist(), result.mean_reward) == ([6] * 3, pytest.approx(10 / 3))


@pytest.mark.slow
def test_unequal_agents_are_padded_masked_and_told_apart(tmp_path, capsys):
    job = "--algo ppo_mask --env mpe/simple_speaker_listener-v4 -f", tmp_path
    flags = "--seed 1 -n 256 --eval-freq 128 --eval-episodes 2 -params n_envs:2 agent_identity:True"
    flags = flags, "final_episodes:2", SMALL
    first, second = finish(*job, *flags), finish(*job, *flags, "--vec-env dummy")
    np.testing.assert_equal(*(np.load(run.evaluations)["results"] for run in (first, second)))
    assert "Illegal actions: 0" in enjoy(capsys, *job, "--no-render --n-episodes 2")
    agent = vecmask.load(first.path)
    assert agent.model.observation_space.shape == (11 + 2,)
    actions, _ = agent.predict(np.zeros((200, 3)), deterministic=False, agent="speaker_0")
    assert set(actions) == {0, 1, 2}
    with pytest.raises(vecmask.VecmaskError, match="pass agent="):
        agent.predict(np.zeros(3))


@pytest.mark.parametrize(
    "flags",
    [
        f"--algo ppo --env {KNIGHTS} --env-kwargs max_cycles:30 -params n_envs:2 {SMALL}",
        "--algo a2c --env mpe/simple_tag-v4 -params frame_stack:2 n_envs:2",
        "--algo sac --env mpe/simple_speaker_listener-v4 --env-kwargs continuous_actions:True -params "
        "batch_size:8",
        f"--algo ppo --env atari/pong-v3 --env-kwargs max_cycles:100 -params n_envs:1 {SMALL}",
    ],
)
@pytest.mark.slow
def test_pettingzoos_own_envs_train_and_are_evaluated(tmp_path, flags):
    for module in ("multi_agent_ale_py", "supersuit") if "atari/" in flags else ():
        pytest.importorskip(module)
    settings = "-n 128 --eval-freq 128 --eval-episodes 1 --vec-env dummy -params final_episodes:1"
    folder = finish(flags, settings, "-f", tmp_path)
    evaluations, plan = np.load(folder.evaluations), record_of(folder.path)["plan"]
    slots = plan["n_envs"] * len(plan["agents"])
    assert evaluations["timesteps"][0] == 128 // slots * slots > 0
    assert (evaluations["ep_lengths"] >= 25).all()
    assert np.isfinite(evaluations["results"]).all()
    header = folder.monitor_files[0].read_text().splitlines()[1]
    assert header.split(",")[3:] == ["team", *(f"r/{agent}" for agent in plan["agents"])]


@pytest.mark.parametrize(
    ("flags", "code", "named"),
    [
        (f"--algo a2c --env {KNIGHTS}", "needs-our-learner", KNIGHTS),
        (
            "--algo ppo_mask --learner stock --env tests.games:comings_and_goings",
            "needs-our-learner",
            "worker_",
        ),
        ("--algo ppo --env mpe/simple_speaker_listener-v4", "unequal-actions", "--algo ppo_mask"),
        ("--algo ppo_mask --env mpe/simple_spread-v4", "no-mask", "mpe/simple_spread-v4"),
        ("--algo ppo --env mpe/simple_spread-v4 -params opponent:random", "wrong-kind-of-env", "opponent"),
        ("--algo ppo --env tests.games:Mixed", "spaces-differ", "MultiAgentVecEnv"),
        ("--algo ppo_mask --env connect_four-v3", "unknown-env", "classic/connect_four-v3"),
    ],
)
@pytest.mark.slow
def test_preflight_knows_the_rules_of_each_kind(flags, code, named):
    assert named in text_of(check(flags).problems, code)


@pytest.mark.slow
def test_an_absence_that_the_probe_missed_stops_a_learner_that_cannot_skip_it(tmp_path):
    shifts = "shifts:[(0,300,'terminated'),(0,400,'terminated')]"
    outcome = train(
        f"--algo ppo_mask --learner stock --env tests.games:Shifts -n 2000 -params n_envs:1 "
        f"--env-kwargs {shifts} -f",
        tmp_path,
    )
    assert "worker_0 is absent" in str(outcome.error)


@pytest.mark.slow
def test_the_example_collects_a_trajectory_for_each_agent_of_each_env():
    assert run("-m examples.two_agents").stdout.splitlines() == [
        "speaker_0: observations (4, 25, 3), rewards (4, 25)",
        "listener_0: observations (4, 25, 11), rewards (4, 25)",
    ]


def test_a_rebuilt_worker_gives_invalid_rows_for_all_its_agents(closing):
    venv = closing(vecmask.MultiAgentVecEnv([games.comings_and_goings] * 2, n_workers=2, max_restarts=1))
    venv.reset(seed=0)
    illegal_in_env_1 = dict.fromkeys(venv.possible_agents, np.array([0, 1]))
    _, rewards, _, _, infos = venv.step(illegal_in_env_1)
    assert [info.get("no_transition", False) for info in infos["worker_0"]] == [False, True]
    assert (rewards["worker_0"].tolist(), venv.present["worker_0"].tolist()) == ([1, 0], [True, True])
