"""One fused update of a PPO model: the kernel's arguments, its run on one core or two, and SB3's log."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import TYPE_CHECKING, cast

import numpy as np
from sb3_contrib.common.maskable.buffers import MaskableRolloutBuffer
from stable_baselines3.common.utils import explained_variance

from vecmask.algos import internals
from vecmask.algos.fused.nets import FusedPolicy
from vecmask.algos.rollout_buffers import ValidRows
from vecmask.kernels.arguments import (
    ACTOR,
    APPROX_KL,
    BOTH,
    CLIP_FRACTION,
    CRITIC,
    ENTROPY,
    POLICY_LOSS,
    STOPPED,
    VALUE_LOSS,
    PpoUpdate,
)

if TYPE_CHECKING:
    from vecmask.algos.ppo import BasePPO


def train_fused(
    model: "BasePPO", fused: FusedPolicy, data: ValidRows, second_core: "SecondCore | None"
) -> None:
    """Do what the stock `train` does once it has set the learning rate."""
    update = update_of(model, fused, data, model._current_progress_remaining)
    fused.adam.prepare(model.max_grad_norm)
    with undone_on_error(fused):
        log = run_update(fused, update, second_core)
        loss = last_loss(model, fused, log)
        model._check_loss(loss)
    model._n_updates += epochs_in(log, data)
    record_update(model, update, log, data)
    model.logger.record("train/loss", loss)
    model.logger.record("train/n_updates", model._n_updates, exclude="tensorboard")


def update_of(model: "BasePPO", fused: FusedPolicy, data: ValidRows, progress: float) -> PpoUpdate:
    """Return the kernel's arguments, with the schedules at this share of training left."""
    buffer = data.buffer
    masks = cast(MaskableRolloutBuffer, buffer).action_masks if model.takes_masks else None
    rollout = fused.rollout(data.size, buffer.observations, masks, buffer.actions)
    rollout.log_probs[:] = buffer.log_probs.ravel()
    rollout.values[:] = buffer.values.ravel()
    starts = data.bounds[:-1] + len(data.rows) * np.arange(model.n_epochs)[:, None]
    return PpoUpdate(
        actor_parameters=fused.parameters[0],
        critic_parameters=fused.parameters[1],
        adam=fused.adam.settings,
        rollout=rollout,
        advantages=buffer.advantages.ravel().astype(np.float32),
        returns=buffer.returns.ravel().astype(np.float32),
        order=data.stored(np.concatenate([data.shuffled() for _ in range(model.n_epochs)])),
        bounds=np.append(starts, len(data.rows) * model.n_epochs),
        clip_range=model.clip_range(progress),
        clip_range_vf=math.inf if model.clip_range_vf is None else model.clip_range_vf(progress),
        normalize_advantage=model.normalize_advantage,
        ent_coef=model.ent_coef,
        vf_coef=model.vf_coef,
        has_critic=model.has_critic,
        target_kl=math.inf if model.target_kl is None else model.target_kl,
        log=np.zeros((starts.size, STOPPED + 1), np.float32),
        arrivals=np.zeros(2 * starts.size, np.int64),
        patience=0,
    )


@contextmanager
def undone_on_error(fused: FusedPolicy) -> Iterator[None]:
    """Leave the model as it was before the update, or after it, on a signal too."""
    before = [(array, array.copy()) for array in fused.adam.arrays()]
    try:
        yield
    except BaseException:
        for array, copy in before:
            array[:] = copy
        raise
    finally:
        fused.adam.drop_unused_state()


def last_loss(model: "BasePPO", fused: FusedPolicy, log: np.ndarray) -> float:
    """Return the last minibatch's loss, or NaN if anything that the update has written is not finite."""
    last = log[-1]
    if not all(np.isfinite(array).all() for array in (last, *fused.adam.arrays())):
        return math.nan
    return float(last[POLICY_LOSS] - model.ent_coef * last[ENTROPY] + model.vf_coef * last[VALUE_LOSS])


def epochs_in(log: np.ndarray, data: ValidRows) -> int:
    """Return how many epochs were begun. `target_kl` may have ended the last one early."""
    return math.ceil(len(log) / (len(data.bounds) - 1))


def record_update(model: "BasePPO", update: PpoUpdate, log: np.ndarray, data: ValidRows) -> None:
    """Log the update under the stock class's keys. `log` has a row for each minibatch."""
    epoch, in_last_epoch = divmod(len(log) - 1, len(data.bounds) - 1)
    if log[-1, STOPPED] and model.verbose >= 1:
        print(f"Early stopping in epoch {epoch}: approx_kl is {log[-1, APPROX_KL]:.2f}.")
    record = model.logger.record
    means = log.mean(0, np.float64).tolist()
    record("train/entropy_loss", -means[ENTROPY])
    record("train/policy_gradient_loss", means[POLICY_LOSS])
    record("train/value_loss", means[VALUE_LOSS])
    record("train/clip_fraction", means[CLIP_FRACTION])
    record("train/approx_kl", float(log[-1 - in_last_epoch :, APPROX_KL].mean()))
    record("train/explained_variance", explained_variance(data.values, data.returns))
    record("train/clip_range", update.clip_range)
    if model.clip_range_vf is not None:
        record("train/clip_range_vf", update.clip_range_vf)
    if hasattr(model.policy, "log_std"):
        record("train/std", model.policy.log_std.exp().mean().item())


# On two cores, while the second is free

# Work is counted in weights times rows. A core does about 1e7 of it in a millisecond.
_MOST_WORK_IN_A_CALL = 1e9
"""Python sees a signal only between calls."""
_LEAST_WORK_FOR_A_THREAD = 5e6
_WORK_AFTER_A_MISS = 1e8
SPINS = 2_000_000
"""About a millisecond."""
_CALLS_BETWEEN_TRIES = 16
_FIRST_TRIES = (True, False, True, True)
"""Whether each of the first calls takes two cores. The best of them count, since a cold core starts late."""


class SecondCore:
    """Two threads that must meet at each minibatch are far slower than one if either loses its core.

    The result is the same either way. So it takes what has been quicker, and now and then tries the other.
    """

    def __init__(self) -> None:
        self._seconds = {True: math.inf, False: math.inf}
        self._calls = 0

    def is_worth_trying(self) -> bool:
        self._calls += 1
        if self._calls <= len(_FIRST_TRIES):
            return _FIRST_TRIES[self._calls - 1]
        if self._calls % _CALLS_BETWEEN_TRIES == 0:
            return not self._is_quicker()
        return self._is_quicker()

    def _is_quicker(self) -> bool:
        return self._seconds[True] < self._seconds[False]

    def note(self, was_used: bool, seconds: float) -> None:
        """`seconds` are for a unit of work. One hiccup should not change the choice, and a rare try may."""
        if self._calls <= len(_FIRST_TRIES) or self._seconds[was_used] == math.inf:
            seconds = min(seconds, self._seconds[was_used])
        else:
            old = self._seconds[was_used]
            weight = 0.15 if was_used == self._is_quicker() else 0.5
            seconds = old + weight * (min(seconds, 3 * self._seconds[not was_used]) - old)
        self._seconds[was_used] = seconds


def run_update(policy: FusedPolicy, update: PpoUpdate, second_core: SecondCore | None) -> np.ndarray:
    """Run the kernel over the minibatches, and return the log's row for each that was reached."""
    work = policy.work_for_a_row() * int(update.bounds[1])
    n_batches = len(update.log)
    done = 0
    update.patience = SPINS + work  # One net may be much the larger.
    with internals.denormals_as_zero():
        while done < n_batches and not update.log[done, STOPPED]:
            last = min(n_batches, done + 1 + int(_MOST_WORK_IN_A_CALL / work))
            if second_core is None or (last - done) * work < _LEAST_WORK_FOR_A_THREAD:
                done = policy.take_steps(update, done, last, BOTH)
                continue
            first, began = done, perf_counter()
            on_two = second_core.is_worth_trying()
            if on_two:
                done = _on_two_threads(policy, update, first, last)
                # After a missed meeting it goes on alone, but not for long: the other may be back soon.
                last = min(last, done + 1 + int(_WORK_AFTER_A_MISS / work))
            if done < last and not update.log[done, STOPPED]:
                done = policy.take_steps(update, done, last, BOTH)
            second_core.note(on_two, (perf_counter() - began) / work / max(done - first, 1))
    return update.log[: done + 1]


def _on_two_threads(policy: FusedPolicy, update: PpoUpdate, first: int, last: int) -> int:
    def train_critic() -> None:
        with internals.denormals_as_zero():
            policy.take_steps(update, first, last, CRITIC)

    update.arrivals[:] = 0
    thread = threading.Thread(target=train_critic, name="vecmask-critic")
    thread.start()
    try:
        return policy.take_steps(update, first, last, ACTOR)
    finally:
        thread.join()
