"""A run's evaluations: of its model on the run's instances, of its baselines, and of them all at the end."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization

from vecmask.algos.build import load_to_act
from vecmask.config.plan import Plan
from vecmask.config.references import as_json
from vecmask.envs.seeding import global_generators_seeded
from vecmask.errors import counted
from vecmask.evaluation import playing
from vecmask.evaluation.comparison import summary_of
from vecmask.evaluation.instances import Instances
from vecmask.evaluation.players import Player
from vecmask.evaluation.playing import MAX_EPISODE_STEPS
from vecmask.evaluation.results import Episode, Evaluation, Measures
from vecmask.runs import models
from vecmask.runs.damage import reading
from vecmask.runs.files import write_text
from vecmask.runs.listener import PROGRESS_SECONDS, ProgressListener
from vecmask.runs.scoring import evaluate
from vecmask.runs.signals import StopSignals
from vecmask.runs.video import filming
from vecmask.runs.writer import RunWriter
from vecmask.vec import normalize

# 0.1.0 had these here, and its programs and pickles may name them.
__all__ = ["MAX_EPISODE_STEPS", "Episode", "Evaluation", "Evaluator", "evaluate"]

FINAL_MODEL, BEST_MODEL = "final model", "best model"
_MAX_VIDEO_FRAMES = 1000
_ENDLESS_SECONDS = 3.0

Watch = Callable[[Evaluation], None]
"""Gets the result so far after each step, and may end the play by raising."""


@dataclass
class Evaluator:
    """:ivar baselines: by name, their measures on the run's instances
    :ivar played: the same for each set of instances, where a sweep has played them once for all its runs
    """

    plan: Plan
    venv: VecEnv
    writer: RunWriter | None
    stop: StopSignals
    listener: ProgressListener
    baselines: dict[str, Measures] = field(default_factory=dict)
    played: Mapping[int, dict[str, Measures]] = field(default_factory=dict)
    _said: set[str] = field(default_factory=set)
    _longest_episode: int = 0

    @property
    def instances(self) -> Instances:
        return Instances.of(self.plan.config)

    def play_model(
        self,
        model: BaseAlgorithm,
        instances: Instances,
        video: Path | None = None,
        watch: Watch | None = None,
    ) -> Evaluation:
        """The live model as it stands. `video` gets the first episode."""
        assert model.env is not None
        sync_envs_normalization(model.env, self.venv)
        with filming(self.venv, video, 1, _MAX_VIDEO_FRAMES) as venv:
            return self.play("the model", model, instances, venv, watch)

    def play(
        self,
        name: str,
        player: Player,
        instances: Instances,
        venv: VecEnv | None = None,
        watch: Watch | None = None,
    ) -> Evaluation:
        config, began = self.plan.config, time.monotonic()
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

        deterministic = config.get("eval_deterministic", self.plan.env.plays_deterministically)
        result = playing.play_episodes(
            player, venv or self.venv, instances, deterministic, config.metrics, on_step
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

    def _named_baselines(self) -> dict[str, Player]:
        named: dict[str, Player] = {}
        for player in self.plan.config.get("baselines", ()):
            name = str(as_json(player))
            named[name if name not in named else f"{name} ({len(named) + 1})"] = player
        return named

    def play_baselines(self) -> None:
        """Once for a run: one that is resumed reads them back. A trial that keeps no files needs none."""
        if self.writer is None or not (players := self._named_baselines()):
            return
        path, stored = self.writer.folder.baselines, dict(self.played.get(0, {}))
        if path.exists():
            with reading(path, "Remove it to have the baselines played again."):
                for name, own in json.loads(path.read_bytes()).items():
                    stored[name] = {measure: np.array(values, float) for measure, values in own.items()}
        for name, player in players.items():
            self.baselines[name] = stored.get(name) or self.play(name, player, self.instances).measures
        as_lists = {
            name: {measure: np.where(np.isfinite(row), row, None).tolist() for measure, row in own.items()}  # type: ignore[call-overload]
            for name, own in self.baselines.items()
        }
        write_text(path, json.dumps(as_lists) + "\n")
        self.writer.update(baselines={name: summary_of(own) for name, own in self.baselines.items()})
        self.listener.played_baselines(self.baselines)

    def baselines_on(self, held_out: int) -> dict[str, Measures]:
        instances, players = self.instances.others(held_out), self._named_baselines().items()
        return self.played.get(held_out) or {
            name: self.play(name, player, instances).measures for name, player in players
        }

    def play_held_out(self, model: BaseAlgorithm, held_out: int) -> dict[str, Measures]:
        """The final model, the best one and the baselines, on instances that have picked none of them."""
        instances, writer = self.instances.others(held_out), self.writer
        found = {FINAL_MODEL: self.play_model(model, instances).measures}
        if writer is not None:
            if (path := writer.folder.best_model).exists():
                found[BEST_MODEL] = self.play("the best model", self._load(path, writer), instances).measures
            found |= self.baselines_on(held_out)
        return found

    def _load(self, path: Path, writer: RunWriter) -> BaseAlgorithm:
        """A saved model. The evaluation's stack gets its statistics."""
        saved = normalize.unpickle_normalizers(models.vec_normalize_of(path, writer.folder.env_name))
        for normalizer, statistics in zip(normalize.normalizers_in(self.venv), saved, strict=False):
            normalize.restore_statistics(normalizer, statistics)
        with global_generators_seeded(0):
            return load_to_act(self.plan.config, path, self.plan.device)
