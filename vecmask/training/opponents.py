"""The opponents in a game: rules, saved runs, and the pool of the learner's own snapshots."""

import io
import math
import pickle
import secrets
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from vecmask.algos.agent import Agent
from vecmask.algos.builder import load_to_act
from vecmask.algos.model_player import ModelPlayer, UnderMasks
from vecmask.algos.team_agents import agent_with
from vecmask.config.plan import Plan
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import PAST, RANDOM, SELF
from vecmask.envs.adapting import SpaceAdapter
from vecmask.envs.lineup import Opponents, matching
from vecmask.envs.players import Move, Player, RandomPlayer, Rule, Seat, as_player
from vecmask.envs.roster import roster_of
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
        roster = roster_of(*data["agents"]) if data["agents"] else None
        adapter = SpaceAdapter(*data["spaces"]) if data.get("spaces") else None
        return agent_with(model, pickle.loads(data["statistics"]), data["n_stack"], roster, adapter)

    def _obeying_masks(self, name: Any) -> Agent:
        """Return the agent for a seat. One that was trained without masks obeys them all the same."""
        agent = self._agent.of(name)
        if agent.takes_masks or not is_maskable(agent.model.action_space):
            return agent
        model: Any = UnderMasks(agent.model)
        return Agent(model, agent.normalizer, agent.n_stack, agent.roster, agent.adapter)

    def begin(self, seat: Seat) -> Move:
        agent = self._obeying_masks(seat.agent)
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
    roster = roster_of(*plan.agents) if plan.agents else None
    adapter = SpaceAdapter(*plan.own_spaces) if plan.own_spaces else None
    agent = agent_with(model, unwrap_vec_normalize(venv), frames_in(plan.config), roster, adapter)
    return Snapshot.of(plan.config.algo, agent, is_greedy)


def copies_of(player: Player, venv: VecEnv, plan: Plan) -> list[Player]:
    """Return what takes the other seats when a player is scored with itself."""
    if isinstance(player, ModelPlayer):  # It is live, and its preprocessing is in the stack.
        return [snapshot_of(player.model, venv, plan, player.deterministic)]
    if isinstance(player, RandomPlayer):  # A seat with no copy to draw plays at random.
        return []
    return [player]


def is_scored_with_copies(plan: Plan) -> bool:
    """Return whether some other seats of a turn-based game go to whoever is being scored."""
    if not plan.env.has_opponents or plan.agents is None:
        return False
    has_mates = len(plan.agents[0]) > len(plan.config.learning_teams) > 0
    return has_mates or SELF in plan.opponents(evaluating=True)


def opponents_of(plan: Plan, evaluating: bool = False) -> Opponents:
    """Return a Plan's opponents as a game takes them.

    In training a saved run samples, for variety. In an evaluation it picks its moves as the model does.
    """
    where = plan.config.where("eval_opponent", "opponent") if evaluating else plan.config.where("opponent")
    is_greedy = evaluating and plan.plays_greedily
    opponents: dict[str | None, list[str | Player]] = {}
    for team, names in plan.opponents_by_team(evaluating).items():
        opponents[team] = []
        for name in names:
            if name in (RANDOM, SELF, PAST):
                opponents[team].append(name)
            else:
                opponents[team].append(opponent_named(name, plan, where, is_greedy, team))
    return opponents


def opponent_named(name: str, plan: Plan, where: str, is_greedy: bool, team: str | None = None) -> Player:
    """Return the player for a rule's import path, or for a saved run or model."""
    rule = Rule.named(name, plan.config.cwd)
    if rule is not None:
        problems = list(rule.problems(where))
        if problems:
            raise ConfigError(*problems)
        return as_player(rule.function)
    path = plan.config.locate(name)
    run, model = locate_run(Path(path))
    agent = agent_of_run(run, model)
    if not _knows_the_game(agent, plan, team):
        what = f"{path} was not trained on this game{f', or not as {team}' if team else ''}."
        raise ConfigError(Problem(where, what, "Use a run with the same spaces.", code="spaces-differ"))
    return Snapshot.of(run.saved_config.algo, agent, is_greedy)


def _knows_the_game(agent: Agent, plan: Plan, team: str | None) -> bool:
    """Return whether it has played the agents that it is to, in the spaces that they have now."""
    if agent.roster is None:
        return False
    if not plan.agents:
        return True
    theirs = agent.roster.arguments[:2]
    ours = plan.agents[:2]
    if team is not None and team not in plan.config.learning_teams:  # The Plan has no spaces of this team.
        return bool(matching(plan.config.params.teams[team], agent.roster.agents))
    names = list(ours[0]) if team is None else matching(plan.config.params.teams[team], list(ours[0]))
    if agent.roster.treats_all_alike:  # It may have played with other names, or fewer of them.
        return all(same_shapes(agent.roster, _spaces_of(name, ours)) for name in names)
    return all(
        name in theirs[0] and same_shapes(_spaces_of(name, theirs), _spaces_of(name, ours)) for name in names
    )


def _spaces_of(name: Any, by_agent: Sequence[Any]) -> Any:
    return SimpleNamespace(observation_space=by_agent[0][name], action_space=by_agent[1][name])


class PastSelves(BaseCallback):
    """For `opponent: past`, it freezes the learner now and then, and hands the snapshot to every env.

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
