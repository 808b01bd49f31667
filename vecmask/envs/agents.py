"""PettingZoo's agents: their masks, and who plays each.

A PettingZoo env travels as a Gymnasium env, on the same transport as any other. `ParallelToGym` packs all the
agents of a parallel env into one observation, and `AECToGym` is one seat of a turn-based game, with the
opponents inside it. `PettingZooToGym` is what the two share.
"""

import inspect
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from vecmask import nested
from vecmask.envs.lineup import Lineup, Opposition
from vecmask.envs.mask_sources import from_info, function_of
from vecmask.envs.players import Player
from vecmask.envs.registry import refuse_old_spaces
from vecmask.envs.roster import SpacesByAgent, UnlikeAgents, roster_of
from vecmask.errors import ConfigError, Problem
from vecmask.masks.discovery import CONVENTION, Finding, Getter, Sources
from vecmask.masks.faults import MaskFault, MissingMask
from vecmask.masks.layout import has_choices
from vecmask.masks.options import MaskOptions
from vecmask.masks.reader import MaskReader

PADDING_MASK = "env:action_space"
"""Stands for the source where the only illegal actions are those that an agent's own space lacks."""


class PettingZooToGym(gym.Env):
    """A game whose agents' masks are each read from the source that the agent's first observation shows.

    A method of the env, or a function of it, may take the agent too, or give a dict by agent.

    :ivar members: the agents of each team
    :ivar agent_spaces: the observation spaces and the action spaces of the agents that learn
    :ivar roster_arguments: those of `roster_of`, for the same agents
    """

    def __init__(self, game: Any, masks: MaskOptions, lineup: Lineup) -> None:
        self.game = game
        self.lineup = lineup
        observation_spaces, self._action_spaces = spaces_of(game)
        self._with_choices = {agent for agent, space in self._action_spaces.items() if has_choices(space)}
        self.members = lineup.members_among(list(self._action_spaces))
        self._team_of = {agent: team for team, agents in self.members.items() for agent in agents}
        learners = [agent for agent in self._action_spaces if self._learns(agent)]
        self.agent_spaces = (
            {agent: observation_spaces[agent] for agent in learners},
            {agent: self._action_spaces[agent] for agent in learners},
        )
        self.roster_arguments: tuple[Any, ...] = (*self.agent_spaces, lineup.identity)
        if lineup.has_a_policy_for_each_team:
            self.roster_arguments += ({team: self.members[team] for team in lineup.learning_teams},)
        # PettingZoo's base classes set neither.
        self.render_mode = getattr(game, "render_mode", None)
        self.metadata = dict(getattr(game, "metadata", None) or {})
        self.mask_options = masks
        if masks.origin == "none":  # The opponents obey masks even if the learner does not.
            self.mask_options = replace(masks, source="auto")
        self._settled: MaskOptions | None = None
        self._readers: dict[Any, MaskReader] = {}
        self._opposition = Opposition(lineup.opponents, self._team_of, self._action_spaces)
        self._scored_team: str | None = None

    @property
    def bare_game(self) -> Any:
        """The game as its author wrote it."""
        return self.game.unwrapped

    def _learns(self, agent: Any) -> bool:
        return not self.members or self._team_of[agent] in self.lineup.learning_teams

    def _is_ours(self, agent: Any) -> bool:
        """Return whether the one who steps this env may play the agent, in the games to come."""
        if self._scored_team is None:
            return self._learns(agent)
        return self._team_of[agent] == self._scored_team

    def arrange(self, team: str | None, rival: Player | None = None) -> None:
        """Set up the games to come.

        :param team: the only one that is ours. With None, all that learn are.
        :param rival: it takes the place of the lineup's opponents
        """
        self._scored_team = team
        self._opposition.rival = rival

    def _returns_by_team(self, returns: Mapping[Any, float]) -> dict[str, float]:
        """Return the mean of each learning team's agents, of those that took part."""
        means = {}
        for team in self.lineup.learning_teams:
            earned = [returns[agent] for agent in self.members[team] if agent in returns]
            if earned:
                means[team] = sum(earned) / len(earned)
        return means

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
        with suppress(UnlikeAgents):  # A `MultiAgentVecEnv` pads nothing, and takes any spaces.
            if roster_of(*self.roster_arguments).has_unequal_choices:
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
            self._readers[agent] = MaskReader(self._action_spaces[agent], self.mask_options, sources)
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
        action_keys = nested.parts(self._action_spaces[agent]).keys()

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


def as_shown_by(env: gym.Env, options: MaskOptions) -> MaskOptions:
    """Return where an env has that mask. An adapter reads its agents' itself, and has `action_masks()`."""
    if isinstance(env.unwrapped, PettingZooToGym) and options.origin != "none":
        return MaskOptions(CONVENTION, "flags", options.on_empty)
    return options
