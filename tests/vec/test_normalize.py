import pickle
import zipfile

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import VecNormalize

import vecmask
from tests.helpers import SMALL, check, finish, refused
from vecmask.algos.builder import build_model
from vecmask.nested import leaves
from vecmask.preflight.stages import plan_to_play
from vecmask.run.models import vec_normalize_of
from vecmask.run.opening import open_with_envs
from vecmask.run.run import locate_run
from vecmask.vec.normalizers import LeanVecNormalize, normalizers_in, unpickle_normalizers
from vecmask.vec.stack import build_stack

WRAPPED = f"-n 64 --eval-freq 32 --eval-episodes 1 -params {SMALL} n_envs:1 final_episodes:2"
WRAPPED += " vec_env_wrapper:stable_baselines3.common.vec_env.VecNormalize"


def statistics_of(path):
    return unpickle_normalizers(vec_normalize_of(path, "CartPole-v1"))


def opened(folder, closing):
    run, path = locate_run(folder.path)
    return closing(open_with_envs(run, plan_to_play(run.config_to_play(1, {}, ())), path, seed=0)[1])


@pytest.mark.slow
@pytest.mark.parametrize(("more", "n_layers"), [("", 1), ("normalize:True", 2)])
def test_a_wrappers_statistics_go_back_into_it_and_stay_fixed_in_play(tmp_path, closing, more, n_layers):
    first = finish(WRAPPED, more, "-f", tmp_path)
    saved, venv = statistics_of(first.final_model), opened(first, closing)
    obs, layers = venv.reset(), normalizers_in(venv)
    assert len(saved) == len(layers) == n_layers
    expected = layers[-1].get_original_obs()
    for normalizer in reversed(saved):
        expected = normalizer.normalize_obs(expected)
    np.testing.assert_array_equal(obs, expected)
    assert venv.step(np.zeros(1, int))[1].tolist() == [1]

    second = finish(WRAPPED, more, "-f", tmp_path, "-i", first.final_model)
    assert [round(one.obs_rms.count) for one in statistics_of(second.final_model)] == [130] * n_layers


def test_a_file_with_the_outermost_statistics_alone_opens(closing):
    plan = check(WRAPPED, "normalize:True").plan
    outermost = pickle.dumps(closing(build_stack(plan, 1, 0)))
    venv = closing(build_stack(plan, 1, 0, evaluating=True, vec_normalize=outermost))
    assert [layer.training for layer in normalizers_in(venv)] == [False, True]


@pytest.mark.slow
def test_a_model_that_went_on_under_a_second_layer_keeps_it(tmp_path, closing):
    folder, plan = finish(WRAPPED, "-f", tmp_path), check(WRAPPED).plan
    outer = VecNormalize.load(folder.params / "vecnormalize.pkl", closing(build_stack(plan, 1, 0)))
    build_model(plan, outer, folder.final_model).learn(1).save(folder.final_model)
    outer.save(folder.params / "vecnormalize.pkl")
    layers = normalizers_in(opened(folder, closing))
    assert [(layer.training, round(layer.ret_rms.count)) for layer in layers] == [(False, 96), (True, 0)]
    with refused("needs-vec-env", "twice.*enjoy"):
        vecmask.load(folder.path)


@pytest.mark.slow
def test_a_wrappers_missing_statistics_are_named(tmp_path):
    folder = finish(WRAPPED, "-f", tmp_path)
    vecmask.load(folder.path).model.save(folder.final_model)
    (folder.params / "vecnormalize.pkl").unlink()
    with refused("no-such-file", r"vecnormalize\.pkl: "):
        vecmask.load(folder.path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--algo dqn -params normalize:True frame_stack:3",
        "--algo sac --env Reach-v0 --gym-packages tests.toys -params normalize:True frame_stack:2",
        "--algo dqn_mask --env tests.toys:Doors --env-kwargs publish:obs "
        "-params normalize:True frame_stack:2",
        "--algo dqn --env tests.toys:pictures -params normalize:dict(norm_obs=False)",
        "--algo dqn --env tests.toys:counts -params normalize:True frame_stack:2",
    ],
)
def test_replayed_observations_are_those_that_the_policy_saw(flags, closing):
    plan = check(flags, "buffer_size:64 learning_starts:64 train_freq:1 n_envs:1 --vec-env dummy").plan
    model = build_model(plan, closing(build_stack(plan, 1, 0)))
    normalizer, seen = model.get_vec_normalize_env(), []
    model.learn(20)
    normalizer.training = False
    model.learn(20, lambda variables, _: seen.append(variables["new_obs"]) or True)
    for path, stored in leaves(normalizer.normalize_obs(model.replay_buffer.observations)):
        expected = np.array([dict(leaves(obs))[path] for obs in seen[:-1]])
        np.testing.assert_allclose(stored[21:40], expected, atol=1e-4)
    model.train(gradient_steps=1, batch_size=4)


def test_normalised_integers_are_not_cut_to_whole_numbers(closing):
    plan = check("--env tests.toys:counts -params normalize:True frame_stack:2 n_envs:2", SMALL).plan
    model = build_model(plan, closing(build_stack(plan, 2, 0))).learn(1)
    assert (model.rollout_buffer.observations % 1).any()


@pytest.mark.slow
def test_an_off_policy_run_with_stacked_normalised_frames_evaluates_loads_and_goes_on(tmp_path, closing):
    words = "--algo dqn -n 40 --eval-freq 20 --eval-episodes 1 --save-replay-buffer -f", tmp_path
    settings = "-params normalize:True frame_stack:2 learning_starts:8 train_freq:8 gradient_steps:1"
    folder = finish(*words, settings, "-i", finish(*words, settings).final_model)
    with zipfile.ZipFile(folder.final_model) as archive:
        stored = pickle.loads(archive.read("vecmask/vecnormalize.pkl"))
    assert (type(stored), stored.obs_rms.mean.shape, round(stored.obs_rms.count)) == (VecNormalize, (4,), 82)
    venv = opened(folder, closing)
    stacked, raw = venv.reset(), normalizers_in(venv)[0].get_original_obs()
    np.testing.assert_array_equal(vecmask.load(folder.path).predict(raw)[1].frames[None], stacked)


def test_the_quick_way_for_rewards_alone_gives_the_numbers_of_stock():
    stacks = [
        cls(
            vecmask.MaskedDummyVecEnv([lambda: gym.make("Pendulum-v1", max_episode_steps=7)] * 3),
            norm_obs=False,
        )
        for cls in (VecNormalize, LeanVecNormalize)
    ]
    for venv in stacks:
        venv.seed(0)
        venv.reset()
    for actions in np.random.default_rng(0).uniform(-2, 2, (30, 3, 1)):
        (obs, rewards, _, _), (lean_obs, lean_rewards, _, _) = (venv.step(actions) for venv in stacks)
        assert np.array_equal(obs, lean_obs)
        assert np.allclose(rewards, lean_rewards, rtol=1e-6)
        assert np.array_equal(*(venv.get_original_reward() for venv in stacks))
