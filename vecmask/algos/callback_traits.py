"""What a learner must know of callbacks: which steps they need, and which would evaluate without masks."""

import inspect
import math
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

from vecmask.algos.internals import ON_STEP
from vecmask.errors import Problem


def may_read_locals(callback: BaseCallback) -> bool:
    """All do but the stand-in for none, SB3's progress bar, and one that says that it does not."""
    if type(callback) is ConvertCallback:
        return callback.callback is not None
    if type(callback) is ProgressBarCallback:
        return False
    if type(callback) is CallbackList:
        return any(map(may_read_locals, callback.callbacks))
    return getattr(callback, "reads_locals", True)


def due_at(callback: BaseCallback) -> float:
    """Return the `num_timesteps` from which a callback that reads no locals must get its next `on_step`.

    One that has no attribute `due_at` gets it at every step.
    """
    if type(callback) is ConvertCallback and callback.callback is None:
        return math.inf
    if type(callback) is CallbackList:
        return min(map(due_at, callback.callbacks), default=math.inf)
    return getattr(callback, "due_at", 0)


def with_parents(
    callbacks: Iterable[object], parent: BaseCallback | None = None, seen: set[int] | None = None
) -> Iterator[tuple[BaseCallback, BaseCallback | None]]:
    """Yield each callback, at any depth, with the one that triggers it. A list passes its own parent on."""
    if seen is None:
        seen = set()
    for callback in callbacks:
        if not isinstance(callback, BaseCallback) or id(callback) in seen:
            continue
        seen.add(id(callback))
        yield callback, parent
        trigger = parent if isinstance(callback, CallbackList) else callback
        for name, held in vars(callback).items():
            children = held if isinstance(held, list | tuple) else [held]
            if name != "parent" and children and isinstance(children[0], BaseCallback):
                yield from with_parents(children, trigger, seen)


def is_stock(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("stable_baselines3", "sb3_contrib")


@cache
def stock_step_of(cls: type) -> type | None:
    """Return the class of SB3 or sb3-contrib whose step this callback takes, itself or through `super()`."""
    for owner in cls.__mro__:
        step = vars(owner).get(ON_STEP)
        if step is None:
            continue
        if is_stock(owner):
            return owner
        if ON_STEP not in names_used_by(step):
            break
    return None


def names_used_by(function: object) -> tuple[str, ...]:
    """Return the globals and attributes that a function's code names.

    Nothing plainer tells a step that extends its parent's from one that replaces it: the classes look alike,
    a notebook's class has no source to read, and a user's callback must not be run to find out.
    """
    if not inspect.isfunction(function):
        return ()
    return inspect.unwrap(function).__code__.co_names


def follows_an_evaluation(cls: type) -> bool:
    """Return whether it is one of SB3's two that read the scores of their parent."""
    return stock_step_of(cls) in (StopTrainingOnRewardThreshold, StopTrainingOnNoModelImprovement)


def evaluations_without_masks(callback: object, where: str, maskable_works: bool) -> Iterator[Problem]:
    """Yield a problem for each `EvalCallback` in it that would play a masked model without its masks.

    :param callback: an instance, or a class that is yet to be built
    :param maskable_works: false for an LSTM, whose state sb3-contrib's evaluation drops, for example
    """
    if isinstance(callback, type):
        classes = [callback]
    else:
        held = [child for child, _ in with_parents([callback]) if isinstance(child, EvalCallback)]
        classes = [type(evaluation) for evaluation in held if evaluation.eval_freq > 0]
    for cls in classes:
        if stock_step_of(cls) is EvalCallback:
            what = f"{cls.__name__} evaluates without action masks, so it would play illegal actions."
            fix = "Remove it: --eval-freq evaluates with masks, and so does vecmask.evaluate."
            if maskable_works:
                fix += " Or use sb3-contrib's MaskableEvalCallback, on a vecmask.MaskedDummyVecEnv."
            yield Problem(where, what, fix, code="unmasked-evaluation")
