"""What the user's callbacks hold, and which of them would play a masked model without its masks."""

import inspect
from collections.abc import Iterable, Iterator
from functools import cache

from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    ConvertCallback,
    EvalCallback,
    ProgressBarCallback,
    StopTrainingOnNoModelImprovement,
    StopTrainingOnRewardThreshold,
)

from vecmask.algos import internals
from vecmask.errors import Problem


def with_parents(
    callbacks: Iterable[object], parent: BaseCallback | None = None, seen: set[int] | None = None
) -> Iterator[tuple[BaseCallback, BaseCallback | None]]:
    """Each callback, at any depth, with the one that triggers it. A list passes its own parent on."""
    seen = set() if seen is None else seen
    for callback in callbacks:
        if isinstance(callback, BaseCallback) and id(callback) not in seen:
            seen.add(id(callback))
            yield callback, parent
            for name, held in vars(callback).items():
                children = held if isinstance(held, list | tuple) else [held]
                if name != "parent" and children and isinstance(children[0], BaseCallback):
                    owner = parent if isinstance(callback, CallbackList) else callback
                    yield from with_parents(children, owner, seen)


@cache
def stock_step_of(cls: type) -> type | None:
    """The class of SB3 or sb3-contrib whose step this callback takes, as its own or through `super()`."""
    for owner in cls.__mro__:
        if (step := vars(owner).get(internals.ON_STEP)) is None:
            continue
        if is_stock(owner):
            return owner
        if internals.ON_STEP not in names_used_by(step):
            break
    return None


def follows_an_evaluation(cls: type) -> bool:
    """Whether it is one of SB3's two that read the scores of their parent."""
    return stock_step_of(cls) in (StopTrainingOnRewardThreshold, StopTrainingOnNoModelImprovement)


def is_stock(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("stable_baselines3", "sb3_contrib")


def names_used_by(function: object) -> tuple[str, ...]:
    """The globals and attributes that its code names."""
    return inspect.unwrap(function).__code__.co_names if inspect.isfunction(function) else ()


def evaluations_without_masks(callback: object, where: str, maskable_works: bool) -> Iterator[Problem]:
    """:param callback: an instance, or a class that is yet to be built
    :param maskable_works: false for an LSTM, whose state sb3-contrib's evaluation drops, for example
    """
    live = [
        type(one)
        for one, _ in with_parents([callback])
        if isinstance(one, EvalCallback) and one.eval_freq > 0
    ]
    for cls in [callback] if isinstance(callback, type) else live:
        if stock_step_of(cls) is EvalCallback:
            what = f"{cls.__name__} evaluates without action masks, so it would play illegal actions."
            fix = "Remove it: --eval-freq evaluates with masks, and so does vecmask.evaluate."
            other = " Or use sb3-contrib's MaskableEvalCallback, on a vecmask.MaskedDummyVecEnv."
            yield Problem(where, what, fix + other * maskable_works)


def may_read_locals(callback: BaseCallback) -> bool:
    """All do but the stand-in for none, SB3's progress bar, and one that says that it does not."""
    if type(callback) is ConvertCallback:
        return callback.callback is not None
    if type(callback) is ProgressBarCallback:
        return False
    if type(callback) is CallbackList:
        return any(map(may_read_locals, callback.callbacks))
    return getattr(callback, "reads_locals", True)
