"""Behaviour cloning: fit an actor-critic policy to a rule's actions, and its critic to their returns."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.utils import explained_variance, obs_as_tensor
from torch import Tensor, nn

from vecmask.algos import internals
from vecmask.algos.internals import without_dynamo
from vecmask.masks.layout import MaskLayout
from vecmask.nested import Obs, take
from vecmask.policies.traits import traits_of

_BATCH_SIZE = 256
_LEARNING_RATE = 5e-3
_HELD_OUT = 0.1
_MOST_EPOCHS = 40
_LEAST_UPDATES_IN_AN_EPOCH = 20
_MOST_SETBACKS = 3
_LEAST_GAIN = 2e-3
"""After an epoch that takes less than this off the held-out loss, the learning rate falls to a third."""


class Demonstrations(NamedTuple):
    """A row for each step of each env, in the order of time. `is_expert` is false for a random action."""

    observations: Obs
    masks: np.ndarray | None
    actions: np.ndarray
    returns: np.ndarray
    is_expert: np.ndarray


class Clone(NamedTuple):
    """On held-out steps: how often its likeliest action is the rule's, and how good its critic is."""

    agreement: float
    explained_variance: float


@np.errstate(all="ignore")
def clone(policy: Any, data: Demonstrations, on_update: Callable[[], None], has_critic: bool = True) -> Clone:
    """Change the weights in place. The policy's own optimizer is left as new."""
    traits = traits_of(policy)
    rows = np.arange(len(data.actions))
    trained, held_out = np.split(rows, [len(rows) - math.ceil(_HELD_OUT * len(rows))])
    mean, std = float(data.returns.mean()), float(data.returns.std()) or 1.0

    def observations(rows: np.ndarray) -> Obs:
        return obs_as_tensor(take(data.observations, rows), policy.device)

    def masks(rows: np.ndarray) -> np.ndarray | None:
        return None if data.masks is None else data.masks[rows]

    def distribution(rows: np.ndarray) -> Any:
        return policy.get_distribution(observations(rows), masks(rows))

    def negative_log_likelihood(rows: np.ndarray) -> Tensor:
        return -distribution(rows).log_prob(torch.as_tensor(data.actions[rows], device=policy.device)).mean()

    def values(rows: np.ndarray) -> Any:
        return traits.values(observations(rows), masks(rows))

    def value_error(rows: np.ndarray) -> Tensor:
        targets = torch.as_tensor((data.returns[rows] - mean) / std, device=policy.device)
        return nn.functional.mse_loss(values(rows), targets)

    if traits.row.scales_observations and data.masks is not None:
        some = np.random.permutation(trained)[: 8 * _BATCH_SIZE]
        traits.take_in(take(data.observations, some), data.masks[some])
    with internals.lean_torch():
        # What the two share is the actor's: fitting the critic must not undo it.
        negative_log_likelihood(held_out[:2]).backward()
        actor = [weights for weights in policy.parameters() if weights.grad is not None]
        critic = [
            weights for weights in policy.parameters() if weights.grad is None and weights.requires_grad
        ]
        _fit(policy, actor, negative_log_likelihood, trained, held_out, on_update)
        if has_critic:
            _fit(policy, critic, value_error, trained, held_out, on_update)
        with torch.no_grad():
            # From standard scores back to returns, which Adam would take long to reach by itself.
            *_, head = (layer for layer in policy.value_net.modules() if isinstance(layer, nn.Linear))
            head.weight.mul_(std)
            head.bias.mul_(std).add_(mean)
            batches = _batches(held_out)
            modes = np.concatenate([distribution(rows).mode().cpu() for rows in batches])
            predicted = np.concatenate([values(rows).cpu() for rows in batches])
    layout = MaskLayout(policy.action_space)
    agrees = (layout.choices(modes) == layout.choices(data.actions[held_out])).all(1)
    agreement = float(agrees[data.is_expert[held_out]].mean())
    if not has_critic:
        return Clone(agreement, math.nan)
    return Clone(agreement, explained_variance(predicted, data.returns[held_out]))


def _batches(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, math.ceil(len(rows) / _BATCH_SIZE))


def _fit(
    policy: Any,
    parameters: Sequence[nn.Parameter],
    loss_of: Callable[[np.ndarray], Tensor],
    trained: np.ndarray,
    held_out: np.ndarray,
    on_update: Callable[[], None],
) -> None:
    """Run Adam with early stopping, and end on the weights that did best on the held-out rows."""
    with without_dynamo():
        optimizer = torch.optim.Adam(parameters, _LEARNING_RATE)
    trained = np.resize(trained, max(len(trained), _LEAST_UPDATES_IN_AN_EPOCH * _BATCH_SIZE))
    best, best_weights = math.inf, copy.deepcopy(policy.state_dict())
    setbacks = 0
    for _ in range(_MOST_EPOCHS):
        policy.set_training_mode(True)
        with internals.lean_torch(optimizer):
            for rows in _batches(np.random.permutation(trained)):
                policy.zero_grad()
                loss_of(rows).backward(inputs=parameters)
                optimizer.step()
                on_update()
        policy.set_training_mode(False)
        with torch.no_grad():
            loss = float(np.mean([loss_of(rows).item() for rows in _batches(held_out)]))
        if not loss < best - _LEAST_GAIN:
            setbacks += 1
            optimizer.param_groups[0]["lr"] /= 3
        if loss < best:
            best, best_weights = loss, copy.deepcopy(policy.state_dict())
        if setbacks > _MOST_SETBACKS:
            break
    policy.load_state_dict(best_weights)
    policy.zero_grad()
