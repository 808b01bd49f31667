"""The one adapter from a `Backend` to SB3's `VecEnv` and its infos, and its public class for each backend."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self, cast

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from vecmask.backends.contract import Backend, EnvFns, Info, StepBatch
from vecmask.backends.cores import default_workers
from vecmask.backends.envpool import EnvPoolBackend
from vecmask.backends.in_process import GroupedBackend, InProcessBackend
from vecmask.backends.rollouts import Rollout, at_step
from vecmask.backends.shared_memory import SharedMemoryBackend
from vecmask.envs import wrappers
from vecmask.envs.infos import FINAL_MASK, FINAL_OBS, NO_TRANSITION, TRUNCATED, set_aside
from vecmask.envs.monitor import SB3_MONITOR, EpisodeMonitor, FollowedLines, is_monitored
from vecmask.envs.wrappers import class_path
from vecmask.errors import ConfigError, MaskError, Problem, WorkerError, counted
from vecmask.masks.forms import Masks, are_dependent
from vecmask.masks.options import MaskOptions
from vecmask.nested import Obs, take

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


def _wrong_count(actions: np.ndarray, n_envs: int) -> ValueError:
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
            raise _wrong_count(actions, self.num_envs)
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


class MaskedSubprocVecEnv(GroupedVecEnv):
    """A drop-in for SB3's `SubprocVecEnv` that steps through shared memory and carries action masks.

    :param env_fns: functions that each make one env. They are called in the workers.
    :param start_method: "forkserver" (the default where it exists), "spawn" or "fork"
    :param n_workers: how many processes share the envs. The default follows the usable cores. An env that
        waits more than it computes, or that allows one instance in a process, wants `len(env_fns)`.
    :param action_mask: "auto", "none", "env:NAME", "info:KEY", "obs:KEY", "next:NAME", "fn:pkg.mod.name", or
        a function of one env
    :param action_mask_format: "auto", "flags", "indices", "table" or "combinations"
    :param on_empty_mask: "error", "allow_all" or "end_episode"
    :param step_timeout: the seconds after which a call into one env that has not come back is a `WorkerError`
    :param max_restarts: how often a worker that fails is rebuilt. Its episodes then end as truncated, in rows
        with `info["no_transition"]`, which vecmask's learners leave out and SB3's do not. `restarts` lists
        the failures.

    Example::

        venv = vecmask.MaskedSubprocVecEnv([lambda: gym.make("Taxi-v4")] * 4, n_workers=2)
        obs = venv.reset()
        obs, rewards, dones, infos = venv.step(venv.action_masks().argmax(axis=1))
        venv.close()
    """

    _backend: SharedMemoryBackend

    def __init__(
        self,
        env_fns: EnvFns,
        start_method: str | None = None,
        *,
        n_workers: int | None = None,
        action_mask: str | Callable[[gym.Env], Any] = "auto",
        action_mask_format: str = "auto",
        on_empty_mask: str = "error",
        step_timeout: float | None = None,
        max_restarts: int = 0,
    ) -> None:
        masks = _masks_of_single_envs(action_mask, action_mask_format, on_empty_mask)
        env_fns = _checked_env_fns(env_fns)
        for name, value in (("n_workers", n_workers), ("step_timeout", step_timeout)):
            if value is not None and not value > 0:
                what = f"{value!r} is not above 0."
                raise ConfigError(Problem(name, what, "Raise it, or pass None.", code="invalid-value"))
        n_workers = n_workers or default_workers(len(env_fns))
        super().__init__(
            SharedMemoryBackend(env_fns, masks, n_workers, start_method, step_timeout, max_restarts)
        )

    @property
    def n_workers(self) -> int:
        return len(self._backend.shares)

    @property
    def processes(self) -> list[BaseProcess]:
        return self._backend.pool.processes


class MaskedDummyVecEnv(GroupedVecEnv):
    """`MaskedSubprocVecEnv` in one process, and a drop-in for SB3's `DummyVecEnv`. `envs` has the envs.

    :param env_fns: functions that each make one env
    :param action_mask: where the mask comes from, as for `MaskedSubprocVecEnv`
    :param action_mask_format: "auto", "flags", "indices", "table" or "combinations"
    :param on_empty_mask: "error", "allow_all" or "end_episode"

    Example::

        venv = vecmask.MaskedDummyVecEnv([lambda: gym.make("Taxi-v4")] * 4)
        print(venv.mask_options.label, venv.action_masks().shape)
    """

    _backend: InProcessBackend

    def __init__(
        self,
        env_fns: EnvFns,
        *,
        action_mask: str | Callable[[gym.Env], Any] = "auto",
        action_mask_format: str = "auto",
        on_empty_mask: str = "error",
    ) -> None:
        masks = _masks_of_single_envs(action_mask, action_mask_format, on_empty_mask)
        super().__init__(InProcessBackend(_checked_env_fns(env_fns), masks))
        self.metadata = self.envs[0].metadata

    @cached_property
    def envs(self) -> list[gym.Env]:
        return list(self._backend.group.envs.values())


def vec_env_of(env: Any, masks: MaskOptions | None = None) -> VecEnv:
    """Return a VecEnv as it is, and a user's single env as a batch of one."""
    if isinstance(env, VecEnv):
        return env
    if isinstance(env, gym.Env) and not is_monitored(env):
        env = EpisodeMonitor(env)  # It adds the rewards up in float64.
    masks = masks or MaskOptions()
    return MaskedDummyVecEnv(  # It converts one of the old gym's too.
        [lambda: env], action_mask=masks.source, action_mask_format=masks.format, on_empty_mask=masks.on_empty
    )


def _masks_of_single_envs(source: str | Callable[[gym.Env], Any], format: str, on_empty: str) -> MaskOptions:
    masks = MaskOptions(source, format, on_empty)
    if masks.origin == "batch":
        what = f"{masks.label} is a function of the whole batch."
        fix = "Wrap the VecEnv instead: VecActionMasker(venv, mask_fn)."
        raise ConfigError(Problem("action_mask", what, fix, code="mask-conflict"))
    return masks


def _checked_env_fns(env_fns: EnvFns) -> EnvFns:
    env_fns = list(env_fns)
    if not env_fns or not all(map(callable, env_fns)):
        what = "must be one or more functions that each make an env."
        fix = "For example: [lambda: gym.make(env_id)] * 4."
        raise ConfigError(Problem("env_fns", what, fix, code="invalid-value"))
    return env_fns


class EnvPoolVecEnv(BackendVecEnv):
    """EnvPool as an SB3 `VecEnv`: a finished env is reset in the same step, and no action is dropped.

    Atari has the zoo's preprocessing, unless `episodic_life=False` or `reward_clip=False` is given.

    :param env_id: one of `envpool.list_all_envs()`
    :param n_envs: how many envs the pool has
    :param seed: env i gets `seed + i`
    :param autoreset: without it a finished env stays finished until `reset_subset`. `step` skips it, and its
        row has `info["no_transition"]`.
    :param action_mask: "auto", "none", "obs:KEY" or "info:KEY"
    :param action_mask_format: "auto", "flags", "indices", "table" or "combinations"
    :param on_empty_mask: "error", "allow_all" or "end_episode"
    :param monitor_dir: a folder for `monitor.csv` files
    :param envpool_kwargs: the task's own arguments

    Example::

        venv = vecmask.EnvPoolVecEnv("Knapsack-v1", n_envs=8, seed=0)
        obs = venv.reset()
        obs, rewards, dones, infos = venv.step(venv.action_masks().argmax(axis=1))
    """

    _backend: EnvPoolBackend

    def __init__(
        self,
        env_id: str,
        n_envs: int,
        seed: int | None = 0,
        *,
        autoreset: bool = True,
        action_mask: str = "auto",
        action_mask_format: str = "auto",
        on_empty_mask: str = "error",
        monitor_dir: str | Path | None = None,
        **envpool_kwargs: Any,
    ) -> None:
        masks = MaskOptions(action_mask, action_mask_format, on_empty_mask)
        if n_envs < 1:
            what = f"{n_envs} is not above 0."
            raise ConfigError(Problem("n_envs", what, "Raise it.", code="invalid-value"))
        options: Info = {"autoreset": autoreset, "monitor_dir": Path(monitor_dir) if monitor_dir else None}
        super().__init__(EnvPoolBackend(env_id, n_envs, seed, envpool_kwargs, masks, **options))
        # So that the first episodes are the seed's first, even if asking for masks has cost a reset.
        self.seed(self._backend.seeds[0])

    def step_subset(self, actions: np.ndarray, env_ids: Sequence[int] | np.ndarray) -> VecEnvStepReturn:
        """Like `step`, for these envs alone, with the rows in their order."""
        ids = self._checked(env_ids)
        if len(actions) != len(ids):
            raise _wrong_count(actions, len(ids))
        self.backend.send(actions, ids)
        obs, rewards, dones, infos = self.step_wait()
        return take(obs, ids), rewards[ids], dones[ids], [infos[index] for index in ids]

    def reset_subset(self, env_ids: Sequence[int] | np.ndarray) -> VecEnvObs:
        """Start the next episode in these envs alone, and return their observations."""
        ids = self._checked(env_ids)
        if self._backend.obs is None:
            return take(self.reset(), ids)
        return take(self._keep(self.backend.reset(env_ids=ids)).obs, ids)

    def _checked(self, env_ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the ids as an array. EnvPool itself would crash or hang on a wrong one."""
        ids = np.ravel(env_ids)
        is_whole = ids.dtype.kind in "iu" or not len(ids)
        if not is_whole or len(set(ids.tolist()) & set(range(self.num_envs))) < len(ids):
            raise ValueError(f"env_ids must be different whole numbers from 0 to {self.num_envs - 1}: {ids}.")
        return ids.astype(int)

    def getattr_depth_check(self, name: str, already_found: bool) -> str | None:
        # Only a wrapper asks this, when it is about to hand the call down.
        if name in ("step_subset", "reset_subset"):
            raise AttributeError(f"{name} would bypass the wrappers above EnvPoolVecEnv. Use step().")
        return super().getattr_depth_check(name, already_found)


def as_vec_env(backend: Backend) -> BackendVecEnv:
    """Return the backend under its public class if it has one: callbacks reach for `envs` and `processes`."""
    if isinstance(backend, InProcessBackend):
        return MaskedDummyVecEnv.over(backend)
    if isinstance(backend, SharedMemoryBackend):
        return MaskedSubprocVecEnv.over(backend)
    return BackendVecEnv(backend)


def monitor_lines(venv: VecEnv | None, file: Path) -> int:
    """Count the lines that lockstep would have written to this monitor file by now."""
    if venv is not None and isinstance(venv.unwrapped, BackendVecEnv):
        return venv.unwrapped.monitor_lines(file)
    return file.read_bytes().count(b"\n")
