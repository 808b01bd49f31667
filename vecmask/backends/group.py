"""A group of envs that are stepped one after another. Both backends run this same code."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from vecmask.backends.buffers import StepBuffers
from vecmask.backends.shared_memory.packing import snapshot
from vecmask.envs.monitor import find_monitor, is_a, record_early_end
from vecmask.errors import ConfigError, Problem, VecmaskError, WorkerError
from vecmask.masks import discovery
from vecmask.masks.options import MaskOptions
from vecmask.masks.reader import EmptyMask, MaskReader, mask_error
from vecmask.masks.sources import layers, owner_of

Note = tuple[int, dict[str, Any] | None, dict[str, Any] | None, list[Any] | None]
"""What the buffers cannot hold for one env: (index, step's info, reset's info, loose observation parts)."""

_MASK_FAULTS = (*discovery.MASK_FAULTS, EmptyMask)


class EnvGroup:
    """The envs `first`, `first + 1`, ... of a VecEnv. Methods take and give indices of the whole VecEnv."""

    def __init__(self, env_fns: Sequence[Callable[[], gym.Env]], first: int, in_worker: bool) -> None:
        self.indices = range(first, first + len(env_fns))
        self.envs: dict[int, gym.Env] = {}
        self.busy_with: Any = [-1]
        self._env_fns = dict(zip(self.indices, env_fns, strict=True))
        self._in_worker = in_worker
        self._options = MaskOptions("none")
        self._readers: dict[int, MaskReader] = {}
        self._first_look: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._steps = 0
        self._episode_began = dict.fromkeys(self.indices, 0)

    def build(self) -> list[tuple[gym.Space, gym.Space]]:
        """Make the envs that are not made yet, and return the spaces of all."""
        for index in self.indices[len(self.envs) :]:
            with self._blame(index, "its constructor"):
                env = _as_gymnasium(self._env_fns[index]())
                if any(env.unwrapped is other.unwrapped for other in self.envs.values()):
                    env = self._own_copy(env, index)
                self.envs[index] = env
        found = []
        for index, env in self.envs.items():
            with self._blame(index, "its constructor"):
                found.append((env.observation_space, env.action_space))
        return found

    def _own_copy(self, env: gym.Env, index: int) -> gym.Env:
        if self._in_worker:
            # Under SubprocVecEnv it would have a process, and so a copy, of its own.
            return copy.deepcopy(env)
        fix = "Make a new env inside each function, as in `lambda: gym.make(env_id)`."
        raise ConfigError(Problem(f"env_fns[{index}]", "returned the same env as an earlier function.", fix))

    def attach(self, buffers: StepBuffers) -> None:
        self.buffers = buffers
        self._dones = buffers.dones[self.indices.start : self.indices.stop]
        flags, width = memoryview(buffers.masks.reshape(-1).view(np.uint8)), buffers.mask_width  # type: ignore[arg-type]
        self._mask_rows = {index: flags[index * width : (index + 1) * width] for index in self.indices}
        self._plan_steps()

    def _plan_steps(self) -> None:
        self._slots = [
            (index, env, self._readers.get(index), self._mask_rows[index]) for index, env in self.envs.items()
        ]

    def step(self, actions: Sequence[Any] | np.ndarray) -> list[Note]:
        """Step each env, and reset those that finish. This is the loop that the transport exists to run."""
        buffers = self.buffers
        rewards, observations, is_loose = buffers.rewards, buffers.whole_observation, bool(buffers.loose_keys)
        notes: list[Note] = []
        busy_with = self.busy_with
        self._steps += 1
        self._dones.fill(False)
        try:
            for (index, env, reader, mask_row), action in zip(self._slots, actions, strict=False):
                busy_with[0] = index
                obs, rewards[index], terminated, truncated, info = env.step(action)
                reset_info = None
                if reader is not None and not (terminated or truncated):
                    try:
                        mask_row[:] = reader.decode(reader.fetch(obs, info))
                    except EmptyMask:
                        if self._options.on_empty != "end_episode":
                            raise
                        terminated, info = True, record_early_end(env, info)
                if terminated or truncated:
                    obs, info, reset_info = self._next_episode(index, obs, info, truncated=not terminated)
                elif info:
                    info = {**info, "TimeLimit.truncated": False}
                if observations is not None:
                    observations[index] = obs
                else:
                    buffers.write_observation(index, obs)
                if info or is_loose:
                    notes.append((index, info, reset_info, buffers.loose_parts(obs) if is_loose else None))
        except (Exception, SystemExit) as error:
            raise self._explain(error, index, "step()") from error
        return notes

    def _next_episode(
        self, index: int, obs: Any, info: dict[str, Any], truncated: bool
    ) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        # Copied: reset() may write the new episode into the same arrays.
        last_info = snapshot({**info, "TimeLimit.truncated": truncated, "terminal_observation": obs})
        reader = self._readers.get(index)
        if truncated and reader is not None and (flags := reader.read_final(obs, info)) is not None:
            last_info["terminal_action_mask"] = np.frombuffer(flags, dtype=bool).copy()
        self.buffers.dones[index] = True
        env = self.envs[index]
        monitor = None if "episode" in last_info else find_monitor(env)
        obs, reset_info = self._reset(
            index, partial(monitor.reset_by, env, last_info) if monitor else env.reset
        )
        return obs, last_info, reset_info

    def _reset(
        self, index: int, reset: Callable[[], tuple[Any, dict[str, Any]]]
    ) -> tuple[Any, dict[str, Any]]:
        self._episode_began[index], self.busy_with[0] = self._steps, index
        try:
            obs, info = reset()
            self._take_mask(index, obs, info)
        except (Exception, SystemExit) as error:
            raise self._explain(error, index, "reset()") from error
        return obs, info

    def _take_mask(self, index: int, obs: Any, info: dict[str, Any]) -> None:
        if index in self._readers:
            self._mask_rows[index][:] = self._readers[index].read(obs, info)

    def reset(self, arguments: dict[int, dict[str, Any]], unsettled: MaskOptions | None = None) -> list[Note]:
        """Reset the envs named in `arguments`. With `unsettled`, keep what `survey` will need."""
        notes: list[Note] = []
        for index in self._own(arguments):
            if unsettled is not None:
                discovery.prepare(self.envs[index], unsettled)
            obs, info = self._reset(index, partial(self.envs[index].reset, **arguments[index]))
            if unsettled is not None:
                self._first_look[index] = obs, info
            with self._blame(index, "reset()"):
                self.buffers.write_observation(index, obs)
                notes.append((index, None, info, self.buffers.loose_parts(obs)))
        return notes

    def end_episodes(self, infos: dict[int, dict[str, Any]]) -> list[Note]:
        """End live episodes from outside, as terminated, and start the next ones."""
        closed = {index: record_early_end(self.envs[index], infos[index]) for index in self._own(infos)}
        notes = self.reset({index: {} for index in closed})
        return [(index, closed[index], reset_info, loose) for index, _, reset_info, loose in notes]

    def survey(self, options: MaskOptions) -> list[discovery.Finding]:
        findings = []
        for index, env in self.envs.items():
            with self._blame(index, "its mask"):
                findings.append(discovery.survey(env, options, *self._first_look[index]))
        return findings

    def probe_format(self, options: MaskOptions, seed: int | None) -> str | None:
        """If env 0 is here, play it until its mask's format shows."""
        if 0 not in self.envs:
            return None
        self._options = options
        with self._blame(0, "its mask"):
            return discovery.probe_format(self.envs[0], options, seed)

    def use_masks(self, options: MaskOptions) -> None:
        """From now on take masks from this source, starting with those of the reset that was surveyed."""
        self._options = options
        first_look, self._first_look = self._first_look, {}
        if options.kind == "none":
            return
        for index, env in self.envs.items():
            with self._blame(index, "its mask"):
                self._readers[index] = MaskReader(env, options)
        self._plan_steps()
        for index in self.indices:
            with self._blame(index, "its mask"):
                self._take_mask(index, *first_look[index])

    def refresh_masks(self) -> None:
        """Ask again, where the source is the env itself and not its last observation or info."""
        for index in self.indices:
            with self._blame(index, "its mask"):
                self._take_mask(index, None, {})

    def access(self, indices: Sequence[int], operation: str, name: str, *args: Any) -> list[tuple[int, Any]]:
        """Do one of the VecEnv's attribute operations on those of `indices` that are here."""
        results = []
        for index in self._own(indices):
            env = self.envs[index]
            with self._blame(index, f"{operation}({name!r})"):
                owner = None if operation == "env_is_wrapped" else owner_of(env, name)
                if operation == "env_is_wrapped":
                    result: Any = any(
                        is_a(layer, name) for layer in layers(env) if layer is not env.unwrapped
                    )
                elif operation == "has_attr":
                    result = owner is not None and hasattr(owner, name)
                elif operation == "set_attr":
                    result = setattr(env if owner is None else owner, name, *args)  # type: ignore[func-returns-value]
                elif (result := getattr(owner, name, Missing) if owner is not None else Missing) is Missing:
                    pass
                elif operation == "env_method":
                    result = result(*args[0], **args[1])
                    if name in ("reset", "step") and (name == "reset" or not any(result[2:4])):
                        self._take_mask(index, result[0], result[-1])
            results.append((index, result))
        return results

    def close(self) -> None:
        """Close every env, and then raise the first failure."""
        envs, self.envs, failures = self.envs, {}, []
        for index, env in envs.items():
            try:
                env.close()
            except Exception as error:
                failures.append(WorkerError.from_env(error, index, "close()"))
        if failures:
            raise failures[0]

    def _own(self, indices: Any) -> list[int]:
        return [index for index in indices if index in self.indices]

    @contextmanager
    def _blame(self, index: int, doing: str) -> Iterator[None]:
        self.busy_with[0] = index
        try:
            yield
        except (Exception, SystemExit) as error:
            raise self._explain(error, index, doing) from error

    def _explain(self, error: BaseException, index: int, doing: str) -> VecmaskError:
        if isinstance(error, VecmaskError):
            return copy.copy(error)
        if isinstance(error, (*_MASK_FAULTS, discovery.SurveyFailed)):
            label = error.label if isinstance(error, discovery.SurveyFailed) else self._options.label
            return mask_error(error, label, index, self._steps, self._steps - self._episode_began[index])
        return WorkerError.from_env(error, index, doing)


class Missing:
    """Stands for an attribute that an env does not have. A class, so that it is itself after pickling."""


def _as_gymnasium(env: Any) -> gym.Env:
    if isinstance(env, gym.Env):
        return env
    # An env of the old `gym` package, or no env. SB3 converts the one and refuses the other.
    from stable_baselines3.common.vec_env.patch_gym import _patch_env

    return _patch_env(env)
