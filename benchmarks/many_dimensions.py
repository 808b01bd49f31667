"""Masked against unmasked PPO on the torch path, with actions of many dimensions, in turns in one process.

python -m benchmarks.many_dimensions [--seconds 2]
"""

import argparse
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import vecmask
from benchmarks.report import print_table, side_by_side, take_turns
from vecmask.masks.layout import MaskLayout

CASES = {
    "MultiBinary(300)": spaces.MultiBinary(300),
    "MultiDiscrete, 100 of size 5": spaces.MultiDiscrete([5] * 100),
    "MultiDiscrete, 100 of sizes 2 to 21": spaces.MultiDiscrete(2 + np.arange(100) % 20),
    "MultiDiscrete, one of size 1,000 and 100 of 2": spaces.MultiDiscrete([1000] + [2] * 100),
    "MultiDiscrete([1000, 500])": spaces.MultiDiscrete([1000, 500]),
}
N_ENVS, N_STEPS = 2, 32


class Wide(gym.Env):
    """It costs next to nothing, and about a third of its choices are illegal."""

    observation_space = spaces.Box(0, 1, (3,))

    def __init__(self, action_space):
        self.action_space = action_space
        self.mask = np.arange(MaskLayout(action_space).width) % 3 != 1

    def action_masks(self):
        return self.mask

    def reset(self, *, seed=None, options=None):
        return np.zeros(3, np.float32), {}

    def step(self, action):
        return np.zeros(3, np.float32), 1.0, True, False, {}


def phases(cls, action_space):
    """For each phase, a function that runs it once and the steps that it covers."""
    source = "auto" if cls.takes_masks else "none"
    venv = vecmask.MaskedDummyVecEnv([partial(Wide, action_space)] * N_ENVS, action_mask=source)
    net = {"activation_fn": torch.nn.Softplus}  # Keeps it off the fused path.
    model = cls("MlpPolicy", venv, n_steps=N_STEPS, n_epochs=1, policy_kwargs=net, device="cpu")
    callback, rows = model._setup_learn(1)[1], N_ENVS * N_STEPS
    masks = {"action_masks": venv.action_masks()} if cls.takes_masks else {}
    return {
        "rollout": (partial(model.collect_rollouts, venv, callback, model.rollout_buffer, N_STEPS), rows),
        "update": (model.train, rows),
        "predict": (partial(model.predict, venv.reset(), **masks), N_ENVS),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2)
    seconds, rows = parser.parse_args().seconds, []
    torch.set_num_threads(1)
    for case, space in CASES.items():
        masked, unmasked = phases(vecmask.MaskablePPO, space), phases(vecmask.PPO, space)
        for phase, (run, steps) in masked.items():
            speeds = take_turns({"ppo_mask": run, "ppo": unmasked[phase][0]}, seconds)
            rows.append(
                {"actions": case, "steps/s in": phase} | side_by_side(speeds, steps, "ppo_mask", "ppo")
            )
    print_table(rows)


if __name__ == "__main__":
    main()
