"""Players that need no model: a rule of the user's, and random play. They run beside the envs."""

import copy
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from vecmask.config.fingerprints import Survey
from vecmask.config.references import Ref, as_json, load_refs
from vecmask.errors import Problem, RuleError, did_you_mean, shown, with_source_line
from vecmask.masks.forms import NextMasks
from vecmask.masks.layout import MaskLayout, has_choices
from vecmask.nested import Obs, leaves, map_leaves

RANDOM = "random"

_FILE_SUFFIX = re.compile(r"\.(zip|py)(:|$)")

Move = Callable[[Obs, np.ndarray | None], Any]
"""Takes one observation as the env gives it and its mask, and gives the env's own action.

The mask is flags; for dependent choices a table, or a function like `next_action_mask`.
"""


def at_random(space: spaces.Space, rng: np.random.Generator) -> Move:
    """Evenly among the legal actions."""
    if has_choices(space):
        layout = MaskLayout(space)
        return lambda obs, mask: layout.sample(np.ones(layout.width) if mask is None else mask, rng)
    (own := copy.deepcopy(space)).seed(int(rng.integers(2**31)))
    return lambda obs, mask: own.sample()


@dataclass(frozen=True)
class Rule:
    """`function(obs, mask)`, or its import path. One with a parameter named `env` gets that too."""

    function: Callable[..., Any] | Ref

    @classmethod
    def named(cls, name: str | Callable[..., Any], cwd: str) -> "Rule | None":
        """None if the name is no import path, or is also that of a file or a folder."""
        if callable(name):
            return cls(name)
        words = re.split("[.:]", name)
        is_path = len(words) > 1 and all(map(str.isidentifier, words)) and not _FILE_SUFFIX.search(name)
        return cls(Ref(name)) if is_path and not Path(cwd, name).exists() else None

    def problems(self, where: str) -> Iterator[Problem]:
        """What shows before any move. It imports the rule."""
        try:
            function = load_refs(self.function)
        except (Exception, SystemExit) as error:
            what = f"the rule {self.name} cannot be imported: {with_source_line(error)}"
            near = did_you_mean(getattr(error, "name", ""), dir(getattr(error, "obj", None)))
            yield Problem(where, what, near or "Check the path, or run from the folder that holds it.")
            return
        try:
            inspect.signature(function).bind("obs", "mask", **{"env": None} if self.takes_env else {})
        except (TypeError, ValueError) as error:
            what = f"{self.name} cannot be called as a rule: {error}."
            yield Problem(where, what, "Name a function of (obs, mask), or of (obs, mask, env).")

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", None) or str(as_json(self.function))

    @property
    def takes_env(self) -> bool:
        return "env" in inspect.signature(load_refs(self.function)).parameters

    @property
    def may_keep_state(self) -> bool:
        """Whether a call could leave something behind for the next: in an object, a module or a generator."""
        return Survey(self.function).may_keep_state

    def on(self, space: spaces.Space, env: Any) -> Move:
        """Its moves in one env. An exception, or an action that is not legal, is a RuleError."""
        function = load_refs(self.function)
        function = partial(function, env=env) if self.takes_env else function
        layout = MaskLayout(space) if has_choices(space) else None

        def move(obs: Obs, mask: np.ndarray | None) -> Any:
            try:
                action = function(obs, mask.copy() if isinstance(mask, np.ndarray) else mask)
            except Exception as error:
                raise RuleError(f"the rule {self.name} raised {with_source_line(error)}") from error
            if (own := _as_action_of(space, layout, action)) is None:
                what = f"the rule {self.name} returned {shown(action)}, which is no action of {space}."
                raise RuleError(f"{what} Return what the env's step() takes.")
            masks = mask[None] if isinstance(mask, np.ndarray) else mask
            if layout and masks is not None and not layout.allows(masks, _batch_of(own, space))[0]:
                what = f"the rule {self.name} picked {shown(action)}, {_what_is_legal(mask, layout)}."
                raise RuleError(f"{what} Have it choose where its second argument is true.")
            return own

        return move


def _what_is_legal(mask: Any, layout: MaskLayout) -> str:
    if isinstance(mask, NextMasks):
        return "which next_action_mask does not allow"
    offset = layout.starts if mask.ndim == len(layout.sizes) else 0
    legal = np.argwhere(mask) + offset
    return f"and the mask allows only {shown((legal if mask.ndim > 1 else legal[:, 0]).tolist())}"


def _batch_of(action: Any, space: spaces.Space) -> np.ndarray:
    return np.fromiter([action], object) if space.shape is None else action[None]


def _as_action_of(space: spaces.Space, layout: MaskLayout | None, action: Any) -> Any:
    """In the space's own dtype and shape. None if it is no such action."""
    if space.shape is None:
        return _as_nested_action(space, action)
    try:
        given = np.asarray(action, float).reshape(space.shape)
    except (TypeError, ValueError):
        return None
    if not np.isfinite(given).all():
        return None
    own = given.astype(space.dtype)[()]
    return own if layout is None or ((own == given).all() and space.contains(own)) else None


def _as_nested_action(space: spaces.Space, action: Any) -> Any:
    def own_of(leaf: spaces.Space, given: Any) -> Any:
        layout = MaskLayout(leaf) if has_choices(leaf) else None
        return given if leaf.shape is None else _as_action_of(leaf, layout, given)

    try:
        own = map_leaves(own_of, space, action)
    except (LookupError, TypeError):
        return None
    return None if any(part is None for _, part in leaves(own)) else own
