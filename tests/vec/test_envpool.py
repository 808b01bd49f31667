import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
from stable_baselines3 import DQN
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import VecNormalize

import vecmask
from tests.helpers import SMALL, check, enjoy, finish, record_of
from vecmask import ConfigError

envpool = pytest.importorskip("envpool")


@pytest.fixture
def pool(closing):
    return lambda *args, **kwargs: closing(vecmask.EnvPoolVecEnv(*args, **kwargs))


def test_every_row_of_a_replay_buffer_follows_gymnasiums_dynamics(pool, tmp_path):
    venv = pool("CartPole-v1", 3, max_episode_steps=15, monitor_dir=tmp_path)
    buffer = DQN("MlpPolicy", venv, learning_starts=1000, buffer_size=1000, seed=0).learn(600).replay_buffer
    reference = gym.make("CartPole-v1").unwrapped
    for step, env in np.ndindex(buffer.pos, 3):
        reference.reset()
        reference.state = buffer.observations[step, env].astype(float)
        obs, reward, terminated, *_ = reference.step(int(buffer.actions[step, env, 0]))
        np.testing.assert_allclose(buffer.next_observations[step, env], obs, atol=1e-5)
        assert buffer.rewards[step, env] == reward
        assert buffer.timeouts[step, env] or buffer.dones[step, env] == terminated
        if buffer.dones[step, env] and step + 1 < buffer.pos:
            assert np.abs(buffer.observations[step + 1, env]).max() <= 0.05
    episodes = load_results(str(tmp_path))
    assert 0 < buffer.timeouts.sum() == (episodes["l"] == 15).sum() < buffer.dones.sum() == len(episodes)
    assert (episodes["r"] == episodes["l"]).all()


def test_any_seed_repeats_and_small_ones_are_envpools_own(pool):
    venv, firsts = pool("Knapsack-v1", 2, seed=5), []
    assert venv.has_attr("action_masks")
    bare = envpool.make_gymnasium("Knapsack-v1", num_envs=2, seed=5).reset()[0]
    np.testing.assert_equal(venv.reset()["weights"], bare["weights"])
    for seed in (5, 5 + 2**31, 2**40, 2**40):
        venv.seed(seed)
        firsts.append(venv.reset()["weights"].tobytes())
    assert firsts[0] == bare["weights"].tobytes()
    assert len(set(firsts)) == 3


@pytest.mark.parametrize("env_id", ["Knapsack-v1", "TSP-v1", "Play2048-v1"])
def test_learners_get_masks_that_belong_to_the_new_episode(pool, env_id):
    venv, ends = pool(env_id, 3), 0
    obs = venv.reset()
    while ends < 4:
        masks = venv.action_masks()
        assert masks.any(1).all()
        assert not isinstance(obs, dict) or (masks == obs["action_mask"]).all()
        obs, _, dones, infos = venv.step(masks.argmax(1))
        ends += sum(
            venv.observation_space.contains(infos[i]["terminal_observation"]) for i in dones.nonzero()[0]
        )
    model = (vecmask if env_id == "Knapsack-v1" else sb3_contrib).MaskablePPO(
        "MultiInputPolicy" if isinstance(obs, dict) else "MlpPolicy",
        venv,
        n_steps=16,
        batch_size=48,
        n_epochs=1,
    )
    result = vecmask.evaluate(model.learn(48), venv, 4)
    assert (len(result.returns), result.illegal_actions) == (4, 0)


def test_an_end_with_no_legal_action_is_a_termination_even_at_the_time_limit(pool):
    venv, infos = pool("Game2048-v1", 1, max_episode_steps=3), [{}]
    venv.reset()
    while "episode" not in infos[0]:
        *_, infos = venv.step(venv.action_masks().argmax(1))
    assert not infos[0]["terminal_observation"]["action_mask"].any()
    assert not infos[0]["TimeLimit.truncated"]


def test_each_env_renders(pool):
    venv = pool("Pendulum-v1", 2, render_mode="rgb_array")
    venv.reset()
    first, second = venv.get_images()
    assert first.shape == (500, 500, 3)
    assert (first != second).any()


def test_without_autoreset_a_finished_env_waits_and_subsets_touch_only_their_envs(pool):
    venv, twin = (pool("CartPole-v1", 3, autoreset=False) for _ in range(2))
    venv.reset(), twin.reset()
    done = False
    while not done:
        (final,), _, (done,), _ = venv.step_subset(np.array([1]), [1])
    obs, rewards, dones, infos = venv.step(np.ones(3, int))
    assert [info.get("no_transition", False) for info in infos] == dones.tolist() == [False, True, False]
    assert (rewards.tolist(), "episode" in infos[1]) == ([1, 0, 1], False)
    np.testing.assert_equal(obs[1], final)
    np.testing.assert_equal(obs[[2, 0]], twin.step_subset(np.ones(2, int), [2, 0])[0])
    assert np.abs(venv.reset_subset([1])).max() <= 0.05
    obs, rewards, *_ = venv.step(np.ones(3, int))
    assert rewards.tolist() == [1, 1, 1]
    np.testing.assert_equal(obs[[0, 2]], twin.step(np.ones(3, int))[0][[0, 2]])
    for wrong in ([3], [0, 0], [-1], [0.5]):
        with pytest.raises(ValueError, match="env_ids"):
            venv.reset_subset(wrong)
    with pytest.raises(AttributeError, match="bypass"):
        VecNormalize(venv).step_subset(np.array([1]), [1])


@pytest.mark.parametrize(
    "env", ["SpaceInvaders-v5 --vec-env envpool", "ALE/SpaceInvaders-v5 --vec-env native"]
)
@pytest.mark.slow
def test_atari_learns_from_lives_and_clipped_rewards_and_reports_whole_games(closing, env):
    from vecmask.vec.stack import build_stack

    plan = check("--algo ppo -params n_envs:1 --env", env).plan
    assert plan.config.entry.endswith("atari")
    venv = closing(build_stack(plan, 1, 0))
    assert venv.reset().shape == (1, 4, 84, 84)
    rewards, lives_lost, info = [], 0, {}
    while "episode" not in info:
        _, (reward,), (done,), (info,) = venv.step(np.array([1 + len(rewards) // 20 % 5]))
        rewards.append(reward)
        lives_lost += done
    assert (lives_lost, set(rewards), info["episode"]["l"]) == (3, {0, 1}, len(rewards))
    assert info["episode"]["r"] >= 5 * sum(rewards)


@pytest.mark.slow
def test_enjoy_and_resume_take_the_backend_from_the_run(tmp_path, capsys):
    job = "--algo ppo_mask --env Knapsack-v1 -f", tmp_path
    settings = "-n 256 -params n_envs:2 final_episodes:2", SMALL
    folder = finish(*job, *settings, "--vec-env envpool --save-freq 128")
    assert record_of(folder.path)["plan"]["entry"].endswith("envpool/Knapsack-v1")
    assert "Illegal actions: 0" in enjoy(capsys, *job, "--no-render --n-episodes 3")
    folder.record.write_text(folder.record.read_text().replace('"finished"', '"interrupted"'))
    assert finish(*job, *settings, "--resume") == folder


def test_envpools_entry_is_not_given_to_another_env_of_that_id(monkeypatch):
    monkeypatch.setitem(
        gym.registry, "Knapsack-v1", gym.envs.registration.EnvSpec("Knapsack-v1", "tests.toys:Doors")
    )
    assert check("--algo ppo_mask --env Knapsack-v1").config.entry.endswith("default")


@pytest.mark.parametrize(
    ("flags", "code", "named"),
    [
        ("--env PongNoFrameskip-v4", "unknown-env", "Pong-v5"),
        ("--env TicTacToe-v1", "wrong-backend", "PettingZoo"),
        (
            "--env CartPole-v1 -params env_wrapper:gymnasium.wrappers.FlattenObservation",
            "needs-single-envs",
            "--vec-env subproc",
        ),
        ("--env CartPole-v1 --env-kwargs gravity:3", "cannot-make-env", "gravity"),
        ("--env CartPole-v1 --algo ppo_mask", "no-mask", "--algo ppo"),
    ],
)
@pytest.mark.slow
def test_what_envpool_cannot_do_is_refused_with_the_way_out(flags, code, named):
    (problem,) = check("--vec-env envpool", flags).problems
    assert problem.code == code
    assert named in str(problem)


def test_the_class_refuses_a_wrong_id_too():
    with pytest.raises(ConfigError, match="Knapsack-v1") as raised:
        vecmask.EnvPoolVecEnv("Knapsak-v1", 2)
    assert [problem.code for problem in raised.value.problems] == ["unknown-env"]


def test_evaluation_goes_through_step_and_resets_a_pool_that_has_finished(pool):
    venv = VecNormalize(pool("CartPole-v1", 3, autoreset=False))
    result = vecmask.evaluate(vecmask.PPO("MlpPolicy", venv), venv, 7)
    assert len(result.returns) == 7
    assert (result.returns == result.lengths).all()
