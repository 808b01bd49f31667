"""Score players on a Plan's evaluation envs: a run's model and baselines, or the entrants of a comparison."""

import json
import math
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization

from vecmask.algos.build import load_to_act
from vecmask.backends.base import Backend
from vecmask.config.fingerprints import changes_between
from vecmask.config.plan import InstanceSource, Plan
from vecmask.envs.pettingzoo.aec import SELF
from vecmask.envs.rules import Rule
from vecmask.errors import MaskError, counted
from vecmask.evaluation import playing
from vecmask.evaluation.comparison import Comparison, Scores, summary_of
from vecmask.evaluation.instances import Instances
from vecmask.evaluation.players import Player
from vecmask.evaluation.playing import Parallelism
from vecmask.evaluation.results import Evaluation
from vecmask.run import models
from vecmask.run.files import reading, write_text
from vecmask.run.identity import BASELINE
from vecmask.run.writer import RunWriter
from vecmask.runs.opponents import copies_of, opponents_named
from vecmask.runs.video import filming
from vecmask.seeds import Stream, global_generators_kept, global_generators_seeded
from vecmask.training.listener import PROGRESS_SECONDS, ProgressListener
from vecmask.training.signals import StopSignals
from vecmask.vec import normalize
from vecmask.vec.stack import build_stack, open_backend

FINAL_MODEL, BEST_MODEL = "final model", "best model"
_MAX_VIDEO_FRAMES = 1000
_ENDLESS_SECONDS = 3.0

Watch = Callable[[Evaluation], None]
"""Gets the result so far after each step, and may end the play by raising."""
Played = Mapping[Stream, dict[str, Scores]]
"""The baselines' scores on each set of instances."""


class EvaluationEnvs:
    """The envs that players are scored on. All who play here meet the same instances, where that can be.

    They carry the env's mask whatever the algorithm does, so that a model's illegal actions are counted.

    :param env_seed: for what the envs draw as they are made
    """

    def __init__(self, plan: Plan, n_envs: int, env_seed: int) -> None:
        self.plan, self._n_envs, self.env_seed = plan.with_env_mask(), n_envs, env_seed
        if plan.instance_source == InstanceSource.ORDER or plan.carryover.in_process:
            # Only a new process starts a module's or a class's count again.
            vec_env = plan.vec_env if plan.n_workers else "subproc"
            self.plan, self._n_envs = replace(self.plan, vec_env=vec_env, n_workers=1), 1
        self._masked = self.plan
        self._backend: Backend | None = None
        self._token, self._has_played, self._is_afresh = "", False, False

    @property
    def backend(self) -> Backend:
        """They are made when they are first needed."""
        if self._backend is None:
            plan, config = self.plan, self.plan.config
            where = config.where("eval_opponent", "opponent")
            with global_generators_kept():
                self._backend = open_backend(
                    plan,
                    self._n_envs,
                    self.env_seed,
                    evaluating=True,
                    makes_envs_alike=True,
                    render_mode="rgb_array" if config.video else None,
                    opponents=opponents_named(plan.opponents(evaluating=True), plan, where),
                )
            self._token, self._has_played = secrets.token_hex(8), False
        return self._backend

    def rewind(self, is_compared: bool) -> None:
        """Call it before each play. Envs that remember the last one are closed, and made anew.

        :param is_compared: the score will stand beside another player's. Otherwise a mere count of episodes
            is no reason to pay for new envs.
        """
        self._is_afresh = self.plan.instance_source == InstanceSource.ORDER
        self._is_afresh |= is_compared and bool(self.plan.carryover)
        if self._has_played and self._is_afresh:
            self.close()
        self.backend  # noqa: B018
        self._has_played = True

    def stop_counting(self) -> None:
        """Do without the env's mask, until `count_again`."""
        self.close()
        self.plan = replace(self._masked, action_mask="none", action_mask_format="auto")

    def count_again(self) -> None:
        if self.plan is not self._masked:
            self.close()
            self.plan = self._masked

    @property
    def parallelism(self) -> Parallelism:
        plan = self.plan
        rules = [Rule.named(name, plan.config.cwd) for name in plan.opponents(evaluating=True)]
        if self._is_afresh or any(rule is not None and rule.may_keep_state for rule in rules):
            return Parallelism.ONE
        return Parallelism.ONE_PER_PROCESS if plan.shares_draws else Parallelism.ALL

    def scores_of(self, evaluation: Evaluation, instances: Instances) -> Scores:
        """Return the scores of the play that has just ended."""
        origin = ""
        if self.plan.instance_source == InstanceSource.SEED_AND_ENV:
            origin = self._token
        elif self.plan.instance_source == InstanceSource.CHANCE:
            origin = secrets.token_hex(8)
        return Scores.of(evaluation, len(instances.options), origin)

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.close()


class Evaluator:
    """Plays on a Plan's own layers over evaluation envs, and tells the listener how that goes.

    :param statistics: those of its `VecNormalize`, pickled
    """

    def __init__(
        self,
        plan: Plan,
        envs: EvaluationEnvs,
        stop: StopSignals,
        listener: ProgressListener,
        statistics: bytes | None = None,
    ) -> None:
        self.plan, self.envs, self.stop, self.listener = plan, envs, stop, listener
        self._statistics = statistics
        self._venv: VecEnv | None = None
        self._backend: Backend | None = None
        self._said: set[str] = set()
        self._longest_episode = 0

    @property
    def venv(self) -> VecEnv:
        """The stack, which is built anew over envs that have been."""
        backend, masked = self.envs.backend, self.envs.plan
        if self._venv is None or backend is not self._backend:
            masks: dict[str, Any] = {
                key: getattr(masked, key) for key in ("action_mask", "action_mask_format")
            }
            self._venv = build_stack(
                replace(self.plan.with_env_mask(), **masks),
                backend.num_envs,
                self.envs.env_seed,
                evaluating=True,
                vec_normalize=self._statistics,
                backend=backend,
            )
            self._backend = backend
        return self._venv

    @property
    def restarts(self) -> list[Any]:
        """The failure behind each restart of a worker of the envs that are open."""
        return list(self._backend.restarts) if self._backend else []

    def close(self) -> None:
        """Close the layers, and the envs."""
        try:
            if self._venv is not None:
                self._venv.close()
        finally:
            self._venv = None
            self.envs.close()

    def play_model(
        self,
        model: BaseAlgorithm,
        instances: Instances,
        video: Path | None = None,
        watch: Watch | None = None,
    ) -> Evaluation:
        """The live model as it stands. `video` gets the first episode."""

        @contextmanager
        def staged(venv: VecEnv) -> Iterator[VecEnv]:
            assert model.env is not None
            sync_envs_normalization(model.env, venv)
            with filming(venv, video, 1, _MAX_VIDEO_FRAMES) as filmed:
                yield filmed

        return self.play("the model", model, instances, watch, staged)

    def play(
        self,
        name: str,
        player: Player,
        instances: Instances,
        watch: Watch | None = None,
        staged: Callable[[VecEnv], AbstractContextManager[VecEnv]] = nullcontext,
    ) -> Evaluation:
        """:param staged: readies the stack for this player, and gives the one to play on"""
        try:
            return self._play(name, player, instances, watch, staged)
        except MaskError as error:
            # Such a model has trained without the mask, so a fault of the mask is no reason to lose it.
            is_model = hasattr(getattr(player, "model", player), "predict")
            if self.plan.config.algorithm.masks or not is_model or self.plan.baselines:
                raise
            self.listener.note(f"The illegal actions of {name} are not counted: {error}")
            self.envs.stop_counting()
            return self._play(name, player, instances, watch, staged)

    def _play(
        self,
        name: str,
        player: Player,
        instances: Instances,
        watch: Watch | None,
        staged: Callable[[VecEnv], AbstractContextManager[VecEnv]],
    ) -> Evaluation:
        plan, began = self.plan, time.monotonic()
        last_end, last_report, n_ended = began, began, 0

        def on_step(so_far: Evaluation) -> None:
            nonlocal last_end, last_report, n_ended
            self.stop.check()
            if watch is not None:
                watch(so_far)
            if (now := time.monotonic()) - last_report > PROGRESS_SECONDS:
                if len(so_far.episodes) > n_ended:
                    last_end, n_ended = now, len(so_far.episodes)
                    self._longest_episode = max(self._longest_episode, *so_far.lengths)
                last_report = now
                self.listener.evaluating(name, n_ended, instances.count, now - began)
                if now - last_end > _ENDLESS_SECONDS:
                    self._check_age(so_far.steps_under_way)

        def seat_its_copies() -> None:
            if SELF in plan.opponents(evaluating=True):
                copies = copies_of(player, self.venv, plan)
                self.venv.env_method("add_opponents", copies, len(copies))

        self.envs.rewind(is_compared=instances.purpose != Stream.EVALUATION or bool(plan.baselines))
        with staged(self.venv) as venv:
            result = playing.play_episodes(
                player,
                venv,
                instances,
                plan.evaluates_deterministically,
                plan.config.metrics,
                on_step,
                self.envs.parallelism,
                seat_its_copies,
            )
        self._longest_episode = max(self._longest_episode, *result.lengths)
        self._check(name, result)
        return result

    def _check_age(self, steps: int) -> None:
        """An episode that is merely slow has a time limit, or is no longer than others have been."""
        if not self.plan.has_time_limit and steps > 2 * self._longest_episode:
            what = f"An evaluation episode has not ended after {steps:,} steps"
            limit = f"It will be cut off at {playing.MAX_EPISODE_STEPS:,}."
            fix = "If the policy goes round in circles, add a time limit, or set eval_deterministic: false."
            self._say_once("age", f"{what}. {limit} {fix}")

    def _check(self, name: str, result: Evaluation) -> None:
        if any(episode.cut_off for episode in result.episodes):
            limit = f"{playing.MAX_EPISODE_STEPS:,} steps"
            self._say_once("cut off", f"An evaluation episode was cut off at {limit}. Add a time limit.")
        for metric, values in result.metrics.items():
            if missing := int(np.isnan(values).sum()):
                share = f"{missing} of {counted(len(values), 'episode')}"
                what = f"{share} of {name} ended with no number under {metric!r}"
                ranks = metric == self.plan.config.objective.measure
                effect = "Such an evaluation has no score" if ranks else "Its mean leaves them out"
                fix = "Put it in the last info of every episode, a truncated one too."
                self._say_once(f"metric {metric}", f"{what}. {effect}. {fix}")

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self.listener.note(text)


class _EndlessEpisode(Exception):
    pass


class RunEvaluator(Evaluator):
    """A run's evaluations: of its model on the run's instances, of its baselines, and of all at the end.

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
    ) -> None:
        self.instances = Instances.of(plan.config, Stream.EVALUATION)
        envs = EvaluationEnvs(plan, plan.config.n_eval_envs, self.instances.env_seed)
        super().__init__(plan, envs, stop, listener, statistics)
        self.writer = writer
        self.baselines: dict[str, Scores] = {}
        self.played: Played = {}

    def instances_for(self, purpose: Stream) -> Instances:
        if purpose == Stream.EVALUATION:
            return self.instances
        return Instances.of(self.plan.config, purpose, self.plan.final_episodes)

    def play_baselines(self) -> None:
        """Once for a run: one that is resumed reads them back. A trial that keeps no files needs none."""
        writer = self.writer
        if writer is None:
            return
        if not self.plan.baselines:
            writer.record.pop("baselines", None)
            return
        stored = self._stored_baselines(writer)
        for name in self.plan.baselines:
            self.baselines[name] = stored[name] if name in stored else self._baseline(name, self.instances)
        as_lists, summaries = {}, {}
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
        self.listener.played_baselines(self.baselines)

    def _stored_baselines(self, writer: RunWriter) -> dict[str, Scores]:
        """Return the scores that still hold: of the same rule, on instances that can be met again."""
        path, plan, stored = writer.folder.baselines, self.plan, {}
        if not path.exists() or plan.accepted_changes or plan.instance_source == InstanceSource.SEED_AND_ENV:
            return {}
        with reading(path, "Remove it to have the baselines played again."):
            for name, lists in json.loads(path.read_bytes()).items():
                summary = writer.record.get("baselines", {}).get(name, {})
                then, now = summary.get("fingerprint"), plan.identity.get(BASELINE + name)
                if then and now and not changes_between(then, now):
                    measures = {measure: np.array(values, float) for measure, values in lists.items()}
                    starts, origin = np.array(summary["starts"]), ""
                    if plan.instance_source == InstanceSource.CHANCE:
                        origin = str(path)
                    stored[name] = Scores(measures, starts, 0, len(self.instances.options), origin)
        return stored

    def _baseline(self, name: str, instances: Instances) -> Scores:
        shared = self.played.get(instances.purpose, {}).get(name)
        if shared is not None and len(shared) == instances.count:
            return shared
        with self.writer.off_the_clock() if self.writer else nullcontext():
            evaluation = self.play(name, self.plan.config.named_baselines[name], instances)
        return self.envs.scores_of(evaluation, instances)

    def baselines_on(self, instances: Instances) -> dict[str, Scores]:
        return {name: self._baseline(name, instances) for name in self.plan.baselines}

    def play_final_score(self, model: BaseAlgorithm, purpose: Stream) -> Comparison:
        """Play the final model, the best one and the baselines, on instances that picked none of them."""
        instances, writer = self.instances_for(purpose), self.writer

        def watch(so_far: Evaluation) -> None:
            if so_far.episodes and so_far.episodes[-1].cut_off and instances.count > self.instances.count:
                raise _EndlessEpisode

        try:
            evaluation = self.play_model(model, instances, watch=watch)
        except _EndlessEpisode:  # This model's episodes are not cheap, as those of the probe were.
            instances = replace(instances, count=self.instances.count)
            evaluation = self.play_model(model, instances)
        players = {FINAL_MODEL: self.envs.scores_of(evaluation, instances)}
        if writer is not None:
            if writer.folder.best_model.exists():
                players[BEST_MODEL] = self.envs.scores_of(self._play_best_model(writer, instances), instances)
            players |= self.baselines_on(instances)
        return Comparison(players, self.plan.config.objective, self.plan.holds_instances_out)

    def _play_best_model(self, writer: RunWriter, instances: Instances) -> Evaluation:
        path = writer.folder.best_model
        saved = normalize.unpickle_normalizers(models.vec_normalize_of(path, writer.folder.env_name))

        def staged(venv: VecEnv) -> AbstractContextManager[VecEnv]:
            for normalizer, statistics in zip(normalize.normalizers_in(venv), saved, strict=False):
                normalize.restore_statistics(normalizer, statistics)
            return nullcontext(venv)

        with global_generators_seeded(0):
            model = load_to_act(self.plan.config, path, self.plan.device)
        return self.play("the best model", model, instances, staged=staged)
