"""Rules and notes on the policies that use an env's structure: items, dependent choices, and Box parts."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from gymnasium import spaces

from vecmask import nested
from vecmask.boards import Board
from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.entries import is_shipped
from vecmask.config.policies import Structure, has_own_constructor
from vecmask.config.references import load_refs
from vecmask.config.run_config import RunConfig
from vecmask.errors import ConfigError, Problem, shown
from vecmask.items import ItemTable, shapes_of
from vecmask.masks.discovery import KNOWN_NAMES
from vecmask.masks.layout import ARRAY_SPACES, MixedActions, has_choices, is_maskable
from vecmask.preflight.findings import EnvFacts, Repair

_POLICY_FOR_ITEMS = "SetPolicy"
_FEWEST_ITEMS_TO_SUGGEST = 4
_SHORTEST_SIDE = 3


def learner_can_pick_in_order(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    if config.algorithm.picks_in_order and config.learner != "stock":
        return
    where = "--learner" if config.algorithm.picks_in_order else "--algo"
    able = " or ".join(name for name, row in ALGORITHMS.items() if row.picks_in_order)
    fix = f"Use our learner for {able}."
    if isinstance(facts.action_space, MixedActions) and not config.has_a_policy_for_each_team:
        what = f"{config.learner_name} cannot take actions with discrete and Box parts."
        yield Problem(where, what, fix, code="cannot-pick-in-order")
    elif config.algorithm.masks and facts.has_dependent_masks:
        what = f"the mask {facts.mask} is over combinations, and {config.learner_name} picks each dimension"
        yield Problem(where, f"{what} on its own.", fix, code="cannot-pick-in-order")
    policy = config.policy_row
    if policy.critic_uses_masks and config.algorithm.picks_in_order:
        what = f"--learner stock gives {policy.description}'s critic no masks, and no scaling."
        yield Problem(where, what, fix, code="needs-our-learner")


def box_parts_can_be_sampled(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    if not (isinstance(facts.action_space, MixedActions) and facts.own_spaces):
        return
    agents_spaces = facts.agents[1].values() if facts.agents else ()
    if any(has_choices(space) and not is_maskable(space) for space in agents_spaces):
        what = "an agent's actions have discrete and Box parts, which only a Gymnasium env's may."
        yield Problem("--env", what, "Make the Box parts discrete.", code="unsupported-actions")
    for _, leaf in nested.leaves(facts.own_spaces[1]):
        if isinstance(leaf, spaces.Box) and not leaf.is_bounded():
            what = f"the action's part {leaf} has no bounds."
            yield Problem("--env", what, "Give it finite ones.", code="unbounded-actions")


def policy_has_what_it_needs(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    try:
        structure_of(config, facts)
    except ConfigError as error:
        for problem in error.problems:
            yield replace(problem, where=config.where("policy_kwargs", "policy"))
        return
    policy = config.policy_row
    if policy.scores_items and (config.params.frame_stack or 1) > 1:
        lost = f"{policy.description} would lose track of its items"
        what = f"frame_stack lengthens each part's last axis, and {lost}."
        fix = "Put an item's history among its features."
        yield Problem(config.where("frame_stack"), what, fix, code="cannot-stack-frames")


RULES = (learner_can_pick_in_order, box_parts_can_be_sampled, policy_has_what_it_needs)


def structure_of(config: RunConfig, facts: EnvFacts) -> Structure | None:
    """Return what the config's policy finds in the spaces. Raises a ConfigError if they will not do.

    It is None if the policy needs nothing of them, or where only the model check can tell.
    """
    needs = config.policy_row.needs
    if needs is None or not _has_arrays(facts) or _sees_other_spaces(config):
        return None
    if has_own_constructor(config.params.policy):
        return _structure_of_subclass(config, facts)
    return needs.load()(facts.observation_space, facts.action_space, config.params.policy_kwargs)


def _sees_other_spaces(config: RunConfig) -> bool:
    return bool(config.params.vec_env_wrapper) or config.has_a_policy_for_each_team


def with_what_positions_show(config: RunConfig, facts: EnvFacts) -> Repair:
    """Give a policy the arguments that only playing can tell."""
    reader = config.policy_row.reads_positions
    is_plain = not (
        facts.own_spaces or _sees_other_spaces(config) or has_own_constructor(config.params.policy)
    )
    if reader is None or not facts.positions or not is_plain or config.trained_agent:
        return None
    given = config.params.policy_kwargs
    try:
        found = reader.load()(facts.observation_space, facts.action_space, given, facts.positions)
    except ConfigError:  # A rule reports that.
        return None
    if not found:
        return None
    what = "the legal actions do not lie on the board in the usual order."
    remark = Problem(config.where("policy"), what, f"policy_kwargs gains {shown(found)}.", code="board-order")
    return config.with_values({"policy_kwargs": given | found}), remark


def _structure_of_subclass(config: RunConfig, facts: EnvFacts) -> Structure | None:
    """Its constructor may name the parts, so it is built. Importing it has loaded torch already."""
    from vecmask.algos.internals import without_dynamo
    from vecmask.policies.traits import traits_of

    try:
        cls, kwargs = load_refs((config.params.policy, config.params.policy_kwargs))
        with without_dynamo():
            policy = cls(facts.observation_space, facts.action_space, lambda _: 0.0, **kwargs)
        return traits_of(policy).structure
    except ConfigError:
        raise
    except Exception:  # The model check reports it, with its place.
        return None


def _has_arrays(facts: EnvFacts) -> bool:
    return all(isinstance(part, ARRAY_SPACES) for part in facts.observation_parts.values())


def notes(config: RunConfig, facts: EnvFacts) -> Iterator[str]:
    """Yield what the policy takes of the spaces, or else a policy that would suit them better."""
    try:
        structure = structure_of(config, facts)
    except ConfigError:  # A rule reports that.
        return
    if structure is None:
        yield from _suggestions(config, facts)
        return
    yield from structure.notes(facts.observation_space, config.params.policy_kwargs)
    policy = config.policy_row
    if policy.scales_observations and config.normalizes and not is_shipped(config.where("normalize")):
        why = f"{policy.name} scales its own features, alike for all items"
        yield f"normalize scales only the rewards: {why}."


def _suggestions(config: RunConfig, facts: EnvFacts) -> Iterator[str]:
    if not _may_suggest(config) or not _has_arrays(facts):
        return
    with suppress(ConfigError):
        board = Board.find(facts.observation_space, facts.action_space)
        # With two axes and no game, it is as likely a table of items.
        if min(board.sides) >= _SHORTEST_SIDE and (len(board.space.shape) == 3 or facts.agents):
            advice = "An MLP learns each cell apart. Try -params policy:BoardPolicy."
            yield f"The env has {board.describe()}. {advice}"
            return
    table = _table_to_suggest(facts)
    if table is None:
        return
    params = f"policy:{_POLICY_FOR_ITEMS}"
    if table.extra_actions:
        params += f" policy_kwargs:'dict(extra_actions={table.extra_actions})'"
    yield (
        f"The env has {table.describe(facts.observation_space)}. An MLP learns each slot apart. If "
        f"an action picks one of many like things, try -params {params}."
    )


def _may_suggest(config: RunConfig) -> bool:
    """Whether a new model has a stock MLP that no entry of ours is tuned for, and could score items."""
    policies = config.algorithm.policies
    if (
        config.trained_agent
        or config.has_a_policy_for_each_team
        or _POLICY_FOR_ITEMS not in policies.values()
    ):
        return False
    if is_shipped(config.entry or "") and not str(config.entry).endswith("default"):
        return False
    is_an_mlp = config.params.policy in (policies["vector"], policies.get("dict"))
    return is_an_mlp and "features_extractor_class" not in config.params.policy_kwargs


def _table_to_suggest(facts: EnvFacts) -> ItemTable | None:
    """Return a table of several items, unless the only number on each is its mask."""
    for extra_actions in (0, 1):
        with suppress(ConfigError):
            table = ItemTable.find(facts.observation_space, facts.action_space, extra_actions=extra_actions)
            item_parts = [part for key, part in table.items.items() if key not in KNOWN_NAMES]
            has_features = len(item_parts) > 1 or any(part.features for part in item_parts)
            n_items = math.prod(table.grid(shapes_of(facts.observation_space)))
            if has_features and n_items >= _FEWEST_ITEMS_TO_SUGGEST:
                return table
    return None
