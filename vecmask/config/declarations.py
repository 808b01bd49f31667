"""What a setting's declaration says: its type, its default, its help and its tags.

`settings.py` declares the settings. Whatever treats a group of them alike asks for a tag, and lists no keys.
"""

from collections.abc import Callable
from copy import copy
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from vecmask.config.algorithms import Algorithm
from vecmask.config.value_types import ValueType

T = TypeVar("T")


class Tag(Enum):
    """What a setting bears on.

    A setting with no tag is taken to shape both what is learnt and the env that a saved run plays in. So
    it may not change on resuming, and it tells runs apart in reports and studies.
    """

    # The env
    PROBED = auto()
    """It shapes what the probe sees, so a probe does not hold for another value."""
    FINGERPRINTED = auto()
    """Its whole value is part of the env's identity, with the code and the files that it names."""
    TRAINING_ONLY = auto()
    """A saved run is played without it."""
    WRAPS = auto()
    """It lists wrappers of the env."""
    PREPROCESSES = auto()
    """It changes what a model observes, so each model is played with its own."""
    FINDS_MASK = auto()
    """It says where the mask is, or how to read it."""
    NAMES_OPPONENTS = auto()
    """It lists the other players of a game, for all the seats or by team."""

    # Evaluation
    SCORES = auto()
    """It bears on scoring, so no study or grid may vary it, and `vecmask evaluate` takes it."""
    SETS_TASK = auto()
    """It decides what a score is a score of, so only runs that share it are ranked together."""
    PICKS_ACTIONS = auto()
    """It changes how a trained model acts."""
    NEEDS_EVALUATION = auto()
    """It has no effect where evaluation is off."""
    STOPS = auto()
    """It may end a run early."""

    # Telling runs apart
    MAY_CHANGE = auto()
    """It may change on resuming: it alters nothing that a run has learnt, nor which model is its best."""
    NOT_COMPARED = auto()
    """Reports take runs that differ only in it for the same experiment."""
    ONLY_REPORTS = auto()
    """It adds to what is shown and changes no trial, so it is none of a study's conditions."""

    # The learner
    TUNED_FOR_POLICY = auto()
    """Like the algorithm's arguments, it is not carried from a shipped entry to another policy."""
    FOR_CRITIC = auto()
    """It has no effect in groups. So a user who sets it gets a critic, where `group_size` is `auto`."""
    IN_MODEL = auto()
    """A saved model's files decide it, so `-i` overrides it."""
    IN_BUFFER = auto()
    """A saved replay buffer decides it."""
    REPEATS = auto()
    """It repeats work, which the model check does once."""
    BUILDS_STACK = auto()
    """It is a suspect when the stack of envs cannot be built."""
    BUILDS_MODEL = auto()
    """It is a suspect when the model cannot be built."""


class Setting(Generic[T]):
    """The declaration of one key of an entry. As an attribute of `Params`, it reads that key's value.

    :param default: what is read where neither the entry nor the algorithm's row gives a value
    :param help: its row in the manual, in Markdown. SB3 documents the arguments of its own classes.
    :param only_for: says which algorithms take one of vecmask's own keys, if not all do
    """

    def __init__(
        self,
        value_type: ValueType,
        default: T,
        *tags: Tag,
        help: str = "",
        only_for: Callable[[Algorithm], bool] | None = None,
    ) -> None:
        self.value_type = value_type
        self.default = default
        self.tags = frozenset(tags)
        self.help = help
        self.only_for = only_for

    def is_only_for(self, algorithm: Algorithm) -> bool:
        """Whether only some algorithms take it, and this is one of them."""
        return self.only_for is not None and self.only_for(algorithm)

    def __set_name__(self, owner: type, key: str) -> None:
        self.key = key

    def __get__(self, params: Any, owner: type) -> T:
        if params is None:
            return self  # type: ignore[return-value]
        value = params.given.get(self.key)
        if value is None:
            return params.algorithm_defaults.get(self.key, copy(self.default))
        return value
