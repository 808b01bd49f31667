"""PettingZoo's agents: their masks, and the one pair of spaces that a policy shared by all of them sees.

A PettingZoo env travels as a Gymnasium env, on the same transport as any other. `ParallelToGym` packs all the
agents of a parallel env into one observation, and `AECToGym` is one seat of a turn-based game, with the
opponents inside it. `PettingZooToGym` is what the two share.
"""

import inspect
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from vecmask import nested
from vecmask.envs.mask_sources import from_info, function_of
from vecmask.envs.registry import refuse_old_spaces
from vecmask.errors import ConfigError, Problem
from vecmask.masks.discovery import CONVENTION, Finding, Getter, Sources
from vecmask.masks.faults import MaskFault, MissingMask
from vecmask.masks.layout import MaskLayout
from vecmask.masks.options import MaskOptions
from vecmask.masks.reader import MaskReader

SpacesByAgent = dict[Any, spaces.Space]

PADDING_MASK = "env:action_space"
"""Stands for the source where the only illegal actions are those that an agent's own space lacks."""


class PettingZooToGym(gym.Env):
    """A game whose agents' masks are each read from the source that the agent's first observation shows.

    A method of the env, or a function of it, may take the agent too, or give a dict by agent.
    """

    def __init__(self, game: Any, masks: MaskOptions) -> None:
        self.game = game
        self.agent_spaces = spaces_of(game)
        # PettingZoo's base classes set neither.
        self.render_mode = getattr(game, "render_mode", None)
        self.metadata = dict(getattr(game, "metadata", None) or {})
        self._options = masks
        self._settled: MaskOptions | None = None
        self._readers: dict[Any, MaskReader] = {}

    def _reset_game(self, seed: int | None, options: Any) -> Any:
        """Reset the game. Its `reset` need not take options, unless there are some."""
        if options:
            return self.game.reset(seed=seed, options=options)
        return self.game.reset(seed=seed)

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()

    def use_masks(self, options: MaskOptions) -> None:
        """Take the format that the backend has settled. Until it has, a value may fit both formats."""
        is_open = options.origin != "none" and options.format == "auto"
        self._settled = None if is_open else options

    def mask_findings(self) -> list[Finding]:
        """Return what discovery has found for the agents that have been seen so far."""
        findings = [replace(reader.finding, agent=str(agent)) for agent, reader in self._readers.items()]
        label = "none"
        if unequal_choices(self.agent_spaces[1].values()):
            label = PADDING_MASK
        return [*findings, Finding(label, agent="any agent")]

    def _mask_of(
        self, agent: Any, obs: Any, info: Any, may_be_empty: bool = False, is_last: bool = False
    ) -> np.ndarray | None:
        """Return the agent's flags, or None if it has no mask."""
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
        if flags is None:
            return None
        return np.frombuffer(flags, bool)

    def _reader(self, agent: Any) -> MaskReader:
        if agent not in self._readers:
            layers = self.game, getattr(self.game, "unwrapped", self.game)
            sources = Sources(partial(self._getter, agent), layers, _keys, is_an_agent=True)
            self._readers[agent] = MaskReader(self.agent_spaces[1][agent], self._options, sources)
        return self._readers[agent]

    def _getter(self, agent: Any, source: MaskOptions) -> Getter:
        if source.origin == "info":
            return partial(from_info, source.name)
        if source.origin == "obs":
            return partial(_from_observation, source.name)
        function = self._mask_function(source)
        arguments = []
        if inspect.signature(function).parameters:
            arguments.append(agent)
        action_keys = nested.parts(self.agent_spaces[1][agent]).keys()

        def get(obs: Any, info: Any) -> Any:
            value = function(*arguments)
            if isinstance(value, Mapping) and value.keys() != action_keys:
                return value[agent]
            return value

        return get

    def _mask_function(self, source: MaskOptions) -> Callable[..., Any]:
        if source.origin != "env":
            return partial(function_of(source), self.game)
        for owner in (self.game, self.game.unwrapped):
            if hasattr(owner, source.name):
                break
        else:
            raise MissingMask("is not a method or attribute of the env.")
        attribute = getattr(owner, source.name)
        if callable(attribute):
            return attribute
        return lambda: getattr(owner, source.name)


def _keys(obs: Any, info: Any) -> tuple[Container[str], Container[str]]:
    """Return the keys of an agent's info, and those of its observation."""
    if isinstance(obs, Mapping):
        return info or (), obs
    return info or (), ()


def _from_observation(key: str, obs: Any, info: Any) -> Any:
    if not isinstance(obs, Mapping) or key not in obs:
        raise MissingMask("is not in this agent's obs.", "Give it at reset and at each step.")
    return obs[key]


def spaces_of(game: Any) -> tuple[SpacesByAgent, SpacesByAgent]:
    """Return each agent's observation space, and each one's action space."""
    agents = getattr(game, "possible_agents", None)
    if not agents:
        what = f"{type(game).__name__} has no possible_agents, and a batch needs a row for every agent."
        raise ConfigError(Problem("--env", what, "List them in the env's constructor.", code="no-agents"))
    observation_spaces = {agent: game.observation_space(agent) for agent in agents}
    action_spaces = {agent: game.action_space(agent) for agent in agents}
    refuse_old_spaces(observation_spaces, action_spaces)
    return observation_spaces, action_spaces


def unequal_choices(action_spaces: Collection[spaces.Space]) -> bool:
    """Return whether the agents have different numbers of Discrete actions, so that padding needs a mask."""
    return len({int(space.n) for space in action_spaces if isinstance(space, spaces.Discrete)}) > 1


def as_shown_by(env: gym.Env, options: MaskOptions) -> MaskOptions:
    """Return where an env has that mask. An adapter reads its agents' itself, and has `action_masks()`."""
    if isinstance(env.unwrapped, PettingZooToGym) and options.origin != "none":
        return MaskOptions(CONVENTION, "flags", options.on_empty)
    return options


class AgentSpaces:
    """The spaces of a policy that all the agents share, and each agent's way to and from them.

    Observations are padded with zeros to the largest. So are actions, whose padding is masked or cut off.

    :param identity: add which agent it is, one-hot, to the observation
    """

    def __init__(
        self, observation_spaces: SpacesByAgent, action_spaces: SpacesByAgent, identity: bool = False
    ) -> None:
        self.arguments = observation_spaces, action_spaces, identity
        self.agents = list(action_spaces)
        self.action_spaces = action_spaces
        self._identity = identity
        self._padded = _widest(list(observation_spaces.values()), "observations")
        self.action_space = _widest(list(action_spaces.values()), "actions")
        self.observation_space = self._padded
        if identity:
            self.observation_space = _with_identity(self._padded, len(self.agents))
        self.has_unequal_choices = unequal_choices(action_spaces.values())
        self._needs_padding = {agent: space != self._padded for agent, space in observation_spaces.items()}
        self._first_leaves = {
            agent: next(nested.leaves(space)) for agent, space in observation_spaces.items()
        }
        self.treats_all_alike = (
            not identity
            and not any(self._needs_padding.values())
            and all(space == self.action_space for space in action_spaces.values())
        )

    def observation(self, agent: Any, obs: Any) -> Any:
        """Return one agent's observation, or a batch of them, as the policy takes it."""
        if not self._needs_padding[agent] and not self._identity:
            return obs
        path, leaf = self._first_leaves[agent]
        shape = np.shape(nested.at(obs, path))
        batch_shape = shape[: len(shape) - len(leaf.shape or ())]
        obs = _pad(obs, self._padded, batch_shape)
        if not self._identity:
            return obs
        one_hot = np.zeros((*batch_shape, len(self.agents)), np.int8)
        one_hot[..., self.agents.index(agent)] = 1
        if isinstance(self.observation_space, spaces.Box):
            return np.concatenate([obs, one_hot], -1, dtype=self.observation_space.dtype)
        if isinstance(obs, dict):
            return obs | {"agent": one_hot}
        return {"observation": obs, "agent": one_hot}

    def mask(self, agent: Any, flags: np.ndarray | None) -> np.ndarray:
        """Pad one agent's mask, or a batch of them. With None, all that its own space has is legal."""
        if flags is None:
            flags = np.ones(MaskLayout(self.action_spaces[agent]).width, dtype=bool)
        if not self.has_unequal_choices:
            return flags
        return _pad_array(flags, (MaskLayout(self.action_space).width,), np.shape(flags)[:-1], bool)

    def action(self, agent: Any, action: Any) -> Any:
        """Return the policy's action, or a batch of them, as that agent takes it."""
        space = self.action_spaces[agent]
        if not isinstance(space, spaces.Box) or space is self.action_space:
            return action
        unpadded = action[(..., *map(slice, space.shape))]
        return np.clip(unpadded, space.low, space.high).astype(space.dtype)


def _widest(options: Sequence[Any], name: str) -> spaces.Space:
    """Return the space that each of these can be padded to. `name` is "observations" or "actions"."""
    first = options[0]
    if all(option == first for option in options):
        return first
    types = {type(option) for option in options}
    if types == {spaces.Dict} and name == "observations":
        keys = dict.fromkeys(key for option in options for key in option.spaces)
        by_key = {key: [option[key] for option in options if key in option.spaces] for key in keys}
        return spaces.Dict([(key, _widest(parts, name)) for key, parts in by_key.items()])
    if types == {spaces.Discrete} and not any(option.start for option in options):
        return spaces.Discrete(max(option.n for option in options))
    shapes = [option.shape or () for option in options]
    if len(set(map(len, shapes))) == 1:
        shape = tuple(np.max(shapes, axis=0).tolist())
        if types == {spaces.MultiBinary} and name == "observations":
            return spaces.MultiBinary(shape if len(shape) > 1 else shape[0])
        if types == {spaces.Box}:
            dtype = np.result_type(*(option.dtype for option in options))
            low = np.min([_pad_array(option.low, shape, (), dtype) for option in options], axis=0)
            high = np.max([_pad_array(option.high, shape, (), dtype) for option in options], axis=0)
            return spaces.Box(low, high, dtype=dtype.type)
    other = next(option for option in options if option != first)
    what = f"the agents' {name} are of {first} and {other}, which padding cannot make alike for one policy."
    fix = "Convert them in an env_wrapper, or use MultiAgentVecEnv."
    raise ConfigError(Problem("--env", what, fix, code="spaces-differ"))


def _with_identity(space: spaces.Space, n_agents: int) -> spaces.Space:
    if isinstance(space, spaces.Box) and len(space.shape) == 1:
        low = np.append(space.low, [0] * n_agents).astype(space.dtype)
        high = np.append(space.high, [1] * n_agents).astype(space.dtype)
        return spaces.Box(low, high, dtype=space.dtype)
    parts = {"observation": space}
    if isinstance(space, spaces.Dict):
        parts = space.spaces
    return spaces.Dict([*parts.items(), ("agent", spaces.MultiBinary(n_agents))])


def _pad(obs: Any, space: spaces.Space, batch_shape: tuple[int, ...]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _pad(obs.get(key), part, batch_shape) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return obs
    return _pad_array(obs, space.shape or (), batch_shape, space.dtype)


def _pad_array(values: Any, shape: tuple[int, ...], batch_shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    padded = np.zeros((*batch_shape, *shape), dtype)
    if values is not None:
        padded[tuple(map(slice, np.shape(values)))] = values
    return padded
