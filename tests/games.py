"""Small PettingZoo envs for the tests."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Shifts(ParallelEnv):
    """Each agent works from a first step to a last one, earns 1 a step, and then ends in its own way.

    It sees its own number, so its value is known: a worker that is only cut off would earn for ever.
    Only the action `step % 2` is legal, and an absent agent's action raises too.
    """

    def __init__(self, shifts=((0, 1, "terminated"), (0, 1, "truncated"))):
        self.metadata = {"name": "shifts"}
        self.shifts = {f"worker_{number}": shift for number, shift in enumerate(shifts)}
        self.possible_agents = list(self.shifts)

    def observation_space(self, agent):
        return spaces.Box(0, 9, (len(self.shifts),), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def _observe(self, agents):
        views = {agent: np.eye(len(self.shifts), dtype=np.float32)[int(agent[-1])] for agent in agents}
        return views, {agent: {"action_mask": np.arange(2) == self.steps % 2} for agent in agents}

    def reset(self, seed=None, options=None):
        self.steps = 0
        self.agents = [agent for agent, (first, _, _) in self.shifts.items() if first == 0]
        return self._observe(self.agents)

    def step(self, actions):
        assert actions == dict.fromkeys(self.agents, self.steps % 2)
        self.steps += 1
        seen = [agent for agent, (first, last, _) in self.shifts.items() if first <= self.steps <= last]
        ends = {agent: self.shifts[agent][2] * (self.shifts[agent][1] == self.steps) for agent in seen}
        self.agents = [agent for agent in seen if not ends[agent]]
        observations, infos = self._observe(seen)
        flags = ({agent: ends[agent] == way for agent in seen} for way in ("terminated", "truncated"))
        return observations, {agent: float(agent in actions) for agent in seen}, *flags, infos


def comings_and_goings():
    return Shifts([(0, 2, "terminated"), (0, 5, "truncated"), (3, 6, "terminated")])


class Mixed(ParallelEnv):
    """Its agents have spaces of every kind, and it echoes their actions."""

    def __init__(self):
        self.metadata, self.possible_agents = {}, ["nested", "wordy"]

    def observation_space(self, agent):
        nested = spaces.Dict(
            {"a": spaces.Tuple([spaces.Discrete(4), spaces.Box(0, 1, (2,))]), "b": spaces.MultiBinary(2)}
        )
        return nested if agent == "nested" else spaces.Text(4)

    def action_space(self, agent):
        return spaces.Dict({"to": spaces.Discrete(3)}) if agent == "nested" else spaces.Box(0, 1, (2,))

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {"nested": {"a": (3, np.ones(2)), "b": [0, 1]}, "wordy": "hi"}, {}

    def step(self, actions):
        never = dict.fromkeys(self.agents, False)
        return self.reset()[0], never, never, never, {agent: {"did": did} for agent, did in actions.items()}


class Script(AECEnv):
    """Players move in the order of `turns`. Each move pays the mover 1, and the last costs the others 10."""

    def __init__(self, turns="aab"):
        self.metadata, self.possible_agents, self.turns = {}, ["a", "b"], turns

    def observation_space(self, agent):
        return spaces.Dict({"moves": spaces.Box(0, 9, (1,)), "action_mask": spaces.MultiBinary(3)})

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        is_on_turn = agent == self.agent_selection and self.moves < len(self.turns)
        mask = (np.arange(3) == self.moves % 3) & is_on_turn
        return {"moves": np.array([self.moves], np.float32), "action_mask": mask.astype(np.int8)}

    def reset(self, seed=None, options=None):
        self.agents, self.moves, self.agent_selection = ["a", "b"], 0, self.turns[0]
        self.rewards, self._cumulative_rewards = dict.fromkeys("ab", 0), dict.fromkeys("ab", 0)
        self.terminations, self.truncations = dict.fromkeys("ab", False), dict.fromkeys("ab", False)
        self.infos = {"a": {}, "b": {}}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert action == self.moves % 3
        self.moves += 1
        is_over = self.moves == len(self.turns)
        self._cumulative_rewards[mover] = 0
        self.rewards = {agent: 1 if agent == mover else -10 * is_over for agent in self.agents}
        self.terminations = dict.fromkeys("ab", is_over)
        self.agent_selection = mover if is_over else self.turns[self.moves]
        self._accumulate_rewards()


class Leavers(Shifts):
    """One agent leaves early. Any action is legal, and is its own reward."""

    def __init__(self):
        super().__init__([(0, 2, "terminated"), (0, 9, "terminated")])

    def _observe(self, agents):
        return super()._observe(agents)[0], {agent: {} for agent in agents}

    def step(self, actions):
        obs, rewards, *rest = super().step(dict.fromkeys(actions, self.steps % 2))
        return obs, {agent: float(actions[agent]) for agent in rewards}, *rest
