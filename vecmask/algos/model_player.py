"""A model as a `Player`: the one path by which it acts outside training, and shows what it thinks."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from vecmask.algos.collectors import draw_seed
from vecmask.algos.learner import Learner
from vecmask.backends.contract import RolloutActor
from vecmask.envs.players import BatchMove, Memory, Move, Player, Seat
from vecmask.envs.shapes import HasSpaces, same_shapes
from vecmask.errors import MaskError, VecmaskError
from vecmask.kernels.actor import GREEDY
from vecmask.masks.given import checked_masks
from vecmask.masks.layout import MaskLayout, has_choices
from vecmask.nested import Obs, map_leaves
from vecmask.policies.masking import mask_bit_logits, mask_logits
from vecmask.policies.traits import Q_HEADS, traits_of
from vecmask.seeds import Stream, global_generators_seeded
from vecmask.vec.follower import actor_under, has_running_statistics, needs_each_step
from vecmask.vec.masker import check_obeys_masks, mask_getter

_HEADS = (*Q_HEADS, "action_net")
"""The modules of SB3's and sb3-contrib's policies that give a score for each discrete action."""


class Predictor(Protocol):
    """Anything with SB3's `predict`."""

    def predict(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, Any]: ...


class ModelPlayer(Player):
    """Plays anything with SB3's `predict`. It hands that its masks, and carries its recurrent state.

    A model that was trained without masks plays as it was trained, and its illegal actions are counted.

    :param deterministic: it takes the likeliest action, not a sample
    :param samples_by_episode: its samples depend on the episode's seed and not on the layout of the envs.
        That costs a call of `predict` for each row.
    """

    memory = Memory.LIFE
    plays_in_workers = False
    sees_preprocessed = True
    is_checked = False
    may_keep_state = False
    stream = Stream.SAMPLED_PLAY

    def __init__(
        self, model: Predictor, deterministic: bool = True, samples_by_episode: bool = False
    ) -> None:
        self.model: Any = model
        self.takes_masks = takes_masks(model)
        self.deterministic = deterministic
        self._plays_by_row = samples_by_episode and not deterministic

    @property
    def name(self) -> str:
        return type(self.model).__name__

    @property
    def mask_format(self) -> str:
        return getattr(self.model, "mask_format", "auto")

    def as_batch(self, obs: Obs) -> tuple[Obs, bool] | None:
        """Return observations as a batch, and whether they were one, if the policy takes them at any size."""
        return traits_of(self.model.policy).as_batch(obs)

    def masks_for(self, obs: Obs, masks: Any, env_layout: MaskLayout | None) -> Any:
        """Return a caller's masks, checked and as a batch."""
        if isinstance(self.model, Learner):
            return self.model.masks_for(obs, masks, env_layout)
        return checked_masks(masks, self.model.action_space, env_layout)

    def actions(
        self, obs: Obs, masks: Any, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[np.ndarray, Any]:
        """Return the actions for a batch, and the recurrent state to pass with the next one."""
        options = {"state": state, "episode_start": starts, "deterministic": deterministic}
        if self.takes_masks:
            if masks is None:
                raise MaskError(
                    f"{self.name} acts under action masks, and there are none. "
                    "Use a MaskedSubprocVecEnv or MaskedDummyVecEnv, and name the source with action_mask."
                )
            options["action_masks"] = masks
        return self.model.predict(obs, **options)

    def begin(self, seat: Seat) -> Move:
        state = None
        starts = np.ones(1, bool)

        def move(obs: Obs, mask: Any) -> Any:
            nonlocal state, starts
            batch = map_leaves(lambda part: np.asarray(part)[None], obs)
            if isinstance(mask, np.ndarray):
                mask = mask[None]
            # SB3 samples from the global generators, and a Q-learner explores with its space's.
            seed = int(seat.rng.integers(2**31))
            self.model.action_space.seed(seed)
            with global_generators_seeded(seed):
                actions, state = self.actions(batch, mask, state, starts, self.deterministic)
            starts = np.zeros(1, bool)
            return actions[0]

        return move

    def batch_move(self, venv: VecEnv) -> BatchMove | None:
        model = getattr(self.model, "model", self.model)  # An `Agent` can obey only what its model can.
        if hasattr(model, "predict") and takes_masks(model):
            check_obeys_masks(model, venv)
        if self._plays_by_row:
            return None
        state = None

        def move(obs: Obs, masks: Any, starts: np.ndarray) -> np.ndarray:
            nonlocal state
            actions, state = self.actions(obs, masks, state, starts, self.deterministic)
            return actions

        return move

    def compiled_actor(self, venv: VecEnv, obs: Obs) -> RolloutActor | None:
        model = self.model
        if self._plays_by_row or not isinstance(model, Learner):
            return None
        if has_running_statistics(venv) or any(needs_each_step(venv)) or misfit(model, venv):
            return None
        if model.takes_masks and mask_getter(venv) is None:
            return None
        policy = model.compiled_actor(self.deterministic)
        if policy is None:
            return None
        seed = GREEDY if self.deterministic else draw_seed()
        return actor_under(venv, policy, obs, seed, model.takes_masks)

    def probabilities(self, obs: Obs, masks: Any, state: Any = None) -> np.ndarray:
        probabilities = self._ask(traits_of(self.model.policy).probabilities, obs, masks, state)
        if probabilities is not None:
            return probabilities
        if has_choices(self.model.action_space):
            what = f"this {self.name} picks among too many combinations to list a probability for each."
        else:
            what = f"this {self.name} has continuous actions, and so no probability for each."
        raise VecmaskError(f"{what} To sample actions, call predict with deterministic=False.")

    def values(self, obs: Obs, masks: Any, state: Any = None) -> np.ndarray:
        if not getattr(self.model, "has_critic", True):
            raise VecmaskError(
                f"this {self.name} has no values: it was trained in groups, with no critic. "
                "For one that has them, train with group_size: null."
            )
        values = self._ask(traits_of(self.model.policy).values, obs, masks, state)
        if values is not None:
            return values
        if state is not None:
            what = f"this {self.name}'s critic has an LSTM of its own, whose state predict does not keep."
            raise VecmaskError(
                f"{what} Leave out state, for the value at the start of an episode. For any step, train with "
                'policy_kwargs: "dict(shared_lstm=True, enable_critic_lstm=False)".'
            )
        raise VecmaskError(f"this {self.name} has no values: it has no critic of observations alone.")

    def _ask(self, question: Callable[..., Any], obs: Obs, masks: Any, state: Any) -> np.ndarray | None:
        """Return the policy's answer for a batch in its own spaces, or None if it has none."""
        policy = self.model.policy
        policy.set_training_mode(False)
        if isinstance(masks, np.ndarray) and not masks.flags.writeable:  # Torch would warn of it.
            masks = masks.copy()
        with torch.no_grad():
            answer = question(policy.obs_to_tensor(obs)[0], masks, state)
        if answer is None:
            return None
        return answer.cpu().numpy()


def takes_masks(model: Predictor) -> bool:
    """Return what the model's `takes_masks` states, unless its class has since overridden `predict`."""
    for owner in (model, *type(model).__mro__):
        names = getattr(owner, "__dict__", ())
        if "takes_masks" in names or owner is MaskablePPO:
            return bool(getattr(model, "takes_masks", True))
        if "predict" in names:
            break
    # Nothing is stated about this `predict`, so its signature decides. `**kwargs` are taken to be passed on.
    parameters = inspect.signature(model.predict).parameters
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    inherited = getattr(model, "takes_masks", isinstance(model, MaskablePPO))
    return "action_masks" in parameters or (passes_on and inherited)


def misfit(model: HasSpaces, env: HasSpaces) -> str | None:
    """Say why the model cannot act in the env, or return None if it can."""
    if same_shapes(model, env):
        return None
    return traits_of(getattr(model, "policy", None)).misfit(env.observation_space, env.action_space)


class UnderMasks:
    """Stands in for a model that was trained without masks, where it must obey them, as an opponent must.

    It acts as the model would if the illegal actions did not exist.
    """

    takes_masks = True

    def __init__(self, model: BaseAlgorithm) -> None:
        self._model = model
        self._head = next(getattr(model.policy, name) for name in _HEADS if hasattr(model.policy, name))

    def predict(self, obs: Obs, action_masks: np.ndarray, **options: Any) -> tuple[np.ndarray, Any]:
        with self._head.register_forward_hook(partial(_masked_scores, torch.tensor(action_masks))):
            return self._model.policy.predict(obs, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _masked_scores(
    masks: torch.Tensor, head: torch.nn.Module, inputs: object, scores: torch.Tensor
) -> torch.Tensor:
    if scores.shape[-1] < masks.shape[1]:
        return mask_bit_logits(scores, masks)
    # QR-DQN has a row of scores for each quantile.
    rows = scores.reshape(-1, scores.shape[-1])
    return mask_logits(rows, masks.repeat_interleave(len(rows) // len(masks), 0)).reshape(scores.shape)
