"""One seat of a turn-based PettingZoo game, as a Gymnasium env. The opponents play inside its steps."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from vecmask.envs.agents import AgentSpaces, PettingZooToGym
from vecmask.envs.infos import GAME_RESULT
from vecmask.envs.players import RANDOM, Move, Player, RandomPlayer, Seat
from vecmask.envs.shapes import check_fit
from vecmask.masks.faults import DeadEnd
from vecmask.masks.options import MaskOptions
from vecmask.nested import Obs, snapshot
from vecmask.seeds import Stream, generator_for

SELF = "self"
_MAX_RESETS = 1000


class AECToGym(PettingZooToGym):
    """The learner takes a random seat in each game. The last info has its `seat` and the `outcome`.

    :param opponents: each other seat draws one of these for each game: RANDOM, SELF or a `Player`
    :param counts_every_game: a game that ends before the learner's first move is an episode of one idle step.
        Scores need that. Training deals again, since there is nothing to learn.
    """

    def __init__(
        self,
        game: Any,
        masks: MaskOptions,
        opponents: Sequence[str | Player] = (RANDOM,),
        identity: bool = False,
        counts_every_game: bool = False,
    ) -> None:
        super().__init__(game, masks)
        self._shared = AgentSpaces(*self.agent_spaces, identity)
        self.observation_space = self._shared.observation_space
        self.action_space = self._shared.action_space
        self._opponents = opponents
        self._counts_every_game = counts_every_game
        self._opponent_pool: list[Player] = []
        self._drawn: dict[Any, str | Player] = {}
        self._moves: dict[Any, Move] = {}
        self._seating = generator_for(Stream.SEATING, None)
        self._opponent_moves = generator_for(Stream.OPPONENT_MOVES, None)
        self.deal: Any = None
        """In an evaluation, the learner's seat and the game as it was dealt, before any move."""

    @classmethod
    def at_its_turn(cls, game: Any, masks: MaskOptions, opponent: Player) -> "AECToGym":
        """Take the seat of the player whose turn it is in a game under way, and change nothing of it."""
        env = cls(game, masks, (opponent,))
        env._take_seat(game.agent_selection)
        return env

    def action_masks(self) -> np.ndarray:
        """Return the learner's mask, padded to the shared action space."""
        if self._is_over:
            return self._shared.mask(self._seat, None)
        flags = self._mask_of(self._seat, self._obs, self._info, may_be_empty=True, is_last=self._truncated)
        return self._shared.mask(self._seat, flags)

    def add_opponents(self, snapshots: Sequence[Player], keep: int) -> None:
        """Add to those that SELF stands for, and keep the newest so many. With none, it plays at random."""
        pool = [*self._opponent_pool, *snapshots]
        self._opponent_pool = pool[max(len(pool) - keep, 0) :]
        for agent, opponent in self._drawn.items():
            if opponent == SELF and self._opponent_pool:  # This game began before there was any.
                self._drawn[agent] = self._opponent_pool[-1]
                self._moves.pop(agent, None)

    @contextmanager
    def playing_against(self, opponent: Player) -> Iterator[None]:
        """In the games that start inside this block, the other seats are that opponent's."""
        before = self._opponents
        self._opponents = (opponent,)
        try:
            yield
        finally:
            self._opponents = before

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._seating = generator_for(Stream.SEATING, seed)
            self._opponent_moves = generator_for(Stream.OPPONENT_MOVES, seed)
        for _ in range(_MAX_RESETS):
            self._reset_game(seed, options)
            seed = None  # Or it would deal the same game again.
            seats = list(self.game.agents)
            place = int(self._seating.integers(len(seats)))
            if self._counts_every_game:
                self.deal = place + 1, self._first_view()
            self._take_seat(seats[place])
            if self._counts_every_game or not self._is_over:
                return self._observation(), dict(self._info)
        raise RuntimeError(f"{_MAX_RESETS} games in a row ended before the learner's first move")

    def _take_seat(self, seat: Any) -> None:
        self._seat = seat
        # All are drawn before any move, so that every player that is scored meets the same ones.
        others = [agent for agent in self._shared.agents if agent != seat]
        self._drawn = {agent: self._draw_opponent() for agent in others}
        self._moves = {}
        self._returns = dict.fromkeys(self.game.agents, 0.0)
        self._paid = 0.0
        self._play_to_our_turn()
        self._is_over = self._terminated or self._truncated

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._is_over:
            self.game.step(self._shared.action(self._seat, action))
            self._play_to_our_turn()
        # All that the seat has earned since its last move, on whoever's turn.
        reward = self._returns[self._seat] - self._paid
        self._paid = self._returns[self._seat]
        info = dict(self._info)
        if self._terminated or self._truncated:
            result = {"seat": str(self._seat), "outcome": self._outcome()}
            info = result | info | {GAME_RESULT: result}
        return self._observation(), reward, self._terminated, self._truncated, info

    def _first_view(self) -> Any:
        """Return what the first player sees. It is taken below the wrappers, in which runs may differ."""
        bare = self.game.unwrapped
        game = bare if hasattr(bare, "observe") else self.game
        return snapshot(game.observe(self.game.agent_selection))

    def _observation(self) -> Obs:
        if not self._shared.treats_all_alike:  # Padding would hide a wrong shape.
            check_fit(self._obs, self.agent_spaces[0][self._seat])
        return self._shared.observation(self._seat, self._obs)

    def _play_to_our_turn(self) -> None:
        game = self.game
        while self._seat in game.agents:
            agent = game.agent_selection
            obs, reward, terminated, truncated, info = game.last()
            self._returns[agent] = self._returns.get(agent, 0.0) + float(reward)
            if agent == self._seat:
                self._obs, self._info = obs, info
                self._terminated, self._truncated = bool(terminated), bool(truncated)
                return
            try:
                if terminated or truncated:
                    game.step(None)
                else:
                    game.step(self._move(agent, obs, info))
            except DeadEnd:
                self._returns[self._seat] += self._unpaid(self._seat)
                self._obs, self._info = game.observe(self._seat), {}
                break
        self._terminated, self._truncated = True, False

    def _move(self, agent: Any, obs: Any, info: dict[str, Any]) -> Any:
        if agent not in self._moves:
            self._moves[agent] = self._seated(self._drawn[agent], agent)
        return self._moves[agent](obs, self._mask_of(agent, obs, info))

    def _seated(self, opponent: str | Player, agent: Any) -> Move:
        if isinstance(opponent, str):  # Random play, or SELF before there is any snapshot.
            opponent = RandomPlayer()
        space = self._shared.action_spaces[agent]
        return opponent.seated(Seat(space, self._opponent_moves, self.game.unwrapped, agent))

    def _draw_opponent(self) -> str | Player:
        rng = self._seating
        pool = self._opponent_pool
        opponent = self._opponents[int(rng.integers(len(self._opponents)))]
        if opponent != SELF or not pool:
            return opponent
        # The newest half the time. The older ones keep the learner from going round in circles.
        if rng.random() < 0.5:
            return pool[-1]
        return pool[rng.integers(len(pool))]

    def _unpaid(self, agent: Any) -> float:
        """Return what an agent has earned since its last turn. `last()` tells only of the agent to move."""
        return float(self.game._cumulative_rewards.get(agent, 0))

    def _outcome(self) -> str:
        """Return "win" if nobody has earned more and somebody less, so that a whole team can win.

        Where all earn the same it is a draw, unless they are copies of one player, and so one side.
        """
        ours = self._returns[self._seat]
        others = [paid + self._unpaid(agent) for agent, paid in self._returns.items() if agent != self._seat]
        rivals = [theirs for theirs in others if not math.isclose(theirs, ours, rel_tol=1e-6)]
        is_one_side = not others or (self._counts_every_game and tuple(self._opponents) == (SELF,))
        if not rivals and (ours == 0 or not is_one_side):
            return "draw"
        return "win" if ours > max(rivals, default=0.0) else "loss"
