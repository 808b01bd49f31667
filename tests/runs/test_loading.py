import pickle
import subprocess
import sys
import zipfile

import gymnasium as gym
import numpy as np
import pytest

import vecmask
from tests.helpers import ROOT, SMALL, finish
from vecmask import MaskError, VecmaskError
from vecmask.envs.recipe import EnvRecipe
from vecmask.nested import take
from vecmask.preflight.stages import plan_to_play
from vecmask.run.opening import open_with_envs
from vecmask.run.run import locate_run


@pytest.mark.parametrize(
    "flags",
    [
        "--algo ppo_lstm_mask --env tests.toys:Doors -params normalize:True frame_stack:3",
        "--algo ppo_mask --env tests.toys:pictures -params frame_stack:2",
        "--algo ppo_mask --env tests.toys:Doors --env-kwargs publish:obs name:items -params "
        "action_mask:obs:items action_mask_format:flags frame_stack:2 normalize:True",
        "--algo ppo_mask --env tests.toys:Doors -params frame_stack:2 "
        "vec_env_wrapper:stable_baselines3.common.vec_env.VecNormalize",
    ],
)
@pytest.mark.slow
def test_raw_observations_give_the_actions_of_the_runs_own_stack(tmp_path, closing, flags):
    folder = finish(
        flags, SMALL, "learning_rate:0.03 n_envs:2 -n 128 --vec-env dummy --eval-freq -1 -f", tmp_path
    )
    run, path = locate_run(folder.path)
    plan, agent = plan_to_play(run.config_to_play(2, {}, ())), vecmask.load(folder.path)
    model, stack = open_with_envs(run, plan, path, seed=0)
    raw = vecmask.MaskedDummyVecEnv([EnvRecipe.of(plan.config, plan.env).make] * 2, action_mask="none")
    raw.seed(0)
    stacked, obs, starts = closing(stack).reset(), raw.reset(), np.ones(2, bool)
    state = alone = hidden = None
    for _ in range(30):
        masks = stack.action_masks()
        expected, hidden = model.predict(stacked, hidden, starts, True, masks)
        actions, state = agent.predict(obs, masks, state, starts)
        action, alone = agent.predict(take(obs, 0), masks[0], None if starts[0] else alone)
        assert (actions.tolist(), action) == (expected.tolist(), expected[0])
        stacked, (obs, _, starts, _) = stack.step(actions)[0], raw.step(actions)


@pytest.mark.slow
def test_a_missing_or_unfit_mask_or_observation_raises(tmp_path):
    job = "--algo ppo_mask --env Taxi-v4 -n 64 --vec-env dummy --eval-freq 32 --eval-episodes 1"
    folder = finish(job, "-params final_episodes:2", SMALL, "-f", tmp_path)
    agent = vecmask.load(folder.best_model)
    assert agent.predict(7, [0, 0, 0, 1, 0, 0]) == (3, None)
    for masks, said in (
        (None, "trained with action masks"),
        ([0] * 6, "all false"),
        ([1] * 5, "expected 6 flags"),
    ):
        with pytest.raises(MaskError, match=said):
            agent.predict(7, masks)
    with pytest.raises(VecmaskError, match="has the shape"):
        agent.predict(np.zeros((2, 3)), [1] * 6)


WITH_NO_TORCH = """
import pickle, sys
from concurrent.futures import ThreadPoolExecutor
import vecmask
agent = vecmask.load(sys.argv[1])
calls = pickle.load(open(sys.argv[2], "rb"))
with ThreadPoolExecutor(4) as threads:
    actions = list(threads.map(lambda call: agent.predict(*call)[0], calls * 20))
pickle.dump(("torch" in sys.modules, actions), open(sys.argv[2], "wb"))
"""


@pytest.mark.parametrize(
    "flags",
    [
        "--algo ppo_mask --env examples.one_machine:OneMachine -params policy:SetPolicy n_steps:32",
        "--algo ppo --env Pendulum-v1 -params normalize:True frame_stack:2 n_steps:64",
        "--algo sac --env Pendulum-v1 -params buffer_size:200 policy_kwargs:dict(net_arch=[8])",
        "--algo dqn_mask --env Taxi-v4 -params buffer_size:200 learning_starts:50",
    ],
)
@pytest.mark.slow
def test_a_compiled_model_acts_with_no_torch_and_from_several_threads(tmp_path, flags):
    folder = finish(flags, "n_envs:2 -n 128 --vec-env dummy --eval-freq -1 -f", tmp_path).path
    in_torch = vecmask.load(folder)
    space, rng = in_torch.model.action_space, np.random.default_rng(0)
    observations = gym.spaces.Box(-1, 1, (3,)) if "Pendulum" in flags else in_torch.model.observation_space
    observations.seed(0)
    calls = []
    for _ in range(20):
        mask = rng.permutation(space.n) < 3 if in_torch.takes_masks else None
        calls.append((observations.sample(), mask))
    (tmp_path / "calls").write_bytes(pickle.dumps(calls))
    arguments = [sys.executable, "-c", WITH_NO_TORCH, folder, tmp_path / "calls"]
    subprocess.run(arguments, cwd=ROOT, check=True)
    has_torch, actions = pickle.loads((tmp_path / "calls").read_bytes())
    assert not has_torch
    assert np.array_equal(actions, [in_torch.predict(*call)[0] for call in calls] * 20)
    assert len(np.unique(actions)) > 1


def test_a_loaded_agents_model_outlives_its_file_and_acts_once_it_is_looked_at(tmp_path):
    vecmask.MaskablePPO("MlpPolicy", gym.make("Taxi-v4"), seed=0).save(tmp_path / "taxi")
    agent = vecmask.load(tmp_path / "taxi.zip")
    (tmp_path / "taxi.zip").unlink()
    mask = np.array([0, 1, 1, 1, 0, 0], bool)
    assert {int(agent.predict(7, mask, deterministic=False)[0]) for _ in range(60)} == {1, 2, 3}
    another = agent.predict(7, mask)[0] % 3 + 1
    agent.model.policy.action_net.bias.data[another] = 100
    assert agent.predict(7, mask)[0] == another


def test_a_file_whose_weights_were_replaced_acts_by_the_new_ones(tmp_path):
    models = [vecmask.PPO("MlpPolicy", "Pendulum-v1", seed=seed) for seed in range(2)]
    for number, model in enumerate(models):
        model.save(tmp_path / str(number))
    with (
        zipfile.ZipFile(tmp_path / "0.zip") as first,
        zipfile.ZipFile(tmp_path / "1.zip") as second,
        zipfile.ZipFile(tmp_path / "mixed.zip", "w") as mixed,
    ):
        for name in first.namelist():
            mixed.writestr(name, (second if name == "policy.pth" else first).read(name))
    obs = np.ones(3)
    assert (
        vecmask.load(tmp_path / "mixed.zip").predict(obs)[0] == models[1].predict(obs, deterministic=True)[0]
    )


def test_a_model_with_a_space_of_a_local_class_is_saved_and_loaded(tmp_path):
    class Angles(gym.spaces.Box):
        pass

    env = gym.make("Pendulum-v1")
    env.observation_space = Angles(-8, 8, (3,))
    model = vecmask.PPO("MlpPolicy", env)
    model.save(tmp_path / "local")
    obs = np.ones(3)
    assert vecmask.load(tmp_path / "local.zip").predict(obs)[0] == model.predict(obs, deterministic=True)[0]
