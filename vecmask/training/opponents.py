"""The opponents of a turn-based game: rules, saved runs, and the pool of the learner's own snapshots."""

import io
import math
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

from vecmask.algos.agent import Agent
from vecmask.algos.builder import load_to_act
from vecmask.algos.model_player import ModelPlayer, UnderMasks, takes_masks
from vecmask.config.plan import Plan
from vecmask.config.run_config import RunConfig
from vecmask.envs.adapting import SpaceAdapter
from vecmask.envs.aec import SELF
from vecmask.envs.agents import AgentSpaces
from vecmask.envs.players import RANDOM, Move, Player, RandomPlayer, Rule, Seat, as_player
from vecmask.envs.shapes import same_shapes
from vecmask.errors import ConfigError, Problem
from vecmask.masks.layout import MaskLayout, is_maskable
from vecmask.run.loading import agent_of_run, frames_in
from vecmask.run.run import locate_run

POOL_SIZE = 12
SNAPSHOTS_IN_A_RUN = 60
_MOST_STEPS_BETWEEN_SNAPSHOTS = 100_000

_in_this_process: "weakref.WeakValueDictionary[str, Snapshot]" = weakref.WeakValueDictionary()


class Snapshot(Player):
    """A frozen agent that obeys masks, as plain data. The envs of one process share one copy of it.

    :param data: checkpoints store it, so its keys are part of the run's format
    """

    is_checked = False
    may_keep_state = False

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data

    @classmethod
    def of(cls, algo: str, agent: Agent, is_greedy: bool = False) -> "Snapshot":
        """Freeze an agent. If `is_greedy` it takes the likeliest action, as a Q-learner does in any case."""
        file = io.BytesIO()
        agent.model.save(file)
        data = {
            "id": secrets.token_hex(8),
            "algo": algo,
            "is_greedy": is_greedy,
            "model": file.getvalue(),
            "statistics": pickle.dumps(agent.normalizer),
            "n_stack": agent.n_stack,
            "agents": agent.roster.arguments if agent.roster else None,
            "spaces": agent.adapter.arguments if any(agent.adapter.notes()) else None,
        }
        return _shared(data)

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.data,)

    @cached_property
    def _agent(self) -> Agent:
        data = self.data
        with torch.random.fork_rng([]):
            model: Any = load_to_act(RunConfig(data["algo"]), io.BytesIO(data["model"]), "cpu")
        if is_maskable(model.action_space) and not takes_masks(model):
            model = UnderMasks(model)
        roster = AgentSpaces(*data["agents"]) if data["agents"] else None
        adapter = SpaceAdapter(*data["spaces"]) if data.get("spaces") else None
        return Agent(model, pickle.loads(data["statistics"]), data["n_stack"], roster, adapter)

    def begin(self, seat: Seat) -> Move:
        agent = self._agent
        is_greedy = self.data.get("is_greedy") or RunConfig(self.data["algo"]).algorithm.off_policy
        state = None

        def move(obs: Any, mask: np.ndarray | None) -> Any:
            nonlocal state
            if not agent.takes_masks:
                mask = None
            elif mask is None:
                mask = np.ones(MaskLayout(seat.action_space).width, bool)
            # Sampled from the game's own stream, so that no process's share of the envs changes a game.
            generator = torch.default_generator
            before = generator.get_state()
            generator.manual_seed(int(seat.rng.integers(2**63)))
            action, state = agent.predict(obs, mask, state, None, is_greedy, agent=seat.agent)
            generator.set_state(before)
            return action

        return move


def _shared(data: dict[str, Any]) -> Snapshot:
    """Return this process's one snapshot with these data."""
    return _in_this_process.setdefault(data["id"], Snapshot(data))


def snapshot_of(model: BaseAlgorithm, venv: VecEnv, plan: Plan, is_greedy: bool = False) -> Snapshot:
    """Freeze a model, with the preprocessing of the stack that it plays on."""
    roster = AgentSpaces(*plan.agents) if plan.agents else None
    adapter = SpaceAdapter(*plan.own_spaces) if plan.own_spaces else None
    agent = Agent(model, unwrap_vec_normalize(venv), frames_in(plan.config), roster, adapter)
    return Snapshot.of(plan.config.algo, agent, is_greedy)


def copies_of(player: Player, venv: VecEnv, plan: Plan) -> list[Player]:
    """Return what takes the other seats when a player is scored with itself."""
    if isinstance(player, ModelPlayer):  # It is live, and its preprocessing is in the stack.
        return [snapshot_of(player.model, venv, plan, player.deterministic)]
    if isinstance(player, RandomPlayer):  # A seat with no copy to draw plays at random.
        return []
    return [player]


def opponents_named(names: Sequence[str], plan: Plan, where: str = "opponent") -> list[str | Player]:
    """Return the opponents as a game takes them: RANDOM and SELF stay names."""
    opponents: list[str | Player] = []
    for name in names:
        if name in (RANDOM, SELF):
            opponents.append(name)
        else:
            opponents.append(_opponent(name, plan, where))
    return opponents


def _opponent(name: str, plan: Plan, where: str) -> Player:
    rule = Rule.named(name, plan.config.cwd)
    if rule is None:
        return _saved_opponent(plan.config.locate(name), plan, where)
    problems = list(rule.problems(where))
    if problems:
        raise ConfigError(*problems)
    return as_player(rule.function)


def _saved_opponent(path: str, plan: Plan, where: str) -> Snapshot:
    run, model = locate_run(Path(path))
    agent = agent_of_run(run, model)
    if not _knows_the_game(agent, plan):
        what = f"{path} was not trained on this game."
        raise ConfigError(Problem(where, what, "Use a run with the same spaces.", code="spaces-differ"))
    return Snapshot.of(run.saved_config.algo, agent)


def _knows_the_game(agent: Agent, plan: Plan) -> bool:
    if agent.roster is None:
        return False
    if not plan.agents:
        return True
    return same_shapes(AgentSpaces(*agent.roster.arguments[:2]), AgentSpaces(*plan.agents[:2]))


class SelfPlay(BaseCallback):
    """Freezes the learner now and then, and hands the snapshot to every env.

    :param pool: the snapshots' data, oldest first. It is changed in place, and checkpoints save it.
    """

    reads_locals = False
    due_at = math.inf

    def __init__(self, plan: Plan, pool: list[dict[str, Any]]) -> None:
        super().__init__()
        self._plan = plan
        self._pool = pool
        self._every = min(plan.config.n_timesteps // SNAPSHOTS_IN_A_RUN + 1, _MOST_STEPS_BETWEEN_SNAPSHOTS)
        self._restarts = -1

    def _on_rollout_start(self) -> None:
        pool = self._pool
        steps = self.model.num_timesteps
        unsent = []
        if not pool or steps >= pool[-1]["steps"] + self._every:
            unsent = [snapshot_of(self.model, self.training_env, self._plan).data | {"steps": steps}]
            pool[:] = [*pool, *unsent][-POOL_SIZE:]
        restarts = len(getattr(self.training_env.unwrapped, "restarts", ()))
        if restarts != self._restarts:  # The run has just begun or resumed, or a worker has lost its memory.
            self._restarts = restarts
            unsent = pool
        if unsent:
            self.training_env.env_method("add_opponents", list(map(_shared, unsent)), len(pool))

    def _on_step(self) -> bool:
        return True
