"""Who plays a game's agents: its teams, those of them that learn, and the opponents in the other seats."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from vecmask.config.run_config import RunConfig
from vecmask.config.settings import PAST, RANDOM, SELF
from vecmask.envs.players import Move, Player, RandomPlayer, Seat
from vecmask.envs.roster import TEAM, TeamSpaces
from vecmask.errors import ConfigError, Problem, did_you_mean
from vecmask.nested import Obs
from vecmask.seeds import Stream, generator_for

Opponents = Mapping[str | None, Sequence[str | Player]]
"""By team, or under None for all, whom a seat draws from: RANDOM, SELF, PAST or a `Player`."""


@dataclass(frozen=True)
class Lineup:
    """What a run's settings say of a PettingZoo env's agents.

    :param teams: the names or the patterns of each team's agents
    :param opponents: a seat for which there are none plays at random
    :param identity: add which agent it is to the observation
    """

    teams: Mapping[str, Sequence[str]] = field(default_factory=dict)
    learning_teams: Sequence[str] = ()
    has_a_policy_for_each_team: bool = False
    opponents: Opponents = field(default_factory=dict)
    identity: bool = False
    opening_moves: int = 0

    @classmethod
    def of(cls, config: RunConfig) -> Self:
        """Return that of a config, but with random play for its opponents."""
        params = config.params
        return cls(
            params.teams,
            config.learning_teams,
            config.has_a_policy_for_each_team,
            identity=params.agent_identity,
            opening_moves=params.opening_moves,
        )

    def members_among(self, agents: Sequence[Any]) -> dict[str, list[Any]]:
        """Return each team's agents. Unless there are no teams, every agent must be in exactly one."""
        if not self.teams:
            return {}
        if not self.learning_teams:
            raise _bad_teams(
                "fixed players have taken them all.", "Leave the one that is to learn out of opponent."
            )
        listed = f"The env has {', '.join(map(str, agents))}."
        members = {}
        for team, patterns in self.teams.items():
            for pattern in patterns:
                if not matching([pattern], agents):
                    fix = did_you_mean(pattern, map(str, agents), listed)
                    raise _bad_teams(f"{pattern!r}, in {team}, is no agent and matches none.", fix)
            members[team] = matching(patterns, agents)
            if not members[team]:
                raise _bad_teams(f"{team} has no agents.", listed)
        for agent in agents:
            teams = [team for team in members if agent in members[team]]
            if len(teams) != 1:
                place = " and in ".join(teams) or "no team"
                raise _bad_teams(f"{agent} is in {place}.", "Put each agent in exactly one.")
        return members


def matching(patterns: Sequence[str], agents: Sequence[Any]) -> list[Any]:
    """Return the agents that have one of these names, or fit one of these patterns."""

    def matches(name: str) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)

    return [agent for agent in agents if matches(str(agent))]


def _bad_teams(what: str, fix: str) -> ConfigError:
    return ConfigError(Problem("teams", f"teams: {what}", fix, code="bad-teams"))


class Opposition:
    """The opponents inside one env: who has drawn which seat in this game, and their moves.

    :ivar rival: takes every opponent's seat, whatever the lineup says
    :ivar pool: what PAST stands for, the newest last. With none, it plays at random.
    :ivar drawn: by agent
    """

    def __init__(
        self, opponents: Opponents, team_of: Mapping[Any, str], action_spaces: Mapping[Any, spaces.Space]
    ) -> None:
        self.opponents = opponents
        self._team_of = team_of
        self._action_spaces = action_spaces
        self.rival: Player | None = None
        self.pool: list[Player] = []
        self.drawn: dict[Any, str | Player] = {}
        self._moves: dict[Any, Move] = {}
        self.seed(None)

    def seed(self, seed: int | None, opening: int | None = None) -> None:
        """Seed the opponents' moves. Games that have one `opening` draw the same opponents."""
        self.seating = generator_for(Stream.SEATING, seed if opening is None else opening)
        self._rng = generator_for(Stream.OPPONENT_MOVES, seed)

    def draw(self, agents: Iterable[Any], copies: Iterable[Any] = ()) -> None:
        """Begin a game. All are drawn before any move, so that every player that is scored meets the same.

        :param copies: the agents that go to the pool, whatever the lineup says
        """
        self.drawn = {agent: self._one_for(agent) for agent in agents}
        self.drawn |= {agent: self._from_the_pool() for agent in copies}
        self._moves = {}

    def draw_stand_ins(self, teams: Mapping[str, Sequence[Any]]) -> set[Any]:
        """In a parallel env, draw who plays each learning team that lists SELF among other opponents.

        All of a team's agents get the same player, and one team is always left to learn. Returns the agents
        that another player has taken.
        """
        stand_ins = {}
        for team, agents in teams.items():
            opponents = self.opponents.get(team, ())
            if SELF in opponents and len(opponents) > 1:
                player = self._one_for(agents[0])
                if player != SELF:
                    stand_ins[team] = player
        if stand_ins and len(stand_ins) == len(teams):
            learning_team = list(teams)[int(self.seating.integers(len(teams)))]
            del stand_ins[learning_team]
        taken = {agent: player for team, player in stand_ins.items() for agent in teams[team]}
        self.drawn |= taken
        return set(taken)

    def _one_for(self, agent: Any) -> str | Player:
        if self.rival is not None:
            return self.rival
        opponents = self.opponents.get(self._team_of.get(agent), (RANDOM,))
        opponent = opponents[int(self.seating.integers(len(opponents)))]
        return self._from_the_pool() if opponent == PAST else opponent

    def _from_the_pool(self) -> str | Player:
        if not self.pool:
            return PAST
        # The newest half the time. The older ones keep the learner from going round in circles.
        if self.seating.random() < 0.5:
            return self.pool[-1]
        return self.pool[self.seating.integers(len(self.pool))]

    def add(self, snapshots: Sequence[Player], keep: int) -> None:
        """Add to the pool, and keep the newest so many."""
        pool = [*self.pool, *snapshots]
        self.pool = pool[max(len(pool) - keep, 0) :]
        for agent, opponent in self.drawn.items():
            if opponent == PAST and self.pool:  # This game began before there was any.
                self.drawn[agent] = self.pool[-1]
                self._moves.pop(agent, None)

    @property
    def live_agents(self) -> list[Any]:
        """Those that have drawn SELF, and so are played from outside the env."""
        return [agent for agent, opponent in self.drawn.items() if opponent == SELF]

    def move(self, agent: Any, obs: Obs, mask: np.ndarray | None, game: Any) -> Any:
        if agent not in self._moves:
            opponent = self.drawn[agent]
            if isinstance(opponent, str):  # Random play, or PAST before there is any snapshot.
                opponent = RandomPlayer()
            self._moves[agent] = opponent.seated(self.seat_of(agent, game))
        return self._moves[agent](obs, mask)

    def seat_of(self, agent: Any, game: Any) -> Seat:
        return Seat(self._action_spaces[agent], self._rng, game.unwrapped, agent)


class TeamPlayer(Player):
    """Lets a rule play in the joint spaces of teams. It sees and answers in those of the team to move.

    :param team: the only one that it plays. The others' slots are then absent, and it never sees them.
    """

    is_checked = False  # The rule's moves are.

    def __init__(self, player: Player, roster: TeamSpaces, team: str | None) -> None:
        self._player = player
        self._roster = roster
        self._team = team
        self.memory = player.memory
        self.plays_in_workers = player.plays_in_workers

    @property
    def needs_env(self) -> bool:
        return self._player.needs_env

    @property
    def may_keep_state(self) -> bool:
        return self._player.may_keep_state

    @property
    def name(self) -> str:
        return self._player.name

    def begin(self, seat: Seat) -> Move:
        roster = self._roster
        actions = roster.actions
        random_move = RandomPlayer().begin(seat)
        moves: dict[int, Move] = {}

        def move(obs: Obs, mask: Any) -> Any:
            filling = random_move(obs, mask)
            number = int(obs[TEAM].argmax())
            if self._team not in (None, roster.teams[number]):
                return filling
            if number not in moves:
                moves[number] = self._player.seated(seat._replace(action_space=actions.own_spaces[number]))
            own_mask = None
            if mask is not None and mask[actions.flags[number]].size:
                own_mask = mask[actions.flags[number]]
            own_action = moves[number](roster.own_observation(number, obs), own_mask)
            return actions.joint(number, own_action, filling)

        return move
