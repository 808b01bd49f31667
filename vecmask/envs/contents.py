"""All that an env holds, at any depth, and a deep copy of it that keeps the links between its arrays."""

import copy
import gc
import logging
import sys
from collections import Counter, deque
from collections.abc import Container, Iterable, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType, TracebackType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import EzPickle

from vecmask.envs.lineup import Lineup
from vecmask.envs.monitor import EpisodeLog
from vecmask.envs.players import Player
from vecmask.envs.roster import AgentSpaces, TeamSpaces
from vecmask.masks.options import MaskOptions
from vecmask.masks.reader import MaskReader
from vecmask.seeds import is_generator

_NO_STATE: tuple[type, ...] = (
    spaces.Space,
    EnvSpec,
    Player,
    MaskReader,
    EpisodeLog,
    ModuleType,
    logging.Logger,
    AgentSpaces,
    TeamSpaces,
    Lineup,
    MaskOptions,
)
"""What an env holds of these is no part of an episode's state."""
_PLAIN = frozenset({bool, int, float, str, bytes, type(None), np.bool_, np.int64, np.float32, np.float64})
_BUILT_IN = frozenset({dict, list, tuple, set, deque, np.ndarray})


def contents_of(root: Any, closed: Container[int] = ()) -> list[Any]:
    """Return an object and all that it holds, the outer ones first. Numbers and text are left out.

    The garbage collector knows what slots, closures and iterators hold. Of the classes and modules that are
    met, only the generators count.

    :param closed: the identities of objects to leave out, with all that only they hold
    """
    found = {id(root): root}
    waiting = deque([root])
    while waiting:
        for item in [item for item in _held_by(waiting.popleft()) if type(item) not in _PLAIN]:
            if id(item) not in found and id(item) not in closed:
                found[id(item)] = item
                waiting.append(item)
    return list(found.values())


def _held_by(value: Any) -> Iterable[Any]:
    if type(value) is np.ndarray and value.dtype.hasobject:
        return value.flat
    if type(value) in _BUILT_IN:
        return gc.get_referents(value)
    if isinstance(value, type):
        scopes = [vars(value), getattr(sys.modules.get(value.__module__), "__dict__", {})]
        generators = [item for scope in scopes for item in scope.values() if is_generator(item)]
        return [*value.__bases__, *generators]
    if isinstance(value, FunctionType):
        return value.__closure__, value.__defaults__
    if is_never_copied(value) or isinstance(value, CodeType | FrameType | TracebackType):
        return ()
    return gc.get_referents(value)


def is_an_env(value: Any) -> bool:
    """Return whether it is Gymnasium's or PettingZoo's, or anything else that `deepcopy` would make anew."""
    if type(value) in _BUILT_IN:
        return False
    if isinstance(value, gym.Env | EzPickle):
        return True
    return any(cls.__name__ in ("AECEnv", "ParallelEnv") for cls in type(value).__mro__)


def is_never_copied(value: Any) -> bool:
    """Generators are seeded where they are, so that whatever else holds one follows."""
    if type(value) in _BUILT_IN:
        return False
    return (
        isinstance(value, _NO_STATE)
        or is_generator(value)
        or str(type(value).__module__).startswith("pygame")
    )


class Linked(NamedTuple):
    """A value, and the arrays in it that are views of memory which it holds twice."""

    value: Any
    views: list[Any]

    @classmethod
    def of(cls, value: Any, kept: dict[int, Any]) -> "Linked":
        """`kept` gains what the value has come to hold that is no part of its state, such as a new player."""
        contents = contents_of(value, kept)
        for item in contents:
            if isinstance(item, type) or (is_never_copied(item) and not is_generator(item)):
                kept[id(item)] = item
        arrays: list[Any] = [
            item for item in contents if type(item) is np.ndarray and not item.dtype.hasobject
        ]
        users = Counter(id(array if array.base is None else array.base) for array in arrays)
        views = [array for array in arrays if type(array.base) is np.ndarray and users[id(array.base)] > 1]
        return cls(value, [view for view in views if view.base.flags.c_contiguous])

    def copied(self, kept: Mapping[int, Any]) -> "Linked":
        """Return a deep copy. `kept` has by identity the objects that are to stay themselves."""
        memo = dict(kept)
        for view in self.views:
            base = copy.deepcopy(view.base, memo)
            offset = view.ctypes.data - view.base.ctypes.data
            memo[id(view)] = np.ndarray(view.shape, view.dtype, base, offset, view.strides)
        return Linked(_deep_copy(self.value, memo), [memo[id(view)] for view in self.views])


def _deep_copy(value: Any, memo: dict[int, Any]) -> Any:
    """Do as `deepcopy` does, but with no call for each number in a list or a dict."""
    if id(value) in memo:
        return memo[id(value)]
    if type(value) is list:
        places: Iterable[tuple[Any, Any]] = enumerate(value)
    elif type(value) is dict and _PLAIN.issuperset(map(type, value)):
        places = value.items()
    else:
        return copy.deepcopy(value, memo)
    copied = memo[id(value)] = value.copy()
    for place, item in places:
        if type(item) not in _PLAIN:
            copied[place] = _deep_copy(item, memo)
    return copied
