"""Score players: `evaluate` on an env that the caller has made, and `compare` for `vecmask evaluate`.

It loads torch, so it is imported only when one of the two is called for.
"""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from vecmask.algos.agent import Agent
from vecmask.algos.builder import load_to_act
from vecmask.algos.learner import Learner
from vecmask.algos.model_player import ModelPlayer, Predictor
from vecmask.algos.searching import (
    check_keeps_nothing,
    guide_on,
    searches_in_workers,
    searches_seats,
    simulation_of,
)
from vecmask.config.plan import Plan
from vecmask.config.references import Ref, as_json
from vecmask.config.settings import RANDOM
from vecmask.envs.players import Player, as_player
from vecmask.envs.simulation import Simulation
from vecmask.errors import ConfigError, Problem, did_you_mean, shown
from vecmask.play.benchmark import Batch
from vecmask.play.comparison import Comparison
from vecmask.play.episodes import Evaluation, Instances
from vecmask.play.loop import play
from vecmask.play.search import NONE, Budget, Method, Search
from vecmask.play.solutions import Recording
from vecmask.play.tournament import Match, Tournament
from vecmask.preflight.entrants import ComparisonPlan, Entrant
from vecmask.run.folder import RunFolder, folder_name
from vecmask.run.loading import load
from vecmask.run.models import required_vec_normalize
from vecmask.run.opening import agent_of, fitting_stack
from vecmask.seeds import global_generators_seeded
from vecmask.training.evaluator import EvaluationEnvs, Evaluator, Results, play_benchmark
from vecmask.training.listener import ProgressListener
from vecmask.training.opponents import opponent_named
from vecmask.training.signals import StopSignals
from vecmask.vec.normalizers import normalizers_in
from vecmask.vec.vec_envs import vec_env_of

_OF_OBSERVATIONS = ("obs_rms", "norm_obs", "norm_obs_keys", "clip_obs", "epsilon")
"""The attributes of a `VecNormalize` that decide what a model sees."""


def evaluate(
    model: Predictor | Player | Callable[..., Any] | str | os.PathLike[str],
    venv: VecEnv | gym.Env,
    n_episodes: int,
    deterministic: bool = True,
    *,
    seed: int | None = None,
    metrics: Sequence[str] = (),
    options: Sequence[Mapping[str, Any]] = (),
    on_step: Callable[[Evaluation], None] | None = None,
) -> Evaluation:
    """Play `n_episodes` under the env's masks, and return an `Evaluation`.

    Each env plays a fixed share. Taking the first episodes to finish would favour the short ones.
    Returns are a monitor's where there is one, and never normalised. A live model sees observations as its
    own `VecNormalize` scales them, and no statistics are changed.

    :param model: the player: anything with SB3's `predict`; a `Run`, its folder or a model's file, which
        `load` opens; "random"; or a rule `fn(obs, mask)`, which gets the env too if it has a parameter named
        `env`. A class with a `predict` of your own asks for masks with `takes_masks = True`.
    :param venv: a `VecEnv` or one env, which is reset first. An `Agent` or a saved model normalises and
        stacks frames itself, so its env needs only the run's `env_wrapper`.
    :param n_episodes: over all the envs
    :param deterministic: a model takes the likeliest action, not a sample
    :param seed: with it, episode i is the same instance for any player and any number of envs, and that of
        `vecmask evaluate --seed`
    :param metrics: keys of the info at an episode's end
    :param options: your own instances: episode i is reset with number i of these
    :param on_step: called after each step with the result so far

    Example::

        model = vecmask.MaskablePPO("MlpPolicy", gym.make("Taxi-v4"))
        for player in (model, "random", lambda obs, mask: mask.argmax()):
            print(vecmask.evaluate(player, gym.make("Taxi-v4"), n_episodes=2, seed=0).mean_reward)
    """
    if isinstance(model, Learner) and venv is model.env:
        venv = model.get_env() or venv  # Its `predict` speaks in the env's own spaces.
    if n_episodes < 1:
        what = f"{n_episodes} is not above 0."
        raise ConfigError(Problem("n_episodes", what, "Raise it.", code="invalid-value"))
    if seed is not None and seed < 0:
        what = f"{seed} is below 0."
        raise ConfigError(Problem("seed", what, "Raise it, or leave it out.", code="invalid-value"))
    if seed is None and options:
        seed = 0
    if isinstance(metrics, str):
        metrics = [metrics]
    venv = vec_env_of(venv)
    layers = normalizers_in(venv)
    opened = _opened(model)
    _check_normalised_once(opened, layers)
    trained_under = normalizers_in(opened.env) if isinstance(opened, BaseAlgorithm) else []
    if not layers and any(layer.norm_obs for layer in trained_under):
        opened = agent_of(opened)
    player = _player_for(opened, deterministic)
    with _statistics_fixed(layers, trained_under):
        result = play(player, venv, Instances(n_episodes, seed, options), metrics=metrics, on_step=on_step)
    for name, values in result.metrics.items():
        if np.isnan(values).all():
            what = f"no episode ended with a number under {name!r} in its info."
            fix = "Put it in the info of the last step."
            raise ConfigError(Problem("metrics", what, fix, code="unknown-metric"))
    return result


def _opened(model: Any) -> Any:
    """Return the `Agent` for a path, and anything else as it is."""
    if not isinstance(model, str | os.PathLike) or model == RANDOM:
        return model
    name = os.fspath(model)
    if not any(map(os.path.exists, (name, f"{name}.zip"))):
        fix = did_you_mean(name, [RANDOM], 'Give a run, a model or its file, a function, or "random".')
        raise ConfigError(Problem(name, "is no file or folder.", fix, code="no-such-file"))
    with torch.random.fork_rng(devices=[]):  # Loading a model draws weights before it reads its own.
        return load(name)


def _player_for(model: Any, deterministic: bool) -> Player:
    if hasattr(model, "predict"):
        return ModelPlayer(model, deterministic)
    if isinstance(model, Player | Ref) or callable(model) or model == RANDOM:
        return as_player(model)
    what = f'{shown(model)} is not a model, a function of (obs, mask) or "random".'
    fix = "Give one of those, or the path of a run or a model."
    raise ConfigError(Problem("player", what, fix, code="invalid-value"))


def _check_normalised_once(model: Any, layers: list[VecNormalize]) -> None:
    normalises = isinstance(model, Agent) and model.normalizer is not None and model.normalizer.norm_obs
    if normalises and any(layer.norm_obs for layer in layers):
        what = "has a VecNormalize, and this agent normalises observations itself."
        raise ConfigError(Problem("venv", what, "Give the env below that wrapper.", code="normalised-twice"))


@contextmanager
def _statistics_fixed(layers: list[VecNormalize], trained_under: list[VecNormalize]) -> Iterator[None]:
    """Inside this block the layers learn nothing, and scale observations as the model's own do."""

    def attributes(layer: VecNormalize, *names: str) -> dict[str, Any]:
        return {name: vars(layer)[name] for name in names if name in vars(layer)}

    before = [attributes(layer, "training", *_OF_OBSERVATIONS) for layer in layers]
    try:
        for layer in layers:
            layer.training = False
        for layer, source in zip(layers, trained_under, strict=False):
            vars(layer).update(attributes(source, *_OF_OBSERVATIONS))
        yield
    finally:
        for layer, state in zip(layers, before, strict=True):
            vars(layer).update(state)


def compare(
    comparison: ComparisonPlan, listener: ProgressListener | None = None, stop_file: Path | None = None
) -> Comparison:
    """Play one entrant after another, each under its own layers, over the same instances.

    An entrant that cannot play is a ConfigError before anyone has. Entrants whose Plans make the same envs
    get the very same ones, whatever those drew as they were made.

    :param stop_file: once that exists, each search gives its best so far
    """
    benchmark = comparison.benchmark
    objective = comparison.config.objective
    torch.set_num_threads(1)  # The cores are the workers'.
    contest = _Contest(
        comparison, listener or ProgressListener(), Budget(comparison.search_seconds, stop_file)
    )
    for instances in benchmark.batches if benchmark else [comparison.instances]:
        contest.check(instances)
    contest.say_how_it_searches()
    if benchmark is not None:
        result = play_benchmark(benchmark, objective, contest.play)
    else:
        results = contest.play(comparison.instances)
        result = Comparison(
            {name: scores for name, (_, scores) in results.items()},
            objective,
            all(plan.holds_instances_out for _, plan in comparison.entrants),
            {name: evaluation for name, (evaluation, _) in results.items()},
        )
    searched = [entrant for entrant, _ in comparison.entrants if entrant.search != NONE]
    searches = {entrant.label: (entrant.name, entrant.search) for entrant in searched}
    return replace(result, searches=searches, teams=comparison.entrants[0][1].config.learning_teams)


def hold_tournament(comparison: ComparisonPlan, listener: ProgressListener) -> Tournament:
    """Have each entrant meet each later one, on the same openings and from each seat."""
    torch.set_num_threads(1)
    contest = _Contest(comparison, listener, Budget())
    contest.check(comparison.instances)
    names = [entrant.name for entrant, _ in comparison.entrants]
    return Tournament(names, contest.matches(comparison.instances))


class _Contest:
    """The entrants of a comparison, with their models, and what trials have shown of their envs."""

    def __init__(self, comparison: ComparisonPlan, listener: ProgressListener, budget: Budget) -> None:
        self._keeps_actions = comparison.keeps_actions
        self._listener = listener
        self._budget = budget
        self._models: dict[Path | None, BaseAlgorithm] = {}
        self._simulations: dict[tuple[int, str], Simulation] = {}
        """By the identity of the instances, and by the envs."""
        self._entrants = []
        for entrant, plan in comparison.entrants:
            if entrant.model is not None and entrant.model not in self._models:
                with _blaming(entrant), global_generators_seeded(0):
                    self._models[entrant.model] = load_to_act(plan.config, entrant.model, plan.config.device)
            is_bound_here = entrant.searches and not searches_in_workers(self._player_of(entrant, plan), plan)
            self._entrants.append((entrant, _in_this_process(plan) if is_bound_here else plan))

    def check(self, instances: Instances) -> None:
        """Open each entrant on one env, which no one will play on."""
        for number, (entrant, plan) in enumerate(self._entrants):
            is_opened_next = number == 0 and not isinstance(instances, Batch)
            if entrant.solutions:
                Recording.on(instances, entrant.name, entrant.solutions)
            elif entrant.searches or (entrant.model and not is_opened_next):
                with ExitStack() as resources:
                    envs = resources.enter_context(closing(_envs_for(_on_one_env(plan), instances)))
                    _, evaluator = self._open(entrant, plan, instances, envs, resources)
                    if entrant.searches:
                        check_keeps_nothing(self._player_of(entrant, plan), evaluator.venv, instances)

    def say_how_it_searches(self) -> None:
        """Tell of each way that is used, with its highest cost."""
        by_cost = sorted(self._simulations.values(), key=lambda simulation: simulation.seconds)
        for simulation in {(found.cls, found.is_random): found for found in by_cost}.values():
            self._listener.note(str(simulation))

    def play(self, instances: Instances) -> Results:
        by_envs: dict[str, list[tuple[Entrant, Plan]]] = {}
        for entrant, plan in self._entrants:
            by_envs.setdefault(f"{_envs_of(plan)} on {plan.vec_env}", []).append((entrant, plan))
        results = {}
        for entrants in by_envs.values():
            with ExitStack() as resources:
                envs = resources.enter_context(closing(_envs_for(entrants[0][1], instances)))
                for entrant, plan in entrants:
                    envs.count_again()
                    player, evaluator = self._open(entrant, plan, instances, envs, resources)
                    keeps_actions = self._keeps_actions or isinstance(player, Recording)
                    evaluation = evaluator.play(entrant.label, player, instances, keeps_actions=keeps_actions)
                    if isinstance(player, Recording):
                        self._review(player, evaluation)
                    results[entrant.label] = evaluation, envs.scores_of(evaluation, instances)
        return {entrant.label: results[entrant.label] for entrant, _ in self._entrants}

    def matches(self, instances: Instances) -> list[Match]:
        """With over two seats, one player is alone against the other's copies, so they change round."""
        agents = self._entrants[0][1].agents
        is_uneven = agents is not None and len(agents[0]) > 2
        rivals = [self._as_a_rival(entrant, plan) for entrant, plan in self._entrants]
        matches: dict[frozenset[str], Match] = {}
        for number, (entrant, plan) in enumerate(self._entrants if is_uneven else self._entrants[:-1]):
            with ExitStack() as resources:
                envs = resources.enter_context(closing(_envs_for(plan, instances)))
                player, evaluator = self._open(entrant, plan, instances, envs, resources)
                others = rivals[:number] if is_uneven else []
                for name, rival in (*others, *rivals[number + 1 :]):
                    evaluation = evaluator.play(
                        f"{entrant.name} against {name}", player, instances, rival=rival
                    )
                    match = Match.of(entrant.name, name, evaluation, instances.n_seats)
                    pair = frozenset([entrant.name, name])
                    matches[pair] = matches[pair].with_return(match) if pair in matches else match
        return list(matches.values())

    @staticmethod
    def _as_a_rival(entrant: Entrant, plan: Plan) -> tuple[str, Player]:
        if entrant.player is not None:
            return entrant.name, entrant.player
        return entrant.name, opponent_named(str(entrant.model), plan, entrant.name, plan.plays_greedily)

    def _review(self, recording: Recording, evaluation: Evaluation) -> None:
        """Say where a file is wrong, and take out the time of its replay, which is not that of solving."""
        mismatches = list(recording.mismatches(evaluation))
        if mismatches:
            more = f" There are {len(mismatches) - 1} more such." if len(mismatches) > 1 else ""
            self._listener.note(f"{mismatches[0]}{more} The scores are those of the replay.")
        evaluation.episodes = [replace(episode, seconds=math.nan) for episode in evaluation.episodes]

    def _player_of(self, entrant: Entrant, plan: Plan) -> Player:
        if entrant.player is not None:
            return entrant.player
        return ModelPlayer(
            self._models[entrant.model], plan.evaluates_deterministically, samples_by_episode=True
        )

    def _open(
        self, entrant: Entrant, plan: Plan, instances: Instances, envs: EvaluationEnvs, resources: ExitStack
    ) -> tuple[Player, Evaluator]:
        """Return an entrant's player, and the evaluator with its layers."""
        config = plan.config
        path = entrant.model
        with _blaming(entrant):
            statistics = None
            if path is not None:
                folder = (
                    entrant.run.folder if entrant.run else RunFolder(path.parent, folder_name(config.env))
                )
                statistics = required_vec_normalize(path, folder, config)
            evaluator = Evaluator(plan, envs, StopSignals(), self._listener, statistics)
            resources.enter_context(closing(evaluator))
            if path is not None:
                fitting_stack(self._models[path], config, lambda: evaluator.venv)
        if entrant.solutions:
            return Recording.on(instances, entrant.name, entrant.solutions), evaluator
        player = self._player_of(entrant, plan)
        if not entrant.searches:
            return player, evaluator
        guide = guide_on(evaluator.venv, player, entrant.name)
        method = Method.named(entrant.search, "--search")
        of_seats = searches_seats(plan, method)
        key = id(instances), str([_envs_of(plan), of_seats])
        if key not in self._simulations:
            self._simulations[key] = simulation_of(
                evaluator.venv, config.objective.measure, instances, of_seats
            )
        simulation = self._simulations[key]
        search = Search(
            guide, method, config.objective, simulation, self._budget, instances.resets, plan.is_cooperative
        )
        return search, evaluator


def _in_this_process(plan: Plan) -> Plan:
    return replace(plan, config=plan.config.with_values({"n_envs": 1}), vec_env="dummy", n_workers=0)


def _envs_for(plan: Plan, instances: Instances) -> EvaluationEnvs:
    if isinstance(instances, Batch):
        return EvaluationEnvs.for_batch(plan, instances, plan.n_envs)
    return EvaluationEnvs(plan, plan.n_envs, instances.env_seed)


def _envs_of(plan: Plan) -> list[Any]:
    """Return all in which two entrants' envs may differ."""
    if plan.env.is_vectorised:  # A library's batch stacks the frames and picks the spaces itself.
        return [id(plan)]
    masked = plan.with_env_mask()
    params = masked.config.params
    mask = [masked.action_mask, masked.action_mask_format, params.on_empty_mask]
    return as_json(
        [
            params.env_wrapper,
            params.agent_identity,
            params.teams,
            params.shared_policy,
            *mask,
            plan.instance_source,
        ]
    )


def _on_one_env(plan: Plan) -> Plan:
    vec_env = plan.vec_env if plan.env.is_vectorised or plan.worker_per_env else "dummy"
    return replace(plan, config=plan.config.with_values({"n_envs": 1}), vec_env=vec_env)


@contextmanager
def _blaming(entrant: Entrant) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        problems = list(error.problems)
        for index, problem in enumerate(problems):
            if problem.where.startswith("-"):  # Among several players, a flag does not say which is meant.
                problems[index] = replace(problem, where=entrant.name)
        raise ConfigError(*problems) from error
