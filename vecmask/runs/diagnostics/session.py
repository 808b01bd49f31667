"""The checks over one run: when to sample, when to speak, and what to record."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from vecmask.config.plan import Plan
from vecmask.envs.rules import RANDOM
from vecmask.errors import one_line
from vecmask.evaluation.comparison import Comparison
from vecmask.runs.diagnostics import sampling
from vecmask.runs.diagnostics.checks import CHECKS, can_judge_against_random
from vecmask.runs.diagnostics.diagnosis import Diagnosis
from vecmask.runs.diagnostics.evidence import Evidence, Match
from vecmask.runs.diagnostics.random_play import RandomPlay
from vecmask.runs.diagnostics.samples import Sample, append_sample, read_samples, write_samples
from vecmask.runs.evaluation import FINAL_MODEL, RunEvaluator
from vecmask.runs.listener import ProgressListener
from vecmask.runs.writer import RunWriter
from vecmask.vec.normalize import normalizers_in

_SAMPLES_IN_A_RUN, _SHORTEST_PERIOD = 100, 500
_GROWTH_BETWEEN_CHECKS = 1.2
_NEARLY_ALL = 0.95


class Diagnostics:
    """Samples a run about a hundred times, and says each diagnosis once. It never fails the run."""

    def __init__(
        self,
        plan: Plan,
        model: BaseAlgorithm,
        writer: RunWriter,
        listener: ProgressListener,
        evaluator: RunEvaluator | None,
    ) -> None:
        self._config, self._model, self._writer, self._listener = plan.config, model, writer, listener
        self._evaluator, self._random = evaluator, RandomPlay(evaluator) if evaluator else None
        self._samples: list[Sample] = []
        self._found: dict[str, Diagnosis] = {}
        self._pooled: list[sampling.Rows] = []
        self._before_update: dict[str, Any] | None = None
        self._matches: list[Match] = []
        self._n_matched, self._next_check, self._is_off = 0, 0.0, False
        self._last_sample = steps = writer.record["num_timesteps"]
        self._next_sample: float = steps
        with self._harmless():
            self._found = {
                one["check"]: Diagnosis(**one) for one in writer.record.setdefault("diagnoses", [])
            }
            if (path := writer.folder.diagnostics).exists():
                # The steps after the checkpoint are about to be taken again.
                self._samples = [sample for sample in read_samples(path) if sample.steps <= steps]
                write_samples(path, self._samples)

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):
                yield
        except Exception as error:
            self._is_off, self._next_sample = True, math.inf
            self._listener.note(
                f"The checks on learning have stopped, and the run goes on: {one_line(error)}"
            )

    def rollout_ended(self, metrics: Callable[[], dict[str, float]]) -> None:
        """Off-policy this is called at nearly every step, so it must return at once."""
        model = self._model
        if model.num_timesteps < self._next_sample:
            return
        with self._harmless():
            found: dict[str, Any] = {}
            if rows := sampling.newest_rows(model, model.num_timesteps - self._last_sample):
                self._pooled += [rows] if rows.size else []
                self._last_sample = model.num_timesteps
                if sum(one.size for one in self._pooled) < sampling.ENOUGH_ROWS:
                    if rows.targets is None:
                        self._next_sample += sampling.ENOUGH_ROWS
                    return
                found = sampling.summarise(self._pooled, model, self._config.get("frame_stack", 1))
            steps, self._pooled = model.num_timesteps, []
            self._before_update = found | sampling.of_episodes(model) | {"steps": steps, "metrics": metrics()}
            # More often at first, since a run with a time limit may never get near its total.
            period = min(self._config.n_timesteps / _SAMPLES_IN_A_RUN, steps / 10)
            self._next_sample = steps + max(period, _SHORTEST_PERIOD)

    def updated(self, is_last: bool = False) -> None:
        """Complete the sample of the rollout that has now been learnt from."""
        if self._before_update is None:
            return
        found, self._before_update = self._before_update, None
        with self._harmless():
            found |= sampling.of_update(
                self._model.logger.name_to_value.copy(), self._config.algorithm.off_policy
            )
            self._samples.append(sample := Sample(**found, seconds=round(self._writer.seconds, 3)))
            append_sample(self._writer.folder.diagnostics, sample)
            if sample.steps >= self._next_check and not is_last:
                self._speak()

    def evaluated(self) -> None:
        if self._is_off or (evidence := self._evidence()).progress >= 1:
            return
        with self._harmless():
            if can_judge_against_random(evidence):
                self._match_evaluations()
                self._speak()

    def conclude(self, is_finished: bool, held_out: Comparison | None) -> tuple[Diagnosis, ...]:
        """Those that hold at the end. Only a run that is finished is played again, or cleared of any."""
        self.updated(is_last=True)
        if not self._is_off:
            with self._harmless():
                if is_finished and can_judge_against_random(self._evidence(is_finished)):
                    self._match_final_model(held_out)
                if is_finished:
                    self._found = {name: replace(one, holds=False) for name, one in self._found.items()}
                self._check(self._evidence(is_finished))
        return tuple(one for check in CHECKS if (one := self._found.get(check.__name__)) and one.holds)

    def _evidence(self, is_finished: bool = False) -> Evidence:
        config, steps = self._config, self._model.num_timesteps
        shares = steps / config.n_timesteps, self._writer.seconds / config.get("time_limit", math.inf)
        return Evidence(
            self._samples,
            steps - config.get("learning_starts", 0),
            1.0 if is_finished else min(max(shares), 1.0),
            self._matches,
            normalizes_rewards=any(one.norm_reward for one in normalizers_in(self._model.env)),
            starts_trained=bool(self._writer.record.get("started_from") or config.get("imitate")),
            padded=bool(config.get("allow_nonfinite_obs")),
        )

    def _check(self, evidence: Evidence) -> list[Diagnosis]:
        """Record what holds. Returns what is new."""
        new, steps = [], self._model.num_timesteps
        for check in CHECKS:
            for what, fix in check(evidence):
                known = self._found.get(name := check.__name__)
                self._found[name] = Diagnosis(name, what, fix, known.steps if known else steps)
                new += [] if known else [self._found[name]]
        self._writer.record["diagnoses"] = [asdict(one) for one in self._found.values()]
        return new

    def _speak(self) -> None:
        steps = self._model.num_timesteps
        self._next_check = min(steps * _GROWTH_BETWEEN_CHECKS, steps + self._config.n_timesteps / 20)
        if new := self._check(self._evidence()):
            self._writer.update()  # First, so that a run that is killed now does not say it again.
            for diagnosis in new:
                self._listener.diagnosed(diagnosis)

    @contextmanager
    def _playing(self) -> Iterator[None]:
        """An env that fails here may have taken its workers with it, and the next evaluation needs them."""
        try:
            yield
        except Exception as error:
            self._random, self._matches = None, []
            headline = str(error).partition("\n")[0]
            self._listener.note(f"The agent is not compared with random play, which failed: {headline}")
            if self._evaluator is not None:
                with suppress(Exception):
                    self._evaluator.close()  # It makes new ones when it next plays.

    def _match_evaluations(self) -> None:
        with self._playing():
            if self._random and self._random.prepare(self._model.num_timesteps):
                evaluations = self._writer.history.measures(after=self._writer.changed_at)
                self._matches += filter(None, map(self._random.match, evaluations[self._n_matched :]))
                self._n_matched = len(evaluations)

    def _match_final_model(self, held_out: Comparison | None) -> None:
        self._match_evaluations()
        steps, evaluated = self._model.num_timesteps, self._writer.history.evaluations.get("timesteps", [0])
        if self._random is None or not self._random.prepare(steps):
            return
        with self._playing():
            if held_out is not None and RANDOM in held_out.players:
                final, random = (held_out.players[name].measures for name in (FINAL_MODEL, RANDOM))
                self._matches += filter(None, [self._random.match(final, random)])
            elif evaluated[-1] < _NEARLY_ALL * steps and (ours := self._random.play_model(self._model)):
                self._matches += filter(None, [self._random.match(ours)])
