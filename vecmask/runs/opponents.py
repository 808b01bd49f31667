"""The opponents of a turn-based game: rules, saved runs, and the pool of the learner's own snapshots."""

import io
import pickle
import secrets
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from vecmask.algos.acting import takes_masks
from vecmask.algos.agent import Agent
from vecmask.algos.build import load_to_act
from vecmask.algos.obeying import UnderMasks
from vecmask.config.plan import Plan
from vecmask.config.run_config import RunConfig
from vecmask.envs.adapting import SpaceAdapter
from vecmask.envs.pettingzoo.aec import SELF, Opponent, OpponentFn
from vecmask.envs.pettingzoo.spaces import AgentSpaces
from vecmask.envs.rules import RANDOM, Rule
from vecmask.envs.shapes import same_shapes
from vecmask.errors import ConfigError, Problem
from vecmask.masks.layout import MaskLayout, is_maskable
from vecmask.run.loading import frames_in, load
from vecmask.runs.saved import SavedRun

POOL_SIZE = 12
SNAPSHOTS_IN_A_RUN = 60
_MOST_STEPS_BETWEEN_SNAPSHOTS = 100_000

_in_this_process: "weakref.WeakValueDictionary[str, Snapshot]" = weakref.WeakValueDictionary()


class Snapshot:
    """A frozen agent that obeys masks, as plain data. The envs of one process share one copy of it."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data

    @classmethod
    def of(cls, algo: str, agent: Agent, is_greedy: bool = False) -> "Snapshot":
        """:param is_greedy: it takes the likeliest action, as a Q-learner does in any case"""
        agent.model.save(file := io.BytesIO())
        return _shared(
            {
                "id": secrets.token_hex(8),
                "algo": algo,
                "is_greedy": is_greedy,
                "model": file.getvalue(),
                "statistics": pickle.dumps(agent.normalizer),
                "n_stack": agent.n_stack,
                "agents": agent.roster and agent.roster.arguments,
                "spaces": agent.adapter.arguments if any(agent.adapter.notes()) else None,
            }
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.data,)

    @cached_property
    def _agent(self) -> Agent:
        data = self.data
        with torch.random.fork_rng([]):
            model = load_to_act(RunConfig(data["algo"]), io.BytesIO(data["model"]), "cpu")
        player: Any = (
            model if takes_masks(model) or not is_maskable(model.action_space) else UnderMasks(model)
        )
        agents = data["agents"] and AgentSpaces(*data["agents"])
        adapter = SpaceAdapter(*data["spaces"]) if data.get("spaces") else None
        return Agent(player, pickle.loads(data["statistics"]), data["n_stack"], agents, adapter)

    def __call__(self, name: Any, rng: np.random.Generator) -> OpponentFn:
        agent, state = self._agent, None
        is_greedy = self.data.get("is_greedy") or RunConfig(self.data["algo"]).algorithm.off_policy
        space = self.data["agents"][1][name]
        anything = np.ones(MaskLayout(space).width, bool) if agent.takes_masks else None

        def play(obs: Any, mask: np.ndarray | None) -> Any:
            nonlocal state
            flags = anything if mask is None or anything is None else mask
            # Sampled from the game's own stream, so that no process's share of the envs changes a game.
            generator = torch.default_generator
            before = generator.get_state()
            generator.manual_seed(int(rng.integers(2**63)))
            action, state = agent.predict(obs, flags, state, None, is_greedy, agent=name)
            generator.set_state(before)
            return action

        return play


def _shared(data: dict[str, Any]) -> Snapshot:
    return _in_this_process.setdefault(data["id"], Snapshot(data))


def snapshot_of(model: BaseAlgorithm, venv: VecEnv, plan: Plan, is_greedy: bool = False) -> Snapshot:
    """Freeze a model, with the preprocessing of the stack that it plays on."""
    spaces = AgentSpaces(*plan.agents) if plan.agents else None
    adapter = SpaceAdapter(*plan.own_spaces) if plan.own_spaces else None
    agent = Agent(model, unwrap_vec_normalize(venv), frames_in(plan.config), spaces, adapter)
    return Snapshot.of(plan.config.algo, agent, is_greedy)


def copies_of(player: Any, venv: VecEnv, plan: Plan) -> list[Opponent]:
    """Return what takes the other seats when a player is scored with itself. Random play needs nothing."""
    model = getattr(player, "model", player)
    if isinstance(model, BaseAlgorithm):
        return [snapshot_of(model, venv, plan, plan.evaluates_deterministically)]
    if player == RANDOM:
        return []
    return [player if isinstance(player, Rule) else Rule(player)]


def opponents_named(names: Sequence[str], plan: Plan, where: str = "opponent") -> list[str | Opponent]:
    return [name if name in (RANDOM, SELF) else _opponent(name, plan, where) for name in names]


def _opponent(name: str, plan: Plan, where: str) -> Opponent:
    if (rule := Rule.named(name, plan.config.cwd)) is None:
        return _saved(plan.config.locate(name), plan, where)
    if problems := list(rule.problems(where)):
        raise ConfigError(*problems)
    return rule


def _saved(path: str, plan: Plan, where: str) -> Snapshot:
    agent, algo = load(path), SavedRun.at(Path(path))[0].config.algo
    if agent.roster is None or (
        plan.agents
        and not same_shapes(AgentSpaces(*agent.roster.arguments[:2]), AgentSpaces(*plan.agents[:2]))
    ):
        what = f"{path} was not trained on this game."
        raise ConfigError(Problem(where, what, "Use a run with the same spaces."))
    return Snapshot.of(algo, agent)


class SelfPlay(BaseCallback):
    """Freezes the learner now and then, and hands the snapshot to every env.

    :param pool: the snapshots' data, oldest first. It is changed in place, and checkpoints save it.
    """

    reads_locals = False

    def __init__(self, plan: Plan, pool: list[dict[str, Any]]) -> None:
        super().__init__()
        self._plan, self._pool = plan, pool
        self._every = min(plan.config.n_timesteps // SNAPSHOTS_IN_A_RUN + 1, _MOST_STEPS_BETWEEN_SNAPSHOTS)
        self._restarts = -1

    def _on_rollout_start(self) -> None:
        plan, model, pool, new = self._plan, self.model, self._pool, []
        if not pool or model.num_timesteps >= pool[-1]["steps"] + self._every:
            new = [snapshot_of(model, self.training_env, plan).data | {"steps": model.num_timesteps}]
            pool[:] = [*pool, *new][-POOL_SIZE:]
        restarts = len(getattr(self.training_env.unwrapped, "restarts", ()))
        if restarts != self._restarts:  # The run has just begun or resumed, or a worker has lost its memory.
            self._restarts, new = restarts, pool
        if new:
            self.training_env.env_method("add_opponents", list(map(_shared, new)), len(pool))

    def _on_step(self) -> bool:
        return True
