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

from vecmask import nested
from vecmask.backends.contract import Backend, StepBatch
from vecmask.backends.in_process import InProcessBackend
from vecmask.config.fingerprints import Fingerprint, Place, Survey, digest_at, is_frameworks
from vecmask.config.run_config import RunConfig
from vecmask.envs.infos import as_number
from vecmask.envs.wrappers import generators_of, holders_of, layers
from vecmask.errors import ConfigError, one_line
from vecmask.seeds import Generator, Stream, generator_for, generators_kept, global_generators_kept, state_of

SEED = 1
"""Not 0, which some envs take for no seed."""
SHORT_OPENING = 6
_LONGEST_OPENING = 200
_OPENING_SECONDS = 0.1
_MOST_ITEMS_HASHED = 10_000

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
class Opening:
    """Plays the start of one instance on a backend, always with the same random choices of legal actions.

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
        self._shared_generators: list[Generator] = []
        self._watches_draws = False
        self._states_before_step: bytes | None = None
        if self._recorder is not None:
            self._recorder.after_step = self._look_for_draws

    def trace(
        self, is_seeded: bool = True, n_steps: int = _LONGEST_OPENING, watches_draws: bool = False
    ) -> Trace:
        """Return as much of the first episode as a short time allows.

        :param is_seeded: seed all that an evaluation does, and not the reset alone
        :param watches_draws: look for `shared_draws`, which takes longer than a cheap env's step
        """
        trace = []
        self._watches_draws = watches_draws
        deadline = time.monotonic() + _OPENING_SECONDS
        try:
            for sights in islice(self._steps(is_seeded), n_steps + 1):
                trace.append(sights)
                if time.monotonic() > deadline:
                    break
        finally:
            self._stop()
        return trace

    def lasting_state(self) -> tuple[Fingerprint, Fingerprint]:
        """Return hashes of the user's objects and of their modules, after a set opening and a reset.

        Two of these differ by what has built up in between, such as a count of episodes.
        """
        self.trace(n_steps=SHORT_OPENING)
        self.trace(n_steps=0)
        assert self.env is not None
        all_holders = holders_of(self.env)
        holders = [holder for holder in all_holders if not is_frameworks(type(holder))]
        attributes = {}
        for holder in holders:
            for name, value in getattr(holder, "__dict__", {}).items():
                if any(value is layer for layer in all_holders):
                    continue
                if isinstance(value, list | dict | deque) and len(value) > _MOST_ITEMS_HASHED:
                    attributes[name] = str(len(value))
                else:
                    attributes[name] = digest_at(Place(type(holder).__module__, name), value)
        return attributes, Survey([type(holder) for holder in holders]).fingerprint

    def why_not_two(self, reference: Trace | None, make_second: Callable[[], "Opening"]) -> str:
        """Make and play a second env in the middle of an episode, and say what goes wrong, if anything.

        :param reference: the trace of this env alone, if it repeats
        """
        assert self.env is not None
        reference = reference or []
        steps, played = self._begin_to_repeat(reference)
        if not are_alike(played, reference):  # Its own past has changed it, as it does Box2D's world.
            with suppress(Exception):
                reference = self.trace()
            steps, played = self._begin_to_repeat(reference)
        masks = self._masks_now()
        try:
            # A shared generator is no shared board: it only moves on.
            with global_generators_kept(), generators_kept(generators_of(self.env)):
                second = make_second()
                # Where steps do not repeat, they cannot show a disturbance. The data itself must.
                common_data = None if reference else self._common_data()
                list(islice(second._steps(is_seeded=False, seed=SEED + 1), 3))
                second._stop()
        except (Exception, SystemExit) as error:
            return f"a second instance in one process raises {_cause_of(error)}"
        assert second.env is not None
        theirs = set(map(id, generators_of(second.env)))
        self._shared_generators = [rng for rng in generators_of(self.env) if id(rng) in theirs]
        self._watches_draws = bool(self._shared_generators)  # The reference was watched for the global ones.
        has_changed_data = common_data is not None and common_data != self._common_data()
        if self._goes_on_undisturbed(masks, steps, reference[len(played) :]) and not has_changed_data:
            return ""
        return "two instances in one process seem to share their state"

    def _common_data(self) -> dict[Place, str]:
        """Return hashes of what the user's classes and modules hold for all instances, but for generators."""
        assert self.env is not None
        classes = [type(holder) for holder in holders_of(self.env) if not is_frameworks(type(holder))]
        digests = {}
        with suppress(Exception):  # What cannot be hashed shows nothing.
            for place, value in Survey(classes).places.items():
                if not isinstance(value, Generator):
                    digests[place] = digest_at(place, value)
        return digests

    def _begin_to_repeat(self, reference: Trace) -> tuple[Iterator[list[Sight]], Trace]:
        """Play the first few steps of a trace. Return the steps to come, and what those first have shown."""
        steps = self._steps(is_seeded=True)
        played = Trace()
        with suppress(Exception):  # The probe has reported whatever this env does wrong by itself.
            played += islice(steps, min(len(reference) // 2, SHORT_OPENING) + 1)
        return steps, played

    def _goes_on_undisturbed(self, masks: Any, steps: Iterator[list[Sight]], expected: Trace) -> bool:
        """Return whether the env still has these masks, and whether its next steps are the expected ones."""
        try:
            if not np.array_equal(masks, self._masks_now()):
                return False
            return all(are_alike([next(steps)], [sights]) for sights in expected)
        except Exception:
            return False
        finally:
            self._stop()

    def _masks_now(self) -> Any:
        """Return the masks as the env would give them if it were asked again."""
        if isinstance(self.backend, InProcessBackend):
            with suppress(Exception):
                self.backend.group.refresh_masks()
                return self.backend.masks()
        return None

    def _steps(self, is_seeded: bool, seed: int = SEED) -> Iterator[list[Sight]]:
        """Yield what the env shows at a reset, and at each step of that episode. End it with `_stop`."""
        backend = self.backend
        instance: dict[str, Any] = {"seed": seed}
        options = {}
        if self.config.params.eval_options:
            options = copy.deepcopy(dict(self.config.params.eval_options[0]))
        if options:
            instance["options"] = options
        backend.queue_resets([[instance]] * backend.num_envs)  # That also ends a game that has lives left.
        if not is_seeded:
            backend.queue_resets(())
        self._listen(notes_resets=True)
        batch = backend.reset(range(seed, seed + backend.num_envs), [options] * backend.num_envs)
        yield self._sights_in(batch)

        rng = generator_for(Stream.RANDOM_PLAY, seed)
        while self.can_step and not batch.final_obs:
            self._listen(notes_resets=False)
            actions = backend.random_actions(batch.masks, rng)
            if self._watches_draws and not self.shared_draws:
                self._states_before_step = self._shared_states()
            backend.send(actions)
            batch = backend.recv()
            if not batch.final_obs:  # Otherwise a reset has drawn since, and only the recorder could tell.
                self._look_for_draws()
            yield self._sights_in(batch)

    def _listen(self, notes_resets: bool) -> None:
        if self._recorder is not None:
            self._recorder.sights = []
            self._recorder.notes_resets = notes_resets

    def _stop(self) -> None:
        self._watches_draws = False
        if self._recorder is not None:
            self._recorder.sights = None
        self.backend.queue_resets(())

    def _sights_in(self, batch: StepBatch) -> list[Sight]:
        if self._recorder is not None and self._recorder.sights:
            sights = list(self._recorder.sights)
        else:
            # A library's batch has no recorder, and a wrapper may go round one. The batch then stands in.
            sights = [(batch.final_obs or batch.obs, float(batch.rewards.sum()))]
        if batch.final_obs:
            sights.append((0, as_number(batch.infos[0].get(self.config.objective.measure, 0))))
        else:
            sights.append((batch.masks, 0.0))
        return sights

    def _look_for_draws(self) -> None:
        if self._states_before_step is not None and self._states_before_step != self._shared_states():
            self.shared_draws = True
        self._states_before_step = None

    def _shared_states(self) -> bytes:
        return pickle.dumps(
            [random.getstate(), np.random.get_state(), *map(state_of, self._shared_generators)]
        )


def _cause_of(error: BaseException) -> str:
    if isinstance(error, ConfigError):
        return error.problems[0].what.partition(": ")[2].rstrip(".")
    return one_line(error.__cause__ or error)


def are_alike(first: Trace, second: Trace) -> bool:
    """Return whether two traces agree for as long as both go on, but for the rounding of a physics engine."""
    for ours, theirs in zip(first, second, strict=False):
        if len(ours) != len(theirs):
            return False
        for (our_obs, our_reward), (their_obs, their_reward) in zip(ours, theirs, strict=True):
            is_same_reward = our_reward == their_reward or np.isclose(
                our_reward, their_reward, rtol=1e-3, atol=0, equal_nan=True
            )
            if not (is_same_reward and look_the_same(our_obs, their_obs)):
                return False
    return True


def look_the_same(first: Any, second: Any) -> bool:
    """Return whether two observations agree, but for the rounding of a physics engine."""
    ours = dict(nested.leaves(first))
    theirs = dict(nested.leaves(second))
    return all(path in theirs and _are_close(leaf, theirs[path]) for path, leaf in ours.items())


def _are_close(first: Any, second: Any) -> bool:
    try:
        if np.array_equal(first, second):  # The usual case, which is ten times as quick to tell.
            return True
        return np.shape(first) == np.shape(second) and np.allclose(first, second, 1e-3, 1e-3, equal_nan=True)
    except (TypeError, ValueError):
        return not isinstance(first, str) or first == second
