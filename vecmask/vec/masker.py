"""Masks over any VecEnv: a wrapper that makes them from the whole batch, and the way to a stack's masks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from vecmask.envs.infos import FINAL_MASK
from vecmask.errors import ConfigError, MaskError, Problem
from vecmask.masks.discovery import Sources
from vecmask.masks.faults import InvalidMask, MaskFault
from vecmask.masks.formats import decode_flags
from vecmask.masks.forms import Masks
from vecmask.masks.given import checked_masks, stacked
from vecmask.masks.layout import MaskLayout, has_choices
from vecmask.masks.options import MaskOptions
from vecmask.masks.reader import MaskReader, one_for_each_env
from vecmask.vec.adapter import MASK_METHOD, BackendVecEnv, GroupedVecEnv, mask_methods, masks_for_sb3_contrib


class VecActionMasker(VecEnvWrapper):
    """Calls `mask_fn(venv, obs)` once after each reset and step, for one mask for each env.

    Put it below `VecNormalize` and frame stacks, so that the function sees the envs' own observations.
    It takes the place of any mask that `venv` has.

    :param venv: any VecEnv with discrete actions
    :param mask_fn: takes `venv` and the batch of observations, and gives a mask for each env
    :param action_mask_format: "auto", "flags", "indices", "table" or "combinations"
    :param on_empty_mask: "error", "allow_all", or over vecmask's own dummy or subproc class "end_episode"

    Example::

        def push_towards_the_pole(venv, obs):
            return [[angle <= 0, angle >= 0] for angle in obs[:, 2]]

        venv = vecmask.MaskedDummyVecEnv([lambda: gym.make("CartPole-v1")] * 4)
        venv = vecmask.VecActionMasker(venv, push_towards_the_pole)
        obs = venv.reset()
        print(venv.action_masks())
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
        if not has_choices(venv.action_space):
            what = f"{venv.action_space} cannot be masked."
            fix = "Masks need discrete actions."
            raise ConfigError(Problem("VecActionMasker", what, fix, code="cannot-be-masked"))
        if on_empty_mask == "end_episode" and not isinstance(venv, GroupedVecEnv):
            what = f"end_episode must reset single envs, which {type(venv).__name__} cannot do."
            fix = "Put VecActionMasker directly on a MaskedSubprocVecEnv or MaskedDummyVecEnv."
            raise ConfigError(Problem("on_empty_mask", what, fix, code="cannot-end-episode"))
        self.mask_fn = mask_fn
        options = MaskOptions(mask_fn, action_mask_format, on_empty_mask)
        # Its getter takes the function's rows in the place of an observation.
        sources = Sources(lambda source: lambda rows, info: rows, is_batch=True)
        options = replace(options, source=f"batch:{options.name}")
        self._reader = MaskReader(venv.action_space, options, sources)
        self._masks = np.ones((self.num_envs, MaskLayout(venv.action_space).width), bool)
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
            infos[index].pop(FINAL_MASK, None)  # It came from the source that this one replaces.
        dead_ends = {index: infos[index] for index in self._take_masks(obs)}
        if dead_ends:
            obs = self.venv.end_episodes(dead_ends)  # type: ignore[attr-defined]
            for index, info in dead_ends.items():
                infos[index] = info
                dones[index] = True
            self._episode_began[dones] = self._steps
            self._take_masks(obs)
        return obs, rewards, dones, infos

    def _take_masks(self, obs: VecEnvObs) -> list[int]:
        """Read the masks, and return the envs whose episodes must end for want of a legal action."""
        reader, step = self._reader, self._steps
        rows = one_for_each_env(self.mask_fn(self.venv, obs), self.num_envs, reader.options.label, step)
        try:
            if not reader.has_discovered:
                reader.discover(rows, None)
                self._masks = reader.room(self._masks)
            ages = step - self._episode_began
            dead_ends = reader.read_rows(rows, self._masks, np.arange(self.num_envs), step, ages)
            if reader.finding.is_ambiguous:
                raise reader.finding.ambiguity()
        except MaskFault as fault:
            raise fault.at(0, step, 0) from None
        return dead_ends

    @property
    def mask_options(self) -> MaskOptions:
        options, formats = self._reader.options, self._reader.finding.formats
        return options.settled(self.mask_fn, min(formats, default=options.format))

    def action_masks(self) -> np.ndarray:
        """Bool `(n_envs, n)`, for the last observations."""
        if not self._reader.has_discovered:
            raise MaskError("there is no observation to mask yet: call reset() first.")
        return self._masks.copy()

    def has_attr(self, attr_name: str) -> bool:
        return attr_name == MASK_METHOD or self.venv.has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name != MASK_METHOD:
            return self.venv.get_attr(attr_name, indices)
        return mask_methods(self.action_masks, indices, self.num_envs)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list:
        if method_name == MASK_METHOD:
            return masks_for_sb3_contrib(self.action_masks(), indices)
        return self.venv.env_method(method_name, *args, indices=indices, **kwargs)

    def getattr_depth_check(self, name: str, already_found: bool) -> str | None:
        # SB3 refuses a name that two layers have. These two hide the backend's on purpose.
        if name in (MASK_METHOD, "mask_options"):
            return None
        return super().getattr_depth_check(name, already_found)


def masking_layer(venv: VecEnv) -> VecEnv:
    """Return the topmost layer that answers `env_method` itself, and so gives the stack's masks."""
    while isinstance(venv, VecEnvWrapper) and type(venv).env_method is VecEnvWrapper.env_method:
        venv = venv.venv
    return venv


def mask_getter(venv: VecEnv) -> Callable[[], Masks] | None:
    """Return the shortest way to the masks that sb3-contrib would get from `venv`. None if it has none."""
    if not venv.has_attr(MASK_METHOD):
        return None
    layer = masking_layer(venv)
    if isinstance(layer, BackendVecEnv | VecActionMasker):
        return layer.action_masks
    return partial(_masks_of_each_env, layer)


def _masks_of_each_env(venv: VecEnv) -> np.ndarray:
    """Return the flags of a VecEnv that is not ours, which asks each env as sb3-contrib would."""
    layout = MaskLayout(venv.action_space)
    flags = []
    for index, mask in enumerate(venv.env_method(MASK_METHOD)):
        try:
            flags.append(decode_flags(mask, layout))
        except InvalidMask as fault:
            what = str(fault).removesuffix(fault.fix).strip()
            fix = "Return bools, or use a MaskedSubprocVecEnv or MaskedDummyVecEnv, which read other formats."
            raise MaskError(f"env {index}: {MASK_METHOD}() {what} {fix}", index, fix=fix) from None
    return checked_masks(stacked(flags), venv.action_space)


def format_for_predict(venv: VecEnv) -> str:
    """Return the format that `predict` must know of to read the envs' masks, or "auto". It resets nothing."""
    layer = masking_layer(venv)
    if isinstance(layer, BackendVecEnv):
        options = layer.backend.mask_options
    elif isinstance(layer, VecActionMasker):
        options = layer.mask_options
    else:
        return "auto"
    return options.format_for_predict


def dependent_masks(venv: VecEnv) -> MaskOptions | None:
    """Return the masks' options, if their choices depend on each other. Finding out may take a reset."""
    layer = masking_layer(venv)
    if len(getattr(venv.action_space, "nvec", ())) < 2:
        return None
    if isinstance(layer, BackendVecEnv):
        options = layer.backend.mask_options
        if options.format == "auto" and options.origin != "none":
            options = layer.mask_options
    elif isinstance(layer, VecActionMasker):
        if layer.mask_options.format == "auto":
            layer.reset()
        options = layer.mask_options
    else:
        return None
    return options if options.is_dependent else None


def required_masks(venv: VecEnv) -> Callable[[], Any]:
    get_masks = mask_getter(venv)
    if get_masks is None:
        raise MaskError("the env has no action masks. A MaskedSubprocVecEnv or MaskedDummyVecEnv finds them.")
    return get_masks


def check_obeys_masks(model: object, venv: VecEnv) -> None:
    """Refuse a model that picks each dimension on its own, where that would give illegal combinations."""
    if getattr(model, "obeys_dependent_masks", not isinstance(model, BaseAlgorithm)):
        return
    masks = dependent_masks(venv)
    if masks is not None:
        what = f"the mask {masks.label} is over combinations, and this {type(model).__name__} picks each"
        raise MaskError(f"{what} dimension on its own. Train a new vecmask.MaskablePPO on this env.")
