"""A run's evaluations: of its model on the way, of its baselines and random play, and of all at its end."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization

from vecmask.algos.builder import load_to_act
from vecmask.algos.model_player import ModelPlayer
from vecmask.config.fingerprints import changes_between
from vecmask.config.plan import InstanceSource, Plan
from vecmask.config.run_config import REWARD, Objective
from vecmask.config.settings import RANDOM
from vecmask.envs.players import RandomPlayer, as_player
from vecmask.errors import ConfigError
from vecmask.play.benchmark import Batch, Benchmark
from vecmask.play.comparison import Comparison
from vecmask.play.episodes import Evaluation, Instances, Measures, Outcomes
from vecmask.play.verdicts import Scores, summary_of
from vecmask.run.files import reading, write_text
from vecmask.run.identity import BASELINE
from vecmask.run.loading import agent_of_run, frames_in
from vecmask.run.models import vec_normalize_of
from vecmask.run.run import Run
from vecmask.run.writer import RunWriter
from vecmask.seeds import Stream, global_generators_seeded
from vecmask.training.evaluator import EvaluationEnvs, Evaluator, Results, play_benchmark
from vecmask.training.listener import ProgressListener
from vecmask.training.opponents import Snapshot
from vecmask.training.signals import StopSignals
from vecmask.training.symptoms import Match
from vecmask.training.video import filming
from vecmask.vec.normalizers import normalizers_in, restore_statistics, unpickle_normalizers

FINAL_MODEL = "final model"
BEST_MODEL = "best model"
_MAX_VIDEO_FRAMES = 1000

_SHARE_OF_TRAINING = 0.02
_LEAST_BUDGET = 5_000
"""The steps that the diagnostics may spend on one play."""
_FEWEST_EPISODES = 3
_NEARLY_ALWAYS = 0.9

Played = Mapping[Stream, dict[str, Scores]]
"""The baselines' scores on each set of instances."""


class RunEvaluator(Evaluator):
    """Plays a run's own sets of instances, and keeps its baselines' scores in its folder.

    :param envs: in the place of those that the Plan names
    :ivar baselines: by name, their scores on the run's instances
    :ivar played: where a sweep has played the baselines once for all its runs, their scores
    """

    def __init__(
        self,
        plan: Plan,
        writer: RunWriter | None,
        stop: StopSignals,
        listener: ProgressListener,
        statistics: bytes | None = None,
        envs: EvaluationEnvs | None = None,
    ) -> None:
        self.instances = Instances.of(plan.config, Stream.EVALUATION)
        envs = envs or EvaluationEnvs(plan, plan.config.n_eval_envs, self.instances.env_seed)
        super().__init__(plan, envs, stop, listener, statistics)
        self.writer = writer
        self.baselines: dict[str, Scores] = {}
        self.played: Played = {}

    def instances_for(self, purpose: Stream) -> Instances:
        if purpose == Stream.EVALUATION:
            return self.instances
        return Instances.of(self.plan.config, purpose, self.plan.final_episodes)

    def play_model(
        self, model: BaseAlgorithm, instances: Instances, video: Path | None = None, **limits: Any
    ) -> Evaluation:
        """Play the live model as it stands. `video` gets the first episode."""

        @contextmanager
        def staged(venv: VecEnv) -> Iterator[VecEnv]:
            assert model.env is not None
            sync_envs_normalization(model.env, venv)
            with filming(venv, video, 1, _MAX_VIDEO_FRAMES) as filmed:
                yield filmed

        player = ModelPlayer(model, self.plan.evaluates_deterministically)
        return self.play("the model", player, instances, staged, **limits)

    def beats_the_best(self, model: BaseAlgorithm, evaluation: Evaluation) -> bool | None:
        """Return whether the model holds its own against best_model, or None if its score is to decide.

        Once the fixed opponents nearly always lose, scores against them differ by luck alone.
        """
        plan = self.plan
        games = evaluation.games
        is_a_contest = (
            plan.env.has_opponents and not plan.is_cooperative and plan.config.objective == Objective()
        )
        if not is_a_contest or Outcomes.of(games).wins < _NEARLY_ALWAYS * len(games):
            return None
        if self.writer is None or self.writer.history.best_score == -math.inf or not _can_be_frozen(plan):
            return None
        # With neither chance nor random openings, two greedy players would play one game over and over.
        is_greedy = plan.evaluates_deterministically and len(set(evaluation.starts)) > len(games) / 4
        with global_generators_seeded(0):
            best = agent_of_run(Run(self.writer.folder), self.writer.folder.best_model)
        rival = Snapshot.of(plan.config.algo, best, is_greedy)
        player = ModelPlayer(model, is_greedy or plan.config.algorithm.off_policy)
        outcomes = Outcomes.of(self.play("the model", player, self.instances, rival=rival).games)
        return outcomes.wins >= outcomes.losses

    def play_baselines(self) -> None:
        """Play and store them, or read them back on resuming. A trial that keeps no files needs none."""
        writer = self.writer
        if writer is None:
            return
        if not self.plan.baselines:
            writer.record.pop("baselines", None)
            return
        stored = self._stored_baselines(writer)
        for name in self.plan.baselines:
            if name in stored:
                self.baselines[name] = stored[name]
            else:
                self.baselines[name] = self._baseline(name, self.instances)
        self._store_baselines(writer)
        self.listener.played_baselines(self.baselines)

    def _store_baselines(self, writer: RunWriter) -> None:
        as_lists = {}
        summaries = {}
        for name, scores in self.baselines.items():
            as_lists[name] = {
                measure: [value if math.isfinite(value) else None for value in values.tolist()]
                for measure, values in scores.measures.items()
            }
            summaries[name] = summary_of(scores, self.plan.config.objective)
            summaries[name]["starts"] = scores.starts.tolist()
            summaries[name]["fingerprint"] = self.plan.identity.get(BASELINE + name, {})
        write_text(writer.folder.baselines, json.dumps(as_lists) + "\n")
        writer.update(baselines=summaries)

    def _stored_baselines(self, writer: RunWriter) -> dict[str, Scores]:
        """Return the scores that still hold: of the same rule, on instances that can be met again."""
        plan = self.plan
        path = writer.folder.baselines
        if not path.exists() or plan.accepted_changes or plan.instance_source == InstanceSource.SEED_AND_ENV:
            return {}
        if plan.env.has_opponents:  # They cost little, and a run of format 1 drew its seats in another way.
            return {}
        origin = str(path) if plan.instance_source == InstanceSource.CHANCE else ""
        stored = {}
        with reading(path, "Remove it to have the baselines played again."):
            for name, lists in json.loads(path.read_bytes()).items():
                summary = writer.record.get("baselines", {}).get(name, {})
                then = summary.get("fingerprint")
                now = plan.identity.get(BASELINE + name)
                if then and now and not changes_between(then, now):
                    measures = {measure: np.array(values, float) for measure, values in lists.items()}
                    starts = np.array(summary["starts"])
                    stored[name] = Scores(measures, starts, 0, len(self.instances.options), origin)
        return stored

    def _baseline(self, name: str, instances: Instances) -> Scores:
        shared = self.played.get(instances.purpose, {}).get(name)
        if shared is not None and len(shared) == instances.count:
            return shared
        with self._off_the_clock():
            evaluation = self.play(name, as_player(self.plan.config.named_baselines[name]), instances)
        return self.envs.scores_of(evaluation, instances)

    def _off_the_clock(self) -> AbstractContextManager[None]:
        """Return a context whose seconds are not the run's."""
        if self.writer is None:
            return nullcontext()
        return self.writer.off_the_clock()

    def baselines_on(self, instances: Instances) -> dict[str, Scores]:
        return {name: self._baseline(name, instances) for name in self.plan.baselines}

    def play_final_score(self, model: BaseAlgorithm, purpose: Stream) -> Comparison:
        """Play the final model, the best one and the baselines, on instances that picked none of them."""
        writer = self.writer
        instances = self.instances_for(purpose)
        # Their number rests on the probe's episodes, which were cheap. This model's may be endless.
        evaluation = self.play_model(model, instances, count_if_cut_off=self.instances.count)
        instances = replace(instances, count=len(evaluation.episodes))
        players = {FINAL_MODEL: self.envs.scores_of(evaluation, instances)}
        if writer is not None and writer.folder.best_model.exists():
            players[BEST_MODEL] = self.envs.scores_of(self._play_best_model(writer, instances), instances)
        players |= self.baselines_on(instances)
        # With no times in it, one seed gives one record.
        players = {name: replace(scores, seconds=None) for name, scores in players.items()}
        return Comparison(
            players,
            self.plan.config.objective,
            self.plan.holds_instances_out,
            teams=self.plan.config.learning_teams,
        )

    def play_test_instances(self, model: BaseAlgorithm) -> Comparison | None:
        """Play the final model, the best one and the baselines on the user's benchmark, if there is one."""
        config = self.plan.config
        writer = self.writer
        benchmark = Benchmark.of(config)
        if benchmark is None:
            return None
        self.close()  # The next envs may need the ports of these.
        rules = {name: as_player(source) for name, source in config.named_baselines.items()}

        def play(batch: Batch) -> Results:
            envs = EvaluationEnvs.for_batch(self.plan, batch, config.n_eval_envs)
            judge = RunEvaluator(self.plan, writer, self.stop, self.listener, self._statistics, envs)
            with closing(judge):
                plays = {FINAL_MODEL: partial(judge.play_model, model)}
                if writer is not None and writer.folder.best_model.exists():
                    plays[BEST_MODEL] = partial(judge._play_best_model, writer)
                plays |= {name: partial(judge.play, name, rule) for name, rule in rules.items()}
                results = {}
                for name, play_as in plays.items():
                    evaluation = play_as(batch)
                    results[name] = evaluation, envs.scores_of(evaluation, batch)
            return results

        with self._off_the_clock():
            return play_benchmark(benchmark, config.objective, play)

    def _play_best_model(self, writer: RunWriter, instances: Instances) -> Evaluation:
        path = writer.folder.best_model
        saved = unpickle_normalizers(vec_normalize_of(path, writer.folder.env_name))

        def staged(venv: VecEnv) -> AbstractContextManager[VecEnv]:
            for normalizer, statistics in zip(normalizers_in(venv), saved, strict=False):
                restore_statistics(normalizer, statistics)
            return nullcontext(venv)

        with global_generators_seeded(0):
            model = load_to_act(self.plan.config, path, self.plan.device)
        player = ModelPlayer(model, self.plan.evaluates_deterministically)
        return self.play("the best model", player, instances, staged)


def _can_be_frozen(plan: Plan) -> bool:
    try:
        frames_in(plan.config)
    except ConfigError:  # Its `vec_env_wrapper` cannot go into a game.
        return False
    return True


class RandomPlay:
    """The model against random play, for the diagnostics, on the run's instances and at a bounded cost.

    Random play is the run's baseline if it has that one. Otherwise it is played once, when first needed.
    """

    def __init__(self, evaluator: RunEvaluator) -> None:
        self._evaluator = evaluator
        self._measures: Measures | None = None
        self._is_played = False

    def prepare(self, steps: int) -> bool:
        """Return whether there is anything to compare with, in a run that has taken so many steps."""
        evaluator = self._evaluator
        if not self._is_played:
            self._is_played = True
            if RANDOM in evaluator.baselines:
                self._measures = evaluator.baselines[RANDOM].measures
            else:
                budget = self._budget(steps)
                result = evaluator.play("random play", RandomPlayer(), evaluator.instances, max_steps=budget)
                self._measures = self._measures_if_enough(result)
        return self._measures is not None

    def play_model(self, model: BaseAlgorithm) -> Measures | None:
        """Play a final model that no evaluation has seen."""
        evaluator = self._evaluator
        result = evaluator.play_model(model, evaluator.instances, max_steps=self._budget(model.num_timesteps))
        return self._measures_if_enough(result)

    def match(self, ours: Measures, theirs: Measures | None = None) -> Match | None:
        """Set the model's measures against random play's, on as many instances as both have played."""
        plan = self._evaluator.plan
        theirs = theirs or self._measures
        if theirs is None:
            return None
        measure = plan.config.objective.measure
        count = min(len(ours[measure]), len(theirs[measure]))

        def first_episodes(measures: Measures) -> Measures:
            return {name: np.array(measures[name][:count], float) for name in (REWARD, measure)}

        match = Match(first_episodes(ours), first_episodes(theirs), plan.config.objective)
        if plan.env.shares_policy and match.paired.ties == count:
            return None  # A run that began with no teams scores a zero-sum game as a tie, whoever plays.
        return match

    def _budget(self, steps: int) -> int:
        """Return the steps of the batch that a play may take. Random episodes may be long, or never end."""
        evaluator = self._evaluator
        n_envs = min(evaluator.plan.config.n_eval_envs, evaluator.instances.count)
        return int(max(steps * _SHARE_OF_TRAINING, _LEAST_BUDGET) / n_envs) + 1

    def _measures_if_enough(self, result: Evaluation) -> Measures | None:
        if len(result.episodes) < min(_FEWEST_EPISODES, self._evaluator.instances.count):
            return None
        return result.measures
