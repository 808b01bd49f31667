"""A PettingZoo parallel env as one Gymnasium env, whose step fits a backend's buffers."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from vecmask import nested
from vecmask.envs.agents import PettingZooToGym
from vecmask.envs.lineup import Lineup
from vecmask.envs.monitor import EpisodeLog
from vecmask.envs.roster import SpacesByAgent, side_by_side
from vecmask.masks.faults import DeadEnd
from vecmask.masks.layout import ARRAY_SPACES, MaskLayout, is_maskable
from vecmask.masks.options import MaskOptions
from vecmask.nested import Obs

REWARD, TERMINATED, TRUNCATED, PRESENT = range(4)
"""The rows of the packed observation's "status", which has a column for each agent."""


class Packing:
    """Where each agent's values are in the packed observation and action. Both ends work it out alike."""

    def __init__(self, observation_spaces: SpacesByAgent, action_spaces: SpacesByAgent) -> None:
        self.observation_spaces = observation_spaces
        self.action_spaces = action_spaces
        self.agents = list(action_spaces)
        self.leaves: dict[Any, list[tuple[str, nested.Path, spaces.Space]]] = {}
        """For each array of an agent's observation: its key in the packed one, its path, and its space."""
        for index, (agent, space) in enumerate(observation_spaces.items()):
            self.leaves[agent] = []
            for path, leaf in nested.leaves(space):
                key = ", ".join([f"{agent}", f"agent {index}", *map(repr, path)])
                self.leaves[agent].append((key, path, leaf))
        mask_widths = {}
        action_widths = {}
        for agent, space in action_spaces.items():
            action_widths[agent] = math.prod(space.shape or ())
            if is_maskable(space):
                mask_widths[agent] = MaskLayout(space).width
        self.mask_columns = side_by_side(mask_widths)
        self.action_columns = side_by_side(action_widths)
        self.packs_actions = all(isinstance(space, ARRAY_SPACES) for space in action_spaces.values())

    def observation_of(self, agent: Any, packed: dict[str, Any]) -> Obs:
        """Return an agent's part of a packed observation, or of a batch of them."""
        leaves = iter(self.leaves[agent])
        return nested.map_leaves(lambda _: packed[next(leaves)[0]], self.observation_spaces[agent])

    def masks_of(self, packed: dict[str, Any]) -> dict[Any, np.ndarray]:
        """Return each agent's masks from a batch of packed observations."""
        return {agent: packed["masks"][:, columns] for agent, columns in self.mask_columns.items()}


def _total_width(columns: dict[Any, slice]) -> int:
    return max((span.stop for span in columns.values()), default=1)


class ParallelToGym(PettingZooToGym):
    """All the agents that learn in one env, whose episode ends when the last of them is done.

    Fixed players move the other teams inside its steps. The first agent's last info has each team's return.
    An absent agent's observation is all zeros. The info has the agents' own under "agents", and the truncated
    agents' masks under "final_masks".

    :param monitor: put the episode's statistics in its last info. `r` is the mean return of the agents that
        took part, and `team` their sum.
    """

    def __init__(
        self,
        make: Callable[[], Any],
        masks: MaskOptions,
        monitor: bool = False,
        monitor_file: Path | None = None,
        lineup: Lineup | None = None,
    ) -> None:
        game = make()
        if hasattr(game, "agent_iter") or isinstance(game, gym.Env):
            raise TypeError(f"{type(game).__name__} is not a PettingZoo parallel env")
        if type(game).__name__ == "aec_to_parallel_wrapper":
            # Its step works out each agent's observation twice, and throws the first away.
            game.aec_env.last = partial(game.aec_env.last, observe=False)
        super().__init__(game, masks, lineup or Lineup())
        packing = self._packing = Packing(*self.agent_spaces)
        self._columns = {agent: column for column, agent in enumerate(packing.agents)}
        self._action_forms = {
            agent: (packing.action_columns[agent], np.dtype(space.dtype).type, space.shape)
            for agent, space in packing.action_spaces.items()
        }
        self._may_have_masks = set()
        if masks.origin != "none":
            self._may_have_masks = set(packing.mask_columns)
        self._lay_out_spaces()
        self.episode_log: EpisodeLog | None = None
        if monitor:
            columns = ["team", *(f"r/{agent}" for agent in packing.agents)]
            self.episode_log = EpisodeLog(monitor_file, self.metadata.get("name"), columns)

    def _lay_out_spaces(self) -> None:
        """Set the packed spaces, and the packed observation of a step in which no agent is present."""
        packing = self._packing
        parts = {key: space for leaves in packing.leaves.values() for key, _, space in leaves}
        self._blank: dict[str, Any] = {}
        for key, space in parts.items():
            if isinstance(space, ARRAY_SPACES):
                self._blank[key] = np.zeros(space.shape or (), space.dtype)
            else:
                self._blank[key] = space.sample()
        self._blank["masks"] = np.ones(_total_width(packing.mask_columns), dtype=bool)
        parts["masks"] = spaces.Box(0, 1, self._blank["masks"].shape, bool)
        parts["status"] = spaces.Box(-np.inf, np.inf, (4, len(packing.agents)), np.float64)
        self.observation_space = spaces.Dict(parts)
        if packing.packs_actions:
            shape = (_total_width(packing.action_columns),)
            self.action_space = spaces.Box(-np.inf, np.inf, shape, np.float64)
        else:
            self.action_space = spaces.Space()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "game":
            raise AttributeError(name)
        if hasattr(self.game, name):
            return getattr(self.game, name)
        return getattr(self.game.unwrapped, name)

    def set_game_attr(self, name: str, value: Any) -> None:
        setattr(self.game.unwrapped, name, value)

    def present_observations(self) -> Iterator[tuple[Any, Obs, spaces.Space]]:
        """Yield each agent that is to act, with its observation as the env gave it, and its space."""
        for agent in self._present:
            yield agent, self._packing.observation_of(agent, self._packed), self.agent_spaces[0][agent]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        if seed is not None:
            self._opposition.seed(seed)
        self._ours = {agent for agent in self._columns if self._is_ours(agent)}
        self._opposition.draw(agent for agent in self._action_spaces if agent not in self._ours)
        if self._scored_team is None:
            self._ours -= self._opposition.draw_stand_ins(
                {team: self.members[team] for team in self.lineup.learning_teams}
            )
        observations, infos = self._reset_game(seed, options)
        self._seen = observations, infos
        while self.game.agents and self._ours.isdisjoint(self.game.agents):  # Ours join later.
            observations, *_, infos = self._step_game({})
        self._present = [agent for agent in self.game.agents if agent in self._ours]
        self._length = 0
        self._returns: dict[Any, float] = {}
        if not self._present:
            raise ValueError("reset() left the env with no agents")
        zeros = [0] * len(self._columns)
        return self._pack(observations, infos, [zeros, zeros, zeros])

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        acted = self._present
        before = self._packed
        columns = self._columns
        observations, rewards, terminations, truncations, infos = self._step_game(self._unpack(action))
        alive = [agent for agent in self.game.agents if agent in self._ours]
        status = [[row.get(agent, 0) for agent in columns] for row in (rewards, terminations, truncations)]
        self._present = [agent for agent in alive if not (terminations.get(agent) or truncations.get(agent))]
        self._length += 1
        for agent in acted:
            self._returns[agent] = self._returns.get(agent, 0.0) + float(rewards.get(agent, 0))
            if agent not in alive and not truncations.get(agent):
                status[TERMINATED][columns[agent]] = 1
        try:
            packed, info = self._pack(observations, infos, status)
        except DeadEnd:
            for agent in self._present:
                status[TERMINATED][columns[agent]] = 1
            self._present = []
            packed, info = self._pack(observations, infos, status)
        for agent in acted:
            if agent not in observations:  # It left without a final observation. Its last one stands in.
                for key, _, _ in self._packing.leaves[agent]:
                    packed[key] = before[key]
            if truncations.get(agent):
                mask = self._final_mask(agent, observations.get(agent), infos.get(agent, {}))
                info.setdefault("final_masks", {})[agent] = mask
        is_over = not self._present
        if is_over:
            self._add_returns(info)
        return packed, 0.0, is_over, False, info

    def _add_returns(self, last_info: dict[str, Any]) -> None:
        """Put the teams' returns and the monitor's statistics in an episode's last info."""
        agents = self._packing.agents
        if self.members:
            infos = last_info.setdefault("agents", {})
            infos[agents[0]] = {**infos.get(agents[0], {}), **self._returns_by_team(self._returns)}
        if self.episode_log is not None:
            total = sum(self._returns.values())
            columns = {"team": total} | {f"r/{agent}": self._returns.get(agent) for agent in agents}
            last_info["episode"] = self.episode_log.record(total / len(self._returns), self._length, columns)

    def _step_game(self, actions: dict[Any, Any]) -> Any:
        """Step the game with our agents' actions, and the fixed players' moves."""
        observations, infos = self._seen
        for agent in self._opposition.drawn:
            if agent in self.game.agents:
                obs = observations[agent]
                mask = None
                if agent in self._with_choices:
                    mask = self._mask_of(agent, obs, infos.get(agent, {}))
                actions[agent] = self._opposition.move(agent, obs, mask, self.game)
        result = self.game.step(actions)
        self._seen = result[0], result[-1]
        return result

    def _final_mask(self, agent: Any, obs: Obs, info: Any) -> np.ndarray | None:
        if agent in self._may_have_masks:
            return self._reader(agent).read_final(obs, info)
        if self._may_have_masks and agent in self._packing.mask_columns:
            return self._blank["masks"][self._packing.mask_columns[agent]]
        return None

    def _unpack(self, action: Any) -> dict[Any, Any]:
        """Return the action of each agent that is present."""
        if not self._packing.packs_actions:
            return {agent: action[agent] for agent in self._present}
        actions = {}
        for agent in self._present:
            columns, dtype, shape = self._action_forms[agent]
            if shape:
                actions[agent] = action[columns].astype(dtype).reshape(shape)
            else:
                actions[agent] = dtype(action[columns.start])
        return actions

    def _pack(self, observations: Any, infos: Any, status: list[list[Any]]) -> tuple[Obs, dict[str, Any]]:
        """Return the packed observation and info. `status` has the rows before PRESENT."""
        present = [agent in self._present for agent in self._columns]
        packed = self._packed = self._blank | {"status": np.array([*status, present], np.float64)}
        for agent, obs in observations.items():
            for key, path, _ in self._packing.leaves.get(agent, ()):
                packed[key] = nested.at(obs, path) if path else obs
        if self._may_have_masks:
            packed["masks"] = self._packed_masks(observations, infos)
        by_agent = {agent: info for agent, info in infos.items() if agent in self._columns and info}
        if by_agent:
            return packed, {"agents": by_agent}
        return packed, {}

    def _packed_masks(self, observations: Any, infos: Any) -> np.ndarray:
        masks = self._blank["masks"].copy()
        for agent in self._present:
            if agent not in self._may_have_masks:
                continue
            flags = self._mask_of(agent, observations[agent], infos.get(agent, {}))
            if flags is None:
                self._may_have_masks.remove(agent)
            else:
                masks[self._packing.mask_columns[agent]] = flags
        return masks

    def close(self) -> None:
        if self.episode_log is not None:
            self.episode_log.close()
        super().close()
