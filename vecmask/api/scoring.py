"""What `vecmask evaluate` does: several entrants play the same instances, or each other."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from vecmask.algos.builder import load_to_act
from vecmask.algos.model_player import ModelPlayer
from vecmask.algos.searching import (
    check_keeps_nothing,
    guide_on,
    searches_in_workers,
    searches_seats,
    simulation_of,
)
from vecmask.config.plan import Plan
from vecmask.config.references import as_json
from vecmask.envs.players import Player
from vecmask.envs.simulation import Simulation
from vecmask.errors import ConfigError
from vecmask.play.benchmark import Batch
from vecmask.play.comparison import Comparison
from vecmask.play.episodes import Evaluation, Instances
from vecmask.play.search import NONE, Budget, Method, Search
from vecmask.play.solutions import Recording
from vecmask.play.tournament import Match, Tournament
from vecmask.preflight.entrants import ComparisonPlan, Entrant
from vecmask.run.folder import RunFolder, folder_name
from vecmask.run.models import required_vec_normalize
from vecmask.run.opening import fitting_stack
from vecmask.seeds import global_generators_seeded
from vecmask.training.evaluator import EvaluationEnvs, Evaluator, Results, play_benchmark
from vecmask.training.listener import ProgressListener
from vecmask.training.opponents import opponent_named
from vecmask.training.signals import StopSignals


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
    contest.note_simulations()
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
    """The entrants of a comparison, with their models and the simulations that their searches use."""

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
            if entrant.searches and not searches_in_workers(self._player_of(entrant, plan), plan):
                plan = _in_this_process(plan)
            self._entrants.append((entrant, plan))

    def check(self, instances: Instances) -> None:
        """Open each entrant on a spare env, so that one that cannot play is refused before any has."""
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

    def note_simulations(self) -> None:
        """Tell of each way in which a search copies an env, with its highest cost."""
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
                folder = RunFolder(path.parent, folder_name(config.env))
                if entrant.run:
                    folder = entrant.run.folder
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
    """Give a problem the entrant's name as its place, since a flag does not say which player is meant."""
    try:
        yield
    except ConfigError as error:
        problems = list(error.problems)
        for index, problem in enumerate(problems):
            if problem.where.startswith("-"):
                problems[index] = replace(problem, where=entrant.name)
        raise ConfigError(*problems) from error
