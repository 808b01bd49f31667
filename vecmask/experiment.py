"""Plan -> envs -> model -> learn -> save."""

import math
import signal
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from threadpoolctl import threadpool_limits

from vecmask.algos.build import build_model
from vecmask.algos.callbacks import follows_an_evaluation, with_parents
from vecmask.algos.population import candidate_players
from vecmask.config.objective import REWARD
from vecmask.config.plan import Plan
from vecmask.config.references import Component
from vecmask.envs.pettingzoo.aec import SELF
from vecmask.envs.seeding import small_seed
from vecmask.evaluation.comparison import score_of
from vecmask.evaluation.instances import FINAL, Instances
from vecmask.evaluation.results import Measures
from vecmask.runs import models
from vecmask.runs.callback import Finished, TrainingCallback
from vecmask.runs.damage import reading
from vecmask.runs.diagnostics.session import Diagnostics
from vecmask.runs.evaluation import FINAL_MODEL, Evaluator
from vecmask.runs.finishing import Finishing, Outcome
from vecmask.runs.folder import folder_name
from vecmask.runs.imitation import Imitation
from vecmask.runs.listener import ProgressListener
from vecmask.runs.loggers import make_logger
from vecmask.runs.opponents import SelfPlay, opponents_named
from vecmask.runs.resuming import Resuming
from vecmask.runs.signals import Stopped, StopSignals
from vecmask.runs.writer import RunWriter
from vecmask.vec.normalize import pickle_normalizers
from vecmask.vec.stack import build_stack


@dataclass(frozen=True)
class Scoring:
    """Asks for an evaluation of the final model, after at most so many on the way.

    :param held_out: which set of instances it is scored on
    :param baselines: what `play_baselines` gave, so that the run need not play them again
    """

    evaluations_before: float = math.inf
    held_out: int = FINAL
    baselines: Mapping[int, dict[str, Measures]] = field(default_factory=dict)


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
        return Finishing(plan, writer, listener, outcome).finish(run.callback, run.resources)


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
    plan: Plan, sets: Iterable[int], listener: ProgressListener, stop: StopSignals | None = None
) -> dict[int, dict[str, Measures]]:
    """On each of these sets of instances, as a run would, but with no model and no folder."""
    with ExitStack() as resources:
        stop = stop or resources.enter_context(StopSignals())
        evaluator = _Run(plan, None, stop, listener, resources).open_evaluator()
        return {held_out: evaluator.baselines_on(held_out) for held_out in sets}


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
        seed = small_seed(config.seed + checkpoint.steps) if checkpoint else config.seed
        imitation = Imitation(plan, self.stop, self.listener) if config.get("imitate") and not start else None
        vec_normalize = imitation.demonstrate() if imitation else vec_normalize
        venv = self._open_stack(
            1 if config.algorithm.population else plan.n_envs,
            seed,
            monitor_dir=self.writer and self.writer.folder.path,
            vec_normalize=vec_normalize,
        )
        evaluator = self.open_evaluator(vec_normalize) if config.eval_freq > 0 else None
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
            and (buffer := start.with_name("replay_buffer.pkl")).exists()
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
            model.learn(config.n_timesteps, **options)
        outcome = self._scored(callback, scoring)
        if callback.diagnostics is None:
            return outcome
        with callback.timers.spent_on("evaluation"):
            return replace(outcome, diagnoses=callback.diagnostics.conclude(True, outcome.held_out))

    def open_evaluator(self, vec_normalize: bytes | None = None) -> Evaluator:
        return Evaluator(
            self.plan, self._open_evaluation_stack(vec_normalize), self.writer, self.stop, self.listener
        )

    def _diagnostics(self, model: BaseAlgorithm, evaluator: Evaluator | None) -> Diagnostics | None:
        """A trial that keeps no files has nobody to tell."""

        def reopen() -> None:
            assert evaluator is not None
            with suppress(Exception):
                evaluator.venv.close()
            evaluator.venv = self._open_evaluation_stack(pickle_normalizers(model.env))

        if self.writer is None:
            return None
        return Diagnostics(self.plan, model, self.writer, self.listener, evaluator, reopen)

    def _callbacks(
        self, evaluator: Evaluator | None, diagnostics: Diagnostics | None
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
        outcome = Outcome("finished", stop_reason=reason)
        if evaluator and (scoring or callback.has_evaluated or config.metrics or config.get("baselines")):
            with callback.timers.spent_on("evaluation"):
                held_out = evaluator.play_held_out(model, scoring.held_out if scoring else FINAL)
            return replace(
                outcome, held_out=held_out, score=score_of(held_out[FINAL_MODEL], config.objective)
            )
        progress = callback.progress()
        in_training = {REWARD: progress.mean_reward, **progress.metrics}.get(config.objective.measure)
        return replace(outcome, score=in_training) if scoring else outcome

    def _open_evaluation_stack(self, vec_normalize: bytes | None) -> VecEnv:
        config = self.plan.config
        return self._open_stack(
            config.n_eval_envs,
            Instances.of(config).env_seed,
            evaluating=True,
            vec_normalize=vec_normalize,
            render_mode="rgb_array" if config.video else None,
        )

    def _open_stack(self, n_envs: int, seed: int, evaluating: bool = False, **options: Any) -> VecEnv:
        plan = self.plan.with_env_mask() if evaluating and self.plan.config.get("baselines") else self.plan
        opponents = opponents_named(plan.opponents(evaluating), plan)
        venv = build_stack(plan, n_envs, seed, evaluating=evaluating, opponents=opponents, **options)
        return self.resources.enter_context(closing(venv))
