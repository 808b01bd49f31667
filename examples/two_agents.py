"""Collect K trajectories for each of two agents: python -m examples.two_agents"""

from collections import defaultdict

import numpy as np
from mpe2 import simple_speaker_listener_v4

import vecmask

K, STEPS = 4, 25

if __name__ == "__main__":
    venv = vecmask.MultiAgentVecEnv([simple_speaker_listener_v4.parallel_env] * K)
    observations, _ = venv.reset(seed=0)
    seen, earned = defaultdict(list), defaultdict(list)
    for _ in range(STEPS):
        # Your policies go here. This picks one of each agent's legal actions at random.
        actions = {
            agent: (masks * np.random.random(masks.shape)).argmax(1)
            for agent, masks in venv.action_masks().items()
        }
        following, rewards, terminations, truncations, infos = venv.step(actions)
        for agent in venv.possible_agents:
            seen[agent].append(observations[agent])
            earned[agent].append(rewards[agent])
        observations = following
    venv.close()
    for agent in venv.possible_agents:
        print(
            f"{agent}: observations {np.stack(seen[agent], 1).shape}, rewards "
            f"{np.stack(earned[agent], 1).shape}"
        )
