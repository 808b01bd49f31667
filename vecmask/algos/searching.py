"""Give a player a search: find its guide, try how its envs can be simulated, and refuse what cannot work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from vecmask.algos.learner import Learner
from vecmask.algos.model_player import ModelPlayer
from vecmask.config.fingerprints import Survey, changes_between
from vecmask.config.plan import Plan
from vecmask.config.run_config import Objective
from vecmask.config.settings import SELF
from vecmask.envs.aec import AECToGym
from vecmask.envs.contents import is_an_env
from vecmask.envs.lineup import Lineup
from vecmask.envs.pipeline import Pipeline
from vecmask.envs.players import Memory, Move, Player, RandomPlayer, Rule, Seat
from vecmask.envs.simulation import (
    Simulation,
    simulation_after_reset,
    simulation_of_live,
    simulation_of_seats,
)
from vecmask.envs.simulator import ByCopy, ByReplay
from vecmask.errors import ConfigError, MaskError, Problem, VecmaskError, one_line
from vecmask.kernels.actor import SquashedActor
from vecmask.kernels.set_actor import CompiledSetActor
from vecmask.masks.options import MaskOptions
from vecmask.nested import Obs, map_leaves
from vecmask.play.episodes import Instances
from vecmask.play.guides import CompiledGuide, Guide, PolicyGuide, RuleGuide
from vecmask.play.loop import play
from vecmask.play.search import MCTS, NONE, Budget, Method, Search, Searcher
from vecmask.play.solutions import Solution
from vecmask.policies.traits import Q_HEADS, traits_of
from vecmask.seeds import Stream, generator_for, global_generators_seeded
from vecmask.vec.adapter import BackendVecEnv
from vecmask.vec.follower import pipeline_of, unknown_wrappers
from vecmask.vec.masker import mask_getter
from vecmask.vec.normalizers import reward_unit
from vecmask.vec.vec_envs import vec_env_of

_MOVES_TRIED = 16


def simulation_of(venv: VecEnv, measure: str, instances: Instances, of_seats: bool = False) -> Simulation:
    """Try the ways to simulate a stack's first env, on the first instance. The stack then needs a reset.

    :param of_seats: the search goes through all the seats of its game
    """
    bottom = venv.unwrapped
    assert isinstance(bottom, BackendVecEnv)
    mask_getter(venv)  # It settles the mask's source.
    backend = bottom.backend
    trial = simulation_of_seats if of_seats else simulation_after_reset
    (simulation,) = backend.call(trial, [0], measure, backend.mask_options, instances[0])
    return simulation


def searches_seats(plan: Plan, method: Method) -> bool:
    return method.kind == MCTS and plan.env.has_opponents


def check_keeps_nothing(player: Player, venv: VecEnv, instances: Instances) -> None:
    """Refuse a player that remembers its moves where a search cannot take that back. A rule is tried."""
    if isinstance(player, ModelPlayer | RandomPlayer):
        return
    changes = ["its state"] if player.memory != Memory.NONE else []
    if isinstance(player, Rule) and player.may_keep_state:
        before = Survey(player.function).fingerprint
        play(player, venv, instances, max_steps=_MOVES_TRIED)
        changes = changes_between(before, Survey(player.function).fingerprint)
    if changes:
        what = f"changes {changes[0]} as it plays, which a search could not take back."
        fix = "Search with a rule that goes by its arguments alone."
        raise ConfigError(Problem(player.name, what, fix, code="cannot-search"))


def searches_in_workers(player: Player, plan: Plan) -> bool:
    """Return whether a search by this player can run beside envs that are in other processes."""
    source, mask_format = plan.env_mask
    may_be_asked_for = str(source).startswith("next:") or mask_format == "combinations"
    if may_be_asked_for:  # Workers do not act under such a mask.
        return False
    return player.plays_in_workers or compiled_actor_of(player) is not None


def guide_on(venv: VecEnv, player: Player, name: str) -> Guide:
    """Return the guide that acts as the player does on this stack."""
    for wrapper in unknown_wrappers(venv):
        what = f"plays through a {wrapper}, which a search cannot take back."
        raise ConfigError(Problem(name, what, "Do its work in an env_wrapper.", code="cannot-search"))
    unit = reward_unit(unwrap_vec_normalize(venv))
    return guide_for(player, pipeline_of(venv), name, mask_getter(venv) is not None, unit)


def guide_for(player: Player, pipeline: Pipeline, name: str, has_masks: bool, unit: float) -> Guide:
    """Return the guide for a model under this preprocessing, or for a rule. `unit` is its `reward_unit`."""
    if not isinstance(player, ModelPlayer):
        return RuleGuide(player)
    if has_masks and not player.takes_masks:
        what = "was trained without masks, and a search takes only legal actions."
        raise ConfigError(Problem(name, what, "Train it with a masked algorithm.", code="cannot-search"))
    model = player.model
    is_a_q_learner = any(hasattr(model.policy, head) for head in Q_HEADS)
    arguments: dict[str, Any] = {
        "scores_combinations": traits_of(model.policy).row.obeys_dependent_masks,
        "has_samples": not is_a_q_learner,
        "gamma": getattr(model, "gamma", 1.0),
        "reward_unit": unit,
    }
    actor = compiled_actor_of(player)
    if actor is None:
        return TorchGuide(name, pipeline, player=player, **arguments)
    critic = model.compiled_critic() if getattr(model, "has_critic", True) else None
    return CompiledGuide(name, pipeline, actor=actor, critic=critic, **arguments)


def compiled_actor_of(player: Player | None) -> Any:
    """Return a model's compiled actor, if it has one that a search can use."""
    model = player.model if isinstance(player, ModelPlayer) else None
    if not isinstance(model, Learner):
        return None
    if not model.takes_masks and isinstance(model.action_space, spaces.MultiBinary):
        return None  # It has one logit for each bit.
    actor = model.compiled_actor(deterministic=True)
    if isinstance(actor, SquashedActor):
        return None  # It draws no samples.
    return actor.fixed() if isinstance(actor, CompiledSetActor) else actor


@contextmanager
def explaining_a_missing_reset() -> Iterator[None]:
    """Name the likely cause where an env refuses a step, or lacks an attribute, before its first reset.

    A bare env cannot be asked whether it has been reset.
    """
    try:
        yield
    except (AttributeError, ConfigError) as error:
        cause = error.__cause__ or error
        lacks_an_attribute = isinstance(cause, AttributeError) and is_an_env(cause.obj)
        if not (lacks_an_attribute or isinstance(cause, gym.error.ResetNeeded)):
            raise
        what = f"seems not to have been reset: {one_line(cause)}."
        fix = "Call its reset first, and pass the newest observation."
        raise ConfigError(Problem("env", what, fix, code="cannot-search")) from cause


@dataclass
class Solver:
    """An `Agent`'s search on envs that its user has made. It remembers its trial of the last one."""

    player: ModelPlayer
    objective: Objective = field(default_factory=Objective)
    masks: MaskOptions = field(default_factory=MaskOptions)
    perfect_information: bool = False
    is_cooperative: bool = False
    reward_unit: float = 1.0
    _tried: tuple[Any, Simulation] | None = None

    def solve(
        self, env: gym.Env, pipeline: Pipeline, method: Method, budget: Budget, instances: Instances
    ) -> Solution:
        venv = vec_env_of(env, self.masks)
        guide = self._guide(pipeline, has_masks=mask_getter(venv) is not None)
        player: Player = _Greedy(guide)
        how = ""
        if method.kind != NONE:
            simulation = self._simulation(env, lambda: simulation_of(venv, self.objective.measure, instances))
            player = Search(guide, method, self.objective, simulation, budget, instances.resets)
            how = str(simulation)
        (episode,) = play(player, venv, instances, keeps_actions=True).episodes
        actions = [map_leaves(_plain, action) for action in episode.actions]
        return Solution(actions, episode.reward, dict(episode.info), instances.seeds[0], str(method), how)

    def seat_in(self, game: Any, pipeline: Pipeline, method: Method) -> gym.Env:
        """Return a live game as an env for the player whose turn it is. The policy takes the other seats."""
        opponent: Any = SELF
        if method.kind != MCTS:
            opponent = _Greedy(self._guide(pipeline, has_masks=self.player.takes_masks))
        return AECToGym.at_its_turn(game, self.masks, Lineup(opponents={None: [opponent]}))

    def decide(self, env: gym.Env, pipeline: Pipeline, method: Method, obs: Obs, action_masks: Any) -> Any:
        measure = self.objective.measure
        obs, mask = ByCopy(env, self.masks, measure, None).present_view(obs, action_masks)
        guide = self._guide(pipeline, has_masks=mask is not None)
        seat = Seat(env.action_space, generator_for(Stream.SEARCH, None), env.unwrapped, stack=env)
        if method.kind == NONE:
            return _Greedy(guide).seated(seat)(obs, mask)
        simulation = self._simulation(env, lambda: simulation_of_live(env, measure, self.masks, mask))
        if simulation.cls is ByReplay:  # `solve` knew the seed, and this does not.
            simulation = simulation_of_live(env, measure, self.masks, mask)
        search = Search(guide, method, self.objective, simulation, is_cooperative=self.is_cooperative)
        return Searcher(search, seat).decided(obs, mask)

    def _guide(self, pipeline: Pipeline, has_masks: bool) -> Guide:
        if self.player.takes_masks and not has_masks:
            what = f"this {self.player.name} acts under action masks, and the env shows none here."
            raise MaskError(f"{what} `search` takes one that is in the info as action_masks.")
        return guide_for(self.player, pipeline, self.player.name, has_masks, self.reward_unit)

    def _simulation(self, env: gym.Env, trial: Callable[[], Simulation]) -> Simulation:
        users_env = env.bare_game if isinstance(env, AECToGym) else env
        if self._tried is None or self._tried[0] is not users_env:
            self._tried = users_env, trial()
        return self._tried[1]


def _plain(part: Any) -> Any:
    return part.item() if isinstance(part, np.generic) else part


class _Greedy(Player):
    """A guide with no search."""

    may_keep_state = False

    def __init__(self, guide: Guide) -> None:
        self._guide = guide

    def begin(self, seat: Seat) -> Move:
        memory = None

        def move(obs: Obs, mask: Any) -> Any:
            nonlocal memory
            action, memory = self._guide.move(obs, mask, memory)
            return action

        return move


@dataclass
class TorchGuide(PolicyGuide):
    """Any other model. It acts in the process that has loaded it."""

    player: ModelPlayer

    plays_in_workers = False

    def _actions(self, obs: Obs, masks: Any, state: Any, samples: bool) -> tuple[np.ndarray, Any]:
        starts = np.array([state is None])
        if not samples:
            return self.player.actions(obs, masks, state, starts, deterministic=True)
        with global_generators_seeded(int(self._rng.integers(2**31))):
            return self.player.actions(obs, masks, state, starts, deterministic=False)

    def _scores(self, obs: Obs, masks: Any, state: Any) -> np.ndarray | None:
        if not self.has_samples:
            return self.player.values(obs, masks, state)
        try:
            probabilities = self.player.probabilities(obs, masks, state)
        except VecmaskError:  # There are too many combinations.
            return None
        return np.log(np.maximum(probabilities, np.finfo(np.float32).tiny))

    def _value(self, obs: Obs, masks: Any, state: Any) -> float | None:
        if traits_of(self.player.model.policy).row.has_members:
            return None
        try:
            return float(self.player.values(obs, masks, state).max())
        except VecmaskError:  # It has no critic, or none whose memory is kept.
            return None
