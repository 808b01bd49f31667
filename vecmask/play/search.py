"""Search, as a player that wraps another: it tries that one's moves on a simulator before it takes any.

On an env whose steps are certain it plans the whole episode at its first move. On any other it decides
each move by the mean over fresh draws. This module loads no torch, since a search runs beside its env.
"""

import copy
import math
import re
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vecmask.config.run_config import REWARD, Objective
from vecmask.envs.aec import AECToGym
from vecmask.envs.infos import MAX_EPISODE_STEPS
from vecmask.envs.players import Move, Player, Seat
from vecmask.envs.simulation import Simulation
from vecmask.envs.simulator import Saved, bytes_of
from vecmask.errors import ConfigError, Problem, VecmaskError, shown
from vecmask.nested import Obs, snapshot
from vecmask.play.guides import Guide
from vecmask.play.tree import Stakes, StakesOfSeats, Tree
from vecmask.seeds import Stream

NONE, SAMPLE, ROLLOUT, MCTS = "none", "sample", "rollout", "mcts"
DEFAULT_METHOD = "rollout:2"

_FUTURES = 16
"""Where steps are random, each move is tried under so many draws, unless there is a time to fill."""
_SHARE_OF_A_MOVE = 0.1
"""Of the time that an episode has left, for a tree that cannot know how long that will be."""
_WIDEST_BEAM = 5_000
"""Each place in the beam holds a state of the env."""


class Method(NamedTuple):
    """`none`, `sample:N`, `rollout:K` or `mcts:N`."""

    kind: str
    size: int = 1

    @classmethod
    def named(cls, text: object, where: str) -> "Method":
        if text is None or str(text).lower() == NONE:
            return cls(NONE)
        match = re.fullmatch(rf"({SAMPLE}|{ROLLOUT}|{MCTS}):\s*([1-9][0-9_]*)", str(text).strip().lower())
        if match is None:
            usage = "Use none, sample:N, rollout:K or mcts:N, as in sample:16 or rollout:2."
            what = f"{shown(text)} is not a method of search."
            raise ConfigError(Problem(where, what, usage, code="invalid-value"))
        return cls(match[1], int(match[2]))

    def __str__(self) -> str:
        return NONE if self.kind == NONE else f"{self.kind}:{self.size}"


def check_seconds(seconds: float | None, methods: Sequence[Method], where: str) -> None:
    if seconds is None:
        return
    if not 0 < seconds < math.inf:
        what = f"{seconds} is not a time above 0."
        raise ConfigError(Problem(where, what, "Give the seconds for one instance.", code="invalid-value"))
    if all(method.kind == NONE for method in methods):
        raise ConfigError(Problem(where, "has no effect with no search.", "Leave it out.", code="no-effect"))


class Budget(NamedTuple):
    """What ends a search, besides its method's count.

    :param seconds: for an episode. With them it goes on past the count, until they are up.
    :param stop_file: once that exists, every search in any process gives its best so far
    """

    seconds: float | None = None
    stop_file: Path | None = None


@dataclass
class Search(Player):
    """Plays what a method finds best by the objective.

    :param resets: by seed, the arguments that began each episode, for a simulator that replays it
    :param is_cooperative: the env is a game whose players all earn the same
    """

    guide: Guide
    method: Method
    objective: Objective
    simulation: Simulation
    budget: Budget = field(default_factory=Budget)
    resets: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    is_cooperative: bool = False

    needs_env = True
    stream = Stream.SEARCH

    def __post_init__(self) -> None:
        self.plays_in_workers = self.guide.plays_in_workers
        if self.method.kind == SAMPLE and self.simulation.is_random:
            what = "sample keeps the best of several episodes, which is no plan where steps are random."
            raise ConfigError(Problem("search", what, "Use rollout:K, which averages.", code="random-steps"))

    @property
    def may_keep_state(self) -> bool:
        return self.guide.may_keep_state

    @property
    def name(self) -> str:
        return f"{self.guide.name} + {self.method}"

    def begin(self, seat: Seat) -> Move:
        return Searcher(self, seat).move


class _Plan(NamedTuple):
    """The actions to an episode's end, and its objective with the sign by which more is better."""

    merit: float
    actions: list[Any]


class _Node(NamedTuple):
    """A moment at which a move is due, and the plan that goes through it."""

    saved: Saved
    obs: Obs
    mask: Any
    memory: Any
    plan: _Plan = _Plan(-math.inf, [])


class _TimeIsUp(Exception):
    pass


class Searcher:
    """The search of one episode."""

    def __init__(self, search: Search, seat: Seat) -> None:
        self._search = search
        self._rng = seat.rng
        self._guide = copy.copy(search.guide)
        self._guide.begin(seat)
        simulation = search.simulation
        arguments = None if seat.seed is None else search.resets.get(seat.seed, {"seed": seat.seed})
        self.simulator = simulation.cls(seat.stack, simulation.masks, search.objective.measure, arguments)
        self._is_random = simulation.is_random
        self._game: AECToGym | None = None
        """Where a tree goes through every seat's moves, and not through the real opponents'."""
        if search.method.kind == MCTS and isinstance(seat.stack.unwrapped, AECToGym):
            self._game = seat.stack.unwrapped
        self._memory: Any = None
        self._expected: list[tuple[bytes, Any]] | None = None
        """For each step of the plan, what the env will show, and the action."""
        self._future = self._new_future()
        self._seconds_left = search.budget.seconds or math.inf
        self._deadline = math.inf
        self._most_steps = MAX_EPISODE_STEPS
        self._was_interrupted = False

    def move(self, obs: Obs, mask: Any) -> Any:
        """Return the real env's next action."""
        if self._game is not None:
            return self.decided(obs, mask)
        action = self.decided(obs, mask) if self._is_random else self._next_in_the_plan(obs, mask)
        _, self._memory = self._guide.move(obs, mask, self._memory)
        self.simulator.played.append(action)
        return copy.deepcopy(action)

    def _next_in_the_plan(self, obs: Obs, mask: Any) -> Any:
        """Return the action that was planned at the first move, unless the env shows something else."""
        if self._expected is None:
            self._expected = self._planned(obs, mask)
        step = len(self.simulator.played)
        if step < len(self._expected):
            view, action = self._expected[step]
            if view == bytes_of((obs, mask)):
                return action
        self._leave_the_plan()
        return self.decided(obs, mask)

    def _leave_the_plan(self) -> None:
        what = (
            "The real episode has left its plan: some steps are random, or the simulation misses something."
        )
        if self._search.method.kind == SAMPLE:
            raise VecmaskError(f"{what} The best of several episodes is then no plan. Use rollout:K.")
        warnings.warn(f"{what} The search goes on move by move.", RuntimeWarning, stacklevel=1)
        self._is_random = True

    def _new_future(self) -> int:
        return int(self._rng.integers(2**31))

    def _check_time(self) -> None:
        stop_file = self._search.budget.stop_file
        if stop_file is not None and stop_file.exists():
            self._was_interrupted = True
        if self._was_interrupted or time.monotonic() > self._deadline:
            raise _TimeIsUp

    @contextmanager
    def _until_stopped(self) -> Iterator[None]:
        """End the block quietly once the time is up, or at Ctrl-C, which also ends every later search."""
        try:
            yield
        except _TimeIsUp:
            pass
        except KeyboardInterrupt:
            self._was_interrupted = True

    def _finished(self, node: _Node, action: Any, memory: Any, samples: bool = False) -> _Plan:
        """Go back to a moment, take an action, and have the guide play on to the end.

        :param memory: the guide's, once it has seen that moment
        """
        simulator = self.simulator
        move = self._guide.sample if samples else self._guide.move
        simulator.restore(node.saved, self._future)
        for _ in range(self._most_steps):
            view = simulator.step(action)
            if view is None:
                return self._plan_played()
            if time.monotonic() > self._deadline:
                raise _TimeIsUp
            action, memory = move(*view, memory)
        if self._most_steps == MAX_EPISODE_STEPS:
            what = f"search needs episodes that end, and one has not in {MAX_EPISODE_STEPS:,} steps."
            raise VecmaskError(f"{what} Give the env a time limit.")
        return _Plan(-math.inf, [])

    def _plan_played(self) -> _Plan:
        """Return the episode that the simulator has just ended."""
        merit = self._search.objective.sign * self.simulator.result()
        return _Plan(-math.inf if math.isnan(merit) else merit, self.simulator.actions)

    def _first_move(self, node: _Node, samples: bool = False) -> tuple[Any, Any]:
        self.simulator.restore(node.saved, self._future)  # A rule may look at the env.
        move = self._guide.sample if samples else self._guide.move
        return move(node.obs, node.mask, node.memory)

    # Where steps are certain

    def _planned(self, obs: Obs, mask: Any) -> list[tuple[bytes, Any]]:
        """Return the best plan that the budget allows. The greedy episode always gets its time."""
        began = time.monotonic()
        simulator = self.simulator
        with simulator.opened() as saved:
            root = _Node(saved, obs, mask, self._memory)
            self._best = self._finished(root, *self._first_move(root))
            self._most_steps = 10 * len(self._best.actions) + 1000
            self._deadline = began + self._seconds_left
            with self._until_stopped():
                if self._search.method.kind == SAMPLE:
                    self._sample(root)
                elif self._search.method.kind == MCTS:
                    self._walk_with_trees(root)
                else:
                    self._roll_out(root._replace(plan=self._best))
            self._seconds_left -= time.monotonic() - began

            simulator.restore(saved, self._future)
            expected = []
            view: Any = obs, mask
            for action in self._best.actions:
                expected.append((bytes_of(view), action))
                view = simulator.step(action)
                if view is None:
                    break
        return expected

    def _consider(self, plan: _Plan) -> _Plan:
        if plan.merit > self._best.merit:
            self._best = plan
        return plan

    def _sample(self, root: _Node) -> None:
        n_episodes = 1
        while n_episodes < self._search.method.size or self._search.budget.seconds:
            self._check_time()
            self._consider(self._finished(root, *self._first_move(root, samples=True), samples=True))
            n_episodes += 1

    def _roll_out(self, root: _Node) -> None:
        """Make one pass. With time left, make more, each with as wide a beam as should fit."""
        n_moves = self._search.method.size
        width = 1
        while True:
            began = time.monotonic()
            has_pruned, has_left_moves = self._pass(root, width, n_moves)
            now = time.monotonic()
            if not (self._search.budget.seconds and (has_pruned or has_left_moves)):
                return
            passes_left = (self._deadline - now) / max(now - began, 1e-6)
            wider = min(int(0.9 * width * passes_left), _WIDEST_BEAM)
            if has_pruned and wider > width:
                width = wider
            else:
                n_moves += 1
                width = max(wider * (n_moves - 2) // (n_moves - 1), 1)

    def _pass(self, root: _Node, width: int, n_moves: int) -> tuple[bool, bool]:
        """At each step, finish the likeliest moves greedily, and go on from the best `width` of them.

        A width above 1 is simulation-guided beam search (Choo et al., 2022, https://arxiv.org/abs/2207.06190).
        Returns whether it has dropped any move that it tried, and whether it may have left any untried.
        """
        simulator = self.simulator
        has_pruned = has_left_moves = False
        beam = [root]
        while beam:
            children = []
            for node in beam:
                _, memory = self._first_move(node)
                planned = node.plan.actions[len(node.saved.actions)]
                rivals = self._guide.rivals_of(planned, node.obs, node.mask, node.memory, n_moves - 1)
                has_left_moves = has_left_moves or len(rivals) == n_moves - 1
                children.append((node.plan, node, memory))
                for action in rivals:
                    self._check_time()
                    children.append((self._consider(self._finished(node, action, memory)), node, memory))
            has_pruned = has_pruned or len(children) > width
            beam = []
            for plan, node, memory in _most_promising(children, width):
                depth = len(node.saved.actions)
                if depth + 1 < len(plan.actions):
                    simulator.restore(node.saved, self._future)
                    view = simulator.step(plan.actions[depth])
                    if view is not None:
                        beam.append(_Node(simulator.save(), snapshot(view[0]), view[1], memory, plan))
        return has_pruned, has_left_moves

    def _walk_with_trees(self, node: _Node) -> None:
        """Take the best move of a new tree at each step. Every ending that any of them meets is a plan."""
        simulator = self.simulator
        stakes = Stakes(simulator, self._search.objective)
        tree = Tree(
            simulator,
            self._guide,
            stakes,
            is_random=False,
            new_future=lambda: self._future,
            on_ending=lambda: self._consider(self._plan_played()),
        )
        for depth in range(self._most_steps):
            moves_left = max(len(self._best.actions) - depth, 1)
            action, memory = self._grown(tree, node, (self._deadline - time.monotonic()) / (moves_left + 1))
            self._check_time()
            simulator.restore(node.saved, self._future)
            view = simulator.step(action)
            if view is None:
                self._consider(self._plan_played())
                return
            node = _Node(simulator.save(), snapshot(view[0]), view[1], memory)

    def _grown(self, tree: Tree, node: _Node, seconds: float) -> tuple[Any, Any]:
        """Return a tree's best move and the guide's memory, after the method's count or these seconds."""
        end = time.monotonic() + seconds
        tree.plant(node.saved, node.obs, node.mask, node.memory)
        n_simulations = 0
        most = math.inf if self._search.budget.seconds else self._search.method.size
        with self._until_stopped():
            while tree.has_a_choice and n_simulations < most and time.monotonic() < end:
                self._check_time()
                tree.grow()
                n_simulations += 1
        return tree.best_move()

    # One move at a time

    def _decided_by_a_tree(self, obs: Obs, mask: Any) -> Any:
        search = self._search
        simulator = self.simulator
        stakes = Stakes(simulator, search.objective)
        if self._game is not None:
            every_seat = self._game.with_every_seat()
            simulator = search.simulation.cls(every_seat, search.simulation.masks, REWARD, None)
            stakes = StakesOfSeats(every_seat, search.is_cooperative)
        tree = Tree(simulator, self._guide, stakes, self._is_random, self._new_future)
        with simulator.opened() as saved:
            root = _Node(saved, obs, mask, self._memory)
            action, _ = self._grown(tree, root, self._seconds_left * _SHARE_OF_A_MOVE)
        return action

    def decided(self, obs: Obs, mask: Any) -> Any:
        """Return the best next move alone. Where steps are random, all the moves meet the same draws."""
        if self._search.method.kind == SAMPLE:
            return self._planned(obs, mask)[0][1]
        began = time.monotonic()
        self._deadline = began + self._seconds_left
        if self._search.method.kind == MCTS:
            action = self._decided_by_a_tree(obs, mask)
            self._seconds_left -= time.monotonic() - began
            return action
        with self.simulator.opened() as saved:
            root = _Node(saved, obs, mask, self._memory)
            greedy, memory = self._first_move(root)
            rivals = self._guide.rivals_of(greedy, obs, mask, root.memory, self._search.method.size - 1)
            moves = [greedy, *rivals]
            merits: list[list[float]] = []
            with self._until_stopped():
                self._try_futures(root, moves, memory, merits)
        self._seconds_left -= time.monotonic() - began
        return moves[_clearly_best(np.array(merits), self._is_random)]

    def _try_futures(self, root: _Node, moves: list[Any], memory: Any, merits: list[list[float]]) -> None:
        """Add a row of the moves' merits for each future. A move gets its share of any time that is left."""
        began = time.monotonic()
        while len(moves) > 1:
            self._check_time()
            self._future = self._new_future()
            plans = [self._finished(root, action, memory) for action in moves]
            merits.append([plan.merit for plan in plans])
            if not self._is_random:
                return
            if not self._search.budget.seconds and len(merits) == _FUTURES:
                return
            # Later moves have shorter rollouts, and need less.
            if time.monotonic() - began > 2 * self._seconds_left / (len(plans[0].actions) + 1):
                return


def _most_promising(children: list[tuple[_Plan, _Node, Any]], width: int) -> list[tuple[_Plan, _Node, Any]]:
    """Return the best, in a stable order. Plans that end alike are often one plan, so repeats go last."""
    firsts = []
    repeats = []
    merits = set()
    for child in sorted(children, key=lambda child: -child[0].merit):
        if child[0].merit in merits:
            repeats.append(child)
        else:
            firsts.append(child)
            merits.add(child[0].merit)
    return (firsts + repeats)[:width]


def _clearly_best(merits: np.ndarray, is_random: bool) -> int:
    """Return the move with the best mean. Another than the greedy one must lead by its standard error."""
    known = merits[np.isfinite(merits)]
    if known.size == 0 or (is_random and len(merits) < 2):
        return 0
    merits = np.maximum(merits, known.min() - (np.ptp(known) or 1.0))  # For those that lack the objective.
    leads = merits - merits[:, :1]
    margins = leads.mean(0)
    if is_random:
        margins -= leads.std(0, ddof=1) / math.sqrt(len(leads))
    return int(margins.argmax())
