"""The one adapter from a `Backend` to SB3's `VecEnv` and its infos."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from vecmask.backends.contract import Backend, Info, StepBatch
from vecmask.backends.in_process import GroupedBackend
from vecmask.backends.rollouts import Rollout, at_step
from vecmask.envs import wrappers
from vecmask.envs.infos import FINAL_MASK, FINAL_OBS, NO_TRANSITION, TRUNCATED, set_aside
from vecmask.envs.monitor import SB3_MONITOR, FollowedLines
from vecmask.envs.wrappers import class_path
from vecmask.errors import MaskError, WorkerError, counted
from vecmask.masks.forms import Masks, are_dependent
from vecmask.masks.options import MaskOptions
from vecmask.nested import Obs

MASK_METHOD = "action_masks"


def infos_with_endings(batch: StepBatch) -> list[Info]:
    """Return the batch's infos, with its final observations, masks and invalid rows under SB3's keys."""
    _add_final_states(batch.infos, batch.final_obs, batch.final_masks)
    for slot in (~batch.valid).nonzero()[0].tolist():
        batch.infos[slot][NO_TRANSITION] = True
    return batch.infos


def _add_final_states(
    infos: list[Info] | dict[int, Info], final_obs: dict[int, Obs], final_masks: dict[int, np.ndarray]
) -> None:
    for slot, obs in final_obs.items():
        set_aside(infos[slot], FINAL_MASK)[FINAL_OBS] = obs
        if slot in final_masks:
            infos[slot][FINAL_MASK] = final_masks[slot]


@dataclass(slots=True)
class VecRollout:
    """Steps of a `Rollout` as `VecEnv.step` would give them. Each wrapper changes them on their way up.

    :param masks: those that come with `obs`, to act on next
    :param infos: for each step, by slot and in that order, the infos that say anything
    """

    actions: np.ndarray
    obs: Obs
    rewards: np.ndarray
    dones: np.ndarray
    masks: np.ndarray | None
    valid: np.ndarray
    infos: list[dict[int, Info]]

    @classmethod
    def of(cls, rollout: Rollout) -> Self:
        """Return the rollout with SB3's keys in its infos, which are changed in place."""
        infos = rollout.infos
        invalid_rows = np.argwhere(~rollout.valid).tolist()
        for step, slot in invalid_rows:
            infos[step].setdefault(slot, {})
        for step, final_obs in enumerate(rollout.final_obs):
            if not (final_obs or infos[step]):
                continue
            infos[step] = {slot: infos[step].get(slot, {}) for slot in sorted({*infos[step], *final_obs})}
            for slot, info in infos[step].items():
                set_aside(info, NO_TRANSITION)
                info[TRUNCATED] = slot in final_obs and not rollout.terminated[step, slot]
            _add_final_states(infos[step], final_obs, rollout.final_masks[step])
        for step, slot in invalid_rows:
            infos[step][slot][NO_TRANSITION] = True
        dones = rollout.terminated | rollout.truncated
        return cls(rollout.actions, rollout.obs, rollout.rewards, dones, rollout.masks, rollout.valid, infos)

    def __len__(self) -> int:
        return len(self.infos)

    def __getitem__(self, steps: slice) -> "VecRollout":
        return VecRollout(
            self.actions[steps],
            at_step(self.obs, steps),
            self.rewards[steps],
            self.dones[steps],
            None if self.masks is None else self.masks[steps],
            self.valid[steps],
            self.infos[steps],
        )

    def each_info(self) -> Iterator[tuple[int, int, Info]]:
        """Yield each info with its step and its slot, in the order of lockstep."""
        for step, infos in enumerate(self.infos):
            for slot, info in infos.items():
                yield step, slot, info

    def first_step(self) -> VecEnvStepReturn:
        said = self.infos[0]
        infos = [said.get(slot) or {TRUNCATED: False} for slot in range(self.rewards.shape[1])]
        return at_step(self.obs, 0), self.rewards[0], self.dones[0], infos


def masks_for_sb3_contrib(masks: Masks, indices: VecEnvIndices) -> list[np.ndarray]:
    """Answer `env_method("action_masks")` with flags, which is all that sb3-contrib's classes can obey."""
    if are_dependent(masks):
        what = "these masks are over combinations, and sb3-contrib's classes pick each dimension on its own."
        raise MaskError(f"{what} Use vecmask.MaskablePPO and vecmask.evaluate.")
    flags = cast(np.ndarray, masks)
    if indices is None:
        return list(flags)
    return list(flags[_slots_at(indices, len(flags))])


def mask_methods(read: Callable[[], Masks], indices: VecEnvIndices, n_envs: int) -> list[Callable[[], Any]]:
    """Answer `get_attr("action_masks")`, with a function for each env."""

    def mask_of(slot: int) -> np.ndarray:
        return masks_for_sb3_contrib(read(), slot)[0]

    return [partial(mask_of, slot) for slot in _slots_at(indices, n_envs)]


def _slots_at(indices: VecEnvIndices, n_envs: int) -> list[int]:
    slots = range(n_envs)
    if indices is None:
        return list(slots)
    if isinstance(indices, int | np.integer):
        return [slots[indices]]
    return [slots[index] for index in indices]


def wrong_action_count(actions: np.ndarray, n_envs: int) -> ValueError:
    return ValueError(f"step() got {counted(len(actions), 'action')} for {counted(n_envs, 'env')}.")


class BackendVecEnv(VecEnv):
    """SB3's envs are the backend's slots. It answers sb3-contrib's calls for masks without asking the envs.

    The first `reset()` settles the mask's source, so asking for masks before that costs one extra reset.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.closed = False
        self.slots_per_env = backend.slots_per_env
        self.restarts = backend.restarts
        self.last_obs: Obs = None
        self._masks: np.ndarray | None = None
        self.monitor_dir: Path | None = None
        self._is_behind = False
        self._lines = FollowedLines(None, 0)
        self._masks_reached: np.ndarray | None = None
        self._handed_over: VecEnvStepReturn | None = None
        try:
            super().__init__(backend.num_slots, backend.observation_space, backend.action_space)
            with suppress(WorkerError):  # Metadata that cannot leave its process.
                self.metadata["render_fps"] = backend.attribute("metadata", {}).get("render_fps", 30)
        except BaseException:
            self.close()
            raise

    @classmethod
    def over(cls, backend: Backend) -> Self:
        """Return an instance of a subclass over a backend that has been made already."""
        venv = cls.__new__(cls)
        BackendVecEnv.__init__(venv, backend)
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
        seeds = self._seeds[: self.backend.num_envs]
        options = self._options[:: self.slots_per_env]
        self._is_behind = False
        return self._keep(self.backend.reset(seeds, options))

    def step_async(self, actions: np.ndarray) -> None:
        if len(actions) != self.num_envs:
            raise wrong_action_count(actions, self.num_envs)
        if self._handed_over is not None:
            return
        if self._is_behind:
            raise WorkerError("the envs have run ahead in a rollout that was cut short: call reset() first.")
        self.backend.send(actions)

    def step_wait(self) -> VecEnvStepReturn:
        if self._handed_over is None:
            return self._as_sb3(self._backend.recv())
        step = self._handed_over
        self._handed_over = None
        return step

    def _keep(self, batch: StepBatch) -> StepBatch:
        self.last_obs = batch.obs
        self._masks = batch.masks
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

    # While the workers run ahead. A `Follower` calls these.

    def let_run_ahead(self) -> None:
        """From now on, answer for the last step that the trainer has reached, and not for the envs."""
        self._lines = FollowedLines(self.monitor_dir, self.backend.num_envs)
        self._masks_reached = self.backend.masks()
        self._masks = None
        self._is_behind = True

    def reach(self, rollout: Rollout, steps: range) -> None:
        """Note that the trainer has come to the last of these steps."""
        for step in steps:
            for slot, info in rollout.reset_infos[step].items():
                self.reset_infos[slot] = info
            for slot in rollout.final_obs[step]:
                if "episode" in rollout.infos[step][slot]:
                    self._lines.episodes[slot // self.slots_per_env] += 1
        self.last_obs = at_step(rollout.obs, steps[-1])
        if rollout.masks is not None:
            self._masks_reached = rollout.masks[steps[-1]]

    def hand_over(self, step: VecEnvStepReturn) -> None:
        """Have the next `step` give this one, which the workers have taken."""
        self._handed_over = step

    def stop_following(self, has_caught_up: bool) -> None:
        self._is_behind = not has_caught_up or self._handed_over is not None
        self._masks_reached = self._handed_over = None

    def monitor_lines(self, file: Path) -> int:
        """Count the lines of a file in `monitor_dir`, without episodes that the workers have run ahead to."""
        content = self._lines.of(file) if self._is_behind else file.read_bytes()
        return content.count(b"\n")

    # Masks and attributes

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
        if self._masks_reached is not None:
            return self._masks_reached.copy()
        masks = self.backend.masks() if self._masks is None else self._masks
        self._masks = None  # The batch's own array goes to the first caller, who may change it.
        assert masks is not None
        if self._backend.mask_options.is_dependent:
            return self._backend.next_masks() or masks
        return masks

    def has_attr(self, attr_name: str) -> bool:
        if attr_name == MASK_METHOD:
            return self.mask_options.source != "none"
        return all(self._call(wrappers.has_attr, None, attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name != MASK_METHOD:
            return self._call(wrappers.get_attr, indices, attr_name)
        return mask_methods(self.action_masks, indices, self.num_envs)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._call(wrappers.set_attr, indices, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list:
        if method_name != MASK_METHOD or args or kwargs:
            return self._call(wrappers.env_method, indices, method_name, args, kwargs)
        return masks_for_sb3_contrib(self.action_masks(), indices)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        path = class_path(wrapper_class)
        answers = self._call(wrappers.env_is_wrapped, indices, path)
        if self._backend.counts_episodes and path == SB3_MONITOR:
            return [True] * len(answers)
        return answers

    def _call(self, function: Callable[..., Any], indices: VecEnvIndices, name: str, *args: Any) -> list[Any]:
        """Return each slot's answer. An env with several slots is asked once."""
        self._masks = None  # The call may change what is legal.
        envs = [slot // self.slots_per_env for slot in _slots_at(indices, self.num_envs)]
        asked = envs if self.slots_per_env == 1 else sorted(set(envs))
        answers = self.backend.call(function, asked, name, *args)
        for env, answer in zip(asked, answers, strict=True):
            if answer is wrappers.Missing:
                raise AttributeError(f"env {env} has no attribute {name!r}, nor have its wrappers.")
        if self.slots_per_env == 1:
            return answers
        return [answers[asked.index(env)] for env in envs]

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            warnings.warn(f"Images need render_mode='rgb_array', not {self.render_mode!r}.", stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render", indices=range(0, self.num_envs, self.slots_per_env))

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._masks = None
            self._backend.close()
            if self._is_behind:
                self._lines.drop_the_rest()


class GroupedVecEnv(BackendVecEnv):
    """Over single envs, whose episodes can be ended one by one."""

    _backend: GroupedBackend

    def end_episodes(self, infos: dict[int, Info]) -> VecEnvObs:
        """Terminate the live episodes of the envs in `infos`, and return the observations of all envs.

        Each info is replaced by one that also has the final observation and the episode's statistics.
        """
        obs, _, _, ended = self._as_sb3(self._backend.end_episodes(infos))
        infos.update((index, ended[index]) for index in infos)
        return obs


def monitor_lines(venv: VecEnv | None, file: Path) -> int:
    """Count the lines that lockstep would have written to this monitor file by now."""
    if venv is not None and isinstance(venv.unwrapped, BackendVecEnv):
        return venv.unwrapped.monitor_lines(file)
    return file.read_bytes().count(b"\n")
