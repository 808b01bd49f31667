"""The measure by which models, trials and runs are ranked."""

from typing import NamedTuple

REWARD = "reward"


class Objective(NamedTuple):
    """`measure` is the reward, or one of the metrics."""

    direction: str = "max"
    measure: str = REWARD

    @property
    def sign(self) -> int:
        """Times this, a better value is a larger one."""
        return 1 if self.direction == "max" else -1

    def __str__(self) -> str:
        return f"{self.direction} {self.measure}"
