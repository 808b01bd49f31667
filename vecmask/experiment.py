"""Plan -> envs -> model -> learn -> save."""

import math
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from threadpoolctl import threadpool_limits

from vecmask.algos.build import build_model
from vecmask.algos.callbacks import follows_an_evaluation, with_parents
from vecmask.algos.population import candidate_players
from vecmask.config.objective import REWARD
from vecmask.config.plan import Plan
from vecmask.config.references import Component
from vecmask.envs.pettingzoo.aec import SELF
from vecmask.evaluation.comparison import score_of
from vecmask.runs import models
from vecmask.runs.callback import Finished, TrainingCallback
from vecmask.runs.checkpoints import REPLAY_BUFFER_FILE
from vecmask.runs.damage import reading
from vecmask.runs.diagnostics.session import Diagnostics
from vecmask.runs.evaluation import FINAL_MODEL, Played, RunEvaluator
from vecmask.runs.finishing import Finishing, Outcome
from vecmask.runs.folder import folder_name
from vecmask.runs.identity import discount_own_changes
from vecmask.runs.imitation import Imitation
from vecmask.runs.listener import ProgressListener
from vecmask.runs.loggers import make_logger
from vecmask.runs.opponents import SelfPlay, opponents_named
from vecmask.runs.resuming import Resuming
from vecmask.runs.signals import Stopped, StopSignals
from vecmask.runs.writer import RunWriter
from vecmask.seeds import Stream, seed_for
from vecmask.vec.stack import build_stack


@dataclass(frozen=True)
class Scoring:
    """Asks for an evaluation of the final model, after at most so many on the way.

    :param purpose: which set of instances it is scored on
    :param baselines: what `play_baselines` gave, so that the run need not play them again
    """

    evaluations_before: float = math.inf
    purpose: Stream = Stream.HELD_OUT
    baselines: Played = field(default_factory=dict)


def train(
    plan: Plan,
    listener: ProgressListener | None = None,
    keep: bool = True,
    scoring: Scoring | None = None,
    stop: StopSignals | None = None,
) -> Outcome:
    """Carry out a Plan. However training ends, what was learnt is saved, unless `keep` is off."""
    listener = listener or ProgressListener()
    with ExitStack() as resources:
        stop = stop or resources.enter_context(StopSignals())
        resources.enter_context(_torch_settings(plan.threads))
        writer = RunWriter(plan, listener) if keep else None
        if writer is not None:
            resources.callback(writer.release)
        run = _Run(plan, writer, stop, listener, resources.enter_context(ExitStack()))
        try:
            if writer is not None:
                writer.begin()
            with stop.breaking_in():
                outcome = run.learn(scoring)
        except (Stopped, KeyboardInterrupt):
            outcome = Outcome("interrupted", signal=stop.number or signal.SIGINT)
        except BaseException as error:  # sys.exit() too: the run did not reach its end.
            # A signal to the whole group kills the workers too, and that may be heard of first.
            interrupted = Outcome("interrupted", signal=stop.number)
            outcome = interrupted if stop.number else Outcome("failed", error=error)
        outcome = Finishing(plan, writer, listener, outcome).finish(run.callback, run.resources)
    discount_own_changes(plan)
    return outcome


@contextmanager
def _torch_settings(threads: int) -> Iterator[None]:
    """For this block alone, as are the flags that SB3 sets when it seeds a model on a GPU."""
    cudnn = torch.backends.cudnn
    before = torch.get_num_threads(), cudnn.deterministic, cudnn.benchmark
    try:
        with threadpool_limits(threads):
            torch.set_num_threads(threads)
            yield
    finally:
        torch.set_num_threads(before[0])
        cudnn.deterministic, cudnn.benchmark = before[1:]


def play_baselines(
    plan: Plan, purposes: Iterable[Stream], listener: ProgressListener, stop: StopSignals | None = None
) -> Played:
    """On each of these sets of instances, as a run would, but with no model and no folder."""
    with ExitStack() as resources:
        stop = stop or resources.enter_context(StopSignals())
        evaluator = resources.enter_context(closing(RunEvaluator(plan, None, stop, listener)))
        played = {purpose: evaluator.baselines_on(evaluator.instances_for(purpose)) for purpose in purposes}
    discount_own_changes(plan)
    return played


@dataclass
class _Run:
    plan: Plan
    writer: RunWriter | None
    stop: StopSignals
    listener: ProgressListener
    resources: ExitStack
    callback: TrainingCallback | None = None

    def learn(self, scoring: Scoring | None) -> Outcome:
        plan, config = self.plan, self.plan.config
        checkpoint = self.writer.checkpoint if self.writer else None
        trained_agent = Path(config.trained_agent) if config.trained_agent else None
        start = checkpoint.path if checkpoint else trained_agent
        vec_normalize = models.vec_normalize_of(start, folder_name(config.env)) if start else None
        # A resumed run must not play its first episodes again.
        seed = seed_for(Stream.TRAINING_ENVS, config.seed, checkpoint.steps if checkpoint else 0)
        imitation = Imitation(plan, self.stop, self.listener) if config.get("imitate") and not start else None
        vec_normalize = imitation.demonstrate() if imitation else vec_normalize
        venv = build_stack(
            plan,
            1 if config.algorithm.population else plan.n_envs,
            seed,
            monitor_dir=self.writer.folder.path if self.writer else None,
            vec_normalize=vec_normalize,
            opponents=opponents_named(plan.opponents(), plan),
        )
        self.resources.enter_context(closing(venv))
        evaluator = self._open_evaluator(vec_normalize) if config.eval_freq > 0 else None
        if evaluator and scoring:
            evaluator.played = scoring.baselines
        model = build_model(plan, venv, start)
        if config.algorithm.acts_in_workers and config.learner != "stock":
            rollouts = config.rollouts if plan.rollouts == "workers" else "lockstep"
            vars(model).update(rollouts=rollouts, update_threads=plan.update_threads)
        if imitation is not None:
            imitation.clone_into(model, self.writer)
        venv.seed(seed)
        model.set_logger(self.resources.enter_context(closing(make_logger(config, model, self.writer))))
        callback, callbacks = self._callbacks(evaluator, self._diagnostics(model, evaluator))
        if SELF in plan.opponents():
            callbacks.append(SelfPlay(plan, self.writer.history.opponent_pool if self.writer else []))
        callbacks.append(callback)
        if checkpoint:
            self.listener.note(f"Resuming from {checkpoint.path}, at step {checkpoint.steps:,}.")
            callbacks.insert(0, Resuming(model, checkpoint, config.algorithm.off_policy))
        elif (
            start
            and isinstance(model, OffPolicyAlgorithm)
            and (buffer := start.with_name(REPLAY_BUFFER_FILE)).exists()
        ):
            with reading(buffer, "Restore it, or remove it to start with an empty buffer."):
                model.load_replay_buffer(buffer, config.truncate_last_trajectory)

        options: dict[str, Any] = {"callback": callbacks if len(callbacks) > 1 else callback}
        if config.log_interval != -1:
            options["log_interval"] = config.log_interval if config.log_interval > 0 else None
        if config.algorithm.population and plan.n_envs > 1:
            options["async_eval"] = self.resources.enter_context(candidate_players(plan, model))
        self.callback = callback
        if scoring is not None:
            callback.evaluations_left = scoring.evaluations_before
        with suppress(Finished):
            model.learn(
                checkpoint.steps if checkpoint and plan.only_scores else config.n_timesteps, **options
            )
        if plan.lives_alone:
            venv.close()
        outcome = self._scored(callback, scoring)
        if callback.diagnostics is None:
            return outcome
        with callback.timers.spent_on("evaluation"):
            return replace(outcome, diagnoses=callback.diagnostics.conclude(True, outcome.held_out))

    def _open_evaluator(self, vec_normalize: bytes | None) -> RunEvaluator:
        evaluator = RunEvaluator(self.plan, self.writer, self.stop, self.listener, vec_normalize)
        self.resources.enter_context(closing(evaluator))
        if not self.plan.lives_alone:
            evaluator.venv  # noqa: B018  An env that cannot be made should not wait for the first evaluation.
        return evaluator

    def _diagnostics(self, model: BaseAlgorithm, evaluator: RunEvaluator | None) -> Diagnostics | None:
        """A trial that keeps no files has nobody to tell."""
        if self.writer is None:
            return None
        return Diagnostics(self.plan, model, self.writer, self.listener, evaluator)

    def _callbacks(
        self, evaluator: RunEvaluator | None, diagnostics: Diagnostics | None
    ) -> tuple[TrainingCallback, list[BaseCallback]]:
        """Ours, and those of the user's that are called at each step."""
        config, writer = self.plan.config, self.writer
        given = [one.build() if isinstance(one, Component) else one for one in config.get("callback", ())]
        for one, _ in with_parents(given):
            if "run_folder" not in vars(one):
                vars(one)["run_folder"] = writer and writer.folder.path
                self.resources.callback(vars(one).pop, "run_folder", None)  # It may serve another run.
        after = [one for one in given if follows_an_evaluation(type(one)) and one.parent is None]
        ours = TrainingCallback(self.plan, evaluator, writer, self.stop, self.listener, after, diagnostics)
        return ours, [one for one in given if one not in after]

    def _scored(self, callback: TrainingCallback, scoring: Scoring | None) -> Outcome:
        """A run too short for any evaluation gets no final one, unless it has metrics or baselines."""
        config, model, evaluator = self.plan.config, callback.model, callback.evaluator
        is_short = model.num_timesteps < config.n_timesteps
        reason = callback.stop_reason or ("callback: one returned False" if is_short else None)
        if self.plan.only_scores and self.writer is not None:
            reason = self.writer.earlier_stop_reason
        outcome = Outcome("finished", stop_reason=reason)
        if evaluator and (scoring or callback.has_evaluated or config.metrics or config.get("baselines")):
            with callback.timers.spent_on("evaluation"):
                held_out = evaluator.play_final_score(model, scoring.purpose if scoring else Stream.HELD_OUT)
            score = score_of(held_out.players[FINAL_MODEL].measures, config.objective)
            return replace(outcome, held_out=held_out, score=score)
        progress = callback.progress()
        in_training = {REWARD: progress.mean_reward, **progress.metrics}.get(config.objective.measure)
        return replace(outcome, score=in_training) if scoring else outcome
