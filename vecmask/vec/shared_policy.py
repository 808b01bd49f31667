"""Each agent of each parallel env as a slot of one SB3 `VecEnv`, for a policy that they all share."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from vecmask.backends.base import NO_TRANSITION
from vecmask.envs.final_frame import FINAL_FRAME
from vecmask.envs.monitor import SB3_MONITOR, class_path
from vecmask.envs.nested import take
from vecmask.envs.pettingzoo.spaces import AgentSpaces
from vecmask.errors import VecmaskError
from vecmask.masks.options import MaskOptions
from vecmask.vec.base import HoldsMasks, resolve_indices
from vecmask.vec.multi_agent import MultiAgentVecEnv


class SharedPolicyVecEnv(HoldsMasks):
    """The slots go env by env. An env's first slot carries its `info["episode"]`.

    An absent agent's row is no transition, and is done, so that its frames and recurrent state start afresh.

    :param refuses_absence: why an absent agent is an error, if it is
    """

    def __init__(
        self, agents: MultiAgentVecEnv, identity: bool, masked: bool, refuses_absence: str = ""
    ) -> None:
        self._agents, self._teams, self._refuses_absence = agents, agents.teams, refuses_absence
        self.roster = AgentSpaces(agents.observation_spaces, agents.action_spaces, identity)
        self.slots_per_env = len(self.roster.agents)
        self.restarts = getattr(self._teams, "restarts", [])
        super().__init__(
            agents.num_envs * self.slots_per_env, self.roster.observation_space, self.roster.action_space
        )
        self._masks: MaskOptions | None = None if masked else MaskOptions("none")

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        return [own for own in self._teams.seed(seed) for _ in range(self.slots_per_env)]

    def set_options(self, options: Any = None) -> None:
        self._teams.set_options(options[:: self.slots_per_env] if isinstance(options, list) else options)

    def _slots(self, by_agent: Sequence[Any]) -> Any:
        if isinstance(by_agent[0], dict):
            return {key: self._slots([parts[key] for parts in by_agent]) for key in by_agent[0]}
        return np.stack(by_agent, axis=1).reshape(self.num_envs, *by_agent[0].shape[1:])

    def _observe(self, observations: dict[Any, Any]) -> Any:
        return self._slots([self.roster.observation(agent, obs) for agent, obs in observations.items()])

    def reset(self) -> Any:
        observations, infos = self._agents.reset()
        self.reset_infos = [info for own in zip(*infos.values(), strict=True) for info in own]
        return self._observe(observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.asarray(actions).reshape(-1, self.slots_per_env, *(self.action_space.shape or ()))

    def step_wait(self) -> VecEnvStepReturn:
        roster = self.roster
        actions = {
            agent: roster.action(agent, self._actions[:, column])
            for column, agent in enumerate(roster.agents)
        }
        observations, *columns, by_agent = self._agents.step(actions)
        rewards, terminated, truncated = (np.array(list(column.values())).T.ravel() for column in columns)
        obs, dones = self._observe(observations), terminated | truncated
        infos = [info for own in zip(*by_agent.values(), strict=True) for info in own]
        for slot, (info, is_cut_off) in enumerate(
            zip(infos, (truncated & ~terminated).tolist(), strict=True)
        ):
            info["TimeLimit.truncated"] = is_cut_off
            if NO_TRANSITION in info:
                self._check_absence(slot)
                rewards[slot], dones[slot] = 0, True
                info |= {"TimeLimit.truncated": False, "terminal_observation": take(obs, slot)}
            elif "terminal_observation" in info:
                agent = roster.agents[slot % self.slots_per_env]
                info["terminal_observation"] = roster.observation(agent, info["terminal_observation"])
                if is_cut_off and roster.has_unequal_choices:
                    info["terminal_action_mask"] = roster.mask(agent, info.get("terminal_action_mask"))
        for index, team_info in enumerate(self._agents.team_infos):
            if "episode" in team_info:
                infos[index * self.slots_per_env] |= {
                    key: team_info[key] for key in ("episode", FINAL_FRAME) if key in team_info
                }
        return obs, rewards.astype(np.float32), dones, infos

    def _check_absence(self, slot: int) -> None:
        if self._refuses_absence:
            index, column = divmod(slot, self.slots_per_env)
            raise VecmaskError(
                f"env {index}: {self.roster.agents[column]} is absent, and {self._refuses_absence}"
            )

    @property
    def mask_options(self) -> MaskOptions:
        if self._masks is None:
            if not self._agents.present:
                seeds = list(self._teams._seeds)
                self.reset()
                self._teams._seeds = seeds
            label = self._teams.get_attr("mask_label", 0)[0]
            self._masks = MaskOptions(
                "env:action_space" if label == "none" and self.roster.has_unequal_choices else label, "flags"
            )
        return self._masks

    def _read_masks(self) -> np.ndarray:
        return self._slots(
            [self.roster.mask(agent, masks) for agent, masks in self._agents.action_masks().items()]
        )

    def _per_slot(self, indices: Sequence[int], ask: Any) -> list[Any]:
        """Ask each env once, and give its answer to each of its slots."""
        envs = sorted({slot // self.slots_per_env for slot in indices})
        answers = dict(zip(envs, ask(envs), strict=True))
        return [answers[slot // self.slots_per_env] for slot in indices]

    def _get_attr(self, name: str, indices: list[int]) -> list[Any]:
        return self._per_slot(indices, lambda envs: self._teams.get_attr(name, envs))

    def _env_method(self, name: str, indices: list[int], args: Any, kwargs: Any) -> list[Any]:
        return self._per_slot(
            indices, lambda envs: self._teams.env_method(name, *args, indices=envs, **kwargs)
        )

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._env_method("set_on_game", resolve_indices(indices, self.num_envs), (attr_name, value), {})

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [class_path(wrapper_class) == SB3_MONITOR] * len(resolve_indices(indices, self.num_envs))

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self._teams.get_images()

    def close(self) -> None:
        self._agents.close()
