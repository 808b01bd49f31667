"""PettingZoo's parallel envs, over any backend whose envs are `ParallelToGym`s."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from vecmask.backends.base import Actions, Backend, Info, Options, RolloutActor, Seeds, StepBatch
from vecmask.config.algorithms import ABLE_TO_SKIP
from vecmask.config.run_config import RunConfig
from vecmask.envs.info_keys import FINAL_FRAME, set_aside
from vecmask.envs.pettingzoo.parallel import PRESENT, TERMINATED, TRUNCATED, Packing
from vecmask.envs.pettingzoo.spaces import AgentSpaces
from vecmask.errors import Problem, VecmaskError
from vecmask.masks.discovery import Finding
from vecmask.masks.options import MaskOptions
from vecmask.nested import Obs, map_leaves, take

# Their agents die, but a short probe at random may not show it.
_KNOWN_TO_LOSE_AGENTS = ("knights_archers_zombies", "multiwalker", "warlords", "magent")


class AgentSlots:
    """Packs the agents' actions for the backend, and unpacks its batches into a slot for each agent.

    `present` and `masks` are those of the newest batch: bool `(envs, agents)`, and an array for each agent.
    """

    def __init__(self, envs: Backend) -> None:
        self.packing, self._action_shape = Packing(*envs.attribute("agent_spaces")), envs.action_space.shape
        self.present = np.zeros((envs.num_envs, len(self.packing.agents)), bool)
        self.masks: dict[Any, np.ndarray] = {}

    def pack(self, actions: Mapping[Any, Any], n_envs: int) -> Actions:
        packing = self.packing
        if not packing.packs_actions:
            return [{agent: take(rows, index) for agent, rows in actions.items()} for index in range(n_envs)]
        packed = np.zeros((n_envs, *(self._action_shape or ())))
        for agent, rows in actions.items():
            columns, rows = packed[:, packing.action_columns[agent]], np.asarray(rows)
            if rows.size != columns.size or rows.shape[:1] != (n_envs,):
                wanted = (n_envs, *(packing.action_spaces[agent].shape or ()))
                raise ValueError(f"step() got actions of shape {rows.shape} for {agent}; expected {wanted}.")
            columns[...] = rows.reshape(columns.shape)
        return packed

    def unpack(self, packed: StepBatch, is_reset: bool = False) -> StepBatch:
        """The agents' spaces may differ, so its `obs` is `{agent: a batch of that agent's}`."""
        packing, agents, status = self.packing, self.packing.agents, packed.obs["status"].copy()
        acted, self.present = self.present, status[:, PRESENT] != 0
        self.masks = packing.masks_of(packed.obs)
        valid = ((self.present if is_reset else acted) & packed.valid[:, None]).ravel()
        for index, final in packed.final_obs.items():
            status[index] = final["status"]
        status[~packed.valid] = 0
        rewards, terminated, truncated = status[:, :PRESENT].swapaxes(0, 1).reshape(3, -1)
        obs = {agent: packing.observation_of(agent, packed.obs) for agent in agents}
        infos = [own for info in packed.infos for own in self._infos(info)]
        batch = StepBatch(obs, rewards, terminated != 0, truncated != 0, None, valid, {}, {}, infos, {})
        for index, info in packed.reset_infos.items():
            batch.reset_infos.update(enumerate(self._infos(info), start=index * len(agents)))
        for slot in ((batch.terminated | batch.truncated) & valid).nonzero()[0].tolist():
            index, agent = slot // len(agents), agents[slot % len(agents)]
            final = packed.final_obs.get(index)
            batch.final_obs[slot] = packing.observation_of(agent, final) if final else take(obs[agent], index)
            if (mask := packed.infos[index].get("final_masks", {}).get(agent)) is not None:
                batch.final_masks[slot] = mask
        return batch

    def _infos(self, packed: Info) -> list[Info]:
        return [dict(packed.get("agents", {}).get(agent, ())) for agent in self.packing.agents]


class _SharedSlots:
    """The way between batches by agent, and one batch in the shared spaces with a slot for each agent."""

    def __init__(self, slots: AgentSlots, spaces: AgentSpaces) -> None:
        self.by_agent, self.spaces = slots, spaces

    def observations(self, by_agent: Mapping[Any, Obs]) -> Obs:
        return map_leaves(_interleave, *(self.spaces.observation(*own) for own in by_agent.items()))

    def masks(self, by_agent: Mapping[Any, np.ndarray]) -> np.ndarray:
        return _interleave(*(self.spaces.mask(*own) for own in by_agent.items()))

    def pack(self, actions: Actions) -> Actions:
        shared = self.spaces
        rows = np.asarray(actions).reshape(-1, len(shared.agents), *(shared.action_space.shape or ()))
        own = {agent: shared.action(agent, rows[:, at]) for at, agent in enumerate(shared.agents)}
        return self.by_agent.pack(own, len(rows))


def _interleave(*by_agent: np.ndarray) -> np.ndarray:
    return np.stack(by_agent, axis=1).reshape(-1, *by_agent[0].shape[1:])


@dataclass
class _TeamActor:
    """Lets an actor of slots act for envs, whose agents are packed."""

    actor: RolloutActor
    slots: _SharedSlots
    has_masks: bool

    def begin(self, slots: range, envs: Sequence[Any]) -> None:
        count = len(self.slots.spaces.agents)
        self.actor.begin(
            range(slots.start * count, slots.stop * count), [env for env in envs for _ in range(count)]
        )
        self._acted = np.ones((len(slots), count), bool)

    def rest(self, slots: Iterable[int]) -> None:
        count = len(self.slots.spaces.agents)
        self.actor.rest(env * count + agent for env in slots for agent in range(count))

    def act(
        self, step: int, obs: Obs, masks: np.ndarray | None, starts: np.ndarray | None
    ) -> tuple[Any, Any]:
        packing, status = self.slots.by_agent.packing, obs["status"] != 0
        is_done = status[:, TERMINATED] | status[:, TRUNCATED] | ~self._acted
        starts = (is_done if starts is None else is_done | starts[:, None]).ravel()
        masks = self.slots.masks(packing.masks_of(obs)) if self.has_masks else None
        shared = self.slots.observations(
            {agent: packing.observation_of(agent, obs) for agent in packing.agents}
        )
        (actions, own), self._acted = self.actor.act(step, shared, masks, starts), status[:, PRESENT]
        return actions, self.slots.pack(own)


class SharedPolicyBackend(Backend):
    """Each agent of each env is a slot, for a policy that all share. An env's first slot has its "episode".

    An absent agent's row is invalid, and terminated, so that its frames and recurrent state start afresh.

    :param identity: add which agent it is to the observation
    :param refusal: why it is an error for an agent to be absent, if it is
    """

    has_invalid_rows = counts_episodes = True

    def __init__(self, envs: Backend, masks: MaskOptions, identity: bool = False, refusal: str = "") -> None:
        self._envs, self._slots, self._refusal, self._absence = envs, AgentSlots(envs), refusal, ""
        packing = self._slots.packing
        shared = self._shared = AgentSpaces(packing.observation_spaces, packing.action_spaces, identity)
        self._shared_slots, self.has_workers = _SharedSlots(self._slots, shared), envs.has_workers
        self.slots_per_env, self.restarts = len(shared.agents), envs.restarts
        super().__init__(envs.num_envs, shared.observation_space, shared.action_space, masks)

    @property
    def envs_by_process(self) -> Sequence[range]:
        return self._envs.envs_by_process

    def _reset(self, seeds: Seeds, options: Options, env_ids: np.ndarray | None) -> StepBatch:
        return self._padded(self._slots.unpack(self._envs.reset(seeds, options, env_ids), is_reset=True))

    def queue_resets(self, queues: Sequence[Sequence[Info]]) -> bool:
        return self._envs.queue_resets(queues)

    def send(self, actions: Actions, env_ids: np.ndarray | None = None) -> None:
        self._envs.send(self._shared_slots.pack(actions), env_ids)

    def recv(self) -> StepBatch:
        return self._step_of(self._envs.recv())

    def collect(
        self, actor: RolloutActor, n_steps: int, keeps_infos: bool = True
    ) -> Generator[tuple[np.ndarray, StepBatch]]:
        team = _TeamActor(actor, self._shared_slots, self.masks() is not None)
        with closing(self._envs.collect(team, n_steps, keeps_infos)) as steps:
            yield from ((actions, self._step_of(packed)) for actions, packed in steps)

    def _step_of(self, packed: StepBatch) -> StepBatch:
        count = self.slots_per_env
        batch = self._padded(self._slots.unpack(packed))
        for slot in ((packed.valid | packed.truncated).repeat(count) & ~batch.valid).nonzero()[0].tolist():
            agent = self._shared.agents[slot % count]
            if self._refusal:
                raise VecmaskError(f"env {slot // count}: {agent} is absent, and {self._refusal}")
            self._absence = f"{agent} is absent for part of an episode"
            batch.rewards[slot], batch.terminated[slot], batch.truncated[slot] = 0, True, False
            batch.final_obs[slot] = take(batch.obs, slot)
        for info in batch.infos:
            if "episode" in info:
                set_aside(info, "episode")
        for index in packed.final_obs:
            info = packed.infos[index]
            batch.infos[index * count] |= {key: info[key] for key in ("episode", FINAL_FRAME) if key in info}
        return batch

    def _padded(self, batch: StepBatch) -> StepBatch:
        """The batch in the shared spaces."""
        shared, masks, final_masks = self._shared, self.masks(), {}
        for slot, final in batch.final_obs.items():
            agent, mask = shared.agents[slot % self.slots_per_env], batch.final_masks.get(slot)
            batch.final_obs[slot] = shared.observation(agent, final)
            is_known = mask is not None or shared.has_unequal_choices
            if is_known and masks is not None and not batch.terminated[slot]:
                final_masks[slot] = shared.mask(agent, mask)
        obs, rewards = self._shared_slots.observations(batch.obs), batch.rewards.astype(np.float32)
        return batch._replace(obs=obs, rewards=rewards, masks=masks, final_masks=final_masks)

    def masks(self) -> np.ndarray | None:
        if self.mask_options.origin == "none" or not self._slots.masks:
            return None
        return self._shared_slots.masks(self._slots.masks)

    def use_masks(self, options: MaskOptions) -> None:
        super().use_masks(options)
        self._envs.use_masks(options)

    def mask_findings(self) -> list[Finding]:
        return self._envs.mask_findings()

    def call(self, function: Callable[..., Any], env_ids: Sequence[int], name: str, *args: Any) -> list[Any]:
        return self._envs.call(function, env_ids, name, *args)

    def close(self) -> None:
        self._envs.close()

    def check(self, config: RunConfig) -> Iterator[Problem]:
        name = f"{config.env} {self.attribute('metadata').get('name')}"
        loses_agents = any(known in name for known in _KNOWN_TO_LOSE_AGENTS)
        absence = "agents can leave before the episode's end" if loses_agents else self._absence
        if absence and not config.skips_invalid_rows:
            what = f"in {config.env} {absence}, and {config.learner_name} would learn from made-up steps."
            yield Problem("--algo", what, f"Use our learner for one of {ABLE_TO_SKIP}.")
