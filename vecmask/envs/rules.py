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

from vecmask.config.references import Ref, as_json, load_refs
from vecmask.errors import Problem, RuleError, did_you_mean, shown, with_source_line
from vecmask.masks.layout import MaskLayout, is_maskable
from vecmask.nested import Obs

RANDOM = "random"

_FILE_SUFFIX = re.compile(r"\.(zip|py)(:|$)")

Move = Callable[[Obs, np.ndarray | None], Any]
"""Takes one observation as the env gives it and its mask as flags, and gives the env's own action."""


def at_random(space: spaces.Space, rng: np.random.Generator) -> Move:
    """Evenly among the legal actions."""
    if is_maskable(space):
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

    def on(self, space: spaces.Space, env: Any) -> Move:
        """Its moves in one env. An exception, or an action that is not legal, is a RuleError."""
        function = load_refs(self.function)
        function = partial(function, env=env) if self.takes_env else function
        layout = MaskLayout(space) if is_maskable(space) else None

        def move(obs: Obs, mask: np.ndarray | None) -> Any:
            try:
                action = function(obs, None if mask is None else mask.copy())
            except Exception as error:
                raise RuleError(f"the rule {self.name} raised {with_source_line(error)}") from error
            if (own := _as_action_of(space, layout, action)) is None:
                what = f"the rule {self.name} returned {shown(action)}, which is no action of {space}."
                raise RuleError(f"{what} Return what the env's step() takes.")
            if layout and mask is not None and not layout.allows(mask[None], _batch_of(own, space))[0]:
                legal = shown((mask.nonzero()[0] + layout.starts[0] * (len(layout.sizes) == 1)).tolist())
                what = f"the rule {self.name} picked {shown(action)}, and the mask allows only {legal}."
                raise RuleError(f"{what} Have it choose where its second argument is true.")
            return own

        return move


def _batch_of(action: Any, space: spaces.Space) -> np.ndarray:
    return np.fromiter([action], object) if space.shape is None else action[None]


def _as_action_of(space: spaces.Space, layout: MaskLayout | None, action: Any) -> Any:
    """In the space's own dtype and shape. None if it is no such action."""
    if space.shape is None:
        return action if space.contains(action) else None
    try:
        given = np.asarray(action, float).reshape(space.shape)
    except (TypeError, ValueError):
        return None
    if not np.isfinite(given).all():
        return None
    own = given.astype(space.dtype)[()]
    return own if layout is None or ((own == given).all() and space.contains(own)) else None
