"""A turn-based PettingZoo game as a Gymnasium env. The opponents play inside its steps."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vecmask.config.settings import PAST, SELF
from vecmask.envs.agents import PettingZooToGym
from vecmask.envs.infos import GAME_RESULT, HAS_ENDED, IS_CUT_OFF, MOVES_NEXT, TURN, Payment
from vecmask.envs.lineup import Lineup
from vecmask.envs.players import Player, at_random
from vecmask.envs.roster import roster_of
from vecmask.envs.shapes import check_fit
from vecmask.errors import ConfigError, Problem
from vecmask.masks.faults import DeadEnd
from vecmask.masks.options import MaskOptions
from vecmask.nested import Obs, snapshot
from vecmask.seeds import Stream, generator_for

_MAX_RESETS = 1000
_CHECKING_WRAPPERS = ("OrderEnforcingWrapper", "AssertOutOfBoundsWrapper", "TerminateIllegalWrapper")


class AECToGym(PettingZooToGym):
    """Each game has a seat of ours, whose rewards are the env's. The last info has its `seat` and `outcome`.

    In training, each other seat that draws SELF is played through `step` too. An observation is then of
    whichever of them is to move, and each info has the `TURN`.

    PettingZoo holds an agent's rewards back until its next turn, and goes on showing them until it has moved.
    So `_returns` has what each agent has been paid at its turns, `_owed` gives the rest, and `_paid_up` has
    the agents for which the game still shows what they have been paid.

    :param evaluating: seeds that differ only in their remainder by the number of seats give one opening, from
        each seat. SELF is the pool. A game that ends before our first move is an episode of one idle step.
        Training deals again, since there is nothing to learn.
    :ivar seats: the agents that learn. Each goes by its place among these.
    :ivar deal: in an evaluation, our seat and the game as its opening has left it
    """

    def __init__(
        self, game: Any, masks: MaskOptions, lineup: Lineup | None = None, evaluating: bool = False
    ) -> None:
        lineup = lineup or Lineup()
        super().__init__(game, masks, lineup)
        self._roster = roster_of(*self.roster_arguments)
        self.observation_space = self._roster.observation_space
        self.action_space = self._roster.action_space
        self.seats = self._roster.agents
        self._unchecked = _below_the_checks(game)
        self._evaluating = evaluating
        has_self = any(SELF in opponents for opponents in lineup.opponents.values())
        self._tells_turns = has_self and not evaluating
        rivals = [list(opponents) for opponents in lineup.opponents.values()]
        self._meets_only_copies = evaluating and rivals == [[SELF]]
        if evaluating:
            self._opposition.opponents = {
                team: [PAST if opponent == SELF else opponent for opponent in opponents]
                for team, opponents in lineup.opponents.items()
            }
        self._opening_rng = generator_for(Stream.OPENING_MOVES, None)
        self._further_openings = generator_for(Stream.OPENINGS, None)
        self._last_seed = -1
        self.deal: Any = None

    @classmethod
    def at_its_turn(cls, game: Any, masks: MaskOptions, lineup: Lineup) -> "AECToGym":
        """Take the seat of the player whose turn it is in a game under way, and change nothing of it.

        It is for a search, whose moves are all legal.
        """
        env = cls(_below_the_checks(game), masks, lineup)
        env._returns = dict.fromkeys(game.agents, 0.0)
        env._take_seat(game.agent_selection)
        return env

    def with_every_seat(self) -> "AECToGym":
        """Return an env on this very game as it stands, through which all the seats that learn are played."""
        teams: Sequence[str | None] = [*self.lineup.learning_teams] or [None]
        lineup = replace(self.lineup, opponents=dict.fromkeys(teams, (SELF,)), opening_moves=0)
        env = self.at_its_turn(self.game, self.mask_options, lineup)
        env._settled = self._settled
        return env

    def action_masks(self) -> np.ndarray:
        """Return the mask of the seat that is to move, in the roster's action space."""
        flags = None
        if not self._ended_before_our_move and self._mover in self._with_choices:
            flags = self._mask_of(self._mover, self._obs, self._info, True, is_last=self._truncated)
        return self._roster.mask(self._mover, flags)

    def add_opponents(self, snapshots: Sequence[Player], keep: int) -> None:
        """Add to the pool, and keep the newest so many."""
        self._opposition.add(snapshots, keep)

    # Dealing

    def opening_of(self, seed: int) -> int:
        """Return the seed of all that is drawn before our first move, but for our seat."""
        if not self._evaluating:
            return seed
        return seed - seed % len(self.seats)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if self._evaluating:
            seed = self._last_seed = self._seed_to_evaluate(seed)
        if seed is not None:
            self._opposition.seed(seed, self.opening_of(seed))
            seed = self.opening_of(seed)
            self._opening_rng = generator_for(Stream.OPENING_MOVES, seed)
        for _ in range(_MAX_RESETS):
            self._reset_game(seed, options)
            seed = None  # Or it would deal the same game again.
            self._returns = dict.fromkeys(self._unchecked.agents, 0.0)
            if not self._play_the_opening():
                continue
            seats = [agent for agent in self._unchecked.agents if self._is_ours(agent)]
            if not seats:
                continue
            if self._evaluating:
                seat = seats[self._last_seed % len(seats)]
                self.deal = self._unchecked.agents.index(seat) + 1, self._first_view()
            else:
                seat = seats[int(self._opposition.seating.integers(len(seats)))]
            self._take_seat(seat)
            if self._evaluating or not self._ended_before_our_move:
                return self._observation(), dict(self._info)
        what = f"{_MAX_RESETS} games in a row ended before the learner's first move"
        if self.lineup.opening_moves:
            raise ConfigError(Problem("opening_moves", f"{what}.", "Lower it.", code="invalid-value"))
        raise RuntimeError(what)

    def _seed_to_evaluate(self, seed: int | None) -> int:
        """With no seed, the last opening goes on to its next seat, and after all of those comes a new one."""
        if seed is not None:
            self._further_openings = generator_for(Stream.OPENINGS, seed)
            return seed
        if (self._last_seed + 1) % len(self.seats):
            return self._last_seed + 1
        return self.opening_of(int(self._further_openings.integers(2**30)))

    def _play_the_opening(self) -> bool:
        """Make the random moves, and return whether every player is still in the game."""
        game = self._unchecked
        for _ in range(self.lineup.opening_moves):
            agent = game.agent_selection
            obs, reward, _, _, info = game.last()
            self._pay(agent, reward)
            try:
                mask = self._mask_of(agent, obs, info)
            except DeadEnd:
                return False
            self._apply(at_random(self._action_spaces[agent], self._opening_rng)(obs, mask), obs)
            if any(game.terminations.values()) or any(game.truncations.values()):
                return False
        return True

    def _first_view(self) -> Any:
        """Return what the next player sees. It is taken below the wrappers, in which runs may differ."""
        bare = self.game.unwrapped
        game = bare if hasattr(bare, "observe") else self.game
        return snapshot(game.observe(self.game.agent_selection))

    def _take_seat(self, seat: Any) -> None:
        self._seat = self._mover = seat
        others = [agent for agent in self._action_spaces if agent != seat]
        mates = []
        if self._evaluating and self.members:
            mates = [agent for agent in others if self._team_of[agent] == self._team_of[seat]]
        self._opposition.draw([agent for agent in others if agent not in mates], mates)
        self._playing = {seat, *self._opposition.live_agents}
        self._return_at_last_step = 0.0
        self._obs: Any = None
        self._info: dict[str, Any] = {}
        self._play_to_our_turn()
        self._ended_before_our_move = self._terminated or self._truncated

    # Playing

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        mover = self._mover
        payments = []
        if not self._ended_before_our_move:
            self._apply(self._roster.action(mover, action), self._obs)
            payments = self._play_to_our_turn()
        reward = self._returns[self._seat] - self._return_at_last_step
        self._return_at_last_step = self._returns[self._seat]
        info = dict(self._info)
        if self._tells_turns:
            info[TURN] = self.seats.index(mover), tuple(payments)
        if self._terminated or self._truncated:
            info = self._with_the_result(info)
        return self._observation(), reward, self._terminated, self._truncated, info

    def _apply(self, action: Any, obs: Obs) -> None:
        """Make a move. PettingZoo's checks cost half as much as a game, so a legal one goes round them."""
        game = self.game
        if self._unchecked is not game and _is_flagged_legal(action, obs):
            game = self._unchecked
        game.step(action)

    def _observation(self) -> Obs:
        if not self._roster.treats_all_alike:  # Padding would hide a wrong shape.
            check_fit(self._obs, self.agent_spaces[0][self._mover])
        return self._roster.observation(self._mover, self._obs)

    def _play_to_our_turn(self) -> list[Payment]:
        """Have the opponents move until a seat of ours is to, or all of those have left the game."""
        game = self._unchecked
        payments: list[Payment] = []
        self._paid_up: tuple[Any, ...] = ()
        while not self._playing.isdisjoint(game.agents):
            agent = game.agent_selection
            obs, reward, terminated, truncated, info = game.last()
            self._pay(agent, reward)
            if agent in self._playing:
                self._mover, self._obs, self._info = agent, obs, info
                if not (terminated or truncated) and self._is_at_a_dead_end(agent):
                    self._playing.remove(agent)
                    self._paid_up = (agent,)
                    payments.append((self.seats.index(agent), float(reward), HAS_ENDED))
                    break
                status = MOVES_NEXT
                if terminated or truncated:
                    status = HAS_ENDED if terminated else IS_CUT_OFF
                    self._playing.remove(agent)
                payments.append((self.seats.index(agent), float(reward), status))
                if status == MOVES_NEXT or not self._playing:
                    self._terminated, self._truncated = bool(terminated), bool(truncated)
                    self._paid_up = (agent,)
                    return payments
            try:
                if terminated or truncated:
                    game.step(None)
                else:
                    self._apply(self._opposition.move(agent, obs, self._mask_of(agent, obs, info), game), obs)
            except DeadEnd:
                self._paid_up = (agent,)
                self._mover = next(seat for seat in self.seats if seat in self._playing)
                self._obs, self._info = game.observe(self._mover), {}
                break
        return payments + self._end_out_of_turn()

    def _is_at_a_dead_end(self, agent: Any) -> bool:
        """Return whether our seat that is to move has no legal move, and that is to end the episode."""
        if self.mask_options.on_empty != "end_episode" or agent not in self._with_choices:
            return False
        try:
            self._mask_of(agent, self._obs, self._info)
        except DeadEnd:
            return True
        return False

    def _end_out_of_turn(self) -> list[Payment]:
        """End an episode in which our seats get no last turn, and pay them what they are owed."""
        self._terminated, self._truncated = True, False
        payments = [(self.seats.index(agent), self._owed(agent), HAS_ENDED) for agent in self._playing]
        self._pay(self._seat, self._owed(self._seat))
        self._paid_up += (self._seat,)
        return payments

    @property
    def mover(self) -> int:
        """The number of the seat that is to move."""
        return self.seats.index(self._mover)

    # Returns

    def earned(self, agent: Any) -> float:
        """Return an agent's return so far."""
        return self._returns.get(agent, 0.0) + self._owed(agent)

    def _pay(self, agent: Any, reward: Any) -> None:
        self._returns[agent] = self._returns.get(agent, 0.0) + float(reward)

    def _owed(self, agent: Any) -> float:
        """Return what an agent has earned since its last turn. `last()` tells only of the agent to move."""
        if agent in self._paid_up:
            return 0.0
        return float(self._unchecked._cumulative_rewards.get(agent, 0))

    def _with_the_result(self, info: dict[str, Any]) -> dict[str, Any]:
        returns = {agent: self.earned(agent) for agent in self._returns}
        for agent, opponent in self._opposition.drawn.items():
            if not isinstance(opponent, str) and opponent.watches and agent in returns:
                seat = self._opposition.seat_of(agent, self.game)
                opponent.see_the_end(seat, self.bare_game.observe(agent), self._outcome(agent, returns))
        result = {"seat": str(self._seat), "outcome": self._outcome(self._seat, returns)}
        return result | info | self._returns_by_team(returns) | {GAME_RESULT: result}

    def _outcome(self, agent: Any, returns: dict[Any, float]) -> str:
        """Return "win" if nobody has earned more and somebody less, so that a whole team can win.

        Where all earn the same it is a draw, unless they are copies of one player, and so one side.
        """
        ours = returns[agent]
        others = [earned for other, earned in returns.items() if other != agent]
        rivals = [theirs for theirs in others if not math.isclose(theirs, ours, rel_tol=1e-6)]
        is_one_side = not others or (self._meets_only_copies and self._opposition.rival is None)
        if not rivals and (ours == 0 or not is_one_side):
            return "draw"
        return "win" if ours > max(rivals, default=0.0) else "loss"


def _below_the_checks(game: Any) -> Any:
    """Return the game without those outer wrappers of PettingZoo's that do nothing at a legal move."""
    while type(game).__name__ in _CHECKING_WRAPPERS and type(game).__module__.startswith("pettingzoo."):
        game = game.env
    return game


def _is_flagged_legal(action: Any, obs: Obs) -> bool:
    """Return whether the game's own mask, which those wrappers go by, allows an action."""
    if type(obs) is not dict or "action_mask" not in obs or not isinstance(action, int | np.integer):
        return False
    mask = obs["action_mask"]
    return bool(np.ndim(mask) == 1 and 0 <= action < len(mask) and mask[action] == 1)
