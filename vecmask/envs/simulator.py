"""Try actions on an env in the middle of an episode, and leave it as it was.

A `Simulator` steps the env's own objects, with their state put aside. Copying the objects would not do:
`deepcopy` makes a new, unreset game of an `EzPickle`, and a closure would go on stepping the original.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, ClassVar, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from vecmask.config.run_config import REWARD
from vecmask.envs.agents import as_shown_by
from vecmask.envs.contents import Linked, contents_of, is_an_env, is_never_copied
from vecmask.envs.infos import as_number
from vecmask.envs.mask_sources import reader_of
from vecmask.envs.monitor import SB3_MONITOR, off_the_books
from vecmask.envs.wrappers import generators_of, is_a, layers, seeded_reset
from vecmask.masks.faults import DeadEnd
from vecmask.masks.forms import NextMasks
from vecmask.masks.layout import ARRAY_SPACES, MaskLayout, has_choices
from vecmask.masks.options import MaskOptions
from vecmask.nested import Obs, leaves, map_leaves
from vecmask.seeds import (
    generators_kept,
    global_generators_kept,
    is_generator,
    reseed,
    seed_global_generators,
)


class Saved(NamedTuple):
    """A moment of a simulated episode.

    :param actions: those since the simulator was opened
    :param reward: their rewards, summed
    :param monitored: the episode's return so far, as each monitor has it
    """

    state: Any
    actions: tuple[Any, ...]
    reward: float
    monitored: list[float]


class Simulator(ABC):
    """Plays on from a live env's state. Its subclasses are the ways to come back to a moment.

    :param masks: where the env has its mask
    :param measure: the reward, or the key of the last info, by which an episode is judged
    :param reset_arguments: those that began the episode, with a seed, if they are known
    :ivar played: the real episode's actions so far, to which the caller adds
    :ivar actions: the simulated ones that follow
    :ivar reward: their rewards, summed
    :ivar info: the last one's
    """

    way: ClassVar[str]

    def __init__(
        self, env: gym.Env, masks: MaskOptions, measure: str, reset_arguments: Mapping[str, Any] | None
    ) -> None:
        self.env = env
        self._measure = measure
        self.played: list[Any] = []
        self.actions: list[Any] = []
        self._reset_arguments = reset_arguments
        self._masks = as_shown_by(env, masks)
        self._reader = None
        if self._masks.origin != "none" and has_choices(env.action_space):
            self._reader = reader_of(env, self._masks)
        self._monitors = [layer for layer in layers(env) if is_a(layer, SB3_MONITOR)]
        self._as_arrays = _converter_to(env.observation_space)
        self.reward = 0.0
        self.info: dict[str, Any] = {}

    @contextmanager
    def opened(self) -> Iterator[Saved]:
        """Give the real env's moment. Restore that first. After the block the env is as it was."""
        self._contents = contents_of(self.env)
        self._own_generators = generators_of(self.env)
        self._first_generators = self._generators_among(self._contents)
        self.actions = []
        self.reward = 0.0
        with ExitStack() as undo:
            undo.enter_context(global_generators_kept())
            undo.enter_context(generators_kept(self._first_generators))
            for monitor in self._monitors:
                undo.callback(_set_attributes, monitor, vars(monitor))
                _set_attributes(monitor, off_the_books(monitor))
            for part in filter(is_an_env, self._contents):
                if vars(part).get("render_mode") == "human":
                    undo.callback(vars(part).update, render_mode="human")
                    vars(part)["render_mode"] = None
            undo.enter_context(self._real_state_kept())
            yield self.save()

    def save(self) -> Saved:
        monitored = [sum(monitor.rewards) for monitor in self._monitors]
        return Saved(self._state(), tuple(self.actions), self.reward, monitored)

    def restore(self, saved: Saved, future: int) -> None:
        """Go back to a moment. From there the env draws by the seed `future`, and never as it really will."""
        self._load(saved.state)
        self.actions = list(saved.actions)
        self.reward = saved.reward
        for monitor, total in zip(self._monitors, saved.monitored, strict=True):
            vars(monitor).update(rewards=[total], ended=None, needs_reset=False)
        self.draw_by(future)

    def draw_by(self, future: int) -> None:
        reseed(self._generators(), future)
        seed_global_generators(future)

    def step(self, action: Any) -> tuple[Obs, Any] | None:
        """Return the next observation and its mask, as a player gets them, or None at the episode's end."""
        self.actions.append(action)
        if type(action) not in (int, np.int64):
            action = copy.deepcopy(action)  # An env may change it in place.
        obs, reward, terminated, truncated, self.info = self.env.step(action)
        self.reward += float(reward)
        if terminated or truncated:
            return None
        try:
            return self.view(obs, self.info)
        except DeadEnd:
            return None

    def view(self, obs: Obs, info: Mapping[str, Any]) -> tuple[Obs, Any]:
        """Return an observation of the env in its space's dtypes, and the mask that goes with it."""
        reader = self._reader
        flags = None if reader is None else reader.read(obs, info)
        obs = self._as_arrays(obs)
        if reader is None or flags is None:
            return obs, None
        if not reader.is_asked:
            return obs, np.frombuffer(flags, bool).reshape(reader.shape)
        layout = MaskLayout(self.env.action_space)
        ask = copy.copy(reader).ask  # The reader itself goes on to other moments.
        return obs, NextMasks(
            lambda function, arguments: [function(ask, arguments[0])], [0], layout.starts, layout.sizes
        )

    def present_view(self, obs: Obs, given_mask: Any) -> tuple[Obs, Any]:
        """Return a `view` of a live env, whose last info is not at hand. The caller may know the mask."""
        if given_mask is not None:
            given = MaskOptions("info:mask", self._masks.format)
            self._reader = reader_of(self.env, given)
        return self.view(obs, {} if given_mask is None else {"mask": given_mask})

    def result(self) -> float:
        """Return the measure of the episode that has just ended, or NaN. The reward is the env's own."""
        if self._measure != REWARD:
            return as_number(self.info.get(self._measure))
        if not self._monitors:
            return self.reward
        monitor = self._monitors[-1]
        return sum(monitor.rewards) if monitor.rewards else monitor.ended["r"]

    def _generators(self) -> list[Any]:
        """Return those to seed after going back to a moment."""
        return self._first_generators

    def _generators_now(self) -> list[Any]:
        return self._generators_among(contents_of(self.env))

    def _generators_among(self, contents: list[Any]) -> list[Any]:
        held = filter(is_generator, contents)
        return list({id(generator): generator for generator in [*held, *self._own_generators]}.values())

    @abstractmethod
    def _real_state_kept(self) -> Any:
        """Return a context, after which the env has the state that it has now."""

    @abstractmethod
    def _state(self) -> Any: ...

    @abstractmethod
    def _load(self, state: Any) -> None: ...


class ByCopy(Simulator):
    """Gives each of the env's layers a deep copy of its attributes. The real ones are never touched."""

    way = "copies the env's attributes"

    def _holders(self) -> list[Any]:
        """Return the objects whose attributes are copied."""
        parts = filter(is_an_env, self._contents)
        return [part for part in parts if not any(part is monitor for monitor in self._monitors)]

    @contextmanager
    def _real_state_kept(self) -> Iterator[None]:
        self._copied = self._holders()
        kept = [value for value in self._contents if is_an_env(value) or is_never_copied(value)]
        self._kept = {id(value): value for value in kept}
        real = [vars(holder) for holder in self._copied]
        try:
            yield
        finally:
            for holder, attributes in zip(self._copied, real, strict=True):
                _set_attributes(holder, attributes)

    def _state(self) -> Any:
        if not self._copied:
            return None
        return Linked.of([vars(holder) for holder in self._copied], self._kept).copied(self._kept)

    def _load(self, state: Any) -> None:
        if state is None:
            return
        for holder, attributes in zip(self._copied, state.copied(self._kept).value, strict=True):
            _set_attributes(holder, attributes)


class ByState(ByCopy):
    """Uses the env's `get_state` and `set_state`. Only the wrappers above those are copied."""

    way = "uses the env's get_state and set_state"

    def _holders(self) -> list[Any]:
        parts = super()._holders()
        place = next(place for place, part in enumerate(parts) if has_a_state(part))
        self._owner = parts[place]
        return parts[:place]

    @contextmanager
    def _real_state_kept(self) -> Iterator[None]:
        with super()._real_state_kept():
            real = self._owner.get_state()
            attributes = vars(self._owner).copy()
            try:
                self._owner.set_state(self._owner.get_state())
                self._renews_generators = not all(map(self._is_known, self._generators_now()))
                yield
            finally:
                vars(self._owner).update(attributes)  # A running total that the state misses stays true.
                self._owner.set_state(real)

    def _is_known(self, generator: Any) -> bool:
        return any(generator is known for known in self._first_generators)

    def _state(self) -> Any:
        return super()._state(), self._owner.get_state()

    def _load(self, state: Any) -> None:
        super()._load(state[0])
        self._owner.set_state(state[1])

    def _generators(self) -> list[Any]:
        return self._generators_now() if self._renews_generators else self._first_generators


class ByReplay(Simulator):
    """Resets the env with its seed, and plays the actions again. A state is those, with their futures."""

    way = "replays the env's actions from its seed"

    @contextmanager
    def _real_state_kept(self) -> Iterator[None]:
        self._futures: dict[int, int] = {}
        try:
            yield
        finally:
            self._load(((), {}))

    def draw_by(self, future: int) -> None:
        self._futures[len(self.actions)] = future
        super().draw_by(future)

    def _state(self) -> Any:
        return tuple(self.actions), self._futures.copy()

    def _load(self, state: Any) -> None:
        actions, futures = state
        assert self._reset_arguments is not None
        seeded_reset(self.env, self.env.reset, self._reset_arguments)
        for number, action in enumerate([*self.played, *actions], -len(self.played)):
            if number in futures:
                super().draw_by(futures[number])
            self.env.step(copy.deepcopy(action))
        self._futures = futures.copy()

    def _generators(self) -> list[Any]:
        return self._generators_now()  # A reset makes new ones.


class Straight(Simulator):
    """Plays the real env itself, with no way back. The others are held to what it shows."""

    def _real_state_kept(self) -> Any:
        return nullcontext()

    def _state(self) -> Any:
        return None

    def _load(self, state: Any) -> None:
        pass


def _converter_to(space: spaces.Space) -> Callable[[Any], Obs]:
    """Return what gives an observation the shapes and dtypes of its space, as a backend's buffers do."""
    if isinstance(space, ARRAY_SPACES):
        dtype, shape = space.dtype, space.shape
        return lambda obs: np.asarray(obs, dtype).reshape(shape)[()]
    if isinstance(space, spaces.Dict | spaces.Tuple):
        converters = map_leaves(_converter_to, space)
        return lambda obs: map_leaves(lambda convert, part: convert(part), converters, obs)
    return lambda obs: obs


def _set_attributes(holder: Any, attributes: dict[str, Any]) -> None:
    object.__setattr__(holder, "__dict__", attributes)


def has_a_state(part: Any) -> bool:
    return hasattr(type(part), "get_state") and hasattr(type(part), "set_state")


def bytes_of(view: tuple[Obs, Any]) -> bytes:
    """Return an observation and its mask in a form in which two can be told apart."""
    return b"".join(np.asarray(leaf).tobytes() for _, leaf in leaves(view) if _holds_numbers(leaf))


def _holds_numbers(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject
