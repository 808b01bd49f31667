"""The contract over groups of single envs. A subclass says where the groups run."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from vecmask import nested
from vecmask.backends.base import Backend, Info, Options, Seeds, StepBatch
from vecmask.backends.buffers import StepBuffers
from vecmask.backends.group import StepExtras
from vecmask.envs.attributes import env_method, set_attr
from vecmask.errors import ConfigError, Problem
from vecmask.masks.discovery import Finding
from vecmask.masks.forms import NextMasks
from vecmask.masks.options import MaskOptions
from vecmask.nested import Obs

Spaces = tuple[gym.Space, gym.Space]

_ALL = slice(None)


class GroupedBackend(Backend):
    def __init__(self, masks: MaskOptions) -> None:
        try:
            found = self._build()
            _check_alike(found)
            self._buffers = self._allocate(len(found), found[0])
            self._extras: list[Any] = [(None,)] * len(found)  # Each env's newest, for its pickled parts.
            self._masks_are_stale = False
            super().__init__(len(found), *found[0], masks)
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _on_groups(self, method: str, *args: Any) -> list[Any]:
        """Call a method of each `EnvGroup`."""

    @abstractmethod
    def _build(self) -> list[Spaces]:
        """Make the envs, and return each one's observation and action space."""

    @abstractmethod
    def _allocate(self, n_envs: int, spaces: Spaces) -> StepBuffers:
        """Make the buffers, and attach each group to them."""

    def _observations(self) -> Obs:
        return self._buffers.read_observations(_ALL, self._extras)

    def _batch(
        self,
        groups: Iterable[list[StepExtras] | None],
        env_ids: np.ndarray | None,
        arrays: tuple[Obs, np.ndarray, np.ndarray | None] | None = None,
    ) -> StepBatch:
        """Join what the groups have written into the buffers with what they have noted beside them.

        :param arrays: in the place of the buffers', the observations, rewards and masks of an earlier step
        """
        terminated, truncated, valid = self._blank(env_ids)
        infos: list[Info] = [{} for _ in range(self.num_envs)]
        final_obs, final_masks, reset_infos = {}, {}, {}
        for extras in groups:
            for own in extras or ():
                index, info, start, _ = own
                infos[index], self._extras[index] = info or {}, own
                if start is not None:
                    reset_infos[index], valid[index] = start.reset_info, start.valid
                    if start.terminated or start.truncated:
                        terminated[index], truncated[index] = start.terminated, start.truncated
                        final_obs[index] = start.final_obs
                    if start.final_mask is not None:
                        final_masks[index] = start.final_mask
        if arrays is None:
            buffers, self._masks_are_stale = self._buffers, False
            rewards = buffers.rewards.copy() if env_ids is None else np.where(valid, buffers.rewards, 0)
            obs, masks = self._observations(), buffers.masks.copy() if self._has_masks else None
        else:
            obs, rewards, masks = arrays
        fields = obs, rewards, terminated, truncated, masks, valid, final_obs, final_masks, infos, reset_infos
        return tuple.__new__(StepBatch, fields)  # A third of the constructor's time.

    def _reset(self, seeds: Seeds, options: Options, env_ids: np.ndarray | None) -> StepBatch:
        picked = range(self.num_envs) if env_ids is None else env_ids.tolist()
        nothing = [None] * len(picked)
        arguments = {
            index: {"seed": seed, "options": own} if own else {"seed": seed}
            for index, seed, own in zip(picked, seeds or nothing, options or nothing, strict=True)
        }
        batch = self._batch(self._on_groups("reset", arguments), env_ids)
        batch.rewards[:] = 0
        return batch

    def queue_resets(self, queues: Sequence[Sequence[Info]]) -> bool:
        self._on_groups("queue_resets", queues)
        return True

    def end_episodes(self, infos: dict[int, Info]) -> StepBatch:
        """Terminate some envs' live episodes from outside. `infos` has each one's last info."""
        before = self._observations()
        batch = self._batch(self._on_groups("end_episodes", infos), np.array(list(infos)))
        for index in infos:
            batch.terminated[index], batch.final_obs[index] = True, nested.take(before, index)
        return batch

    def use_masks(self, options: MaskOptions) -> None:
        super().use_masks(options)
        self._buffers.shape_masks(options)
        self._has_masks = options.origin != "none" and self._buffers.masks.size > 0
        self._on_groups("use_masks", options)

    def mask_findings(self) -> list[Finding]:
        return [finding for group in self._on_groups("mask_findings") for finding in group]

    def masks(self) -> np.ndarray | None:
        if self._has_masks and self._masks_are_stale:
            self._on_groups("refresh_masks")
            self._masks_are_stale = False
        return self._buffers.masks.copy() if self._has_masks else None

    def next_masks(self) -> NextMasks | None:
        layout = self._buffers.mask_layout
        if layout is None or not self.mask_options.is_asked(layout):
            return None

        def apply(*request: Any) -> list[Any]:
            return [answer for group in self._on_groups("ask_masks", *request) for answer in group]

        return NextMasks(apply, range(self.num_envs), layout.starts)

    def call(self, function: Callable[..., Any], env_ids: Sequence[int], name: str, *args: Any) -> list[Any]:
        self._masks_are_stale |= function in (set_attr, env_method) and name != "render"
        answers: dict[int, list[Any]] = {index: [] for index in env_ids}
        for group in self._on_groups("call", function, env_ids, name, *args):
            for index, answer in group:
                answers[index].append(answer)
        return [answers[index].pop(0) for index in env_ids]


def _check_alike(found: list[Spaces]) -> None:
    """Bounds may differ from env to env. What goes into one array may not."""
    forms = [([part.shape for part in nested.parts(obs).values()], type(a), a.shape) for obs, a in found]
    for index, form in enumerate(forms):
        if form != forms[0]:
            what = f"its spaces are {found[index]}, but those of env 0 are {found[0]}."
            raise ConfigError(Problem(f"env {index}", what, "All the envs of a VecEnv need the same shapes."))
