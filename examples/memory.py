"""A masked task that needs memory, and three ways to train on it: python -m examples.memory

A sign shows one of four doors. After a corridor of 3 to 8 steps, that door pays 1. Without memory an agent
earns 0.25. A frame stack helps only as far back as it reaches.
"""

import json
import subprocess
import sys
import tempfile

import gymnasium as gym
import numpy as np

DOORS, WALK = 4, 4


class Corridor(gym.Env):
    def __init__(self, shortest=3, longest=8):
        self.lengths = shortest, longest + 1
        self.action_space = gym.spaces.Discrete(DOORS + 1)
        self.observation_space = gym.spaces.Box(0, 1, (DOORS + 1,))

    def action_masks(self):
        """Walk in the corridor, and pick a door at its end."""
        return (np.arange(DOORS + 1) == WALK) == (self.left > 0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.door, self.left = self.np_random.integers(DOORS), self.np_random.integers(*self.lengths)
        return np.eye(DOORS + 1, dtype=np.float32)[self.door], {}

    def step(self, action):
        assert self.action_masks()[action]
        self.left -= 1
        at_the_doors = np.eye(DOORS + 1, dtype=np.float32)[WALK] * (self.left == 0)
        return at_the_doors, float(action == self.door), bool(action != WALK), False, {}


def score(algo, *settings):
    with tempfile.TemporaryDirectory() as logs:
        job = ["--algo", algo, "--env", "examples.memory:Corridor", "-f", logs, "--verbose", "0"]
        train = [
            "train",
            *job,
            "-n",
            "40000",
            "--seed",
            "0",
            "-params",
            "n_steps:64",
            "learning_rate:3e-3",
            *settings,
        ]
        subprocess.run([sys.executable, "-m", "vecmask", *train], check=True)
        enjoy = ["enjoy", *job, "--no-render", "--n-episodes", "200", "--json"]
        return json.loads(subprocess.check_output([sys.executable, "-m", "vecmask", *enjoy]))["mean_reward"]


if __name__ == "__main__":
    for way in ("ppo_mask", "ppo_mask frame_stack:6", "ppo_lstm_mask"):
        print(f"{way:<24} {score(*way.split()):.2f}", flush=True)
