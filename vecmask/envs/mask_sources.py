"""The getters of one Gymnasium env's mask, which reach it through any stack of wrappers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium import spaces

from vecmask.config.references import Ref
from vecmask.envs.wrappers import changes_actions, layers, owner_of
from vecmask.errors import did_you_mean, one_line
from vecmask.masks.discovery import KNOWN_NAMES, Getter, Sources, check_takes_no_arguments
from vecmask.masks.faults import MissingMask
from vecmask.masks.layout import MaskLayout, has_choices
from vecmask.masks.options import MaskOptions
from vecmask.masks.reader import MaskReader


def reader_of(env: gym.Env, options: MaskOptions) -> MaskReader:
    """Return the reader of an env's masks.

    Call it before `reset`: a mask in an observation that wrappers hide has to be caught on its way up.
    """
    obs_keys = []
    if has_choices(env.action_space):
        obs_keys = _watch_observations(env, options)
    sources = Sources(
        partial(_getter, env),
        list(layers(env)),
        lambda obs, info: (info or (), obs_keys),
        changes_actions(env),
        can_be_asked=True,
    )
    return MaskReader(env.action_space, options, sources)


def _watch_observations(env: gym.Env, options: MaskOptions) -> list[str]:
    """Return the keys under which an observation may hold the mask, and tap each layer that hides one."""
    wanted: tuple[str, ...] = ()
    if options.origin == "obs":
        wanted = (options.name,)
    if options.origin == "auto" or options.source_was_found:
        wanted = KNOWN_NAMES
    keys = []
    for key in wanted:
        layer = _publisher_of(env, key)
        if layer is None:
            continue
        keys.append(key)
        if layer is not env and not isinstance(layer.step, _Tap):
            layer.reset = _Tap(layer, "reset")
            layer.step = _Tap(layer, "step")
    return keys


def _getter(env: gym.Env, options: MaskOptions) -> Getter:
    if options.origin in ("env", "next"):
        return _from_attribute(env, options)
    if options.origin == "info":
        return partial(from_info, options.name)
    if options.origin == "obs":
        return _from_observation(env, options.name)
    return _from_function(env, function_of(options))


def _from_attribute(env: gym.Env, options: MaskOptions) -> Getter:
    name = options.name
    owner = owner_of(env, name)
    if owner is None:
        fix = did_you_mean(name, {attribute for layer in layers(env) for attribute in dir(layer)})
        raise MissingMask("is not a method or attribute of the env or its wrappers.", fix)
    if options.origin != "next":
        attribute = getattr(owner, name)
        if callable(attribute):
            check_takes_no_arguments(attribute)
            return lambda obs, info: getattr(owner, name)()
    return lambda obs, info: getattr(owner, name)


def from_info(key: str, obs: Any, info: Mapping[str, Any]) -> Any:
    try:
        return info[key]
    except KeyError:
        fix = did_you_mean(key, map(str, info), "Both reset() and step() must put it there.")
        raise MissingMask(f"is not in this info, which has the keys {list(info)}.", fix) from None


def _from_observation(env: gym.Env, key: str) -> Getter:
    layer = _publisher_of(env, key)
    if layer is None:
        raise MissingMask(f"is not a key of the observation space, {env.observation_space}.")
    if layer is env:
        return lambda obs, info: obs[key]
    return lambda obs, info: vars(layer)[_Tap.ATTRIBUTE][key]


def function_of(options: MaskOptions) -> Callable[..., Any]:
    """Return the user's function that a `fn:` or `batch:` source names."""
    if callable(options.source):
        return options.source
    try:
        return Ref(options.name).load()
    except (ImportError, AttributeError, ValueError) as error:
        raise MissingMask(f"cannot be imported: {one_line(error)}.") from error


def _from_function(target: gym.Env, function: Callable[[gym.Env], Any]) -> Getter:
    def get(obs: Any, info: Mapping[str, Any]) -> Any:
        nonlocal target
        try:
            return function(target)
        except AttributeError as error:
            # Gymnasium's wrappers pass no attributes on. Hand the function the layer that has this one.
            if error.obj is not target:
                raise
            owner = owner_of(target, error.name or "")
            if owner is None or owner is target:
                raise
        target = owner
        return get(obs, info)

    return get


def _publisher_of(env: gym.Env, key: str) -> Any:
    """Return the outermost layer whose observation has `key` in a mask's shape, or else in any shape.

    A wrapper above it may have flattened, filtered or stacked the observation.
    """
    publishers = []
    for layer in layers(env):
        space = getattr(layer, "observation_space", None)
        if isinstance(space, spaces.Dict) and key in space.spaces:
            publishers.append((layer, space[key].shape))
    if not publishers:
        return None
    width = MaskLayout(env.action_space).width
    for layer, shape in publishers:
        if shape in ((width,), (1, width)):
            return layer
    # Failing that, the outermost of those that keep the shape that the env gave it.
    _, innermost_shape = publishers[-1]
    return next(layer for layer, shape in publishers if shape == innermost_shape)


class _Tap:
    """Takes the place of a layer's `reset` or `step`, and keeps the observation that it returns.

    A wrapper would not do. The user's stack is already built, and a wrapper of theirs that steps
    `self.unwrapped` would pass ours by, which leaves a stale mask and an illegal action. Nor would a closure:
    a `deepcopy` of the env would step the original.
    """

    ATTRIBUTE = "_vecmask_observation"

    def __init__(self, layer: gym.Env, method: str) -> None:
        self.layer = layer
        self.method = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = getattr(type(self.layer), self.method)(self.layer, *args, **kwargs)
        setattr(self.layer, self.ATTRIBUTE, result[0])
        return result
