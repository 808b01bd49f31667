"""Batches by agent, for people who write their own multi-agent algorithm."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from vecmask.backends.base import NO_TRANSITION
from vecmask.envs.nested import take
from vecmask.envs.pettingzoo.parallel import PRESENT, REWARD, TERMINATED, TRUNCATED, Packing, ParallelToGym
from vecmask.errors import WorkerError
from vecmask.masks.options import MaskOptions
from vecmask.vec.backends import MaskedSubprocVecEnv
from vecmask.vec.base import MaskedVecEnv

ByAgent = dict[Any, Any]


class MultiAgentVecEnv:
    """K PettingZoo parallel envs across processes. Values come and go as `{agent: array(K, ...)}`.

    An env is reset in the step that its last agent is done in, and that step gives the new episode's
    observations. `infos[agent][k]` is the agent's info in env k. It has `terminal_observation` where the
    agent is done, and `no_transition` where it was absent, so that its action was ignored.

    :param env_fns: functions that each make one env. They are called in the workers.
    :param backend_options: `start_method`, `step_timeout` and `max_restarts`, as for `MaskedSubprocVecEnv`
    """

    present: dict[Any, np.ndarray]
    """For each agent, the envs in which it is to act on the last observations."""

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        *,
        n_workers: int | None = None,
        action_mask: str | Callable[..., Any] = "auto",
        action_mask_format: str = "auto",
        on_empty_mask: str = "error",
        **backend_options: Any,
    ) -> None:
        masks = MaskOptions(action_mask, action_mask_format, on_empty_mask)
        teams = [partial(ParallelToGym, env_fn, masks) for env_fn in env_fns]
        self._attach(MaskedSubprocVecEnv(teams, n_workers=n_workers, action_mask="none", **backend_options))

    @classmethod
    def over(cls, teams: MaskedVecEnv) -> "MultiAgentVecEnv":
        """The same, over any backend whose envs are `ParallelToGym`s."""
        venv = cls.__new__(cls)
        venv._attach(teams)
        return venv

    def _attach(self, teams: MaskedVecEnv) -> None:
        self.teams, self.num_envs = teams, teams.num_envs
        self.observation_spaces, self.action_spaces = teams.get_attr("agent_spaces", 0)[0]
        self._packing = Packing(self.observation_spaces, self.action_spaces)
        self.possible_agents = self._packing.agents
        self.present = {}

    def observation_space(self, agent: Any) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: Any) -> Any:
        return self.action_spaces[agent]

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[ByAgent, ByAgent]:
        """Env k gets `seed + k`."""
        if seed is not None:
            self.teams.seed(seed)
        if options:
            self.teams.set_options(options)
        return self._observe(self.teams.reset()), self._infos(self.teams.reset_infos)

    def step(self, actions: Mapping[Any, Any]) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        """Observations, rewards, terminations, truncations and infos."""
        if not self.present:
            raise WorkerError("there is no episode to step yet: call reset() first.")
        packed: Any
        packed, _, ended, self.team_infos = self.teams.step(self._pack(actions))
        acted, status, infos = self._present, packed["status"].copy(), self._infos(self.team_infos)
        for index in ended.nonzero()[0].tolist():
            status[index] = self.team_infos[index]["terminal_observation"]["status"]
            if self.team_infos[index].get(NO_TRANSITION):  # Its worker was rebuilt.
                status[index], acted[:, index] = 0, False
        rewards, terminated, truncated = (status[:, row].T for row in (REWARD, TERMINATED, TRUNCATED))
        terminated, truncated, observations = terminated != 0, truncated != 0, self._observe(packed)
        for column, index in zip(*(terminated | truncated | ~acted).nonzero(), strict=True):
            agent = self.possible_agents[column]
            if not acted[column, index]:
                infos[agent][index][NO_TRANSITION] = True
            elif ended[index]:
                final = self._packing.observation_of(agent, self.team_infos[index]["terminal_observation"])
                infos[agent][index]["terminal_observation"] = final
            else:
                infos[agent][index]["terminal_observation"] = take(observations[agent], index)
        by_agent = (
            dict(zip(self.possible_agents, rows, strict=True)) for rows in (rewards, terminated, truncated)
        )
        return observations, *by_agent, infos  # type: ignore[return-value]

    def action_masks(self) -> dict[Any, np.ndarray]:
        """Bool `(K, n)` for each agent with discrete actions. All true where it has no mask, or is absent."""
        return {
            agent: self._masks[:, columns].copy() for agent, columns in self._packing.mask_columns.items()
        }

    def _pack(self, actions: Mapping[Any, Any]) -> Any:
        packing = self._packing
        if missing := [
            agent for agent, present in self.present.items() if agent not in actions and present.any()
        ]:
            raise ValueError(f"step() got no actions for {missing}, which are present.")
        if not packing.packs_actions:
            return [
                {agent: take(batch, index) for agent, batch in actions.items()}
                for index in range(self.num_envs)
            ]
        packed = np.zeros((self.num_envs, *(self.teams.action_space.shape or ())))
        for agent, batch in actions.items():
            columns, batch = packed[:, packing.action_columns[agent]], np.asarray(batch)
            if batch.size != columns.size or batch.shape[:1] != (self.num_envs,):
                expected = (self.num_envs, *self.action_spaces[agent].shape)
                raise ValueError(
                    f"step() got actions of shape {batch.shape} for {agent}; expected {expected}."
                )
            columns[...] = batch.reshape(columns.shape)
        return packed

    def _observe(self, packed: Any) -> ByAgent:
        self._masks, self._present = packed["masks"], packed["status"][:, PRESENT].T != 0
        self.present = dict(zip(self.possible_agents, self._present.copy(), strict=True))
        return {agent: self._packing.observation_of(agent, packed) for agent in self.possible_agents}

    def _infos(self, team_infos: Sequence[dict[str, Any]]) -> ByAgent:
        infos: ByAgent = {agent: [{} for _ in team_infos] for agent in self.possible_agents}
        for index, team_info in enumerate(team_infos):
            for agent, info in team_info.get("agents", {}).items():
                infos[agent][index].update(info)
        return infos

    def close(self) -> None:
        self.teams.close()
