"""Let the workers act by themselves, while the trainer follows through the same stack of wrappers.

The wrappers and the callbacks so see the very steps that they would in lockstep, a little later.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize

from vecmask.backends.collecting import ActFn, PolicyActor
from vecmask.backends.contract import RolloutActor
from vecmask.envs import preprocessing
from vecmask.envs.preprocessing import Stage
from vecmask.nested import Obs, map_leaves, parts
from vecmask.vec.adapter import BackendVecEnv
from vecmask.vec.finite import VecFiniteCheck
from vecmask.vec.keys import VecMapObservation
from vecmask.vec.metrics import VecMetrics
from vecmask.vec.normalize import LeanVecNormalize, VecNormalizeValidRows, normalizers_in
from vecmask.vec.stopwatch import VecStopwatch
from vecmask.vec.successes import VecSuccesses

_ONLY_WATCH = (VecFiniteCheck, VecMetrics, VecStopwatch, VecSuccesses, sb3.VecMonitor)
_STEPPING = ("step", "step_async", "step_wait", "action_masks", "env_method")


def _wrappers(venv: VecEnv) -> list[VecEnvWrapper]:
    """From the bottom up."""
    return [*_wrappers(venv.venv), venv] if isinstance(venv, VecEnvWrapper) else []


def _stages_of(wrapper: Any) -> list[Stage] | None:
    """What a worker does in the wrapper's place. None if that is not known."""
    cls = type(wrapper)
    if cls in _ONLY_WATCH:
        return []
    if cls is VecMapObservation:
        return [wrapper.stage]
    if cls in (VecNormalize, LeanVecNormalize, VecNormalizeValidRows):
        by_key = parts(wrapper.obs_rms) if wrapper.norm_obs else {}
        moments = {key: (rms.mean, np.sqrt(rms.var + wrapper.epsilon)) for key, rms in by_key.items()}
        return [preprocessing.Normalize(moments, wrapper.clip_obs)] if moments else []
    if cls is sb3.VecFrameStack:
        stacks = getattr(wrapper.stacked_obs, "sub_stacked_observations", {None: wrapper.stacked_obs})
        frames = {key: stack.stacked_obs for key, stack in stacks.items()}
        return [preprocessing.StackFrames(frames, {key: one.stack_dimension for key, one in stacks.items()})]
    if cls is sb3.VecTransposeImage:
        return (
            []
            if wrapper.skip
            else [preprocessing.ChannelsFirst(getattr(wrapper, "image_space_keys", [None]))]
        )
    return None


def needs_each_step(venv: VecEnv) -> Iterator[str]:
    """Each reason why the envs cannot run ahead of this stack."""
    bottom = venv.unwrapped
    if not (isinstance(bottom, BackendVecEnv) and bottom.backend.has_workers):
        yield "the envs are not in vecmask's workers"
    elif bottom.backend.next_masks():
        yield "the mask is asked for by dimension"
    elif any(getattr(type(bottom), name) is not getattr(BackendVecEnv, name) for name in _STEPPING):
        yield f"{type(bottom).__name__} has a step of its own"
    for layer in (bottom, *_wrappers(venv)):
        if (layer is not bottom and _stages_of(layer) is None) or not vars(layer).keys().isdisjoint(
            _STEPPING
        ):
            yield f"{type(layer).__name__} may change each step"


def has_running_statistics(venv: VecEnv) -> bool:
    return any(normalizer.norm_obs and normalizer.training for normalizer in normalizers_in(venv))


def actor_under(venv: VecEnv, policy: ActFn, obs: Obs, seed: int, uses_masks: bool) -> PolicyActor:
    """`policy` as it would act on top of `venv`, whose newest observations are `obs`."""
    stages = [stage for wrapper in _wrappers(venv) for stage in _stages_of(wrapper) or ()]
    if isinstance(box := venv.action_space, spaces.Box):
        stages.append(preprocessing.ClipActions(box.low, box.high))
    return PolicyActor(policy, stages, obs, venv.num_envs, seed, uses_masks)


@contextmanager
def running_ahead(
    venv: VecEnv, actor: RolloutActor, n_steps: int, keeps_infos: bool = False
) -> Iterator[Iterator[np.ndarray]]:
    """Gives the actions of one step after another. After each, `venv.step` returns what came of them."""
    bottom = venv.unwrapped
    assert isinstance(bottom, BackendVecEnv)
    with ExitStack() as stack:
        for normalizer in normalizers_in(venv):
            if normalizer.norm_obs and normalizer.training:
                stack.enter_context(_frozen(normalizer))
        stopwatches: Sequence[Any] = [layer for layer in _wrappers(venv) if isinstance(layer, VecStopwatch)]
        on_wait = stopwatches[0].add if stopwatches else None
        yield stack.enter_context(closing(bottom.follow(actor, n_steps, keeps_infos, on_wait)))


def monitor_lines(venv: VecEnv | None, file: Path) -> int:
    """The lines that lockstep would have written to this monitor file by now."""
    bottom = None if venv is None else venv.unwrapped
    return bottom.monitor_lines(file) if isinstance(bottom, BackendVecEnv) else file.read_bytes().count(b"\n")


class _Deferred(RunningMeanStd):
    """Statistics that stand still, while `live` takes in what they are shown. It pickles as that."""

    def __init__(self, live: RunningMeanStd) -> None:
        vars(self).update(copy.deepcopy(vars(live)), live=live)

    def update(self, arr: np.ndarray) -> None:
        vars(self)["live"].update(arr)

    def __reduce__(self) -> tuple[Any, ...]:
        return RunningMeanStd, (), vars(vars(self)["live"])


@contextmanager
def _frozen(normalizer: VecNormalize) -> Iterator[None]:
    """The buffer must hold the observations that the workers acted on."""
    live = normalizer.obs_rms
    normalizer.obs_rms = map_leaves(_Deferred, live)
    try:
        yield
    finally:
        normalizer.obs_rms = live
