"""SB3's `VecEnv` contract, with masks, over a runner of env groups."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from vecmask.backends.buffers import observation_parts
from vecmask.backends.group import Missing, Note
from vecmask.backends.shared_memory.runners import Runner, Spaces
from vecmask.envs.monitor import class_path
from vecmask.errors import ConfigError, Problem, WorkerError
from vecmask.masks.discovery import agree
from vecmask.masks.options import MaskOptions

MASK_METHOD = "action_masks"


def resolve_indices(indices: VecEnvIndices, n_envs: int) -> list[int]:
    everyone = range(n_envs)
    if indices is None:
        return list(everyone)
    return [everyone[index] for index in ([indices] if isinstance(indices, int | np.integer) else indices)]


class HoldsMasks(VecEnv):
    """A backend that has its envs' masks at hand, and answers sb3-contrib's questions about them itself."""

    @property
    @abstractmethod
    def mask_options(self) -> MaskOptions:
        """The source and the format in use. The source is "none" if the envs have no mask."""

    @abstractmethod
    def _read_masks(self) -> np.ndarray: ...

    @abstractmethod
    def _get_attr(self, name: str, indices: list[int]) -> list[Any]: ...

    @abstractmethod
    def _env_method(self, name: str, indices: list[int], args: Any, kwargs: Any) -> list[Any]: ...

    def _has_attr(self, name: str) -> bool:
        return super().has_attr(name)

    @property
    def action_masks(self) -> Callable[[], np.ndarray]:
        """`action_masks()` gives bool `(n_envs, n)`, for the last observations. Absent without masks."""
        if self.mask_options.kind == "none":
            raise AttributeError("these envs have no action mask, and so the VecEnv has no action_masks().")
        return self._read_masks

    def has_attr(self, attr_name: str) -> bool:
        return self.mask_options.kind != "none" if attr_name == MASK_METHOD else self._has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        wanted = resolve_indices(indices, self.num_envs)
        if attr_name != MASK_METHOD:
            return self._get_attr(attr_name, wanted)
        read = self.action_masks
        return [lambda i=index: read()[i] for index in wanted]

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list:
        if method_name == MASK_METHOD and not args and not kwargs:
            masks = self.action_masks()
            return list(masks if indices is None else masks[resolve_indices(indices, self.num_envs)])
        return self._env_method(method_name, resolve_indices(indices, self.num_envs), args, kwargs)

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            warnings.warn(f"Images need render_mode='rgb_array', not {self.render_mode!r}.", stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")


class MaskedVecEnv(HoldsMasks):
    """What the two backends share: everything but the place where the envs run.

    A mask in `info` shows only after a reset, so the source is settled by the first `reset()`. Asking for
    masks before that costs one extra reset.
    """

    def __init__(self, runner: Runner, masks: MaskOptions) -> None:
        self.closed = False
        self._runner = runner
        self._masks = masks
        self._settled = masks.kind == "none"
        self._masks_stale = False
        self._loose: list[Any] = []
        try:
            found = runner.build()
            _check_alike(found)
            self._buffers = runner.allocate(len(found), found[0])
            self._loose = [None] * len(found)
            super().__init__(len(found), *found[0])
        except BaseException:
            self.close()
            raise

    def reset(self) -> VecEnvObs:
        self._reset()
        self._reset_seeds()
        self._reset_options()
        return self._buffers.read_observations(self._loose)

    def _reset(self) -> None:
        arguments = {
            index: {"seed": seed, "options": options} if options else {"seed": seed}
            for index, (seed, options) in enumerate(zip(self._seeds, self._options, strict=True))
        }
        self._file_notes(self._call("reset", arguments, None if self._settled else self._masks))
        self._masks_stale = False
        if self._settled:
            return
        finding = agree([finding for group in self._call("survey", self._masks) for finding in group])
        masks = replace(self._masks, source=finding.label) if self._masks.kind == "auto" else self._masks
        if len(finding.formats) > 1:
            masks = replace(masks, format=self._call("probe_format", masks, self._seeds[0])[0])
            self._file_notes(self._call("reset", arguments, masks))
        elif finding.formats:
            masks = replace(masks, format=next(iter(finding.formats)))
        self._call("use_masks", masks)
        self._masks, self._settled = masks, True

    def step_async(self, actions: np.ndarray) -> None:
        if len(actions) != self.num_envs or self.closed:
            self._refuse_if_closed()
            raise ValueError(f"step() got {len(actions)} actions for {self.num_envs} envs.")
        self._runner.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        # Made while the workers are busy.
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": False} for _ in range(self.num_envs)]
        self._file_notes(self._runner.step_wait(), infos)
        self._masks_stale = False
        buffers = self._buffers
        return buffers.read_observations(self._loose), buffers.rewards.copy(), buffers.dones.copy(), infos

    def _file_notes(self, groups: Sequence[list[Note] | None], infos: Any = None) -> None:
        for notes in groups:
            if notes:
                for index, info, reset_info, loose in notes:
                    if info:
                        infos[index] = info
                    if reset_info is not None:
                        self.reset_infos[index] = reset_info
                    self._loose[index] = loose

    def end_episodes(self, infos: dict[int, dict[str, Any]]) -> VecEnvObs:
        """Terminate the live episodes of the envs in `infos`, and return the observations of all envs.

        Each info is replaced by one that also has the episode's statistics.
        """
        self._file_notes(self._call("end_episodes", infos), infos)
        return self._buffers.read_observations(self._loose)

    @property
    def mask_options(self) -> MaskOptions:
        if not self._settled:
            self._reset()
        return self._masks

    def _read_masks(self) -> np.ndarray:
        if self._masks_stale or self.closed:
            self._call("refresh_masks")
            self._masks_stale = False
        return self._buffers.masks.copy()

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set the attribute on the layer that has it, or on the outermost wrapper if none has."""
        self._access(indices, "set_attr", attr_name, value)
        self._distrust_masks()

    def _has_attr(self, name: str) -> bool:
        return all(self._access(None, "has_attr", name))

    def _get_attr(self, name: str, indices: list[int]) -> list[Any]:
        return self._access(indices, "get_attr", name)

    def _env_method(self, name: str, indices: list[int], args: Any, kwargs: Any) -> list[Any]:
        results = self._access(indices, "env_method", name, args, kwargs)
        if name != "render":
            self._distrust_masks()
        return results

    def _distrust_masks(self) -> None:
        """A call from outside may have changed what is legal."""
        self._masks_stale = self._settled and self._masks.kind in ("env", "fn")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._access(indices, "env_is_wrapped", class_path(wrapper_class))

    def _access(self, indices: VecEnvIndices, operation: str, name: str, *args: Any) -> list[Any]:
        wanted = resolve_indices(indices, self.num_envs)
        answers: dict[int, list[Any]] = {index: [] for index in wanted}
        for group in self._call("access", wanted, operation, name, *args):
            for index, answer in group:
                if answer is Missing:
                    raise AttributeError(f"env {index} has no attribute {name!r}, nor have its wrappers.")
                answers[index].append(answer)
        return [answers[index].pop(0) for index in wanted]

    def _call(self, method: str, *args: Any) -> list[Any]:
        self._refuse_if_closed()
        return self._runner.call(method, *args)

    def _refuse_if_closed(self) -> None:
        if self.closed:
            raise WorkerError("this VecEnv has been closed.")

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.__dict__.pop("_buffers", None)
            self._runner.close()


def backend_masks(source: Any, mask_format: str, on_empty: str) -> MaskOptions:
    masks = MaskOptions(source, mask_format, on_empty)
    if masks.kind == "batch":
        fix = "Wrap the VecEnv instead: VecActionMasker(venv, mask_fn)."
        raise ConfigError(Problem("action_mask", f"{masks.label} is a function of the whole batch.", fix))
    return masks


def _check_alike(found: list[Spaces]) -> None:
    """Bounds may differ from env to env. What goes into one array may not."""

    def form(spaces: Spaces) -> Any:
        observation, action = spaces
        shapes = [part.shape for part in observation_parts(observation).values()]
        return shapes, type(action), action.shape

    for index, spaces in enumerate(found):
        if form(spaces) != form(found[0]):
            what = f"its spaces are {spaces}, but those of env 0 are {found[0]}."
            raise ConfigError(Problem(f"env {index}", what, "All the envs of a VecEnv need the same shapes."))
