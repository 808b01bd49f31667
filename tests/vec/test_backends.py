"""One contract, run over both backends."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from tests import toys
from vecmask import MaskedDummyVecEnv, MaskedSubprocVecEnv, MaskError, VecActionMasker, WorkerError
from vecmask.envs.monitor import EpisodeMonitor


@pytest.fixture(
    params=[MaskedDummyVecEnv, partial(MaskedSubprocVecEnv, n_workers=2)], ids=["dummy", "subproc"]
)
def backend(request, closing):
    return lambda *args, **kwargs: closing(request.param(*args, **kwargs))


leaves = st.sampled_from(
    [
        spaces.Box(-1, 1, (2, 3), np.float32),
        spaces.Box(-1, 1, (), np.float64),
        spaces.Box(0, 255, (4, 4, 3), np.uint8),
        spaces.Discrete(7),
        spaces.MultiDiscrete([2, 5]),
        spaces.MultiBinary(4),
    ]
)
composites = st.lists(leaves, min_size=1, max_size=3).map(spaces.Tuple) | st.dictionaries(
    st.sampled_from("abc"), leaves, min_size=1
).map(spaces.Dict)


@pytest.mark.slow
@settings(max_examples=25)
@given(leaves | composites, leaves, st.integers(1, 5), st.integers(1, 3), st.integers(0, 999))
def test_workers_give_what_sb3s_dummy_gives(observation_space, action_space, n_envs, n_workers, seed):
    env_fns = [partial(toys.Noise, observation_space, action_space)] * n_envs
    ours, stock = MaskedSubprocVecEnv(env_fns, n_workers=n_workers), DummyVecEnv(env_fns)
    try:
        assert ours.seed(seed) == stock.seed(seed)
        np.testing.assert_equal(ours.reset(), stock.reset())
        for _ in range(25):
            actions = np.stack([action_space.sample() for _ in range(n_envs)])
            np.testing.assert_equal(ours.step(actions), stock.step(actions))
            np.testing.assert_equal(ours.get_attr("last_action"), list(actions))
    finally:
        ours.close()


def test_spaces_without_a_fixed_size_travel_too(backend):
    observations = spaces.Dict({"name": spaces.Text(5), "at": spaces.Discrete(3)})
    venv = backend([partial(toys.Noise, observations, spaces.Dict({"go": spaces.Discrete(2)}))] * 3)
    venv.reset()
    obs, *_ = venv.step([{"go": 1}, {"go": 0}, {"go": 1}])
    assert all(observations["name"].contains(str(name)) for name in obs["name"])
    assert venv.get_attr("last_action", 1) == [{"go": 0}]


def test_mask_after_autoreset_belongs_to_the_new_episode(backend):
    venv = backend([partial(toys.Doors, "info", "action_mask", length=2, truncate=True)] * 3)
    obs = venv.reset()
    for step in range(1, 9):
        assert np.array_equal(venv.action_masks(), obs[:, :5] > 0)
        obs, _, dones, infos = venv.step(venv.action_masks().argmax(axis=1))
        assert dones.all() == (step % 2 == 0)
        for info in infos if dones.all() else ():
            assert info["TimeLimit.truncated"]
            assert np.array_equal(info["terminal_action_mask"], info["terminal_observation"][:5] > 0)


def test_what_is_returned_is_not_overwritten_by_the_next_step(backend):
    venv = backend([toys.Doors] * 2)
    kept = venv.reset(), venv.action_masks()
    copies = [array.copy() for array in kept]
    venv.step(kept[1].argmax(axis=1))
    np.testing.assert_equal(kept, copies)


@pytest.mark.slow
def test_attributes_reach_the_layer_that_owns_them(backend):
    venv = backend([lambda: Monitor(toys.Doors())] * 3)
    venv.set_attr("length", 1, indices=[2])
    venv.reset()
    assert venv.step(venv.action_masks().argmax(axis=1))[2].tolist() == [False, False, True]
    assert venv.env_is_wrapped(Monitor) == [True] * 3
    with pytest.raises(AttributeError, match="no_such"):
        venv.get_attr("no_such")
    assert venv.get_attr("length", [2, 0]) == [1, 6]


def test_a_mask_that_does_not_fit_names_env_step_and_setting(backend):
    good = [True, False, True]
    venv = backend([partial(toys.Scripted, [good]), partial(toys.Scripted, [good, good, [0, 2]])])
    venv.reset()
    venv.step([0, 0])
    with pytest.raises(
        MaskError, match=r"env 1, step 2.*\[0, 2\].*expected 3 flags.*action_mask_format"
    ) as raised:
        venv.step([0, 0])
    assert (raised.value.env_index, raised.value.step) == (1, 2)


def test_an_empty_mask_follows_on_empty_mask(backend):
    def after_two_steps(length=50, **options):
        venv = backend(
            [lambda: EpisodeMonitor(toys.Scripted([[1, 0, 0], [1, 0, 0], [0, 0, 0]], length=length))],
            **options,
        )
        venv.reset()
        venv.step([0])
        _, _, dones, infos = venv.step([0])
        return dones[0], venv.action_masks()[0].tolist(), infos[0]

    with pytest.raises(MaskError, match="on_empty_mask"):
        after_two_steps()
    assert after_two_steps(length=2)[:2] == (True, [True, False, False])
    assert after_two_steps(on_empty_mask="allow_all")[:2] == (False, [True, True, True])
    done, mask, info = after_two_steps(on_empty_mask="end_episode")
    assert (done, mask, info["TimeLimit.truncated"], info["episode"]["l"]) == (
        True,
        [True, False, False],
        False,
        2,
    )


@pytest.mark.parametrize("monitor", [Monitor, EpisodeMonitor])
def test_a_monitor_counts_an_episode_that_ends_at_a_dead_end(monitor, tmp_path):
    env = toys.Scripted([[1, 0, 0], [1, 0, 0], [0, 0, 0]], length=50)
    env = monitor(env, tmp_path / "0.monitor.csv" if monitor is EpisodeMonitor else str(tmp_path / "0"))
    venv = MaskedDummyVecEnv([lambda: env], on_empty_mask="end_episode")
    venv.reset()
    infos = [venv.step([0])[3][0] for _ in range(4)]
    venv.close()
    assert [info.get("episode", {}).get("l") for info in infos] == [None, 2, None, 2]
    assert (env.get_episode_rewards(), env.get_total_steps()) == ([2, 2], 4)
    assert load_results(str(tmp_path))[["r", "l"]].to_numpy().tolist() == [[2, 2], [2, 2]]


def test_a_time_limit_above_the_monitor_still_counts_episodes(backend):
    venv = backend([lambda: gym.wrappers.TimeLimit(EpisodeMonitor(toys.Scripted([[1, 1, 1]])), 3)])
    venv.reset()
    infos = [venv.step([0])[3][0] for _ in range(6)]
    assert [info["episode"]["r"] for info in infos if "episode" in info] == [3, 3]


def test_an_envs_exception_arrives_with_its_index_and_traceback(backend):
    venv = backend([toys.Doors, toys.Doors, partial(toys.Faulty, "raise", at=1)])
    venv.reset()
    with pytest.raises(WorkerError, match=r'(?s)env 2 failed in step.*toys.py", line.*the simulator broke'):
        venv.step(venv.action_masks().argmax(axis=1))
    with pytest.raises(WorkerError, match=r"env 1 failed in its constructor: OSError: no licence"):
        backend([toys.Doors, partial(toys.Faulty, "constructor")])


@pytest.mark.slow
def test_the_stock_maskable_ppo_trains_under_wrappers(backend):
    venv = VecFrameStack(VecNormalize(make_vec_env(toys.Doors, 3, seed=0, vec_env_cls=backend)), 2)
    model = sb3_contrib.MaskablePPO("MlpPolicy", venv, n_steps=32, batch_size=32, n_epochs=1).learn(96)
    assert len(model.ep_info_buffer) == 15
    assert 0 < model.rollout_buffer.action_masks.mean() < 1


def test_one_function_masks_the_whole_batch_over_any_vec_env():
    venv = VecActionMasker(DummyVecEnv([partial(toys.Doors, None)] * 3), toys.doors_of_batch)
    sb3_contrib.MaskablePPO("MlpPolicy", VecNormalize(venv), n_steps=32, batch_size=32, n_epochs=1).learn(96)
    assert np.array_equal(venv.action_masks(), venv.get_attr("open"))
    with pytest.raises(MaskError, match="one mask for each of the 3 envs"):
        VecActionMasker(venv.venv, lambda venv, obs: obs[:2, :5]).reset()
