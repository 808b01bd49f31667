"""A torch policy of the user's own, as an actor for the workers."""

import copy

import numpy as np
import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import obs_as_tensor

from vecmask.algos import cpu
from vecmask.nested import Obs, leaves, take


class TorchActor:
    """It takes one row at a time, so that no row's rounding or random draw depends on the rows beside it."""

    def __init__(self, policy: BasePolicy) -> None:
        self._policy = copy.copy(policy)
        del self._policy.optimizer

    def __call__(self, obs: Obs, masks: np.ndarray | None, seed: int, first_draw: int) -> np.ndarray:
        generator, actions = torch.default_generator, []
        before = generator.get_state()  # An env may draw from it too.
        with torch.no_grad(), cpu.lean_torch():
            for row in range(len(next(leaves(obs))[1])):
                generator.manual_seed(
                    int(np.random.SeedSequence([seed, first_draw + row]).generate_state(1)[0])
                )
                keyword = {} if masks is None else {"action_masks": masks[[row]]}
                actions.append(
                    self._policy(obs_as_tensor(take(obs, [row]), self._policy.device), **keyword)[0]
                )
        generator.set_state(before)
        return torch.cat(actions).numpy()
