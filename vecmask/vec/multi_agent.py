"""Batches by agent, for people who write their own multi-agent algorithm."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from vecmask.backends.contract import Info, StepBatch
from vecmask.backends.shared_policy import AgentSlots
from vecmask.envs.infos import NO_TRANSITION, set_aside
from vecmask.envs.parallel import ParallelToGym
from vecmask.errors import WorkerError
from vecmask.masks.options import MaskOptions
from vecmask.vec.adapter import BackendVecEnv, infos_with_endings
from vecmask.vec.vec_envs import MaskedSubprocVecEnv

ByAgent = dict[Any, Any]


class MultiAgentVecEnv:
    """K PettingZoo parallel envs across processes. Values come and go as `{agent: array(K, ...)}`.

    An env is reset in the step that its last agent is done in, and that step gives the new episode's
    observations. `infos[agent][k]` is the agent's info in env k. It has `terminal_observation` where the
    agent is done, and `no_transition` where it was absent, so that its action was ignored.
    `present[agent][k]` says whether the agent is to act on the last observations.

    :param env_fns: functions that each make one env. They are called in the workers.
    :param n_workers: how many processes share the envs. The default follows the usable cores.
    :param action_mask: as for `MaskedSubprocVecEnv`. A function takes the env, and the agent if it likes.
    :param action_mask_format: "auto", "flags" or "indices"
    :param on_empty_mask: "error", "allow_all" or "end_episode"
    :param backend_options: `start_method`, `step_timeout` and `max_restarts`, as for `MaskedSubprocVecEnv`

    Example::

        from mpe2 import simple_spread_v4

        venv = vecmask.MultiAgentVecEnv([simple_spread_v4.parallel_env] * 4)
        observations, infos = venv.reset(seed=0)
        actions = {agent: masks.argmax(axis=1) for agent, masks in venv.action_masks().items()}
        observations, rewards, terminations, truncations, infos = venv.step(actions)
        venv.close()
    """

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
        venv = MaskedSubprocVecEnv(
            [partial(ParallelToGym, env_fn, masks) for env_fn in env_fns],
            n_workers=n_workers,
            action_mask=action_mask,
            **backend_options,
        )
        self._attach(venv)

    @classmethod
    def over(cls, teams: BackendVecEnv) -> "MultiAgentVecEnv":
        """Return the same batches from any of vecmask's VecEnvs whose envs are `ParallelToGym`s."""
        venv = cls.__new__(cls)
        venv._attach(teams)
        return venv

    def _attach(self, teams: BackendVecEnv) -> None:
        self.teams = teams
        self.num_envs = teams.num_envs
        self._slots = AgentSlots(teams.backend)
        packing = self._slots.packing
        self.observation_spaces = packing.observation_spaces
        self.action_spaces = packing.action_spaces
        self.possible_agents = packing.agents
        self.present: dict[Any, np.ndarray] = {}

    def observation_space(self, agent: Any) -> gym.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: Any) -> gym.Space:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Info | None = None) -> tuple[ByAgent, ByAgent]:
        """Return observations and infos. Env k gets `seed + k`."""
        seeds = None if seed is None else [seed + index for index in range(self.num_envs)]
        batch = self._unpack(self.teams.backend.reset(seeds, [options] * self.num_envs), is_reset=True)
        return batch.obs, self._by_agent(list(batch.reset_infos.values()))

    def step(self, actions: Mapping[Any, Any]) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        """Return observations, rewards, terminations, truncations and infos."""
        if not self.present:
            raise WorkerError("there is no episode to step yet: call reset() first.")
        missing = [agent for agent, present in self.present.items() if agent not in actions and present.any()]
        if missing:
            raise ValueError(f"step() got no actions for {missing}, which are present.")
        self.teams.backend.send(self._slots.pack(actions, self.num_envs))
        batch = self._unpack(self.teams.backend.recv())
        for info in batch.infos:
            set_aside(info, NO_TRANSITION)
        rewards, terminations, truncations = map(self._by_agent, batch[1:4])
        return batch.obs, rewards, terminations, truncations, self._by_agent(infos_with_endings(batch))

    def _unpack(self, packed: StepBatch, is_reset: bool = False) -> StepBatch:
        batch = self._slots.unpack(packed, is_reset)
        self.present = self._by_agent(self._slots.present.flatten())
        return batch

    def _by_agent(self, slots: np.ndarray | list[Info]) -> ByAgent:
        return {agent: slots[at :: len(self.action_spaces)] for at, agent in enumerate(self.possible_agents)}

    def action_masks(self) -> dict[Any, np.ndarray]:
        """Return bool `(K, n)` for each agent with discrete actions: all true with no mask, or if absent."""
        if not self.present:
            raise WorkerError("there is no observation to mask yet: call reset() first.")
        return {agent: masks.copy() for agent, masks in self._slots.masks.items()}

    def close(self) -> None:
        self.teams.close()
