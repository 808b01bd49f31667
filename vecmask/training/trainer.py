"""From a Plan to a saved model.

`train` is the whole story. A `Trainer` opens the envs and the model, calls SB3's `learn` and scores the
result. `TrainingCallback` evaluates and takes checkpoints on the way. However that ends, a `Finisher` saves.
"""

import math
import signal
from collections.abc import Callable, Iterable, Iterator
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

from vecmask.algos.builder import build_model, candidate_players
from vecmask.algos.callback_traits import follows_an_evaluation, with_parents
from vecmask.config.plan import Plan
from vecmask.config.references import Component
from vecmask.config.run_config import REWARD
from vecmask.config.settings import PAST
from vecmask.errors import NonFiniteUpdateError, SaveError, VecmaskError, WorkerError, one_line
from vecmask.items import LinearRule
from vecmask.play.comparison import Comparison
from vecmask.play.verdicts import score_of
from vecmask.policies.traits import traits_of
from vecmask.redaction import without_passwords
from vecmask.run import models
from vecmask.run.checkpoints import Resuming
from vecmask.run.curves import keep_training_curves
from vecmask.run.files import reading
from vecmask.run.folder import REPLAY_BUFFER_FILE, RunFolder, folder_name
from vecmask.run.identity import discount_own_changes
from vecmask.run.logs import Diagnosis
from vecmask.run.writer import RunWriter
from vecmask.seeds import Stream, seed_for
from vecmask.training.callback import Finished, TrainingCallback
from vecmask.training.diagnostics import Diagnostics
from vecmask.training.imitation import Imitation
from vecmask.training.listener import Progress, ProgressListener
from vecmask.training.loggers import make_logger
from vecmask.training.opponents import PastSelves, opponents_of
from vecmask.training.run_evaluator import FINAL_MODEL, Played, RunEvaluator
from vecmask.training.signals import Stopped, StopSignals
from vecmask.vec.stack import build_stack

_NOTABLE_OVERSHOOT = 1.25
"""A run that takes more than so many times its `n_timesteps` says why."""


@dataclass(frozen=True)
class Scoring:
    """How a trial or a seed is scored. Its final model is played even if there was no evaluation before.

    :param evaluations_before: the most evaluations that it may have on the way
    :param purpose: which set of instances it is scored on
    :param baselines: what `play_baselines` gave, so that the run need not play them again
    """

    evaluations_before: float = math.inf
    purpose: Stream = Stream.HELD_OUT
    baselines: Played = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """How a run has ended.

    :param status: "finished", "interrupted" (by `signal`) or "failed" (with `error`)
    :param best_score: the objective at the best evaluation
    :param score: the objective of the final model in `held_out`
    :param held_out: the players' scores on instances that no evaluation of the run has used
    :param test: their scores on the user's `test_instances`
    :param rule: what the final model has become, if it is a linear rule
    :param stop_reason: why it was finished before its last step
    :param diagnoses: the likely reasons why it is not learning, as they stand at its end
    """

    status: str
    folder: RunFolder | None = None
    progress: Progress | None = None
    seconds: float = 0.0
    best_score: float | None = None
    score: float | None = None
    held_out: Comparison | None = None
    test: Comparison | None = None
    rule: LinearRule | None = None
    stop_reason: str | None = None
    diagnoses: tuple[Diagnosis, ...] = ()
    saved: bool = False
    signal: int | None = None
    error: BaseException | None = None

    def final_scores(self) -> dict[str, Any]:
        """Return `held_out` and `test` as a record has them."""
        scores = {}
        if self.held_out is not None:
            scores["held_out"] = self.held_out.as_json()
        if self.test is not None:
            scores["test"] = without_passwords(self.test.as_json())
        return scores

    @property
    def cause(self) -> str:
        """The error on one line, without the env's traceback that a WorkerError has below its headline."""
        if self.error is None:
            return ""
        if isinstance(self.error, WorkerError):
            headline = without_passwords(str(self.error).partition("\n")[0])
            return f"WorkerError: {headline}"
        return one_line(self.error)


def train(
    plan: Plan,
    listener: ProgressListener | None = None,
    keep: bool = True,
    scoring: Scoring | None = None,
    stop: StopSignals | None = None,
) -> Outcome:
    """Carry out a Plan. However training ends, what was learnt is saved, unless `keep` is off."""
    listener = listener or ProgressListener()
    with ExitStack() as held:
        stop = stop or held.enter_context(StopSignals())
        held.enter_context(_torch_settings(plan.threads))
        writer = None
        if keep:
            writer = RunWriter(plan, listener)
            held.callback(writer.release)
        trainer = Trainer(plan, writer, stop, listener, scoring, held.enter_context(ExitStack()))
        try:
            if writer is not None:
                writer.begin()
            with stop.breaking_in():
                outcome = trainer.run()
        except (Stopped, KeyboardInterrupt):
            outcome = Outcome("interrupted", signal=stop.number or signal.SIGINT)
        except BaseException as error:  # sys.exit() too: the run did not reach its end.
            # A signal to the whole group kills the workers too, and that may be heard of first.
            if stop.number:
                outcome = Outcome("interrupted", signal=stop.number)
            else:
                outcome = Outcome("failed", error=error)
        outcome = Finisher(plan, writer, listener, outcome).finish(trainer.callback, trainer.resources)
    discount_own_changes(plan)
    return outcome


def play_baselines(
    plan: Plan, purposes: Iterable[Stream], listener: ProgressListener, stop: StopSignals | None = None
) -> Played:
    """Play the baselines on each of these sets of instances, as a run would, but with no model or folder."""
    with ExitStack() as held:
        stop = stop or held.enter_context(StopSignals())
        evaluator = held.enter_context(closing(RunEvaluator(plan, None, stop, listener)))
        played = {purpose: evaluator.baselines_on(evaluator.instances_for(purpose)) for purpose in purposes}
    discount_own_changes(plan)
    return played


@contextmanager
def _torch_settings(threads: int) -> Iterator[None]:
    """Limit the threads for this block. Also restore the flags that SB3 sets to seed a model on a GPU."""
    cudnn = torch.backends.cudnn
    threads_before = torch.get_num_threads()
    flags_before = cudnn.deterministic, cudnn.benchmark
    try:
        with threadpool_limits(threads):
            torch.set_num_threads(threads)
            yield
    finally:
        torch.set_num_threads(threads_before)
        cudnn.deterministic, cudnn.benchmark = flags_before


class Trainer:
    """Opens what a run needs, learns, and scores the final model. Any of that may raise.

    :param writer: None for a trial that keeps no files
    :param resources: gets all that is opened, which is to be closed once the run is saved
    :ivar callback: None until the model is about to learn
    """

    def __init__(
        self,
        plan: Plan,
        writer: RunWriter | None,
        stop: StopSignals,
        listener: ProgressListener,
        scoring: Scoring | None,
        resources: ExitStack,
    ) -> None:
        self.plan = plan
        self.writer = writer
        self.stop = stop
        self.listener = listener
        self.scoring = scoring
        self.resources = resources
        self.callback: TrainingCallback | None = None
        self._folder = None
        self._checkpoint = None
        self._opponent_pool = []
        if writer is not None:
            self._folder = writer.folder.path
            self._checkpoint = writer.checkpoint
            self._opponent_pool = writer.history.opponent_pool

    @property
    def _start(self) -> Path | None:
        """The file of the model that training goes on from: a checkpoint, or that of `-i`."""
        if self._checkpoint is not None:
            return self._checkpoint.path
        if self.plan.config.trained_agent:
            return Path(self.plan.config.trained_agent)
        return None

    def run(self) -> Outcome:
        plan = self.plan
        config = plan.config
        imitation = None
        statistics = None  # Those of `VecNormalize`, pickled.
        if self._start is not None:
            statistics = models.vec_normalize_of(self._start, folder_name(config.env))
        elif config.params.imitate:
            imitation = Imitation(plan, self.stop, self.listener)
            statistics = imitation.demonstrate()

        # A resumed run must not play its first episodes again.
        steps_done = self._checkpoint.steps if self._checkpoint else 0
        seed = seed_for(Stream.TRAINING_ENVS, config.seed, steps_done)
        venv = self._open_envs(seed, statistics)
        evaluator = self._open_evaluator(statistics)
        model = self._build_model(venv)
        if imitation is not None:
            imitation.clone_into(model, self.writer)
        venv.seed(seed)
        model.set_logger(self.resources.enter_context(closing(make_logger(config, model, self.writer))))

        callback = self._learn(model, evaluator)
        self._note_a_long_last_round(model.num_timesteps)
        if plan.lives_alone:
            venv.close()
        outcome = self._score(callback)
        if callback.diagnostics is None:
            return outcome
        with callback.timers.spent_on("evaluation"):
            diagnoses = callback.diagnostics.conclude(
                is_finished=True, held_out=outcome.held_out, test=outcome.test
            )
        return replace(outcome, diagnoses=diagnoses)

    def _open_envs(self, seed: int, statistics: bytes | None) -> VecEnv:
        plan = self.plan
        venv = build_stack(
            plan,
            1 if plan.config.algorithm.population else plan.n_envs,
            seed,
            monitor_dir=self._folder,
            vec_normalize=statistics,
            opponents=opponents_of(plan),
        )
        return self.resources.enter_context(closing(venv))

    def _open_evaluator(self, statistics: bytes | None) -> RunEvaluator | None:
        if self.plan.config.eval_freq <= 0:
            return None
        evaluator = RunEvaluator(self.plan, self.writer, self.stop, self.listener, statistics)
        self.resources.enter_context(closing(evaluator))
        if not self.plan.lives_alone:
            evaluator.venv  # noqa: B018  An env that cannot be made should not wait for the first evaluation.
        if self.scoring is not None:
            evaluator.played = self.scoring.baselines
        return evaluator

    def _build_model(self, venv: VecEnv) -> BaseAlgorithm:
        plan = self.plan
        config = plan.config
        model = build_model(plan, venv, self._start)
        if config.algorithm.acts_in_workers and config.learner != "stock":
            vars(model)["rollouts"] = config.rollouts if plan.rollouts == "workers" else "lockstep"
        if config.algorithm.updates_on_two_cores and config.learner != "stock":
            vars(model)["update_threads"] = plan.update_threads
        return model

    def _learn(self, model: BaseAlgorithm, evaluator: RunEvaluator | None) -> TrainingCallback:
        """Call SB3's `learn` with all the callbacks, and return ours."""
        plan = self.plan
        config = plan.config
        diagnostics = None
        if self.writer is not None:  # A trial that keeps no files has nobody to tell.
            diagnostics = Diagnostics(plan, model, self.writer, self.listener, evaluator)
        callbacks, after_evaluation = self._users_callbacks()
        ours = TrainingCallback(
            plan, evaluator, self.writer, self.stop, self.listener, after_evaluation, diagnostics
        )
        if self.scoring is not None:
            ours.evaluations_left = self.scoring.evaluations_before
        if PAST in plan.opponents():
            callbacks.append(PastSelves(plan, self._opponent_pool))
        callbacks.append(ours)

        total = config.n_timesteps
        checkpoint = self._checkpoint
        if checkpoint is not None:
            self.listener.note(f"Resuming from {checkpoint.path}, at step {checkpoint.steps:,}.")
            callbacks.insert(0, Resuming(model, checkpoint, config.algorithm.off_policy))
            if plan.only_scores:
                total = checkpoint.steps
        else:
            self._load_trained_agents_buffer(model)

        options: dict[str, Any] = {"callback": callbacks}
        if len(callbacks) == 1:
            options["callback"] = ours  # SB3 would wrap a list, at a cost in every step.
        if config.log_interval > 0:
            options["log_interval"] = config.log_interval
        elif config.log_interval != -1:  # As in the zoo, -1 leaves it to the algorithm.
            options["log_interval"] = None
        if config.algorithm.population and plan.n_envs > 1:
            options["async_eval"] = self.resources.enter_context(candidate_players(plan, model))
        self.callback = ours
        with suppress(Finished):
            model.learn(total, **options)
        return ours

    def _note_a_long_last_round(self, steps: int) -> None:
        config = self.plan.config
        is_far_over = steps > _NOTABLE_OVERSHOOT * config.n_timesteps
        if config.group_size and is_far_over and not self.plan.only_scores:
            self.listener.note(
                f"Training took {steps:,} steps, not {config.n_timesteps:,}: with group_size it ends "
                "only after a round of whole episodes, which has about n_envs * n_steps steps. "
                "Lower those for a shorter run."
            )

    def _users_callbacks(self) -> tuple[list[BaseCallback], list[BaseCallback]]:
        """Return the user's callbacks that are called at each step, and those that follow an evaluation."""
        callbacks = []
        for given in self.plan.config.params.callback:
            if isinstance(given, Component):
                callbacks.append(given.build())
            else:
                callbacks.append(given)
        for callback, _ in with_parents(callbacks):
            attributes = vars(callback)
            if "run_folder" not in attributes:
                attributes["run_folder"] = self._folder
                self.resources.callback(attributes.pop, "run_folder", None)  # It may serve another run.
        at_each_step = []
        after_evaluation = []
        for callback in callbacks:
            if follows_an_evaluation(type(callback)) and callback.parent is None:
                after_evaluation.append(callback)
            else:
                at_each_step.append(callback)
        return at_each_step, after_evaluation

    def _load_trained_agents_buffer(self, model: BaseAlgorithm) -> None:
        if self._start is None or not isinstance(model, OffPolicyAlgorithm):
            return
        buffer = self._start.with_name(REPLAY_BUFFER_FILE)
        if buffer.exists():
            with reading(buffer, "Restore it, or remove it to start with an empty buffer."):
                model.load_replay_buffer(buffer, self.plan.config.truncate_last_trajectory)

    def _score(self, callback: TrainingCallback) -> Outcome:
        """Score the final model. A run too short for any evaluation is spared, unless it asks for more."""
        config = self.plan.config
        rule = traits_of(callback.model.policy).linear_rule()
        outcome = Outcome("finished", stop_reason=self._stop_reason(callback), rule=rule)
        is_asked_for = config.metrics or config.params.baselines or config.params.test_instances
        if callback.evaluator is not None and (self.scoring or callback.has_evaluated or is_asked_for):
            purpose = self.scoring.purpose if self.scoring else Stream.HELD_OUT
            with callback.timers.spent_on("evaluation"):
                held_out = callback.evaluator.play_final_score(callback.model, purpose)
                test = callback.evaluator.play_test_instances(callback.model)
            score = score_of(held_out.players[FINAL_MODEL].measures, config.objective)
            return replace(outcome, held_out=held_out, test=test, score=score)
        if self.scoring is None or config.params.teams:  # What teams earn against each other ranks nothing.
            return outcome
        progress = callback.progress()  # With evaluation off, training's last episodes stand in.
        means = {REWARD: progress.mean_reward, **progress.metrics}
        return replace(outcome, score=means.get(config.objective.measure))

    def _stop_reason(self, callback: TrainingCallback) -> str | None:
        if self.plan.only_scores and self.writer is not None:
            return self.writer.earlier_stop_reason
        if callback.stop_reason is None and callback.model.num_timesteps < self.plan.config.n_timesteps:
            return "callback: one returned False"
        return callback.stop_reason


@dataclass
class Finisher:
    """Saves and records a run, whatever has happened to it.

    :param outcome: at first how the training ended. What goes wrong from here on changes it.
    """

    plan: Plan
    writer: RunWriter | None
    listener: ProgressListener
    outcome: Outcome

    def finish(self, callback: TrainingCallback | None, resources: ExitStack) -> Outcome:
        """Save, record and close. Each part is tried whatever became of those before it."""
        writer = self.writer
        if callback is not None and callback.has_begun:
            was_finished = self.outcome.status == "finished"
            self._save(callback.model)
            self._take_stock(callback, was_finished)
        if writer is not None:
            with self._attempt():
                writer.write_evaluations()
            self._record(writer)
        try:
            resources.close()
        except (Exception, SystemExit) as error:
            # What was learnt is saved and recorded, so this changes no status.
            self._tell(f"After the run, an env or a logger failed to close: {one_line(error)}")
        if writer is not None:
            if self.outcome.status == "finished":
                with suppress(SaveError, OSError):  # A report does without it.
                    keep_training_curves(writer.folder, writer.record["plan"]["slots_per_env"])
            self._amend(folder=writer.folder, seconds=writer.seconds)
            if writer.folder.best_model.exists() and writer.history.best_score > -math.inf:
                self._amend(best_score=self.plan.config.objective.sign * writer.history.best_score)
        return self.outcome

    def _save(self, model: BaseAlgorithm) -> None:
        writer = self.writer
        with self._attempt():
            models.check_weights(model)
        if writer is None or isinstance(self.outcome.error, NonFiniteUpdateError):
            return
        if self.plan.only_scores and writer.goes_on_from_its_end:
            self._amend(saved=True)  # The model and its buffer are as they were.
            return
        was_finished = self.outcome.status == "finished"
        if not was_finished:
            self._write(writer.save_checkpoint, model)
        self._write(writer.save_final, model)
        if was_finished and not self.outcome.saved:
            self._write(writer.save_checkpoint, model)  # Only the final model's name may be blocked.
        if self.outcome.saved:
            writer.record["num_timesteps"] = model.num_timesteps

    def _write(self, save: Callable[[BaseAlgorithm], None], model: BaseAlgorithm) -> None:
        with self._attempt():
            save(model)
            self._amend(saved=True)

    def _take_stock(self, callback: TrainingCallback, was_finished: bool) -> None:
        """Add how far the run got, its restarts, and the diagnoses of a run that was cut short."""
        config = self.plan.config
        # The steps alone, in case the rest cannot be worked out.
        self._amend(progress=Progress(callback.model.num_timesteps, config.n_timesteps, 0.0, None))
        with self._attempt():
            self._amend(progress=callback.progress())
            if config.max_restarts:
                callback.count_restarts()
            if not was_finished and callback.diagnostics is not None:
                self._amend(diagnoses=callback.diagnostics.conclude(is_finished=False))

    def _record(self, writer: RunWriter) -> None:
        outcome = self.outcome
        with self._attempt():
            fields: dict[str, Any] = {}
            if outcome.error is not None:
                fields["error"] = outcome.cause
            if outcome.score is not None:
                fields["score"] = outcome.score if math.isfinite(outcome.score) else None
            fields |= outcome.final_scores()
            if outcome.rule is not None:
                fields["rule"] = outcome.rule.as_json()
            if outcome.stop_reason:
                fields["stop_reason"] = outcome.stop_reason
            writer.update(status=outcome.status, **fields)
        writer.record["status"] = self.outcome.status  # For the trackers, even if run.json took nothing.

    def _amend(self, **fields: Any) -> None:
        self.outcome = replace(self.outcome, **fields)

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        """Fail the run on an error in this block. Of two errors, the one that explains more is reported."""
        try:
            yield
        except (Exception, SystemExit) as error:
            reported = self.outcome.error
            # Weights that have diverged make torch raise, and they are the better explanation.
            explains_more = isinstance(error, NonFiniteUpdateError) and not isinstance(reported, VecmaskError)
            if reported is None or explains_more:
                reported = error
            self._amend(status="failed", error=reported)
            if not isinstance(error, type(reported)):
                self._tell(f"Also, while the run was being saved: {one_line(error)}")

    def _tell(self, text: str) -> None:
        with suppress(Exception):  # The listener may be what has failed.
            self.listener.note(text)
