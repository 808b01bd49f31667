"""Write a linear `SetPolicy` as a Python file: a few lines of NumPy that pick the same actions."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from vecmask import nested
from vecmask.algos.agent import Agent
from vecmask.errors import ConfigError, Problem
from vecmask.items import LinearRule
from vecmask.masks.layout import MaskLayout
from vecmask.policies.traits import traits_of
from vecmask.run.files import write_text
from vecmask.vec.vec_wrappers import safe_key

_HEAD = '''"""A linear priority rule, which vecmask has learnt. The weights are in the features' own units."""

import numpy as np
'''

_WEIGH = '''

def weigh(rows, weights):
    """Return each row's features times their weights, summed."""
    features = np.asarray(rows, float).reshape(-1, len(weights))
    with np.errstate(invalid="ignore"):  # The rows of illegal items may hold anything.
        return (features * list(weights.values())).sum(axis=1)


def rule(obs, mask):
    """Return the legal action with the highest priority."""
'''


def write_rule(agent: Agent, where: str, path: Path) -> None:
    """Write the file. Each name and key goes into it as a literal, and so stays text."""
    rule = traits_of(agent.model.policy).linear_rule()
    if rule is None:
        what = "is no linear rule, and only one of those can be written as Python."
        fix = "Export it as .onnx, or train with policy: SetPolicy and policy_kwargs: dict(net_arch=[])."
        raise ConfigError(Problem(where, what, fix, code="cannot-export"))
    for what in _unsupported_reasons(agent):
        raise ConfigError(Problem(where, what, "Use vecmask.load.", code="cannot-export"))
    write_text(path, _Source(agent, rule).text())


def _unsupported_reasons(agent: Agent) -> Iterator[str]:
    if agent.normalizer is not None and agent.normalizer.norm_obs:
        yield "was trained on normalised observations, and a rule gets the env's own."
    if agent.n_stack > 1:
        yield "was trained on stacked frames, and a rule gets one."
    if agent.roster is not None and not agent.roster.treats_all_alike:
        yield "has agents that differ, and a rule has no padding and no agent_identity."
    layout = agent.adapter.layout
    if layout is not None and not all(
        isinstance(part.space, spaces.Discrete) for part in layout.parts.values()
    ):
        yield "has an action whose parts are not all Discrete."


class _Source:
    """The lines of one rule, which speak of the env's own observations and actions."""

    def __init__(self, agent: Agent, rule: LinearRule) -> None:
        self._agent = agent
        self._rule = rule
        self._table = rule.table
        self._leaves = {
            None if key is None else safe_key(key): leaf for key, leaf in agent.adapter.leaves.items()
        }

    def text(self) -> str:
        tables = []
        terms = []
        weights = iter(self._rule.as_json().items())
        is_on_a_grid = self._table.n_dimensions > 1 or any(
            part.axis is not None for part in self._table.items.values()
        )
        for number, (key, part) in enumerate(self._table.items.items(), 1):
            name = "WEIGHTS" if len(self._table.items) == 1 else f"WEIGHTS_{number}"
            tables.append(_as_dict(name, dict(next(weights) for _ in range(math.prod(part.features)))))
            term = f"weigh({self._part(key)}, {name})"
            if part.axis is not None:
                axes = ["None"] * self._n_axes
                axes[part.axis] = ":"
                term += f"[{', '.join(axes)}]"
            elif is_on_a_grid:
                term += ".reshape(grid)"
            terms.append(term)
        lines = [f"grid = {self._grid()}"] if is_on_a_grid else []
        lines.append(f"priority = {' + '.join(terms)}")
        lines += [*self._extra_actions(), *self._choice()]
        return _HEAD + "".join(tables) + _WEIGH + "".join(f"    {line}\n" for line in lines)

    def _part(self, key: Any) -> str:
        """Return the expression for a part of the observation, counted from 0 as the policy has it."""
        if key in self._leaves:
            leaf = self._leaves[key]
            part = "obs" + "".join(f"[{step!r}]" for step in leaf.path)
            if np.any(leaf.start):
                return f"np.subtract({part}, {np.asarray(leaf.start).tolist()})"
            return part
        if key is None:
            return "obs"
        if not key.endswith("_"):
            return f"obs[{key!r}]"
        if "_" not in key[:-1] and safe_key(key[:-1]) == key:
            # Torch has refused the env's own key, such as `items`.
            return f"obs.get({key[:-1]!r}, obs.get({key!r}))"
        return f"next(obs[key] for key in obs if {key!r} in (key, str(key).replace('.', '_') + '_'))"

    @property
    def _n_axes(self) -> int:
        return len(self._table.grid({key: space.shape or () for key, space in self._agent.parts.items()}))

    def _grid(self) -> str:
        """Return the expression for the shape in which the items lie, as `ItemTable.grid` finds it."""
        for key, part in self._table.items.items():
            if part.axis is None and part.n_axes == self._n_axes:
                return f"np.shape({self._part(key)})[:{part.n_axes}]"
        along = {part.axis: key for key, part in self._table.items.items() if part.axis is not None}
        return ", ".join(f"len({self._part(along[axis])})" for axis in sorted(along))

    def _extra_actions(self) -> Iterator[str]:
        rule = self._rule
        if not len(rule.extra_constants):
            return
        yield f"extras = np.array({rule.extra_constants.tolist()})  # The actions that are no items."
        first = 0
        for key, space in self._table.context.items():
            weights = rule.extra_weights[:, first : first + spaces.flatdim(space)].T.tolist()
            first += len(weights)
            values = f"np.ravel({self._part(key)})"
            if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
                firsts = [low for low, _ in MaskLayout(space).spans]
                yield f"extras += np.array({weights})[{values} + {firsts}].sum(axis=0)"
            else:
                yield f"extras += {values} @ np.array({weights})"
        yield "priority = np.append(priority, extras)"

    def _choice(self) -> Iterator[str]:
        layout = self._agent.adapter.layout or MaskLayout(self._agent.model.action_space)
        if self._table.n_dimensions == 1:
            yield "legal = np.flatnonzero(mask)"
            best = "legal[priority.ravel()[legal].argmax()]"
            if layout.starts[0]:
                best += f" + {layout.starts[0]}"
            if isinstance(layout.space, spaces.Discrete):
                yield f"return int({best})"
                return
            yield f"action = np.array([{best}])"
        else:
            yield from self._table_of_the_mask(layout)
            best = "np.array(np.unravel_index(np.where(mask, priority, -np.inf).argmax(), grid))"
            if any(layout.starts):
                best += f" + {layout.starts}"
            yield f"action = {best}"
        if isinstance(layout.space, spaces.Dict):
            yield f"return dict(zip({list(nested.parts(layout.space))!r}, action.tolist()))"
        elif layout.parts:
            yield "return tuple(action.tolist())"
        elif len(layout.action_shape) > 1:
            yield f"return action.reshape({layout.action_shape})"
        else:
            yield "return action"

    def _table_of_the_mask(self, layout: MaskLayout) -> Iterator[str]:
        mask_format = getattr(self._agent.model, "dependent_format", None)
        if mask_format is None:
            yield "rows = np.split(np.ravel(mask), np.cumsum(grid)[:-1])  # The flags of each dimension."
            yield "mask = np.all(np.meshgrid(*rows, indexing='ij'), axis=0)"
        elif mask_format not in ("table", "combinations") or not layout.has_table:
            yield "if callable(mask):  # It gives the flags that follow from the choices so far."
            yield "    ask, mask, chosen = mask, np.zeros(grid, bool), [()]"
            yield f"    for start in {layout.starts}:"
            yield "        chosen = [(*old, i + start) for old in chosen for i in np.flatnonzero(ask(old))]"
            yield f"    mask[tuple(np.subtract(chosen, {layout.starts}).T)] = True"


def _as_dict(name: str, weights: dict[str, float]) -> str:
    rows = "".join(f"    {feature!r}: {weight!r},\n" for feature, weight in weights.items())
    return f"\n{name} = {{\n{rows}}}\n"
