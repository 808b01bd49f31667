"""What the two adapters share: the PettingZoo env, and its agents' masks."""

import inspect
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from vecmask.envs.mask_sources import from_info, function_of
from vecmask.envs.pettingzoo.spaces import spaces_of, unequal_choices
from vecmask.masks.discovery import Finding, Getter, Sources
from vecmask.masks.faults import MaskFault, MissingMask
from vecmask.masks.options import MaskOptions
from vecmask.masks.reader import MaskReader
from vecmask.nested import parts

PADDING_MASK = "env:action_space"
"""Stands for the source where the only illegal actions are those that an agent's own space lacks."""


class PettingZooToGym(gym.Env):
    """It reads its agents' masks itself, each from the source that the agent's first observation shows.

    A method of the env, or a function of it, may take the agent too, or give a dict by agent.
    """

    def __init__(self, game: Any, masks: MaskOptions) -> None:
        self.game, self.agent_spaces = game, spaces_of(game)
        # PettingZoo's base classes set neither.
        self.render_mode = getattr(game, "render_mode", None)
        self.metadata = dict(getattr(game, "metadata", None) or {})
        self._options = masks
        self._settled: MaskOptions | None = None
        self._readers: dict[Any, MaskReader] = {}

    def use_masks(self, options: MaskOptions) -> None:
        """Take the format that the backend has settled. Until it has, a value may fit both formats."""
        self._settled = None if options.origin != "none" and options.format == "auto" else options

    def mask_findings(self) -> list[Finding]:
        """Those of the agents that have been seen so far."""
        found = [replace(reader.finding, agent=str(agent)) for agent, reader in self._readers.items()]
        label = PADDING_MASK if unequal_choices(self.agent_spaces[1].values()) else "none"
        return [*found, Finding(label, agent="any agent")]

    def _reader(self, agent: Any) -> MaskReader:
        if agent not in self._readers:
            layers = self.game, getattr(self.game, "unwrapped", self.game)
            sources = Sources(partial(self._getter, agent), layers, _keys, is_an_agent=True)
            self._readers[agent] = MaskReader(self.agent_spaces[1][agent], self._options, sources)
        return self._readers[agent]

    def _mask_of(
        self, agent: Any, obs: Any, info: Any, may_be_empty: bool = False, is_last: bool = False
    ) -> np.ndarray | None:
        """None if the agent has no mask."""
        reader = self._reader(agent)
        try:
            flags = reader.read(obs, info, may_be_empty, is_last)
            if self._settled is not None and reader.finding.is_ambiguous:
                if self._settled.label != reader.options.label:
                    raise reader.finding.ambiguity()
                reader.narrow([self._settled.format])
                flags = reader.read(obs, info, may_be_empty, is_last)
        except MaskFault as fault:
            fault.label += f" of {agent}"
            raise
        return None if flags is None else np.frombuffer(flags, bool)

    def _getter(self, agent: Any, source: MaskOptions) -> Getter:
        if source.origin == "info":
            return partial(from_info, source.name)
        if source.origin == "obs":
            return partial(_from_observation, source.name)
        function = self._function(source)
        takes_agent = bool(inspect.signature(function).parameters)
        action_keys = parts(self.agent_spaces[1][agent]).keys()

        def get(obs: Any, info: Any) -> Any:
            value = function(agent) if takes_agent else function()
            is_by_agent = isinstance(value, Mapping) and value.keys() != action_keys
            return value[agent] if is_by_agent else value

        return get

    def _function(self, source: MaskOptions) -> Callable[..., Any]:
        game, name = self.game, source.name
        if source.origin != "env":
            return partial(function_of(source), game)
        if (owner := next((layer for layer in (game, game.unwrapped) if hasattr(layer, name)), None)) is None:
            raise MissingMask("is not a method or attribute of the env.")
        return method if callable(method := getattr(owner, name)) else lambda: getattr(owner, name)

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()


def _keys(obs: Any, info: Any) -> tuple[Container[str], Container[str]]:
    return info or (), obs if isinstance(obs, Mapping) else ()


def _from_observation(key: str, obs: Any, info: Any) -> Any:
    if not isinstance(obs, Mapping) or key not in obs:
        raise MissingMask("is not in this agent's obs.", "Give it at reset and at each step.")
    return obs[key]
