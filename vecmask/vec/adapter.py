"""The one adapter from a `Backend` to SB3's `VecEnv` and its infos."""

import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from vecmask.backends.contract import Backend, Info, RolloutActor, StepBatch
from vecmask.envs import wrappers
from vecmask.envs.infos import FINAL_MASK, FINAL_OBS, NO_TRANSITION, TRUNCATED, set_aside
from vecmask.envs.monitor import SB3_MONITOR, FollowedLines
from vecmask.envs.wrappers import class_path
from vecmask.errors import MaskError, WorkerError, counted
from vecmask.masks.forms import Masks, NextMasks
from vecmask.masks.options import MaskOptions
from vecmask.nested import Obs

MASK_METHOD = "action_masks"


def infos_with_endings(batch: StepBatch) -> list[Info]:
    """The batch's infos, with its final observations and masks and its invalid rows under SB3's keys."""
    for slot, obs in batch.final_obs.items():
        set_aside(batch.infos[slot], FINAL_MASK)[FINAL_OBS] = obs
        if slot in batch.final_masks:
            batch.infos[slot][FINAL_MASK] = batch.final_masks[slot]
    for slot in (~batch.valid).nonzero()[0].tolist():
        batch.infos[slot][NO_TRANSITION] = True
    return batch.infos


def map_final_obs(infos: Sequence[Info], function: Callable[[Obs], Obs]) -> None:
    """For a wrapper that changes observations: change the final ones in the same way."""
    for info in infos:
        if FINAL_OBS in info:
            info[FINAL_OBS] = function(info[FINAL_OBS])


def for_sb3_contrib(masks: Masks) -> np.ndarray:
    if isinstance(masks, NextMasks) or masks.ndim > 2:
        what = "these masks are over combinations, and sb3-contrib's classes pick each dimension on its own."
        raise MaskError(f"{what} Use vecmask.MaskablePPO and vecmask.evaluate.")
    return masks


def resolve_indices(indices: VecEnvIndices, n_envs: int) -> list[int]:
    everyone = range(n_envs)
    if indices is None:
        return list(everyone)
    return [everyone[index] for index in ([indices] if isinstance(indices, int | np.integer) else indices)]


class BackendVecEnv(VecEnv):
    """SB3's envs are the backend's slots. It answers sb3-contrib's calls for masks without asking the envs.

    The first `reset()` settles the mask's source, so asking for masks before that costs one extra reset.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self.closed = backend, False
        self.slots_per_env, self.restarts = backend.slots_per_env, backend.restarts
        self._masks: np.ndarray | None = None
        self.last_obs: Obs = None
        self._collected: StepBatch | None = None
        self._is_behind = False
        self.monitor_dir: Path | None = None
        self._lines = FollowedLines(None, 0)
        try:
            super().__init__(backend.num_slots, backend.observation_space, backend.action_space)
            with suppress(WorkerError):  # Metadata that cannot leave its process.
                self.metadata["render_fps"] = backend.attribute("metadata", {}).get("render_fps", 30)
        except BaseException:
            self.close()
            raise

    @classmethod
    def over(cls, backend: Backend) -> Self:
        """One of the subclasses, over a backend that has been made already."""
        BackendVecEnv.__init__(venv := cls.__new__(cls), backend)
        return venv

    @property
    def backend(self) -> Backend:
        if self.closed:
            raise WorkerError("this VecEnv has been closed.")
        return self._backend

    def reset(self) -> VecEnvObs:
        obs = self._reset_all().obs
        self._reset_seeds()
        self._reset_options()
        return obs

    def _reset_all(self) -> StepBatch:
        seeds, options = self._seeds[: self.backend.num_envs], self._options[:: self.slots_per_env]
        self._is_behind = False
        return self._keep(self.backend.reset(seeds, options))

    def step_async(self, actions: np.ndarray) -> None:
        if len(actions) != self.num_envs:
            raise ValueError(
                f"step() got {counted(len(actions), 'action')} for {counted(self.num_envs, 'env')}."
            )
        if self._collected is None:
            if self._is_behind:
                raise WorkerError(
                    "the envs have run ahead in a rollout that was cut short: call reset() first."
                )
            self.backend.send(actions)

    def step_wait(self) -> VecEnvStepReturn:
        batch, self._collected = self._collected or self._backend.recv(), None
        return self._as_sb3(batch)

    def follow(
        self, actor: RolloutActor, n_steps: int, keeps_infos: bool, on_wait: Callable[[float], None] | None
    ) -> Generator[np.ndarray]:
        """The actions of `Backend.collect`. After each, `step` returns what came of them."""
        lines = self._lines = FollowedLines(self.monitor_dir, self.backend.num_envs)
        self._is_behind, left = True, n_steps
        try:
            with closing(self.backend.collect(actor, n_steps, keeps_infos)) as steps:
                while left:
                    began = perf_counter()
                    actions, batch = next(steps)
                    self._collected, left = batch, left - 1
                    if on_wait is not None:
                        on_wait(perf_counter() - began)
                    for slot in batch.final_obs:
                        lines.episodes[slot // self.slots_per_env] += "episode" in batch.infos[slot]
                    yield actions
        finally:
            self._is_behind, self._collected, self._masks = bool(left or self._collected), None, None

    def monitor_lines(self, file: Path) -> int:
        """The lines of a file in `monitor_dir`, without episodes that the workers have run ahead to."""
        return (self._lines.of(file) if self._is_behind else file.read_bytes()).count(b"\n")

    def _keep(self, batch: StepBatch) -> StepBatch:
        self.last_obs, self._masks = batch.obs, batch.masks
        for slot, info in batch.reset_infos.items():
            self.reset_infos[slot] = info
        return batch

    def _as_sb3(self, batch: StepBatch) -> VecEnvStepReturn:
        obs, rewards, terminated, truncated, self._masks, valid, final_obs, _, infos, reset_infos = batch
        self.last_obs = obs
        for info in infos:
            info[TRUNCATED] = False
            if NO_TRANSITION in info:
                set_aside(info, NO_TRANSITION)
        has_invalid_rows = b"\0" in valid.tobytes()  # On a few rows, far quicker than NumPy's all().
        if not (final_obs or reset_infos or has_invalid_rows):  # Most steps.
            return obs, rewards, terminated, infos
        for slot in final_obs:
            infos[slot][TRUNCATED] = not terminated[slot]
        return obs, rewards, terminated | truncated, infos_with_endings(self._keep(batch))

    @property
    def mask_options(self) -> MaskOptions:
        """The mask's source and format. Its `label` is "none" if the envs have no mask."""
        if not self._backend.masks_are_settled:
            self._reset_all()
        return self._backend.mask_options

    @property
    def action_masks(self) -> Callable[[], Any]:
        """`action_masks()` gives bool `(n_envs, n)`, for the last observations. Absent without masks.

        For dependent choices it gives `(n_envs, *nvec)`, or what `predict` needs to ask `next_action_mask`.
        """
        if self._masks is None and self.mask_options.source == "none":
            raise AttributeError("these envs have no action mask, and so the VecEnv has no action_masks().")
        return self._read_masks

    def _read_masks(self) -> Masks:
        # The batch's own array goes to the first caller, who may change it.
        masks, self._masks = self.backend.masks() if self._masks is None else self._masks, None
        assert masks is not None
        return (self._backend.mask_options.is_dependent and self._backend.next_masks()) or masks

    def has_attr(self, attr_name: str) -> bool:
        if attr_name == MASK_METHOD:
            return self.mask_options.source != "none"
        return all(self._call(wrappers.has_attr, None, attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name != MASK_METHOD:
            return self._call(wrappers.get_attr, indices, attr_name)
        read = self.action_masks
        return [
            lambda slot=slot: for_sb3_contrib(read())[slot]
            for slot in resolve_indices(indices, self.num_envs)
        ]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._call(wrappers.set_attr, indices, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list:
        if method_name != MASK_METHOD or args or kwargs:
            return self._call(wrappers.env_method, indices, method_name, args, kwargs)
        masks = for_sb3_contrib(self.action_masks())
        return list(masks if indices is None else masks[resolve_indices(indices, self.num_envs)])

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        found = self._call(wrappers.env_is_wrapped, indices, path := class_path(wrapper_class))
        return [is_there or (self._backend.counts_episodes and path == SB3_MONITOR) for is_there in found]

    def _call(self, function: Callable[..., Any], indices: VecEnvIndices, name: str, *args: Any) -> list[Any]:
        """An env with several slots is asked once, and gives its answer to each."""
        self._masks = None  # The call may change what is legal.
        envs = [slot // self.slots_per_env for slot in resolve_indices(indices, self.num_envs)]
        asked = envs if self.slots_per_env == 1 else sorted(set(envs))
        answers = self.backend.call(function, asked, name, *args)
        for env, answer in zip(asked, answers, strict=True):
            if answer is wrappers.Missing:
                raise AttributeError(f"env {env} has no attribute {name!r}, nor have its wrappers.")
        return answers if asked is envs else [answers[asked.index(env)] for env in envs]

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            warnings.warn(f"Images need render_mode='rgb_array', not {self.render_mode!r}.", stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render", indices=range(0, self.num_envs, self.slots_per_env))

    def close(self) -> None:
        if not self.closed:
            self.closed, self._masks = True, None
            self._backend.close()
            if self._is_behind:
                self._lines.drop_the_rest()
