"""Whoever picks actions outside training is a `Player`: a model, a rule, random play, a game's opponent.

This module has the interface, the players that need no model, and the actor that seats a player at a batch
of envs. It loads no torch, since they all run beside the envs.
"""

import copy
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from vecmask.config.fingerprints import Survey
from vecmask.config.references import Ref, as_json, load_refs
from vecmask.config.settings import RANDOM
from vecmask.errors import Problem, RuleError, VecmaskError, did_you_mean, shown, with_source_line
from vecmask.masks.layout import MaskLayout, has_choices
from vecmask.nested import Obs, leaves, map_leaves, take
from vecmask.seeds import Stream, generator_for

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

_FILE_SUFFIX = re.compile(r"\.(zip|py|jsonl)(:|$)")

Move: TypeAlias = Callable[[Obs, Any], Any]
"""Takes one observation and its mask, and gives the action. What it remembers belongs to one episode.

The mask is flags, or None if the env has none. For dependent choices it is a table, or a function like
`next_action_mask`.
"""

BatchMove: TypeAlias = Callable[[Obs, Any, np.ndarray], np.ndarray]
"""Takes a batch's observations, its masks and where an episode has just begun, and gives its actions."""


class Seat(NamedTuple):
    """What a player is told at the start of an episode.

    :param rng: the episode's own stream. A player that draws from it scores alike on any number of envs.
    :param env: the unwrapped env or game, for a player that `needs_env`
    :param agent: whom it plays, as an opponent in a game
    :param seed: what the env was reset with, if the instances are seeded
    :param slot: its row in the batch of envs
    :param step: how many steps that batch has taken
    :param stack: the env with all its wrappers, for a player that `needs_env`
    """

    action_space: spaces.Space
    rng: np.random.Generator
    env: Any = None
    agent: Any = None
    seed: int | None = None
    slot: int = 0
    step: int = 0
    stack: Any = None


class Memory(Enum):
    """How long a player's `Move` lasts before it is asked for a new one."""

    EPISODE = auto()
    LIFE = auto()
    """A lost life, or an agent that leaves early, ends it too, though the instance goes on."""
    NONE = auto()
    """It remembers nothing of an episode, so one serves for all those of a seat."""


class Player(ABC):
    """A way to pick actions. A new player needs only `begin`; the attributes say how it differs from a rule.

    :cvar plays_in_workers: it may be pickled, and act beside the envs in their own processes
    :cvar sees_preprocessed: it plays on top of a run's stack, and not on the envs' own observations
    :cvar is_checked: an action that is not legal is an error, and so is never taken
    :cvar stream: the purpose of its `Seat.rng`
    """

    memory = Memory.EPISODE
    plays_in_workers = True
    sees_preprocessed = False
    is_checked = True
    watches = False
    stream = Stream.RANDOM_PLAY

    @abstractmethod
    def begin(self, seat: Seat) -> Move:
        """Return what picks the actions of one episode, with any state that it needs."""

    @property
    def needs_env(self) -> bool:
        """Whether its `Seat` must have the env."""
        return False

    @property
    def may_keep_state(self) -> bool:
        """Whether something could outlast a `Move`, so that it must play one episode at a time.

        One instance serves all the seats. A player that keeps nothing on itself says so, and is quicker.
        """
        return True

    @property
    def name(self) -> str:
        return type(self).__name__

    def __str__(self) -> str:
        return f"the player {self.name}"

    def seated(self, seat: Seat) -> Move:
        """Return the move of `begin`, under the checks that it asks for. The loops call this."""
        if not self.is_checked:
            return self.begin(seat)
        try:
            move = self.begin(seat)
        except Exception as error:
            raise RuleError(f"{self} raised {with_source_line(error)}") from error
        return _checked(self, move, seat.action_space)

    def see_the_end(self, seat: Seat, obs: Obs, outcome: str) -> None:  # noqa: B027
        """As an opponent that `watches`, take in a game's last observation, and "win", "draw" or "loss"."""

    def probabilities(self, obs: Obs, masks: Any, state: Any = None) -> np.ndarray:
        """Return for a batch how likely it is to pick each action."""
        raise VecmaskError(f"{self} has no probabilities: only a model has.")

    def values(self, obs: Obs, masks: Any, state: Any = None) -> np.ndarray:
        """Return for a batch the return that it expects."""
        raise VecmaskError(f"{self} has no values: only a model has.")

    # Short cuts, for a player that is quicker on a whole batch

    def batch_move(self, venv: "VecEnv") -> BatchMove | None:
        """Return what picks the actions of all the seats at once, or None to have each begin by itself."""
        return None

    def compiled_actor(self, venv: "VecEnv", obs: Obs) -> Any:
        """Return a `RolloutActor` that acts for it in the workers from these observations on, or None."""
        return None


def as_player(source: Any) -> Player:
    """Return the player for "random", for a rule's function, or for the `Ref` of a function or a player."""
    if source == RANDOM:
        return RandomPlayer()
    loaded = load_refs(source)
    if isinstance(loaded, Player):
        return loaded
    return Rule(source)


class RandomPlayer(Player):
    """Picks evenly among the legal actions."""

    is_checked = False
    may_keep_state = False

    def begin(self, seat: Seat) -> Move:
        return at_random(seat.action_space, seat.rng)


def at_random(space: spaces.Space, rng: np.random.Generator) -> Move:
    """Return a move that picks evenly among the legal actions."""
    if has_choices(space):
        layout = MaskLayout(space)
        return lambda obs, mask: layout.sample(np.ones(layout.width) if mask is None else mask, rng)
    seeded_space = copy.deepcopy(space)
    seeded_space.seed(int(rng.integers(2**31)))
    return lambda obs, mask: seeded_space.sample()


@dataclass(frozen=True)
class Rule(Player):
    """`function(obs, mask)`, or its import path. One with a parameter named `env` gets that too."""

    function: Callable[..., Any] | Ref
    memory = Memory.NONE

    @classmethod
    def named(cls, name: str | Callable[..., Any], cwd: str) -> "Rule | None":
        """Return the rule, or None if the name is no import path, or is also that of a file or a folder."""
        if callable(name):
            return cls(name)
        words = re.split("[.:]", name)
        is_path = len(words) > 1 and all(map(str.isidentifier, words)) and not _FILE_SUFFIX.search(name)
        if is_path and not Path(cwd, name).exists():
            return cls(Ref(name))
        return None

    def problems(self, where: str) -> Iterator[Problem]:
        """Import the rule, and yield what is wrong with it before any move. The path may name a `Player`."""
        try:
            function = load_refs(self.function)
        except (Exception, SystemExit) as error:
            what = f"{self} cannot be imported: {with_source_line(error)}"
            near = did_you_mean(getattr(error, "name", ""), dir(getattr(error, "obj", None)))
            fix = near or "Check the path, or run from the folder that holds it."
            yield Problem(where, what, fix, code="cannot-import")
            return
        if isinstance(function, Player):
            return
        if isinstance(function, type) and issubclass(function, Player):
            what = f"{self.name} is a class of players."
            yield Problem(where, what, "Name an instance of it.", code="not-a-rule")
            return
        try:
            keywords = {"env": None} if self.needs_env else {}
            inspect.signature(function).bind("obs", "mask", **keywords)
        except (TypeError, ValueError) as error:
            what = f"{self.name} cannot be called as a rule: {error}."
            fix = "Name a function of (obs, mask), or of (obs, mask, env)."
            yield Problem(where, what, fix, code="not-a-rule")

    def begin(self, seat: Seat) -> Move:
        function = load_refs(self.function)
        if self.needs_env:
            return partial(function, env=seat.env)
        return function

    @property
    def needs_env(self) -> bool:
        return "env" in inspect.signature(load_refs(self.function)).parameters

    @property
    def may_keep_state(self) -> bool:
        """Whether a call could leave something behind for the next: in an object, a module or a generator."""
        return Survey(self.function).may_keep_state

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", None) or str(as_json(self.function))

    def __str__(self) -> str:
        return f"the rule {self.name}"


class Explorer(Player):
    """Plays as the teacher, but at random where `explores` is true, by step and slot."""

    is_checked = False  # The teacher's moves are.
    may_keep_state = False  # A teacher that may is given a single env.

    def __init__(self, teacher: Player, explores: np.ndarray) -> None:
        self._teacher = teacher
        self._explores = explores
        self.memory = teacher.memory
        self.plays_in_workers = teacher.plays_in_workers

    @property
    def needs_env(self) -> bool:
        return self._teacher.needs_env

    @property
    def name(self) -> str:
        return self._teacher.name

    def begin(self, seat: Seat) -> Move:
        random_move = at_random(seat.action_space, seat.rng)
        teachers_move = self._teacher.seated(seat)
        explores = self._explores[:, seat.slot]
        step_numbers = count(seat.step)

        def move(obs: Obs, mask: Any) -> Any:
            if explores[next(step_numbers) % len(explores)]:  # Workers run ahead of its end.
                return random_move(obs, mask)
            return teachers_move(obs, mask)

        return move


def _checked(player: Player, move: Move, space: spaces.Space) -> Move:
    """Return the move with a RuleError for an exception, and for an action that is not legal."""
    layout = MaskLayout(space) if has_choices(space) else None

    def checked_move(obs: Obs, mask: Any) -> Any:
        try:
            picked = move(obs, None if mask is None else mask.copy())
        except Exception as error:
            raise RuleError(f"{player} raised {with_source_line(error)}") from error
        action = _as_action_of(space, layout, picked)
        if action is None:
            what = f"{player} returned {shown(picked)}, which is no action of {space}."
            raise RuleError(f"{what} Return what the env's step() takes.")
        if layout is not None and mask is not None:
            form = layout.form_of_one(mask)
            if not form.allows(layout.choices(_batch_of([action], space)))[0]:
                what = f"{player} picked {shown(picked)}, {form.what_is_legal()}."
                raise RuleError(f"{what} Have it choose where its second argument is true.")
        return action

    return checked_move


def _as_action_of(space: spaces.Space, layout: MaskLayout | None, picked: Any) -> Any:
    """Return an action in the space's own dtype and shape, or None if it is no action of the space."""
    if space.shape is None:
        return _as_nested_action(space, picked)
    try:
        numbers = np.asarray(picked, float).reshape(space.shape)
    except (TypeError, ValueError):
        return None
    if not np.isfinite(numbers).all():
        return None
    action = numbers.astype(space.dtype)[()]
    if layout is None or ((action == numbers).all() and space.contains(action)):
        return action
    return None


def _as_nested_action(space: spaces.Space, picked: Any) -> Any:
    def as_part(leaf: spaces.Space, part: Any) -> Any:
        if leaf.shape is None:
            return part
        return _as_action_of(leaf, MaskLayout(leaf) if has_choices(leaf) else None, part)

    try:
        action = map_leaves(as_part, space, picked)
    except (LookupError, TypeError):
        return None
    if any(part is None for _, part in leaves(action)):
        return None
    return action


def _batch_of(actions: list[Any], space: spaces.Space) -> np.ndarray:
    if space.shape is None:  # NumPy would take tuples for rows.
        return np.fromiter(actions, object)
    return np.array(actions)


@dataclass
class PlayerActor:
    """Seats a player at each slot of a batch. It is a `RolloutActor`, so a worker can run a copy of it.

    :param slot_seeds: the seed of each slot's episodes, so that no draw depends on the layout
    :param slots_per_env: the agents of one env share its seed, and each gets a stream of its own from it
    :param resting: the slots that have no episode to play, and so are never shown to the player
    """

    player: Player
    space: spaces.Space
    slot_seeds: Sequence[Sequence[int]]
    slots_per_env: int = 1
    resting: Sequence[int] = ()

    def begin(self, slots: range, envs: Sequence[Any]) -> None:
        self._slots = slots
        self._coming_seeds = [iter(self.slot_seeds[slot]) for slot in slots]
        self._seats = []
        for slot, env, seeds in zip(slots, envs, self._coming_seeds, strict=True):
            seed = next(seeds, None)
            seat = Seat(self.space, self._stream(slot, seed), _users_env(env), None, seed, slot, stack=env)
            self._seats.append(seat)
        self._moves: list[Move | None] = [None] * len(slots)
        self._resting_rows: set[int] = set()
        self.rest(slot for slot in self.resting if slot in slots)

    def rest(self, slots: Iterable[int]) -> None:
        """Have these slots play at random, since some backends step their envs all the same."""
        for slot in slots:
            row = self._slots.index(slot)
            self._resting_rows.add(row)
            self._moves[row] = at_random(self.space, self._seats[row].rng)

    def forget(self, rows: Iterable[int]) -> None:
        """Have the player begin again in these rows, with the streams that they have."""
        for row in rows:
            if row not in self._resting_rows:
                self._moves[row] = None

    def act(self, step: int, obs: Obs, masks: Any, starts: np.ndarray | None) -> tuple[Any, Any]:
        if step > 0 and starts is not None and self.player.memory != Memory.NONE:
            self._begin_episodes(np.flatnonzero(starts).tolist())
        if isinstance(masks, np.ndarray):
            masks = masks.copy()  # A player may keep its mask.
        picked = []
        for row, move in enumerate(self._moves):
            if move is None:
                move = self.player.seated(self._seats[row]._replace(step=step))
                self._moves[row] = move
            picked.append(move(take(obs, row), None if masks is None else masks[row]))
        actions = _batch_of(picked, self.space)
        return actions, actions.copy()

    def _begin_episodes(self, rows: list[int]) -> None:
        self.forget(rows)
        for row in rows:
            seed = next(self._coming_seeds[row], None)
            if seed is not None:
                seat = self._seats[row]
                self._seats[row] = seat._replace(rng=self._stream(seat.slot, seed), seed=seed)

    def _stream(self, slot: int, seed: int | None) -> np.random.Generator:
        return generator_for(self.player.stream, seed, slot % self.slots_per_env)


def _users_env(env: Any) -> Any:
    """Return the env as its author wrote it. Gymnasium's wrappers hide its attributes, and ours a game."""
    bare = getattr(env, "unwrapped", env)
    if hasattr(type(bare), "bare_game"):
        return bare.bare_game
    return bare
