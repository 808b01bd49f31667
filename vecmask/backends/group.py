"""A group of envs that are stepped one after another, in the trainer's process or in a worker."""

import copy
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from numpy import ndarray

from vecmask.backends.buffers import StepBuffers
from vecmask.backends.contract import READING_MASK, RESETTING, STEPPING, Actions, EnvFns, Info, Spaces
from vecmask.envs.aec import AECToGym
from vecmask.envs.agents import PettingZooToGym, as_shown_by
from vecmask.envs.infos import START
from vecmask.envs.mask_sources import reader_of
from vecmask.envs.monitor import find_monitor, game_goes_on, record_early_end
from vecmask.envs.shapes import InvalidObservation, signature
from vecmask.envs.wrappers import env_method, generators_of, seeded_reset
from vecmask.errors import DISK_FULL, ConfigError, Problem, SaveError, VecmaskError, WorkerError
from vecmask.masks.discovery import Finding
from vecmask.masks.faults import DeadEnd, MaskFault
from vecmask.masks.forms import Ask
from vecmask.masks.layout import has_choices
from vecmask.masks.options import MaskOptions
from vecmask.masks.reader import MaskReader
from vecmask.nested import Obs, snapshot
from vecmask.seeds import generators_kept


class EpisodeStart(NamedTuple):
    """A reset, and how the episode before it ended, if it did."""

    reset_info: Info
    terminated: bool = False
    truncated: bool = False
    final_obs: Obs = None
    final_mask: np.ndarray | None = None
    valid: bool = True


StepExtras = tuple[int, Info, EpisodeStart | None, list[Any] | None]
"""What the buffers cannot hold for one env: its index, info, any reset, and pickled observation parts."""

_Slot = tuple[int, Any, MaskReader | None, memoryview, Any]
"""What `step` needs of one env: its index, the env, its mask reader, and its rows of masks and observations.

Both are plain tuples, which are quicker to make and to unpack than named ones.
"""


class _Standstill:
    """Takes the place of an env that has played all its queued episodes, so that `step` need not ask."""

    def __init__(self, obs: Obs) -> None:
        self._obs = obs

    def step(self, action: Any) -> tuple[Obs, float, bool, bool, Info]:
        return self._obs, 0.0, False, False, {}


class EnvGroup:
    """The envs `first`, `first + 1`, ... of a backend. Methods take and give indices of the whole backend."""

    keep_info: Callable[[Info], Info] = staticmethod(snapshot)
    """Copies an info, whose objects the env may change at its next step."""

    def __init__(self, env_fns: EnvFns, first: int = 0) -> None:
        self.indices = range(first, first + len(env_fns))
        self.envs: dict[int, gym.Env] = {}
        self.busy_with: list[int] | memoryview = [-1]
        """Holds the index of the env that is being called. A worker keeps it where the trainer can see it."""
        self.resting: set[int] = set()
        """The envs that have played all their queued episodes, and stand still."""
        self._env_fns = dict(zip(self.indices, env_fns, strict=True))
        self._readers: dict[int, MaskReader] = {}
        self._queues: dict[int, deque[Info]] = {}
        """The arguments of each env's coming resets. An empty queue's env is in its last episode."""
        self._seeds_all_draws = True
        self._generators_kept = ExitStack()
        self._steps = 0
        self._episode_began = dict.fromkeys(self.indices, 0)
        self._is_closed = False

    def build(self) -> list[Spaces] | None:
        """Make the envs that are not made yet, and return the spaces of all."""
        spaces = []
        for index in self.indices:
            with self._blame(index, "its constructor"):
                if index not in self.envs:
                    env = _as_gymnasium(self._env_fns[index]())
                    if any(env.unwrapped is other.unwrapped for other in self.envs.values()):
                        env = self._unshared(env, index)
                    self.envs[index] = env
                spaces.append((self.envs[index].observation_space, self.envs[index].action_space))
        return spaces

    def _unshared(self, env: gym.Env, index: int) -> gym.Env:
        """Return what is to take the place of an env that an earlier function has returned too."""
        what = "returned the same env as an earlier function."
        fix = "Make a new env inside each function, as in `lambda: gym.make(env_id)`."
        raise ConfigError(Problem(f"env_fns[{index}]", what, fix, code="shared-env"))

    def attach(self, buffers: StepBuffers) -> None:
        """Write the steps into these buffers from now on."""
        self.buffers = buffers
        observations = buffers.whole_observation
        self._unchecked_form = _unchecked_form(observations)
        flags = buffers.masks.reshape(-1).view(np.uint8).data
        width = buffers.masks[0].size
        # Writing to a view is twice as quick as indexing the buffer.
        self._mask_rows = {index: flags[index * width : (index + 1) * width] for index in self.indices}
        self._obs_rows: dict[int, np.ndarray] = {}
        if observations is not None:
            self._obs_rows = {index: observations[index, ...] for index in self.indices}

    def _slot(self, index: int, env: Any, reader: MaskReader | None) -> _Slot:
        return index, env, reader, self._mask_rows[index], self._obs_rows.get(index)

    def _wake_all(self) -> None:
        self.resting = set()
        self._slots = [self._slot(index, env, self._readers.get(index)) for index, env in self.envs.items()]

    # Stepping

    def step(self, actions: Actions, slots: Sequence[_Slot] | None = None) -> list[StepExtras]:
        """Step each env, and reset those that finish. All of training's env time is in this loop."""
        buffers = self.buffers
        rewards = buffers.rewards
        has_pickled = bool(buffers.pickled_keys)
        busy_with = self.busy_with
        keep_info = self.keep_info
        shape, dtype, takes_any_number, scalars = self._unchecked_form
        extras: list[StepExtras] = []
        self._steps += 1
        try:
            for (index, env, reader, mask_row, obs_row), action in zip(slots or self._slots, actions):  # noqa: B905
                busy_with[0] = index
                obs, rewards[index], terminated, truncated, info = env.step(action)
                start = None
                if reader is not None and not (terminated or truncated):
                    try:
                        mask_row[:] = reader.read(obs, info) or b""
                    except DeadEnd:
                        terminated = True
                        info = record_early_end(env, info)
                    except Exception as error:
                        raise self._explain(error, index, READING_MASK) from error
                if terminated or truncated:
                    obs, info, start = self._next_episode(index, obs, info, bool(terminated), bool(truncated))
                elif info:
                    info = keep_info(info if type(info) is dict else dict(info))
                if type(obs) is ndarray:
                    fits = obs.shape == shape and (obs.dtype is dtype or takes_any_number)
                else:
                    fits = type(obs) in scalars
                if fits:
                    obs_row[...] = obs
                else:
                    buffers.write_observation(index, obs)
                if has_pickled:
                    extras.append((index, info, start, buffers.pickled_parts(obs)))
                elif info or start:
                    extras.append((index, info, start, None))
        except WorkerError:
            raise
        except (Exception, SystemExit) as error:
            raise self._explain(error, index, STEPPING) from error
        return extras

    def step_some(self, actions: dict[int, Any]) -> list[StepExtras]:
        """Step the envs that have an action here."""
        slots = [self._slots[index - self.indices.start] for index in actions]
        return self.step(list(actions.values()), slots)

    def _next_episode(
        self, index: int, obs: Obs, info: Info, terminated: bool, truncated: bool
    ) -> tuple[Obs, Info, EpisodeStart]:
        """Reset an env after a final step. Returns the new observation, the final info, and all the rest."""
        env = self.envs[index]
        final_mask = None
        if index in self._readers and not terminated:
            final_mask = self._readers[index].read_final(obs, info)
        self.buffers.write_observation(index, obs)  # To check it.
        # Copied: reset() may write the new episode into the same arrays.
        final_obs = snapshot(obs)
        info = snapshot(dict(info))
        reset = env.reset
        if "episode" not in info:  # A wrapper above the monitor may have ended it.
            monitor = find_monitor(env)
            if monitor is not None:
                reset = partial(monitor.reset_by, env, info)
        if index not in self._queues:
            obs, reset_info = self._reset(index, reset)
        else:
            if game_goes_on(env, info):  # The next instance's seed must not reach this game.
                obs, reset_info = self._reset(index, reset, takes_instance=False)
            if not game_goes_on(env, info):  # That reset may have turned out to be a real one.
                obs, reset_info = self._reset(index, reset)
                self._dequeue(index, obs)
        return obs, info, EpisodeStart(reset_info, terminated, truncated, final_obs, final_mask)

    # Resetting

    def reset(self, arguments: dict[int, Info]) -> list[StepExtras]:
        """Reset the envs that have keyword arguments here."""
        extras: list[StepExtras] = []
        # Those that are to play come last, or another's reset would draw from their global generators.
        for index in sorted(self._hosted(arguments), key=lambda index: bool(self._queues.get(index))):
            obs, info = self._reset(index, partial(self.envs[index].reset, **arguments[index]))
            if index in self._queues:
                self._dequeue(index, obs)
            with self._blame(index, RESETTING):
                self.buffers.write_observation(index, obs)
                extras.append((index, {}, EpisodeStart(info), self.buffers.pickled_parts(obs)))
        return extras

    def _reset(
        self, index: int, reset: Callable[..., tuple[Obs, Info]], takes_instance: bool = True
    ) -> tuple[Obs, Info]:
        """Reset one env, to the first instance in its queue if it has one, and store its mask."""
        self._episode_began[index] = self._steps
        self.busy_with[0] = index
        doing = RESETTING
        try:
            if not (takes_instance and self._queues.get(index)):
                obs, info = reset()
            elif self._seeds_all_draws:
                obs, info = _reset_to_instance(self.envs[index], reset, self._queues[index][0])
            else:
                obs, info = reset(**self._queues[index][0])
            doing = READING_MASK
            self._take_mask(index, obs, info)
        except (Exception, SystemExit) as error:
            raise self._explain(error, index, doing) from error
        return obs, info

    def queue_resets(self, queues: Sequence[Sequence[Info]], seeds_all_draws: bool = True) -> None:
        """Take this group's share of the queues of `Backend.queue_resets`."""
        self._generators_kept.close()
        self._wake_all()
        self._queues = {}
        self._seeds_all_draws = seeds_all_draws
        if not queues:
            return
        for index, env in self.envs.items():
            self._queues[index] = deque(queues[index])
            if seeds_all_draws:
                # Those of a class or of an argument may be training's too, which must not repeat its draws.
                self._generators_kept.enter_context(generators_kept(generators_of(env)))
            # SB3's EpisodicLifeEnv would otherwise go on with the game that it is in.
            env.set_wrapper_attr("was_real_done", True, force=False)

    def _dequeue(self, index: int, obs: Obs) -> None:
        """Note that an env has been reset: to its next instance, or with none left, to stand still."""
        if self._queues[index]:
            self._queues[index].popleft()
        else:
            self.resting.add(index)
            self._slots[index - self.indices.start] = self._slot(index, _Standstill(obs), None)

    def end_episodes(self, infos: dict[int, Info]) -> list[StepExtras]:
        """Have the monitors count live episodes as ended, and start the next ones."""
        counted = {index: record_early_end(self.envs[index], infos[index]) for index in self._hosted(infos)}
        extras = self.reset({index: {} for index in counted})
        return [(index, counted[index], start, pickled) for index, _, start, pickled in extras]

    # Masks

    def use_masks(self, options: MaskOptions) -> None:
        self.buffers.shape_masks(options)
        self.attach(self.buffers)
        self._readers = {}
        for index, env in self.envs.items():
            if isinstance(env.unwrapped, PettingZooToGym):
                env.unwrapped.use_masks(options)
                if not has_choices(env.action_space):
                    continue
            if options.origin != "none":
                with self._blame(index, READING_MASK):
                    self._readers[index] = reader_of(env, as_shown_by(env, options))
        self._wake_all()

    def mask_findings(self) -> list[Finding]:
        games = [env.unwrapped for env in self.envs.values() if isinstance(env.unwrapped, PettingZooToGym)]
        if games:
            return [finding for game in games for finding in game.mask_findings()]
        return [reader.finding for reader in self._readers.values()]

    def _take_mask(self, index: int, obs: Obs, info: Info) -> None:
        if index not in self._readers:
            return
        flags = self._readers[index].read(obs, info)
        row = self._mask_rows[index]
        # A table that discovery has only just found does not fit yet. Another reset follows.
        if flags is not None and len(flags) == len(row):
            row[:] = flags

    def refresh_masks(self) -> None:
        """Ask again, where the source is the env itself and not its last observation or info."""
        for index, reader in self._readers.items():
            if reader.options.origin in ("env", "fn", "next"):
                with self._blame(index, READING_MASK):
                    self._take_mask(index, None, {})

    def ask_masks(self, function: Callable[[Ask, Any], Any], arguments: dict[int, Any]) -> list[Any]:
        """Answer `NextMasks` for each env that is here and has an argument."""
        answers = []
        for index in self._hosted(arguments):
            with self._blame(index, READING_MASK):
                answers.append(function(self._readers[index].ask, arguments[index]))
        return answers

    # Other calls, and their failures

    def call(self, function: Callable[..., Any], env_ids: Sequence[int], name: str, *args: Any) -> list[Any]:
        """Return the index and the result of each of those envs that is here."""
        results = []
        for index in self._hosted(env_ids):
            with self._blame(index, f"{function.__name__}({name!r})"):
                result = function(self.envs[index], name, *args)
                results.append((index, result))
                # The caller may reset or step an env by hand. The mask has to follow.
                if function is env_method and (name == "reset" or (name == "step" and not any(result[2:4]))):
                    self._take_mask(index, result[0], result[-1])
        return results

    def close(self) -> None:
        """Close every env, and then raise the first failure."""
        if self._is_closed:
            return
        self._is_closed = True
        failures = []
        for index, env in self.envs.items():
            self.busy_with[0] = index
            try:
                env.close()
            except (Exception, SystemExit) as error:
                failures.append(WorkerError.from_env(error, index, "close()"))
        if failures:
            raise failures[0]

    def _hosted(self, indices: Collection[int]) -> list[int]:
        """Return those of the indices whose envs are in this group."""
        return [index for index in indices if index in self.indices]

    @contextmanager
    def _blame(self, index: int, doing: str) -> Iterator[None]:
        self.busy_with[0] = index
        try:
            yield
        except (Exception, SystemExit) as error:
            raise self._explain(error, index, doing) from error

    def _explain(self, error: BaseException, index: int, doing: str) -> VecmaskError:
        """Return the error to raise for one that came up in a call into an env."""
        if isinstance(error, MaskFault):
            return error.at(index, self._steps, self._steps - self._episode_began[index])
        if isinstance(error, InvalidObservation):
            return error.as_failure(f"env {index}", index, self._steps, doing)
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            return SaveError.of(error.filename or f"A file of env {index}", error)
        if isinstance(error, VecmaskError):
            return copy.copy(error)
        return WorkerError.from_env(error, index, doing)


def _unchecked_form(buffer: np.ndarray | None) -> tuple[Any, Any, bool, tuple[type, ...]]:
    """Return which observations can go into a buffer with no check.

    These are the shape and dtype of an array, whether any other dtype will do, and the types of a scalar.
    """
    if buffer is None:
        return None, None, False, ()
    scalars: tuple[type, ...] = ()
    if buffer.ndim == 1 and buffer.dtype == np.int64:
        scalars = (int, np.int64)
    return buffer.shape[1:], buffer.dtype, buffer.dtype.kind == "f", scalars


def _reset_to_instance(
    env: gym.Env, reset: Callable[..., tuple[Obs, Info]], arguments: Info
) -> tuple[Obs, Info]:
    """Do a `seeded_reset`. Its info gets the `START`, from below wrappers in which players may differ."""
    monitor = find_monitor(env)
    if monitor is not None:
        monitor.first_observation = None
    obs, info = seeded_reset(env, reset, arguments)
    start = obs
    if isinstance(env.unwrapped, AECToGym):
        start = env.unwrapped.deal
    elif monitor is not None and monitor.first_observation is not None:
        start = monitor.first_observation
    return obs, {**info, START: signature(start)}


def _as_gymnasium(env: Any) -> gym.Env:
    if isinstance(env, gym.Env):
        return env
    # An env of the old `gym` package, or no env. SB3 converts the one and refuses the other.
    from stable_baselines3.common.vec_env import DummyVecEnv

    return DummyVecEnv([lambda: env]).envs[0]
