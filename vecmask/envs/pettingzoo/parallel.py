"""A PettingZoo parallel env as one Gymnasium env, whose step fits the shared buffers."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from vecmask.envs.episode_log import EpisodeLog
from vecmask.envs.pettingzoo.masks import AgentMasks
from vecmask.envs.pettingzoo.spaces import Spaces, spaces_of
from vecmask.masks.layout import MASKABLE_SPACES, MaskLayout
from vecmask.masks.options import MaskOptions
from vecmask.masks.reader import EmptyMask

REWARD, TERMINATED, TRUNCATED, PRESENT = range(4)
"""The rows of the observation's "status", which has a column for each agent."""

_ARRAYS = (spaces.Box, *MASKABLE_SPACES)


def _leaves(
    space: spaces.Space, path: tuple[Any, ...] = ()
) -> Iterator[tuple[tuple[Any, ...], spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from _leaves(part, (*path, key))
    else:
        yield path, space


class Packing:
    """Where each agent's values are in the team's observation and action. Both ends work it out alike."""

    def __init__(self, observation_spaces: Spaces, action_spaces: Spaces) -> None:
        self.observation_spaces, self.action_spaces = observation_spaces, action_spaces
        self.agents = list(action_spaces)
        self.leaves = {
            agent: [(f"{index}{list(path)}", path, part) for path, part in _leaves(observation_spaces[agent])]
            for index, agent in enumerate(self.agents)
        }
        self.mask_columns = _spans(
            {
                agent: MaskLayout(space).width
                for agent, space in action_spaces.items()
                if isinstance(space, MASKABLE_SPACES)
            }
        )
        self.packs_actions = all(isinstance(space, _ARRAYS) for space in action_spaces.values())
        self.action_columns = _spans(
            {agent: math.prod(space.shape or ()) for agent, space in action_spaces.items()}
        )

    def observation_of(self, agent: Any, packed: dict[str, Any]) -> Any:
        leaves = self.leaves[agent]
        if leaves and not leaves[0][1]:
            return packed[leaves[0][0]]
        values = (packed[key] for key, _, _ in leaves)

        def build(space: spaces.Space) -> Any:
            if isinstance(space, spaces.Dict):
                return {key: build(part) for key, part in space.spaces.items()}
            return tuple(map(build, space.spaces)) if isinstance(space, spaces.Tuple) else next(values)

        return build(self.observation_spaces[agent])


def _spans(widths: dict[Any, int]) -> dict[Any, slice]:
    ends = np.cumsum(list(widths.values())).tolist()
    return {agent: slice(end - width, end) for (agent, width), end in zip(widths.items(), ends, strict=True)}


def _total(columns: dict[Any, slice]) -> int:
    return max((span.stop for span in columns.values()), default=1)


class ParallelToGym(gym.Env):
    """Its episode ends when the last agent is done. An absent agent's observation is all zeros.

    :param monitor: put the episode's statistics in its last info. `r` is the mean return of the agents that
        took part, and `team` their sum.
    """

    def __init__(
        self,
        make: Callable[[], Any],
        masks: MaskOptions,
        monitor: bool = False,
        monitor_file: Path | None = None,
    ) -> None:
        self.game = make()
        if hasattr(self.game, "agent_iter") or isinstance(self.game, gym.Env):
            raise TypeError(f"{type(self.game).__name__} is not a PettingZoo parallel env")
        self.agent_spaces = spaces_of(self.game)
        packing = self._packing = Packing(*self.agent_spaces)
        self._columns = {agent: column for column, agent in enumerate(packing.agents)}
        self._action_forms = {
            agent: (packing.action_columns[agent], np.dtype(space.dtype).type, space.shape)
            for agent, space in packing.action_spaces.items()
        }
        self._masks = None if masks.kind == "none" else AgentMasks(self.game, masks)
        parts = {key: part for leaves in packing.leaves.values() for key, _, part in leaves}
        self._blank = {
            key: np.zeros(part.shape or (), part.dtype) if isinstance(part, _ARRAYS) else part.sample()
            for key, part in parts.items()
        }
        self._blank["masks"] = np.ones(_total(packing.mask_columns), dtype=bool)
        parts["masks"] = spaces.Box(0, 1, self._blank["masks"].shape, bool)
        parts["status"] = spaces.Box(-np.inf, np.inf, (4, len(packing.agents)), np.float64)
        self.observation_space = spaces.Dict(parts)
        packed = spaces.Box(-np.inf, np.inf, (_total(packing.action_columns),), np.float64)
        self.action_space = packed if packing.packs_actions else spaces.Space()
        self.render_mode, self.metadata = getattr(self.game, "render_mode", None), dict(self.game.metadata)
        names = ["team", *(f"r/{agent}" for agent in packing.agents)]
        self._log = EpisodeLog(monitor_file, self.metadata.get("name"), names) if monitor else None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "game":
            raise AttributeError(name)
        return getattr(self.game if hasattr(self.game, name) else self.game.unwrapped, name)

    @property
    def mask_label(self) -> str:
        return self._masks.label if self._masks else "none"

    def set_on_game(self, name: str, value: Any) -> None:
        setattr(self.game.unwrapped, name, value)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        observations, infos = self.game.reset(seed=seed, **{"options": options} if options else {})
        self._present = list(self.game.agents)
        self._returns: dict[Any, float] = {}
        self._length = 0
        return self._pack(observations, infos, [[0] * len(self._columns)] * 3)

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        acted, before = self._present, self._packed
        observations, rewards, terminations, truncations, infos = self.game.step(self._unpack(action))
        alive, columns = self.game.agents, self._columns
        status = [
            [values.get(agent, 0) for agent in columns] for values in (rewards, terminations, truncations)
        ]
        self._present = [agent for agent in alive if not (terminations.get(agent) or truncations.get(agent))]
        self._length += 1
        for agent in acted:
            self._returns[agent] = self._returns.get(agent, 0.0) + float(rewards.get(agent, 0))
            if agent not in alive and not truncations.get(agent):
                status[TERMINATED][columns[agent]] = 1
        try:
            packed, info = self._pack(observations, infos, status)
        except EmptyMask:
            while self._present:
                status[TERMINATED][columns[self._present.pop()]] = 1
            packed, info = self._pack(observations, infos, status)
        for agent in acted:
            if agent not in observations:  # It left without a final observation. Its last one stands in.
                packed.update((key, before[key]) for key, _, _ in self._packing.leaves[agent])
            if self._masks is not None and truncations.get(agent):
                self._add_final_mask(agent, observations.get(agent), info)
        if not self._present and self._log is not None:
            team = sum(self._returns.values())
            by_agent = {f"r/{agent}": self._returns.get(agent) for agent in self._columns}
            info["episode"] = self._log.record(
                team / len(self._returns), self._length, {"team": team} | by_agent
            )
        return packed, 0.0, not self._present, False, info

    def _add_final_mask(self, agent: Any, obs: Any, team_info: dict[str, Any]) -> None:
        info = team_info.setdefault("agents", {}).get(agent, {})
        with suppress(Exception):  # No action follows, so a correct env need not answer.
            flags = self._masks.read(agent, obs, info, as_it_is=True)  # type: ignore[union-attr]
            if flags is None and self.mask_label != "none":
                flags = self._blank["masks"][self._packing.mask_columns[agent]]
            if flags is not None:
                team_info["agents"][agent] = {**info, "terminal_action_mask": flags}

    def _unpack(self, action: Any) -> dict[Any, Any]:
        if not self._packing.packs_actions:
            return {agent: action[agent] for agent in self._present}
        actions = {}
        for agent in self._present:
            columns, dtype, shape = self._action_forms[agent]
            actions[agent] = (
                action[columns].astype(dtype).reshape(shape) if shape else dtype(action[columns.start])
            )
        return actions

    def _pack(
        self, observations: Any, infos: Any, status: list[list[Any]]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        packing = self._packing
        present = [agent in self._present for agent in self._columns]
        packed = self._packed = self._blank | {"status": np.array([*status, present], np.float64)}
        for agent, obs in observations.items():
            for key, path, _ in packing.leaves.get(agent, ()):
                packed[key] = reduce(getitem, path, obs) if path else obs
        if not self._present and not self._length:
            raise ValueError("reset() left the env with no agents")
        if self._masks is not None and not self._masks.are_known_to_be_none:
            masks = packed["masks"] = packed["masks"].copy()
            for agent in self._present:
                if (flags := self._masks.read(agent, observations[agent], infos.get(agent, {}))) is not None:
                    masks[packing.mask_columns[agent]] = flags
        by_agent = {agent: info for agent, info in infos.items() if agent in self._columns and info}
        return packed, {"agents": by_agent} if by_agent else {}

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        if self._log is not None:
            self._log.close()
        self.game.close()
