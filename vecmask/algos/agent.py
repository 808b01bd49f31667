"""A trained policy for a program of the user's own: raw observations in, an action out."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from vecmask import nested
from vecmask.algos.acting import Actor
from vecmask.algos.base import Learner
from vecmask.envs.adapting import SpaceAdapter
from vecmask.envs.pettingzoo.spaces import AgentSpaces
from vecmask.envs.preprocessing import with_new_frame
from vecmask.errors import MaskError, VecmaskError, one_line
from vecmask.masks.arrays import as_array
from vecmask.masks.given import one_for_each
from vecmask.masks.layout import MaskLayout
from vecmask.nested import Obs
from vecmask.policies.sets import SetPolicy
from vecmask.vec.keys import with_safe_keys
from vecmask.vec.masker import checked_masks


class State(NamedTuple):
    """What an agent remembers of its episodes. Hand it back to `predict` unchanged.

    :param frames: the stacked frames of each part of the observation, or None
    :param recurrent: the LSTM's hidden and cell states, or None

    Example::

        from vecmask.algos.agent import Agent
        model = vecmask.MaskableRecurrentPPO("MlpLstmPolicy", gym.make("Taxi-v4"))
        action, state = Agent(model).predict(0, [1] * 6)
        hidden, cell = state.recurrent
    """

    frames: dict[Any, np.ndarray] | None
    recurrent: Any


class Agent:
    """A model with its run's preprocessing: padding, adapted spaces, normalisation and frame stacking.

    `load` returns one. It keeps nothing between calls, so it can play any number of games.

    :param model: an SB3 model; `.takes_masks` says whether it needs masks
    :param normalizer: the `VecNormalize` of its training
    :param n_stack: how many frames it sees at once
    :param roster: the spaces of a PettingZoo env's agents
    :param adapter: the env's own spaces, if the model has others

    Example::

        from vecmask.algos.agent import Agent
        agent = Agent(vecmask.PPO("MlpPolicy", "CartPole-v1"))
        print(agent.takes_masks)
    """

    def __init__(
        self,
        model: BaseAlgorithm,
        normalizer: VecNormalize | None = None,
        n_stack: int = 1,
        roster: AgentSpaces | None = None,
        adapter: SpaceAdapter | None = None,
    ) -> None:
        self.model, self.normalizer, self.n_stack, self.roster = model, normalizer, n_stack, roster
        self.adapter = adapter or SpaceAdapter(spaces.Space(), model.action_space)
        self._actor = Actor(model)
        self.takes_masks = self._actor.takes_masks
        self.parts: dict[Any, spaces.Space] = nested.parts(model.observation_space)
        # The env's own, where they are known. A model's do not tell on which axis an image had its channels.
        self.raw_shapes: list[tuple[int, ...]] = []

    def predict(
        self,
        obs: Obs,
        action_masks: Any = None,
        state: State | None = None,
        episode_start: Any = None,
        deterministic: bool = True,
        *,
        agent: Any = None,
    ) -> tuple[np.ndarray, State | None]:
        """Actions for one observation or a batch, and the state to pass with the next one.

        Both are in the env's own spaces. A batch of Tuple or Dict actions is an array of objects.

        :param obs: as the env gives it, after any `env_wrapper`
        :param action_masks: flags or the legal actions, as the env gives them. For dependent choices, its
            table, its list of combinations or its method `next_action_mask`. For a batch, a list of those.
        :param state: None at the start of an episode. It stays None without frame stacking or an LSTM.
        :param episode_start: where in a batch a new episode has begun
        :param deterministic: take the likeliest action, not a sample
        :param agent: whose turn it is, if the agents of a PettingZoo env differ

        Example::

            from vecmask.algos.agent import Agent
            env = gym.make("Taxi-v4")
            obs, info = env.reset()
            action, state = Agent(vecmask.MaskablePPO("MlpPolicy", env)).predict(obs, info["action_mask"])
        """
        roster = self._agent_spaces_for(agent)
        if roster is not None:
            obs = roster.observation(agent, obs)
            if roster.has_unequal_choices:
                action_masks = self._padded_masks(action_masks, roster, agent)
        parts, is_batch = self._as_batch(with_safe_keys(self._adapted(obs)))
        count = len(next(iter(parts.values())))
        is_start = state is None or (False if episode_start is None else episode_start)
        starts = np.broadcast_to(np.asarray(is_start, dtype=bool), count)
        if self.normalizer is not None:
            parts = nested.parts(self.normalizer.normalize_obs(parts.get(None, parts)))
        if self.n_stack > 1:
            parts = {key: self._stacked(key, part, state, starts) for key, part in parts.items()}
        self._actor.state, self._actor.deterministic = state and state.recurrent, deterministic
        actions = self._actor.act(
            parts.get(None, parts), self._checked_masks(action_masks, parts, count), starts
        )
        actions = self.adapter.actions(actions)
        actions = actions if roster is None else roster.action(agent, actions)
        remembers = self.n_stack > 1 or self._actor.state is not None
        state = State(parts if self.n_stack > 1 else None, self._actor.state) if remembers else None
        return actions if is_batch else actions[0], state

    def _adapted(self, obs: Obs) -> Obs:
        if not self.adapter.leaves and isinstance(obs, dict) and dict in map(type, obs.values()):
            return {
                "_".join(map(str, path)): leaf for path, leaf in nested.leaves(obs)
            }  # As EnvPool's backend.
        try:
            return self.adapter.observation(obs)
        except (LookupError, TypeError, ValueError) as error:
            what = f"the observation is not one of {self.adapter.arguments[0]}, nor a batch of those"
            raise VecmaskError(f"{what}: {one_line(error)}") from error

    def _agent_spaces_for(self, agent: Any) -> AgentSpaces | None:
        if self.roster is None or self.roster.treats_all_alike:
            return None
        if agent not in self.roster.agents:
            raise VecmaskError(f"this policy tells agents apart: pass agent=, one of {self.roster.agents}.")
        return self.roster

    def _padded_masks(self, masks: Any, roster: AgentSpaces, agent: Any) -> np.ndarray:
        """Return one agent's masks as flags of the space that all the agents share."""
        if masks is None:
            return roster.mask(agent, None)
        array = as_array(masks)
        is_padded = array is not None and array.shape[-1:] == (MaskLayout(roster.action_space).width,)
        space = roster.action_space if is_padded else roster.action_spaces[agent]
        flags = checked_masks(masks, space, None, getattr(self.model, "mask_format", "auto"))
        return roster.mask(agent, flags)

    def _checked_masks(self, masks: Any, parts: dict[Any, Obs], count: int) -> Any:
        name = type(self.model).__name__
        if masks is None and self.takes_masks:
            what = f"this {name} was trained with action masks, and would act illegally without"
            raise MaskError(f"{what}: pass action_masks.")
        if masks is not None and not self.takes_masks:
            what = f"this {name} was trained without action masks, and cannot obey them"
            raise MaskError(f"{what}: leave out action_masks.")
        if masks is None:
            return None
        if isinstance(self.model, Learner):
            flags = self.model.masks_for(parts.get(None, parts), masks, self.adapter.layout)
        else:
            flags = checked_masks(masks, self.model.action_space, self.adapter.layout)
        return one_for_each(flags, count)

    def obs_rms(self, key: Any) -> RunningMeanStd | None:
        """The mean and variance that this part is normalised with, if it is."""
        obs_rms = self.normalizer.obs_rms if self.normalizer and self.normalizer.norm_obs else {}
        return nested.parts(obs_rms).get(key)

    def frame_shapes(self, key: Any) -> list[tuple[tuple[int, ...], int]]:
        """The shapes that one raw frame of this part can have, each with the axis that frames stack on."""
        shape, n = self.parts[key].shape or (), self.n_stack
        if is_image_space(self.parts[key]):  # The policy has its channels first, whatever the env has.
            return [((*shape[1:], shape[0] // n), -1), ((shape[0] // n, *shape[1:]), -3)]
        return [((*shape[:-1], shape[-1] // n) if shape else (), -1)]

    def _as_batch(self, obs: Obs) -> tuple[dict[Any, Obs], bool]:
        if isinstance(policy := self.model.policy, SetPolicy) and self.n_stack == 1:
            batch, is_batch = policy.table.as_batch(obs)
            return nested.parts(batch), is_batch
        parts, leading = {}, set()
        for key in self.parts:
            if (key is None) == isinstance(obs, dict) or (key is not None and key not in obs):
                raise VecmaskError(f"the observation lacks the parts of {self.model.observation_space}.")
            value = np.asarray(obs if key is None else obs[key])
            shapes = [shape for shape, _ in self.frame_shapes(key)]
            shape = next((shape for shape in shapes if shape in (value.shape, value.shape[1:])), None)
            if shape is None and shapes == [(1,)] and value.ndim <= 1:  # A scalar of EnvPool's.
                value, shape = value[..., None], (1,)
            if shape is None:
                raise VecmaskError(
                    f"the observation{[key] if key else ''} has the shape {value.shape}; "
                    f"expected {shapes[0]}, or a batch of those. Apply the run's env_wrapper first."
                )
            leading.add(value.shape[: value.ndim - len(shape)])
            parts[key] = value.reshape(-1, *shape)
        counts = {shape[0] if shape else 1 for shape in leading}
        if len(counts) > 1:
            raise VecmaskError(f"the observation's parts have different numbers of rows: {sorted(counts)}.")
        return parts, () not in leading

    def _stacked(self, key: Any, frame: np.ndarray, state: State | None, starts: np.ndarray) -> np.ndarray:
        axis = dict(self.frame_shapes(key))[frame.shape[1:]]
        if state is None or state.frames is None:
            return np.concatenate([np.zeros_like(frame)] * (self.n_stack - 1) + [frame], axis)
        return with_new_frame(state.frames[key].astype(frame.dtype, copy=False), frame, axis, starts)
