"""Masks from one function of the whole batch, over any VecEnv."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env.base_vec_env import (
    VecEnv,
    VecEnvIndices,
    VecEnvObs,
    VecEnvStepReturn,
    VecEnvWrapper,
)

from vecmask.envs.nested import take
from vecmask.errors import ConfigError, MaskError, Problem
from vecmask.masks.batch import BatchDecoder, check_count
from vecmask.masks.decode import describe
from vecmask.masks.layout import MASKABLE_SPACES, MaskLayout
from vecmask.masks.options import MaskOptions
from vecmask.vec.base import MASK_METHOD, HoldsMasks, MaskedVecEnv, resolve_indices


class VecActionMasker(VecEnvWrapper):
    """Calls `mask_fn(venv, obs)` once after each reset and step, for one mask for each env.

    Put it below `VecNormalize` and frame stacks, so that the function sees the envs' own observations.
    It takes the place of any mask that `venv` has.
    """

    def __init__(
        self,
        venv: VecEnv,
        mask_fn: Callable[[VecEnv, Any], Any],
        *,
        action_mask_format: str = "auto",
        on_empty_mask: str = "error",
    ) -> None:
        super().__init__(venv)
        if not isinstance(venv.action_space, MASKABLE_SPACES):
            what = f"{venv.action_space} cannot be masked."
            raise ConfigError(Problem("VecActionMasker", what, "Masks need discrete actions."))
        if on_empty_mask == "end_episode" and not isinstance(venv, MaskedVecEnv):
            what = f"end_episode must reset single envs, which {type(venv).__name__} cannot do."
            fix = "Put VecActionMasker directly on a MaskedSubprocVecEnv or MaskedDummyVecEnv."
            raise ConfigError(Problem("on_empty_mask", what, fix))
        self.mask_fn = mask_fn
        options = MaskOptions(mask_fn, action_mask_format, on_empty_mask)
        self._decoder = BatchDecoder(
            MaskLayout(venv.action_space), options, self.num_envs, f"batch:{options.name}"
        )
        self._has_masks = False
        self._steps = 0
        self._episode_began = np.zeros(self.num_envs, dtype=int)

    def reset(self) -> VecEnvObs:
        obs = self.venv.reset()
        self._episode_began[:] = self._steps
        self._take_masks(obs)
        return obs

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        self._steps += 1
        self._episode_began[dones] = self._steps
        for index in dones.nonzero()[0].tolist():
            infos[index].pop("terminal_action_mask", None)  # It came from the source that this one replaces.
        stuck = {index: infos[index] for index in self._take_masks(obs)}
        if stuck:
            last_obs, obs = obs, self.venv.end_episodes(stuck)  # type: ignore[attr-defined]
            for index, info in stuck.items():
                infos[index] = {**info, "terminal_observation": take(last_obs, index)}
                dones[index] = True
            self._episode_began[dones] = self._steps
            self._take_masks(obs)
        return obs, rewards, dones, infos

    def _take_masks(self, obs: VecEnvObs) -> list[int]:
        """Returns the envs whose episodes must end for want of a legal action."""
        rows = self.mask_fn(self.venv, obs)
        check_count(rows, self.num_envs, self._decoder.label, self._steps)
        self._has_masks = True
        return self._decoder.take(
            rows, np.arange(self.num_envs), self._steps, self._steps - self._episode_began
        )

    @property
    def mask_options(self) -> MaskOptions:
        return self._decoder.options

    def action_masks(self) -> np.ndarray:
        """Bool `(n_envs, n)`, for the last observations."""
        if not self._has_masks:
            raise MaskError("there is no observation to mask yet: call reset() first.")
        return self._decoder.masks.copy()

    def has_attr(self, attr_name: str) -> bool:
        return attr_name == MASK_METHOD or self.venv.has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name != MASK_METHOD:
            return self.venv.get_attr(attr_name, indices)
        return [lambda i=index: self.action_masks()[i] for index in resolve_indices(indices, self.num_envs)]

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list:
        if method_name == MASK_METHOD:
            return list(self.action_masks()[resolve_indices(indices, self.num_envs)])
        return self.venv.env_method(method_name, *args, indices=indices, **kwargs)

    def getattr_depth_check(self, name: str, already_found: bool) -> str | None:
        # SB3 refuses a name that two layers have. These two hide the backend's on purpose.
        if name in (MASK_METHOD, "mask_options"):
            return None
        return super().getattr_depth_check(name, already_found)


def mask_getter(venv: VecEnv) -> Callable[[], np.ndarray] | None:
    """The shortest way to the masks that sb3-contrib would get from `venv`. None if it has none."""
    if not venv.has_attr(MASK_METHOD):
        return None
    while isinstance(venv, VecEnvWrapper) and type(venv).env_method is VecEnvWrapper.env_method:
        venv = venv.venv
    if isinstance(venv, HoldsMasks | VecActionMasker):
        return venv.action_masks
    return lambda: checked_masks(np.stack(venv.env_method(MASK_METHOD)), venv.action_space)


def required_masks(venv: VecEnv) -> Callable[[], np.ndarray]:
    if (get_masks := mask_getter(venv)) is None:
        raise MaskError("the env has no action masks. A MaskedSubprocVecEnv or MaskedDummyVecEnv finds them.")
    return get_masks


def checked_masks(masks: Any, space: spaces.Space) -> np.ndarray:
    """Masks from anywhere but our backends, as bool `(rows, width)` with a legal action in each row."""
    flags = np.asarray(masks.cpu() if hasattr(masks, "cpu") else masks)
    layout = None if isinstance(space, spaces.Discrete) else MaskLayout(space)
    width = layout.width if layout else int(space.n)  # type: ignore[attr-defined]
    if flags.size % width or not flags.size or (flags.dtype != bool and (flags != flags.astype(bool)).any()):
        raise MaskError(f"the masks are {describe(masks)}; expected {width} flags in each, for {space}.")
    flags = flags.astype(bool, copy=False).reshape(-1, width)
    allows_some = np.logical_or.reduceat(flags, [low for low, _ in layout.spans] if layout else [0], axis=1)
    if np.count_nonzero(allows_some) < allows_some.size:
        row = int(allows_some.all(axis=1).argmin())
        raise MaskError(f"env {row}: its mask is all false; expected at least one legal action.", row)
    return flags
