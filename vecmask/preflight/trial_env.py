"""The probe's side in its worker: make the env, play it briefly, and note what it does."""

import copy
import random
import statistics
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import gymnasium as gym
import numpy as np

from vecmask.config.plan import EnvSource
from vecmask.config.references import load_refs
from vecmask.config.run_config import RunConfig
from vecmask.envs.pettingzoo.aec import AECToGym
from vecmask.envs.recipe import EnvRecipe, OtherKind
from vecmask.errors import ConfigError, Problem, one_line
from vecmask.masks.discovery import SurveyFailed
from vecmask.masks.reader import mask_error
from vecmask.masks.sources import layers, owner_of
from vecmask.preflight import env_api
from vecmask.preflight.facts import EnvFacts
from vecmask.preflight.trial_masks import TrialMasks

MAX_STEPS = 200
PLAY_SECONDS = 0.4
_REPLAY_STEPS = 6
_REPLAYS = 3
_SEED = 1
"""Not 0, which some envs take for no seed."""
_WAIT_SECONDS = 300e-6
"""A step that waits less than this gains less from a process of its own than the process costs."""


class _Recorder:
    """Stands in for the innermost env's `reset` or `step`, and keeps the first calls and the last result."""

    def __init__(self, env: gym.Env, method: str, log: "_Log") -> None:
        self.original, self.method, self.log = getattr(env, method), method, log

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.original(*args, **kwargs)
        self.log.last = self.method, result
        if self.method == "step" and self.log.resets == 1 and len(self.log.actions) < _REPLAY_STEPS and args:
            self.log.actions.append(copy.deepcopy(args[0]))
        self.log.resets += self.method == "reset"
        return result

    def __reduce__(self) -> Any:
        """An env that copies itself, to look ahead, must get a method of the copy."""
        return _method_of, (self.original.__self__, self.method)


def _method_of(env: gym.Env, method: str) -> Any:
    return getattr(type(env), method).__get__(env)


class _Log:
    def __init__(self) -> None:
        self.last: tuple[str, Any] | None = None
        self.actions: list[Any] = []
        self.resets = 0


class TrialEnv:
    def __init__(self, config: RunConfig, source: EnvSource, evaluating: bool) -> None:
        self._config = config
        self._recipe = EnvRecipe.of(config, source, evaluating)
        self._evaluating = evaluating
        self._envs: list[gym.Env] = []
        self._log = _Log()
        self._steps = 0
        self._reference: list[Any] | None = None

    def begin(self) -> EnvFacts:
        # Training will give the env's warnings. Here they would only come twice.
        warnings.simplefilter("ignore")
        try:
            env = self._env = self._make()
        except OtherKind as found:
            return EnvFacts(gym.Space(), gym.Space(), other_kind=found.kind)
        facts = self._facts = EnvFacts(env.observation_space, env.action_space)
        seat = env.unwrapped if isinstance(env.unwrapped, AECToGym) else None
        facts.agents = seat.roster.arguments if seat else None
        facts.has_compute_reward = owner_of(env, "compute_reward") is not None
        limits = [getattr(layer, "_max_episode_steps", None) for layer in layers(env)]
        facts.episode_steps = min(filter(None, limits), default=None)
        for method in ("reset", "step"):
            setattr(env.unwrapped, method, _Recorder(env.unwrapped, method, self._log))
        # A seat reads the game's masks itself, and passes them on as `action_masks()`.
        config = self._config.without("action_mask", "action_mask_format") if seat else self._config
        self._masks = TrialMasks(env, config, facts)
        with self._noting_faults():
            self._reset(seed=_SEED)
            facts.observation = copy.deepcopy(self._obs)
            self._masks.survey(self._obs, self._info)
            if seat:
                facts.mask = "none" if self._config.get("action_mask") == "none" else seat.mask_label
        return facts

    def _make(self) -> gym.Env:
        config, recipe = self._config, self._recipe
        kwargs_from = "--eval-env-kwargs" if self._evaluating else config.where("env_kwargs")
        where, doing = config.where("env_wrapper"), "env_wrapper cannot be imported"
        try:
            load_refs([wrapper.target for wrapper in recipe.wrappers])
            where, doing = kwargs_from if recipe.kwargs else "--env", f"{config.env} cannot be made"
            self._envs.append(env := recipe.make_bare())
            where, doing = config.where("env_wrapper"), "env_wrapper cannot be applied"
            self._envs[-1] = env = recipe.wrap(env)
            where, doing = "--env", f"{config.env} lacks a space"
            env.action_space.seed(_SEED)
            env.observation_space.shape  # noqa: B018
        except (ConfigError, OtherKind):
            raise
        except (Exception, SystemExit) as error:
            raise ConfigError(
                Problem(where, f"{doing}: {placed(error)}", "Fix the setting, or the code.")
            ) from None
        return env

    def play(self) -> EnvFacts:
        facts, longest, length = self._facts, 0, 0
        timings: list[tuple[float, float]] = []
        deadline = time.monotonic() + PLAY_SECONDS
        with self._noting_faults():
            if used := self._masks.settle_format(_SEED):
                self._steps += used
                self._reset(seed=_SEED)
            while self._steps < MAX_STEPS - _REPLAYS * _REPLAY_STEPS and time.monotonic() < deadline:
                action = self._masks.pick_action(self._obs, self._info, self._steps, length)
                if action is None and (not length or not self._masks.is_usable):
                    break
                length += 1
                if action is None or self._step(action, timings):
                    longest, length = max(longest, length), 0
                    self._reset()
            facts.episode_steps = facts.episode_steps or (max(longest, length) if longest else None)
        if timings and not facts.problems:
            facts.waits = why_it_waits(timings)
            self._check_seeding(statistics.median(wall for wall, _ in timings))
        return facts

    def _reset(self, **kwargs: Any) -> None:
        self._doing, self._log.last = "reset()", None
        self._take("reset", self._env.reset(**kwargs))

    def _step(self, action: Any, timings: list[tuple[float, float]]) -> bool:
        self._doing, self._log.last = f"step({action})", None
        self._steps += 1
        wall, cpu = time.perf_counter(), time.process_time()
        result = self._env.step(action)
        timings.append((time.perf_counter() - wall, time.process_time() - cpu))
        self._take("step", result)
        if result[3] and not result[2]:
            self._masks.note_truncation(self._obs, self._info)
        return bool(result[2] or result[3])

    def _take(self, method: str, result: Any) -> None:
        env_api.check_form(method, result)
        self._obs, self._info = result[0], result[-1]
        env_api.check_observation(method, self._obs, self._env.observation_space)
        self._doing, self._log.last = "its mask", None
        if outside := env_api.out_of_bounds(self._obs, self._env.observation_space):
            self._warn_once(outside, "Widen observation_space, or clip the observation.")

    def _warn_once(self, what: str, fix: str) -> None:
        if all(warning.fix != fix for warning in self._facts.warnings):
            self._facts.warnings.append(Problem("--env", what, fix))

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            try:
                yield
            except (Exception, SystemExit):
                # Gymnasium's wrappers choke on a wrong tuple in words of their own. Look at the tuple itself.
                if self._log.last is not None:
                    env_api.check_form(*self._log.last)
                raise
        except SurveyFailed as fault:
            self._facts.problems.append(
                Problem("--env", str(mask_error(fault, fault.label, 0, self._steps, self._steps)))
            )
        except env_api.BrokenApi as broken:
            when = f"at step {self._steps}, " * bool(self._steps)
            self._facts.problems.append(Problem("--env", f"{when}{broken.what}", broken.fix))
        except (Exception, SystemExit) as error:
            fix, keywords = "Fix the env.", self._recipe.monitor_kwargs.get("info_keywords", ())
            if isinstance(error, TypeError | AssertionError | gym.error.Error) and "seed" in str(error):
                fix = "Define it as reset(self, *, seed=None, options=None), returning (observation, info)."
            elif isinstance(error, KeyError) and any(key in keywords for key in error.args):
                fix = "Put that key in the episode's last info, or take it out of monitor_kwargs."
            what = f"after {self._steps} steps, {self._doing} raised {placed(error)}"
            self._facts.problems.append(Problem("--env", what, fix))

    def _check_seeding(self, step_seconds: float) -> None:
        if step_seconds * _REPLAY_STEPS * _REPLAYS > PLAY_SECONDS:
            self._log.actions.clear()
        with suppress(Exception):  # Actions that were legal once may not be so again. That shows nothing.
            first = list(self._replay())
            if all(map(env_api.same, first, self._replay())):
                self._reference = first
            else:
                self._warn_once(
                    f"{self._config.env} ignores its seed: two resets with one seed went different ways.",
                    "Call super().reset(seed=seed), and draw from self.np_random.",
                )

    def _replay(self) -> Iterator[Any]:
        """Below the wrappers, some of which keep a reset from reaching the env."""
        env = self._env.unwrapped
        yield copy.deepcopy(env.reset(seed=_SEED)[0])
        for action in self._log.actions:
            obs, _, terminated, truncated, _ = env.step(action)
            yield copy.deepcopy(obs)
            if terminated or truncated:
                return

    def try_a_second(self) -> str:
        """Why the env cannot share a process with another of its kind. Nothing if it can."""
        replay, reference = self._replay(), self._reference or []
        half = (len(reference) + 1) // 2
        try:
            seen = [next(replay) for _ in range(half)]
            generators = random.getstate(), np.random.get_state()
            self._envs.append(second := self._recipe.make_bare())
            second.reset(seed=_SEED + 1)
            # Sharing the global generators is no harm to speak of.
            random.setstate(generators[0])
            np.random.set_state(generators[1])
            seen += replay if reference else []
        except (Exception, SystemExit) as error:
            return f"a second instance in one process raises {one_line(error)}"
        return (
            ""
            if all(map(env_api.same, reference, seen))
            else "two instances in one process share their state"
        )

    def close(self) -> None:
        for env in reversed(self._envs):
            with suppress(Exception):
                env.close()


def why_it_waits(timings: list[tuple[float, float]]) -> str:
    """From each step's wall and CPU seconds. Nothing, if it computes more than it waits."""
    wall, cpu = (statistics.median(column) for column in zip(*timings or [(0, 0)], strict=True))
    waits = wall - cpu > max(cpu, _WAIT_SECONDS)
    return f"a step waits {(wall - cpu) * 1e3:.1f} ms and computes {cpu * 1e3:.1f} ms" * waits


def cannot_be_made(config: RunConfig, error: BaseException) -> ConfigError:
    keys = [key for key in ("env_kwargs", "env_wrapper") if key in config.settings]
    what = f"{config.env} cannot be made: {placed(error)}"
    return ConfigError(
        Problem(config.where(*keys) if keys else "--env", what, "Fix the setting, or the code.")
    )


def placed(error: BaseException) -> str:
    """An exception on one line, with the innermost place that is not in the machinery around the env."""
    ours = (
        "/vecmask/preflight/",
        "/vecmask/envs/",
        "/vecmask/config/",
        "/gymnasium/envs/registration",
        "<frozen",
    )
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(part in frame.filename.replace("\\", "/") for part in (*ours, "/pkgutil", "/importlib/"))
    ]
    place = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{one_line(error).partition(' was raised from the environment creator')[0].rstrip('.')}{place}."
