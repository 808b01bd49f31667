"""Between a PPO model and one fused update: the kernel's arguments, its losses, and SB3's log of them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

import numpy as np
from sb3_contrib.common.maskable.buffers import MaskableRolloutBuffer
from stable_baselines3.common.utils import explained_variance

from vecmask.algos.fused.ppo_update import FusedPolicy
from vecmask.algos.valid_rows import ValidRows
from vecmask.kernels.arguments import (
    APPROX_KL,
    CLIP_FRACTION,
    ENTROPY,
    POLICY_LOSS,
    STOPPED,
    VALUE_LOSS,
    PpoUpdate,
)

if TYPE_CHECKING:
    from vecmask.algos.ppo import BasePPO


def update_of(model: "BasePPO", fused: FusedPolicy, data: ValidRows, progress: float) -> PpoUpdate:
    """The kernel's arguments, with the schedules at this share of training left."""
    buffer = data.buffer
    masks = cast(MaskableRolloutBuffer, buffer).action_masks if model.takes_masks else None
    rollout = fused.rollout(data.size, buffer.observations, masks, buffer.actions)
    rollout.log_probs[:], rollout.values[:] = buffer.log_probs.ravel(), buffer.values.ravel()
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
        target_kl=math.inf if model.target_kl is None else model.target_kl,
        log=np.zeros((starts.size, STOPPED + 1), np.float32),
        arrivals=np.zeros(2 * starts.size, np.int64),
        patience=0,
    )


@contextmanager
def undone_on_error(fused: FusedPolicy) -> Iterator[None]:
    """On a signal too: the model is as it was before the update, or after it."""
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
    """That of the last minibatch. NaN if anything that the update has written is not finite."""
    last = log[-1]
    if not all(np.isfinite(array).all() for array in (last, *fused.adam.arrays())):
        return math.nan
    return float(last[POLICY_LOSS] - model.ent_coef * last[ENTROPY] + model.vf_coef * last[VALUE_LOSS])


def epochs_in(log: np.ndarray, data: ValidRows) -> int:
    """How many were begun. `target_kl` may have ended the last one early."""
    return math.ceil(len(log) / (len(data.bounds) - 1))


def record_update(model: "BasePPO", update: PpoUpdate, log: np.ndarray, data: ValidRows) -> None:
    """Under the stock class's keys. `log` has a row for each minibatch."""
    epoch, in_last_epoch = divmod(len(log) - 1, len(data.bounds) - 1)
    if log[-1, STOPPED] and model.verbose >= 1:
        print(f"Early stopping in epoch {epoch}: approx_kl is {log[-1, APPROX_KL]:.2f}.")
    record, means = model.logger.record, log.mean(0, np.float64).tolist()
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
