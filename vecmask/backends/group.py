"""A group of envs that are stepped one after another, in the trainer's process or in a worker."""

import copy
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from vecmask.backends.base import READING_MASK, RESETTING, STEPPING, Actions, EnvFns, Info
from vecmask.backends.buffers import StepBuffers
from vecmask.envs.aec import AECToGym
from vecmask.envs.attributes import env_method
from vecmask.envs.info_keys import START
from vecmask.envs.mask_sources import reader_of
from vecmask.envs.monitor import find_monitor, game_goes_on, record_early_end
from vecmask.envs.pettingzoo.adapter import PettingZooToGym
from vecmask.envs.shapes import InvalidObservation, signature
from vecmask.envs.wrappers import generators_of
from vecmask.errors import DISK_FULL, ConfigError, Problem, SaveError, VecmaskError, WorkerError
from vecmask.masks.discovery import CONVENTION, Finding
from vecmask.masks.faults import DeadEnd, MaskFault
from vecmask.masks.forms import Ask
from vecmask.masks.layout import is_maskable
from vecmask.masks.options import MaskOptions
from vecmask.masks.reader import MaskReader
from vecmask.nested import Obs, snapshot
from vecmask.seeds import all_draws_seeded, generators_kept, reseed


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


class _Standstill:
    """Takes the place of an env that has played all its queued episodes."""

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
        self._env_fns = dict(zip(self.indices, env_fns, strict=True))
        self._readers: dict[int, MaskReader] = {}
        self._steps, self._is_closed = 0, False
        self._queues: dict[int, deque[Info]] = {}
        """The arguments of each env's coming resets. An empty queue's env is in its last episode."""
        self._generators_kept = ExitStack()
        self.resting: set[int] = set()
        """The envs that have played all their queued episodes, and stand still."""
        self._episode_began = dict.fromkeys(self.indices, 0)

    def build(self) -> list[tuple[gym.Space, gym.Space]] | None:
        """Make the envs that are not made yet, and return the spaces of all."""
        found = []
        for index in self.indices:
            with self._blame(index, "its constructor"):
                if index not in self.envs:
                    env = _as_gymnasium(self._env_fns[index]())
                    is_shared = any(env.unwrapped is other.unwrapped for other in self.envs.values())
                    self.envs[index] = self._own_copy(env, index) if is_shared else env
                found.append((self.envs[index].observation_space, self.envs[index].action_space))
        return found

    def _own_copy(self, env: gym.Env, index: int) -> gym.Env:
        fix = "Make a new env inside each function, as in `lambda: gym.make(env_id)`."
        raise ConfigError(Problem(f"env_fns[{index}]", "returned the same env as an earlier function.", fix))

    def attach(self, buffers: StepBuffers) -> None:
        self.buffers = buffers
        flags, width = buffers.masks.reshape(-1).view(np.uint8).data, buffers.masks[0].size
        whole = buffers.whole_observation
        # The shape and dtype of arrays, and the types of scalars, that `step` can store unseen.
        self._needs_no_check: tuple[Any, ...] = None, None, False, ()
        if whole is not None:
            scalars = (int, np.int64) if whole.ndim == 1 and whole.dtype == np.int64 else ()
            self._needs_no_check = whole.shape[1:], whole.dtype, whole.dtype.kind == "f", scalars
        # Each env's mask and observation. Writing to a view is twice as quick as indexing the buffer.
        self._rows: dict[int, tuple[memoryview, Any]] = {
            i: (flags[i * width : (i + 1) * width], None if whole is None else whole[i, ...])
            for i in self.indices
        }

    def use_masks(self, options: MaskOptions) -> None:
        self.buffers.shape_masks(options)
        self.attach(self.buffers)
        self._readers = {}
        for index, env in self.envs.items():
            own, is_read = options, options.origin != "none"
            if isinstance(env.unwrapped, PettingZooToGym):
                env.unwrapped.use_masks(options)
                own = MaskOptions(CONVENTION, "flags", options.on_empty)
                is_read &= is_maskable(env.action_space)
            if is_read:
                with self._blame(index, READING_MASK):
                    self._readers[index] = reader_of(env, own)
        self._wake_all()

    def _wake_all(self) -> None:
        self.resting = set()
        self._slots: list[tuple[Any, ...]] = [
            (index, env, self._readers.get(index), *self._rows[index]) for index, env in self.envs.items()
        ]

    def _rest(self, index: int, obs: Obs) -> None:
        self.resting.add(index)
        self._slots[index - self.indices.start] = index, _Standstill(obs), None, *self._rows[index]

    def mask_findings(self) -> list[Finding]:
        bare = [env.unwrapped for env in self.envs.values()]
        if games := [env for env in bare if isinstance(env, PettingZooToGym)]:
            return [finding for game in games for finding in game.mask_findings()]
        return [reader.finding for reader in self._readers.values()]

    def step(self, actions: Actions, slots: Sequence[Any] | None = None) -> list[StepExtras]:
        """Step each env, and reset those that finish. All of training's env time is in this loop."""
        buffers, busy_with, keep_info = self.buffers, self.busy_with, self.keep_info
        rewards, has_pickled = buffers.rewards, bool(buffers.pickled_keys)
        (shape, dtype, takes_any_number, scalars), ndarray = self._needs_no_check, np.ndarray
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
                        terminated, info = True, record_early_end(env, info)
                    except Exception as error:
                        raise self._explain(error, index, READING_MASK) from error
                if terminated or truncated:
                    obs, info, start = self._next_episode(index, obs, info, bool(terminated), bool(truncated))
                elif info:
                    info = keep_info(info if type(info) is dict else dict(info))
                if (
                    obs.shape == shape and (obs.dtype is dtype or takes_any_number)
                    if type(obs) is ndarray
                    else type(obs) in scalars
                ):
                    obs_row[...] = obs
                else:
                    buffers.write_observation(index, obs)
                if info or start or has_pickled:
                    extras.append((index, info, start, buffers.pickled_parts(obs) if has_pickled else None))
        except WorkerError:
            raise
        except (Exception, SystemExit) as error:
            raise self._explain(error, index, STEPPING) from error
        return extras

    def step_some(self, actions: dict[int, Any]) -> list[StepExtras]:
        return self.step(list(actions.values()), [self._slots[i - self.indices.start] for i in actions])

    def _next_episode(
        self, index: int, obs: Obs, info: Info, terminated: bool, truncated: bool
    ) -> tuple[Obs, Info, EpisodeStart]:
        env, reader = self.envs[index], self._readers.get(index)
        final_mask = reader.read_final(obs, info) if reader and not terminated else None
        self.buffers.write_observation(index, obs)  # To check it.
        # Copied: reset() may write the new episode into the same arrays.
        final_obs, info = snapshot(obs), snapshot(dict(info))
        monitor = None if "episode" in info else find_monitor(env)
        reset = partial(monitor.reset_by, env, info) if monitor else env.reset
        if index not in self._queues:
            obs, reset_info = self._reset(index, reset)
        else:
            if game_goes_on(env, info):  # The next instance's seed must not reach this game.
                obs, reset_info = self._reset(index, reset, takes_instance=False)
            if not game_goes_on(env, info):  # That reset may have turned out to be a real one.
                obs, reset_info = self._reset(index, reset)
                self._dequeue(index, obs)
        return obs, info, EpisodeStart(reset_info, terminated, truncated, final_obs, final_mask)

    def _reset(
        self, index: int, reset: Callable[..., tuple[Obs, Info]], takes_instance: bool = True
    ) -> tuple[Obs, Info]:
        self._episode_began[index], self.busy_with[0], doing = self._steps, index, RESETTING
        try:
            if takes_instance and self._queues.get(index):
                obs, info = _reset_to_instance(self.envs[index], reset, self._queues[index][0])
            else:
                obs, info = reset()
            doing = READING_MASK
            self._take_mask(index, obs, info)
        except (Exception, SystemExit) as error:
            raise self._explain(error, index, doing) from error
        return obs, info

    def queue_resets(self, queues: Sequence[Sequence[Info]]) -> None:
        self._generators_kept.close()
        self._wake_all()
        self._queues = {index: deque(queues[index]) for index in self.indices} if queues else {}
        for index in self._queues:
            env = self.envs[index]
            # Those of a class or of an argument may be training's too, which must not repeat its draws.
            self._generators_kept.enter_context(generators_kept(generators_of(env)))
            # SB3's EpisodicLifeEnv would otherwise go on with the game that it is in.
            env.set_wrapper_attr("was_real_done", True, force=False)

    def _dequeue(self, index: int, obs: Obs) -> None:
        """Note that an env has been reset: to its next instance, or with none left, to stand still."""
        if self._queues[index]:
            self._queues[index].popleft()
        else:
            self._rest(index, obs)

    def _take_mask(self, index: int, obs: Obs, info: Info) -> None:
        flags = self._readers[index].read(obs, info) if index in self._readers else None
        # A table that discovery has only just found does not fit yet. Another reset follows.
        if flags is not None and len(flags) == len(row := self._rows[index][0]):
            row[:] = flags

    def reset(self, arguments: dict[int, Info]) -> list[StepExtras]:
        """Reset the envs that have keyword arguments here."""
        extras: list[StepExtras] = []
        # Those that are to play come last, or another's reset would draw from their global generators.
        for index in sorted(self._own(arguments), key=lambda index: bool(self._queues.get(index))):
            obs, info = self._reset(index, partial(self.envs[index].reset, **arguments[index]))
            if index in self._queues:
                self._dequeue(index, obs)
            with self._blame(index, RESETTING):
                self.buffers.write_observation(index, obs)
                extras.append((index, {}, EpisodeStart(info), self.buffers.pickled_parts(obs)))
        return extras

    def end_episodes(self, infos: dict[int, Info]) -> list[StepExtras]:
        """Have the monitors count live episodes as ended, and start the next ones."""
        counted = {index: record_early_end(self.envs[index], infos[index]) for index in self._own(infos)}
        extras = self.reset({index: {} for index in counted})
        return [(index, counted[index], start, pickled) for index, _, start, pickled in extras]

    def refresh_masks(self) -> None:
        """Ask again, where the source is the env itself and not its last observation or info."""
        for index, reader in self._readers.items():
            if reader.options.origin in ("env", "fn", "next"):
                with self._blame(index, READING_MASK):
                    self._take_mask(index, None, {})

    def ask_masks(self, function: Callable[[Ask, Any], Any], arguments: dict[int, Any]) -> list[Any]:
        """For `NextMasks`: an answer for each env that is here, and has an argument."""
        answers = []
        for index in self._own(arguments):
            with self._blame(index, READING_MASK):
                answers.append(function(self._readers[index].ask, arguments[index]))
        return answers

    def call(self, function: Callable[..., Any], env_ids: Sequence[int], name: str, *args: Any) -> list[Any]:
        """The index and the result of each of those envs that is here."""
        results = []
        for index in self._own(env_ids):
            with self._blame(index, f"{function.__name__}({name!r})"):
                results.append((index, result := function(self.envs[index], name, *args)))
                if function is env_method and (name == "reset" or (name == "step" and not any(result[2:4]))):
                    self._take_mask(index, result[0], result[-1])
        return results

    def close(self) -> None:
        """Close every env, and then raise the first failure."""
        envs, self._is_closed, failures = {} if self._is_closed else self.envs, True, []
        for index, env in envs.items():
            self.busy_with[0] = index
            try:
                env.close()
            except (Exception, SystemExit) as error:
                failures.append(WorkerError.from_env(error, index, "close()"))
        if failures:
            raise failures[0]

    def _own(self, indices: Collection[int]) -> list[int]:
        return [index for index in indices if index in self.indices]

    @contextmanager
    def _blame(self, index: int, doing: str) -> Iterator[None]:
        self.busy_with[0] = index
        try:
            yield
        except (Exception, SystemExit) as error:
            raise self._explain(error, index, doing) from error

    def _explain(self, error: BaseException, index: int, doing: str) -> VecmaskError:
        if isinstance(error, MaskFault):
            return error.at(index, self._steps, self._steps - self._episode_began[index])
        if isinstance(error, InvalidObservation):
            cause = f"{doing} returned {error}"
            return WorkerError(f"env {index}, step {self._steps}: {cause} {error.fix}", index, cause, doing)
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            return SaveError.of(error.filename or f"A file of env {index}", error)
        if isinstance(error, VecmaskError):
            return copy.copy(error)
        return WorkerError.from_env(error, index, doing)


def _reset_to_instance(
    env: gym.Env, reset: Callable[..., tuple[Obs, Info]], arguments: Info
) -> tuple[Obs, Info]:
    """Reset an env so that the seed decides all that it draws, even if it passes the seed to nothing.

    The info gets the `START`, from below the user's wrappers, in which two players may differ.
    """
    monitor, bare = find_monitor(env), env.unwrapped
    if monitor is not None:
        monitor.first_observation = None
    reseed(generators_of(env), arguments["seed"])
    with all_draws_seeded(arguments["seed"]):
        obs, info = reset(**copy.deepcopy(arguments))
    start = obs
    if isinstance(bare, AECToGym):
        start = bare.deal
    elif monitor is not None and monitor.first_observation is not None:
        start = monitor.first_observation
    return obs, {**info, START: signature(start)}


def _as_gymnasium(env: Any) -> gym.Env:
    if isinstance(env, gym.Env):
        return env
    # An env of the old `gym` package, or no env. SB3 converts the one and refuses the other.
    from stable_baselines3.common.vec_env import DummyVecEnv

    return DummyVecEnv([lambda: env]).envs[0]
