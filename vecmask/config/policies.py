"""The policy table. Code asks a row what a policy does and needs; it never tests a policy's type.

The rows stand here, and not on the classes, so that checking a config needs no torch. What takes a built
policy to answer is in `policies/traits.py`.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Protocol

from vecmask.config.references import Ref, load_refs
from vecmask.config.value_types import (
    CLASS,
    COUNT,
    FLAG,
    MAPPING,
    NAMES,
    OBSERVATION_KEYS,
    WHOLE,
    WIDTHS,
    ValueType,
    either,
    matching,
    optional,
)

if TYPE_CHECKING:
    from gymnasium import Space


class Structure(Protocol):
    """What a policy has found in an env's spaces, such as a table of items."""

    def notes(self, observation_space: "Space", policy_kwargs: Mapping[str, Any]) -> list[str]:
        """Return sentences on it for the Plan."""

    def misfit_of(self, observation_space: "Space", action_space: "Space") -> str | None:
        """Say why the policy could not act in these other spaces. None if it could."""


@dataclass(frozen=True)
class PolicyRow:
    """What a policy states of itself. A subclass gets its parent's row.

    :param path: the import path of its class
    :param name: what `policy:` calls it in a config of `ppo_mask`, if it can be asked for by name
    :param description: what the Plan calls its net
    :param defaults: its entry in hyperparams/ppo_mask.yml, which fills in each key that a config leaves out
    :param arguments: the types of its `policy_kwargs`. None if they are those of the stock policies.
    :param needs: a function of the observation space, the action space and the `policy_kwargs`, which loads
        no torch. It raises a ConfigError if the spaces will not do, and returns a `Structure` or None.
    :param reads_positions: a function of the same, some observations and their masks. It returns further
        `policy_kwargs`, for what the spaces cannot tell.
    :param compiled: the class that hands it to the kernels
    :param why_torch: why it has no such class
    :param critic_uses_masks: its `predict_values` takes `action_masks`
    :param keeps_tables: it acts and learns under the whole table of legal combinations
    :param obeys_dependent_masks: it never picks an illegal combination
    :param scales_observations: it keeps statistics of its own, so `normalize` applies only to the rewards
    :param scores_items: one net runs for each item. It drops padding, and takes no stack of frames.
    :param has_members: it only hands each row to the policy of that row's team
    :param stands_in: `MaskablePPO` takes it by itself, in the place of a stock policy that would not do
    """

    path: str = ""
    name: str = ""
    description: str = "a plain MLP"
    defaults: str = "default"
    arguments: dict[str, ValueType] | None = None
    needs: Ref | None = None
    reads_positions: Ref | None = None
    compiled: Ref | None = None
    why_torch: str = "the policy has no compiled form"
    critic_uses_masks: bool = False
    keeps_tables: bool = False
    obeys_dependent_masks: bool = False
    scales_observations: bool = False
    scores_items: bool = False
    has_members: bool = False
    stands_in: bool = False

    def load(self) -> Any:
        """Import its class, and with that torch."""
        return Ref(self.path).load()


_NET_ARGUMENTS = {
    "activation_fn": CLASS,
    "optimizer_class": CLASS,
    "optimizer_kwargs": optional(MAPPING),
    "net_arch": WIDTHS,
}
_SET_ARGUMENTS = _NET_ARGUMENTS | {
    "item_keys": optional(OBSERVATION_KEYS),
    "context_keys": optional(OBSERVATION_KEYS),
    "index_keys": OBSERVATION_KEYS,
    "extra_actions": WHOLE,
    "attention_layers": WHOLE,
    "pool_illegal": FLAG,
    "scale_features": FLAG,
    "feature_names": optional(NAMES),
}
_BOARD_ARGUMENTS = _NET_ARGUMENTS | {
    "window": optional(COUNT),
    "board_key": optional(matching("a key of the observation", ".+")),
    "channels_first": optional(FLAG),
    "action_order": matching("row, column and kind, in any order", ".+"),
    "extra_actions": optional(WHOLE),
}

STOCK = PolicyRow(compiled=Ref("vecmask.algos.fused.nets.FusedActorCritic"))
"""The row of SB3's and sb3-contrib's policies, and of any other that descends from none of ours."""

POLICIES = [
    PolicyRow(
        "vecmask.policies.sets.SetPolicy",
        name="SetPolicy",
        description="a SetPolicy",
        defaults="SetPolicy",
        arguments=_SET_ARGUMENTS,
        needs=Ref("vecmask.items.table_for"),
        compiled=Ref("vecmask.algos.fused.nets.FusedSetPolicy"),
        critic_uses_masks=True,
        keeps_tables=True,
        obeys_dependent_masks=True,
        scales_observations=True,
        scores_items=True,
    ),
    PolicyRow(
        "vecmask.policies.boards.BoardPolicy",
        name="BoardPolicy",
        description="a BoardPolicy",
        defaults="BoardPolicy",
        arguments=_BOARD_ARGUMENTS,
        needs=Ref("vecmask.boards.board_for"),
        reads_positions=Ref("vecmask.boards.arguments_shown_by"),
        compiled=Ref("vecmask.algos.fused.nets.FusedBoardPolicy"),
        critic_uses_masks=True,
    ),
    PolicyRow(
        "vecmask.policies.teams.TeamPolicy",
        description="a policy for each team",
        compiled=Ref("vecmask.algos.fused.teams.FusedTeams"),
        critic_uses_masks=True,
        has_members=True,
    ),
    PolicyRow(
        "vecmask.policies.autoregressive.AutoregressivePolicy",
        why_torch="it picks the dimensions in order",
        obeys_dependent_masks=True,
        stands_in=True,
    ),
]

NAMED_POLICIES = {row.name: row for row in POLICIES if row.name}


def policy_row(policy: object) -> PolicyRow:
    """Return the row of a policy: of its name, its import path, its class, or the built policy itself."""
    return _lineage(policy)[0]


def has_own_constructor(policy: object) -> bool:
    """Whether it is a subclass of a policy of ours that may bring arguments of its own."""
    return any("__init__" in vars(cls) for cls in _lineage(policy)[1])


def argument_types(policy: object, given: Iterable[str]) -> dict[str, ValueType] | None:
    """Return the types of a policy's `policy_kwargs`, or None if its row states none.

    :param given: the keys that a config has. A constructor of the user's own may take any of them.
    """
    types = policy_row(policy).arguments
    if types is None or not has_own_constructor(policy):
        return types
    as_given = ValueType("", lambda value: value)
    return {key: either(types.get(key, as_given), as_given) for key in given}


def _lineage(policy: object) -> tuple[PolicyRow, tuple[type, ...]]:
    """Return a policy's row, and the classes that it has on top of that row's.

    Only a policy of the user's own is imported for this.
    """
    if not isinstance(policy, str | Ref):
        return _lineage_of_class(policy if isinstance(policy, type) else type(policy))
    path = str(policy).replace(":", ".")
    for row in POLICIES:
        if path == row.path or (row.name and path in (row.name, f"vecmask.{row.name}")):
            return row, ()
    if re.fullmatch(r"\w+", path):
        return STOCK, ()
    try:
        return _lineage_of_class(load_refs(CLASS.convert(policy)))
    except (Exception, SystemExit):  # Preflight says what is wrong with it.
        return STOCK, ()


@lru_cache(maxsize=64)  # `predict` asks at every step.
def _lineage_of_class(cls: type) -> tuple[PolicyRow, tuple[type, ...]]:
    rows = {row.path: row for row in POLICIES}
    for depth, base in enumerate(cls.__mro__):
        path = f"{base.__module__}.{base.__qualname__}"
        if path in rows:
            return rows[path], cls.__mro__[:depth]
    return STOCK, ()
