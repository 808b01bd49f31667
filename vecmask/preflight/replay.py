"""Play an env's opening again and again, to see what decides an instance and whether envs disturb each other.

Every try goes through the user's wrappers. What is compared is taken below them, where the score is: a
wrapper that normalises observations gives other numbers each time, and changes no instance.
"""

import copy
import pickle
import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np

from vecmask.backends.base import Backend, StepBatch
from vecmask.backends.in_process import InProcessBackend
from vecmask.config.fingerprints import Fingerprint, Place, Survey, digest_at, is_frameworks
from vecmask.config.run_config import RunConfig
from vecmask.envs.metrics import as_number
from vecmask.envs.wrappers import generators_of, holders_of, layers
from vecmask.errors import ConfigError, one_line
from vecmask.preflight import env_api
from vecmask.seeds import Generator, Stream, generator_for, generators_kept, global_generators_kept, state_of

SEED = 1
"""Not 0, which some envs take for no seed."""
SHORT_OPENING = 6
_MOST_ITEMS_HASHED = 10_000
_LONGEST_OPENING, _OPENING_SECONDS = 200, 0.1

Sight = tuple[Any, float]
"""An observation, and the reward that came with it."""
Trace = list[list[Sight]]
"""What an env has shown at a reset, and at each step after it."""


class Recorder(gym.Wrapper):
    """Goes below `env_wrapper`, and notes what the env itself gives."""

    def __init__(self, env: gym.Env, on_call: Callable[[], None]) -> None:
        super().__init__(env)
        self._on_call = on_call
        self.sights: list[Sight] | None = None
        """Nothing is noted while it is None."""
        self.notes_resets = False
        self.after_step: Callable[[], None] = lambda: None

    def reset(self, **kwargs: Any) -> Any:
        self._on_call()
        result = self.env.reset(**kwargs)
        if self.sights is not None and self.notes_resets:
            self.sights.append((copy.deepcopy(result[0]), 0.0))
        return result

    def step(self, action: Any) -> Any:
        self._on_call()
        result = self.env.step(action)
        if self.sights is not None:
            self.after_step()
            self.sights.append((copy.deepcopy(result[0]), as_number(result[1])))
        return result


@dataclass
class Replay:
    """Plays one instance on a backend, always with the same random choices among the legal actions.

    :param env: the backend's one env. A library's batch has none.
    :param can_step: some action is known to be legal
    """

    backend: Backend
    env: gym.Env | None
    config: RunConfig
    can_step: bool
    shared_draws: bool = False
    """Whether a step has drawn from a generator that other envs in the process have too."""

    def __post_init__(self) -> None:
        self._recorder = next((layer for layer in layers(self.env) if isinstance(layer, Recorder)), None)
        self._shared: list[Generator] = []
        self._states_before_step: bytes | None = None
        if self._recorder is not None:
            self._recorder.after_step = self._look_for_draws

    def _look_for_draws(self) -> None:
        if self._states_before_step not in (None, self._shared_states()):
            self.shared_draws = True
        self._states_before_step = None

    def lasting_state(self) -> tuple[Fingerprint, Fingerprint]:
        """Return hashes of the user's objects and of their modules, after a set opening and a reset.

        Two of these differ by what has built up in between, such as a count of episodes.
        """
        self.trace(n_steps=SHORT_OPENING)
        self.trace(n_steps=0)
        assert self.env is not None
        everyone = holders_of(self.env)
        holders = [holder for holder in everyone if not is_frameworks(type(holder))]
        attributes = {}
        for holder in holders:
            for name, value in getattr(holder, "__dict__", {}).items():
                if not any(value is layer for layer in everyone):
                    is_large = isinstance(value, list | dict | deque) and len(value) > _MOST_ITEMS_HASHED
                    place = Place(type(holder).__module__, name)
                    attributes[name] = str(len(value)) if is_large else digest_at(place, value)
        return attributes, Survey([type(holder) for holder in holders]).fingerprint

    def trace(self, is_seeded: bool = True, n_steps: int = _LONGEST_OPENING) -> Trace:
        """Return as much of the first episode as a short time allows.

        :param is_seeded: seed all that an evaluation does, and not the reset alone
        """
        trace, deadline = [], time.monotonic() + _OPENING_SECONDS
        try:
            for sights in islice(self._steps(is_seeded), n_steps + 1):
                trace.append(sights)
                if time.monotonic() > deadline:
                    break
        finally:
            self._stop()
        return trace

    def _steps(self, is_seeded: bool, seed: int = SEED) -> Iterator[list[Sight]]:
        backend, count = self.backend, self.backend.num_envs
        options = copy.deepcopy(dict(next(iter(self.config.get("eval_options", ())), {})))
        instance = {"seed": seed, "options": options} if options else {"seed": seed}
        backend.queue_resets([[instance]] * count)  # That also ends a game that has lives left.
        if not is_seeded:
            backend.queue_resets(())
        self._listen(notes_resets=True)
        batch = backend.reset(range(seed, seed + count), [options] * count)
        yield self._sights_in(batch)
        rng = generator_for(Stream.RANDOM_PLAY, seed)
        while self.can_step and not batch.final_obs:
            self._listen(notes_resets=False)
            actions = backend.random_actions(batch.masks, rng)
            self._states_before_step = self._shared_states()
            backend.send(actions)
            batch = backend.recv()
            if not batch.final_obs:  # Otherwise a reset has drawn since, and only the recorder could tell.
                self._look_for_draws()
            yield self._sights_in(batch)

    def _listen(self, notes_resets: bool) -> None:
        if self._recorder is not None:
            self._recorder.sights, self._recorder.notes_resets = [], notes_resets

    def _stop(self) -> None:
        if self._recorder is not None:
            self._recorder.sights = None
        self.backend.queue_resets(())

    def _shared_states(self) -> bytes:
        return pickle.dumps([random.getstate(), np.random.get_state(), *map(state_of, self._shared)])

    def _sights_in(self, batch: StepBatch) -> list[Sight]:
        """A library's batch has no recorder, and a wrapper may go round one. The batch then stands in."""
        sights = list(self._recorder.sights or ()) if self._recorder else []
        if not sights:
            sights.append((batch.final_obs or batch.obs, float(batch.rewards.sum())))
        if batch.final_obs:
            sights.append((0, as_number(batch.infos[0].get(self.config.objective.measure, 0))))
        else:
            sights.append((batch.masks, 0.0))
        return sights

    def why_not_two(self, reference: Trace | None, make: Callable[[], "Replay"]) -> str:
        """Make and play a second env in the middle of an episode, and say what goes wrong, if anything.

        :param reference: the trace of this env alone, if it repeats
        """
        assert self.env is not None
        shared = "two instances in one process share their state"
        steps, trace = self._steps(is_seeded=True), Trace()
        with suppress(Exception):  # The probe has reported whatever this env does wrong by itself.
            trace += islice(steps, min(len(reference or ()) // 2, SHORT_OPENING) + 1)
        masks = self._masks_now()
        try:
            # A shared generator is no shared board: it only moves on.
            with global_generators_kept(), generators_kept(generators_of(self.env)):
                second = make()
                list(islice(second._steps(is_seeded=False, seed=SEED + 1), 3))
                second._stop()
        except (Exception, SystemExit) as error:
            return f"a second instance in one process raises {_cause_of(error)}"
        assert second.env is not None
        theirs = set(map(id, generators_of(second.env)))
        self._shared = [generator for generator in generators_of(self.env) if id(generator) in theirs]
        try:
            if not np.array_equal(masks, self._masks_now()):
                return shared
            for expected in (reference or [])[len(trace) :]:
                if not are_alike([next(steps)], [expected]):
                    return shared
        except Exception:
            return shared
        finally:
            self._stop()
        return ""

    def _masks_now(self) -> Any:
        """Return the masks as the env would give them if it were asked again."""
        if not isinstance(self.backend, InProcessBackend):
            return None
        with suppress(Exception):
            self.backend.group.refresh_masks()
            return self.backend.masks()
        return None


def _cause_of(error: BaseException) -> str:
    if isinstance(error, ConfigError):
        return error.problems[0].what.partition(": ")[2].rstrip(".")
    return one_line(error.__cause__ or error)


def are_alike(first: Trace, second: Trace) -> bool:
    """Whether two traces agree for as long as both go on, but for the rounding of a physics engine."""
    for ours, theirs in zip(first, second, strict=False):
        if len(ours) != len(theirs):
            return False
        for (our_obs, our_reward), (their_obs, their_reward) in zip(ours, theirs, strict=True):
            is_same_reward = np.isclose(our_reward, their_reward, rtol=1e-3, atol=0, equal_nan=True)
            if not (is_same_reward and env_api.same(our_obs, their_obs)):
                return False
    return True
