"""A PettingZoo parallel env as one Gymnasium env, whose step fits a backend's buffers."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from vecmask import nested
from vecmask.envs.episode_log import EpisodeLog
from vecmask.envs.pettingzoo.adapter import PettingZooToGym
from vecmask.envs.pettingzoo.spaces import Spaces
from vecmask.masks.faults import DeadEnd
from vecmask.masks.layout import ARRAY_SPACES, MaskLayout, is_maskable
from vecmask.masks.options import MaskOptions
from vecmask.nested import Obs

REWARD, TERMINATED, TRUNCATED, PRESENT = range(4)
"""The rows of the packed observation's "status", which has a column for each agent."""


class Packing:
    """Where each agent's values are in the packed observation and action. Both ends work it out alike."""

    def __init__(self, observation_spaces: Spaces, action_spaces: Spaces) -> None:
        self.observation_spaces, self.action_spaces = observation_spaces, action_spaces
        self.agents = list(action_spaces)
        self.leaves = {
            agent: [
                (f"{agent}, agent {index}" + "".join(f", {key!r}" for key in path), path, part)
                for path, part in nested.leaves(space)
            ]
            for index, (agent, space) in enumerate(observation_spaces.items())
        }
        maskable = {a: space for a, space in action_spaces.items() if is_maskable(space)}
        self.mask_columns = _spans({agent: MaskLayout(space).width for agent, space in maskable.items()})
        self.action_columns = _spans({a: math.prod(space.shape or ()) for a, space in action_spaces.items()})
        self.packs_actions = all(isinstance(space, ARRAY_SPACES) for space in action_spaces.values())

    def observation_of(self, agent: Any, packed: dict[str, Any]) -> Obs:
        keys = iter(self.leaves[agent])
        return nested.map_leaves(lambda _: packed[next(keys)[0]], self.observation_spaces[agent])

    def masks_of(self, packed: dict[str, Any]) -> dict[Any, np.ndarray]:
        """By agent, for a batch of packed observations."""
        return {agent: packed["masks"][:, span] for agent, span in self.mask_columns.items()}


def _spans(widths: dict[Any, int]) -> dict[Any, slice]:
    ends = accumulate(widths.values())
    return {agent: slice(end - width, end) for (agent, width), end in zip(widths.items(), ends, strict=True)}


def _total(columns: dict[Any, slice]) -> int:
    return max((span.stop for span in columns.values()), default=1)


class ParallelToGym(PettingZooToGym):
    """Its episode ends when the last agent is done. An absent agent's observation is all zeros.

    Its info has the agents' own under "agents", and the truncated agents' masks under "final_masks".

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
        game = make()
        if hasattr(game, "agent_iter") or isinstance(game, gym.Env):
            raise TypeError(f"{type(game).__name__} is not a PettingZoo parallel env")
        if type(game).__name__ == "aec_to_parallel_wrapper":
            # Its step works out each agent's observation twice, and throws the first away.
            game.aec_env.last = partial(game.aec_env.last, observe=False)
        super().__init__(game, masks)
        packing = self._packing = Packing(*self.agent_spaces)
        self._columns = {agent: column for column, agent in enumerate(packing.agents)}
        self._action_forms = {
            agent: (packing.action_columns[agent], np.dtype(space.dtype).type, space.shape)
            for agent, space in packing.action_spaces.items()
        }
        self._may_have_masks = set(packing.mask_columns if masks.origin != "none" else ())
        parts = {key: part for leaves in packing.leaves.values() for key, _, part in leaves}
        self._blank = {
            key: np.zeros(part.shape or (), part.dtype) if isinstance(part, ARRAY_SPACES) else part.sample()
            for key, part in parts.items()
        }
        self._blank["masks"] = np.ones(_total(packing.mask_columns), dtype=bool)
        parts["masks"] = spaces.Box(0, 1, self._blank["masks"].shape, bool)
        parts["status"] = spaces.Box(-np.inf, np.inf, (4, len(packing.agents)), np.float64)
        self.observation_space = spaces.Dict(parts)
        packed = spaces.Box(-np.inf, np.inf, (_total(packing.action_columns),), np.float64)
        self.action_space = packed if packing.packs_actions else spaces.Space()
        names = ["team", *(f"r/{agent}" for agent in packing.agents)]
        self.episode_log = EpisodeLog(monitor_file, self.metadata.get("name"), names) if monitor else None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "game":
            raise AttributeError(name)
        return getattr(self.game if hasattr(self.game, name) else self.game.unwrapped, name)

    def present_observations(self) -> Iterator[tuple[Any, Obs, spaces.Space]]:
        """Each agent that is to act, with its observation as the env gave it, and its space."""
        for agent in self._present:
            yield agent, self._packing.observation_of(agent, self._packed), self.agent_spaces[0][agent]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        observations, infos = self.game.reset(seed=seed, **{"options": options} if options else {})
        self._present, self._length = list(self.game.agents), 0
        self._returns: dict[Any, float] = {}
        if not self._present:
            raise ValueError("reset() left the env with no agents")
        return self._pack(observations, infos, [[0] * len(self._columns)] * 3)

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        acted, before = self._present, self._packed
        observations, rewards, terminations, truncations, infos = self.game.step(self._unpack(action))
        alive, columns = self.game.agents, self._columns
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
            while self._present:
                status[TERMINATED][columns[self._present.pop()]] = 1
            packed, info = self._pack(observations, infos, status)
        for agent in acted:
            if agent not in observations:  # It left without a final observation. Its last one stands in.
                packed.update((key, before[key]) for key, _, _ in self._packing.leaves[agent])
            if truncations.get(agent):
                mask = self._final_mask(agent, observations.get(agent), infos.get(agent, {}))
                info.setdefault("final_masks", {})[agent] = mask
        if not self._present and self.episode_log is not None:
            team = sum(self._returns.values())
            by_agent = {"team": team} | {f"r/{agent}": self._returns.get(agent) for agent in columns}
            info["episode"] = self.episode_log.record(team / len(self._returns), self._length, by_agent)
        return packed, 0.0, not self._present, False, info

    def _final_mask(self, agent: Any, obs: Obs, info: Any) -> np.ndarray | None:
        if agent in self._may_have_masks:
            return self._reader(agent).read_final(obs, info)
        columns = self._packing.mask_columns.get(agent)
        return self._blank["masks"][columns] if columns and self._may_have_masks else None

    def _unpack(self, action: Any) -> dict[Any, Any]:
        if not self._packing.packs_actions:
            return {agent: action[agent] for agent in self._present}
        actions = {}
        for agent in self._present:
            span, dtype, shape = self._action_forms[agent]
            actions[agent] = action[span].astype(dtype).reshape(shape) if shape else dtype(action[span.start])
        return actions

    def _pack(self, observations: Any, infos: Any, status: list[list[Any]]) -> tuple[Obs, dict[str, Any]]:
        packing, present = self._packing, [agent in self._present for agent in self._columns]
        packed = self._packed = self._blank | {"status": np.array([*status, present], np.float64)}
        for agent, obs in observations.items():
            for key, path, _ in packing.leaves.get(agent, ()):
                packed[key] = nested.at(obs, path) if path else obs
        if self._may_have_masks:
            masks = packed["masks"] = packed["masks"].copy()
            for agent in filter(self._may_have_masks.__contains__, self._present):
                if (flags := self._mask_of(agent, observations[agent], infos.get(agent, {}))) is None:
                    self._may_have_masks.remove(agent)
                else:
                    masks[packing.mask_columns[agent]] = flags
        by_agent = {agent: info for agent, info in infos.items() if agent in self._columns and info}
        return packed, {"agents": by_agent} if by_agent else {}

    def close(self) -> None:
        if self.episode_log is not None:
            self.episode_log.close()
        super().close()
