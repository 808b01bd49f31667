"""Play a comparison: one player after another, each on its own stack, over the same instances."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import torch
from stable_baselines3.common.vec_env import VecEnv

from vecmask.config.plan import Plan
from vecmask.envs.rules import RANDOM
from vecmask.envs.seeding import global_generators_seeded
from vecmask.errors import ConfigError, MaskError
from vecmask.evaluation.comparison import Comparison
from vecmask.evaluation.instances import Instances
from vecmask.evaluation.players import Player, SeededByEpisode
from vecmask.evaluation.results import Evaluation
from vecmask.runs.entrants import ComparisonPlan, Entrant
from vecmask.runs.evaluation import Evaluator
from vecmask.runs.folder import RunFolder, folder_name
from vecmask.runs.listener import ProgressListener
from vecmask.runs.loading import open_with_envs
from vecmask.runs.opponents import opponents_named
from vecmask.runs.saved import SavedRun
from vecmask.runs.signals import StopSignals
from vecmask.vec.stack import build_stack


def compare(comparison: ComparisonPlan, listener: ProgressListener | None = None) -> Comparison:
    """A model that does not fit the env is a ConfigError before anyone has played."""
    listener, instances = listener or ProgressListener(), comparison.instances
    torch.set_num_threads(1)  # The cores are the workers'.
    for entrant, plan in comparison.entrants[1:]:  # The first is opened before any play in any case.
        if entrant.model:
            with _opened(entrant, _on_one_env(plan), instances):
                pass
    played = {one.name: _play(one, plan, instances, listener) for one, plan in comparison.entrants}
    return Comparison(played, comparison.config.objective)


def _on_one_env(plan: Plan) -> Plan:
    vec_env = plan.vec_env if plan.env.is_vectorised or plan.worker_per_env else "dummy"
    return replace(plan, config=plan.config.with_values({"n_envs": 1}), vec_env=vec_env)


def _play(entrant: Entrant, plan: Plan, instances: Instances, listener: ProgressListener) -> Evaluation:
    def under(plan: Plan) -> Evaluation:
        with _opened(entrant, plan, instances) as (player, venv):
            return Evaluator(plan, venv, None, StopSignals(), listener).play(entrant.name, player, instances)

    if entrant.model is None or plan.config.algorithm.masks:
        return under(plan)
    try:  # A model without masks needs the env's only to have its illegal actions counted.
        return under(plan.with_env_mask())
    except MaskError as error:
        listener.note(f"The illegal actions of {entrant.name} are not counted: {error}")
        return under(plan)


@contextmanager
def _opened(entrant: Entrant, plan: Plan, instances: Instances) -> Iterator[tuple[Player, VecEnv]]:
    config, seed = plan.config, instances.env_seed
    opponents = opponents_named(
        plan.opponents(evaluating=True), plan, config.where("eval_opponent", "opponent")
    )
    if (path := entrant.model) is None:
        player: Player = entrant.rule or RANDOM
        venv = build_stack(plan, plan.n_envs, seed, evaluating=True, opponents=opponents)
    else:
        run = entrant.run or SavedRun(RunFolder(path.parent, folder_name(config.env)), config, {})
        try:
            with global_generators_seeded(seed):
                model, venv = open_with_envs(
                    run, plan, path, seed=seed, device=config.device, opponents=opponents
                )
        except ConfigError as error:
            named = (
                replace(one, where=entrant.name) if one.where[0] == "-" else one for one in error.problems
            )
            raise ConfigError(*named) from error
        player = SeededByEpisode(model)
    with closing(venv):
        yield player, venv
