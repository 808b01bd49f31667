"""The probe's checks that need a single env at hand, because a backend's buffers would hide the fault."""

import copy
import inspect
import random
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from vecmask.config.references import load_refs
from vecmask.envs.nested import Obs
from vecmask.envs.pettingzoo.parallel import ParallelToGym
from vecmask.envs.recipe import EnvRecipe, UnexpectedApi
from vecmask.envs.wrappers import is_rewired, layers, owner_of
from vecmask.errors import ConfigError, Problem, one_line
from vecmask.masks.options import MaskOptions
from vecmask.preflight import env_api

REPLAY_STEPS = 6
SEED = 1
"""Not 0, which some envs take for no seed."""

_FIX = "Fix the setting, or the code."
_PACKAGE = f"{Path(__file__).parents[1].as_posix()}/"
_MACHINERY = (_PACKAGE, "/gymnasium/envs/registration", "<frozen", "/pkgutil", "/importlib/")


@dataclass(frozen=True)
class CheckedRecipe(EnvRecipe):
    """Makes `CheckedEnv`s, which it lists in `made`, and names the setting behind a failure."""

    made: "list[CheckedEnv]" = field(default_factory=list)

    def make(self, seed: int | None = None, monitor_file: Path | None = None) -> gym.Env:
        with _blaming("env_wrapper", "env_wrapper cannot be imported"):
            load_refs([wrapper.target for wrapper in self.wrappers])
        with self.making():
            env = self.make_bare()
        with _blaming("env_wrapper", "env_wrapper cannot be applied", env):
            env = self.wrap(env)
        with _blaming("--env", f"{self.source.target} lacks a space", env):
            env.action_space.shape, env.observation_space.shape  # noqa: B018
        self.made.append(CheckedEnv(env, self))
        return self.made[-1]

    def making(self) -> AbstractContextManager[None]:
        is_wrapped = self.wrappers and self.source.is_multi_agent  # A game's wrappers go on as it is made.
        where = "env_kwargs" if self.kwargs else "env_wrapper" if is_wrapped else "--env"
        return _blaming(where, f"{self.source.target} cannot be made")


@contextmanager
def _blaming(where: str, what: str, env: gym.Env | None = None) -> Iterator[None]:
    try:
        yield
    except (ConfigError, UnexpectedApi):
        raise
    except (Exception, SystemExit) as error:
        if env is not None:
            with suppress(Exception):
                env.close()
        raise ConfigError(Problem(where, f"{what}: {placed(error)}", _FIX)) from None


class CheckedEnv(gym.Wrapper):
    """Raises EnvApiError if `reset` or `step` returns the wrong thing, and keeps the first actions."""

    def __init__(self, env: gym.Env, recipe: EnvRecipe) -> None:
        super().__init__(env)
        limits = [getattr(layer, "_max_episode_steps", None) for layer in layers(env)]
        self.max_episode_steps = min(filter(None, limits), default=None)
        self._recipe, self._resets = recipe, 0
        self._actions: list[Any] = []
        self._reference: list[Obs] = []
        self._second: gym.Env | None = None

    def reset(self, **kwargs: Any) -> Any:
        self._resets += 1
        return self._checked("reset", **kwargs)

    def step(self, action: Any) -> Any:
        if self._resets == 1 and len(self._actions) < REPLAY_STEPS:
            self._actions.append(copy.deepcopy(action))
        return self._checked("step", action)

    def _checked(self, method: str, *args: Any, **kwargs: Any) -> Any:
        bare = self.unwrapped
        try:
            result = getattr(self.env, method)(*args, **kwargs)
        except Exception as error:
            # Gymnasium's wrappers choke on a wrong tuple in words of their own. Look at the tuple itself.
            if all(
                frame.f_locals.get("self") is not bare for frame, _ in traceback.walk_tb(error.__traceback__)
            ):
                results = []
                with suppress(Exception):
                    results.append(getattr(bare, method)(*args, **kwargs))
                for result in results:
                    env_api.check_form(method, result)
            raise
        env_api.check_form(method, result)
        if isinstance(bare, ParallelToGym):
            for agent, obs, space in bare.present_observations():
                env_api.check_observation(f"for {agent}, {method}", obs, space)
        else:
            env_api.check_observation(method, result[0], self.observation_space)
        return result

    def advice_on(self, error: BaseException) -> str:
        """The likely fix for an exception of the env's."""
        if isinstance(error, KeyError) and set(error.args) & set(
            self._recipe.monitor_kwargs.get("info_keywords", ())
        ):
            return "Put that key in the episode's last info, or take it out of monitor_kwargs."
        if isinstance(self.unwrapped, ParallelToGym):
            return "Check it with pettingzoo.test.parallel_api_test."
        try:
            for layer in layers(self.env):
                inspect.signature(layer.reset).bind(seed=SEED, options=None)
        except TypeError:
            return "Define it as reset(self, *, seed=None, options=None), returning (observation, info)."
        return "Fix the env."

    def wrappers_above(self, mask: MaskOptions) -> Iterator[Problem]:
        """A warning for each wrapper that changes the actions on their way to the layer that masks them."""
        owner = owner_of(self.env, mask.name) if mask.origin == "env" else None
        for layer in layers(self.env) if owner is not None else ():
            if layer is owner:
                return
            if isinstance(layer, gym.ActionWrapper):
                what = f"{type(layer).__name__} changes actions, above the mask {mask.label}."
                fix = "If it renumbers them, give the wrapper an action_masks() of its own."
                yield Problem("env_wrapper", what, fix)

    def repeats(self, is_slow: bool) -> bool:
        """Whether one seed and the same actions give the same observations twice."""
        if is_slow or is_rewired(self) or any(isinstance(layer, gym.ActionWrapper) for layer in layers(self)):
            self._actions.clear()
        first = list(self._replay())
        self._reference = first if all(map(env_api.same, first, self._replay())) else []
        return bool(self._reference)

    def _replay(self) -> Iterator[Obs]:
        """Below the wrappers, some of which keep a reset from reaching the env."""
        yield copy.deepcopy(self.unwrapped.reset(seed=SEED)[0])
        for action in self._actions:
            obs, _, terminated, truncated, _ = self.unwrapped.step(action)
            yield copy.deepcopy(obs)
            if terminated or truncated:
                return

    def try_a_second(self) -> str:
        """Make another instance in the middle of a replay, and say what goes wrong."""
        replay, reference = self._replay(), self._reference
        try:
            seen = [next(replay) for _ in range((len(reference) + 1) // 2)]
            generators = random.getstate(), np.random.get_state()
            self._second = self._recipe.make_bare()
            self._second.reset(seed=SEED + 1)
            # Sharing the global generators is no harm to speak of.
            random.setstate(generators[0])
            np.random.set_state(generators[1])
            seen += replay if reference else []
        except (Exception, SystemExit) as error:
            return f"a second instance in one process raises {one_line(error)}"
        are_apart = all(map(env_api.same, reference, seen))
        return "" if are_apart else "two instances in one process share their state"

    def close(self) -> None:
        if self._second is not None:
            with suppress(Exception):
                self._second.close()
        super().close()


def placed(error: BaseException) -> str:
    """An exception on one line, with the innermost place that is not in the machinery around the env."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(part in Path(frame.filename).as_posix() for part in _MACHINERY)
    ]
    place = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{one_line(error).partition(' was raised from the environment creator')[0].rstrip('.')}{place}."
