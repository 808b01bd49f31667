"""Make a single env for the probe, and judge what it returns by what training needs.

These checks need the env itself at hand, because a backend's buffers would hide the fault.
"""

import copy
import inspect
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from vecmask import nested
from vecmask.config.expressions import evaluate_text
from vecmask.config.references import Component, Ref, load_refs
from vecmask.envs.agents import PettingZooToGym
from vecmask.envs.parallel import ParallelToGym
from vecmask.envs.recipe import EnvRecipe, UnexpectedApi
from vecmask.envs.shapes import InvalidObservation, check_fit, name_of
from vecmask.envs.wrappers import layers, owner_of
from vecmask.errors import ConfigError, Problem, VecmaskError, did_you_mean, shown, with_source_line
from vecmask.masks.layout import ARRAY_SPACES, has_choices
from vecmask.masks.options import MaskOptions
from vecmask.preflight.probing.openings import SEED, Recorder

_MOST_LISTED = 12


# Making it


@dataclass(frozen=True)
class CheckedRecipe(EnvRecipe):
    """Makes `CheckedEnv`s, which it lists in `made`, and names the setting behind a failure.

    :param on_call: called before each call into an env
    """

    on_call: Callable[[], None] = field(default=lambda: None)
    may_be_nonfinite: bool = False
    made: "list[CheckedEnv]" = field(default_factory=list)

    def make(self, seed: int | None = None, monitor_file: Path | None = None) -> gym.Env:
        with _blaming("env_wrapper", "env_wrapper cannot be imported", "cannot-import"):
            load_refs([wrapper.target for wrapper in self.wrappers])
        with self.making():
            recorder = Recorder(self.make_bare(), self.on_call)
        with _blaming("env_wrapper", "env_wrapper cannot be applied", "cannot-wrap", self.wrappers, recorder):
            env = self.wrap(recorder)
        with _blaming("--env", f"the spaces of {self.source.target} cannot be read", "no-spaces", env=env):
            self._check_spaces(env)
        self.made.append(CheckedEnv(env, self))
        return self.made[-1]

    def making(self) -> AbstractContextManager[None]:
        """Return a context that blames a failure to make the env on the likeliest setting."""
        components = [self._maker]
        if self.source.is_multi_agent:
            components += self.wrappers  # A game's wrappers go on as it is made.
        if self.kwargs:
            where = "env_kwargs"
        elif self.rank_kwarg:
            where = "rank_kwarg"
        elif self.wrappers and self.source.is_multi_agent:
            where = "env_wrapper"
        else:
            where = "--env"
        return _blaming(where, f"{self.source.target} cannot be made", "cannot-make-env", components)

    @property
    def _maker(self) -> Component:
        """The env's class or factory, with its arguments."""
        source = self.source
        kwargs = dict(self.kwargs)
        if self.rank_kwarg:
            kwargs[self.rank_kwarg] = self.rank
        if source.live and source.live.factory:
            return Component(source.live.factory, kwargs)
        if source.is_path:
            return Component(Ref(source.target), kwargs)
        return Component(Ref(source.entry_point), kwargs)

    def _check_spaces(self, env: gym.Env) -> None:
        names = ("observation_space", "action_space")
        lacking = [name for name in names if not hasattr(getattr(env, name, None), "shape")]
        if not lacking:
            return
        with suppress(Exception):
            env.close()
        what = f"{self.source.target} has no {' and no '.join(lacking)} once it is made."
        fix = "Set both spaces in __init__, as Gymnasium spaces."
        unset = [name for name in _parameters_of(self._maker) if name not in self.kwargs]
        if unset:
            fix += f" If it needs an argument for that, give --env-kwargs. {_what_it_takes(unset)}"
        raise ConfigError(Problem("--env", what, fix, code="no-spaces"))


@contextmanager
def _blaming(
    where: str, what: str, code: str, components: Iterable[Component] = (), env: gym.Env | None = None
) -> Iterator[None]:
    """Turn any error in the block into a problem.

    :param components: what is made in the block, whose arguments may be at fault
    :param env: what to close after an error
    """
    try:
        yield
    except (ConfigError, UnexpectedApi):
        raise
    except (Exception, SystemExit) as error:
        if env is not None:
            with suppress(Exception):
                env.close()
        fixes = (fix for component in components for fix in _advice_on_arguments(error, component))
        fix = next(fixes, "Fix the setting, or the code.")
        raise ConfigError(Problem(where, f"{what}: {with_source_line(error)}", fix, code=code)) from None


def _advice_on_arguments(error: BaseException, component: Component) -> Iterator[str]:
    """Yield a fix for each argument that the error points at, by its name or by its type."""
    if not isinstance(error, TypeError | AttributeError):
        return
    # gym.make adds all the arguments to the env's own message.
    words = set(re.findall(r"\w+", str(error).partition(" was raised from")[0]))
    names = [name for name in _parameters_of(component) if name != "env"]  # A wrapper is given that one.
    for key in component.kwargs:
        if names and key in words and key not in names:
            yield did_you_mean(key, names, _what_it_takes(names))
    rewrite = "write the arguments as one expression"
    for key, value in component.kwargs.items():
        if isinstance(value, list) and "list" in words:
            example = f"dict({key}=my_module.ARRAY)"
            yield f"{key} is a list. For an array, put it in a module, and {rewrite}: {example}"
        elif isinstance(value, str) and words & {"str", "string"} and _spells_an_object(value):
            if len(value) >= 40:
                value = f"{value[:20]}..."
            yield f"{key} is passed as text. For what it spells, {rewrite}: dict({key}={value})"


def _parameters_of(component: Component) -> list[str]:
    """Return the names of its arguments. None are known if it takes any, or has no signature."""
    with suppress(Exception):
        parameters = inspect.signature(load_refs(component.target)).parameters.values()
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
            return [
                parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_POSITIONAL
            ]
    return []


def _what_it_takes(names: list[str]) -> str:
    listed = ", ".join(names[:_MOST_LISTED])
    if len(names) > _MOST_LISTED:
        return f"It takes {listed}, ..."
    return f"It takes {listed}."


def _spells_an_object(text: str) -> bool:
    with suppress(Exception):
        return not isinstance(evaluate_text(text), str)
    return False


# Stepping it


class CheckedEnv(gym.Wrapper):
    """Raises EnvApiError if `reset` or `step` returns the wrong thing.

    `warnings` has one if the env changes its action space.
    """

    def __init__(self, env: gym.Env, recipe: CheckedRecipe) -> None:
        super().__init__(env)
        limits = [getattr(layer, "_max_episode_steps", None) for layer in layers(env)]
        self.max_episode_steps = min(filter(None, limits), default=None)
        self._recipe = recipe
        self.warnings: list[Problem] = []
        self._first_action_spaces = {
            name: _comparable_copy(space) for name, space in self._action_spaces(only_present=False).items()
        }

    def reset(self, **kwargs: Any) -> Any:
        return self._checked_call("reset", **kwargs)

    def step(self, action: Any) -> Any:
        return self._checked_call("step", action)

    def _checked_call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        bare = self.unwrapped
        try:
            result = getattr(self.env, method)(*args, **kwargs)
        except Exception as error:
            # Gymnasium's wrappers choke on a wrong tuple in words of their own. Look at the tuple itself.
            if not _was_raised_inside(error, bare):
                _check_form_of_call(bare, method, *args, **kwargs)
            raise
        _check_form(method, result)
        if not self.warnings:
            self._compare_action_spaces(method)
        may_be_nonfinite = self._recipe.may_be_nonfinite
        if isinstance(bare, ParallelToGym):
            for agent, obs, space in bare.present_observations():
                check_observation(f"for {agent}, {method}", obs, space, may_be_nonfinite)
        else:
            check_observation(method, result[0], self.observation_space, may_be_nonfinite)
        return result

    def _action_spaces(self, only_present: bool) -> dict[str, gym.Space]:
        """Return the env's action space, or each agent's, under its name for a message."""
        bare = self.unwrapped
        if not isinstance(bare, PettingZooToGym):
            return {"action_space": self.env.action_space}
        agents = bare.game.agents if only_present else bare.agent_spaces[1]
        return {f"action_space({agent!r})": bare.game.action_space(agent) for agent in agents}

    def _compare_action_spaces(self, method: str) -> None:
        for name, space in self._action_spaces(only_present=True).items():
            first = self._first_action_spaces.get(name)
            if first is None or _are_equal(space, first):
                continue
            what = (
                f"{method}() changed the env's {name} from {first} to {space}, and a policy keeps the first."
            )
            fix = "Leave the space as it is, and scale or clip the action in step(). Masks are for choices."
            if has_choices(first):
                fix = "To forbid actions, keep the space and give a mask: add an action_masks() method."
            self.warnings.append(Problem("--env", " ".join(what.split()), fix, code="action-space-changes"))
            return

    def advice_on(self, error: BaseException) -> str:
        """Return the likely fix for an exception of the env's."""
        info_keywords = self._recipe.monitor_kwargs.get("info_keywords", ())
        if isinstance(error, KeyError) and set(error.args) & set(info_keywords):
            return "Put that key in the episode's last info, or take it out of monitor_kwargs."
        if self.warnings:
            return f"Before that, {self.warnings[0].what} {self.warnings[0].fix}"
        if isinstance(self.unwrapped, ParallelToGym):
            return "Check it with pettingzoo.test.parallel_api_test."
        try:
            for layer in layers(self.env):
                inspect.signature(layer.reset).bind(seed=SEED, options=None)
        except TypeError:
            return "Define it as reset(self, *, seed=None, options=None), returning (observation, info)."
        return "Fix the env."

    def wrappers_above(self, mask: MaskOptions) -> Iterator[Problem]:
        """Warn of each wrapper that changes the actions on their way to the layer that masks them."""
        if mask.origin != "env":
            return
        owner = owner_of(self.env, mask.name)
        if owner is None:
            return
        for layer in layers(self.env):
            if layer is owner:
                return
            if isinstance(layer, gym.ActionWrapper):
                what = f"{type(layer).__name__} changes actions, above the mask {mask.label}."
                fix = "If it renumbers them, give the wrapper an action_masks() of its own."
                yield Problem("env_wrapper", what, fix, code="wrapper-above-mask")


def _comparable_copy(space: gym.Space) -> gym.Space | None:
    """Return a copy that the env cannot change in place. None if spaces of its class cannot be compared."""
    with suppress(Exception):
        copied = copy.deepcopy(space)
        if copied == space:
            return copied
    return None


def _are_equal(first: gym.Space, second: gym.Space) -> bool:
    # A Box's own test allows for rounding, which takes ten times as long.
    if type(first) is spaces.Box and type(second) is spaces.Box and first.dtype == second.dtype:
        has_same_bounds = np.array_equal(first.low, second.low) and np.array_equal(first.high, second.high)
        if has_same_bounds and first.shape == second.shape:
            return True
    return first == second


def _was_raised_inside(error: Exception, env: gym.Env) -> bool:
    return any(frame.f_locals.get("self") is env for frame, _ in traceback.walk_tb(error.__traceback__))


def _check_form_of_call(env: gym.Env, method: str, *args: Any, **kwargs: Any) -> None:
    try:
        result = getattr(env, method)(*args, **kwargs)
    except Exception:
        return  # The caller has the first error, which says more.
    _check_form(method, result)


# Judging what it returns


class EnvApiError(VecmaskError):
    """An env has returned something that Gymnasium's API does not allow.

    :param code: that of the problem which reports it
    """

    def __init__(self, what: str, fix: str, code: str = "bad-return-value") -> None:
        super().__init__(what, fix)
        self.what = what
        self.fix = fix
        self.code = code


def _check_form(method: str, result: Any) -> None:
    """Check the tuple, and everything in it but the observation."""
    if method == "reset":
        size = 2
        fix = "Return (observation, info)."
    else:
        size = 5
        fix = "Return (observation, reward, terminated, truncated, info)."
    if not isinstance(result, tuple | list) or len(result) != size:
        returned = f"one {type(result).__name__}"
        if isinstance(result, tuple):
            returned = f"a tuple of {len(result)}"
        if method == "reset" or (isinstance(result, tuple) and len(result) == 4):
            raise EnvApiError(f"{method}() returned {returned}, as the old Gym API did.", fix, "old-gym-api")
        raise EnvApiError(f"{method}() returned {returned}.", fix)
    if method == "step":
        for name, value in (("terminated", result[2]), ("truncated", result[3])):
            if isinstance(value, Mapping):
                raise EnvApiError(f"step() returned the info dict in the place of {name}.", fix)
            if value is not None and _as_one_number(value) is None:
                raise EnvApiError(f"step() returned {shown(value)} as {name}, not a bool.", fix)
        check_reward(result[1])
    if not isinstance(result[-1], Mapping):
        raise EnvApiError(f"{method}() returned {shown(result[-1])} as its info, not a dict.", fix)


def check_reward(value: Any) -> None:
    reward = _as_one_number(value)
    if reward is None:
        raise EnvApiError(f"step() returned {shown(value)} as its reward.", "Return one float.", "bad-reward")
    if not np.isfinite(reward):
        what = f"step() returned {_nan_or_infinity(reward)} as its reward."
        raise EnvApiError(what, "Return a finite number.", "bad-reward")


def check_observation(method: str, obs: Any, space: spaces.Space, may_be_nonfinite: bool) -> None:
    if _is_plainly_sound(obs, space):
        return
    try:
        check_fit(obs, space)
    except InvalidObservation as error:
        raise EnvApiError(f"{method}() returned {error}", InvalidObservation.fix, "bad-observation") from None
    for name, array, part in _arrays_in(obs, space):
        if not may_be_nonfinite and not np.isfinite(array).all():
            what = (
                f"{method}() returned an {name} with {_nan_or_infinity(array[~np.isfinite(array)][0])} in it."
            )
            fix = "Return finite numbers. For padding that a policy drops, set allow_nonfinite_obs: true."
            raise EnvApiError(what, fix, "bad-observation")
        if _is_no_value_of(part, array):
            value = shown(array.astype(int).tolist())
            what = f"{method}() returned an {name} of {value}, which is not in {part}."
            raise EnvApiError(what, InvalidObservation.fix, "bad-observation")


def _is_plainly_sound(obs: Any, space: spaces.Space) -> bool:
    """Pass the usual observation quickly. The full check costs more than a cheap env's step."""
    if isinstance(space, spaces.Discrete):
        return isinstance(obs, int | np.integer) and bool(space.start <= obs < space.start + space.n)
    if isinstance(space, spaces.Box | spaces.MultiBinary) and type(obs) is np.ndarray:
        return obs.shape == space.shape and obs.dtype == space.dtype and bool(np.isfinite(obs).all())
    if isinstance(space, spaces.Dict) and isinstance(obs, dict):
        return all(_is_plainly_sound(obs.get(key), part) for key, part in space.spaces.items())
    return False


def _is_no_value_of(space: spaces.Space, array: np.ndarray) -> bool:
    """Return whether the space is discrete, and the array is out of its range."""
    if isinstance(space, spaces.Discrete):
        return bool(((array < space.start) | (array >= space.start + space.n)).any())
    if isinstance(space, spaces.MultiDiscrete):
        return bool(((array < space.start) | (array >= space.start + space.nvec)).any())
    return False


def out_of_bounds(obs: Any, space: spaces.Space) -> str:
    """Return a sentence about the first entry that is outside its Box, or nothing."""
    for name, array, part in _arrays_in(obs, space):
        if not isinstance(part, spaces.Box):
            continue
        slack = 1e-5 * (1 + np.abs(array))
        outside = np.argwhere((array < part.low - slack) | (array > part.high + slack))
        if len(outside):
            place = tuple(outside[0])
            bounds = f"[{part.low[place]:g}, {part.high[place]:g}]"
            return f"{name}{outside[0].tolist()} was {array[place]:g}, outside its bounds {bounds}."
    return ""


def _arrays_in(obs: Any, space: spaces.Space) -> Iterator[tuple[str, np.ndarray, spaces.Space]]:
    """Yield each part of the observation that its space says is an array, with a name for messages."""
    for path, leaf in nested.leaves(space):
        if isinstance(leaf, ARRAY_SPACES):
            yield name_of(path), np.asarray(nested.at(obs, path), float).reshape(leaf.shape or ()), leaf


def _as_one_number(value: Any) -> float | None:
    if isinstance(value, str):
        return None
    try:
        return float(value)
    except (ValueError, TypeError, RuntimeError):
        return None


def _nan_or_infinity(number: float) -> str:
    return "NaN" if np.isnan(number) else "infinity"
