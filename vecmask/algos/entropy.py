"""A schedule for `ent_coef`, which SB3 takes only as a number.

A model's `ent_coef` stays the number in force, so that stock code can load it and go on training it. The
schedule lies beside it, is saved with it, and sets it before each update.
"""

from collections.abc import Callable
from typing import Any, Self

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import FloatSchedule

from vecmask.algos import internals

SCHEDULE = "ent_coef_schedule"
"""The attribute that holds it. A model with a constant or a learnt coefficient has none."""

EntCoef = float | str | Callable[[float], float]


def set_ent_coef(model: BaseAlgorithm, ent_coef: EntCoef) -> None:
    """Give a model, ours or stock, a number or a schedule in the place of what it had."""
    vars(model).pop(SCHEDULE, None)
    if callable(ent_coef):
        vars(model)[SCHEDULE] = schedule = FloatSchedule(ent_coef)
        ent_coef = schedule(1.0)
    _put_in_force(model, ent_coef)


def follow_schedule(model: BaseAlgorithm) -> None:
    """Before an update. The last rollout may pass the total, and a schedule is not asked beyond its end."""
    if schedule := vars(model).get(SCHEDULE):
        _put_in_force(model, ent_coef := schedule(max(internals.progress_remaining(model), 0.0)))
        model.logger.record("train/ent_coef", ent_coef)


def _put_in_force(model: BaseAlgorithm, ent_coef: float | str) -> None:
    vars(model)["ent_coef"] = ent_coef
    if hasattr(model, "ent_coef_tensor") and not isinstance(ent_coef, str):
        model.ent_coef_tensor.fill_(ent_coef)  # What SAC and its kin read.


class ScheduledEntropy(BaseAlgorithm):
    """Lets our classes take a schedule as `ent_coef`. For a stock class, a run's callback follows it."""

    @property
    def ent_coef(self) -> float:
        """The weight in force. A number or a schedule that is assigned replaces any earlier schedule."""
        return vars(self)["ent_coef"]

    @ent_coef.setter
    def ent_coef(self, ent_coef: EntCoef) -> None:
        set_ent_coef(self, ent_coef)

    def _update_learning_rate(self, optimizers: Any) -> None:
        super()._update_learning_rate(optimizers)
        follow_schedule(self)

    @classmethod
    def load(cls, path: Any, *args: Any, **kwargs: Any) -> Self:
        model = super().load(path, *args, **kwargs)
        given = (kwargs.get("custom_objects") or {}) | kwargs
        if "ent_coef" in given:  # SB3 has written it past the property.
            model.ent_coef = given["ent_coef"]
        return model
