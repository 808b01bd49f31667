"""Reach the place where one env publishes its mask, through any stack of wrappers."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium as gym
from gymnasium import spaces

from vecmask.config.references import Ref
from vecmask.errors import did_you_mean, one_line
from vecmask.masks.layout import MaskLayout
from vecmask.masks.options import MaskOptions

Fetch = Callable[[Any, Mapping[str, Any]], Any]
"""Takes the newest observation and info, and gives the mask as the env wrote it."""


class Absent(Exception):
    """The source is not there. The message goes on from the source's label."""


def layers(env: gym.Env) -> Iterator[gym.Env]:
    """The env's wrappers from the outside in, and then the env."""
    yield env
    while isinstance(env, gym.Wrapper):
        env = env.env
        yield env


def connect(env: gym.Env, options: MaskOptions) -> Fetch:
    if options.kind == "env":
        return _from_attribute(env, options.name)
    if options.kind == "info":
        return _from_info(options.name)
    if options.kind == "obs":
        return _from_observation(env, options.name)
    return _from_function(env, options)


def owner_of(env: gym.Env, name: str) -> gym.Env | None:
    """The outermost layer that has the attribute. A property is found without being run."""
    return next((layer for layer in layers(env) if hasattr(type(layer), name) or hasattr(layer, name)), None)


def _from_attribute(env: gym.Env, name: str) -> Fetch:
    owner = owner_of(env, name)
    if owner is None:
        known = {attribute for layer in layers(env) for attribute in dir(layer)}
        raise Absent(f"is not a method or attribute of the env or its wrappers. {did_you_mean(name, known)}")
    method = getattr(owner, name)
    if not callable(method):
        return lambda obs, info: getattr(owner, name)
    try:
        inspect.signature(method).bind()
    except TypeError:
        raise Absent("needs arguments. Call it from a function of the env: fn:pkg.mod.name.") from None
    except ValueError:
        pass  # A compiled method may have no signature to check.
    return lambda obs, info: getattr(owner, name)()


def _from_info(key: str) -> Fetch:
    def fetch(obs: Any, info: Mapping[str, Any]) -> Any:
        try:
            return info[key]
        except KeyError:
            fix = did_you_mean(key, map(str, info), "Both reset() and step() must put it there.")
            raise Absent(f"is not in this info, which has the keys {list(info)}. {fix}") from None

    return fetch


def _from_observation(env: gym.Env, key: str) -> Fetch:
    layer = publisher_of(env, key)
    if layer is None:
        raise Absent(f"is not a key of the observation space, {env.observation_space}.")
    if layer is env:
        return lambda obs, info: obs[key]
    return lambda obs, info: vars(layer)[_Tap.ATTRIBUTE][key]


def _from_function(env: gym.Env, options: MaskOptions) -> Fetch:
    try:
        function = options.source if callable(options.source) else Ref(options.name).load()
    except (ImportError, AttributeError, ValueError) as error:
        raise Absent(f"cannot be imported: {one_line(error)}.") from error

    target = env

    def fetch(obs: Any, info: Mapping[str, Any]) -> Any:
        nonlocal target
        try:
            return function(target)
        except AttributeError as error:
            # Gymnasium's wrappers pass no attributes on. Hand the function the layer that has this one.
            owner = owner_of(target, error.name or "") if error.obj is target else None
            if owner is None or owner is target:
                raise
        target = owner
        return fetch(obs, info)

    return fetch


def publisher_of(env: gym.Env, key: str) -> gym.Env | None:
    """The outermost layer whose observation has `key` in a mask's shape, or else in any shape.

    A wrapper above it may have flattened, filtered or stacked the observation.
    """
    found = [(layer, getattr(layer, "observation_space", None)) for layer in layers(env)]
    shapes = [
        (layer, space[key].shape)
        for layer, space in found
        if isinstance(space, spaces.Dict) and key in space.spaces
    ]
    width = MaskLayout(env.action_space).width
    fitting = [layer for layer, shape in shapes if shape in ((width,), (1, width))]
    if fitting:
        return fitting[0]
    # No layer has flat flags. Take the outermost of those that keep the shape that the env gave it.
    return next((layer for layer, shape in shapes if shape == shapes[-1][1]), None)


def watch_observation(env: gym.Env, key: str) -> None:
    """If wrappers hide `obs[key]`, keep the observation from below them. Call this before `reset`."""
    layer = publisher_of(env, key)
    if layer is not None and layer is not env and not isinstance(layer.step, _Tap):
        for method in ("reset", "step"):
            setattr(layer, method, _Tap(layer, method))


class _Tap:
    """Stands in for a layer's `reset` or `step`.

    A wrapper slipped into the stack would break the wrapper above it, which may use `self.env.anything`.
    A closure would break `deepcopy(env)`, whose copy would step the original.
    """

    ATTRIBUTE = "_vecmask_observation"

    def __init__(self, layer: gym.Env, method: str) -> None:
        self.layer = layer
        self.method = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = getattr(type(self.layer), self.method)(self.layer, *args, **kwargs)
        setattr(self.layer, self.ATTRIBUTE, result[0])
        return result
