"""The one path by which a model picks actions outside training."""

import inspect
from typing import Any, Protocol

import numpy as np
from sb3_contrib import MaskablePPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from vecmask.envs.shapes import HasSpaces, same_shapes
from vecmask.errors import MaskError
from vecmask.nested import Obs
from vecmask.policies.sets import SetPolicy
from vecmask.vec.masker import dependent_masks


class Predictor(Protocol):
    """Anything with SB3's `predict`."""

    def predict(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, Any]: ...


def takes_masks(player: Predictor) -> bool:
    """What the player's `takes_masks` states, unless its class has since overridden `predict`."""
    for owner in (player, *type(player).__mro__):
        names = getattr(owner, "__dict__", ())
        if "takes_masks" in names or owner is MaskablePPO:
            return bool(getattr(player, "takes_masks", True))
        if "predict" in names:
            break
    return _guess_from_signature(player)


def _guess_from_signature(player: Predictor) -> bool:
    """The last resort, for a `predict` that nothing is stated about. `**kwargs` are taken to be passed on."""
    parameters = inspect.signature(player.predict).parameters
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    inherited = getattr(player, "takes_masks", isinstance(player, MaskablePPO))
    return "action_masks" in parameters or (passes_on and inherited)


def check_obeys_masks(model: object, venv: VecEnv) -> None:
    """Picking each dimension on its own would give illegal combinations."""
    is_able = getattr(model, "obeys_dependent_masks", not isinstance(model, BaseAlgorithm))
    if not is_able and (masks := dependent_masks(venv)):
        what = f"the mask {masks.label} is over combinations, and this {type(model).__name__} picks each"
        raise MaskError(f"{what} dimension on its own. Train a new vecmask.MaskablePPO on this env.")


def misfit(model: HasSpaces, env: HasSpaces) -> str | None:
    """Why the model cannot act in the env. A `SetPolicy` can, on any number of items."""
    if same_shapes(model, env):
        return None
    if isinstance(policy := getattr(model, "policy", None), SetPolicy):
        return policy.table.misfit_of(env.observation_space, env.action_space)
    return "their shapes differ"


class Actor:
    """Hands a model its masks, and carries its recurrent state from step to step."""

    def __init__(self, model: Predictor, deterministic: bool = True) -> None:
        self.model, self.deterministic, self.takes_masks = model, deterministic, takes_masks(model)
        self.state: object = None

    def act(self, obs: Obs, masks: np.ndarray | None, episode_starts: np.ndarray | None) -> np.ndarray:
        if self.takes_masks and masks is None:
            raise MaskError(
                f"{type(self.model).__name__} acts under action masks, and there are none. "
                "Use a MaskedSubprocVecEnv or MaskedDummyVecEnv, and name the source with action_mask."
            )
        options = {"state": self.state, "episode_start": episode_starts, "deterministic": self.deterministic}
        options |= {"action_masks": masks} if self.takes_masks else {}
        actions, self.state = self.model.predict(obs, **options)
        return actions
