"""The kernels check no index, so whatever would take them out of their arrays is stopped before them."""

import gymnasium as gym
import pytest
import torch

import vecmask
from tests.helpers import refused, run
from vecmask.errors import OutOfRangeError

THREADS = """
import threading, numpy as np, vecmask
model, actions = vecmask.PPO("MlpPolicy", "CartPole-v1"), []
def play():
    actions.extend(model.predict(np.zeros(4, np.float32))[0] for _ in range(1000))
threads = [threading.Thread(target=play) for _ in range(2)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print(len(actions))
"""


def ppo(width):
    return vecmask.PPO("MlpPolicy", "CartPole-v1", n_steps=64, policy_kwargs={"net_arch": [width, width]})


@pytest.mark.slow
def test_two_threads_can_make_a_processs_first_prediction():
    assert run("-c", [THREADS]).stdout == "2000\n"


def test_an_optimizers_state_of_another_shape_is_refused():
    model = ppo(512)
    model.policy.optimizer.load_state_dict(ppo(4).learn(64).policy.optimizer.state_dict())
    with refused("stale-optimizer"):
        model.learn(64)


def test_layers_that_do_not_fit_together_are_left_to_torch():
    model = ppo(8)
    last = model.policy.mlp_extractor.policy_net[2]
    last.weight.data, last.bias.data = torch.randn(16, 8), torch.zeros(16)
    assert model.learner == ("torch", "the layers' shapes do not fit together")


@pytest.mark.parametrize("action", [-1, 6])
def test_a_stored_action_that_is_out_of_range_is_refused(action):
    model = vecmask.MaskableDQN("MlpPolicy", gym.make("Taxi-v4"), buffer_size=200).learn(120)
    model.replay_buffer.actions[:] = action
    with pytest.raises(OutOfRangeError, match="outside the action space"):
        model.train(1, 32)
