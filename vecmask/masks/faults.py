"""What can be wrong with a mask. Whoever knows the env and the step turns a fault into a `MaskError`."""

import reprlib
from typing import Any

from vecmask.errors import MaskError

NAME_ANOTHER = "Fix the env, or name another source with action_mask."


class MaskFault(Exception):
    """`what` goes on from the source's label, which is added on the way up: "the mask LABEL what"."""

    def __init__(self, what: str, fix: str = "", label: str = "") -> None:
        super().__init__(f"{what} {fix}".strip())
        self.fix, self.label = fix, label

    def at(self, env_index: int, step: int, episode_step: int) -> MaskError:
        """`step` counts all of the env's steps, and `episode_step` those since its reset."""
        when = f"step {step}"
        if episode_step == 0:
            when += " (at reset)"
        elif episode_step != step:
            when += f" (step {episode_step} of its episode)"
        return MaskError(f"env {env_index}, {when}: the mask {self.label} {self}", env_index, step, self.fix)


class MissingMask(MaskFault):
    """The source is not there."""


class InvalidMask(MaskFault):
    """A value is not a mask for this action space."""

    def __init__(self, value: Any, expected: str, fix: str) -> None:
        super().__init__(f"gave {describe(value)}; expected {expected}.", fix)


class NotNumbers(InvalidMask):
    """A value is no mask for any action space."""


class Conflict(MaskFault):
    """Two sources of one env allow different actions.

    :param difference: a sentence on what only one of them allows
    :param row: the env's place among the rows of a batch
    """

    def __init__(
        self, label: str, value: Any, other_label: str, other_value: Any, difference: str, row: int
    ) -> None:
        what = f"gave {describe(value)}, but {other_label} gave {describe(other_value)}. {difference}"
        super().__init__(what, f"Say which is right: set action_mask to {label} or {other_label}.", label)
        self.row = row


class EmptyMask(MaskFault):
    """A mask allows no action, or no value of one dimension."""

    def __init__(self, what: str) -> None:
        super().__init__(
            what, "End the episode in the env, or set on_empty_mask to end_episode or allow_all."
        )
        self.what = what

    def at(self, env_index: int, step: int, episode_step: int) -> MaskError:
        fix = self.fix
        if episode_step == 0:
            fix = (
                "True or 1 must mean legal, and an episode cannot end before its first step: "
                "fix reset(), or set on_empty_mask: allow_all."
            )
        return MaskFault(self.what, fix, self.label).at(env_index, step, episode_step)


class DeadEnd(EmptyMask):
    """An empty mask under `on_empty_mask: end_episode`. Whoever can end the episode catches it."""


def describe(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "tolist"):
        return f"{value.dtype} of shape {tuple(value.shape)}, {reprlib.repr(value.tolist())}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}, {reprlib.repr(value)}"
    return reprlib.repr(value)
