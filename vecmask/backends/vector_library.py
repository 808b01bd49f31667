"""The contract over a library that steps many envs at once: EnvPool, or Gymnasium's vector envs.

`VectorisedBackend` does what a group and its monitors do for single envs. It resets an env in the step that
ends its episode, counts the episodes, and reads the masks. What the libraries have in common in their
arguments and their infos is at the end.
"""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vecmask.backends.contract import (
    READING_MASK,
    RESETTING,
    STEPPING,
    Actions,
    Backend,
    BackendConfig,
    Info,
    Options,
    Seeds,
    Spaces,
    StepBatch,
)
from vecmask.backends.cores import usable_cores
from vecmask.config.references import as_json, load_refs
from vecmask.envs.infos import FINAL_FRAME, set_aside
from vecmask.envs.monitor import EpisodeLog, monitor_file
from vecmask.envs.shapes import InvalidObservation
from vecmask.envs.wrappers import Missing, env_method, get_attr, layers, set_attr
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
    """A library's whole batch of envs. A subclass says how that resets, steps and ends an episode.

    There are no single envs to ask, so attributes and methods are those of `env`, the library's object.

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
        spaces: Spaces,
        masks: MaskOptions,
        monitor_dir: Path | None = None,
        info_keywords: Sequence[str] = (),
        autoreset: bool = True,
        records_final_frame: bool = False,
    ) -> None:
        if masks.origin in ("fn", "batch"):
            what = f"{masks.label} cannot be given one env: {self.name} is a whole batch."
            fix = "Use batch:pkg.mod.name, or VecActionMasker."
            raise ConfigError(Problem("action_mask", what, fix, code="needs-single-envs"))
        super().__init__(num_envs, *spaces, masks)
        self.autoreset = autoreset
        self.obs: Obs = None
        self._records_final_frame = records_final_frame and self.render_mode == "rgb_array"
        self._all = np.arange(num_envs)
        self._steps = 0
        self._finished = np.zeros(num_envs, bool)
        self._at_dead_end = np.zeros(num_envs, bool)
        """Which of the finished envs we have ended for want of a legal action, unknown to the library."""
        self._returns = np.zeros(num_envs)
        self._lengths = np.zeros(num_envs, int)
        mask_width = 0
        if has_choices(self.action_space):
            mask_width = MaskLayout(self.action_space).width
        self._masks = np.ones((num_envs, mask_width), bool)
        files = [monitor_file(monitor_dir, rank) for rank in range(num_envs)]
        self._logs = [EpisodeLog(file, self.name, info_keywords) for file in files]

    @staticmethod
    def _options(config: BackendConfig) -> Info:
        """Return the constructor's keyword arguments for a run."""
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
        """Start the next episode in envs that have finished theirs. Returns None if that takes a step."""

    @abstractmethod
    def _step(self, actions: np.ndarray, ids: np.ndarray) -> RawStep: ...

    @abstractmethod
    def _render(self, ids: Sequence[int]) -> list[Any]: ...

    # Stepping

    def _reset(self, seeds: Seeds, options: Options, env_ids: np.ndarray | None) -> StepBatch:
        batch = self._empty_batch(env_ids)
        given_seeds = [seed for seed in seeds or () if seed is not None]
        if env_ids is not None and (given_seeds or any(options or ())):
            raise ValueError(f"{self.name} takes seeds and options only for all its envs at once.")
        with self._blame(RESETTING):
            if env_ids is None:
                self._clear_counts(self._all)
                rows = self._reset_all(given_seeds or None, options[0] if options else None)
                self._begin(self._all, rows, batch)
            else:
                self._restart(env_ids, batch)
        return batch._replace(obs=self.obs, masks=self.masks())

    def send(self, actions: Actions, env_ids: np.ndarray | None = None) -> None:
        if self.obs is None:
            raise WorkerError("there is no episode to step yet: call reset() first.")
        self._actions = np.asarray(actions)
        self._env_ids = env_ids

    def recv(self) -> StepBatch:
        batch = self._empty_batch(self._env_ids)
        actions = self._actions
        ids = self._all if self._env_ids is None else self._env_ids
        # An env that is still finished gives an invalid row, whether or not this step resets it.
        final_obs = {index: take(self.obs, index) for index in ids[self._finished[ids]].tolist()}
        resetting = list(final_obs)
        if final_obs and not self.resets_cost_a_step:
            is_live = ~self._finished[ids]
            actions = actions[is_live]
            ids = ids[is_live]
            resetting = []
        if len(ids):
            with self._blame(STEPPING):
                self._advance(actions, ids, resetting, batch)
        for index, obs in final_obs.items():
            batch.terminated[index] = True
            batch.valid[index] = False
            batch.final_obs[index] = obs
            batch.rewards[index] = 0
            batch.infos[index] = {}
        return batch._replace(obs=self.obs, masks=self.masks())

    def _empty_batch(self, env_ids: np.ndarray | None) -> StepBatch:
        terminated, truncated, valid = self._blank_flags(env_ids)
        rewards = np.zeros(self.num_envs, np.float32)
        infos: list[Info] = [{} for _ in range(self.num_envs)]
        return StepBatch(None, rewards, terminated, truncated, None, valid, {}, {}, infos, {})

    def _advance(self, actions: np.ndarray, ids: np.ndarray, resetting: list[int], batch: StepBatch) -> None:
        """Step these envs, and enter the results in the batch. For those in `resetting` it is their reset."""
        step = self._step(actions, ids)
        rows = step.rows
        dones = step.terminated | step.truncated
        stepped = ... if ids is self._all else ids  # Several times as quick as indexing with them all.
        batch.rewards[stepped] = step.rewards
        batch.terminated[stepped] = step.terminated
        batch.truncated[stepped] = step.truncated
        for index, info in zip(ids.tolist(), rows.infos, strict=True):
            if "episode" in info:
                set_aside(info, "episode")
            batch.infos[index] = info
        self._store(ids, rows.obs)
        self._steps += 1
        self._returns[stepped] += step.scores
        self._lengths[stepped] += 1
        for index in resetting:
            batch.reset_infos[index] = batch.infos[index]
            self._clear_counts(index)
        self._finished[stepped] = dones
        dead_ends = self._take_masks(rows, ids, (~dones).nonzero()[0], self._lengths)
        if not dead_ends and not np.count_nonzero(dones):
            return
        for index in dead_ends:
            batch.terminated[index] = True
            self._finished[index] = True
            self._at_dead_end[index] = True
        for row in self._finished[ids].nonzero()[0].tolist():
            index = int(ids[row])
            self._end(index, step.game_over[row] or index in dead_ends, batch)
            if not batch.terminated[index]:
                self._take_final_mask(rows, ids, row, batch)
        if self.autoreset:
            self._restart(ids[self._finished[ids]], batch)

    def _end(self, index: int, is_game_over: bool, batch: StepBatch) -> None:
        """Enter the end of one env's episode in the batch, and in its log if the whole game is over."""
        info = batch.infos[index]
        batch.final_obs[index] = take(self.obs, index)
        self._masks[index] = True  # While it stays finished, any action will do.
        if self._records_final_frame and index == 0 and self.shows_final_state:
            (info[FINAL_FRAME],) = self._render([0])
        if is_game_over:
            log = self._logs[index]
            info["episode"] = log.record(float(self._returns[index]), int(self._lengths[index]), info)
            self._clear_counts(index)

    def _restart(self, ids: np.ndarray, batch: StepBatch) -> None:
        """Take a finished env on to its next episode, and have any other drop the one that it is in."""
        has_ended = self._finished[ids] & ~self._at_dead_end[ids]
        finished = ids[has_ended]
        live = ids[~has_ended]
        if len(finished):
            rows = self._next_episodes(finished)
            if rows is not None:
                self._begin(finished, rows, batch)
        if len(live):
            self._clear_counts(live)
            self._begin(live, self._reset_live(live), batch)

    def _begin(self, ids: np.ndarray, rows: Rows, batch: StepBatch) -> None:
        """Take in the first observations and infos of these envs' new episodes."""
        self._store(ids, rows.obs)
        self._finished[ids] = False
        self._at_dead_end[ids] = False
        batch.reset_infos.update(zip(ids.tolist(), rows.infos, strict=True))
        self._take_masks(rows, ids, np.arange(len(ids)), np.zeros_like(self._lengths))

    def _clear_counts(self, ids: np.ndarray | int) -> None:
        self._returns[ids] = 0
        self._lengths[ids] = 0

    def _store(self, ids: np.ndarray, obs: Obs) -> None:
        """Update `obs`, never in place, so that it can be handed out with no copy."""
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
            raise error.as_failure(self.name, None, self._steps, doing) from error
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
        if self._reader.options.origin == "none":
            return None
        return self._masks.copy()

    def _take_masks(self, rows: Rows, ids: np.ndarray, live: np.ndarray, ages: np.ndarray) -> list[int]:
        """Decode the masks of the rows at the positions `live`, and return the envs that are at a dead end.

        :param ages: how many steps each env has taken in its episode, for an error's message
        """
        if not len(live):
            return []
        reader = self._reader
        wanted = ids, live
        try:
            if not reader.has_discovered:
                reader.discover(rows, wanted)
                self._masks = reader.room(self._masks)
            if reader.options.origin == "none":
                return []
            values = self._values(reader.options, rows, wanted)
        except MaskFault as fault:
            fault.label = fault.label or reader.options.label
            first = int(ids[live[0]])
            raise fault.at(first, self._steps, int(ages[first])) from None
        except VecmaskError:
            raise
        except Exception as error:
            raise WorkerError.from_env(error, None, READING_MASK, self.name) from error
        live_ids = ids[live]
        reader.compare_rows(values, rows, wanted, live_ids, self._steps, ages)
        return reader.read_rows(values, self._masks, live_ids, self._steps, ages)

    def _take_final_mask(self, rows: Rows, ids: np.ndarray, row: int, batch: StepBatch) -> None:
        if self._reader.options.origin == "none" or not self.has_final_masks:
            return
        mask = self._reader.read_final(rows, (ids, np.array([row])))
        if mask is None:
            return
        index = int(ids[row])
        if self.hides_late_terminations and not mask.any():
            batch.terminated[index] = True
        else:
            batch.final_masks[index] = mask

    def _layers(self) -> list[Any]:
        """Return the objects whose methods and attributes may give the masks, from the outside in."""
        return list(layers(self.env))

    def _getter(self, source: MaskOptions) -> Getter:
        """Return a source's getter, which takes `Rows` as its observation and `Wanted` as its info."""
        if source.origin == "env":
            owner = next((layer for layer in self._layers() if hasattr(type(layer), source.name)), None)
            function = getattr(type(owner), source.name, None)
            if inspect.isfunction(function):
                check_takes_no_arguments(getattr(owner, source.name))
        return partial(self._values, source)

    def _values(self, source: MaskOptions, rows: Rows, wanted: Wanted) -> Any:
        """Return a source's masks for some of the rows, as the library wrote them."""
        ids, positions = wanted
        try:
            if source.origin == "info":
                return [rows.infos[row][source.name] for row in positions.tolist()]
            if source.origin == "obs":
                values = rows.obs[source.name]
                if type(values) is np.ndarray:
                    return values[positions]
                return [take(values, row) for row in positions]
            values = self._for_each_env(source.name)
        except (KeyError, IndexError, AttributeError):
            raise MissingMask("is not there for every live env, after both reset() and step().") from None
        values = one_for_each_env(values, self.num_envs, source.label, self._steps)
        if type(values) is np.ndarray:
            return values[ids[positions]]
        return [values[index] for index in ids[positions]]

    def _for_each_env(self, name: str) -> Any:
        """Return an attribute that has a row for each env, or the result of a method that gives one."""
        attribute = get_attr(self.env, name)
        if attribute is Missing:
            raise AttributeError(name)
        if callable(attribute):
            return attribute()
        return attribute

    # Attributes

    def call(self, function: Callable[..., Any], env_ids: Sequence[int], name: str, *args: Any) -> list[Any]:
        if function is set_attr and len(set(env_ids)) < self.num_envs:
            raise ValueError(f"the envs of {self.name} share their attributes: leave out `indices`.")
        if function is env_method and name == "render":
            with self._blame("render()"):
                return self._render(env_ids)
        if function is get_attr and name == "render_mode":
            return [self.render_mode] * len(env_ids)
        return [function(self.env, name, *args)] * len(env_ids)


def _keys(rows: Rows, wanted: Wanted) -> tuple[Container[str], Container[str]]:
    """Return the keys of the first wanted info, and those of the observations."""
    _, positions = wanted
    info = rows.infos[positions[0]]
    if isinstance(rows.obs, Mapping):
        return info, rows.obs
    return info, ()


# The libraries' arguments and infos

ZOO_ATARI = {"episodic_life": True, "reward_clip": True}
"""The zoo's preprocessing, where the libraries' defaults differ from it."""

_ATARI_WRAPPER_ARGUMENTS = {
    "noop_max": ["noop_max"],
    "frame_skip": ["frame_skip"],
    "screen_size": ["img_height", "img_width"],
    "terminal_on_life_loss": ["episodic_life"],
    "clip_reward": ["reward_clip"],
    "action_repeat_probability": ["repeat_action_probability"],
}
"""What EnvPool calls each argument of SB3's AtariWrapper."""


def library_kwargs(config: BackendConfig) -> Info:
    """Return `env_kwargs`, over the zoo's AtariWrapper and frame_stack as a library's own settings."""
    recipe = config.recipe
    settings: Info = {}
    if recipe.source.is_atari and (config.frame_stack or recipe.wrappers):
        settings["stack_num"] = config.frame_stack or 1
    for wrapper in recipe.wrappers:
        is_atari = recipe.source.is_atari and as_json(wrapper.target).endswith("atari_wrappers.AtariWrapper")
        if not (is_atari and wrapper.kwargs.keys() <= _ATARI_WRAPPER_ARGUMENTS.keys()):
            what = f"env_wrapper: {wrapper.target} wraps one env, and here there is only a whole batch."
            fix = "Use a vec_env_wrapper, or --vec-env subproc."
            raise ConfigError(Problem("env_wrapper", what, fix, code="needs-single-envs"))
        for key, value in wrapper.kwargs.items():
            settings |= dict.fromkeys(_ATARI_WRAPPER_ARGUMENTS[key], value)
    return settings | load_refs(dict(recipe.kwargs))


def default_threads(n_envs: int) -> Info:
    return {"num_threads": min(n_envs, usable_cores())}


def unbatch(info: Mapping[str, Any], count: int) -> list[Info]:
    """Return Gymnasium's `{key: array, _key: which envs have it}` as a dict for each env."""
    infos: list[Info] = [{} for _ in range(count)]
    for key, values in info.items():
        if key[:1] == "_" and key[1:] in info:
            continue
        if isinstance(values, Mapping):
            values = unbatch(values, count)
        elif isinstance(values, np.ndarray) and values.shape[:1] == (count,):
            values = values.tolist() if values.ndim == 1 else values.copy()
        elif hasattr(values, "clone") and getattr(values, "shape", ())[:1] == (count,):  # A tensor.
            values = values.clone()
        elif not (isinstance(values, list | tuple) and len(values) == count):
            values = [values] * count
        for env_info, value, has_it in zip(infos, values, info.get(f"_{key}", [True] * count), strict=True):
            if has_it:
                env_info[key] = value
    return infos
