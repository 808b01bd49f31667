"""Let the workers act by themselves, while the trainer follows them through its stack of wrappers.

A worker applies the stack's `Pipeline` to pick its actions. Its steps arrive as arrays, and each wrapper
takes them in at once. The stack so comes to the very state that it would in lockstep, a little later.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

from vecmask.backends.contract import Info, RolloutActor
from vecmask.backends.rollouts import ActFn, PolicyActor, Rollout
from vecmask.envs.pipeline import ChannelsFirst, ClipActions, Frames, Normalize, Pipeline, Stage
from vecmask.nested import Obs, parts
from vecmask.vec.adapter import BackendVecEnv, VecRollout
from vecmask.vec.normalizers import LeanVecNormalize, VecNormalizeValidRows, normalizers_in, take_in_rollout
from vecmask.vec.vec_wrappers import (
    VecFiniteCheck,
    VecPipeline,
    VecTally,
    apply_to_rollout,
    stackings_by_key,
    stage_of_stacking,
)

UNTIL_CLOSED = 2**62
"""As the steps to take, it has workers go on until their envs have played all that is queued for them."""

_STEPPING = ("step", "step_async", "step_wait", "action_masks", "env_method")


def needs_each_step(venv: VecEnv) -> Iterator[str]:
    """Yield each reason why the envs cannot run ahead of this stack."""
    bottom = venv.unwrapped
    if not (isinstance(bottom, BackendVecEnv) and bottom.backend.has_workers):
        yield "the envs are not in vecmask's workers"
    elif bottom.backend.next_masks():
        yield "the mask is asked for by dimension"
    elif any(getattr(type(bottom), name) is not getattr(BackendVecEnv, name) for name in _STEPPING):
        yield f"{type(bottom).__name__} has a step of its own"
    for layer in (bottom, *_wrappers(venv)):
        is_known = layer is bottom or type(layer) in _LAYERS
        is_patched = any(name in vars(layer) for name in _STEPPING)
        if is_patched or not is_known:
            yield f"{type(layer).__name__} may change each step"


def has_running_statistics(venv: VecEnv) -> bool:
    return any(normalizer.norm_obs and normalizer.training for normalizer in normalizers_in(venv))


def actor_under(venv: VecEnv, policy: ActFn, obs: Obs, seed: int, uses_masks: bool) -> PolicyActor:
    """Return `policy` as it would act on top of `venv`, whose newest observations are `obs`."""
    frames = tuple(stack for layer in _layers(venv) for stack in layer.frames)
    return PolicyActor(policy, pipeline_of(venv), frames, obs, venv.num_envs, seed, uses_masks)


def pipeline_of(venv: VecEnv) -> Pipeline:
    """Return what a stack does to observations and actions, less what any wrapper of the user's does."""
    known = [wrapper for wrapper in _wrappers(venv) if type(wrapper) in _LAYERS]
    stages = tuple(stage for wrapper in known for stage in _LAYERS[type(wrapper)](wrapper).stages)
    if isinstance(venv.action_space, spaces.Box):
        stages += (ClipActions(venv.action_space.low, venv.action_space.high),)
    return Pipeline(stages)


def unknown_wrappers(venv: VecEnv) -> list[str]:
    """Return the names of the stack's wrappers for which no `Pipeline` can stand in."""
    return [type(wrapper).__name__ for wrapper in _wrappers(venv) if type(wrapper) not in _LAYERS]


@contextmanager
def following(
    venv: VecEnv, actor: RolloutActor, n_steps: int, keeps_infos: bool = False
) -> Iterator["Follower"]:
    """Have the workers take `n_steps` with the actor. If the block takes fewer, the envs need a reset.

    :param keeps_infos: without it, infos may be empty but at an episode's end
    """
    bottom = venv.unwrapped
    assert isinstance(bottom, BackendVecEnv)
    rollouts = bottom.backend.rollouts(actor, n_steps, keeps_infos)
    follower = Follower(venv, bottom, rollouts)
    bottom.let_run_ahead()
    try:
        with closing(rollouts):
            yield follower
    finally:
        bottom.stop_following(has_caught_up=follower.steps_taken == n_steps)


class Follower:
    """Gives the workers' steps as they come out of the top of a stack, as many at a time as are asked for."""

    def __init__(self, venv: VecEnv, bottom: BackendVecEnv, rollouts: Iterator[Rollout]) -> None:
        self.steps_taken = 0
        self._bottom = bottom
        self._rollouts = rollouts
        self._layers = _layers(venv)
        self._tallies = [layer for layer in _wrappers(venv) if isinstance(layer, VecTally)]
        self._checks = [layer for layer in _wrappers(venv) if isinstance(layer, VecFiniteCheck)]
        self._position = self._end = 0

    def take(self, most: int) -> VecRollout:
        """Return the steps that have arrived, up to `most`. It waits only if there are none."""
        if self._position == self._end:
            self._receive()
        start = self._position
        # A step with a NaN comes alone, so that it raises when all those before it have been taken.
        stop = min(start + most, max(self._n_finite, start + 1))
        self._position = stop
        self.steps_taken += stop - start
        self._bottom.reach(self._raw, range(start, stop))
        rollout = self._arrived[start:stop]
        for layer in self._layers:
            layer.follow(rollout)
        return rollout

    def step(self) -> tuple[np.ndarray, Obs, np.ndarray, np.ndarray, list[Info]]:
        """Return the actions of the next step, and what `VecEnv.step` would have given for them."""
        rollout = self.take(1)
        return rollout.actions[0], *rollout.first_step()

    def hand_over(self) -> np.ndarray:
        """Return the actions of the next step, and leave its result for the next `step` of a bare VecEnv.

        It is the only way through a user's own wrapper, which can take a step in no other form.
        """
        rollout = self.take(1)
        self._bottom.hand_over(rollout.first_step())
        return rollout.actions[0]

    def _receive(self) -> None:
        began = time.perf_counter()
        self._raw = next(self._rollouts)
        for tally in self._tallies:
            tally.add_seconds(time.perf_counter() - began)
        self._arrived = VecRollout.of(self._raw)
        self._position = 0
        self._end = len(self._arrived)
        self._n_finite = min((check.finite_steps(self._arrived) for check in self._checks), default=self._end)


# The wrappers that the envs can run ahead of


class _Layer(NamedTuple):
    """What stands for a wrapper while the workers run ahead.

    :param follow: does to a rollout, and to the wrapper's state, what its `step` would have done
    :param stages: what a worker does to observations and actions in its place
    :param frames: what those stages remember now
    """

    follow: Callable[[VecRollout], object]
    stages: tuple[Stage, ...] = ()
    frames: Frames = ()


def _normalizer_layer(normalizer: VecNormalize) -> _Layer:
    """The buffer must hold what the workers acted on. So observations get the statistics of the start."""
    if not normalizer.norm_obs:
        return _Layer(partial(take_in_rollout, normalizer))
    frozen = Pipeline((Normalize.of(normalizer),))

    def follow(rollout: VecRollout) -> None:
        take_in_rollout(normalizer, rollout)
        apply_to_rollout(frozen, (), rollout)

    return _Layer(follow, frozen.stages)


def _frame_stack_layer(wrapper: VecFrameStack) -> _Layer:
    stackings = stackings_by_key(wrapper.stacked_obs)
    pipeline = Pipeline((stage_of_stacking(wrapper.stacked_obs),))

    def frames() -> Frames:
        by_key = {key: stacking.stacked_obs for key, stacking in stackings.items()}
        return (by_key.get(None, by_key),)

    def follow(rollout: VecRollout) -> None:
        (newest,) = apply_to_rollout(pipeline, frames(), rollout)
        for key, stacked in parts(newest).items():
            stackings[key].stacked_obs = stacked

    return _Layer(follow, pipeline.stages, frames())


def _transposing_layer(wrapper: VecTransposeImage) -> _Layer:
    below = parts(wrapper.venv.observation_space)
    keys = [] if wrapper.skip else vars(wrapper).get("image_space_keys", [None])
    pipeline = Pipeline((ChannelsFirst({key: below[key].shape for key in keys}),))
    return _Layer(partial(apply_to_rollout, pipeline, ()), pipeline.stages)


def _monitor_episodes(monitor: VecMonitor, rollout: VecRollout) -> None:
    for rewards, dones, infos in zip(rollout.rewards, rollout.dones, rollout.infos, strict=True):
        monitor.episode_returns += rewards
        monitor.episode_lengths += 1
        for slot, info in infos.items():
            if not dones[slot]:
                continue
            episode = {
                "r": monitor.episode_returns[slot],
                "l": monitor.episode_lengths[slot],
                "t": round(time.time() - monitor.t_start, 6),
            }
            info["episode"] = episode | {key: info[key] for key in monitor.info_keywords}
            monitor.episode_count += 1
            monitor.episode_returns[slot] = monitor.episode_lengths[slot] = 0
            if monitor.results_writer:
                monitor.results_writer.write_row(info["episode"])


_LAYERS: dict[type, Callable[[Any], _Layer]] = {
    VecPipeline: lambda wrapper: _Layer(wrapper.follow, wrapper.pipeline.stages, wrapper.frames),
    VecTally: lambda wrapper: _Layer(wrapper.follow),
    VecFiniteCheck: lambda wrapper: _Layer(wrapper.follow),
    VecNormalize: _normalizer_layer,
    LeanVecNormalize: _normalizer_layer,
    VecNormalizeValidRows: _normalizer_layer,
    VecFrameStack: _frame_stack_layer,
    VecTransposeImage: _transposing_layer,
    VecMonitor: lambda wrapper: _Layer(partial(_monitor_episodes, wrapper)),
}
"""By exact class, since a subclass may do anything."""


def _layers(venv: VecEnv) -> list[_Layer]:
    return [_LAYERS[type(wrapper)](wrapper) for wrapper in _wrappers(venv)]


def _wrappers(venv: VecEnv) -> list[VecEnvWrapper]:
    """Return the stack's wrappers from the bottom up."""
    wrappers = []
    while isinstance(venv, VecEnvWrapper):
        wrappers.append(venv)
        venv = venv.venv
    return wrappers[::-1]
