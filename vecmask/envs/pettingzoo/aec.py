"""One seat of a turn-based PettingZoo game, as a Gymnasium env. The opponents play inside its steps."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from vecmask.envs.pettingzoo.masks import AgentMasks
from vecmask.envs.pettingzoo.spaces import AgentSpaces, spaces_of
from vecmask.masks.layout import MASKABLE_SPACES, MaskLayout
from vecmask.masks.options import MaskOptions
from vecmask.masks.reader import EmptyMask

Player = Callable[[Any, np.ndarray | None], Any]
"""Plays one seat of one game. It takes that agent's observation and mask, and gives its action."""

Opponent = Callable[[Any, np.random.Generator], Player]
"""Makes a player for the named agent. It is pickled on its way to a worker."""

RANDOM, SELF = "random", "self"
_MOST_DEALS = 1000


class AECToGym(gym.Env):
    """The learner takes a random seat in each game. The last info has its `seat` and the `outcome`.

    :param opponents: each other seat draws one of these for each game: RANDOM, SELF or an `Opponent`
    :param counts_every_game: a game that ends before the learner's first move is an episode of one idle step.
        Scores need that. Training deals again, since there is nothing to learn.
    """

    def __init__(
        self,
        game: Any,
        masks: MaskOptions,
        opponents: Sequence[str | Opponent] = (RANDOM,),
        identity: bool = False,
        counts_every_game: bool = False,
    ) -> None:
        self.game, self.roster = game, AgentSpaces(*spaces_of(game), identity)
        self.observation_space, self.action_space = self.roster.observation_space, self.roster.action_space
        self.render_mode, self.metadata = getattr(game, "render_mode", None), dict(game.metadata)
        self._masks = AgentMasks(game, masks)
        self._opponents = opponents
        self._counts_every_game = counts_every_game
        self._past_selves: list[Opponent] = []

    @property
    def mask_label(self) -> str:
        return self._masks.label

    def __getattr__(self, name: str) -> Callable[[], np.ndarray]:
        """`action_masks` exists only once the game has shown a mask."""
        if name == "action_masks" and (self.mask_label != "none" or self.roster.has_unequal_choices):
            return self._mask
        raise AttributeError(name)

    def _mask(self) -> np.ndarray:
        if self._is_decided:
            return self.roster.mask(self._seat, None)
        return self.roster.mask(
            self._seat, self._masks.read(self._seat, self._obs, self._info, as_it_is=True)
        )

    def remember(self, past_selves: Sequence[Opponent], keep: int) -> None:
        """Add snapshots of the learner, and keep the newest so many."""
        self._past_selves = [*self._past_selves, *past_selves][-keep:]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        for _ in range(_MOST_DEALS):
            self.game.reset(seed=seed, **{"options": options} if options else {})
            seats, seed = list(self.game.agents), None
            self._seat = seats[self.np_random.integers(len(seats))]
            self._players: dict[Any, Player] = {}
            self._returns = dict.fromkeys(seats, 0.0)
            self._paid = 0.0
            self._play_to_our_turn()
            self._is_decided = self._terminated or self._truncated
            if not self._is_decided:
                self._masks.read(self._seat, self._obs, self._info, as_it_is=True)  # Settles the source.
            if self._counts_every_game or not self._is_decided:
                return self.roster.observation(self._seat, self._obs), dict(self._info)
        raise RuntimeError(f"{_MOST_DEALS} games in a row ended before the learner's first move")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._is_decided:
            self.game.step(self.roster.action(self._seat, action))
            self._play_to_our_turn()
        # All that the seat has earned since its last move, on whoever's turn.
        reward, self._paid = self._returns[self._seat] - self._paid, self._returns[self._seat]
        info = dict(self._info)
        if self._terminated or self._truncated:
            info |= {"seat": str(self._seat), "outcome": self._outcome()}
        return self.roster.observation(self._seat, self._obs), reward, self._terminated, self._truncated, info

    def _play_to_our_turn(self) -> None:
        game = self.game
        while self._seat in game.agents:
            agent = game.agent_selection
            obs, reward, terminated, truncated, info = game.last()
            self._returns[agent] = self._returns.get(agent, 0.0) + float(reward)
            if agent == self._seat:
                self._obs = obs
                self._terminated = bool(terminated)
                self._truncated = bool(truncated)
                self._info = info
                return
            try:
                game.step(None if terminated or truncated else self._move(agent, obs, info))
            except EmptyMask:  # on_empty_mask: end_episode
                self._returns[self._seat] += float(game._cumulative_rewards[self._seat])
                self._obs, self._info = game.observe(self._seat), {}
                break
        self._terminated, self._truncated = True, False

    def _move(self, agent: Any, obs: Any, info: dict[str, Any]) -> Any:
        if agent not in self._players:
            self._players[agent] = self._draw_opponent()(agent, self.np_random)
        return self._players[agent](obs, self._masks.read(agent, obs, info))

    def _draw_opponent(self) -> Opponent:
        rng, past = self.np_random, self._past_selves
        opponent = self._opponents[int(rng.integers(len(self._opponents)))]
        if opponent == SELF and past:
            # The newest half the time. The older ones keep the learner from going round in circles.
            return past[-1] if rng.random() < 0.5 else past[rng.integers(len(past))]
        return opponent if callable(opponent) else self._at_random

    def _at_random(self, agent: Any, rng: np.random.Generator) -> Player:
        space = self.roster.action_spaces[agent]
        if isinstance(space, MASKABLE_SPACES):
            layout = MaskLayout(space)
            return lambda obs, mask: layout.sample(np.ones(layout.width) if mask is None else mask, rng)
        space.seed(int(rng.integers(2**31)))
        return lambda obs, mask: space.sample()

    def _outcome(self) -> str:
        """By the returns. What the others have not collected yet counts too."""
        waiting = self.game._cumulative_rewards
        others = [
            total + waiting.get(agent, 0) for agent, total in self._returns.items() if agent != self._seat
        ]
        ours, best = self._returns[self._seat], max(others, default=0.0)
        return "draw" if np.isclose(ours, best) else "win" if ours > best else "loss"

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()
