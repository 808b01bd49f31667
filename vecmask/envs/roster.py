"""The one pair of spaces through which a model plays all of a game's agents, and each agent's way to them."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from vecmask import nested
from vecmask.envs.pipeline import clipped
from vecmask.errors import ConfigError, Problem
from vecmask.masks.layout import ARRAY_SPACES, MaskLayout, has_choices

SpacesByAgent = dict[Any, spaces.Space]

TEAM = "vecmask/team"
"""The part of a joint observation that says whose it is, one-hot."""


class UnlikeAgents(ConfigError):
    """No padding gives these agents one pair of spaces."""


def unequal_choices(action_spaces: Collection[spaces.Space]) -> bool:
    """Return whether the agents have different numbers of Discrete actions, so that padding needs a mask."""
    return len({int(space.n) for space in action_spaces if isinstance(space, spaces.Discrete)}) > 1


class AgentSpaces:
    """The spaces of a policy that all the agents share, and each agent's way to and from them.

    Observations are padded with zeros to the largest. So are actions, whose padding is masked or cut off.

    :param identity: add which agent it is, one-hot, to the observation
    """

    def __init__(
        self, observation_spaces: SpacesByAgent, action_spaces: SpacesByAgent, identity: bool = False
    ) -> None:
        self.arguments: tuple[Any, ...] = observation_spaces, action_spaces, identity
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

    def batch_shape(self, agent: Any, obs: Any) -> tuple[int, ...]:
        """Return the leading axes of an agent's own observation, or of a batch of them."""
        path, leaf = self._first_leaves[agent]
        shape = np.shape(nested.at(obs, path))
        return shape[: len(shape) - len(leaf.shape or ())]

    def observation(self, agent: Any, obs: Any) -> Any:
        """Return one agent's observation, or a batch of them, as the policy takes it."""
        if not self._needs_padding[agent] and not self._identity:
            return obs
        batch_shape = self.batch_shape(agent, obs)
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
            flags = np.ones(self.mask_widths[agent], dtype=bool)
        if not self.has_unequal_choices:
            return flags
        return _pad_array(flags, (max(self.mask_widths.values()),), np.shape(flags)[:-1], bool)

    @cached_property
    def mask_widths(self) -> dict[Any, int]:
        """The number of flags of each agent that has choices."""
        spaces_by_agent = self.action_spaces.items()
        return {agent: MaskLayout(space).width for agent, space in spaces_by_agent if has_choices(space)}

    def action(self, agent: Any, action: Any) -> Any:
        """Return the policy's action, or a batch of them, as that agent takes it."""
        space = self.action_spaces[agent]
        if not isinstance(space, spaces.Box) or space is self.action_space:
            return action
        unpadded = action[(..., *map(slice, space.shape))]
        return _within(space, unpadded)


class TeamSpaces:
    """The spaces of a model with a policy for each team. It answers as `AgentSpaces` does.

    An observation has the parts of every team, with blanks in all but its own, and says under `TEAM` whose it
    is. Actions that are all Discrete, or all Box, share their columns. Any others lie side by side.

    :param teams: the agents of each
    :ivar by_team: the spaces that each team's own policy has
    """

    treats_all_alike = False

    def __init__(
        self,
        observation_spaces: SpacesByAgent,
        action_spaces: SpacesByAgent,
        identity: bool,
        teams: Mapping[str, Sequence[Any]],
    ) -> None:
        self.arguments: tuple[Any, ...] = observation_spaces, action_spaces, identity, dict(teams)
        self.agents = list(action_spaces)
        self.action_spaces = action_spaces
        self.teams = list(teams)
        self.team_of = {agent: team for team, agents in teams.items() for agent in agents}
        self.by_team = {}
        parts: dict[str, spaces.Space] = {}
        for number, (team, agents) in enumerate(teams.items()):
            self.by_team[team] = AgentSpaces(
                {agent: observation_spaces[agent] for agent in agents},
                {agent: action_spaces[agent] for agent in agents},
                identity,
            )
            for key, part in nested.parts(self.by_team[team].observation_space).items():
                parts[_key_of_part(number, key)] = part
        self._parts = parts
        for _, leaf in nested.leaves(parts):
            if not isinstance(leaf, ARRAY_SPACES):
                what = f"an agent observes {leaf}, which no policy takes."
                fix = "Convert it in an env_wrapper, or step the env yourself with vecmask.MultiAgentVecEnv."
                raise UnlikeAgents(Problem("--env", what, fix, code="spaces-differ"))
        self.observation_space = spaces.Dict([*parts.items(), (TEAM, spaces.Box(0, 1, (len(teams),)))])
        self.actions = JointActions([roster.action_space for roster in self.by_team.values()])
        self.action_space = self.actions.space
        first = next(iter(action_spaces.values()))
        are_alike = all(space == first for space in action_spaces.values())
        self.has_unequal_choices = has_choices(self.action_space) and not are_alike

    def observation(self, agent: Any, obs: Any) -> Any:
        team = self.team_of[agent]
        roster = self.by_team[team]
        number = self.teams.index(team)
        batch_shape = roster.batch_shape(agent, obs)
        obs = roster.observation(agent, obs)
        joint = {_key_of_part(number, key): part for key, part in nested.parts(obs).items()}
        for key, space in self._parts.items():
            if key not in joint:
                joint[key] = nested.map_leaves(partial(_blank, batch_shape), space)
        joint[TEAM] = np.zeros((*batch_shape, len(self.teams)), np.float32)
        joint[TEAM][..., number] = 1
        return {key: joint[key] for key in self.observation_space}

    def own_observation(self, number: int, obs: Any) -> Any:
        """Return what the team of this number observes, out of one joint observation."""
        space = self.by_team[self.teams[number]].observation_space
        team_obs = {key: obs[_key_of_part(number, key)] for key in nested.parts(space)}
        if isinstance(space, spaces.Tuple):
            return tuple(team_obs.values())
        return team_obs.get(None, team_obs)

    def mask(self, agent: Any, flags: np.ndarray | None) -> np.ndarray:
        team = self.team_of[agent]
        if agent in self.by_team[team].mask_widths:
            flags = self.by_team[team].mask(agent, flags)
        return self.actions.joint_mask(self.teams.index(team), flags)

    def action(self, agent: Any, action: Any) -> Any:
        team = self.team_of[agent]
        return self.by_team[team].action(agent, self.actions.own(self.teams.index(team), action))


Roster: TypeAlias = AgentSpaces | TeamSpaces


def roster_of(
    observation_spaces: SpacesByAgent,
    action_spaces: SpacesByAgent,
    identity: bool = False,
    teams: Mapping[str, Sequence[Any]] | None = None,
) -> Roster:
    """Return the roster that has these `arguments`. `teams` are given only if each has a policy."""
    if teams:
        return TeamSpaces(observation_spaces, action_spaces, identity, teams)
    return AgentSpaces(observation_spaces, action_spaces, identity)


def _key_of_part(number: int, key: Any) -> str:
    return f"{number}/{'' if key is None else key}"


def keys_of_team(number: int, keys: Iterable[str]) -> dict[str, str | None]:
    """Return a team's keys in a joint observation, each with its own name for it. A lone array has None."""
    prefix = _key_of_part(number, None)
    return {key: key.removeprefix(prefix) or None for key in keys if key.startswith(prefix)}


def rows_that_have(obs: Any, path: nested.Path) -> np.ndarray | bool:
    """Return the rows of a batch in which a part is no mere filling for another team's. `TEAM` has none."""
    if not isinstance(obs, dict) or TEAM not in obs:
        return True
    if path == (TEAM,):
        return False
    return obs[TEAM][:, int(path[0].partition("/")[0])] > 0


class JointActions:
    """One action space for several teams' own, each of which goes by its number.

    :ivar columns: where each team has its action, in a row of the model's
    :ivar flags: where each has its mask. A Box has no flags.
    :ivar scales: what a row's numbers are multiplied by. Beside choices, a model's reals go from -1 to 1.
    """

    def __init__(self, own_spaces: Sequence[Any]) -> None:
        self.own_spaces = own_spaces
        self.scales = [1.0] * len(own_spaces)
        self.space: Any
        boxes = [space for space in own_spaces if isinstance(space, spaces.Box)]
        reaches = [float(max(abs(box.low).max(), abs(box.high).max())) for box in boxes]
        sizes = [sum(math.prod(leaf.shape) for _, leaf in nested.leaves(space)) for space in own_spaces]
        widths = [MaskLayout(space).width if has_choices(space) else 0 for space in own_spaces]
        self.columns = [slice(0, size) for size in sizes]
        self.flags = [slice(0, width) for width in widths]
        if len(boxes) == len(own_spaces):
            self.space = spaces.Box(-max(reaches), max(reaches), (max(sizes),))
        elif all(isinstance(space, spaces.Discrete) and not space.start for space in own_spaces):
            self.space = spaces.Discrete(max(widths))
        else:
            self._lay_side_by_side(sizes, widths, max(reaches, default=1.0))
        self.width = max(flags.stop for flags in self.flags)

    def _lay_side_by_side(self, sizes: list[int], widths: list[int], reach: float) -> None:
        parts = list(self.own_spaces)
        # As in any Tuple's layout, the reals follow all the choices.
        in_order = sorted(range(len(parts)), key=lambda number: isinstance(parts[number], spaces.Box))
        columns = side_by_side({number: sizes[number] for number in in_order})
        flags = side_by_side({number: widths[number] for number in in_order})
        for number in in_order:
            self.columns[number] = columns[number]
            self.flags[number] = flags[number]
            if isinstance(parts[number], spaces.Box):
                parts[number] = spaces.Box(-reach, reach, parts[number].shape)
                self.scales[number] = reach
        self.space = spaces.Tuple(parts)

    def joint_mask(self, number: int, flags: np.ndarray | None) -> np.ndarray:
        """Return a team's flags, or a batch of those, in the joint space."""
        are_side_by_side = isinstance(self.space, spaces.Tuple)
        batch_shape = () if flags is None else np.shape(flags)[:-1]
        joint = np.full((*batch_shape, self.width), are_side_by_side)
        if flags is not None:
            joint[..., self.flags[number]] = flags
        return joint

    def own(self, number: int, action: Any) -> Any:
        """Return a team's part of a joint action, or of a batch of those."""
        space = self.own_spaces[number]
        if isinstance(self.space, spaces.Box):
            action = action[..., self.columns[number]].reshape(*action.shape[:-1], *space.shape)
        elif isinstance(action, tuple):
            action = action[number]
        elif isinstance(self.space, spaces.Tuple):
            action = nested.map_leaves(lambda *rows: np.array(rows), *(row[number] for row in action))
        if isinstance(space, spaces.Box):
            return _within(space, action)
        return action

    def joint(self, number: int, action: Any, filling: Any) -> Any:
        """Return a joint action that has a team's own, and is otherwise like `filling`."""
        if isinstance(self.space, spaces.Tuple):
            return (*filling[:number], action, *filling[number + 1 :])
        if isinstance(self.space, spaces.Box):
            filling[self.columns[number]] = np.ravel(action)
            return filling
        return action


class Router:
    """Finds each team's rows, observations and masks in a model's batch, which is NumPy's or torch's.

    :ivar keys: for each team, its keys in the joint observation, with its own policy's for them
    """

    def __init__(self, keys: Sequence[Mapping[str, Any]], actions: JointActions, masked: bool) -> None:
        self.keys = keys
        self.actions = actions
        self._masked = masked

    def takes_masks(self, number: int) -> bool:
        return self._masked and has_choices(self.actions.own_spaces[number])

    def teams_in(self, obs: Any) -> Any:
        """Return the number of each row's team. In a stack of frames, the newest is the last."""
        return obs[TEAM][..., -len(self.keys) :].argmax(-1)

    def observations(self, number: int, obs: Any, rows: Any = slice(None)) -> Any:
        team_obs = {name: obs[key][rows] for key, name in self.keys[number].items()}
        return team_obs.get(None, team_obs)

    def masks(self, number: int, masks: Any, rows: Any = slice(None)) -> Any:
        if masks is None or not self.takes_masks(number):
            return None
        return masks[rows][:, self.actions.flags[number]]

    def own_actions(self, number: int, actions: Any, rows: Any) -> Any:
        """Return a team's actions, with a row for each and a column for each dimension."""
        team_actions = actions[rows]
        if team_actions.ndim == 1:
            team_actions = team_actions[:, None]
        team_actions = team_actions[:, self.actions.columns[number]]
        scale = self.actions.scales[number]
        return team_actions if scale == 1 else team_actions * scale

    def put_actions(self, number: int, team_actions: Any, actions: Any, rows: Any) -> None:
        """Write a team's actions into its rows of the joint ones. It undoes `own_actions`."""
        flat = team_actions.reshape(len(team_actions), -1)
        actions[rows, self.actions.columns[number]] = flat / self.actions.scales[number]

    def rows_by_team(self, obs: Any) -> Iterator[tuple[int, Any]]:
        """Yield the number of each team that has rows in a batch, with a flag for each row."""
        teams = self.teams_in(obs)
        for number in range(len(self.keys)):
            rows = teams == number
            if rows.any():
                yield number, rows


def side_by_side(widths: Mapping[Any, int]) -> dict[Any, slice]:
    """Return the columns of each key, in a row that has them one after another."""
    columns = {}
    start = 0
    for key, width in widths.items():
        columns[key] = slice(start, start + width)
        start += width
    return columns


def _within(box: spaces.Box, values: Any) -> np.ndarray:
    """Return the nearest values that the box holds."""
    return clipped(values, box.low, box.high).astype(box.dtype)


def _blank(batch_shape: tuple[int, ...], space: Any) -> np.ndarray:
    """Return what stands in another team's part: the values of its space that are nearest to zero."""
    values = getattr(space, "start", 0)
    if isinstance(space, spaces.Box):
        values = clipped(0, space.low, space.high)
    return np.full((*batch_shape, *space.shape), values, space.dtype)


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
    fix = "Give unlike agents a policy each with teams: {name: pattern}, or convert them in an env_wrapper."
    raise UnlikeAgents(Problem("--env", what, fix, code="spaces-differ"))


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
