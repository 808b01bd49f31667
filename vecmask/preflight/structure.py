"""Rules and notes on the policies that use an env's structure: items, dependent choices, and Box parts."""

import math
from collections.abc import Iterator
from contextlib import suppress

from gymnasium import spaces

from vecmask import nested
from vecmask.config.algorithms import ALGORITHMS, SET_POLICY
from vecmask.config.entries import is_shipped
from vecmask.config.policies import has_own_constructor
from vecmask.config.references import load_refs
from vecmask.config.run_config import RunConfig
from vecmask.errors import ConfigError, Problem
from vecmask.items import ItemTable
from vecmask.masks.discovery import KNOWN_NAMES
from vecmask.masks.layout import ARRAY_SPACES, MixedActions
from vecmask.preflight.findings import EnvFacts

_ARGUMENTS = ("item_keys", "index_keys", "context_keys", "extra_actions")
_FEWEST_ITEMS_TO_SUGGEST = 4


def learner_can_pick_in_order(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    if config.algorithm.picks_in_order and config.learner != "stock":
        return
    able = " or ".join(name for name, row in ALGORITHMS.items() if row.picks_in_order)
    where, fix = "--learner" if config.algorithm.picks_in_order else "--algo", f"Use our learner for {able}."
    if isinstance(facts.action_space, MixedActions):
        yield Problem(where, f"{config.learner_name} cannot take actions with discrete and Box parts.", fix)
    elif config.algorithm.masks and facts.has_dependent_masks:
        what = f"the mask {facts.mask} is over combinations, and {config.learner_name} picks each dimension"
        yield Problem(where, f"{what} on its own.", fix)
    if config.uses_set_policy and config.algorithm.picks_in_order:
        yield Problem(where, "--learner stock gives a SetPolicy's critic no masks, and no scaling.", fix)


def box_parts_can_be_sampled(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    if not (isinstance(facts.action_space, MixedActions) and facts.own_spaces):
        return
    if facts.agents:
        what = "an agent's actions have discrete and Box parts, which only a Gymnasium env's may."
        yield Problem("--env", what, "Make the Box parts discrete.")
    for _, leaf in nested.leaves(facts.own_spaces[1]):
        if isinstance(leaf, spaces.Box) and not leaf.is_bounded():
            yield Problem("--env", f"the action's part {leaf} has no bounds.", "Give it finite ones.")


def table_of(config: RunConfig, facts: EnvFacts) -> ItemTable | None:
    """The config's. None where only the model check can tell. Raises a ConfigError."""
    if not config.uses_set_policy or config.get("vec_env_wrapper") or not _has_arrays(facts):
        return None
    if has_own_constructor(config.get("policy")):
        return _table_of_subclass(config, facts)
    given = {key: value for key, value in config.get("policy_kwargs", {}).items() if key in _ARGUMENTS}
    return ItemTable.find(facts.observation_space, facts.action_space, **given)


def _table_of_subclass(config: RunConfig, facts: EnvFacts) -> ItemTable | None:
    """Its constructor may name the parts, so it is built. Importing it has loaded torch already."""
    from vecmask.algos.internals import without_dynamo

    try:
        cls, kwargs = load_refs((config.get("policy"), config.get("policy_kwargs", {})))
        with without_dynamo():
            return cls(facts.observation_space, facts.action_space, lambda _: 0.0, **kwargs).table
    except ConfigError:
        raise
    except Exception:  # The model check reports it, with its place.
        return None


def _has_arrays(facts: EnvFacts) -> bool:
    return all(isinstance(part, ARRAY_SPACES) for part in facts.observation_parts.values())


def items_are_found(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    try:
        table_of(config, facts)
    except ConfigError as error:
        yield from (
            Problem(config.where("policy_kwargs", "policy"), one.what, one.fix) for one in error.problems
        )
        return
    if config.uses_set_policy and config.get("frame_stack", 1) > 1:
        what = "frame_stack lengthens each part's last axis, and a SetPolicy would lose track of its items."
        yield Problem(config.where("frame_stack"), what, "Put an item's history among its features.")


def notes(config: RunConfig, facts: EnvFacts) -> Iterator[str]:
    with suppress(ConfigError):
        if table := table_of(config, facts):
            yield from _notes_on(table, config, facts)
        elif found := _table_to_suggest(config, facts):
            extra = (
                f" policy_kwargs:'dict(extra_actions={found.extra_actions})'" if found.extra_actions else ""
            )
            yield (
                f"The env has {found.describe(facts.observation_space)}. An MLP learns each slot apart. If "
                f"an action picks one of many like things, try -params policy:{SET_POLICY}{extra}."
            )


def _notes_on(table: ItemTable, config: RunConfig, facts: EnvFacts) -> Iterator[str]:
    yield f"{SET_POLICY} takes {table.describe(facts.observation_space)}."
    grid = table.grid({key: part.shape or () for key, part in facts.observation_parts.items()})
    for key, space in table.context.items() if "context_keys" not in config.get("policy_kwargs", {}) else ():
        highest = space.n - 1 if isinstance(space, spaces.Discrete) else getattr(space, "high", None)
        is_one_integer = math.prod(space.shape or ()) == 1 and space.dtype.kind in "iu"  # type: ignore[union-attr]
        if is_one_integer and highest in (math.prod(grid) - 1, math.prod(grid)):
            yield f"If {key} is an item's index, name it in policy_kwargs: index_keys."
        elif len(grid) > 1 and space.shape and space.shape[0] in grid:
            yield f"If {key} has an entry for each place on an axis, add it to policy_kwargs: item_keys."
    if not is_shipped(config.where("normalize")) and config.normalizes:
        yield f"normalize scales only the rewards: {SET_POLICY} scales its own features, alike for all items."


def _table_to_suggest(config: RunConfig, facts: EnvFacts) -> ItemTable | None:
    """Not for a tuned entry of ours, nor where the only number on each item is its mask."""
    is_tuned = is_shipped(config.entry or "") and not str(config.entry).endswith("default")
    policies = config.algorithm.policies
    is_an_mlp = config.get("policy") in (policies["vector"], policies.get("dict"))
    is_stock = is_an_mlp and "features_extractor_class" not in config.get("policy_kwargs", {})
    if (
        is_tuned
        or config.trained_agent
        or not (is_stock and SET_POLICY in policies.values() and _has_arrays(facts))
    ):
        return None
    for extra_actions in (0, 1):
        with suppress(ConfigError):
            table = ItemTable.find(facts.observation_space, facts.action_space, extra_actions=extra_actions)
            own = [part for key, part in table.items.items() if key not in KNOWN_NAMES]
            grid = table.grid({key: part.shape or () for key, part in facts.observation_parts.items()})
            if math.prod(grid) >= _FEWEST_ITEMS_TO_SUGGEST and (
                len(own) > 1 or any(one.features for one in own)
            ):
                return table
    return None


RULES = (learner_can_pick_in_order, box_parts_can_be_sampled, items_are_found)
