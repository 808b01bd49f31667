"""The contract over single envs, and `--vec-env dummy`, which runs them in the trainer's process.

`GroupedBackend` joins what its `EnvGroup`s have done into a `StepBatch`, and leaves it to a subclass where
the groups run. `InProcessBackend` is the plainest such subclass.
"""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from vecmask import nested
from vecmask.backends.buffers import StepBuffers
from vecmask.backends.contract import (
    Actions,
    Backend,
    BackendConfig,
    EnvFns,
    Info,
    Options,
    Seeds,
    Spaces,
    StepBatch,
)
from vecmask.backends.group import EnvGroup, StepExtras
from vecmask.envs.wrappers import env_method, set_attr
from vecmask.errors import ConfigError, Problem, WorkerError
from vecmask.masks.discovery import Finding
from vecmask.masks.forms import NextMasks
from vecmask.masks.options import MaskOptions
from vecmask.nested import Obs

_ALL = slice(None)


class GroupedBackend(Backend):
    """Single envs, stepped in groups that write into one set of buffers."""

    takes_queues = True

    def __init__(self, masks: MaskOptions) -> None:
        try:
            spaces = self._build()
            _check_alike(spaces)
            self._buffers = self._allocate(len(spaces), spaces[0])
            self._extras: list[Any] = [(None,)] * len(spaces)  # Each env's newest, for its pickled parts.
            self._masks_are_stale = False
            super().__init__(len(spaces), *spaces[0], masks)
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _on_groups(self, method: str, *args: Any) -> list[Any]:
        """Call a method of each `EnvGroup`, and return their results."""

    @abstractmethod
    def _build(self) -> list[Spaces]:
        """Make the envs, and return each one's observation and action space."""

    @abstractmethod
    def _allocate(self, n_envs: int, spaces: Spaces) -> StepBuffers:
        """Make the buffers, and attach each group to them."""

    def _observations(self) -> Obs:
        return self._buffers.read_observations(_ALL, self._extras)

    def _batch(self, groups: Iterable[list[StepExtras] | None], env_ids: np.ndarray | None) -> StepBatch:
        """Join what the groups have written into the buffers with what they have noted beside them."""
        terminated, truncated, valid = self._blank_flags(env_ids)
        infos: list[Info] = [{} for _ in range(self.num_envs)]
        final_obs = {}
        final_masks = {}
        reset_infos = {}
        for group_extras in groups:
            for extras in group_extras or ():
                index, info, start, _ = extras
                self._extras[index] = extras
                if info:
                    infos[index] = info
                if start is None:
                    continue
                reset_infos[index] = start.reset_info
                valid[index] = start.valid
                if start.terminated or start.truncated:
                    terminated[index] = start.terminated
                    truncated[index] = start.truncated
                    final_obs[index] = start.final_obs
                if start.final_mask is not None:
                    final_masks[index] = start.final_mask
        obs = self._observations()
        rewards = self._buffers.rewards.copy()
        if env_ids is not None:
            rewards[~valid] = 0
        masks = self._buffers.masks.copy() if self._has_masks else None
        self._masks_are_stale = False
        fields = obs, rewards, terminated, truncated, masks, valid, final_obs, final_masks, infos, reset_infos
        return tuple.__new__(StepBatch, fields)  # A third of the constructor's time.

    def _reset(self, seeds: Seeds, options: Options, env_ids: np.ndarray | None) -> StepBatch:
        picked = range(self.num_envs) if env_ids is None else env_ids.tolist()
        nothing = [None] * len(picked)
        arguments: dict[int, Info] = {}
        for index, seed, env_options in zip(picked, seeds or nothing, options or nothing, strict=True):
            arguments[index] = {"seed": seed}
            if env_options:
                arguments[index]["options"] = env_options
        batch = self._batch(self._on_groups("reset", arguments), env_ids)
        batch.rewards[:] = 0
        return batch

    def queue_resets(self, queues: Sequence[Sequence[Info]], seeds_all_draws: bool = True) -> None:
        self._on_groups("queue_resets", queues, seeds_all_draws)

    def end_episodes(self, infos: dict[int, Info]) -> StepBatch:
        """Terminate some envs' live episodes from outside. `infos` has each one's last info."""
        before = self._observations()
        batch = self._batch(self._on_groups("end_episodes", infos), np.array(list(infos)))
        for index in infos:
            batch.terminated[index] = True
            batch.final_obs[index] = nested.take(before, index)
        return batch

    def use_masks(self, options: MaskOptions) -> None:
        super().use_masks(options)
        self._buffers.shape_masks(options)
        self._has_masks = options.origin != "none" and self._buffers.masks.size > 0
        self._on_groups("use_masks", options)

    def mask_findings(self) -> list[Finding]:
        return [finding for group in self._on_groups("mask_findings") for finding in group]

    def masks(self) -> np.ndarray | None:
        if not self._has_masks:
            return None
        if self._masks_are_stale:
            self._on_groups("refresh_masks")
            self._masks_are_stale = False
        return self._buffers.masks.copy()

    def next_masks(self) -> NextMasks | None:
        layout = self._buffers.mask_layout
        if layout is None or not self.mask_options.is_asked(layout):
            return None

        def apply(*request: Any) -> list[Any]:
            return [answer for group in self._on_groups("ask_masks", *request) for answer in group]

        return NextMasks(apply, range(self.num_envs), layout.starts, layout.sizes)

    def call(self, function: Callable[..., Any], env_ids: Sequence[int], name: str, *args: Any) -> list[Any]:
        if function in (set_attr, env_method) and name != "render":
            self._masks_are_stale = True
        # A list for each env, since the caller may name one twice.
        answers: dict[int, list[Any]] = {index: [] for index in env_ids}
        for group in self._on_groups("call", function, env_ids, name, *args):
            for index, answer in group:
                answers[index].append(answer)
        return [answers[index].pop(0) for index in env_ids]


def _check_alike(spaces: list[Spaces]) -> None:
    """Refuse envs whose values would not go into the same arrays. Bounds may differ from env to env."""
    forms = []
    for observation_space, action_space in spaces:
        shapes = [part.shape for part in nested.parts(observation_space).values()]
        forms.append((shapes, type(action_space), action_space.shape))
    for index, form in enumerate(forms):
        if form != forms[0]:
            what = f"its spaces are {spaces[index]}, but those of env 0 are {spaces[0]}."
            fix = "All the envs of a VecEnv need the same shapes."
            raise ConfigError(Problem(f"env {index}", what, fix, code="spaces-differ"))


class InProcessBackend(GroupedBackend):
    """One group of envs, in the trainer's process. `recv` takes the step."""

    def __init__(self, env_fns: EnvFns, masks: MaskOptions) -> None:
        self.group = EnvGroup(env_fns)
        super().__init__(masks)

    @classmethod
    def from_config(cls, config: BackendConfig) -> Self:
        return cls(config.env_fns(), config.masks)

    def _on_groups(self, method: str, *args: Any) -> list[Any]:
        return [getattr(self.group, method)(*args)]

    def _build(self) -> list[Spaces]:
        return self.group.build() or []

    def _allocate(self, n_envs: int, spaces: Spaces) -> StepBuffers:
        self.group.attach(StepBuffers(n_envs, *spaces))
        return self.group.buffers

    def send(self, actions: Actions, env_ids: np.ndarray | None = None) -> None:
        self._actions = actions
        self._env_ids = env_ids

    def recv(self) -> StepBatch:
        if self._env_ids is None:
            return self._batch([self.group.step(self._actions)], None)
        actions = dict(zip(self._env_ids.tolist(), self._actions, strict=True))
        return self._batch([self.group.step_some(actions)], self._env_ids)

    def close(self) -> None:
        try:
            self.group.close()
        except WorkerError as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)
