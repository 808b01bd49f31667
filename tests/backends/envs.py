"""Any Gymnasium env as a vector env and as a PettingZoo env, so that one case can be put to every backend."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

from tests import toys


class Quirky(toys.Doors):
    """Doors with the mask in `info`, and one way to be difficult."""

    def __init__(self, quirk="", **kwargs):
        super().__init__("info", "action_mask", **{"truncate": True, "length": 3} | kwargs)
        self.quirk = quirk
        if quirk.startswith("two doors"):
            self.action_space = spaces.Discrete(2)

    def _observe(self):
        obs, info = super()._observe()
        if self.quirk == "conflict":
            info["legal_action_mask"] = ~self.open
        if self.quirk.startswith("two doors"):
            # [0, 1] is "both doors" as a list, and "door 1" as flags. [1] can only be a list.
            shows = self.steps == 2 and self.quirk == "two doors"
            self.open[:2] = [not shows, True]
            info = {"valid_actions": [1] if shows else [0, 1]}
        if self.steps == 2 and self.quirk in ("short", "empty"):
            info["action_mask"] = self.open[:4] if self.quirk == "short" else self.open & False
        if self.quirk == "second source":
            self.action_mask = ~self.open
        if self.steps == 2 and self.quirk == "nan":
            obs[0] = float("nan")
        if self.steps == 2 and self.quirk == "raise":
            raise RuntimeError("the simulator broke")
        return obs, info


def vectorised(num_envs, mode="SameStep", **kwargs):
    return gym.vector.SyncVectorEnv([partial(Quirky, **kwargs)] * num_envs, autoreset_mode=mode)


class Pair(ParallelEnv):
    """Two agents, each with an env of its own."""

    def __init__(self, **kwargs):
        self.metadata, self.render_mode, self.possible_agents = {"name": "pair"}, None, ["a", "b"]
        self.envs = {agent: Quirky(**kwargs) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def _by_agent(self, results):
        return tuple(dict(zip(self.envs, column, strict=True)) for column in zip(*results, strict=True))

    def reset(self, seed=None, options=None):
        self.agents = list(self.envs)
        return self._by_agent(
            env.reset(seed=seed and 2 * seed + i) for i, env in enumerate(self.envs.values())
        )

    def step(self, actions):
        result = self._by_agent(env.step(actions[agent]) for agent, env in self.envs.items())
        self.agents = [agent for agent in self.agents if not (result[2][agent] or result[3][agent])]
        return result


def in_turns(**kwargs):
    return parallel_to_aec(Pair(**kwargs))


class TakingTurns:
    """A rollout actor whose choice among the legal actions depends on the step, the slot and the episode."""

    def begin(self, slots, envs):
        self.slots, self.episodes = np.array(slots), np.zeros(len(slots), int)

    def act(self, step, obs, masks, starts):
        self.episodes += 0 if starts is None else starts
        turns = (step + self.slots + self.episodes) % masks.sum(1)
        actions = (masks.cumsum(1) > turns[:, None]).argmax(1)
        return actions, actions.copy()


def steps_in_workers(backend, n_steps, keeps_infos=True):
    """Yield the actions and the batch of each step that the workers take with `TakingTurns`."""
    with closing(backend.rollouts(TakingTurns(), n_steps, keeps_infos)) as rollouts:
        for rollout in rollouts:
            yield from rollout.steps()
