"""`TeamPolicy`: a policy for each team, as one module in the joint spaces of `TeamSpaces`.

So a run has one model, one stack and one file, however many teams it has.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from gymnasium import spaces
from sb3_contrib import ppo_mask
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3 import ppo
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from vecmask.config.policies import NAMED_POLICIES, policy_row
from vecmask.envs.adapting import SpaceAdapter
from vecmask.envs.roster import TEAM, JointActions, Router, keys_of_team
from vecmask.errors import ConfigError, Problem
from vecmask.nested import Obs
from vecmask.policies.masking import masked_distribution
from vecmask.vec.vec_wrappers import safe_key

_LEAST_SIDE_FOR_A_CNN = 36


class TeamPolicy(MaskableActorCriticPolicy):
    """Hands each row to the policy of its team. Each has its own spaces, weights and optimizer.

    :param teams: each one's action space, by its name
    :param masked: the teams whose actions are choices obey masks
    :param policy: that of every team. A stock one's name stands for whichever fits a team's observations.
    :param policy_kwargs: likewise
    """

    def __init__(
        self,
        observation_space: spaces.Dict,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        teams: Mapping[str, spaces.Space],
        masked: bool,
        policy: Any,
        policy_kwargs: Mapping[str, Any],
        use_sde: bool = False,
    ) -> None:
        if use_sde:
            raise ConfigError(Problem("use_sde", "cannot be used with teams.", "Remove it.", code="conflict"))
        BasePolicy.__init__(self, observation_space, action_space)
        self.teams = list(teams)
        keys = []
        for number in range(len(teams)):
            names = keys_of_team(number, observation_space)
            keys.append({key: None if name is None else safe_key(name) for key, name in names.items()})
        self.router = Router(keys, JointActions(list(teams.values())), masked)
        members = []
        for number, own_actions in enumerate(teams.values()):
            parts: dict[Any, spaces.Space] = {
                name: observation_space[key] for key, name in keys[number].items()
            }
            own_space = parts[None] if None in parts else spaces.Dict(list(parts.items()))
            cls = _class_for(policy, own_space, self.router.takes_masks(number))
            member = cls(
                own_space, SpaceAdapter(own_space, own_actions).action_space, lr_schedule, **policy_kwargs
            )
            if hasattr(member, "action_dist"):
                member.action_dist = masked_distribution(member.action_dist)
            members.append(member)
        self.members: Any = nn.ModuleList(members)
        self.optimizer: Any = _Optimizers([member.optimizer for member in members])

    def _by_team(self, obs: Obs, masks: Any) -> Iterator[tuple[int, Tensor, Obs, dict[str, Any]]]:
        """Yield the number of each team that has rows, those rows, its observations, and any masks."""
        if masks is not None:
            masks = torch.as_tensor(masks, device=self.device).reshape(len(obs[TEAM]), -1)
        for number, rows in self.router.rows_by_team(obs):
            own_masks = self.router.masks(number, masks, rows)
            keyword = {} if own_masks is None else {"action_masks": own_masks}
            yield number, rows, self.router.observations(number, obs, rows), keyword

    def _zeros(self, obs: Obs, *shape: int) -> Tensor:
        return torch.zeros(len(obs[TEAM]), *shape, device=self.device)

    def forward(
        self, obs: Obs, deterministic: bool = False, action_masks: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        shape = self.action_space.shape or ()
        actions, values, log_probs = self._zeros(obs, *shape or [1]), self._zeros(obs, 1), self._zeros(obs)
        for number, rows, own_obs, keyword in self._by_team(obs, action_masks):
            team_actions, values[rows], log_probs[rows] = self.members[number](
                own_obs, deterministic, **keyword
            )
            self.router.put_actions(number, team_actions, actions, rows)
        if self.action_space.dtype is not None and self.action_space.dtype.kind != "f":
            actions = actions.long()
        return actions.reshape(-1, *shape), values, log_probs

    def _predict(self, observation: Obs, deterministic: bool = False, action_masks: Any = None) -> Tensor:
        return self(observation, deterministic, action_masks)[0]

    def evaluate_actions(
        self, obs: Obs, actions: Tensor, action_masks: Any = None
    ) -> tuple[Tensor, Tensor, None]:
        values, log_probs = self._zeros(obs, 1), self._zeros(obs)
        for number, rows, own_obs, keyword in self._by_team(obs, action_masks):
            member = self.members[number]
            team_actions = self.router.own_actions(number, actions, rows)
            if isinstance(member.action_space, spaces.Discrete):
                team_actions = team_actions[:, 0].long()
            values[rows], log_probs[rows], _ = member.evaluate_actions(own_obs, team_actions, **keyword)
        return values, log_probs, None

    def predict_values(self, obs: Obs, action_masks: Any = None) -> Tensor:
        values = self._zeros(obs, 1)
        for number, rows, own_obs, keyword in self._by_team(obs, action_masks):
            member = self.members[number]
            values[rows] = member.predict_values(
                own_obs, **(keyword if policy_row(member).critic_uses_masks else {})
            )
        return values


def _class_for(policy: Any, space: spaces.Space, takes_masks: bool) -> Any:
    if not isinstance(policy, str):
        return policy
    if policy in NAMED_POLICIES:
        return NAMED_POLICIES[policy].load()
    stock = ppo_mask if takes_masks else ppo
    if isinstance(space, spaces.Dict):
        return stock.MultiInputPolicy
    is_a_picture = is_image_space(space) and min((space.shape or ())[1:]) >= _LEAST_SIDE_FOR_A_CNN
    if policy == "CnnPolicy" or (policy != "MlpPolicy" and is_a_picture):
        return stock.CnnPolicy
    return stock.MlpPolicy


class _Optimizers:
    """The teams' optimizers, as the one that SB3 saves and loads. Each team's update steps its own."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._optimizers = optimizers

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"teams": [optimizer.state_dict() for optimizer in self._optimizers]}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        for optimizer, team_state in zip(self._optimizers, state["teams"], strict=True):
            optimizer.load_state_dict(team_state)
