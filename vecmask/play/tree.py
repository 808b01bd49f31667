"""`mcts:N`: tree search with a policy's priors and values, for one agent or for the seats of a game.

It is AlphaZero's PUCT (Silver et al., 2018, https://arxiv.org/abs/1712.01815), with MuZero's scaling of the
returns by those seen so far. Each seat picks for its own return. This module loads no torch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vecmask.config.run_config import Objective
from vecmask.envs.aec import AECToGym
from vecmask.envs.infos import MAX_EPISODE_STEPS
from vecmask.envs.simulator import Saved, Simulator, bytes_of
from vecmask.errors import VecmaskError
from vecmask.nested import Obs
from vecmask.play.guides import Guide, Outlook

_EXPLORATION = 1.25
_EVEN_SHARE = 0.25
"""Of the priors. A trained policy is surer of its moves than it has reason to be."""


class Stakes:
    """What a single agent plays for: its rewards as they come, or else the objective at the end."""

    n_seats = 1
    mover = 0

    def __init__(self, simulator: Simulator, objective: Objective) -> None:
        self._simulator = simulator
        self._objective = objective
        self.are_rewards = objective == Objective()

    def earned(self, is_over: bool) -> np.ndarray:
        """Return each seat's total so far. An episode that lacks the objective has NaN."""
        if self.are_rewards:
            return np.array([self._simulator.reward])
        return np.array([self._objective.sign * self._simulator.result() if is_over else 0.0])

    def shares_of(self, mover: int) -> np.ndarray:
        """Return what each seat may expect, for each unit that the mover does."""
        return np.ones(1)


class StakesOfSeats(Stakes):
    """A critic speaks only for the seat to move. Its side is taken to get the same, at the others' cost."""

    are_rewards = True

    def __init__(self, game: AECToGym, is_cooperative: bool) -> None:
        self._game = game
        self.n_seats = len(game.seats)
        sides = list(game.members.values()) or [[seat] for seat in game.seats]
        if is_cooperative:
            sides = [game.seats]
        self._shares = []
        for mover in game.seats:
            (side,) = (side for side in sides if mover in side)
            cost = len(side) / max(sum(map(len, sides)) - len(side), 1)
            self._shares.append(np.array([1.0 if seat in side else -cost for seat in game.seats]))

    @property
    def mover(self) -> int:  # type: ignore[override]
        return self._game.mover

    def earned(self, is_over: bool) -> np.ndarray:
        return np.array([self._game.earned(seat) for seat in self._game.seats])

    def shares_of(self, mover: int) -> np.ndarray:
        return self._shares[mover]


@dataclass
class _Node:
    """A moment at which a move is due.

    :param value: what each seat may expect from here on, by the critic or by one greedy ending
    :param totals: by move, the sum of the mover's returns
    :param children: by move, and where steps are random by what then showed: the rewards and the next node
    """

    saved: Saved | None
    mover: int
    outlook: Outlook
    value: np.ndarray
    priors: np.ndarray
    visits: np.ndarray
    totals: np.ndarray
    children: dict[Any, tuple[np.ndarray, "_Node | None"]] = field(default_factory=dict)


@dataclass
class Tree:
    """The search of one move, on a simulator that is open.

    :param new_future: gives the seed of a simulation's draws
    :param on_ending: is called whenever the simulator has come to an episode's end
    """

    simulator: Simulator
    guide: Guide
    stakes: Stakes
    is_random: bool
    new_future: Callable[[], int]
    on_ending: Callable[[], object] = lambda: None

    def plant(self, saved: Saved, obs: Obs, mask: Any, memory: Any) -> None:
        """Begin at this moment."""
        self._saved = saved
        self._lowest, self._highest = math.inf, -math.inf
        self.simulator.restore(saved, self.new_future())
        self._root = self._node_for(obs, mask, memory)
        self._discount = 1.0
        if self._root.outlook.value is not None:  # A critic discounts once for each move of its own seat.
            self._discount = self.guide.gamma ** (1 / self.stakes.n_seats)

    @property
    def has_a_choice(self) -> bool:
        return len(self._root.priors) > 1

    def best_move(self) -> tuple[Any, Any]:
        """Return the move that was tried most, or with no tries the likeliest, and the guide's memory."""
        root = self._root
        means = root.totals / np.maximum(root.visits, 1)
        best = np.lexsort((root.priors, means, root.visits))[-1]
        return root.outlook.actions[best], root.outlook.memory

    def grow(self) -> None:
        """Go down to a moment that is new, and bring its worth back up."""
        if self.is_random:
            self.simulator.restore(self._saved, self.new_future())
        path = []
        node: _Node | None = self._root
        is_new = False
        while node is not None and not is_new:
            move = self._select(node)
            rewards, child, is_new = self._follow(node, move)
            path.append((node, move, rewards))
            node = child
        returns = np.zeros(self.stakes.n_seats) if node is None else node.value
        for node, move, rewards in reversed(path):
            returns = rewards + self._discount * returns
            movers_return = float(returns[node.mover])
            if math.isnan(movers_return):  # It is as bad as the worst.
                movers_return = self._lowest if math.isfinite(self._lowest) else 0.0
            node.visits[move] += 1
            node.totals[move] += movers_return
            self._lowest, self._highest = min(self._lowest, movers_return), max(self._highest, movers_return)

    def _select(self, node: _Node) -> int:
        visits = node.visits
        n_visits = visits.sum()
        merits = _EXPLORATION * math.sqrt(n_visits + 1) * node.priors / (1 + visits)
        if n_visits and self._highest > self._lowest:
            # A move that has not been tried is taken to be as good as those that have.
            means = np.where(visits, node.totals / np.maximum(visits, 1), node.totals.sum() / n_visits)
            merits += means / (self._highest - self._lowest)
        return int(merits.argmax())

    def _follow(self, node: _Node, move: int) -> tuple[np.ndarray, _Node | None, bool]:
        """Return a move's rewards, its node unless it ends the episode, and whether that is new."""
        if not self.is_random:
            if move in node.children:
                return *node.children[move], False
            assert node.saved is not None
            self.simulator.restore(node.saved, 0)
        view, rewards = self._step(node.outlook.actions[move])
        key: Any = move
        if view is None:
            child = None
        else:
            if self.is_random:
                key = move, self.stakes.mover, bytes_of(view)
            if key in node.children and self.is_random:
                return rewards, node.children[key][1], False
            child = self._node_for(*view, node.outlook.memory)
        node.children[key] = rewards, child
        return rewards, child, True

    def _step(self, action: Any) -> tuple[tuple[Obs, Any] | None, np.ndarray]:
        before = self.stakes.earned(is_over=False)
        view = self.simulator.step(action)
        if view is None:
            self.on_ending()
        return view, self.stakes.earned(is_over=view is None) - before

    def _node_for(self, obs: Obs, mask: Any, memory: Any) -> _Node:
        """Return a node for the simulator's moment, which it may then leave."""
        outlook = self.guide.outlook(obs, mask, memory, self.stakes.are_rewards)
        saved = None if self.is_random else self.simulator.save()
        mover = self.stakes.mover
        if outlook.value is None:
            value = self._played_out(outlook)
        else:
            value = outlook.value * self.stakes.shares_of(mover)
        count = len(outlook.actions)
        priors = (1 - _EVEN_SHARE) * outlook.priors + _EVEN_SHARE / count
        return _Node(saved, mover, outlook, value, priors, np.zeros(count), np.zeros(count))

    def _played_out(self, outlook: Outlook) -> np.ndarray:
        """Return what the seats earn from here on if the guide plays them to the end."""
        action, memory = outlook.actions[0], outlook.memory
        total = np.zeros(self.stakes.n_seats)
        for _ in range(MAX_EPISODE_STEPS):
            view, rewards = self._step(action)
            total += rewards
            if view is None:
                return total
            action, memory = self.guide.move(*view, memory)
        what = (
            f"with no critic, mcts needs episodes that end, and one has not in {MAX_EPISODE_STEPS:,} steps."
        )
        raise VecmaskError(f"{what} Give the env a time limit.")
