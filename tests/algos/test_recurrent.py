import copy
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO

import vecmask
from examples.memory import Corridor
from tests import toys
from tests.helpers import finish
from vecmask import MaskableRecurrentPPO, MaskedDummyVecEnv

ACTIONS = [spaces.Discrete(4), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)]
SMALL = {"n_steps": 24, "batch_size": 20, "n_epochs": 2, "seed": 0, "ent_coef": 0.1}


def sizes_of(actions):
    """How many flags each dimension has in a mask."""
    return {"Discrete": [4], "MultiDiscrete": [2, 3], "MultiBinary": [2, 2, 2]}[type(actions).__name__]


def all_legal(env):
    return np.ones(sum(sizes_of(env.action_space)), bool)


@pytest.mark.parametrize(
    ("actions", "net"),
    list(
        zip(
            ACTIONS,
            [{}, {"n_lstm_layers": 2}, {"shared_lstm": True, "enable_critic_lstm": False}],
            strict=True,
        )
    ),
)
@pytest.mark.slow
def test_with_every_action_legal_it_trains_as_stock_does(tmp_path, actions, net):
    models, actions = [], copy.copy(actions)
    if isinstance(actions, spaces.MultiBinary):
        actions.dtype = np.dtype(np.float32)  # Stock's update raises on the usual int8.
    for cls in (RecurrentPPO, MaskableRecurrentPPO):
        venv = MaskedDummyVecEnv([partial(toys.Noise, None, actions)] * 3, action_mask=all_legal)
        models.append(
            cls("MlpLstmPolicy", venv, policy_kwargs=net | {"lstm_hidden_size": 8}, **SMALL).learn(144)
        )
    models[1].save(tmp_path / "ours.zip")
    for ours in (models[1], RecurrentPPO.load(tmp_path / "ours.zip")):
        torch.testing.assert_close(ours.policy.state_dict(), models[0].policy.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("policy", "observations", "actions"),
    [
        ("MlpLstmPolicy", spaces.Discrete(5), ACTIONS[2]),
        ("CnnLstmPolicy", spaces.Box(0, 255, (36, 36, 1), np.uint8), ACTIONS[0]),
        (
            "MultiInputLstmPolicy",
            spaces.Dict({"items": spaces.Discrete(3), "b": spaces.Box(0, 1, (2,))}),
            ACTIONS[1],
        ),
    ],
)
@pytest.mark.slow
def test_masks_hold_in_the_rollout_the_loss_the_entropy_and_evaluation(policy, observations, actions):
    venv = MaskedDummyVecEnv([partial(toys.Noise, observations, actions, masked=True)] * 2)
    model = MaskableRecurrentPPO(
        policy, venv, 0.0, policy_kwargs={"lstm_hidden_size": 8}, **SMALL | {"batch_size": 48}
    )
    buffer = model.learn(48).rollout_buffer
    masks = buffer.action_masks.reshape(48, -1)
    dimensions = np.split(masks, np.cumsum(sizes_of(actions))[:-1], axis=1)
    for flags, taken in zip(dimensions, buffer.actions.reshape(48, -1).astype(int).T, strict=True):
        assert flags[np.arange(48), taken].all()
    logged = model.logger.name_to_value
    assert logged["train/approx_kl"] == pytest.approx(0, abs=1e-7)
    evenly = sum(np.log(flags.sum(1)) for flags in dimensions).mean()
    assert -logged["train/entropy_loss"] == pytest.approx(evenly, abs=0.01)
    assert vecmask.evaluate(model, venv, 10, deterministic=False).illegal_actions == 0


@pytest.mark.slow
def test_the_policy_runs_whole_sequences_and_pickles_as_the_stock_class():
    model = MaskableRecurrentPPO("MlpLstmPolicy", toys.Doors(), **SMALL | {"batch_size": 24})
    copied, lengths = pickle.loads(pickle.dumps(model.policy)), []
    assert type(copied) is model.policy_class is RecurrentPPO.policy_aliases["MlpLstmPolicy"]
    torch.testing.assert_close(copied.state_dict(), model.policy.state_dict())
    model.policy.lstm_actor.register_forward_pre_hook(lambda _, args: lengths.append(len(args[0])))
    model.learn(24)
    assert len(lengths) == SMALL["n_epochs"]
    assert min(lengths) > 1


@pytest.mark.slow
def test_it_solves_a_memory_task_that_ppo_mask_cannot(any_seed):
    settings = {
        "n_steps": 32,
        "batch_size": 128,
        "n_epochs": 4,
        "learning_rate": 1e-2,
        "seed": any_seed,
        "ent_coef": 0.01,
    }
    venv = MaskedDummyVecEnv([partial(Corridor, 2, 3)] * 8)
    net = {"lstm_hidden_size": 16, "net_arch": []}
    recurrent = MaskableRecurrentPPO("MlpLstmPolicy", venv, policy_kwargs=net, **settings).learn(8000)
    assert vecmask.evaluate(recurrent, venv, 200).mean_reward == 1
    assert (
        vecmask.evaluate(
            vecmask.MaskablePPO("MlpPolicy", venv, **settings).learn(8000), venv, 200
        ).mean_reward
        < 0.4
    )


class SeesChoices(gym.ObservationWrapper):
    def __init__(self, in_a_dict=False):
        super().__init__(toys.Doors(strict=False))
        choices = spaces.MultiDiscrete([3, 4])
        self.observation_space = spaces.Dict(choices=choices) if in_a_dict else choices
        self.observation_space.seed(0)
        self.seen = self.observation_space.sample()

    def observation(self, obs):
        return self.seen


def test_an_lstm_takes_a_multi_discrete_observation():
    model = MaskableRecurrentPPO("MlpLstmPolicy", SeesChoices(), **SMALL).learn(24)
    assert model.policy.lstm_actor.input_size == 3 + 4
    assert MaskableRecurrentPPO("MlpLstmPolicy", toys.Doors()).policy_kwargs == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "in_a_dict"), [("ppo_lstm", False), ("ppo_lstm", True), ("ppo_lstm_mask", True)]
)
def test_a_run_with_such_an_observation_trains_and_loads(algo, in_a_dict, tmp_path):
    job = f"--algo {algo} --env {__name__}:SeesChoices --env-kwargs in_a_dict:{in_a_dict} --eval-freq -1"
    folder = finish(job, "-n 8 -params n_envs:1 n_steps:8 batch_size:8 n_epochs:1 -f", tmp_path)
    assert vecmask.load(folder.path).model.policy.lstm_actor.input_size == 3 + 4
