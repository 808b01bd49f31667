"""An env's agents, and the one pair of spaces that a policy shared by all of them sees."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from vecmask import nested
from vecmask.envs.old_gym import refuse_old_spaces
from vecmask.errors import ConfigError, Problem
from vecmask.masks.layout import MaskLayout

Spaces = dict[Any, spaces.Space]


def spaces_of(env: Any) -> tuple[Spaces, Spaces]:
    """Each agent's observation space, and each one's action space."""
    agents = getattr(env, "possible_agents", None)
    if not agents:
        what = f"{type(env).__name__} has no possible_agents, and a batch needs a row for every agent."
        raise ConfigError(Problem("--env", what, "List them in the env's constructor."))
    observation_spaces = {agent: env.observation_space(agent) for agent in agents}
    action_spaces = {agent: env.action_space(agent) for agent in agents}
    refuse_old_spaces(observation_spaces, action_spaces)
    return observation_spaces, action_spaces


def unequal_choices(action_spaces: Collection[spaces.Space]) -> bool:
    """Whether the agents have different numbers of Discrete actions, so that padding needs a mask."""
    return len({int(space.n) for space in action_spaces if isinstance(space, spaces.Discrete)}) > 1


class AgentSpaces:
    """The spaces of a policy that all the agents share, and each agent's way to and from them.

    Observations are padded with zeros to the largest. So are actions, whose padding is masked or cut off.

    :param identity: add which agent it is, one-hot, to the observation
    """

    def __init__(self, observation_spaces: Spaces, action_spaces: Spaces, identity: bool = False) -> None:
        self.arguments = observation_spaces, action_spaces, identity
        self.agents, self.action_spaces, self._identity = list(action_spaces), action_spaces, identity
        self._padded = _widest(list(observation_spaces.values()), "observations")
        self.action_space = _widest(list(action_spaces.values()), "actions")
        self.observation_space = _with_identity(self._padded, len(self.agents)) if identity else self._padded
        self.has_unequal_choices = unequal_choices(action_spaces.values())
        self._as_it_is = {agent: space == self._padded for agent, space in observation_spaces.items()}
        self._first_leaves = {agent: next(nested.leaves(own)) for agent, own in observation_spaces.items()}
        self.treats_all_alike = (
            not identity
            and all(self._as_it_is.values())
            and all(space == self.action_space for space in action_spaces.values())
        )

    def observation(self, agent: Any, obs: Any) -> Any:
        """One agent's observation, or a batch of them, as the policy takes it."""
        if self._as_it_is[agent] and not self._identity:
            return obs
        path, leaf = self._first_leaves[agent]
        shape = np.shape(nested.at(obs, path))
        batch = shape[: len(shape) - len(leaf.shape or ())]
        obs = _pad(obs, self._padded, batch)
        if not self._identity:
            return obs
        which = np.zeros((*batch, len(self.agents)), np.int8)
        which[..., self.agents.index(agent)] = 1
        if isinstance(self.observation_space, spaces.Box):
            return np.concatenate([obs, which], -1, dtype=self.observation_space.dtype)
        return (obs if isinstance(obs, dict) else {"observation": obs}) | {"agent": which}

    def mask(self, agent: Any, own: np.ndarray | None) -> np.ndarray:
        """One agent's mask, or a batch of them. With None, all that the agent's own space has is legal."""
        space = self.action_spaces[agent]
        own = np.ones(MaskLayout(space).width, dtype=bool) if own is None else own
        if not self.has_unequal_choices:
            return own
        return _pad_array(own, (MaskLayout(self.action_space).width,), np.shape(own)[:-1], bool)

    def action(self, agent: Any, action: Any) -> Any:
        """The policy's action, or a batch of them, as that agent takes it."""
        space = self.action_spaces[agent]
        if not isinstance(space, spaces.Box) or space is self.action_space:
            return action
        return np.clip(action[(..., *map(slice, space.shape))], space.low, space.high).astype(space.dtype)


def _widest(options: Sequence[Any], name: str) -> spaces.Space:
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
    if len({len(option.shape or ()) for option in options}) == 1:
        shape = tuple(np.max([option.shape or () for option in options], axis=0).tolist())
        if types == {spaces.MultiBinary} and name == "observations":
            return spaces.MultiBinary(shape if len(shape) > 1 else shape[0])
        if types == {spaces.Box}:
            dtype = np.result_type(*(option.dtype for option in options))
            low = np.min([_pad_array(option.low, shape, (), dtype) for option in options], axis=0)
            high = np.max([_pad_array(option.high, shape, (), dtype) for option in options], axis=0)
            return spaces.Box(low, high, dtype=dtype.type)
    other = next(option for option in options if option != first)
    what = f"the agents' {name} are of {first} and {other}, which padding cannot make alike for one policy."
    raise ConfigError(Problem("--env", what, "Convert them in an env_wrapper, or use MultiAgentVecEnv."))


def _with_identity(space: spaces.Space, count: int) -> spaces.Space:
    if isinstance(space, spaces.Box) and len(space.shape) == 1:
        return spaces.Box(
            np.append(space.low, [0] * count).astype(space.dtype),
            np.append(space.high, [1] * count).astype(space.dtype),
            dtype=space.dtype,
        )
    parts = space.spaces if isinstance(space, spaces.Dict) else {"observation": space}
    return spaces.Dict([*parts.items(), ("agent", spaces.MultiBinary(count))])


def _pad(obs: Any, space: spaces.Space, batch: tuple[int, ...]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _pad(obs.get(key), part, batch) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return obs
    return _pad_array(obs, space.shape or (), batch, space.dtype)


def _pad_array(values: Any, shape: tuple[int, ...], batch: tuple[int, ...], dtype: Any) -> np.ndarray:
    padded = np.zeros((*batch, *shape), dtype)
    if values is not None:
        padded[tuple(map(slice, np.shape(values)))] = values
    return padded
