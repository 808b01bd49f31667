"""Find by trial how an env can be simulated: no way of going back is trusted before it has been tried."""

import statistics
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from vecmask.config.run_config import REWARD
from vecmask.envs.contents import contents_of, is_an_env
from vecmask.envs.infos import as_number
from vecmask.envs.players import at_random
from vecmask.envs.simulator import (
    ByCopy,
    ByReplay,
    ByState,
    Saved,
    Simulator,
    Straight,
    bytes_of,
    has_a_state,
)
from vecmask.envs.wrappers import has_lives, seeded_reset
from vecmask.errors import ConfigError, Problem, with_source_line
from vecmask.masks.options import MaskOptions


class Simulation(NamedTuple):
    """How an env can be simulated, as a trial has shown.

    :param is_random: the same actions from the same moment may end differently
    :param seconds: what it takes to go back to a moment
    :param failures: why each quicker way was passed over
    """

    cls: type[Simulator]
    masks: MaskOptions
    is_random: bool
    seconds: float
    failures: tuple[str, ...]

    def __str__(self) -> str:
        cost = f"{self.seconds * 1e6:,.0f} us" if self.seconds < 0.01 else f"{self.seconds * 1e3:,.0f} ms"
        sentences = [f"Search {self.cls.way}, which takes {cost} each time.", *self.failures]
        if self.cls is ByReplay:
            sentences.append("It foresees any draw of a generator that is no Python object.")
        if self.is_random:
            sentences.append("The env's steps are random, so it averages over fresh draws.")
        return " ".join(sentences)


def simulation_after_reset(env: gym.Env, measure: str, masks: MaskOptions, arguments: Any) -> Simulation:
    """Return the quickest way that works, for `Backend.call`. It leaves the env in need of a reset."""
    masks = replace(masks, source_was_found=False)  # The real episodes hold it against any other source.

    def at_the_start(cls: type[Simulator]) -> tuple[Simulator, Any]:
        simulator = cls(env, masks, measure, arguments)
        return simulator, simulator.view(*seeded_reset(env, env.reset, arguments))[1]

    ways = _ways_with_no_reset(env)
    reference = _Reference.of(_straight_playout(*at_the_start(Straight)) for _ in range(2))
    if reference.steps is not None:
        ways.append(ByReplay)
    failures: list[str] = []
    for cls in ways:
        try:
            return _tried(*at_the_start(cls), masks, reference, failures)
        except Exception as error:
            failures.append(_failure(cls, error))
    if reference.steps is None:
        failures.append("Nor does a seed give the same episode twice, for a replay.")
    raise _no_way(failures)


def simulation_of_seats(env: gym.Env, measure: str, masks: MaskOptions, arguments: Any) -> Simulation:
    """Do the same for a turn-based game whose every seat is to be searched. No replay can come back there."""
    seeded_reset(env, env.reset, arguments)
    every_seat = env.unwrapped.with_every_seat()  # type: ignore[attr-defined]
    return simulation_of_live(every_seat, REWARD, masks, every_seat.action_masks())


def simulation_of_live(env: gym.Env, measure: str, masks: MaskOptions, mask: Any) -> Simulation:
    """Return the way for an env in the middle of an episode. If it fails, no other can be trusted."""
    cls = _ways_with_no_reset(env)[0]
    try:
        return _tried(cls(env, masks, measure, None), mask, masks, _Reference(), [])
    except Exception as error:
        raise _no_way([_failure(cls, error), "The trial may have changed the env."]) from error


def _ways_with_no_reset(env: gym.Env) -> list[type[Simulator]]:
    if has_lives(env):
        what = "needs episodes that end, and a wrapper of this env ends one at each lost life."
        raise ConfigError(Problem("search", what, "Leave that wrapper out.", code="cannot-search"))
    if any(has_a_state(part) for part in contents_of(env) if is_an_env(part)):
        return [ByState, ByCopy]
    return [ByCopy]


def _failure(cls: type[Simulator], error: Exception) -> str:
    reason = str(error) if isinstance(error, _Unfaithful) else f"it meets {with_source_line(error)}"
    return f"If it {cls.way}, {reason.rstrip('.')}."


def _no_way(failures: list[str]) -> ConfigError:
    what = f"has no way to go back to a state of the env. {' '.join(failures)}"
    fix = "Give the env get_state() and set_state(state), and draw only from generators that it holds."
    return ConfigError(Problem("search", what, fix, code="cannot-search"))


class _Unfaithful(Exception):
    """A way of going back has changed what followed."""


_TRIAL_STEPS = 20_000
_TRIAL_SECONDS = 0.5
_FEWEST_PLAYOUTS = 2
_MOST_PLAYOUTS = 50


class _Playout(NamedTuple):
    """What came of each of some steps, the mask after them, and the numbers in the last info, as text."""

    steps: list[Any]
    mask: Any
    measures: dict[Any, str]


class _Reference(NamedTuple):
    """What two playouts of the real env from one seed have in common. A live env has none to offer.

    :param measures: of the last info, without such as the time on the clock
    """

    steps: list[Any] | None = None
    measures: Mapping[Any, str] = {}

    @classmethod
    def of(cls, playouts: Iterable[_Playout]) -> "_Reference":
        first, second = playouts
        if first.steps != second.steps:
            return cls()
        return cls(first.steps, dict(first.measures.items() & second.measures.items()))

    def check(self, playout: _Playout) -> None:
        if self.steps not in (None, playout.steps):
            raise _Unfaithful("an episode goes another way than in the real env")
        for key, value in self.measures.items():
            if playout.measures.get(key) != value:
                raise _Unfaithful(f"an episode ends with another {key} than in the real env")


def _straight_playout(simulator: Simulator, mask: Any) -> _Playout:
    with simulator.opened() as root:
        simulator.restore(root, 0)
        return _playout(simulator, mask, 0)


def _tried(
    simulator: Simulator, mask: Any, masks: MaskOptions, reference: _Reference, failures: list[str]
) -> Simulation:
    """Play on from the start and from the middle of an episode, with and without going back there."""
    timings = []

    def played_from(saved: Saved, its_mask: Any, seed: int, most_steps: int = _TRIAL_STEPS) -> _Playout:
        began = time.perf_counter()
        simulator.restore(saved, seed)
        timings.append(time.perf_counter() - began)
        return _playout(simulator, its_mask, seed, most_steps)

    with simulator.opened() as root:
        whole = played_from(root, mask, 0)
        reference.check(whole)
        middle_mask = played_from(root, mask, 0, len(whole.steps) // 2).mask
        middle = simulator.save()
        simulator.draw_by(1)
        ending = _playout(simulator, middle_mask, 1)
        played_from(middle, middle_mask, 2)
        if played_from(middle, middle_mask, 1).steps != ending.steps:
            raise _Unfaithful("an episode goes another way after it has gone back")
        reference.check(played_from(root, mask, 0))
    with simulator.opened() as root:
        if played_from(root, mask, 0).steps != whole.steps:
            raise _Unfaithful("the env is not as it was afterwards")
        is_random = _has_random_steps(simulator, root, mask)
    return Simulation(type(simulator), masks, is_random, statistics.median(timings), tuple(failures))


def _has_random_steps(simulator: Simulator, root: Saved, mask: Any) -> bool:
    """Rare luck may be missed here. A search notices that when the real episode leaves its plan."""
    deadline = time.monotonic() + _TRIAL_SECONDS
    for number in range(_MOST_PLAYOUTS):
        if number >= _FEWEST_PLAYOUTS and time.monotonic() > deadline:
            break
        traces = []
        for future in (2 * number, 2 * number + 1):
            simulator.restore(root, future)
            traces.append(_playout(simulator, mask, number).steps)
        if traces[0] != traces[1]:
            return True
    return False


def _playout(simulator: Simulator, mask: Any, seed: int, most_steps: int = _TRIAL_STEPS) -> _Playout:
    """Take legal actions at random, to the episode's end or for so many steps."""
    move = at_random(simulator.env.action_space, np.random.default_rng(seed))
    steps: list[Any] = []
    for _ in range(most_steps):
        view = simulator.step(move(None, mask))
        if view is None:
            steps.append((simulator.reward, str(simulator.result())))
            break
        steps.append((hash(bytes_of(view)), simulator.reward))
        mask = view[1]
    return _Playout(steps, mask, {key: str(as_number(value)) for key, value in simulator.info.items()})
