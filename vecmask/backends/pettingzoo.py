"""PettingZoo's parallel envs, over any backend whose envs are `ParallelToGym`s."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from vecmask.backends.base import Actions, Backend, BackendConfig, Info, Options, Seeds, StepBatch
from vecmask.config.algorithms import ABLE_TO_SKIP
from vecmask.config.run_config import RunConfig
from vecmask.envs.final_frame import FINAL_FRAME
from vecmask.envs.nested import map_leaves, take
from vecmask.envs.pettingzoo.parallel import PRESENT, Packing
from vecmask.envs.pettingzoo.spaces import AgentSpaces
from vecmask.errors import Problem, VecmaskError
from vecmask.masks.discovery import Finding
from vecmask.masks.options import MaskOptions

# Their agents die, but a short probe at random may not show it.
_KNOWN_TO_LOSE_AGENTS = ("knights_archers_zombies", "multiwalker", "warlords", "magent")


class AgentBatches:
    """Packs the agents' actions for the backend, and splits its batches into one for each agent."""

    def __init__(self, envs: Backend) -> None:
        self.packing, self._envs = Packing(*envs.get_attr("agent_spaces", [0])[0]), envs
        self.present = np.zeros((len(self.packing.agents), envs.num_envs), bool)

    def pack(self, actions: Mapping[Any, Any], n_envs: int) -> Actions:
        packing = self.packing
        if not packing.packs_actions:
            return [
                {agent: take(batch, index) for agent, batch in actions.items()} for index in range(n_envs)
            ]
        packed = np.zeros((n_envs, *(self._envs.action_space.shape or ())))
        for agent, batch in actions.items():
            columns, batch = packed[:, packing.action_columns[agent]], np.asarray(batch)
            if batch.size != columns.size or batch.shape[:1] != (n_envs,):
                expected = (n_envs, *(packing.action_spaces[agent].shape or ()))
                raise ValueError(
                    f"step() got actions of shape {batch.shape} for {agent}; expected {expected}."
                )
            columns[...] = batch.reshape(columns.shape)
        return packed

    def split(self, packed: StepBatch, is_reset: bool = False) -> dict[Any, StepBatch]:
        """An agent's row is valid where it has acted or, after a reset, where it is there from the start."""
        packing, status = self.packing, packed.obs["status"].copy()
        present = status[:, PRESENT].T != 0
        valid, self.present = (present if is_reset else self.present) & packed.valid, present
        for index, final in packed.final_obs.items():
            status[index] = final["status"]
        status[~packed.valid] = 0
        rewards, (terminated, truncated) = status[:, 0].T, status[:, 1:PRESENT].transpose(1, 2, 0) != 0
        by_agent = {}
        for column, agent in enumerate(packing.agents):
            flags = packing.mask_columns.get(agent)
            obs, masks = packing.observation_of(agent, packed.obs), flags and packed.obs["masks"][:, flags]
            ends = rewards[column], terminated[column], truncated[column]
            infos = [dict(info["agents"].get(agent, ())) if "agents" in info else {} for info in packed.infos]
            firsts = {
                i: dict(info.get("agents", {}).get(agent, ())) for i, info in packed.reset_infos.items()
            }
            by_agent[agent] = StepBatch(obs, *ends, masks, valid[column], {}, {}, infos, firsts)
        for column, index in np.argwhere((terminated | truncated) & valid).tolist():
            batch, final = by_agent[agent := packing.agents[column]], packed.final_obs.get(index)
            batch.final_obs[index] = (
                take(batch.obs, index) if final is None else packing.observation_of(agent, final)
            )
            if (mask := packed.infos[index].get("final_masks", {}).get(agent)) is not None:
                batch.final_masks[index] = mask
        return by_agent


class SharedPolicyBackend(Backend):
    """Each agent of each env is a slot, for a policy that all share. An env's first slot has its "episode".

    An absent agent's row is invalid, and terminated, so that its frames and recurrent state start afresh.

    :param identity: add which agent it is to the observation
    :param absence_refusal: why it is an error for an agent to be absent, if it is
    """

    has_invalid_rows = True

    def __init__(
        self, envs: Backend, masks: MaskOptions, identity: bool = False, absence_refusal: str = ""
    ) -> None:
        self._envs, self._by_agent, self._absence_refusal, self._absence = (
            envs,
            AgentBatches(envs),
            absence_refusal,
            "",
        )
        packing = self._by_agent.packing
        shared = self._shared = AgentSpaces(packing.observation_spaces, packing.action_spaces, identity)
        self.slots_per_env, self.restarts = len(shared.agents), envs.restarts
        self._masks: np.ndarray | None = None
        super().__init__(envs.num_envs, shared.observation_space, shared.action_space, masks)

    @classmethod
    def from_config(cls, config: BackendConfig) -> Self:
        raise TypeError("it has no row in the table: `make_backend` puts it over the backend that has")

    def _reset(self, seeds: Seeds, options: Options, env_ids: np.ndarray | None) -> StepBatch:
        return self._interleave(self._envs.reset(seeds, options, env_ids), is_reset=True)

    def send(self, actions: Actions, env_ids: np.ndarray | None = None) -> None:
        rows = np.asarray(actions).reshape(-1, self.slots_per_env, *(self.action_space.shape or ()))
        own = {agent: self._shared.action(agent, rows[:, at]) for at, agent in enumerate(self._shared.agents)}
        self._envs.send(self._by_agent.pack(own, len(rows)), env_ids)

    def recv(self) -> StepBatch:
        packed, count = self._envs.recv(), self.slots_per_env
        batch = self._interleave(packed)
        for slot in ((packed.valid | packed.truncated).repeat(count) & ~batch.valid).nonzero()[0].tolist():
            agent = self._shared.agents[slot % count]
            if self._absence_refusal:
                raise VecmaskError(f"env {slot // count}: {agent} is absent, and {self._absence_refusal}")
            self._absence = f"{agent} is absent for part of an episode"
            batch.rewards[slot], batch.terminated[slot], batch.truncated[slot] = 0, True, False
            batch.final_obs[slot] = take(batch.obs, slot)
        for index in packed.final_obs:
            info = packed.infos[index]
            batch.infos[index * count] |= {key: info[key] for key in ("episode", FINAL_FRAME) if key in info}
        return batch

    def _interleave(self, packed: StepBatch, is_reset: bool = False) -> StepBatch:
        by_agent, shared, count = self._by_agent.split(packed, is_reset), self._shared, self.slots_per_env

        def slots(*arrays: np.ndarray) -> np.ndarray:
            return np.stack(arrays, axis=1).reshape(self.num_slots, *arrays[0].shape[1:])

        obs = map_leaves(slots, *(shared.observation(agent, own.obs) for agent, own in by_agent.items()))
        flags = np.array(
            [(own.rewards, own.terminated, own.truncated, own.valid) for own in by_agent.values()]
        )
        rewards, *ends = flags.transpose(1, 2, 0).reshape(4, -1)
        terminated, truncated, valid = (column != 0 for column in ends)
        is_masked = self.mask_options.origin != "none" and bool(self._by_agent.packing.mask_columns)
        self._masks = (
            slots(*(shared.mask(a, own.masks) for a, own in by_agent.items())) if is_masked else None
        )
        infos = [info for row in zip(*(own.infos for own in by_agent.values()), strict=True) for info in row]
        batch = StepBatch(
            obs, rewards.astype(np.float32), terminated, truncated, self.masks(), valid, {}, {}, infos, {}
        )
        for column, (agent, own) in enumerate(by_agent.items()):
            batch.reset_infos.update(
                (index * count + column, info) for index, info in own.reset_infos.items()
            )
            for index, final in own.final_obs.items():
                batch.final_obs[index * count + column] = shared.observation(agent, final)
                mask = own.final_masks.get(index)
                if (
                    is_masked
                    and not own.terminated[index]
                    and (mask is not None or shared.has_unequal_choices)
                ):
                    batch.final_masks[index * count + column] = shared.mask(agent, mask)
        return batch

    def close(self) -> None:
        self._envs.close()

    def use_masks(self, options: MaskOptions) -> None:
        super().use_masks(options)
        self._envs.use_masks(options)

    def mask_findings(self) -> list[Finding]:
        return self._envs.mask_findings()

    def masks(self) -> np.ndarray | None:
        return None if self._masks is None or self.mask_options.origin == "none" else self._masks.copy()

    def has_attr(self, name: str) -> bool:
        return self._envs.has_attr(name)

    def get_attr(self, name: str, env_ids: Sequence[int]) -> list[Any]:
        return self._envs.get_attr(name, env_ids)

    def set_attr(self, name: str, value: Any, env_ids: Sequence[int]) -> None:
        self.call("set_on_game", env_ids, (name, value), {})

    def call(self, name: str, env_ids: Sequence[int], args: Sequence[Any], kwargs: Info) -> list[Any]:
        return self._envs.call(name, env_ids, args, kwargs)

    def check(self, config: RunConfig) -> Iterator[Problem]:
        name = f"{config.env} {self.get_attr('metadata', [0])[0].get('name')}"
        loses_agents = any(known in name for known in _KNOWN_TO_LOSE_AGENTS)
        absence = "agents can leave before the episode's end" if loses_agents else self._absence
        if absence and not config.skips_invalid_rows:
            what = f"in {config.env} {absence}, and {config.learner_name} would learn from made-up steps."
            yield Problem("--algo", what, f"Use our learner for one of {ABLE_TO_SKIP}.")
