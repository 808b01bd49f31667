"""The base of backends over a library that steps many envs at once, such as EnvPool."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from vecmask.backends.base import (
    READING_MASK,
    RESETTING,
    STEPPING,
    Actions,
    Backend,
    BackendConfig,
    Info,
    Options,
    Seeds,
    StepBatch,
)
from vecmask.envs.attributes import Missing, env_method, get_attr, set_attr
from vecmask.envs.episode_log import EpisodeLog, monitor_file
from vecmask.envs.info_keys import FINAL_FRAME, set_aside
from vecmask.envs.shapes import InvalidObservation
from vecmask.envs.wrappers import layers
from vecmask.errors import ConfigError, Problem, VecmaskError, WorkerError
from vecmask.masks.discovery import Finding, Getter, Sources, check_takes_no_arguments
from vecmask.masks.faults import MaskFault, MissingMask
from vecmask.masks.layout import MaskLayout, has_choices
from vecmask.masks.options import MaskOptions
from vecmask.masks.reader import MaskReader, one_for_each_env
from vecmask.nested import Obs, put, take


class Rows(NamedTuple):
    """Observations and infos, with a row for each env that was asked for."""

    obs: Obs
    infos: list[Info]


Wanted = tuple[np.ndarray, np.ndarray]
"""The env of each of some `Rows`, and the positions of those among them whose masks are wanted."""


def _keys(rows: Rows, wanted: Wanted) -> tuple[Container[str], Container[str]]:
    _, positions = wanted
    return rows.infos[positions[0]], rows.obs if isinstance(rows.obs, Mapping) else ()


class RawStep(NamedTuple):
    """A step as the library gives it. Where an episode has ended, `rows` has its final observation.

    :param scores: the rewards to report, which for Atari are not those to learn from
    :param game_over: where an episode is to be reported, which a lost life is not
    """

    rows: Rows
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    scores: np.ndarray
    game_over: np.ndarray


class VectorisedBackend(Backend):
    """There are no single envs to ask, so attributes and methods are those of `env`, the library's object.

    :param autoreset: without it a finished env gives invalid rows until it is reset
    """

    env: Any
    name: str
    render_mode: str | None
    counts_episodes = True

    shows_final_state = True
    """Whether the env's attributes still describe an episode when `_step` reports its end."""

    hides_late_terminations = False
    """Whether a termination at the time limit is reported as a truncation alone."""

    resets_cost_a_step = False
    """Whether `_next_episodes` may fail. The env's next step then drops its action, and starts an episode."""

    def __init__(
        self,
        num_envs: int,
        spaces: tuple[gym.Space, gym.Space],
        masks: MaskOptions,
        monitor_dir: Path | None = None,
        info_keywords: Sequence[str] = (),
        autoreset: bool = True,
        records_final_frame: bool = False,
    ) -> None:
        if masks.origin in ("fn", "batch"):
            what = f"{masks.label} cannot be given one env: {self.name} is a whole batch."
            raise ConfigError(Problem("action_mask", what, "Use batch:pkg.mod.name, or VecActionMasker."))
        super().__init__(num_envs, *spaces, masks)
        self.autoreset = autoreset
        self._records_final_frame = records_final_frame and self.render_mode == "rgb_array"
        self.obs: Obs = None
        self._all, self._steps = np.arange(num_envs), 0
        self._finished, self._at_dead_end = np.zeros((2, num_envs), bool)
        self._returns, self._lengths = np.zeros(num_envs), np.zeros(num_envs, int)
        width = MaskLayout(spaces[1]).width if has_choices(spaces[1]) else 0
        self._masks = np.ones((num_envs, width), bool)
        files = (monitor_file(monitor_dir, rank) for rank in range(num_envs))
        self._logs = [EpisodeLog(file, self.name, info_keywords) for file in files]

    @staticmethod
    def _options(config: BackendConfig) -> Info:
        """The constructor's keyword arguments for a run."""
        return {
            "monitor_dir": config.monitor_dir,
            "info_keywords": config.recipe.monitor_kwargs.get("info_keywords", ()),
            "records_final_frame": config.recipe.render_mode == "rgb_array",
        }

    @abstractmethod
    def _reset_all(self, seeds: Sequence[int] | None, options: Info | None) -> Rows: ...

    @abstractmethod
    def _reset_live(self, ids: np.ndarray) -> Rows:
        """Start a new episode in envs that have not finished theirs."""

    @abstractmethod
    def _next_episodes(self, ids: np.ndarray) -> Rows | None:
        """Start the next episode in envs that have."""

    @abstractmethod
    def _step(self, actions: np.ndarray, ids: np.ndarray) -> RawStep: ...

    @abstractmethod
    def _render(self, ids: Sequence[int]) -> list[Any]: ...

    # Stepping

    def _reset(self, seeds: Seeds, options: Options, env_ids: np.ndarray | None) -> StepBatch:
        batch, given = self._empty_batch(env_ids), [seed for seed in seeds or () if seed is not None]
        if env_ids is not None and (given or any(options or ())):
            raise ValueError(f"{self.name} takes seeds and options only for all its envs at once.")
        with self._blame(RESETTING):
            if env_ids is None:
                self._returns[:] = self._lengths[:] = 0
                self._begin(self._all, self._reset_all(given or None, options[0] if options else None), batch)
            else:
                self._restart(env_ids, batch)
        return batch._replace(obs=self.obs, masks=self.masks())

    def send(self, actions: Actions, env_ids: np.ndarray | None = None) -> None:
        if self.obs is None:
            raise WorkerError("there is no episode to step yet: call reset() first.")
        self._actions, self._env_ids = np.asarray(actions), env_ids

    def recv(self) -> StepBatch:
        actions, ids = self._actions, self._all if self._env_ids is None else self._env_ids
        batch, is_waiting = self._empty_batch(self._env_ids), self._finished[ids]
        waiting = {index: take(self.obs, index) for index in ids[is_waiting].tolist()}
        if waiting and not self.resets_cost_a_step:
            actions, ids, is_waiting = actions[~is_waiting], ids[~is_waiting], is_waiting[~is_waiting]
        if len(ids):
            with self._blame(STEPPING):
                self._advance(actions, ids, is_waiting, batch)
        for index, final_obs in waiting.items():
            batch.terminated[index], batch.valid[index], batch.final_obs[index] = True, False, final_obs
            batch.rewards[index], batch.infos[index] = 0, {}
        return batch._replace(obs=self.obs, masks=self.masks())

    def _empty_batch(self, env_ids: np.ndarray | None) -> StepBatch:
        (terminated, truncated, valid), rewards = self._blank(env_ids), np.zeros(self.num_envs, np.float32)
        return StepBatch(None, rewards, terminated, truncated, None, valid, {}, {}, [{} for _ in valid], {})

    def _advance(
        self, actions: np.ndarray, ids: np.ndarray, is_resetting: np.ndarray, batch: StepBatch
    ) -> None:
        step = self._step(actions, ids)
        rows, dones = step.rows, step.terminated | step.truncated
        at = ... if ids is self._all else ids  # Several times as quick as indexing with them all.
        batch.rewards[at], batch.terminated[at], batch.truncated[at] = step[1:4]
        for index, info in zip(ids.tolist(), rows.infos, strict=True):
            batch.infos[index] = set_aside(info, "episode") if "episode" in info else info
        self._store(ids, rows.obs)
        self._steps += 1
        self._returns[at] += step.scores
        self._lengths[at] += 1
        for index in ids[is_resetting].tolist():
            batch.reset_infos[index], self._returns[index], self._lengths[index] = batch.infos[index], 0, 0
        self._finished[at] = dones
        dead_ends = self._take_masks(rows, ids, (~dones).nonzero()[0], self._lengths)
        if dead_ends or np.count_nonzero(dones):
            for index in dead_ends:
                batch.terminated[index] = self._finished[index] = self._at_dead_end[index] = True
            for row in self._finished[ids].nonzero()[0].tolist():
                self._end(index := int(ids[row]), step.game_over[row] or index in dead_ends, batch)
                if not batch.terminated[index]:
                    self._take_final_mask(rows, ids, row, batch)
            if self.autoreset:
                self._restart(ids[self._finished[ids]], batch)

    def _end(self, index: int, is_game_over: bool, batch: StepBatch) -> None:
        info, batch.final_obs[index] = batch.infos[index], take(self.obs, index)
        self._masks[index] = True  # While it stays finished, any action will do.
        if self._records_final_frame and index == 0 and self.shows_final_state:
            (info[FINAL_FRAME],) = self._render([0])
        if is_game_over:
            total, length = float(self._returns[index]), int(self._lengths[index])
            info["episode"] = self._logs[index].record(total, length, info)
            self._returns[index] = self._lengths[index] = 0

    def _restart(self, ids: np.ndarray, batch: StepBatch) -> None:
        """A finished env goes on to its next episode, and any other drops the one that it is in."""
        has_ended = self._finished[ids] & ~self._at_dead_end[ids]
        finished, live = ids[has_ended], ids[~has_ended]
        if len(finished) and (rows := self._next_episodes(finished)):
            self._begin(finished, rows, batch)
        if len(live):
            self._returns[live] = self._lengths[live] = 0
            self._begin(live, self._reset_live(live), batch)

    def _begin(self, ids: np.ndarray, rows: Rows, batch: StepBatch) -> None:
        self._store(ids, rows.obs)
        self._finished[ids] = self._at_dead_end[ids] = False
        batch.reset_infos.update(zip(ids.tolist(), rows.infos, strict=True))
        self._take_masks(rows, ids, np.arange(len(ids)), np.zeros_like(self._lengths))

    def _store(self, ids: np.ndarray, obs: Obs) -> None:
        """Never in place, so that `obs` can be handed out with no copy."""
        if ids is self._all:
            self.obs = obs
        else:
            self.obs = take(self.obs, slice(None))
            put(self.obs, ids, obs)

    def close(self) -> None:
        for log in self._logs:
            log.close()
        self.env.close()

    @contextmanager
    def _blame(self, doing: str) -> Iterator[None]:
        try:
            yield
        except InvalidObservation as error:
            cause = f"{doing} returned {error}"
            raise WorkerError(
                f"{self.name}, step {self._steps}: {cause} {error.fix}", None, cause, doing
            ) from error
        except VecmaskError:
            raise
        except Exception as error:
            raise WorkerError.from_env(error, None, doing, self.name) from error

    # Masks

    def use_masks(self, options: MaskOptions) -> None:
        super().use_masks(options)
        self.has_final_masks = self.shows_final_state or options.origin != "env"
        sources = Sources(self._getter, self._layers(), _keys, is_batch=True)
        self._reader = MaskReader(self.action_space, options, sources)

    def mask_findings(self) -> list[Finding]:
        return [self._reader.finding]

    def masks(self) -> np.ndarray | None:
        return None if self._reader.options.origin == "none" else self._masks.copy()

    def _take_masks(self, rows: Rows, ids: np.ndarray, live: np.ndarray, ages: np.ndarray) -> list[int]:
        """Decode those of the rows at the positions `live`, and return the envs that are at a dead end."""
        reader, wanted = self._reader, (ids, live)
        try:
            if len(live) and not reader.has_discovered:
                reader.discover(rows, wanted)
                self._masks = reader.room(self._masks)
            if not len(live) or reader.options.origin == "none":
                return []
            values = self._values(reader.options, rows, wanted)
        except MaskFault as fault:
            fault.label, first = fault.label or reader.options.label, int(ids[live[0]])
            raise fault.at(first, self._steps, int(ages[first])) from None
        except VecmaskError:
            raise
        except Exception as error:
            raise WorkerError.from_env(error, None, READING_MASK, self.name) from error
        live_ids = ids[live]
        reader.compare_rows(values, rows, wanted, live_ids, self._steps, ages)
        return reader.read_rows(values, self._masks, live_ids, self._steps, ages)

    def _take_final_mask(self, rows: Rows, ids: np.ndarray, row: int, batch: StepBatch) -> None:
        reader, index, position = self._reader, int(ids[row]), np.array([row])
        if reader.options.origin == "none" or not self.has_final_masks:
            return
        if (mask := reader.read_final(rows, (ids, position))) is None:
            return
        if self.hides_late_terminations and not mask.any():
            batch.terminated[index] = True
        else:
            batch.final_masks[index] = mask

    def _layers(self) -> list[Any]:
        """Return the objects whose methods and attributes may give the masks, from the outside in."""
        return list(layers(self.env))

    def _getter(self, source: MaskOptions) -> Getter:
        """A batch's getter takes `Rows` in the place of an observation, and which of them as its info."""
        if source.origin == "env":
            owner = next((layer for layer in self._layers() if hasattr(type(layer), source.name)), None)
            function = getattr(type(owner), source.name, None)
            if inspect.isfunction(function):
                check_takes_no_arguments(getattr(owner, source.name))
        return partial(self._values, source)

    def _values(self, source: MaskOptions, rows: Rows, wanted: Wanted) -> Any:
        """A source's masks for some of the rows, as the library wrote them."""
        ids, positions = wanted
        try:
            if source.origin == "info":
                return [rows.infos[row][source.name] for row in positions.tolist()]
            if source.origin == "obs":
                value = rows.obs[source.name]
                return (
                    value[positions] if type(value) is np.ndarray else [take(value, row) for row in positions]
                )
            everyone = self._for_each_env(source.name)
        except (KeyError, IndexError, AttributeError):
            raise MissingMask("is not there for every live env, after both reset() and step().") from None
        everyone = one_for_each_env(everyone, self.num_envs, source.label, self._steps)
        envs = ids[positions]
        return everyone[envs] if type(everyone) is np.ndarray else [everyone[index] for index in envs]

    def _for_each_env(self, name: str) -> Any:
        """An attribute that has a row for each env, or the result of a method that gives one."""
        if (value := get_attr(self.env, name)) is Missing:
            raise AttributeError(name)
        return value() if callable(value) else value

    def call(self, function: Callable[..., Any], env_ids: Sequence[int], name: str, *args: Any) -> list[Any]:
        if function is set_attr and len(set(env_ids)) < self.num_envs:
            raise ValueError(f"the envs of {self.name} share their attributes: leave out `indices`.")
        if function is env_method and name == "render":
            with self._blame("render()"):
                return self._render(env_ids)
        is_ours = function is get_attr and name == "render_mode"
        return [self.render_mode if is_ours else function(self.env, name, *args)] * len(env_ids)
