"""A stock PPO and ours, side by side."""

import copy
from functools import partial

import numpy as np
import sb3_contrib
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import Logger

import vecmask
from tests import toys


def twins(observation_space, action_space, masked, path="fused", collect=True, **kwargs):
    """A stock model and ours with the same weights and, if `collect`, the rollout that stock collected."""
    venv = vecmask.MaskedDummyVecEnv([partial(toys.Noise, observation_space, action_space, masked)] * 3)
    classes = (
        (sb3_contrib.MaskablePPO, vecmask.MaskablePPO) if masked else (stable_baselines3.PPO, vecmask.PPO)
    )
    policy = "MultiInputPolicy" if isinstance(observation_space, spaces.Dict) else "MlpPolicy"
    venv.seed(1)
    torch.default_generator.manual_seed(1)  # A model's own `seed` spends milliseconds on absent devices.
    stock, ours = (cls(policy, venv, n_steps=12, **copy.deepcopy(kwargs)) for cls in classes)
    for model in (stock, ours):
        model.set_logger(Logger(None, []))
    if collect:
        stock.collect_rollouts(venv, stock._setup_learn(100)[1], stock.rollout_buffer, 12)
    # Away from the policy that collected it, so that the clipping bites.
    for weights in stock.policy.parameters():
        weights.data += 0.1 * torch.randn_like(weights)
    ours.policy.load_state_dict(stock.policy.state_dict())
    ours.rollout_buffer = copy.deepcopy(stock.rollout_buffer)
    assert ours.learner[0] == path
    return stock, ours


def train_both(stock, ours):
    for model in (stock, ours):
        model._current_progress_remaining = 0.6
        np.random.seed(0)
        model.train()
    return zip(stock.policy.parameters(), ours.policy.parameters(), strict=True)
