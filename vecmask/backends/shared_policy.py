"""PettingZoo's parallel envs with a slot for each agent, over any backend whose envs are `ParallelToGym`s."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from vecmask.backends.contract import Actions, Backend, Info, Options, RolloutActor, Seeds, StepBatch
from vecmask.backends.rollouts import Rollout
from vecmask.config.algorithms import ABLE_TO_SKIP
from vecmask.config.run_config import RunConfig
from vecmask.envs.infos import FINAL_FRAME, set_aside
from vecmask.envs.parallel import PRESENT, TERMINATED, TRUNCATED, Packing
from vecmask.envs.roster import Roster, roster_of
from vecmask.errors import Problem, VecmaskError
from vecmask.masks.discovery import Finding
from vecmask.masks.options import MaskOptions
from vecmask.nested import Obs, map_leaves, take

# Their agents die, but a short probe at random may not show it.
_KNOWN_TO_LOSE_AGENTS = ("knights_archers_zombies", "multiwalker", "warlords", "magent")


class SharedPolicyBackend(Backend):
    """Each agent of each env is a slot of one model, which plays all. An env's first slot has its "episode".

    An absent agent's row is invalid, and terminated, so that its frames and recurrent state start afresh.

    :param refusal: why it is an error for an agent to be absent, if it is
    """

    has_invalid_rows = True
    counts_episodes = True

    def __init__(self, envs: Backend, masks: MaskOptions, refusal: str = "") -> None:
        self._envs = envs
        self._refusal = refusal
        self._absence = ""
        """Says which agent has been seen to be absent, if one has."""
        self._slots = AgentSlots(envs)
        packing = self._slots.packing
        self._spaces = roster_of(*envs.attribute("roster_arguments"))
        self._shared_slots = _SharedSlots(self._slots, self._spaces)
        self.slots_per_env = len(packing.agents)
        self.has_workers = envs.has_workers
        self.restarts = envs.restarts
        super().__init__(envs.num_envs, self._spaces.observation_space, self._spaces.action_space, masks)

    @property
    def envs_by_process(self) -> Sequence[range]:
        return self._envs.envs_by_process

    def _reset(self, seeds: Seeds, options: Options, env_ids: np.ndarray | None) -> StepBatch:
        return self._padded(self._slots.unpack(self._envs.reset(seeds, options, env_ids), is_reset=True))

    @property
    def takes_queues(self) -> bool:  # type: ignore[override]
        return self._envs.takes_queues

    def queue_resets(self, queues: Sequence[Sequence[Info]], seeds_all_draws: bool = True) -> None:
        self._envs.queue_resets(queues, seeds_all_draws)

    def send(self, actions: Actions, env_ids: np.ndarray | None = None) -> None:
        self._envs.send(self._shared_slots.pack(actions), env_ids)

    def recv(self) -> StepBatch:
        return self._step_of(self._envs.recv())

    def rollouts(self, actor: RolloutActor, n_steps: int, keeps_infos: bool = True) -> Generator[Rollout]:
        team = _TeamActor(actor, self._shared_slots, self.masks() is not None)
        with closing(self._envs.rollouts(team, n_steps, keeps_infos)) as rollouts:
            for packed in rollouts:
                yield Rollout.of([(actions, self._step_of(batch)) for actions, batch in packed.steps()])

    def _step_of(self, packed: StepBatch) -> StepBatch:
        """Return a step of the packed envs as a step of the slots."""
        n_agents = self.slots_per_env
        batch = self._padded(self._slots.unpack(packed))
        is_absent = (packed.valid | packed.truncated).repeat(n_agents) & ~batch.valid
        for slot in is_absent.nonzero()[0].tolist():
            agent = self._spaces.agents[slot % n_agents]
            if self._refusal:
                raise VecmaskError(f"env {slot // n_agents}: {agent} is absent, and {self._refusal}")
            self._absence = f"{agent} is absent for part of an episode"
            batch.rewards[slot] = 0
            batch.terminated[slot] = True
            batch.truncated[slot] = False
            batch.final_obs[slot] = take(batch.obs, slot)
        for info in batch.infos:
            if "episode" in info:
                set_aside(info, "episode")
        for index in packed.final_obs:
            for key in ("episode", FINAL_FRAME):
                if key in packed.infos[index]:
                    batch.infos[index * n_agents][key] = packed.infos[index][key]
        return batch

    def _padded(self, batch: StepBatch) -> StepBatch:
        """Return a batch of `AgentSlots` in the shared spaces."""
        spaces = self._spaces
        masks = self.masks()
        final_masks = {}
        for slot, final_obs in batch.final_obs.items():
            agent = spaces.agents[slot % self.slots_per_env]
            batch.final_obs[slot] = spaces.observation(agent, final_obs)
            final_mask = batch.final_masks.get(slot)
            is_known = final_mask is not None or spaces.has_unequal_choices
            if is_known and masks is not None and not batch.terminated[slot]:
                final_masks[slot] = spaces.mask(agent, final_mask)
        obs = self._shared_slots.observations(batch.obs)
        rewards = batch.rewards.astype(np.float32)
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
        absence = self._absence
        if any(known in name for known in _KNOWN_TO_LOSE_AGENTS):
            absence = "agents can leave before the episode's end"
        if absence and not config.skips_invalid_rows:
            what = f"in {config.env} {absence}, and {config.learner_name} would learn from made-up steps."
            fix = f"Use our learner for one of {ABLE_TO_SKIP}."
            yield Problem("--algo", what, fix, code="needs-our-learner")


class AgentSlots:
    """Packs the agents' actions for the backend, and unpacks its batches into a slot for each agent.

    `present` and `masks` are those of the newest batch: bool `(envs, agents)`, and an array for each agent.
    """

    def __init__(self, envs: Backend) -> None:
        self.packing = Packing(*envs.attribute("agent_spaces"))
        self.present = np.zeros((envs.num_envs, len(self.packing.agents)), bool)
        self.masks: dict[Any, np.ndarray] = {}
        self._action_shape = envs.action_space.shape or ()

    def pack(self, actions: Mapping[Any, Any], n_envs: int) -> Actions:
        """Return an action for each env, from a batch of actions for each agent."""
        packing = self.packing
        if not packing.packs_actions:
            return [{agent: take(rows, index) for agent, rows in actions.items()} for index in range(n_envs)]
        packed = np.zeros((n_envs, *self._action_shape))
        for agent, batch in actions.items():
            rows = np.asarray(batch)
            columns = packed[:, packing.action_columns[agent]]
            if rows.size != columns.size or rows.shape[:1] != (n_envs,):
                wanted = (n_envs, *(packing.action_spaces[agent].shape or ()))
                raise ValueError(f"step() got actions of shape {rows.shape} for {agent}; expected {wanted}.")
            columns[...] = rows.reshape(columns.shape)
        return packed

    def unpack(self, packed: StepBatch, is_reset: bool = False) -> StepBatch:
        """Return the batch by slot. The agents' spaces may differ, so `obs` has a batch for each agent."""
        packing = self.packing
        agents = packing.agents
        status = packed.obs["status"].copy()
        was_present = self.present
        self.present = status[:, PRESENT] != 0
        self.masks = packing.masks_of(packed.obs)
        takes_part = self.present if is_reset else was_present
        valid = (takes_part & packed.valid[:, None]).ravel()
        # After an episode's end, `obs` is already the next one's. The step's results are in the final one.
        for index, final_obs in packed.final_obs.items():
            status[index] = final_obs["status"]
        status[~packed.valid] = 0
        rewards, terminated, truncated = status[:, :PRESENT].swapaxes(0, 1).reshape(3, -1)
        obs = {agent: packing.observation_of(agent, packed.obs) for agent in agents}
        infos = [agent_info for info in packed.infos for agent_info in self._infos(info)]
        batch = StepBatch(obs, rewards, terminated != 0, truncated != 0, None, valid, {}, {}, infos, {})
        for index, info in packed.reset_infos.items():
            batch.reset_infos.update(enumerate(self._infos(info), start=index * len(agents)))
        for slot in ((batch.terminated | batch.truncated) & valid).nonzero()[0].tolist():
            index, column = divmod(slot, len(agents))
            agent = agents[column]
            if index in packed.final_obs:
                batch.final_obs[slot] = packing.observation_of(agent, packed.final_obs[index])
            else:  # The others play on.
                batch.final_obs[slot] = take(obs[agent], index)
            final_mask = packed.infos[index].get("final_masks", {}).get(agent)
            if final_mask is not None:
                batch.final_masks[slot] = final_mask
        return batch

    def _infos(self, packed: Info) -> list[Info]:
        """Return each agent's info from one env's."""
        return [dict(packed.get("agents", {}).get(agent, ())) for agent in self.packing.agents]


class _SharedSlots:
    """The way between batches by agent, and one batch in the shared spaces with a slot for each agent."""

    def __init__(self, slots: AgentSlots, spaces: Roster) -> None:
        self.by_agent = slots
        self.spaces = spaces

    def observations(self, by_agent: Mapping[Any, Obs]) -> Obs:
        padded = [self.spaces.observation(agent, obs) for agent, obs in by_agent.items()]
        return map_leaves(_interleave, *padded)

    def masks(self, by_agent: Mapping[Any, np.ndarray]) -> np.ndarray:
        padded = [self.spaces.mask(agent, by_agent.get(agent)) for agent in self.spaces.agents]
        return _interleave(*np.broadcast_arrays(*padded))  # An agent with Box actions has one row for all.

    def pack(self, actions: Actions) -> Actions:
        spaces = self.spaces
        if spaces.action_space.shape is None:
            actions = np.fromiter(actions, object)  # NumPy would take tuples for rows.
        rows = np.asarray(actions).reshape(-1, len(spaces.agents), *(spaces.action_space.shape or ()))
        by_agent = {
            agent: spaces.action(agent, rows[:, column]) for column, agent in enumerate(spaces.agents)
        }
        return self.by_agent.pack(by_agent, len(rows))


def _interleave(*by_agent: np.ndarray) -> np.ndarray:
    """Join the agents' batches into one, in which each env's agents are next to each other."""
    return np.stack(by_agent, axis=1).reshape(-1, *by_agent[0].shape[1:])


@dataclass
class _TeamActor:
    """Lets an actor of slots act for envs, whose agents are packed."""

    actor: RolloutActor
    slots: _SharedSlots
    has_masks: bool

    def begin(self, slots: range, envs: Sequence[Any]) -> None:
        n_agents = len(self.slots.spaces.agents)
        agent_slots = range(slots.start * n_agents, slots.stop * n_agents)
        self.actor.begin(agent_slots, [env for env in envs for _ in range(n_agents)])
        self._acted = np.ones((len(slots), n_agents), bool)

    def rest(self, slots: Iterable[int]) -> None:
        n_agents = len(self.slots.spaces.agents)
        self.actor.rest(index * n_agents + column for index in slots for column in range(n_agents))

    def act(
        self, step: int, obs: Obs, masks: np.ndarray | None, starts: np.ndarray | None
    ) -> tuple[Any, Any]:
        packing = self.slots.by_agent.packing
        status = obs["status"] != 0
        agent_starts = status[:, TERMINATED] | status[:, TRUNCATED] | ~self._acted
        if starts is not None:
            agent_starts |= starts[:, None]
        agent_masks = None
        if self.has_masks:
            agent_masks = self.slots.masks(packing.masks_of(obs))
        by_agent = {agent: packing.observation_of(agent, obs) for agent in packing.agents}
        agent_obs = self.slots.observations(by_agent)
        actions, env_actions = self.actor.act(step, agent_obs, agent_masks, agent_starts.ravel())
        self._acted = status[:, PRESENT]
        return actions, self.slots.pack(env_actions)
