"""Play a comparison: one player after another, each under its own layers, over the same instances."""

from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch

from vecmask.algos.build import load_to_act
from vecmask.config.plan import Plan
from vecmask.config.references import as_json
from vecmask.envs.rules import RANDOM
from vecmask.errors import ConfigError
from vecmask.evaluation.comparison import Comparison
from vecmask.evaluation.players import Player, SeededByEpisode
from vecmask.run.folder import RunFolder, folder_name
from vecmask.run.loading import fitting_stack
from vecmask.run.models import required_vec_normalize
from vecmask.runs.entrants import ComparisonPlan, Entrant
from vecmask.runs.evaluation import EvaluationEnvs, Evaluator
from vecmask.seeds import global_generators_seeded
from vecmask.training.listener import ProgressListener
from vecmask.training.signals import StopSignals


def compare(comparison: ComparisonPlan, listener: ProgressListener | None = None) -> Comparison:
    """A model that does not fit the env is a ConfigError before anyone has played.

    Players whose Plans make the same envs get the very same ones, whatever those drew as they were made.
    """
    listener, instances = listener or ProgressListener(), comparison.instances
    torch.set_num_threads(1)  # The cores are the workers'.
    for entrant, plan in comparison.entrants[1:]:  # The first is opened before any play in any case.
        if entrant.model:
            with ExitStack() as resources:
                envs = EvaluationEnvs(_on_one_env(plan), 1, instances.env_seed)
                _seat(entrant, plan, resources.enter_context(closing(envs)), listener, resources)

    by_envs: dict[str, list[tuple[Entrant, Plan]]] = {}
    for entrant, plan in comparison.entrants:
        by_envs.setdefault(str(_envs_of(plan)), []).append((entrant, plan))
    evaluations, scores = {}, {}
    for entrants in by_envs.values():
        with ExitStack() as resources:
            plan = entrants[0][1]
            envs = resources.enter_context(closing(EvaluationEnvs(plan, plan.n_envs, instances.env_seed)))
            for entrant, plan in entrants:
                envs.count_again()
                player, evaluator = _seat(entrant, plan, envs, listener, resources)
                evaluations[entrant.name] = evaluator.play(entrant.name, player, instances)
                scores[entrant.name] = envs.scores_of(evaluations[entrant.name], instances)

    names = [entrant.name for entrant, _ in comparison.entrants]
    are_held_out = all(plan.holds_instances_out for _, plan in comparison.entrants)
    in_order = {name: scores[name] for name in names}
    return Comparison(
        in_order, comparison.config.objective, are_held_out, {name: evaluations[name] for name in names}
    )


def _envs_of(plan: Plan) -> list[Any]:
    """Return all in which two entrants' envs may differ."""
    masked = plan.with_env_mask()
    if plan.env.is_vectorised:  # A library's batch stacks the frames and picks the spaces itself.
        return [id(plan)]
    settings = [masked.config.get(key) or None for key in ("env_wrapper", "agent_identity")]
    on_empty = masked.config.get("on_empty_mask", "error")
    return as_json([*settings, on_empty, masked.action_mask, masked.action_mask_format, plan.instance_source])


def _on_one_env(plan: Plan) -> Plan:
    vec_env = plan.vec_env if plan.env.is_vectorised or plan.worker_per_env else "dummy"
    return replace(plan, config=plan.config.with_values({"n_envs": 1}), vec_env=vec_env)


def _seat(
    entrant: Entrant, plan: Plan, envs: EvaluationEnvs, listener: ProgressListener, resources: ExitStack
) -> tuple[Player, Evaluator]:
    config, path = plan.config, entrant.model
    if path is None:
        evaluator = resources.enter_context(closing(Evaluator(plan, envs, StopSignals(), listener)))
        return entrant.rule or RANDOM, evaluator
    folder = entrant.run.folder if entrant.run else RunFolder(path.parent, folder_name(config.env))
    try:
        with global_generators_seeded(0):
            model = load_to_act(config, path, config.device)
        statistics = required_vec_normalize(path, folder, config)
        evaluator = resources.enter_context(
            closing(Evaluator(plan, envs, StopSignals(), listener, statistics))
        )
        fitting_stack(model, config, lambda: evaluator.venv)
    except ConfigError as error:
        problems = list(error.problems)
        for index, problem in enumerate(problems):
            if problem.where.startswith("-"):
                problems[index] = replace(problem, where=entrant.name)
        raise ConfigError(*problems) from error
    return SeededByEpisode(model), evaluator
